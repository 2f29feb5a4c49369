"""The value of one node from the values of its arguments, by the atom's own `numeric` wherever that is exact."""

from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Matrix, to_dense
from cvxcases.canonicalization.atoms import build_exact_atom, is_rounded, sort_nodes
from cvxcases.canonicalization.internals import get_selected_entries, nodes
from cvxcases.canonicalization.problems import UnverifiableError

# Their `numeric` accepts sparse matrices. A sparse constant can be too large to convert.
SPARSE_ATOMS = frozenset((nodes.MatMul, nodes.Negate, nodes.Slice, cp.transpose, nodes.QuadForm, *nodes.Wraps))
DENSE_TYPES = frozenset((np.ndarray, np.float64))


def get_leaf_value(leaf: Any) -> Matrix:
    """Return the value of a Constant or a Parameter, with the dtype that it was declared with."""
    value = leaf.value if leaf.sparse_idx is None else leaf.value_sparse
    if type(leaf) is cp.Constant and type(value) is np.ndarray and value.dtype == float:
        return value
    if value is None:
        raise UnverifiableError(f"'{leaf.name()}' has no value.")
    dtype = complex if leaf.is_complex() else float
    if sp.issparse(value) and value.ndim == 2:
        return sp.csr_array(value if leaf.is_complex() else value.real, dtype=dtype)
    array = to_dense(value)
    return np.asarray(array if leaf.is_complex() else array.real, dtype).reshape(leaf.shape)


def compute_atom_value(atom: Any, values: list[Any]) -> Matrix:
    """Return the value of `atom` in its own shape, given the `values` of its arguments."""
    kind, shape = type(atom), atom.shape
    if 0 in shape:
        return np.zeros(shape)
    if not DENSE_TYPES.issuperset(map(type, values)):
        if kind is nodes.Add and all(sp.issparse(value) and value.shape == shape for value in values):
            return sp.csr_array(sum(values[1:], values[0]))
        if kind not in SPARSE_ATOMS:
            values = [to_dense(value) for value in values]
    if kind is nodes.FancyIndex:  # its `key` is the caller's array, which may have changed
        value = values[0].ravel(order="F")[get_selected_entries(atom)]
    elif kind in (cp.PnormApprox, cp.GeoMeanApprox) and is_rounded(atom):
        value = build_exact_atom(atom, atom.args[0]).numeric(values)
    else:
        value = atom.numeric(values)
    if type(value) in DENSE_TYPES and value.shape == shape and value.dtype == float:
        return value
    return _normalize_value(atom, value)


def compute_constant_value(expression: cp.Expression) -> Matrix:
    """Return the value of an expression without variables."""
    if not expression.args:
        return get_leaf_value(expression)
    values: dict[int, Matrix] = {}
    for node in sort_nodes([expression], set())[0]:
        if node.args:
            values[id(node)] = compute_atom_value(node, [values[id(arg)] for arg in node.args])
        else:
            values[id(node)] = get_leaf_value(node)
    return values[id(expression)]


def _normalize_value(atom: Any, value: Any) -> Matrix:
    if sp.issparse(value) and value.ndim == 2 and value.shape == atom.shape:
        return sp.csr_array(value)
    value = to_dense(value).reshape(atom.shape)
    if value.dtype.kind != "c":
        return value.astype(float, copy=False)
    if not atom.is_real():
        return value
    # CVXPY takes a product for real if a factor's real part is tiny. In any other atom, an imaginary part is rounding.
    is_misclassified = isinstance(atom, nodes.Affine) and type(atom) is not nodes.Trace and value.imag.any()
    return value if is_misclassified else value.real
