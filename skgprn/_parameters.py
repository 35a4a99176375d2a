"""The table of a model's unconstrained parameters: starts, priors and step sizes.

A model is a function of one vector `x`. Its parts keep the positions that `add` gave them, read
`x` there, and add their derivatives to a vector `grad` of the same length. Positive values are
stored as logarithms.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array

_CORE = 0.3  # the scale of the Cauchy prior on a pooled entry's distance from the common offset


def nudged(x: Array, position: int, step: float) -> Array:
    """Return a copy of `x` with one entry raised by `step`, for a finite difference."""
    return x + step * (np.arange(len(x)) == position)


class Parameters:
    """Starts, Gaussian priors and step sizes of the entries of `x`."""

    def __init__(self) -> None:
        self.start: Array = np.empty(0)
        self.centre: Array = np.empty(0)
        self.spread: Array = np.empty(0)
        self.step: Array = np.empty(0)
        self.free: Array = np.empty(0, bool)
        self._groups: list[tuple[Array, float, float]] = []

    def add(
        self,
        start: ArrayLike,
        *,
        centre: ArrayLike | None = None,
        spread: ArrayLike = np.inf,
        step: ArrayLike = 0.5,
        free: ArrayLike = True,
    ) -> Array:
        """Append entries and return their positions, in the shape of `start`.

        The prior is normal around `centre` (by default the start). `step` is a guess at the
        posterior standard deviation.
        """
        start, first = np.asarray(start), len(self.start)
        new = np.empty((5, *start.shape))
        new[0], new[1] = start, start if centre is None else centre
        new[2], new[3], new[4] = np.where(free, spread, np.inf), step, free
        old = [self.start, self.centre, self.spread, self.step, self.free]
        *numbers, flags = np.concatenate([old, new.reshape(5, -1)], axis=1)
        (self.start, self.centre, self.spread, self.step), self.free = numbers, flags > 0
        return np.arange(first, len(self.start)).reshape(start.shape)

    def extended(self, x: Array) -> Array:
        """Return `x` followed by the starts of the entries added since it was made."""
        return np.concatenate([x, self.start[len(x) :]])

    def pool(self, positions: Array, spread: float, strength: float = 1.0) -> None:
        """Give these entries a hierarchical prior around their centres.

        Their mean offset is normal with this spread. Each one's distance from that mean has a
        Cauchy density to the power `strength`, so they stay alike unless the data clearly differ.
        """
        if len(positions):
            self.spread[positions] = np.inf
            self._groups.append((positions, spread, strength))

    def start_at(self, positions: Array, values: Array, sampled: bool) -> None:
        """Start at values from a first fit. Their priors move along, unless they are `sampled`."""
        self.start[positions] = values
        if not sampled:
            self.centre[positions] = values

    def hold(self, positions: Array, x: Array) -> None:
        """Stop learning these entries, which stay as they are in `x`."""
        self.free[positions], self.centre[positions] = False, x[positions]


class Prior:
    """The log prior of the entries at `positions`; the table may hold those of other models too."""

    def __init__(self, table: Parameters, positions: Array) -> None:
        self.is_own = np.zeros(len(table.start), bool)
        self.is_own[positions] = True
        self.centre, self.precision = table.centre, table.spread**-2.0
        self.groups = [group for group in table._groups if self.is_own[group[0]].any()]

    def __call__(self, x: Array, grad: Array | None = None) -> float:
        """Return the log prior up to a constant, and add its gradient."""
        size = len(x)  # the table may have outgrown x
        offset = (x - self.centre[:size]) * self.is_own[:size]
        steepness = offset * self.precision[:size]
        value = -0.5 * float(steepness @ offset)
        for positions, spread, strength in self.groups:
            pooled = offset[positions].tolist()  # so few that plain floats are quicker
            common, slopes = sum(pooled) / len(pooled), []
            value -= 0.5 * (common / spread) ** 2
            for apart in (each - common for each in pooled):
                value -= strength * math.log1p(apart * apart / _CORE**2)
                slopes.append(2 * strength * apart / (_CORE**2 + apart * apart))
            shared = (common / spread**2 - sum(slopes)) / len(pooled)
            steepness[positions] += [slope + shared for slope in slopes]
        if grad is not None:
            grad -= steepness
        return value
