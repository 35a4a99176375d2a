"""A distribution of y that is known by its density and its draws, tabulated on values that span it.

Between two tabulated values the density is taken as exponential, so the mass between them is an
integral, or for whole numbers a geometric series, in closed form. The masses add up to one only if
that is a good approximation. So their sum shows where it is not: near a point mass, or a pole of
the density.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.special import exprel, ndtr, ndtri

from skgprn._arrays import TINY, Array

ANY_F = np.sinh(np.linspace(-12, 12, 97))  # values of the link to try, as its unit is unknown
LOG_LARGEST_COUNT = 36.0  # floats hold whole numbers exactly up to about here
_N_VALUES = 96  # a tenth of a deviation apart, so that the table loses 0.1% of the mass
_REACH = 6.0  # in deviations
_N_DRAWS = 2048  # whose order statistics are those values
_WIDER = 1.5  # f is drawn this much too widely, so that the draws reach into the tails of y

Sampler = Callable[[Array, np.random.Generator, dict[str, Any]], Array]
Density = Callable[[Array, Array, dict[str, Any]], Array]


def of_counts(mixtures: Array, dispersion: Any) -> Array:
    """Return counts (n, m) for mixtures (n, 3, J) of log rates: dense in the core, sparse beyond.

    The ends allow for the tails of the log rate, of its gamma factor, and of Poisson's noise.
    """
    weights, mean, variance = mixtures.swapaxes(0, 1)
    spread = np.atleast_2d(dispersion).max(axis=1)
    tail = _REACH * np.sqrt(variance + spread[:, None])
    least = np.exp((mean - tail).min(axis=1).clip(max=LOG_LARGEST_COUNT) - 16 * spread)
    most = np.exp(((mean + tail).max(axis=1) + np.log1p(16 * spread)).clip(max=LOG_LARGEST_COUNT))
    low = np.log1p((least - (_REACH + 1) * np.sqrt(least)).clip(0))
    high = np.log1p(most + (_REACH + 1) * np.sqrt(most) + 2 * _REACH)
    core = np.arange(len(mean)), (weights / np.sqrt(variance + 1e-6)).argmax(axis=1)
    centre = np.logaddexp(0, mean[core].clip(max=LOG_LARGEST_COUNT))
    width = 2 * np.sqrt(variance[core] + spread + np.exp(-centre))
    low, high = (np.arcsinh((end - centre) / width) for end in (low, high))
    steps = np.linspace(low, high, _N_VALUES).T
    return np.round(np.expm1(centre[:, None] + width[:, None] * np.sinh(steps))).clip(0)


def draws(
    sample: Sampler, values: dict[str, Any], mixture: Array, count: int, wider: float = 1.0
) -> Array:
    """Return sorted draws of y, for one row's weights, means and variances (3, J) of f.

    The draws of f are stratified, and their deviations are multiplied by `wider`. Every row has the
    same seed, so that its result does not depend on its batch.
    """
    (weights, mean, variance), levels = mixture, (np.arange(count) + 0.5) / count
    chosen = np.searchsorted(weights.cumsum()[:-1], levels)
    f = mean[chosen] + wider * np.sqrt(variance[chosen]) * _shuffled_scores(count)
    drawn = {name: np.broadcast_to(value, mean.shape)[chosen] for name, value in values.items()}
    return np.sort(sample(f, np.random.default_rng(0), drawn))


@cache
def _shuffled_scores(count: int) -> Array:
    return np.random.default_rng(1).permutation(ndtri((np.arange(count) + 0.5) / count))


def from_draws(sample: Sampler, values: dict[str, Any], mixtures: Array) -> Array:
    """Return order statistics (n, m) of draws, at evenly spaced normal scores."""
    reach = -ndtri(0.5 / _N_DRAWS)
    ranks = (ndtr(np.linspace(-reach, reach, _N_VALUES)) * _N_DRAWS).astype(int)
    values = {name: np.broadcast_to(each, mixtures[:, 0].shape) for name, each in values.items()}
    found = []
    for row, mixture in enumerate(mixtures):
        own = {name: each[row] for name, each in values.items()}
        found.append(draws(sample, own, mixture, _N_DRAWS, _WIDER)[ranks])
    return np.array(found)


def masses(support: Array, log_density: Array) -> tuple[Array, Array, Array]:
    """Return the share (n, m) of each interval up to a value, and its log density's rise.

    Also return the logarithm (n,) of the total mass.
    """
    top = log_density.max(axis=1, keepdims=True)
    log_density = np.maximum(log_density - top, -300.0)
    width = np.diff(support, prepend=support[:, :1])
    rise = np.diff(log_density, prepend=log_density[:, :1])
    mass = np.exp(log_density) * width * exprel(-rise)
    whole = is_whole(support)[:, 0]
    mass[whole] /= exprel(-rise[whole] / np.maximum(width[whole], 1))
    mass[whole, 0] = np.exp(log_density[whole, 0])
    total = mass.sum(axis=1, keepdims=True) + TINY
    return mass / total, rise, (top + np.log(total))[:, 0]


def is_whole(support: Array) -> Array:
    """Say for each row (n, 1) whether all its values are whole numbers, and so discrete."""
    return (support == np.round(support)).all(axis=1, keepdims=True)


def log_tail(
    log_density: Density, sample: Sampler, values: dict[str, Any], y: Array, f: Array, side: Array
) -> Array:
    """Return the log mass at or below y (n, 1), or where `side` is 1 at or above it, for f (n, m).

    The tails are summed on a grid of f, over values drawn from the likelihood, and interpolated.
    """
    grid = np.unique(np.quantile(f, np.linspace(0, 1, 2 * _N_VALUES)))
    drawn = np.sort(sample(np.repeat(grid, 32), np.random.default_rng(0), values))
    limits, column = np.unique(y, return_inverse=True)
    support = np.tile(np.union1d(np.append(drawn[::8], drawn[-1]), limits), (len(grid), 1))
    densities = log_density(support, grid[:, None], values)
    mass = masses(support, densities)[0]
    below, above = mass.cumsum(axis=1), mass[:, ::-1].cumsum(axis=1)[:, ::-1] - mass
    if is_whole(support[:1]):
        above += np.exp(densities)
    places = np.searchsorted(support[0], limits)
    table = np.log(np.hstack([below[:, places], above[:, places]]) + TINY)
    column = column.reshape(y.shape) + len(limits) * (side > 0)
    read = RegularGridInterpolator((grid, np.arange(table.shape[1])), table)
    return read((f, np.broadcast_to(column, f.shape)))
