"""Resilient propagation, or Rprop (Riedmiller and Braun 1993): ascent by the gradient's signs."""

import numpy as np

from skgprn._runtime import Array

_GROW, _SHRINK = 1.2, 0.5  # the usual factors for a step whose gradient keeps or changes its sign


def rprop_step(
    grad: Array, sizes: Array, signs: Array, longest: Array | float
) -> tuple[Array, Array]:
    """Return the next step's sizes and signs, given those of the last.

    An entry whose gradient has changed sign has overshot, and stays where it is for one step.
    """
    agreement = np.sign(grad) * signs
    sizes = sizes * np.where(agreement > 0, _GROW, np.where(agreement < 0, _SHRINK, 1.0))
    return np.minimum(sizes, longest), np.where(agreement < 0, 0.0, np.sign(grad))
