"""Each rounding error bound holds in exact rational arithmetic, and fails if the unit roundoff is set to zero."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

from cvxcases.core import rounding
from cvxcases.core.rounding import Enclosure

to_fractions = np.vectorize(Fraction, otypes=[object])
rng = np.random.default_rng(0)
MATRIX = rng.standard_normal((12, 30)) * 10.0 ** rng.integers(-6, 6, 30)
NULL_VECTOR = np.linalg.svd(MATRIX)[2][-1]  # every sum in MATRIX @ NULL_VECTOR cancels
A, B = MATRIX[:2]
TALL_MATRIX = rng.random((1100, 3))


def contains_exact_value(enclosure, exact_value):
    is_within = abs(to_fractions(enclosure.value) - exact_value) <= to_fractions(enclosure.radius)
    return np.all(
        is_within & (to_fractions(enclosure.lower) <= exact_value) & (exact_value <= to_fractions(enclosure.upper))
    )


def check_combine_rows(matrix):
    value, gamma = rounding.combine_rows(matrix[:, 0], matrix)
    return contains_exact_value(
        Enclosure(value, gamma * (abs(matrix[:, 0]) @ abs(matrix))), to_fractions(matrix[:, 0]) @ to_fractions(matrix)
    )


def build_product_check(product, convert_matrix):
    return lambda: contains_exact_value(
        product(convert_matrix(MATRIX), NULL_VECTOR), to_fractions(MATRIX) @ to_fractions(NULL_VECTOR)
    )


BOUND_CHECKS = {
    "round_up": lambda: np.all(to_fractions(rounding.round_up(A * B / 3, 2)) >= to_fractions(A) * to_fractions(B) / 3),
    "round_down": lambda: np.all(
        to_fractions(rounding.round_down(A * B / 3, 2)) <= to_fractions(A) * to_fractions(B) / 3
    ),
    "add_enclosure": lambda: contains_exact_value(
        Enclosure(A, 0.0).add_enclosure(B), to_fractions(A) + to_fractions(B)
    ),
    "magnitude": lambda: np.all(
        to_fractions(Enclosure(A, abs(B)).magnitude) >= to_fractions(abs(A)) + to_fractions(abs(B))
    ),
    "bound_norm": lambda: all(
        Fraction(rounding.bound_norm(row)) ** 2 >= to_fractions(row) @ to_fractions(row) for row in MATRIX
    ),
    "combine_rows, one block": lambda: check_combine_rows(MATRIX),
    "combine_rows, two blocks": lambda: check_combine_rows(TALL_MATRIX),
} | {
    f"{product.__name__}, {convert_matrix.__name__}": build_product_check(product, convert_matrix)
    for product in (rounding.enclose_product, rounding.enclose_split_product, rounding.enclose_double_double_product)
    for convert_matrix in (np.asarray, sp.csr_array)
}


@pytest.mark.parametrize("name", BOUND_CHECKS)
def test_bound_holds_and_fails_with_zero_unit_roundoff(name, monkeypatch):
    assert BOUND_CHECKS[name]()
    monkeypatch.setattr(rounding, "UNIT_ROUNDOFF", 0.0)
    assert not BOUND_CHECKS[name]()


def test_two_sum_and_two_product_are_exact():
    assert np.all(sum(map(to_fractions, rounding.two_sum(A, B))) == to_fractions(A) + to_fractions(B))
    assert np.all(sum(map(to_fractions, rounding.two_product(A, B))) == to_fractions(A) * to_fractions(B))


def test_extended_precision_products_have_small_radii():
    assert np.all(rounding.enclose_split_product(MATRIX, NULL_VECTOR).radius <= 1e-19 * abs(MATRIX) @ abs(NULL_VECTOR))
    row_scaled_matrix = MATRIX * 2.0 ** np.arange(0, 240, 20)[:, None]
    assert np.all(
        rounding.enclose_double_double_product(row_scaled_matrix, NULL_VECTOR).radius
        <= 1e-24 * abs(row_scaled_matrix) @ abs(NULL_VECTOR)
    )


@pytest.mark.parametrize("convert_matrix", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("product", [rounding.enclose_split_product, rounding.enclose_double_double_product])
def test_blocked_product_encloses_exact_value(product, convert_matrix, monkeypatch):
    monkeypatch.setattr(rounding, "SPLIT_BLOCK_SIZE", 150)  # blocks of 5, 5 and 2 rows
    monkeypatch.setattr(rounding, "DOUBLE_DOUBLE_BLOCK_SIZE", 150)
    enclosure = product(convert_matrix(MATRIX), NULL_VECTOR)
    assert contains_exact_value(enclosure, to_fractions(MATRIX) @ to_fractions(NULL_VECTOR))
    assert np.all(enclosure.radius <= 1e-19 * abs(MATRIX) @ abs(NULL_VECTOR))


def test_blocked_matrix_matrix_product_encloses_exact_value(monkeypatch):
    monkeypatch.setattr(rounding, "SPLIT_BLOCK_SIZE", 150)
    other = np.c_[NULL_VECTOR, A]
    assert contains_exact_value(
        rounding.enclose_split_product(MATRIX, other), to_fractions(MATRIX) @ to_fractions(other)
    )


def test_double_double_product_is_used_only_for_inaccurate_rows(monkeypatch):
    monkeypatch.setattr(rounding, "MAX_DOUBLE_DOUBLE_SIZE", 0)
    split_radius = rounding.enclose_split_product(MATRIX, NULL_VECTOR).radius
    enclosure = rounding.enclose_product_within(MATRIX, NULL_VECTOR, np.median(split_radius))
    assert contains_exact_value(enclosure, to_fractions(MATRIX) @ to_fractions(NULL_VECTOR))
    assert ((enclosure.radius < split_radius) == (split_radius > np.median(split_radius))).all()
