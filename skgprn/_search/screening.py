"""Find columns along which values are alike, by one-way analyses of variance at several widths.

With B bins and χ² = Σ count · mean² / variance, a random effect for each bin gains about
`½ (χ² - B - B log(χ² / B))` nats. The gradient of a GP's evidence cannot see such an effect while
its length scale is far too long, or drowned by those of many other columns.
"""

import numpy as np

from skgprn._runtime import Array

_FEWEST = 3  # rows in a bin
_CHANCE = 3.0  # nats beyond the log of the number of columns, which noise alone seldom gains


def screen_columns(X: Array, values: Array, most: int) -> dict[int, float]:
    """Return up to `most` columns and a length scale for each, taking out each effect in turn."""
    n, d = X.shape
    found: dict[int, float] = {}
    if not d:
        return found
    ordered = np.sort(X, axis=0)
    # Ties share a rank, or the order of the rows would pass for an effect.
    ranks = np.column_stack([
        own.searchsorted(column) + own.searchsorted(column, "right")
        for own, column in zip(ordered.T, X.T, strict=True)
    ])  # fmt: skip
    levels = [3 * 2**k for k in range(int(np.log2(max(n / _FEWEST / 3, 1))) + 1)]
    rest = values - values.mean()
    for _ in range(most):
        variance = rest.var()
        if not variance > 1e-12 * values.var():
            break
        best = _CHANCE + np.log(d), 0, 0, rest
        for count in levels:
            bins = ranks * count // (2 * n) + count * np.arange(d)
            sizes, sums = (
                np.bincount(bins.ravel(), weights, d * count).reshape(d, count)
                for weights in (None, rest.repeat(d))
            )
            means, freedom = sums / sizes.clip(1), ((sizes > 0).sum(axis=1) - 1).clip(1)
            ratio = ((means * sums).sum(axis=1) / variance / freedom).clip(1)
            gains = 0.5 * freedom * (ratio - 1 - np.log(ratio))
            column = int(gains.argmax())
            if gains[column] > best[0]:
                best = gains[column], column, count, means.ravel()[bins[:, column]]
        _, column, count, effect = best
        if not count:
            break
        edges = np.unique(ordered[np.linspace(0, n - 1, count + 1).astype(int), column])
        found.setdefault(column, 2 * float(np.median(np.diff(edges))))
        rest = rest - effect
    return found
