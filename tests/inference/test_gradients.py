"""Every objective's gradient against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn import GPRegressor, GPRNRegressor
from skgprn._inference.mcmc.collapsed import with_sampled_weights
from skgprn._inference.optimise import log_prior
from skgprn.kernels import RBF, Categorical, Matern, Periodic
from tests.reference import log_sum_exp_target, numerical_gradient


def assert_gradient(model, solver, x):
    def total(x, grad=None):
        return model.objective(x, solver, grad) + log_prior(
            model, x, np.zeros(len(x)) if grad is None else grad
        )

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


@pytest.mark.parametrize("warp", [None, "log", "boxcox", "tanh"])
def test_evidence(warp):
    predictor = GPRegressor(warp=warp).fit(*positive_data(1))._groups[0][1]
    assert_gradient(predictor.model, predictor.solver, predictor.states[0])


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("n_nodes", [1, 4, "auto"])
def test_network(n_nodes, sampled):
    network = GPRNRegressor(n_nodes, weight_kernel=RBF(), warp=["tanh", None, "boxcox"], tol=1e3)
    predictor = network.fit(*positive_data(3))._groups[0][1]
    model, x = predictor.model, predictor.states[0]
    if n_nodes == 4:  # make the last node noise alone
        model = model.changed(nodes=[*model.nodes[:3], replace(model.nodes[3], terms=[])])
    if sampled:
        model, x = with_sampled_weights(model, x)
    assert_gradient(model, type(predictor.solver)(model.latents, model.X), x)


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson", "negative_binomial"])
@pytest.mark.parametrize(
    ("solver", "kernels"),
    [
        ("dense", [RBF(), Matern(0.5)]),
        ("low_rank", [RBF(columns=0), RBF(0.8, columns=0), Matern()]),
        ("low_rank", [RBF(3.0), RBF(0.8, columns=0)]),
        ("markov", [Matern(columns=0) + Periodic(period=2.0, columns=0), Matern(0.5, columns=0)]),
        ("markov", [RBF(columns=1) + Categorical(columns=1), Matern(0.5, nu=0.5, columns=0)]),
    ],
)
def test_log_sum_exp(likelihood, solver, kernels):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(0, 5, 25), rng.integers(4, size=25)])
    target = log_sum_exp_target(
        X, rng.poisson(5 + 3 * np.sin(X[:, 0])), kernels, likelihood, solver
    )
    hyper = target.x[target.free] + rng.normal(0, 0.05, len(target.free))
    white, n_outer = rng.normal(0, 0.5, target.n_white), target.n_white - target.n_inner
    density = target.density(hyper, white)
    expected = numerical_gradient(lambda h: target.density(h, white).value, hyper, step=1e-4)
    assert_allclose(density.by_hyper, expected, rtol=2e-3, atol=5e-3)
    # An inner trajectory sees the same density, through the latent values.
    (root, excess), direction = target.conditional(hyper), rng.normal(size=len(white))
    slope = excess(density.latents.ravel())[1]
    by_white = np.append(density.by_white, root.transposed(slope))
    along = numerical_gradient(
        lambda t: target.density(hyper, white + t * direction).value, np.zeros(1), step=1e-4
    )
    assert_allclose(by_white @ direction, along[0], rtol=1e-4, atol=1e-4)
    assert_allclose(root.squared(slope), root.apply(root.transposed(slope)), rtol=1e-4, atol=1e-6)
    direction[:n_outer] = 0
    moved = target.density(hyper, white + direction).latents - density.latents
    assert_allclose(moved.ravel(), root.apply(direction[n_outer:]), atol=1e-6)
