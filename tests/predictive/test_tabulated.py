"""Tabulated functions, and the mixtures' quantiles that rest on them, against plain formulas."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import nbinom, norm, poisson

from skgprn._model.outputs import Outputs, Scale
from skgprn._parameters import Parameters
from skgprn._predictive.mixtures import IDENTITY, ONE, GaussianMixture
from skgprn._predictive.tabulated import TabulatedMixture
from skgprn.likelihoods import NegativeBinomial, Poisson, Support
from skgprn.warps import Tanh

quick = settings(max_examples=25, deadline=None, derandomize=True)
seeds = st.integers(0, 10**6)
LEVELS = np.array([0.5, 1e-9, 0.03, 0.9, 0.9, 1 - 1e-6])


@quick
@given(seeds, st.floats(-3, 3), st.booleans())
def test_quantiles_of_gaussian_mixtures(seed, log_apart, weighted):
    rng = np.random.default_rng(seed)
    mean, std = 10**log_apart * rng.normal(size=(7, 4, 2)), rng.lognormal(size=(7, 4, 2))
    weights = rng.dirichlet(np.ones(7), 4).T[:, :, None] if weighted else np.full((7, 1, 1), 1 / 7)
    scale = Scale(np.full((1, 1, 2), 5.0), np.full((1, 1, 2), 3.0), {})
    quantiles = GaussianMixture(weights, mean, std**2, scale).quantiles(LEVELS)
    below = norm.cdf(quantiles[:, None], 5 + 3 * mean, 3 * std) * weights
    assert_allclose(norm.ppf(below.sum(axis=1)).T - norm.ppf(LEVELS), 0, atol=1e-5)


def test_components_without_variance_give_the_quantiles_of_points():
    points = np.array([0.0, 1.0, 2.0, 10.0])[:, None, None]
    mixture = GaussianMixture(np.full((4, 1, 1), 0.25), points, 0 * points, IDENTITY)
    assert_allclose(mixture.quantiles(np.array([0.3, 0.6, 0.9])).ravel(), [1, 2, 10])


@quick
@given(seeds, st.floats(-2, 3), st.sampled_from([None, 3.0]))
def test_quantiles_of_count_mixtures(seed, log_rate, size):
    means = np.log(10) * log_rate + np.random.default_rng(seed).normal(0, 0.7, (3, 6))
    likelihood, values = NegativeBinomial(), {"size": np.full((1, 1, 1), size)}
    if size is None:
        likelihood, values = Poisson(), {}
    weights, variances = np.full((6, 1, 1), 1 / 6), np.full((6, 3, 1), 0.16)
    mixture = TabulatedMixture(likelihood, weights, means.T[:, :, None], variances, values)
    levels = np.array([0.5, 0.001, 0.03, 0.9, 0.9, 0.999])
    quantiles = mixture.quantiles(levels)
    scores = norm.ppf((np.arange(1000) + 0.5) / 1000)
    rates = np.exp(means[:, :, None] + 0.4 * scores).reshape(3, -1)
    law = nbinom(size, size / (size + rates)) if size else poisson(rates)
    slack = 0.15 * levels * (1 - levels)  # large counts are tabulated at some values only
    assert (law.cdf(quantiles).mean(axis=2).T >= levels - slack).all()
    assert (law.cdf(quantiles - 1).mean(axis=2).T < levels + slack).all()
    assert_array_equal(quantiles, quantiles.round())


@pytest.mark.parametrize("n_states", [1, 3])
def test_the_tabulated_inverse_of_a_tanh_warp(n_states):
    rng, table = np.random.default_rng(0), Parameters()
    y = rng.lognormal(size=(200, 1))
    outputs = Outputs(y, 0 * y, [Tanh()], table)
    states = table.start + rng.normal(size=(n_states, len(table.start)))
    scale = Scale.stack([outputs.standardise(x).scale for x in states])
    z = rng.normal(size=(2, n_states, 500, 1)) * np.array([2, 40])[:, None, None, None]
    assert_allclose(scale.inverse(z, exact=False), scale.inverse(z), atol=1e-5)


@pytest.mark.parametrize("ceiling", [np.inf, 12.0])
def test_the_moments_of_a_rounded_gaussian_are_the_sums_over_its_levels(ceiling):
    mean, std = np.array([[0.3, 2.0, 11.0, 30.0], [0.2, 1.0, 1.5, 3.0]])[:, None, :, None]
    scale = replace(IDENTITY, supports={0: Support(step=1.0, floor=0.0, ceiling=ceiling)})
    levels = np.arange(min(ceiling, 80) + 1)
    mass = np.diff(norm.cdf(levels[:-1] + 0.5, mean[0], std[0]), prepend=0, append=1)
    centre = mass @ levels
    variance = (mass * (levels - centre[:, None]) ** 2).sum(axis=1)
    found = np.squeeze(GaussianMixture(ONE, mean, std**2, scale).moments())
    assert_allclose(found, [centre, np.sqrt(variance)], atol=5e-3)
