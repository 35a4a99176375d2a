"""Write fills into the user's own kind of table. Observed cells are never converted."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import get_pandas

from skgprn._arrays import Array
from skgprn._impute.layout import Layout, Table
from skgprn._inputs.columns import as_array, as_dates, open_frame
from skgprn._inputs.labels import as_labels

_HALF_A_MILLISECOND = 0.5 / 86_400_000  # in days


def cells_of(X: Any, table: Table, layout: Layout) -> Array:
    """Return the cells of `X`, which was opened as `table`: as floats, unless they are mixed."""
    if layout.is_mixed:
        return as_array(X, "X")
    return table if isinstance(table, np.ndarray) else np.column_stack([c.values for c in table])


def write_array(given: Array, layout: Layout, kept: Array, gaps: Array, table: Array) -> Array:
    """Return an array: the `kept` columns of `given` with fills from `table`, then its others."""
    result = table.astype(object) if layout.is_mixed else table
    if given.dtype.kind in "Mm" and table.shape[1] == len(kept):
        result = np.empty(table.shape, given.dtype)
    for index, j in enumerate(kept):
        column = given[:, j].astype(result.dtype)
        if layout.kinds[j] != "id":
            column[gaps[:, j]] = as_values(layout, j, table[gaps[:, j], index])
        result[:, index] = column
    return result


def write_frame(
    X: Any, layout: Layout, kept: Array, gaps: Array, table: Array, indicators: list[str]
) -> Any:
    """Return a narwhals frame: the `kept` columns with fills from `table`, then its others."""
    frame, columns = open_frame(X), []
    for index, j in enumerate(kept.tolist()):
        series, rows = frame[:, j], np.flatnonzero(gaps[:, j])
        if len(rows) and layout.kinds[j] != "id":
            fills = as_values(layout, j, table[rows, index])
            if j in layout.whole and series.dtype.is_integer():
                fills = _within_type(fills, series.dtype)
            elif fills.dtype.kind == "f" and _is_discrete(series.dtype):
                series = series.cast(nw.Float64)  # as it was in `fit`
            write = _write_pandas if frame.implementation.is_pandas() else _write_arrow
            series = write(series, rows, fills, layout.zones.get(j))
        columns.append(series)
    for index, name in enumerate(indicators, len(kept)):
        columns.append(nw.new_series(name, table[:, index], backend=frame.implementation))
    return _assemble(frame, columns)


def reopen_gaps(X: Any, layout: Layout, kept: Array, gaps: Array, marker: Any) -> Any:
    """Return a frame like the one that was fitted, from one with the `kept` columns first."""
    frame, columns = open_frame(X), []
    for j, name in enumerate(layout.names):
        series = frame[:, int(kept.searchsorted(j))] if j in kept else None
        if series is None:
            series = nw.new_series(name, np.full(len(frame), marker), backend=frame.implementation)
        elif frame.implementation.is_pandas():
            null = marker if series.dtype.is_numeric() else np.nan
            series = nw.from_native(series.to_native().mask(gaps[:, j], null), series_only=True)
        else:
            null = marker if series.dtype.is_numeric() and marker == marker else None
            series = series.scatter(np.flatnonzero(gaps[:, j]).tolist(), null)
        columns.append(series.alias(name))
    return _assemble(frame, columns).to_native()


def _assemble(frame: Any, columns: list[Any]) -> Any:
    """Return a frame of these series, with the index of `frame`."""
    if not frame.implementation.is_pandas():
        return frame.select(columns)
    index = frame.to_native().index
    natives = [column.to_native().set_axis(index) for column in columns]
    return nw.from_native(get_pandas().concat(natives, axis=1))


def as_values(layout: Layout, j: int, fills: Array) -> Array:
    """Return labels as objects, times as NumPy's, and numbers as they are."""
    if j in layout.labels:
        return np.array(layout.labels[j], object)[fills.astype(int)]
    if layout.kinds[j] == "number":
        return fills
    # Days as floats hold about a microsecond, too little to say which one.
    dates = as_dates(fills + _HALF_A_MILLISECOND).astype("M8[ms]").astype("M8[us]")
    if layout.kinds[j] == "time":
        return np.array([date.time() for date in dates.tolist()], object)
    if layout.kinds[j] == "duration":
        return dates - np.datetime64(0, "us")
    return dates.astype("M8[D]") if layout.kinds[j] == "day" else dates


def _is_discrete(dtype: Any) -> bool:
    return dtype.is_integer() or dtype in (nw.Boolean, nw.Categorical, nw.Unknown)


def _within_type(fills: Array, dtype: Any) -> Array:
    """Return whole floats as integers of a narwhals dtype, clipped to its range."""
    kind = np.iinfo(str(dtype).lower().replace("128", "64"))
    return fills.clip(kind.min, np.nextafter(kind.max + 1.0, 0)).astype(kind.dtype)


def _write_pandas(series: Any, rows: Array, fills: Array, zone: str | None) -> Any:
    """Return a copy of a pandas series, with the fills in these rows."""
    pd, column = get_pandas(), series.to_native().copy()
    new = pd.Series(fills, dtype=object if fills.dtype == object else None)
    if zone:
        new = new.dt.tz_localize("UTC").dt.tz_convert(getattr(column.dtype, "tz", zone))
    if isinstance(column.dtype, pd.CategoricalDtype):
        # By the labels' values, which the categories may hold in another type.
        categories = column.cat.categories
        known = dict(zip(as_labels(categories.to_numpy()), categories, strict=True))
        column = column.cat.add_categories([label for label in new.unique() if label not in known])
        new = pd.Series([known.get(label, label) for label in fills], dtype=object)
    elif isinstance(column.dtype, pd.PeriodDtype):
        periods = new.dt.to_period(column.dtype.freq)
        next_is_nearer = (periods + 1).dt.start_time - new < new - periods.dt.start_time
        new = periods + next_is_nearer.astype(int)
    elif series.dtype.is_temporal() and fills.dtype != object:
        new = new.dt.round(getattr(series.dtype, "time_unit", "D"))
    elif len(rows) == len(column) and column.dtype.kind == "f" and not _are_numbers(fills):
        # A column of nothing but NaN has no type of its own.
        return nw.from_native(new.infer_objects().rename(column.name), series_only=True)
    elif fills.dtype == "M8[D]":
        new = new.dt.date
    column.iloc[rows] = new.astype(column.dtype).array
    return nw.from_native(column, series_only=True)


def _are_numbers(fills: Array) -> bool:
    return fills.dtype.kind == "f" or all(type(fill) in (int, float) for fill in fills)


def _write_arrow(series: Any, rows: Array, fills: Array, zone: str | None) -> Any:
    """Return a copy of a polars or PyArrow series, with the fills in these rows."""
    dtype = series.dtype
    values = fills.tolist() if fills.dtype == object else fills
    if dtype.is_float() and _are_numbers(fills):
        values = fills.astype(float)
    new = nw.new_series(series.name, values, backend=series.implementation)
    if zone:
        new = new.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    cannot_hold = dtype == nw.Unknown or (dtype.is_float() and not _are_numbers(fills))
    if cannot_hold and len(rows) == len(series):
        return new  # a column of nothing but nulls has no type of its own
    if dtype == nw.Enum or dtype == nw.Categorical:
        if dtype == nw.Enum:
            dtype = nw.Enum(list(dict.fromkeys([*dtype.categories, *fills])))
        return series.cast(nw.String).scatter(rows.tolist(), new).cast(dtype)
    return series.scatter(rows.tolist(), new.cast(dtype))
