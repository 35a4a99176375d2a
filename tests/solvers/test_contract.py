"""Every solver against the textbook formulas, on problems where it is exact."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag
from scipy.stats import multivariate_normal

from skgprn._solvers import Sites
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.low_rank import LowRankSolver
from skgprn._solvers.neighbors.kriging import RowPosterior, TilePosterior
from skgprn._solvers.neighbors.solver import NeighborSolver
from skgprn._solvers.nodewise import NodewiseSolver
from skgprn._solvers.selection import SolverChoice
from skgprn._solvers.update import UpdateSolver
from skgprn.kernels import (
    RBF,
    Categorical,
    Constant,
    Linear,
    Matern,
    OrnsteinUhlenbeck,
    Periodic,
    RationalQuadratic,
)
from tests.reference import bind, joint_prior, numerical_gradient, random_sites, textbook_posterior

TIME = {"columns": 0, "amplitude": 1.2}
CYCLE = Periodic(1.1, period=1.7, columns=0, amplitude=0.8)
GENERAL = [
    RBF([1.5, 3.0], amplitude=0.7, columns=[0, 1]) * CYCLE + Linear(2.0, origin=0.5, amplitude=0.3),
    RationalQuadratic(1.5, alpha=0.8, amplitude=1.0) * Categorical(2.0, columns=2, amplitude=1.0),
    Matern([1.0, 2.0, 3.0], nu=2.5, amplitude=1.1) + OrnsteinUhlenbeck(2.0, amplitude=0.4),
]
OWN, BOTH = (Categorical(columns=c, amplitude=1.0) for c in (2, [2, 3]))
LINE = Linear(2.0, origin=0.5, amplitude=0.3, columns=[0, 1], relations=[[[1, -1]], [[0.4, -0.4]]])
CASES = {
    "dense one": ("dense", GENERAL[:1]),
    "dense three": ("dense", GENERAL),
    "neighbors one": ("neighbors", GENERAL[2:]),
    "neighbors three": ("neighbors", GENERAL),
    "low_rank": ("low_rank", [RBF(2.0, **TIME) + Constant(0.5), CYCLE]),
    "markov rough": ("markov", [OrnsteinUhlenbeck(0.7, **TIME)]),
    "markov long": ("markov", [Matern(3000.0, nu=2.5, **TIME)]),
    "markov two": (
        "markov",
        [Matern(0.8, **TIME), Matern(2.0, nu=2.5, **TIME) + Matern(0.2, nu=0.5, **TIME)],
    ),
    "markov cycle": ("markov", [Matern(4.0, **TIME) * CYCLE, Matern(1.0, **TIME)]),
    "markov covariates": (
        "markov",
        [
            Matern(0.9, **TIME) + CYCLE + Categorical(columns=2, amplitude=0.6),
            RBF(4.0, columns=1, amplitude=1.0),
        ],
    ),
    "markov slopes": ("markov", [Matern(2.0, **TIME) * LINE + LINE + Constant(0.5)]),
    "panel states": ("markov", [Matern(0.8, nu=2.5, **TIME) * OWN]),
    "panel": (
        "markov",
        [
            (OrnsteinUhlenbeck(0.7, **TIME) + CYCLE + LINE + RBF(3.0, **TIME) + Constant(0.5))
            * BOTH
            + RBF(2.0, **TIME) * OWN
            + CYCLE
        ],
    ),
    "panel stacked": (
        "markov",
        [OrnsteinUhlenbeck(0.3, **TIME) * (Constant(1.0) + OWN * LINE + BOTH) + CYCLE],
    ),
    "panel two": (
        "markov",
        [(Matern(4.0, **TIME) * CYCLE + LINE) * OWN, Matern(1.0, **TIME) * OWN + LINE],
    ),
}
FACTORING = [name for name in CASES if not name.startswith("neighbors")]


class Problem:
    def __init__(self, case, n=40):
        name, self.kernels = CASES[case]
        rng = np.random.default_rng(0)
        rows = np.column_stack([rng.uniform(0, 5, (n + 9, 2)), rng.integers(3, size=n + 9)])
        rows[1, 0], rows[2, 0], rows[-1, 0] = rows[0, 0], rows[0, 0] + 1e-9, rows[5, 0]
        if name != "low_rank":
            rows[-3:-1, 0] = -1.0, 7.0
        if case.startswith("panel"):  # unequal series, one of a single row, and two unseen ones
            rows = np.column_stack([rows, rng.random(n + 9) < 0.3])
            rows[3, 2], rows[n : n + 4, 2] = 3, [-7, -7, -9, 3]
            rows[n : n + 2, 3] = 0
        self.X, self.new = rows[:n], rows[n:]
        latents, table = bind(self.kernels, self.X)
        self.x, self.free = table.start, table.free
        self.sites = random_sites(n, len(latents), rng)
        self.solver = SolverChoice(name).build(latents, self.X, self.x, np.full(3, 1e-9))
        if isinstance(self.solver, NeighborSolver):
            self.solver.n_neighbors = 2 * n
        self.tolerance = (
            {"rtol": 2e-4, "atol": 2e-5} if self.solver.size > 6 else {"rtol": 1e-6, "atol": 1e-7}
        )


@pytest.mark.parametrize("case", CASES)
def test_evidence_and_posterior(case):
    p = Problem(case, n=24 if case.startswith("neighbors") else 40)
    evidence, mean, covariance = textbook_posterior(p.kernels, p.X, p.sites, p.new)
    assert_allclose(p.solver.evidence(p.x, p.sites).value, evidence, **p.tolerance)
    posterior = p.solver.posterior(p.x, p.sites)
    assert_allclose(posterior.evidence, evidence, **p.tolerance)
    means, blocks = posterior.marginals(p.new)
    joint = posterior.covariance(p.new)
    assert_allclose(means.ravel(), mean, **p.tolerance)
    assert_allclose(posterior.means(p.new), means, atol=1e-10)
    assert_allclose((posterior.for_means() or posterior).means(p.new), means, atol=1e-10)
    assert_allclose(joint.reshape(covariance.shape), covariance, **p.tolerance)
    assert_allclose(blocks, np.einsum("ikil->ikl", joint), **p.tolerance)


@pytest.mark.parametrize("case", ["dense three", "low_rank", "markov two", "panel", "panel two"])
def test_many_rows_at_once_get_the_answers_of_single_rows(case):
    p = Problem(case)
    posterior = p.solver.posterior(p.x, p.sites)
    singles = [posterior.marginals(row[None]) for row in p.new]
    means, blocks = posterior.marginals(np.tile(p.new, (500, 1)))
    assert_allclose(means[:, -9:], np.hstack([mean for mean, _ in singles]), atol=1e-8)
    assert_allclose(blocks[-9:], np.vstack([block for _, block in singles]), atol=1e-8)


@pytest.mark.parametrize("case", ["neighbors one", "neighbors three"])
def test_local_posteriors_are_exact_when_all_rows_are_neighbours(case):
    p = Problem(case)
    _, mean, covariance = textbook_posterior(p.kernels, p.X, p.sites, p.new)
    given = p.solver, p.x, p.sites.noise, p.sites.values[None], False
    for posterior in TilePosterior(*given), RowPosterior(*given):
        (means, blocks), joint = posterior.marginals(p.new), posterior.covariance(p.new)
        assert_allclose([means.ravel(), posterior.means(p.new).ravel()], [mean, mean], atol=1e-7)
        assert_allclose(joint.reshape(covariance.shape), covariance, atol=1e-7)
        assert_allclose(blocks, np.einsum("ikil->ikl", joint), atol=1e-7)


@pytest.mark.parametrize("layout", ["even", "hole", "repeats", "far outlier"])
def test_tiles_are_close_to_the_dense_solver(layout):
    rng = np.random.default_rng(0)
    X, new = rng.random((1500, 2)), rng.uniform(-0.1, 1.1, (300, 2))
    if layout == "hole":
        X = X[np.linalg.norm(X - 0.5, axis=1) > 0.2]
    elif layout == "repeats":
        X[:400] = X[0]
    elif layout == "far outlier":
        X[0] = 1e9
    kernel = OrnsteinUhlenbeck(0.2, amplitude=1.0)
    latents, table = bind([kernel], X)
    y = np.linalg.cholesky(kernel(X) + 0.01 * np.eye(len(X))) @ rng.normal(size=len(X))
    sites, x = Sites(y[:, None], np.full((len(X), 1, 1), 0.01)), table.start
    mean, variance = map(np.ravel, DenseSolver(latents, X).posterior(x, sites).marginals(new))
    tiled = NeighborSolver(latents, X, x).posterior(x, sites)
    first, (means, blocks) = tiled.means(new[:1]), tiled.marginals(new)
    assert np.sqrt(np.mean((means.ravel() - mean) ** 2 / variance)) < 0.06
    assert_allclose(np.median(blocks.ravel() / variance), 1, atol=0.01)
    assert_allclose([first[0, 0], tiled.means(new)[0, 0]], [means[0, 0]] * 2, atol=1e-10)


@pytest.mark.parametrize("case", CASES)
def test_gradient(case):
    p = Problem(case)
    grad = np.zeros(len(p.x))
    result = p.solver.evidence(p.x, p.sites, grad)
    expected = numerical_gradient(lambda x: p.solver.evidence(x, p.sites).value, p.x, p.free, 1e-5)
    assert_allclose(grad * p.free, expected, rtol=1e-4, atol=1e-4)
    inverse = np.linalg.inv(joint_prior(p.kernels, p.X, p.X) + block_diag(*p.sites.noise))
    alpha = (inverse @ p.sites.values.ravel()).reshape(result.alpha.shape)
    blocks = np.einsum("ikil->ikl", inverse.reshape(alpha.shape * 2))
    assert_allclose(result.alpha, alpha, rtol=1e-3, atol=1e-3)
    assert_allclose(result.precision, blocks, rtol=1e-3, atol=1e-3)
    outer = alpha[:, :, None] * alpha[:, None]
    assert_allclose(result.noise_gradient, (outer - blocks) / 2, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("case", FACTORING)
def test_colouring_is_a_root_of_the_prior_with_the_right_adjoint(case):
    p = Problem(case, n=15)
    factors = p.solver.factor(p.x, p.sites.noise)
    root = np.array([factors.colour(unit)[0].ravel() for unit in np.eye(factors.white_size)]).T
    assert_allclose(root @ root.T, joint_prior(p.kernels, p.X, p.X), **p.tolerance)
    white, grad = np.random.default_rng(1).normal(size=factors.white_size), np.zeros(len(p.x))
    by_white = factors.colour(white)[1](p.sites.values, grad)
    assert_allclose(by_white, root.T @ p.sites.values.ravel(), atol=1e-9)

    def projected(x):
        return np.vdot(p.solver.factor(x, p.sites.noise).colour(white)[0], p.sites.values)

    assert_allclose(grad * p.free, numerical_gradient(projected, p.x, p.free, 1e-4), atol=2e-3)


@pytest.mark.parametrize("case", ["dense three", "low_rank", "markov covariates", "panel"])
def test_gradient_of_a_difference_of_squares(case):
    """The sampler needs that of `½ Σ sign vᵀ C v - ½ log |C|`, where v = C⁻¹ u for fixed u."""
    p, signs = Problem(case, n=15), np.array([1.0, -1.0, 1.0])
    given = np.random.default_rng(1).normal(size=(3, *p.sites.values.shape))

    def objective(x):
        factors = p.solver.factor(x, p.sites.noise)
        return -0.5 * (signs @ (given * factors.solve(given)).sum(axis=(1, 2)) + factors.log_det)

    factors, grad = p.solver.factor(p.x, p.sites.noise), np.zeros(len(p.x))
    factors.gradient(factors.solve(given), signs, grad)
    assert_allclose(grad * p.free, numerical_gradient(objective, p.x, p.free, 1e-5), atol=1e-3)


@pytest.mark.parametrize(
    "case, few_drawn",
    [
        *((case, 0) for case in ["dense three", "neighbors three", "low_rank"]),
        *((case, 0) for case in ["markov covariates", "panel", "panel stacked"]),
        ("dense three", 1000),
    ],
)
def test_draws_have_the_posterior_moments(case, few_drawn):
    p, count = Problem(case), 3000
    p.solver.few_drawn = p.solver.most_drawn = few_drawn
    _, mean, covariance = textbook_posterior(p.kernels, p.X, p.sites, p.new)
    posterior, rng = p.solver.posterior(p.x, p.sites), np.random.default_rng(0)
    draws = p.solver.draws(p.x, p.sites, posterior, p.new, count, rng).reshape(count, -1)
    scale = np.sqrt(covariance.diagonal())
    assert np.abs((draws.mean(axis=0) - mean) / scale).max() < 4.5 / count**0.5
    assert np.abs((np.cov(draws.T) - covariance) / np.outer(scale, scale)).max() < 6 / count**0.5


def test_few_neighbors_give_the_gradient_of_their_own_evidence():
    p = Problem("neighbors three", n=150)
    p.solver.n_neighbors, grad = 10, np.zeros(len(p.x))
    result = p.solver.evidence(p.x, p.sites, grad)
    expected = numerical_gradient(lambda x: p.solver.evidence(x, p.sites).value, p.x, p.free, 1e-5)
    assert_allclose(grad * p.free, expected, rtol=1e-4, atol=1e-4)
    other = random_sites(150, 3, np.random.default_rng(5))

    def along(t):
        moved = Sites(*(a + t[0] * b for a, b in zip(p.sites, other, strict=True)))
        return p.solver.evidence(p.x, moved).value

    slope = np.vdot(result.noise_gradient, other.noise) - np.vdot(result.alpha, other.values)
    assert_allclose(slope, numerical_gradient(along, np.zeros(1))[0], rtol=1e-5)


def test_neighbors_mean_is_exact_with_many_inputs():
    rng = np.random.default_rng(0)
    X, new, kernels = rng.normal(size=(400, 6)), rng.normal(size=(5, 6)), [RBF(3.0, amplitude=1.0)]
    (latents, table), sites = bind(kernels, X), random_sites(400, 1, rng)
    posterior = NeighborSolver(latents, X, table.start).posterior(table.start, sites)
    expected = textbook_posterior(kernels, X, sites, new)[1]
    assert_allclose(posterior.marginals(new)[0].ravel(), expected, atol=1e-4)


def test_neighbors_mean_is_local_where_conjugate_gradients_fail(monkeypatch):
    monkeypatch.setattr("skgprn._solvers.neighbors.solver._MAX_STEPS", 1)
    rng = np.random.default_rng(0)
    X, new, sites = rng.normal(size=(400, 6)), rng.normal(size=(5, 6)), random_sites(400, 1, rng)
    latents, table = bind([RBF(3.0, amplitude=1.0)], X)
    solver = NeighborSolver(latents, X, table.start)
    local = solver.smooth(table.start, sites.noise, sites.values[None], new)
    assert_allclose(solver.posterior(table.start, sites).means(new), local)


@pytest.mark.parametrize("n_columns, length", [(2, 0.2), (6, 0.8)])
def test_neighbors_leave_rows_out_soundly_when_their_noise_differs_widely(n_columns, length):
    rng, kernel = np.random.default_rng(0), Matern(length, amplitude=1.0)
    X, noise = rng.random((700, n_columns)), 10 ** rng.uniform(-4, 4, 700)
    covariance, (latents, table) = kernel(X) + np.diag(noise), bind([kernel], X)
    y, inverse = np.linalg.cholesky(covariance) @ rng.normal(size=700), np.linalg.inv(covariance)
    sites, exact = Sites(y[:, None], noise[:, None, None]), 1 / inverse.diagonal()
    residual, variance = NeighborSolver(latents, X, table.start).left_out(table.start, sites)
    ratios = (variance - noise) / (exact - noise)
    assert ratios.min() > 0.999 and ratios.mean() < 1.15
    assert np.mean((residual - inverse @ y * exact) ** 2 / (exact - noise)) < 0.2


@pytest.mark.parametrize(
    "kernel, spread",
    [
        (Matern([1.0, 0.02], rotate=True, angles=45.0, amplitude=1.0), [0.5, 0.5]),
        (Matern(1500.0, metric="haversine", amplitude=1.0), [89.0, 180.0]),
    ],
)
def test_neighbors_follow_turned_and_spherical_distances(kernel, spread):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (900, 2)) * spread
    y = np.linalg.cholesky(kernel(X) + 1e-3 * np.eye(len(X))) @ rng.normal(size=len(X))
    (latents, table), sites = bind([kernel], X), Sites(y[:, None], np.full((len(X), 1, 1), 1e-3))
    solvers = NeighborSolver(latents, X, table.start), DenseSolver(latents, X)
    near, exact = (solver.evidence(table.start, sites).value for solver in solvers)
    assert abs(near - exact) < 0.01 * len(X)


def test_few_inducing_rows_give_the_fitc_model():
    """Its prior is `Q + diag(K - Q)`, with `Q = K_xz K_zz⁻¹ K_zx`."""
    p, kernel = Problem("low_rank"), RBF(0.5, **TIME)
    (latents, table), Z = bind([kernel], p.X), p.X[3:7]
    rows, sites = np.vstack([p.X, p.new]), random_sites(40, 1, np.random.default_rng(0))
    prior = kernel(rows, Z) @ np.linalg.solve(kernel(Z), kernel(Z, rows))
    np.fill_diagonal(prior, 1.2**2)
    seen, cross = prior[:40, :40] + np.diag(sites.noise[:, 0, 0]), prior[40:, :40]
    solver, values = LowRankSolver(latents, p.X, {0: Z}), sites.values[:, 0]
    evidence = multivariate_normal(cov=seen).logpdf(values)
    assert_allclose(solver.evidence(table.start, sites).value, evidence, rtol=1e-5)
    means, blocks = solver.posterior(table.start, sites).marginals(p.new)
    assert_allclose(means.ravel(), cross @ np.linalg.solve(seen, values), atol=1e-5)
    variances = np.diag(prior[40:, 40:] - cross @ np.linalg.solve(seen, cross.T))
    assert_allclose(blocks.ravel(), variances, atol=1e-5)


def test_the_variance_that_few_inducing_rows_miss_has_its_gradient():
    p = Problem("low_rank")
    solver = LowRankSolver(p.solver.latents, p.X, {0: p.X[3:5], 1: p.X[5:8]})
    white = np.random.default_rng(1).normal(size=solver.factor(p.x, p.sites.noise).white_size)

    def objective(x):
        draw = solver.factor(x, p.sites.noise).colour(white)[0]
        return solver.evidence(x, p.sites).value + np.vdot(draw, p.sites.values)

    grad = np.zeros(len(p.x))
    solver.evidence(p.x, p.sites, grad)
    solver.factor(p.x, p.sites.noise).colour(white)[1](p.sites.values, grad)
    assert_allclose(grad * p.free, numerical_gradient(objective, p.x, p.free, 1e-5), rtol=1e-4)


def test_rows_added_to_a_posterior_give_that_of_all_rows():
    p = Problem("dense three")
    latents, (first, last) = (
        p.solver.latents,
        zip(*(np.split(a, [30]) for a in p.sites), strict=True),
    )
    earlier = DenseSolver(latents, p.X[:30]).posterior(p.x, Sites(*first))
    posterior = UpdateSolver(latents, p.X[30:], lambda x: earlier).posterior(p.x, Sites(*last))
    evidence, mean, covariance = textbook_posterior(p.kernels, p.X, p.sites, p.new)
    means, joint = posterior.joint(p.new)
    assert_allclose(earlier.evidence + posterior.evidence, evidence)
    assert_allclose(means.ravel(), mean, atol=1e-9)
    assert_allclose(joint.reshape(covariance.shape), covariance, atol=1e-9)


@pytest.mark.parametrize("n_latents", [0, 3])
def test_latents_solved_one_by_one_are_exact_under_diagonal_sites(n_latents):
    p = Problem("dense three")
    latents, own = p.solver.latents[:n_latents], slice(n_latents)
    solver = NodewiseSolver(latents, p.X, [DenseSolver([terms], p.X) for terms in latents])
    whole = Sites(p.sites.values, p.sites.noise * np.eye(3))
    sites = Sites(whole.values[:, own], whole.noise[:, own, own])
    posterior, exact = solver.posterior(p.x, sites), p.solver.posterior(p.x, whole)
    mean, joint = exact.joint(p.new)
    for found in posterior.means(p.new), posterior.marginals(p.new)[0], posterior.joint(p.new)[0]:
        assert_allclose(found, mean[:, :, own], atol=1e-9, strict=True)
    assert_allclose(posterior.covariance(p.new), joint[:, own, :, own], atol=1e-9)
    assert_allclose(
        posterior.marginals(p.new)[1], exact.marginals(p.new)[1][:, own, own], atol=1e-9
    )
    assert_allclose(solver.evidence(p.x, sites).value, exact.evidence if n_latents else 0)


def test_nodewise_means_settle_where_each_row_ties_many_latents():
    rng, X, size = np.random.default_rng(0), np.linspace(0, 1, 30)[:, None], 12
    latents, table = bind([Matern(0.02 * (k + 1), amplitude=1.0) for k in range(size)], X)
    precision = np.eye(size) + 30.0  # their sum is known far better than any one of them
    noise = np.tile(np.linalg.inv(precision), (len(X), 1, 1))
    x, sites = table.start, Sites(rng.normal(size=(len(X), size)), noise)
    solver = NodewiseSolver(latents, X, [DenseSolver([terms], X) for terms in latents])
    exact = DenseSolver(latents, X).posterior(x, sites).means(X)
    assert_allclose(solver.posterior(x, sites).means(X), exact, atol=0.05)
