"""Map each column from the user's units to the scale on which it is Gaussian, and back.

There are two steps: a column is standardised, and then optionally turned into normal scores.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from skgprn._impute._chunks import row_chunks
from skgprn._jit import jit
from skgprn._runtime import Array

# Squares of standardised values must not overflow.
_LARGEST = 1e100
# A column with a smaller range counts as constant, as its reciprocal would overflow.
_SMALLEST = 1e-300
_MAX_KNOTS = 40
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(12)


@dataclass(frozen=True)
class Scaling:
    """What `fit` saw in each column."""

    n_observed: Array
    minimum: Array
    maximum: Array
    centre: Array  # the value of a constant column, and 0 for an empty one
    scale: Array  # 0 for a constant or empty column, which the model leaves out
    # The range of the other values, on a side where a column had wild ones; else infinite.
    lower: Array
    upper: Array

    @classmethod
    def fit(cls, X: Array) -> Self:
        summary = np.empty((7, X.shape[1]))
        for index, column in enumerate(X.T):
            summary[:, index] = _summarise(np.sort(column.astype(np.float64)))
        return cls(*summary)

    @property
    def varying(self) -> Array:
        return np.flatnonzero(self.scale)

    def standardise(self, X: Array) -> Array:
        """Rescale, with wild values moved to the end of the others' range."""
        return self.rescale(np.minimum(np.maximum(X, self.lower), self.upper))

    def rescale(self, X: Array) -> Array:
        """Return the varying columns, standardised."""
        varying = self.varying
        with np.errstate(over="ignore"):
            rows = X - self.centre
            rows = rows if len(varying) == X.shape[1] else rows[:, varying]
            rows /= self.scale[varying]
        return rows.clip(-_LARGEST, _LARGEST, out=rows)

    def training_rows(self, X: Array) -> Array:
        """Rescale, with wild values as gaps, and leave out the rows that then say nothing."""
        rows, count = np.empty((len(X), len(self.varying)), X.dtype), 0
        for chunk in row_chunks(X.shape):
            wild = (X[chunk] < self.lower) | (X[chunk] > self.upper)
            part = self.rescale(np.where(wild, np.nan, X[chunk]))
            part = part[~np.isnan(part).all(axis=1)]
            rows[count : count + len(part)] = part
            count += len(part)
        return rows[:count] if len(self.varying) else rows

    def restore(self, rows: Array) -> Array:
        """Return standardised values in the user's units, for all columns."""
        return self.spread(rows) + self.centre

    def spread(self, rows: Array) -> Array:
        """Return differences on the standardised scale in the user's units, for all columns."""
        varying = self.varying
        if len(varying) == len(self.scale):
            return rows * self.scale
        result = np.zeros((len(rows), len(self.scale)))
        result[:, varying] = rows * self.scale[varying]
        return result


@jit
def _summarise(ordered: Array) -> tuple[float, ...]:
    """Return the fields of `Scaling` for one sorted column, whose NaNs come last."""
    count, n_distinct = 0, 0
    while count < len(ordered) and not np.isnan(ordered[count]):
        n_distinct += count == 0 or ordered[count] != ordered[count - 1]
        count += 1
    if count == 0:
        return 0.0, 0.0, 0.0, 0.0, 0.0, -np.inf, np.inf

    # Grow the bulk outwards. A value is wild if a gap wider than all the rest cuts it off, which
    # spares a long but unbroken tail. The gap must be wider for each value beyond it, which spares
    # a rare group, and far wider in a column with few distinct values.
    trim, reach = 1 + n_distinct // 25, 1 + 100 / n_distinct
    first, last = trim, count - 1 - trim
    if count < 8 or ordered[last] - ordered[first] < _SMALLEST:
        first, last = 0, count - 1
    while True:
        gap, n_above = reach * (ordered[last] - ordered[first]), count - 1 - last
        if first > 0 and ordered[first] - ordered[first - 1] <= first * gap:
            first -= 1
        elif n_above > 0 and ordered[last + 1] - ordered[last] <= n_above * gap:
            last += 1
        else:
            break

    # In units of the range, so that no square overflows or underflows.
    middle, span = ordered[(first + last) // 2], ordered[last] - ordered[first]
    if span < _SMALLEST:
        return float(count), ordered[0], ordered[count - 1], middle, 0.0, -np.inf, np.inf
    total, squares, n_tame = 0.0, 0.0, last - first + 1
    for value in ordered[first : last + 1]:
        offset = (value - middle) / span
        total += offset
        squares += offset * offset
    mean = total / n_tame
    return (
        float(count),
        ordered[0],
        ordered[count - 1],
        middle + span * mean,
        span * np.sqrt(squares / n_tame - mean * mean),
        ordered[first] if first > 0 else -np.inf,
        ordered[last] if last < count - 1 else np.inf,
    )


@dataclass(frozen=True)
class NormalScores:
    """An increasing piecewise-linear map per column, which makes its values standard normal."""

    knots: tuple[Array, ...]  # per column, the rows are standardised values and their scores

    @classmethod
    def fit(cls, rows: Array) -> Self:
        return cls(tuple(_knots(column) for column in rows.T))

    def forward(self, rows: Array) -> Array:
        scores = np.empty_like(rows)
        for index, knots in enumerate(self.knots):
            scores[:, index] = np.interp(rows[:, index], *knots)
        return scores

    def inverse(self, scores: Array) -> Array:
        return NormalScores(tuple(knots[::-1] for knots in self.knots)).forward(scores)

    def log_jacobian(self, rows: Array) -> Array:
        """Sum the log slope over the observed cells of each row."""
        total = np.zeros(len(rows))
        for column, (values, scores) in zip(rows.T, self.knots, strict=True):
            log_slopes = np.log(np.diff(scores) / np.diff(values))
            segments = np.searchsorted(values[1:-1], column)
            total += np.where(np.isnan(column), 0, log_slopes[segments])
        return total

    def inverse_moments(self, column: int, means: Array, variances: Array) -> tuple[Array, Array]:
        """Return the means and variances of the values whose scores are these Gaussians."""
        nodes = means[:, None] + np.sqrt(variances)[:, None] * _NODES
        values = np.interp(nodes, *self.knots[column][::-1])
        weights = _NODE_WEIGHTS / _NODE_WEIGHTS.sum()
        expected = values @ weights
        return expected, (values - expected[:, None]) ** 2 @ weights


def to_latent(scores: NormalScores | None, rows: Array) -> Array:
    """Return standardised rows on the scale that a mixture models."""
    return rows if scores is None else scores.forward(rows)


def _knots(column: Array) -> Array:
    # Rounding keeps the slopes between knots finite.
    observed = column[~np.isnan(column)].astype(np.float64).round(12)
    values, counts = np.unique(observed, return_counts=True)
    scores = ndtri((counts.cumsum() - counts / 2) / counts.sum())
    targets = np.linspace(scores[0], scores[-1], _MAX_KNOTS)
    kept = np.unique(np.searchsorted(scores, targets))
    values, scores = values[kept], scores[kept]
    # Each tail goes on at the average slope of its last standard deviation.
    ends, inner = scores[[0, -1]], np.clip(scores[[0, -1]] + [1, -1], scores[0], scores[-1])
    slopes = (values[[0, -1]] - np.interp(inner, scores, values)) / (ends - inner)
    reach = np.array([-1e4, 1e4])
    tails = np.array([values[[0, -1]] + slopes * reach, ends + reach])
    return np.column_stack([tails[:, 0], [values, scores], tails[:, 1]])
