"""Resilient propagation, or Rprop (Riedmiller and Braun 1993): ascent by the gradient's signs."""

import numpy as np

from skgprn._arrays import Array

_GROW, _SHRINK = 1.2, 0.5  # the usual factors for a step whose gradient keeps or changes its sign


class Rprop:
    """The step size of each entry, and the sign of its last move."""

    def __init__(self, sizes: Array) -> None:
        self.sizes, self._signs = sizes, np.zeros(len(sizes))

    def step(self, grad: Array, longest: Array | float) -> Array:
        """Return the next move. An entry whose gradient has changed sign waits for one step."""
        agreement = np.sign(grad) * self._signs
        factors = np.select([agreement > 0, agreement < 0], [_GROW, _SHRINK], 1.0)
        self.sizes = np.minimum(self.sizes * factors, longest)
        self._signs = np.where(agreement < 0, 0.0, np.sign(grad))
        return self._signs * self.sizes
