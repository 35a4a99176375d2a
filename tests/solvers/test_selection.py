"""What "auto" picks, and that its predictions are as good as exact."""

import numpy as np
import pytest

from skgprn._solvers import Sites
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Categorical, Matern, Periodic
from tests.reference import bind

UNIT = {"amplitude": 1.0}
DATE, OWN = {"columns": 0, **UNIT}, Categorical(columns=1, **UNIT)


@pytest.mark.parametrize(
    "kernel, n_columns, learns, predicts",
    [
        (Matern(0.1, **UNIT), 1, "markov", "markov"),
        (Matern(0.1, **UNIT), 2, "neighbors", "neighbors"),
        (RBF(0.5, **UNIT), 2, "low_rank", "low_rank"),
        (RBF(0.7, **UNIT), 8, "dense", "dense"),
        (Matern([0.1, 0.1, 50, 50, 50], **UNIT), 5, "neighbors", "neighbors"),
    ],
)
def test_auto_takes_a_cheap_solver_only_where_it_is_accurate(kernel, n_columns, learns, predicts):
    rng, noise = np.random.default_rng(0), np.array([0.01])
    X, new = rng.random((1600, n_columns)), rng.random((40, n_columns))
    latents, table = bind([kernel], X)
    y = np.linalg.cholesky(kernel(X) + noise * np.eye(len(X))) @ rng.normal(size=len(X))
    x, sites = table.start, Sites(y[:, None], np.full((len(X), 1, 1), noise))
    solver = SolverChoice().build(latents, X, x, noise)
    assert SolverChoice().for_learning().build(latents, X, x, noise).name == learns
    assert solver.name == predicts
    mean, variance = map(np.ravel, solver.posterior(x, sites).marginals(new))
    exact, spread = map(np.ravel, DenseSolver(latents, X).posterior(x, sites).marginals(new))
    assert np.mean((mean - exact) ** 2 / spread) < 0.05
    assert abs(np.mean(variance / spread) - 1) < 0.15


def test_a_panel_takes_no_more_features_for_more_series():
    own = Matern(5.0, **DATE) + Periodic(1.0, period=12.0, **DATE)
    sizes = []
    for n_series in 150, 600:
        X = np.mgrid[:200.0, :n_series].reshape(2, -1).T
        latents, table = bind([own * OWN + own], X)
        solver = SolverChoice().build(latents, X, table.start, np.array([0.1]))
        sizes.append((solver.name, solver.size))
    assert sizes[0] == sizes[1] and sizes[0][0] == "markov" and sizes[0][1] < 110


def test_a_rough_term_shared_by_series_that_take_turns_is_exact():
    days, rng = np.arange(900.0), np.random.default_rng(0)
    X = np.column_stack([days, days % 14])
    latents, table = bind([Matern(2.0, **DATE) + Matern(90.0, nu=2.5, **DATE) * OWN], X)
    x, sites = table.start, Sites(rng.normal(size=(len(X), 1)), np.full((len(X), 1, 1), 0.1))
    solver = SolverChoice("markov").build(latents, X, x, np.array([0.1]))
    exact = DenseSolver(latents, X).evidence(x, sites).value
    assert solver.evidence(x, sites).value == pytest.approx(exact, rel=1e-9)
