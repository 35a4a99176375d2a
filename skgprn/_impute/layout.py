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

from skgprn._arrays import Array
from skgprn._inputs.columns import (
    LABELS,
    Column,
    as_columns,
    column_names,
    is_frame,
    locate,
    locate_all,
    open_frame,
    plain_numbers,
    read_table,
)
from skgprn._inputs.labels import as_labels, figures_among, sort_of
from skgprn._inputs.schema import check_text, check_zone, encode_labels

_FEWEST_IDS = 10  # in a smaller table, ordinary labels too may be seen once
_N_SAMPLED_IDS = 100  # enough to tell whether they are numbers or dates written as text
_TIME_STEPS = (1, 1 / 24, 1 / 1440, 1 / 86_400)  # in days
_TIME_ROUNDING = 1e-9  # in days; well above what a float loses of a date
# The types that restrict a column's values: narwhals' dtypes, and those of cells of `object` dtype.
_TYPES: dict[str, set[type]] = {
    "flag": {nw.Boolean, bool, np.bool_},
    "integer": {int},
    "duration": {nw.Duration, datetime.timedelta},
    "day": {nw.Date, datetime.date},
    "time": {nw.Time, datetime.time},
    "text": {nw.String},
}
_READ_AS = {"duration": "number", "time": "number", "day": "date"}  # the kind of their `Column`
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
        """The columns of labels and IDs."""
        return [j for j, kind in enumerate(self.kinds) if kind == "id" or j in self.labels]

    @property
    def measured(self) -> Array:
        """Whether each column holds numbers or durations, which may have a floor or a support."""
        kinds = enumerate(self.kinds)
        return np.array([k in ("number", "duration") and j not in self.labels for j, k in kinds])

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
        for j, column in enumerate(_columns(table, layout.names, marker)):
            series = None if frame is None else frame[:, j]
            steps[j] = layout._add_column(j, column, series, j in declared)
        return layout, steps

    def locate_groups(self, group: Any) -> list[int]:
        """Return the positions of the columns that `group` names."""
        return [] if group is None else locate_all(group, self.names, "column for group")

    def locate_series(self, time: Any, group: Any) -> tuple[int | None, list[int]]:
        """Return the positions of the columns that `time` and `group` name."""
        position = None if time is None else locate(time, self.names, "column for time")
        if time is None and group is not None:
            raise ValueError("group tells series apart, so it needs time. Labels need no setting.")
        if position in self.not_numbers and position not in self.ordered:
            raise ValueError(
                f"time names {self.names[position]!r}, which holds labels or is empty. Convert it "
                "to dates, numbers or an ordered category."
            )
        return position, self.locate_groups(group)

    def _add_column(self, j: int, column: Column, series: Any, declared: bool) -> float:
        """Record the kind of a column, and return its step. `series` is None for an array."""
        sort, step = None if series is None else _type_of(series), 0.0
        self.kinds[j] = sort if sort in ("duration", "day", "time") else column.kind
        if column.zones:
            self.zones[j] = getattr(getattr(series, "dtype", None), "time_zone", "UTC")
        if column.kind in LABELS or sort == "flag" or declared:
            self._add_labels(j, column, series, declared)
            if sort == "flag":
                self.labels[j] = list(map(bool, self.labels.get(j, [False])))
        elif sort == "integer":
            self.whole.append(j)
            step = 1
        elif self.kinds[j] != "number":
            step = _time_step(column.values[~column.missing])
        if (self.kinds[j] != "number" or sort == "text") and column.missing.all():
            self.kinds[j] = "id"  # an empty column is filled with 0, which this one cannot hold
        return step

    def _add_labels(self, j: int, column: Column, series: Any, declared: bool) -> None:
        """Record the labels of a column in their order, unless it is an ID."""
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
        dtype = getattr(table, "dtype", float)
        values = np.full((len(columns[0].values), len(columns)), np.nan, dtype)
        for j, column in enumerate(columns):
            present = ~column.missing
            if present.any():
                values[present, j] = self._encode(j, column._replace(values=column.values[present]))
        return values

    def _encode(self, j: int, column: Column) -> Array | int:
        """Return the cells of a column without gaps as floats."""
        if (kind := self.kinds[j]) == "id":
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
        if column.kind != _READ_AS.get(kind, kind):
            raise ValueError(
                f"Column {column.name!r} of X was a {kind} column in fit and is a "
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


def is_marker(missing_values: Any) -> bool:
    """Whether a value can mark gaps: a number, or one of the nulls."""
    return isinstance(missing_values, Real) or marks_with_nan(missing_values)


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


def _type_of(series: Any) -> str | None:
    """Return the key in `_TYPES` that describes all the cells of a series, if any does."""
    types = {int if series.dtype.is_integer() else series.dtype.base_type()}
    if series.dtype == nw.Object:
        types = set(map(type, series.drop_nulls().to_list()))
        # pandas has a subclass of its own.
        types = {datetime.timedelta if issubclass(t, datetime.timedelta) else t for t in types}
    return next((name for name, known in _TYPES.items() if types and types <= known), None)


def _time_step(days: Array) -> float:
    """Return the longest of a day, an hour, a minute and a second that divides them all, or 0."""
    for step in _TIME_STEPS:
        if np.allclose(days, (days / step).round() * step, rtol=0, atol=_TIME_ROUNDING):
            return step
    return 0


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
    """Return a matrix with NaN for the marker. It refuses infinity, and NaN beside a marker."""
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
    """Return the positions of the columns that `categorical_features` names or marks."""
    if isinstance(wanted, str):
        return set()
    if np.asarray(wanted).dtype != bool:
        return {locate(column, names, "column for categorical_features") for column in wanted}
    if len(wanted) != len(names):
        raise ValueError(
            f"categorical_features has {len(wanted)} flags, but X has {len(names)} columns."
        )
    return set(np.flatnonzero(wanted).tolist())
