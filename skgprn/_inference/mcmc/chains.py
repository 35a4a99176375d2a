"""Start chains, and advance them together in rounds.

Every chain has its own random stream, so the result does not depend on where joblib runs it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.hmc import LONGEST_STEP, Dynamics, State, Target
from skgprn._inference.optimise import curvature_root
from skgprn._parallel import parallel_map
from skgprn._threads import single_threaded_blas

_ACCEPTANCE = 0.75  # a little above the optimal 0.65, for posteriors that are not Gaussian
_FIRST_SPREAD = 0.3  # of the chains' starts, in deviations: far ones would meet stiff regions
_FIRST_STEP = 0.1
_INNER_COST = 0.04  # the cost of an inner step, in evaluations of the outer gradient


class Schedule(NamedTuple):
    """The user's settings for sampling. `report` is told of finished iterations."""

    n_chains: int
    n_warmup: int
    n_draws: int | str
    n_jobs: int | None
    report: Callable[..., Any]


class Chain(NamedTuple):
    """Where a chain stands between rounds, in terms that outlast a change of the dynamics."""

    hyper: Array
    white: Array
    log_likelihood: float
    steps: Array  # of outer and inner trajectories
    rng: np.random.Generator


class Round(NamedTuple):
    """The record of some iterations, as arrays (chain, iteration, ...)."""

    latents: Array  # only of every `stride`-th iteration
    hypers: Array
    gradients: Array
    xs: Array
    fitted: Array
    n_divergent: Array
    work: Array  # in evaluations of the outer gradient


class Chains:
    """Chains that share their dynamics, and start at random points near the target's `x`.

    The first metric is the target's curvature there. With EP's sites and no white noise, that is
    about the curvature of EP's evidence.
    """

    def __init__(self, target: Target, schedule: Schedule, rng: np.random.Generator) -> None:
        centre, zeros = target.x[target.free], np.zeros(target.n_white)
        root = curvature_root(
            lambda move: target.density(centre + move, zeros).by_hyper, target.guessed_root()
        )
        self.schedule, self.dynamics, self.each = schedule, Dynamics(target, centre, root), []
        with np.errstate(all="ignore"):
            central = _resume(self.dynamics, centre, zeros, -np.inf).density.log_likelihood
        for stream in rng.spawn(schedule.n_chains):
            hyper = centre + root @ stream.normal(0, _FIRST_SPREAD, len(centre))
            white = stream.normal(0, _FIRST_SPREAD, target.n_white)
            self.each.append(Chain(hyper, white, central, np.full(2, _FIRST_STEP), stream))

    def advance(self, count: int, stride: int, gain: float, max_steps: int) -> Round:
        """Run `count` iterations of each chain, with trajectories of up to `max_steps`.

        A positive `gain` adapts the step sizes, by Robbins and Monro's stochastic approximation.
        """
        tasks = [(self.dynamics, chain, count, stride, gain, max_steps) for chain in self.each]
        results = list(parallel_map(_advance, tasks, self.schedule.n_jobs))
        self.schedule.report(count * len(tasks))
        self.each = [chain for chain, _ in results]
        return Round._make(_stacked([record for _, record in results]))


def _stacked(records: list[tuple]) -> list[Array]:
    """Turn a list of records into one array for each field."""
    return [np.array(field) for field in zip(*records, strict=True)]


def _resume(dynamics: Dynamics, hyper: Array, white: Array, log_likelihood: float) -> State:
    """Return the state at this point, pulled towards the centre if it has become far less likely.

    The same white noise stands for other latent values once the target has been adapted.
    """
    least = log_likelihood - dynamics.target.slack
    for share in (1.0, 0.6, 0.3, 0.0):
        pulled = dynamics.centre + share * (hyper - dynamics.centre)
        state = dynamics.state_at(pulled, share * white)
        if state and (state.density.log_likelihood > least or not share):
            return state
    raise ValueError(
        "The posterior cannot be evaluated at its start. Check the kernel values and priors "
        "against the units of the data, or leave them as None."
    )


def _advance(
    dynamics: Dynamics, chain: Chain, count: int, stride: int, gain: float, max_steps: int
) -> tuple[Chain, tuple]:
    """Advance one chain; return it, and its part of each field of the `Round`."""
    target, steps, rng = dynamics.target, chain.steps, chain.rng
    records, latents, longest = [], [], (LONGEST_STEP, target.inner_path.step)
    with single_threaded_blas(strict=True), np.errstate(all="ignore"):
        state = _resume(dynamics, chain.hyper, chain.white, chain.log_likelihood)
        for i in range(count):
            # Under a new target a chain may start far in the tail; short trajectories are safer.
            most = min(max_steps, 2**i) if gain else max_steps
            state, outer, inner = dynamics.iterate(state, steps, most, rng)
            excess = np.array([outer.acceptance, inner.acceptance]) - _ACCEPTANCE
            steps = np.minimum(steps * np.exp(gain * excess / np.sqrt(1 + i / 3)), longest)
            density, n_divergent = state.density, outer.divergent + inner.divergent
            work = outer.n_steps + bool(target.n_white) + _INNER_COST * inner.n_steps
            fitted = target.fitted(density, rng)
            records.append((state.hyper, density.by_hyper, density.x, fitted, n_divergent, work))
            if i % stride == 0:
                latents.append(density.latents)
    chain = Chain(state.hyper, state.white, state.density.log_likelihood, steps, rng)
    return chain, (latents, *_stacked(records))
