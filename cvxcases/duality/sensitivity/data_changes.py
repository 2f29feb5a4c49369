"""Perturbations of a conic program's data: of the constant side of a constraint, or of a Parameter."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import report_progress
from cvxcases._utils.linalg import Array, Vector
from cvxcases._utils.threads import cached_property
from cvxcases.canonicalization.canonical_problem import CanonicalProblem, canonicalize_problem
from cvxcases.canonicalization.internals import get_dense_value, hide_values
from cvxcases.canonicalization.problems import project_onto_structure
from cvxcases.core.program import ConicProgram
from cvxcases.duality.continuous_model import ContinuousModel
from cvxcases.duality.sensitivity.optimum import Optimum
from cvxcases.verification.residuals import compute_row_maxima
from cvxcases.verification.tolerance import DEFAULT_DATA_ERROR

DIFFERENCE_STEP = 2.0**-17  # the relative finite-difference step, for a Parameter in which the data is not affine


class Perturbation(NamedTuple):
    """Directions in which the data of a program can change.

    The Lagrangian `L` is a quadratic form in `v = (x, z, 1)`. Row `k` of `derivatives` is the flattened derivative of
    its matrix along direction `k`, or NaN if that is unknown. `scales[k]` is the magnitude of the quantity that
    direction `k` changes, and `build_program(k, step)` returns the program after that quantity has changed by `step`.
    """

    derivatives: sp.csr_array
    is_affine: bool  # whether the data is affine in the step
    scales: Vector
    build_program: Callable[[int, float], ConicProgram]
    min_scale: float = 1.0  # a lower limit on `scales` in the test for a negligible slope, for a tiny Parameter
    violates_sign: Array | bool = False  # whether any positive step violates the Parameter's declared sign

    def negate_directions(self) -> Perturbation:
        """Return the perturbation with each direction negated."""
        return self._replace(derivatives=-self.derivatives, build_program=lambda k, step: self.build_program(k, -step))


def build_rhs_perturbation(optimum: Optimum, directions: sp.csr_array) -> Perturbation:
    """Return the perturbation of the right-hand side `b` of `optimum.program` along each row of `directions`."""
    program = optimum.program
    direction_count, m = directions.shape
    n = optimum.x.size
    order = n + m + 1
    # In the Lagrangian's matrix, `-b[i]` is in row `n + i` of the last column.
    flat_indices = (n + directions.indices.astype(np.int64)) * order + order - 1
    derivatives = sp.csr_array((-directions.data, flat_indices, directions.indptr), shape=(direction_count, order**2))
    scales = 1 / compute_row_maxima(abs(directions), 1 / optimum.row_sizes)

    def build_program(k: int, step: float) -> ConicProgram:
        return replace(program, b=program.b + step * directions[[k]].toarray()[0])

    return Perturbation(derivatives, is_affine=True, scales=scales, build_program=build_program, min_scale=0.0)


class ParameterDifferentiator:
    """Differentiate a program's data in each Parameter, at the values that the Parameters had at construction.

    A `delta` is a change in a Parameter as a real vector: one component for each entry, or two if it is complex.
    """

    def __init__(self, continuous_model: ContinuousModel, optimum: Optimum) -> None:
        problem = continuous_model.problem
        self._problem = problem
        self._objective = problem.objective
        self._snapshot = optimum.model.parameters
        parameters = self._snapshot.parameters
        has_callback = any(isinstance(parameter, cp.CallbackParam) for parameter in parameters)
        if optimum.model.is_logarithmic:  # the logarithm of a variable's bound is a callback that hides its Parameters
            parameters = continuous_model.original.parameters()
        self.parameters = list({id(parameter): parameter for parameter in parameters}.values())
        self._base_values = {id(parameter): np.array(get_dense_value(parameter)) for parameter in self.parameters}
        self._nonaffine_ids = optimum.model.nonaffine_parameter_ids
        if has_callback:  # it may use any other Parameter
            self._nonaffine_ids = set(self._base_values)
        self._base_structure = _get_structure_key(optimum.model)
        self._base_backward_error = optimum.model.backward_error
        self._last_model: CanonicalProblem | None = None
        self._affine_derivatives: dict[int, sp.csr_array] = {}  # by the `id` of the Parameter

    def build_perturbation(self, parameter: cp.Parameter, sign: float) -> Perturbation:
        """Return a direction for each real component of `parameter`: an increase if `sign > 0`, else a decrease."""
        if self._problem.objective is not self._objective or self._snapshot.has_changed_bounds():
            raise ValueError(
                f"Cannot compute the slopes in '{parameter.name()}': the objective of problem or a variable's bound "
                "has changed since this report was created. Solve it, and call sensitivity(problem) again."
            )
        components = self._get_components(parameter)
        scales = np.where(components != 0, np.abs(components), np.abs(components).max(initial=0.0) or 1.0)

        def build_program(k: int, step: float) -> ConicProgram:
            return self._build_perturbed_program(parameter, _build_coordinate_step(k, step, components.size))

        if id(parameter) not in self._affine_derivatives and id(parameter) not in self._nonaffine_ids:
            with suppress(ValueError):
                step = 2.0 ** np.frexp(scales.max())[1]
                self._affine_derivatives[id(parameter)] = self._compute_affine_derivatives(parameter, step)
        is_affine = id(parameter) in self._affine_derivatives
        if is_affine:
            derivatives = self._affine_derivatives[id(parameter)]
        else:
            steps = sign * DIFFERENCE_STEP * scales
            derivatives = sp.vstack([self._estimate_derivative(parameter, k, steps[k]) for k in range(len(steps))])
        violates_sign = (components == 0) & (parameter.is_nonpos() if sign > 0 else parameter.is_nonneg())
        increase = Perturbation(
            sp.csr_array(derivatives), is_affine, scales, build_program, violates_sign=violates_sign
        )
        return increase if sign > 0 else increase.negate_directions()

    @cached_property
    def _base_program(self) -> ConicProgram:
        """The unperturbed program. It is canonicalized like the perturbed ones, so unchanged data cancels exactly."""
        return self._canonicalize_with_values(self._base_values)

    @cached_property
    def _base_lagrangian(self) -> sp.csr_array:
        return _flatten_lagrangian(self._base_program)

    def _get_components(self, parameter: cp.Parameter) -> Vector:
        """Return the base value of `parameter` as a real vector, with real and imaginary parts interleaved."""
        dtype = complex if parameter.is_complex() else float
        return np.array(self._base_values[id(parameter)], dtype).ravel().view(float)

    def _compute_affine_derivatives(self, parameter: cp.Parameter, step: float) -> sp.csr_array:
        """Return the derivative of the Lagrangian's matrix in each component of `parameter`, in which it is affine.

        Usually each data entry depends on at most one component, and then three differences suffice. A uniform `delta`
        gives the rates, one that encodes each component's index identifies the components, and a random one checks the
        result. Otherwise each component needs a difference of its own.
        """
        count = self._get_components(parameter).size
        if count > 3:
            random_delta = np.random.default_rng(0).uniform(1, 2, count)
            deltas = np.ones(count), 1 + np.arange(count) / count, random_delta
            rates, encoded, check = (self._compute_difference(parameter, step * delta) / step for delta in deltas)
            if np.array_equal(rates.indices, encoded.indices) and np.array_equal(rates.indices, check.indices):
                decoded = np.rint((encoded.data / rates.data - 1) * count)
                component_indices = np.clip(decoded, 0, count - 1).astype(int)
                if np.allclose(rates.data * random_delta[component_indices], check.data, rtol=1e-9, atol=0.0):
                    return sp.csr_array((rates.data, (component_indices, rates.indices)), shape=(count, rates.shape[1]))
        return sp.vstack(
            [self._compute_difference(parameter, _build_coordinate_step(k, step, count)) / step for k in range(count)]
        )

    def _estimate_derivative(self, parameter: cp.Parameter, k: int, step: float) -> sp.csr_array:
        """Return a one-sided, second-order finite difference in component `k`, or NaN if the data is not smooth."""
        delta = _build_coordinate_step(k, step, self._get_components(parameter).size)
        with suppress(ValueError, cp.DCPError):
            full_secant = self._compute_difference(parameter, delta) / step
            half_secant = self._compute_difference(parameter, delta / 2) / (step / 2)
            if np.abs((full_secant - half_secant).data).sum() <= 1e-3 * np.abs(half_secant.data).sum():
                return 2 * half_secant - full_secant
        order = sum(self._base_program.A.shape) + 1
        return sp.csr_array(([np.nan], [0], [0, 1]), shape=(1, order**2))

    def _compute_difference(self, parameter: cp.Parameter, delta: Vector) -> sp.csr_array:
        """Return the change in the Lagrangian's matrix, as one row, when `delta` is added to `parameter`."""
        base_lagrangian = self._base_lagrangian  # first, because its canonicalization replaces `_last_model`
        program = self._build_perturbed_program(parameter, delta)
        assert self._last_model is not None
        if _get_structure_key(self._last_model) != self._base_structure:
            raise ValueError(f"Perturbing '{parameter.name()}' changes the cones of the canonical program.")
        return sp.csr_array(_flatten_lagrangian(program) - base_lagrangian)

    def _build_perturbed_program(self, parameter: cp.Parameter, delta: Vector) -> ConicProgram:
        """Return the program with `delta` added to `parameter`.

        `delta` is projected onto the Parameter's declared structure, which distributes it among the tied entries.
        """
        if isinstance(parameter, cp.CallbackParam):
            raise ValueError(f"Cannot perturb '{parameter.name()}': the value of a CallbackParam cannot be set.")
        report_progress(f"entry {np.abs(delta).argmax() + 1} of {delta.size} in '{parameter.name()}'")
        shaped_delta = delta.view(complex if parameter.is_complex() else float).reshape(parameter.shape)
        value = self._base_values[id(parameter)] + project_onto_structure(parameter, shaped_delta)
        return self._canonicalize_with_values(self._base_values | {id(parameter): value})

    def _canonicalize_with_values(self, values: dict[int, Array]) -> ConicProgram:
        """Return the program for `values`, which is keyed by Parameter `id`. The Parameters are restored afterward."""
        with hide_values(self.parameters):
            for parameter in self.parameters:
                parameter.save_value(values[id(parameter)])
            previous, self._last_model = self._last_model, None  # a failed update leaves it invalid
            self._last_model = canonicalize_problem(self._problem, previous)
        if self._last_model.backward_error > self._base_backward_error:
            raise ValueError("A matrix is not semidefinite at the perturbed Parameter values.")
        return replace(self._last_model.program, data_error=DEFAULT_DATA_ERROR)


def _flatten_lagrangian(program: ConicProgram) -> sp.csr_array:
    """Return the matrix of the Lagrangian, as a quadratic form in `(x, z, 1)`, as one row."""
    blocks = [
        [program.P / 2, sp.csr_array(program.A.T.shape), sp.csr_array(program.c[:, None])],
        [program.A, None, sp.csr_array(-program.b[:, None])],
        [None, None, sp.csr_array([[program.d]])],
    ]
    return sp.csr_array(sp.block_array(blocks).reshape(1, -1))


def _build_coordinate_step(index: int, step: float, size: int) -> Vector:
    """Return a vector of length `size` with `step` at `index` and zeros elsewhere."""
    return step * np.eye(1, size, index)[0]


def _get_structure_key(model: CanonicalProblem) -> list[object]:
    """Return a key that is equal for two canonicalizations only if they differ in nothing but their data."""
    cones = [getattr(cone, field.name).tobytes() for cone in model.program.cones for field in fields(cone)]
    return [model.program.A.shape, model.nonaffine_parameter_ids, cones]
