"""The default kernel, its search and its rivals, on inputs whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.stats import norm

from skgprn import GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn._inputs.copies import originals
from skgprn._search.rivals import stack
from skgprn._search.screening import screen_columns
from skgprn.kernels import RBF, White
from skgprn.warps import Asinh, Log


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def dates(n, freq):
    return pd.DataFrame({"when": pd.date_range("2011-03-07", periods=n, freq=freq)})


def error(X, f, noise, test, rng):
    """Return the RMSE against the truth, in noise deviations, and the model."""
    model = GPRegressor().fit(X[~test], rng.normal(f, noise)[~test])
    return np.sqrt(np.mean((model.predict(X[test]) - f[test]) ** 2)) / noise, model


def test_each_series_of_a_panel_has_its_own_course(rng):
    X = pd.concat([dates(n, "7D").assign(site=s) for s, n in zip("xyz", (90, 60, 75), strict=True)])
    t, phase = (X.when - X.when.min()).dt.days, X.site.map({"x": 0, "y": 2, "z": 4})
    f = (900 * np.cos(t / 40 + phase) + 300 * phase).to_numpy()
    assert error(X, f, 50, np.arange(len(X)) % 4 == 1, rng)[0] < 0.8


def test_a_date_that_does_not_matter_is_ignored(rng):
    X = dates(160, "5h").assign(load=rng.normal(size=160), kind=rng.choice(["p", "q"], 160))
    f = np.where(X.kind == "p", X.load, -(X.load**2))
    missed, model = error(X, f, 0.1, np.arange(160) % 4 == 0, rng)
    assert missed < 0.6
    assert "Ignored columns: when\n" in model.summary()


def test_the_daily_cycle_may_differ_by_weekday(rng):
    X = dates(12 * 35, "2h")
    f = (np.cos(X.when.dt.hour * np.pi / 12) * np.where(X.when.dt.day_of_week == 6, -1, 1)).values
    assert error(X, f, 0.1, np.arange(len(X)) >= 12 * 28, rng)[0] < 1


def test_a_cycle_is_found_at_scattered_times(rng):
    hours = np.sort(rng.uniform(0, 24 * 300, 200))
    X = pd.DataFrame({"when": pd.Timestamp("2020") + pd.to_timedelta(hours, "h")})
    assert error(X, np.sin(hours * np.pi / 12), 0.2, np.arange(200) >= 150, rng)[0] < 0.6


@pytest.mark.parametrize(("d", "rate"), [(10, 30.0), (200, 4.0)])
def test_a_signal_in_one_column_of_many(d, rate, rng):
    X = rng.uniform(size=(280, d))
    assert error(1e4 * X, np.cos(rate * X[:, 7]), 0.2, np.arange(280) >= 200, rng)[0] < 0.6


def test_a_ripple_on_a_swing(rng):
    x = rng.uniform(0, 1, 900)
    f = 8 * np.cos(7 * x) + np.sin(300 * x + 2 * np.sin(40 * x))
    assert error(x[:, None], f, 0.1, np.arange(900) >= 800, rng)[0] < 1


def test_a_stray_input_spoils_only_its_own_row(rng):
    X = rng.normal(size=(200, 2))
    f, X[0, 1] = np.sin(2 * X[:, 1]) * X[:, 0], 99999
    assert error(X, f, 0.2, (np.abs(X) < 1.5).all(axis=1) & (np.arange(200) > 150), rng)[0] < 0.6


def test_a_map_finds_its_grain_in_any_units(rng):
    X = rng.uniform(size=(220, 2))
    f = np.sin(25 * (X[:, 0] - 0.6 * X[:, 1]))
    missed, model = error(X * [1e-3, 1e5], f, 0.1, np.arange(220) >= 160, rng)
    assert missed < 0.8
    assert "rotate=True" in repr(model.kernel_)


def test_noise_is_booked_as_noise(rng):
    X = rng.uniform(size=(300, 3))
    model = GPRegressor().fit(X, np.sin(5 * X[:, 0]) + rng.normal(0, 0.3, 300))
    assert_allclose(model.kernel_.k2.amplitude, 0.3, rtol=0.12)


def test_a_long_series_stays_on_the_markov_solver(rng):
    X = dates(3000, "D").assign(heat=rng.normal(size=3000))
    f = np.sin(np.arange(3000) * 2 * np.pi / 365.25) + np.tanh(X.heat.to_numpy())
    missed, model = error(X, f, 0.3, np.arange(3000) >= 2800, rng)
    assert model.solver_ == "markov"
    assert missed < 0.3


@pytest.mark.parametrize(("n", "freq"), [(500, "D"), (501, "D"), (2600, "h")])
def test_a_random_walk_is_forecast_as_one_at_any_length(n, freq, rng):
    horizon = n // 5
    X, y = dates(n + horizon, freq), np.cumsum(rng.normal(size=n)) + rng.normal(0, 0.5, n)
    mean, std = GPRegressor().fit(X[:n], y).predict(X[-1:], return_std=True)
    assert 0.65 < std[0] / np.sqrt(horizon) < 1.4
    assert abs(mean[0] - y[-1]) < np.sqrt(horizon)


@pytest.mark.parametrize("n", [300, 900])
def test_a_trend_may_go_on_or_level_off(n, rng):
    X, t = dates(3 * n, "D"), np.arange(n) / n
    model = GPRegressor(warp=None).fit(X[:n], 10 * t + np.cumsum(rng.normal(0, 1 / n**0.5, n)))
    low, high = model.predict_quantiles(X[-1:], [0.1, 0.9])[0]
    assert low < 12 and high > 21


def test_a_long_series_keeps_a_cycle_that_drifts(rng):
    t = np.arange(1400)
    f = np.sin(2 * np.pi * t / 7 + 3 * t / 1400)
    assert error(dates(1400, "D"), f, 0.2, t >= 1380, rng)[0] < 0.8  # a steady one has 5


@pytest.mark.parametrize(("n", "rate"), [(60, 0.08), (150, 0.02)])
def test_growth_stays_exponential_for_as_long_as_it_was_seen(n, rate, rng):
    x = np.arange(n)[:, None]
    model = GPRegressor().fit(x, np.exp(rate * x[:, 0] + rng.normal(0, 0.03, n)))
    low, high = model.predict_quantiles([[1.5 * n]], [0.02, 0.98])[0]
    assert low < np.exp(1.5 * n * rate) < high


def test_a_skewed_output_gets_a_logarithm_that_cannot_explode(rng):
    x = np.linspace(0, 1, 120)[:, None]
    y = np.exp(4 * x[:, 0] + rng.normal(0, 0.3, 120))
    model = GPRegressor().fit(x, y)
    assert isinstance(model.warp_, Asinh)
    y = np.exp(4 * x[:, 0] + rng.normal(0, 0.3, 120))
    truth = norm.logpdf(np.log(y), 4 * x[:, 0], 0.3) - np.log(y)
    assert abs(np.mean(model.log_density(x, y) - truth)) < 0.05
    assert np.isfinite(model.log_density(x[:1], [-0.5]))
    far = np.array(model.predict([[100.0], [1000.0]], return_std=True))
    assert (far[:, 1] < 12 * far[:, 0]).all()


@pytest.mark.parametrize("settings", [{"warp": None}, {"kernel": RBF()}, {"optimize": False}])
def test_the_warp_is_open_only_with_the_default_kernel(settings, rng):
    assert GPRegressor(**settings).fit(rng.random((30, 1)), rng.lognormal(0, 2, 30)).warp_ is None


def test_the_straight_end_of_a_logarithm_has_its_density_and_mean(rng):
    x, y = rng.random((30, 1)), rng.lognormal(0, 0.7, 30)
    model, grid = GPRegressor(RBF(), warp=Log(1.5)).fit(x, y), np.linspace(1e-6, 12, 4000)
    density = np.exp(model.log_density(np.full((4000, 1), 0.5), grid))
    expected = [1, model.predict([[0.5]])[0]]
    assert_allclose(np.trapezoid([density, grid * density], grid), expected, rtol=2e-3)
    with pytest.raises(ValueError, match="linear_above"):
        GPRegressor(warp=Log(-1)).fit(x, y)


def test_intervals_beyond_the_data_cover():
    covered, x = np.zeros(24), np.linspace(0, 1, 50)[:, None]
    for seed in range(24):
        y = np.random.default_rng(seed).multivariate_normal(
            0 * x[:, 0], (RBF(0.25) + White(0.05))(x)
        )
        model = GPRegressor(warp=None).fit(x[:35], y[:35])
        low, high = model.predict_quantiles(x[35:], [0.05, 0.95]).T
        covered[seed] = np.mean((low < y[35:]) & (y[35:] < high))
    assert covered.mean() > 0.8


def test_copied_rows_count_once(rng):
    X = rng.uniform(size=(60, 2))
    y, rows = X[:, 0] + rng.normal(0, 0.3, 60), rng.permutation(np.r_[:60, :40, :10])
    once, copied = GPRegressor().fit(X, y), GPRegressor().fit(X[rows], y[rows])
    assert_allclose(copied.predict(X, return_std=True), once.predict(X, return_std=True))
    assert_allclose(copied.predict_loo(), once.predict_loo()[rows])
    assert "count once: 50" in copied.summary()


@given(seed=st.integers(0, 100), noise=st.floats(0.35, 3), size=st.integers(2, 6))
def test_rounded_replicates_all_count_and_their_copies_do_not(seed, noise, size):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 30, (100, 1)).repeat(size, axis=0)
    y = np.round(rng.normal(X[:, 0], noise))
    assert_array_equal(originals(X, y, []), np.arange(len(y)))
    assert_array_equal(originals(X, y[::size].repeat(size), []), np.arange(len(y)) // size * size)


def test_an_exact_lookup_is_no_copy():
    X = pd.DataFrame({"plan": list("abcd") * 10})
    y = X.plan.map({"a": 5.0, "b": -2.0, "c": 9.0, "d": 0.0})
    assert_allclose(GPRegressor(likelihood="gaussian").fit(X, y).predict(X), y, atol=1e-3)
    # By default the four values are a bounded scale, whose ends keep a small chance of error.
    model = GPRegressor().fit(X, y)
    assert_allclose(model.predict_quantiles(X, [0.05, 0.95]).T, [y, y])
    assert_allclose(model.predict(X), y, atol=0.02)


def test_rounded_readings_are_no_recording_errors(rng):
    x = rng.integers(0, 4, (300, 1))
    y = np.round(rng.normal(5 * x[:, 0], 0.55))
    std = GPRegressor(warp=None).fit(x, y).predict([[1]], return_std=True)[1]
    assert_allclose(std, np.std(y - 5 * x[:, 0]), rtol=0.1)


@given(seed=st.integers(0, 100))
def test_stacking_maximises_its_objective(seed):
    y = np.random.default_rng(seed).standard_t(3, 80)
    densities = [norm.logpdf(y, 0, 0.7), norm.logpdf(y, 0, 3)]

    def loss(w):
        return -np.log(np.dot([w, 1 - w], np.exp(densities))).sum() - np.log(w**2 * (1 - w))

    best = minimize_scalar(loss, bounds=(0, 1)).x
    assert_allclose(stack(densities, [2.0, 1.0]), [best, 1 - best], atol=1e-3)


def test_screening_takes_no_order_of_tied_rows_for_an_effect(rng):
    X, y = rng.integers(0, 2, (200, 4)).astype(float), np.sort(rng.normal(size=200))
    assert not screen_columns(X, y, 3)
    assert list(screen_columns(X, y + 3 * X[:, 2], 3)) == [2]


def test_summary_names_errors_shares_and_coverage(rng):
    X = pd.DataFrame({"depth": rng.random(90), "idle": rng.random(90)})
    y = np.sin(6 * X.depth.to_numpy()) + rng.normal(0, 0.1, 90)
    model = GPRegressor(RBF()).fit(X, y)
    mean, std = model.predict_loo(return_std=True)
    assert f"cover {np.mean(np.abs(y - mean) < 1.6449 * std):.0%}" in model.summary()
    y[[4, 61]] = 50, -70
    with pytest.warns(match="-70 in 1 row.*50 in 1 row"):
        text = GPRegressor().fit(X, y).summary()
    assert "codes: 4, 61\n" in text and "Ignored columns: idle\n" in text
    shares = [float(line.split("%")[0]) for line in text.splitlines() if line.startswith("    ")]
    assert_allclose([sum(shares), shares[-1]], [100, 2], atol=1.5)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (GPRNRegressor(1, weight_kernel=RBF(), random_state=0), "Weights: RBF"),
        (LogSumExpGPRegressor(likelihood="poisson"), "Terms of component 1"),
        (GPRegressor(RBF(), inference="mcmc", n_draws=100, random_state=0), "R-hat"),
    ],
    ids=["network", "events", "sampled"],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_every_regressor_has_a_summary(model, words, rng):
    x = np.linspace(0, 1, 60)[:, None]
    text = model.fit(x, rng.poisson(40 * np.exp(np.sin(5 * x[:, 0])))).summary()
    assert words in text
    assert 75 <= int(text.split("intervals cover ")[1].split("%")[0]) <= 100


def test_a_smooth_turned_map_still_gets_its_rough_detail():
    """The first subsets show the grain, and only all the rows show the ripples."""
    rng = np.random.default_rng(4)
    X = rng.uniform(size=(4500, 2))
    along, across = X @ [0.8, 0.6], X @ [-0.6, 0.8]
    ripples = np.sin(X @ rng.normal(0, 70, (2, 30)) + rng.uniform(0, 7, 30)).sum(axis=1) / 15
    f = np.sin(14 * along + across) + np.sin(9 * along - 2 * across) + ripples
    model = GPRegressor().fit(X[:4000], rng.normal(f, 0.15)[:4000])
    assert np.std(model.predict(X[4000:]) - f[4000:]) < 0.75 * ripples.std()
