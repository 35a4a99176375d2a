"""Sample until the chains agree, or the budget is spent."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skgprn._inference.mcmc.chains import Chain, Round, Schedule, advance, start_chains
from skgprn._inference.mcmc.diagnostics import Report, diagnose
from skgprn._inference.mcmc.hmc import MAX_STEPS, Metric, Target
from skgprn._inference.mcmc.warm_up import first_metric, split_warm_up, warm_up
from skgprn._parallel import parallel_map
from skgprn._runtime import Array

MAX_STATES = 120  # draws kept for prediction
MAX_AUTO_DRAWS = 4000  # per chain
MAX_AUTO_GRADIENTS = 80_000  # over all chains
MAX_AUTO_WORK = 1e9  # gradients times rows times latents
_ROUND = 50  # iterations between reports of progress and chances to stop
_FIRST_CHECK = 400  # draws over all chains before the first diagnosis, as fewer seldom pass
_MAX_RESTARTS = 3  # of the warm-up; more than this no longer help


class Samples(NamedTuple):
    """All draws as (chain, draw, ...), and the (chain, draw) pairs whose latents were kept."""

    hypers: Array
    kept: tuple[Array, Array]
    latents: Array
    target: Target
    report: Report


def sample(
    target: Target,
    schedule: Schedule,
    rng: np.random.Generator,
    describe: Callable[[Array], dict[str, Array]],
) -> Samples:
    """Warm up the chains, and draw until they pass the diagnostics or the budget is spent.

    `describe` names the hyperparameter draws, with any label switching undone. If the chains stay
    far apart, adaptation ended too early: their draws are dropped, and the warm-up resumes.
    """
    metric = first_metric(target)
    chains = start_chains(target, metric, rng, schedule.n_chains)
    windows = split_warm_up(schedule.n_warmup)
    budget = min(MAX_AUTO_GRADIENTS, MAX_AUTO_WORK / target.cost)
    for restarts_left in range(_MAX_RESTARTS, -1, -1):
        target, metric, chains = warm_up(target, metric, chains, windows, schedule)
        final = not (restarts_left and windows)
        samples, chains, budget = _draw(target, metric, chains, schedule, describe, budget, final)
        if samples:
            break
        windows = windows[-3:]
    assert samples
    return samples


def _draw(
    target: Target,
    metric: Metric,
    chains: list[Chain],
    schedule: Schedule,
    describe: Callable[[Array], dict[str, Array]],
    budget: float,
    final: bool,
) -> tuple[Samples | None, list[Chain], float]:
    """Return the draws, the chains, and the budget that is left.

    Unless this attempt is `final`, the draws may be None, which asks for more warm-up.
    """
    automatic = schedule.n_draws == "auto"
    limit = MAX_AUTO_DRAWS if automatic else int(schedule.n_draws)
    check_at = max(_FIRST_CHECK // len(chains), _ROUND) if automatic else limit
    history: list[list[Round]] = []
    kept: dict[tuple[int, int], Array] = {}
    done, work = 0, 0.0
    while True:
        count = min(_ROUND, limit - done)
        stride = max(max(done + count, check_at) * len(chains) // (2 * MAX_STATES), 1)
        tasks = [(target, metric, chain, count, 0.0, stride, MAX_STEPS) for chain in chains]
        rounds = list(parallel_map(advance, tasks, schedule.n_jobs))
        schedule.report(count * len(chains))
        for c, result in enumerate(rounds):
            kept.update({(done + i * stride, c): f for i, f in enumerate(result.latents)})
        history.append([result._replace(latents=[]) for result in rounds])
        chains, done = [result.chain for result in rounds], done + count
        kept = _thin(kept, done, 2 * MAX_STATES)
        work += sum(result.work for result in rounds)
        spent = done >= limit or (automatic and work > budget)
        may_restart = automatic and not (final or spent) and 3 * work < budget
        if may_restart and any(result.n_divergent > count / 2 for result in rounds):
            return None, chains, budget - work
        if done < check_at and not spent:
            continue
        hypers = np.concatenate([[result.hypers for result in rs] for rs in history], axis=1)
        fitted = np.concatenate([[result.fitted for result in rs] for rs in history], axis=1)
        n_divergent = sum(result.n_divergent for rs in history for result in rs)
        report = diagnose(describe(hypers), fitted, n_divergent, thorough=spent)
        if report.passed or spent:
            kept = _thin(kept, done, MAX_STATES)
            (draw, chain), latents = np.array(list(kept)).T, np.array(list(kept.values()))
            return Samples(hypers, (chain, draw), latents, target, report), chains, budget - work
        if may_restart and report.max_rhat > 1.1 + 20 / done:  # more than short runs explain
            return None, chains, budget - work
        check_at = int(1.2 * done)


def _thin(
    kept: dict[tuple[int, int], Array], n_draws: int, count: int
) -> dict[tuple[int, int], Array]:
    """Keep about `count` draws, evenly spread over the run."""
    if len(kept) <= count:
        return kept
    n_bins = max(count // len({chain for _, chain in kept}), 1)
    return dict(
        {(key[0] * n_bins // n_draws, key[1]): (key, f) for key, f in kept.items()}.values()
    )
