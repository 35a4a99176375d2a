"""Every objective's gradient against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn import GPRegressor, GPRNRegressor
from skgprn._inference.mcmc import latent, trajectory
from skgprn._inference.mcmc.hmc import Path
from skgprn._inference.mcmc.network import with_sampled_weights
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Categorical, Matern, Periodic, White
from skgprn.links import LogSumExp, Product, Sum
from tests.reference import latent_target, numerical_gradient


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
    predictor = network.fit(*positive_data(3))._groups[0][1].heaviest
    model, x = predictor.model, predictor.states[0]
    model.table.free[model.outputs.positions] = True  # as in sampling
    if n_nodes == 4:  # make the last node noise alone
        model = model.changed(nodes=[*model.nodes[:3], replace(model.nodes[3], terms=[])])
    assert_gradient(model, type(predictor.solver)(model.latents, model.X), x)
    if n_nodes != 4:
        assert_density_gradient(with_sampled_weights(model, x, SolverChoice("dense")))


SERIES = [Matern(columns=0) + Periodic(period=2.0, columns=0), Matern(0.5, nu=0.5, columns=0)]
WAVES = [RBF(3.0) + White(0.1), RBF(0.8, columns=0)]
PANEL = [Matern(columns=0) * Categorical(columns=1) + White(0.1), RBF(0.8, columns=0)]


@pytest.mark.parametrize(
    ("solver", "kernels", "likelihood", "link"),
    [
        ("dense", [RBF(), Matern(0.5) + White(0.1)], "gaussian", LogSumExp()),
        ("dense", [RBF(), Matern(0.5)], "student_t", Product()),
        ("dense", [RBF(), RBF(0.5), Matern(0.5)], "gaussian", LogSumExp(-1.0, relative=True)),
        ("low_rank", [*WAVES, Matern()], "poisson", Sum()),
        ("auto", WAVES, "gaussian", LogSumExp(relative=True)),
        ("auto", PANEL, "poisson", LogSumExp(relative=True)),
        ("markov", SERIES, "negative_binomial", LogSumExp()),
        ("markov", SERIES, "gaussian", LogSumExp(-1.0, relative=True, gap=30.0)),
        ("auto", None, "negative_binomial", LogSumExp(relative=True, gap=8.0)),
    ],
)
def test_latent_model(solver, kernels, likelihood, link, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(0, 5, 60), rng.integers(3, size=60)])
    y = rng.poisson(5 + 3 * np.sin(X[:, 0]))
    target = latent_target(X, y, kernels, likelihood, link, solver)
    hyper, white = assert_density_gradient(target)

    # The built-in rows are those of the model, which differences can stand in for.
    F, rows = (
        target.density(hyper, white).latents,
        latent.RowTerms(target.model, target.expand(hyper)),
    )
    z, shares = rows.link(F[0])
    for own, general in zip((z, shares), rows._any_link(F[0]), strict=True):
        assert_allclose(own, general, atol=1e-4)
    assert_allclose(rows.likelihood(z)[1], rows._any_likelihood(z)[1], rtol=1e-4, atol=1e-4)

    # An inner trajectory keeps its energy, and ends where the outer density says it does.
    ends = []

    def integrate(system, offsets, *path):
        ends.append((system, trajectory.integrate(system, offsets, *path)))
        assert_allclose(ends[0][1][1], trajectory._integrate(system, offsets, *path)[1], atol=1e-6)
        return ends[0][1]

    monkeypatch.setattr(latent, "integrate", integrate)
    moved = target.move_latents(hyper, white, F, Path(0.001, 0.3, 500), rng)[1]
    (system, (error, offsets, _, tau)), others = ends[0], np.arange(len(F[0])) != target.last
    assert abs(error) < 0.003
    reached = target.density(*moved).latents[0]
    expected = system.means + offsets + tau * system.scale_move.response
    assert_allclose(reached[others], expected[others], atol=1e-4)
