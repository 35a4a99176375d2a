"""Find the columns that have an effect on some values, by analyses of variance in bins.

With B bins and χ² = Σ count · mean² / variance, a random effect for each bin gains about
`½ (χ² - B - B log(χ² / B))` nats. The gradient of a GP's evidence cannot see such an effect while
its length scale is far too long, or drowned by those of many other columns.
"""

from itertools import product

import numpy as np

from skgprn._arrays import Array
from skgprn._search.effort import NEGLIGIBLE
from skgprn._search.priors import EFFECT_ODDS

_FEWEST = 3  # bins along a column, and rows in a bin
_PAIR_CELLS = 2**22  # rows times squared columns, up to which pairs are quick to try


def screen_columns(X: Array, values: Array, most: int, pairs: bool = False) -> dict[int, float]:
    """Return a length scale for each column that shows an effect, keyed by its position.

    Up to `most` effects are found greedily, each on what the earlier ones leave. With `pairs`, an
    effect may also be that of two columns together.
    """
    n, d = X.shape
    found: dict[int, float] = {}
    if not d:
        return found
    ordered = np.sort(X, axis=0)
    # Ties share a rank, or the order of the rows would pass for an effect.
    ranks = np.column_stack([
        in_order.searchsorted(column) + in_order.searchsorted(column, "right")
        for in_order, column in zip(ordered.T, X.T, strict=True)
    ])  # fmt: skip
    groups = [np.arange(d)[:, None]]
    if pairs and 1 < d and n * d * d <= _PAIR_CELLS:
        groups.append(np.column_stack(np.triu_indices(d, 1)))
    # Each grid has g groups of k columns (g, k), the bins along a column, and the cells (n, g).
    grids: list[tuple[Array, int, Array]] = []
    for columns, count in product(groups, [_FEWEST * 2**k for k in range(n.bit_length())]):
        if (size := count ** columns.shape[1]) <= max(n / _FEWEST, _FEWEST):
            cells = (ranks * count // (2 * n))[:, columns] @ count ** np.arange(columns.shape[1])
            grids.append((columns, count, cells + size * np.arange(len(columns))))
    rest = values - values.mean()
    for _ in range(most):
        if not rest.var() > NEGLIGIBLE * values.var():
            break
        effects = [_best_effect(*grid, rest) for grid in grids]
        gain, columns, count, effect = max(effects, key=lambda each: each[0])
        if gain < 0:
            break
        for column in columns.tolist():
            edges = np.unique(ordered[np.linspace(0, n - 1, count + 1).astype(int), column])
            if len(edges) > 1:
                found.setdefault(column, 2 * float(np.median(np.diff(edges))))
        rest = rest - effect
    return found


def _best_effect(
    columns: Array, count: int, cells: Array, values: Array
) -> tuple[float, Array, int, Array]:
    """Return the best group's gain over chance, its columns, `count` and the rows' effects."""
    shape = len(columns), count ** columns.shape[1]
    sizes, sums = (
        np.bincount(cells.ravel(), weights, np.prod(shape)).reshape(shape)
        for weights in (None, values.repeat(len(columns)))
    )
    means, freedom = sums / sizes.clip(1), ((sizes > 0).sum(axis=1) - 1).clip(1)
    ratio = ((means * sums).sum(axis=1) / values.var() / freedom).clip(1)
    gains = 0.5 * freedom * (ratio - 1 - np.log(ratio)) - EFFECT_ODDS - np.log(len(columns))
    if columns.shape[1] > 1:  # a pair counts only if its columns alone explain less than half
        grid_sizes, grid_sums = sizes.reshape(-1, count, count), sums.reshape(-1, count, count)
        alone = sum((grid_sums.sum(k) ** 2 / grid_sizes.sum(k).clip(1)).sum(1) for k in (1, 2))
        gains = np.where(2 * alone < (means * sums).sum(axis=1), gains, -np.inf)
    best = int(gains.argmax())
    return gains[best], columns[best], count, means.ravel()[cells[:, best]]
