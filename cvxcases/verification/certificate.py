"""The public result of verification: `Certificate`, and a `ConstraintRow` for each constraint."""

import math
from dataclasses import asdict, dataclass, replace
from html import escape
from typing import Any, Literal, Self

from cvxcases._utils.tables import (
    MAX_ROWS_SHOWN,
    Table,
    escape_unprintable,
    format_cell,
    format_html_table,
    format_text_table,
    truncate_table,
)

Claim = Literal["optimal", "infeasible", "unbounded"]


@dataclass(frozen=True)
class ConstraintRow:
    """The largest relative KKT residuals of one constraint, and the magnitude of its largest multiplier.

    Attributes
    ----------
    label : str
        The label of the constraint. In a certificate of infeasibility, it names one entry of a constraint.
    primal_residual : float
        The largest violation of the constraint, relative to its terms. It is `nan` in a certificate of infeasibility.
    dual_residual : float
        The largest relative violation of the multiplier's sign or dual cone.
    complementarity : float
        The sum of ``|multiplier * slack|``, relative to the objective. It is `nan` in a certificate of infeasibility.
    multiplier : float
        The largest magnitude of the constraint's multipliers. In a certificate of infeasibility, it is the weight of
        the entry in the conflict.
    """

    label: str
    primal_residual: float
    dual_residual: float
    complementarity: float
    multiplier: float


@dataclass(frozen=True, repr=False)
class Certificate:
    """Whether the status and the solution of a problem are verified, with the bounds and the KKT residuals.

    ``bool(certificate)`` equals `ok`. The residuals and `gap` are relative, and are `nan` if they were not measured.
    Only `lower` and `upper` are proved bounds on the optimum.

    Attributes
    ----------
    ok : bool
        Whether `claim` is verified to the requested tolerance.
    claim : {"optimal", "infeasible", "unbounded"}
        The status that was checked.
    reason : str
        Why the claim was accepted or rejected.
    primal_residual : float
        The largest violation of a constraint.
    dual_residual : float
        The largest violation of a multiplier's sign or dual cone.
    stationarity : float
        The largest residual in the stationarity of the Lagrangian.
    complementarity : float
        The largest violation of complementary slackness by a constraint.
    primal_value : float
        The problem's objective at the values of its variables.
    dual_value : float
        The dual objective at the multipliers.
    gap : float
        The width of the smallest interval that contains `primal_value`, `lower` and `upper`, relative to the value. If
        the objective gains more than that from violating constraints, it is that gain.
    lower : float
        A proved lower bound on the optimum, or ``-inf`` if there is none.
    upper : float
        A proved upper bound on the optimum, or ``inf`` if there is none.
    constraints : tuple of ConstraintRow
        The residuals of each constraint or, for an infeasible problem, the entries that conflict.
    backward_error : float
        The bounds hold for data within this relative distance of the problem's data, entry by entry. It is 0 if the
        bounds account for all rounding errors, and above 1e-15 only if data error was needed.
    """

    ok: bool
    claim: Claim
    reason: str
    primal_residual: float = math.nan
    dual_residual: float = math.nan
    stationarity: float = math.nan
    complementarity: float = math.nan
    primal_value: float = math.nan
    dual_value: float = math.nan
    gap: float = math.nan
    lower: float = -math.inf
    upper: float = math.inf
    constraints: tuple[ConstraintRow, ...] = ()
    backward_error: float = 0.0

    def __post_init__(self) -> None:
        # Negating the objective of a maximization can give -0.0. Adding 0.0 converts that to 0.0.
        for name in ("primal_value", "dual_value", "lower", "upper"):
            object.__setattr__(self, name, getattr(self, name) + 0.0)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def error(self) -> float:
        """The largest possible error of `primal_value`, relative to the optimum.

        Returns
        -------
        float
            The relative error. It equals `gap` if the bounds contain zero or either bound is infinite.
        """
        if self.lower <= 0 <= self.upper or not self.upper - self.lower < math.inf:
            return self.gap
        return max(abs(self.primal_value / bound - 1) for bound in (self.lower, self.upper))

    def to_dict(self) -> dict[str, Any]:
        """Convert the certificate to built-in Python types.

        Returns
        -------
        dict
            The value of each field by name, with `constraints` as a list of dicts.
        """
        return asdict(self) | {"constraints": [asdict(row) for row in self.constraints]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Restore a certificate from a dict. Nothing is verified again.

        Parameters
        ----------
        fields : dict
            The result of `to_dict`.

        Returns
        -------
        Certificate
            A certificate with those fields.
        """
        rows = tuple(ConstraintRow(**row) for row in fields["constraints"])
        return replace(cls(**fields), constraints=rows)

    def __repr__(self) -> str:
        lines = [escape_unprintable(line) for line in self._format_summary_lines()]
        tables = [format_text_table(table) for table in self._build_constraint_tables()]
        return "\n".join(lines + tables)

    def _repr_html_(self) -> str:
        paragraphs = [f"<p>{escape(line)}</p>" for line in self._format_summary_lines()]
        tables = [format_html_table(table) for table in self._build_constraint_tables()]
        return "".join(paragraphs + tables)

    def _format_summary_lines(self) -> list[str]:
        lines = [f"{'Certified' if self.ok else 'NOT certified'} {self.claim}: {self.reason}"]
        if math.isfinite(self.lower) or math.isfinite(self.upper):
            lines.append(f"{self.lower:.10g} <= optimum <= {self.upper:.10g}")
        elif not math.isnan(self.primal_value):
            lines.append(f"primal value {self.primal_value:.10g}, dual value {self.dual_value:.10g}")
        if not math.isnan(self.gap):
            lines.append(f"gap {self.gap:.1e}, stationarity {self.stationarity:.1e}")
        return lines

    def _build_constraint_tables(self) -> list[Table]:
        """Return a list with the table of the constraints, or an empty list if there are no constraints."""
        rows = self.constraints
        if not rows:
            return []
        if len(rows) > MAX_ROWS_SHOWN:  # the table is truncated, so the largest residuals come first
            rows = tuple(sorted(rows, key=lambda row: (-max(0.0, *_get_residuals(row)), -row.multiplier)))
        table = [["constraint", "primal", "dual", "complementarity", "multiplier"]]
        for row in rows:
            residual_cells = [format_cell(residual, ".1e") for residual in _get_residuals(row)]
            table.append([row.label, *residual_cells, f"{row.multiplier:.4g}"])
        if self.claim == "infeasible":  # a conflict has weights, but no residuals
            table = [[cells[0], cells[-1]] for cells in table]
        return [truncate_table(table)]


def _get_residuals(row: ConstraintRow) -> tuple[float, float, float]:
    return row.primal_residual, row.dual_residual, row.complementarity
