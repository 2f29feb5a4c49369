"""Seeded random expression trees have the optimal value and the multipliers that CVXPY's own solve returns."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from pytest import approx

from cvxcases import solve
from cvxcases.canonicalization.canonical_problem import canonicalize_problem

SHAPES = [(), (1,), (3,), (4,), (2, 3), (3, 2), (3, 3), (2, 1), (2, 3, 2)]
CLARABEL_TOLERANCES = {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10, "tol_feas": 1e-10}


class TreeGenerator:
    """Draws expressions of a given shape and curvature. With `has_parameters`, some of the data are Parameters."""

    def __init__(self, seed, has_parameters=False):
        self.rng = np.random.default_rng(seed)
        self.variables = [cp.Variable(shape) for shape in ((), (4,), (2, 3))]
        self.has_parameters = has_parameters
        self.parameters = []
        self.subexpressions = {}  # by shape, so that some nodes have several parents

    def choose_item(self, items):
        return items[self.rng.integers(len(items))]

    def draw_data(self, shape):
        value = self.rng.standard_normal(shape)
        if not (self.has_parameters and self.rng.random() < 0.5):
            return cp.Constant(value)
        self.parameters.append(cp.Parameter(shape, value=value))
        return self.parameters[-1]

    def draw_leaf(self, shape):
        variable = cp.vec(self.choose_item(self.variables), order="F")
        indices = self.rng.integers(variable.size, size=int(np.prod(shape)))
        return cp.reshape(variable[indices], shape, order=self.choose_item("CF"))

    def draw_affine(self, shape, depth):
        if depth == 0:
            return self.draw_leaf(shape)
        if shape in self.subexpressions and self.rng.random() < 0.15:
            return self.subexpressions[shape]

        def draw(*child_shape):
            return self.draw_affine(child_shape, depth - 1)

        builders = [
            lambda: draw(*shape) - draw(*shape[1:]) + self.draw_data(shape),
            lambda: cp.multiply(self.draw_data(shape), draw(*shape)),
            lambda: -draw(*shape) / self.rng.uniform(0.5, 2, shape),
            lambda: draw(*shape[::-1]).T,
        ]
        if len(shape) < 3:
            builders += [lambda: cp.sum(draw(*shape, 2), axis=-1), lambda: draw(3, *shape)[1]]
        if shape:
            builders += [lambda: cp.cumsum(draw(*shape), axis=0), lambda: draw(2 * shape[0], *shape[1:])[::-2]]
        if len(shape) in (1, 2):
            builders += [
                lambda: self.draw_data((shape[0], 3)) @ draw(3, *shape[1:]),
                lambda: draw(*shape[:-1], 2) @ sp.csr_array(self.rng.standard_normal((2, shape[-1]))),
            ]
        if len(shape) == 1:
            builders += [lambda: cp.diag(draw(shape[0], shape[0])).flatten(order="F")]
        if len(shape) == 2:
            builders += [lambda: cp.vstack([draw(shape[1]) for _ in range(shape[0])])]
        self.subexpressions[shape] = self.choose_item(builders)()
        return self.subexpressions[shape]

    def draw_convex(self, shape, depth):
        def draw_affine(*child_shape):
            return self.draw_affine(child_shape, 2) / 3

        def draw_convex(*child_shape):
            return self.draw_convex(child_shape, depth - 1)

        builders = [
            lambda: cp.abs(draw_affine(*shape)),
            lambda: cp.square(draw_affine(*shape)),
            lambda: cp.huber(draw_affine(*shape), 0.4),
            lambda: cp.logistic(draw_affine(*shape)),
            lambda: -cp.minimum(draw_affine(*shape), draw_affine()),
        ]
        if len(shape) < 2:
            axis = len(shape) if shape else None
            builders += [lambda: cp.norm(draw_affine(*shape, 3), self.choose_item([1, 2, "inf"]), axis=axis)]
        if depth > 0:
            builders = [
                *builders[-2:],
                lambda: draw_convex(*shape) + self.rng.uniform(0.5, 2) * draw_convex(*shape) - draw_affine(*shape),
                lambda: cp.maximum(draw_convex(*shape), draw_affine(*shape)),
                lambda: cp.logistic(draw_convex(*shape)),
            ]
            if len(shape) < 2:
                axis = len(shape) if shape else None
                builders += [lambda: self.choose_item([cp.log_sum_exp, cp.max])(draw_convex(*shape, 2), axis=axis)]
        return self.choose_item(builders)()

    def draw_problem(self):
        """Return a problem with a planted interior point and a strongly convex objective, so with a unique solution."""
        for variable in self.variables:
            variable.value = self.rng.standard_normal(variable.shape)
        targets = [3 * self.rng.standard_normal(variable.shape) for variable in self.variables]
        objective = cp.sum(self.draw_convex(self.choose_item(SHAPES), 2))
        objective += sum(cp.sum_squares(x - target) for x, target in zip(self.variables, targets, strict=True))
        constraints = []
        for draw_expression in (self.draw_convex, self.draw_affine):
            expression = draw_expression(self.choose_item(SHAPES), 2)
            constraints.append(expression <= expression.value + self.rng.uniform(0.1, 1, expression.shape))
        expression = self.rng.standard_normal((2, 4)) @ self.variables[1] + self.draw_affine((2,), 3)
        constraints.append(expression == expression.value)
        return cp.Problem(cp.Minimize(objective), constraints)


@pytest.mark.parametrize("seed", range(80))
def test_solution_and_multipliers_equal_those_of_cvxpy(seed):
    problem = TreeGenerator(seed).draw_problem()
    problem.solve(solver="CLARABEL", **CLARABEL_TOLERANCES)
    expected_value = problem.value
    expected_point = [variable.value for variable in problem.variables()]
    expected_multipliers = [constraint.dual_value for constraint in problem.constraints]

    certificate = solve(problem, tol=1e-9)

    assert certificate.ok, certificate.reason
    assert problem.value == approx(expected_value, rel=1e-7)
    # A gap of 1e-8 determines the point and the multipliers to about its square root.
    for variable, expected in zip(problem.variables(), expected_point, strict=True):
        assert variable.value == approx(expected, abs=1e-3)
    for constraint, expected in zip(problem.constraints, expected_multipliers, strict=True):
        assert constraint.dual_value == approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_parameter_update_gives_the_program_of_a_new_canonicalization(seed):
    generator = TreeGenerator(seed, has_parameters=True)
    problem = generator.draw_problem()
    model = canonicalize_problem(problem)
    for factor in (0.0, 1.0, 1.0):  # zeros change the sparsity pattern
        for parameter in generator.parameters:
            if generator.rng.random() < 0.6:
                parameter.value = factor * generator.rng.standard_normal(parameter.shape)
        assert canonicalize_problem(problem, model) is model
        updated, expected = model.program, canonicalize_problem(problem).program
        assert np.array_equal(updated.A.toarray(), expected.A.toarray())
        assert np.array_equal(updated.P.toarray(), expected.P.toarray())
        assert np.array_equal(np.r_[updated.b, updated.c, updated.d], np.r_[expected.b, expected.c, expected.d])
