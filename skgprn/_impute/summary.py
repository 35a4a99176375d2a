"""Each column's bulk, and the moments and quantiles of that bulk.

The bulk is the central cluster of a column under single linkage: it grows from the middle outwards
until it meets a gap wider than its own range. What lies beyond is a marginal outlier, which
`outliers` then tests against its row.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr

from skgprn._arrays import Array
from skgprn._jit import jit

# Quantiles are kept at these normal scores, which double as the nodes of a Gaussian quadrature.
QUANTILE_SCORES = np.linspace(-4, 4, 33)
QUANTILE_LEVELS = np.r_[0, ndtr(QUANTILE_SCORES[1:-1]), 1]
QUANTILE_WEIGHTS = np.exp(-(QUANTILE_SCORES**2) / 2) / np.exp(-(QUANTILE_SCORES**2) / 2).sum()
# A column with a smaller range counts as constant, as its reciprocal would overflow.
_SMALLEST = 1e-300
# Far values that fill more of a column's side than this are a group, and no outliers.
_MAX_OUTLIER_SHARE = 0.2
# However many they are, values beyond a gap of this many times the others' range are outliers.
_WIDEST_GAP = 30
# Among few distinct values wide gaps are common. With this many, a gap must be twice as wide.
_MANY_VALUES = 100
_FEWEST_CELLS = 8  # fewer say nothing of what is far


class Summary(NamedTuple):
    """Summary statistics of each column of a table."""

    n_observed: Array
    minimum: Array
    maximum: Array
    centre: Array  # of the bulk; the value of a constant column, and 0 for an empty one
    scale: Array  # of the bulk; 0 for a constant or empty column
    n_distinct: Array
    quantiles: Array  # of the bulk at `QUANTILE_SCORES`, from its least to its greatest value

    @classmethod
    def of(cls, X: Array, kept: Array | None = None) -> Self:
        """Summarise `X`. `kept` is (2, d): values that each bulk must include, or NaN."""
        kept = np.full((2, X.shape[1]), np.nan) if kept is None else kept
        scalars = np.zeros((len(cls._fields) - 1, X.shape[1]))
        quantiles = np.zeros((X.shape[1], len(QUANTILE_LEVELS)))
        for j, (column, low, high) in enumerate(zip(X.T, *kept, strict=True)):
            ordered = column.astype(np.float64)
            ordered.sort()
            if count := ordered.searchsorted(np.nan):
                scalars[:, j] = _summarise(ordered[:count], low, high, quantiles[j])
        return cls._make([*scalars, quantiles.T])

    @property
    def bulk(self) -> Array:
        """(2, d): the least and the greatest value of each bulk."""
        return self.quantiles[[0, -1]]

    @property
    def has_outliers(self) -> Array:
        return (self.bulk != [self.minimum, self.maximum]).any(axis=0)


@jit
def _summarise(ordered: Array, low: float, high: float, quantiles: Array) -> tuple[float, ...]:
    """Write the quantiles of a sorted column without gaps, and return the rest of its `Summary`."""
    n_distinct = 1
    for index in range(1, len(ordered)):
        n_distinct += ordered[index] != ordered[index - 1]
    first, last = _bulk(ordered, n_distinct)
    while first and ordered[first - 1] >= low:
        first -= 1
    while last < len(ordered) - 1 and ordered[last + 1] <= high:
        last += 1
    bulk = ordered[first : last + 1]
    for index, level in enumerate(QUANTILE_LEVELS):
        position = min(max(level * len(bulk) - 0.5, 0.0), len(bulk) - 1.0)
        below = int(position)
        step = bulk[min(below + 1, len(bulk) - 1)] - bulk[below]
        quantiles[index] = bulk[below] + (position - below) * step

    # In units of the range, so that no square overflows or underflows.
    middle, span = ordered[(first + last) // 2], bulk[-1] - bulk[0]
    total, squares = 0.0, 0.0
    if span >= _SMALLEST:
        for value in bulk:
            offset = (value - middle) / span
            total += offset
            squares += offset * offset
    mean = total / len(bulk)
    scale = span * np.sqrt(squares / len(bulk) - mean * mean)
    return len(ordered), ordered[0], ordered[-1], middle + span * mean, scale, n_distinct


@jit
def _bulk(ordered: Array, n_distinct: int) -> tuple[int, int]:
    """Return the first and the last position of the bulk.

    A long but unbroken tail is part of it. So is a rare group, as the gap must be wider for each
    value beyond it.
    """
    count = len(ordered)
    if count < _FEWEST_CELLS:
        return 0, count - 1
    reach = 1 + _MANY_VALUES / n_distinct
    first = int(_MAX_OUTLIER_SHARE * count)
    last = count - 1 - first
    while True:
        span = ordered[last] - ordered[first]
        below = ordered[first] - ordered[first - 1] if first else np.inf
        above = ordered[last + 1] - ordered[last] if last < count - 1 else np.inf
        gap = reach * span
        if span < _SMALLEST and min(below, above) < np.inf:
            gap = min(below, above)  # a constant says nothing of what is far
        if first and below <= gap:
            first -= 1
        elif last < count - 1 and above <= gap:
            last += 1
        elif first and below <= gap * _n_values(ordered[:first]):
            first -= 1
        elif last < count - 1 and above <= gap * _n_values(ordered[last + 1 :]):
            last += 1
        else:
            return first, last


@jit
def _n_values(ordered: Array) -> int:
    """Count the values, up to a limit. A repeat other than 0 may be a code, so it counts once."""
    count = 1
    for index in range(1, len(ordered)):
        count += ordered[index] != ordered[index - 1] or ordered[index] == 0
    return min(count, _WIDEST_GAP)
