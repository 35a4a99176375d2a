"""Split Hamiltonian Monte Carlo, for a density that is roughly a standard normal.

For a standard normal, Hamiltonian dynamics rotate position and momentum, so times are angles. The
integrator alternates that exact rotation with momentum updates ("kicks") by the gradient of the
rest of the log density. So a nearly Gaussian target takes very few steps. Two kinds of trajectory
use it, in turns:

- An outer one moves the hyperparameters, whitened by a `Metric`, while the white noise behind the
  latent values is held. The latents follow, and each step needs a new factorisation.
- An inner one moves that white noise while the kernels are held, on one factorisation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skgprn._linalg import BREAKDOWNS
from skgprn._runtime import Array

LONGEST_STEP = 1.5  # nearly a quarter turn, which alone gives an independent Gaussian draw
MAX_STEPS = 64  # which bounds the time of one transition
_DIVERGENCE = 1000.0  # an energy error that shows the integrator has broken down
_CAUTIOUS = 0.15  # the share of trajectories with short steps, which get out of stiff regions


class Density(NamedTuple):
    """The log density, without the white noise's own -½ |u|², and its gradient."""

    value: float
    by_hyper: Array
    latents: Array  # whatever `Target.fitted` needs of them
    fit: float = 0.0  # the log likelihood, where the latents are sampled


class Path(NamedTuple):
    """The typical step and length of a trajectory, as angles."""

    step: float = LONGEST_STEP
    duration: float = np.pi / 2
    max_steps: int = MAX_STEPS


class Transition(NamedTuple):
    acceptance: float
    divergent: bool
    n_steps: int
    angle: float = 0.0  # how far the accepted state has rotated


class Target(ABC):
    """A posterior over `x[free]`, and over `n_white` normals that it maps to latent values."""

    x: Array
    free: Array
    n_white = 0
    inner_path = Path()  # its `step` is an upper limit; the default suits a near-Gaussian target
    cost: float  # rows times latents, which the sampling budget counts

    @property
    def slack(self) -> float:
        """The largest fall in log likelihood that is tolerated when the target is adapted."""
        return 30 + 0.2 * self.cost

    def expand(self, hypers: Array) -> Array:
        """Turn values of `x[free]` into whole vectors `x`."""
        full = np.empty((*hypers.shape[:-1], len(self.x)))
        full[:] = self.x
        full[..., self.free] = hypers
        return full

    @abstractmethod
    def density(self, hyper: Array, white: Array, factors: Any = None) -> Density:
        """Evaluate the unnormalised posterior."""

    @abstractmethod
    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        """Return up to 500 fitted values, for the diagnostics."""

    def guessed_root(self) -> Array:
        """Return moves of `x[free]`, as columns, of about one posterior deviation."""
        return np.eye(len(self.free))

    def move_latents(
        self, hyper: Array, white: Array, latents: Array, path: Path, rng: np.random.Generator
    ) -> tuple[Transition, tuple[Array, Array, Any] | None]:
        """Run an inner trajectory; if it is accepted, also return the arguments of `density`."""
        raise NotImplementedError

    def adapted(self, hypers: Array, latents: Array) -> "Target":
        """Return a target of the same posterior, preconditioned by these warm-up draws."""
        return self


@dataclass(frozen=True, eq=False)
class Metric:
    """`hyper = centre + root @ position`; `duration` is a typical outer trajectory's length."""

    centre: Array
    root: Array
    duration: float = np.pi / 2

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.root)

    def position(self, hyper: Array) -> Array:
        return self._inverse @ (hyper - self.centre)


class State(NamedTuple):
    """A point of an outer trajectory.

    `value` is the log density less the standard normal's, and `force` its gradient in `position`.
    """

    position: Array
    value: float
    force: Array
    hyper: Array
    density: Density


def propose(
    integrate: Callable[[float, int], Any], path: Path, rng: np.random.Generator
) -> tuple[Transition, Any]:
    """Run a trajectory of random length and step; return its end if that is accepted.

    `integrate(step, n_steps)` returns the energy error, and then the end.
    """
    step, duration = path.step * rng.uniform(0.6, 1.2), path.duration * rng.uniform(0.6, 1.4)
    n_steps = min(int(np.ceil(duration / step)), path.max_steps)
    step = min(step, duration / n_steps) / (3 if rng.random() < _CAUTIOUS else 1)
    try:
        error, *end = integrate(step, n_steps)
    except (*BREAKDOWNS, ValueError):  # a user's function may give NaN at extreme values
        error = np.inf
    if not -np.inf < error < _DIVERGENCE:
        return Transition(0.0, True, n_steps), None
    acceptance = float(np.exp(min(-error, 0.0)))
    if rng.random() < acceptance:
        return Transition(acceptance, False, n_steps, step * n_steps), end
    return Transition(acceptance, False, n_steps), None


def evaluate(
    target: Target, metric: Metric, white: Array, position: Array, factors: Any = None
) -> State | None:
    """Return the state at an outer position, or None where the arithmetic breaks down."""
    hyper = metric.centre + metric.root @ position
    try:
        density = target.density(hyper, white, factors)
    except BREAKDOWNS:
        return None
    force = density.by_hyper @ metric.root + position
    value = density.value + 0.5 * (position @ position)
    if not np.isfinite(value + force @ force):
        return None
    return State(position, value, force, hyper, density)


def move_outer(
    target: Target, metric: Metric, start: State, white: Array, path: Path, rng: np.random.Generator
) -> tuple[State, Transition]:
    """Make one HMC transition of the hyperparameters, with the white noise held."""

    def integrate(step: float, n_steps: int) -> tuple[float, Any]:
        state, velocity = start, rng.standard_normal(len(start.position))
        cosine, sine, energy = np.cos(step), np.sin(step), start.value
        for taken in range(n_steps + 1):
            kick = state.force * (step if 0 < taken < n_steps else step / 2)
            energy += float(kick @ (velocity + kick / 2))
            if taken == n_steps:
                break
            position, velocity = state.position, velocity + kick
            moved = evaluate(target, metric, white, cosine * position + sine * velocity)
            if moved is None or energy - moved.value > _DIVERGENCE:
                return np.inf, None
            state, velocity = moved, cosine * velocity - sine * position
        return energy - state.value, state

    transition, end = propose(integrate, path, rng)
    return end[0] if end else start, transition
