"""The kinds of network that version 0.2.0 could store, beyond those in `format_2.xz`.

That version made the file, by running this module. No later one can make it again.
"""

import lzma
import pickle
import warnings
from pathlib import Path

import numpy as np

from skgprn import GPRNRegressor
from skgprn import kernels as k
from tests.stored.cases import answers, split

PATH = Path(__file__).parent / "networks_0.2.0.xz"


def tables():
    """Return each table as X and y."""
    rng = np.random.RandomState(1)
    X, t = rng.uniform(size=(66, 3)), rng.permutation(np.linspace(0, 1, 86))[:, None]
    own = np.column_stack([np.sin(6 * X[:, 0]), np.cos(5 * X[:, 1]), 2 * X[:, 2] ** 2])
    common = np.sin(4 * X[:, :1] + 2 * X[:, 1:2]) * [1.0, -0.8, 0.6]
    beside = np.column_stack([common, own[:, 2] + np.cos(9 * X[:, 2])])
    waves = np.sin(9 * t) * [1.0, -2.0] + rng.normal(0, 0.1, (86, 2))
    wild = waves.copy()
    wild[[7, 40], 0] = 30.0, -25.0
    return {
        "correlated noise": (X, own + rng.normal(0, 0.3, (66, 1)) + rng.normal(0, 0.05, (66, 3))),
        "unrelated": (X, own + rng.normal(0, 0.05, (66, 3))),
        "beside": (X, beside + rng.normal(0, 0.05, (66, 4))),
        "waves": (t, waves),
        "limited": (t, np.maximum(waves, [-np.inf, -1.0])),
        "wild": (t, wild),
        "own wiggles": (t, waves + np.sin(t * [31, 47]) * 0.5),
    }


def recipes():
    """Return each model with the name of its table."""
    return {
        "separate": (GPRNRegressor(), "correlated noise"),
        "nothing shared": (GPRNRegressor(), "unrelated"),
        "beside": (GPRNRegressor(1), "beside"),
        "joint": (GPRNRegressor(1, private_kernel=k.Matern()), "own wiggles"),
        "errors": (GPRNRegressor(), "wild"),
        "student_t": (GPRNRegressor(likelihood="student_t"), "wild"),
        "censored": (GPRNRegressor(), "limited"),
    }


def store():
    stored, data = {}, tables()
    for name, (model, table) in recipes().items():
        (X, y), asked = split(data[table])
        model.fit(X, y, censored=-1 * (y == -1.0) if name == "censored" else None)
        stored[name] = pickle.dumps(model), table, answers(model, *asked)
    PATH.write_bytes(lzma.compress(pickle.dumps(stored)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    store()
