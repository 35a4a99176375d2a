"""One GP with held sites: its gradient, and its agreement with plain expectation propagation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GPRegressor
from skgprn._inference.ep import ExpectationPropagation
from skgprn._inference.optimise import Limits
from skgprn._inference.sites import cavities, left_out_densities, settle
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Linear, Matern, White
from skgprn.likelihoods import Contaminated, Gaussian, StudentT, Support
from skgprn.warps import Asinh
from tests.models import sine

X, F = sine(50, noise=0.4)
COUNTS, STEPS = np.floor(np.exp(1.5 * F + 0.5)), Support(1, 0, 0)
CASES = {
    "lattice": ({"likelihood": Gaussian(STEPS), "warp": Asinh(linear_above=4.0)}, COUNTS, {}),
    "censored": ({"warp": "boxcox"}, np.exp(F).clip(0.5), {"censored": -1 * (F < np.log(0.5))}),
    "counts": ({"likelihood": "negative_binomial"}, COUNTS, {}),
    "tail": ({"likelihood": Contaminated(STEPS), "warp": "asinh"}, COUNTS, {}),
    "errors": ({"likelihood": StudentT(), "warp": "asinh"}, np.exp(F), {"y_err": 0.05}),
}


def fitted(name):
    settings, y, more = CASES[name]
    gp = GPRegressor(RBF(), **settings).fit(X, y, **more)._groups[0][1]
    return gp.model, gp.x, gp.components[0].solver


def differences(function, x, free):
    steps = 1e-3 * np.eye(len(x))[free]
    return np.array([function(x + step) - function(x - step) for step in steps]) / 2e-3


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_that_of_the_objective(name):
    model, x, solver = fitted(name)
    x, grad = x + 0.2 * model.table.free, np.zeros(len(x))
    model.objective(x, solver, grad)
    expected = differences(lambda x: model.objective(x, solver), x, model.free)
    assert_allclose(grad[model.free], expected, atol=2e-3)


@pytest.mark.parametrize("name", ["lattice", "censored", "counts"])
def test_settled_sites_give_the_evidence_of_ep_and_its_gradient(name):
    model, x, solver = fitted(name)
    x, grad = x + 0.2 * model.table.free, np.zeros(len(x))
    for _ in range(3):
        model = settle(model, x, solver)
    value = model.objective(x, solver, grad)
    run = ExpectationPropagation(model, x, SolverChoice(), step_size=0.0).run(Limits(100, 0.0))
    assert_allclose(
        value, run.last.evidence, atol=0.15 if name == "lattice" else 0.01
    )  # narrow steps
    expected = differences(lambda x: settle(model, x, solver).objective(x, solver), x, model.free)
    assert_allclose(grad[model.free], expected, atol=0.03)


def test_left_out_densities_are_in_the_units_of_y():
    gp = GPRegressor(RBF(), warp="log").fit(X, 50 * np.exp(F))._groups[0][1]
    z = np.log(gp.model.outputs.y[:, 0])
    precision = np.linalg.inv(gp.model.kernel.fitted(gp.x)(gp.model.X))
    errors = precision @ (z - z.mean()) / np.diag(precision)
    expected = stats.norm.logpdf(errors, 0, np.diag(precision) ** -0.5) - z
    assert_allclose(
        left_out_densities(gp.model, gp.x, gp.components[0].solver), expected, atol=1e-5
    )


def test_the_held_chances_of_the_tail_give_a_bound_that_touches_the_mixture():
    model, x, solver = fitted("tail")
    rows, cavity = np.arange(len(X)), cavities(model, x, solver)
    mixture = model.convolve_rows(x, rows, cavity.values[:, None], cavity.noise[:, None])
    bound, chance = model.convolve_held(x, rows, cavity)
    assert_allclose(bound[:2], np.array(mixture)[:2, :, 0], atol=1e-9)
    assert (model.convolve_held(x, rows, cavity, (chance + 1) / 2)[0][0] < bound[0]).all()


@pytest.mark.parametrize("solver", ["dense", "markov"])
def test_rows_are_left_out_as_by_the_inverse(solver):
    kernel = Matern(0.2, amplitude=1.0) + Linear(1.0, origin=0.0, amplitude=1.0) + White(0.4)
    gp = GPRegressor(kernel, optimize=False, solver=solver).fit(X, F / F.std())._groups[0][1]
    sites, inverse = gp.model.collapse(gp.x).sites, np.linalg.inv(kernel(X))
    expected = np.array([inverse @ sites.values[:, 0], np.ones(len(X))]) / inverse.diagonal()
    assert_allclose(gp.components[0].solver.leaving_out(gp.x)(sites), expected, atol=1e-6)


def test_a_pile_reaches_the_optimum_of_tobit_regression():
    y = np.random.default_rng(0).normal(-12, 10, 300).clip(0)
    inputs = np.random.default_rng(1).uniform(size=(300, 1))
    _, scale = stats.norm.fit(stats.CensoredData.left_censored(y, y == 0))
    assert_allclose(GPRegressor(warp=None).fit(inputs, y).likelihood_.values_["noise"], scale, 0.07)
