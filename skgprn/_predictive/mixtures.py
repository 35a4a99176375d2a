"""The predictive distribution of single cells. Means, spreads and quantiles are written here.

Arrays are (S, n, p): S mixture components for each of n rows and p outputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.special import betainc, gammaincc, ndtr, ndtri

from skgprn._likelihoods.counts import log_mass
from skgprn._model.outputs import Scale
from skgprn._roots import solve_increasing
from skgprn._runtime import Array, chunks
from skgprn._tabulated import mixed_normal

_IDENTITY = Scale(np.zeros(1), np.ones(1), {})


@cache
def _quadrature() -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    return nodes, weights / weights.sum()


def _by_cell(values: Array) -> Array:
    """Turn (..., S, n, p) into (..., n p, S)."""
    return np.ascontiguousarray(values.reshape(*values.shape[:-2], -1).mT)


def _log_mean(terms: Array) -> Array:
    return terms[0] if len(terms) == 1 else log_sum(terms) - np.log(len(terms))


def log_sum(terms: Array) -> Array:
    """Return `log Σ exp(terms)` over the first axis, several times faster than SciPy's."""
    top = np.nan_to_num(terms.max(axis=0), neginf=0.0)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(terms - top).sum(axis=0))


class _Strata:
    """Many equally likely components, pooled by their means and finely in the tails.

    A quantile takes many costly sums over the components, and those of like mean act as one.
    """

    def __init__(self, means: Array) -> None:
        self.edges = np.unique(np.round(len(means) * ndtr(np.linspace(-4, 4, 65))).astype(int))
        self.order = np.argsort(_by_cell(means))
        self.weights = np.diff(self.edges)[:, None, None] / len(means)

    def average(self, values: Array) -> Array:
        """Pool values (S, n, 1), or ones (S, 1, 1) that all rows share."""
        flat = _by_cell(values)
        ordered = flat.take(self.order + flat.shape[1] * np.arange(len(flat))[:, None])
        sums = np.add.reduceat(ordered, self.edges[:-1], axis=1)
        return (sums / np.diff(self.edges)).T[:, :, None]


class Mixture(ABC):
    mean: Array
    weights: Array | None = None  # (S, n, 1); None for equal ones

    @property
    def n_rows(self) -> int:
        return self.mean.shape[1]

    def _average(self, values: Array) -> Array:
        if len(values) == 1:
            return values[0]
        return values.mean(axis=0) if self.weights is None else (self.weights * values).sum(axis=0)

    @abstractmethod
    def _component_moments(self) -> tuple[Array, Array]:
        """Return each component's mean and standard deviation."""

    @abstractmethod
    def quantiles(self, levels: Array) -> Array:
        """Return the quantiles (len(levels), n, p)."""

    def expectation(self) -> Array:
        """Return the mean (n, p)."""
        return self._average(self.mean)

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation (n, p)."""
        means, deviations = self._component_moments()
        if len(means) == 1:
            return means[0], deviations[0]
        mean = self._average(means)
        # Squares of y's units may overflow.
        unit = means.max(axis=0) - means.min(axis=0) + deviations.max(axis=0) + 1e-300
        apart, within = (means - mean) * (1 / unit), deviations * (1 / unit)
        variance = self._average(np.square(apart, out=apart)) + self._average(within * within)
        return mean, unit * np.sqrt(variance)


@dataclass(frozen=True, eq=False)
class GaussianMixture(Mixture):
    """Gaussians on the standardised, warped scale."""

    mean: Array
    variance: Array
    scale: Scale
    weights: Array | None = None

    @property
    def _deviation(self) -> Array:
        return np.sqrt(np.maximum(self.variance, 1e-300))

    def expectation(self) -> Array:
        if self.scale.curves:
            return self.moments()[0]
        return self.scale.inverse(self._average(self.mean))

    def _component_moments(self) -> tuple[Array, Array]:
        inverse = partial(self.scale.inverse, exact=False)
        deviation, median = self._deviation, inverse(self.mean)
        if not self.scale.curves:
            return median, deviation * self.scale.spread
        unit = np.abs(inverse(self.mean + deviation) - median) + 1e-300
        first, second = np.zeros((2, *median.shape))
        nodes, weights = _quadrature()
        for some in chunks(len(nodes), 2**14 // median.size):
            offsets = inverse(self.mean + nodes[some, None, None, None] * deviation)
            offsets -= median
            offsets /= unit
            first += np.einsum("j,j...->...", weights[some], offsets)
            second += np.einsum("j,j...,j...->...", weights[some], offsets, offsets)
        return median + unit * first, unit * np.sqrt(np.maximum(second - first**2, 0))

    def quantiles(self, levels: Array) -> Array:
        scores = ndtri(levels)[:, None, None]
        if len(self.mean) == 1:
            return self.scale.inverse(self.mean + scores * self._deviation, exact=False)
        if len(self.scale.shift) == 1:  # one warp for all components keeps their quantiles
            return self.scale.inverse(replace(self, scale=_IDENTITY)._solve(scores), exact=False)
        return np.concatenate([self._solve(scores[some]) for some in chunks(len(scores), 4)])

    def _solve(self, scores: Array) -> Array:
        """Find where the distribution has these normal scores, in which it is nearly straight."""
        deviation, (centre, spread) = self._deviation, self.moments()
        low = self.scale.inverse(self.mean + scores.min() * deviation, exact=False).min(axis=0)
        high = self.scale.inverse(self.mean + scores.max() * deviation, exact=False).max(axis=0)
        weights = np.full((1, len(self.mean)), 1 / len(self.mean))
        if self.weights is not None:
            weights = _by_cell(np.broadcast_to(self.weights, self.mean.shape)).copy()
        sharpness = np.broadcast_to(1 / deviation, self.mean.shape)
        parts = _by_cell(self.mean), _by_cell(sharpness).copy(), weights

        def misfit(y: Array) -> tuple[Array, Array]:
            z, slopes = map(_by_cell, self.scale.forward(y[:, None]))
            below, density = (a.reshape(y.shape) for a in mixed_normal(z, slopes, *parts))
            reached = ndtri(below.clip(1e-300, 1 - 1e-16))
            return reached - scores, density * np.sqrt(2 * np.pi) * np.exp(0.5 * reached**2)

        guess = centre + scores * spread
        return solve_increasing(misfit, low + 0 * guess, high + 0 * guess, guess)

    def log_density(self, y: Array) -> Array:
        """Return the log density (n, p) of each cell, with equal weights."""
        (z, slope), sharpness = self.scale.forward(y), 1 / self._deviation
        terms = (z - self.mean) * sharpness
        with np.errstate(divide="ignore", over="ignore"):  # outside the warp's domain, or far off
            terms *= -0.5 * terms
            terms += np.log(sharpness / np.sqrt(2 * np.pi))
            terms += np.log(slope)
        return _log_mean(terms)

    def unwarp_correlation(self, correlation: Array, paired: str) -> Array:
        """Turn correlations on the warped scale into those in the units of y.

        This is Mehler's Hermite series for one Gaussian with the mixture's moments. `paired` is the
        einsum that forms all pairs from two arrays (n, p).
        """
        if not self.scale.curves:
            return correlation
        mean, deviation = GaussianMixture(self.mean, self.variance, _IDENTITY).moments()
        nodes, weights = _quadrature()
        values = self.scale.inverse(
            mean + nodes[:, None, None, None] * deviation, exact=False
        ).mean(axis=1)
        basis = np.polynomial.hermite_e.hermevander(nodes, 16)[:, 1:]
        basis /= np.sqrt(weights @ basis**2)
        terms = np.tensordot(basis.T * weights, values, 1)
        terms /= np.abs(terms).max(axis=0) + 1e-300
        terms /= np.sqrt((terms**2).sum(axis=0)) + 1e-300
        total = np.zeros_like(correlation)
        for term in terms[::-1]:
            total = (total + np.einsum(paired, term, term)) * correlation
        return total


class NoisyPoints(GaussianMixture):
    """Thousands of equally likely values, each with about the same noise."""

    def quantiles(self, levels: Array) -> Array:
        strata, centre = _Strata(self.mean), self.mean.mean(axis=0)
        offsets = self.mean - centre
        mean = strata.average(offsets)
        variance = strata.average(self.variance + offsets**2) - mean**2
        pooled = GaussianMixture(centre + mean, variance, self.scale, strata.weights)
        return pooled.quantiles(levels)


@dataclass(frozen=True, eq=False)
class PointMixture(Mixture):
    """Equally likely values."""

    mean: Array

    def _component_moments(self) -> tuple[Array, Array]:
        return self.mean, np.zeros(self.mean.shape[1:])[None]

    def quantiles(self, levels: Array) -> Array:
        return np.quantile(np.sort(self.mean.T), levels, axis=-1).mT  # sorting first is quicker


@dataclass(frozen=True, eq=False)
class CountMixture(Mixture):
    """Poisson counts, or negative binomial ones of the given `size` (S, 1, 1)."""

    mean: Array
    size: Array | None

    def _component_moments(self) -> tuple[Array, Array]:
        excess = 0.0 if self.size is None else self.mean / self.size
        return self.mean, np.sqrt(self.mean) * np.sqrt(1 + excess)

    def quantiles(self, levels: Array) -> Array:
        """Bisect for all levels from one bracket, so that they share most evaluations."""
        strata, (mean, deviation) = _Strata(self.mean), self.moments()
        rates, weights = strata.average(self.mean)[..., 0], strata.weights.ravel()
        sizes = None if self.size is None else 1 / strata.average(1 / self.size)[..., 0]

        def below(counts: Array, rows: Array) -> Array:
            if sizes is None:
                return weights @ gammaincc(counts + 1, rates[:, rows])
            size = sizes[:, rows]
            return weights @ betainc(size, counts + 1, size / (size + rates[:, rows]))

        # Cantelli's inequality brackets any quantile by the mean and the deviation.
        odds = np.sqrt(levels / (1 - levels))
        low = np.maximum(np.floor(mean - deviation / odds.min()) - 1, -1) + 0 * levels
        high = np.minimum(np.ceil(mean + deviation * odds.max()), 2.0**52) + 0 * levels
        while (unsettled := high - low > 1).any():
            middle = np.ceil((low + high) / 2)
            fresh = unsettled & (np.diff(middle, prepend=-1) != 0)
            reached = below(middle[fresh], np.nonzero(fresh)[0])
            enough = ~unsettled | (reached[fresh.cumsum().reshape(fresh.shape) - 1] >= levels)
            low, high = np.where(enough, low, middle), np.where(enough, middle, high)
        return high.T[:, :, None]

    def log_density(self, y: Array) -> Array:
        return _log_mean(log_mass(y, np.log(self.mean), self.size))
