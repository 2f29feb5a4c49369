"""One-sided slopes (directional derivatives) of the optimal value, and the ranges on which they are constant.

With `L(x, z) = x'Px / 2 + c'x + d + z'(Ax - b)`, the slope is the minimum over the optimal `x` of the maximum over the
optimal `z` of the derivative of `L`. It is constant for as long as the `z` or the `x` that attains it stays optimal.
If an optimal face is curved, or the perturbation couples the two faces, the slope is computed as the limit of secants
between verified optima.

J. F. Bonnans and A. Shapiro, "Perturbation Analysis of Optimization Problems", 2000, on the optimal value function.
"""

import math

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.limits import report_progress
from cvxcases._utils.linalg import Array, Triplets, Vector
from cvxcases.duality.sensitivity.data_changes import Perturbation
from cvxcases.duality.sensitivity.optimum import Optimum, compute_accurate_minimum
from cvxcases.duality.sensitivity.weakly_active import WEAK_ACTIVITY_TOL
from cvxcases.verification.tolerance import DEFAULT_TOL

SECANT_STEPS = 1e-2 / 4.0 ** np.arange(7)  # relative to the scale of the perturbed quantity
SECANT_TOL = 1e-4  # the relative error at which the extrapolation has converged
MIN_STEP = 1e-11  # the relative step that confirms an infinite slope


def compute_slopes(optimum: Optimum, perturbation: Perturbation, *, with_ranges: bool) -> tuple[Vector, Vector]:
    """Return the slope of the optimal value along each direction of `perturbation`, and the range of each slope.

    A range is the largest step up to which the slope is constant. An unknown slope or range is NaN, and so is every
    range unless `with_ranges` is true.
    """
    n = optimum.x.size
    derivative = LagrangianDerivative(optimum, perturbation)
    slopes = derivative.sum_by_direction(derivative.term_values)
    absolute_sums = derivative.sum_by_direction(np.abs(derivative.term_values))
    slopes[derivative.find_coupled_directions()] = np.nan
    changes_matrix = derivative.find_directions_with(derivative.is_quadratic_term)
    is_linear = ~(changes_matrix | (derivative.depends_on_x & derivative.depends_on_z))
    has_range = is_linear & (optimum.is_linear and perturbation.is_affine and with_ranges)
    ranges = np.full(len(slopes), np.nan)
    is_attained_at_solution = np.ones(len(slopes), bool)

    is_varying = derivative.find_directions_with(derivative.is_varying_factor[0] | derivative.is_varying_factor[1])
    for k in np.flatnonzero(is_varying & ~np.isnan(slopes)).tolist():
        report_progress(f"slope {k + 1} of {len(slopes)}")
        increase, has_multiplier = derivative.compute_max_change(k, dual=True)
        decrease, has_slack = derivative.compute_max_change(k, dual=False)
        slopes[k] = slopes[k] + increase - decrease
        absolute_sums[k] = absolute_sums[k] + increase + decrease
        is_attained_at_solution[k] = increase == decrease == 0
        if has_range[k] and 0 < increase < np.inf:
            is_fixed = np.r_[np.zeros(n, bool), has_multiplier | optimum.program.is_equation]
            ranges[k] = optimum.primal_face.compute_max_steps(-derivative.z_gradients[[k]], is_fixed)[0]
        elif has_range[k] and 0 < decrease < np.inf:
            ranges[k] = optimum.dual_face.compute_max_steps(-derivative.x_gradients[[k]], has_slack[n:])[0]
    slopes[np.isfinite(slopes) & (np.abs(slopes) <= optimum.accuracy * absolute_sums)] = 0.0

    # Along the other directions, the stored solution `(x, z)` attains the slope.
    needs_range = has_range & is_attained_at_solution
    ranges[needs_range] = np.inf
    rhs_indices = np.flatnonzero(needs_range & derivative.depends_on_z)
    if rhs_indices.size:
        ranges[rhs_indices] = optimum.primal_face.compute_max_steps(-derivative.z_gradients[rhs_indices])
    cost_indices = np.flatnonzero(needs_range & derivative.depends_on_x)
    if cost_indices.size:
        ranges[cost_indices] = optimum.dual_face.compute_max_steps(-derivative.x_gradients[cost_indices])

    for k in np.flatnonzero(np.isnan(slopes) & ~derivative.is_unknown).tolist():
        report_progress(f"solving again, for slope {k + 1} of {len(slopes)}")
        slopes[k] = _estimate_slope_from_secants(optimum, perturbation, k, derivative.magnitudes[k])
        ranges[k] = np.nan
    slopes[derivative.is_unknown] = ranges[derivative.is_unknown] = np.nan
    ranges[has_range & np.isinf(slopes)] = 0.0
    # A negative weight on an atom makes only its epigraph variable unbounded, and not the user's problem.
    is_artifact = (slopes == -np.inf) & perturbation.violates_sign
    return np.where(is_artifact, np.nan, slopes), np.where(is_artifact, np.nan, ranges)


class LagrangianDerivative:
    """The derivative of `L` along each direction of a perturbation, as a sum of terms.

    Each term belongs to one direction, and is a coefficient times two factors, which are entries of `v = (x, z, 1)`.
    `factor_indices` and `is_varying_factor` have a row for each of the two factors, and a column for each term.
    """

    def __init__(self, optimum: Optimum, perturbation: Perturbation) -> None:
        self.optimum = optimum
        n = optimum.x.size
        v = np.r_[optimum.x, optimum.z, 1.0]
        self.direction_indices, flat_indices, coefficients, shape = Triplets.from_matrix(perturbation.derivatives)
        self.direction_count = shape[0]
        self.factor_indices = indices = np.array(np.divmod(flat_indices, v.size))
        self.term_values = coefficients * v[indices].prod(axis=0)

        # Row `k` of `gradients` is the gradient in `v` of the derivative along direction `k`.
        partial_derivatives = (coefficients * v[indices[::-1]]).ravel()
        coordinates = np.tile(self.direction_indices, 2), indices.ravel()
        gradients = sp.csr_array((partial_derivatives, coordinates), shape=(self.direction_count, v.size))
        gradients.eliminate_zeros()
        self.x_gradients, self.z_gradients = gradients[:, :n], gradients[:, n:-1]

        is_x, is_z = indices < n, (indices >= n) & (indices < v.size - 1)
        has_x_factor, has_z_factor = is_x[0] | is_x[1], is_z[0] | is_z[1]
        self.is_quadratic_term = (indices < v.size - 1).all(axis=0)  # from a change in `A` or `P`
        self.depends_on_x = self.find_directions_with(has_x_factor)
        self.depends_on_z = self.find_directions_with(has_z_factor)
        # The typical magnitude of each slope's terms.
        self.magnitudes = self.sum_by_direction(np.abs(coefficients) * optimum.magnitudes[indices].prod(axis=0))

        # A slope is unknown if it has a term with an unknown multiplier, and its other terms are negligible.
        has_unknown_factor = np.r_[np.zeros(n, bool), optimum.is_unknown, False][indices].any(axis=0)
        other_term_sums = self.sum_by_direction(np.where(has_unknown_factor, 0.0, np.abs(self.term_values)))
        is_negligible = other_term_sums <= WEAK_ACTIVITY_TOL * self.magnitudes
        self.is_unknown = self.find_directions_with(has_unknown_factor) & is_negligible

        self.is_varying_entry = np.zeros(v.size, bool)  # whether an entry of `v` varies over its optimal face
        if has_x_factor.any():
            self.is_varying_entry[:n] = optimum.primal_face.is_varying[:n]
        if has_z_factor.any():
            self.is_varying_entry[n:-1] = optimum.dual_face.is_varying
        self.is_varying_factor = self.is_varying_entry[indices]

    def sum_by_direction(self, values: Array) -> Vector:
        """Return, for each direction, the sum of `values` over its terms."""
        return np.bincount(self.direction_indices, values, self.direction_count).astype(float)

    def find_directions_with(self, term_mask: Array) -> Array:
        """Return a mask of the directions that have a term in `term_mask`."""
        return np.bincount(self.direction_indices[term_mask], minlength=self.direction_count) > 0

    def find_coupled_directions(self) -> Array:
        """Return a mask of the directions with a quadratic term whose factors both vary, or one of which is unbounded.

        Along such a direction, the optimal value may even be discontinuous.
        """
        varying_indices = np.unique(self.factor_indices[self.is_varying_factor & self.is_quadratic_term])
        unbounded_indices = [index for index in varying_indices if not _is_bounded_on_face(self.optimum, index)]
        is_unbounded = np.isin(self.factor_indices, unbounded_indices)
        has_two_varying_factors = self.is_varying_factor[0] & self.is_varying_factor[1]
        has_unbounded_factor = self.is_quadratic_term & (is_unbounded[0] | is_unbounded[1])
        return self.find_directions_with(has_two_varying_factors | has_unbounded_factor)

    def compute_max_change(self, k: int, *, dual: bool) -> tuple[float, Array]:
        """Return the maximum increase of derivative `k` over `z` if `dual` is true, else its maximum decrease over `x`.

        Also return the mask from `OptimalFace.compute_max_increase`, which is empty if no factor varies on that face.
        """
        gradients, offset, sign = (self.z_gradients, self.optimum.x.size, 1.0) if dual else (self.x_gradients, 0, -1.0)
        nonzeros = slice(*gradients.indptr[k : k + 2])
        indices, weights = gradients.indices[nonzeros], sign * gradients.data[nonzeros]
        if not self.is_varying_entry[offset + indices].any():
            return 0.0, np.zeros(0, bool)
        face = self.optimum.dual_face if dual else self.optimum.primal_face
        return face.compute_max_increase(indices, weights)


def _is_bounded_on_face(optimum: Optimum, index: int) -> bool:
    """Return whether entry `index` of `(x, z)` is bounded over its optimal face."""
    n = optimum.x.size
    face, face_index = (optimum.primal_face, index) if index < n else (optimum.dual_face, index - n)
    return all(face.compute_max_increase(np.array([face_index]), np.array([sign]))[0] < np.inf for sign in (1.0, -1.0))


def _estimate_slope_from_secants(optimum: Optimum, perturbation: Perturbation, k: int, magnitude: float) -> float:
    """Return the slope along direction `k` by Richardson extrapolation, once two successive estimates agree.

    If they never do, return NaN, or an infinite slope if even the smallest step makes the optimal value infinite.
    Return 0 only if the slope is negligible relative both to the objective and to `magnitude`, that of its own terms.
    """
    base_value, base_error = optimum.accurate_minimum
    scale = perturbation.scales[k]
    zero_tolerance = min(
        DEFAULT_TOL * optimum.scale / max(scale, perturbation.min_scale), SECANT_TOL * (magnitude or math.inf)
    )
    previous_secant = previous_estimate = value = math.nan
    for step in scale * SECANT_STEPS:
        try:
            value, error = compute_accurate_minimum(perturbation.build_program(k, step))
        except (ValueError, cp.DCPError):  # the perturbed problem is not convex
            return math.nan
        secant = (value - base_value) / step
        estimate = (4 * secant - previous_secant) / 3
        estimate_error = abs(estimate - previous_estimate) + 2 * (error + base_error) / step
        if estimate_error <= SECANT_TOL * abs(estimate) < math.inf:
            return estimate
        if abs(estimate) + estimate_error <= zero_tolerance:
            return estimate if abs(estimate) > estimate_error else 0.0
        previous_secant, previous_estimate = secant, estimate
    if not math.isinf(value):
        return math.nan
    min_step_value, _ = compute_accurate_minimum(perturbation.build_program(k, MIN_STEP * scale))
    return math.nan if math.isfinite(min_step_value) else value
