"""Costly smooth functions, read from tables of cubics on an even grid."""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.special import ndtr

from skgprn._arrays import Array
from skgprn._jit import jit

_NORMAL_REACH, _NORMAL_STEPS = 12.0, 128  # steps per unit; the lower tail is then right to 1e-7


@jit
def _read(cubics: Array, place: float) -> tuple[float, float]:
    """Return the value and the slope at a place that counts steps from the start of the grid."""
    index = np.uint64(place)
    t, a, b, c = place - index, cubics[index, 0], cubics[index, 1], cubics[index, 2]
    return ((a * t + b) * t + c) * t + cubics[index, 3], (3 * a * t + 2 * b) * t + c


def _cubics(values: Array, slopes: Array) -> Array:
    """Return (..., steps, 4), given values and slopes per step on the last axis."""
    spline = CubicHermiteSpline(np.arange(values.shape[-1]), values, slopes, axis=-1)
    return np.ascontiguousarray(np.moveaxis(spline.c, [0, 1], [-1, -2]))


@jit
def _read_all(cubics: Array, places: Array) -> Array:
    out = np.full(places.shape, np.nan)
    for i in range(len(places)):
        for s in range(places.shape[1]):
            own = cubics[min(s, len(cubics) - 1)]
            for j in range(places.shape[2]):
                if 0 <= places[i, s, j] < len(own):
                    out[i, s, j] = _read(own, places[i, s, j])[0]
    return out


class Table(NamedTuple):
    """S functions, or one that stands for all S."""

    start: Array  # (S, 1)
    step: Array
    cubics: Array

    @classmethod
    def through(cls, grid: Array, values: Array, slopes: Array) -> "Table":
        """Tabulate from arrays (S, points)."""
        step = grid[:, 1:2] - grid[:, :1]
        return cls(grid[:, :1], step, _cubics(values, slopes * step))

    def __call__(self, points: Array) -> Array:
        """Evaluate at points (..., S, n); NaN beyond the grid."""
        places = np.ascontiguousarray((points - self.start) / self.step)
        return _read_all(self.cubics, places.reshape(-1, *places.shape[-2:])).reshape(places.shape)


_SCORES = np.arange(-_NORMAL_REACH, _NORMAL_REACH + 2 / _NORMAL_STEPS, 1 / _NORMAL_STEPS)
_NORMAL = _cubics(ndtr(_SCORES), np.exp(-0.5 * _SCORES**2) / np.sqrt(2 * np.pi) / _NORMAL_STEPS)


@jit
def mixed_normal(z: Array, slopes: Array, means: Array, rates: Array, weights: Array) -> Array:
    """Return the distribution function and the density (2, points, cells) of Gaussian mixtures.

    Their `means`, inverse deviations `rates`, and `weights` are (cells, S). Each component sees a
    point as `z` (points, cells, S or 1), whose derivative is `slopes`. A NaN point costs nothing.
    """
    out = np.full((2, *z.shape[:2]), np.nan)
    centre, shared = _NORMAL_REACH * _NORMAL_STEPS, z.shape[2] == 1
    for cell in range(z.shape[1]):
        for i in range(len(z)):
            if not np.isnan(z[i, cell, 0]):
                below = density = 0.0
                for s in range(means.shape[1]):
                    t, steps = 0 if shared else s, _NORMAL_STEPS * rates[cell, s]
                    place = centre + (z[i, cell, t] - means[cell, s]) * steps
                    if place >= 2 * centre:
                        below += weights[cell, s]
                    elif place > 0:
                        value, slope = _read(_NORMAL, place)
                        below += weights[cell, s] * value
                        density += weights[cell, s] * slope * steps * slopes[i, cell, t]
                out[0, i, cell], out[1, i, cell] = below, density
    return out
