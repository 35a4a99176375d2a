"""Exact linear relations among columns, c·x + c0 = 0, by orthogonal matching pursuit.

Parts and their total have one. A shrunk Gaussian keeps it only roughly, and bounds and rounding not
at all. So each relation narrows the interval that a gap may take, down to a point for the last gap
among its columns.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._impute.conditioning import Mixture

# In standard deviations. It allows for the rounding of float32.
_EXACT = 1e-5
_WORST_RESIDUAL = 10 * _EXACT  # of any one row
# A column is tried if its variance given all others is under this many times what shrinkage adds,
_SHRINKAGE_FACTOR = 12
# or under this, as EM nears 0 only slowly.
_TIGHT = 0.02
# The search starts from the columns with a greater partial correlation than this.
_PARTIAL = 0.3
# Further columns are tried while each cuts the squared error to this share.
_PROGRESS = 0.8
_MAX_SEARCHED_ROWS = 2_000  # a relation found in these is then checked on all
_MAX_FAILURES = 30  # columns tried in vain; those in a relation are among the tightest


def find_relations(rows: Array, gaussian: Mixture, shrinkage: float) -> Array:
    """Return (r, d + 1): each relation's c and c0, for the d standardised columns of `rows`.

    Each relation eliminates one column from the search, so they are independent and may share the
    others.
    """
    n_columns = rows.shape[1]
    precision = gaussian.precisions[0, :n_columns, :n_columns]
    loosest = _SHRINKAGE_FACTOR * shrinkage / max(1, len(rows)) + _TIGHT
    searched = rows[:: 1 + len(rows) // _MAX_SEARCHED_ROWS]
    left, tried = np.arange(n_columns), np.zeros(n_columns, bool)
    relations = []
    n_failures = 0
    while n_failures < _MAX_FAILURES and len(left) > 1:
        variances = np.where(tried[left], np.inf, 1 / precision.diagonal())
        if variances[first := int(variances.argmin())] >= loosest:
            break
        used = left[_pursue(searched[:, left], first, precision)]
        if (relation := _exact_relation(rows, used)) is None:
            # From either of a pair, the search would find the other again.
            tried[used if len(used) == 2 else used[0]] = True
            n_failures += 1
            continue
        relations.append(relation)
        # The precision of the other columns is a Schur complement.
        precision = precision - np.outer(precision[first], precision[first]) * variances[first]
        precision = np.delete(np.delete(precision, first, 0), first, 1)
        left = np.delete(left, first)
    return np.reshape(relations, (-1, n_columns + 1))


def _pursue(rows: Array, column: int, precision: Array) -> Array:
    """Return the column and those that best explain it, by forward selection."""
    squares = 1 / precision[column, column]
    partial = np.abs(precision[column]) * np.sqrt(squares / precision.diagonal())
    partial[column] = np.inf
    used = np.argsort(-partial, kind="stable")[: max(2, (partial > _PARTIAL).sum())]
    # Each slope needs two whole rows, or chance could make the fit exact.
    counts = np.logical_and.accumulate(~np.isnan(rows[:, used]), axis=1).sum(axis=0)
    used = used[: max(1, (counts > 2 * np.arange(len(used))).sum())]
    while len(whole := rows[~np.isnan(rows[:, used]).any(axis=1)]) >= max(2 * len(used) - 1, 3):
        residuals = _regress(whole[:, used])[1]
        last, squares = squares, residuals @ residuals / (len(whole) - len(used))
        if squares < _EXACT**2:
            return _needed(whole, used)
        if squares > _PROGRESS * last or len(used) == len(partial):
            break
        # Shrinkage hides a small part of a total, but the residuals show it.
        likeness = np.abs(residuals @ np.nan_to_num(whole))
        likeness[used] = -1
        used = np.append(used, likeness.argmax())
    return used


def _needed(whole: Array, used: Array) -> Array:
    """Drop the columns that are constant in these rows, or redundant, or without a slope."""
    design = whole[:, used[1:]] - whole[:, used[1:]].mean(axis=0, dtype=float)
    lengths = np.abs(np.linalg.qr(design).R.diagonal()) / np.sqrt(len(whole))
    used = used[np.r_[True, lengths > _EXACT]]
    slopes = _regress(whole[:, used])[0][1:]
    return used[np.r_[True, np.abs(slopes) > _EXACT]]


def _exact_relation(rows: Array, used: Array) -> Array | None:
    """Return the relation among these columns, if it holds in every row that has them all."""
    whole = rows[:, used][~np.isnan(rows[:, used]).any(axis=1)]
    if len(used) < 2 or len(whole) < 2 * len(used) - 1:
        return None
    coefficients, residuals = _regress(whole)
    if residuals.std() > _EXACT or np.abs(residuals).max() > _WORST_RESIDUAL:
        return None
    relation = np.zeros(rows.shape[1] + 1)
    relation[used[0]], relation[-1], relation[used[1:]] = -1, coefficients[0], coefficients[1:]
    return relation / np.abs(relation[:-1]).max()


def _regress(values: Array) -> tuple[Array, Array]:
    """Return the intercept and slopes of the first column on the others, and the residuals."""
    target, design = values[:, 0].astype(float), values.astype(float)
    design[:, 0] = 1
    coefficients = np.linalg.lstsq(design, target)[0]
    return coefficients, target - design @ coefficients


def feasible(relations: Array, rows: Array, column: int, bounds: Array, limits: Array) -> Array:
    """Return (2, n): the interval for a gap in `column`, given the relations and its row.

    It is the part of `bounds` that lets the row's other gaps stay within their `limits`.
    """
    interval = np.repeat(bounds[:, None], len(rows), axis=1)
    for relation in relations[relations[:, column] != 0]:
        slopes = -relation / relation[column]
        others = np.setdiff1d(np.flatnonzero(slopes[:-1]), column)
        terms = rows[:, others] * slopes[others]
        reach = np.sort(limits[:, others] * slopes[others], axis=0)[:, None]
        ends = np.where(np.isnan(terms), reach, terms).sum(axis=2) + slopes[-1]
        interval = ends.clip(*interval)
    free = np.flatnonzero(interval[0] < interval[1])
    if len(free) and len(linked := _linked(relations, column)) > 1:
        decided, values = _solve(linked, rows[free], column)
        interval[:, free[decided]] = values[decided].clip(*bounds)
    return interval


def _linked(relations: Array, column: int) -> Array:
    """Return the column's relations, those that share a column with them, and so on."""
    terms = relations[:, :-1] != 0
    linked = terms[:, column]
    while (more := terms @ (linked @ terms)).sum() > linked.sum():
        linked = more
    return relations[linked]


def _solve(relations: Array, rows: Array, column: int) -> tuple[Array, Array]:
    """Return where the relations, as equations in a row's gaps, decide this one, and its values."""
    used = np.flatnonzero(relations[:, :-1].any(axis=0))
    own = used.searchsorted(column)
    patterns, index = np.unique(np.isnan(rows[:, used]), axis=0, return_inverse=True)
    systems = relations[:, used] * patterns[:, None]
    inverses = np.linalg.pinv(systems, _EXACT)[:, own]
    # A gap is decided if its unit vector lies in the row space of the system.
    decided = (inverses * systems[:, :, own]).sum(axis=1) > 1 - _EXACT**2
    known = np.nan_to_num(rows[:, used]) @ relations[:, used].T + relations[:, -1]
    return decided[index], -(inverses[index] * known).sum(axis=1)


def in_order(relations: Array) -> list[int]:
    """Return the related columns, small terms first: the last gap takes up all others' errors."""
    if not len(relations):
        return []
    terms = np.abs(relations[:, :-1]).max(axis=0)
    return [column for column in np.argsort(terms, kind="stable").tolist() if terms[column]]
