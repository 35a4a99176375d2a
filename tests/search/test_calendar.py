"""Kinds of day, special days, shifts of the level, and streams that are surprised."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skgprn import GPRegressor
from skgprn._search.shifts import largest_shift
from skgprn.kernels import Calendar, Matern, Shifts


@pytest.fixture
def rng():
    return np.random.default_rng(3)


def dates(n, freq="D", **more):
    return pd.DataFrame({"when": pd.date_range("1968-02-05", periods=n, freq=freq, **more)})


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("Sun", lambda d: d.day_of_week == 6),
        ("Feb 29", lambda d: (d.month == 2) & (d.day == 29)),
        ("-1", lambda d: d.is_month_end),
        ("Tue 2", lambda d: (d.day_of_week == 1) & (d.day > 7) & (d.day <= 14)),
        ("May Mon -1", lambda d: (d.month == 5) & (d.day_of_week == 0) & (d.day > 24)),
    ],
)
def test_kinds_of_day_are_those_of_pandas_on_the_local_clock(name, rule):
    X = dates(1200, "23h", tz="America/Denver")
    assert_array_equal(Calendar([name])(X).diagonal(), rule(X.when.dt))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (Calendar(["25 Dec"]), "cannot read the day"),
        (Calendar(["Mon 6"]), "cannot read the day"),
        (Shifts([("1968-03-02", "1968-03-01")]), "later ends"),
    ],
)
def test_bad_days_and_spans_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        kernel(dates(5))


def test_further_shifts_are_a_random_walk():
    covariance = Shifts([(0, 2)], after=10, every=4.0)([[5], [12], [18]])
    assert_allclose(covariance, 1 + np.array([[0, 0, 0], [0, 0.5, 0.5], [0, 0.5, 2]]))


def test_special_days_are_learned_from_the_date(rng):
    X = dates(1190)
    day = X.when.dt
    f = (
        50
        + 9.0 * (day.day == 15)
        - 30 * ((day.month == 3) & (day.day_of_week == 2) & (day.day <= 7))
    )
    model = GPRegressor().fit(X[:1100], rng.normal(f, 1)[:1100])
    assert_allclose(model.predict(X[1100:]), f[1100:], atol=2.5)
    assert "Calendar" in model.summary()


def test_a_sharp_yearly_cycle_does_not_hide_special_days():
    X = pd.DataFrame({"when": pd.date_range("2015", periods=1461)})
    day = X.when.dt
    f = np.where(day.day_of_week == 5, 130, 100)
    f *= np.where((day.month == 12) & day.day.between(21, 23), 5, 1)
    y = f * np.exp(np.random.default_rng(71).normal(0, 0.08, len(X)))
    assert_allclose(GPRegressor().fit(X[:1400], y[:1400]).predict(X[1400:]), f[1400:], rtol=0.15)


def test_a_flag_picks_the_daily_shape(rng):
    X = dates(8 * 40, "3h")
    X["strike"] = np.isin(np.arange(320) // 8, [3, 9, 17, 22, 30, 38])
    f = np.where(X.strike, -1, 1) * np.cos(X.when.dt.hour * np.pi / 12)
    model = GPRegressor().fit(X[:296], rng.normal(f, 0.1)[:296])
    assert_allclose(model.predict(X[296:]), f[296:], atol=0.25)


@pytest.mark.parametrize(("n", "ramp", "unit"), [(200, 1, 1e-3), (700, 10, 1e4)])
def test_a_level_that_shifted_stays_and_may_shift_again(n, ramp, unit, rng):
    X, f = dates(n + 60), np.interp(np.arange(n + 60), [n - 20 - ramp, n - 20], [3, -4])
    model = GPRegressor().fit(X[:n], unit * rng.normal(f, 0.3)[:n])
    mean, std = np.array(model.predict(X[-1:], return_std=True)) / unit
    assert abs(mean + 4) < 0.4
    # One shift tells the size of the next only to a factor of two.
    assert 0.5 < std / np.hypot(0.3, 7 * np.sqrt(60 / n)) < 2


@pytest.mark.parametrize("n", [300, 700])
def test_two_columns_that_matter_only_together(n, rng):
    X = rng.normal(size=(n + 200, 8))
    f = np.sign(X[:, 1]) * np.sin(3 * X[:, 5].clip(-1, 1))
    assert np.std(GPRegressor().fit(X[:n], rng.normal(f, 0.2)[:n]).predict(X[n:]) - f[n:]) < 0.4


def test_a_stream_learns_again_only_when_it_is_surprised(rng):
    X, y = np.arange(160.0)[:, None], rng.normal(5, 0.1, 160)
    model = GPRegressor().fit(X[:120], y[:120])
    first = model.kernel_
    assert model.partial_fit(X[120:150], y[120:150]).kernel_ is first
    y[150] = -99
    with pytest.warns(match="-99 in 1 row"):
        assert abs(model.partial_fit(X[150:], y[150:]).predict(X[150:151]) - 5) < 0.1


def test_a_warm_start_that_is_contradicted_is_a_cold_one(rng):
    X = rng.uniform(size=(80, 2))
    before, after = (rng.normal(np.sin(6 * X[:, j]), 0.1) for j in (0, 1))
    model = GPRegressor(warm_start=True).fit(X, before).fit(X, after)
    assert_allclose(model.predict(X), GPRegressor().fit(X, after).predict(X))


def test_the_markov_solver_agrees_with_the_dense_one_on_shifts_and_special_days(rng):
    X, y = dates(120), rng.normal(size=90)
    spans = [X.iloc[[30, 40], 0].dt.to_pydatetime().tolist()]
    shifts = Shifts(spans, after=X.iloc[89, 0].to_pydatetime(), every=pd.Timedelta(days=50))
    kernel = Matern() + shifts + Calendar(["-1", "Sat"])
    markov, dense = (
        GPRegressor(kernel, solver=name, optimize=False).fit(X[:90], y).predict(X, return_std=True)
        for name in ("markov", "dense")
    )
    assert_allclose(markov, dense, atol=1e-5)


@pytest.mark.parametrize(("start", "end"), [(351, 352), (340, 357), (100, 111)])
def test_the_ends_of_a_shift_are_found_to_the_row(start, end, rng):
    times = np.arange(380.0)
    found = largest_shift(times, rng.normal(np.interp(times, [start, end], [0, -5]), 0.03))
    assert_allclose(found, [start, end, -5], atol=0.05)


def test_a_long_random_walk_is_forecast_to_stay(rng):
    X, y = dates(760), rng.normal(size=700).cumsum()
    mean, std = GPRegressor(warp=None).fit(X[:700], y).predict(X[-1:], return_std=True)
    assert abs(mean - y[-1]) < 0.35 * np.sqrt(60)
    assert_allclose(std, np.sqrt(60), rtol=0.2)


@pytest.mark.parametrize("n", [400, 800])
def test_a_day_that_is_always_shut_stays_shut(n, rng):
    X = dates(n + 28)
    is_open = (X.when.dt.day_of_week != 2).to_numpy()
    y = is_open * rng.lognormal(4 + 0.3 * np.sin(np.arange(n + 28) / 58), 0.15)
    mean = GPRegressor().fit(X[:n], y[:n]).predict(X[n:])
    assert mean[~is_open[n:]].max() < 2
    assert_allclose(mean[is_open[n:]].mean(), y[n:][is_open[n:]].mean(), rtol=0.15)
