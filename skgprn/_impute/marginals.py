"""Each column's own distribution: the margins of a Gaussian copula.

`Scaling` standardises a column, and `NormalScores` maps it on to z = Φ⁻¹(F(x)), with F its
empirical distribution. `Marginal` goes the other way for a column that was modelled as it stands,
so that its draws have the Gaussian's conditional mean and variance and the column's own skew.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtri

from skgprn._arrays import Array
from skgprn._impute.summary import QUANTILE_SCORES, QUANTILE_WEIGHTS, Summary
from skgprn._introspection import Caching

_LARGEST = 1e100  # in standard deviations; squares must not overflow
_MAX_KNOTS = 40  # about six to a standard deviation
_TAIL_SCORES = 1e4  # how far a map goes on beyond the data; no draw gets there
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(12)  # Gauss-Hermite
# The grid of `Marginal`: t from next to nothing up to 1, and a out to where Φ(a) rounds to 1.
_SPREADS = np.geomspace(1e-6, 1, 31)
_SHIFTS = np.linspace(-9, 9, 145)
# Less skewness than this is not worth a model, however many rows confirm it.
_LEAST_SKEW = 0.2


@dataclass(frozen=True)
class Scaling(Caching):
    """Standardises the columns of numbers that vary, and leaves out the others."""

    n_observed: Array
    minimum: Array
    maximum: Array
    centre: Array
    scale: Array  # 0 for a column that is left out
    # A value beyond these informs its row as if it stood on them.
    lower: Array
    upper: Array

    @classmethod
    def fit(cls, summary: Summary, labelled: list[int]) -> Self:
        """Take the centres and scales of the bulks, and leave out the columns `labelled`."""
        centre, scale = summary.centre.copy(), summary.scale.copy()
        centre[labelled] = scale[labelled] = 0
        with np.errstate(over="ignore"):
            reach = _LARGEST * scale
        seen = summary.n_observed, summary.minimum, summary.maximum
        return cls(*seen, centre, scale, centre - reach, centre + reach)

    @cached_property
    def varying(self) -> Array:
        """The positions in the table of the columns that are kept."""
        return np.flatnonzero(self.scale)

    def standardise(self, X: Array) -> Array:
        """Clip the values to `lower` and `upper`, and rescale them."""
        return self.rescale(np.minimum(np.maximum(X, self.lower), self.upper))

    def rescale(self, X: Array) -> Array:
        """Return the varying columns, standardised."""
        varying = self.varying
        with np.errstate(over="ignore"):
            rows = X - self.centre
            rows = rows if len(varying) == X.shape[1] else rows[:, varying]
            rows /= self.scale[varying]
        return rows

    def restore(self, rows: Array) -> Array:
        """Return the numbers of latent rows in the user's units, for all columns."""
        return self.spread(rows) + self.centre

    def spread(self, rows: Array) -> Array:
        """Return differences on the standardised scale in the user's units, for all columns."""
        varying = self.varying
        if len(varying) == len(self.scale):
            return rows[:, : len(varying)] * self.scale
        result = np.zeros((len(rows), len(self.scale)))
        result[:, varying] = rows[:, : len(varying)] * self.scale[varying]
        return result


@dataclass(frozen=True)
class NormalScores:
    """An increasing piecewise-linear map per column of numbers, to standard normal values."""

    knots: tuple[Array, ...]  # per column, the rows are standardised values and their scores

    @classmethod
    def fit(cls, rows: Array) -> Self:
        return cls(tuple(_knots(column) for column in rows.T))

    def forward(self, rows: Array) -> Array:
        """Return the rows with scores in place of their numbers."""
        scores = rows.copy()
        for index, knots in enumerate(self.knots):
            scores[:, index] = np.interp(rows[:, index], *knots)
        return scores

    def inverse(self, scores: Array) -> Array:
        """Return the rows with numbers in place of their scores."""
        return NormalScores(tuple(knots[::-1] for knots in self.knots)).forward(scores)

    def log_jacobian(self, rows: Array) -> Array:
        """Sum the log slope over the observed cells of each row."""
        total = np.zeros(len(rows))
        for column, (values, scores) in zip(rows.T, self.knots, strict=False):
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


@dataclass(frozen=True)
class Marginal(Caching):
    """The distribution of one standardised column, as its quantile function g of a normal score.

    A draw is g(a + t e) for a standard normal e. The shift a matches the conditional mean, so skew
    and bounds bias nothing. The spread t matches the conditional variance, up to t = 1, which is as
    vague as the column itself.
    """

    quantiles: Array  # at `QUANTILE_SCORES`; the first is the floor, if there is one
    count: int
    floored: bool

    @cached_property
    def knots(self) -> Array:
        """Values of g and their scores. Both tails go on, but not below a floor."""
        seen = np.abs(QUANTILE_SCORES) <= max(1, -ndtri(0.5 / self.count))
        values, scores = _with_tails(self.quantiles[seen], QUANTILE_SCORES[seen])
        if self.floored:
            least = max(self.quantiles[0], np.interp(scores[1] - 1, scores, values))
            values = np.r_[least, least, values[1:]]
            scores = np.r_[scores[0], scores[1] - 1, scores[1:]]
        return np.array([values, scores])

    @cached_property
    def _moments(self) -> tuple[Array, Array, Array]:
        """A grid of a, and the mean and variance of g(a + t e) for each t and a."""
        shifts = np.r_[self.knots[1, 0], _SHIFTS, self.knots[1, -1]]
        nodes = shifts[:, None] + _SPREADS[:, None, None] * QUANTILE_SCORES
        values = np.interp(nodes, *self.knots[::-1])
        means = values @ QUANTILE_WEIGHTS
        variances = (values - means[..., None]) ** 2 @ QUANTILE_WEIGHTS
        return shifts, np.maximum.accumulate(means, axis=1), variances

    def match(self, mean: Array, variance: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return a and t for each gap."""
        shifts, means, variances = self._moments
        reached = np.array([np.interp(mean, *pair) for pair in zip(means, variances, strict=True)])
        # A random choice between the two nearest t gives the variance on average.
        edges = reached[:-1] + rng.random(len(mean)) * np.diff(reached, axis=0)
        levels = (edges < variance).sum(axis=0)
        shift = np.empty(len(mean))
        for level in np.unique(levels):
            shift[levels == level] = np.interp(mean[levels == level], means[level], shifts)
        return shift, _SPREADS[levels]


def is_skewed(quantiles: Array, counts: Array) -> Array:
    """Whether each standardised column's skewness is three standard errors, √(6/n), from 0."""
    skewness = np.abs(QUANTILE_WEIGHTS @ (quantiles * quantiles * quantiles))
    return skewness > np.maximum(3 * np.sqrt(6 / counts), _LEAST_SKEW)


def to_latent(scores: NormalScores | None, rows: Array) -> Array:
    """Return latent rows on the scale that a mixture models."""
    return rows if scores is None else scores.forward(rows)


def _knots(column: Array) -> Array:
    """Return some of a column's values and their normal scores, evenly spaced in the scores."""
    # Rounding keeps the slopes between knots finite.
    observed = column[~np.isnan(column)].astype(np.float64).round(12)
    values, counts = np.unique(observed, return_counts=True)
    scores = ndtri((counts.cumsum() - counts / 2) / counts.sum())
    targets = np.linspace(scores[0], scores[-1], _MAX_KNOTS)
    kept = np.unique(np.searchsorted(scores, targets))
    return _with_tails(values[kept], scores[kept])


def _with_tails(values: Array, scores: Array) -> Array:
    """Return the knots, with each tail going on at the slope of its last standard deviation."""
    ends = scores[[0, -1]]
    inner = np.clip(ends + [1, -1], *ends)
    slopes = (values[[0, -1]] - np.interp(inner, scores, values)) / (ends - inner)
    reach = np.array([-_TAIL_SCORES, _TAIL_SCORES])
    tails = np.array([values[[0, -1]] + slopes * reach, ends + reach])
    return np.column_stack([tails[:, 0], [values, scores], tails[:, 1]])
