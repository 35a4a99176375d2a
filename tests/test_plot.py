"""What the displays draw is what the estimators answer."""

import ast
import datetime
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.collections import PathCollection, QuadMesh
from matplotlib.dates import ConciseDateFormatter
from matplotlib.text import Text
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skgprn
from skgprn import GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn.datasets import make_gprn, make_log_sum_exp
from skgprn.kernels import RBF
from skgprn.metrics import interval_coverage
from skgprn.plot import (
    CalibrationDisplay,
    ComponentDisplay,
    CorrelationDisplay,
    EventDisplay,
    ExcessDisplay,
    NetworkDisplay,
    PredictionDisplay,
    TraceDisplay,
)
from tests.models import SHORT, short_chains, sine

# Between two dollar signs matplotlib would read each of these as broken mathematics.
FEATURE, OUTPUTS = "$ per $^", ["_cost $_$", "b", r"$\c$"]


@pytest.fixture(autouse=True)
def no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def network():
    """A pipeline with changing weights, and its unsorted data with gaps."""
    X, Y = make_gprn(60, weight_length_scale=0.4, random_state=0)
    Y[::4, 0] = np.nan
    X, Y = pd.DataFrame(100 * X, columns=[FEATURE]), pd.DataFrame(Y, columns=OUTPUTS)
    return make_pipeline(StandardScaler(), GPRNRegressor(2, weight_kernel=RBF())).fit(X, Y), X, Y


@pytest.fixture(scope="module")
def counts():
    X, y = make_log_sum_exp(30, likelihood="poisson", random_state=0)
    model = LogSumExpGPRegressor(likelihood="poisson", n_warmup=10, n_draws=10, random_state=0)
    return model.fit(X, y), X, y


def assert_line(line, x, values):
    x = np.ravel(x)
    assert_allclose(line.get_xydata(), np.column_stack([x, values])[np.argsort(x)])


def assert_band(band, x, lower, upper):
    corners = np.column_stack([np.tile(np.ravel(x), 2), np.append(lower, upper)])
    assert_allclose(np.unique(band.get_paths()[0].vertices, axis=0), np.unique(corners, axis=0))


def texts(display):
    display.figure_.canvas.draw()
    return [text.get_text() for text in display.figure_.findobj(Text)]


@pytest.mark.parametrize("noise, conditioned", [(True, False), (False, False), (True, True)])
def test_prediction_through_a_pipeline(network, noise, conditioned):
    pipeline, X, Y = network
    options = {"noise": noise, "given": Y if conditioned else None}
    display = PredictionDisplay.from_estimator(
        pipeline, X, Y[OUTPUTS[::-1]], outputs=["b", 0], levels=[0.5, 0.8], **options
    )
    mean = pipeline.predict(X, **options)
    ends = pipeline[-1].predict_quantiles(pipeline[0].transform(X), [0.1, 0.9], **options)
    for panel, j in enumerate([1, 0]):
        assert_line(display.lines_[panel], X, mean[:, j])
        assert_band(display.bands_[panel][1], X, *ends[:, j].T)
        assert_allclose(display.points_[panel].get_offsets(), X.join(Y[OUTPUTS[j]]).dropna())
    assert {FEATURE, OUTPUTS[0], "80% interval"} <= set(texts(display))


def test_prediction_of_a_search_on_a_grid_and_drawn_again():
    X, Y = make_gprn(30, n_features=2, random_state=0)
    y, grid = np.exp(Y[:, 0]), np.column_stack([np.full(9, 0.5), np.linspace(0, 1, 9)])
    search = GridSearchCV(GPRegressor(RBF()), {"warp": ["log"]}, cv=2).fit(X, y)
    display = PredictionDisplay.from_estimator(search, X, y, grid=grid, feature=1)
    _, ax = plt.subplots()
    display.plot(ax, color="red")
    assert_line(ax.lines[0], grid[:, 1], search.predict(grid))
    assert_allclose(display.points_[0].get_offsets(), np.column_stack([X[:, 1], y]))
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.lines[0].get_color()) == ("x1", "y", "red")


DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(days=3 * k) for k in range(12)]


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"day": pd.to_datetime(DAYS)}),
        pd.DataFrame({"day": pd.to_datetime(DAYS, utc=True).tz_convert("Asia/Tokyo")}),
        pd.DataFrame({"day": DAYS}),
        pl.DataFrame({"day": DAYS}),
    ],
)
def test_dates_stay_dates(X):
    y = np.sin(np.arange(12.0))
    display = PredictionDisplay.from_estimator(GPRegressor(RBF()).fit(X, y), X, y)
    assert_array_equal(display.lines_[0].get_xdata(), np.array(DAYS, "datetime64[us]"))
    assert isinstance(display.axes_[0].xaxis.get_major_formatter(), ConciseDateFormatter)
    assert {"day", "Feb"} <= set(texts(display))


def test_components_of_counts(counts):
    model, X, y = counts
    display = ComponentDisplay.from_estimator(model, X, y, n_std=5)
    mean, std = model.predict_components(X, return_std=True)
    assert (mean < 5 * std).any()
    for k in range(2):
        assert_line(display.lines_[k], X, mean[:, k])
        lower, upper = (mean - 5 * std)[:, k].clip(0), (mean + 5 * std)[:, k]
        assert_band(display.ax_.collections[k], X, lower, upper)
    assert_line(display.prediction_line_, X, model.predict(X))


def test_nodes_and_weights(network):
    pipeline, X, _ = network
    display = NetworkDisplay.from_estimator(pipeline, X, outputs=2)
    model, scaled = pipeline[-1], pipeline[0].transform(X)
    weights, std = (values[:, 2] for values in model.predict_weights(scaled, return_std=True))
    for k in range(2):
        assert_line(display.node_lines_[k], X, model.predict_nodes(scaled)[:, k])
        assert_line(display.weight_lines_[0][k], X, weights[:, k])
        assert_band(
            display.axes_[1].collections[k], X, (weights - std)[:, k], (weights + std)[:, k]
        )
    assert f"weights of {OUTPUTS[2]}" in texts(display)


@pytest.mark.parametrize(
    "quantity, part", [("correlation", "predictive"), ("covariance", "signal")]
)
def test_correlation_along_one_input(network, quantity, part):
    pipeline, X, _ = network
    display = CorrelationDisplay.from_estimator(
        pipeline, X, outputs=[2, 0], part=part, covariance=quantity == "covariance"
    )
    matrices = getattr(pipeline[-1], f"output_{quantity}")(pipeline[0].transform(X), part)
    assert_line(display.artist_, X, matrices[:, 2, 0])
    assert f"{part} {quantity}\nof {OUTPUTS[2]} and {OUTPUTS[0]}" in texts(display)


def test_correlation_maps():
    X, Y = make_gprn(40, n_features=2, n_outputs=2, node_length_scale=0.5, random_state=0)
    model = GPRNRegressor(1).fit(X, pd.DataFrame(Y, columns=OUTPUTS[:2]))
    grid = np.dstack(np.meshgrid(np.linspace(0, 1, 4), np.linspace(0, 1, 3))).reshape(-1, 2)
    image = CorrelationDisplay.from_estimator(model, np.random.default_rng(0).permutation(grid))
    assert isinstance(image.artist_, QuadMesh)
    assert_allclose(
        image.artist_.get_array(), model.output_correlation(grid)[:, 0, 1].reshape(3, 4)
    )
    assert image.name in texts(image)

    points = CorrelationDisplay.from_estimator(model, X, features=[1, 0])
    assert isinstance(points.artist_, PathCollection)
    assert_allclose(points.artist_.get_offsets(), X[:, ::-1])
    assert_allclose(points.artist_.get_array(), model.output_correlation(X)[:, 0, 1])


def test_map_of_both_signs_is_centred_on_zero():
    display = CorrelationDisplay(
        coordinates=[np.arange(2.0)] * 2,
        values=np.array([-0.2, 0.7]),
        feature_names=["a", "b"],
        name="",
    )
    assert display.plot().artist_.get_clim() == (-0.7, 0.7)


def test_calibration_matches_the_metric(network):
    pipeline, X, Y = network
    display = CalibrationDisplay.from_estimator(pipeline, X, Y, levels=[0.3, 0.8])
    for line, name in zip(display.lines_, OUTPUTS, strict=True):
        alone = Y[[name]].reindex(columns=OUTPUTS)
        assert_line(
            line, [0.3, 0.8], [interval_coverage(pipeline, X, alone, p) for p in (0.3, 0.8)]
        )
    assert set(OUTPUTS) <= set(texts(display))


def test_calibration_skips_given_cells_and_keeps_earlier_models(network):
    pipeline, X, Y = network
    first = CalibrationDisplay.from_estimator(pipeline, X, Y, outputs=0)
    second = CalibrationDisplay.from_estimator(
        pipeline, X, Y, given=Y.assign(b=np.nan), name="given", ax=first.ax_
    )
    assert [text.get_text() for text in second.ax_.get_legend().get_texts()] == [
        OUTPUTS[0],
        "given",
    ]


@short_chains
def test_traces():
    model = LogSumExpGPRegressor(inference="mcmc", **SHORT).fit(*sine(30))
    display = TraceDisplay.from_estimator(make_pipeline(model), names="mean")
    for k, lines in enumerate(display.lines_):
        assert_allclose([line.get_ydata() for line in lines], model.draws_["mean"][:, :, k])
    assert [ax.get_title("left") for ax in display.axes_] == ["mean[0]", "mean[1]"]
    n_values = sum(draws[0, 0].size for draws in model.draws_.values())
    assert len(TraceDisplay.from_estimator(model).axes_) == n_values


def test_mistakes_are_named(network):
    pipeline, X, Y = network
    for options, message in [
        ({"feature": "time"}, "no column 'time'"),
        ({"outputs": 3}, "no output 3"),
        ({"levels": 90}, "between 0 and 1"),
        ({"y": Y["b"]}, "y has 1 outputs"),
        ({"y": Y[:5]}, "inconsistent numbers"),
        ({"ax": plt.subplots()[1]}, "needs 3 axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            PredictionDisplay.from_estimator(pipeline, X, **options)
    with pytest.raises(ValueError, match="two outputs"):
        CorrelationDisplay.from_estimator(pipeline, X, outputs=0)
    with pytest.raises(ValueError, match="no measured value"):
        CalibrationDisplay.from_estimator(pipeline, X, Y, given=Y)
    with pytest.raises(ValueError, match="no draws"):
        TraceDisplay.from_estimator(pipeline)
    with pytest.raises(TypeError, match="predict_components"):
        ComponentDisplay.from_estimator(pipeline, X)
    with pytest.raises(NotFittedError):
        PredictionDisplay.from_estimator(GPRegressor(), X)


def test_the_axis_must_be_one_column_of_numbers():
    X = pd.DataFrame({"x": np.arange(8.0), "site": ["a", "b"] * 4})
    model = GPRegressor(RBF()).fit(X, np.sin(X["x"]))
    with pytest.raises(ValueError, match="Name one column"):
        PredictionDisplay.from_estimator(model, X)
    with pytest.raises(ValueError, match="'site' holds labels"):
        PredictionDisplay.from_estimator(model, X, feature="site")


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"skgprn\[plot\]"):
        TraceDisplay(traces={}).plot()


def test_matplotlib_is_imported_only_inside_functions():
    for path in Path(skgprn.__file__).parent.rglob("*.py"):
        if "matplotlib" in (text := path.read_text(encoding="utf-8")):
            imports = (
                n for n in ast.parse(text).body if isinstance(n, ast.Import | ast.ImportFrom)
            )
            assert not any("matplotlib" in ast.unparse(node) for node in imports), path


def test_bands_of_events_are_quantiles_of_the_draws(counts):
    model, X, y = counts
    order = np.argsort(X[:, 0])
    draws = model.sample_expected(X, 400, random_state=0)[order]
    excess = np.cumsum(y[order, None] - draws, axis=0)
    for display, values in (EventDisplay, draws), (ExcessDisplay, excess):
        ((low, mean, high),) = display.from_estimator(model, X, y, level=0.8).bands
        assert_allclose([low, high], np.quantile(values, [0.1, 0.9], axis=1))
        assert_allclose(mean, values.mean(axis=1))
