"""The scores `K s` in double-double arithmetic, for a `C` so large that their terms cancel.

Each number here is an `Enclosure` whose value is a `DoubleDouble`: the exact number is within `radius` of
`high + low`. Sums and products keep their leading rounding error exactly, and add the remaining errors to the radius.
This takes about fifty times as long as double precision.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal
from functools import cache
from typing import Any

import numpy as np

from cvxcases._utils.limits import has_time_remaining, report_progress
from cvxcases._utils.linalg import Array, Matrix, Vector, compute_squared_norms, split_into_slices, to_dense
from cvxcases._utils.threads import map_in_parallel
from cvxcases.cases.kernel.matrix import AnchoredMatrix, KernelMatrix, PolynomialMatrix, RbfMatrix
from cvxcases.core.rounding import (
    DoubleDouble,
    Enclosure,
    bound_sum_error,
    enclose_split_product,
    gamma,
    round_up,
    two_product,
    two_sum,
)

STRIP_ENTRY_COUNT = 30_000  # in a strip of rows; small enough that the many temporary arrays stay in the cache
STRIPS_PER_BATCH = 200  # between two checks of the deadline
TABLE_POINTS_PER_UNIT = 64  # `exp(-t)` is tabulated at this many values of `t` in each unit interval,
MAX_TABLE_ARGUMENT = 70  # from 0 up to this `t`


def compute_precise_scores(matrix: KernelMatrix, s: Vector) -> Enclosure:
    """Return an enclosure of `K s`, from entries of `K` that are accurate to about 19 digits.

    If the deadline expires, the radius is infinite.
    """
    rows, columns = np.arange(len(s)), np.flatnonzero(s)
    if not columns.size:
        return Enclosure(s, s)
    panel = _build_precise_panel(matrix, columns)
    nonzero_s = s[columns]

    @np.errstate(all="ignore")
    def compute_strip_scores(strip: slice) -> Enclosure:
        K, entry_errors = panel(rows[strip])
        radius = round_up((entry_errors + gamma(len(columns)) * abs(K.low)) @ np.abs(nonzero_s), len(columns) + 3)
        return enclose_split_product(K.high, nonzero_s).add_enclosure(K.low @ nonzero_s, radius)

    strips = split_into_slices(len(rows), 1 + STRIP_ENTRY_COUNT // len(columns))
    strip_scores: list[Enclosure] = []
    for batch in split_into_slices(len(strips), STRIPS_PER_BATCH):
        report_progress(f"verifying the kernel SVM in extended precision, {batch.start / len(strips):.0%}")
        if not has_time_remaining():
            return Enclosure(np.zeros(len(rows)), np.full(len(rows), np.inf))
        if matrix.nanoseconds_per_entry:
            strip_scores += map_in_parallel(compute_strip_scores, strips[batch])
        else:
            strip_scores += map(compute_strip_scores, strips[batch])
    values, radii = zip(*strip_scores, strict=True)
    return Enclosure(np.concatenate(values), np.concatenate(radii))


def _build_precise_panel(matrix: KernelMatrix, columns: Array) -> Callable[[Array], Enclosure]:
    """Return a function that computes a double-double enclosure of `K[rows][:, columns]` from `rows`."""
    if isinstance(matrix, AnchoredMatrix):
        shifts = -np.array([matrix.offsets, matrix.offset_errors])
        return lambda rows: _add_enclosures(
            _make_enclosure(matrix.get_entries(rows, columns), 0.0, matrix.input_error),
            _add_enclosures(_make_enclosure(*shifts[:, rows, None]), _make_enclosure(*shifts[:, columns])),
        )
    if not isinstance(matrix, RbfMatrix | PolynomialMatrix):
        exact_panel = matrix.build_panel(columns)
        return lambda rows: _make_enclosure(exact_panel(rows), np.zeros((len(rows), len(columns))))

    X, scale = matrix.A, _make_enclosure(matrix.gamma)
    head, tail = _split_head_and_tail(X, matrix.term_count)
    # Dot products of heads are exact. The other terms have an error within gamma (|head_i| |tail_j| + |tail_i| |x_j|).
    tail_norms = round_up(np.sqrt(compute_squared_norms(tail, axis=1)), matrix.term_count + 1)
    norms = round_up(np.sqrt(compute_squared_norms(X, axis=1)) + tail_norms, matrix.term_count + 2)
    tail_errors = bound_sum_error(tail_norms, 2 * matrix.term_count + 2)
    # The `high`, `low` and `radius` of each |x_i|^2.
    squared_norms = np.array(
        [compute_squared_norms(head, axis=1), (head * tail + tail * X).sum(axis=1), 2 * norms * tail_errors]
    )
    column_heads, column_tails, column_samples = head[columns].T, tail[columns].T, X[columns].T

    def compute_tile(rows: Array) -> Enclosure:
        # The dot products x_i.x_j.
        high = to_dense(head[rows] @ column_heads)
        low = to_dense(head[rows] @ column_tails + tail[rows] @ column_samples)
        radius = np.outer(norms[rows], tail_errors[columns]) + np.outer(tail_errors[rows], norms[columns])
        if isinstance(matrix, PolynomialMatrix):
            scaled_products = _multiply_enclosures(_make_enclosure(high, low, radius), scale)
            base = _add_enclosures(scaled_products, _make_enclosure(matrix.coef0))
            power = _make_enclosure(np.ones_like(high), np.zeros_like(high))
            for _ in range(matrix.degree):
                power = _multiply_enclosures(power, base)
            return power
        squared_norm_sums = _add_enclosures(
            _make_enclosure(*squared_norms[:, rows, None]), _make_enclosure(*squared_norms[:, columns])
        )
        squared_distances = _add_enclosures(squared_norm_sums, _make_enclosure(-2 * high, -2 * low, 2 * radius))
        return _enclose_negative_exp(_multiply_enclosures(squared_distances, scale))

    return compute_tile


def _split_head_and_tail(X: Matrix, term_count: int) -> tuple[Matrix, Matrix]:
    """Return `head` and `tail` with `X = head + tail`.

    The rows of `head` have so few significant bits that a dot product of two, with `term_count` terms, is exact.
    """
    row_exponents = np.frexp(to_dense(abs(X).max(axis=1)))[1]
    grid_spacing = np.ldexp(1.0, row_exponents - (52 - term_count.bit_length()) // 2)
    if isinstance(X, np.ndarray):
        head = np.rint(X / grid_spacing[:, None]) * grid_spacing[:, None]
    else:
        head, grid_spacing = X.copy(), np.repeat(grid_spacing, np.diff(X.indptr))
        head.data = np.rint(X.data / grid_spacing) * grid_spacing
    return head, X - head


def _make_enclosure(high: Any, low: Any = 0.0, radius: Any = 0.0) -> Enclosure:
    return Enclosure(DoubleDouble(high, low), radius)


def _add_enclosures(first: Enclosure, second: Enclosure) -> Enclosure:
    a, b = first.value, second.value
    high, roundoff = two_sum(a.high, b.high)
    radius = first.radius + second.radius + gamma(2) * (abs(roundoff) + abs(a.low) + abs(b.low))
    return _make_enclosure(high, roundoff + a.low + b.low, round_up(radius, 6))


def _multiply_enclosures(first: Enclosure, second: Enclosure) -> Enclosure:
    a, b = first.value, second.value
    high, roundoff = two_product(a.high, b.high)
    a_magnitude, b_magnitude = abs(a.high) + abs(a.low), abs(b.high) + abs(b.low)
    radius = (a_magnitude + first.radius) * (second.radius + gamma(4) * abs(b.low)) + gamma(2) * abs(roundoff)
    radius = radius + b_magnitude * (first.radius + gamma(4) * abs(a.low))
    return _make_enclosure(high, roundoff + a.high * b.low + a.low * (b.high + b.low), round_up(radius, 9))


def _enclose_negative_exp(t: Enclosure) -> Enclosure:
    """Return an enclosure of `exp(-t) = exp(-m) exp(m - t)`, where `m` is the nearest point of the table."""
    high, low = two_sum(t.value.high, t.value.low)
    is_negligible = high - 2 * t.radius > MAX_TABLE_ARGUMENT
    index = np.rint(np.fmin(np.fmax(high, 0.0), MAX_TABLE_ARGUMENT) * TABLE_POINTS_PER_UNIT)

    # m - t = x + x_low, to within `radius`.
    x, roundoff = two_sum(index / TABLE_POINTS_PER_UNIT, -high)
    x_low = roundoff - low
    radius = t.radius + gamma(1) * (abs(roundoff) + abs(low))

    # exp(x + x_low) = 1 + x + remainder, to within the first omitted term and the rounding of the other terms.
    series = x * x * np.polyval([1 / math.factorial(k) for k in range(9, 1, -1)], x)
    remainder = series + x_low * (1 + x + series)
    truncation_error = x**2 / TABLE_POINTS_PER_UNIT**8 / math.factorial(9)
    error = gamma(24) * (series + abs(x_low)) + truncation_error + x_low**2 + 2 * radius
    is_in_range = abs(x) + abs(x_low) + radius <= 1 / TABLE_POINTS_PER_UNIT
    exp_x = _add_enclosures(
        _make_enclosure(*two_sum(1.0, x)), _make_enclosure(remainder, 0.0, np.where(is_in_range, error, np.inf))
    )

    table_value = _make_enclosure(*_build_exp_table()[:, index.astype(np.intp)])
    product, product_radius = _multiply_enclosures(table_value, exp_x)
    return _make_enclosure(
        np.where(is_negligible, 0.0, product.high),
        np.where(is_negligible, 0.0, product.low),
        np.where(is_negligible, math.exp(1 - MAX_TABLE_ARGUMENT), product_radius),
    )


@cache
def _build_exp_table() -> Array:
    """Return the `high`, `low` and `radius` of each `exp(-m)`. Python's decimal exponential is correctly rounded."""
    context = Context(prec=40)
    indices = range(TABLE_POINTS_PER_UNIT * MAX_TABLE_ARGUMENT + 1)
    values = [context.exp(Decimal.from_float(-index / TABLE_POINTS_PER_UNIT)) for index in indices]
    high = np.array(values, float)
    low = np.array([context.subtract(value, Decimal.from_float(float(value))) for value in values], float)
    return np.array([high, low, gamma(2) ** 2 * high])
