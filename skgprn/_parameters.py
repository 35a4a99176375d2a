"""The table of a model's unconstrained parameters: starts, priors and step sizes.

A model is a function of one vector `x`. Its parts keep the positions that `add` gave them, read
`x` there, and add their derivatives to a vector `grad` of the same length. Positive values are
stored as logarithms.
"""

import numpy as np
from numpy.typing import ArrayLike

from skgprn._runtime import Array

_CORE = 0.3  # the scale of the Cauchy prior on how far pooled entries part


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
        shape = np.shape(start)
        positions = len(self.start) + np.arange(np.size(start)).reshape(shape)
        columns = {
            "start": start,
            "centre": start if centre is None else centre,
            "spread": np.where(free, spread, np.inf),
            "step": step,
            "free": free,
        }
        for name, values in columns.items():
            known = getattr(self, name)
            setattr(self, name, np.concatenate([known, np.full(shape, values, known.dtype).flat]))
        return positions

    def extended(self, x: Array) -> Array:
        """Return `x` followed by the starts of the entries added since it was made."""
        return np.append(x, self.start[len(x) :])

    def pool(self, positions: Array, spread: float, strength: float = 1.0) -> None:
        """Give these entries one prior: a common offset of this spread, and heavy-tailed others.

        They stay alike unless the data speak, and then part freely. `strength` scales what
        parting costs.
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

    def log_prior(self, x: Array, grad: Array) -> float:
        """Return the log prior up to a constant, and add its gradient."""
        offset = x - self.centre
        steepness = offset / self.spread**2
        value = -0.5 * float(steepness @ offset)
        for positions, spread, strength in self._groups:
            common = offset[positions].sum() / len(positions)
            apart = offset[positions] - common
            value -= 0.5 * (common / spread) ** 2 + strength * np.log1p((apart / _CORE) ** 2).sum()
            slopes = 2 * strength * apart / (_CORE**2 + apart**2)
            steepness[positions] += slopes + (common / spread**2 - slopes.sum()) / len(positions)
        grad -= steepness
        return value
