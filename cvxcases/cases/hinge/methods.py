"""Selects the methods for a linear hinge problem, their coordinates, and the order in which they are tried.

With a ridge, the "dual methods" run: `coordinate_descent.py` and then `semismooth_newton.py`. Without one, or on very
tall data, `working_set.py` runs, on the original columns or, if they are nearly collinear, on rotated ones. The caller
requests the next method only if a solution fails verification.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import MAX_DENSE_ORDER, has_time_remaining, report_progress
from cvxcases._utils.linalg import Array, Matrix, Vector, compute_norm, compute_squared_norms, convert_to_csr, to_dense
from cvxcases._utils.threads import cached_property
from cvxcases.cases.box_dual import PrimalDual
from cvxcases.cases.conditioning import FeatureRotation, rotate_features
from cvxcases.cases.hinge.bounds import CenteredSamples, HingeProblem
from cvxcases.cases.hinge.coordinate_descent import run_coordinate_descent
from cvxcases.cases.hinge.kkt import HingePoint, find_best_intercept, has_free_multiplier
from cvxcases.cases.hinge.semismooth_newton import run_semismooth_newton
from cvxcases.cases.hinge.working_set import SignedRows, run_working_set_method

MIN_RELATIVE_RIDGE = 1e-8  # relative to cost |x|^2. A weaker ridge does not keep the Newton matrix well conditioned
# The working-set method is faster on dense data that has more rows per column, and more entries, than these.
TALL_ROWS_PER_COLUMN = 150
LARGE_ENTRY_COUNT = 400_000
# Coordinate descent runs first on data that has fewer rows per column, or more sparse columns, than these.
WIDE_ROWS_PER_COLUMN = 10
WIDE_SPARSE_COLUMN_COUNT = 500
TINY_ENTRY_COUNT = 5000  # up to this many, Newton's method is fast, and more accurate than coordinate descent
# Dense data with a lower density, and more entries, than these is converted to a sparse matrix.
MAX_SPARSE_DENSITY = 0.25
MIN_SPARSE_ENTRY_COUNT = 100_000
MAX_DENSIFIED_ENTRY_COUNT = 4_000_000  # sparse data up to this size is made dense, if it needs a rotation
# For dense data with fewer rows than columns. Beyond this, a sparse solver is faster than the normal equations.
MAX_DENSE_COLUMN_COUNT = 2000
SEPARATOR_MARGIN = 1 + 1e-9  # a separating solution is scaled down to this margin, so that rounding causes no loss
# Relative to c. A smaller margin residual is a rounding error. The certificate's tolerance is ten times this.
ZERO_RESIDUAL_TOL = 1e-7
# Relative to its terms. A limit's multiplier below this may be set to zero, if a large limit would magnify it.
NEGLIGIBLE_MULTIPLIER_TOL = 3e-9
# The squared entry of the intercept's column, relative to the mean squared row norm. A larger weight balances the
# classes sooner, but shortens each step.
INTERCEPT_WEIGHT = 0.05
# With a limit, the upper bound cannot scale the solution up to remove tiny residuals. So each target margin is
# increased by this fraction.
EXTRA_MARGIN = 1e-9
MIN_NONZERO_COLUMN_FRACTION = 0.5  # below this fraction of nonzero columns, dropping the others justifies a copy

# The methods run in this order. Each runs at most once, at the first of its entries whose traits the problem all has.
# `HingeMethods._compute_traits` defines the traits.
METHODS = [
    ("dual methods", {"ridge", "not tall", "well conditioned"}),
    ("dual methods", {"ridge", "not tall", "wide", "large"}),
    ("working set", {"factorable", "not rotatable"}),
    ("working set", {"factorable", "enough rows", "well conditioned"}),
    ("working set", {"factorable", "enough rows", "sparse"}),
    ("rotated working set", {"rotatable"}),
    ("dual methods", {"ridge"}),
    ("without the limit", {"limited"}),
]

# w, the intercept of the centered problem, alpha on the kept rows, and the iteration count.
RawSolution = tuple[Vector, float, Vector, int]


class HingeMethods:
    """Runs the methods on one set of samples, and caches the data and the warm start between solves of a sweep.

    `kept_rows` selects the rows with a nonzero cost. It is an index array, or `slice(None)` for all rows.
    """

    def __init__(self, samples: CenteredSamples, kept_rows: Array | slice) -> None:
        keeps_all_rows = isinstance(kept_rows, slice)
        self.kept_rows = kept_rows
        self.shift = samples.shift
        self.y = samples.y[kept_rows]
        self.X = samples.X if keeps_all_rows else samples.X[kept_rows]
        column_norms = samples.column_norms if keeps_all_rows else np.sqrt(compute_squared_norms(self.X, axis=0))
        self.column_mean_squares = column_norms**2 / len(self.y)
        self.warm_start = self._build_zero_iterate()  # the last entry of its `w` is the intercept

    def generate_solutions(self, problem: HingeProblem) -> Iterator[tuple[HingePoint, int]]:
        """Yield the point and the iteration count of each method that applies to `problem`, fastest first."""
        for w, b, alpha, iterations in self._generate_raw_solutions(problem):
            w = problem.clip_weights(w)
            alpha = np.clip(alpha, 0.0, problem.cost[self.kept_rows])
            if math.isfinite(w.sum() + b + alpha.sum()):
                self.warm_start = PrimalDual(np.append(w, b), alpha, iterations)
            else:
                self.warm_start = self._build_zero_iterate()
            yield self._build_point(problem, self.warm_start), iterations
            report_progress("trying another method")
            if not has_time_remaining():
                return

    def _generate_raw_solutions(self, problem: HingeProblem) -> Iterator[RawSolution]:
        """Run each applicable entry of `METHODS` in turn, and yield its solutions."""
        traits = self._compute_traits(problem)
        methods = dict.fromkeys(method for method, required_traits in METHODS if required_traits <= traits)
        for method in methods:
            if method == "dual methods":
                yield from self._run_dual_methods(problem, use_coordinate_descent={"wide", "not tiny"} <= traits)
            elif method == "working set":
                yield self._run_working_set(problem, FeatureRotation(self.compressed_X))
            elif method == "rotated working set":
                yield self._run_working_set(problem, self.rotation)
                if self.rotation.Z.shape[1] < min(self.X.shape):
                    # A direction that was dropped as rounding error may be significant.
                    yield self._run_working_set(problem, rotate_features(to_dense(self.X), tolerance=0.0))
            else:  # a limit that is far from active only harms the scaling
                self.warm_start = self._build_zero_iterate()
                yield from self._generate_raw_solutions(replace(problem, limit=math.inf))

    def _compute_traits(self, problem: HingeProblem) -> set[str]:
        """Return the traits of `problem` and its data that `METHODS` refers to."""
        n, d = self.X.shape
        is_sparse = sp.issparse(self.compressed_X)
        is_input_sparse = sp.issparse(self.X)
        # A rotation makes sparse data dense, and does not preserve the limit on each weight.
        is_rotatable = problem.limit == math.inf and (n * d <= MAX_DENSIFIED_ENTRY_COUNT or not is_input_sparse)
        min_ridge = MIN_RELATIVE_RIDGE * problem.cost.max() * self.column_mean_squares.sum()
        traits = {
            "ridge": problem.ridge > 0,
            "well conditioned": problem.ridge >= min_ridge,
            "limited": problem.limit < math.inf,
            "sparse": is_sparse,
            "large": n * d > LARGE_ENTRY_COUNT,
            "not tiny": n * d > TINY_ENTRY_COUNT,
            "wide": n < WIDE_ROWS_PER_COLUMN * d or (is_sparse and d > WIDE_SPARSE_COLUMN_COUNT),
            "not tall": is_sparse or n <= TALL_ROWS_PER_COLUMN * d or n * d <= LARGE_ENTRY_COUNT,
            "enough rows": n >= d,
            "factorable": d <= (MAX_DENSE_ORDER if is_input_sparse else max(n, MAX_DENSE_COLUMN_COUNT)),
            "rotatable": is_rotatable,
            "not rotatable": not is_rotatable,
        }
        return {trait for trait, is_present in traits.items() if is_present}

    def _build_zero_iterate(self) -> PrimalDual:
        return PrimalDual(np.zeros(self.X.shape[1] + 1), np.zeros(len(self.y)), 0)

    @cached_property
    def compressed_X(self) -> Matrix:
        """`X`, converted to a sparse matrix if it is large and a sample of its rows has a low density."""
        X = self.X
        if sp.issparse(X) or X.size < MIN_SPARSE_ENTRY_COUNT:
            return X
        sample = X[:: max(X.size // (MIN_SPARSE_ENTRY_COUNT // 10), 1)]
        return X if np.count_nonzero(sample) > MAX_SPARSE_DENSITY * sample.size else convert_to_csr(X)

    @cached_property
    def rotation(self) -> FeatureRotation:
        return rotate_features(to_dense(self.X), self.shift)

    def _run_working_set(self, problem: HingeProblem, rotation: FeatureRotation) -> RawSolution:
        """Run the working-set method in the coordinates of `rotation`. Return the solution in the original ones."""
        n, d = rotation.Z.shape
        mean_squares = self.column_mean_squares if rotation.V is None else compute_squared_norms(rotation.Z, axis=0) / n
        rows = SignedRows(rotation.Z, self.y, problem.has_intercept, mean_squares)
        is_weight = np.arange(rows.column_count) < d
        ridge = np.where(is_weight, problem.ridge, 0.0)
        limit = np.where(is_weight, problem.limit, np.inf)
        start = np.append(rotation.to_rotated(self.warm_start.w[:-1]), self.warm_start.w[-1])[: rows.column_count]
        c, cost = problem.c[self.kept_rows], problem.cost[self.kept_rows]
        z, alpha, iterations = run_working_set_method(rows, c, cost, ridge, limit, start)
        b = z[d:].sum()  # 0 if there is no intercept
        return rotation.to_original(z[:d]), b, alpha, iterations

    def _run_dual_methods(self, problem: HingeProblem, *, use_coordinate_descent: bool) -> Iterator[RawSolution]:
        """Yield the solution of coordinate descent, if it runs and converges. Then continue with Newton's method."""
        transformed = UnitRidgeProblem(problem, self.compressed_X, self.kept_rows, self.column_mean_squares > 0)
        problem_data = transformed.Z, transformed.c, transformed.cost, problem.has_intercept
        iterate = transformed.transform_iterate(self.warm_start)
        if use_coordinate_descent:
            iterate, has_converged = run_coordinate_descent(*problem_data, iterate)
            if has_converged:
                yield transformed.recover_solution(iterate)
        yield transformed.recover_solution(run_semismooth_newton(*problem_data, iterate))

    def _build_point(self, problem: HingeProblem, iterate: PrimalDual) -> HingePoint:
        """Return the full point for `iterate`. If the optimum is not unique, every method gives the same choice."""
        w, b = iterate.w[:-1].copy(), iterate.w[-1]
        y, c = problem.samples.y, problem.c
        alpha = np.zeros(len(c))
        alpha[self.kept_rows] = iterate.a
        margins = problem.enclose_margins(w).value
        # With all multipliers zero, a ratio above 1 means that the classes are strictly separated.
        min_margin_ratio = 0.0 if alpha.any() else np.min(((margins + y * b) / c)[self.kept_rows])
        if min_margin_ratio > 1:
            # Any larger multiple of the solution is optimal too, so choose the smallest.
            w, b, margins = (value * SEPARATOR_MARGIN / min_margin_ratio for value in (w, b, margins))
        elif problem.has_intercept and problem.ridge and not has_free_multiplier(alpha, problem.cost):
            b = find_best_intercept(c - margins, y, problem.cost)
        r = c - margins - y * b
        r = np.where((r < ZERO_RESIDUAL_TOL * c) & (alpha < problem.cost), np.minimum(r, 0.0), r)
        return HingePoint(
            w=w,
            b=float(b - problem.samples.enclose_intercept_offset(w).value),
            xi=np.maximum(r, 0.0),
            alpha=alpha,
            beta=problem.cost - alpha,
            surplus=np.maximum(-r, 0.0),
            w_variable=w.copy(),
            **compute_limit_multipliers(problem, w, alpha),
        )


def compute_limit_multipliers(problem: HingeProblem, w: Vector, alpha: Vector) -> dict[str, Vector]:
    """Return the fields `g`, `w_max` and `w_min` of a `HingePoint`, or no fields if `problem` has no limit.

    `g = X'(alpha y) - ridge w`, and `w_max` and `w_min` are its positive and negative parts.
    """
    if problem.limit == math.inf:
        return {}
    g = (alpha * problem.samples.y) @ problem.samples.X - problem.ridge * w
    thresholds = NEGLIGIBLE_MULTIPLIER_TOL * compute_norm(alpha + problem.cost) * problem.samples.column_norms
    is_negligible = np.abs(g) <= thresholds
    violates_complementarity = problem.limit * np.abs(g) - g * w > NEGLIGIBLE_MULTIPLIER_TOL * (problem.c @ alpha)
    g[is_negligible & violates_complementarity] = 0.0
    return {"g": g, "w_max": np.maximum(g, 0.0), "w_min": np.maximum(-g, 0.0)}


class UnitRidgeProblem:
    """A problem with a ridge, in the form that coordinate descent and the semismooth Newton method accept:

        minimize  |z|^2 / 2 + cost . max(0, c - Z z),   where  Z = diag(y) [X - mean, intercept_scale].

    The objective is divided by the ridge. With an intercept, the last entry of `z` represents it and is not penalized.
    Each side of the limit on each weight is one more row, with an infinite cost. `X` holds the `kept_rows` of the
    problem, and `is_nonzero_column` is the mask of its columns that have a nonzero entry.
    """

    def __init__(self, problem: HingeProblem, X: Matrix, kept_rows: Array | slice, is_nonzero_column: Array) -> None:
        self.ridge, self.has_intercept = problem.ridge, problem.has_intercept
        self.original_cost = problem.cost[kept_rows]
        if 0 < is_nonzero_column.mean() < MIN_NONZERO_COLUMN_FRACTION:
            self.is_kept_column = is_nonzero_column
            X = X[:, is_nonzero_column]
        else:
            self.is_kept_column = np.ones_like(is_nonzero_column)
        y = problem.samples.y[kept_rows]
        self.Z = self._build_sparse_rows(X, y) if sp.issparse(X) else self._build_dense_rows(X, y)
        self.c = problem.c[kept_rows]
        self.cost = self.original_cost / self.ridge
        n, d = X.shape
        if problem.limit < math.inf:
            typical_row_norm = self.intercept_scale / math.sqrt(INTERCEPT_WEIGHT)
            limit_rows = typical_row_norm * sp.eye_array(d, self.Z.shape[1], format="csr")
            Z = sp.vstack([sp.csr_array(self.Z), limit_rows, -limit_rows], format="csr")
            self.Z = Z if sp.issparse(X) or d > n else Z.toarray()
            self.c = np.r_[self.c * (1 + EXTRA_MARGIN), np.full(2 * d, -typical_row_norm * problem.limit)]
            self.cost = np.r_[self.cost, np.full(2 * d, np.inf)]

    def transform_iterate(self, iterate: PrimalDual) -> PrimalDual:
        """Return an `iterate` of the original problem, whose `w` ends with the intercept, in these coordinates."""
        w = iterate.w[:-1][self.is_kept_column]
        scaled_intercept = (iterate.w[-1] + self.mean @ w) / self.intercept_scale
        a = np.zeros(len(self.c))
        a[: len(iterate.a)] = np.minimum(iterate.a, self.original_cost) / self.ridge
        return PrimalDual(np.append(w, scaled_intercept)[: self.Z.shape[1]], a, 0)

    def recover_solution(self, iterate: PrimalDual) -> RawSolution:
        """Return `w`, `b`, `alpha` and the iteration count of the original problem, from an `iterate` of this one."""
        n, d = len(self.original_cost), len(self.mean)
        w = np.zeros(len(self.is_kept_column))
        w[self.is_kept_column] = iterate.w[:d]
        b = self.intercept_scale * iterate.w[d:].sum() - self.mean @ iterate.w[:d]
        alpha = np.where(iterate.a[:n] < self.cost[:n], self.ridge * iterate.a[:n], self.original_cost)
        return w, b, alpha, iterate.iterations

    def _build_dense_rows(self, X: Array, y: Vector) -> Array:
        """Return `Z` for a dense `X`, and set `mean` and `intercept_scale`."""
        n, d = X.shape
        # Centering removes the direction in which rows such as images are most correlated.
        self.mean = np.ones(n) @ X / n if self.has_intercept else np.zeros(d)
        Z = np.zeros((n, d + 1 if self.has_intercept else d))
        np.subtract(X, self.mean, out=Z[:, :d])
        self.intercept_scale = _compute_intercept_scale(Z, n)
        Z[:, d:] = self.intercept_scale
        Z *= y[:, None]
        return Z

    def _build_sparse_rows(self, X: Matrix, y: Vector) -> Matrix:
        """Return `Z` for a sparse `X`, which is not centered, and set `mean` and `intercept_scale`."""
        n, d = X.shape
        self.mean = np.zeros(d)
        self.intercept_scale = _compute_intercept_scale(X.data, n)
        csr_arrays = np.full(n, self.intercept_scale), np.zeros(n, np.int32), np.arange(n + 1, dtype=np.int32)
        intercept_column = sp.csr_array(csr_arrays, (n, 1))
        Z = sp.hstack([X, intercept_column], format="csr") if self.has_intercept else X.copy()
        Z.data *= np.repeat(y, np.diff(Z.indptr))
        return Z


def _compute_intercept_scale(entries: Array, row_count: int) -> float:
    """Return the entry of the intercept's column, for a matrix with these `entries` in `row_count` rows."""
    return math.sqrt(INTERCEPT_WEIGHT * np.vdot(entries, entries) / row_count) or 1.0
