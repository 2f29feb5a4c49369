"""Benchmark `solve` on general CVXPY models, against CVXPY's default solver and the fastest installed solver.

python examples/benchmarks/models.py [--quick] [CATEGORY ...]

Each `build_*` function takes a random generator and a `size` that scales the model. The small models ignore `size`.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import geometric_mean

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from harness import (
    SINGLE_RUN_SECONDS,
    Measurement,
    format_duration,
    format_markdown_table,
    format_speedup,
    make_data_and_warm_up_blas,
    measure_in_subprocess,
    parse_arguments,
)
from numpy.random import Generator, default_rng
from sklearn.datasets import load_diabetes, load_digits, load_wine

import cvxcases as cc

TIMEOUT_SECONDS = 10.0
BASELINE_SOLVERS = [
    name for name in ("PIQP", "SCS", "HIGHS", "OSQP", "ECOS", "CLARABEL") if name in cp.installed_solvers()
]
RELATIVE_TOLERANCE = 1e-4  # a baseline is ignored if its objective value has a larger error than this

ModelBuilder = Callable[[Generator, int], cp.Problem]


def build_minimax_fit(rng: Generator, size: int) -> cp.Problem:
    """Fit a Chebyshev series by minimizing the maximum error."""
    points = np.linspace(-1, 1, 40 * size)
    basis = np.polynomial.chebyshev.chebvander(points, 59)
    targets = np.abs(points - rng.random()) ** 1.5
    coefficients = cp.Variable(60)
    return cp.Problem(cp.Minimize(cp.norm_inf(basis @ coefficients - targets)))


def build_index_tracking(rng: Generator, size: int) -> cp.Problem:
    """Minimize the absolute tracking error of a long-only portfolio."""
    returns = 0.01 * (rng.standard_normal((12 * size, 1)) + rng.standard_normal((12 * size, 2 * size)))
    index_returns = returns.mean(axis=1) + 1e-3 * rng.standard_normal(12 * size)
    weights = cp.Variable(2 * size, nonneg=True)
    return cp.Problem(cp.Minimize(cp.norm1(returns @ weights - index_returns)), [cp.sum(weights) == 1])


def build_digits_elastic_net(rng: Generator, size: int) -> cp.Problem:
    """Fit an elastic net to scikit-learn's 8 x 8 digits, unscaled."""
    X, y = (array[: 18 * size] for array in load_digits(return_X_y=True))
    weights, intercept = cp.Variable(64), cp.Variable()
    loss = cp.sum_squares(X @ weights + intercept - y)
    return cp.Problem(cp.Minimize(loss + 200 * cp.norm1(weights) + 10 * cp.sum_squares(weights)))


def build_dose_planning(rng: Generator, size: int) -> cp.Problem:
    """Choose radiation beam intensities, with penalties for overdosing tissue and for underdosing the tumor."""
    dose_matrix = rng.gamma(0.5, size=(25 * size, size))
    intensities = cp.Variable(size, bounds=[0, 1])
    tumor_dose = 3 * dose_matrix[: 5 * size] @ intensities
    tissue_dose = dose_matrix[5 * size :] @ intensities
    overdose_penalty = cp.sum_squares(cp.pos(tissue_dose - 0.1 * size))
    underdose_penalty = cp.sum(cp.pos(0.6 * size - tumor_dose))
    return cp.Problem(cp.Minimize(overdose_penalty + underdose_penalty))


def build_square_root_lasso(rng: Generator, size: int) -> cp.Problem:
    X = rng.standard_normal((10 * size, 3 * size))
    y = X[:, :5].sum(axis=1) + rng.standard_normal(10 * size)
    weights = cp.Variable(3 * size)
    return cp.Problem(cp.Minimize(cp.norm(X @ weights - y) + 2 * cp.norm1(weights)))


def build_grid_flow(rng: Generator, size: int) -> cp.Problem:
    """Find a minimum-cost flow on a `size` x `size` grid graph."""
    difference = sp.eye_array(size - 1, size) - sp.eye_array(size - 1, size, k=1)
    identity = sp.eye_array(size)
    incidence = sp.vstack([sp.kron(difference, identity), sp.kron(identity, difference)]).T
    arc_count = incidence.shape[1]
    flow = cp.Variable(arc_count, bounds=[-6, 6])
    supply = incidence @ rng.integers(-3, 4, arc_count)
    return cp.Problem(cp.Minimize(rng.uniform(1, 9, arc_count) @ cp.abs(flow)), [incidence @ flow == supply])


def build_production_plan(rng: Generator, size: int) -> cp.Problem:
    """Plan the production and inventory of 40 products that share one capacity limit in each period."""
    demand = rng.integers(5, 30, (40, 5 * size))
    production, inventory = cp.Variable(demand.shape, nonneg=True), cp.Variable(demand.shape, nonneg=True)
    constraints = [
        inventory[:, 0] == 60,
        inventory[:, 1:] == inventory[:, :-1] + production[:, 1:] - demand[:, 1:],
        cp.sum(production, axis=0) <= 760,
    ]
    cost = cp.sum(cp.multiply(rng.uniform(2, 4, demand.shape), production)) + 0.2 * cp.sum(inventory)
    return cp.Problem(cp.Minimize(cost), constraints)


def build_isotonic_regression(rng: Generator, size: int) -> cp.Problem:
    y = np.log1p(np.arange(200 * size)) + rng.standard_normal(200 * size)
    fitted_values = cp.Variable(200 * size)
    return cp.Problem(cp.Minimize(cp.sum_squares(fitted_values - y)), [cp.diff(fitted_values) >= 0])


def build_facility_location(rng: Generator, size: int) -> cp.Problem:
    """Locate a chain of depots, minimizing the distances from each to its four customers and to the next depot."""
    depots = cp.Variable((20 * size, 2))
    customer_distance = sum(cp.sum(cp.norm(depots - rng.random(depots.shape), axis=1)) for _ in range(4))
    return cp.Problem(cp.Minimize(customer_distance + cp.sum(cp.norm(cp.diff(depots), axis=1))))


def build_poisson_regression(rng: Generator, size: int) -> cp.Problem:
    X = rng.standard_normal((30 * size, 25)) / 5
    counts = rng.poisson(np.exp(X @ rng.standard_normal(25)))
    weights = cp.Variable(25)
    return cp.Problem(cp.Minimize(cp.sum(cp.exp(X @ weights)) - counts @ X @ weights))


def build_fair_bandwidth(rng: Generator, size: int) -> cp.Problem:
    """Allocate proportionally fair rates to flows that each use four nearby links of a ring network."""
    flow_count, link_count = 40 * size, 10 * size
    flow_indices = np.arange(flow_count)
    link_indices = (flow_indices[:, None] // 4 + rng.integers(0, 9, (flow_count, 4))) % link_count
    routing_matrix = sp.csr_array((np.ones(link_indices.size), (link_indices.ravel(), flow_indices.repeat(4))))
    rates = cp.Variable(flow_count)
    return cp.Problem(cp.Maximize(cp.sum(cp.log(rates))), [routing_matrix @ rates <= rng.uniform(20, 60, link_count)])


def build_lovasz_number(rng: Generator, size: int) -> cp.Problem:
    """Compute the Lovasz number of a random graph with `size` vertices."""
    edges = np.nonzero(np.triu(rng.random((size, size)) < 0.2, 1))
    X = cp.Variable((size, size), PSD=True)
    return cp.Problem(cp.Maximize(cp.sum(X)), [cp.trace(X) == 1, X[edges] == 0])


def build_sparse_component(rng: Generator, size: int) -> cp.Problem:
    """Solve the semidefinite relaxation of sparse PCA on the pixels of the digits."""
    covariance = np.cov(load_digits().data[:, : min(size, 64)].T)
    X = cp.Variable(covariance.shape, PSD=True)
    return cp.Problem(cp.Maximize(cp.trace(covariance @ X) - 3 * cp.sum(cp.abs(X))), [cp.trace(X) == 1])


def build_robust_pca(rng: Generator, size: int) -> cp.Problem:
    """Decompose a matrix into a low-rank matrix and sparse outliers."""
    shape = (size // 2, size // 3)
    observed = rng.random((shape[0], 2)) @ rng.random((2, shape[1])) + 5 * rng.binomial(1, 0.05, shape)
    low_rank = cp.Variable(shape)
    return cp.Problem(cp.Minimize(cp.normNuc(low_rank) + 0.2 * cp.sum(cp.abs(observed - low_rank))))


def build_diet(rng: Generator, size: int) -> cp.Problem:
    nutrients = rng.gamma(1, size=(8, 25))
    servings = cp.Variable(25, bounds=[0, 4])
    return cp.Problem(cp.Minimize(rng.uniform(1, 5, 25) @ servings), [nutrients @ servings >= 12])


def build_diabetes_median_fit(rng: Generator, size: int) -> cp.Problem:
    """Fit a least-absolute-deviations regression to scikit-learn's diabetes data, unscaled."""
    X, y = load_diabetes(return_X_y=True, scaled=False)
    weights, intercept = cp.Variable(10), cp.Variable()
    return cp.Problem(cp.Minimize(cp.norm1(X @ weights + intercept - y)))


def build_wine_blend(rng: Generator, size: int) -> cp.Problem:
    """Find the convex combination of 30 wines whose chemical composition is closest to that of another wine."""
    wines = load_wine().data
    fractions = cp.Variable(30, nonneg=True)
    relative_errors = fractions @ (wines[:30] / wines[100]) - 1
    return cp.Problem(cp.Minimize(cp.sum_squares(relative_errors)), [cp.sum(fractions) == 1])


def build_inventory_by_weeks(rng: Generator, size: int) -> cp.Problem:
    """Plan the orders of three products that share a warehouse, with one scalar constraint at a time."""
    week_count = 2 * size
    demand, price = rng.uniform(5, 15, (week_count, 3)), rng.uniform(1, 3, (week_count, 3))
    orders, stock = cp.Variable((week_count, 3), nonneg=True), cp.Variable((week_count + 1, 3), nonneg=True)
    cost, constraints = 0, [stock[0] == 0]
    for week in range(week_count):
        for product in range(3):
            supply = stock[week, product] + orders[week, product]
            constraints.append(stock[week + 1, product] == supply - demand[week, product])
            cost += price[week, product] * orders[week, product] + 0.1 * stock[week + 1, product]
        constraints.append(cp.sum(stock[week + 1]) <= 60)
    return cp.Problem(cp.Minimize(cost), constraints)


def build_path_by_waypoints(rng: Generator, size: int) -> cp.Problem:
    """Find the shortest path through a sequence of disks, with one variable for each waypoint."""
    centers = np.cumsum(rng.standard_normal((3 * size, 2)), axis=0)
    waypoints = [cp.Variable(2) for _ in centers]
    length = cp.sum([cp.norm(end - start) for start, end in pairwise(waypoints)])
    constraints = [cp.norm(point - center) <= 0.4 for point, center in zip(waypoints, centers, strict=True)]
    return cp.Problem(cp.Minimize(length), constraints)


def build_diabetes_huber_by_samples(rng: Generator, size: int) -> cp.Problem:
    """Fit a Huber regression to scikit-learn's diabetes data, with one term for each sample."""
    X, y = load_diabetes(return_X_y=True)
    weights, intercept = cp.Variable(10), cp.Variable()
    samples = list(zip(X, y, strict=True))[: 5 * size]
    return cp.Problem(
        cp.Minimize(cp.sum([cp.huber(row @ weights + intercept - target, 30) for row, target in samples]))
    )


MODELS_BY_CATEGORY: dict[str, list[ModelBuilder]] = {
    "Dense": [
        build_minimax_fit,
        build_index_tracking,
        build_digits_elastic_net,
        build_dose_planning,
        build_square_root_lasso,
    ],
    "Sparse": [build_grid_flow, build_production_plan, build_isotonic_regression, build_facility_location],
    "Exponential": [build_poisson_regression, build_fair_bandwidth],
    "Semidefinite": [build_lovasz_number, build_sparse_component, build_robust_pca],
    "Small": [build_diet, build_diabetes_median_fit, build_wine_blend],
    "Loop-built": [build_inventory_by_weeks, build_path_by_waypoints, build_diabetes_huber_by_samples],
}
SUMMARY_HEADER = [
    "Models",
    "Mean speed-up over CVXPY's default",
    "Mean speed-up over the fastest baseline",
    "Minimum speed-up over the fastest baseline",
]
DETAIL_HEADER = [
    "Model",
    "`solve` time, memory",
    "CVXPY's default",
    "Fastest baseline",
    "Speed-up over CVXPY's default",
    "Speed-up over the fastest baseline",
]


def format_model_name(build_model: ModelBuilder) -> str:
    return f"`{build_model.__name__.removeprefix('build_')}`"


def measure_solve(build_model: ModelBuilder, solver: str | None, timeout: float, is_smoke_test: bool) -> Measurement:
    """Time `solver`, which is "cvxcases", the name of a CVXPY solver, or None for CVXPY's default.

    Each run solves a new problem, so the time includes canonicalization.
    """
    if is_smoke_test:
        size, problem_count, repeat_seconds = 12, 1, SINGLE_RUN_SECONDS
    else:
        size, repeat_seconds = 100, 0.1
        problem_count = 40 if build_model in MODELS_BY_CATEGORY["Small"] else 6

    def build_problems() -> list[cp.Problem]:
        return [build_model(default_rng(0), size) for _ in range(problem_count)]

    def solve_next_problem(problems: list[cp.Problem]) -> float:
        problem = problems.pop() if problems else build_model(default_rng(0), size)
        if solver != "cvxcases":
            return problem.solve(solver=solver)
        certificate = cc.solve(problem)
        if not certificate:
            raise RuntimeError(certificate.reason)
        return problem.value

    make_data = partial(make_data_and_warm_up_blas, build_problems)
    return measure_in_subprocess(make_data, solve_next_problem, timeout, repeat_seconds)


def is_accurate(measurement: Measurement, certified_value: float | None) -> bool:
    """Return whether `measurement` has an objective value, which matches `certified_value` if that is available."""
    value = measurement.objective_value
    return value is not None and abs(value / (certified_value or value) - 1) <= RELATIVE_TOLERANCE


def find_fastest_accurate_solver(
    build_model: ModelBuilder, default: Measurement, certified_value: float | None, is_smoke_test: bool
) -> tuple[str, Measurement]:
    """Return the name and the measurement of the fastest accurate solver, including CVXPY's `default`."""
    fastest_name, fastest = "none", Measurement.from_timeout(TIMEOUT_SECONDS)
    if is_accurate(default, certified_value):
        fastest_name, fastest = "CVXPY's default", default
    for solver in BASELINE_SOLVERS[:1] if is_smoke_test else BASELINE_SOLVERS:
        timeout = min(TIMEOUT_SECONDS, 1.5 * fastest.seconds + 0.3)
        measurement = measure_solve(build_model, solver, timeout, is_smoke_test)
        if is_accurate(measurement, certified_value) and measurement.seconds < fastest.seconds:
            fastest_name, fastest = solver, measurement
    return fastest_name, fastest


def compute_speedup(certified: Measurement, baseline: Measurement) -> float:
    return min(baseline.seconds, TIMEOUT_SECONDS) / min(certified.seconds, TIMEOUT_SECONDS)


def benchmark_models(is_smoke_test: bool, categories: list[str]) -> str:
    """Return a Markdown table by category and one by model, for `categories`, or for all of them if it is empty."""
    summary_rows, detail_rows = [], []
    for category in categories or MODELS_BY_CATEGORY:
        speedups_over_default, speedups_over_fastest = [], []
        for build_model in MODELS_BY_CATEGORY[category]:
            certified = measure_solve(build_model, "cvxcases", TIMEOUT_SECONDS, is_smoke_test)
            default = measure_solve(build_model, None, TIMEOUT_SECONDS, is_smoke_test)
            fastest_name, fastest = find_fastest_accurate_solver(
                build_model, default, certified.objective_value, is_smoke_test
            )
            speedups_over_default.append(compute_speedup(certified, default))
            speedups_over_fastest.append(compute_speedup(certified, fastest))
            detail_rows.append(
                [
                    format_model_name(build_model),
                    f"{format_duration(certified)}, {certified.megabytes:.0f} MB",
                    format_duration(default),
                    f"{fastest_name}, {format_duration(fastest)}",
                    format_speedup(speedups_over_default[-1], default),
                    format_speedup(speedups_over_fastest[-1], fastest),
                ]
            )
        summary_rows.append(
            [
                category,
                f"{geometric_mean(speedups_over_default):.2g}x",
                f"{geometric_mean(speedups_over_fastest):.2g}x",
                f"{min(speedups_over_fastest):.2g}x",
            ]
        )
    summary_table = format_markdown_table(SUMMARY_HEADER, summary_rows)
    detail_table = format_markdown_table(DETAIL_HEADER, detail_rows)
    return f"{summary_table}\n\n{detail_table}"


if __name__ == "__main__":
    arguments = parse_arguments()
    print(benchmark_models(arguments.is_smoke_test, arguments.positional))
