"""Small convex models that cover CVXPY's atoms, cones and attributes. Each of `MODELS` builds a new problem."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp

from cvxcases import certify
from cvxcases.canonicalization import internals

# This warning is an error by default. The mark is for tests that accept a failed certificate whose bounds are valid.
MAY_BE_UNCERTIFIED = pytest.mark.filterwarnings("ignore:The answer could not be certified")
IS_CVXPY_1_9 = cp.__version__.startswith("1.9.")
NEEDS_CVXPY_1_10 = pytest.mark.skipif(IS_CVXPY_1_9, reason="CVXPY 1.9 cannot build or solve this model")

rng = np.random.default_rng(0)
A, b, c = rng.standard_normal((7, 4)), rng.standard_normal(7), rng.standard_normal(4)
M = rng.standard_normal((3, 4))
S = M @ M.T + np.eye(3)
C = M[:, :3] + M[:, :3].T
Z = rng.standard_normal((3, 3)) + 1j * rng.standard_normal((3, 3))
H = Z + Z.conj().T
signs = np.sign(b)


def minimize(objective, *constraints):
    return cp.Problem(cp.Minimize(objective), list(constraints))


def maximize(objective, *constraints):
    return cp.Problem(cp.Maximize(objective), list(constraints))


def with_variables(*shapes, **attributes):
    """Return a decorator that converts a function of variables to a builder without arguments.

    The builder passes one new variable for each of `shapes`. `attributes` apply to the first variable only.
    """

    def bind_model(model):
        def build_problem():
            first_variable = cp.Variable(shapes[0], **attributes)
            return model(first_variable, *(cp.Variable(shape) for shape in shapes[1:]))

        return build_problem

    return bind_model


with_vector = with_variables(4)
with_symmetric_matrix = with_variables((3, 3), symmetric=True)

MODELS = {
    "lp": with_vector(lambda x: minimize(c @ x + 3, A @ x <= 1, x >= -2, x <= 2)),
    "lp maximize": with_vector(lambda x: maximize(c @ x - 1, cp.sum(x) == 1, x >= 0)),
    "lp sparse": with_vector(
        lambda x: minimize(c @ x, sp.csr_array(A) @ x <= 1, cp.NonNeg(x + 2), cp.Zero(x[0] - x[1]))
    ),
    "lp scalar constraints": with_vector(lambda x: minimize(c @ x, *(x[i] >= -i for i in range(4)), cp.sum(x) <= 1)),
    "lp broadcast": with_variables((3, 4))(lambda X: minimize(cp.sum(cp.multiply(M, X)), c <= X, 5 + M[:, :1] >= X)),
    "lp three axes": with_variables((2, 3, 4))(
        lambda X: minimize(cp.sum(cp.multiply(M, X)), cp.sum(X, axis=2) == 1, X >= 0)
    ),
    "lp stacked": with_vector(lambda x: minimize(c @ x, cp.hstack([x, 1.0, -x[[0, 1, 3, 2]]]) <= 2, cp.cumsum(x) <= 1)),
    "lp parameter": with_vector(lambda x: minimize(cp.Parameter(4, value=c) @ x, cp.abs(x) <= cp.Parameter(value=2.0))),
    "least squares": with_vector(lambda x: minimize(cp.sum_squares(A @ x - b))),
    "qp": with_variables(3)(lambda x: minimize(cp.quad_form(x, S) + c[:3] @ x, cp.sum(x) == 1, x / 2 >= 0.1)),
    "qp sparse": with_variables(3)(lambda x: minimize(cp.quad_form(x, cp.psd_wrap(sp.csc_array(S))), x >= 1)),
    "qp maximize": with_vector(lambda x: maximize(c @ x - cp.sum(cp.square(x - 1)) + 2, x <= 1)),
    "qcqp": with_vector(lambda x: minimize(c @ x, cp.sum_squares(x) <= 1, cp.quad_form(x[:3], S) <= 1)),
    "convolution": with_vector(lambda x: minimize(cp.sum_squares(cp.convolve(c, x) - b), cp.diff(x) >= 0)),
    "kronecker": with_variables((2, 2))(
        lambda X: minimize(cp.sum_squares(cp.kron(M[:2, :2], X) - cp.kron(X.T, C[:2, :2]) - A[:4]))
    ),
    "lasso": with_vector(lambda x: minimize(cp.sum_squares(A @ x - b) + 2 * cp.norm1(x))),
    "hinge": with_vector(lambda x: minimize(cp.sum(cp.pos(1 - cp.multiply(signs, A @ x))) + cp.sum_squares(x))),
    "chebyshev": with_vector(lambda x: minimize(cp.norm_inf(A @ x - b))),
    "l1 ball": with_vector(lambda x: minimize(cp.norm(A @ x - b), cp.norm1(x) <= 0.3)),
    "huber": with_vector(lambda x: minimize(cp.sum(cp.huber(A @ x - 3 * b)))),
    "p-norm": with_vector(lambda x: minimize(cp.pnorm(A @ x - b, 3))),
    "largest": with_vector(lambda x: minimize(cp.sum_largest(A @ x - b, 3) + cp.max(cp.abs(x)), cp.min(x) >= -1)),
    "entropy": with_vector(lambda x: maximize(cp.sum(cp.entr(x)), cp.sum(x) == 1, c @ x >= c.mean() + 0.1)),
    "logistic": with_vector(lambda x: minimize(cp.sum(cp.logistic(-cp.multiply(signs, A @ x))) + cp.norm(x))),
    "log sum exp": with_vector(lambda x: minimize(cp.log_sum_exp(A @ x + b), cp.norm(x) <= 1)),
    "water filling": with_vector(lambda x: maximize(cp.sum(cp.log(x + np.abs(c) + 1)), x >= 0, cp.sum(x) == 1)),
    "divergence": with_vector(lambda x: minimize(cp.sum(cp.kl_div(x, np.abs(c))), cp.sum(x) == 1)),
    "geometric mean": with_vector(lambda x: maximize(cp.geo_mean(x), np.abs(c) @ x <= 1)),
    "roots": with_vector(lambda x: minimize(cp.sum(cp.inv_pos(x) - cp.sqrt(x)), cp.sum(x) <= 2)),
    "quad over lin": with_variables(4, ())(lambda x, t: minimize(cp.quad_over_lin(A @ x - b, t) + t)),
    "perspective": with_variables((), 4, nonneg=True)(
        lambda s, x: minimize(cp.perspective(cp.sum_squares(x - c), s) + s, x[0] == 2)
    ),
    "support function": with_variables(4, 4)(
        lambda x, u: minimize(cp.suppfunc(u, [cp.norm(u) <= 1])(x - c) + cp.sum_squares(x))
    ),
    "nuclear norm": with_variables((3, 4))(lambda X: minimize(cp.normNuc(X) + cp.sum_squares(X - M))),
    "spectral norm": with_variables((3, 4))(lambda X: minimize(cp.sigma_max(X - M), cp.sum(X, axis=0) == 0)),
    "log det": with_symmetric_matrix(lambda X: maximize(cp.log_det(X), cp.trace(S @ X) <= 1)),
    "eigenvalue": with_variables(3)(lambda x: minimize(cp.lambda_max(C + cp.diag(x)), cp.sum(x) == 0)),
    "matrix fraction": with_symmetric_matrix(
        lambda X: minimize(cp.matrix_frac(c[:3], X), cp.trace(X) <= 1, X >> 0.1 * np.eye(3))
    ),
    "soc": with_variables(4, ())(lambda x, t: minimize(t, cp.SOC(t, A @ x - b))),
    "soc columns": with_variables((3, 4))(lambda X: minimize(cp.sum(cp.multiply(M, X)), cp.SOC(np.arange(1.0, 5), X))),
    "soc rows": with_variables((3, 4), 3)(
        lambda X, t: minimize(cp.sum(t), cp.SOC(t, X - M, axis=1), cp.sum(X, axis=0) == 1)
    ),
    "rotated soc": with_variables(4, (), ())(lambda x, t, u: minimize(t + 2 * u, cp.RSOC(t, u, A @ x - b))),
    "rotated soc batch": with_variables(4, 4)(lambda t, u: minimize(cp.sum(t + 2 * u), cp.RSOC(t, u, M))),
    "psd": with_symmetric_matrix(lambda X: minimize(cp.trace(C @ X), X >> 0, cp.diag(X) == 1)),
    "psd unsymmetric": with_variables((3, 3))(lambda X: minimize(cp.sum_squares(X - M[:, :3]), X >> 0)),
    "psd batch": with_variables((2, 3, 3), symmetric=True)(
        lambda X: minimize(cp.sum_squares(X - np.stack([C, -C])), X >> 0)
    ),
    "exp cone": with_variables(4, 4)(lambda x, z: minimize(cp.sum(z) - np.abs(c) @ x, cp.ExpCone(x, np.ones(4), z))),
    "exp cone matrix": with_variables((3, 4))(lambda Z: minimize(cp.sum(Z), cp.ExpCone(M, 1 + np.abs(M), Z))),
    "power cone": with_variables(4, 4)(
        lambda x, y: minimize(cp.sum(x + y), cp.PowCone3D(x, y, c, [0.2, 0.4, 0.6, 0.8]))
    ),
    "power cone scalar": with_variables((), ())(lambda x, y: minimize(x + y, cp.PowCone3D(x, y, 2.0, 0.3))),
    "power cone nd": with_variables(3, ())(
        lambda w, z: maximize(z, cp.PowConeND(w, z, np.array([0.2, 0.3, 0.5])), cp.sum(w) <= 1)
    ),
    "power cone nd rows": with_variables((4, 3))(
        lambda W: minimize(cp.sum(W), cp.PowConeND(W, c, np.tile([0.2, 0.3, 0.5], (4, 1)), axis=1))
    ),
    "nonneg": with_variables(4, nonneg=True)(lambda x: minimize(cp.sum_squares(A @ x - b))),
    "nonpos": with_variables(4, nonpos=True)(lambda x: minimize(cp.norm1(A @ x - b))),
    "sign needed for dcp": with_variables(4, nonneg=True)(lambda x: minimize(cp.square(cp.max(x)) - np.abs(c) @ x)),
    "bounds": with_variables(4, bounds=[np.array([-1, -np.inf, 0, -2]), 1.0])(
        lambda x: minimize(cp.sum_squares(x - 3 * c))
    ),
    "psd variable": with_variables((3, 3), PSD=True)(lambda X: minimize(cp.trace(C @ X), cp.trace(X) == 1)),
    "nsd variable": with_variables((3, 3), NSD=True)(lambda X: minimize(cp.norm(X - C, "fro"))),
    "doubly nonnegative": with_variables((3, 3), PSD=True, nonneg=True)(lambda X: minimize(cp.sum_squares(X - C))),
    "diagonal": with_variables((3, 3), diag=True)(lambda X: minimize(cp.trace(X), X >> C)),
    "sparsity": with_variables((3, 4), sparsity=([0, 1, 2], [1, 1, 3]))(
        lambda X: minimize(cp.sum_squares(X - M), X <= 0.1)
    ),
    "complex": with_variables(3, complex=True)(lambda z: minimize(cp.sum_squares(Z @ z - 1), cp.sum(cp.conj(z)) == 1j)),
    "complex modulus": with_variables(3, complex=True)(
        lambda z: maximize(cp.real(Z[0] @ z) + cp.imag(z[0]), cp.abs(z) <= 1)
    ),
    "imaginary": with_variables(3, imag=True)(lambda z: minimize(cp.norm(z - Z[0]), cp.imag(z) <= 0.1)),
    "hermitian": with_variables((3, 3), hermitian=True)(
        lambda X: minimize(cp.real(cp.trace(H @ X)), X >> 0, cp.real(cp.trace(X)) == 1)
    ),
}
if IS_CVXPY_1_9:  # it has no RSOC
    del MODELS["rotated soc"], MODELS["rotated soc batch"]


def certify_planted_values(problem, values, multipliers=()):
    """Store `values` on their variables and `multipliers` on the constraints, and return the certificate for them."""
    for variable, value in values.items():
        variable.save_value(np.array(value, float))
    for constraint, value in zip(problem.constraints, multipliers, strict=True):
        constraint.dual_variables[0].save_value(np.array(value, float))
    return certify(problem)


def certify_claim(status, problem):
    """Return the certificate for `problem` as if a solver had returned `status`."""
    internals.store_outcome(problem, status, np.inf, None)
    return certify(problem)
