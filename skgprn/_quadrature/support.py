"""A distribution of y that is known only by its density, tabulated on values that span it.

Between two tabulated values the density is taken as exponential, so the mass between them is an
integral, or for whole numbers a geometric series, in closed form.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.special import exprel, ndtr, ndtri

from skgprn._runtime import Array

LOG_LARGEST_COUNT = 36.0  # floats hold whole numbers exactly up to about here
_N_VALUES = 96
_REACH = 6.0  # in deviations
_N_DRAWS = 2048
_WIDER = 1.5  # f is drawn this much too widely, so that the draws reach into the tails of y

Sampler = Callable[[Array, np.random.Generator, dict[str, Any]], Array]
Density = Callable[[Array, Array, dict[str, Any]], Array]


def of_counts(weights: Array, mean: Array, variance: Array, dispersion: Any) -> Array:
    """Return counts (n, m) for mixtures (n, J) of log rates: dense in the core, sparse beyond."""
    spread = np.max(dispersion)
    tail = _REACH * np.sqrt(variance + spread)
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


def from_draws(
    sample: Sampler, values: dict[str, Any], weights: Array, mean: Array, variance: Array
) -> Array:
    """Return order statistics (n, m) of draws. Each row has the same seed, whatever the batch."""
    levels = (np.arange(_N_DRAWS) + 0.5) / _N_DRAWS
    scores = _WIDER * np.random.default_rng(0).permutation(ndtri(levels))
    reach = -ndtri(levels[0])
    ranks = (ndtr(np.linspace(-reach, reach, _N_VALUES)) * _N_DRAWS).astype(int)
    out = np.empty((len(mean), _N_VALUES))
    for i in range(len(mean)):
        chosen = np.searchsorted(weights[i].cumsum()[:-1], levels)
        f = mean[i, chosen] + np.sqrt(variance[i, chosen]) * scores
        own = {name: np.broadcast_to(v, mean.shape)[i, chosen] for name, v in values.items()}
        out[i] = np.sort(sample(f, np.random.default_rng(0), own))[ranks]
    return out


def masses(support: Array, log_density: Array) -> tuple[Array, Array]:
    """Return the probability of each interval up to a value (n, m), and its log density's rise."""
    log_density = np.maximum(log_density - log_density.max(axis=1, keepdims=True), -300.0)
    width = np.diff(support, prepend=support[:, :1])
    rise = np.diff(log_density, prepend=log_density[:, :1])
    mass = np.exp(log_density) * width * exprel(-rise)
    whole = is_whole(support)[:, 0]
    mass[whole] /= exprel(-rise[whole] / np.maximum(width[whole], 1))
    mass[whole, 0] = np.exp(log_density[whole, 0])
    return mass / mass.sum(axis=1, keepdims=True), rise


def is_whole(support: Array) -> Array:
    return (support == np.round(support)).all(axis=1, keepdims=True)


def log_tail(
    log_density: Density, sample: Sampler, values: dict[str, Any], y: Array, f: Array, side: Array
) -> Array:
    """Return the log mass beyond and at y (n, 1) for f (n, m), from a table over f and y."""
    grid = np.unique(np.quantile(f, np.linspace(0, 1, 2 * _N_VALUES)))
    draws = np.sort(sample(np.repeat(grid, 32), np.random.default_rng(0), values))
    limits, column = np.unique(y, return_inverse=True)
    support = np.tile(np.union1d(np.append(draws[::8], draws[-1]), limits), (len(grid), 1))
    densities = log_density(support, grid[:, None], values)
    mass = masses(support, densities)[0]
    below, above = mass.cumsum(axis=1), mass[:, ::-1].cumsum(axis=1)[:, ::-1] - mass
    if is_whole(support[:1]):
        above += np.exp(densities)
    places = np.searchsorted(support[0], limits)
    table = np.log(np.hstack([below[:, places], above[:, places]]) + 1e-300)
    column = column.reshape(y.shape) + len(limits) * (side > 0)
    read = RegularGridInterpolator((grid, np.arange(table.shape[1])), table)
    return read((f, np.broadcast_to(column, f.shape)))
