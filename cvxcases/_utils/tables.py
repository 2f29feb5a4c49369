"""Format tables for terminals and notebooks. Every cell is escaped, so a user's label is never rendered as markup."""

import cmath
from collections.abc import Sequence
from html import escape

Table = Sequence[Sequence[str]]  # the first row is the header
MAX_ROWS_SHOWN = 12
MAX_NAMES_SHOWN = 10  # in one message


def format_cell(number: complex, format_spec: str) -> str:
    """Format `number` with the format specification `format_spec`. NaN gives an empty cell."""
    return "" if cmath.isnan(number) else format(number + 0, format_spec)  # adding 0 converts -0.0 to 0.0


def escape_unprintable(text: str) -> str:
    """Replace each unprintable character of `text` with its Python escape sequence."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_text_table(table: Table) -> str:
    """Return `table` as plain text with left-aligned columns."""
    cells = [[escape_unprintable(text) for text in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_html_table(table: Table) -> str:
    """Return `table` as an HTML element."""

    def format_row(row: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in row) + "</tr>"

    return "<table>" + format_row(table[0], "th") + "".join(format_row(row, "td") for row in table[1:]) + "</table>"


def truncate_table(table: Table, rows: int = MAX_ROWS_SHOWN) -> Table:
    """Return the header and at most `rows` rows of `table`, followed by the number of omitted rows if there are any."""
    omitted_count = len(table) - 1 - rows
    if omitted_count <= 0:
        return table
    empty_cells = [""] * (len(table[0]) - 1)
    return [*table[: rows + 1], [f"({omitted_count} more)", *empty_cells]]


def format_entry_name(label: str, index: Sequence[int]) -> str:
    """Return `label[i, j]`, or only `label` if `index` is empty."""
    return f"{label}{list(index)}" if index else label


class TableDisplayMixin:
    """A mixin whose text and HTML representations are the result of `_build_table`, followed by `note` if it is set."""

    note = ""

    def _build_table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return format_text_table(self._build_table()) + (f"\n{escape_unprintable(self.note)}" if self.note else "")

    def _repr_html_(self) -> str:
        return format_html_table(self._build_table()) + (f"<p>{escape(self.note)}</p>" if self.note else "")
