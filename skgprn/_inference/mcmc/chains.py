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
from skgprn._inference.mcmc.hmc import Metric, Path, Target
from skgprn._runtime import Array
from skgprn._threads import single_threaded_blas

_ACCEPTANCE = 0.75  # a little above the optimal 0.65, for posteriors that are not Gaussian
_FIRST_SPREAD = 0.3  # of the chains' starts, in deviations: far ones would meet stiff regions
_INNER_COST = 0.04  # the cost of an inner step, in evaluations of the outer gradient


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
    """Return the state and white noise at a position, shrunk to the centre if its fit is poor.

    `fit` is the chain's last log likelihood, under a target that may since have changed.
    """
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
    white: Array,
    steps: Array,
    max_steps: int,
    rng: np.random.Generator,
) -> tuple[hmc.State, Array, list[hmc.Transition]]:
    """Run an inner trajectory, if there are latents, and then an outer one.

    Return the state, the white noise, and the two transitions with the outer one first.
    """
    first = hmc.Transition(1.0, False, 0)
    if target.n_white:
        path = Path(steps[1], target.inner_path.duration, max_steps)
        first, end = target.move_latents(state.hyper, white, state.density.latents, path, rng)
        if end and (new := hmc.evaluate(target, metric, end[1], metric.position(end[0]), end[2])):
            state, white = new, end[1]
    path = Path(steps[0], metric.duration, max_steps)
    state, second = hmc.move_outer(target, metric, state, white, path, rng)
    return state, white, [second, first]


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
    position = np.concatenate([metric.position(chain.hyper), chain.white])
    n_divergent, work, longest = 0, 0.0, (hmc.LONGEST_STEP, target.inner_path.step)
    with single_threaded_blas(strict=True), np.errstate(all="ignore"):
        state, white = _resume(target, metric, position, chain.fit)
        for i in range(count):
            # Under a new target a chain may start far in the tail; short trajectories are safer.
            most = min(max_steps, 2 ** min(i, 9)) if gain else max_steps
            state, white, (outer, inner) = iterate(target, metric, state, white, steps, most, rng)
            excess = np.array([outer.acceptance, inner.acceptance]) - _ACCEPTANCE
            steps = np.minimum(steps * np.exp(gain * excess / np.sqrt(1 + i / 3)), longest)
            n_divergent += outer.divergent + inner.divergent
            work += outer.n_steps + bool(target.n_white) + _INNER_COST * inner.n_steps
            fitted = target.fitted(state.hyper, state.density.latents, rng)
            records.append((state.hyper, state.density.by_hyper, fitted))
            if i % stride == 0:
                latents.append(state.density.latents)
    hypers, gradients, values = map(np.array, zip(*records, strict=True))
    last = Chain(state.hyper, white, steps, rng, state.density.fit)
    return Round(last, hypers, gradients, values, latents, n_divergent, work)


def start_chains(
    target: Target, metric: Metric, rng: np.random.Generator, count: int
) -> list[Chain]:
    """Return chains that start at random points near the metric's centre."""
    with np.errstate(all="ignore"):
        origin = np.zeros(len(metric.centre) + target.n_white)
        fit = _resume(target, metric, origin, -np.inf)[0].density.fit
    chains = []
    for stream in rng.spawn(count):
        hyper = metric.centre + metric.root @ (
            _FIRST_SPREAD * stream.standard_normal(len(metric.centre))
        )
        white = _FIRST_SPREAD * stream.standard_normal(target.n_white)
        chains.append(Chain(hyper, white, np.full(2, 0.1), stream, fit))
    return chains
