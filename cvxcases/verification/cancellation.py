"""Data error from the terms that each entry was written in.

An entry is known to `data_error` of its inexact terms. A coefficient below that has cancelled, and is set to zero.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import TINY, Vector, compute_entry_rows
from cvxcases.canonicalization.terms import TermMagnitudes
from cvxcases.core.program import ROUNDOFF_ERROR, ConicProgram, DataErrorBounds, compute_inexact_magnitudes
from cvxcases.verification.residuals import compute_row_maxima
from cvxcases.verification.tolerance import AMBIGUOUS_ERROR

MAX_TERM_GROWTH = 1e3  # `has_tiny_entries` assumes that no terms exceed this multiple of the largest datum


def has_tiny_entries(program: ConicProgram, largest_datum: float) -> bool:
    """Return whether an entry, or a whole equation, is small enough to have cancelled. It needs no terms."""
    max_terms = MAX_TERM_GROWTH * max(largest_datum, 1.0)
    equation_means = program.row_sums[program.is_equation] / program.row_entry_counts[program.is_equation]
    magnitudes = (program.slack.magnitudes.data, np.abs(program.b), np.abs(program.c))
    if any(_compute_min_nonzero(array) <= program.data_error * max_terms for array in magnitudes):
        return True
    return _compute_min_nonzero(equation_means) <= AMBIGUOUS_ERROR * max_terms / 100


def drop_cancelled_coefficients(
    program: ConicProgram, all_terms: TermMagnitudes, inexact_terms: TermMagnitudes
) -> tuple[ConicProgram, Vector]:
    """Return `program` with the error bounds that its terms give, and without its cancelled coefficients.

    The second result is the backward error of that change in each row, followed by the one in the objective.
    """
    data_error = program.data_error
    A_terms = inexact_terms.A.maximum(compute_inexact_magnitudes(program.A)).maximum(
        _find_rounded_terms(program, all_terms)
    )
    b_terms = np.maximum(inexact_terms.b, compute_inexact_magnitudes(program.b))
    c_terms = np.maximum(inexact_terms.c, compute_inexact_magnitudes(program.c))

    A, rows = program.A.copy(), compute_entry_rows(program.A)
    A_ratios = np.abs(A.data) / (A_terms[rows, A.indices] + TINY) if A.nnz else np.zeros(0)
    c_ratios = np.abs(program.c) / (c_terms + TINY)
    A.data[A_ratios <= data_error] = 0.0
    A.eliminate_zeros()
    c = np.where(c_ratios <= data_error, 0.0, program.c)

    backward_errors = np.zeros(len(program.b) + 1)
    np.maximum.at(backward_errors, rows, np.where(A_ratios <= data_error, A_ratios, 0.0))
    backward_errors[-1] = c_ratios.max(where=c_ratios <= data_error, initial=0.0)
    error_bounds = DataErrorBounds(sp.csr_array(data_error * A_terms), data_error * b_terms, data_error * c_terms)
    return replace(program, A=A, c=c, written_error_bounds=error_bounds), backward_errors


def _find_rounded_terms(program: ConicProgram, all_terms: TermMagnitudes) -> sp.csr_array:
    """Return the terms that cancel exactly, in rows that keep nothing above the rounding error of those terms.

    In `P @ x == x` with a computed `P`, a row can be `1 - 1` beside entries of 1e-16. That 1 is not exact.
    """
    ones = np.ones(program.c.size)
    remaining = compute_row_maxima(program.slack.magnitudes, ones)
    is_cancelled_row = (remaining > 0) & (remaining <= ROUNDOFF_ERROR * compute_row_maxima(all_terms.A, ones))
    return sp.csr_array(sp.diags_array(is_cancelled_row.astype(float)) @ all_terms.A)


def _compute_min_nonzero(magnitudes: Vector) -> float:
    minimum = magnitudes.min(initial=np.inf)  # much faster than masking, and a matrix seldom stores a zero
    return float(minimum if minimum > 0 else magnitudes[magnitudes > 0].min(initial=np.inf))
