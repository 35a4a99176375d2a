"""Choose and build a solver, and refuse what would not fit.

"auto" takes the cheapest solver whose error, as measured at the given values, is slight. Where none
is, it takes the best that the job can afford.
"""

from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._solvers.contract import Solver
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.inducing import (
    ENOUGH,
    MAX_FEATURE_CELLS,
    TOLERABLE,
    choose_inducing,
    shortened,
)
from skgprn._solvers.low_rank import LowRankSolver
from skgprn._solvers.markov.plan import time_column, unlabelled
from skgprn._solvers.markov.selection import NO_STATES, build_markov, markov_cost
from skgprn._solvers.neighbors.screening import measure_screening
from skgprn._solvers.neighbors.solver import NeighborSolver
from skgprn.kernels._terms import Latents

SOLVERS = ("auto", "dense", "markov", "neighbors", "low_rank")
MAX_DENSE = 15_000  # rows times latents: two gigabytes

SMALL = 150  # below this many rows times latents nothing beats the dense solver
_SLIGHT_EVIDENCE = 0.01  # nats a row that neighbours may lose in learning
_SLIGHT_PREDICTION = 0.04  # and in predicting a latent value, whose deviation then grows by 4%
_COSTLY = 3000  # rows times latents beyond which that tolerance grows, up to 2.5 times
_QUICK_RANK = 200  # features that cost a few times as much as neighbours
_EXACTNESS = 25  # how many times the neighbours' cost the exact Markov solver may take


class Budget(Enum):
    """What a job can afford under "auto": the more often it factors, the less each time.

    Sizes are in rows times latents.

    - `dense`: the largest size for the dense solver.
    - `rank`: the most features of the low-rank solver.
    - `small`: the size up to which the dense solver is taken without measuring the others' errors.
    - `wide`: whether to double the neighbours in a table.
    """

    ONCE = 8000, 2200
    FIT = 8000, 2200, 1500  # in predicting
    LEARNING = 2500, 2200, 600
    FEW_SWEEPS = 2500, 2200, 1500  # over all rows, for an evidence that decides between networks
    PROCESS_STEP = 1000, 2200  # in sampling one GP's hyperparameters
    SUBSET = 1000, 600, 600
    EACH_DRAW = 500, 800  # in predicting from sampled latents
    NETWORK_STEP = 450, 200
    PRIVATE_STEP = 450, 800  # with a latent for each output beside the nodes
    NETWORK_REFINEMENT = 450, 200, None, True
    LATENT_STEP = 400, 200

    def __init__(self, dense: int, rank: int, small: int | None = None, wide: bool = False) -> None:
        self.dense, self.rank, self.small, self.wide = dense, rank, small or dense, wide


@dataclass(frozen=True)
class SolverChoice:
    """The user's `solver` and `n_jobs`, and what the caller needs.

    `latent_draws` asks for a `FactoringSolver`. `states_only` limits a smoothness that the fit
    chooses to the values that the Markov solver takes.
    """

    name: str = "auto"
    n_jobs: int | None = None
    budget: Budget = Budget.FIT
    latent_draws: bool = False
    states_only: bool = False

    def within(self, budget: Budget) -> "SolverChoice":
        return replace(self, budget=budget)

    def for_learning(self) -> "SolverChoice":
        """Return the choice for hyperparameters, which need many solves but less accurate ones."""
        return self.within(Budget.LEARNING) if self.budget is Budget.FIT else self

    def check(self, latents: Latents, n_rows: int) -> None:
        """Refuse at once a solver that cannot serve these latents on all the rows."""
        if self.name == "dense" and n_rows * len(latents) > MAX_DENSE:
            raise ValueError(
                f'solver="dense" is limited to {MAX_DENSE:,} rows times latent functions; got '
                f'{n_rows:,} times {len(latents)}. Use solver="auto", which picks "markov" for a '
                'series, "neighbors" for a map and "low_rank" for smooth functions.'
            )
        if self.name == "neighbors" and self.latent_draws:
            raise ValueError(
                'solver="neighbors" cannot sample latent functions. '
                'Use solver="auto" or "low_rank".'
            )
        if self.name == "markov" and time_column(unlabelled(latents)) is None:
            raise ValueError(NO_STATES)

    def build(self, latents: Latents, X: Array, x: Array, noise: Array) -> Solver:
        """Return a solver that is accurate at `x`; `noise` (K,) is the sites' typical variance."""
        self.check(latents, len(X))
        size, auto = len(X) * len(latents), self.name == "auto"
        if self.name == "dense" or (auto and size <= (SMALL // 3 if self.latent_draws else SMALL)):
            return DenseSolver(latents, X)
        if self.name == "markov" or auto:
            exact = not auto or len(X) <= self.budget.small  # while the dense solver is quick
            markov = build_markov(latents, X, x, noise, exact, self.latent_draws)
            if isinstance(markov, str):
                if not auto:
                    raise ValueError(markov)
            elif not auto or markov_cost(markov) < self._rival_cost(len(X), len(latents)):
                return markov
        if auto and size <= (self.budget.dense if self.latent_draws else self.budget.small):
            return DenseSolver(latents, X)
        if self.name == "low_rank" or self.latent_draws:
            return self._low_rank(latents, X, x, noise, self.budget.rank, noise + np.inf)
        neighbors = NeighborSolver(latents, X, x, self.n_jobs, self.budget.wide)
        return self._weigh(neighbors, x, noise) if auto else neighbors

    def _weigh(self, neighbors: NeighborSolver, x: Array, noise: Array) -> Solver:
        """Return the neighbours, unless a low rank or the dense solver serves better."""
        latents, X, budget = neighbors.latents, neighbors.X, self.budget
        size, exact = len(X) * len(latents), 2 * ENOUGH * noise
        low_rank = partial(self._low_rank, latents, X, x, noise)
        if budget.small == budget.dense:  # so the dense solver is out of reach
            return low_rank(budget.rank, TOLERABLE * noise) or neighbors
        points = neighbors.nearness.points(X)
        if budget is not Budget.FIT:
            # In learning, a rank that is too low would hide rough detail that the fit may yet find.
            if solver := low_rank(_QUICK_RANK * len(latents), exact):
                return solver
            if size > budget.dense:
                return neighbors
            loss = measure_screening(latents, x, X, points, noise).evidence_loss
            return neighbors if loss < _SLIGHT_EVIDENCE else DenseSolver(latents, X)
        # In predicting, a low rank is weighed against the variance that the neighbours leave.
        variance, *losses = measure_screening(latents, x, X, points, noise)
        neighbors.has_exact_mean &= max(losses) > _SLIGHT_PREDICTION
        is_accurate = max(losses) < _SLIGHT_PREDICTION * np.clip(size / _COSTLY, 1, 2.5)
        if is_accurate or size <= budget.dense:
            rank = _QUICK_RANK * (1 if is_accurate and neighbors.is_map else 4)
            solver = low_rank(rank, np.maximum(exact, 2 * _SLIGHT_PREDICTION * variance))
            return solver or (neighbors if is_accurate else DenseSolver(latents, X))
        # In many dimensions, a low rank's mean is better than its missed variance suggests.
        share = 0.5 if neighbors.is_map or neighbors.has_exact_mean else 2.0
        return low_rank(budget.rank, np.maximum(exact, share * variance)) or neighbors

    def _rival_cost(self, n_rows: int, n_latents: int) -> float:
        """Return the nanoseconds of a gradient that the Markov solver must beat."""
        size = n_rows * n_latents
        dense = size**3 / 50 + 13 * size * n_rows  # the factor and the Gram matrices
        if self.latent_draws:
            return 5 * dense
        neighbors = n_rows * (2000 * n_latents + 150 * n_latents**3)
        return min(dense, _EXACTNESS * neighbors)

    def _low_rank(
        self, latents: Latents, X: Array, x: Array, noise: Array, rank: int, tolerable: Array
    ) -> Any:
        """Return a solver with up to `rank` features; None if they miss more than is tolerable."""
        affordable = MAX_FEATURE_CELLS // (len(X) * len(latents))
        # The user's own choice of low rank has no rival, so a small budget must not starve it.
        wanted = max(rank, 100 * len(latents) * (self.name == "low_rank"))
        max_rank = max(min(wanted, affordable) // len(latents), 16)
        if np.isfinite(tolerable).all():
            max_rank = min(max_rank, len(X) // 4)
        candidates = X[np.random.default_rng(0).permutation(len(X))[: 4 * max_rank + 1000]]
        reference = shortened(latents, x) if self.latent_draws else x
        inducing = {}
        for k, terms in enumerate(latents):
            if terms:
                enough = ENOUGH * noise[k]
                inducing[k], missed = choose_inducing(
                    terms, reference, candidates, enough, max_rank, tolerable[k]
                )
                if missed > tolerable[k]:
                    return None
        return LowRankSolver(latents, X, inducing)
