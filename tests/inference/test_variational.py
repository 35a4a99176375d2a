"""The terms of the network's variational bound against textbook Gaussian formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GPRegressor, GPRNRegressor
from skgprn._inference import network_noise
from skgprn._model.network.model import Volatility
from skgprn._model.network.weights import VariationalWeights
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import Matern, OrnsteinUhlenbeck
from skgprn.kernels._terms import gram
from tests.models import sine


def divergence(prior, noise, targets):
    """KL(q ‖ p), where q is the posterior after seeing the targets with this noise."""
    gain = prior @ np.linalg.inv(prior + np.diag(noise))
    mean, covariance = gain @ targets, prior - gain @ prior
    ratio = np.linalg.solve(prior, covariance)
    distance = mean @ np.linalg.solve(prior, mean)
    return 0.5 * (np.trace(ratio) + distance - len(mean) - np.linalg.slogdet(ratio)[1])


@pytest.fixture(scope="module")
def network():
    rng, X = np.random.default_rng(0), np.linspace(0, 10, 60)[:, None]
    Y = rng.normal(np.sin(3 * X) * np.hstack([np.cos(X / 2), X / 10]), 0.1)
    regressor = GPRNRegressor(1, weight_kernel=Matern(), private_kernel=None).fit(X, Y)
    predictor = regressor._groups[0][1].most_probable
    assert isinstance(predictor.model.weights, VariationalWeights)
    return predictor.model.weights, predictor.states[0], predictor.model.X


def test_the_weights_divergence(network):
    weights, x, X = network
    prior = gram(weights.kernel.terms, x, weights.inducing, weights.inducing)[0]
    each = [
        divergence(np.exp(2 * x[scale]) * prior, np.exp(-x[precisions]), x[targets])
        for scale, precisions, targets in zip(
            weights.log_scales[:, 0],
            weights.log_precisions[:, 0],
            weights.targets[:, 0],
            strict=True,
        )
    ]
    assert_allclose(weights.at(x, X).divergence, sum(each), rtol=1e-5)


def test_the_weights_draws_have_their_moments(network):
    weights, x, X = network
    moments, draws = weights.at(x, X), weights.draws(x, X, 8000, np.random.default_rng(0))
    assert_allclose((draws.mean(axis=2) - moments.mean) / moments.variance**0.5, 0, atol=0.05)
    assert_allclose(draws.var(axis=2), moments.variance, rtol=0.07)


def test_the_volatilitys_divergence():
    gp = GPRegressor(OrnsteinUhlenbeck()).fit(*sine(40), y_err=0.3)._groups[0][1]
    model, x = volatility = Volatility(gp.model, gp.x)
    prior, sites = gram(model.kernels[0].terms, x, model.X, model.X)[0], model.collapse(x).sites
    expected = divergence(prior, sites.noise[:, 0, 0], sites.values[:, 0])
    assert_allclose(network_noise._log_scales(volatility, SolverChoice())[1], expected, rtol=1e-5)


def test_a_student_t_rows_density_and_expected_precision():
    y, dof, u = np.array([0.3, -2.0, 1.1]), 4.0, np.full((1, 1), 0.7)
    rows = network_noise._Misfits(np.array([y @ y]), np.array([3]))
    density = stats.multivariate_t(shape=np.exp(0.7) * np.eye(3), df=dof).logpdf(y)
    assert_allclose(rows.expected(u, dof) - 1.5 * np.log(2 * np.pi), density)
    precisions = np.linspace(1e-6, 30, 30_000)
    posterior = stats.gamma.pdf(precisions, dof / 2, scale=2 / dof)
    posterior *= stats.norm.pdf(y[:, None], 0, np.sqrt(np.exp(0.7) / precisions)).prod(axis=0)
    expected = np.average(precisions, weights=posterior) / np.exp(0.7)
    assert_allclose(rows.precision(u, dof), expected, rtol=1e-5)


def test_the_degrees_of_freedom_are_learned_together_with_the_scale():
    y = stats.multivariate_t(shape=0.6 * np.eye(3), df=4, seed=0).rvs(5000)
    rows = network_noise._Misfits((y**2).sum(axis=1), np.full(len(y), 3))
    dof, shift = rows.best_dof(np.zeros((1, 1)), rescale=True)
    assert_allclose([dof, np.exp(shift)], [4, 0.6], rtol=0.1)
