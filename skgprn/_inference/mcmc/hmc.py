"""Split Hamiltonian Monte Carlo, for a density that is roughly a standard normal.

For a standard normal, Hamiltonian dynamics rotate position and momentum, so times are angles. The
integrator alternates that exact rotation with momentum updates ("kicks") by the gradient of the
rest of the log density. So a nearly Gaussian target takes very few steps. Two kinds of trajectory
take turns:

- An outer one moves the hyperparameters `hyper = x[free]`, while the white noise behind the latent
  values is held. The latents follow, and each step needs a new factorisation.
- An inner one moves that white noise while the kernels are held, on one factorisation. Only a
  target that samples its latents has one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._linalg import BREAKDOWNS

LONGEST_STEP = 1.5  # nearly a quarter turn, which alone gives an independent Gaussian draw
MAX_STEPS = 64  # which bounds the time of one transition
_DIVERGENCE = 1000.0  # an energy error that shows the integrator has broken down
_CAUTIOUS = 0.15  # the share of trajectories with short steps, which get out of stiff regions


class Density(NamedTuple):
    """The log density, without the white noise's own -½ |u|², and its gradient."""

    value: float
    by_hyper: Array
    x: Array  # all of the model's parameters at this point
    latents: Array  # whatever `Target.fitted` needs of them
    log_likelihood: float = 0.0  # only where the latents are sampled


class State(NamedTuple):
    """A point of a chain; `position` is `hyper` in the whitened coordinates of `Dynamics`.

    `value` is the log density less the standard normal's, and `force` its gradient in `position`.
    """

    position: Array
    hyper: Array
    white: Array
    value: float
    force: Array
    density: Density


class Path(NamedTuple):
    """The typical step and length of a trajectory, as angles."""

    step: float = LONGEST_STEP
    duration: float = np.pi / 2
    max_steps: int = MAX_STEPS


class Transition(NamedTuple):
    """The outcome of one trajectory. `end` is None if it was rejected."""

    acceptance: float
    divergent: bool
    n_steps: int
    end: Any = None


class Target(ABC):
    """A posterior over `x[free]`, and over `n_white` normals that it maps to latent values.

    `size` is the rows times the latents, to which the cost of a gradient is about proportional.
    """

    n_white = 0
    inner_path = Path()  # its `step` is an upper limit; the default suits a near-Gaussian target

    def __init__(self, model: Any, x: Array, size: int) -> None:
        self.model, self.x, self.size = model, x.copy(), size
        self.free, self.prior = model.free, model.prior

    @property
    def slack(self) -> float:
        """The largest fall in log likelihood that is tolerated when the target is adapted."""
        return 30 + 0.2 * self.size

    def expand(self, hyper: Array) -> Array:
        """Return a whole vector `x`, with `hyper` at its free positions."""
        x = self.x.copy()
        x[self.free] = hyper
        return x

    @abstractmethod
    def density(self, hyper: Array, white: Array, factors: Any = None) -> Density:
        """Evaluate the unnormalised posterior, reusing the kernels' `factors` if they are given."""

    @abstractmethod
    def fitted(self, density: Density, rng: Generator) -> Array:
        """Return up to 500 fitted values at this point, for the diagnostics."""

    def guessed_root(self) -> Array:
        """Return moves of `hyper`, as columns, of about one posterior deviation."""
        return np.diag(self.model.table.step[self.free])

    def move_latents(self, state: State, path: Path, rng: Generator) -> Transition:
        """Run an inner trajectory. Its `end` has the arguments of `density`."""
        return Transition(1.0, False, 0)

    def adapted(self, xs: Array, latents: Array) -> "Target":
        """Return a target of the same posterior, preconditioned by these warm-up draws."""
        return self


def propose(integrate: Callable[[float, int], Any], path: Path, rng: Generator) -> Transition:
    """Run a trajectory of random length and step, and accept it by Metropolis' rule.

    `integrate(step, n_steps)` returns the energy error and the end.
    """
    step, duration = path.step * rng.uniform(0.6, 1.2), path.duration * rng.uniform(0.6, 1.4)
    n_steps = min(int(np.ceil(duration / step)), path.max_steps)
    step = min(step, duration / n_steps) / (3 if rng.random() < _CAUTIOUS else 1)
    try:
        error, end = integrate(step, n_steps)
    except (*BREAKDOWNS, ValueError):  # a user's function may give NaN at extreme values
        error = np.inf
    if not -np.inf < error < _DIVERGENCE:
        return Transition(0.0, True, n_steps)
    acceptance = float(np.exp(min(-error, 0.0)))
    return Transition(acceptance, False, n_steps, end if rng.random() < acceptance else None)


@dataclass(frozen=True, eq=False)
class Dynamics:
    """A target under a metric: `hyper = centre + root @ position`, for a near-normal position.

    `duration` is the typical length of an outer trajectory.
    """

    target: Target
    centre: Array
    root: Array
    duration: float = np.pi / 2

    def state_at(self, hyper: Array, white: Array, factors: Any = None) -> State | None:
        """Return the state at these hyperparameters, or None where the arithmetic breaks down."""
        return self.evaluate(np.linalg.solve(self.root, hyper - self.centre), white, factors)

    def evaluate(self, position: Array, white: Array, factors: Any = None) -> State | None:
        """The same, at a whitened position."""
        hyper = self.centre + self.root @ position
        try:
            density = self.target.density(hyper, white, factors)
        except BREAKDOWNS:
            return None
        force = density.by_hyper @ self.root + position
        value = density.value + 0.5 * (position @ position)
        if not np.isfinite(value + force @ force):
            return None
        return State(position, hyper, white, value, force, density)

    def iterate(
        self, state: State, steps: Array, max_steps: int, rng: Generator
    ) -> tuple[State, Transition, Transition]:
        """Run an inner trajectory and then an outer one; return the state, the outer and the inner.

        `steps` has the step sizes of the outer and the inner.
        """
        path = Path(steps[1], self.target.inner_path.duration, max_steps)
        inner = self.target.move_latents(state, path, rng)
        if inner.end:
            state = self.state_at(*inner.end) or state
        path = Path(steps[0], self.duration, max_steps)
        outer = propose(partial(self._integrate, state, rng), path, rng)
        return outer.end or state, outer, inner

    def _integrate(self, state: State, rng: Generator, step: float, n_steps: int) -> tuple:
        """Return the energy error and the end of an outer trajectory with a fresh velocity."""
        velocity = rng.standard_normal(len(state.position))
        cosine, sine, energy = np.cos(step), np.sin(step), state.value
        for taken in range(n_steps):
            kick = state.force * (step if taken else step / 2)
            energy += float(kick @ (velocity + kick / 2))
            velocity = velocity + kick
            moved = self.evaluate(cosine * state.position + sine * velocity, state.white)
            if moved is None or energy - moved.value > _DIVERGENCE:
                return np.inf, None
            state, velocity = moved, cosine * velocity - sine * state.position
        kick = state.force * step / 2
        return energy + kick @ (velocity + kick / 2) - state.value, state
