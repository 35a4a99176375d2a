"""Private GPs, and noise that is not plainly Gaussian."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad

from skgprn import GPRegressor, GPRNRegressor
from skgprn._predictive.rivals import Rivals
from skgprn.kernels import Constant, Matern, OrnsteinUhlenbeck
from skgprn.likelihoods import Contaminated, StudentT
from tests.models import related_outputs
from tests.networks import PUBLISHED, Coregionalisation, with_known_weights

HEAVY = PUBLISHED | {"likelihood": StudentT(4)}


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def one_wave(n=120):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (n, 1))
    truth = 20 + np.sin(X) * [1, -2, 0.5]
    return X, truth + rng.normal(0, 0.1, truth.shape), truth


def test_unrelated_outputs_do_as_well_as_alone():
    """There are more of them than nodes."""
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (160, 2))
    truth = np.sin(X @ rng.normal(0, 5, (2, 4)))
    Y = truth + rng.normal(0, 0.05, truth.shape)
    alone = rmse(GPRegressor().fit(X[:60], Y[:60]).predict(X[60:]) - truth[60:])
    settings = {"n_nodes": 1, "weight_kernel": Constant()}
    network = GPRNRegressor(**settings).fit(X[:60], Y[:60])
    assert rmse(network.predict(X[60:]) - truth[60:]) < 1.1 * alone
    published = GPRNRegressor(**settings, private_kernel=None).fit(X[:60], Y[:60])
    assert rmse(published.predict(X[60:]) - truth[60:]) > 3 * alone


def test_where_nothing_is_shared_the_answers_are_those_of_separate_gps():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (70, 2))
    Y = np.column_stack([np.exp(3 * X[:, 0]), np.sin(6 * X[:, 1])])
    Y = Y * rng.lognormal(0, [0.2, 0], Y.shape) + rng.normal(0, [0, 0.1], Y.shape)
    Y[11, 1] = -999
    with pytest.warns(UserWarning, match="-999 in 1 row of output 1"):
        network, separate = GPRNRegressor().fit(X, Y), GPRegressor().fit(X, Y)
    assert network.n_nodes_ == 0 and network.predict_nodes(X).shape == (70, 0)
    expected = separate.predict(X + 0.01, return_std=True)
    assert_allclose(network.predict(X + 0.01, return_std=True), expected, rtol=1e-3, atol=1e-4)
    assert_allclose(network.output_correlation(X[:1])[0], np.eye(2))


def test_a_skewed_output_does_not_keep_a_gap_from_being_filled():
    """Its own GP gains more from a logarithm than the network gains from sharing."""
    rng, X = np.random.default_rng(0), np.linspace(0, 10, 150)[:, None]
    wave = np.sin(2 * X[:, 0])
    Y = np.column_stack([wave, -2 * wave, np.cos(3 * X[:, 0])]) + rng.normal(0, 0.05, (150, 3))
    Y[:, 2], Y[60:110, 0] = np.exp(3 * Y[:, 2]), np.nan
    predicted, alone = (
        GPRNRegressor().fit(X, Y).predict(X),
        GPRegressor().fit(X, Y[:, 2]).predict(X),
    )
    assert rmse((predicted[:, 0] - wave)[60:110]) < 0.05
    assert rmse(predicted[:, 2] - alone) < 0.03 * alone.std()


def test_copied_rows_count_once():
    X, Y = related_outputs(30)
    once, twice = (
        GPRNRegressor(2, **PUBLISHED).fit(X[r], Y[r]) for r in (np.r_[:30], np.r_[:30, :12])
    )
    assert_allclose(twice.predict(X + 0.1, True), once.predict(X + 0.1, True))


def test_private_gps_beside_a_node_give_the_exact_posterior():
    rng = np.random.default_rng(0)
    X, walks = np.arange(90.0)[:, None], rng.normal(size=(90, 5)).cumsum(axis=0)
    Y = (walks[:, :1] * [1, 2, -1, 1] + 0.5 * walks[:, 1:]) * [1, 100, 1, 0.01]
    Y[30:50, 0] = np.nan
    rough = OrnsteinUhlenbeck()
    model = GPRNRegressor(1, node_kernel=rough, private_kernel=rough, weight_kernel=Constant())
    oracle = Coregionalisation(with_known_weights(model.fit(X, Y)), X, Y, np.zeros(Y.shape))
    assert None not in model.private_kernels_
    cells, seen, mean, covariance = oracle.joint(np.empty((0, 1)), np.empty(0))
    units = np.tile(np.nanstd(Y, axis=0), 90)[seen]
    prior = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)] / np.outer(units, units))
    evidence = prior.logpdf((cells - mean)[seen] / units) - np.log(units).sum()
    assert_allclose(model.elbo_, evidence, atol=0.05)
    mean, covariance = oracle.conditional(X[[40]], np.full((1, 4), np.nan))
    got = np.array(model.predict(X[[40]], return_std=True))[:, 0, 0]
    assert_allclose(got, [mean[-4], covariance[-4, -4] ** 0.5], rtol=0.02)
    signal = oracle.covariance(X[:1], noise=False)
    assert_allclose(model.output_covariance(X[:1], "signal")[0], signal, rtol=1e-6)


def test_a_censored_value_gives_the_truncated_gaussians_posterior():
    """With one such value, expectation propagation is exact."""
    (X, Y), censored = related_outputs(30), np.zeros((30, 3))
    Y[4, 1], censored[4, 1] = Y[4, 1] + 0.1, 1
    model = with_known_weights(GPRNRegressor(2, **PUBLISHED).fit(X, Y, censored=censored))
    oracle = Coregionalisation(model, X, np.where(censored, np.nan, Y), np.zeros(Y.shape))
    mean, covariance = oracle.conditional(X[[4]] + 0.02, np.full((1, 3), np.nan))
    centre, deviation = mean[13], covariance[13, 13] ** 0.5
    beyond = stats.truncnorm((Y[4, 1] - centre) / deviation, np.inf, centre, deviation)
    expected = mean[-3:] + covariance[-3:, 13] / deviation**2 * (beyond.mean() - centre)
    assert np.abs(expected - mean[-3:]).max() > 0.02
    assert_allclose(model.predict(X[[4]] + 0.02)[0], expected, atol=3e-3)

    new, y = related_outputs(1, seed=3)
    centre, deviation = model.predict(new, return_std=True, given=y * [1, np.nan, 1])
    tail = stats.norm.logcdf(y, centre, deviation + 1e-300)[0, 1]
    whole = model.log_density(new, y, censored=[[0, -1, 0]])
    assert_allclose(whole, model.log_density(new, y * [1, np.nan, 1]) + tail)


def test_other_outputs_tell_what_lies_under_a_detection_limit():
    X, Y, truth = one_wave()
    below = Y < [0, 20, 0]
    model = GPRNRegressor().fit(X, np.where(below, 20, Y), censored=-1 * below)
    assert rmse((model.predict(X) - truth)[below]) < 0.1


@pytest.mark.filterwarnings("ignore:Set aside")
@pytest.mark.parametrize("likelihood", ["auto", "student_t"])
def test_wild_values_do_no_harm(likelihood):
    X, Y, truth = one_wave()
    Y[7, 1], Y[[20, 50, 90], 0] = -999, [24, 13, 27]
    model = GPRNRegressor(likelihood=likelihood).fit(X, Y)
    assert rmse(model.predict(X) - truth) < 0.03
    assert np.isfinite(model.log_density(X, Y)).all()
    if likelihood == "auto":  # nor does one that is given
        given = truth[:1] * [1, np.nan, np.nan] + 6
        assert_allclose(model.predict(X[:1] + 1e-3, given=given)[0, 1], truth[0, 1], atol=0.1)
        assert [type(own) is Contaminated for own in model.likelihood_] == [True, False, False]
        assert_allclose(model.predict(X, given=Y * [np.nan, 1, 1])[7, 0], truth[7, 0], atol=0.1)


def test_student_t_noise_has_one_scale_for_each_row():
    X, Y = related_outputs(40)
    model = with_known_weights(GPRNRegressor(2, **HEAVY).fit(X, Y))
    new, y = related_outputs(1, seed=1)
    y, noise = y + [0.5, -0.4, 0], model.output_covariance(new, "noise")[0]
    signal, mean = model.output_covariance(new)[0] - noise, model.predict(new)[0]

    def density(precision):
        row = stats.multivariate_normal(mean, signal + noise / 2 / precision)
        return row.pdf(y[0]) * stats.gamma.pdf(precision, 2, scale=0.5)

    assert_allclose(model.log_density(new, y), np.log(quad(density, 1e-4, 20)[0]), atol=2e-3)


@pytest.fixture(scope="module")
def returns():
    rng, u = np.random.default_rng(1), np.zeros(420)
    for t in range(1, 420):
        u[t] = 0.97 * u[t - 1] + rng.normal(0, 0.25)
    shocks = rng.normal(size=(420, 1)) * [1, 0.8, 0.6] + rng.normal(0, 0.5, (420, 3))
    X, Y = np.arange(420.0)[:, None], np.exp(u / 2)[:, None] * shocks
    return GPRNRegressor(likelihood=StudentT(12)).fit(X, Y), X, u


def test_volatility_is_found_follows_a_shock_and_reverts(returns):
    model, X, u = returns
    assert 10 < model.volatility_kernel_.length_scale < 100
    assert np.corrcoef(np.log(model.output_covariance(X)[:, 0, 0]), u)[0, 1] > 0.85
    later = [[421.0], [3000.0]]
    calm, shocked = (
        pickle.loads(pickle.dumps(model)).partial_fit([[420.0]], [y]).output_covariance(later)
        for y in ([0.0, 0.0, 0.0], np.exp(u[-1] / 2) * np.array([5, 4, 3]))
    )
    assert (shocked[0] > 1.4 * calm[0]).all()
    assert_allclose(shocked[1], calm[1], rtol=0.02)


def test_draws_quantiles_and_covariances_agree_under_volatility(returns):
    model, new = returns[0], [[425.0]]
    draws = model.sample_y(new, 40_000, 0)[0]
    assert_allclose(np.cov(draws), model.output_covariance(new)[0], rtol=0.08)
    assert_allclose((draws < model.predict_quantiles(new, [0.02])[0]).mean(axis=1), 0.02, atol=3e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"private_kernel": "none"}, "private_kernel must be"),
        ({"likelihood": "poisson"}, "Output 0 has negative"),
        ({"likelihood": {"depth": "poisson"}}, "likelihood names 'depth'"),
        ({"likelihood": ["gaussian"]}, "1 likelihoods for 3"),
        ({"likelihood": StudentT(-1)}, "dof"),
        ({"private_kernel": Matern(columns="depth")}, "no column 'depth'"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        GPRNRegressor(**options).fit(*related_outputs(20))


def test_given_follows_bayes_rule_across_rivals_and_noise_scales():
    X, Y = related_outputs(40)
    model, other = (GPRNRegressor(q, **HEAVY).fit(X, Y) for q in (2, 1))
    members = [regressor._groups[0][1].most_probable for regressor in (model, other)]
    model._groups[0] = model._groups[0][0], Rivals(members, np.array([0.6, 0.4]))
    new, grid = np.full((2001, 2), 0.4), np.linspace(-30, 30, 2001)
    given = model.predict(new) * [np.nan, 1, 1] + [0, 0.9, 0.7]
    joint = np.exp(model.log_density(new, np.column_stack([grid, given[:, 1:]])))
    mean = np.average(grid, weights=joint)
    expected = mean, np.average((grid - mean) ** 2, weights=joint) ** 0.5
    got = np.array(model.predict(new[:1], return_std=True, given=given[:1]))[:, 0, 0]
    assert_allclose(got, expected, atol=5e-3)


def test_a_censored_cell_narrows_the_next_one():
    """Matching moments cell by cell comes close to the bivariate normal's orthant."""
    X, Y = related_outputs(40)
    model, new = GPRNRegressor(2, **PUBLISHED).fit(X, Y), [[1.5, 0.4]]
    mean, covariance = model.predict(new)[0], model.output_covariance(new)[0]
    y = mean + np.sqrt(covariance.diagonal()) * [-1.5, 1.0, np.nan]
    orthant = stats.multivariate_normal(mean[:2], covariance[:2, :2] * [[1, -1], [-1, 1]])
    expected = orthant.logcdf([y[0], 2 * mean[1] - y[1]])
    assert_allclose(model.log_density(new, [y], censored=[[-1, 1, 0]]), expected, atol=0.03)


@pytest.mark.parametrize(
    ("seed", "n", "noise"), [(2, 1001, 0.2), (16, 120, 0.005), (22, 120, 0.0), (23, 700, 0.0)]
)
def test_nearly_singular_sites_neither_crash_nor_pass_for_evidence(seed, n, noise):
    X, t = np.arange(float(n))[:, None] * 10.0 ** (seed % 4 - 2), np.linspace(0, 1, n)[:, None]
    truth = np.sin(t * [20, 20, 33] + seed) * [1, -2, 1] + np.sin(33 * t + seed)
    model = GPRNRegressor().fit(X, np.random.default_rng(70 + seed).normal(truth, noise))
    assert rmse(model.predict(X) - truth) < 0.5 * noise + 1e-3
    assert model.elbo_ < -truth.size * np.log(noise + 1e-6)  # more than the truth itself would get
