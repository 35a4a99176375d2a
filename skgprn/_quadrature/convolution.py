"""A likelihood convolved with a Gaussian: `Z = ∫ p(y | f) N(f | mean, variance) df`.

Each function returns log Z and its first two derivatives in the mean. They give the tilted mean
`mean + variance · slope` and variance `variance + variance² · curvature`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._jit import jit

_LAPLACE = 0.03  # a tilted variance of the log rate below which the series errs by under 1e-3
_STEP = 0.7  # of the trapezoid rule, in tilted deviations
_NEGLIGIBLE = 1e-7  # of the peak, where that rule stops
_N_NODES, _REACH = 41, 6.0  # of the adaptive rule; its reach is in prior deviations
_MAX_ZOOMS = 10  # each narrows the grid about tenfold


class Convolved(NamedTuple):
    log_z: Array
    slope: Array
    curvature: Array


def normalised(log_terms: Array, axis: int = -1) -> tuple[Array, Array]:
    """Return `log Σ exp` along an axis, and each term's share. The terms are overwritten."""
    top = log_terms.max(axis=axis, keepdims=True)
    top[top == -np.inf] = 0.0
    log_terms -= top
    shares = np.exp(log_terms, out=log_terms)
    total = shares.sum(axis=axis, keepdims=True)
    shares /= np.maximum(total, 1e-300)
    with np.errstate(divide="ignore"):
        return (top + np.log(total)).squeeze(axis), shares


def gaussian(residual: Array, variance: Array) -> Convolved:
    """A Gaussian likelihood; `variance` is the sum of its own and that of f."""
    precision = 1 / variance
    slope = residual * precision
    log_z = 0.5 * (np.log(precision / (2 * np.pi)) - slope * residual)
    return Convolved(log_z, slope, np.zeros(slope.shape) - precision)


@jit
def _count_terms(y: float, log_rate: float, dispersion: float) -> tuple[float, float, float, float]:
    """Return the log mass up to a constant, its slope and information, and rate/(rate + size)."""
    rate = math.exp(min(log_rate, 300.0))
    if dispersion == 0:
        return y * log_rate - rate, y - rate, rate, 0.0
    excess = rate * dispersion
    rest = 1 / (1 + excess)
    value = y * log_rate - (y + 1 / dispersion) * math.log1p(excess)
    return value, (y - rate) * rest, rate * (1 + y * dispersion) * rest * rest, excess * rest


@jit
def _tilted_mode(y: float, mean: float, variance: float, dispersion: float) -> tuple[float, float]:
    """Return the mode less the mean, and the next step of Newton's method, which is negligible."""
    weight = variance * (y + 0.5) / (1 + (y + 0.5) * dispersion)
    shift = (math.log(y + 0.5) - mean) * weight / (1 + weight)
    for _ in range(200):
        _, score, information, _ = _count_terms(y, mean + shift, dispersion)
        step = (variance * score - shift) / (1 + variance * information)
        if step * step < 1e-6 * variance / (1 + variance * information):
            break
        shift += min(max(step, -2.0), 1.0)  # so that it cannot overshoot far
    return shift, step


@jit
def _count(y: float, m: float, v: float, dispersion: float) -> tuple[float, float, float]:
    """Convolve one count with a log rate of mean m and variance v."""
    shift, step = _tilted_mode(y, m, v, dispersion)
    value, _, information, share = _count_terms(y, m + shift, dispersion)
    value -= 0.5 * shift * shift / v
    width = v / (1 + v * information)
    if width < _LAPLACE:  # Laplace's method with its first correction
        third = information * (1 - 2 * share)
        fourth = information * (1 - 6 * share * (1 - share))
        skew, ratio = third * third * width, width / v
        correction = width * width * (5 * skew / 24 - fourth / 8)
        return (
            value - 0.5 * math.log(1 + v * information) + correction,
            (shift + step - 0.5 * third * width * width) / v,
            ratio * (ratio * (width * (skew - fourth / 2) - third * step) - information),
        )
    # The mass falls steeply above the mode, within about a unit of the log rate.
    spacing = min(_STEP * math.sqrt(width), _STEP)
    total, first, second = 1.0, 0.0, 0.0
    for direction in (-spacing, spacing):
        for node in range(1, 2000):
            offset = node * direction
            term = _count_terms(y, m + shift + offset, dispersion)[0]
            term = math.exp(term - 0.5 * (shift + offset) ** 2 / v - value)
            total += term
            first += term * offset
            second += term * offset**2
            if term < _NEGLIGIBLE:
                break
    return (
        value + math.log(total * spacing / math.sqrt(2 * math.pi * v)),
        (shift + first / total) / v,
        (second / total - (first / total) ** 2 - v) / (v * v),
    )


@jit
def _counts(y: Array, mean: Array, variance: Array, dispersion: Array) -> Array:
    out = np.empty((3, *mean.shape))
    for i in range(len(y)):
        for j in range(mean.shape[1]):
            v = max(variance[i, j], 1e-300)
            out[0, i, j], out[1, i, j], out[2, i, j] = _count(y[i], mean[i, j], v, dispersion[i, j])
    return out


def counts(y: Array, mean: Array, variance: Array, dispersion: Array | float) -> Convolved:
    """Counts y (n,) of variance `rate + dispersion · rate²`, for log rates (n, J).

    The terms of the log mass that do not depend on the rate are left out.
    """
    arrays = (np.broadcast_to(a, mean.shape) for a in (mean, variance, dispersion))
    return Convolved(*_counts(*(np.array(a, float, order="C") for a in (y, *arrays))))


def adaptive(
    log_density: Callable[[Array, Array], Array], mean: Array, variance: Array
) -> Convolved:
    """Any likelihood, by the trapezoid rule on a grid that closes in on the tilted mean.

    `log_density(entries, f)` evaluates these flat entries of the arrays at f (entries, nodes).
    """
    centre, deviation = mean.ravel(), np.sqrt(np.maximum(variance.ravel(), 1e-300))
    log_z, shift, spread = np.zeros((3, len(centre)))
    width, unit = np.full(len(centre), 1.0), np.linspace(0, 1, _N_NODES)
    for some in chunks(len(centre), 2**16 // _N_NODES):
        entries = np.arange(some.start, some.stop)
        for _ in range(_MAX_ZOOMS):
            # In prior deviations: even steps near the tilted mean, and growing ones far from it.
            at, scale = shift[entries, None], 3 * width[entries, None]
            low = np.arcsinh((np.minimum(at, 0) - _REACH - at) / scale)
            high = np.arcsinh((np.maximum(at, 0) + _REACH - at) / scale)
            steps = low + (high - low) * unit
            offsets = scale * np.sinh(steps)
            nodes, spacing = at + offsets, scale * (high - low) / (_N_NODES - 1)
            terms = log_density(entries, centre[entries, None] + deviation[entries, None] * nodes)
            terms = terms - 0.5 * nodes**2 + np.log(spacing * np.cosh(steps) / np.sqrt(2 * np.pi))
            log_z[entries], shares = normalised(terms)
            moved = (shares * offsets).sum(axis=1)
            spread[entries] = (shares * (offsets - moved[:, None]) ** 2).sum(axis=1)
            shift[entries] += moved
            local = spacing[:, 0] * np.hypot(1, moved / scale[:, 0])
            width[entries] = np.maximum(np.sqrt(spread[entries]), local / 8)
            unresolved = (spread[entries] < local**2) | (shares[:, 0] + shares[:, -1] > 1e-3)
            if not len(entries := entries[unresolved & np.isfinite(log_z[entries])]):
                break
    results = log_z, shift / deviation, (spread - 1) / deviation**2
    return Convolved(*(result.reshape(mean.shape) for result in results))
