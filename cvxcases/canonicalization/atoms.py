"""What CVXPY's atoms mean: their exact exponents, their inner expressions, and which of them it only approximates."""

from collections.abc import Iterable, Iterator
from typing import Any

import cvxpy as cp
import numpy as np

from cvxcases._utils.linalg import EPS, Vector
from cvxcases.canonicalization.internals import get_support_set, get_weighted_entries, nodes
from cvxcases.canonicalization.problems import UnverifiableError

APPROXIMATION_ADVICE = {
    "log_normcdf": "For log_normcdf(x) >= log(p), write x >= scipy.stats.norm.ppf(p).",
    "loggamma": "If an approximation is sufficient, write your own, such as a maximum of tangents.",
    "quantum_rel_entr": "For a constant Y, write -von_neumann_entr(X) - real(trace(X @ scipy.linalg.logm(Y))).",
}


def reject_approximated_atom(node: Any) -> None:
    """Raise `UnverifiableError` if `node` is, or is part of, CVXPY's approximation of a function."""
    name = _identify_approximation(node) or type(node).__name__
    if name in APPROXIMATION_ADVICE:
        raise UnverifiableError(
            f"CVXPY replaces {name} by an approximation, so nothing can be proved about it. "
            f"{APPROXIMATION_ADVICE[name]}"
        )


def _identify_approximation(node: Any) -> str | None:
    """Return the name of the function that CVXPY expanded to a fitted formula, as shown by its first coefficient."""
    if type(node) is cp.maximum and len(node.args) == 10:
        if any(np.all(constant.value == 2.18382) for constant in node.args[0].constants() if constant.size == 1):
            return "loggamma"
    elif type(node) is nodes.MatMul and node.args[0].shape == (7, 7):
        weights = node.args[0]
        if type(weights) is cp.Constant and weights.value.diagonal()[0] == np.sqrt(0.02301291):
            return "log_normcdf"
    return None


def is_rounded(node: Any) -> bool:
    """Return whether CVXPY has replaced the exponents of `node` by fractions that differ by more than rounding."""
    return getattr(node, "approx_error", 0.0) > 16 * EPS


def has_rational_exponents(atom: Any) -> bool:
    """Return whether CVXPY holds the exponents of a power, a p-norm or a geometric mean as exact fractions."""
    return type(atom) in (cp.PowerApprox, cp.PnormApprox, cp.GeoMeanApprox) and not is_rounded(atom)


def has_nonnegative_domain(power: Any) -> bool:
    """Return whether `power` requires `x >= 0`. CVXPY's domain does so for some even powers that it solves without."""
    p = float(power.p.value)
    if p <= 1:
        return p not in (0, 1)
    return not (np.log2(p).is_integer() or (type(power) is nodes.Power and p % 2 == 0))


def list_mean_weights(geo_mean: Any) -> Vector:
    """Return the weights that the user wrote, including the zeros."""
    has_weight = get_weighted_entries(geo_mean)
    weights = np.zeros(has_weight.size)
    weights[has_weight] = np.array(geo_mean.p, float)
    return weights


def build_exact_atom(atom: Any, arg: cp.Expression) -> cp.Expression:
    """Return a power, p-norm or geometric mean of `arg`, with the exponents that `atom` was written with."""
    if isinstance(atom, nodes.Power):
        return cp.power(arg, float(atom.p.value), approx=False)
    options = {"axis": atom.axis, "keepdims": atom.keepdims, "approx": False}
    if isinstance(atom, nodes.Pnorm):
        return cp.pnorm(arg, atom.original_p, **options)
    return cp.geo_mean(arg, list_mean_weights(atom), **options)


def list_operand_nodes(node: Any) -> list[Any]:
    """Return `node.args`, or the objective and the constraints of a partial optimum."""
    if type(node) is nodes.Partial:
        return [node.args[0].objective.expr, *node.args[0].constraints]
    return node.args


def list_inner_nodes(node: Any) -> list[Any]:
    """Return the expressions and constraints that `node` depends on, but that are not among its operands."""
    if isinstance(node, nodes.Perspective):
        return [node.f]
    if isinstance(node, nodes.Support):
        return get_support_set(node)[1]
    if isinstance(node, nodes.Huber | nodes.HuberPerspective):
        return [node.M]
    if isinstance(node, nodes.Power):
        return [node.p]
    if isinstance(node, cp.PowCone3D | cp.PowConeND):
        return [node.alpha]
    if isinstance(node, cp.Variable):
        return [bound for bound in node.bounds or () if isinstance(bound, cp.Expression)]
    return []


def walk_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield each node under `roots` once, including inner ones, in no particular order."""
    stack, visited_ids = list(roots), set()
    while stack:
        node = stack.pop()
        if id(node) not in visited_ids:
            visited_ids.add(id(node))
            stack += list_operand_nodes(node)
            stack += list_inner_nodes(node)
            yield node


def sort_nodes(roots: Iterable[Any], visited_ids: set[int]) -> tuple[list[Any], set[int]]:
    """Return the nodes under `roots` with each after its operands, and the ids of those that are used more than once.

    Nodes in `visited_ids` are omitted, and the others are added to it. There is no recursion, so any depth is allowed.
    """
    order: list[Any] = []
    shared_ids: set[int] = set()
    stack: list[tuple[Any, Iterator[Any]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            node_id = id(node)
            if node_id in visited_ids:
                shared_ids.add(node_id)
                continue
            visited_ids.add(node_id)
            if node.args:
                stack.append((node, iter(list_operand_nodes(node))))
                break
            order.append(node)
        else:
            order.append(stack.pop()[0])
    return order[:-1], shared_ids
