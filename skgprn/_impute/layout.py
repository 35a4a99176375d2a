"""What the table's columns were in `fit`, and their encoding as one float matrix with gaps."""

import datetime
import re
from collections import Counter
from dataclasses import dataclass
from math import isnan
from numbers import Real
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import get_pandas, is_polars_dataframe
from scipy.sparse import issparse

from skgprn._inputs.columns import (
    Column,
    as_columns,
    column_names,
    is_frame,
    locate,
    open_frame,
    plain_numbers,
    read_table,
)
from skgprn._inputs.labels import as_labels, figures_among, sort_of
from skgprn._inputs.schema import check_text, check_zone, encode_labels
from skgprn._runtime import Array

_FEWEST_IDS = 10  # in a smaller table, ordinary labels too may be seen once
_N_SAMPLED_IDS = 100  # enough to tell whether they are numbers or dates written as text
_TIME_STEPS = (1, 1 / 24, 1 / 1440, 1 / 86_400)  # in days
_TIME_ROUNDING = 1e-9  # in days; well above what a float loses of a date
_SORTS = {
    nw.Boolean: "flag",
    nw.Duration: "duration",
    nw.Date: "day",
    nw.Time: "time",
    nw.String: "text",
}
_OBJECT_SORTS = {
    bool: "flag",
    np.bool_: "flag",
    int: "integer",
    datetime.date: "day",
    datetime.time: "time",
}
_INFINITE = "contains infinity. Replace it with NaN to have it filled."

Table = Array | list[Column]


@dataclass(frozen=True)
class Layout:
    """The columns, by position.

    A kind is "number", "duration", "date", "day" (a date without a time), "time" (of day), "text",
    "category", or "id" for a column that is passed through. Flags and labels coded as numbers are
    of the kind "number", and have labels too.
    """

    names: list[Any]
    kinds: list[str]
    labels: dict[int, list[Any]]
    ordered: list[int]
    whole: list[int]  # the columns of integers
    zones: dict[int, str]  # of the dates that have one

    @property
    def is_mixed(self) -> bool:
        """Whether a float array cannot hold the table."""
        return self.kinds.count("number") < len(self.kinds)

    @property
    def not_numbers(self) -> list[int]:
        return [j for j, kind in enumerate(self.kinds) if kind == "id" or j in self.labels]

    @classmethod
    def fit(
        cls, X: Any, table: Table, marker: Any, categorical_features: Any, group: Any
    ) -> tuple[Self, Array]:
        """Return the layout, and the step between the valid values of each column, or 0."""
        width = len(table) if isinstance(table, list) else table.shape[1]
        layout = cls(column_names(X) or list(range(width)), ["number"] * width, {}, [], [], {})
        steps = np.zeros(width)
        declared = _positions(categorical_features, layout.names) | {*layout.locate_groups(group)}
        if isinstance(table, np.ndarray) and not declared and (not is_frame(X) or is_one_float(X)):
            return layout, steps
        frame = open_frame(X) if is_frame(X) else None
        types = [None] * width if frame is None else _types_of(frame)
        columns = _columns(table, layout.names, marker)
        for j, (column, sort) in enumerate(zip(columns, types, strict=True)):
            layout.kinds[j] = sort if sort in ("duration", "day", "time") else column.kind
            if column.zones:
                layout.zones[j] = getattr(frame and frame[:, j].dtype, "time_zone", "UTC")
            if column.kind in ("text", "category") or sort == "flag" or j in declared:
                layout._add_labels(j, column, frame and frame[:, j], j in declared)
                if sort == "flag":
                    layout.labels[j] = list(map(bool, layout.labels.get(j, [False])))
            elif sort == "integer":
                layout.whole.append(j)
                steps[j] = 1
            elif layout.kinds[j] != "number":
                steps[j] = _time_step(column.values[~column.missing])
            if (layout.kinds[j] != "number" or sort == "text") and column.missing.all():
                layout.kinds[j] = "id"  # 0 is no value for such a column
        return layout, steps

    def locate_groups(self, group: Any) -> list[int]:
        keys = [] if group is None else [group] if np.ndim(group) == 0 else group
        return [locate(key, self.names, "column for group") for key in keys]

    def _add_labels(self, j: int, column: Column, series: Any, declared: bool) -> None:
        if self.kinds[j] in ("date", "day", "time", "duration"):
            raise ValueError(
                f"categorical_features or group names {column.name!r}, which holds times. Give the "
                "column a categorical dtype instead."
            )
        present = column.values[~column.missing]
        counts = Counter(as_labels(np.unique(present)) if column.kind == "number" else present)
        if not declared and _is_id(column, counts):
            self.kinds[j] = "id"
            return
        labels = sorted(counts, key=lambda label: (sort_of(label), label))
        if column.kind == "text" and not declared:
            check_text(column, labels)
        if column.kind == "category":
            # The dtypes of pandas, and polars' Enum, list their categories in order.
            dtype = getattr(series.to_native(), "dtype", None)
            if series.dtype == nw.Enum or hasattr(dtype, "ordered"):
                known = as_labels(np.fromiter(dtype.categories, object))  # type: ignore[union-attr]
                labels = [label for label in known if label in counts]
            if getattr(dtype, "ordered", False):
                self.ordered.append(j)
        if labels:
            self.labels[j] = labels

    def encode(self, table: Table, marker: Any) -> Array:
        """Return floats with NaN in the gaps, which may be a view of the table.

        A date is in days, and a label is its position, or negative if it is new. An ID is 0.
        """
        if isinstance(table, np.ndarray) and not self.labels and not self.is_mixed:
            return _with_gaps(table, self.names, marker)
        columns = _columns(table, self.names, marker)
        values = np.full(
            (len(columns[0].values), len(columns)), np.nan, getattr(table, "dtype", float)
        )
        for j, column in enumerate(columns):
            present = ~column.missing
            if present.any():
                values[present, j] = self._encode(j, column._replace(values=column.values[present]))
        return values

    def _encode(self, j: int, column: Column) -> Array | int:
        kind = {"duration": "number", "time": "number", "day": "date"}.get(
            self.kinds[j], self.kinds[j]
        )
        if kind == "id":
            return 0
        if j in self.labels and column.kind != "date":
            levels = {label: code for code, label in enumerate(self.labels[j])}
            distinct, index = column.values, np.arange(len(column.values))
            if column.kind == "number":
                distinct, index = np.unique(distinct, return_inverse=True)
            codes = encode_labels(column._replace(values=distinct), levels)
            # New labels stay apart, as each may be a series. float32 holds only small codes.
            codes[codes < 0] = -1 - np.unique(codes[codes < 0], return_inverse=True)[1]
            return codes[index]
        if column.kind == "category" and all(isinstance(v, Real) for v in set(column.values)):
            column = column._replace(kind="number")
        if column.kind != kind:
            raise ValueError(
                f"Column {column.name!r} of X was a {self.kinds[j]} column in fit and is a "
                f"{column.kind} column now. Give it the same type."
            )
        check_zone(column, j in self.zones)
        return column.values


def open_table(X: Any) -> Table:
    """Return a float32 or float64 matrix if `X` is all numbers, and else its columns."""
    if (values := plain_numbers(X)) is not None:
        return values if values.dtype == np.float32 else values.astype(float, copy=False)
    if issparse(X):
        raise ValueError(
            "GaussianImputer does not take sparse input, as its result is dense. Pass X.toarray()."
        )
    table = read_table(X, "X")
    return table.astype(np.float32) if getattr(X, "dtype", None) == np.float32 else table  # type: ignore[union-attr]


def as_numbers(table: Table) -> Array:
    return table if isinstance(table, np.ndarray) else np.column_stack([c.values for c in table])


def is_one_float(frame: Any) -> bool:
    """Whether a frame's columns share one plain float type, so that an array can stand for it."""
    dtypes = set(map(str, set(getattr(frame, "dtypes", ()))))
    plain = ("Float32", "Float64") if is_polars_dataframe(frame) else ("float32", "float64")
    return len(dtypes) == 1 and dtypes.issubset(plain)


def marks_with_nan(missing_values: Any) -> bool:
    """Whether `missing_values` is one of the nulls, all of which are read as NaN."""
    if isinstance(missing_values, Real):
        return isnan(missing_values)
    return missing_values is None or missing_values is getattr(get_pandas(), "NA", None)


def _is_id(column: Column, counts: Counter[Any]) -> bool:
    """Whether the next label is likely new, as most were seen once (Good and Turing)."""
    singles = [label for label, count in counts.items() if count == 1]
    if len(singles) < _FEWEST_IDS or 2 * len(singles) <= counts.total():
        return False
    # Measurements and dates as text do not recur either. Only an ID is padded with zeros.
    some = sorted(singles, key=str)[:_N_SAMPLED_IDS]
    is_padded = re.fullmatch(r"0\d+", str(some[0]))
    if column.kind == "text" and not is_padded and 2 * len(figures_among(some)) > len(some):
        check_text(column, some)
    return True


def _types_of(frame: Any) -> list[Any]:
    """Name the type of each column that restricts its values."""
    types = []
    for j, dtype in enumerate(frame.schema.dtypes()):
        sorts = {"integer" if dtype.is_integer() else _SORTS.get(dtype.base_type())}
        if dtype == nw.Object:
            sorts = set(map(_object_sort, set(map(type, frame[:, j].drop_nulls().to_list()))))
        types.append(sorts.pop() if len(sorts) == 1 else None)
    return types


def _object_sort(kind: type) -> str | None:
    return "duration" if issubclass(kind, datetime.timedelta) else _OBJECT_SORTS.get(kind)


def _time_step(days: Array) -> float:
    """Return the longest of a day, an hour, a minute and a second that divides them all, or 0."""
    fitting = (
        s for s in _TIME_STEPS if np.allclose(days, (days / s).round() * s, 0, _TIME_ROUNDING)
    )
    return next(fitting, 0)


def _columns(table: Table, names: list[Any], marker: Any) -> list[Column]:
    """Return the columns, with the marker's cells as missing too."""
    columns = []
    for j, column in enumerate(as_columns(table)):
        # float32 labels, such as 0.1, are read in their own precision.
        values = table[:, j] if isinstance(table, np.ndarray) else column.values
        missing = column.missing
        if column.kind in ("number", "category") and not marks_with_nan(marker):
            missing = missing | (values == float(marker))
        if column.kind == "number" and np.isinf(values[~missing]).any():
            raise ValueError(f"Column {names[j]!r} {_INFINITE}")
        columns.append(column._replace(name=names[j], values=values, missing=missing))
    return columns


def _with_gaps(values: Array, names: list[Any], marker: Any) -> Array:
    if not marks_with_nan(marker):
        problem = f"contains NaN, but missing_values={marker!r}. Mark all gaps in one way."
        _refuse(np.isnan(values), names, problem)
        values = np.where(values == float(marker), np.nan, values)
    _refuse(np.isinf(values), names, _INFINITE)
    return values


def _refuse(faults: Array, names: list[Any], problem: str) -> None:
    if faults.any():
        raise ValueError(f"Column {names[int(faults.any(axis=0).argmax())]!r} {problem}")


def _positions(wanted: Any, names: list[Any]) -> set[int]:
    """Read `categorical_features`."""
    if isinstance(wanted, str):
        return set()
    if np.asarray(wanted).dtype != bool:
        return {locate(column, names, "column for categorical_features") for column in wanted}
    if len(wanted) != len(names):
        raise ValueError(
            f"categorical_features has {len(wanted)} flags, but X has {len(names)} columns."
        )
    return set(np.flatnonzero(wanted).tolist())
