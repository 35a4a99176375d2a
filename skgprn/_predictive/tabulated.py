"""The predictive distribution of y under a likelihood that does not just add noise.

The link's value f is a mixture of Gaussians (n, J). The density of y is that mixture convolved with
the likelihood. It is tabulated over the values that y can take, and quantiles are read from the
table. A row whose table does not sum to one falls back on Monte Carlo draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from skgprn._inputs.rows import group_rows
from skgprn._jit import jit
from skgprn._predictive.mixtures import Mixture, total_moments
from skgprn._quadrature import support
from skgprn._runtime import Array
from skgprn.likelihoods import Likelihood, Values, _Counts

# The cumulative probability at the upper edge of each stratum; strata are narrow in the tails.
_EDGES = np.append(ndtr(np.linspace(-4.5, 4.5, 40)), 2.0)
_LOST = 0.01  # the most by which a table's total probability may differ from one
_N_DRAWS = 2**15  # in place of a table; their mean errs by half a percent of a deviation


@jit
def _pool(weights: Array, mean: Array, variance: Array, order: Array, edges: Array) -> Array:
    out = np.zeros((3, len(mean), len(edges)))
    for i in range(len(mean)):
        stratum, below, origin = 0, 0.0, mean[i, order[i, mean.shape[1] // 2]]
        for j in order[i]:
            while below + weights[i, j] / 2 > edges[stratum]:
                stratum += 1
            offset, below = mean[i, j] - origin, below + weights[i, j]
            out[0, i, stratum] += weights[i, j]
            out[1, i, stratum] += weights[i, j] * offset
            out[2, i, stratum] += weights[i, j] * (variance[i, j] + offset * offset)
        for s in range(len(edges)):
            centre = out[1, i, s] / max(out[0, i, s], 1e-300)
            out[2, i, s] = max(out[2, i, s] / max(out[0, i, s], 1e-300) - centre * centre, 0.0)
            out[1, i, s] = origin + centre
    return out


def pooled(weights: Array, mean: Array, variance: Array) -> Array:
    """Merge Gaussians (n, J) of similar mean into strata; return their weights, means, variances.

    This saves time, as a quantile takes many sums over the components.
    """
    arrays = np.broadcast_arrays(weights, mean, variance)
    weights, mean, variance = (np.array(array, order="C") for array in arrays)
    return _pool(weights, mean, variance, np.argsort(mean), _EDGES)


def _joined(batches: list[Array]) -> Array:
    """Join the rows of batches (·, n, J), padding the narrower with components of no weight."""
    width = max(batch.shape[2] for batch in batches)
    padded = [np.pad(b, [(0, 0), (0, 0), (0, width - b.shape[2])], "edge") for b in batches]
    for batch, wide in zip(batches, padded, strict=True):
        wide[0, :, batch.shape[2] :] = 0.0
    return np.hstack(padded)


class _Table(NamedTuple):
    """Values (n, m) of y, with the mass of the interval that ends at each.

    `rise` is the change of the log density across that interval. `redrawn` yields each row whose
    table does not sum to one, with sorted draws of its y.
    """

    y: Array
    mass: Array
    rise: Array
    redrawn: Iterator[tuple[int, Array]]


@dataclass(frozen=True, eq=False)
class TabulatedMixture(Mixture):
    """The likelihood mixed over Gaussians f (n, J).

    `weights` and the likelihood's parameters, `values`, are (J,) or (n, J).
    """

    likelihood: Likelihood
    weights: Array
    mean: Array
    variance: Array
    values: Values

    @classmethod
    def of_rivals(
        cls, rivals: list[list["TabulatedMixture"]], weights: Array
    ) -> "TabulatedMixture":
        """Join the rivals' batches of rows into one mixture; `weights` are (rivals, n)."""
        joined = [_joined([np.array(b._columns()) for b in batches]) for batches in rivals]
        for own, weight in zip(joined, weights, strict=True):
            own[0] *= weight[:, None]
        first, (shares, mean, variance, *values) = rivals[0][0], np.concatenate(joined, axis=2)
        named = dict(zip(first.values, values, strict=True))
        return cls(first.likelihood, shares, mean, variance, named)

    def _columns(self) -> tuple[Array, ...]:
        """Return the weights, the means, the variances and each of the values, all (n, J)."""
        return np.broadcast_arrays(self.weights, self.mean, self.variance, *self.values.values())

    @property
    def n_rows(self) -> int:
        return len(self.mean)

    def moments(self) -> tuple[Array, Array]:
        if isinstance(self.likelihood, _Counts):  # in closed form, as the rate is log-normal
            variance = self.variance.clip(max=100)
            dispersion = self.likelihood._dispersion(self.values)
            means = np.exp(np.clip(self.mean + variance / 2, -300, 200))
            excess = np.expm1(variance) + np.exp(variance) * dispersion
            deviations = np.sqrt(means) * np.sqrt(1 + means * excess)
            mean, deviation = total_moments(means.T, deviations.T, np.atleast_2d(self.weights).T)
            return mean[:, None], deviation[:, None]
        y, mass, rise, redrawn = self._table()
        width, step = np.diff(y, prepend=y[:, :1]), support.is_whole(y)
        means = y - (width - step).clip(0) * (0.5 - rise.clip(-3, 3) / 12)
        deviations = np.sqrt((width**2 - step).clip(0) / 12)
        mean, deviation = total_moments(means.T, deviations.T, mass.T)
        for row, draws in redrawn:
            mean[row], deviation[row] = draws.mean(), draws.std()
        return mean[:, None], deviation[:, None]

    def quantiles(self, levels: Array) -> Array:
        columns, out = np.array(self._columns()), np.empty((len(levels), self.n_rows, 1))
        # Components of no weight only pad a row, and must not change how it is tabulated.
        used = columns[0] > 0
        for rows in group_rows(used.sum(axis=1)):
            weights, mean, variance, *values = columns[:, rows][:, used[rows]].reshape(
                len(columns), len(rows), -1
            )
            named = dict(zip(self.values, values, strict=True))
            own = TabulatedMixture(self.likelihood, weights, mean, variance, named)
            out[:, rows] = own._quantiles(levels)
        return out

    def _quantiles(self, levels: Array) -> Array:
        y, mass, rise, redrawn = self._table()
        below, rows = mass.cumsum(axis=1), np.arange(len(y))
        interval = (below[:, :-1] < levels[:, None, None]).sum(axis=2)
        high, low, rise = y[rows, interval], y[rows, (interval - 1).clip(0)], rise[rows, interval]
        above = (below[rows, interval] - levels[:, None]) / (mass[rows, interval] + 1e-300)
        rise = np.where(np.abs(rise) < 1e-9, 1e-9, rise.clip(-30, 30))
        quantiles = high + (high - low) * np.log1p(above.clip(0, 1) * np.expm1(-rise)) / rise
        quantiles = np.where(support.is_whole(y).T, np.ceil(quantiles - 1e-9), quantiles)
        for row, draws in redrawn:
            quantiles[:, row] = draws[(levels * len(draws)).astype(int)]
        return quantiles[:, :, None] + 0.0  # the sum turns -0.0 into 0.0

    def _table(self) -> _Table:
        likelihood, (weights, mean, variance, *columns) = self.likelihood, self._columns()
        if mean.shape[1] > 2 * len(_EDGES):
            # The harmonic mean of a negative binomial's size keeps the variance.
            columns = [1 / (weights / each).sum(axis=1, keepdims=True) for each in columns]
            weights, mean, variance = pooled(weights, mean, variance)

        def values(rows: Any) -> Values:
            return {name: each[rows] for name, each in zip(self.values, columns, strict=True)}

        mixtures = np.stack([weights, mean, variance], axis=1)
        y = likelihood._support(mixtures, values(slice(None)))
        fresh = np.diff(y, prepend=np.nan) != 0
        rows = np.nonzero(fresh)[0]
        with np.errstate(invalid="ignore"):  # at a pole
            gaussians = mean[rows], variance[rows]
            log_z = likelihood._convolve(y[fresh, None], *gaussians, values(rows)).log_z
        density = np.einsum("mj,mj->m", np.exp(np.fmin(log_z, 600)), weights[rows]) + 1e-300
        mass, rise, log_total = support.masses(
            y, np.log(density)[fresh.cumsum().reshape(y.shape) - 1]
        )
        redrawn = (
            (row, support.draws(likelihood._sample, values(row), mixtures[row], _N_DRAWS))
            for row in np.flatnonzero(np.abs(log_total) > _LOST).tolist()
        )
        return _Table(y, mass, rise, redrawn)
