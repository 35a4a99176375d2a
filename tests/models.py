"""Quick instances of every regressor, and small data for them."""

import numpy as np
import pytest

from skgprn import GPRegressor, GPRNRegressor, LogSumExpGPRegressor

SHORT = {"n_chains": 1, "n_warmup": 25, "n_draws": 30, "random_state": 0}
short_chains = pytest.mark.filterwarnings("ignore:The chains did not mix")

MAKERS = {
    "gp": GPRegressor,
    "gprn": GPRNRegressor,
    "gp_mcmc": lambda **options: GPRegressor(inference="mcmc", **SHORT | options),
    "gprn_mcmc": lambda **options: GPRNRegressor(inference="mcmc", **SHORT | options),
    "log_sum_exp": LogSumExpGPRegressor,
}
OPTIMISED = ["gp", "gprn"]


def sine(n=60, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    X = np.sort(rng.uniform(0, 1, (n, 1)), axis=0)
    return X, np.sin(7 * X[:, 0]) + rng.normal(0, noise, n)


def related_outputs(n=60, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 1, (n, 2))
    nodes = np.column_stack([np.sin(5 * X[:, 0]), np.cos(4 * X.sum(axis=1))])
    nodes += rng.normal(0, 0.15, nodes.shape)
    return X, nodes @ [[1.0, 0.7, -0.3], [0.2, -0.6, 1.0]] + rng.normal(0, 0.08, (n, 3))
