"""Every objective's gradient against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn import GPRegressor, GPRNRegressor
from skgprn._inference.mcmc.network import with_sampled_weights
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Matern
from tests.reference import numerical_gradient


def assert_gradient(model, solver, x):
    def total(x, grad=None):
        return model.objective(x, solver, grad) + model.prior(x, grad)

    x, grad, free = x.copy(), np.zeros(len(x)), np.isin(np.arange(len(x)), model.free)
    x[free] += np.random.default_rng(1).normal(0, 0.1, free.sum())
    total(x, grad)
    assert_allclose(grad * free, numerical_gradient(total, x, free, 1e-5), rtol=1e-3, atol=2e-3)


def positive_data(n_outputs):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 5, (36, 2))
    Y = np.exp(np.sin(X[:, :1] + np.arange(n_outputs)) + rng.normal(0, 0.3, (36, n_outputs)))
    Y[rng.random(Y.shape) < 0.2] = np.nan
    return X, Y, rng.uniform(0, 0.1, Y.shape)


def assert_density_gradient(target):
    rng = np.random.default_rng(0)
    hyper = target.x[target.free] + rng.normal(0, 0.05, len(target.free))
    white = rng.normal(0, 0.5, target.n_white)
    expected = numerical_gradient(lambda h: target.density(h, white).value, hyper, step=1e-4)
    assert_allclose(target.density(hyper, white).by_hyper, expected, rtol=2e-3, atol=5e-3)
    return hyper, white


@pytest.mark.parametrize("warp", [None, "log", "boxcox", "tanh"])
def test_evidence(warp):
    predictor = GPRegressor(Matern(), warp=warp).fit(*positive_data(1))._groups[0][1]
    assert_gradient(predictor.model, predictor.components[0].solver, predictor.states[0])


@pytest.mark.parametrize("n_nodes", [1, 4, "auto"])
def test_network(n_nodes):
    network = GPRNRegressor(n_nodes, weight_kernel=RBF(), warp=["tanh", None, "boxcox"], tol=1e3)
    predictor = network.fit(*positive_data(3))._groups[0][1].most_probable
    model, x = predictor.model, predictor.states[0]
    model.table.free[model.outputs.positions] = True  # as in sampling
    if n_nodes == 4:  # make the last node noise alone
        model = model.changed(nodes=[*model.nodes[:3], replace(model.nodes[3], terms=[])])
    assert_gradient(model, type(predictor.solver)(model.latents, model.X), x)
    if n_nodes != 4:
        assert_density_gradient(with_sampled_weights(model, x, SolverChoice("dense")))
