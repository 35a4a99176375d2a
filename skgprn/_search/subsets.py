"""The ever larger subsets of the rows on which hyperparameters are learned."""

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._inputs import is_map
from skgprn._search.effort import FIRST_ROWS, GROWTH, NEGLIGIBLE, SCREENED_ROWS

_CLUSTERS = 6  # which together hold half of a map's subset


def subset_sizes(n_rows: int, in_time: bool = False) -> list[int]:
    """Return the subsets' sizes, in geometric steps from `FIRST_ROWS` up to all the rows."""
    if n_rows <= 2 * FIRST_ROWS:
        return [n_rows]
    # Up to a few thousand rows the cost of a table is cubic, and closer steps pay.
    growth = GROWTH / 2 if n_rows < SCREENED_ROWS and not in_time else GROWTH
    steps = int(np.ceil(np.log(n_rows / FIRST_ROWS) / np.log(growth)))
    return [round(size) for size in np.geomspace(FIRST_ROWS, n_rows, steps + 1)]


def subset(X: Array, y: Array, size: int) -> Array:
    """Return about `size` rows at random. On a map, half of them lie in tight clusters.

    The scattered rows show the long length scales, and the clusters the short ones. Each output
    keeps a share of its measured cells, however sparse it is.
    """
    if size >= len(X):
        return np.arange(len(X))
    rng = np.random.default_rng(0)
    shuffled, chosen = rng.permutation(len(X)), np.zeros(len(X), bool)
    if is_map(X):
        points = ((X - X[0]) / np.maximum((X - X[0]).std(axis=0), TINY)).T.copy()
        cluster = size // (2 * _CLUSTERS)
        for centre in shuffled[-_CLUSTERS:]:
            distances = ((points - points[:, [centre]]) ** 2).sum(axis=0)
            # Break ties on a grid by row order, so that rounding, and so the units, cannot decide.
            distances *= 1 + NEGLIGIBLE * np.arange(len(X)) / len(X)
            chosen[np.argpartition(distances, cluster)[:cluster]] = True
    seen = ~np.isnan(y)
    for column in seen.T[seen.mean(axis=0) < 0.5]:
        chosen[shuffled[column[shuffled]][: size // (2 * y.shape[1]) + 2]] = True
    chosen[shuffled[~chosen[shuffled]][: max(size - chosen.sum(), 0)]] = True
    return np.flatnonzero(chosen)
