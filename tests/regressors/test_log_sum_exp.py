import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_score

from skgprn import GPRegressor, LogSumExpGPRegressor
from skgprn.datasets import make_peaks
from skgprn.kernels import RBF, LogNormal, Matern, White
from skgprn.metrics import interval_coverage, log_density_scorer
from tests.models import MAKERS, short_chains, sine

quick = MAKERS["log_sum_exp"]


def test_dips_are_found_and_the_chains_converge():
    (X, y), (grid, truth) = make_peaks(random_state=20), make_peaks(601, noise=0)
    model = LogSumExpGPRegressor(random_state=0).fit(X, -y)
    assert model.converged_ and model.scale_ < 0
    assert model.diagnostics_["max_rhat"] <= 1.05 and model.diagnostics_["min_ess"] >= 100
    assert np.std(model.predict(grid) + truth) < 0.85 * np.std(
        GPRegressor().fit(X, y).predict(grid) - truth
    )
    assert {draws.shape[:2] for draws in model.draws_.values()} == {
        (2, model.diagnostics_["n_draws"])
    }
    assert len(pickle.dumps(model)) < 1e6


def test_short_chains_warn_once():
    with pytest.warns(ConvergenceWarning, match="R-hat.*n_draws") as caught:
        model = quick().fit(*sine())
    assert len(caught) == 1 and not model.converged_


@short_chains
@pytest.mark.parametrize("kernels", [None, Matern(LogNormal(0.3, 1.0))], ids=str)
@pytest.mark.parametrize("n_components", [2, 3])
def test_the_steadiest_component_comes_first(n_components, kernels):
    X, y = make_peaks(101, random_state=0)
    model = quick(n_components=n_components, kernels=kernels, scale=1).fit(X, y)
    components = model.predict_components([[0.0], [-2.0]])
    assert components.shape == (2, n_components)
    assert components[0].argmax() == 0 and components[1].argmax() > 0
    assert model.score(X, y) > 0.97


@short_chains
@pytest.mark.parametrize("likelihood", ["poisson", "negative_binomial"])
@pytest.mark.parametrize("level", [0.01, 1.0, 1e6])
def test_counts_of_any_size(level, likelihood):
    X, y = sine(1500 if level < 1 else 150, noise=0)
    rate = level * np.exp(0.5 * y)
    counts = np.random.default_rng(0).poisson(rate)
    model = quick(likelihood=likelihood).fit(X, counts)
    assert_allclose(model.predict(X).mean(), counts.mean(), rtol=0.3 if level < 1 else 0.1)
    if level > 1:
        assert_allclose(model.predict(X + 1e-4), rate, rtol=0.02)
    quantiles = model.predict_quantiles(X[::15], [0.01, 0.5, 0.99])
    assert_array_equal(quantiles, np.abs(quantiles.round()))


@short_chains
def test_zeros():
    X, _ = sine(120)
    assert quick(likelihood="poisson").fit(X, np.zeros(120)).predict(X).max() < 0.05
    counts = np.random.default_rng(0).poisson(30 * (np.abs(X[:, 0] - 0.5) < 0.1))
    quiet, busy = quick(likelihood="poisson").fit(X, counts).predict([[0.15], [0.5]])
    assert quiet < 0.3 and 22 < busy < 38


@short_chains
def test_an_outbreak_goes_to_the_excess():
    days, rng = np.arange(800), np.random.default_rng(0)
    outbreak = 120 * np.exp(-0.5 * ((days - 300) / 2) ** 2)
    baseline = 50 + 10 * np.sin(2 * np.pi * days / 365.25)
    frame = pd.DataFrame({"date": pd.date_range("2000-01-01", periods=800)})
    model = quick(likelihood="poisson").fit(frame, rng.poisson(baseline + outbreak))
    steady, excess = model.predict_components(frame[290:311]).T
    assert model.solver_ == "markov"
    assert_allclose(steady, baseline[290:311], rtol=0.1)
    assert_allclose(excess.sum(), outbreak.sum(), rtol=0.2)


@short_chains
def test_a_covariate_may_act_on_one_component():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": np.arange(300.0), "heat": rng.normal(size=300)})
    counts = rng.poisson(40 + np.exp(2 * frame["heat"]))
    kernels = [RBF(columns="day"), RBF(columns="heat", amplitude=2.0)]
    model = quick(kernels=kernels, likelihood="poisson", n_warmup=100).fit(frame, counts)
    parts = model.predict_components(pd.DataFrame({"day": 150.0, "heat": [-1.0, 2.0]}))
    assert_allclose(parts[0, 0], parts[1, 0])
    assert_allclose(parts[1, 1] - parts[0, 1], np.exp(4), rtol=0.25)


@short_chains
def test_exposure_multiplies_the_count():
    (X, y), rng = sine(90, noise=0), np.random.default_rng(0)
    frame = pd.DataFrame({"people": 10 ** rng.uniform(3, 5, 90), "x": X[:, 0]})
    counts = rng.poisson(1e-3 * frame["people"] * np.exp(0.3 * y))
    model = quick(likelihood="poisson", exposure="people").fit(frame, counts)
    assert_allclose(
        model.predict(frame.assign(people=2 * frame["people"])), 2 * model.predict(frame)
    )
    folds = KFold(2, shuffle=True, random_state=0)
    assert cross_val_score(model, frame, counts, scoring=log_density_scorer, cv=folds).min() > -3.2
    with pytest.raises(ValueError, match="'people' must be positive"):
        model.predict(frame.assign(people=0.0))


@short_chains
def test_overdispersed_counts_are_calibrated():
    X, _ = sine(1300)
    counts, train = (
        np.random.default_rng(0).negative_binomial(20, 20 / 120, 1300),
        np.arange(1300) % 4 == 0,
    )
    model = quick(likelihood="negative_binomial").fit(X[train], counts[train])
    assert 14 < np.median(model.draws_["size"]) < 32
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
        ({"kernels": RBF() + White()}, np.arange(60), "White"),
        ({"kernels": [RBF()] * 2, "n_components": 3}, np.arange(60), "2 kernels"),
        ({"solver": "neighbors"}, np.arange(60), "low_rank"),
        ({}, np.ones((60, 2)), "one output"),
    ],
)
def test_bad_input_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        quick(**options).fit(np.column_stack(sine()), y)


def test_outliers_widen_the_tails_and_leave_their_surroundings_alone():
    X, y = sine(150)
    lone = [30, 75, 120]
    y[lone] += 6
    model = LogSumExpGPRegressor(random_state=0).fit(X, y)
    beside = X[lone] + 2e-4
    low, median, high = model.predict_quantiles(beside, [0.002, 0.5, 0.998]).T
    assert_allclose(median, np.sin(7 * beside[:, 0]), atol=0.1)
    assert_allclose(model.predict(beside), median, atol=0.2)
    assert (high - median > 2 * (median - low)).all()
