"""`predict_gradient` against the derivative of a GP, written out, and against draws."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skgprn import GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn.kernels import RBF, Matern, OrnsteinUhlenbeck, White


def surface(n, unit=(1.0, 1.0)):
    rng = np.random.default_rng(0)
    X = rng.random((n + 8, 2))
    y = np.sin(5 * X[:, 0]) + X[:, 1] ** 2 + rng.normal(0, 0.1, len(X))
    return X[:n] * unit, y[:n], X[n:] * unit


@pytest.mark.parametrize("unit", [(1.0, 1.0), (1e-6, 1e7)])
@pytest.mark.parametrize("nu", [1.5, np.inf])
def test_slopes_are_those_of_the_derivative_process(nu, unit):
    (X, y, new), lengths = surface(60, unit), np.array([0.3, 0.8]) * unit
    kernel = Matern(list(lengths), nu=nu, amplitude=1.0)
    model = GPRegressor(kernel + White(0.1), optimize=False).fit(X, y)
    offsets = (new[:, None] - X) / lengths
    r = np.linalg.norm(offsets, axis=2, keepdims=True)
    rate, prior = (3 * np.exp(-(3**0.5) * r), 3) if nu == 1.5 else (np.exp(-(r**2) / 2), 1)
    cross = (-rate * offsets / lengths).mT
    solved = cross @ np.linalg.inv(kernel(X) + 0.01 * np.eye(len(X)))
    slope, std = model.predict_gradient(new, return_std=True)
    assert_allclose(slope * unit, solved @ (y - y.mean()) * unit, atol=1e-4)
    assert_allclose(std**2, prior / lengths**2 - (solved * cross).sum(axis=2), rtol=0.01)


@pytest.mark.parametrize("solver", ["neighbors", "low_rank"])
def test_approximate_solvers_give_the_slopes_without_jumps(solver):
    X, y, _ = surface(1200)
    X[:2], grid = [[0, 0], [1, 1]], np.mgrid[1:8, 1:4].reshape(2, -1).T / [8, 4]  # tiles' borders
    kernel = (Matern(0.4, amplitude=1.0) if solver == "neighbors" else RBF(0.4)) + White(0.1)
    (slope, std), (exact, spread) = (
        GPRegressor(kernel, optimize=False, solver=name).fit(X, y).predict_gradient(grid, True)
        for name in (solver, "dense")
    )
    assert np.abs((slope - exact) / spread).max() < 0.5
    assert_allclose(std, spread, rtol=0.15)


@pytest.mark.parametrize("name", ["warp", "counts", "events", "network"])
def test_slopes_agree_with_predictions_and_draws(name):
    (X, y, new), kernel = surface(80), RBF(0.4)
    model, y = {
        "warp": (GPRegressor(kernel, warp="log"), np.exp(y)),
        "counts": (GPRegressor(kernel, likelihood="poisson"), np.round(20 * np.exp(y))),
        "events": (LogSumExpGPRegressor(kernels=[RBF(2.0), kernel]), y),
        "network": (
            GPRNRegressor(1, node_kernel=kernel),
            np.column_stack([y, 3 - 2 * y[::-1] / 9 + y]),
        ),
    }[name]
    slope, std = model.fit(X, y).predict_gradient(new, return_std=True)
    rows = np.vstack([new - [1e-3, 0], new + [1e-3, 0]])
    low, high = np.split(model.predict(rows, noise=False), 2)
    assert slope.shape == std.shape == (*low.shape, 2)
    assert_allclose(slope[..., 0], (high - low) / 2e-3, rtol=1e-2, atol=1e-2)
    low, high = np.split(model.sample_y(rows, 3000, random_state=0, noise=False), 2)
    assert_allclose(std[..., 0], ((high - low) / 2e-3).std(axis=-1), rtol=0.2)


def test_dates_are_per_day_and_labels_have_no_slope():
    hours = pd.date_range("2020-01-01", periods=200, freq="h")
    X = pd.DataFrame({"shop": ["a", "b"] * 100, "time": hours, "open": 1.0})
    y = 3 * np.arange(200) / 24 + np.random.default_rng(0).normal(0, 0.05, 200)
    kernel = Matern(nu=2.5, columns="time") + OrnsteinUhlenbeck(
        0.1, amplitude=0.01, columns="time", fixed=["length_scale", "amplitude"]
    )
    slope, std = GPRegressor(kernel).fit(X, y).predict_gradient(X[90:95], return_std=True)
    assert np.isnan(slope[:, 0]).all() and np.isnan(std[:, 0]).all()
    assert_allclose(slope[:, 1], 3, atol=0.3)
    assert_allclose(std[:, 1], 24 * 0.01 * np.sqrt(2 - 2 * np.exp(-10 / 24)), rtol=0.1)
    assert not slope[:, 2].any()


def test_unused_columns_cost_nothing_but_an_exposure_has_a_slope(monkeypatch):
    X = np.random.default_rng(0).uniform(1, 2, (40, 30))
    y, kernel = np.round(20 * X[:, 0] * X[:, 1]), RBF(columns=[0])
    model = LogSumExpGPRegressor(kernels=[kernel], likelihood="poisson", exposure=1).fit(X, y)
    assert_allclose(model.predict_gradient(X[:3])[:, 1], model.predict(X[:3]) / X[:3, 1])
    model, sizes = GPRegressor(kernel).fit(X, y), []
    mean = model._groups[0][1].mean
    monkeypatch.setattr(model._groups[0][1], "mean", lambda X: sizes.append(len(X)) or mean(X))
    slope = model.predict_gradient(X[:3])
    assert slope[:, 0].all() and not slope[:, 1:].any() and sum(sizes) < 3 * 10


def test_a_column_that_only_the_weights_read_has_its_slopes():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 3, (80, 2))
    Y = np.sin(X[:, :1]) * np.column_stack([np.cos(2 * X[:, 1]), 2 + np.sin(2 * X[:, 1])])
    model = GPRNRegressor(
        1, node_kernel=RBF(columns=0), weight_kernel=RBF(columns=1), private_kernel=None
    ).fit(X, rng.normal(Y, 0.05))
    below, above = model.predict([[1.5, -1e-4], [1.5, 1e-4]])
    assert_allclose(
        model.predict_gradient([[1.5, 0.0]])[0, :, 1], (above - below) / 2e-4, atol=1e-3
    )
    near, far = (model.predict_gradient([[1.5, at]], True)[1][0, :, 1] for at in (0.0, 50.0))
    assert (far > 2 * near).all()
