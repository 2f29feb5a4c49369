"""The rule for variables: a column for each entry that its structure leaves free, and the cones of its attributes."""

import math

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, to_dense
from cvxcases.canonicalization.affine import AffineExpression, ComplexExpression
from cvxcases.canonicalization.builder import Operand, ProgramBuilder
from cvxcases.canonicalization.constraints import build_semidefinite_block
from cvxcases.canonicalization.problems import UnverifiableError


def canonicalize_variable(builder: ProgramBuilder, variable: cp.Variable) -> Operand:
    attributes = variable.attributes
    if attributes["boolean"] or attributes["integer"]:
        raise UnverifiableError(f"The variable '{variable.name()}' is not continuous.")
    if not variable.is_complex():
        x = _add_structured_variable(builder, variable)
        add_sign_constraints(builder, variable, x)
        if variable.bounds is not None:
            _add_bounds(builder, variable, x)
        return x
    if attributes["symmetric"]:
        raise UnverifiableError(
            f"CVXPY drops symmetric=True from the complex variable '{variable.name()}'. Write Z == Z.T as a constraint."
        )
    if attributes["imag"]:
        real_part = builder.expression_type.from_shape(variable.shape)
    else:
        real_part = _add_structured_variable(builder, variable)
    z = ComplexExpression(real_part, _add_structured_variable(builder, variable, is_imaginary=True))
    if attributes["PSD"] or attributes["NSD"]:
        builder.blocks.append(build_semidefinite_block(z if attributes["PSD"] else ComplexExpression(-z.real, -z.imag)))
    return z


def add_sign_constraints(builder: ProgramBuilder, variable: cp.Variable, x: AffineExpression) -> None:
    """Constrain the real expression `x` as the sign and definiteness attributes of `variable` require."""
    attributes = variable.attributes
    if attributes["nonneg"] or attributes["pos"]:
        builder.add_inequalities(_select_free_entries(variable, x))
    if attributes["nonpos"] or attributes["neg"]:
        builder.add_inequalities(-_select_free_entries(variable, x))
    if attributes["PSD"] or attributes["NSD"]:
        builder.blocks.append(build_semidefinite_block(x if attributes["PSD"] else -x))


def _add_structured_variable(
    builder: ProgramBuilder, variable: cp.Variable, is_imaginary: bool = False
) -> AffineExpression:
    """Return the real part of `variable`, or its imaginary part, which is skew-symmetric if it is Hermitian."""
    attributes, shape = variable.attributes, variable.shape
    pattern = _get_sparsity_pattern(variable)
    if pattern is not None:
        return builder.add_variable(pattern.shape).scatter_entries(pattern, shape)
    if not (attributes["symmetric"] or attributes["hermitian"] or attributes["PSD"] or attributes["NSD"]):
        return builder.add_variable(shape)
    i, j = np.triu_indices(shape[-1], k=int(is_imaginary))
    triangle = builder.add_variable((*shape[:-2], i.size))
    if is_imaginary:
        indices = np.arange(math.prod(shape)).reshape(shape)
        upper, lower = indices[..., i, j].ravel(), indices[..., j, i].ravel()
        return triangle.scatter_entries(upper, shape) - triangle.scatter_entries(lower, shape)
    sources = np.empty(shape, int)
    sources[..., i, j] = sources[..., j, i] = triangle.indices
    return triangle.select_entries(sources)


def _get_sparsity_pattern(variable: cp.Variable) -> Array | None:
    """Return the entries of a sparse or diagonal `variable` that may be nonzero, or None for any other variable."""
    if variable.sparse_idx is not None:
        return np.ravel_multi_index(variable.sparse_idx, variable.shape)
    if not variable.attributes["diag"]:
        return None
    order = variable.shape[-1]
    return (order**2 * np.arange(variable.size // order**2)[:, None] + (order + 1) * np.arange(order)).ravel()


def _select_free_entries(variable: cp.Variable, x: AffineExpression) -> AffineExpression:
    pattern = _get_sparsity_pattern(variable)
    return x if pattern is None else x.select_entries(pattern)


def _add_bounds(builder: ProgramBuilder, variable: cp.Variable, x: AffineExpression) -> None:
    """An infinite bound adds no row, unless it is a Parameter, which may become finite."""
    x = _select_free_entries(variable, x)
    for bound, is_lower in zip(variable.bounds, (True, False), strict=True):
        if isinstance(bound, cp.Expression):
            values = to_dense(builder.read_value(bound, is_affine=True))
        else:
            values = bound.toarray()[variable.sparse_idx] if sp.issparse(bound) else np.asarray(bound, float)
        values = np.broadcast_to(values.ravel(), x.size)
        entries = x.reshape((x.size,))
        is_finite = values != (-np.inf if is_lower else np.inf)
        if not (isinstance(bound, cp.Expression) or is_finite.all()):
            entries, values = x.select_entries(np.flatnonzero(is_finite)), values[is_finite]
        if entries.size:
            limits = builder.convert_to_real(builder.convert_data(values))
            builder.add_inequalities(entries - limits if is_lower else limits - entries)
