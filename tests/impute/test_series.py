"""Rows in time."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from skgprn import GaussianImputer
from skgprn._impute.series import Series


def log(n_rows=600, seed=0):
    """Return two related sensors whose steps have a deviation of 0.3."""
    shocks = np.random.default_rng(seed).normal(0, 0.3, (n_rows, 2)) @ [[1, 0.8], [0, 0.6]]
    table = pd.DataFrame(lfilter([1], [1, -0.95], shocks, axis=0), columns=["a", "b"])
    return table.assign(time=pd.date_range("2024-01-01", periods=n_rows, freq="h"))


def without(table, rows, columns=("a", "b")):
    return table.assign(**{name: table[name].mask(rows) for name in columns})


def error(filled, table, rows):
    return np.sqrt(((filled.a - table.a)[rows] ** 2).mean())


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(n_rows=st.integers(2, 9), width=st.integers(1, 3), seed=st.integers(0, 1000))
def test_the_context_is_that_of_the_dense_gaussian(n_rows, width, seed):
    rng = np.random.default_rng(seed)
    whitening = rng.normal(0, 0.3, (3, 3, width, width)) * np.tri(3)[:, :, None, None]
    whitening[:, 0] += 2 * np.eye(width)
    dense = np.zeros((n_rows, width, n_rows, width))
    for t in range(n_rows):
        for lag in range(min(t, 2) + 1):
            dense[t, :, t - lag] = whitening[min(t, 2), lag]
    covariance = np.linalg.inv(
        np.einsum("ijkl,ijmn->klmn", dense, dense).reshape(n_rows * width, -1)
    )
    rows = np.where(rng.random((n_rows, width)) < 0.4, np.nan, rng.normal(size=(n_rows, width)))

    def mean_given(cells, values):
        return covariance[:, cells] @ np.linalg.solve(
            covariance[np.ix_(cells, cells)], values[cells]
        )

    filled = mean_given(~np.isnan(rows.ravel()), rows.ravel())
    steps = np.arange(n_rows).repeat(width)
    expected = [mean_given(steps != t, filled)[steps == t] for t in range(n_rows)]
    series = Series(0, [], np.arange(width), 1.0, np.zeros(width), whitening, np.ones(width))
    assert_allclose(series.context(np.c_[:n_rows], rows), expected, atol=1e-9)


def test_lost_rows_are_filled_as_well_as_by_interpolation(options):
    table, lost = log(), np.random.default_rng(1).random(600) < 0.2
    gappy = without(table, lost)
    filled = GaussianImputer(time="time", **options).fit_transform(
        gappy.sample(frac=1, random_state=0)
    )
    assert error(filled, table, lost) < 1.1 * error(gappy[["a"]].interpolate(), table, lost)


def test_a_long_outage_is_filled_from_the_other_sensor():
    table, lost = log(), np.arange(600) % 200 >= 140
    gappy = without(table, lost, ["a"])
    timed, plain = (GaussianImputer(time=time).fit_transform(gappy) for time in ("time", None))
    assert error(timed, table, lost) < 1.05 * error(plain, table, lost)


def test_draws_and_deviations_in_a_gap_follow_the_process():
    table, lost = log(1200), np.arange(1200) % 30 >= 22
    gappy = without(table, lost)
    imputer = GaussianImputer(time="time").fit(gappy)
    assert imputer.sample(gappy, 1, 0)[0].a.diff()[lost].std() == pytest.approx(0.3, rel=0.12)
    std = imputer.transform_std(gappy)[:, 0]
    assert ((imputer.transform(gappy).a - table.a) / std)[lost].std() == pytest.approx(1, abs=0.15)
    assert std[25::30].mean() > 1.3 * std[22::30].mean()


def test_absent_rows_count_as_lost_ones():
    table, absent = log(), np.arange(600) % 10 >= 7
    gappy = without(table, absent | (np.arange(600) % 10 == 6))
    imputer = GaussianImputer(time="time").fit(gappy)
    assert_allclose(imputer.transform(gappy[~absent]).a, imputer.transform(gappy).a[~absent])


@pytest.mark.parametrize(("memory", "best"), [(1, 0.8), (0, 1)])
def test_a_lost_burst_is_filled_from_the_others_as_far_as_they_tell(memory, best):
    rng, day = np.random.default_rng(0), np.arange(300).repeat(4)
    level = lfilter([1], [1, -memory], rng.normal(size=300))[day] + rng.normal(0, 0.1, 1200)
    table = pd.DataFrame({"a": level, "minute": 1440 * day + np.arange(1200) % 4})
    lost = day % 4 == 2
    filled = GaussianImputer(time="minute").fit_transform(without(table, lost, ["a"]))[:, 0]
    assert error(table.assign(a=filled), table, lost) < 1.15 * best


def test_series_of_very_different_sizes_are_each_filled_in_proportion(options):
    rng, unit = np.random.default_rng(0), np.arange(8).repeat(40)
    size = 5.0**unit * np.exp(rng.normal(0, 0.03, (8, 40)).cumsum(axis=1).ravel())
    table = pd.DataFrame({"a": size, "year": np.arange(320) % 40, "unit": unit.astype(str)})
    lost = np.arange(320) % 5 == 2
    gappy = without(table, lost, ["a"])
    imputer = GaussianImputer(time="year", group="unit", **options).fit(gappy)
    for completed in imputer.transform(gappy), *imputer.sample(gappy, 1, 0):
        assert np.abs(completed.a / size - 1)[lost].mean() < 0.04
    assert np.median((imputer.transform_std(gappy)[:, 0] / size)[lost]) < 0.04


def test_series_stay_apart_and_may_be_new():
    lost = np.arange(200) % 5 == 4
    parts = [without(log(200, seed), lost).assign(unit=seed, plant="p") for seed in range(5)]
    imputer = GaussianImputer(time=2, group=["unit", "plant"]).fit(pd.concat(parts[:3]))
    imputer = pickle.loads(pickle.dumps(imputer))
    together = imputer.transform(pd.concat(parts))
    assert_allclose(together.a, pd.concat(map(imputer.transform, parts)).a)
    assert error(together[-200:], log(200, 4), lost) < 0.3


def test_tied_and_missing_times():
    table, lost = log(), np.arange(600) % 7 == 3
    gappy = without(table, lost)
    twice = GaussianImputer(time="time").fit_transform(pd.concat([gappy, gappy]))
    assert_allclose(twice.a[:600], twice.a[600:])
    assert error(twice[:600], table, lost) < 0.27

    gappy.loc[3, "time"] = pd.NaT
    imputer = GaussianImputer(time="time").fit(gappy)
    for filled in imputer.transform(gappy).a[3], imputer.transform(gappy[3:4]).a[3]:
        assert filled == pytest.approx(gappy.a.mean(), abs=0.05)


@pytest.mark.parametrize("times", [[0, 0, 0, 0], [0, 1, 500, 1e9], [np.nan, np.nan, np.nan, 1]])
def test_times_that_say_little(times):
    table = np.column_stack([times, [1, 2, np.nan, 4], [np.nan, 2, 3, 5]])
    imputer = GaussianImputer(time=0).fit(table)
    assert np.isfinite([imputer.transform(table), *imputer.sample(table, 1, 0)]).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "date"}, "no column for time 'date'"),
        ({"time": "time", "group": "unit"}, "no column for group 'unit'"),
        ({"group": "plant"}, "needs time"),
        ({"time": "plant"}, "'plant'.*Convert it"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GaussianImputer(**settings).fit(log(20).assign(plant="p"))
