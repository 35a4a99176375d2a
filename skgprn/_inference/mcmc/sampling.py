"""Sample until the chains agree, or the budget is spent."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.chains import Chains, Schedule
from skgprn._inference.mcmc.diagnostics import Report, diagnose
from skgprn._inference.mcmc.hmc import MAX_STEPS, Target
from skgprn._inference.mcmc.warm_up import split_warm_up, warm_up

MAX_STATES = 120  # draws kept for prediction
MAX_AUTO_DRAWS = 4000  # per chain
MAX_AUTO_GRADIENTS = 80_000  # over all chains
MAX_AUTO_WORK = 1e9  # gradients times rows times latents
_ROUND = 50  # iterations between reports of progress and chances to stop
_FIRST_CHECK = 400  # draws over all chains before the first diagnosis, as fewer seldom pass
_MAX_RESTARTS = 3  # of the warm-up; more than this no longer help

# Names what is diagnosed of the draws (chain, draw, len(x)), with any label switching undone.
Namer: TypeAlias = Callable[[Array], dict[str, Array]]


class Samples(NamedTuple):
    """All draws `xs` (chain, draw, len(x)), and the latents (chain, kept, ...) of those `kept`."""

    xs: Array
    kept: list[int]
    latents: Array
    target: Any  # as the warm-up has adapted it
    report: Report


def sample(target: Target, schedule: Schedule, rng: np.random.Generator, name: Namer) -> Samples:
    """Warm up the chains, and draw until they pass the diagnostics or the budget is spent.

    If the chains stay far apart, adaptation ended too early: their draws are dropped, and the last
    windows of the warm-up are repeated.
    """
    chains, windows = Chains(target, schedule, rng), split_warm_up(schedule.n_warmup)
    budget = min(MAX_AUTO_GRADIENTS, MAX_AUTO_WORK / target.size)
    restarts = _MAX_RESTARTS if windows and schedule.n_draws == "auto" else 0
    while True:
        warm_up(chains, windows)
        samples, work = _draw(chains, name, budget, restarts > 0)
        if samples:
            return samples
        windows, budget, restarts = windows[-3:], budget - work, restarts - 1


def _draw(chains: Chains, name: Namer, budget: float, may_restart: bool) -> tuple:
    """Return the `Samples`, or None to ask for more warm-up, and the gradients that were spent."""
    n_chains, n_draws = chains.schedule.n_chains, chains.schedule.n_draws
    if isinstance(n_draws, str):
        limit, check_at = MAX_AUTO_DRAWS, max(_FIRST_CHECK // n_chains, _ROUND)
    else:
        limit, check_at, budget = n_draws, n_draws, np.inf
    kept: dict[int, Array] = {}  # the latents of all chains, by the number of the draw
    xs, fitted, done, work, n_divergent = [], [], 0, 0.0, 0
    while True:
        count = min(_ROUND, limit - done)
        stride = max(max(done + count, check_at) * n_chains // (2 * MAX_STATES), 1)
        run = chains.advance(count, stride, gain=0.0, max_steps=MAX_STEPS)
        xs.append(run.xs)
        fitted.append(run.fitted)
        kept.update(zip(range(done, done + count, stride), run.latents.swapaxes(0, 1), strict=True))
        done, work = done + count, work + run.work.sum()
        n_divergent += run.n_divergent.sum()
        kept = _thinned(kept, done, 2 * MAX_STATES // n_chains)
        is_spent = done >= limit or work > budget
        may_restart = may_restart and not is_spent and 3 * work < budget
        if may_restart and run.n_divergent.sum(axis=1).max() > count / 2:
            return None, work
        if done < check_at and not is_spent:
            continue
        report = diagnose(name(np.hstack(xs)), np.hstack(fitted), n_divergent, thorough=is_spent)
        if report.passed or is_spent:
            kept = _thinned(kept, done, MAX_STATES // n_chains)
            latents = np.stack(list(kept.values()), axis=1)
            return Samples(np.hstack(xs), list(kept), latents, chains.dynamics.target, report), work
        if may_restart and report.max_rhat > 1.1 + 20 / done:  # more than short runs explain
            return None, work
        check_at = int(1.2 * done)


def _thinned(kept: dict[int, Array], n_draws: int, count: int) -> dict[int, Array]:
    """Keep the last draw in each of `count` equal stretches of the run."""
    if len(kept) <= count:
        return kept
    lasts = {draw * count // n_draws: draw for draw in kept}
    return {draw: kept[draw] for draw in lasts.values()}
