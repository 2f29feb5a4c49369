"""The optimality tolerance, which is the same rule for every problem.

    |value - optimum|  <=  tol * |value|                                          in general;
    |value - optimum|  <=  tol * max(min(terms, 1), resolution / DEFAULT_TOL)     if the optimum is about zero.

No solver reaches an optimum of zero to a relative tolerance, so the second line is an absolute one. `terms` is capped
at 1, because a penalty of 1e9 in the objective must not allow an error of 1000. A problem supplies only `terms` and
`resolution`, as `ToleranceScales`.
"""

from numbers import Real
from typing import NamedTuple

DEFAULT_TOL = 1e-6
DEFAULT_DATA_ERROR = 1e-12  # relative to the terms that an entry was written in: the error of ordinary arithmetic
AMBIGUOUS_ERROR = 1e-7  # the error of data that was rounded to eight digits or to float32, which cannot be ruled out


def require_tolerance(tol: float) -> None:
    """Raise ValueError unless `0 < tol < 1`."""
    if not (isinstance(tol, Real) and 0 < tol < 1):
        raise ValueError(f"tol must be a number between 0 and 1, not {tol!r}.")


def require_data_error(data_error: float) -> None:
    """Raise ValueError unless `0 <= data_error < 1`."""
    if not (isinstance(data_error, Real) and 0 <= data_error < 1):
        raise ValueError(f"data_error must be a number that is at least 0 and below 1, not {data_error!r}.")


class ToleranceScales(NamedTuple):
    """The magnitudes that set the absolute tolerance if the optimum is about zero.

    `terms` is the magnitude of the objective's terms, or 0 if the optimum is known to be nonzero. `resolution` is the
    smallest optimum that can be distinguished from zero at the precision of the data.
    """

    terms: float = 0.0
    resolution: float = 0.0

    def is_about_zero(self, lower: float, upper: float) -> bool:
        """Return whether the proved bounds `lower` and `upper` contain zero, or are both within `resolution` of it."""
        return self.terms > 0 and (lower <= 0 <= upper or max(-lower, upper) <= self.resolution)

    def compute_zero_scale(self, lower: float, upper: float) -> float:
        """Return the scale that `tol` is relative to if the optimum is about zero, and otherwise 0."""
        if not self.is_about_zero(lower, upper):
            return 0.0
        return max(min(self.terms, 1.0), self.resolution / DEFAULT_TOL)

    def compute_scale(self, value: float, lower: float, upper: float) -> float:
        """Return the scale that `tol` is relative to, for the objective `value` and the bounds `lower` and `upper`."""
        return max(abs(value), self.compute_zero_scale(lower, upper))


class LogarithmicScales(ToleranceScales):
    """The scales for the logarithm of a geometric program's value. Its absolute error is the value's relative error."""

    def compute_zero_scale(self, lower: float, upper: float) -> float:
        return 1.0

    def compute_scale(self, value: float, lower: float, upper: float) -> float:
        return 1.0
