"""A likelihood and a link as a user would write them, outside the package."""

import numpy as np
from scipy import stats

from skgprn.likelihoods import Likelihood
from skgprn.links import Link


class Bernoulli(Likelihood):
    def log_density(self, y, f):
        return y * f - np.logaddexp(0, f)

    def sample(self, f, rng):
        return rng.logistic(f) > 0


class Gamma(Likelihood):
    learned = {"shape": 2.0}

    def log_density(self, y, f, shape):
        return stats.gamma.logpdf(y * np.exp(-f) * shape, shape) + np.log(shape) - f

    def sample(self, f, rng, shape):
        return rng.gamma(shape, np.exp(f) / shape)


class Laplace(Likelihood):
    learned = {"scale": 1.0}

    def log_density(self, y, f, scale):
        return -np.abs(y - f) / scale - np.log(2 * scale)

    def sample(self, f, rng, scale):
        return rng.laplace(f, scale)


class Saturating(Link):
    def __call__(self, a, b):
        return a + np.tanh(b)
