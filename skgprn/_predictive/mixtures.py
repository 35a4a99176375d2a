"""The predictive distribution of single cells. Means, spreads and quantiles are written here.

Arrays are (S, n, p): S mixture components for each of n rows and p outputs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import betainc, gammaincc, logsumexp, ndtr, ndtri

from skgprn._likelihoods.counts import log_mass
from skgprn._likelihoods.scaling import Scale
from skgprn._roots import solve_increasing
from skgprn._runtime import Array, chunks

_IDENTITY = Scale(np.zeros(1), np.ones(1), {})


@cache
def _quadrature() -> tuple[Array, Array]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    return nodes, weights / weights.sum()


class _Strata:
    """Many equally likely components, pooled by their means and finely in the tails.

    A quantile takes many costly sums over the components, and those of like mean act as one.
    """

    def __init__(self, means: Array) -> None:
        self.edges = np.unique(np.round(len(means) * ndtr(np.linspace(-4, 4, 65))).astype(int))
        self.order = np.argsort(np.ascontiguousarray(means.T)).T
        self.weights = np.diff(self.edges)[:, None, None] / len(means)

    def average(self, values: Array) -> Array:
        ordered = np.take_along_axis(np.broadcast_to(values, self.order.shape), self.order, 0)
        return np.add.reduceat(ordered, self.edges[:-1]) / (len(ordered) * self.weights)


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

    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation (n, p)."""
        means, deviations = self._component_moments()
        if len(means) == 1:
            return means[0], deviations[0]
        mean = self._average(means)
        # Squares of y's units may overflow.
        unit = means.max(axis=0) - means.min(axis=0) + deviations.max(axis=0) + 1e-300
        variance = self._average(((means - mean) / unit) ** 2 + (deviations / unit) ** 2)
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

    def _component_moments(self) -> tuple[Array, Array]:
        deviation, median = self._deviation, self.scale.inverse(self.mean)
        if not self.scale.curves:
            return median, deviation * self.scale.spread
        unit = np.abs(self.scale.inverse(self.mean + deviation) - median) + 1e-300
        first, second = np.zeros((2, *median.shape))
        nodes, weights = _quadrature()
        for some in chunks(len(nodes), 2**13 // median.size):
            points = self.mean + nodes[some, None, None, None] * deviation
            offsets = (self.scale.inverse(points) - median) / unit
            first += np.tensordot(weights[some], offsets, 1)
            second += np.tensordot(weights[some], offsets * offsets, 1)
        return median + unit * first, unit * np.sqrt(np.maximum(second - first**2, 0))

    def _standard_scores(self, y: Array) -> tuple[Array, Array]:
        z, slope = self.scale.forward(y)
        deviation = self._deviation
        return ((z - self.mean) / deviation).clip(-1e150, 1e150), slope / deviation

    def quantiles(self, levels: Array) -> Array:
        if len(self.mean) == 1:
            return self.scale.inverse(self.mean + ndtri(levels)[:, None, None] * self._deviation)
        mean, deviation = GaussianMixture(
            self.mean, self.variance, _IDENTITY, self.weights
        ).moments()
        guesses = self.scale.inverse(mean + ndtri(levels)[:, None, None, None] * deviation).mean(
            axis=1
        )
        return np.array([self._quantile(*pair) for pair in zip(levels, guesses, strict=True)])

    def _quantile(self, level: float, guess: Array) -> Array:
        ends = self.scale.inverse(self.mean + ndtri(level) * self._deviation)

        def misfit(y: Array) -> tuple[Array, Array]:
            scores, slopes = self._standard_scores(y)
            density = np.exp(-0.5 * scores**2) * slopes / np.sqrt(2 * np.pi)
            return self._average(ndtr(scores)) - level, self._average(density)

        return solve_increasing(misfit, ends.min(0), ends.max(0), guess)

    def log_density(self, y: Array) -> Array:
        """Return the log density (n, p) of each cell, with equal weights."""
        scores, slopes = self._standard_scores(y)
        with np.errstate(divide="ignore"):  # a value outside the warp's domain has density zero
            terms = np.log(slopes) - 0.5 * (scores**2 + np.log(2 * np.pi))
        return terms[0] if len(terms) == 1 else logsumexp(terms, axis=0) - np.log(len(terms))

    def unwarp_correlation(self, correlation: Array, paired: str) -> Array:
        """Turn correlations on the warped scale into those in the units of y.

        This is Mehler's Hermite series for one Gaussian with the mixture's moments. `paired` is the
        einsum that forms all pairs from two arrays (n, p).
        """
        if not self.scale.curves:
            return correlation
        mean, deviation = GaussianMixture(self.mean, self.variance, _IDENTITY).moments()
        nodes, weights = _quadrature()
        values = self.scale.inverse(mean + nodes[:, None, None, None] * deviation).mean(axis=1)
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
        return GaussianMixture(centre + mean, variance, self.scale, strata.weights).quantiles(
            levels
        )


@dataclass(frozen=True, eq=False)
class PointMixture(Mixture):
    """Equally likely values."""

    mean: Array

    def _component_moments(self) -> tuple[Array, Array]:
        return self.mean, np.zeros(self.mean.shape[1:])[None]

    def quantiles(self, levels: Array) -> Array:
        return np.quantile(self.mean, levels, axis=0)


@dataclass(frozen=True, eq=False)
class CountMixture(Mixture):
    """Poisson counts, or negative binomial ones of the given `size` (S, 1, 1)."""

    mean: Array
    size: Array | None

    def _component_moments(self) -> tuple[Array, Array]:
        excess = 0.0 if self.size is None else self.mean / self.size
        return self.mean, np.sqrt(self.mean) * np.sqrt(1 + excess)

    def quantiles(self, levels: Array) -> Array:
        strata = _Strata(self.mean)
        size = None if self.size is None else 1 / strata.average(1 / self.size)
        summaries = strata.average(self.mean), size, strata.weights, *self.moments()
        return np.array([self._quantile(level, *summaries) for level in levels])

    @staticmethod
    def _quantile(
        level: float, rate: Array, size: Array | None, weights: Array, mean: Array, deviation: Array
    ) -> Array:
        def reached(count: Array) -> Array:
            if size is None:
                return (weights * gammaincc(count + 1, rate)).sum(axis=0) >= level
            return (weights * betainc(size, count + 1, size / (size + rate))).sum(axis=0) >= level

        # Cantelli's inequality brackets any quantile by the mean and the deviation.
        low = np.maximum(np.floor(mean - deviation * np.sqrt((1 - level) / level)) - 1, -1)
        high = np.minimum(np.ceil(mean + deviation * np.sqrt(level / (1 - level))), 2.0**52)
        while (high - low > 1).any():
            middle = np.ceil((low + high) / 2)
            enough = reached(middle) | (middle == high)
            low, high = np.where(enough, low, middle), np.where(enough, middle, high)
        return high

    def log_density(self, y: Array) -> Array:
        terms = log_mass(y, np.log(self.mean), self.size)
        return logsumexp(terms, axis=0) - np.log(len(terms))
