"""Validation of user input, and its conversion to float64 arrays.

Every error message names the argument and the cause. In each function, `name` is the argument name for such messages.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, Protocol, TypeAlias

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from cvxcases._utils.linalg import Array, Matrix
from cvxcases._utils.threads import limit_blas_threads
from cvxcases.canonicalization.internals import nodes, renew_ids

# Outside this range, the square of an entry, or of its rounding error, is not a normal float.
MIN_MAGNITUDE, MAX_MAGNITUDE = 1e-130, 1e150
MAX_SINGLE_THREAD_SIZE = 5000  # BLAS starts no threads for an array with at most this many entries
RESHAPE_HINT = " For a single column, use reshape(-1, 1); for a single row, reshape(1, -1)."


class SupportsArray(Protocol):
    """A NumPy array or scalar, a pandas object, or any other object that implements `__array__`."""

    def __array__(self) -> Any: ...


class SparseMatrix(Protocol):
    """A SciPy sparse array or matrix, in any format."""

    def tocsr(self) -> Any: ...


class SupportsCurvature(Protocol):
    """A `cvxpy.Parameter` or other expression. CVXPY's class is untyped, so a type checker would treat it as `Any`."""

    def is_affine(self) -> bool: ...


# `numpy.typing.ArrayLike` is not used, because it accepts strings.
VectorLike: TypeAlias = Sequence[float] | SupportsArray
MatrixLike: TypeAlias = Sequence[VectorLike] | SupportsArray | SparseMatrix
LabelsLike: TypeAlias = Sequence[Hashable] | SupportsArray
HyperparameterLike: TypeAlias = float | VectorLike | SupportsCurvature
ScoresLike: TypeAlias = VectorLike | MatrixLike | SupportsCurvature


def read_array(name: str, value: Any, *, finite: bool = True, copy: bool = True) -> Array:
    """Return `value` as a nonempty, dense, C-contiguous float64 array of any shape.

    With `finite`, reject NaN, infinity and values whose squares overflow. Without `copy`, the result may share memory
    with `value`.
    """
    array = _convert_to_array(name, value.toarray() if sp.issparse(value) else value)
    if array.dtype == object:
        array = _convert_object_array(name, array)
    _require_real_dtype(name, array.dtype)
    if not array.size:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    array = np.array(array, dtype=float, order="C", copy=copy or None)
    if finite and not has_finite_squares(array):
        reject_entries(name, np.isnan(array), "NaN")
        reject_entries(name, np.isinf(array), "infinity")
        raise build_overflow_error(name, array)
    return array


def read_matrix(name: str, value: Any, *, copy: bool = True) -> Matrix:
    """Return `value` as a finite float64 matrix: a CSR array if it is sparse, and otherwise a dense array.

    Sparse input is always copied. Without `copy`, a dense result may share memory with `value`.
    """
    if not sp.issparse(value) or value.ndim != 2:
        array = read_array(name, value, copy=copy)
        if array.ndim != 2:
            hint = RESHAPE_HINT if array.ndim == 1 else ""
            raise ValueError(f"{name} must be two-dimensional, but its shape is {array.shape}.{hint}")
        return array
    _require_real_dtype(name, value.dtype)
    if 0 in value.shape:
        raise ValueError(f"{name} is empty: its shape is {value.shape}.")
    matrix = sp.csr_array(value, dtype=float, copy=True)
    matrix.sum_duplicates()
    if not has_finite_squares(matrix.data):
        entries = matrix.tocoo()
        is_valid = np.abs(entries.data) < MAX_MAGNITUDE  # false for NaN too
        index = int(np.argmax(~is_valid))
        raise ValueError(
            f"{name} has NaN, infinity or a value whose square overflows at "
            f"[{entries.row[index]}, {entries.col[index]}]: {entries.data[index]:g}."
        )
    return matrix


def read_vector(name: str, value: Any, row_count: int, matrix_name: str, column_count: int | None = None) -> Array:
    """Return `value` as a finite float64 vector with one entry for each row of a matrix.

    The other arguments describe that matrix. `column_count` is used only to detect a transpose.
    """
    return _reshape_to_vector(name, read_array(name, value), matrix_name, row_count, column_count)


def require_nonnegative(name: str, array: Array) -> Array:
    """Return `array`, or raise `ValueError` if it has a negative entry."""
    reject_entries(name, array < 0, "a negative value")
    return array


def read_weights(value: Any, row_count: int) -> Array:
    """Return the `sample_weight` argument `value` as `row_count` nonnegative weights. None gives all ones."""
    if value is None:
        return np.ones(row_count)
    return require_nonnegative("sample_weight", read_vector("sample_weight", value, row_count, "X"))


def read_sample_weights(value: Any, labels: Labels) -> Array:
    """Return the weights of `read_weights`, or raise `ValueError` if a class in `labels` has only zero weights."""
    weights = read_weights(value, len(labels.y))
    for sign, label in zip((-1, 1), labels.classes.tolist(), strict=True):
        if value is not None and not weights[labels.y == sign].any():
            raise ValueError(f"sample_weight is zero for every sample of class {label!r}, so only one class remains.")
    return weights


def read_new_samples(X: Any, feature_count: int) -> Matrix:
    """Return the prediction input `X` as a matrix, or raise `ValueError` if its column count is not `feature_count`."""
    X = read_matrix("X", X, copy=False)
    if X.shape[1] != feature_count:
        hint = " Is X transposed?" if X.shape[0] == feature_count else ""
        raise ValueError(
            f"X has {X.shape[1]} columns, but the classifier was trained on {feature_count} columns.{hint}"
        )
    return X


@dataclass(frozen=True)
class Labels:
    """Binary labels. `classes` has the two label values in sorted order, and `y` encodes them as -1 and +1."""

    classes: Array
    y: Array

    @classmethod
    def from_values(cls, value: Any, shape: tuple[int, int]) -> Labels:
        """Validate and encode `value`, the argument `y`, for a sample matrix `X` of the given `shape`."""
        # In a list that also contains strings, NumPy would convert a number or a NaN to a string.
        has_mixed_types = isinstance(value, list | tuple) and len({isinstance(entry, str) for entry in value}) > 1
        array = _convert_to_array("y", np.array(value, object) if has_mixed_types else value)
        if array.dtype.kind == "c":
            raise TypeError("y contains complex numbers, which cannot be ordered as labels.")
        array = _reshape_to_vector("y", array, "X", shape[0], shape[1])
        reject_entries("y", _find_missing_entries(array), "a missing value or NaN")
        if array.dtype.kind == "f":
            reject_entries("y", np.isinf(array), "infinity")

        differs_from_first = array != array[0]
        second_index = differs_from_first.argmax()
        second_label = array[second_index]
        if not differs_from_first.any() or (differs_from_first & (array != second_label)).any():
            distinct_labels = list(dict.fromkeys(array.tolist()))
            class_count = len(distinct_labels)
            hint = " For multiclass data, use cvxcases.estimators." if class_count > 2 else ""
            raise ValueError(
                f"y must contain exactly two classes, but it has {class_count}: {distinct_labels[:5]}.{hint}"
            )
        try:
            classes = np.sort(array[[0, second_index]])
        except TypeError as error:
            raise TypeError(f"y mixes labels that cannot be ordered: {array[0]!r} and {second_label!r}.") from error
        return cls(classes, np.where(array == classes[1], 1.0, -1.0))


class Hyperparameter:
    """A nonnegative hyperparameter: a number, or a `cvxpy.Parameter` whose value is validated on every access.

    If `row_count` is not None, `argument` may also be a vector of that length. Unless `may_be_zero`,
    a zero raises `ValueError`, and the sentence `zero_hint` is appended to the message.
    """

    def __init__(
        self, name: str, argument: Any, *, may_be_zero: bool, row_count: int | None = None, zero_hint: str = ""
    ) -> None:
        self.name = name
        self.row_count = row_count
        self.may_be_zero = may_be_zero
        self.zero_hint = zero_hint
        self.is_parameter = isinstance(argument, cp.Expression)
        if self.is_parameter:
            if not argument.is_constant():
                raise TypeError(f"{name} must be a number or a cvxpy.Parameter, not an expression of variables.")
            self._check_shape(argument.shape)
            if argument.value is not None:
                self._parse_value(argument.value)
            self._argument = argument
        else:
            self._argument = self._parse_value(argument)

    @property
    def expr(self) -> Any:
        """The nonnegative CVXPY expression that represents the hyperparameter in a model."""
        if not self.is_parameter:
            return cp.Constant(self._argument, name=self.name)
        expression = self._argument
        if expression.size == 1 and expression.ndim:
            expression = cp.reshape(expression, (), order="C")
        return expression if expression.is_nonneg() else nodes.Nonneg(expression)

    @property
    def value(self) -> Any:
        """The current value, validated: a float, or a vector with one entry for each row."""
        return self.validate_value()

    def validate_value(self) -> Any:
        """Return the current value, or raise `ValueError` if a Parameter's value is missing or invalid."""
        if not self.is_parameter:
            return self._argument
        value = self._argument.value
        if value is None:
            raise ValueError(f"{self.name} is a Parameter with no value; set its value first.")
        return self._parse_value(value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.is_parameter:
            renew_ids(self._argument)

    def _parse_value(self, value: Any) -> Any:
        """Validate `value`, and return it as a float if it has one entry, and otherwise as a vector."""
        array = require_nonnegative(self.name, read_array(self.name, value))
        if array.shape == (self.row_count, 1):
            array = array[:, 0]
        self._check_shape(array.shape)
        if not self.may_be_zero and not array.all():
            raise ValueError(f"{self.name} must be positive, not zero. {self.zero_hint}".strip())
        return array.item() if array.size == 1 else array

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if np.prod(shape) != 1 and shape != (self.row_count,):
            expected = "a scalar" if self.row_count is None else f"a scalar or a vector of length {self.row_count}"
            raise ValueError(f"{self.name} must be {expected}, but its shape is {shape}.")


def read_scalar(name: str, value: Any, *, may_be_negative: bool = False) -> float:
    """Return `value` as a finite float, which must be nonnegative unless `may_be_negative`."""
    array = read_array(name, value)
    if array.size != 1:
        raise ValueError(f"{name} must be a scalar, but its shape is {array.shape}.")
    if not may_be_negative:
        require_nonnegative(name, array)
    return float(array.item())


def require_boolean(name: str, value: Any) -> None:
    """Raise `TypeError` unless `value` is a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def read_integer(name: str, value: Any, minimum: int, maximum: int) -> int:
    """Return `value` as a nonnegative integer in the closed interval `[minimum, maximum]`. A `bool` is rejected."""
    number = read_scalar(name, value)
    if isinstance(value, bool) or not (number.is_integer() and minimum <= number <= maximum):
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, not {value!r}.")
    return int(number)


def reject_underflow(name: str, data: Matrix) -> None:
    """Raise `ValueError` if `data` is nonzero but so small that its norms, which the bounds use, would underflow."""
    entries = data.data if sp.issparse(data) else data.reshape(-1)
    # The first entries nearly always decide, which avoids a pass over the rest.
    if np.abs(entries[:100]).max(initial=0.0) < MIN_MAGNITUDE:
        max_magnitude = max(entries.max(initial=0.0), -entries.min(initial=0.0))
        if 0 < max_magnitude < MIN_MAGNITUDE:
            raise ValueError(
                f"{name} has a maximum magnitude of {max_magnitude:.3g}, so its squares underflow; rescale it."
            )


def build_overflow_error(name: str, array: Array) -> ValueError:
    """Return the error for a finite `array` whose sum of squares overflows."""
    max_magnitude = np.abs(array).max()
    return ValueError(f"{name} has a maximum magnitude of {max_magnitude:.3g}, so its squares overflow; rescale it.")


def reject_masked(name: str, value: Any) -> None:
    """Raise `ValueError` if `value` is a NumPy masked array with a masked entry."""
    if isinstance(value, np.ma.MaskedArray):
        reject_entries(name, np.ma.getmaskarray(value), "a masked entry")


def reject_entries(name: str, is_invalid: Any, description: str, error: type[Exception] = ValueError) -> None:
    """Raise `error` with the message "`name` has `description` at [index]" for the first true entry of `is_invalid`."""
    if not is_invalid.any():
        return
    if not is_invalid.ndim:
        raise error(f"{name} has {description}.")
    index = [int(i) for i in np.unravel_index(is_invalid.argmax(), is_invalid.shape)]
    raise error(f"{name} has {description} at {index}.")


@np.errstate(all="ignore")
def has_finite_squares(array: Array) -> bool:
    """Return whether the sum of squares of `array` is finite. One pass detects NaN, infinity and overflow."""
    if array.size <= MAX_SINGLE_THREAD_SIZE:
        return math.isfinite(np.vdot(array, array))
    with limit_blas_threads(array.size):
        return math.isfinite(np.vdot(array, array))


def _convert_to_array(name: str, value: Any) -> Array:
    """Return `value` as a NumPy array of any dtype, which may share memory with it."""
    if isinstance(value, cp.Expression) or value is None:
        raise TypeError(f"{name} must be data, such as an array, not {type(value).__name__}.")
    reject_masked(name, value)
    is_data_frame = hasattr(value, "iloc") and value.ndim == 2 and value.shape[1] > 1
    if is_data_frame and all(dtype.kind in "biuf" for dtype in value.dtypes):
        # `np.asarray` would convert mixed or nullable columns to Python objects.
        return value.to_numpy(dtype=float, na_value=np.nan)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its rows differ in length.") from error


def _convert_object_array(name: str, array: Array) -> Array:
    """Return an `array` of Python objects as a float array, or as a complex array if an entry is complex."""
    reject_entries(name, _find_missing_entries(array), "a missing value")
    is_non_numeric = np.frompyfunc(lambda entry: not isinstance(entry, Number | np.bool_), 1, 1)(array)
    reject_entries(name, np.asarray(is_non_numeric, bool), "a non-numeric entry", TypeError)
    has_complex_entry = any(isinstance(entry, complex) for entry in array.flat)
    return array.astype(complex if has_complex_entry else float)


def _reshape_to_vector(name: str, array: Array, matrix_name: str, row_count: int, column_count: int | None) -> Array:
    """Return `array` with shape `(row_count,)`. It must be a vector or a column, or have one entry for one row."""
    is_single_entry = row_count == 1 and array.size == 1
    if array.shape not in ((row_count,), (row_count, 1)) and not is_single_entry:
        hint = f" Is {matrix_name} transposed? It has {column_count} columns." if array.size == column_count else ""
        raise ValueError(
            f"{name} must have one entry for each of the {row_count} rows of {matrix_name}, "
            f"but its shape is {array.shape}.{hint}"
        )
    return array.reshape(row_count)


def _find_missing_entries(array: Array) -> Array:
    """Return a mask of the entries of `array` that are NaN, None or `pandas.NA`."""
    if array.dtype != object:
        return np.asarray(array != array)
    return np.array([_is_missing_entry(entry) for entry in array.flat], bool).reshape(array.shape)


def _is_missing_entry(entry: Any) -> bool:
    equals_itself = entry == entry  # False for NaN, and NA for `pandas.NA`
    return entry is None or not (equals_itself is True or equals_itself is np.True_)


def _require_real_dtype(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf":
        description = {"c": "complex numbers", "U": "strings", "S": "strings", "T": "strings"}.get(dtype.kind, dtype)
        raise TypeError(f"{name} must contain real numbers, not {description}.")
