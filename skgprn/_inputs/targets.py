"""Read y and the arrays shaped like it."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from skgprn._inputs.columns import as_columns, is_frame, read_table
from skgprn._runtime import Array


def read_targets(
    y: Any, n_rows: int | None = None, role: str = "y"
) -> tuple[Array, list[Any], bool]:
    """Return a new (n, p) float array with NaN for gaps, the names, and whether y was 1-D."""
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if not isinstance(y, np.ndarray) and nw.dependencies.is_into_series(y):
        y, flat = nw.from_native(y, series_only=True).to_frame().to_native(), True
    elif is_frame(y) or hasattr(y, "tocsr"):
        flat = False
    else:
        y = np.asanyarray(y)
        flat = y.ndim == 1
        y = y.reshape(-1, 1) if flat else y
    table = read_table(y, role)
    if isinstance(table, list):
        for column in table:
            if column.kind != "number":
                raise ValueError(
                    f"Output {column.name!r} of {role} is a {column.kind} column. Convert it to "
                    "numbers, with NaN for values that were not measured."
                )
        values = np.column_stack([column.values for column in as_columns(table)])
        names = [column.name or position for position, column in enumerate(table)]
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


def read_errors(y_err: Any, y: Array, names: list[Any]) -> Array:
    """Return the standard errors in the shape of y, with 0 where y was not measured."""
    if y_err is None:
        return np.zeros_like(y)
    if np.isscalar(y_err):
        y_err = np.full(y.shape, y_err)
    errors, error_names, _ = read_targets(y_err, len(y), "y_err")
    if errors.shape != y.shape:
        raise ValueError(f"y_err has {errors.shape[1]} columns and y has {y.shape[1]}.")
    if set(error_names) == set(names) and all(isinstance(name, str) for name in names):
        errors = errors[:, [error_names.index(name) for name in names]]
    errors[np.isnan(y)] = 0.0
    for position in np.flatnonzero(~(errors >= 0).all(axis=0)):
        raise ValueError(
            f"y_err is negative or NaN for a measured value of output {names[position]!r}. Use 0 "
            "where the error is not known."
        )
    return errors
