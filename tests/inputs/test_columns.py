"""Every estimator reads a column by the same code."""

import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from skgprn import GaussianImputer, GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn._inputs import Schema
from skgprn._inputs.clocks import clock_of

HOURS = np.arange(24)
TIMES = [datetime.time(hour) for hour in HOURS]
DURATIONS = [datetime.timedelta(hours=int(hour)) for hour in HOURS]
READERS = [Schema, lambda X: GaussianImputer().fit(X)]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"x": TIMES}),
        pl.DataFrame({"x": TIMES}),
        pa.table({"x": TIMES}),
        np.array(TIMES)[:, None],
        pd.DataFrame({"x": pd.Series(DURATIONS, dtype=object)}),
        pd.DataFrame({"x": pd.to_timedelta(DURATIONS).astype(object)}),
        pd.DataFrame({"x": pd.arrays.SparseArray(HOURS / 24)}),
    ],
)
def test_times_of_day_and_durations_are_days(table):
    assert_allclose(Schema(table).encode(table)[:, 0], HOURS / 24)
    assert GaussianImputer().fit(table).mean_[0] == pytest.approx(11.5 / 24)


@pytest.mark.parametrize("beside", [{}, {"word": "a"}])
@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_sparse_columns_are_filled_like_dense_ones(beside, fill_value):
    dense = pd.DataFrame({"x": np.where(HOURS % 5, HOURS**2, np.nan), "y": HOURS * 1.0} | beside)
    sparse = dense.astype({"x": pd.SparseDtype(float, fill_value)})
    expected, found = (pd.DataFrame(GaussianImputer().fit_transform(X)) for X in (dense, sparse))
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 18, reason="it cannot cast string views")
@pytest.mark.parametrize("in_pandas", [False, True])
def test_string_views_are_text(in_pandas):
    words = pa.array([None, *["odd", "even"] * 11, "odd"], pa.string_view())
    table = pa.table({"word": words, "x": HOURS % 2 + HOURS / 100})
    table = table.to_pandas(types_mapper=pd.ArrowDtype) if in_pandas else table
    assert pa.table(GaussianImputer().fit_transform(table))["word"][0].as_py() == "even"
    with pytest.raises(ValueError, match="'word' of X contains NaN.*GaussianImputer"):
        GPRegressor().fit(table, HOURS)


@pytest.mark.parametrize(
    "kind", [GPRegressor, GPRNRegressor, LogSumExpGPRegressor, GaussianImputer]
)
def test_a_lazy_frame_is_to_be_collected(kind):
    X, y = pl.DataFrame({"x": HOURS / 24}), np.sin(HOURS / 4) + np.cos(HOURS**2) / 9
    with pytest.raises(ValueError, match=r"LazyFrame.*collect"):
        kind().fit(X.lazy(), y)
    model = kind().fit(X, y)
    with pytest.raises(ValueError, match=r"LazyFrame.*collect"):
        model.score(X.lazy(), y)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "bands",
    [
        "18-29|30-44|45-64|65+",
        "<5|5–9|10 - 14|>= 15|unknown",
        "0|1|2|3+",
        "$0-$999|$1,000-$1,999|$2,000+",
        "0.5-1.5|1.5-2.5",
        "1000-1999|2000-2999",
    ],
)
def test_bands_are_labels(read, bands):
    fitted = read(pd.DataFrame({"x": bands.split("|") * 3}))
    labels = fitted.levels[0] if read is Schema else fitted.categories_["x"]
    assert set(labels) == set(bands.split("|"))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    "texts",
    [
        ["1-15", "1-20", "2-15"],
        ["01-05", "06-12"],
        ["2010-2011", "2011-2012"],
        ["<0.5", "1.2", "3.4"],
        [str(45_000 + day) for day in range(30)],
    ],
)
def test_dates_and_measurements_as_text_are_refused(read, texts):
    with pytest.raises(ValueError, match="'x' of X holds numbers or dates as text"):
        read(pd.DataFrame({"x": texts}))


def test_zones_of_one_name_keep_their_own_clocks():
    fixed, summer = datetime.timezone(datetime.timedelta(hours=2), "EET"), np.array([19_900.0])
    shifts = [clock_of(zone).read(summer) - summer for zone in (fixed, ZoneInfo("EET"), fixed)]
    assert_allclose(np.ravel(shifts), [2 / 24, 3 / 24, 2 / 24])
    moments = [datetime.datetime(2024, 7, 1, tzinfo=zone) for zone in (fixed, ZoneInfo("EET"))]
    with pytest.warns(UserWarning, match="several zones"):
        Schema(np.array(moments)[:, None])
