"""Linearising a likelihood, against a Gaussian one, whose pseudo-observations are its data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skgprn._inference.linearise import linearise
from skgprn.likelihoods import Likelihood


class Normal(Likelihood):
    def __init__(self, deviation=1.0):
        self.deviation = deviation

    def log_density(self, y, f):
        return stats.norm.logpdf(y, f, self.deviation)

    def sample(self, f, rng):
        return rng.normal(f, self.deviation)


@pytest.mark.parametrize("deviation", [0.01, 300.0])
def test_a_gaussian_likelihood_gives_its_own_values_and_noise(deviation):
    y = np.random.default_rng(0).normal(5 * deviation, deviation, (50, 1))
    found = linearise(Normal(deviation), y, np.zeros(y.shape))
    assert_allclose(found.centre, y.mean(), atol=0.01 * deviation)
    assert_allclose(found.unit, deviation, rtol=0.2)
    assert_allclose(found.values, y, atol=0.02 * deviation)
    assert_allclose(found.variances, deviation**2, rtol=0.02)
