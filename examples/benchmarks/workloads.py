"""Seeded data generators for each case, and the functions that the benchmarks time.

A timed function takes the data and returns the objective value, or None if it has none. It may instead return a
callable that computes the value, which is then excluded from the time.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from rehline import plqERM_Ridge
from scipy.optimize.elementwise import find_root
from sklearn.datasets import make_blobs
from sklearn.svm import SVC, LinearSVC

import cvxcases as cc
from cvxcases.estimators import CertifiedSVC

Data = dict[str, Any]  # the keyword arguments of a builder


def generate_labeled_data(sample_count: int, feature_count: int, **builder_options: Any) -> Data:
    """Return Gaussian features, with about 15% of the labels on the wrong side of the true hyperplane."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((sample_count, feature_count))
    scores = X @ rng.standard_normal(feature_count) * 2 / feature_count**0.5 + 0.3
    y = np.sign(scores + rng.standard_normal(sample_count))
    return {"X": X, "y": y} | builder_options


def generate_sparse_counts(sample_count: int, feature_count: int, entries_per_row: int, noise_level: float) -> Data:
    """Return labeled sparse counts whose column frequencies follow Zipf's law, like words or one-hot categories."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(5, feature_count + 5)
    probabilities = frequencies / frequencies.sum()
    columns = rng.choice(feature_count, sample_count * entries_per_row, p=probabilities).astype(np.int32)
    rows = np.arange(sample_count, dtype=np.int32).repeat(entries_per_row)
    X = sp.csr_array((np.ones(columns.size), (rows, columns)), (sample_count, feature_count))
    scores = X @ (rng.standard_normal(feature_count) * frequencies**0.5)
    scores += noise_level * scores.std() * rng.standard_normal(sample_count)
    return {"X": X, "y": np.where(scores > np.quantile(scores, 0.8), 1.0, -1.0)}


def generate_blobs(sample_count: int, feature_count: int, class_count: int) -> Data:
    center_count = min(class_count, sample_count // 3)
    X, y = make_blobs(sample_count, feature_count, centers=center_count, cluster_std=4.0, random_state=0)
    return {"X": X, "y": y}


def generate_regression_data(row_count: int, column_count: int) -> Data:
    rng = np.random.default_rng(0)
    return {"A": rng.standard_normal((row_count, column_count)), "y": rng.standard_normal(row_count), "mu": 1.0}


def generate_balls(ball_count: int, dimension: int) -> Data:
    rng = np.random.default_rng(0)
    return {"centers": rng.standard_normal((ball_count, dimension)), "radii": rng.random(ball_count)}


def generate_scores(sample_count: int, class_count: int) -> Data:
    return {"scores": np.random.default_rng(0).standard_normal((sample_count, class_count)), "rho": 0.5}


def generate_socp_data(cone_count: int, variable_count: int) -> Data:
    rng = np.random.default_rng(0)
    cost = rng.standard_normal(variable_count)
    cones = [
        (
            rng.standard_normal((4, variable_count)),
            rng.standard_normal(4),
            rng.standard_normal(variable_count) / variable_count,
            6.0,
        )
        for _ in range(cone_count)
    ]
    return {"c": cost, "cones": cones}


def solve_and_certify(builder_name: str, data: Data) -> float:
    """Build the problem, solve it by its default method, and certify it. A fallback to Clarabel is an error."""
    problem = getattr(cc, builder_name)(**data)
    problem.solve()
    if problem.has_structured_method and problem.solver_stats.solver_name != "CVXCASES":
        raise RuntimeError(
            f"{builder_name} fell back from its structured method to {problem.solver_stats.solver_name}."
        )
    if not cc.certify(problem).ok:
        raise RuntimeError(f"The default solve of {builder_name} was not certified.")
    return problem.value


def fit_certified_svc(data: Data, **options: Any) -> None:
    if not CertifiedSVC(**options).fit(data["X"], data["y"]).certificate_.ok:
        raise RuntimeError(f"The fit of CertifiedSVC with options {options} was not certified.")


def get_baseline_estimators(kernel: str) -> dict[str, Callable[..., Any]]:
    """Return constructors of the baselines for `CertifiedSVC` at their default tolerances, usually fastest first."""
    baselines = {}
    if kernel == "linear":
        baselines["LinearSVC"] = partial(LinearSVC, loss="hinge", random_state=0)
    if find_spec("sklearnex"):
        from sklearnex.svm import SVC as IntelSVC

        baselines["Intel's SVC"] = partial(IntelSVC, kernel=kernel)
    baselines["SVC"] = partial(SVC, kernel=kernel)
    return baselines


def fit_estimator(make_estimator: Callable[..., Any], data: Data, **options: Any) -> None:
    make_estimator(**options).fit(data["X"], data["y"])


def load_compiled_functions() -> None:
    """Load the Numba functions before any process is forked, so that no measurement includes their time or memory."""
    datasets = generate_labeled_data(1500, 5), generate_sparse_counts(1500, 2000, 14, 0.2), generate_blobs(60, 5, 3)
    for data in datasets:
        for kernel in ("rbf", "linear"):
            CertifiedSVC(100.0, kernel=kernel).fit(**data).predict(data["X"])


def solve_builder_model(builder_name: str, solver: str, data: Data) -> float:
    """Solve the model of a cvxcases builder with the general-purpose `solver`."""
    return getattr(cc, builder_name)(**data).solve(solver=solver)


def solve_cvxpy_model(build_model: Callable[..., cp.Problem], solver: str, data: Data) -> float:
    """Solve a model that is written directly in CVXPY with the general-purpose `solver`."""
    return build_model(**data).solve(solver=solver)


def build_cvxpy_svm(X: Any, y: Any) -> cp.Problem:
    weights, intercept, slack = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y))
    constraints = [cp.multiply(y, X @ weights + intercept) >= 1 - slack, slack >= 0]
    return cp.Problem(cp.Minimize(cp.sum_squares(weights) / 2 + cp.sum(slack)), constraints)


def build_cvxpy_robust_classifier(X: Any, y: Any, epsilon: float, bits: int | None = None) -> cp.Problem:
    weights, intercept, slack = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y))
    required_margins = 1 + epsilon * np.abs(X).sum(axis=1)
    constraints = [cp.multiply(y, X @ weights + intercept) >= required_margins - slack, slack >= 0]
    if bits:
        max_weight = epsilon * (2**bits - 2)
        constraints += [weights <= max_weight, weights >= -max_weight]
    return cp.Problem(cp.Minimize(cp.sum(slack) / len(y)), constraints)


def build_cvxpy_dual_norm_primal(A: Any, y: Any, mu: float) -> cp.Problem:
    x = cp.Variable(A.shape[1])
    return cp.Problem(cp.Minimize(cp.norm1(A @ x - y) + mu * cp.norm(x)))


def build_cvxpy_dual_norm_dual(A: Any, y: Any, mu: float) -> cp.Problem:
    u = cp.Variable(len(y))
    return cp.Problem(cp.Maximize(-y @ u), [cp.SOC(mu, A.T @ u), u <= 1, u >= -1])


def build_cvxpy_enclosing_ball(centers: Any, radii: Any) -> cp.Problem:
    center, radius = cp.Variable((1, centers.shape[1])), cp.Variable()
    return cp.Problem(cp.Minimize(radius), [cp.SOC(radius - radii, centers - center, axis=1)])


def compute_svm_objective(data: Data, weights: Any, intercept: float) -> float:
    """Return the primal objective value of the linear SVM with C = 1."""
    margins = data["y"] * (data["X"] @ weights + intercept)
    return weights @ weights / 2 + np.maximum(0, 1 - margins).sum()


def fit_linear_svc(data: Data) -> Callable[[], float]:
    model = LinearSVC(loss="hinge", random_state=0).fit(data["X"], data["y"])
    return partial(compute_svm_objective, data, model.coef_[0], model.intercept_[0])


def fit_rehline(data: Data) -> Callable[[], float]:
    model = plqERM_Ridge(loss={"name": "svm"}, C=1.0)
    model.fit(np.c_[data["X"], np.ones(len(data["y"]))], data["y"])
    return partial(compute_svm_objective, data, model.coef_[:-1], model.coef_[-1])


def fit_svc(data: Data) -> Callable[[], float]:
    X, y = data["X"], data["y"]
    model = SVC(kernel=data.get("kernel", "linear"), cache_size=2000).fit(X, y)

    def compute_objective() -> float:
        scores = model.decision_function(X)
        dual_coefficients = sp.csr_array(model.dual_coef_).toarray()[0]
        squared_weight_norm = dual_coefficients @ (scores[model.support_] - model.intercept_[0])
        return squared_weight_norm / 2 + np.maximum(0, 1 - y * scores).sum()

    return compute_objective


def solve_dro_with_find_root(data: Data) -> float:
    """Return the mean DRO loss, computed with SciPy's `find_root` to the accuracy that cvxcases certifies.

    It solves `KL(softmax(scores / beta), uniform) = rho` for `log(beta)`, in all rows at once.
    """
    max_scores = data["scores"].max(axis=1)
    shifted_scores = data["scores"] - max_scores[:, None]

    def compute_softmax_terms(log_beta: Any, rows: Any) -> tuple[Any, Any]:
        """Return the softmax-weighted mean and the log-mean-exp of `shifted_scores / beta`, for each of `rows`."""
        scaled_scores = shifted_scores[rows] * np.exp(-log_beta)[:, None]
        weights = np.exp(scaled_scores)
        weight_sums = weights.sum(axis=1)
        return np.vecdot(weights, scaled_scores) / weight_sums, np.log(weight_sums / shifted_scores.shape[1])

    def compute_kl_residual(log_beta: Any, rows: Any) -> Any:
        weighted_mean, log_mean_exp = compute_softmax_terms(log_beta, rows)
        return weighted_mean - log_mean_exp - data["rho"]

    rows = np.arange(len(shifted_scores))
    log_beta = find_root(compute_kl_residual, (-5.0, 5.0), args=(rows,), tolerances={"xatol": 1e-8}).x
    weighted_mean, _ = compute_softmax_terms(log_beta, rows)
    return np.mean(max_scores + np.exp(log_beta) * weighted_mean)


def compute_gram_product(data: Data) -> None:
    data["A"] @ data["A"].T


def compute_matrix_vector_product(data: Data) -> None:
    data["centers"] @ data["centers"][0]
