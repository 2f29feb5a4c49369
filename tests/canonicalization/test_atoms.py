"""The conic form of every atom and constraint that has a rule has the value that its `numeric` method returns."""

from functools import partial
from itertools import product

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from catalogue import IS_CVXPY_1_9, NEEDS_CVXPY_1_10
from cvxpy.atoms.affine import wraps
from cvxpy.transforms.partial_optimize import partial_optimize
from pytest import approx

from cvxcases import dualize, lagrangian
from cvxcases.canonicalization.atoms import walk_nodes
from cvxcases.canonicalization.canonical_problem import canonicalize_problem
from cvxcases.canonicalization.canonicalizer import RULES
from cvxcases.canonicalization.constraints import CONSTRAINT_TYPES
from cvxcases.canonicalization.evaluation import Evaluation
from cvxcases.canonicalization.internals import AbsentClass, copy_tree
from cvxcases.core.iterate import SolverStatus
from cvxcases.solvers.clarabel_adapter import run_clarabel
from cvxcases.solvers.scs_adapter import run_scs
from cvxcases.solving.auxiliary_programs import solve_inner_program
from cvxcases.verification.inner_programs import compute_inner_minimum


class OperandFactory:
    """A source of seeded random operands of one `kind`: "real", "complex" or "imag". The builders below call it `d`.

    `d(*shape)` returns a variable, as do `draw_positive`, `draw_definite` and `draw_hermitian`. The variables' values
    are stored in `point`, and not on the variables.
    """

    def __init__(self, kind):
        self.kind = kind
        self.rng = np.random.default_rng(0)
        self.point = {}

    def draw_array(self, *shape):
        real, imaginary = self.rng.standard_normal((2, *shape))
        return {"real": real, "complex": real + 1j * imaginary, "imag": 1j * imaginary}[self.kind]

    def draw_sparse(self, *shape):
        return sp.csr_array(self.draw_array(*shape) * (self.rng.random(shape) < 0.7))

    def draw_parameter(self, *shape):
        return cp.Parameter(shape, complex=self.kind != "real", value=self.draw_array(*shape))

    def draw_gram(self, *shape):
        factor = self.draw_array(*shape, shape[-1])
        return factor @ factor.conj().mT + np.eye(shape[-1])

    def create_variable(self, value, **attributes):
        variable = cp.Variable(np.shape(value), **attributes)
        self.point[variable] = np.asarray(value)
        return variable

    def __call__(self, *shape):
        return self.create_variable(self.draw_array(*shape), **({} if self.kind == "real" else {self.kind: True}))

    def draw_positive(self, *shape, **attributes):
        return self.create_variable(self.rng.uniform(0.5, 2, shape), **attributes)

    def draw_definite(self, *shape):
        return self.create_variable(self.draw_gram(*shape), complex=self.kind != "real")

    def draw_hermitian(self, n):
        return self.create_variable(self.draw_gram(n), **{"symmetric" if self.kind == "real" else "hermitian": True})


def make_support_builder(build_constraints):
    """Return a builder for the support function of the set that `build_constraints(x, d)` defines."""

    def build_expression(d):
        x = cp.Variable(3)
        return cp.suppfunc(x, build_constraints(x, d))(d(3))

    return build_expression


def make_partial_minimum_builder(build_objective):
    """Return a builder for the minimum of `build_objective(x - y, d)` over `y >= 2`, as a function of `x`."""

    def build_expression(d):
        x, y = d(3), cp.Variable(3)
        return partial_optimize(cp.Problem(cp.Minimize(build_objective(x - y, d)), [y >= 2]), [y], solver="CLARABEL")

    return build_expression


def make_perspective_builder(build_function):
    """Return a builder for the perspective of `build_function(d)`."""
    return lambda d: cp.perspective(build_function(d), d.draw_positive(nonneg=True))


# Expression builders that are tested with real, complex and imaginary operands.
COMPLEX_ATOMS = {
    "add": lambda d: d(2, 3) + d(3) - d() + d.draw_array(2, 1) + d.draw_parameter(2, 3),
    "add sparse": lambda d: d(2, 3) + d.draw_sparse(2, 3),
    "matmul": lambda d: d.draw_array(2, 3) @ d(3, 4) @ d.draw_array(4),
    "matmul sparse": lambda d: d.draw_sparse(2, 3) @ d(3, 4) @ cp.Constant(d.draw_sparse(2, 4)).T,
    "matmul sparse vector": lambda d: d(2) @ -cp.Constant(d.draw_sparse(2, 3)) + d.draw_sparse(3, 2) @ d(2),
    "matmul parameter": lambda d: d.draw_parameter(2, 3) @ d(3),
    "matmul batch": lambda d: d.draw_array(2, 1, 2, 3) @ d(3, 3, 2) @ d.draw_array(2, 2),
    "multiply": lambda d: cp.multiply(d.draw_array(2, 1), d(2, 3)) + cp.multiply(d(3), d.draw_array(2, 2, 1)),
    "multiply sparse": lambda d: cp.multiply(d.draw_sparse(2, 3), d(2, 3)),
    "divide": lambda d: d(2, 3) / d.draw_array(2, 3) + d(2, 3) / d.draw_array(3) + d(3) / d.draw_array() + d(),
    "kron left": lambda d: cp.kron(d.draw_array(2, 3), d(3, 2)),
    "kron right": lambda d: cp.kron(d(2, 3), d.draw_array(3, 2)),
    "kron sparse": lambda d: cp.kron(d.draw_sparse(2, 3), d(3, 2)),
    "conv": lambda d: cp.conv(d.draw_array(3), d(4)),
    "convolve": lambda d: cp.convolve(d.draw_array(4), d(2)),
    "trace": lambda d: cp.trace(d(3, 3)) + cp.trace(d.draw_array(3, 2) @ d(2, 3)) + cp.trace(d.draw_hermitian(2)),
    "trace sparse": lambda d: cp.trace(d.draw_sparse(3, 2) @ d(2, 3)),
    "trace batch": lambda d: cp.trace(d(2, 3, 3)),
    "parts": lambda d: cp.real(d(3)) + cp.imag(d(3)) + cp.conj(d(3)),
    "slice": lambda d: d(4, 5)[::-2, 1:4] + d(2, 4, 3)[:, -1] + d(3)[None, :],
    "selection": lambda d: d(3, 4)[[2, 0], 1:] + d(4, 3)[np.array([True, False, False, True])],
    "selection 3-d": lambda d: d(2, 3, 4)[[0, 1], :, [3, 1]],
    "selection by list of booleans": lambda d: (x := d(2, 2))[[True, True], :] - 2 * x[[1, 1], :],
    "broadcast": lambda d: cp.broadcast_to(d(2, 1), (3, 2, 4)),
    "reshape": lambda d: cp.reshape(d(2, 3), (3, 2), order="C") + cp.reshape(d(3, 1, 2), (3, 2), order="F"),
    "transpose": lambda d: cp.transpose(d(2, 3, 4), (1, 2, 0)) + d(2, 4, 3).T + d(2, 4).H,
    "hstack": lambda d: cp.hstack([d(2, 3), d.draw_array(2, 1), d(2, 2)]),
    "vstack": lambda d: cp.vstack([d(2, 3), d(3), d.draw_array(1, 3)]),
    "stack sparse": lambda d: cp.bmat([[d(2, 3), d.draw_sparse(2, 2)], [d.draw_sparse(1, 3), d(1, 2)]]),
    "stack 3-d": lambda d: cp.vstack([cp.hstack([d(2, 1, 2), d(2, 2, 2)]), d(1, 3, 2)]),
    "diag": lambda d: cp.diag(d(3)) + cp.diag(d(2), 1) + cp.diag(d(1), -2),
    "diagonal": lambda d: cp.diag(d(2, 2)) + cp.diag(d(3, 3), 1) + cp.diag(d(4, 4), -2),
    "upper_tri": lambda d: cp.upper_tri(d(4, 4)),
    "upper_tri batch": lambda d: cp.upper_tri(d(2, 3, 3)),
    "hermitian_wrap": lambda d: cp.hermitian_wrap(d.draw_definite(3)),
    "einsum": lambda d: cp.einsum("ijk,kj->i", d(2, 3, 4), d.draw_array(4, 3)),
    "partial trace": lambda d: cp.partial_trace(cp.partial_transpose(d(6, 6), (2, 3), 0), (2, 3), 1),
    "abs": lambda d: cp.abs(d(2, 3, 2)) + cp.abs(d()),
    "pnorm 3": lambda d: cp.pnorm(d(2, 3), 3),
    "pnorm exact": lambda d: cp.pnorm(d(2, 3), 2.5, approx=False),
    "quad_form": lambda d: cp.quad_form(d(3), d.draw_gram(3)),
    "quad_form column": lambda d: cp.quad_form(d(3, 1) + 1, d.draw_gram(3)),
    "quad_form concave": lambda d: cp.quad_form(d(3), -d.draw_gram(3)),
    "quad_form sparse": lambda d: cp.quad_form(d(3), sp.csc_array(d.draw_gram(3))),
    "quad_form asserted": lambda d: cp.quad_form(d(3), d.draw_gram(3), assume_PSD=True),
    "quad_form singular": lambda d: cp.quad_form(d(3), np.outer(v := d.draw_array(3), v.conj())),
    "quad_form real vector": lambda d: cp.quad_form(d.draw_positive(3), d.draw_gram(3)),
    "quad_form real matrix": lambda d: cp.quad_form(d(3), d.draw_gram(3).real),
    "quad_over_lin scalar": lambda d: cp.quad_over_lin(d(), d.draw_positive()),
    "lambda_max": lambda d: cp.lambda_max(d.draw_definite(3)) - cp.lambda_min(d.draw_hermitian(2)),
    "sigma_max": lambda d: cp.sigma_max(d(2, 3)),
    "nuclear norm": lambda d: cp.normNuc(d(3, 2)),
    "matrix_frac": lambda d: cp.matrix_frac(d(3), d.draw_hermitian(3)) + cp.matrix_frac(d(2, 3), d.draw_definite(2)),
    "matrix_frac constant": lambda d: (
        cp.matrix_frac(d(3), d.draw_gram(3)) + cp.matrix_frac(d(2), cp.Constant(d.draw_gram(2)))
    ),
    "matrix_frac real vector": lambda d: cp.matrix_frac(d.draw_positive(3), d.draw_hermitian(3)),
    "log_det": lambda d: cp.log_det(d.draw_definite(3)),
    "von_neumann_entr": lambda d: cp.von_neumann_entr(d.draw_hermitian(2)),
    "von_neumann_entr quadrature": lambda d: cp.von_neumann_entr(d.draw_hermitian(2), (1, 1)),
    "tiny real part": lambda d: 1e5 * (np.array([8e-6 + 2e-5j, -7e-6 + 1e-5j]) @ d(2)) + d(),
}
for k in (1, 1.5, 3, 4.5):
    COMPLEX_ATOMS[f"lambda_sum_largest {k}"] = lambda d, k=k: cp.lambda_sum_largest(d.draw_hermitian(3), k)

# Expression builders that are tested with real operands only.
REAL_ATOMS = {
    "sign wraps": lambda d: wraps.nonneg_wrap(d.draw_positive(2)) + wraps.nonpos_wrap(-d.draw_positive(2)),
    "definite wraps": lambda d: cp.psd_wrap(d.draw_definite(2)) + wraps.nsd_wrap(-d.draw_definite(2)),
    "symmetry wraps": lambda d: cp.symmetric_wrap(d.draw_definite(2)) + cp.skew_symmetric_wrap((X := d(2, 2)) - X.T),
    "maximum": lambda d: cp.maximum(d(2, 3), d(3), d(), 0.1),
    "minimum": lambda d: cp.minimum(d(2, 1), d(2, 2, 3), d.draw_array(3)),
    "dotsort": lambda d: cp.dotsort(d(2, 3), [-1, 2, 2, 0.5]) + cp.dotsort(d(3), d.draw_parameter(3)),
    "huber": lambda d: cp.huber(d(2, 3), 0.7) + cp.huber(d(3), cp.Parameter(nonneg=True, value=0.3)),
    "huber perspective": lambda d: cp.huber(d(2, 3), 0.7, t=d.draw_positive()),
    "exp": lambda d: cp.exp(d(2, 3, 2)),
    "log": lambda d: (
        cp.log(d.draw_positive(2, 3)) + cp.log1p(d.draw_positive(2, 3) - 1) + cp.entr(d.draw_positive(2, 3))
    ),
    "rel_entr": lambda d: (
        cp.rel_entr(d.draw_positive(2, 3), d.draw_positive(2, 3)) + cp.rel_entr(d.draw_positive(), d.draw_positive(3))
    ),
    "kl_div": lambda d: (
        cp.kl_div(d.draw_positive(2, 3), d.draw_positive(2, 3)) + cp.kl_div(d.draw_positive(3), d.draw_positive())
    ),
    "logistic": lambda d: cp.logistic(d(2, 3)),
    "xexp": lambda d: cp.xexp(d.draw_positive(2, 3, nonneg=True)),
    "lambda_max batch": lambda d: cp.lambda_max(d.draw_definite(2, 3)),
    "lambda_sum_largest batch": lambda d: cp.lambda_sum_largest(d.draw_definite(2, 3), 2),
    "tr_inv": lambda d: cp.tr_inv(d.draw_definite(3)),
    "weighted geo_mean": lambda d: cp.geo_mean(d.draw_positive(4), [1, 0, 2, 0.5]),
    "inv_prod": lambda d: cp.inv_prod(d.draw_positive(3)),
    "statistics": lambda d: cp.std(d(2, 3)) + cp.var(d(4)) + cp.cvar(d(5), 0.7) + cp.ptp(d(3)) + cp.tv(d(3, 3)),
    "quad_form parameter": lambda d: cp.quad_form(d(3), cp.Parameter((3, 3), PSD=True, value=d.draw_gram(3))),
    "rounded power of a parameter": lambda d: d() + cp.power(cp.Parameter(nonneg=True, value=9.0), 1.6, max_denom=2),
    "unlisted atom of data": lambda d: cp.prod(d.draw_parameter(3)) * d() + cp.ceil(d.draw_array()),
    "indicator": lambda d: (x := d.draw_positive()) + cp.transforms.indicator([cp.power(x, 1.6667) <= 9]),
    "perspective": make_perspective_builder(lambda d: cp.sum_squares(d(3)) + cp.norm1(d(2, 2) - 1) + 1),
    "perspective concave": make_perspective_builder(
        lambda d: cp.sum(cp.log(d.draw_positive(3))) + cp.sqrt(d.draw_positive())
    ),
    "perspective of several cones": make_perspective_builder(
        lambda d: [1, 2, 5] @ cp.square(d(3)) + cp.sum(cp.huber(d(2, 2)))
    ),
    "perspective of several roots": make_perspective_builder(lambda d: [1, 2, 5] @ cp.sqrt(d.draw_positive(3))),
    "perspective of row norms": make_perspective_builder(lambda d: cp.sum(cp.norm(d(2, 3), axis=1))),
    "perspective exponential": make_perspective_builder(lambda d: cp.log_sum_exp(d(2, 3))),
    "perspective semidefinite": make_perspective_builder(lambda d: cp.lambda_max(d.draw_hermitian(3) + d.draw_gram(3))),
    "perspective quad_form": make_perspective_builder(lambda d: cp.quad_form(d(3), d.draw_gram(3))),
    "support of a ball": make_support_builder(lambda x, d: [cp.norm(x - 1) <= 2, x[0] == 1]),
    "support of several cones": make_support_builder(lambda x, d: [cp.square(x) <= [1, 2, 3], cp.sum(cp.exp(x)) <= 4]),
    "support of an ellipsoid": make_support_builder(lambda x, d: [cp.quad_form(x, d.draw_gram(3)) <= 2]),
    "support of a spectrahedron": make_support_builder(lambda x, d: [cp.diag(x) + d.draw_gram(3) >> 0, cp.sum(x) <= 1]),
    "partial minimum": make_partial_minimum_builder(lambda r, d: cp.norm1(r)),
    "partial minimum of a quad_form": make_partial_minimum_builder(lambda r, d: cp.quad_form(r, d.draw_gram(3))),
}
for p, approximates in product((-2, -0.5, 0, 0.3, 1, 1.6667, 3, 6), (True, False)):
    REAL_ATOMS[f"power {p} {approximates}"] = lambda d, p=p, a=approximates: cp.power(
        d.draw_positive(2, 3), p, approx=a
    )
for p, approximates in product((2, 2.0, 4), (True, False)):
    REAL_ATOMS[f"even power {p} {approximates}"] = lambda d, p=p, a=approximates: cp.power(d(2, 3, 2), p, approx=a)
for p, approximates in product((-1, 0.4), (True, False)):
    REAL_ATOMS[f"pnorm {p} {approximates}"] = lambda d, p=p, a=approximates: cp.pnorm(
        d.draw_positive(2, 2), p, approx=a
    )

# Each reduction is tested along every axis, with and without keepdims.
AXES = [((3,), None), ((3,), 0)] + [((2, 3), axis) for axis in (None, 0, 1, -1)]
AXES += [((2, 3, 2), axis) for axis in (None, 0, 1, 2, -2, (0, 2), (2, 1))]
REDUCTIONS = {
    "sum": (COMPLEX_ATOMS, cp.sum),
    "norm1": (COMPLEX_ATOMS, cp.norm1),
    "norm_inf": (COMPLEX_ATOMS, cp.norm_inf),
    "norm2": (COMPLEX_ATOMS, cp.pnorm),
    "sum_squares": (COMPLEX_ATOMS, cp.sum_squares),
    "max": (REAL_ATOMS, cp.max),
    "min": (REAL_ATOMS, cp.min),
    "sum_largest": (REAL_ATOMS, partial(cp.sum_largest, k=2.5)),
    "log_sum_exp": (REAL_ATOMS, cp.log_sum_exp),
}
for (shape, axis), keepdims in product(AXES, (False, True)):
    suffix, axis_arguments = f"{shape} {axis} {keepdims}", {"axis": axis, "keepdims": keepdims}
    for name, (table, atom) in REDUCTIONS.items():
        # CVXPY raises for a norm over two axes, and for the 2-norm of all entries with keepdims.
        reduces_all_entries = axis is None or len(shape) == 1
        is_multi_axis_norm = name.startswith("norm") and isinstance(axis, tuple)
        is_full_norm_with_keepdims = name == "norm2" and reduces_all_entries and keepdims
        if not (is_multi_axis_norm or is_full_norm_with_keepdims):
            table[f"{name} {suffix}"] = lambda d, atom=atom, s=shape, k=axis_arguments: atom(d(*s), **k)
    COMPLEX_ATOMS[f"quad_over_lin {suffix}"] = lambda d, s=shape, k=axis_arguments: cp.quad_over_lin(
        d(*s), d.draw_positive(), **k
    )
    REAL_ATOMS[f"geo_mean {suffix}"] = lambda d, s=shape, k=axis_arguments: cp.geo_mean(d.draw_positive(*s), **k)
    REAL_ATOMS[f"exact geo_mean {suffix}"] = lambda d, s=shape, k=axis_arguments: cp.geo_mean(
        d.draw_positive(*s), approx=False, **k
    )
    if not keepdims and not isinstance(axis, tuple):
        COMPLEX_ATOMS[f"cumsum {suffix}"] = lambda d, s=shape, a=axis: cp.cumsum(d(*s), a)
        if axis is None or axis >= 0:
            COMPLEX_ATOMS[f"concatenate {suffix}"] = lambda d, s=shape, a=axis: cp.concatenate(
                [d(*s), d.draw_array(*s), d(*s)], a
            )
        if axis is not None:
            REAL_ATOMS[f"cummax {suffix}"] = lambda d, s=shape, a=axis: cp.cummax(d(*s), a)

if IS_CVXPY_1_9:  # it cannot build the first, or evaluate the second
    del REAL_ATOMS["huber perspective"], COMPLEX_ATOMS["stack sparse"]

CASES = [*product(COMPLEX_ATOMS, ("real", "complex", "imag")), *product(REAL_ATOMS, ("real",))]


def build_case(name, kind):
    """Return the expression `name` with operands of the given `kind`, and the values of its variables."""
    factory = OperandFactory(kind)
    return (COMPLEX_ATOMS | REAL_ATOMS)[name](factory), factory.point


def solve_canonical_program(objective, constraints):
    """Return the minimum of the conic program for `objective`, and store its point. Nothing is evaluated."""
    model = canonicalize_problem(cp.Problem(cp.Minimize(objective), constraints))
    program = model.program
    iterate = run_clarabel(program, 1e-9)
    if iterate.status is not SolverStatus.SOLVED:  # Clarabel stalls on some power cones
        iterate, _ = run_scs(program, {"eps_abs": 1e-9, "eps_rel": 1e-9}, {})
    x = iterate.x.value
    model.write_solution(x, None)
    for entries, terms in zip((program.A, program.b, program.c), model.terms[0], strict=True):
        assert (abs(entries) - (1 + 1e-12) * terms).max() <= 0  # the magnitudes have the same layout, and do not cancel
    return x @ (program.P @ x) / 2 + program.c @ x + program.d


def evaluate_at_point(expression, point):
    return Evaluation(point, partial(compute_inner_minimum, solve_inner_program))(expression)


def compute_numeric_value(expression, point):
    """Return the value of `expression` at `point` from the atoms' `numeric` methods, and clear the variables."""
    for variable, value in point.items():
        variable.save_value(value)
    value = expression.value
    for variable in point:
        variable.save_value(None)
    return np.reshape(value.toarray() if sp.issparse(value) else value, expression.shape)


def build_weighted_sum(expression, value):
    """Return a convex weighted sum of `expression`, and its value. Distinct weights detect permuted entries."""
    weights = np.random.default_rng(1).uniform(1, 2, (2, *expression.shape))
    weights = weights if expression.is_convex() else -weights
    components = [cp.real(expression), cp.imag(expression)] if expression.is_complex() else [expression]
    total = sum(cp.sum(cp.multiply(weight, component)) for weight, component in zip(weights, components, strict=False))
    return total, approx(np.sum(weights[0] * value.real + weights[1] * value.imag), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "kind"), [*CASES[::7], ("tiny real part", "complex"), ("sum_squares (2, 3) 0 False", "imag")]
)
def test_optimum_of_both_duals_equals_numeric_value(name, kind):
    expression, point = build_case(name, kind)
    total, optimum = build_weighted_sum(expression, compute_numeric_value(expression, point))
    problem = cp.Problem(cp.Minimize(total), [variable == value for variable, value in point.items()])
    assert dualize(problem).solve(solver="CLARABEL") == optimum
    symbolic_dual = lagrangian(problem).dual()
    # CVXPY 1.9 compiles the norm of a complex matrix along an axis incorrectly.
    assert symbolic_dual.solve(**{"method": "cvxcases"} if IS_CVXPY_1_9 else {"solver": "CLARABEL"}) == optimum


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_canonical_atom_equals_numeric_value(name, kind):
    expression, point = build_case(name, kind)
    expected = compute_numeric_value(expression, point)
    assert evaluate_at_point(expression, point) == approx(expected, rel=1e-7)
    total, optimum = build_weighted_sum(expression, expected)
    fixing_constraints = [variable == value for variable, value in point.items()]
    t = cp.Variable()
    assert solve_canonical_program(t, [total <= t, *fixing_constraints]) == optimum
    if total.has_quadratic_term():  # it has another form in the objective
        assert solve_canonical_program(total, fixing_constraints) == optimum
    if not name.startswith(("perspective", "support", "partial m", "indicator")):  # repeat with constant operands
        data = {id(variable): cp.Constant(value) for variable, value in point.items()}
        assert solve_canonical_program(t, [copy_tree(total, data) <= t]) == optimum


@pytest.mark.parametrize(
    "build_expression",
    [
        lambda d, approx: cp.pnorm(d(4), 1.6, max_denom=3, approx=approx),
        lambda d, approx: -cp.geo_mean(d.draw_positive(2), [0.33, 0.67], max_denom=4, approx=approx),
        pytest.param(
            lambda d, approx: make_support_builder(lambda x, _: [cp.pnorm(x, 1.6, max_denom=3, approx=approx) <= 2])(d),
            marks=NEEDS_CVXPY_1_10,
        ),
        lambda d, approx: make_partial_minimum_builder(lambda r, _: cp.pnorm(r, 1.6, max_denom=3, approx=approx))(d),
    ],
)
def test_exponents_are_not_rounded(build_expression):
    exact_factory, rounded_factory = OperandFactory("real"), OperandFactory("real")
    expected = compute_numeric_value(build_expression(exact_factory, False), exact_factory.point)
    expression = build_expression(rounded_factory, True)
    assert evaluate_at_point(expression, rounded_factory.point) == approx(expected)
    fixing_constraints = [variable == value for variable, value in rounded_factory.point.items()]
    assert solve_canonical_program(expression, fixing_constraints) == approx(expected)


def compute_quadrature_log(x, node_count=3, root_count=2):
    """Return the approximation of the logarithm that defines `RelEntrConeQuad`."""
    t, w = np.polynomial.legendre.leggauss(node_count)
    root = x ** (0.5**root_count) - 1
    return 2**root_count * sum(
        weight / 2 * root / ((node + 1) / 2 * root + 1) for node, weight in zip(t, w, strict=True)
    )


X = np.array([[0.5, 2.0, 1.0], [3.0, 0.7, 1.5]])
Y = X[::-1, ::-1] + 1
Z = X - 1j * Y
ALPHA = np.array([[0.2, 0.5, 0.3331], [0.8, 0.5, 0.6669]])
H = Z.conj().T @ Z
c = cp.Constant
# For each constraint type, a builder for a constraint on `t`, and the smallest `t` that satisfies it.
CONSTRAINTS = {
    "Equality": (lambda t: t + 1j * X == Z.conj() - 1j * (Y - X), X),
    "Zero": (lambda t: cp.Zero(t - X), X),
    "Inequality": (lambda t: t >= X, X),
    "NonNeg": (lambda t: cp.NonNeg(t - X), X),
    "NonPos": (lambda t: cp.NonPos(X - t), X),
    "ExpCone": (lambda t: cp.ExpCone(c(X), c(Y), t), Y * np.exp(X / Y)),
    "PowCone3D": (lambda t: cp.PowCone3D(c(X), c(Y), t, ALPHA), -(X**ALPHA) * Y ** (1 - ALPHA)),
    "PowCone3DApprox": (lambda t: cp.PowCone3DApprox(c(X), c(Y), t, ALPHA), -(X**ALPHA) * Y ** (1 - ALPHA)),
    "PowConeND 0": (lambda t: cp.PowConeND(c(X), t, ALPHA, axis=0), -np.prod(X**ALPHA, axis=0)),
    "PowConeND 1": (lambda t: cp.PowConeND(c(X.T), t, ALPHA.T, axis=1), -np.prod(X**ALPHA, axis=0)),
    "PSD": (lambda t: t * np.eye(3) >> H.real, np.linalg.eigvalsh(H.real)[-1]),
    "PSD complex": (lambda t: t * np.eye(3) >> H, np.linalg.eigvalsh(H)[-1]),
    "RelEntrConeQuad": (
        lambda t: cp.RelEntrConeQuad(c(X[0]), c(Y[0]), t, 3, 2),
        -X[0] * compute_quadrature_log(Y[0] / X[0]),
    ),
}
for axis in (0, 1):
    for kind, data in {"real": X, "complex": Z, "imag": 1j * X}.items():
        CONSTRAINTS[f"SOC {kind} {axis}"] = (partial(cp.SOC, X=c(data), axis=axis), np.linalg.norm(data, axis=axis))
    u = Y.sum(axis=axis)
    if not IS_CVXPY_1_9:
        CONSTRAINTS[f"RSOC {axis}"] = (
            lambda t, u=u, a=axis: cp.RSOC(t, c(u), c(X), axis=a),
            (X**2).sum(axis) / (2 * u),
        )
for batch in ((2,), (2, 3)):
    stack = np.arange(1, 1 + np.prod(batch)).reshape(*batch, 1, 1) * H.real
    CONSTRAINTS[f"PSD {batch}"] = (
        lambda t, stack=stack: cp.multiply(cp.reshape(t, (*t.shape, 1, 1), order="F"), np.eye(3)) >> stack,
        np.linalg.eigvalsh(stack)[..., -1],
    )


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_canonical_constraint_has_expected_minimum(name):
    build_constraint, minimum_t = CONSTRAINTS[name]
    t = cp.Variable(np.shape(minimum_t))
    solve_canonical_program(cp.sum(t), [build_constraint(t)])
    assert t.value == approx(minimum_t, rel=1e-6, abs=1e-6)


def test_every_rule_has_a_test_case():
    roots = [build_case(name, "real")[0] for name in COMPLEX_ATOMS | REAL_ATOMS]
    roots += [
        build_constraint(cp.Variable(np.shape(minimum_t))) for build_constraint, minimum_t in CONSTRAINTS.values()
    ]
    assert {type(node) for node in walk_nodes(roots)} >= {*RULES, *CONSTRAINT_TYPES} - {AbsentClass}
