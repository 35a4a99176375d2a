"""EM for a network with a node for each output, and its solver, against one dense Gaussian."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from skgprn._inference import unmixing
from skgprn._inference.mcmc.square import SquareTarget
from skgprn._inference.optimise import Limits
from skgprn._inputs import Schema
from skgprn._model.network.model import NOISE_FLOOR, NetworkModel
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.nodewise import NodewiseSolver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import Matern, White
from skgprn.kernels._binding import Binder
from skgprn.kernels._terms import gram
from skgprn.warps import Tanh


def square_network(X, Y, Y_err, W, warp=None):
    table, p = Parameters(), len(W)
    binder = Binder(Schema(X, []), X, table)
    nodes = [binder.bind(Matern(0.2 * (k + 1), amplitude=1.0) + White(0.4)) for k in range(p)]
    weights, offsets = Weights(table.add(W)), table.add(np.linspace(-0.2, 0.3, p))
    outputs = Outputs(Y, Y_err, [warp, None, None], table)
    no_noise = table.add([-20.0] * p, free=False)
    return NetworkModel(table, X, outputs, nodes, weights, offsets, no_noise), table.start


def random_network(seed, missing=0.3, warp=None):
    rng = np.random.default_rng(seed)
    X, Y = np.sort(rng.uniform(size=(14, 1)), axis=0), rng.normal(size=(14, 3))
    Y[2:][rng.random((12, 3)) < missing] = np.nan
    Y_err = 0.5 * (rng.random(Y.shape) < missing) * ~np.isnan(Y)
    return square_network(X, Y, Y_err, np.eye(3) + rng.uniform(-0.4, 0.4, (3, 3)), warp)


def dense_gaussian(model, x):
    """Return which cells were measured, their centred values and their covariance."""
    data, noise = model.data(x), np.eye(len(model.X))
    covariance = np.diag(data.variances.ravel())
    for node, w in zip(model.nodes, x[model.weights.constant].T, strict=True):
        K = gram(node.terms, x, model.X, model.X)[0]
        covariance += np.kron(K + (node.noise_variance(x) + NOISE_FLOOR) * noise, np.outer(w, w))
    seen = ~np.isnan(data.values.ravel())
    return seen, (data.values - x[model.offsets]).ravel()[seen], covariance[np.ix_(seen, seen)]


def log_density(model, x):
    _, values, covariance = dense_gaussian(model, x)
    return stats.multivariate_normal(cov=covariance).logpdf(values) + model.data(x).log_jacobian


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_evidence_its_gradient_and_the_left_out_cells_are_exact(seed):
    model, x = random_network(seed)
    run = unmixing.Unmixing(model, x, SolverChoice(), 1.5).run(0, Limits(10, 0.0))
    assert_allclose(run.value, log_density(model, x), rtol=1e-6)

    grad, positions = np.zeros(len(x)), np.concatenate([node.positions for node in model.nodes])
    run.stretches[0].add_gradient(model.nodes, x, run.A, grad)
    steps = 1e-5 * np.eye(len(x))[positions]
    slopes = [(log_density(model, x + h) - log_density(model, x - h)) / 2e-5 for h in steps]
    assert_allclose(grad[positions], slopes, atol=1e-4)

    seen, values, covariance = dense_gaussian(model, x)
    precision, (error, variance, _) = np.linalg.inv(covariance), run.residuals([0, 1, 2])
    assert_allclose(1 / variance.ravel()[seen], precision.diagonal(), rtol=1e-5)
    assert_allclose((error / variance).ravel()[seen], precision @ values, atol=1e-5)


@settings(max_examples=4)
@given(st.integers(0, 1000), st.booleans())
def test_the_chains_see_the_exact_posterior_of_the_inverse_weights(seed, jointly):
    model, x = random_network(seed, warp=Tanh())
    target = SquareTarget(model, DenseSolver(model.latents, model.X), x)
    assert target.stretch and np.allclose(target.expand(target.x[target.free]), x)
    target.stretch = None if jointly else target.stretch

    def log_posterior(hyper):
        moved = target.expand(hyper)
        prior = stats.norm.logpdf(np.linalg.inv(moved[target.slots]), 0, target.variances**0.5)
        return log_density(model, moved) + model.prior(moved) + prior.sum()

    start = target.x[target.free]
    moved, steps = start + np.linspace(-0.05, 0.05, len(start)), 1e-5 * np.eye(len(start))
    before, after = (target.density(hyper, np.empty(0)) for hyper in (start, moved))
    gain = log_posterior(moved) - log_posterior(start)
    assert_allclose(after.value - before.value, gain, atol=1e-3)
    slopes = [(log_posterior(moved + h) - log_posterior(moved - h)) / 2e-5 for h in steps]
    assert_allclose(after.by_hyper, slopes, atol=1e-2)


def test_blocks_give_a_close_lower_bound(monkeypatch):
    monkeypatch.setattr(unmixing, "_BLOCK", (6, 6))
    model, x = random_network(0)
    run = unmixing.Unmixing(model, x, SolverChoice(), 1.5).run(0, Limits(10, 0.0))
    assert len(run.stretches[0].blocks) > 2
    assert 0 < log_density(model, x) - run.value < 1.5


def test_em_links_only_the_related_outputs():
    rng, X = np.random.default_rng(0), np.linspace(0, 1, 200)[:, None]
    Y = np.sin(X * [9, 17, 28]) + rng.normal(0, 0.3, (200, 3))
    Y[:, 1] += 2 * Y[:, 0]
    Y[rng.random(Y.shape) < 0.15] = np.nan
    model, x = square_network(X, Y, np.zeros(Y.shape), np.eye(3))
    unrelated = unmixing.Unmixing(model, x, SolverChoice(), 1.5).run(0, Limits(100, 0.0))
    run = unmixing.Unmixing(model, x, SolverChoice(), 1.5).run(30, Limits(100, 0.0))
    assert np.abs([run.A[2, :2], run.A[:2, 2]]).max() < 0.03 * run.A[2, 2]
    assert log_density(run.model, run.x) > unrelated.value + 100 and run.link_gain > 100


def test_em_drops_the_term_of_an_output_that_is_noise_alone():
    rng, X = np.random.default_rng(0), np.linspace(0, 1, 100)[:, None]
    noise = np.diff(rng.normal(0, 0.2, (101, 3)), axis=0)  # so that chance gives it no slow wave
    Y = np.sin(X * [9, 17, 0]) + noise
    model, x = square_network(X, Y, np.zeros(Y.shape), np.eye(3))
    run = unmixing.Unmixing(model, x, SolverChoice(), 1.5).run(16, Limits(100, 0.0))
    assert [len(node.terms) for node in run.model.nodes] == [1, 1, 0]


@settings(max_examples=6)
@given(st.integers(0, 1000), st.sampled_from([0.0, 0.3]))
def test_solving_node_by_node_gives_the_joint_means(seed, missing):
    model, x = random_network(seed, missing)
    latents, X, sites = model.latents, model.X, model.collapse(x).sites
    joint = DenseSolver(latents, X)
    nodewise = NodewiseSolver(latents, X, [DenseSolver([terms], X) for terms in latents])
    (mean, spread), (exact, exact_spread) = (
        solver.posterior(x, sites).marginals(X + 0.02) for solver in (nodewise, joint)
    )
    slack = missing + 1e-4  # complete rows are exact
    assert_allclose(mean, exact, atol=0.1 * slack)
    assert_allclose(np.einsum("nkk->nk", spread), np.einsum("nkk->nk", exact_spread), rtol=slack)
    assert_allclose(
        nodewise.evidence(x, sites).value, joint.evidence(x, sites).value, atol=2 * slack
    )
