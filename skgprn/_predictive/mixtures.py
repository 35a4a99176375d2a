"""The marginal predictive distribution of each cell (one row of one output), as a mixture.

Arrays are (S, n, p): S mixture components for each of n rows and p outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtri

from skgprn._model.outputs import Scale
from skgprn._predictive.rounding import rounded_moments
from skgprn._quadrature.interpolation import mixed_normal
from skgprn._quadrature.mehler import hermite_rule, hermite_terms, mehler_series
from skgprn._quadrature.roots import solve_increasing
from skgprn._runtime import TINY, Array, chunks
from skgprn.warps import Log

_IDENTITY = Scale(np.zeros(1), np.ones(1), {})
_ROUNDED = 1024  # Gaussians in one call of `rounded_moments`, so that it stays in the CPU's cache
_MAX_LOG_VARIANCE = 200.0  # of a log-normal, whose moments would overflow beyond it


def _by_cell(values: Array) -> Array:
    """Turn (..., S, n, p) into (..., n p, S)."""
    return np.ascontiguousarray(values.reshape(*values.shape[:-2], -1).mT)


class Mixture(ABC):
    """The distribution of each cell of some rows."""

    @property
    @abstractmethod
    def n_rows(self) -> int: ...

    @abstractmethod
    def moments(self) -> tuple[Array, Array]:
        """Return the mean and the standard deviation (n, p)."""

    @abstractmethod
    def quantiles(self, levels: Array) -> Array:
        """Return the quantiles (len(levels), n, p)."""

    def expectation(self) -> Array:
        """Return the mean (n, p)."""
        return self.moments()[0]


def average(values: Array, weights: Array | None) -> Array:
    """Average over the components; None stands for equal weights."""
    if len(values) == 1:
        return values[0]
    return values.mean(axis=0) if weights is None else (weights * values).sum(axis=0)


def total_moments(means: Array, deviations: Array, weights: Array | None) -> tuple[Array, Array]:
    """Return a mixture's mean and standard deviation, from those of its components."""
    if len(means) == 1:
        return means[0], deviations[0]
    mean = average(means, weights)
    # Rescale first, as squares in the units of y may overflow.
    apart = means - mean
    unit = np.minimum(np.abs(apart).max(axis=0) + deviations.max(axis=0) + TINY, 1e300)
    apart, within = apart * (1 / unit), deviations * (1 / unit)
    return mean, unit * np.sqrt(average(np.square(apart, out=apart) + within * within, weights))


def solve_quantiles(
    distribution: Callable[[Array], tuple[Array, Array]],
    scores: Array,
    low: Array,
    high: Array,
    guess: Array,
) -> Array:
    """Return the quantiles at the levels Φ(scores), which lie between `low` and `high`.

    `distribution` returns the distribution function F and the density. The equation that is solved
    is `Φ⁻¹(F(y)) = score`, because that is nearly linear in y.
    """

    def misfit(y: Array) -> tuple[Array, Array]:
        below, density = distribution(y)
        reached = ndtri(below.clip(TINY, 1 - 1e-16))
        return reached - scores, density * np.sqrt(2 * np.pi) * np.exp(0.5 * reached**2)

    return solve_increasing(misfit, low + 0 * guess, high + 0 * guess, guess, near=1e-4)


@dataclass(frozen=True, eq=False)
class GaussianMixture(Mixture):
    """A mixture of Gaussians on the standardised, warped scale, which `scale` maps to y."""

    mean: Array
    variance: Array
    scale: Scale
    weights: Array | None = None

    @property
    def n_rows(self) -> int:
        return self.mean.shape[1]

    def moments(self) -> tuple[Array, Array]:
        return total_moments(*self._component_moments(), self.weights)

    @property
    def _deviation(self) -> Array:
        return np.sqrt(np.maximum(self.variance, TINY))

    def expectation(self) -> Array:
        if not self.scale.is_linear:
            return self.moments()[0]
        return self.scale.inverse(average(self.mean, self.weights)).reshape(self.mean.shape[1:])

    def plus_noise(self, shares: Array, shifts: Array, variances: Array) -> "GaussianMixture":
        """Add independent noise that is a mixture of M Gaussians, which gives S · M components.

        The noise's weights, means and variances broadcast to (S, M, n, p).
        """
        assert self.weights is not None
        pairs = np.broadcast_arrays(
            self.mean[:, None] + shifts,
            self.variance[:, None] + variances,
            self.weights[:, None] * shares,
        )
        mean, variance, weights = (part.reshape(-1, *part.shape[2:]) for part in pairs)
        return GaussianMixture(mean, variance, self.scale.repeated(variances.shape[-3]), weights)

    def _component_moments(self) -> tuple[Array, Array]:
        if not self.scale.supports:
            return self._continuous_moments()
        (mean, deviation), out = np.broadcast_arrays(self.mean, self._deviation), []
        for j in range(mean.shape[2]):
            own, cells = self.scale.of_output(j), (mean[:, :, [j]], deviation[:, :, [j]])
            if not own.supports:
                out.append(GaussianMixture(cells[0], cells[1] ** 2, own)._continuous_moments())
                continue
            batches = chunks(self.n_rows, _ROUNDED // len(mean))
            each = [rounded_moments(cells[0][:, rows], cells[1][:, rows], own) for rows in batches]
            out.append(tuple(np.concatenate(each, axis=2)))
        return tuple(np.concatenate(out, axis=3))

    def _continuous_moments(self) -> tuple[Array, Array]:
        inverse = partial(self.scale.inverse, exact=False)
        deviation, median = self._deviation, inverse(self.mean)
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
            offsets = inverse(self.mean + nodes[some, None, None, None] * deviation)
            offsets -= median
            offsets /= unit
            first += np.einsum("j,j...->...", weights[some], offsets)
            second += np.einsum("j,j...,j...->...", weights[some], offsets, offsets)
        return median + unit * first, unit * np.sqrt(np.maximum(second - first**2, 0))

    def quantiles(self, levels: Array) -> Array:
        scores = ndtri(levels)[:, None, None]
        if len(self.mean) == 1:
            found = self.rough_quantiles(scores)
        elif len(self.scale.shift) == 1:  # one warp for all: solve on its scale, then unwarp
            found = self.scale.inverse(replace(self, scale=_IDENTITY)._solve(scores), exact=False)
        else:
            found = np.concatenate([self._solve(scores[some]) for some in chunks(len(scores), 4)])
        return self.scale.rounded(found)

    def rough_quantiles(self, scores: Array) -> Array:
        """Return the quantiles of one Gaussian with the mixture's moments, as a first guess.

        The moments are matched on the warped scale if all the components share a warp.
        """
        if len(self.scale.shift) > 1:
            centre, spread = total_moments(*self._continuous_moments(), self.weights)
            return centre + scores * spread
        centre, spread = total_moments(self.mean, self._deviation, self.weights)
        return self.scale.inverse(centre + scores * spread, exact=False)

    def bracket(self, scores: Array) -> Array:
        """Return values (2, n, p) below and above the quantiles at all these normal scores."""
        ends = (self.mean + score * self._deviation for score in (scores.min(), scores.max()))
        low, high = (self.scale.inverse(end, exact=False) for end in ends)
        return np.array([low.min(axis=0), high.max(axis=0)])

    def _solve(self, scores: Array) -> Array:
        low, high = self.bracket(scores)
        return solve_quantiles(self.distribution, scores, low, high, self.rough_quantiles(scores))

    @cached_property
    def _cells(self) -> tuple[Array, Array, Array]:
        weights = np.full((1, len(self.mean)), 1 / len(self.mean))
        if self.weights is not None:
            weights = _by_cell(np.broadcast_to(self.weights, self.mean.shape)).copy()
        inverse_deviations = np.broadcast_to(1 / self._deviation, self.mean.shape)
        return _by_cell(self.mean), _by_cell(inverse_deviations).copy(), weights

    def distribution(self, y: Array) -> tuple[Array, Array]:
        """Return the distribution function and the density at points (m, n, p)."""
        z, slopes = map(_by_cell, self.scale.forward(y[:, None]))
        below, density = mixed_normal(z, slopes, *self._cells)
        return below.reshape(y.shape), density.reshape(y.shape)

    def unwarp_correlation(self, correlation: Array, paired: str) -> Array:
        """Turn correlations on the warped scale into those in the units of y.

        This is Mehler's series for one Gaussian with the mixture's moments. `paired` is the einsum
        that forms all pairs from two arrays (n, p).
        """
        if self.scale.is_linear:
            return correlation
        mean, deviation = GaussianMixture(self.mean, self.variance, _IDENTITY).moments()
        latents = mean + hermite_rule(1)[0][0, :, None, None, None] * deviation
        y = self.scale.rounded(self.scale.inverse(latents, exact=False))
        (terms,), _ = hermite_terms(y.mean(axis=1), 1)
        return mehler_series(terms / (np.linalg.norm(terms, axis=0) + TINY), correlation, paired)


@dataclass(frozen=True, eq=False)
class ExpectedMixture(GaussianMixture):
    """The noise-free distribution of a rounded output: that of E[y | latents].

    Its mean is taken from the `observed` distribution, so that the two agree exactly.
    """

    observed: Mixture | None = None

    def moments(self) -> tuple[Array, Array]:
        return self.expectation(), super().moments()[1]

    def expectation(self) -> Array:
        assert self.observed
        return self.observed.expectation()
