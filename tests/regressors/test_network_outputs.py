"""Outputs of mixed kinds, and the uncertainty of the weights."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GPRNRegressor
from skgprn.kernels import Constant
from skgprn.likelihoods import Likelihood
from tests.models import SHORT, short_chains

NEW = np.full((3, 1), 0.5)
CAUSES = np.array([-1.0, 0.0, 1.5])
GIVEN = np.column_stack([CAUSES, np.full((3, 2), np.nan)])


class Probit(Likelihood):
    def log_density(self, y, f):
        return stats.norm.logcdf((2 * y - 1) * f)

    def sample(self, f, rng):
        return rng.normal(f) > 0


@pytest.fixture(scope="module", params=["auto", {"count": "poisson", "flag": Probit()}], ids=str)
def mixed(request):
    rng = np.random.default_rng(0)
    X, cause = rng.uniform(size=(250, 1)), rng.normal(size=250)
    count, flag = rng.poisson(np.exp(1 + 0.7 * cause)), rng.normal(1.5 * cause) > 0.5
    Y = pd.DataFrame({"cause": cause, "count": count, "flag": flag}, dtype=float)
    Y = Y.mask(rng.random(Y.shape) < 0.1)
    return GPRNRegressor(likelihood=request.param, weight_kernel=Constant()).fit(X, Y)


def test_a_measurement_informs_a_count_and_a_flag(mixed):
    means = mixed.predict(NEW, given=GIVEN)
    assert_allclose(means[:, 1], np.exp(1 + 0.7 * CAUSES), rtol=0.2)
    assert_allclose(means[:, 2], stats.norm.cdf(1.5 * CAUSES - 0.5), atol=0.08)
    assert_allclose(mixed.predict(NEW, given=GIVEN, noise=False)[:, 0], 0, atol=0.3)


def test_a_count_and_a_flag_inform_a_measurement(mixed):
    grid = np.linspace(-6, 6, 601)
    for count, flag in (0, 0), (9, 1):
        posterior = stats.norm.pdf(grid) * stats.poisson.pmf(count, np.exp(1 + 0.7 * grid))
        posterior *= stats.norm.cdf((2 * flag - 1) * (1.5 * grid - 0.5))
        found = mixed.predict(NEW[:1], given=[[np.nan, count, flag]])[0, 0]
        assert_allclose(found, np.average(grid, weights=posterior), atol=0.25)


def test_probabilities_means_quantiles_and_draws_agree(mixed):
    counts = np.column_stack([np.full(80, np.nan), np.arange(80), np.full(80, np.nan)])
    mass = np.exp(mixed.log_density(NEW[[0] * 80], counts))
    mean = mixed.predict(NEW[:1])[0]
    assert_allclose([mass.sum(), mass @ counts[:, 1]], [1, mean[1]], rtol=0.01)
    assert_allclose(mixed.predict(NEW[:1], noise=False)[0, 1], mean[1], rtol=0.03)
    assert mixed.predict_quantiles(NEW[:1], [0.8])[0, 1, 0] == np.searchsorted(mass.cumsum(), 0.8)
    draws = mixed.sample_y(NEW[:1], 20_000, 0)[0]
    assert (draws[1:] == draws[1:].round()).all() and set(draws[2]) == {0, 1}
    assert_allclose(draws.mean(axis=1), mean, atol=0.08)


def test_mixed_outputs_are_stored_and_take_more_rows(mixed):
    loaded = pickle.loads(pickle.dumps(mixed))
    assert_allclose(loaded.predict(NEW, True, given=GIVEN), mixed.predict(NEW, True, given=GIVEN))
    loaded.partial_fit(NEW[:2], [[0.1, 3, 0], [np.nan, 2, 1]])
    assert_allclose(loaded.predict(NEW), mixed.predict(NEW), atol=0.1)


def test_a_rarely_measured_output_has_the_intervals_of_least_squares():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(3):
        X, cheap = rng.uniform(size=(60, 1)), rng.normal(size=60)
        costly = cheap[:10] + rng.normal(0, 0.3, 10)
        Y = np.column_stack([cheap, np.append(costly, np.full(50, np.nan))])
        model = GPRNRegressor(warp=None, weight_kernel=Constant()).fit(X, Y)
        design = np.column_stack([np.ones(10), cheap[:10]])
        leverage = np.linalg.inv(design.T @ design).trace()  # on average over standard normals
        variance = np.linalg.lstsq(design, costly)[1][0] / (10 - 4) * (1 + leverage)
        ratios.append(model.predict(X[10:], True, given=Y[10:])[1][:, 1].mean() / variance**0.5)
    assert 0.9 < np.mean(ratios) < 1.4


def test_a_dip_in_all_the_outputs_is_shared_and_not_a_wild_value_in_each():
    rng, X = np.random.default_rng(0), np.arange(150.0)[:, None]
    level = np.sin(X / 15) - 3 * (X % 11 == 5) * rng.uniform(0.6, 1.4, X.shape)
    Y = rng.normal(level * [1, 2, 0.5], 0.1)
    Y[[27, 93], 0] = np.nan
    filled = GPRNRegressor().fit(X, Y).predict(X, given=Y)
    assert_allclose(filled[[27, 93], 0], level[[27, 93], 0], atol=0.3)


@short_chains
def test_the_chains_keep_the_volatility_and_free_the_warp():
    rng, X = np.random.default_rng(0), np.arange(150.0)[:, None]
    shocks = np.exp(np.sin(X / 12)) * rng.normal(rng.normal(size=(150, 1)), 0.5, (150, 2))
    Y = shocks + [30, 0]
    model = GPRNRegressor(warp=["boxcox", None], inference="mcmc", **SHORT).fit(X, Y)
    sizes = np.log(model.output_covariance(X)[:, 1, 1])
    assert np.corrcoef(sizes, np.sin(X[:, 0] / 12))[0, 1] > 0.8
    assert model.draws_["warp"].std() > 0


def test_a_flag_that_an_input_decides_stays_sharp_beside_related_outputs():
    rng = np.random.default_rng(2)
    flag = rng.integers(0, 2, 120)
    X, shared = np.column_stack([flag, rng.normal(size=120)]), rng.normal(size=(120, 1))
    Y = np.column_stack([flag, shared + rng.normal(0, 0.3, (120, 2))])
    assert_allclose(GPRNRegressor().fit(X, Y).predict(X)[:, 0], flag, atol=0.06)


def test_a_network_on_a_panel_is_stored_whole():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"t": rng.uniform(0, 10, 120), "site": rng.choice(list("abc"), 120)})
    Y = np.sin(X[["t"]].to_numpy() * [0.1, 1, 3]) + rng.normal(0, 0.2, (120, 3)) @ np.tri(3)
    model = GPRNRegressor().fit(X, Y)
    assert model.n_nodes_ == 3
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X), atol=1e-6)


def test_far_from_the_data_a_count_stays_near_those_seen():
    """Unlimited, the upper tail of the log rate put the mean at six times the largest count."""
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (100, 1))
    log_rate = 3 * np.sin(X[:, 0]) - 1
    Y = np.column_stack([rng.normal(log_rate, 0.05), rng.poisson(np.exp(log_rate))])
    model = GPRNRegressor(likelihood=["auto", "poisson"]).fit(X, Y)
    mean, draws = model.predict([[60.0]])[0, 1], model.sample_y([[60.0]], 20_000, 0)[0, 1]
    assert model.n_nodes_ > 0 and mean < 2 * Y[:, 1].max()
    assert_allclose(mean, draws.mean(), rtol=0.1)


def test_a_total_beside_its_parts_leaves_the_deviations_right():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    parts = rng.normal(2 * X, [1.0, 0.5])
    model = GPRNRegressor().fit(X, np.column_stack([parts, parts.sum(axis=1)]))
    assert_allclose(model.predict([[0.0, 0.0]], True)[1][0], [1, 0.5, 1.25**0.5], rtol=0.2)


def test_the_small_series_of_a_panel_are_forecast_on_their_own_scale():
    rng, sizes = np.random.default_rng(0), np.repeat([1, 30, 1e3, 3e4], 34)[:, None]
    X = pd.DataFrame({"land": np.repeat(list("abcd"), 34), "year": np.tile(np.arange(34), 4)})
    steps = 0.02 + rng.normal(0, 0.005, (4, 34, 2)).cumsum(axis=1) @ [[1, 0.8], [0, 0.6]]
    Y, past = sizes * np.exp(steps.cumsum(axis=1).reshape(-1, 2)), X["year"] < 30
    model = GPRNRegressor().fit(X[past], Y[past])
    low, high = model.predict_quantiles(X[~past], [0.05, 0.95]).transpose(2, 0, 1) / Y[~past]
    assert low.min() > 0.8 and high.max() < 1.25
