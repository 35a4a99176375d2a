"""Store each kind of imputer of version 0.2.0, with rows to ask about and its answers.

To remake the file, install that version and run this script.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from skgprn import GaussianImputer

N_ROWS, N_ASKED = 160, 20


def table():
    """Return a frame with every kind of column, an exact sum, a code and gaps."""
    rng = np.random.RandomState(0)
    z, noise = rng.normal(size=N_ROWS), rng.normal(0, 0.6, (8, N_ROWS))
    skewed, zeros = np.exp(z + noise[0]), np.maximum(z + noise[1], 0)
    grades = np.digitize(z + noise[2], [-1, 0, 1])
    frame = pd.DataFrame({
        "skewed": skewed,
        "zeros": zeros,
        "total": skewed + zeros,
        "coded": np.where(np.arange(N_ROWS) % 15 == 0, -999, 20 + z + noise[3]),
        "stars": pd.array((3 + z + noise[4]).round().clip(1, 5), "Int64"),
        "flag": pd.array(z + noise[5] > 0, "boolean"),
        "grade": pd.Categorical.from_codes(grades, list("dcba"), ordered=True),
        "town": [f"town {i}" for i in (5 * (z + noise[6])).round().astype(int)],
        "day": pd.to_datetime((18_000 + 100 * (z + noise[7])).round(), unit="D"),
    })  # fmt: skip
    return frame.mask(rng.uniform(size=frame.shape) < 0.15)


def store():
    frame, stored = table(), {}
    settings = {
        "default": {},
        "empirical": {"marginals": "empirical"},
        "mixture": {"n_components": 2, "max_value": 30},
        "auto": {"n_components": "auto"},
    }
    for name, options in settings.items():
        own = frame if name == "default" else frame.drop(columns="town")
        imputer, asked = GaussianImputer(random_state=0, **options).fit(own), own[:N_ASKED]
        answers = {
            "transform": imputer.transform(asked).astype(str).to_numpy(),
            "transform_std": imputer.transform_std(asked),
            "score_samples": imputer.score_samples(asked),
            "transform_proba": imputer.transform_proba(asked, "grade"),
        }
        cells = asked.astype({"day": str}).astype(object).where(asked.notna(), None)
        stored[name] = pickle.dumps(imputer), cells.to_dict("list"), answers
    Path(__file__).with_name("imputers_0.2.0.xz").write_bytes(lzma.compress(pickle.dumps(stored)))


if __name__ == "__main__":
    store()
