"""A score test for geometric anisotropy: whether a kernel's axes should be rotated.

At equal length scales an angle has no gradient. So the test is on the *shear* of each pair of
columns: the correlation `tanh(s)` that their differences have in the distance's quadratic form.
"""

from collections.abc import Callable

import numpy as np

from skgprn._arrays import Array
from skgprn.kernels._maps import RotatedFactor, planes

_PROBE = 0.5  # the shear at which the evidence is evaluated, either way
_FURTHEST = 2.0  # the largest shear to start from: axes in a ratio of 7


def best_shear(
    evidence: Callable[[Array], float], x: Array, factor: RotatedFactor
) -> tuple[float, Array]:
    """Return the predicted gain in log evidence from rotating the axes, and a start for it.

    The angles in `x` must be 0. The log evidence is taken as a parabola in each plane's shear, and
    the gains of all planes are added. The start shears only the best plane.
    """
    unsheared, gains, starts = evidence(x), [], []
    for angle, plane in zip(factor.angles, planes(len(factor.columns)), strict=True):
        lengths = factor.lengths[list(plane)]
        down, up = (evidence(_sheared(x, lengths, angle, s)) - unsheared for s in (-_PROBE, _PROBE))
        if not np.isfinite(up + down):
            continue
        slope, curvature = (up - down) / (2 * _PROBE), -(up + down) / _PROBE**2
        is_near = abs(slope) < _FURTHEST * curvature
        shear = slope / curvature if is_near else np.copysign(_FURTHEST, slope)
        gains.append(slope * shear - curvature * shear**2 / 2)
        starts.append(_sheared(x, lengths, angle, shear / 2))  # the parabola fails far out
    return (sum(gains), starts[np.argmax(gains)]) if gains else (0.0, x)


def _sheared(x: Array, lengths: Array, angle: int, shear: float) -> Array:
    """Return `x` with one plane's angle and two length scales set to give this shear.

    `angle` and `lengths` are positions in `x`. The angle stays within ±45°, with either axis the
    longer, so that its prior favours no column.
    """
    rates = np.exp(-x[lengths])
    form = np.outer(rates, rates) * [[1, np.tanh(shear)], [np.tanh(shear), 1]]
    values, axes = np.linalg.eigh(form)
    first = np.abs(axes[0]).argmax()
    sheared = x.copy()
    sheared[lengths] = -0.5 * np.log(values[[first, 1 - first]].clip(np.finfo(float).tiny))
    sheared[angle] = np.arctan(axes[1, first] / axes[0, first])
    return sheared
