"""Each column's bulk, and the moments and quantiles of that bulk.

The bulk is the central cluster of a column under single linkage: it grows from the middle outwards
until it meets a gap wider than its own range. What lies beyond is a marginal outlier, which
`outliers` then tests against its row.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtr

from skgprn._jit import jit
from skgprn._runtime import Array

# Quantiles are kept at these normal scores, which double as the nodes of a Gaussian quadrature.
QUANTILE_SCORES = np.linspace(-4, 4, 33)
QUANTILE_LEVELS = np.r_[0, ndtr(QUANTILE_SCORES[1:-1]), 1]
QUANTILE_WEIGHTS = np.exp(-(QUANTILE_SCORES**2) / 2) / np.exp(-(QUANTILE_SCORES**2) / 2).sum()
_N_SCALARS = 6  # the fields of `Summary` before its quantiles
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
    """What `fit` sees in each column."""

    n_observed: Array
    minimum: Array
    maximum: Array
    centre: Array  # of the bulk; the value of a constant column, and 0 for an empty one
    scale: Array  # of the bulk; 0 for a constant or empty column
    n_distinct: Array
    quantiles: Array  # of the bulk at `QUANTILE_SCORES`, from its least to its greatest value

    @classmethod
    def of(cls, X: Array, kept: Array | None = None) -> Self:
        """`kept` is (2, d): values that the bulks must reach down and up to, or NaN."""
        table = np.zeros((X.shape[1], _N_SCALARS + len(QUANTILE_LEVELS)))
        kept = np.full((2, X.shape[1]), np.nan) if kept is None else kept
        for column, low, high, out in zip(X.T, *kept, table, strict=True):
            ordered = column.astype(np.float64)
            ordered.sort()
            _summarise(ordered, low, high, QUANTILE_LEVELS, out)
        return cls._make([*table.T[:_N_SCALARS].copy(), table.T[_N_SCALARS:]])

    @property
    def bulk(self) -> Array:
        """(2, d): the least and the greatest value of each bulk."""
        return self.quantiles[[0, -1]]

    @property
    def has_outliers(self) -> Array:
        return (self.bulk != [self.minimum, self.maximum]).any(axis=0)


@jit
def _summarise(ordered: Array, low: float, high: float, levels: Array, out: Array) -> None:
    """Write the fields of `Summary` for one sorted column, whose NaNs come last."""
    count = len(ordered)
    while count and np.isnan(ordered[count - 1]):
        count -= 1
    if count == 0:
        return
    for index in range(count):
        out[5] += index == 0 or ordered[index] != ordered[index - 1]
    first, last = _bulk(ordered[:count], out[5])
    while first and ordered[first - 1] >= low:
        first -= 1
    while last < count - 1 and ordered[last + 1] <= high:
        last += 1
    out[0], out[1], out[2] = count, ordered[0], ordered[count - 1]
    n_bulk = last - first + 1
    for index, level in enumerate(levels):
        position = min(max(level * n_bulk - 0.5, 0.0), n_bulk - 1.0)
        below = first + int(position)
        step = ordered[min(below + 1, last)] - ordered[below]
        out[_N_SCALARS + index] = ordered[below] + (position - int(position)) * step

    # In units of the range, so that no square overflows or underflows.
    middle = ordered[(first + last) // 2]
    span = ordered[last] - ordered[first]
    out[3] = middle
    if span >= _SMALLEST:
        total, squares = 0.0, 0.0
        for value in ordered[first : last + 1]:
            offset = (value - middle) / span
            total += offset
            squares += offset * offset
        mean = total / n_bulk
        out[3] = middle + span * mean
        out[4] = span * np.sqrt(squares / n_bulk - mean * mean)


@jit
def _bulk(ordered: Array, n_distinct: float) -> tuple[int, int]:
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
    """A value that recurs counts once, as it may be a code such as -999; but not 0."""
    count = 1
    for index in range(1, len(ordered)):
        count += ordered[index] != ordered[index - 1] or ordered[index] == 0
    return min(count, _WIDEST_GAP)
