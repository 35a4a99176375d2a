"""What goes in is read as it was meant, or refused."""

import datetime
import pickle
import warnings
from decimal import Decimal
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skgprn import GaussianImputer, GPRegressor, GPRNRegressor, LogSumExpGPRegressor, metrics
from skgprn._inputs import Schema
from skgprn._inputs.targets import read_errors, read_for
from skgprn.datasets import make_peaks
from skgprn.kernels import RBF, Matern, Periodic, White
from skgprn.plot._reading import input_columns
from tests.models import related_outputs, sine

DAY = datetime.timedelta(days=1)
SCORERS = [getattr(metrics, name) for name in metrics.__all__]


def column(values):
    return pd.DataFrame({"x": values})


def encoded(fitted, asked):
    return Schema(fitted).encode(asked)[:, 0]


@pytest.mark.parametrize("names", [["a", "b", "c"], [2021, 2020, 0]])
def test_outputs_are_matched_by_name(names):
    X, Y = related_outputs(30)
    Y = pd.DataFrame(Y * [1, 10, 100], columns=names)
    pipeline = make_pipeline(StandardScaler(), GPRegressor(RBF())).fit(X, Y)
    turned = Y[names[1:] + names[:1]]
    for score in [*SCORERS, type(pipeline).score]:
        assert score(pipeline, X, turned) == score(pipeline, X, Y.to_numpy())
        with pytest.raises(ValueError, match="has the outputs"):
            score(pipeline, X, turned.rename(columns={names[0]: "other"}))
    assert_array_equal(read_for(pipeline[-1], X, turned), Y)


@pytest.mark.parametrize("spelling", ["{}", "{}_err", "sigma_{}", "a{}a"])
def test_errors_are_matched_by_name(spelling):
    errors = pd.DataFrame({spelling.format("b"): [2.0], spelling.format("a"): [1.0]})
    assert read_errors(errors, np.ones((1, 2)), ["a", "b"]).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="do not name the outputs"):
        read_errors(errors, np.ones((1, 2)), ["a", "c"])


def test_a_gap_in_y_needs_no_error():
    y = np.array([[np.nan], [1.0]])
    assert read_errors([np.nan, 2.0], y, [0]).tolist() == [[0], [2]]
    with pytest.raises(ValueError, match="NaN for a measured value"):
        read_errors([2.0, np.nan], y, [0])


def test_inputs_with_numbers_as_names_are_not_swapped():
    X = pd.DataFrame(related_outputs(20)[0], columns=[450, 600])
    with pytest.raises(ValueError, match="in that order"):
        GPRegressor(RBF()).fit(X, X[450]).predict(X[[600, 450]])
    X.columns = ["a", "b"]
    with pytest.raises(ValueError, match="in that order"):
        RBF([1.0, 2.0])(X, X[["b", "a"]])


def test_rows_in_another_order_of_labels_get_a_warning():
    X, y = sine(20)
    X, y = pd.DataFrame(X), pd.Series(y)
    with warnings.catch_warnings(action="error"):
        model = GPRegressor(RBF()).fit(X, y.set_axis(y.index + 1))
    for call in model.score, model.log_density, lambda *data: metrics.r2_scorer(model, *data):
        with pytest.warns(UserWarning, match="paired by position"):
            call(X, y[::-1])
    with pytest.warns(UserWarning, match="X and given hold"):
        GPRNRegressor(1, private_kernel=None).fit(X, y).predict(X, given=y[::-1])
    with pytest.warns(UserWarning, match="X and y hold"):
        model.fit(X, y[::-1])
    with pytest.warns(UserWarning, match="y and y_err hold"):
        model.fit(X.to_numpy(), y, y_err=y.abs()[::-1])


DATES = pd.to_datetime(["2020-01-01", "2020-01-02"])
EQUAL_LABELS = [
    ([1, 2], [1.0, 2.0]),
    ([False, True], [0, 1]),
    ([0.1, 0.2], np.float32([0.1, 0.2])),
    ([0.5, 2.0], [Decimal("0.50"), Decimal(2)]),
    ([2**60, 2**60 + 1], np.uint64([2**60, 2**60 + 1])),
    (DATES.as_unit("s"), DATES.as_unit("ns")),
    (DATES, DATES.date),
    (DATES.tz_localize("UTC"), DATES.tz_localize("UTC").tz_convert("Asia/Tokyo")),
    (pd.interval_range(0, 2), pd.interval_range(0.0, 2.0)),
]


@pytest.mark.parametrize(("fitted", "asked"), EQUAL_LABELS)
def test_labels_are_compared_by_value(fitted, asked):
    assert encoded(column(pd.Categorical(fitted)), column(pd.Categorical(asked))).tolist() == [0, 1]


def test_labels_of_another_sort_are_not_taken_for_unseen():
    numbers, texts = column(pd.Categorical([1, 2])), column(pd.Categorical(["1", "2"]))
    assert encoded(numbers, column([2, 1])).tolist() == [1, 0]
    for pair in (numbers, texts), (texts, numbers):
        with pytest.raises(ValueError, match="'x' .* as labels in fit"):
            encoded(*pair)
    mixed = column(pd.Categorical([1, "1"]))
    assert len(set(encoded(mixed, mixed))) == 2


@pytest.mark.parametrize(
    "text",
    "2010Q1|2010-q1|Q1 2010|Q1-10|1Q10|10Q1|FY2010|FY10|FY2010/11|FY2010 Q1|2020-W10|2020W10|"
    "2020-W10-3|Week 10, 2020|2010M01|2010H1|H1 2010|1st quarter 2010|Jan-10|März 2010|2010年1月|"
    "Monday, 3rd May 2010|2010-01-01 10:00 CET|2010–11|1,5".split("|"),
)
def test_periods_as_text_are_refused(text):
    with pytest.raises(ValueError, match="'x' of X holds numbers or dates as text"):
        Schema(column([text]))
    assert Schema(column(pd.Categorical([text]))).kinds == ["category"]


@pytest.mark.parametrize(
    "text",
    ["Q1", "W10", "Q101", "H1N1", "S2000", "Market 1", "Decile 3", "May", "1st", "Site 2010"],
)
def test_other_text_is_a_label(text):
    assert Schema(column([text])).kinds == ["text"]


def test_numbers_as_text_are_refused_with_the_cell_at_fault():
    with pytest.raises(ValueError, match="and also '#DIV/0!'"):
        Schema(column(["1.5", "#DIV/0!", "2.5"]))
    weights = [f"{number / 2} kg" for number in range(12)] * 3
    with pytest.raises(ValueError, match="numbers or dates as text"):
        Schema(column(weights))
    assert Schema(column(weights[:3])).kinds == ["text"]


@pytest.mark.parametrize("other", ["köln", " Köln ", "Köln.", "Ko\u0308ln", "\uff2böln"])
def test_labels_that_look_alike_get_a_warning(other):
    with pytest.warns(UserWarning, match="different labels"):
        Schema(column(["Köln", other]))
    with pytest.warns(UserWarning, match="different labels"):
        assert encoded(column(["Köln", "Bonn"]), column([other])) < 0
    with warnings.catch_warnings(action="error"):
        Schema(column(pd.Categorical(["Köln", other])))


@pytest.mark.parametrize("frequency", ["Y", "Q", "M", "W", "h"])
def test_periods_are_the_dates_on_which_they_start(frequency):
    periods = pd.period_range("2015-01-01", periods=5, freq=frequency)
    starts = column(periods.to_timestamp())
    for form in column(periods), column(periods).astype(object), column(periods).to_numpy():
        assert_array_equal(encoded(form, form), encoded(starts, starts))
        assert_array_equal(input_columns(form, None)[0][0], starts.x)


def test_zoned_and_plain_times_do_not_mix():
    plain, zoned = column(DATES), column(DATES.tz_localize("America/Chicago"))
    for convert in lambda X: X, pl.from_pandas, lambda X: X.astype(object).to_numpy():
        for pair in (plain, zoned), (zoned, plain):
            with pytest.raises(ValueError, match="time zone in fit"):
                encoded(*map(convert, pair))
    with pytest.raises(ValueError, match="mixes times with and without"):
        Schema(column([plain.x[0], zoned.x[1]]))
    with pytest.warns(UserWarning, match="several zones"):
        Schema(column([zoned.x[0], zoned.x[1].tz_convert("Asia/Tokyo")]))


@settings(max_examples=4)
@given(
    st.sampled_from(["Europe/Berlin", "America/Sao_Paulo", "Australia/Lord_Howe", "Asia/Kolkata"]),
    st.sampled_from([ZoneInfo, dateutil.tz.gettz]),
    st.integers(1960, 2030),
)
def test_clocks_show_what_pandas_shows(name, zone, year):
    times = pd.date_range(f"{year}-01-02", periods=8700, freq="h", tz="UTC")
    X, shown = column(times.tz_convert(zone(name))), times.tz_convert(name).tz_localize(None)
    schema = Schema(X)
    assert_allclose(
        schema.wall_times(schema.encode(X), 0), encoded(column(shown), column(shown)), 0, 1e-9
    )


def test_cycles_follow_the_clock_and_distances_real_time():
    X = column(pd.to_datetime(["2023-03-25 08:00", "2023-03-26 08:00"]).tz_localize("CET"))
    for frame in X, pl.from_pandas(X):
        assert_allclose(Periodic(0.1, period=DAY)(frame)[0, 1], 1)
        assert_allclose(RBF(DAY)(frame)[0, 1], np.exp(-0.5 * (23 / 24) ** 2))


def test_the_markov_solver_follows_the_clock_too():
    times = pd.date_range("2023-10-26", periods=130, freq="h", tz="Europe/Berlin")
    X, truth = column(times), np.sin(times.hour.to_numpy() * np.pi / 12)
    y = truth + np.random.default_rng(0).normal(0, 0.02, 130)
    kernel = Matern(50 * DAY) * Periodic(2.0, period=DAY) + White(0.02)
    later = column(times[100:].tz_convert("Asia/Tokyo"))
    dense, markov = (
        GPRegressor(kernel, solver=solver, optimize=False).fit(X[:60], y[:60]).predict(later)
        for solver in ("dense", "markov")
    )
    assert_allclose(markov, dense, atol=1e-3)
    assert np.abs(markov - truth[100:]).max() < 0.08  # an hour's shift would be 0.26


C, SMOOTH = sk.ConstantKernel(4.0, "fixed"), sk.RBF(1.0, "fixed")


@pytest.mark.parametrize(
    "kernel",
    [
        C * SMOOTH**2,
        C**2 * SMOOTH,
        (C * SMOOTH) ** 3,
        (C + C * SMOOTH) * sk.Matern(3.0, "fixed"),
        C * (SMOOTH + sk.DotProduct(1.0, "fixed") ** 2),
        sk.ConstantKernel(2.0, (2.0, 2.0)) * sk.RBF(0.7, (0.7, 0.7)),
    ],
    ids=repr,
)
def test_converted_kernels_keep_what_was_fixed(kernel):
    (X, y), kernel = sine(20), kernel + sk.WhiteKernel(0.01, "fixed")
    ours, theirs = GPRegressor(kernel), GaussianProcessRegressor(kernel, optimizer=None)
    ours, theirs = (m.fit(X, y).predict([[0.5], [9.0]], return_std=True)[1] for m in (ours, theirs))
    assert_allclose(ours, theirs, rtol=1e-5)


def test_a_fixed_amplitude_holds_on_one_reading_too():
    model = GPRegressor(C * SMOOTH + sk.WhiteKernel(0.01, "fixed")).fit([[0.0]], [3.0])
    assert_allclose(model.predict([[50.0]], return_std=True, noise=False)[1], 2)


def test_the_evidence_is_not_given_for_other_values_than_those_asked():
    (X, y), kernel = sine(20), sk.ConstantKernel() * sk.RBF() + sk.WhiteKernel()
    model, theta = GPRegressor(kernel).fit(X, y), np.log([2.0, 0.3, 0.1])
    with pytest.raises(ValueError, match="takes no theta"):
        model.log_marginal_likelihood(theta)
    cure = GPRegressor(kernel.clone_with_theta(theta), optimize=False).fit(X, y)
    theirs = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y - y.mean())
    assert_allclose(cure.log_marginal_likelihood_, theirs.log_marginal_likelihood(theta), 1e-6)


@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e200])
@pytest.mark.parametrize("make", [GPRegressor, GPRNRegressor, LogSumExpGPRegressor])
def test_equal_readings_are_as_sure_as_their_errors_allow(make, unit):
    X, y, errors = np.arange(4.0)[:, None], np.array([4, 4, 4, np.nan]), np.array([1, 2, 2, 0.1])
    level = 1.5**-0.5
    model = pickle.loads(pickle.dumps(make().fit(X, unit * y, unit * errors)))
    assert_allclose(model.predict([[9.0]], return_std=True), [[4 * unit], [level * unit]])
    assert_allclose(model.log_density([[9.0]], [5 * unit]), norm(4, level).logpdf(5) - np.log(unit))
    draws = model.sample_y(X, 2000, 0) / unit
    assert_allclose([draws.std(), np.ptp(draws, axis=0).max()], [level, 0], rtol=0.06)
    once = make().fit(X[2:], unit * y[2:], unit * errors[2:])
    assert_allclose(once.predict(X, return_std=True)[1], 2 * unit)


@pytest.mark.parametrize("make", [GPRegressor, GPRNRegressor, LogSumExpGPRegressor])
def test_nearly_equal_readings_are_not_much_surer(make):
    X = np.linspace(0, 1, 9)[:, None]
    model = make().fit(X, 4 + 1e-9 * np.cos(40 * X[:, 0]), y_err=0.3)
    assert 0.06 < model.predict([[0.5]], return_std=True, noise=False)[1] < 0.3


def test_equal_readings_beside_others():
    X, Y = related_outputs(16)
    Y[:, 1] = 4.0
    network = GPRNRegressor(1).fit(X, Y, y_err=0.2)
    assert_allclose(network.predict(X, return_std=True)[1][:, 1], 0.05)
    assert_allclose(network.output_covariance(X)[:, 1, 1], 0.05**2)
    left_out = GPRegressor(RBF()).fit(X, Y, y_err=0.2).predict_loo(return_std=True)[1]
    assert_allclose(left_out[:, 1], 0.2 * np.sqrt(1 + 1 / 15))


def test_no_seed_follows_the_global_one():
    (X, y), gappy = sine(20), [[1, 2], [2, np.nan], [3, 5], [4, 9]]
    model, imputer = GPRegressor(RBF()).fit(X, y), GaussianImputer().fit(gappy)
    for draw in lambda: model.sample_y(X), lambda: imputer.sample(gappy), lambda: make_peaks()[1]:
        np.random.seed(1)  # noqa: NPY002
        first, second = draw(), draw()
        np.random.seed(1)  # noqa: NPY002
        assert_array_equal(draw(), first)
        assert not np.array_equal(first, second)
