"""Read y and the arrays shaped like it."""

import re
import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2.dependencies import get_pandas
from scipy.sparse import issparse

from skgprn._arrays import Array
from skgprn._inputs.columns import is_frame, read_table


def read_targets(
    y: Any, n_rows: int | None = None, role: str = "y"
) -> tuple[Array, list[Any], bool]:
    """Return a new (n, p) float array with NaN for gaps, the names, and whether y was 1-D."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    flat = False
    if not isinstance(y, np.ndarray) and nw.dependencies.is_into_series(y):
        y, flat = nw.from_native(y, series_only=True).to_frame().to_native(), True
    elif not is_frame(y) and not issparse(y):
        y = np.asanyarray(y)
        if flat := y.ndim == 1:
            y = y[:, None]
    table = read_table(y, role)
    if isinstance(table, list):
        for column in table:
            if column.kind != "number":
                raise ValueError(
                    f"Output {column.name!r} of {role} is a {column.kind} column. Convert it to "
                    "numbers, with NaN for values that were not measured."
                )
        values = np.column_stack([column.values for column in table])
        names = [j if column.name in (None, "") else column.name for j, column in enumerate(table)]
    else:
        values, names = np.array(table, order="C"), list(range(table.shape[1]))
    if n_rows not in (None, len(values)):
        raise ValueError(
            f"X and {role} have inconsistent numbers of samples: {n_rows} and {len(values)}."
        )
    for position in np.flatnonzero(np.isinf(values).any(axis=0)):
        raise ValueError(
            f"Output {names[position]!r} of {role} contains infinity. Use NaN for values that "
            "were not measured."
        )
    return values, names, flat


def read_like(y: Any, expected: list[Any], n_rows: int | None = None, role: str = "y") -> Array:
    """Return (n, p) with the outputs of `fit` in their order, by name where there are names."""
    values, names, flat = read_targets(y, n_rows, role)
    if len(names) != len(expected):
        raise ValueError(f"{role} has {len(names)} outputs, but y had {len(expected)} in fit.")
    if flat or names == expected:
        return values
    if (order := _order(names, expected)) is None:
        raise ValueError(f"{role} has the outputs {names}, but y had {expected} in fit.")
    return values[:, order]


def read_for(estimator: Any, X: Any, y: Any, role: str = "y") -> Array:
    """Return the y of these rows in the order of a fitted estimator's outputs, if it names them."""
    check_pairing(X, **{role: y})
    n_rows = len(X) if isinstance(X, list) else getattr(X, "shape", [None])[0]
    expected = getattr(estimator, "_output_names", None)
    return read_like(y, expected, n_rows, role) if expected else read_targets(y, n_rows, role)[0]


def _read_per_cell(table: Any, y: Array, names: list[Any], role: str) -> Array:
    """Return a number for each cell of y, from one number or a table; 0 where y has a gap.

    The columns of a frame have the outputs' names, or those with one affix, as "mass_err" has.
    """
    table = np.full(y.shape, table) if np.isscalar(table) else table
    values, own, _ = read_targets(table, len(y), role)
    if values.shape != y.shape:
        raise ValueError(f"{role} has {values.shape[1]} columns and y has {y.shape[1]}.")
    spellings = [names]
    if isinstance(names[0], str):
        for text in map(str, own):
            for found in re.finditer(f"(?={re.escape(names[0])})", text):
                prefix, suffix = text[: found.start()], text[found.start() + len(names[0]) :]
                spellings.append([f"{prefix}{name}{suffix}" for name in names])
    for spelling in spellings:
        order = _order(own, spelling) if len(names) > 1 else [0]
        if order is not None:
            return np.where(np.isnan(y), 0.0, values[:, order])
    raise ValueError(
        f"{role} has the columns {own}, which do not name the outputs {names}. Rename them, or "
        "pass an array in the order of y."
    )


def _order(names: list[Any], expected: list[Any]) -> list[int] | None:
    """Return where each expected name is, or None. The names 0, 1, 2, ... match any, in order."""
    positions = list(range(len(names)))
    if set(names) == set(expected):
        places = dict(zip(names, positions, strict=True))
        return [places[name] for name in expected]
    return positions if positions in (names, expected) else None


def read_errors(y_err: Any, y: Array, names: list[Any]) -> Array:
    """Return the standard errors in the shape of y, with 0 where y was not measured."""
    if y_err is None:
        return np.zeros_like(y)
    errors = _read_per_cell(y_err, y, names, "y_err")
    for position in np.flatnonzero(~(errors >= 0).all(axis=0)):
        raise ValueError(
            f"y_err is negative or NaN for a measured value of output {names[position]!r}. Use 0 "
            "where the error is not known."
        )
    return errors


def read_censoring(censored: Any, y: Array, names: list[Any]) -> Array | None:
    """Return -1, 0 or 1 in the shape of y, or None if every value was measured."""
    if censored is None:
        return None
    cure = (
        "Use -1 where the true value is at or below y, 1 at or above, and 0 where it was measured."
    )
    if np.asarray(censored).dtype == bool and np.any(censored):
        raise ValueError(f"censored holds True and False, which do not give the side. {cure}")
    sides = _read_per_cell(censored, y, names, "censored")
    for position in np.flatnonzero(~np.isin(sides, (-1, 0, 1)).all(axis=0)):
        raise ValueError(f"censored has other values for output {names[position]!r}. {cure}")
    return sides if sides.any() else None


def check_pairing(X: Any, **others: Any) -> None:
    """Warn where pandas would pair the rows by label, and in another way than by position."""
    kinds = getattr(get_pandas(), "DataFrame", ()), getattr(get_pandas(), "Series", ())
    indexes = [(role, t.index) for role, t in ({"X": X} | others).items() if isinstance(t, kinds)]
    for role, index in indexes[1:]:
        first, reference = indexes[0]
        if len(index) != len(reference) or index.equals(reference):
            continue
        if set(index) == set(reference):
            warnings.warn(
                f"The indexes of {first} and {role} hold the same labels in another order, but "
                f"rows are paired by position. To pair by label, pass {role}.loc[{first}.index].",
                stacklevel=3,
            )
