"""The Poisson and negative binomial distributions, by their log mean."""

import numpy as np
from scipy.special import gammaln

from skgprn._runtime import Array


def log_mass(y: Array, log_rate: Array, size: Array | None) -> Array:
    """Return the log probability of the counts; `size` None means Poisson."""
    if size is None:
        return y * log_rate - np.exp(log_rate) - gammaln(y + 1)
    odds = log_rate - np.log(size)
    normaliser = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
    return normaliser + y * odds - (y + size) * np.log1p(np.exp(odds))


def draw_counts(rate: Array, size: Array | None, rng: np.random.Generator) -> Array:
    if size is not None:
        rate = rate * rng.gamma(size, 1 / size, rate.shape)
    return rng.poisson(np.minimum(rate, 2.0**52)).astype(float)
