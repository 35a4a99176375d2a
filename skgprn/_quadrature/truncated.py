"""A mixture of Gaussians, seen at a point or within an interval.

With a and b the interval's ends in deviations and Z its mass, the truncated normal has

    ∂ log Z / ∂ mean = (φ(a) - φ(b)) / (Z σ),   ∂² Z / ∂ mean² = (a φ(a) - b φ(b)) / σ².
"""

import math

import numpy as np

from skgprn._arrays import Array
from skgprn._jit import jit
from skgprn._quadrature.convolution import Convolved

_FAR = 30.0  # deviations, beyond which the tail underflows and its asymptotic series is exact
_NARROW = 1e-4  # deviations: the mass of a shorter interval is its density times its width
_ROOT_2PI = math.sqrt(2 * math.pi)


@jit
def _mills_ratio(a: float) -> float:
    """Return the normal mass above a ≥ 0, over the density there."""
    if a > _FAR:
        inverse = 1 / (a * a)
        return (1 - inverse * (1 - 3 * inverse * (1 - 5 * inverse))) / a
    return 0.5 * math.erfc(a / math.sqrt(2)) * math.exp(0.5 * a * a) * _ROOT_2PI


@jit
def _interval(a: float, b: float) -> tuple[float, float, float, float]:
    """Return the mass as `factor · exp(exponent)`, and its two derivatives over itself."""
    if b - a < _NARROW:
        middle = (a + b) / 2
        return (b - a) / _ROOT_2PI, -0.5 * middle * middle, middle, middle * middle - 1
    sign = 1.0
    if a + b < 0:
        a, b, sign = -b, -a, -1.0
    b = min(b, max(a, 0.0) + _FAR)
    if a > 0:  # both ends lie in one tail, so all is taken relative to the density at a
        at_a, at_b, exponent = 1.0, math.exp(0.5 * (a - b) * (a + b)), -0.5 * a * a
        mass = _mills_ratio(a) - at_b * _mills_ratio(b)
    else:
        a = max(a, -_FAR)
        at_a, at_b, exponent = math.exp(-0.5 * a * a), math.exp(-0.5 * b * b), 0.0
        mass = 0.5 * _ROOT_2PI * (math.erf(b / math.sqrt(2)) - math.erf(a / math.sqrt(2)))
    return mass / _ROOT_2PI, exponent, sign * (at_a - at_b) / mass, (a * at_a - b * at_b) / mass


@jit
def _mixture(
    low: Array, high: Array, variance: Array, which: Array, table: Array, concave: bool
) -> Array:
    out = np.empty((3, len(low)))
    for i in range(len(low)):
        own, top = table[which[i]], -np.inf
        total = first = second = 0.0
        for m in range(len(own) - 1, -1, -1):  # the widest first, as it has the largest exponent
            rate = 1 / math.sqrt(variance[i] + own[m, 2])
            a = min(max((low[i] - own[m, 1]) * rate, -1e150), 1e150)
            if low[i] == high[i]:
                factor, exponent, slope, bend = rate / _ROOT_2PI, -0.5 * a * a, a, a * a - 1
            else:
                b = min(max((high[i] - own[m, 1]) * rate, -1e150), 1e150)
                factor, exponent, slope, bend = _interval(a, b)
            if exponent > top:
                shrink, top = math.exp(top - exponent), exponent
                total, first, second = total * shrink, first * shrink, second * shrink
            term = own[m, 0] * factor * math.exp(exponent - top)
            total += term
            first += term * slope * rate
            second += term * (bend - concave * slope * slope) * rate * rate
        total = max(total, 1e-300)
        out[0, i], out[1, i] = top + math.log(total), first / total
        out[2, i] = second / total - (not concave) * (first / total) ** 2
    return out


def truncated_mixture(
    low: Array, high: Array, variance: Array, weights: Array, shifts: Array, widths: Array,
    concave: bool = False,
) -> Convolved:  # fmt: skip
    """Return the log mass of `Σ weights N(shifts, variance + widths)` between `low` and `high`.

    Where the two are equal it is the log density. The Gaussians are listed on the first axis from
    narrow to wide, and their other axes broadcast against the cells. `concave` asks for their mean
    curvature, which is that of EM's lower bound, and is never positive.
    """
    table = np.stack(np.broadcast_arrays(weights, shifts, widths), axis=-1)
    which = np.arange(table[0].size // 3).reshape(table.shape[1:-1])
    cells = np.broadcast_arrays(low, high, variance, which)
    table = np.ascontiguousarray(table.reshape(len(table), -1, 3).swapaxes(0, 1))
    out = _mixture(*(a.flatten() for a in cells), table, concave)
    return Convolved(*out.reshape(3, *cells[0].shape))


def truncated_normal(low: Array, high: Array, mean: Array, variance: Array) -> Convolved:
    """Return the log mass of a Gaussian between `low` and `high`, and its derivatives in the mean.

    The truncated mean is `mean + variance · slope`, and its variance `variance + variance² ·
    curvature`.
    """
    one, zero = np.ones(1), np.zeros(1)
    return truncated_mixture(low - mean, high - mean, np.asarray(variance, float), one, zero, zero)
