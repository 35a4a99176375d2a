"""Hamiltonian Monte Carlo for a density that is roughly a standard normal.

A position holds the hyperparameters, whitened by a `Metric`, then any white noise that the target
maps to latent values. The integrator rotates exactly for the standard normal and kicks with the
gradient of what is left, so a nearly Gaussian target takes very few steps.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skgprn._jit import jit
from skgprn._runtime import Array

_DIVERGENCE = 1000.0  # an energy error that shows the integrator has broken down


class Density(NamedTuple):
    """The log density, without the white noise's own -½ |u|², and its gradients."""

    value: float
    by_hyper: Array
    by_white: Array
    latents: Array  # their values (n, K), or whatever `Target.fitted` needs
    fit: float = 0.0  # the log likelihood, where the latents are sampled


class Target(ABC):
    n_white = 0
    cost: float  # rows times latents, which the sampling budget counts

    @property
    def slack(self) -> float:
        """How far the log likelihood may fall at a change of target, for a chain to cope."""
        return 30 + 0.2 * self.cost

    @abstractmethod
    def density(self, hyper: Array, white: Array) -> Density:
        """Evaluate the unnormalised posterior."""

    @abstractmethod
    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        """Return up to 500 fitted values, for the diagnostics."""

    def adapted(self, hypers: Array, latents: Array) -> "Target":
        """Return a target of the same posterior, preconditioned by these warm-up draws."""
        return self


@dataclass(frozen=True, eq=False)
class Metric:
    """`hyper = centre + root @ whitened`; `duration` is a typical trajectory's length."""

    centre: Array
    root: Array
    duration: float = np.pi / 2


class State(NamedTuple):
    position: Array
    value: float  # the log density above that of the standard normal
    force: Array
    hyper: Array
    density: Density


class Transition(NamedTuple):
    acceptance: float
    divergent: bool
    n_steps: int


def evaluate(target: Target, metric: Metric, position: Array) -> State | None:
    """Return the state at a position, or None where the arithmetic breaks down."""
    whitened = position[: len(metric.centre)]
    hyper = metric.centre + metric.root @ whitened
    try:
        density = target.density(hyper, position[len(whitened) :])
    except (np.linalg.LinAlgError, OverflowError):
        return None
    force = np.concatenate([density.by_hyper @ metric.root + whitened, density.by_white])
    value = density.value + 0.5 * (whitened @ whitened)
    if not np.isfinite(value + force @ force):
        return None
    return State(position, value, force, hyper, density)


@jit
def _kick_and_rotate(
    position: Array, momentum: Array, force: Array, kick: float, angle: float
) -> Array:
    """Update the momentum in place and return the new position."""
    cosine, sine, moved = np.cos(angle), np.sin(angle), np.empty(len(position))
    for i in range(len(position)):
        pushed = momentum[i] + kick * force[i]
        moved[i] = cosine * position[i] + sine * pushed
        momentum[i] = cosine * pushed - sine * position[i]
    return moved


def energy(state: State, momentum: Array) -> float:
    return 0.5 * float(momentum @ momentum + state.position @ state.position) - state.value


def transition(
    target: Target,
    metric: Metric,
    state: State,
    step: float,
    max_steps: int,
    rng: np.random.Generator,
) -> tuple[State, Transition]:
    """Run one trajectory and accept or reject its end. Length and step are random."""
    step, duration = step * rng.uniform(0.6, 1.2), metric.duration * rng.uniform(0.6, 1.4)
    n_steps = min(int(np.ceil(duration / step)), max_steps)
    step = min(step, duration / n_steps)
    momentum = rng.standard_normal(len(state.position))
    start, end = energy(state, momentum), state
    for taken in range(1, n_steps + 1):
        kick = step / 2 if taken == 1 else step
        moved = evaluate(
            target, metric, _kick_and_rotate(end.position, momentum, end.force, kick, step)
        )
        error = (
            np.inf if moved is None else energy(moved, momentum + step / 2 * moved.force) - start
        )
        if moved is None or not error < _DIVERGENCE:
            return state, Transition(0.0, True, taken)
        end = moved
    acceptance = float(np.exp(min(-error, 0.0)))
    return end if rng.random() < acceptance else state, Transition(acceptance, False, n_steps)
