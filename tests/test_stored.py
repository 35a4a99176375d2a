"""Models pickled by earlier releases still predict the same."""

import gzip
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn import GaussianImputer
from skgprn.kernels import RBF, Linear, Matern, Periodic, RationalQuadratic
from tests.models import MAKERS, related_outputs

FOLDER = Path(__file__).parent / "stored"


def answer(model, X):
    if isinstance(model, GaussianImputer):
        return model.transform(np.where(np.eye(*X.shape), np.nan, X))
    return model.predict(X, return_std=True)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.gz")), ids=lambda path: path.name)
def test_stored_models_predict_the_same(path):
    X, pairs = pickle.loads(gzip.decompress(path.read_bytes()))
    for model, expected in pairs:
        assert_allclose(answer(model, X), expected, rtol=1e-4, atol=1e-5)


def store(label):
    X, Y = related_outputs(14)
    brief, series = {"n_draws": 4}, Matern(columns=0) * Periodic(period=0.5, columns=0) + Linear()
    gappy = np.where(X[:, :1] * [1, 0, 0] > 0.5, np.nan, Y)
    models = [
        MAKERS["gp"]().fit(X, Y[:, 0]),
        MAKERS["gprn"]().fit(X, gappy),
        MAKERS["gp"](RationalQuadratic(), warp=["log", "boxcox", "tanh"]).fit(X, np.exp(Y)),
        MAKERS["gp"](series, solver="markov").fit(X, Y[:, 0]),
        MAKERS["gp"](solver="neighbors").fit(X, Y[:, 0]),
        MAKERS["gprn"](2, weight_kernel=RBF(), solver="low_rank").fit(X, Y * [1, 1, 0]),
        MAKERS["gprn_mcmc"](n_nodes=1, weight_kernel=RBF(), **brief).fit(X, Y),
        MAKERS["log_sum_exp"](**brief).fit(X, Y[:, 0]),
        MAKERS["log_sum_exp"](likelihood="negative_binomial", **brief).fit(X, np.arange(14)),
        GaussianImputer().fit(X),
        GaussianImputer(2, marginals="empirical", random_state=0).fit(X),
    ]
    pairs = [(model, answer(model, X + 0.1)) for model in models]
    (FOLDER / f"format_{label}.gz").write_bytes(gzip.compress(pickle.dumps((X + 0.1, pairs))))


if __name__ == "__main__":
    store(sys.argv[1])
