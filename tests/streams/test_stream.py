import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from skgprn import GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn._solvers.markov.solver import MarkovSolver
from skgprn._streams import stream
from skgprn.datasets import make_peaks
from skgprn.kernels import Constant, Matern, White
from tests.models import related_outputs, sine
from tests.networks import PUBLISHED, Coregionalisation, with_known_weights

HELD = {"kernel": Matern(0.3, nu=1.5, amplitude=1.0) + White(0.1), "optimize": False}


@pytest.fixture
def sequels(monkeypatch):
    """Let a short series take the path of a long one."""
    monkeypatch.setattr(stream, "_LONG", 0)


def answer(model, X):
    return np.array(model.predict(X, return_std=True))


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(61, 119), max_size=4, unique=True), st.sampled_from([0, 10**9]))
def test_added_rows_give_the_textbook_posterior(cuts, long):
    X, y = sine(119)
    X, y = X[order := np.random.default_rng(0).permutation(119)], y[order]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "_LONG", long)
        model = GPRegressor(**HELD).fit(X[:60], y[:60])
        for rows in np.split(np.arange(119), [60, *sorted(set(cuts) - {119})])[1:]:
            model.partial_fit(X[rows], y[rows]).predict(X[:1])
        got = answer(model, new := np.linspace(-0.1, 1.1, 7)[:, None])
    covariance = HELD["kernel"](np.vstack([X, new]))
    gain = np.linalg.solve(covariance[:119, :119], covariance[:119, 119:]).T
    variance = (covariance[119:, 119:] - gain @ covariance[:119, 119:]).diagonal()
    assert_allclose(got, [y[:60].mean() + gain @ (y - y[:60].mean()), variance**0.5], atol=1e-7)
    inverse = np.linalg.inv(covariance[:119, :119])
    assert_allclose(model.predict_loo(), y - inverse @ (y - y[:60].mean()) / inverse.diagonal())


def test_added_rows_give_a_network_its_exact_posterior(sequels):
    (X, Y), new = related_outputs(40), related_outputs(3, seed=1)[0]
    Y[np.random.default_rng(0).random(Y.shape) < 0.2] = np.nan
    model = with_known_weights(GPRNRegressor(2, **PUBLISHED).fit(X[:30], Y[:30]))
    model.partial_fit(X[30:], Y[30:])
    oracle = Coregionalisation(model, X, Y, np.zeros(Y.shape))
    mean, covariance = oracle.conditional(new, np.full((3, 3), np.nan))
    expected = np.array([mean[-9:], covariance.diagonal()[-9:] ** 0.5])
    assert_allclose(answer(model, new).reshape(2, 9), expected, atol=1e-4)


@pytest.mark.parametrize("n_outputs", [2, 6])  # solved jointly, and node by node
def test_a_square_network_forecasts_from_all_its_rows(n_outputs):
    rng, days = np.random.default_rng(0), np.arange(440)[:, None]
    X = pd.DataFrame({"date": pd.date_range("2020", periods=len(days))})
    weeks = rng.normal(size=(7, n_outputs))[days[:, 0] % 7]
    nodes = weeks + rng.normal(0, 0.1, weeks.shape).cumsum(axis=0)
    Y = rng.normal(nodes, 0.2) @ (np.eye(n_outputs) + 0.4)
    model = GPRNRegressor().fit(X[:420], Y[:420]).partial_fit(X[420:423], Y[420:423])
    assert model.n_nodes_ == n_outputs
    assert_allclose(answer(model, X[423:]), answer(model, X)[:, 423:], atol=0.01)


def series(kind):
    rng = np.random.default_rng(3)
    X = np.arange(150.0)[:, None]
    f = np.sin(X / [9, 4]) * ([1, 1] if kind == "unrelated" else [1, 0])
    if kind == "counts":
        return X, rng.poisson(30 * np.exp(f[:, 0])), 30 * np.exp(f[:, 0])
    f = f if kind == "unrelated" else 3 + f[:, :1] * [1, -2]
    return X, f + rng.normal(0, 0.1, f.shape), f


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("related", GPRegressor(warp="boxcox")),
        ("related", GPRegressor(likelihood="student_t")),
        ("related", GPRNRegressor(likelihood="student_t")),
        ("unrelated", GPRNRegressor(1, weight_kernel=Constant())),
        ("counts", LogSumExpGPRegressor(likelihood="poisson")),
    ],
    ids=str,
)
def test_every_model_follows_a_series(kind, model, sequels):
    X, y, truth = series(kind)
    model.fit(X[:100], y[:100])
    forecast = np.abs(model.predict(X[130:]) - truth[130:]).mean()
    for rows in np.split(np.arange(100, 150), 5):
        model.partial_fit(X[rows], y[rows])
    mean, std = answer(model, X[130:])
    assert np.abs(mean - truth[130:]).mean() < min(forecast, 0.15 * truth.std())
    # The sequel and the solve on all the rows agree, also after storing.
    assert_allclose((model.predict(np.tile(X, (2, 1)))[130:150] - mean) / std, 0, atol=0.2)
    assert_allclose(answer(pickle.loads(pickle.dumps(model)), X[130:]), [mean, std], rtol=1e-6)


def test_a_long_series_is_not_solved_again_for_each_row(monkeypatch):
    X = np.arange(2200.0)[:, None]
    y = np.sin(X[:, 0] / 20)
    model = GPRegressor(Matern(30.0, nu=1.5, amplitude=1.0) + White(0.1), optimize=False)
    model.fit(X[:2100], y[:2100]).predict(X[:1], return_std=True)
    solves, factor = [], MarkovSolver.factor
    monkeypatch.setattr(MarkovSolver, "factor", lambda *a, **k: solves.append(1) or factor(*a, **k))
    for i in range(2100, 2200):
        assert abs(model.partial_fit(X[[i]], y[[i]]).predict(X[[i]] + 1)[0] - y[i]) < 0.1
    assert len(solves) == 3


@pytest.mark.parametrize("make", [GPRegressor, GPRNRegressor])
def test_a_stream_from_one_row_ends_as_one_fit_does(make):
    X, Y = related_outputs(32)
    model = make()
    for i in range(32):
        model.partial_fit(X[[i]], Y[[i]])
    # Rows that surprised it decide when it last learned, so its values come from fewer rows.
    (mean, std), (fresh_mean, fresh_std) = answer(model, X), answer(make().fit(X, Y), X)
    assert np.abs((mean - fresh_mean) / fresh_std).mean() < 0.4
    assert np.abs(np.log(std / fresh_std)).mean() < 0.3


def test_new_labels_are_learned():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": np.repeat(["a", "b", "c", "d"], [15, 15, 15, 20])})
    y = X["shop"].map({"a": 1, "b": -2, "c": 0.5, "d": 3}) + rng.normal(0, 0.1, 65)
    model = GPRegressor().fit(X[:45], y[:45]).partial_fit(X[45:], y[45:])
    assert_allclose(model.predict(pd.DataFrame({"shop": ["d", "b"]})), [3, -2], atol=0.1)


@pytest.mark.parametrize("make", [GPRegressor, GPRNRegressor])
def test_refused_rows_change_nothing(make):
    X, Y = related_outputs(30)
    X, Y = pd.DataFrame(X, columns=["u", "v"]), pd.DataFrame(np.exp(Y), columns=["a", "b", "c"])
    model = make(warp="log").fit(X[:20], Y[:20]).partial_fit(X[20:25], Y[20:25][["c", "a", "b"]])
    before = answer(model, X)
    for inputs, outputs, message in [
        (X.rename(columns={"v": "w"}), Y, "w"),
        (X, Y.rename(columns={"c": "d"}), "'d'"),
        (X, Y[["a", "b"]], "2 outputs"),
        (X, -Y, "positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(inputs, outputs)
    assert_array_equal(answer(model, X), before)
    assert not hasattr(make(inference="mcmc"), "partial_fit")


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        ("related", GPRegressor()),
        ("related", GPRNRegressor()),
        ("counts", LogSumExpGPRegressor(likelihood="poisson")),
    ],
    ids=str,
)
def test_a_warm_start_is_quicker_and_as_good(kind, model):
    X, y, truth = series(kind)
    cold = model.fit(X, y).n_iter_, np.abs(model.predict(X) - truth).mean()
    model.fit(X[:120], y[:120]).set_params(warm_start=True).fit(X[20:], y[20:])
    assert model.n_iter_ < 0.7 * cold[0]
    assert np.abs(model.predict(X) - truth)[20:].mean() < 1.25 * cold[1]


def test_a_warm_start_on_other_data_or_settings_is_a_cold_one():
    X, y = sine()
    model = GPRegressor(warm_start=True).fit(X, y)
    assert_allclose(answer(model.fit(X, y + 50), X), answer(GPRegressor().fit(X, y + 50), X))
    model.set_params(**HELD).fit(X, y + 50)
    assert_allclose(answer(model, X), answer(GPRegressor(**HELD).fit(X, y + 50), X))


def test_a_warm_start_on_the_same_rows_stays_at_the_optimum():
    X, y = make_peaks(120, random_state=1)
    model = LogSumExpGPRegressor(warm_start=True).fit(X, y)
    before = model.predict(X, return_std=True)
    assert_allclose(model.fit(X, y).predict(X, return_std=True)[1], before[1], rtol=0.05)
