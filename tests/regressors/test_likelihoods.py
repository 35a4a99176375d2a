"""Likelihoods, censoring and links, as users meet them."""

import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.model_selection import KFold, cross_val_score

from skgprn import GPRegressor, LatentGPRegressor, LogSumExpGPRegressor, likelihoods, links
from skgprn._inputs.data import Data
from skgprn._search.working_data import working_data
from skgprn.kernels import RBF, Constant, White
from skgprn.metrics import interval_coverage, log_density_scorer
from tests.models import SHORT, short_chains, sine
from tests.own_parts import Bernoulli, Beta, Gamma, Laplace, ZeroInflated

HELD = ["length_scale", "amplitude"]


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.mark.parametrize("n_codes", [1, 12])
@pytest.mark.parametrize("unit", [1e-4, 1.0])
def test_codes_for_missing_values_ruin_nothing(n_codes, unit):
    (X, y), truth = sine(150, seed=3), 5 + sine(150, noise=0, seed=3)[1]
    y = 5 + y
    y[5 :: 150 // n_codes] = -9999
    with pytest.warns(match=f"{-9999 * unit:g} in {(y < 0).sum()} row.*likelihood="):
        model = GPRegressor().fit(X, unit * y)
    gappy = GPRegressor().fit(X, np.where(y < 0, np.nan, unit * y))
    assert_allclose(model.predict(X, return_std=True), gappy.predict(X, return_std=True))
    assert_allclose(model.predict_loo(), gappy.predict_loo())
    assert rmse(model.predict(X) / unit, truth) < 0.04


@pytest.mark.parametrize("seed", range(3))
def test_a_long_tail_stays_in_the_mean(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.uniform(size=(400, 1)), (rng.random(400) < 0.15) * rng.exponential(50, 400) - 1
    # The mean of sixty such values has a standard error of 18%.
    assert_allclose(GPRegressor().fit(X, y).predict(X).mean(), y.mean(), rtol=0.1)


def test_errors_are_not_sought_in_clean_data_or_under_a_given_kernel():
    X, y = sine()
    assert isinstance(GPRegressor().fit(X, y).likelihood_, likelihoods.Gaussian)
    y[3] = 99
    assert isinstance(GPRegressor(RBF()).fit(X, y).likelihood_, likelihoods.Gaussian)


def test_student_t_learns_its_tails():
    (X, truth), noise = sine(500, noise=0), stats.t(3, scale=0.1)
    y = truth + noise.rvs(500, random_state=0)
    model = GPRegressor(RBF(), likelihood="student_t").fit(X, y)
    assert 2 < model.likelihood_.values_["dof"] < 4.5
    assert_allclose(model.likelihood_.values_["noise"], 0.1, rtol=0.15)
    assert model.log_density(X, y).mean() > noise.logpdf(y - truth).mean() - 0.01
    assert 0.86 < interval_coverage(model, X, y) < 0.94


@pytest.mark.parametrize(("dof", "warp"), [(None, "log"), (1, None)])
def test_a_mean_that_does_not_exist_is_an_error(dof, warp):
    X, y = sine()
    model = GPRegressor(RBF(), likelihood=likelihoods.StudentT(dof), warp=warp).fit(X, y + 3)
    with pytest.raises(ValueError, match="no mean.*predict_quantiles"):
        model.predict(X)
    assert rmse(model.predict_quantiles(X, [0.5])[:, 0], y + 3) < 0.15


@pytest.mark.parametrize("side", [-1, 1])
@pytest.mark.parametrize(
    ("likelihood", "draw", "expected"),
    [
        ("auto", lambda f, rng: rng.normal(f, 0.4), np.asarray),
        ("student_t", lambda f, rng: f + 0.3 * rng.standard_t(5, len(f)), np.asarray),
        ("poisson", lambda f, rng: rng.poisson(8 * np.exp(f)), lambda f: 8 * np.exp(f)),
        (Gamma(), lambda f, rng: rng.gamma(9, np.exp(f) / 9), np.exp),
    ],
    ids=["auto", "student_t", "poisson", "own"],
)
def test_censored_values_are_not_taken_as_measured(likelihood, draw, expected, side):
    X, f = sine(200, noise=0)
    y = draw(f, np.random.default_rng(0))
    limit = np.quantile(y, 0.5 + 0.15 * side, method="nearest")
    censored = side * (side * y >= side * limit)
    seen, model = np.where(censored, limit, y), GPRegressor(RBF(), likelihood=likelihood)
    naive = rmse(model.fit(X, seen).predict(X[::5]), expected(f[::5]))
    assert (
        rmse(model.fit(X, seen, censored=censored).predict(X[::5]), expected(f[::5])) < 0.7 * naive
    )
    row, draws = X[[np.abs(expected(f) - limit).argmin()]], 20_000
    share = (side * model.sample_y(row, draws, 0) >= side * limit).mean()
    assert_allclose(np.exp(model.log_density(row, [limit], censored=[side])), share, atol=0.02)


def test_censoring_is_routed_to_the_fit_and_the_scorer():
    (X, y), folds = sine(), KFold(2, shuffle=True, random_state=0)
    y, censored, model = y.clip(0), -1 * (y < 0), GPRegressor(RBF())
    with sklearn.config_context(enable_metadata_routing=True):
        options = {"scoring": log_density_scorer, "cv": folds, "params": {"censored": censored}}
        score = cross_val_score(model, X, y, **options)[0]
    train, test = next(folds.split(X))
    model.fit(X[train], y[train], censored=censored[train])
    assert_allclose(score, model.log_density(X[test], y[test], censored=censored[test]).mean())


@pytest.mark.parametrize(("size", "white"), [(np.inf, 0.0), (8.0, 0.36)])
def test_default_counts_learn_overdispersion(size, white):
    (X, f), rng = sine(300, noise=0), np.random.default_rng(0)
    counts = rng.poisson(200 * np.exp(f / 2) * (rng.gamma(size, 1 / size, 300) if white else 1))
    model = GPRegressor(likelihood="poisson").fit(X, counts)
    assert_allclose(model.likelihood_.values_["size"] ** -0.5, white, atol=0.04)
    assert 0.86 < interval_coverage(model, X, counts) < 0.95
    assert_allclose(model.predict(X, noise=False), model.predict(X))


def test_a_users_bernoulli():
    (X, f), rng = sine(400, noise=0), np.random.default_rng(0)
    chance = 1 / (1 + np.exp(-2 * f))
    model = GPRegressor(likelihood=Bernoulli()).fit(X, rng.random(400) < chance)
    mean, std = model.predict(X[::10], return_std=True)
    assert rmse(mean, chance[::10]) < 0.07
    assert_allclose(np.exp(model.log_density(X[::10], np.ones(40))), mean, atol=1e-4)
    assert_allclose(std**2, mean * (1 - mean), atol=1e-4)
    assert_array_equal(model.predict_quantiles(X[::10], [0.5])[:, 0], mean > 0.5)
    assert_allclose(model.predict(X[[10]]), mean[1], rtol=1e-9)


@pytest.mark.parametrize("unit", [1e-5, 1e6])
def test_a_users_likelihood_learns_its_values_in_any_units(unit):
    (X, f), rng = sine(300, noise=0), np.random.default_rng(0)
    gamma = GPRegressor(RBF(), likelihood=Gamma()).fit(X, unit * rng.gamma(10, np.exp(f) / 10))
    assert_allclose(gamma.likelihood_.values_["shape"], 10, rtol=0.25)
    assert rmse(gamma.predict(X[::10]) / unit / np.exp(f[::10]), 1) < 0.08
    laplace = GPRegressor(RBF(), likelihood=Laplace()).fit(X, unit * rng.laplace(5 + f, 0.1))
    assert_allclose(laplace.likelihood_.values_["scale"], 0.1 * unit, rtol=0.2)
    assert rmse(laplace.predict(X[::10]) / unit, 5 + f[::10]) < 0.04


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e5])
@pytest.mark.parametrize(
    "link", [links.Product(), lambda a, b: a * np.exp(b)], ids=["class", "own"]
)
def test_waves_under_an_envelope(link, unit):
    X = np.linspace(0, 1, 160)[:, None]
    f = np.sin(50 * X[:, 0]) * np.exp(-(((X[:, 0] - 0.4) / 0.15) ** 2))
    y = unit * np.random.default_rng(0).normal(f, 0.05)
    model = LatentGPRegressor(link, kernels=[RBF(0.04), RBF(0.2)]).fit(X, y)
    plain = GPRegressor(RBF()).fit(X, y)
    assert rmse(model.predict(X) / unit, f) < 0.85 * rmse(plain.predict(X) / unit, f)


@pytest.mark.parametrize(
    ("likelihood", "level", "value"),
    [(ZeroInflated(), 1, 0.5), (ZeroInflated(), 6, 1), (Beta(), 1.5, 2)],
)
def test_point_masses_and_poles_are_in_the_mean_and_the_quantiles(likelihood, level, value):
    (X, f), rng = sine(150, noise=0), np.random.default_rng(2)
    y = likelihood.sample(level + f, rng, value)
    y = y.clip(max=1 - 1e-12) if isinstance(likelihood, Beta) else y
    model, new = GPRegressor(RBF(), likelihood=likelihood).fit(X, y), [[0.2], [0.7]]
    draws, levels = model.sample_y(new, 20_000, random_state=5), np.array([0.1, 0.7, 0.9])
    mean, std = model.predict(new, return_std=True)
    assert_allclose((draws.mean(axis=1) - mean) / std, 0, atol=0.04)
    assert_allclose(draws.std(axis=1), std, rtol=0.04)
    quantiles = model.predict_quantiles(new, levels)[:, :, None]
    assert ((draws[:, None] <= quantiles).mean(axis=2) > levels - 0.02).all()
    assert ((draws[:, None] < quantiles).mean(axis=2) < levels + 0.02).all()


@pytest.mark.parametrize(
    ("likelihood", "value", "message"),
    [
        (Gamma(), 0, "no finite"),
        (Gamma(), -2, "no finite"),
        (Bernoulli(), 2, "probability above 1"),
    ],
)
def test_a_value_that_a_likelihood_cannot_produce_is_named(likelihood, value, message):
    y = pd.Series(np.append(np.ones(19), value), name="rain")
    with pytest.raises(ValueError, match=f"'rain' has the value {value}, .*{message}"):
        GPRegressor(likelihood=likelihood).fit(sine(20)[0], y)


@short_chains
@pytest.mark.parametrize("likelihood", ["negative_binomial", Gamma()], ids=str)
def test_sampled_models_have_left_out_intervals(likelihood):
    X, f = sine(40, noise=0)
    y = 1 + np.random.default_rng(0).poisson(20 * np.exp(f))
    model = GPRegressor(RBF(), likelihood=likelihood, inference="mcmc", **SHORT | {"n_draws": 100})
    covered = re.search(r"intervals cover (\d+)%", model.fit(X, y).summary())
    assert int(covered[1]) > 80
    assert rmse(model.predict_loo() / (1 + 20 * np.exp(f)), 1) < 0.2


@pytest.mark.parametrize(("seed", "unit"), [(5, 1.0), (6, 4e3)])
def test_a_link_that_is_even_in_a_latent_finds_its_signal(seed, unit):
    X = np.linspace(0, 20, 150)[:, None]
    f = X[:, 0] / 8 + np.sin(X[:, 0]) ** 2
    y = unit * np.random.default_rng(seed).normal(f, 0.05)
    model = LatentGPRegressor(lambda a, b: a + b**2, kernels=[RBF(40.0), RBF(1.5)]).fit(X, y)
    assert rmse(model.predict(X) / unit, f) < 0.05


def test_a_fit_that_breaks_down_points_to_the_link(monkeypatch):
    def singular(*arguments, **options):
        raise np.linalg.LinAlgError

    monkeypatch.setattr("skgprn._inference.ep.ExpectationPropagation.sweep", singular)
    with pytest.raises(ValueError, match="link of your own must be finite"):
        LatentGPRegressor(np.divide, kernels=[RBF(), RBF()]).fit(*sine(20))


def test_components_and_their_draws_agree():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(0, 5, (80, 2)), columns=["u", "v"])
    y = 10 + np.sin(frame.u) + frame.v**2 / 9 + np.random.default_rng(1).normal(0, 0.1, 80)
    model = LatentGPRegressor(kernels=[RBF(columns="u"), RBF(columns="v")]).fit(frame, y)
    mean, std = model.predict_components(frame[:5], return_std=True)
    assert_allclose(mean.sum(axis=1), model.predict(frame[:5]))
    assert np.std(mean[:, 0] - np.sin(frame.u[:5])) < 0.08
    draws = model.sample_components(frame[:5], 4000, random_state=0)
    assert_allclose((draws.mean(axis=2) - mean) / std, 0, atol=0.06)
    assert_allclose(draws.std(axis=2), std, rtol=0.05)


class Broken(Laplace):
    def __init__(self, answer):
        self.answer = answer

    def log_density(self, y, f, scale):
        return self.answer(y - f)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": np.log, "kernels": [RBF()]}, r"Function\(log\) returned NaN"),
        ({"link": lambda a: a.sum(), "kernels": [RBF()]}, "link.*returned shape"),
        ({"link": lambda a, b: a * b}, "needs kernels"),
        ({"link": lambda *f: sum(f), "kernels": [RBF()] * 5}, "at most 4 latent"),
        ({"link": links.Product(), "kernels": [RBF()]}, "two kernels"),
        ({"link": "sum"}, "link must be"),
        ({"kernels": [RBF(), White()]}, "other than White"),
        ({"likelihood": Broken(np.log)}, "Broken returned NaN"),
        ({"likelihood": Broken(np.sum)}, "Broken returned shape"),
        ({"likelihood": likelihoods.StudentT(-1)}, "dof"),
        ({"likelihood": Laplace}, "instance"),
    ],
)
def test_bad_parts_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        LatentGPRegressor(**options).fit(*sine(20))


@pytest.mark.parametrize(
    ("censored", "message"),
    [
        (np.full(20, 2), "other values"),
        (np.ones(20, bool), "side"),
        (np.zeros(19), "20 and 19"),
        (-1, "one side"),
    ],
)
@pytest.mark.parametrize("model", [GPRegressor(Constant()), LogSumExpGPRegressor()], ids=repr)
def test_bad_censoring_is_named(model, censored, message):
    with pytest.raises(ValueError, match=f"censored.*{message}"):
        model.fit(*sine(20), censored=censored)


def test_known_errors_join_the_noise_under_expectation_propagation():
    (X, y), errors = sine(30), np.linspace(0.05, 0.6, 30)
    kernel = RBF(0.2, amplitude=1.0, fixed=HELD) + White(0.1, fixed="amplitude")
    errors[-1] = 50  # so that this row tells nothing, censored or not
    exact = GPRegressor(kernel).fit(X, y, y_err=errors)
    limited = GPRegressor(kernel).fit(X, y, y_err=errors, censored=np.eye(30)[-1])
    expected = exact.predict(X[:20], return_std=True)
    assert_allclose(limited.predict(X[:20], return_std=True), expected, atol=0.02)


def test_the_doubt_about_counts_components_is_that_of_their_draws():
    X, y = sine(40)
    y = np.random.default_rng(0).poisson(3 * np.exp(y))
    kernel = RBF(0.1, amplitude=0.7, fixed=HELD)
    model = LogSumExpGPRegressor(kernels=[kernel, kernel], likelihood="poisson").fit(X, y)
    std = model.predict_components([[1.5]], return_std=True)[1]
    assert_allclose(model.sample_components([[1.5]], 40_000, 0).std(axis=2), std, rtol=0.05)


@pytest.mark.parametrize("level", [0.5, 3000])
def test_counts_start_from_their_logarithms(level):
    X, y = sine(200, noise=0)
    counts = np.random.default_rng(0).poisson(level * np.exp(2 * y))[:, None]
    spec = SimpleNamespace(additive=False, likelihood="poisson", counts=True, exposure=None)
    working = working_data(spec, Data(None, X, counts, np.zeros((200, 1)), [0])).data
    assert np.median(np.abs(working.y[:, 0] - np.log(level) - 2 * y)) < 0.6 / level**0.5
