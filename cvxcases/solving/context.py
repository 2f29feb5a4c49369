"""The context in which every tool on a general problem runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import cvxpy as cp
import numpy as np

from cvxcases._utils.limits import start_deadline
from cvxcases.canonicalization.problems import require_problem
from cvxcases.solving.settings import DEFAULT_SETTINGS, Settings


@contextmanager
def enter_solve_context(problem: cp.Problem, settings: Settings = DEFAULT_SETTINGS) -> Iterator[None]:
    """Validate `problem`, start the deadline of `settings`, and suppress NumPy's floating-point warnings."""
    require_problem(problem)
    with start_deadline(settings.time_limit, settings.verbose), np.errstate(all="ignore"):
        yield
