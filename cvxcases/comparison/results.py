"""The result of `compare`: a `Comparison` with one `Row` for each solver."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from cvxcases._utils.tables import Table, TableDisplayMixin, escape_unprintable, format_cell


@dataclass(frozen=True)
class Row:
    """The result of one solver in a `Comparison`. A number that is not available is NaN.

    Attributes
    ----------
    solver : str
        The solver's name. "CVXCASES" is `cvxcases.solve`.
    status : str
        The status that the solver reported, or "unavailable", "error", "crashed" or "time_limit".
    seconds : float
        The wall time of ``solve()``.
    compile_seconds, solve_seconds : float
        The parts of `seconds` that were spent in CVXPY's canonicalization and in the solver.
    value : float
        The objective value.
    gap : float
        The certificate's relative duality gap.
    ok : bool
        Whether the solution is certified.
    reason : str
        The certificate's reason, or the reason why there is no certificate.
    error : float
        The largest possible relative error of `value`, from the verified bounds on the optimum.
    """

    solver: str
    status: str
    seconds: float = math.nan
    compile_seconds: float = math.nan
    solve_seconds: float = math.nan
    value: float = math.nan
    gap: float = math.nan
    ok: bool = False
    reason: str = ""
    error: float = math.nan


@dataclass(frozen=True, repr=False)
class Comparison(TableDisplayMixin):
    """The result of `compare`. It prints as a table.

    Attributes
    ----------
    rows : tuple of Row
        One row for each solver. The certified rows come first, and each group is sorted from fastest to slowest.
    """

    rows: tuple[Row, ...]

    def to_pandas(self) -> Any:
        """Return the rows as a data frame. This requires pandas.

        Returns
        -------
        pandas.DataFrame
            A row for each solver, and a column for each field of `Row`.
        """
        import pandas as pd

        return pd.DataFrame(map(asdict, self.rows))

    def plot(self, ax: Any = None) -> Any:
        """Draw the time of each solver as a bar, in blue if its solution is certified and otherwise in red.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the bars.
        """
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(figsize=(7, 1.2 + 0.35 * len(self.rows)), layout="constrained")[1]
        seconds = [0.0 if math.isnan(row.seconds) else row.seconds for row in self.rows]
        colors = ["tab:blue" if row.ok else "tab:red" for row in self.rows]
        bar_labels = ["certified" if row.ok else f"{row.status}, not certified" for row in self.rows]
        bars = ax.barh(range(len(seconds)), seconds, color=colors)
        ax.bar_label(bars, bar_labels, padding=4)
        ax.set_yticks(range(len(seconds)), [escape_unprintable(row.solver) for row in self.rows], parse_math=False)
        ax.set(xlabel="seconds to compile and solve", xlim=(0, 1.5 * max(seconds, default=0.0) or 1.0))
        ax.invert_yaxis()
        return ax

    def _build_table(self) -> Table:
        table = [["solver", "status", "compile s", "solve s", "value", "error", "certified"]]
        for row in self.rows:
            times = format_cell(row.compile_seconds, ".4f"), format_cell(row.solve_seconds, ".4f")
            accuracy = format_cell(row.value, ".9g"), format_cell(row.error, ".1e")
            certified = "yes" if row.ok else f"no: {row.reason.split(':')[0][:60]}"
            table.append([row.solver, row.status, *times, *accuracy, certified])
        return table
