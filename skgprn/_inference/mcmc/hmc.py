"""Hamiltonian Monte Carlo for a density that is roughly a standard normal.

The integrator rotates exactly for the standard normal and kicks with the gradient of what is left,
so a nearly Gaussian target takes very few steps. Two kinds of trajectory use it, in turns:

- An outer one moves the hyperparameters, whitened by a `Metric`, while the white noise behind the
  latent values is held. The latents follow, and each step needs a new factorisation.
- An inner one moves that white noise while the hyperparameters are held, on one factorisation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from skgprn._jit import jit
from skgprn._linalg import BREAKDOWNS
from skgprn._runtime import Array

LONGEST_STEP = 1.5
_DIVERGENCE = 1000.0  # an energy error that shows the integrator has broken down
_CAUTIOUS = 0.15  # the share of trajectories with short steps, which get out of stiff regions


class Density(NamedTuple):
    """The log density, without the white noise's own -½ |u|², and its gradients."""

    value: float
    by_hyper: Array
    latents: Array  # their values (n, K), or whatever `Target.fitted` needs
    fit: float = 0.0  # the log likelihood, where the latents are sampled
    root: Any = None  # the `Whitening` at these hyperparameters


# Maps flat latent values to the log density above the Gaussian one, and its gradient.
Excess = Callable[[Array], tuple[float, Array]]


class InnerPlan(NamedTuple):
    """The inner trajectories of one iteration; the defaults suit a nearly Gaussian posterior."""

    n_trajectories: int = 1
    duration: float = np.pi / 2
    longest_step: float = LONGEST_STEP


class Target(ABC):
    """A posterior over `x[free]`, and over `n_white` normals that it maps to latent values."""

    x: Array
    free: Array
    n_white = 0
    inner_plan = InnerPlan()
    cost: float  # rows times latents, which the sampling budget counts

    @property
    def slack(self) -> float:
        """How far the log likelihood may fall at a change of target, for a chain to cope."""
        return 30 + 0.2 * self.cost

    def expand(self, hypers: Array) -> Array:
        """Turn values of `x[free]` into whole vectors `x`."""
        full = np.empty((*hypers.shape[:-1], len(self.x)))
        full[:] = self.x
        full[..., self.free] = hypers
        return full

    @abstractmethod
    def density(self, hyper: Array, white: Array) -> Density:
        """Evaluate the unnormalised posterior."""

    @abstractmethod
    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        """Return up to 500 fitted values, for the diagnostics."""

    def excess(self, hyper: Array) -> Excess:
        """Describe the latents' posterior at these hyperparameters, if `n_white` is positive."""
        raise NotImplementedError

    def adapted(self, hypers: Array, latents: Array) -> "Target":
        """Return a target of the same posterior, preconditioned by these warm-up draws."""
        return self


@dataclass(frozen=True, eq=False)
class Metric:
    """`hyper = centre + root @ whitened`; `duration` is a typical outer trajectory's length."""

    centre: Array
    root: Array
    duration: float = np.pi / 2


class State(NamedTuple):
    """`value` is the log density above the Gaussian one.

    `slope` is its gradient, in the leading entries of `position`, and `force` the acceleration.
    """

    position: Array
    value: float
    slope: Array
    force: Array
    hyper: Any = None
    density: Any = None


class Pace(NamedTuple):
    step: float
    duration: float
    max_steps: int


class Transition(NamedTuple):
    acceptance: float
    divergent: bool
    n_steps: int
    angle: float = 0.0  # how far the accepted state has rotated


@jit
def _kick_and_rotate(
    position: Array, velocity: Array, slope: Array, force: Array, kick: float, angle: float
) -> tuple[Array, float]:
    """Update the velocity in place; return the new position and the kinetic energy gained."""
    cosine, sine, moved, gain = np.cos(angle), np.sin(angle), np.empty(len(position)), 0.0
    for i in range(len(slope)):
        gain += slope[i] * (velocity[i] + 0.5 * kick * force[i])
    for i in range(len(position)):
        pushed = velocity[i] + kick * force[i]
        moved[i] = cosine * position[i] + sine * pushed
        velocity[i] = cosine * pushed - sine * position[i]
    return moved, kick * gain


def energy_error(start: State, end: State, gained: float) -> float:
    return gained + start.value - end.value


def _trajectory(
    visit: Callable[[Array], State | None],
    start: State,
    velocity: Array,
    pace: Pace,
    rng: np.random.Generator,
) -> tuple[State, Transition]:
    """Run one trajectory and accept or reject its end. Length and step are random."""
    step, duration = pace.step * rng.uniform(0.6, 1.2), pace.duration * rng.uniform(0.6, 1.4)
    n_steps = min(int(np.ceil(duration / step)), pace.max_steps)
    step, end, gained = min(step, duration / n_steps), start, 0.0
    if rng.random() < _CAUTIOUS:
        step /= 3
    for taken in range(1, n_steps + 1):
        kick = step / 2 if taken == 1 else step
        position, gain = _kick_and_rotate(end.position, velocity, end.slope, end.force, kick, step)
        moved, gained = visit(position), gained + gain
        if moved is None or not energy_error(start, moved, gained) < _DIVERGENCE:
            return start, Transition(0.0, True, taken)
        end = moved
    gained += _kick_and_rotate(end.position, velocity, end.slope, end.force, step / 2, 0.0)[1]
    error = energy_error(start, end, gained)
    if not error < _DIVERGENCE:
        return start, Transition(0.0, True, n_steps)
    acceptance = float(np.exp(min(-error, 0.0)))
    if rng.random() < acceptance:
        return end, Transition(acceptance, False, n_steps, step * n_steps)
    return start, Transition(acceptance, False, n_steps)


def evaluate(target: Target, metric: Metric, inner: Array, position: Array) -> State | None:
    """Return the state at an outer position, or None where the arithmetic breaks down."""
    hyper = metric.centre + metric.root @ position
    try:
        density = target.density(hyper, inner)
    except BREAKDOWNS:
        return None
    force = density.by_hyper @ metric.root + position
    value = density.value + 0.5 * (position @ position)
    if not np.isfinite(value + force @ force):
        return None
    return State(position, value, force, force, hyper, density)


def move_outer(
    target: Target, metric: Metric, state: State, inner: Array, pace: Pace, rng: np.random.Generator
) -> tuple[State, Transition]:
    velocity = rng.standard_normal(len(state.position))
    return _trajectory(partial(evaluate, target, metric, inner), state, velocity, pace, rng)


def move_inner(
    target: Target, state: State, inner: Array, pace: Pace, count: int, rng: np.random.Generator
) -> tuple[Array, list[Transition]]:
    """Run `count` trajectories, and return the new white noise.

    They follow the latent values, where a step needs only R Rᵀ. A position holds the latents'
    offset from their Gaussian mean, then the sum g of the kicks: the noise is `inner + Rᵀ g`.
    """
    root, excess, shape = (
        state.density.root(),
        target.excess(state.hyper),
        state.density.latents.shape,
    )
    offset = root.apply(inner).ravel()
    centre, nothing = state.density.latents.ravel() - offset, np.zeros(len(offset))

    def visit(position: Array) -> State:
        value, slope = excess((centre + position[: len(centre)]).reshape(shape))
        finite = value if value < np.inf else np.nan
        return State(
            position, finite, slope.ravel(), np.concatenate([root.squared(slope), slope], None)
        )

    current, transitions = visit(np.concatenate([offset, nothing])), []
    for _ in range(count):
        fresh = rng.standard_normal(len(inner))
        velocity = np.concatenate([root.apply(fresh), nothing], None)
        current, transition = _trajectory(visit, current, velocity, pace, rng)
        inner = np.cos(transition.angle) * inner + np.sin(transition.angle) * fresh
        transitions.append(transition)
    return inner + root.transposed(current.position[len(centre) :].reshape(shape)), transitions
