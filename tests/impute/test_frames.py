"""Mixed frames in and out: dtypes, IDs, new labels and the containers that come back."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from polars.testing import assert_frame_equal
from sklearn.pipeline import make_pipeline

from skgprn import GaussianImputer, GPRegressor

N_ROWS = 120
GROUP = np.arange(N_ROWS) % 3
GAPS = np.arange(N_ROWS) % 7 == 0
WORDS = np.array(["pear", "fig", "NA"], object)[GROUP]
DAYS = pd.Series(pd.to_datetime(["2021-01-01", "2021-06-01", "2022-03-01"])[GROUP])
PANDAS = {
    "object text": pd.Series(WORDS, dtype=object),
    "str": pd.Series(WORDS, dtype="str"),
    "string": pd.Series(WORDS, dtype="string"),
    "arrow text": pd.Series(WORDS, dtype=pd.ArrowDtype(pa.string())),
    "category": pd.Series(pd.Categorical(WORDS, ["unused", "pear", "fig", "NA"])),
    "ordered": pd.Series(pd.Categorical(WORDS, ["fig", "NA", "pear"], ordered=True)),
    "coded": pd.Series(pd.Categorical(np.array([7, 2, 9])[GROUP])),
    "intervals": pd.Series(pd.cut(GROUP, 3)),
    "dates as labels": DAYS.astype("category"),
    "boolean": pd.Series(GROUP == 1, dtype="boolean"),
    "arrow flags": pd.Series(GROUP == 1, dtype="bool[pyarrow]"),
    "object flags": pd.Series(GROUP == 1).astype(object),
    "UInt8": pd.Series(np.array([0, 255, 9])[GROUP], dtype="UInt8"),
    "Int64": pd.Series(GROUP**2 - 2, dtype="Int64"),
    "arrow integers": pd.Series(GROUP**2, dtype="int32[pyarrow]"),
    "object integers": pd.Series(GROUP**2).astype(object),
    "datetime": DAYS.dt.as_unit("ns"),
    "seconds": (DAYS + pd.Timedelta("1s")).dt.as_unit("s"),
    "zoned": DAYS.dt.tz_localize("Europe/Zurich"),
    "date objects": DAYS.dt.date,
    "arrow dates": DAYS.dt.date.astype("date32[pyarrow]"),
    "periods": DAYS.dt.to_period("M"),
    "durations": DAYS - DAYS[0],
    "duration objects": pd.Series([datetime.timedelta(int(g)) for g in GROUP], dtype=object),
    "times of day": pd.Series([datetime.time(5 * g, 30) for g in GROUP]),
    "arrow times": pd.Series([datetime.time(g) for g in GROUP], dtype="time64[us][pyarrow]"),
    "bands": pd.Series(np.array(["<18", "18-64", "65+"])[GROUP]),
}
POLARS = {
    "String": pl.Series(list(WORDS)),
    "Categorical": pl.Series(list(WORDS), dtype=pl.Categorical),
    "Enum": pl.Series(list(WORDS), dtype=pl.Enum(["unused", "pear", "fig", "NA"])),
    "Boolean": pl.Series(GROUP == 1),
    "Int8": pl.Series(np.array([-128, 127, 9])[GROUP], dtype=pl.Int8),
    "Decimal": pl.Series([Decimal(int(g)) / 4 for g in GROUP]),
    "Date": pl.Series(DAYS).cast(pl.Date),
    "Datetime": pl.Series(DAYS).cast(pl.Datetime("ms")),
    "zoned": pl.Series(DAYS).dt.replace_time_zone("Asia/Tokyo"),
    "Time": pl.Series([datetime.time(5 * g, 30) for g in GROUP]),
    "Duration": pl.Series(DAYS - DAYS[0]),
}


@pytest.fixture
def shop():
    """A frame with gaps in a number, a text, a flag and a count."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=N_ROWS)
    frame = pd.DataFrame(
        {
            "price": (z + rng.normal(0, 0.3, N_ROWS)).astype(np.float32),
            "size": np.where(z > 0, "large", "small"),
            "sold": pd.array(z + rng.normal(0, 0.5, N_ROWS) > 0, "boolean"),
            "visits": pd.array(rng.poisson(np.exp(z)), "Int64"),
        },
        index=rng.integers(50, size=N_ROWS),
    )
    return frame.mask(rng.random(frame.shape) < 0.15)


@pytest.mark.parametrize("name", PANDAS)
def test_pandas_column_comes_back_in_its_dtype(name):
    whole = pd.DataFrame({"key": WORDS, "value": PANDAS[name]})
    gappy = whole.assign(value=whole["value"].mask(GAPS))
    before, imputer = gappy.copy(), GaussianImputer(shrinkage=0, tol=1e-4).fit(gappy)
    pd.testing.assert_frame_equal(imputer.transform(gappy), whole)
    pd.testing.assert_frame_equal(imputer.transform(gappy[:1]), whole[:1])
    drawn = imputer.sample(gappy, random_state=0)[0]
    pd.testing.assert_frame_equal(drawn[~GAPS], whole[~GAPS])
    assert drawn.notna().all(axis=None)
    pd.testing.assert_frame_equal(gappy, before)


@pytest.mark.parametrize("name", POLARS)
def test_polars_column_comes_back_in_its_dtype(name):
    whole = pl.DataFrame({"key": list(WORDS), "value": POLARS[name]})
    gappy = whole.with_columns(pl.when(pl.Series(~GAPS)).then(pl.col("value")))
    before, imputer = gappy.clone(), GaussianImputer(shrinkage=0, tol=1e-4).fit(gappy)
    assert_frame_equal(imputer.transform(gappy), whole)
    assert_frame_equal(imputer.transform(gappy[:1]), whole[:1])
    assert_frame_equal(imputer.sample(gappy)[0].filter(~GAPS), whole.filter(~GAPS))
    assert_frame_equal(gappy, before)


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("null", [None, np.nan])
@pytest.mark.parametrize("name", ["str", "boolean", "datetime", "zoned", "durations"])
def test_a_lone_null_needs_no_dtype(library, null, name):
    whole = pd.DataFrame({"key": WORDS, "value": PANDAS[name]})
    imputer = GaussianImputer().fit(whole if library is pd else pl.from_pandas(whole))
    filled = imputer.transform(library.DataFrame({"key": ["fig"], "value": [null]}))
    assert filled["value"][0] == whole["value"][1]


def test_observed_cells_keep_their_bits():
    large = pd.array([2**62 + 1, None, 2**62 + 3, 2**62 + 5], "Int64")
    times = pd.to_datetime([10**18 + 1, 10**18 + 7, None, 2 * 10**18 + 9])
    gappy = pd.DataFrame({"large": large, "time": times, "zero": [-0.0, 0.1, 0.3, np.nan]})
    filled = GaussianImputer().fit_transform(gappy)
    assert filled.notna().all(axis=None) and np.signbit(filled["zero"][0])
    pd.testing.assert_frame_equal(filled.mask(gappy.isna()), gappy, check_exact=True)


def test_every_container_gets_the_same_fills(shop):
    expected = GaussianImputer().fit_transform(shop)
    assert expected.index.equals(shop.index) and expected.dtypes.equals(shop.dtypes)
    polars, arrow = pl.from_pandas(shop), pa.Table.from_pandas(shop, preserve_index=False)
    assert_frame_equal(GaussianImputer().fit_transform(polars), pl.from_pandas(expected))
    assert_frame_equal(
        pl.DataFrame(GaussianImputer().fit_transform(arrow)), pl.from_pandas(expected)
    )
    crossed = GaussianImputer().set_output(transform="polars").fit_transform(shop)
    assert_frame_equal(crossed, pl.from_pandas(expected))
    crossed = GaussianImputer().set_output(transform="pandas").fit_transform(polars)
    assert_frame_equal(pl.from_pandas(crossed), pl.from_pandas(expected))
    objects = GaussianImputer(categorical_features=[2]).fit_transform(shop.to_numpy())
    assert_array_equal(objects[:, 1:3], expected[["size", "sold"]].astype(object))


def test_flags_and_integers_give_an_array_of_valid_values(shop):
    numbers = shop.drop(columns="size")
    imputer = GaussianImputer().fit(numbers)
    for table in (
        imputer.transform(numbers),
        *imputer.sample(numbers, 3),
        *imputer.sample(numbers[:40], 3),
    ):
        assert set(table[:, 1]) == {0, 1}
        assert_array_equal(table[:, 2], np.abs(table[:, 2]).round())
    assert imputer.set_output(transform="pandas").transform(numbers).dtypes.equals(numbers.dtypes)
    assert len(set(GaussianImputer().fit_transform(numbers.astype(float))[:, 1])) > 2


def test_a_rating_stays_on_its_scale():
    z = np.random.default_rng(0).normal(size=300)
    frame = pd.DataFrame({"z": z, "stars": pd.array((3 + z).round().clip(1, 5), "Int64")})
    imputer = GaussianImputer().fit(frame)
    rows = pd.DataFrame({"z": [-9, 9], "stars": [None, None]})
    assert imputer.transform(rows)[:, 1].tolist() == [1, 5]
    assert imputer.sample(rows)[0, :, 1].tolist() == [1, 5]
    assert GaussianImputer(max_value=4.5).fit(frame).transform(rows)[1, 1] == 4


@pytest.mark.parametrize("wanted", [["kind"], [1], [-1], [False, True], np.array([1])])
def test_labels_may_be_coded_as_numbers(wanted):
    codes = np.array([30, 0.1, 20], np.float32)[GROUP]
    frame = pd.DataFrame({"x": GROUP + np.sin(np.arange(N_ROWS)) / 9, "kind": codes}, dtype="f4")
    imputer = GaussianImputer(categorical_features=wanted)
    assert_array_equal(imputer.fit_transform(frame.assign(kind=frame["kind"].mask(GAPS))), frame)
    assert imputer.categories_ == {"kind": [0.1, 20, 30]}
    new = imputer.transform(pd.DataFrame({"x": [np.nan] * 2, "kind": [77, np.nan]}))
    assert new[0, 1] == 77 and new[0, 0] == new[1, 0]


def test_a_new_label_informs_nothing_and_stays(shop):
    imputer = GaussianImputer(add_indicator=True).fit(shop)
    new, unknown = (imputer.transform(shop.assign(size=size)) for size in ("huge", None))
    assert (new["size"] == "huge").all() and not new["missingindicator_size"].any()
    columns = ["price", "sold", "visits"]
    pd.testing.assert_frame_equal(new[columns], unknown[columns])


def test_a_batch_may_lack_the_category_that_it_needs():
    imputer = GaussianImputer().fit(pd.DataFrame({"x": GROUP, "word": PANDAS["category"]}))
    batch = pd.DataFrame({"x": [0, 1], "word": pd.Categorical(["pear", None])})
    assert imputer.transform(batch)["word"].tolist() == ["pear", "fig"]


@pytest.mark.parametrize("pattern", ["customer {}", "{:05}"])
@pytest.mark.parametrize("dtype", ["str", "category"])
def test_ids_pass_through(shop, pattern, dtype):
    ids = pd.Series(map(pattern.format, range(N_ROWS)), shop.index, dtype)
    expected = GaussianImputer().fit_transform(shop)
    imputer = GaussianImputer().fit(shop.assign(id=ids))
    pd.testing.assert_frame_equal(imputer.transform(shop.assign(id=ids)), expected.assign(id=ids))
    with pytest.warns(UserWarning, match=r"\['id'\]"):
        filled = imputer.transform(shop.assign(id=ids.mask(GAPS)))
    pd.testing.assert_frame_equal(filled, expected.assign(id=ids.mask(GAPS)))


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_indicators_undo_the_fills(shop, convert):
    imputer = GaussianImputer(add_indicator=True)
    restored = imputer.inverse_transform(imputer.fit_transform(convert(shop)))
    assert restored.equals(convert(shop))


def test_a_number_marks_the_gaps_beside_labels(shop):
    marked = shop.fillna({"price": -1, "visits": -1})
    filled = GaussianImputer(missing_values=-1).fit_transform(marked)
    pd.testing.assert_frame_equal(filled, GaussianImputer().fit_transform(shop))


def test_spreads_are_in_days_for_dates_and_nan_for_labels(shop):
    days = np.random.default_rng(1).normal(0, 30, N_ROWS)
    frame = shop.assign(day=pd.Timestamp("2020") + pd.to_timedelta(days, "D"))
    imputer = GaussianImputer().fit(frame)
    std = imputer.transform_std(frame.assign(day=pd.NaT))
    assert np.isnan(std).all(axis=0).tolist() == [False, True, True, False, False]
    assert_allclose(std[:, 4], days.std(), rtol=0.1)
    assert np.isnan(imputer.mean_).tolist() == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.assign(price="low"), "'price'.*number column in fit"),
        (lambda frame: frame.assign(size=1.5), "'size'.*text as labels in fit"),
        (lambda frame: frame.assign(day=frame["day"].dt.tz_localize("UTC")), "'day'.*time zone"),
        (lambda frame: frame.iloc[:, ::-1], "same order"),
    ],
)
def test_a_column_that_changed_its_kind_is_named(shop, change, message):
    frame = shop.assign(day=datetime.datetime(2020, 1, 1))
    with pytest.raises(ValueError, match=message):
        GaussianImputer().fit(frame).transform(change(frame))


def test_columns_named_by_numbers_cannot_swap(gappy):
    frame = pd.DataFrame(gappy)
    with pytest.raises(ValueError, match="in that order"):
        GaussianImputer().fit(frame).transform(frame.iloc[:, ::-1])


def test_a_raw_frame_goes_through_a_pipeline(shop):
    y = (shop["size"] == "large").to_numpy(float) + shop["price"].fillna(0).to_numpy()
    assert make_pipeline(GaussianImputer(), GPRegressor()).fit(shop, y).score(shop, y) > 0.8


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    names=st.lists(st.sampled_from(sorted(PANDAS)), min_size=1, max_size=4, unique=True),
    n_rows=st.integers(2, 30),
    missing=st.floats(0, 0.9),
    n_components=st.sampled_from([1, 2, "auto"]),
    seed=st.integers(0, 100),
)
def test_any_small_frame_is_filled(names, n_rows, missing, n_components, seed):
    rng = np.random.default_rng(seed)
    columns = {
        name: PANDAS[name].sample(n_rows, random_state=rng, ignore_index=True) for name in names
    }
    gaps = (rng.random((n_rows, len(names))) < missing) & (np.arange(n_rows) > 0)[:, None]
    gappy = pd.DataFrame(columns).mask(gaps).assign(key=WORDS[:n_rows])
    imputer = GaussianImputer(n_components, random_state=0).fit(gappy)
    for filled in (
        imputer.transform(gappy),
        imputer.sample(gappy, 1, 0)[0],
        imputer.sample(gappy[1:], 1, 0)[0],
    ):
        assert filled.notna().all(axis=None) and filled.dtypes.equals(gappy.dtypes)
    assert np.isfinite(imputer.score(gappy))


@pytest.mark.parametrize("n_components", [1, "auto"])
def test_a_stored_imputer_of_labels_answers_the_same(shop, n_components):
    frame = shop.assign(
        day=PANDAS["zoned"].array, skewed=np.exp(shop["price"]), twice=2 * shop["price"]
    )
    imputer = GaussianImputer(n_components, random_state=0).fit(frame)
    saved = skops.io.dumps(imputer)
    assert skops.io.get_untrusted_types(data=saved) == ["skgprn.GaussianImputer"]
    for loaded in (
        pickle.loads(pickle.dumps(imputer)),
        skops.io.loads(saved, ["skgprn.GaussianImputer"]),
    ):
        assert loaded.transform(frame).equals(imputer.transform(frame))
        assert loaded.sample(frame[:50], 1, 0)[0].equals(imputer.sample(frame[:50], 1, 0)[0])
        assert_array_equal(loaded.score_samples(frame), imputer.score_samples(frame))


def test_a_column_that_was_float_in_fit_keeps_its_fractions(shop):
    imputer = GaussianImputer().fit(shop.astype({"visits": float}))
    assert imputer.transform(shop).equals(
        imputer.transform(shop.astype({"visits": float})).astype({"visits": "Float64"})
    )


def test_an_empty_column_gets_no_label_that_it_never_had(shop):
    empty = {
        "note": pd.array([None] * N_ROWS, "string"),
        "new": pd.array([None] * N_ROWS, "boolean"),
    }
    imputer = GaussianImputer(keep_empty_features=True).fit(frame := shop.assign(**empty))
    with pytest.warns(UserWarning, match="'note'"):
        filled = imputer.transform(frame)
    assert filled.dtypes.equals(frame.dtypes) and filled["note"].isna().all()
    assert not filled["new"].any() and list(map(str, imputer.categories_["sold"])) == [
        "False",
        "True",
    ]
    assert (imputer.transform(frame.assign(note="late"))["note"] == "late").all()


def test_dates_may_precede_1970():
    x = np.linspace(0, 9000, 400)
    frame = pd.DataFrame({"x": x, "day": pd.to_datetime(x + np.sin(x) ** 2, unit="D")})
    filled = GaussianImputer().fit(frame).transform(pd.DataFrame({"x": [-500], "day": [pd.NaT]}))
    assert filled["day"][0].year == 1968


def test_an_array_of_dates_keeps_its_dtype():
    whole = np.arange(20).reshape(10, 2).astype("M8[D]").astype("M8[ns]")
    gappy = np.where(np.eye(10, 2), np.datetime64("NaT", "ns"), whole)
    assert_array_equal(GaussianImputer().fit_transform(gappy), whole, strict=True)


def test_a_column_with_many_rare_labels_among_common_ones_is_no_id():
    frame = pd.DataFrame({"town": ["Bern"] * 30 + list("abcdefghijkl") + [None]})
    assert GaussianImputer().fit_transform(frame)["town"].iloc[-1] == "Bern"


@pytest.mark.parametrize(
    "times",
    [
        pd.period_range("2020-01", periods=40, freq="M"),
        pd.date_range("2250-01-01", periods=40, freq="7s"),  # where a float of days loses 1 µs
    ],
    ids=["months", "seconds"],
)
def test_times_on_a_line_are_filled_exactly(times):
    frame = pd.DataFrame({"time": times, "count": np.arange(40.0)})
    gappy = frame.assign(time=frame["time"].mask(frame.index % 3 == 1))
    pd.testing.assert_frame_equal(GaussianImputer().fit_transform(gappy), frame)
