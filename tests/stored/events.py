"""Log-sum-exp models as version 0.2.0 stored them, with their totals and their events.

To remake the file, install that version and run this script.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from skgprn import LogSumExpGPRegressor
from skgprn.kernels import RBF, Matern

PATH = Path(__file__).parent / "events_0.2.0.xz"


def tables():
    """Return each table as X, y and a window. RandomState's stream is frozen."""
    rng, t = np.random.RandomState(0), np.arange(120)
    weeks = pd.DataFrame({"date": pd.date_range("2018-01-01", periods=120, freq="7D")})
    usual, wave = np.exp(0.1 * np.cos(t / 8.3)), np.exp(-0.5 * ((t - 80) / 2) ** 2)
    panel = pd.merge(pd.DataFrame({"town": ["Ayr", "Bath"], "people": [1.0, 4.0]}), weeks, "cross")
    window = np.abs(t - 80) < 7
    return {
        "weeks": (weeks, rng.poisson(300 * (usual + wave)), window),
        "panel": (panel, rng.poisson(np.r_[90 * (usual + wave), 400 * usual]), np.tile(window, 2)),
        "dip": (t[:, None] / 10, rng.normal(usual - 2 * wave, 0.05), window),
    }


def recipes():
    events = LogSumExpGPRegressor
    return {
        "dated counts": (events(likelihood="poisson"), "weeks"),
        "dated measurements": (events(), "weeks"),
        "panel": (events(likelihood="poisson", exposure="people"), "panel"),
        "three components": (events(3, likelihood="negative_binomial"), "weeks"),
        "dip": (events(), "dip"),
        "own kernels": (events(kernels=[RBF(3.0), Matern(0.3)], scale=-0.2), "dip"),
    }


def answers(model, X, y, window):
    found = model.find_events()
    return {
        "moments": np.array(model.predict(X[::9], return_std=True)),
        "components": np.array(model.predict_components(X[::9], return_std=True)),
        "excess": model.excess(X[window], y[window]),
        "totals": np.array([found[key] for key in ("excess", "low", "high")]),
        "times": np.array([found[key] for key in ("start", "peak", "end")]).astype(str),
    }


if __name__ == "__main__":
    stored, data = {}, tables()
    for name, (model, table) in recipes().items():
        model.fit(*data[table][:2])
        stored[name] = pickle.dumps(model), table, answers(model, *data[table])
    PATH.write_bytes(lzma.compress(pickle.dumps(stored)))
