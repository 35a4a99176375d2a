"""Order encoded rows, and group them by their labels."""

from collections.abc import Sequence

import numpy as np

from skgprn._arrays import Array

_MAX_MAP_COLUMNS = 3  # two of space and one of time, or three of space


def is_map(X: Array) -> bool:
    """Say whether so few columns vary that rows have close neighbours. Else X is a table."""
    return int((X != X[0]).any(axis=0).sum()) <= _MAX_MAP_COLUMNS


def canonical_order(X: Array, y: Array) -> Array:
    """Return a row order that depends on neither the given order, the units nor column order."""
    if X.shape[1] == 1 and (np.diff(X[:, 0]) > 0).all():
        return np.arange(len(X))

    def richness(values: Array) -> tuple[int, float]:
        """Rank a column by its number of distinct values, and then by its shape."""
        centred = (values - values.mean()) / (values.std() or 1.0)
        return len(np.unique(values)), float(np.abs(centred).mean().round(5))

    return np.lexsort([*y.T, *sorted(X.T, key=richness)])


def row_keys(X: Array, columns: Sequence[int]) -> Array:
    """Return one sortable value for each row, equal where these columns are."""
    if len(columns) <= 1:
        return X[:, columns[0]] if columns else np.zeros(len(X))
    return np.ascontiguousarray(X[:, columns] + 0.0).view(f"V{8 * len(columns)}")[:, 0]


def find_keys(known: Array, keys: Array) -> Array:
    """Return the place of each key among the sorted known ones; one past the last if it is new."""
    found = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return np.where(known[found] == keys, found, len(known))


def series_of(X: Array, labels: Sequence[int]) -> Array:
    """Number the rows by their combination of labels."""
    return np.unique(X[:, list(labels)], axis=0, return_inverse=True)[1]


def group_rows(keys: Array) -> list[Array]:
    """Return the rows of each distinct key."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(keys[order[1:]] != keys[order[:-1]]) + 1)
