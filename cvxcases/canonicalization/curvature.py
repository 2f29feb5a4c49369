"""The rules of disciplined convex programming, applied to one node at a time.

CVXPY supplies each atom's curvature and monotonicity. Its own `is_dcp` would visit every affine node as well.

M. Grant, S. Boyd and Y. Ye, "Disciplined convex programming", 2006.
"""

from enum import Enum, auto
from typing import Any

import cvxpy as cp

from cvxcases.canonicalization.atoms import build_exact_atom, is_rounded
from cvxcases.canonicalization.builder import CurvatureError
from cvxcases.canonicalization.internals import nodes
from cvxcases.canonicalization.quadratic_forms import get_convexity_sign


class Curvature(Enum):
    """An affine node has the curvature None."""

    CONVEX = auto()
    CONCAVE = auto()


# The curvature that each argument of a constraint may have. The arguments of any other constraint must be affine.
ALLOWED_CURVATURES: dict[type, tuple[Curvature, ...]] = {
    cp.constraints.Inequality: (Curvature.CONVEX, Curvature.CONCAVE),
    cp.NonPos: (Curvature.CONVEX,),
    cp.NonNeg: (Curvature.CONCAVE,),
}


def compose_curvature(atom: Any, arg_curvatures: list[Curvature | None], is_affine_atom: bool) -> Curvature | None:
    """Return the curvature of `atom`, whose arguments have `arg_curvatures`. Raise `CurvatureError` if it has none."""
    if type(atom) is nodes.Partial:
        is_convex = isinstance(atom.args[0].objective, cp.Minimize)
        is_concave = not is_convex
        atom, arg_curvatures = None, arg_curvatures[:1]
    elif type(atom) is cp.transforms.indicator:
        return Curvature.CONVEX
    elif is_affine_atom:
        is_convex = is_concave = True
    elif type(atom) is nodes.QuadForm:
        sign = get_convexity_sign(atom)
        is_convex, is_concave = sign > 0, sign < 0
    else:
        atom = build_exact_atom(atom, atom.args[0]) if is_rounded(atom) else atom
        is_convex, is_concave = atom.is_atom_convex(), atom.is_atom_concave()

    for index, curvature in enumerate(arg_curvatures):
        if curvature is not None:
            is_increasing = atom is None or atom.is_incr(index)
            is_decreasing = atom is not None and atom.is_decr(index)
            is_convex = is_convex and (is_increasing if curvature is Curvature.CONVEX else is_decreasing)
            is_concave = is_concave and (is_decreasing if curvature is Curvature.CONVEX else is_increasing)
    if not (is_convex or is_concave):
        raise CurvatureError(f"{atom} is neither convex nor concave.")
    if is_convex and is_concave:
        return None
    return Curvature.CONVEX if is_convex else Curvature.CONCAVE


def require_convex_constraint(constraint: Any, arg_curvatures: list[Curvature | None]) -> None:
    allowed = ALLOWED_CURVATURES.get(type(constraint))
    for index, curvature in enumerate(arg_curvatures):
        if curvature is not None and (allowed is None or curvature is not allowed[index]):
            raise CurvatureError(
                f"{constraint.args[index]} is {curvature.name.lower()}, so {constraint} is not convex."
            )
