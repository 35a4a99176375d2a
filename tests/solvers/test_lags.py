"""Gram matrices that are looked up by lag, and rows that repeat, against direct evaluation."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skgprn._inputs import Schema
from skgprn._parameters import Parameters
from skgprn._solvers.labels import distinct_rows
from skgprn._solvers.lags import LowerGram, _grid
from skgprn.kernels import RBF, Calendar, Linear, Matern, Periodic, RationalQuadratic
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._series import SeriesFactors
from skgprn.kernels._terms import gram

DAILY = Periodic(0.7, period=pd.Timedelta(days=1), columns="time", fixed="period")
MIXED = (
    Matern(2.0, columns="time")
    + Periodic(0.9, period=0.7, columns="time") * RationalQuadratic(3.0, columns="time")
    + DAILY * Calendar()
    + RBF(columns="price")
    + Linear(columns="time")
)


def bound(kernel, times):
    frame = pd.DataFrame({"time": times, "price": np.random.default_rng(0).random(len(times))})
    schema = Schema(frame)
    binder = Binder(schema, X := schema.encode(frame), Parameters())
    return binder.bind(as_kernel(kernel)).terms, binder.table.start, X


@pytest.mark.parametrize("kernel", [MIXED, DAILY], ids=["mixed", "stationary"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("jitter", ["0s", "1s"])
def test_values_and_gradients_equal_the_direct_ones(kernel, zone, jitter):
    rng = np.random.default_rng(1)
    hours = pd.date_range("2024-03-20", periods=600, freq="h", tz=zone)  # the clocks change
    times = hours[rng.integers(600, size=300)] + pd.Timedelta(jitter) * np.eye(300, dtype=int)[7]
    terms, x, X = bound(kernel, times)
    assert (_grid(X[:, 0]) is not None) == (jitter == "0s")
    (expected, adjoint), weights = gram(terms, x, X, X), np.tril(rng.normal(size=(300, 300)))
    found, tiles = LowerGram(terms, X)(x, differentiable=True)
    assert_allclose(np.tril(found), np.tril(expected), atol=1e-8)
    wanted, grad = np.zeros((2, len(x)))
    adjoint(weights, wanted)
    for rows, own in tiles:
        own(weights[rows, : rows.stop].copy(), grad)
    assert_allclose(grad, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("first", "step"), [(1.7e12, 1000.0), (1.7e9, 0.001), (-3.0, 0.1)])
def test_times_far_from_zero_lose_no_digits(first, step):
    terms, x, X = bound(RBF(10 * step, columns="time"), first + step * np.arange(150))
    assert_allclose(np.tril(LowerGram(terms, X)(x)[0]), np.tril(gram(terms, x, X, X)[0]), 0, 1e-12)


def test_compressed_times_and_scaled_series_are_not_stationary():
    terms, x, X = bound(
        Matern(9.0, columns=0, tails={0: (0, 20, 20)}) + RBF(5.0, columns=0), np.arange(150)
    )
    X[:, 1] = np.arange(150) % 2
    signal = SeriesFactors(np.array([1]), np.array([[0.0], [1.0]]), np.array([1.0, 9.0, 5.0]))
    terms[1] = replace(terms[1], signal=signal)
    assert_allclose(np.tril(LowerGram(terms, X)(x)[0]), np.tril(gram(terms, x, X, X)[0]))


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_a_weekend_shape_tells_apart_only_the_hours_of_three_kinds_of_day(zone):
    hours = pd.date_range("2024-03-01", periods=1400, freq="h", tz=zone)
    terms, x, X = bound(DAILY * Calendar(["Sat", "Sun"]), hours)
    rows, places = distinct_rows(terms, x, X)
    assert len(rows) == 3 * 24
    assert_allclose(gram(terms, x, rows, X)[0][places], gram(terms, x, X, X)[0], atol=1e-8)
