"""One-vs-one training: an SVM for each pair of classes, without a CVXPY model.

Small pairs are solved in batches that share one stored block of the kernel matrix. The other pairs, and those for which
the batch was not accurate enough, are solved individually.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import report_progress
from cvxcases._utils.linalg import Array, Matrix, Vector
from cvxcases._utils.threads import estimate_newton_work, limit_blas_threads, map_in_parallel
from cvxcases.cases.hinge.model import fit_linear_svm, svm_dual
from cvxcases.cases.kernel.bounds import (
    MAX_SINGLE_BLOCK_ROW_COUNT,
    KernelScores,
    SvmBatch,
    SvmMeasurements,
    compute_batch_scores,
)
from cvxcases.cases.kernel.decomposition import EXACT_BLOCK_TOL
from cvxcases.cases.kernel.functions import Kernel, select_samples
from cvxcases.cases.kernel.matrix import split_evenly
from cvxcases.cases.kernel.model import TARGET_GAP, solve_kernel_svm
from cvxcases.cases.kernel.smo import run_smo_batch
from cvxcases.solving.candidates import rank_certificate
from cvxcases.solving.solve import solve
from cvxcases.verification.certificate import Certificate
from cvxcases.verification.report import build_certificate
from cvxcases.verification.tolerance import DEFAULT_TOL

GROUP_ROW_COUNT = 1000  # classes are grouped up to this size, and a batch has the pairs of two groups
MAX_LINEAR_SMO_ROW_COUNT = 500  # in a pair. Above this, the linear SVM solver is faster than SMO
MAX_PAIRS_PER_CALL = 2000  # of `run_smo_batch`


@dataclass
class PairCertificates(Sequence[Certificate]):
    """A certificate for each pair of classes.

    Every pair is measured during the fit, but the `Certificate` of a pair in a batch is built only when it is read.
    Pickles of release 0.2.0 refer to this class by its module and name.
    """

    measurements: SvmMeasurements
    individual_certificates: dict[int, Certificate] = field(default_factory=dict)  # of pairs solved individually

    def __len__(self) -> int:
        return len(self.measurements.b)

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return [self[pair] for pair in selection]
        if selection in self.individual_certificates:
            return self.individual_certificates[selection]
        return build_certificate(self.measurements.build_report(selection), DEFAULT_TOL)

    def __repr__(self) -> str:
        return f"<certificates for {len(self):,} pairs of classes>"

    def find_worst_certificate(self) -> Certificate:
        """Return the worst certificate by `rank_certificate`, building at most two of those of batched pairs."""
        candidate_pairs = set(self.individual_certificates)
        if len(candidate_pairs) < len(self):
            batched_pairs = np.delete(np.arange(len(self)), [*self.individual_certificates])
            criteria = self.measurements.error, self.measurements.gap
            candidate_pairs |= {batched_pairs[criterion[batched_pairs].argmax()] for criterion in criteria}
        return max((self[pair] for pair in candidate_pairs), key=rank_certificate)


class OneVsOneSolver:
    """Solves the SVM of every pair of classes, and holds the solutions.

    The layout is that of `OneVsOneScorer`, except that a positive score predicts the second class of a pair, and that
    `coefficients` has a row for every training sample. Samples with a `cost` of zero are excluded from every pair.
    """

    def __init__(self, kernel: Kernel, X: Matrix, class_indices: Array, cost: Vector, class_count: int) -> None:
        self.kernel, self.X = kernel, X
        self.class_indices, self.cost = class_indices, cost
        weighted_rows = np.flatnonzero(cost)
        self.rows_by_class = weighted_rows[np.argsort(class_indices[weighted_rows], kind="stable")]
        self.class_sizes = np.bincount(class_indices[weighted_rows])
        self.first_classes, self.second_classes = np.nonzero(np.arange(class_count)[:, None] < np.arange(class_count))
        self.pair_count = len(self.first_classes)
        self.coefficients = np.zeros((len(class_indices), class_count - 1))
        self.step_counts = np.zeros(self.pair_count, int)
        self.measurement_table = np.full((len(SvmMeasurements._fields), self.pair_count), np.nan)
        # The fields are views of the table's rows, so they are filled in with it.
        self.certificates = PairCertificates(SvmMeasurements(*self.measurement_table))
        self.linear_weights: dict[int, Matrix] = {}  # `w`, for each pair that the linear SVM solver handled

    def solve_pairs(self) -> Iterator[Array]:
        """Solve every pair, and yield arrays of the indices of pairs as they are completed."""
        is_solved = np.zeros(self.pair_count, bool)
        batches = self._build_batches() if self.pair_count > 1 else []
        for pairs in batches:
            report_progress(f"{is_solved.sum():,} of {self.pair_count:,} pairs of classes")
            is_solved[pairs] = self._solve_batch(pairs)
            yield pairs[is_solved[pairs]]
        solve_pair = self._solve_linear_pair if self.kernel.kind == "linear" else self._solve_kernel_pair
        for pair in np.flatnonzero(~is_solved)[:, None]:  # each `pair` is an array of one index
            solve_pair(pair)
            yield pair

    def find_support_rows(self) -> Array:
        """Return the rows that have a nonzero coefficient in any pair, sorted by class."""
        return self.rows_by_class[self.coefficients[self.rows_by_class].any(axis=1)]

    def compute_linear_weights(self) -> Matrix:
        """Return a row `w` for each pair, for the linear kernel. The result is sparse if `X` is."""
        batched_pairs = np.delete(np.arange(self.pair_count), [*self.linear_weights])
        blocks = [*self.linear_weights.values()]
        if batched_pairs.size:
            rows, _, columns, starts = self._gather_samples(batched_pairs)
            shape = len(batched_pairs), len(self.class_indices)
            s = sp.csr_array((self.coefficients[rows, columns], rows, starts), shape)
            s.eliminate_zeros()
            blocks.append(s @ self.X)
        stacked = sp.vstack(blocks, format="csr") if sp.issparse(self.X) else np.vstack(blocks)
        return stacked[np.argsort([*self.linear_weights, *batched_pairs])]

    def _build_batches(self) -> list[Array]:
        """Return the indices of the small pairs, partitioned by the two groups that contain their classes."""
        max_row_count = MAX_LINEAR_SMO_ROW_COUNT if self.kernel.kind == "linear" else MAX_SINGLE_BLOCK_ROW_COUNT
        pair_sizes = self.class_sizes[self.first_classes] + self.class_sizes[self.second_classes]
        small_pairs = np.flatnonzero(pair_sizes <= max_row_count)
        small_class_sizes = np.where(self.class_sizes < max_row_count, self.class_sizes, 0)
        group_by_class = (np.cumsum(small_class_sizes) - small_class_sizes // 2) // GROUP_ROW_COUNT
        first_groups = group_by_class[self.first_classes[small_pairs]]
        second_groups = group_by_class[self.second_classes[small_pairs]]
        # A pair within one group joins the batch of that group and an adjacent one.
        first_groups, second_groups = np.where(
            first_groups == second_groups,
            [np.maximum(first_groups - 1, 0), np.maximum(second_groups, 1)],
            [first_groups, second_groups],
        )
        batch_keys = first_groups * (group_by_class[-1] + 2) + second_groups
        order = np.argsort(batch_keys, kind="stable")
        boundaries = np.flatnonzero(np.diff(batch_keys[order])) + 1
        return np.split(small_pairs[order], boundaries) if small_pairs.size else []

    def _gather_samples(self, pairs: Array) -> tuple[Array, Vector, Array, Array]:
        """Return `(rows, y, columns, starts)` for the concatenated samples of `pairs`.

        Each sample has its row in `X`, its label of -1 or 1, and its column in `coefficients`. The samples of
        `pairs[k]` are at `starts[k]:starts[k + 1]`.
        """
        classes = np.column_stack([self.first_classes[pairs], self.second_classes[pairs]])
        sizes = self.class_sizes[classes.ravel()]
        columns = (classes[:, ::-1] - [1, 0]).ravel()
        ends = np.cumsum(sizes)
        class_ends = np.cumsum(self.class_sizes)[classes.ravel()]  # in `rows_by_class`
        rows = self.rows_by_class[np.arange(ends[-1]) + np.repeat(class_ends - ends, sizes)]
        y = np.repeat(np.tile([-1.0, 1.0], len(pairs)), sizes)
        return rows, y, np.repeat(columns, sizes), np.append(0, ends[1::2])

    def _solve_batch(self, pairs: Array) -> Array:
        """Solve `pairs` on one block by SMO, without Newton steps. Return a mask of those that are accurate enough."""
        rows, y, columns, starts = self._gather_samples(pairs)
        # Sorted by class, so that the entries of a pair are close together in the block.
        block_rows = self.rows_by_class[np.isin(self.rows_by_class, rows)]
        block_index_by_row = np.zeros(len(self.class_indices), np.intp)
        block_index_by_row[block_rows] = np.arange(len(block_rows))
        block_indices = block_index_by_row[rows]
        matrix = self.kernel.build_training_matrix(self.X, block_rows)
        cost = self.cost[rows]
        s = np.zeros(len(rows))
        block = matrix.compute_block(np.arange(len(block_rows)))

        def solve_slice(pair_slice: slice) -> Array:
            slice_starts = starts[pair_slice.start : pair_slice.stop + 1]
            return run_smo_batch(block, block_indices, slice_starts, y, cost, s, EXACT_BLOCK_TOL)

        pair_slices = split_evenly(len(pairs), min(MAX_PAIRS_PER_CALL, 1 + len(pairs) // 4))
        self.step_counts[pairs] = np.concatenate(map_in_parallel(solve_slice, pair_slices))
        batch = SvmBatch(y, cost, matrix.feature_norms[block_indices], starts)
        scores = compute_batch_scores(matrix, block, block_indices, starts, s)
        measurements = SvmMeasurements.from_solution(batch, s, scores)
        self.coefficients[rows, columns] = s
        self.measurement_table[:, pairs] = measurements
        intercept_terms = matrix.compute_intercept_terms(s, block_indices)
        self.certificates.measurements.b[pairs] += batch.reduce_by_problem(intercept_terms)
        return (measurements.error <= TARGET_GAP) & (measurements.violation <= 10 * EXACT_BLOCK_TOL)

    def _gather_sorted_samples(self, pair: Array) -> tuple[Array, Vector, Array]:
        """Return `(rows, y, columns)` as `_gather_samples` does for one pair, but in the order of `X`."""
        rows, y, columns, _ = self._gather_samples(pair)
        order = np.argsort(rows, kind="stable")
        return rows[order], y[order], columns[order]

    def _solve_kernel_pair(self, pair: Array) -> None:
        rows, y, columns = self._gather_sorted_samples(pair)
        scores = KernelScores(self.kernel.build_training_matrix(self.X, rows))
        fit, certificate = solve_kernel_svm(scores, y, self.cost[rows], np.zeros(len(rows)))
        self.coefficients[rows, columns] = fit.s
        self.measurement_table[:, pair] = fit.measurements
        self.certificates.measurements.b[pair] += scores.matrix.compute_intercept_terms(fit.s).sum()
        self.certificates.individual_certificates[pair.item()] = certificate
        self.step_counts[pair] += fit.step_count

    def _solve_linear_pair(self, pair: Array) -> None:
        rows, y, columns = self._gather_sorted_samples(pair)
        X, cost = select_samples(self.X, rows), self.cost[rows]
        with limit_blas_threads(estimate_newton_work(X)):
            point, step_count, certificate = fit_linear_svm(X, y, cost)
        w, b, alpha = point.w, point.b, point.alpha
        if not certificate.ok:  # with a CVXPY model, `solve` can fall back on a general solver
            problem = svm_dual(X, y, sample_weight=cost)
            certificate = solve(problem)
            result = problem.result
            w, b, alpha = result.weights, result.intercept, result.alpha
        self.coefficients[rows, columns] = alpha * y
        self.step_counts[pair] = step_count
        self.certificates.measurements.b[pair] = b
        self.certificates.individual_certificates[pair.item()] = certificate
        self.linear_weights[pair.item()] = sp.csr_array(w[None]) if sp.issparse(X) else w[None]
