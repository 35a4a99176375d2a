"""Split a data frame or an array into typed columns."""

import datetime
from typing import Any, Literal, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import (
    get_pandas,
    get_pyarrow,
    is_pandas_dataframe,
    is_polars_dataframe,
    is_polars_lazyframe,
    is_pyarrow_table,
)
from sklearn.utils import check_array

from skgprn._arrays import Array
from skgprn._inputs.clocks import zone_key
from skgprn._inputs.labels import as_labels

Kind = Literal["number", "date", "category", "text"]
CONTINUOUS, LABELS = ("number", "date"), ("category", "text")
_MICROSECONDS_PER_DAY = 86_400e6


class Column(NamedTuple):
    """Numbers and dates (days since 1970, UTC) as floats with NaN; labels as `as_labels`."""

    name: Any
    kind: Kind
    values: Array
    missing: Array
    zones: tuple[datetime.tzinfo, ...] = ()  # of dates that have any


def is_frame(table: Any) -> bool:
    if isinstance(table, np.ndarray):
        return False
    if is_polars_lazyframe(table):
        raise ValueError("A polars LazyFrame holds no rows yet. Pass its .collect().")
    return nw.dependencies.is_into_dataframe(table)


def open_frame(table: Any) -> Any:
    """Return a narwhals frame. Sparse columns and Arrow's string views become plain ones."""
    pd, pa = get_pandas(), get_pyarrow()
    if is_pandas_dataframe(table):
        for j, dtype in enumerate(table.dtypes):
            if isinstance(dtype, pd.SparseDtype):
                plain = table.iloc[:, j].array.to_dense()
            elif str(getattr(dtype, "pyarrow_dtype", "")) == "string_view":
                texts = table.iloc[:, j].array.__arrow_array__()
                plain = pd.arrays.ArrowExtensionArray(texts.cast(pa.large_string()))
            else:
                continue
            table = table.copy(deep=False)
            table.isetitem(j, plain)
    elif is_pyarrow_table(table):
        for j, field in enumerate(table.schema):
            if str(field.type) == "string_view":
                table = table.set_column(j, field.name, table[j].cast(pa.large_string()))
    return nw.from_native(table, eager_only=True)


def column_names(table: Any) -> list[Any] | None:
    """Return the names of a frame's columns, and None for anything else."""
    if not is_frame(table):
        return None
    names = table.column_names if is_pyarrow_table(table) else table.columns
    return names.tolist() if hasattr(names, "tolist") else list(names)


def locate(key: Any, names: list[Any], kind: str) -> int:
    """Return the position of a column or an output, which is given by name or by position."""
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key) % len(names)
    raise ValueError(f"There is no {kind} {key!r}. Give a position or one of {names}.")


def as_list(keys: Any) -> list[Any]:
    return [keys] if np.ndim(keys) == 0 else list(keys)


def locate_all(keys: Any, names: list[Any], kind: str) -> list[int]:
    """The same as `locate` for one key or a list of them."""
    return [locate(key, names, kind) for key in as_list(keys)]


def plain_numbers(table: Any) -> Array | None:
    """Return the values of a float matrix or an all-numeric frame, which may be a view.

    For these usual cases the general readers take longer than predicting a row.
    """
    if type(table) is np.ndarray:
        values = table
    elif is_pandas_dataframe(table):
        dtypes = set(table.dtypes.to_numpy())
        if not all(dtype.kind in "biuf" for dtype in dtypes):
            return None
        single = all(dtype.kind == "f" and getattr(dtype, "itemsize", 8) == 4 for dtype in dtypes)
        values = table.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
    elif is_polars_dataframe(table):
        if not all(dtype.is_float() or dtype.is_integer() for dtype in set(table.dtypes)):
            return None
        values = table.to_numpy()
    else:
        return None
    return values if values.dtype.kind == "f" and values.ndim == 2 and values.size else None


def as_array(table: Any, role: str) -> Array:
    """Return a table other than a frame as a 2-D array of any dtype, with NaN in masked cells."""
    if isinstance(table, list | tuple) and np.asarray(table).dtype.kind in "SU":
        table = np.array(table, dtype=object)  # one text cell must not turn every column into text
    if np.ma.isMaskedArray(table):
        table = np.where(np.ma.getmaskarray(table), np.nan, table.data)
    return check_array(table, dtype=None, ensure_all_finite=False, input_name=role)


def read_table(table: Any, role: str) -> Array | list[Column]:
    """Return a 2-D float array where the table is a numeric array, else its columns."""
    if is_frame(table):
        frame = open_frame(table)
        if 0 in frame.shape:
            raise ValueError(f"{role} has shape {frame.shape}; it needs a row and a column.")
        return [_from_series(series, role) for series in frame.iter_columns()]
    if (values := plain_numbers(table)) is not None:
        return values.astype(float, copy=False)
    array = as_array(table, role)
    if array.dtype.kind in "biuf":
        return np.asarray(array, float)
    return [_from_array(position, values, role) for position, values in enumerate(array.T)]


def as_columns(table: Array | list[Column]) -> list[Column]:
    if isinstance(table, list):
        return table
    return [_numeric(position, "number", values) for position, values in enumerate(table.T)]


def as_days(value: Any) -> Any:
    """Return a duration or a time of day in days, and `datetime64` as days since 1970.

    Anything else is returned as it is.
    """
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        return value / datetime.timedelta(days=1)
    if isinstance(value, np.ndarray | np.generic) and (kind := value.dtype.kind) in "Mm":
        is_finest = value.dtype == "m8[ns]"  # any coarser unit is exact in microseconds
        elapsed: Any = value if is_finest else value.astype(f"{kind}8[us]").astype("m8[us]")
        return elapsed / np.timedelta64(1, "D")
    return value


def as_dates(days: Array) -> Array:
    """Return days since 1970 as `datetime64`."""
    return np.round(days * _MICROSECONDS_PER_DAY).astype("datetime64[us]")


def _numeric(name: Any, kind: Kind, values: Array) -> Column:
    values = np.asarray(values, float)
    return Column(name, kind, values, np.isnan(values))


def _from_series(series: Any, role: str) -> Column:
    """Read a narwhals series by its dtype. `role` names the table in errors."""
    dtype, name = series.dtype, series.name
    if dtype == nw.Float64 or dtype == nw.Int64:  # the usual types need no cast, which is slow
        return _numeric(name, "number", series.to_numpy())
    if dtype.is_numeric() or dtype == nw.Boolean:
        return _numeric(name, "number", series.cast(nw.Float64).to_numpy())
    if dtype.is_nested():
        raise ValueError(f"Column {name!r} of {role} holds {dtype}. Split it into plain columns.")
    missing = series.is_null().to_numpy()
    present = series.drop_nulls() if missing.any() else series
    if dtype == nw.Categorical or dtype == nw.Enum:
        column = Column(name, "category", as_labels(present.to_numpy()), missing)
    elif dtype == nw.Datetime and dtype.time_zone is not None and len(present):
        instants = present.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        column = _from_array(name, instants, role)._replace(zones=(present.item(0).tzinfo,))
    elif dtype == nw.Time:
        column = _from_array(name, np.array(present.to_list(), object), role)
    elif dtype == nw.Unknown and str(getattr(series.to_native(), "dtype", "")).startswith("period"):
        column = _from_array(name, present.to_native().dt.start_time.to_numpy(), role)
    else:
        column = _from_array(name, present.to_numpy(), role)
    if not missing.any():
        return column
    values = np.full(len(missing), np.nan, dtype=column.values.dtype)
    values[~missing] = column.values
    return column._replace(values=values, missing=missing)


def _from_array(name: Any, values: Array, role: str) -> Column:
    """Read an array by its dtype, or by the types of its values if they are objects."""
    if values.dtype.kind in "biufmM":
        return _numeric(name, "date" if values.dtype.kind == "M" else "number", as_days(values))
    if any(isinstance(value, str | bytes) for value in values):
        return Column(name, "text", as_labels(values), np.array([*map(_is_null, values)]))
    if any(isinstance(v, datetime.date | np.datetime64) or _is_period(v) for v in values):
        return _from_moments(name, values, role)
    try:
        numbers = [np.nan if _is_null(value) else as_days(value) for value in values]
        return _numeric(name, "number", np.array(numbers, float))
    except TypeError as error:
        message = f"Column {name!r} of {role} must hold numbers, dates or labels: {error}"
        raise TypeError(message) from error


def _is_null(value: Any) -> bool:
    return value is None or value is getattr(get_pandas(), "NA", None) or bool(value != value)


def _is_period(value: Any) -> bool:
    return isinstance(value, getattr(get_pandas(), "Period", ()))


def _from_moments(name: Any, values: Array, role: str) -> Column:
    """Read objects such as `datetime.date`; a period counts as its start."""
    moments = [None if _is_null(v) else v.start_time if _is_period(v) else v for v in values]
    found: list[Any] = [getattr(moment, "tzinfo", None) for moment in moments if moment is not None]
    distinct = {repr(zone): zone for zone in found if zone is not None}
    zones = {zone_key(zone): zone for zone in distinct.values()}
    if zones and None in found:
        raise ValueError(
            f"Column {name!r} of {role} mixes times with and without a zone. Give all or none one."
        )
    if zones:
        moments = [m and m.astimezone(datetime.UTC).replace(tzinfo=None) for m in moments]
    column = _from_array(name, np.array(moments, "datetime64[us]"), role)
    return column._replace(zones=tuple(zones.values()))
