"""Forecasts from the default kernel of a network's shared nodes."""

import numpy as np
import pandas as pd
import pytest

from skgprn import GPRNRegressor


@pytest.mark.parametrize("times", [pd.date_range("2010", periods=180, freq="MS"), np.arange(180)])
def test_a_shared_drift_goes_on(times):
    rng, X = np.random.default_rng(0), pd.DataFrame({"time": times})
    level = np.cumsum(rng.normal(0.05, 0.08, 180))
    truth = level[:, None] * [1.0, -2.0, 0.5]
    model = GPRNRegressor(n_nodes=1).fit(X[:120], rng.normal(truth, 0.3)[:120])
    drift = (truth[119] - truth[0]) / 119  # the estimate for a random walk
    np.testing.assert_allclose(model.predict(X[-1:])[0] - truth[119], 60 * drift, rtol=0.25)


def test_each_of_many_related_walks_goes_on_from_its_own_level():
    rng, X = np.random.default_rng(0), np.arange(81.0)[:, None]
    Y = np.cumsum(rng.normal(0, 0.5, (81, 44)) + rng.normal(size=(81, 1)), axis=0)
    errors = GPRNRegressor().fit(X[:80], Y[:80]).predict(X[80:]) - Y[80]
    assert errors.std() < 1.15 * np.std(Y[80] - Y[79])  # the last value is the best forecast
