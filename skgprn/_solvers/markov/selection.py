"""Build the Markov solver for some kernels, if it can take them, and estimate its cost."""

import numpy as np

from skgprn._arrays import Array
from skgprn._solvers import Latents
from skgprn._solvers.inducing import (
    ENOUGH,
    MAX_FEATURE_CELLS,
    TOLERABLE,
    choose_inducing,
    shortened,
)
from skgprn._solvers.labels import distinct_rows
from skgprn._solvers.markov.plan import Plan, assign_roles
from skgprn._solvers.markov.solver import MarkovSolver
from skgprn._solvers.markov.state_space import StateSpace
from skgprn.kernels._terms import diagonal

MAX_MARKOV_CELLS = 2**28  # rows times the squared number of states: two gigabytes
_MAX_FEATURES = 400  # per latent
_TOLERANCE = 1e-7  # the share of their variance that features may miss beside states
_UNROLLED = 200_000, 2000  # rows that repay compiling for one size of state: in a fit, in sampling
_PANEL_WORK = 1e8  # rows times squared features at which those cost about as much as the states
_PANEL_RANK = 64  # the least cap on the features of a panel's rough terms
_MAX_STACKED = 32, 100  # states that cost as much as those features, and the most that are bearable
NO_STATES = (
    'solver="markov" needs a Matern (nu ≤ 2.5) or OrnsteinUhlenbeck term on one column, alone or '
    'times one Periodic or Linear, and perhaps Categorical(0). Use such a kernel, or solver="auto".'
)


def build_markov(
    latents: Latents, X: Array, x: Array, noise: Array, exact: bool, sampling: bool
) -> MarkovSolver | str:
    """Return the solver, or why there is none.

    Unless they are to be `exact`, features may miss a small share of the sites' `noise` (K,).
    """
    shorter, problem = shortened(latents, x), NO_STATES
    plans = assign_roles(latents, x, shorter if exact or sampling else x)
    for plan in [plan for plan in plans[:-1] if _can_stack(plan, latents, X)] + plans[-1:]:
        max_rank = min(_MAX_FEATURES, MAX_FEATURE_CELLS // (len(X) * len(latents) ** 2))
        if plan.labels:
            max_rank = min(max_rank, max(int((_PANEL_WORK / len(X)) ** 0.5), _PANEL_RANK))
        slack = noise if plan.labels or not exact else 0 * noise
        missed = _span(plan, latents, X, shorter, max_rank, slack)
        solver = MarkovSolver(latents, X, plan, unroll=len(X) >= _UNROLLED[sampling])
        states = solver.model.size
        if len(X) > (most := MAX_MARKOV_CELLS // states**2):
            reason = f"with {states} states it is limited to {most:,} rows"
        elif missed and not plan.labels:
            reason = f"the terms beside the states need more than {max_rank} features"
        else:
            return solver
        problem = f'solver="markov" cannot be used: {reason}. Use solver="auto".'
    return problem


def _can_stack(plan: Plan, latents: Latents, X: Array) -> bool:
    """Say whether to filter several series as one, which makes the terms that they share exact.

    That is worth more where series take turns, as weekdays do: one's own rows then say little about
    what happened in between.
    """
    states = StateSpace(plan.terms(latents, "states"), plan.column, X).size
    take_turns = len(X) < 2 * len(np.unique(X[:, plan.column]))
    return states <= _MAX_STACKED[take_turns]


def _span(plan: Plan, latents: Latents, X: Array, x: Array, max_rank: int, noise: Array) -> bool:
    """Fill in the plan's inducing rows, and say whether they miss more than they should."""
    misses = False
    for role, inducing in ("shared", plan.inducing), ("private", plan.private_inducing):
        for k, own in enumerate(plan.terms(latents, role)):
            if terms := [term for term, width in own if not width]:
                rows = distinct_rows(terms, x, X)[0] if noise[k] else X
                least = _TOLERANCE * diagonal(terms, x, rows)[0].mean()
                # Repeats of a row average their noise.
                tolerance = max(least, ENOUGH * noise[k] * len(rows) / len(X))
                inducing[k], missed = choose_inducing(terms, x, rows, tolerance, max_rank)
                misses |= missed > max(2 * tolerance, TOLERABLE * noise[k])
    return misses


def markov_cost(markov: MarkovSolver) -> float:
    """Return the rough nanoseconds of one gradient."""
    n_latents, states = len(markov.latents), markov.model.size
    features = markov.size - states
    per_feature = 10 + 5 * states + 0.25 * features * n_latents
    per_state = 40 + states * (3 + n_latents)
    overhead = 8e4 * (1 + bool(features) + bool(markov.plan.inducing))
    return overhead + len(markov.X) * (states * per_state + features * per_feature)
