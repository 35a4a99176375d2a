"""Reduce a mixture of many Gaussians to a few, by merging those of similar mean.

The components are sorted by their means, and cut into strata of fixed probability. Each stratum
becomes one Gaussian with its weight, mean and variance. This saves time, as a quantile takes many
sums over the components.
"""

import numpy as np
from scipy.special import ndtr

from skgprn._arrays import Array
from skgprn._jit import jit

N_STRATA = 41
# The cumulative probability at the upper edge of each stratum; strata are narrow in the tails.
_EDGES = np.append(ndtr(np.linspace(-4.5, 4.5, N_STRATA - 1)), 2.0)


@jit
def _merge(weights: Array, mean: Array, variance: Array, order: Array) -> Array:
    out = np.zeros((3, len(mean), N_STRATA))
    for i in range(len(mean)):
        stratum, below, origin = 0, 0.0, mean[i, order[i, mean.shape[1] // 2]]
        for j in order[i]:
            while below + weights[i, j] / 2 > _EDGES[stratum]:
                stratum += 1
            offset, below = mean[i, j] - origin, below + weights[i, j]
            out[0, i, stratum] += weights[i, j]
            out[1, i, stratum] += weights[i, j] * offset
            out[2, i, stratum] += weights[i, j] * (variance[i, j] + offset * offset)
        for s in range(N_STRATA):
            centre = out[1, i, s] / max(out[0, i, s], 1e-300)
            out[2, i, s] = max(out[2, i, s] / max(out[0, i, s], 1e-300) - centre * centre, 0.0)
            out[1, i, s] = origin + centre
    return out


def merged(weights: Array, mean: Array, variance: Array) -> Array:
    """Return the strata's weights, means and variances (3, n, strata), for Gaussians (n, J)."""
    weights, mean, variance = (a.copy() for a in np.broadcast_arrays(weights, mean, variance))
    return _merge(weights, mean, variance, np.argsort(mean))
