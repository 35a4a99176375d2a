"""The predictive distribution of one output under a likelihood that does not just add noise.

The link's value f is a mixture of Gaussians. The density of y is that mixture convolved with the
likelihood. It is tabulated over the values that y can take, and quantiles are read from the table.
A row whose table does not sum to one falls back on Monte Carlo draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._inputs.rows import group_rows
from skgprn._predictive.mixtures import ONE, Mixture, total_moments
from skgprn._quadrature import support
from skgprn._quadrature.merging import N_STRATA, merged
from skgprn.likelihoods import Likelihood, Values, _Counts

_LOST = 0.01  # the most by which a table's total probability may differ from one
_N_DRAWS = 2**15  # in place of a table; their mean errs by half a percent of a deviation


@dataclass(frozen=True, eq=False)
class TabulatedMixture(Mixture):
    """The likelihood mixed over Gaussians f. These and its `values` broadcast to (J, n, 1)."""

    likelihood: Likelihood
    weights: Array
    mean: Array
    variance: Array
    values: Values

    def stacked(self, share: Any = 1.0) -> Array:
        """Return `share` times the weights, the means, the variances and each value, (·, n, J)."""
        parts = share * self.weights, self.mean, self.variance, *self.values.values()
        return np.array([part[..., 0].T for part in np.broadcast_arrays(*parts)])

    def moments(self) -> tuple[Array, Array]:
        if not isinstance(self.likelihood, _Counts):
            return _Table(self.likelihood, [*self.values], self.stacked()).moments()
        # In closed form, as each component's rate is log-normal.
        variance = self.variance.clip(max=100)
        means = np.exp(np.clip(self.mean + variance / 2, -300, 200))
        excess = np.expm1(variance) + np.exp(variance) * self.likelihood._dispersion(self.values)
        return total_moments(means, np.sqrt(means) * np.sqrt(1 + means * excess), self.weights)

    def quantiles(self, levels: Array) -> Array:
        return tabulated_quantiles([self], ONE, levels)


def tabulated_quantiles(parts: list[TabulatedMixture], weights: Array, levels: Array) -> Array:
    """Return the quantiles (levels, n, 1) of a weighted average of mixtures of one likelihood."""
    stacked = np.dstack([part.stacked(weight) for part, weight in zip(parts, weights, strict=True)])
    # Components of no weight only pad a row, and must not change how it is tabulated.
    used, out = stacked[0] > 0, np.empty((len(levels), stacked.shape[1], 1))
    for rows in group_rows(used.sum(axis=1)):
        own = stacked[:, rows][:, used[rows]].reshape(len(stacked), len(rows), -1)
        out[:, rows, 0] = _Table(parts[0].likelihood, [*parts[0].values], own).quantiles(levels)
    return out


class _Table:
    """Values `y` (n, m), with the `mass` of the interval that ends at each.

    `rise` is the change of the log density across that interval, within which the density is taken
    as exponential. `stacked` is that of a `TabulatedMixture`, and `names` are those of its values.
    """

    def __init__(self, likelihood: Likelihood, names: list[str], stacked: Array) -> None:
        gaussians, values = stacked[:3], stacked[3:]
        if stacked.shape[2] > 2 * N_STRATA:
            # The harmonic mean of a negative binomial's size keeps the variance.
            values = 1 / (stacked[0] / values).sum(axis=2, keepdims=True)
            gaussians = merged(*gaussians)
        self.likelihood, self.mixtures = likelihood, gaussians.swapaxes(0, 1)
        self.values = dict(zip(names, values, strict=True))
        self.y = y = likelihood._support(self.mixtures, self.values)
        distinct = np.diff(y, prepend=np.nan) != 0
        rows = np.nonzero(distinct)[0]
        weights, mean, variance = gaussians[:, rows]
        with np.errstate(invalid="ignore"):  # at a pole
            log_z = likelihood._convolve(y[distinct, None], mean, variance, self._at(rows)).log_z
        log_density = np.log(np.vecdot(np.exp(np.fmin(log_z, 600)), weights) + TINY)
        places = distinct.cumsum().reshape(y.shape) - 1
        self.mass, self.rise, self.log_total = support.masses(y, log_density[places])

    def _at(self, rows: Array | int) -> Values:
        return {name: each[rows] for name, each in self.values.items()}

    def _redrawn(self) -> Iterator[tuple[int, Array]]:
        """Yield each row whose table does not sum to one, with sorted draws of its y."""
        sample = self.likelihood._sample
        for row in np.flatnonzero(np.abs(self.log_total) > _LOST).tolist():
            yield row, support.draws(sample, self._at(row), self.mixtures[row], _N_DRAWS)

    def moments(self) -> tuple[Array, Array]:
        """Return the means and deviations (n, 1), from those within the intervals."""
        width, step = np.diff(self.y, prepend=self.y[:, :1]), support.is_whole(self.y)
        means = self.y - (width - step).clip(0) * (0.5 - self.rise.clip(-3, 3) / 12)
        deviations = np.sqrt((width**2 - step).clip(0) / 12)
        mean, deviation = total_moments(means.T, deviations.T, self.mass.T)
        for row, draws in self._redrawn():
            mean[row], deviation[row] = draws.mean(), draws.std()
        return mean[:, None], deviation[:, None]

    def quantiles(self, levels: Array) -> Array:
        """Return the quantiles (levels, n), by inverting the exponential within an interval."""
        below, rows = self.mass.cumsum(axis=1), np.arange(len(self.y))
        interval = (below[:, :-1] < levels[:, None, None]).sum(axis=2)
        high, mass, rise = (part[rows, interval] for part in (self.y, self.mass, self.rise))
        width = high - self.y[rows, (interval - 1).clip(0)]
        above = (below[rows, interval] - levels[:, None]) / (mass + TINY)
        rise = np.where(np.abs(rise) < 1e-9, 1e-9, rise.clip(-30, 30))
        quantiles = high + width * np.log1p(above.clip(0, 1) * np.expm1(-rise)) / rise
        quantiles = np.where(support.is_whole(self.y).T, np.ceil(quantiles - 1e-9), quantiles)
        for row, draws in self._redrawn():
            quantiles[:, row] = draws[(levels * len(draws)).astype(int)]
        return quantiles + 0.0  # the sum turns -0.0 into 0.0
