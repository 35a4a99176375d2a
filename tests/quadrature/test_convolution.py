"""The integrals over one row, against brute force on a fine grid."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp

from skgprn import likelihoods, links
from skgprn._quadrature.convolution import gaussian, normalised
from skgprn._quadrature.gaussian_sum import lattice, tilted_moments
from skgprn._quadrature.mehler import correlation_of, hermite_rule
from skgprn.likelihoods import StudentT
from tests.own_parts import Bernoulli, Gamma, Saturating

# Each likelihood with its values, SciPy's distribution of y given f, and values of y.
CASES = {
    "gaussian": (likelihoods.Gaussian(), {"noise": 0.3}, lambda f: stats.norm(f, 0.3), [0.2, 4.0]),
    "student_t": (
        likelihoods.StudentT(),
        {"noise": 0.3, "dof": 3.0},
        lambda f: stats.t(3.0, f, 0.3),
        [0.2, 4.0, -60.0],
    ),
    "poisson": (likelihoods.Poisson(), {}, lambda f: stats.poisson(np.exp(f)), [0, 1, 7, 40]),
    "negative_binomial": (
        likelihoods.NegativeBinomial(),
        {"size": 4.0},
        lambda f: stats.nbinom(4.0, 4 / (4 + np.exp(f))),
        [0, 2, 40],
    ),
    "gamma": (
        Gamma(),
        {"shape": 30.0},
        lambda f: stats.gamma(30, scale=np.exp(f) / 30),
        [2.0, 4.0],
    ),
    "bernoulli": (Bernoulli(), {}, lambda f: stats.bernoulli(1 / (1 + np.exp(-f))), [0, 1]),
}


def log_probability(distribution, y, side):
    discrete = hasattr(distribution.dist, "pmf")
    if side:
        return distribution.logcdf(y) if side < 0 else distribution.logsf(y - discrete)
    return distribution.logpmf(y) if discrete else distribution.logpdf(y)


@pytest.mark.parametrize("side", [0, -1, 1])
@pytest.mark.parametrize("variance", [0.01, 1.0])
@pytest.mark.parametrize("name", CASES)
def test_convolutions(name, variance, side):
    likelihood, values, distribution, ys = CASES[name]
    mean, y = 1.0, np.array(ys, float)[:, None]
    f = mean + np.sqrt(variance) * np.linspace(-30, 30, 6001)
    with np.errstate(all="ignore"):
        terms = log_probability(distribution(f), y, side) + stats.norm.logpdf(
            f, mean, variance**0.5
        )
    log_z = logsumexp(terms, axis=1)
    weights = np.exp(terms - log_z[:, None])
    centre = weights @ f
    spread = (weights * (f - centre[:, None]) ** 2).sum(axis=1)
    ours = likelihood._convolve(y, mean + 0 * y, variance + 0 * y, values, side + 0 * y)
    slack = 0.04 if side and name not in ("gaussian", "student_t") else 0.004
    assert_allclose(ours.log_z[:, 0], log_z + np.log(f[1] - f[0]), atol=slack)
    assert_allclose((mean + variance * ours.slope[:, 0] - centre) / spread**0.5, 0, atol=slack)
    assert_allclose(variance + variance**2 * ours.curvature[:, 0], spread, rtol=3 * slack)


@given(dof=st.floats(0.8, 200), score=st.floats(0, 6))
def test_student_t_as_a_scale_mixture(dof, score):
    values, y = {"noise": 2.0, "dof": dof}, np.array([[2 * score]])
    ours = likelihoods.StudentT()._convolve(y, 0 * y, 0 * y, values).log_z
    assert_allclose(ours, stats.t.logpdf(y, dof, scale=2), atol=2e-3)


@given(rate=st.floats(1, 1e9), deviations=st.floats(-4, 4))
def test_a_sharp_count_under_a_wide_cavity(rate, deviations):
    """With a flat prior on the log rate, the rate is gamma distributed."""
    y = np.array([[np.round(rate) + 40]])
    mean, variance = np.log(y) + 100 * deviations, np.full((1, 1), 1e4)
    _, slope, curvature = likelihoods.Poisson()._convolve(y, mean, variance, {})
    expected = stats.loggamma(y + deviations / 100)
    assert_allclose((mean + variance * slope - expected.mean()) / expected.std(), 0, atol=5e-3)
    assert_allclose(variance + variance**2 * curvature, expected.var(), rtol=1e-2)


@pytest.mark.parametrize("dimension", range(1, 8))
def test_lattices_keep_the_variance(dimension):
    grid = lattice(dimension)
    weights = np.exp(grid.log_weights)
    centres = grid.points[: len(weights)]
    covariance = centres.T @ (weights[:, None] * centres) + grid.spacing**2 / 3 * np.eye(dimension)
    assert_allclose(covariance, np.eye(dimension), atol=1e-9)


@pytest.mark.parametrize("y", [-0.2, 0.4, 1.5])
@pytest.mark.parametrize(
    ("link", "mean", "variance", "slack"),
    [
        (links.Sum(), [0.3, -0.2], [0.2, 0.5], 0.02),
        (links.LogSumExp(0.5), [0.0, -2.0], [0.05, 3.0], 0.03),
        (links.LogSumExp(-0.5), [0.6, 2.0], [0.5, 2.0], 0.03),
        (links.LogSumExp(0.5), [0.0, -2.0, -1.0], [0.05, 2.0, 0.5], 0.06),
        (links.Product(), [0.5, 0.0], [0.4, 0.2], 0.06),
        (Saturating(), [0.2, 0.1], [0.1, 0.6], 0.06),
        (links.Function(lambda a: a**2), [0.2], [0.5], 0.06),
    ],
    ids=repr,
)
def test_tilted_moments_of_links(link, mean, variance, slack, y):
    """Several of these rows have two modes: either latent, or either sign, may explain them."""
    mean, variance, noise = np.array([mean]), np.array([variance]), 0.2
    levels = stats.qmc.Sobol(mean.size, seed=0).random_base2(17)
    latents = stats.norm.ppf(levels, mean, np.sqrt(variance))
    weights = stats.norm.pdf(y, link(*latents.T), noise)
    centre = np.average(latents, axis=0, weights=weights)
    spread = np.average((latents - centre) ** 2, axis=0, weights=weights)

    bound = link._bind(mean.size, 0.1, 2.0)
    standard = (mean - bound.centres_) / bound.units_, variance / bound.units_**2
    z = bound._gaussian_sum(*standard, np.log([0.5 / 2.0]))
    log_z, slope, curvature = gaussian((y - 0.1) / 2 - z.mean, z.variance + (noise / 2) ** 2)
    total, shares = normalised(log_z + z.log_weights)
    shift, tilted = tilted_moments(z, standard[1], shares, slope, curvature)
    assert_allclose(total - np.log(2), np.log(weights.mean()), atol=slack)
    assert_allclose((mean + shift * bound.units_ - centre) / spread**0.5, 0, atol=slack)
    assert_allclose(tilted[0] * bound.units_**2, spread, rtol=2 * slack)


def test_mehlers_series_gives_the_lognormals_correlation():
    spread, correlation = np.array([0.8, 1.5]), np.array([[1, -0.6], [-0.6, 1]])
    values = np.exp(hermite_rule(1)[0][0][:, None] * spread)
    covariance = np.expm1(correlation * np.outer(spread, spread))
    expected = covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2))
    assert_allclose(correlation_of(values, [correlation])[0], expected, atol=1e-5)


def test_student_t_has_scipys_density_and_variance():
    y, likelihood, law = np.array([-4.0, 0.5]), StudentT(), stats.t(3.5, 0.2, 0.7)
    assert_allclose(likelihood.log_density(y, 0.2, dof=3.5, noise=0.7), law.logpdf(y))
    assert_allclose(likelihood._variance(0.7, dof=3.5), law.var())
