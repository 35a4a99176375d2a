import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import cauchy
from sklearn.model_selection import KFold, cross_val_score

from skgprn import GPRegressor, LatentGPRegressor, LogSumExpGPRegressor
from skgprn.datasets import make_peaks
from skgprn.kernels import RBF, LogNormal, Matern, White
from skgprn.links import LogSumExp
from skgprn.metrics import interval_coverage, log_density_scorer
from tests.models import sine


@pytest.mark.parametrize("sign", [1, -1])
def test_peaks_and_dips_are_found(sign):
    (X, y), (grid, truth) = make_peaks(random_state=20), make_peaks(601, noise=0)
    model, plain = LogSumExpGPRegressor().fit(X, sign * y), GPRegressor(Matern(nu=None)).fit(X, y)
    assert model.converged_ and sign * model.scale_ > 0
    assert np.std(sign * model.predict(grid) - truth) < 0.85 * np.std(plain.predict(grid) - truth)
    soft = logsumexp(model.sample_components(grid[::60], 400, 0) / model.scale_, axis=1)
    assert_allclose(model.scale_ * soft.mean(axis=1), model.predict(grid[::60]), atol=0.05)


def test_peaks_are_found_all_along_a_slope():
    X = np.linspace(0, 1, 300)[:, None]
    peaks = sum(2 * np.exp(-(((X[:, 0] - centre) / 0.01) ** 2)) for centre in (0.15, 0.5, 0.85))
    y = np.random.default_rng(0).normal(20 * X[:, 0] + peaks, 0.1)
    background = LogSumExpGPRegressor().fit(X, y).predict_components(X)[:, 0]
    assert_allclose(background, 20 * X[:, 0], atol=0.1)


@pytest.mark.parametrize("kernels", [None, Matern(LogNormal(0.3, 1.0))], ids=str)
@pytest.mark.parametrize("n_components", [2, 3])
def test_the_steadiest_component_comes_first(n_components, kernels):
    X, y = make_peaks(101, random_state=0)
    model = LogSumExpGPRegressor(n_components=n_components, kernels=kernels, scale=1).fit(X, y)
    components = model.predict_components([[0.0], [-2.0]])
    assert components.shape == (2, n_components)
    assert components[0].argmax() == 0 and components[1].argmax() > 0
    assert model.score(X, y) > 0.97


@pytest.mark.parametrize(
    ("level", "likelihood"), [(0.01, "poisson"), (1.0, "negative_binomial"), (1e6, "poisson")]
)
def test_counts_of_any_size(level, likelihood):
    X, y = sine(1500 if level < 1 else 150, noise=0)
    rate = level * np.exp(0.5 * y)
    counts = np.random.default_rng(0).poisson(rate)
    model = LogSumExpGPRegressor(likelihood=likelihood).fit(X, counts)
    assert_allclose(model.predict(X).mean(), counts.mean(), rtol=0.3 if level < 1 else 0.1)
    if level > 1:
        assert_allclose(model.predict(X + 1e-4), rate, rtol=0.02)
    quantiles = model.predict_quantiles(X[::15], [0.01, 0.5, 0.99])
    assert_array_equal(quantiles, np.abs(quantiles.round()))


def test_zeros():
    X, _ = sine(120)
    assert LogSumExpGPRegressor(likelihood="poisson").fit(X, np.zeros(120)).predict(X).max() < 0.05
    counts = np.random.default_rng(0).poisson(30 * (np.abs(X[:, 0] - 0.5) < 0.1))
    quiet, busy = LogSumExpGPRegressor(likelihood="poisson").fit(X, counts).predict([[0.15], [0.5]])
    assert quiet < 0.6 and 22 < busy < 38


def test_an_outbreak_goes_to_the_excess():
    days, rng = np.arange(800), np.random.default_rng(0)
    outbreak = 120 * np.exp(-0.5 * ((days - 300) / 2) ** 2)
    baseline = 50 + 10 * np.sin(2 * np.pi * days / 365.25)
    frame = pd.DataFrame({"date": pd.date_range("2000-01-01", periods=800)})
    model = LogSumExpGPRegressor(likelihood="poisson").fit(frame, rng.poisson(baseline + outbreak))
    steady, excess = model.predict_components(frame[290:311]).T
    assert model.solver_ == "markov"
    assert_allclose(steady, baseline[290:311], rtol=0.1)
    assert_allclose(excess.sum(), outbreak.sum(), rtol=0.2)


def test_counts_on_a_map():
    rng = np.random.default_rng(0)
    X, centre = rng.uniform(0, 10, (700, 2)), np.array([[3.0, 6.0]])
    cluster = 40 * np.exp(-((X - centre) ** 2).sum(axis=1) / 0.3)
    counts = rng.poisson(10 * np.exp(0.4 * np.sin(X[:, 0] / 2)) + cluster)
    model = LogSumExpGPRegressor(likelihood="poisson", solver="neighbors").fit(X, counts)
    assert_allclose(model.predict_components(centre)[0], [15, 40], rtol=0.25)


def test_a_covariate_may_act_on_one_component():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(300.0), "heat": rng.normal(size=300)})
    counts = rng.poisson(40 + np.exp(2 * frame["heat"]))
    kernels = [RBF(columns="day"), RBF(columns="heat", amplitude=2.0)]
    model = LogSumExpGPRegressor(kernels=kernels, likelihood="poisson").fit(frame, counts)
    parts = model.predict_components(pd.DataFrame({"day": 150.0, "heat": [-1.0, 2.0]}))
    assert_allclose(parts[0, 0], parts[1, 0])
    assert_allclose(parts[1, 1] - parts[0, 1], np.exp(4), rtol=0.25)


def test_exposure_multiplies_the_count():
    (X, y), rng = sine(90, noise=0), np.random.default_rng(0)
    frame = pd.DataFrame({"people": 10 ** rng.uniform(3, 5, 90), "x": X[:, 0]})
    counts = rng.poisson(1e-3 * frame["people"] * np.exp(0.3 * y))
    model = LogSumExpGPRegressor(likelihood="poisson", exposure="people").fit(frame, counts)
    assert_allclose(
        model.predict(frame.assign(people=2 * frame["people"])), 2 * model.predict(frame)
    )
    folds = KFold(2, shuffle=True, random_state=0)
    assert cross_val_score(model, frame, counts, scoring=log_density_scorer, cv=folds).min() > -3.2
    with pytest.raises(ValueError, match="'people' must be positive"):
        model.predict(frame.assign(people=0.0))


def test_overdispersed_counts_are_calibrated():
    X, _ = sine(1300)
    counts, train = (
        np.random.default_rng(0).negative_binomial(20, 20 / 120, 1300),
        np.arange(1300) % 4 == 0,
    )
    model = LogSumExpGPRegressor(likelihood="negative_binomial").fit(X[train], counts[train])
    assert 14 < model.likelihood_.values_["size"] < 32
    assert 0.86 < interval_coverage(model, X[~train], counts[~train]) < 0.94


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"likelihood": "poisson"}, -np.ones(60), "negative"),
        ({"likelihood": "poisson"}, np.full(60, 1.5), "fractional"),
        (
            {"likelihood": "poisson", "exposure": 1},
            np.ones(60),
            "exposure column 1 must be positive",
        ),
        ({"likelihood": "poisson", "scale": -1}, np.ones(60), "scale"),
        ({"likelihood": "binomial"}, np.ones(60), "likelihood"),
        ({"exposure": 0}, np.arange(60), "applies to counts"),
        ({"kernels": White()}, np.arange(60), "White"),
        ({"n_components": 11}, np.arange(60), "at most 10"),
        ({"kernels": [RBF()] * 2, "n_components": 3}, np.arange(60), "2 kernels"),
        ({}, np.ones((60, 2)), "one output"),
    ],
)
def test_bad_input_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        LogSumExpGPRegressor(**options).fit(np.column_stack(sine()), y)


def test_outliers_leave_their_surroundings_alone():
    X, y = sine(150)
    lone = [30, 75, 120]
    y[lone] += [6, -40, 1e5]
    model, beside = LogSumExpGPRegressor().fit(X, y), X[np.add(lone, 2)]
    assert_allclose(model.predict(beside), np.sin(7 * beside[:, 0]), atol=0.1)
    assert_allclose(model.find_events()["excess"], [1e5, -40, 6], atol=0.4)
    isolated = 1e-3 * cauchy.pdf(50, model.link_.centre_, model.link_.unit_)
    assert_allclose(model.log_density(beside[:1], [50.0]), np.log(isolated))


def test_the_link_of_both_signs_is_its_formula():
    B, E = np.array([[1.0, 2.0, 3.0], [0.4, -2.0, -4.3]])
    expected = B + 0.5 * (np.logaddexp(0, E / 0.5) - np.logaddexp(0, -(E + 4) / 0.5))
    assert_allclose(LogSumExp(0.5, relative=True, gap=4.0)(B, E), expected)
    assert_allclose(LogSumExp(-0.5, relative=True, gap=4.0)(-B, -E), -expected)
    with pytest.raises(ValueError, match="relative=True"):
        LatentGPRegressor(LogSumExp(gap=4.0), kernels=[RBF(), RBF()]).fit(*sine())


def test_noise_free_data_do_not_break_the_fit():
    X = np.random.default_rng(0).uniform(size=(140, 2))
    assert_allclose(LogSumExpGPRegressor(tol=30.0).fit(X, X[:, 0]).predict(X), X[:, 0], atol=1e-3)


def test_the_rare_tail_of_events_does_not_inflate_the_mean_of_a_forecast():
    rng, t = np.random.default_rng(9), np.arange(300.0)[:, None]
    weather = np.convolve(rng.normal(size=304), np.ones(5), "valid")
    y = rng.poisson(np.clip(50 + 7.5 * weather, 5, 95))
    model = LogSumExpGPRegressor(likelihood="poisson").fit(t, y)
    assert model.predict([[330.0]])[0] == pytest.approx(y.mean(), rel=0.5)
