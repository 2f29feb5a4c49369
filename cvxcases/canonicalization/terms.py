"""The magnitudes of the terms that each entry of a conic program was written in.

`sum(x - mean(x))` canonicalizes to coefficients of 1e-16. Only their terms, of magnitude 2, show that they have
cancelled. The terms come from the same pass, with every constant replaced by its magnitude and no negation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Vector, to_dense
from cvxcases.canonicalization.affine import AffineExpression
from cvxcases.canonicalization.assembly import Assembly
from cvxcases.canonicalization.builder import Bindings, Operand, is_complex
from cvxcases.canonicalization.canonicalizer import AFFINE_RULES, Canonicalizer
from cvxcases.canonicalization.internals import nodes
from cvxcases.canonicalization.numeric import compute_atom_value, compute_constant_value
from cvxcases.core.program import compute_inexact_magnitudes, map_entries

ENLARGEMENT = 2.0**-20  # far above rounding, and small enough for the second order of a product to be negligible


class TermMagnitudes(NamedTuple):
    A: sp.csr_array
    b: Vector
    c: Vector


def compute_term_magnitudes(
    objective: cp.Expression, constraints: list[cp.Constraint], is_in_objective: list[bool], assembly: Assembly
) -> tuple[TermMagnitudes, TermMagnitudes]:
    """Return, for each entry of the program, the sum of the magnitudes of its terms, and that of its inexact terms.

    Enlarging each inexact constant by a small fraction enlarges the first sum by that fraction of the second.
    `is_in_objective` is the program's result of `mask_objective_terms`, and `assembly` has its entries.
    """

    def compute_sums(enlargement: float) -> TermMagnitudes:
        canonicalizer = MagnitudeCanonicalizer(enlargement, [objective, *constraints])
        objective_terms = canonicalizer.convert_to_real(canonicalizer.get_result(objective))
        _, sums = canonicalizer.assemble_copy(objective_terms, is_in_objective)
        return TermMagnitudes(abs(sums.A), sums.b, sums.c)

    enlarged_sums = compute_sums(ENLARGEMENT)
    magnitudes = TermMagnitudes(abs(assembly.A), np.abs(assembly.b), np.abs(assembly.c))
    inexact_magnitudes = TermMagnitudes(*map(compute_inexact_magnitudes, magnitudes))
    if all(map(_is_own_only_term, magnitudes, inexact_magnitudes, enlarged_sums)):  # this saves a pass
        return magnitudes, inexact_magnitudes
    sums = compute_sums(0.0)
    inexact_sums = (abs(enlarged - plain) / ENLARGEMENT for enlarged, plain in zip(enlarged_sums, sums, strict=True))
    return sums, TermMagnitudes(*inexact_sums)


def _is_own_only_term(magnitudes: Any, inexact_magnitudes: Any, enlarged_sums: Any) -> bool:
    """Return whether each of the `enlarged_sums` is exactly what its entry would give if it were a single constant."""
    differs = enlarged_sums != magnitudes + ENLARGEMENT * inexact_magnitudes
    return not differs.sum()


class MagnitudeExpression(AffineExpression):
    """An expression in which nothing cancels."""

    __slots__ = ()

    def __neg__(self) -> Self:
        return type(self)(self.shape, self.rows, self.columns, self.coefficients, self.constant)


class MagnitudeCanonicalizer(Canonicalizer):
    """Adds the same columns and cones as `Canonicalizer`. Each inexact constant grows by the fraction `enlargement`."""

    expression_type = MagnitudeExpression

    def __init__(self, enlargement: float, *arguments: Any) -> None:
        self._enlargement = enlargement
        super().__init__(*arguments)

    def convert_data(self, value: Any) -> Any:
        if value.dtype.kind == "c":
            return self.convert_data(value.real) + 1j * self.convert_data(value.imag)
        if sp.issparse(value):
            return map_entries(sp.csr_array(value, copy=True), self.convert_data)
        return np.abs(value) + self._enlargement * compute_inexact_magnitudes(value)

    def _compute_data(self, atom: Any, operands: list[Operand]) -> Operand:
        if type(atom) not in AFFINE_RULES or any(map(is_complex, operands)):
            return self.convert_data(compute_constant_value(atom))
        if type(atom) is nodes.Negate:
            return operands[0]
        if type(atom) is nodes.Divide:
            return to_dense(operands[0]) * self.convert_data(1 / to_dense(compute_constant_value(atom.args[1])))
        return compute_atom_value(atom, operands)

    def _create_inner_canonicalizer(self, roots: Sequence[Any], bindings: Bindings) -> Canonicalizer:
        return MagnitudeCanonicalizer(self._enlargement, roots, bindings, self.column_count)
