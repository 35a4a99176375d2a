"""Check the imputer's parameters, and the size of the model that they ask for."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from skgprn._impute._tables import marks_with_nan
from skgprn._runtime import Array

MAX_COLUMNS = 5_000


def check_parameters(parameters: Mapping[str, Any]) -> None:
    """Raise a `ValueError` that names the first parameter with an invalid value."""
    flag = ("True or False", lambda value: isinstance(value, bool | np.bool_))
    rules = {
        "n_components": (
            "'auto' or an integer of at least 1",
            lambda value: _is(value, "auto") or _at_least(value, 1, Integral),
        ),
        "marginals": (
            "'gaussian' or 'empirical'",
            lambda value: _is(value, "gaussian", "empirical"),
        ),
        "shrinkage": (
            "'auto' or a number of at least 0",
            lambda value: _is(value, "auto") or _at_least(value, 0, Real),
        ),
        "missing_values": (
            "a number, NaN, None or pandas.NA",
            lambda value: marks_with_nan(value) or isinstance(value, Real),
        ),
        "max_iter": ("an integer of at least 1", lambda value: _at_least(value, 1, Integral)),
        "tol": ("a number of at least 0", lambda value: _at_least(value, 0, Real)),
        "n_jobs": (
            "None or an integer other than 0",
            lambda value: value is None or (isinstance(value, Integral) and value != 0),
        ),
    } | dict.fromkeys(["add_indicator", "keep_empty_features", "sample_posterior", "copy"], flag)
    for name, (expected, accepts) in rules.items():
        if not accepts(parameters[name]):
            raise ValueError(f"{name} must be {expected}, not {parameters[name]!r}.")


def _is(value: Any, *options: str) -> bool:
    return isinstance(value, str) and value in options


def _at_least(value: Any, minimum: int, kind: Any) -> bool:
    return isinstance(value, kind) and minimum <= value < np.inf


def check_size(shape: tuple[int, ...], n_components: int) -> None:
    """Refuse a model whose covariances would not fit in memory, or that has too few rows."""
    n_rows, n_columns = shape
    limit = int(MAX_COLUMNS / np.sqrt(n_components))
    if n_columns > limit:
        raise ValueError(
            f"X has {n_columns} columns, but the limit is {limit} with {n_components} "
            "component(s), as each has a full covariance matrix. Impute groups of related columns "
            "separately with a ColumnTransformer, or use SimpleImputer."
        )
    if n_rows < n_components:
        raise ValueError(
            f"X has n_samples={n_rows}, fewer than n_components={n_components}. "
            "Use fewer components, or 'auto'."
        )


def read_bounds(min_value: Any, max_value: Any, minimum: Array) -> tuple[Array, Array]:
    """Return the (2, d) bounds as given, and with the floor that `"auto"` adds."""
    automatic = _is(min_value, "auto")
    lower = _per_column("min_value", None if automatic else min_value, -np.inf, len(minimum))
    upper = _per_column("max_value", max_value, np.inf, len(minimum))
    if not (lower < upper).all():
        raise ValueError(
            f"min_value must be below max_value, but is not in column {(lower < upper).argmin()}."
        )
    floor = np.where(automatic & (minimum >= 0), 0, lower)
    return np.array([lower, upper]), np.array([floor, upper])


def _per_column(name: str, value: Any, default: float, n_columns: int) -> Array:
    try:
        return np.broadcast_to(np.asarray(default if value is None else value, float), n_columns)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a number, or one for each of the {n_columns} columns, not {value!r}."
        ) from None
