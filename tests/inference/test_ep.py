"""Expectation propagation against exact answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning

from skgprn import GPRegressor, LatentGPRegressor, LogSumExpGPRegressor, links
from skgprn._inference import ep, laplace
from skgprn._inference.optimise import Limits
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Constant, Matern, White
from tests.models import sine
from tests.reference import numerical_gradient

HELD = ["length_scale", "amplitude"]


@pytest.fixture(autouse=True)
def optimum_alone(monkeypatch):
    monkeypatch.setattr(laplace, "_MOST_VALUES", 0)


def predictor_of(model):
    predictor = model._groups[0][1]
    return predictor.most_probable


@pytest.mark.parametrize(
    ("link", "kernels", "y"),
    [
        (None, [RBF(1.0, amplitude=1.0, fixed=HELD)], [0, 3, 12]),
        (
            links.LogSumExp(),
            [RBF(5.0, amplitude=0.3, fixed=HELD), RBF(0.7, amplitude=1.5, fixed=HELD)],
            [9, 45, 14],
        ),
    ],
    ids=["one", "two"],
)
def test_three_counts_against_quadrature(link, kernels, y):
    X, y = np.array([[0.0], [1.0], [1.8]]), np.array(y)
    model = LatentGPRegressor(link, kernels=kernels, likelihood="poisson").fit(X, y)
    predictor = predictor_of(model)
    means = model.link_._natural(predictor.model.latent_means(predictor.states[0]))
    normals = stats.norm.ppf(stats.qmc.Sobol(3 * len(kernels), seed=0).random_base2(18))
    latents = np.array([
        mean + normals[:, 3 * k : 3 * k + 3] @ np.linalg.cholesky(kernel(X) + 1e-12 * np.eye(3)).T
        for k, (mean, kernel) in enumerate(zip(means, kernels, strict=True))
    ])  # fmt: skip
    log_weights = stats.poisson.logpmf(y, np.exp(latents).sum(axis=0)).sum(axis=1)
    weights = np.exp(log_weights - logsumexp(log_weights))
    centre = weights @ latents
    deviation = np.sqrt(weights @ (latents - centre[:, None]) ** 2)
    _, mean, variance = next(predictor.marginals(X, noise=False))
    assert_allclose((model.link_._natural(mean[0].T) - centre) / deviation, 0, atol=0.1)
    assert_allclose(np.sqrt(variance[0].T) * model.link_.unit_, deviation, rtol=0.15)
    evidence = logsumexp(log_weights) - np.log(len(weights))
    assert_allclose(model.log_marginal_likelihood_, evidence, atol=0.1)


def test_gaussian_noise_gives_the_exact_gp():
    """Through a function as the link, EP cannot know that its sites are exact."""
    (X, y), kernel = sine(), Matern(0.3, amplitude=1.0, fixed=HELD)
    model = LatentGPRegressor(lambda a: a, kernels=[kernel]).fit(X, y)
    predictor, noise = predictor_of(model), model.likelihood_.values_["noise"]
    (level,) = model.link_._natural(predictor.model.latent_means(predictor.states[0]))
    covariance = kernel(X) + noise**2 * np.eye(len(X))
    gain = np.linalg.solve(covariance, kernel(X, X + 0.1)).T
    std = np.sqrt(1 + noise**2 - (gain * kernel(X + 0.1, X)).sum(axis=1))
    ours = model.predict(X + 0.1, return_std=True)
    assert_allclose((ours[0] - level - gain @ (y - level)) / std, 0, atol=0.02)
    assert_allclose(ours[1], std, rtol=0.02)
    evidence = stats.multivariate_normal.logpdf(y, np.full(len(y), level), covariance)
    assert_allclose(model.log_marginal_likelihood_, evidence, atol=0.05)
    assert_allclose(noise, GPRegressor(kernel).fit(X, y).kernel_.k2.amplitude, rtol=0.03)


@pytest.mark.parametrize(
    ("model", "side"),
    [
        (GPRegressor(RBF() + White(), likelihood="negative_binomial"), 0),
        (GPRegressor(RBF(), likelihood="poisson"), 1),
        (GPRegressor(RBF(), warp="boxcox"), -1),
        (LatentGPRegressor(kernels=[RBF(), Constant()]), 0),
    ],
    ids=["size", "capped counts", "warp", "sum"],
)
def test_the_gradient_is_that_of_the_settled_evidence(model, side, monkeypatch):
    X, y = sine(25, noise=0.3)
    y = 1.0 + np.random.default_rng(0).poisson(np.exp(2 + y))
    predictor = predictor_of(model.fit(X, y, censored=side * (np.arange(25) % 4 == 0)))
    latent, free = (
        predictor.model,
        np.isin(np.arange(len(predictor.states[0])), predictor.model.free),
    )
    x = predictor.states[0] + free * np.random.default_rng(1).normal(0, 0.2, len(free))
    monkeypatch.setattr(ep, "SETTLED", 1e-6)

    def settled(x):
        run = ep.ExpectationPropagation(latent, x, SolverChoice(), step_size=0.0).run(
            Limits(60, 0.0)
        )
        return run.sweep(x)

    expected = numerical_gradient(lambda x: settled(x).score, x, free, 1e-2)
    assert_allclose(settled(x).grad * free, expected, rtol=0.03, atol=0.1)


def test_every_solver_gives_the_dense_answer():
    (X, y), rng = sine(400, noise=0), np.random.default_rng(0)
    counts = rng.poisson(30 * np.exp(0.3 * y) + 60 * np.exp(-(((X[:, 0] - 0.6) / 0.02) ** 2)))
    options = {"kernels": [Matern(0.5, nu=2.5), Matern(0.05, nu=2.5)], "likelihood": "poisson"}
    dense = LogSumExpGPRegressor(solver="dense", **options).fit(X, counts)
    mean, std = dense.predict(X[::7], return_std=True, noise=False)
    for solver in "markov", "neighbors", "low_rank":
        other = LogSumExpGPRegressor(solver=solver, **options).fit(X, counts)
        assert other.solver_ == solver
        assert np.abs((other.predict(X[::7]) - mean) / std).max() < 0.5, solver
        assert abs(other.log_marginal_likelihood_ - dense.log_marginal_likelihood_) < 1.5, solver


def test_sweeps_that_have_not_settled_warn_once():
    with pytest.warns(ConvergenceWarning, match="max_iter=3") as caught:
        model = LogSumExpGPRegressor(max_iter=3).fit(*sine())
    assert len(caught) == 1 and not model.converged_


def test_laplace_states_have_the_posteriors_spread(monkeypatch):
    """With exact sites, the log noise of n rows has the deviation 1 / √(2n)."""
    monkeypatch.undo()
    model = LatentGPRegressor(lambda a: a, kernels=[RBF(0.25, fixed="length_scale")])
    predictor = predictor_of(model.fit(*sine(200)))
    scores = np.log(predictor.values["noise"] / model.likelihood_.values_["noise"])
    assert len(scores) == 8
    assert_allclose(scores.std(), 1 / np.sqrt(2 * 200), rtol=0.2)
    assert_allclose(np.ptp(predictor.states[:4] + predictor.states[4:], axis=0), 0, atol=1e-12)
