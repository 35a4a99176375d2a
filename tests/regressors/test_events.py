"""Excess totals, the table of events, panels and their displays, on data of known truth."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

from skgprn import LogSumExpGPRegressor
from skgprn.kernels import RBF
from skgprn.plot import EventDisplay, ExcessDisplay

COLUMNS = ["start", "peak", "end", "excess", "low", "high"]


def series(level, seed, n=200, step=7, burst=1.0, centre=0.7, width=21.0, **labels):
    """Return a table with `usual` and `extra` deaths; the burst's `width` is in days."""
    rng, days = np.random.default_rng(seed), step * np.arange(n)
    rate = level * step * np.exp(0.15 * np.cos(2 * np.pi * days / 365.25) + 4e-5 * days)
    bump = burst * np.exp(-0.5 * ((days - centre * days[-1]) / width) ** 2)
    table = pd.DataFrame(
        {"date": pd.Timestamp("2016-01-04") + pd.to_timedelta(days, "D"), **labels}
    )
    table["usual"], table["extra"] = rng.poisson(rate), rng.poisson(rate * bump)
    return table.assign(deaths=table.usual + table.extra, days=step, window=bump > 0.01 * burst)


def counts(**options):
    return LogSumExpGPRegressor(likelihood="poisson", **options)


@pytest.mark.parametrize(("n", "step", "width"), [(1000, 1, 2), (1200, 1, 45), (80, 30, 60)])
def test_events_of_any_length_and_cadence(n, step, width):
    table = series(60, 0, n, step, width=width)
    model, during = counts().fit(table[["date"]], table.deaths), table[table.window]
    assert_allclose(model.predict_components(during[["date"]])[:, 1].sum(), table.extra.sum(), 0.15)
    (event,) = pd.DataFrame(model.find_events(0.99)).itertuples()
    assert abs(event.peak - table.date[table.extra.idxmax()]).days <= width
    truth = table.extra[table.date.between(event.start, event.end)].sum()
    assert abs(event.excess - truth) < 0.6 * (event.high - event.low) < 0.3 * truth


@pytest.mark.parametrize(("n", "drift"), [(380, 0.0), (1300, 0.02)])
def test_a_wandering_background_takes_a_season_seen_once_or_a_drift(n, drift):
    table, rng = series(300, 0, n, step=1, width=3), np.random.default_rng(1)
    deaths = (
        rng.poisson(table.usual * np.exp(np.cumsum(rng.normal(0, drift, n))))
        if drift
        else table.usual
    )
    model = counts(background="wandering").fit(table[["date"]], deaths + table.extra)
    assert (
        model.predict_components(table[["date"]][~table.window])[:, 1].sum() < 0.02 * deaths.sum()
    )
    assert_allclose(model.find_events()["excess"][0], table.extra.sum(), rtol=0.15)


def test_totals_are_calibrated():
    scores = []
    for seed in range(16):
        table = series(10 ** (seed % 4), seed, n=130, burst=0.6, centre=0.4 + seed / 35)
        model, during = counts().fit(table[["date"]], table.deaths), table[table.window]
        low, median, high = model.excess(during[["date"]], during.deaths, [0.16, 0.5, 0.84])
        scores.append((median - during.extra.sum()) / ((high - low) / 2))
    assert abs(np.mean(scores)) < 0.6 and 0.6 < np.std(scores) < 1.4


@pytest.mark.parametrize("level", [0.3, 100])
def test_no_event_gives_an_empty_table(level):
    table = series(level, 1, burst=0.0)
    model = counts().fit(table[["date"]], table.deaths)
    found = pd.DataFrame(model.find_events())
    assert list(found) == COLUMNS and found.empty and found.start.dtype.kind == "M"
    assert model.predict_components(table[["date"]])[:, 1].sum() < 0.02 * table.deaths.sum()


def test_a_forecast_shows_a_deficit():
    table = series(100, 2, burst=0.0)
    past, later = table[:170], table[170:]
    seen = np.random.default_rng(0).binomial(later.deaths, 0.8)
    model = counts().fit(past[["date"]], past.deaths)
    low, high = model.excess(later[["date"]], seen, [0.005, 0.995])
    assert low < seen.sum() - later.deaths.sum() < high < 0
    assert_array_equal(model.excess(later[["date"]][::-1], seen[::-1], [0.005, 0.995]), [low, high])
    totals = seen.sum() - model.sample_expected(later[["date"]], 3000, 0).sum(axis=0)
    assert_allclose(np.quantile(totals, [0.005, 0.995]), [low, high], rtol=0.03)


@pytest.mark.parametrize(("unit", "known"), [(1.0, 0.0), (-1e-4, 0.0), (1.0, 0.2)])
def test_measured_events_along_a_number(unit, known):
    X = np.linspace(0, 50, 250)[:, None]
    bumps = [h * np.exp(-(((X[:, 0] - c) / 0.7) ** 2)) for h, c in [(3, 12), (6, 33)]]
    y = unit * np.random.default_rng(0).normal(np.sin(X[:, 0] / 8) + sum(bumps), 0.2)
    found = LogSumExpGPRegressor().fit(X, y, y_err=known).find_events()
    assert_allclose(found["peak"], [33, 12], atol=0.3)
    assert_allclose(found["excess"] / unit, [bumps[1].sum(), bumps[0].sum()], atol=2.5)
    assert_allclose((found["high"] - found["low"]) / abs(unit), 3.3 * 0.2 * 15**0.5, rtol=0.4)


@pytest.fixture(scope="module")
def panel():
    """Series of unlike size, length and cadence; one burst hits the north, both ages."""
    table = pd.concat(
        [
            series(200, 0, region="north", age="old"),
            series(8, 1, region="north", age="young"),
            series(900, 2, n=130, burst=0.0, region="$south$", age="old"),
            series(30, 3, n=48, step=30, burst=0.0, region="$south$", age="young"),
        ],
        ignore_index=True,
    )
    X = table[["region", "date", "age", "days"]]
    return counts(exposure="days").fit(X, table.deaths), X, table


def test_a_panel_finds_an_event_in_each_series_that_it_hit(panel):
    model, X, table = panel
    found = pd.DataFrame(pickle.loads(pickle.dumps(model)).find_events(0.99))
    assert model.solver_ == "markov" and list(found) == ["region", "age", *COLUMNS]
    assert found[["region", "age"]].to_numpy().tolist() == [["north", "old"], ["north", "young"]]
    assert_allclose(found.excess, table.groupby("age").extra.sum(), rtol=0.15)
    south = table.region != "north"
    assert model.predict_components(X[south])[:, 1].sum() < 0.01 * table.deaths[south].sum()
    assert_array_equal(model.predict(pl.from_pandas(X[:3])), model.predict(X[:3]))


def test_a_new_series_borrows_the_season(panel):
    model, X, _ = panel
    new = X.loc[[0, 26]].assign(region="west")
    (low, winter, high), (_, summer, _) = model.predict_quantiles(new, [0.05, 0.5, 0.95])
    assert_allclose(winter / summer, np.exp(0.3), rtol=0.1)
    assert low < 7 * 200 and high > 7 * 900


def test_zoned_times_come_back_zoned():
    table = series(50, 0)
    table["date"] = table.date.dt.tz_localize("America/Lima")
    model = counts().fit(table[["date"]], table.deaths)
    assert table.date.isin(pd.DataFrame(model.find_events()).peak[:1]).sum() == 1
    (events,) = EventDisplay.from_estimator(model, table[["date"]], table.deaths).events
    assert events[0][2] == model.find_events()["excess"][0]


def test_displays(panel):
    model, X, table = panel
    events = EventDisplay.from_estimator(model, X, table.deaths, level=0.99)
    totals = ExcessDisplay.from_estimator(model, X[table.window], table.deaths[table.window])
    assert events.names == ["$south$, old", "$south$, young", "north, old", "north, young"]
    assert [len(own) for own in events.events] == [0, 0, 1, 1]
    assert_allclose(events.bands[2][1], table.usual[:200], rtol=0.12)
    assert f"{events.events[2][0][2]:,.0f}" in events.axes_[2].texts[0].get_text()
    assert_allclose(totals.lines_[0].get_ydata()[-1], table.extra[:200].sum(), rtol=0.06)
    events.figure_.canvas.draw()
    plt.close("all")


def test_bad_questions_are_named(panel):
    model, X, table = panel
    for call, message in [
        (lambda: model.excess(X[:0], table.deaths[:0]), "window is empty"),
        (lambda: model.excess(X[:2], [np.nan] * 2), "window is empty"),
        (lambda: model.excess(X[:5], table.deaths[:4]), "5 and 4"),
        (lambda: model.excess(X[:1], [1.5]), "fractional"),
        (lambda: model.excess(X[:1], [1], [0.5, 1.0]), "between 0 and 1"),
        (lambda: model.exceedance(X[:1], [-1]), "negative"),
        (lambda: model.exceedance(X[:3], [1, 2]), "3 and 2"),
        (lambda: counts(background="flat").fit(X, table.deaths), "background"),
        (lambda: model.find_events(90), "between 0 and 1"),
        (lambda: model.find_events("0.9"), "between 0 and 1"),
        (lambda: EventDisplay.from_estimator(model, X, table.deaths, level=0), "between 0 and 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    X = np.random.default_rng(0).random((20, 2))
    with pytest.raises(ValueError, match="one column that orders them"):
        LogSumExpGPRegressor(kernels=RBF()).fit(X, X[:, 0]).find_events()


@pytest.mark.parametrize(("n_components", "slope"), [(1, 1.0), (2, 0.0)])
def test_models_without_events(n_components, slope):
    X = np.arange(30.0)[:, None]
    model = LogSumExpGPRegressor(n_components).fit(X, 4 + slope * np.sin(X[:, 0] / 3))
    assert list(model.find_events()) == COLUMNS and not len(model.find_events()["peak"])
    assert_allclose(model.excess(X[:1], [6.0]), 2, atol=0.01)
    assert_allclose(model.exceedance(X[:3], [6.0, 2.0, np.nan]), [0, 1, np.nan], atol=1e-6)


def test_known_errors_widen_the_excess():
    X = np.linspace(0, 50, 100)[:, None]
    y = np.random.default_rng(0).normal(0, 0.1, 100)
    model = LogSumExpGPRegressor().fit(X, y)
    plain, wide = (np.ptp(model.excess(X[:9], y[:9], [0.05, 0.95], y_err=e)) for e in (0.0, 0.5))
    assert_allclose(wide, np.hypot(plain, 3.29 * 0.5 * 3), rtol=0.05)


@pytest.mark.parametrize(("n", "peak"), [(63, 55), (70, 55), (70, 35), (70, 12)])
def test_a_wave_that_fills_much_of_the_span_is_no_trend(n, peak):
    X = pd.DataFrame({"date": pd.date_range("2012-01-01", periods=n + 7)})
    wave = 500 * np.exp(-(((np.arange(n + 7) - peak) / 12) ** 2))
    y = np.random.default_rng(2).poisson(2 + wave)
    model = counts().fit(X[:n], y[:n])
    assert_allclose(model.excess(X[:n], y[:n]), wave[:n].sum(), 0.05)
    assert model.predict(X[n:]).mean() < y[n - 7 : n].mean() + 2


def test_steady_growth_is_no_wave():
    X = pd.DataFrame({"date": pd.date_range("2012-01-01", periods=77)})
    rate = 2 * np.exp(0.08 * np.arange(77))
    model = counts().fit(X[:70], np.random.default_rng(2).poisson(rate[:70]))
    assert not len(model.find_events()["excess"])
    assert_allclose(model.predict(X[70:]), rate[70:], 0.1)


def test_a_huge_epidemic_is_no_background():
    table = series(3, 0, n=300, step=2, burst=90.0, centre=0.6, width=40.0)
    model = counts().fit(table[["date"]], table.deaths)
    assert_allclose(model.excess(table[["date"]], table.deaths)[1], table.extra.sum(), rtol=0.01)
    assert_allclose(model.predict_components(table[["date"]])[:, 0].mean(), 6.3, rtol=0.15)


@pytest.mark.parametrize("likelihood", ["poisson", "gaussian"])
def test_a_wave_and_a_dip_in_one_series(likelihood):
    table = series(80, 4, burst=0.5)
    X, lost = table[["date"]], series(80, 5, burst=0.45, centre=0.2, width=14.0).extra
    y = table.deaths - lost
    model = LogSumExpGPRegressor(likelihood=likelihood).fit(X, y)
    assert_allclose(model.find_events(0.99)["excess"], [table.extra.sum(), -lost.sum()], rtol=0.2)
    assert_allclose(model.predict(X[40:41]), y[40], rtol=0.1)
    assert model.scale_ > 0
    if likelihood == "poisson":
        parts = model.predict_components(X)
        assert_allclose(parts.sum(axis=1), model.predict(X))
        assert_allclose(parts[34:47, 1].sum(), -lost.sum(), rtol=0.15)
        (axes,) = EventDisplay.from_estimator(model, X, y, level=0.99).axes_
        assert len({patch.get_facecolor() for patch in axes.patches}) == 2
        plt.close("all")
        peaks_only = counts(scale=1).fit(X, y).find_events()["excess"]
        assert (peaks_only > 0).all() and len(peaks_only)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.integers(0, 75), st.sampled_from([0, 20, 1e4]), st.sampled_from(["poisson", "gaussian"]))
def test_one_wild_row_is_an_event_and_disturbs_no_other(row, factor, likelihood):
    table = series(100, 6, n=130, burst=0.5)
    X, y, others = table[["date"]], table.deaths.to_numpy(float, copy=True), np.arange(130) != row
    y[row] *= factor
    wild, calm = (
        LogSumExpGPRegressor(likelihood=likelihood).fit(X, values)
        for values in (y, np.where(others, y, np.nan))
    )
    mean, std = calm.predict(X[others], return_std=True)
    assert np.abs((wild.predict(X[others]) - mean) / std).max() < 0.5
    found = pd.DataFrame(wild.find_events()).set_index("peak")
    assert_allclose(found.excess[table.date[row]], y[row] - table.deaths[row], atol=150)


@pytest.mark.parametrize(("freq", "n", "half_width"), [("W-WED", 320, 6), ("D", 1100, 0)])
def test_what_comes_back_each_year_is_no_event(freq, n, half_width):
    X = pd.DataFrame({"date": pd.date_range("2009-02-01", periods=n, freq=freq)})
    festival = (X.date.dt.month == 8) & (abs(X.date.dt.day - 15) <= half_width)
    y = np.random.default_rng(0).poisson(np.where(festival, 900, 500))
    y[100] += 400
    model = counts().fit(X, y)
    assert list(model.find_events(0.999)["peak"]) == [X.date[100]]
    ahead = pd.DataFrame({"date": pd.to_datetime(["2018-08-15", "2018-10-17"])})
    assert_array_equal(model.exceedance(ahead, [900, 900]) < 0.01, [False, True])


def test_each_weekday_has_its_daily_shape():
    X = pd.DataFrame({"date": pd.date_range("2021-03-01", periods=8 * 35, freq="3h")})
    rush = np.where(X.date.dt.day_of_week == 4, 18, 9)
    rate = 60 + 200 * np.exp(-0.5 * ((X.date.dt.hour - rush) / 3) ** 2)
    model = counts().fit(X[:-56], np.random.default_rng(0).poisson(rate)[:-56])
    assert_allclose(model.sample_expected(X[-56:], 200, 0).mean(axis=1), rate[-56:], rtol=0.25)
    assert not len(model.find_events()["peak"])


def test_exceedance_is_the_tail_of_the_ordinary_counts():
    table = series(3, 7, n=400, centre=0.5)
    X, rate = table[["date"]], 21 * np.exp(0.15 * np.cos(2 * np.pi * 2786 / 365.25) + 0.111)
    model, y = counts().fit(X[:390], table.deaths[:390]), np.array([0, 20, 28, 35, 42])
    found = model.exceedance(X.iloc[[398] * 5], y)
    draws = model.sample_expected(X[398:399], 20_000, random_state=0)
    assert_allclose(found, (draws >= y[:, None]).mean(axis=1), rtol=0.02, atol=0.005)
    assert_allclose(found, stats.poisson.sf(y - 1, rate), atol=0.07)


def test_a_censored_row_counts_by_the_tail_beyond_its_bound():
    X = np.arange(150.0)[:, None]
    model = LogSumExpGPRegressor(1).fit(X, np.random.default_rng(0).normal(size=150))
    (mean,), (std,) = model.predict(X[:1], return_std=True)
    for side in 1, -1:
        found = model.excess(X[:1], [mean], np.arange(0.01, 1, 0.02), censored=[side])
        assert_allclose(found.mean(), side * std * stats.halfnorm.mean(), atol=0.07)
    assert_allclose(model.excess(X[:1], [50.0], [0.5], censored=[1]), 50 - mean, atol=0.1)


def test_a_lasting_rise_gets_a_warning_and_hiding_it_cures():
    table = series(400, 8, n=400, burst=0.4, centre=0.8)
    X, late = table[["date"]], np.arange(400) >= 270
    y = table.deaths + np.random.default_rng(0).poisson(0.04 * table.usual * late)
    with pytest.warns(UserWarning, match="hide the window"):
        counts().fit(X, y).excess(X[late], y[late])
    hidden = counts().fit(X, y.mask(late)).excess(X[late], y[late])[1]
    assert_allclose(hidden, (y - table.usual)[late].sum(), rtol=0.1)


@pytest.mark.parametrize("shared", [True, False])
def test_a_total_over_series_allows_for_what_they_share(shared):
    """The oracle is the deviation of a sum of autoregressions, with Poisson noise."""
    rng, lags = np.random.default_rng(0), np.abs(np.arange(10)[:, None] - np.arange(10))
    weather = signal.lfilter([0.8], [1, -0.6], rng.normal(size=(1 if shared else 5, 130)))
    y = rng.poisson(2000 * np.exp(0.03 * weather), (5, 130)).ravel()
    X = pd.merge(pd.DataFrame({"town": list("abcde")}), series(1, 0, n=130)[["date"]], "cross")
    window = np.tile(np.abs(np.arange(130) - 64.5) < 5, 5)
    draws = counts().fit(X[~window], y[~window]).sample_expected(X[window], 400, 0)
    variance = 60**2 * (0.6**lags).sum() * (25 if shared else 5) + 2000 * 50
    assert_allclose(draws.sum(axis=0).std(), np.sqrt(variance), rtol=0.3)
