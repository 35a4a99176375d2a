"""Fill gaps in real related outputs, beside separate GPs, the imputer and GPyTorch's LMC."""

from functools import partial

import numpy as np
import pandas as pd

import skgprn
from benchmarks import peers
from benchmarks.harness import coverage, main, rmse, timed

TABLES = "athletes care_visits colleges liver_labs menu meuse personality quakes walker_lake"
SERIES = "air_sensors dust_stations madrid_transport transformer valencia_air"


def with_gaps(bench, name):
    """Return X, Y and the cells to hide: a quarter, or on a series a twentieth and a stretch."""
    table, rng = bench.read(f"related/{name}"), np.random.default_rng(0)
    is_output = table.columns.str.startswith("y_")
    X, Y = table.loc[:, ~is_output], table.loc[:, is_output].to_numpy(float)
    if "date" not in X:
        labels = dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category")
        return X.astype(labels), Y, rng.random(Y.shape) < 0.25
    hidden, rows, length = rng.random(Y.shape) < 0.05, np.arange(len(Y))[:, None], len(Y) // 8
    starts = rng.integers(len(Y) - length, size=Y.shape[1])
    hidden |= (starts <= rows) & (rows < starts + length)
    return X.assign(date=pd.to_datetime(X["date"])), Y, hidden


def as_numbers(X):
    if "date" in X:
        return ((X["date"] - X["date"].min()) / pd.Timedelta(days=1)).to_numpy()[:, None]
    return pd.get_dummies(X, drop_first=True).to_numpy(float)


def fill(bench, name):
    X, Y, hidden = with_gaps(bench, name)
    seen, truth = np.where(hidden, np.nan, Y), np.where(hidden, Y, np.nan)

    def figures(fit_and_fill):
        filled, seconds = timed(fit_and_fill)
        errors = rmse(filled, truth, axis=0) / np.nanstd(Y, axis=0)
        return {"error": errors.mean(), "CPU seconds": seconds}

    def ours():
        model, scored = skgprn.GPRNRegressor(), ~np.isnan(truth)
        found = figures(lambda: model.fit(X, seen).predict(X, given=seen))
        lower, upper = model.predict_quantiles(X, [0.05, 0.95], given=seen)[scored].T
        return found | {"90% coverage": coverage(truth[scored], lower, upper)}

    def imputed():
        table = np.column_stack([as_numbers(X), seen])
        return skgprn.GaussianImputer().fit_transform(table)[:, -Y.shape[1] :]

    rivals = {
        "GPRegressor": lambda: figures(lambda: skgprn.GPRegressor().fit(X, seen).predict(X)),
        "GaussianImputer": lambda: figures(imputed),
    }
    if Y.size < 2000:  # the exact LMC is cubic in the cells
        rivals["GPyTorch LMC"] = lambda: figures(lambda: peers.gpytorch.lmc(as_numbers(X), seen))
    bench.compare(name, ours, rivals)


if __name__ == "__main__":
    main(__doc__, **{name: partial(fill, name=name) for name in f"{TABLES} {SERIES}".split()})
