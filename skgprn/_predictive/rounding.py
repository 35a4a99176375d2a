"""Moments of an output that is rounded to a support: `y = nearest(warp⁻¹(z))`, for a Gaussian z.

The lowest levels that z reaches, and the ceiling, are summed exactly. Between them the support's
step is small compared with the deviation of y, so the sum becomes a Gauss-Legendre integral, with
Sheppard's correction to the variance.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr

from skgprn._arrays import TINY, Array
from skgprn._model.outputs import Scale
from skgprn.warps import Warp

_REACH = 7.0  # deviations of z on either side of its mean, beyond which the mass is negligible
_N_LEVELS = 16  # more than 2 * _REACH, so any levels that remain are less than a deviation apart
_NODES, _WEIGHTS = np.reshape(np.polynomial.legendre.leggauss(32), (2, -1, 1, 1, 1))
# Standardised values of the latent, at which the expected y is tabulated.
_GRID = np.sinh(np.sinh(np.linspace(-3, 3, 2001)))


def rounded_moments(mean: Array, deviation: Array, scale: Scale) -> tuple[Array, Array]:
    """Return the mean and deviation of y, for Gaussians (S, n, 1) and the scale of one output."""
    support, step = scale.supports[0], scale.supports[0].step

    def y_at(score: Any) -> Array:
        return scale.inverse(mean + score * deviation, exact=False)

    def score_at(y: Array) -> Array:
        finite = np.isfinite(y)
        z = np.where(finite, scale.forward(np.where(finite, y, origin))[0], y)
        return (z - mean) / deviation

    # The sums are taken about the median and in deviations, so that they cannot overflow.
    median = y_at(0)
    origin, unit = support.nearest(median), np.abs(y_at(1) - median) + step + TINY
    # The lowest levels, each with its upper edge.
    counted = np.arange(_N_LEVELS if step else 1).reshape(-1, 1, 1, 1)
    levels = support.nearest(support.nearest(y_at(-_REACH)) + step * counted)
    edges = score_at(support.intervals(levels)[1])
    # The integral, from the last of those edges to the lower edge of the ceiling.
    low = edges[-1].clip(-_REACH, _REACH)
    high = score_at(np.full(median.shape, support.ceiling - step / 2)).clip(low, _REACH)
    nodes = low + (high - low) / 2 * (1 + _NODES)
    between, y = _WEIGHTS * np.exp(-0.5 * nodes**2), y_at(nodes)
    between *= (ndtr(-low) - ndtr(-high)) / between.sum(axis=0)
    # The ceiling takes what is left.
    last = np.minimum(support.ceiling, np.maximum(y[-1], levels[-1]) + unit * _REACH)
    mass = np.concatenate([np.diff(ndtr(edges), axis=0, prepend=0), between, [ndtr(-high)]])
    offsets = (np.concatenate([levels, y, [last]]) - origin) / unit
    first = (mass * offsets).sum(axis=0)
    second = (mass * (offsets - first) ** 2).sum(axis=0) + between.sum(0) * (step / unit) ** 2 / 12
    return (origin + unit * first).clip(support.floor, support.ceiling), unit * np.sqrt(second)


def expected_outputs(scale: Scale, weights: Array, shifts: Array, variances: Array) -> Array:
    """Return the expected y at each latent value of `_GRID`, for a Gaussian mixture of noise."""
    mean, deviation = np.broadcast_arrays(_GRID + shifts[:, None], np.sqrt(variances)[:, None])
    means = weights @ rounded_moments(mean[..., None], deviation[..., None], scale)[0][..., 0]
    return np.maximum.accumulate(means)


class ExpectedOutput(Warp):
    """The warp from the expected y to the latent value that gives it.

    It interpolates `tables` made by `expected_outputs`. `which` (n or 1,) is each row's table.
    """

    def __init__(self, tables: list[Array], which: Array) -> None:
        self.tables, self.which = tables, which

    def _by_table(self, function: Callable[[Array, Array], Array], cells: Array) -> Array:
        if len(self.tables) == 1:
            return function(self.tables[0], cells)
        out = np.empty(cells.shape)
        for index, table in enumerate(self.tables):
            out[..., self.which == index] = function(table, cells[..., self.which == index])
        return out

    def _curve(self, theta: Array, y: Array) -> tuple[Array, Array]:
        def slopes(table: Array, y: Array) -> Array:
            place = np.searchsorted(table, y).clip(1, len(_GRID) - 1) - 1
            return np.diff(_GRID)[place] / np.maximum(np.diff(table)[place], 1e-150)

        latent = self._by_table(lambda table, y: np.interp(y, table, _GRID), y)
        return latent, self._by_table(slopes, y)

    def _invert(self, theta: Array, z: Array) -> Array:
        return self._by_table(lambda table, z: np.interp(z, _GRID, table), z)
