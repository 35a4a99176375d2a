"""The marginal predictive distribution of each cell (one row of one output), as a mixture.

Arrays are (S, n, p): S mixture components for each of n rows and p outputs. Weights are
(S, n or 1, 1).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtri

from skgprn._arrays import TINY, Array, chunks
from skgprn._model.outputs import Scale
from skgprn._predictive.rounding import rounded_moments
from skgprn._quadrature.interpolation import mixed_normal
from skgprn._quadrature.mehler import hermite_rule
from skgprn._quadrature.roots import solve_increasing
from skgprn.likelihoods import Values
from skgprn.warps import Log

IDENTITY = Scale(np.zeros((1, 1, 1)), np.ones((1, 1, 1)), {})
ONE = np.ones(1)  # the weights of a single component
_ROUNDED = 1024  # Gaussians in one call of `rounded_moments`, so that it stays in the CPU's cache
_MAX_LOG_VARIANCE = 200.0  # of a log-normal, whose moments would overflow beyond it


class Mixture(ABC):
    """The distribution of each cell of some rows."""

    @abstractmethod
    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation (n, p)."""

    @abstractmethod
    def quantiles(self, levels: Array) -> Array:
        """Return the quantiles (len(levels), n, p)."""

    def expectation(self) -> Array:
        """Return the mean (n, p)."""
        return self.moments()[0]


def average(values: Array, weights: Array) -> Array:
    """Average over the components."""
    return values[0] if len(values) == 1 else (weights * values).sum(axis=0)


def total_moments(means: Array, deviations: Array, weights: Array) -> tuple[Array, Array]:
    """Return a mixture's mean and standard deviation, from those of its components."""
    if len(means) == 1:
        return means[0], deviations[0]
    mean = average(means, weights)
    # Rescale first, as squares in the units of y may overflow.
    apart = means - mean
    unit = np.minimum(np.abs(apart).max(axis=0) + deviations.max(axis=0) + TINY, 1e300)
    apart, within = apart * (1 / unit), deviations * (1 / unit)
    return mean, unit * np.sqrt(average(np.square(apart, out=apart) + within * within, weights))


@dataclass(frozen=True, eq=False)
class GaussianMixture(Mixture):
    """A mixture of Gaussians on the standardised, warped scale, which `scale` maps to y.

    `values` has the likelihood's parameters (S,) by name, if they depend on the component. An
    output with a support must be alone in its mixture to give its moments.
    """

    weights: Array
    mean: Array
    variance: Array
    scale: Scale
    values: Values = field(default_factory=dict)

    @property
    def deviation(self) -> Array:
        return np.sqrt(np.maximum(self.variance, TINY))

    def of_output(self, j: int) -> "GaussianMixture":
        mean, variance = self.mean[..., [j]], self.variance[..., [j]]
        return GaussianMixture(self.weights, mean, variance, self.scale.of_output(j))

    def split(self, shares: Array, mean: Array, variance: Array) -> "GaussianMixture":
        """Replace each component by M, which take these shares of its weight.

        The three arrays broadcast to (S, M, n, p).
        """
        parts = self.weights[:, None] * shares, *np.broadcast_arrays(mean, variance)
        count = parts[0].shape[1]
        weights, mean, variance = (part.reshape(-1, *part.shape[2:]) for part in parts)
        values = {name: each.repeat(count) for name, each in self.values.items()}
        return GaussianMixture(weights, mean, variance, self.scale.repeated(count), values)

    def expectation(self) -> Array:
        if not self.scale.is_linear:
            return self.moments()[0]
        return self.scale.inverse(average(self.mean, self.weights))[0]

    def moments(self) -> tuple[Array, Array]:
        if not self.scale.supports:
            return total_moments(*self._continuous_moments(), self.weights)
        mean, deviation = np.broadcast_arrays(self.mean, self.deviation)
        batches = chunks(mean.shape[1], _ROUNDED // len(mean))
        each = [rounded_moments(mean[:, rows], deviation[:, rows], self.scale) for rows in batches]
        means, deviations = np.concatenate(each, axis=2)
        return total_moments(means, deviations, self.weights)

    def _continuous_moments(self) -> tuple[Array, Array]:
        """Return each component's mean and deviation in the units of y, before any rounding.

        Under a warp other than the logarithm they come from Gauss-Hermite quadrature.
        """
        inverse = partial(self.scale.inverse, exact=False)
        deviation, median = self.deviation, inverse(self.mean)
        if not self.scale.curves:
            return median, deviation * self.scale.spread
        warp = self.scale.curves[0][0] if median.shape[2] == 1 else None
        if isinstance(warp, Log) and warp.linear_above is None:
            variance = np.minimum((deviation * self.scale.spread) ** 2, _MAX_LOG_VARIANCE)
            mean = median * np.exp(variance / 2)
            return mean, mean * np.sqrt(np.expm1(variance))
        (nodes,), weights, _ = hermite_rule(1)
        reach = nodes.max() * deviation  # offsets over this range cannot overflow when squared
        unit = np.abs(inverse(self.mean + reach) - inverse(self.mean - reach)) + TINY
        first, second = np.zeros((2, *median.shape))
        for some in chunks(len(nodes), 2**14 // median.size):
            points = self.mean + nodes[some, None, None, None] * deviation
            offsets = (inverse(points) - median) / unit
            first += np.einsum("j,j...->...", weights[some], offsets)
            second += np.einsum("j,j...,j...->...", weights[some], offsets, offsets)
        return median + unit * first, unit * np.sqrt(np.maximum(second - first**2, 0))

    def quantiles(self, levels: Array) -> Array:
        scores = ndtri(levels)[:, None, None]
        if len(self.mean) == 1:
            found = self.rough_quantiles(scores)
        elif len(self.scale.shift) == 1:  # one warp for all: solve on its scale, then unwarp
            warped = solve_quantiles([replace(self, scale=IDENTITY)], ONE, scores)
            found = self.scale.inverse(warped, exact=False)
        else:  # each level is warped for each component, so a few at a time bound the memory
            each = [solve_quantiles([self], ONE, scores[some]) for some in chunks(len(scores), 4)]
            found = np.concatenate(each)
        return self.scale.rounded(found)

    def rough_quantiles(self, scores: Array) -> Array:
        """Return the quantiles of one Gaussian with the mixture's moments, as a first guess.

        The moments are matched on the warped scale if all the components share a warp.
        """
        if len(self.scale.shift) > 1:
            centre, spread = total_moments(*self._continuous_moments(), self.weights)
            return centre + scores * spread
        centre, spread = total_moments(self.mean, self.deviation, self.weights)
        return self.scale.inverse(centre + scores * spread, exact=False)

    def component_quantiles(self, score: float) -> Array:
        """Return each component's quantile at one normal score."""
        return self.scale.inverse(self.mean + score * self.deviation, exact=False)

    @cached_property
    def _cells(self) -> list[Array]:
        return [*map(_by_cell, np.broadcast_arrays(self.mean, 1 / self.deviation, self.weights))]

    def distribution(self, y: Array) -> Array:
        """Return the distribution function and the density (2, m, n, p) at points (m, n, p)."""
        z, slopes = map(_by_cell, self.scale.forward(y[:, None]))
        return mixed_normal(z, slopes, *self._cells).reshape(2, *y.shape)


def _by_cell(values: Array) -> Array:
    """Turn (..., S, n, p) into (..., n p, S), as a writable copy so that Numba sees one type."""
    return values.reshape(*values.shape[:-2], -1).mT.copy()


def solve_quantiles(parts: list[GaussianMixture], weights: Array, scores: Array) -> Array:
    """Return the quantiles at the levels Φ(scores) of a weighted average of mixtures, unrounded.

    With F the distribution function, Newton's method solves `Φ⁻¹(F(y)) = score`, because that is
    nearly linear in y. The components' own quantiles bracket the root.
    """
    pairs = list(zip(weights, parts, strict=True))

    def misfit(y: Array) -> tuple[Array, Array]:
        below, density = np.sum([weight * part.distribution(y) for weight, part in pairs], axis=0)
        reached = ndtri(below.clip(TINY, 1 - 1e-16))
        return reached - scores, density * np.sqrt(2 * np.pi) * np.exp(0.5 * reached**2)

    guess = np.sum([weight * part.rough_quantiles(scores) for weight, part in pairs], axis=0)
    low = np.min([part.component_quantiles(scores.min()).min(axis=0) for part in parts], axis=0)
    high = np.max([part.component_quantiles(scores.max()).max(axis=0) for part in parts], axis=0)
    return solve_increasing(misfit, low + 0 * guess, high + 0 * guess, guess, near=1e-4)


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpectedMixture(GaussianMixture):
    """The noise-free distribution of a rounded output: that of E[y | latents].

    Its mean is taken from the `observed` distribution, so that the two agree exactly.
    """

    observed: Mixture

    def moments(self) -> tuple[Array, Array]:
        return self.expectation(), super().moments()[1]

    def expectation(self) -> Array:
        return self.observed.expectation()


@dataclass(frozen=True, eq=False)
class SideBySide(Mixture):
    """One distribution for each output."""

    parts: list[Mixture]

    def expectation(self) -> Array:
        return np.hstack([part.expectation() for part in self.parts])

    def moments(self) -> tuple[Array, Array]:
        return tuple(np.concatenate([part.moments() for part in self.parts], axis=2))

    def quantiles(self, levels: Array) -> Array:
        return np.concatenate([part.quantiles(levels) for part in self.parts], axis=2)

    def of_output(self, j: int) -> Mixture:
        return self.parts[j]
