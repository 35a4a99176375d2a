"""Terms that are finite sums of products: `k(a, b) = φ(a)ᵀ φ(b)`.

A constant has one feature and a line one for each column. A cycle has its Fourier series (Solin
and Särkkä 2014): the constant, the cosines, then the sines.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.special import ive

from skgprn._arrays import Array
from skgprn._jit import jit
from skgprn.kernels._factors import Factor, LinearFactor, PeriodicFactor
from skgprn.kernels._terms import Term

HARMONIC_TOLERANCE = 1e-6  # the share of a periodic factor's variance that its series may drop
_MAX_WAVES = 101  # a sharper cycle is seen at few phases, or is too costly this way
_MAX_SLOPES = 32  # a wider line, such as one on k-mer counts, often has a far lower rank


def is_finite(factors: tuple[Factor, ...]) -> bool:
    """Say whether the product of these factors has an expansion here."""
    if len(factors) != 1:
        return not factors
    most = {PeriodicFactor: 1, LinearFactor: _MAX_SLOPES}.get(type(factors[0]), 0)
    return 0 < len(factors[0].columns) <= most


@lru_cache(maxsize=64)
def _harmonics(log_length: float, count: int) -> tuple[Array, Array]:
    """Return the deviations of harmonics 0 to count - 1, and the derivatives of their logs."""
    z, orders = math.exp(-2 * min(max(log_length, -8), 8)), np.arange(count + 1)
    bessel = np.maximum(ive(orders, z), 1e-200)
    slopes = z - orders[:-1] - z * bessel[1:] / bessel[:-1]
    return np.sqrt(np.where(orders[:-1], 2, 1) * bessel[:-1]), slopes


def count_features(factors: tuple[Factor, ...], x: Array) -> int:
    """Return the number of features of a finite product; for a cycle, enough at this `x`."""
    if factors and isinstance(factors[0], PeriodicFactor):
        shares = np.cumsum(_harmonics(x[factors[0].lengths[0]], 500)[0] ** 2)
        return 1 + 2 * int(np.searchsorted(shares, 1 - HARMONIC_TOLERANCE).clip(1, 499))
    return len(factors[0].columns) if factors else 1


def exact_width(term: Term, x: Array) -> int:
    """Return a term's number of features; 0 if it is better spanned by inducing rows."""
    width = count_features(term.factors, x) if is_finite(term.factors) else 0
    return width if width <= _MAX_WAVES else 0


@jit
def _waves(cosines: Array, sines: Array, scales: Array) -> Array:
    """Return the scaled harmonics of these angles, by the angle-addition formulas."""
    count = len(scales) - 1
    out = np.empty((len(sines), 2 * count + 1))
    for t in range(len(sines)):
        out[t, 0], cos, sin = scales[0], cosines[t], sines[t]
        for j in range(1, count + 1):
            out[t, j], out[t, count + j] = scales[j] * cos, scales[j] * sin
            cos, sin = cos * cosines[t] - sin * sines[t], sin * cosines[t] + cos * sines[t]
    return out


@jit
def _period_gradient(waves: Array, by_waves: Array, phases: Array) -> float:
    """Return the gradient in the log period."""
    count, total = waves.shape[1] // 2, 0.0
    for t in range(len(waves)):
        for j in range(1, count + 1):
            cross = by_waves[t, j] * waves[t, count + j] - by_waves[t, count + j] * waves[t, j]
            total += j * phases[t] * cross
    return total


class FiniteBasis:
    """The `width` features of the term's amplitude times `factors`, at one `x`."""

    def __init__(self, term: Term, factors: tuple[Factor, ...], width: int, x: Array) -> None:
        self.term, self.width, self.x = term, width, x
        self.factor = factors[0] if factors else None

    def features(self, X: Array) -> Array:
        factor, scale = self.factor, math.sqrt(self.term.variance(self.x))
        if isinstance(factor, PeriodicFactor):
            phases = factor.phases(self.x, X)[:, 0]
            values = _waves(np.cos(phases), np.sin(phases), scale * self._series(factor)[0])
        else:
            values = factor._scaled(self.x, X, scale) if factor else np.full((len(X), 1), scale)
        if self.term.signal:
            values *= np.sqrt(self.term.signal.at(X))[:, None]
        return values

    def _series(self, cycle: PeriodicFactor) -> tuple[Array, Array]:
        return _harmonics(self.x[cycle.lengths[0]], self.width // 2 + 1)

    def pullback(self, X: Array, features: Array, by_features: Array, grad: Array) -> None:
        """Add the gradient in `x`, given that in the features."""
        factor, by_log_scales = self.factor, np.einsum("nm,nm->m", features, by_features)
        self.term.pullback_variance(0.5 * by_log_scales.sum(), grad)
        if isinstance(factor, PeriodicFactor):
            slopes = self._series(factor)[1]
            grad[factor.lengths[0]] += by_log_scales @ np.concatenate([slopes, slopes[1:]])
            if factor.learns_period:
                phases = factor.phases(self.x, X)[:, 0]
                grad[factor.periods[0]] += _period_gradient(features, by_features, phases)
        elif factor:
            np.subtract.at(grad, factor.lengths, by_log_scales)
