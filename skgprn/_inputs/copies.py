"""Tell rows that were copied, as by a join, from replicates that agree by chance.

Copies give unbounded evidence to zero noise. A *cell* is the rows at one X. A cell whose values
differ holds replicates. One whose m values agree is a copied row with probability
`π / (π + (1 - π) aᵐ⁻¹)`, where a is the chance that two readings agree, and π is learned by EM.
"""

from dataclasses import replace

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._inputs.data import Data


def without_copies(data: Data, look: bool) -> tuple[Data, list[Array]]:
    """Leave out each output's copied values, if `look` is true. Equal rows of X must be adjacent.

    Also return, for each output, where its copies and their originals stood in the user's rows.
    """
    assert data.rows is not None
    if not look or data.censored is not None or (data.X[1:] != data.X[:-1]).any(axis=1).all():
        return data, [np.empty((2, 0), int)] * len(data.names)
    y, pairs = data.y.copy(), []
    for values in y.T:
        rows = np.flatnonzero(~np.isnan(values))
        sources = rows[originals(data.X[rows], values[rows], list(data.schema.levels))]
        copied = sources != rows
        values[rows[copied]] = np.nan
        pairs.append(data.rows[np.array([rows[copied], sources[copied]])])
    return replace(data, y=y).on_rows(np.flatnonzero(~np.isnan(y).all(axis=1))), pairs


def originals(X: Array, y: Array, labels: list[int]) -> Array:
    """Return for each row the one that it is a copy of, or itself. `labels` are columns of X."""
    n = len(X)
    opens = np.append(True, (X[1:] != X[:-1]).any(axis=1))
    firsts, cell = np.flatnonzero(opens), opens.cumsum() - 1
    sizes = np.diff(firsts, append=n)
    agree = np.minimum.reduceat(y, firsts) == np.maximum.reduceat(y, firsts)
    if not (agree & (sizes > 1)).any() or _is_design(X, labels):
        return np.arange(n)
    values, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    elsewhere = (counts[codes[firsts]] - sizes) / (n - sizes).clip(1)
    chance = np.maximum(elsewhere, _share_one_step_apart(cell, codes, values)) ** (sizes - 1)
    share = 0.5
    for _ in range(100):
        copied = agree * share / (share + (1 - share) * chance + TINY)
        share = copied[sizes > 1].mean()
    return np.where(copied[cell] > 0.5, firsts[cell], np.arange(n))


def _is_design(X: Array, labels: list[int]) -> bool:
    """Say whether X has so few possible rows that new ones would repeat the old ones too."""
    levels = np.array([len(np.unique(column)) for column in X.T], float)
    coarse = (np.delete(levels, labels) ** 2 <= len(X)).all()
    return bool(coarse and np.log(levels).sum() < np.log(len(X)))


def _share_one_step_apart(cell: Array, codes: Array, values: Array) -> float:
    """Return the share of unequal replicates that differ by the rounding step alone.

    For rounded Gaussian readings it bounds the chance that two agree.
    """
    keys, counts = np.unique(cell * len(values) + codes, return_counts=True)
    cells, own = np.divmod(keys, len(values))
    step = np.diff(values).min(initial=np.inf)
    adjacent = (np.diff(cells) == 0) & (np.diff(values[own]) < 1.5 * step)
    unequal = (np.sum(np.bincount(cell) ** 2.0) - np.sum(counts**2.0)) / 2
    return float((counts[1:] * counts[:-1]) @ adjacent / (unequal + 2))  # Laplace's rule
