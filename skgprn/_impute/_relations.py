"""Exact linear relations among columns, such as parts and their total: c·x + c0 = 0.

A shrunk Gaussian keeps them only roughly, and bounds and rounding not at all. So each relation
narrows the interval that a gap may take, down to a point for the last gap among its columns.
"""

import numpy as np

from skgprn._runtime import Array

# In standard deviations. It allows for the rounding of float32.
_EXACT = 1e-5
# A column is tried if its variance given all others is under this many times what shrinkage adds.
_SHRINKAGE_FACTOR = 12
_MAX_FAILURES = 3
_MAX_SEARCHED_ROWS = 2_000


def find_relations(rows: Array, precision: Array, added_variance: float) -> Array:
    """Return (r, d + 1): each relation's c and c0, for the d standardised columns of `rows`."""
    n_columns = rows.shape[1]
    variances = 1 / precision.diagonal()[:n_columns]
    untried = variances < _SHRINKAGE_FACTOR * added_variance + _EXACT
    relations, n_failures = [], 0
    while untried.any() and n_failures < _MAX_FAILURES:
        column = int(np.where(untried, variances, np.inf).argmin())
        untried[column] = False
        strengths = np.abs(precision[column, :n_columns])
        others = np.argsort(-strengths, kind="stable")
        relation = _explain(rows, column, others[others != column])
        if relation is None:
            n_failures += 1
        else:
            relations.append(relation)
            untried &= relation[:-1] == 0
    return np.reshape(relations, (-1, n_columns + 1))


def _explain(rows: Array, column: int, others: Array) -> Array | None:
    """Regress a column on as many of `others` as leave over two whole rows for each."""
    searched = rows[:: 1 + len(rows) // _MAX_SEARCHED_ROWS, np.r_[column, others]]
    whole = np.logical_and.accumulate(~np.isnan(searched), axis=1)
    size = (whole.sum(axis=0) >= 2 * np.arange(len(others) + 1) + 1).sum()
    if size < 2:
        return None
    design = searched[whole[:, size - 1], :size].astype(float)
    target, design[:, 0] = design[:, 0].copy(), 1
    # One QR decomposition gives the residual after each further column; take the first that is 0.
    projections = np.linalg.qr(np.column_stack([design, target])).R[:, -1]
    exact = np.cumsum(projections[::-1] ** 2)[::-1] < len(target) * _EXACT**2
    if not exact.any():
        return None
    slopes = np.linalg.lstsq(design[:, : exact.argmax()], target)[0][1:]
    used = np.r_[column, others[: len(slopes)][np.abs(slopes) > _EXACT]]

    values = rows[:, used].astype(float)
    values = values[~np.isnan(values).any(axis=1)]
    target, values[:, 0] = values[:, 0].copy(), 1
    coefficients = np.linalg.lstsq(values, target)[0]
    if len(used) < 2 or np.abs(values @ coefficients - target).max() > 10 * _EXACT:
        return None
    relation = np.zeros(rows.shape[1] + 1)
    relation[np.r_[column, -1, used[1:]]] = np.r_[-1, coefficients]
    return relation


def feasible(relations: Array, rows: Array, column: int, limits: Array) -> Array:
    """Return (2, n): the interval of a gap in which the other gaps can stay within `limits`."""
    interval = np.repeat(limits[:, column, None], len(rows), axis=1)
    for relation in relations[relations[:, column] != 0]:
        slopes = -relation / relation[column]
        others = np.setdiff1d(np.flatnonzero(slopes[:-1]), column)
        terms = rows[:, others] * slopes[others]
        reach = np.sort(limits[:, others] * slopes[others], axis=0)[:, None]
        ends = np.where(np.isnan(terms), reach, terms).sum(axis=2) + slopes[-1]
        interval = ends.clip(*interval)
    return interval
