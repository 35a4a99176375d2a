"""Start chains, and advance them in rounds.

Every chain has its own random stream and rounds are pure functions, so the result does not
depend on where joblib runs them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skgprn._inference.mcmc import hmc
from skgprn._inference.mcmc.hmc import Metric, Pace, Target
from skgprn._runtime import Array
from skgprn._threads import single_threaded_blas

MAX_STEPS = 64
_ACCEPTANCE = 0.75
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


def _resume(target: Target, metric: Metric, position: Array, fit: float) -> tuple[hmc.State, Array]:
    """Go on from a position, or from nearer the centre if a new target fits badly there."""
    for shrink in (1.0, 0.6, 0.3, 0.0):
        outer, inner = np.split(shrink * position, [len(position) - target.n_white])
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
    if target.n_white:
        plan = target.inner_plan
        pace = Pace(steps[1], plan.duration, max_steps)
        moved, transitions = hmc.move_inner(target, state, inner, pace, plan.n_trajectories, rng)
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
    n_divergent, work, plan = 0, 0.0, target.inner_plan
    with single_threaded_blas(strict=True), np.errstate(all="ignore"):
        state, inner = _resume(target, metric, position, chain.fit)
        for i in range(count):
            # A new target may start far uphill; short trajectories shed that energy safely.
            most = min(max_steps, 2 ** min(i, 9)) if gain else max_steps
            state, inner, (outer, *others) = iterate(target, metric, state, inner, steps, most, rng)
            rates = np.array(
                [outer.acceptance, sum(t.acceptance for t in others) / plan.n_trajectories]
            )
            steps = (steps * np.exp(gain * (rates - _ACCEPTANCE) / np.sqrt(1 + i / 3))).clip(
                max=(hmc.LONGEST_STEP, plan.longest_step)
            )
            n_divergent += sum(t.divergent for t in (outer, *others))
            work += outer.n_steps + _INNER_COST * sum(t.n_steps for t in others)
            fitted = target.fitted(state.hyper, state.density.latents, rng)
            records.append((state.hyper, state.density.by_hyper, fitted))
            if i % stride == 0:
                latents.append(state.density.latents)
    hypers, gradients, values = map(np.array, zip(*records, strict=True))
    white = inner
    last = Chain(state.hyper, white, steps, rng, state.density.fit)
    return Round(last, hypers, gradients, values, latents, n_divergent, work)


def start_chains(
    target: Target, metric: Metric, rng: np.random.Generator, count: int
) -> list[Chain]:
    with np.errstate(all="ignore"):
        origin = np.zeros(len(metric.centre) + target.n_white)
        fit = _resume(target, metric, origin, -np.inf)[0].density.fit
    chains = []
    for stream in rng.spawn(count):
        hyper = metric.centre + metric.root @ (0.3 * stream.standard_normal(len(metric.centre)))
        white = 0.3 * stream.standard_normal(target.n_white)
        chains.append(Chain(hyper, white, np.full(2, 0.1), stream, fit))
    return chains
