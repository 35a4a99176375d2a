"""The inner trajectory: that of the latents at fixed kernels, compiled where its parts allow.

Under Gaussian sites of noise N, with `C = K + N`, a latent is its posterior mean plus an offset
`R u`, where u is white noise. The integrator is the split HMC of `hmc`, written for the offsets
instead of u. A step then needs only `R Rᵀ = N - N C⁻¹ N`, which is one solve. The momentum updates
("kicks") are summed into g, and u is moved by `Rᵀ g` once, at the end. The log scale of a
log-sum-exp moves too, by τ, with plain leapfrog steps.

The solves, the link and the likelihood are callables. Where all are the tuples of this file, Numba
compiles the whole trajectory; with any other, the same code runs in NumPy. Arrays are (K, n).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload, register_jitable

from skgprn._arrays import Array
from skgprn._jit import jit

_MAX_COMPILED = 50_000  # rows times latents; beyond, nothing is gained and Ctrl-C would be slow
_BROKEN = 1e6  # an energy error from which no trajectory comes back


class Inverse(NamedTuple):
    """Applies C⁻¹: a Kalman smoother over the rows in `order`, less `correctionsᵀ corrections`.

    The transition into step t is `T[gap[t]]`, which has two bands on each side of its diagonal.
    `H` reads the latent from the state, and `inverses` are the innovations' precisions.
    """

    order: Array
    T: Array
    gap: Array
    H: Array
    gains: Array
    inverses: Array
    corrections: Array

    @jit
    def __call__(self, vector: Array) -> Array:
        order, T, gap, H, gains, inverses, corrections = self
        s, out = gains.shape[1], np.dot(np.dot(corrections, vector), corrections)
        state, moved, innovations = np.zeros(s), np.zeros(s), np.empty(len(vector))
        for t in range(len(order)):  # the filter
            g, h, innovation = gap[t], min(t, len(H) - 1), vector[order[t]]
            for i in range(s):
                total = 0.0
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    total += T[g, i, j] * state[j]
                moved[i], innovation = total, innovation - H[h, i] * total
            for i in range(s):
                state[i] = moved[i] + gains[t, i] * innovation
            innovations[t] = innovation
        state = np.zeros(s)
        for t in range(len(order) - 1, -1, -1):  # its transpose
            g, h, solved = gap[t], min(t, len(H) - 1), inverses[t] * innovations[t]
            for i in range(s):
                solved -= gains[t, i] * state[i]
            for i in range(s):
                moved[i] = state[i] + H[h, i] * solved
            for i in range(s):
                total = 0.0
                for j in range(max(i - 2, 0), min(i + 3, s)):
                    total += T[g, j, i] * moved[j]
                state[i] = total
            out[order[t]] = solved - out[order[t]]
        return out


@jit
def _soften(values: Array, width: float) -> float:
    """Return `width · log Σ exp(values / width)`, and overwrite the values with its slopes."""
    top, mass = -math.inf, 0.0
    for k in range(len(values)):
        top = max(top, values[k])
    for k in range(len(values)):
        values[k] = 1.0 if values[k] == top else math.exp(max((values[k] - top) / width, -100.0))
        mass += values[k]
    for k in range(len(values)):
        values[k] /= mass
    return top + width * math.log(mass)


class SoftMaximum(NamedTuple):
    """`LogSumExp` on the standardised scale, or for a `scale` of 0, `Sum`.

    A call returns z (n,) with the log scale moved by τ, and its slopes in the latents and in τ. As
    z is homogeneous in the latents, the scale and the gap, Euler's theorem gives the slope in τ.
    """

    scale: float
    relative: bool
    gap: float

    @jit
    def __call__(self, F: Array, tau: float) -> tuple[Array, Array, Array]:
        (n_latents, n), sign = F.shape, math.copysign(1.0, self.scale)
        z, slopes, by_tau = np.zeros(n), np.ones(F.shape), np.zeros(n)
        if not self.scale:
            for k in range(n_latents):
                z += F[k]
            return z, slopes, by_tau
        width = abs(self.scale) * math.exp(tau)
        peaks, dips = np.empty(n_latents), np.zeros(n_latents)
        for i in range(n):
            base = F[0, i] * self.relative  # relative events count from the background
            for k in range(n_latents):
                peaks[k] = F[k, i]
            peaks[0] -= base
            z[i] = by_tau[i] = sign * (base + _soften(peaks, width))
            if self.gap < math.inf:  # for dips, subtract the mirror image of the soft maximum
                for k in range(n_latents):
                    dips[k] = -self.gap - F[k, i] if k else 0.0
                z[i] -= sign * _soften(dips, width)
                by_tau[i] = z[i] - sign * self.gap * (1 - dips[0])
            for k in range(n_latents):
                is_base = self.relative and k == 0
                slopes[k, i] = sign if is_base else sign * (peaks[k] + dips[k])
                by_tau[i] -= slopes[k, i] * F[k, i]
        return z, slopes, by_tau


class RowScores(NamedTuple):
    """A call returns the log likelihood of z, up to a constant, and its slopes (n,).

    Counts have the log rate `offset + unit · z`, and `noise` is their dispersion. A `unit` of 0
    means Gaussian noise, of which `noise` is the variance. `log_isolated` is the log density of an
    isolated event, less the same constant.
    """

    y: Array
    noise: Array
    offset: Array
    unit: float
    log_isolated: Array

    @jit
    def __call__(self, z: Array) -> tuple[float, Array]:
        y, noise, offset, unit, log_isolated = self
        total, scores = 0.0, np.empty(len(z))
        for i in range(len(z)):
            if unit:
                log_rate = offset[i] + unit * z[i]
                rate = math.exp(log_rate)
                loss = (y[i] + 1 / noise[i]) * math.log1p(noise[i] * rate) if noise[i] else rate
                term = y[i] * log_rate - loss
                scores[i] = unit * (y[i] - rate) / (1 + noise[i] * rate)
            else:
                scores[i] = (y[i] - z[i]) / noise[i]
                term = -0.5 * scores[i] * (y[i] - z[i])
            if log_isolated[i] > -math.inf:
                mixed = np.logaddexp(term, log_isolated[i])
                scores[i], term = scores[i] * math.exp(term - mixed), mixed
            total += term
        return total, scores


def _call(function: Any, *arguments: Any) -> Any:
    """Call a function. Numba cannot call a tuple, so the overload below looks up its method."""
    return function(*arguments)


@overload(_call)
def _call_compiled(function, *arguments):  # type: ignore[no-untyped-def]
    method = function.instance_class.__call__
    return lambda function, *arguments: method(function, *arguments)


class ScaleMove(NamedTuple):
    """How a change τ in the log-sum-exp's log scale moves the sites' Gaussian posterior.

    Its means move by `response τ`, and its log density by `slope τ - curvature τ² / 2`. `speed`
    multiplies the momentum of τ; 0 fixes the scale.
    """

    speed: float
    response: Array
    slope: float
    curvature: float


class System(NamedTuple):
    """The latents' posterior at fixed kernels.

    `sites` are `MovingSites`, whose values are those at τ = 0. `means` has the prior mean of their
    last latent, and the Gaussian posterior means of the others.
    """

    solves: tuple
    link: Any
    likelihood: Any
    sites: Any
    means: Array
    scale_move: ScaleMove


@register_jitable
def _log_density(
    system: System, offsets: Array, tau: float, slopes: Array, forces: Array
) -> tuple[float, float]:
    """Return the log density less that of the Gaussian approximation, and its slope in τ.

    Its slopes in the offsets are written to `slopes`, and R Rᵀ times those to `forces`.
    """
    solves, link, likelihood, (noise, values, drift, last, anchor, gain), means, scale_move = system
    (n_latents, n), F = offsets.shape, means + offsets + tau * scale_move.response
    # Condition the last latent on its sites, which depend on the others through the anchored link.
    for i in range(n):
        F[last, i] = anchor[i]
    anchored, anchored_by_latents, anchored_by_tau = _call(link, F, tau)
    residual = values[last] - gain * anchored - means[last]
    alpha = _call(solves[last], residual)
    last_misfit = offsets[last] - noise[last] * alpha
    for i in range(n):
        F[last, i] = means[last, i] + residual[i] + last_misfit[i]

    z, z_by_latents, z_by_tau = _call(link, F, tau)
    value, scores = _call(likelihood, z)
    by_tau = scale_move.slope - scale_move.curvature * tau
    value += 0.5 * (tau * (scale_move.slope + by_tau) - np.dot(alpha, residual))
    # Divide by each latent's sites. The last comes first, as the others need `by_anchored`.
    for j in range(n_latents):
        k = (last + j) % n_latents
        misfit = last_misfit if k == last else F[k] - values[k] - tau * drift[k]
        weighted = misfit / noise[k]
        value += 0.5 * np.dot(misfit, weighted)
        slope = scores * z_by_latents[k] + weighted
        if k == last:
            gamma = _call(solves[k], noise[k] * slope)
            by_anchored = gain * (gamma + alpha - scores * z_by_latents[k])
        else:
            slope += anchored_by_latents[k] * by_anchored
            by_tau += np.dot(slope, scale_move.response[k]) - np.dot(weighted, drift[k])
            gamma = _call(solves[k], noise[k] * slope)
        for i in range(n):
            slopes[k, i], forces[k, i] = slope[i], noise[k, i] * (slope[i] - gamma[i])
    return value, by_tau + np.dot(scores, z_by_tau) + np.dot(by_anchored, anchored_by_tau)


def _integrate(
    system: System, offsets: Array, velocity: Array, momentum: float, step: float, n_steps: int
) -> tuple[float, tuple]:
    """Return the energy error and the end: the offsets, the summed kicks, τ, and the whole angle.

    `velocity` is that of the offsets, and `momentum` that of τ.
    """
    slopes, forces = np.empty(offsets.shape), np.empty(offsets.shape)
    kicks, kicking = np.zeros(offsets.shape), np.zeros(offsets.shape)  # g, and its velocity
    cosine, sine, speed = math.cos(step), math.sin(step), system.scale_move.speed
    energy = tau = 0.0
    for taken in range(n_steps + 1):
        value, by_tau = _log_density(system, offsets, tau, slopes, forces)
        kick = step if 0 < taken < n_steps else step / 2
        push = kick * speed * by_tau
        energy += push * (momentum + push / 2) + (0.0 if taken else value)
        energy += kick * np.dot(slopes.ravel(), (velocity + 0.5 * kick * forces).ravel())
        if taken == n_steps or not abs(energy - value) < _BROKEN:
            break
        velocity, kicking = velocity + kick * forces, kicking + kick * slopes
        offsets, velocity = cosine * offsets + sine * velocity, cosine * velocity - sine * offsets
        kicks, kicking = cosine * kicks + sine * kicking, cosine * kicking - sine * kicks
        momentum += push
        tau += step * speed * momentum
    return energy - value if taken == n_steps else np.inf, (offsets, kicks, tau, step * n_steps)


_integrate_compiled = jit(_integrate)


def integrate(system: System, offsets: Array, *others: Any) -> tuple[float, tuple]:
    """Run `_integrate`, compiled if every part of the system is a tuple of this file."""
    parts = *system.solves, system.link, system.likelihood
    compiled = all(isinstance(part, tuple) for part in parts) and offsets.size <= _MAX_COMPILED
    return (_integrate_compiled if compiled else _integrate)(system, offsets, *others)
