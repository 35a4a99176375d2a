"""Linear-time draws against the kernels' own matrices and the dense posterior."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn import GPRegressor
from skgprn._solvers import Sites, simulation
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Categorical, Matern, Periodic, RationalQuadratic, White
from tests.reference import bind

MAP = {"columns": [0, 1], "amplitude": 1.3}
KERNELS = {
    "rough": Matern(0.5, **MAP),
    "turned": Matern([2.0, 0.2], nu=2.5, rotate=True, angles=40.0, **MAP),
    "convolved": RBF([0.2, 0.4], **MAP),
    "scattered": RBF(0.002, **MAP),
    "low rank": RationalQuadratic(4.0, alpha=3.0, **MAP),
    "table": Matern(2.0, nu=2.5, columns=[0, 1, 2, 3], amplitude=0.7),
    "labels": (Matern(0.5, **MAP) + Periodic(1.0, period=0.4, columns=0, amplitude=1.0))
    * Categorical(columns=4, amplitude=1.0),
}


class Basis:
    """Stands in for a generator: draw j is the response to the j-th normal number alone."""

    def __init__(self):
        self.used, self.permutation = 0, np.random.default_rng(0).permutation

    def standard_normal(self, shape):
        size = int(np.prod(shape[:-1]))
        self.used += size
        assert self.used <= shape[-1]
        return np.eye(size, shape[-1], self.used - size).reshape(shape)


@pytest.mark.parametrize("name", KERNELS)
def test_prior_draws_have_the_kernels_covariance(name, monkeypatch):
    monkeypatch.setattr(simulation, "_EXACT", 0)
    monkeypatch.setattr(simulation, "_MAX_RANK", 100)
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.random((400, 4)), rng.integers(2, size=400)])
    X[1] = X[0]
    (terms,), table = bind([KERNELS[name]], X)
    root = simulation.draw_prior(terms, table.start, X, 700, Basis())
    error = np.abs(root @ root.T - KERNELS[name](X)) / KERNELS[name](X[:1])
    bound = {"convolved": 1e-5, "scattered": 1e-3, "low rank": 1e-5}.get(name, 0.1)
    assert (
        error.max() < bound and error.mean() < bound / 10 and error.diagonal().mean() < bound / 10
    )


def test_state_space_draws_carry_their_states_from_batch_to_batch(monkeypatch):
    monkeypatch.setattr(simulation, "_STATE_CELLS", 2**16)
    kernel = Matern(0.5, nu=2.5, amplitude=1.3) * Periodic(3.0, period=0.4, amplitude=1.0)
    X = np.random.default_rng(0).random((20, 1))
    (terms,), table = bind([kernel], X)
    root = simulation.draw_prior(terms, table.start, X, 700, Basis())
    assert_allclose(root @ root.T, kernel(X), atol=1e-5)


@pytest.mark.parametrize(
    "kernel, solver", [("rough", "dense"), ("turned", "neighbors"), ("convolved", "low_rank")]
)
def test_draws_on_a_grid_have_the_posterior_spread_and_roughness(kernel, solver):
    rng = np.random.default_rng(0)
    X, grid = rng.random((400, 2)), np.mgrid[:60, :60].reshape(2, -1).T / 60
    latents, table = bind([KERNELS[kernel]], X)
    x, sites = table.start, Sites(np.sin(3 * X[:, :1]), np.full((len(X), 1, 1), 0.01))
    solver = SolverChoice(solver).build(latents, X, x, np.array([0.01]))
    draws = solver.draws(x, sites, solver.posterior(x, sites), grid, 200, rng)[:, :, 0]
    rows = rng.integers(len(grid) - 1, size=100)
    mean, joint = DenseSolver(latents, X).posterior(x, sites).joint(grid[np.append(rows, rows + 1)])
    variance, cross = joint[:, 0, :, 0].diagonal(), joint[:, 0, :, 0].diagonal(100)
    steps = variance[:100] + variance[100:] - 2 * cross
    assert np.mean((draws[:, rows].mean(axis=0) - mean[0, :100, 0]) ** 2 / variance[:100]) < 0.02
    assert_allclose(np.mean(draws[:, rows].var(axis=0) / variance[:100]), 1, atol=0.08)
    assert_allclose(
        np.mean((draws[:, rows] - draws[:, rows + 1]).var(axis=0) / steps), 1, atol=0.08
    )


def test_seeded_draws_do_not_depend_on_the_unit():
    X, grid = np.linspace(0, 1, 21)[:, None], np.linspace(-0.5, 1.5, 41)[:, None]
    y, draws = np.random.default_rng(0).normal(np.sin(5 * X[:, 0]), 0.1), []
    for unit in 1.0, 0.3, 7e5:
        kernel = Matern(0.3, amplitude=unit) + White(amplitude=0.1 * unit)
        model = GPRegressor(kernel, optimize=False).fit(X, unit * y)
        draws.append(model.sample_y(grid, 3, random_state=0) / unit)
    assert_allclose(draws[1:], [draws[0]] * 2, atol=1e-6)
