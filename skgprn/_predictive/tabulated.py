"""The predictive distribution of y under a likelihood that does not just add noise.

The link's value f is a mixture of Gaussians (n, J). The density of y is that mixture convolved with
the likelihood, and quantiles are read from its table over the values that y can take.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from skgprn._jit import jit
from skgprn._predictive.mixtures import Mixture, total_moments
from skgprn._quadrature import support
from skgprn._runtime import Array
from skgprn.likelihoods import Likelihood, Values, _Counts

# The shares of the probability below each stratum's upper edge: fine in the tails.
_EDGES = np.append(ndtr(np.linspace(-4.5, 4.5, 40)), 2.0)


@jit
def _pool(weights: Array, mean: Array, variance: Array, order: Array, edges: Array) -> Array:
    out = np.zeros((3, len(mean), len(edges)))
    for i in range(len(mean)):
        stratum, below, origin = 0, 0.0, mean[i, order[i, mean.shape[1] // 2]]
        for j in order[i]:
            while below + weights[j] / 2 > edges[stratum]:
                stratum += 1
            offset, below = mean[i, j] - origin, below + weights[j]
            out[0, i, stratum] += weights[j]
            out[1, i, stratum] += weights[j] * offset
            out[2, i, stratum] += weights[j] * (variance[i, j] + offset * offset)
        for s in range(len(edges)):
            centre = out[1, i, s] / max(out[0, i, s], 1e-300)
            out[2, i, s] = max(out[2, i, s] / max(out[0, i, s], 1e-300) - centre * centre, 0.0)
            out[1, i, s] = origin + centre
    return out


def pooled(weights: Array, mean: Array, variance: Array) -> Array:
    """Merge Gaussians (n, J) of like mean; return the strata's weights, means and variances.

    A quantile takes many costly sums over the components, and those of like mean act as one.
    """
    mean, variance = (np.array(a, order="C") for a in np.broadcast_arrays(mean, variance))
    return _pool(weights, mean, variance, np.argsort(mean), _EDGES)


@dataclass(frozen=True, eq=False)
class TabulatedMixture(Mixture):
    """`weights` and the likelihood's `values` are (J,), or have a row axis too."""

    likelihood: Likelihood
    weights: Array
    mean: Array
    variance: Array
    values: Values

    @property
    def n_rows(self) -> int:
        return len(self.mean)

    def moments(self) -> tuple[Array, Array]:
        if isinstance(self.likelihood, _Counts):
            variance, weights = np.minimum(self.variance, 100.0), np.atleast_2d(self.weights)
            means = np.exp(np.clip(self.mean + variance / 2, -300, 200))
            excess = np.expm1(variance) + np.exp(variance) * self.likelihood._dispersion(
                self.values
            )
            deviations = np.sqrt(means) * np.sqrt(1 + means * excess)
        else:
            y, weights, rise = self._table()
            width, step = np.diff(y, prepend=y[:, :1]), support.is_whole(y)
            means = y - (width - step).clip(0) * (0.5 - rise.clip(-3, 3) / 12)
            deviations = np.sqrt((width**2 - step).clip(0) / 12)
        mean, deviation = total_moments(means.T, deviations.T, weights.T)
        return mean[:, None], deviation[:, None]

    def _table(self) -> tuple[Array, Array, Array]:
        """Return values (n, m) of y, the mass of the interval up to each, and its log rise."""
        if self.mean.shape[1] > 2 * len(_EDGES):
            # The harmonic mean of a negative binomial's size keeps the variance.
            typical = {name: 1 / (self.weights @ (1 / own)) for name, own in self.values.items()}
            weights, mean, variance = pooled(self.weights, self.mean, self.variance)
            return replace(
                self, weights=weights, mean=mean, variance=variance, values=typical
            )._table()
        weights = np.broadcast_to(self.weights, self.mean.shape)
        y = self.likelihood._support(weights, self.mean, self.variance, self.values)
        fresh = np.diff(y, prepend=np.nan) != 0
        rows = np.nonzero(fresh)[0]
        log_z = self.likelihood._convolve(
            y[fresh, None], self.mean[rows], self.variance[rows], self.values
        ).log_z
        density = np.einsum("mj,mj->m", np.exp(log_z), weights[rows]) + 1e-300
        return y, *support.masses(y, np.log(density)[fresh.cumsum().reshape(y.shape) - 1])

    def quantiles(self, levels: Array) -> Array:
        y, mass, rise = self._table()
        below, rows = mass.cumsum(axis=1), np.arange(len(y))
        interval = (below[:, :-1] < levels[:, None, None]).sum(axis=2)
        high, low, rise = y[rows, interval], y[rows, (interval - 1).clip(0)], rise[rows, interval]
        above = ((below[rows, interval] - levels[:, None]) / (mass[rows, interval] + 1e-300)).clip(
            0, 1
        )
        rise = np.where(np.abs(rise) < 1e-9, 1e-9, rise.clip(-30, 30))
        quantiles = high + (high - low) * np.log1p(above * np.expm1(-rise)) / rise
        return (
            np.where(support.is_whole(y).T, np.ceil(quantiles - 1e-9), quantiles)[:, :, None] + 0.0
        )
