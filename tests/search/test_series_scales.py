"""Each series of a panel has its own size of noise and of signal, pooled where it has few rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GPRegressor


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def panel(n_days, names):
    days = pd.date_range("2021-03-01", periods=n_days)
    return pd.MultiIndex.from_product([names, days], names=["shop", "day"]).to_frame(index=False)


@pytest.mark.parametrize(("n_days", "unit"), [(50, 1e-4), (150, 1e5)])
def test_every_call_gives_each_series_its_own_noise(n_days, unit, rng):
    X, noise = panel(n_days, list("abcd")), np.array([0.1, 0.3, 1.0, 3.0])
    y = unit * rng.normal(0, noise.repeat(n_days))
    model = pickle.loads(pickle.dumps(GPRegressor().fit(X, y)))
    last = X[n_days - 1 :: n_days]
    mean, std = model.predict(last, return_std=True)
    assert_allclose(std / unit, noise, rtol=0.3)
    low, high = model.predict_quantiles(last, stats.norm.cdf([-1, 1])).T
    assert_allclose((high - low) / 2 / unit, noise, rtol=0.3)
    assert_allclose(model.sample_y(last, 3000, random_state=0).std(axis=1), std, rtol=0.2)
    assert_allclose(np.diag(model.predict(last, return_cov=True)[1]), std**2, rtol=0.05)
    assert_allclose(model.predict_loo(return_std=True)[1][n_days - 1 :: n_days], std, rtol=0.2)
    density = model.log_density(last, mean)
    assert_allclose(density, stats.norm.logpdf(0, 0, unit * noise), atol=0.3)


def test_series_of_equal_noise_share_it(rng):
    X = panel(12, [f"shop {k}" for k in range(20)])
    std = GPRegressor().fit(X, rng.normal(size=len(X))).predict(X[11::12], return_std=True)[1]
    assert std.max() < 1.02 * std.min()


@pytest.mark.parametrize("likelihood", ["auto", "poisson"])
def test_steady_and_lumpy_counts_keep_their_means_and_spreads(likelihood, rng):
    X = panel(80, list("abcdef"))
    y = np.r_[rng.poisson(20, 160), rng.negative_binomial(0.2, 0.1, 320)]
    model, last = GPRegressor(likelihood=likelihood).fit(X, y), X[79::80]
    mean = model.predict(last)
    assert_allclose(mean[:2], 20, rtol=0.1)
    assert_allclose(model.predict(X[160:]).mean(), y[160:].mean(), rtol=0.2)
    assert_allclose(model.predict_quantiles(last, [0.95])[:2, 0], 28, rtol=0.12)
    low, high = model.predict_quantiles(last, [0.001, 0.999], noise=False).T
    assert ((low < mean) & (mean < high)).all()


@pytest.mark.parametrize(("n_days", "unit"), [(35, 1e3), (120, 1e-2)])
def test_a_calm_series_beside_volatile_ones_keeps_its_narrow_forecasts(n_days, unit, rng):
    X, steps = panel(n_days + 9, list("abcd")), np.array([0.03, 0.1, 1.0, 3.0])
    walks = (steps[:, None] * rng.normal(size=(4, n_days + 9))).cumsum(axis=1).ravel()
    past = (X.day < X.day[n_days]).to_numpy()
    fitted = GPRegressor().fit(X[past], unit * walks[past])
    model, last = pickle.loads(pickle.dumps(fitted)), X[n_days + 8 :: n_days + 9]
    std = model.predict(last, return_std=True)[1]
    assert_allclose(np.log(std / unit), np.log(3 * steps), atol=0.8)  # a walk of nine steps
    assert_allclose(std, fitted.predict(last, return_std=True)[1])
    assert_allclose(np.diag(model.predict(last, return_cov=True)[1]), std**2, rtol=0.05)
    assert_allclose(model.sample_y(last, 3000, random_state=0).std(axis=1), std, rtol=0.2)
