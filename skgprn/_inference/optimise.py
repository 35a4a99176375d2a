"""Type-II maximum a posteriori: maximise the log evidence plus the log prior, by L-BFGS.

The optimiser moves a `step`, with `x = start + metric @ step`. The metric is a root of the guessed
inverse Hessian, so that one step is about one posterior deviation in every direction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
from scipy.optimize import minimize

from skgprn._arrays import TINY, Array
from skgprn._linalg import BREAKDOWNS
from skgprn._model.base import Model
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice

M = TypeVar("M", bound=Model)
_MAX_CURVATURE = 250  # the most parameters whose inverse Hessian passes to the next run
_MAX_HESSIAN = 60  # the most for which it is computed afresh, by finite differences
_REACH = 8.0  # the longest move of a log value in one step; far beyond, rounding can pass for gain
_OUT_OF_ITERATIONS, _LINE_SEARCH_FAILED = 1, 2  # the statuses of L-BFGS-B
_ATTEMPTS = 4  # after a failed line search the run goes on from its best point, with no memory
_ROUNDINGS = 10  # a line search needs a gain of several rounding errors
_MAX_REBUILDS = 3  # of an approximate solver, as the length scales shrink
_FINER = 1.2  # the growth in its size that is worth another run
_HORIZON = 5  # windows of `patience` iterations that a run may need to reach its target
_COARSEST = 1.0  # nats of rounding error, beyond which the objective says nothing of the optimum


@dataclass
class Limits:
    """Limits for each run of the optimiser, and the count of iterations over all runs.

    A run ends when `patience` iterations together gain less than `tol` nats.
    """

    max_iter: int
    tol: float
    patience: int = 3
    restart: int = 10**9  # iterations after which the model's metric is taken afresh
    report: Callable[..., Any] = lambda count=1: None  # told of finished iterations
    counts: list[int] = field(default_factory=list)

    def loosened(self, tol: float, max_iter: int = 100) -> "Limits":
        """Return limits at least as loose as these arguments, which share the counts."""
        return replace(self, max_iter=min(self.max_iter, max_iter), tol=max(self.tol, tol))


@dataclass(frozen=True, eq=False)
class Optimum(Generic[M]):
    """`value` is the model's objective at `x`, and `score` adds the log prior."""

    model: M
    x: Array
    value: float
    score: float
    converged: bool
    solver: Solver
    metric: Any
    inverse_hessian: Any = None

    def curvature(self, n_rows: int) -> Array | None:
        """Return a metric for the same parameters on `n_rows` rows; None if they are too many."""
        growth = n_rows / len(self.model.X)
        if growth > 2 and len(self.model.free) <= _MAX_HESSIAN:  # cheap next to the larger fit
            return _inverse_hessian_root(self.model, self.x, self.solver, growth)
        if self.metric.shape[1] > _MAX_CURVATURE:
            return None
        root = self.metric @ np.eye(self.metric.shape[1])
        if self.inverse_hessian is not None:
            values, vectors = np.linalg.eigh(self.inverse_hessian.todense())
            root = root @ (vectors * np.sqrt(values.clip(1e-12, 25.0)))
        return root / growth**0.25

    def metric_for(self, model: Model) -> Array:
        """Carry the curvature over to a model that shares some of these parameters."""
        steps, root = np.diag(model.table.step[model.free]), self.curvature(len(model.X))
        if root is None:
            return steps
        _, there, here = np.intersect1d(self.model.free, model.free, return_indices=True)
        covariance = steps**2
        covariance[np.ix_(here, here)] = root[there] @ root[there].T
        return np.linalg.cholesky(covariance + 1e-12 * np.eye(len(steps)))


def square_metric(model: Model, x: Array) -> Array:
    """Return a dense, square root of the same covariance as the model's metric."""
    moves = model.metric(x)
    moves = moves @ np.eye(moves.shape[1])
    return np.linalg.cholesky(moves @ moves.T)


def _inverse_hessian_root(model: Model, x: Array, solver: Solver, growth: float = 1.0) -> Array:
    """Return a root of the inverse Hessian, from differences of the gradient.

    `growth` multiplies the data's share of the curvature.
    """
    free, prior = model.free, model.prior

    def gradient(move: Array) -> Array:
        moved, grad = x.copy(), np.zeros(len(x))
        moved[free] += move
        safely(model.objective, moved, solver, grad)
        grad = growth * np.nan_to_num(grad)
        prior(moved, grad)
        return grad[free]

    return curvature_root(gradient, square_metric(model, x))


def curvature_root(gradient: Callable[[Array], Array], root: Array) -> Array:
    """Return a root of the inverse Hessian, by differences along the columns of a guessed `root`.

    `gradient` takes a move from the current point. No deviation grows beyond about three guesses.
    """
    hessian = (gradient(0 * root[0]) - [gradient(1e-3 * move) for move in root.T]) @ root / 1e-3
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    return root @ vectors / np.sqrt(np.abs(values).clip(0.1))


def safely(function: Callable[..., float], *arguments: Any) -> float:
    """Evaluate a log density; a point where the arithmetic breaks down has density zero."""
    try:
        with np.errstate(all="ignore"):
            value = function(*arguments)
    except BREAKDOWNS:
        return -np.inf
    return value if math.isfinite(value) else -np.inf


def score(model: Model, x: Array, solver: Solver) -> float:
    """Return the objective plus the log prior."""
    return safely(model.objective, x, solver) + model.prior(x)


def maximise(
    model: M,
    x: Array,
    choice: SolverChoice,
    limits: Limits,
    metric: Any = None,
    target: float = -np.inf,
) -> Optimum[M]:
    """Maximise the objective plus the log prior from `x`, refining the solver as needed.

    The run gives up once its progress shows that the score will not reach `target`. An approximate
    solver is built again at the optimum, and if it has to be larger there, the run goes on.
    """
    choice = choice.for_learning()
    solver, left, rebuilds = model.solver(x, choice), limits.max_iter, _MAX_REBUILDS
    while True:
        own = replace(limits, max_iter=min(left, limits.restart))
        optimum = _run(model, x, solver, own, metric, target)
        x, left, metric = optimum.x, left - limits.restart, None
        if not optimum.converged and left > 0:  # a restart, under a fresh metric
            solver = model.solver(x, choice)
            continue
        if not (solver.size and rebuilds) or optimum.score < target:
            return optimum
        finer = model.solver(x, choice)
        if finer.name == solver.name and finer.size <= _FINER * solver.size:
            return optimum
        solver, metric = finer, optimum.curvature(len(model.X))
        left, rebuilds = limits.max_iter, rebuilds - 1


class _Loss:
    """Minus the gain in the score, as a function of the step. It remembers its best point."""

    def __init__(self, model: Model, start: Array, solver: Solver, metric: Any) -> None:
        self.model, self.start, self.solver, self.metric = model, start, solver, metric
        self.free, self._prior, self._transpose = model.free, model.prior, metric.T
        self._reach = _REACH * np.maximum(1.0, model.table.step[self.free])
        self.x, self.step = start, np.zeros(metric.shape[1])
        self.score = self.value = -np.inf
        self.history: list[float] = []  # the first score, then the best after each iteration

    def __call__(self, step: Array) -> tuple[float, Array]:
        free, x, grad = self.free, self.start.copy(), np.zeros(len(self.start))
        x[free] += self.metric @ step
        value = -np.inf
        if (np.abs(x - self.x)[free] < self._reach).all():
            value = safely(self.model.objective, x, self.solver, grad if len(free) else None)
        if not math.isfinite(value + sum(grad.tolist())):
            if not self.history:
                raise np.linalg.LinAlgError(_SINGULAR)
            return self.history[0] - self.score + 1e3, 0 * step  # sends the line search back
        total = value + self._prior(x, grad)
        if total > self.score:
            self.score, self.value, self.x, self.step = total, value, x, step.copy()
        self.history = self.history or [total]
        return self.history[0] - total, -(self._transpose @ grad[free])


def _run(
    model: M, start: Array, solver: Solver, limits: Limits, metric: Any, target: float
) -> Optimum[M]:
    """Run L-BFGS with one solver and one metric."""
    metric = model.metric(start) if metric is None else metric
    loss = _Loss(model, start, solver, metric)
    if not len(loss.free):
        loss(loss.step)
        return Optimum(model, loss.x, loss.value, loss.score, True, solver, metric)
    # The sampling error of the estimates is far above any fixed tolerance on many values.
    tol = limits.tol * max(1.0, model.outputs.y.size / 1000, len(loss.free) / 100)

    def check(intermediate_result: Any) -> None:  # under this name, SciPy allows StopIteration
        loss.history.append(loss.score)
        limits.report()
        if len(loss.history) > limits.patience:
            gain = loss.score - loss.history[-1 - limits.patience]
            if gain < tol or loss.score + _HORIZON * gain < target:
                raise StopIteration

    size, n_iter, inverse_hessian = metric.shape[1], 0, None
    options = {"maxcor": 40 if size < 2000 else 12, "ftol": 0.0, "gtol": np.sqrt(tol / size)}
    for attempt in range(_ATTEMPTS):
        before, options["maxiter"] = loss.score, limits.max_iter - n_iter
        result = minimize(
            loss, loss.step, jac=True, method="L-BFGS-B", callback=check, options=options
        )
        n_iter, inverse_hessian = n_iter + max(result.nit, 1), inverse_hessian or result.hess_inv
        converged = result.status not in (_OUT_OF_ITERATIONS, _LINE_SEARCH_FAILED)
        if result.status != _LINE_SEARCH_FAILED or n_iter >= limits.max_iter:
            break
        converged = _is_lost_in_rounding(loss, loss.step, tol)
        if converged or (attempt and loss.score < before + tol):
            break
    limits.counts.append(n_iter)
    return Optimum(
        model, loss.x, loss.value, loss.score, converged, solver, metric, inverse_hessian
    )


def _is_lost_in_rounding(
    loss: Callable[[Array], tuple[float, Array]], step: Array, tol: float
) -> bool:
    """Say whether a line search failed because the gain that is left is below rounding error.

    That is how fits to noise-free data end. The gain is that of a parabola along the gradient.
    """
    value, gradient = loss(step)
    slope = float(np.linalg.norm(gradient)) + TINY
    ahead, *nearby = (loss(step - t * gradient / slope) for t in (1, 1e-8, -1e-8, 1e-7))
    rounding = np.ptp([value, *(probe[0] for probe in nearby)])
    # Where the arithmetic breaks down there is no gradient, and the metric's curvature stands in.
    curvature = 2 * (ahead[0] - value + slope) if ahead[1].any() else 1.0
    gain = slope**2 / (2 * max(curvature, TINY))
    return bool(gain < max(tol, _ROUNDINGS * rounding) and rounding < _COARSEST)


_SINGULAR = (
    "The covariance matrix cannot be factored with the kernel values that were given. Repeated or "
    "very close rows need noise: raise the White amplitude, or leave it to be learned."
)
