"""Read a table that must be all numbers, as a float array with NaN in the gaps."""

from collections.abc import Sequence
from math import isnan
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import get_pandas
from scipy.sparse import issparse
from sklearn.utils import check_array

from skgprn._inputs.columns import as_array, plain_numbers
from skgprn._runtime import Array

_NOT_NUMBERS = (str, bytes, np.datetime64, np.timedelta64)


def read_numbers(X: Any, missing_values: Any) -> Array:
    """Return float32 or float64 values, which may be a view of `X`."""
    if issparse(X):
        raise ValueError(
            "GaussianImputer does not take sparse input, as its result is dense. Pass X.toarray()."
        )
    values, labels = _unwrap(X)
    if values.dtype.kind not in "biufc" and values.size:
        columns = zip(values.T, labels, strict=True)
        values = np.column_stack([_numbers(column, label) for column, label in columns])
    if values.dtype not in (np.float32, np.float64) or not values.size:
        values = check_array(values, dtype=np.float64, ensure_all_finite=False)

    if not marks_with_nan(missing_values):
        _refuse(
            np.isnan(values),
            labels,
            f"contains NaN, but missing_values={missing_values!r}. Mark all gaps in one way.",
        )
        values = np.where(values == float(missing_values), np.nan, values)
    _refuse(np.isinf(values), labels, "contains infinity. Replace it with NaN to have it filled.")
    return values


def marks_with_nan(missing_values: Any) -> bool:
    """Whether `missing_values` is one of the nulls, all of which are read as NaN."""
    return _is_null(missing_values) or (isinstance(missing_values, Real) and isnan(missing_values))


def _is_null(value: Any) -> bool:
    return value is None or value is getattr(get_pandas(), "NA", None)


def _unwrap(X: Any) -> tuple[Array, Sequence[Any]]:
    """Return a 2-D array of any dtype, and the labels of its columns."""
    if (values := plain_numbers(X)) is not None:
        return values, getattr(X, "columns", range(values.shape[1]))
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return _frame_values(frame), frame.columns
    values = as_array(X, "X")
    return values, range(values.shape[1])


def _frame_values(frame: nw.DataFrame[Any]) -> Array:
    if all(dtype.is_numeric() for dtype in frame.schema.values()):
        return frame.to_numpy()
    values = np.empty(frame.shape, order="F")
    for index, column in enumerate(frame.iter_columns()):
        if column.dtype.is_temporal() or column.dtype.is_nested():
            raise _not_numeric(column.name, f"{column.dtype} values")
        values[:, index] = _numbers(column.to_numpy(), column.name)
    return values


def _numbers(column: Array, label: Any) -> Array:
    if column.dtype.kind in "biuf":
        return column
    if texts := [str(value) for value in column if isinstance(value, _NOT_NUMBERS)]:
        # One bad cell makes a CSV reader give the whole column as text: show that cell.
        culprit = next((text for text in texts if text.strip("+-.0123456789")), texts[0])
        raise _not_numeric(label, f"text or dates, such as {culprit!r}")
    try:
        return np.array([np.nan if _is_null(value) else float(value) for value in column])
    except TypeError as error:
        raise TypeError(f"Column {label!r} cannot be read as numbers: {error}") from None


def _not_numeric(label: Any, content: str) -> ValueError:
    return ValueError(
        f"Column {label!r} holds {content}, but GaussianImputer takes only numbers. Convert or "
        "encode the column, or leave it out with a ColumnTransformer."
    )


def _refuse(faults: Array, labels: Sequence[Any], problem: str) -> None:
    if faults.any():
        raise ValueError(f"Column {labels[int(faults.any(axis=0).argmax())]!r} {problem}")
