"""Densities, quantiles, moments, covariances and draws describe one distribution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import cumulative_trapezoid

from skgprn import GPRNRegressor, LatentGPRegressor
from skgprn._predictive import base
from skgprn._predictive.base import Detail, Request
from skgprn._predictive.rivals import Rivals
from skgprn.kernels import RBF, Constant, Matern
from skgprn.likelihoods import StudentT
from tests.models import MAKERS, related_outputs, short_chains, sine
from tests.own_parts import Gamma

pytestmark = short_chains
NEW, LEVELS, N_DRAWS = np.array([[0.3], [0.33], [1.08]]), np.array([0.05, 0.5, 0.9]), 20_000
ONE_NETWORK = {"node_kernel": RBF(), "weight_kernel": Constant(), "private_kernel": None}
CONTINUOUS = [
    (name, {"warp": warp}) for name in ("gp", "gprn") for warp in (None, "log", "boxcox", "tanh")
]
CONTINUOUS += [
    ("gprn", {"weight_kernel": RBF(), "warp": "log"}),
    ("gprn_mcmc", {"weight_kernel": RBF(), "warp": None}),
    ("gp_mcmc", {"warp": "tanh"}),
    ("log_sum_exp", {}),
    ("log_sum_exp", {"scale": -0.5, "n_components": 3}),
]


def assert_draws_agree(model, noise):
    draws = model.sample_y(NEW, N_DRAWS, 0, noise=noise)
    mean, covariance = model.predict(NEW, return_cov=True, noise=noise)
    std = model.predict(NEW, return_std=True, noise=noise)[1]
    assert_allclose(covariance.diagonal(), std**2)
    assert_allclose((draws.mean(axis=1) - mean) / std, 0, atol=0.04)
    assert_allclose(draws.std(axis=1), std, rtol=0.08)
    assert_allclose(np.corrcoef(draws), covariance / np.outer(std, std), atol=0.06)
    quantiles = model.predict_quantiles(NEW, LEVELS, noise=noise)[:, :, None]
    assert ((draws[:, None] <= quantiles).mean(axis=2) > LEVELS - 0.025).all()
    assert ((draws[:, None] < quantiles).mean(axis=2) < LEVELS + 0.025).all()


@pytest.mark.parametrize(("name", "options"), CONTINUOUS, ids=str)
def test_measurements(name, options):
    X, y = sine(noise=0.25)
    model = MAKERS[name](**options).fit(X, np.exp(y / 2))
    for row in NEW[[0, 2], None]:
        ends = model.predict_quantiles(row, [1e-7, 1 - 1e-7])[0]
        grid = np.sinh(np.linspace(*np.arcsinh(5 * ends), 600)) / 5
        density = np.exp(model.log_density(np.repeat(row, len(grid), axis=0), grid))
        cumulative = cumulative_trapezoid(density, grid, initial=0)
        mean, std = np.ravel(model.predict(row, return_std=True))
        assert_allclose(cumulative[-1], 1, atol=2e-3)
        assert_allclose(
            np.interp(model.predict_quantiles(row, LEVELS)[0], grid, cumulative), LEVELS, atol=2e-3
        )
        assert_allclose(np.trapezoid(grid * density, grid), mean, rtol=5e-3)
        assert_allclose(np.trapezoid((grid - mean) ** 2 * density, grid) ** 0.5, std, rtol=2e-2)
    assert_draws_agree(model, noise=True)
    assert_draws_agree(model, noise=False)


@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
def test_counts(likelihood):
    X, y = sine()
    model = MAKERS["log_sum_exp"](likelihood=likelihood).fit(
        X, np.random.default_rng(0).poisson(12 * np.exp(y))
    )
    # Further out, the density is that of a row that is an event by itself.
    counts = np.arange(model.predict_quantiles(NEW[:1], [1 - 1e-6]).item())
    mass = np.exp(model.log_density(np.repeat(NEW[:1], len(counts), axis=0), counts))
    mean, std = np.ravel(model.predict(NEW[:1], return_std=True))
    assert_allclose(
        [mass.sum(), mass @ counts, mass @ (counts - mean) ** 2], [1, mean, std**2], rtol=2e-2
    )
    assert_allclose(
        model.predict_quantiles(NEW[:1], LEVELS)[0], np.searchsorted(mass.cumsum(), LEVELS)
    )
    assert_allclose(model.predict_components(NEW).sum(axis=1), model.predict(NEW))
    assert_draws_agree(model, noise=True)


def test_a_users_likelihood():
    X, y = sine(25)
    y = np.random.default_rng(0).gamma(10, 50 * np.exp(y))
    assert_draws_agree(LatentGPRegressor(likelihood=Gamma()).fit(X, y), noise=True)


def assert_variances_agree(model, new):
    variances = model.sample_y(new, N_DRAWS, 0).var(axis=2)
    covariance = model.predict(new, return_cov=True)[1]
    assert_allclose(model.predict(new, return_std=True)[1] ** 2, variances, rtol=0.08)
    assert_allclose(np.einsum("iip->ip", covariance), variances, rtol=0.08)
    assert_allclose(np.einsum("ipp->ip", model.output_covariance(new)), variances, rtol=0.08)


def test_doubt_about_a_weight_where_its_node_is_well_known():
    rng, X = np.random.default_rng(0), np.linspace(0, 10, 120)[:, None]
    Y = rng.normal(np.sin(3 * X) * np.hstack([np.cos(X), X**0, -(X**0)]), 0.05)
    Y[40:85, 0] = np.nan
    model = GPRNRegressor(1, weight_kernel=Matern(2.0, fixed="length_scale"), private_kernel=None)
    assert_variances_agree(model.fit(X, Y), np.array([[4.7], [5.7]]))


def test_correlations_of_warped_outputs_with_heavy_tails():
    X, Y = related_outputs(40)
    model = GPRNRegressor(1, likelihood=StudentT(8), warp="boxcox", **ONE_NETWORK)
    draws = model.fit(X, np.exp(Y / 3) + 1).sample_y(X[:2] + 0.1, N_DRAWS, 0)
    assert_allclose(model.output_correlation(X[:2] + 0.1), [*map(np.corrcoef, draws)], atol=0.03)


def test_rival_networks_of_a_count_and_a_measurement():
    """The rivals differ in their noise too, and are asked for two rows at a time."""
    X, Y = related_outputs(30)
    Y = np.column_stack([np.round(6 * np.exp(Y[:, 0])), Y[:, 1]])
    members = [
        GPRNRegressor(1, likelihood=["poisson", noise], **ONE_NETWORK).fit(X, y)._groups[0][1]
        for noise, y in [("gaussian", Y), ("student_t", Y * [2, 1] + [0, 1])]
    ]
    rivals = Rivals([member.most_probable for member in members], np.array([0.3, 0.7]))
    batches = rivals.mixtures(Request(X[:5], True, None, Detail.SHAPE), 2)
    quantiles = np.hstack([batch.quantiles(LEVELS) for batch in batches])[:, None]
    draws = rivals.sample(X[:5], N_DRAWS, np.random.default_rng(0), True)
    assert ((draws <= quantiles).mean(axis=1).T > LEVELS - 0.015).all()
    assert ((draws < quantiles).mean(axis=1).T < LEVELS + 0.015).all()


def test_small_batches_change_no_answer(monkeypatch):
    X, y = sine(30)
    model = MAKERS["gp"]().fit(X, np.exp(y))
    predictor = model._groups[0][1]
    monkeypatch.setattr(base, "_MAX_ROWS", 7)
    batches = [*predictor.mixtures(Request(X, True, None, Detail.SHAPE), 3)]
    assert isinstance(predictor, Rivals) and len(batches) == 10
    quantiles = np.hstack([batch.quantiles(LEVELS) for batch in batches])
    assert_allclose(quantiles[:, :, 0].T, model.predict_quantiles(X, LEVELS))
