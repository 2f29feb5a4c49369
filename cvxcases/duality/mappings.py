"""Mappings for results that are indexed by constraint, label or variable."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from cvxcases._utils.limits import start_deadline
from cvxcases._utils.linalg import Array
from cvxcases._utils.tables import (
    MAX_NAMES_SHOWN,
    MAX_ROWS_SHOWN,
    Table,
    TableDisplayMixin,
    format_entry_name,
    truncate_table,
)


class ByObject(Mapping[Any, Any]):
    """A read-only mapping whose keys are constraints or variables. It can also be indexed by their labels or names.

    Keys are compared by identity. Indexing by a label that several keys share raises `KeyError`.

    Parameters
    ----------
    entries : iterable of (key, str, value)
        Each key with its label or name, and its value. A value that is a `functools.partial` is evaluated on its first
        lookup.
    """

    def __init__(self, entries: Iterable[tuple[Any, str, Any]]) -> None:
        self._entries = {id(entry[0]): entry for entry in entries}
        self._keys_by_name: dict[str, list[Any]] = {}
        for key, name, _ in self._entries.values():
            self._keys_by_name.setdefault(name, []).append(key)

    def __getitem__(self, key: Any) -> Any:
        key, name, value = self._entries[id(self._resolve_key(key))]
        if isinstance(value, partial):
            self._entries[id(key)] = key, name, value()
        return self._entries[id(key)][2]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entries": [(key, name, self[key]) for key, name, _ in self._entries.values()]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        ByObject.__init__(self, state["_entries"])  # the unpickled keys have new ids

    def __contains__(self, key: Any) -> bool:
        return id(key) in self._entries or (isinstance(key, str) and len(self._keys_by_name.get(key, ())) == 1)

    def _resolve_key(self, key: Any) -> Any:
        """Return the constraint or variable that `key` is or names. Raise `KeyError` unless there is exactly one."""
        if id(key) in self._entries:
            return key
        matches = self._keys_by_name.get(key, []) if isinstance(key, str) else []
        if len(matches) > 1:
            raise KeyError(
                f"{len(matches)} entries have the label {key!r}. Index by the constraint or variable itself."
            )
        if not matches:
            closest_names = get_close_matches(str(key), self._keys_by_name, n=MAX_NAMES_SHOWN, cutoff=0.0)
            omitted_count = len(self._keys_by_name) - len(closest_names)
            suffix = f" or {omitted_count} others" if omitted_count else ""
            raise KeyError(f"{key} is not among {closest_names}{suffix}.")
        return matches[0]

    def __iter__(self) -> Iterator[Any]:
        return (entry[0] for entry in self._entries.values())

    def __len__(self) -> int:
        return len(self._entries)

    def to_dict(self) -> dict[str, Any]:
        """Return the values as Python numbers and lists, which `json.dumps` accepts.

        Returns
        -------
        dict
            The values by label or name. A repeated label gets the suffix " (2)", " (3)" and so on.
        """
        values_by_label = {}
        for name, keys in self._keys_by_name.items():
            for occurrence, key in enumerate(keys, start=1):
                label = f"{name} ({occurrence})" if occurrence > 1 else name
                values_by_label[label] = _convert_to_builtins(self[key])
        return values_by_label

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {value!r}" for _, name, value in self._entries.values()) + "}"


class TabularReport(TableDisplayMixin, ByObject):
    """A mapping that prints as a table, with a row for each entry of each value, and `note` as its footer."""

    def __init__(self, entries: Iterable[tuple[Any, str, Any]], columns: Sequence[str], note: str) -> None:
        super().__init__(entries)
        self._columns, self.note = columns, note

    def to_pandas(self) -> Any:
        """Return the report as a data frame. This requires pandas.

        Returns
        -------
        pandas.DataFrame
            A row for each entry, with its `label`, its `index` as a tuple, and the report's numeric columns.
        """
        import pandas as pd

        return pd.DataFrame(self._list_rows(), columns=["label", "index", *self._columns])

    def _list_rows(self) -> list[tuple[Any, ...]]:
        """Return the rows of all values. Lazy values are evaluated here, under one progress line."""
        with start_deadline():
            return [
                row for key, label, _ in self._entries.values() for row in self._iterate_value_rows(label, self[key])
            ]

    def _iterate_value_rows(self, label: str, value: Any) -> Iterator[tuple[Any, ...]]:
        """Return the rows of one `value`, each of which starts with `label` and an index."""
        return iterate_labeled_entries(label, value)


class NumericReport(TabularReport):
    """A report with a number or an array for each key, as `plain` returns them.

    A table with more than `MAX_ROWS_SHOWN` rows shows the entries of largest magnitude.
    """

    def _build_table(self) -> Table:
        entries = self._list_rows()
        if len(entries) > MAX_ROWS_SHOWN:
            entries.sort(key=lambda entry: -abs(entry[2]))
        # Adding 0 converts -0.0 to 0.0.
        rows = [[format_entry_name(label, index), f"{value + 0:.6g}"] for label, index, value in entries]
        return truncate_table([["entry", *self._columns], *rows])


def iterate_labeled_entries(label: str, value: Any) -> Iterator[tuple[str, tuple[int, ...], Any]]:
    """Iterate over `(label, index, number)` for each number in `value`.

    For a cone with several arguments, `value` is a list of arrays, and `index` starts with the index of the argument.
    """
    array_by_prefix = {(k,): array for k, array in enumerate(value)} if isinstance(value, list) else {(): value}
    return (
        (label, (*prefix, *index), number)
        for prefix, array in array_by_prefix.items()
        for index, number in np.ndenumerate(array)
    )


def unwrap_arrays(arrays: list[Array]) -> Any:
    """Return copies of `arrays` in the format of CVXPY's `dual_value`.

    That is a number or an array, or a list of them for a cone with several arguments.
    """
    values = [array.copy() if array.ndim else array.item() for array in arrays]
    return values[0] if len(values) == 1 else values


def _convert_to_builtins(value: Any) -> Any:
    """Return `value` with its dataclasses converted to dicts, and its arrays to lists and Python numbers."""
    if is_dataclass(value):
        return {name: _convert_to_builtins(field) for name, field in vars(value).items()}
    return [*map(_convert_to_builtins, value)] if isinstance(value, list) else np.asarray(value).tolist()
