"""Run chains in rounds: adapt on their pooled warm-up, then sample until they agree.

Every chain has its own random stream and rounds are pure functions, so the result does not
depend on where joblib runs them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from skgprn._inference import hmc
from skgprn._inference.diagnostics import Report, diagnose
from skgprn._inference.hmc import Metric, Pace, Target
from skgprn._runtime import Array, parallel_map, single_threaded_blas

MAX_STATES = 120  # draws kept for prediction
MAX_AUTO_DRAWS = 4000  # per chain
MAX_AUTO_GRADIENTS = 80_000  # over all chains
MAX_AUTO_WORK = 1e9  # gradients times rows times latents
_ROUND = 50
_MAX_STEPS = 64
_ACCEPTANCE = 0.75
_LONGEST_STEPS = (1.5, 0.4)  # an inner step must also survive events that warm-up did not see
_MAX_RESTARTS = 3
_INNER = 2  # inner trajectories in each iteration
_INNER_DURATION = 3.0  # twice what a Gaussian needs, since events must come and go
_INNER_COST = 0.2  # of an inner step, in gradients


@dataclass(frozen=True)
class Schedule:
    n_chains: int
    n_warmup: int
    n_draws: int | str
    n_jobs: int | None
    report: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Chain:
    hyper: Array
    white: Array
    steps: Array  # of outer and inner trajectories
    rng: np.random.Generator
    fit: float


class Round(NamedTuple):
    chain: Chain
    hypers: Array
    gradients: Array
    fitted: Array
    latents: list[Array]  # of every `stride`-th iteration
    n_divergent: int
    work: float


class Samples(NamedTuple):
    """All draws as (chain, draw, ...), and the (chain, draw) pairs whose latents were kept."""

    hypers: Array
    kept: tuple[Array, Array]
    latents: Array
    target: Target
    report: Report


def _resume(target: Target, metric: Metric, position: Array, fit: float) -> tuple[hmc.State, Array]:
    """Go on from a position, or from nearer the centre if a new target fits badly there."""
    for shrink in (1.0, 0.6, 0.3, 0.0):
        outer, inner = np.split(shrink * position, [len(position) - target.n_inner])
        state = hmc.evaluate(target, metric, inner, outer)
        if state and (state.density.fit > fit - target.slack or not shrink):
            return state, inner
    raise ValueError(
        "The posterior cannot be evaluated at its start. Check the kernel values and priors "
        "against the units of the data, or leave them as None."
    )


def iterate(
    target: Target,
    metric: Metric,
    state: hmc.State,
    inner: Array,
    steps: Array,
    max_steps: int,
    rng: np.random.Generator,
) -> tuple[hmc.State, Array, list[hmc.Transition]]:
    """Run the inner trajectories, if there are any, then an outer one, which is listed first."""
    transitions: list[hmc.Transition] = []
    if target.n_inner:
        pace = Pace(steps[1], _INNER_DURATION, max_steps)
        moved, transitions = hmc.move_inner(target, state, inner, pace, _INNER, rng)
        if reached := hmc.evaluate(target, metric, moved, state.position):
            state, inner = reached, moved
    pace = Pace(steps[0], metric.duration, max_steps)
    state, transition = hmc.move_outer(target, metric, state, inner, pace, rng)
    return state, inner, [transition, *transitions]


def advance(
    target: Target,
    metric: Metric,
    chain: Chain,
    count: int,
    gain: float,
    stride: int,
    max_steps: int,
) -> Round:
    """Run `count` iterations; a positive `gain` adapts the step sizes."""
    rng, steps, records, latents = copy.deepcopy(chain.rng), chain.steps, [], []
    position = np.concatenate(
        [np.linalg.solve(metric.root, chain.hyper - metric.centre), chain.white]
    )
    n_divergent, work = 0, 0.0
    with single_threaded_blas(), np.errstate(all="ignore"):
        state, inner = _resume(target, metric, position, chain.fit)
        for i in range(count):
            # A new target may start far uphill; short trajectories shed that energy safely.
            most = min(max_steps, 2 ** min(i, 9)) if gain else max_steps
            state, inner, (outer, *others) = iterate(target, metric, state, inner, steps, most, rng)
            rates = np.array([outer.acceptance, sum(t.acceptance for t in others) / _INNER])
            steps = (steps * np.exp(gain * (rates - _ACCEPTANCE) / np.sqrt(1 + i / 3))).clip(
                max=_LONGEST_STEPS
            )
            n_divergent += sum(t.divergent for t in (outer, *others))
            work += outer.n_steps + _INNER_COST * sum(t.n_steps for t in others)
            fitted = target.fitted(state.hyper, state.density.latents, rng)
            records.append((state.hyper, state.density.by_hyper, fitted))
            if i % stride == 0:
                latents.append(state.density.latents)
    hypers, gradients, values = map(np.array, zip(*records, strict=True))
    white = np.concatenate([state.position[len(state.hyper) :], inner])
    last = Chain(state.hyper, white, steps, rng, state.density.fit)
    return Round(last, hypers, gradients, values, latents, n_divergent, work)


def _matrix_power(matrix: Array, power: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * values.clip(1e-12) ** power) @ vectors.T


def _refit(metric: Metric, hypers: Array, gradients: Array) -> Metric:
    """Take the geometric mean of the draws' covariance and their gradients' inverse covariance.

    For a Gaussian that is exact from few draws, and unexplored directions keep their scale.
    """
    centre, prior = hypers.mean(axis=0), 3 * np.eye(hypers.shape[1])
    draws = np.linalg.solve(metric.root, (hypers - centre).T)
    slopes = ((gradients - gradients.mean(axis=0)) @ metric.root).T
    spread, stiffness = ((v @ v.T + prior) / (len(hypers) + 3) for v in (draws, slopes))
    half, inverse_half = _matrix_power(stiffness, 0.5), _matrix_power(stiffness, -0.5)
    root = _matrix_power(
        inverse_half @ _matrix_power(half @ spread @ half, 0.5) @ inverse_half, 0.5
    )
    # Where the marginal is wider than the conditional, a trajectory needs longer to cross it.
    widths = np.linalg.solve(root, draws).std(axis=1)
    return Metric(centre, metric.root @ root, np.pi / 2 * float(np.clip(widths.max(), 1, 3)))


def _windows(n_warmup: int) -> list[int]:
    ends = np.unique(np.round(n_warmup * np.array([0, 0.05, 0.12, 0.25, 0.5, 0.88, 1])))
    return list(np.diff(ends).astype(int))


def start_chains(
    target: Target, metric: Metric, rng: np.random.Generator, count: int
) -> list[Chain]:
    with single_threaded_blas(), np.errstate(all="ignore"):
        origin = np.zeros(len(metric.centre) + target.n_white)
        fit = _resume(target, metric, origin, -np.inf)[0].density.fit
    chains = []
    for stream in rng.spawn(count):
        hyper = metric.centre + metric.root @ (0.3 * stream.standard_normal(len(metric.centre)))
        white = 0.3 * stream.standard_normal(target.n_white)
        chains.append(Chain(hyper, white, np.full(2, 0.1), stream, fit))
    return chains


def warm_up(
    target: Target, metric: Metric, chains: list[Chain], windows: list[int], schedule: Schedule
) -> tuple[Target, Metric, list[Chain]]:
    """Adapt the target and the metric after each window but the last, which only tunes the step."""
    for index, count in enumerate(windows):
        last = index == len(windows) - 1
        stride, max_steps = count * len(chains) // 100 + 1, min(16 + 12 * index, _MAX_STEPS)
        tasks = [
            (target, metric, c, count, 0.4 if last else 0.8, stride, max_steps) for c in chains
        ]
        rounds = list(parallel_map(advance, tasks, schedule.n_jobs))
        schedule.report(count * len(chains))
        steps = np.exp(np.mean([np.log(r.chain.steps) for r in rounds], axis=0))
        chains = [replace(r.chain, steps=steps) for r in rounds]
        if not last:
            skip = count // 4  # the window's start still shows the last change of the target
            hypers = np.vstack([r.hypers[skip:] for r in rounds])
            gradients = np.vstack([r.gradients[skip:] for r in rounds])
            with single_threaded_blas():
                metric = _refit(metric, hypers, gradients)
                latents = np.array([f for r in rounds for f in r.latents[skip // stride :]])
                target = target.adapted(hypers, latents)
            if target.n_white != len(chains[0].white):
                chains = [
                    replace(c, white=0.7 * c.rng.standard_normal(target.n_white)) for c in chains
                ]
    return target, metric, chains


def sample(
    target: Target,
    metric: Metric,
    schedule: Schedule,
    rng: np.random.Generator,
    describe: Callable[[Array], dict[str, Array]],
) -> Samples:
    """`describe` names the hyperparameter draws, with any label switching undone.

    Chains that stay far apart were adapted too early, so their draws count as more warm-up.
    """
    chains, windows = (
        start_chains(target, metric, rng, schedule.n_chains),
        _windows(schedule.n_warmup),
    )
    budget = min(MAX_AUTO_GRADIENTS, MAX_AUTO_WORK / target.cost)
    for restarts_left in range(_MAX_RESTARTS, -1, -1):
        target, metric, chains = warm_up(target, metric, chains, windows, schedule)
        patient = not (restarts_left and windows)
        samples, chains, budget = _draw(target, metric, chains, schedule, describe, budget, patient)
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
    patient: bool,
) -> tuple[Samples | None, list[Chain], float]:
    """Return the draws, or None to ask for more warm-up; the chains; and the budget left."""
    automatic = schedule.n_draws == "auto"
    limit = MAX_AUTO_DRAWS if automatic else int(schedule.n_draws)
    check_at = max(400 // len(chains), _ROUND) if automatic else limit
    history: list[list[Round]] = []
    kept: dict[tuple[int, int], Array] = {}
    done, work = 0, 0.0
    while True:
        count = min(_ROUND, limit - done)
        stride = max(max(done + count, check_at) * len(chains) // (2 * MAX_STATES), 1)
        tasks = [(target, metric, chain, count, 0.0, stride, _MAX_STEPS) for chain in chains]
        rounds = list(parallel_map(advance, tasks, schedule.n_jobs))
        schedule.report(count * len(chains))
        for c, result in enumerate(rounds):
            kept.update({(done + i * stride, c): f for i, f in enumerate(result.latents)})
        history.append([result._replace(latents=[]) for result in rounds])
        chains, done = [result.chain for result in rounds], done + count
        kept = _thin(kept, done, 2 * MAX_STATES)
        work += sum(result.work for result in rounds)
        spent = done >= limit or (automatic and work > budget)
        may_restart = automatic and not (patient or spent) and 3 * work < budget
        if may_restart and any(result.n_divergent > count / 2 for result in rounds):
            return None, chains, budget - work
        if done < check_at and not spent:
            continue
        hypers, fitted = (np.concatenate([[r[i] for r in rs] for rs in history], 1) for i in (1, 3))
        n_divergent = sum(result.n_divergent for rs in history for result in rs)
        report = diagnose(describe(hypers), fitted, n_divergent, thorough=spent)
        if report.passed or spent:
            kept = _thin(kept, done, MAX_STATES)
            (draw, chain), latents = np.array(list(kept)).T, np.array(list(kept.values()))
            return Samples(hypers, (chain, draw), latents, target, report), chains, budget - work
        if may_restart and report.max_rhat > 1.1 + 20 / done:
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
