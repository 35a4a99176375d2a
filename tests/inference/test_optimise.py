"""The optimiser: failed line searches, priors, and the states around an optimum."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

from skgprn import GPRegressor
from skgprn._inference import optimise
from skgprn._inference.ridge import ridge_states
from skgprn._parameters import Parameters, Prior, nudged
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, LogNormal, White
from tests.models import sine


def failing(monkeypatch, times):
    """Make the first runs of L-BFGS-B fail, by turning their gradients round."""
    minimize, runs = optimise.minimize, iter(range(times))

    def misled(loss, start, **options):
        sign = 1 if next(runs, None) is None else -1
        return minimize(lambda x: ((pair := loss(x))[0], sign * pair[1]), start, **options)

    monkeypatch.setattr(optimise, "minimize", misled)


def test_a_fit_recovers_from_a_failed_line_search(monkeypatch):
    expected = GPRegressor(RBF()).fit(*sine()).log_marginal_likelihood_
    failing(monkeypatch, 1)
    model = GPRegressor(RBF()).fit(*sine())
    assert model.converged_
    assert_allclose(model.log_marginal_likelihood_, expected, atol=0.01)


def test_a_fit_that_cannot_recover_says_so(monkeypatch):
    failing(monkeypatch, 100)
    with pytest.warns(ConvergenceWarning, match="line search"):
        assert not GPRegressor(RBF()).fit(*sine()).converged_


def test_rounding_ends_a_noise_free_fit_but_a_singular_matrix_does_not():
    X = np.random.default_rng(0).uniform(size=(150, 3))
    assert GPRegressor(RBF()).fit(X, X.sum(axis=1)).converged_
    with pytest.warns(ConvergenceWarning, match="line search"):
        for X in np.random.default_rng(0).uniform(size=(12, 150, 3)):  # rounding decides which
            GPRegressor(RBF() + White(1e-7, fixed="amplitude")).fit(X, X.sum(axis=1))


def test_a_leap_to_where_rounding_passes_for_a_gain_is_refused():
    """The slope is nearly constant up to the optimum, so the line search reaches far beyond it."""
    table = Parameters()
    positions = table.add([0.0])

    def objective(x, solver, grad):
        grad[0] = -np.tanh(x[0] - 12)
        return 1e6 if x[0] > 20.5 else -np.log(np.cosh(x[0] - 12))

    model = SimpleNamespace(
        table=table, free=positions, prior=Prior(table, positions), objective=objective,
        outputs=SimpleNamespace(y=np.zeros(1)),
    )  # fmt: skip
    found = optimise._run(model, table.start, None, optimise.Limits(200, 1e-6), np.eye(1), -np.inf)
    assert_allclose(found.x, 12, atol=0.01)


def test_a_prior_moves_the_optimum_to_the_posterior_mode():
    X, y = sine(12, noise=0.3)
    lengths = np.geomspace(0.05, 1, 60)

    def fitted(length, *fixed):
        kernel = RBF(length, amplitude=1.0, fixed=["amplitude", *fixed])
        return GPRegressor(kernel + White(0.3, fixed="amplitude")).fit(X, y)

    evidence = np.array([fitted(v, "length_scale").log_marginal_likelihood_ for v in lengths])
    mode = lengths[np.argmax(evidence - 0.5 * (np.log(lengths / 0.8) / 0.4) ** 2)]
    assert 1.3 * lengths[evidence.argmax()] < mode < 0.8 / 1.3
    assert_allclose(fitted(LogNormal(0.8, 0.4)).kernel_.k1.length_scale, mode, rtol=0.04)


def test_the_ridge_states_follow_the_posterior_of_the_amplitude():
    """They lie 0, 1.5 and 3 deviations up, and are weighted by their density."""
    gp = GPRegressor(RBF(0.25, fixed="length_scale")).fit(*sine(40))._groups[0][1]
    model, limits = gp.model, optimise.Limits(100, 1e-6)
    fit = optimise.maximise(model, gp.x, SolverChoice(), limits)
    states, weights = ridge_states(fit, 1.0, SolverChoice(), limits)
    (amplitude,) = model.kernel.terms[0].amplitudes

    def profile(rise):
        return optimise.score(model, nudged(fit.x, amplitude, rise), fit.solver)

    rises, grid = states[:, amplitude] - fit.x[amplitude], np.linspace(-2, 4, 121)
    deviation = np.cov(grid, aweights=softmax([*map(profile, grid)]), bias=True) ** 0.5
    assert len(states) > 1
    assert_allclose(rises / deviation, [0, 1.5, 3][: len(states)], rtol=0.3)
    assert_allclose(weights, softmax([*map(profile, rises)]), atol=0.01)
