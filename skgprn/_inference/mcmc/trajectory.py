"""The trajectory of the latents at fixed hyperparameters, compiled where its parts allow.

Under Gaussian sites of noise N, with `C = K + N`, a latent is its posterior mean plus an offset
`R u`, where u is white noise. The integrator is the split HMC of `hmc`, written for the offsets
instead of u. A step then needs only `R Rᵀ = N - N C⁻¹ N`, which is one solve. The momentum updates
("kicks") are summed into g, and u is moved by `Rᵀ g` once, at the end.

The solves, the link and the likelihood are callables. Where all are the tuples of this file, Numba
compiles the whole trajectory; with any other, the same code runs in NumPy. Arrays are (K, n).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload, register_jitable

from skgprn._jit import jit
from skgprn._runtime import Array

_MAX_COMPILED = 50_000  # rows times latents; beyond, nothing is gained and Ctrl-C would be slow
_BROKEN = 1e6  # an energy error from which no trajectory comes back


@jit
def _solve(inverse: "Inverse", vector: Array) -> Array:
    order, T, gap, H, gains, inverses, corrections = inverse
    s, out = gains.shape[1], np.dot(np.dot(corrections, vector), corrections)
    state, moved, innovations = np.zeros(s), np.zeros(s), np.empty(len(vector))
    for t in range(len(order)):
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
    for t in range(len(order) - 1, -1, -1):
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


class Inverse(NamedTuple):
    """C⁻¹ as a Kalman smoother over the rows in `order`, less `correctionsᵀ corrections`."""

    order: Array
    T: Array
    gap: Array
    H: Array
    gains: Array
    inverses: Array
    corrections: Array

    def __call__(self, vector: Array) -> Array:
        return _solve(self, vector)


@jit
def _soft_maximum(link: "SoftMaximum", F: Array) -> tuple[Array, Array]:
    scale, relative, gap = link
    (n_latents, n), sign = F.shape, math.copysign(1.0, scale)
    z, slopes, dips = np.zeros(n), np.ones(F.shape), np.empty(n_latents)
    for i in range(n):
        base = F[0, i] * relative
        top = F[0, i] - base
        for k in range(n_latents):
            z[i] += F[k, i]
            top = max(top, F[k, i]) if k else top
        if scale:
            mass = 0.0
            for k in range(n_latents):
                depth = F[k, i] - (0.0 if k else base) - top
                if depth < 0:
                    slopes[k, i] = math.exp(max(depth / abs(scale), -100.0))
                mass += slopes[k, i]
            z[i] = sign * (base + top) + scale * math.log(mass)
            for k in range(n_latents):
                slopes[k, i] *= sign / mass
            if relative:
                slopes[0, i] = sign
            if gap < math.inf:  # for dips, subtract the mirror image of the soft maximum
                top = max(0.0, -gap - F[1:, i].min())
                mass = math.exp(max(-top / abs(scale), -100.0))
                for k in range(1, n_latents):
                    dips[k] = math.exp(max((-gap - F[k, i] - top) / abs(scale), -100.0))
                    mass += dips[k]
                z[i] -= sign * top + scale * math.log(mass)
                for k in range(1, n_latents):
                    slopes[k, i] += sign * dips[k] / mass
    return z, slopes


class SoftMaximum(NamedTuple):
    """The value (n,) and slopes of `LogSumExp`, or for a scale of 0, of `Sum`."""

    scale: float
    relative: bool
    gap: float = math.inf

    def __call__(self, F: Array) -> tuple[Array, Array]:
        return _soft_maximum(self, F)


@jit
def _row_scores(likelihood: "RowScores", z: Array) -> tuple[float, Array]:
    y, known, unit, dispersion, floor = likelihood
    total, scores = 0.0, np.empty(len(z))
    for i in range(len(z)):
        if unit:
            log_rate = known[i] + unit * z[i]
            rate = math.exp(log_rate)
            loss = (y[i] + 1 / dispersion) * math.log1p(dispersion * rate) if dispersion else rate
            term = y[i] * log_rate - loss
            scores[i] = unit * (y[i] - rate) / (1 + dispersion * rate)
        else:
            scores[i] = (y[i] - z[i]) * known[i]
            term = -0.5 * scores[i] * (y[i] - z[i])
        if floor[i] > -math.inf:
            mixed = np.logaddexp(term, floor[i])
            scores[i], term = scores[i] * math.exp(term - mixed), mixed
        total += term
    return total, scores


class RowScores(NamedTuple):
    """The log likelihood of z, up to a constant, and its slopes (n,).

    For Gaussian noise, `unit` is 0 and `known` is each row's precision. For counts, the log rate is
    `known + unit · z`. `floor` is the log density of an isolated event, less the same constant.
    """

    y: Array
    known: Array
    unit: float
    dispersion: float
    floor: Array

    def __call__(self, z: Array) -> tuple[float, Array]:
        return _row_scores(self, z)


def _call(function: Any, argument: Array) -> Any:
    return function(argument)


@overload(_call)
def _call_compiled(function, argument):  # type: ignore[no-untyped-def]
    method = register_jitable(function.instance_class.__call__)
    return lambda function, argument: method(function, argument)


class ScaleMove(NamedTuple):
    """How an inner trajectory changes the log-sum-exp's log scale, by τ.

    `speed` multiplies the momentum of τ; 0 fixes the scale. The sites' values move by `drift τ`,
    the Gaussian means by `response τ`, and the Gaussian log density by
    `slope τ - curvature τ² / 2`.
    """

    speed: float
    drift: Array
    response: Array
    slope: float
    curvature: float


class System(NamedTuple):
    """The latents' posterior at fixed kernels.

    The sites of latent `last` are `values - gain · z`, where z is the link's value with that latent
    set to `anchor`. `means` has its prior mean, and the other latents' Gaussian posterior means.
    """

    solves: tuple
    link: Any
    likelihood: Any
    noise: Array
    values: Array
    means: Array
    last: int
    anchor: Array
    gain: Array
    scale_move: ScaleMove


def _rescaled(link: Any, tau: float) -> tuple[Any, float]:
    """Return the link with its log scale moved by τ, and its gap."""
    if not isinstance(link, SoftMaximum):
        return link, math.inf
    return link._replace(scale=link.scale * math.exp(tau)), link.gap


@overload(_rescaled)
def _rescaled_compiled(link, tau):  # type: ignore[no-untyped-def]
    return lambda link, tau: (SoftMaximum(link[0] * math.exp(tau), link[1], link[2]), link[2])


@register_jitable
def _linked(link: Any, F: Array, tau: float) -> tuple[Array, Array, Array]:
    """Return z and its slopes in F and τ.

    A soft maximum is homogeneous in its latents and its scale, so Euler's theorem gives the slope
    in τ from those in F.
    """
    moved, gap = _rescaled(link, tau)
    z, shares = _call(moved, F)
    by_tau = z.copy()
    for k in range(len(F)):
        for i in range(len(z)):
            in_dip = k > 0 and F[k, i] < -gap / 2  # there the latent counts from the gap's far side
            by_tau[i] -= shares[k, i] * (F[k, i] + gap if in_dip else F[k, i])
    return z, shares, by_tau


@register_jitable
def _log_density(
    system: System, offsets: Array, tau: float, slopes: Array, forces: Array
) -> tuple[float, float]:
    """Return the log density less that of the Gaussian approximation, and its slope in τ.

    Its slopes in the offsets are written to `slopes`, and R Rᵀ times those to `forces`.
    """
    solves, link, likelihood, noise, values, means, last, anchor, gain, scale_move = system
    (n_latents, n), F = offsets.shape, means + offsets + tau * scale_move.response
    for i in range(n):
        F[last, i] = anchor[i]
    anchored, by_anchored, anchored_by_tau = _linked(link, F, tau)
    residual = values[last] - gain * anchored - means[last]
    alpha = _call(solves[last], residual)
    for i in range(n):
        slopes[last, i] = offsets[last, i] - noise[last, i] * alpha[i]  # the misfit, for now
        F[last, i] = means[last, i] + residual[i] + slopes[last, i]
    z, shares, z_by_tau = _linked(link, F, tau)
    value, scores = _call(likelihood, z)
    by_tau = scale_move.slope - scale_move.curvature * tau
    value += 0.5 * (tau * (scale_move.slope + by_tau) - np.dot(alpha, residual))
    for j in range(n_latents):
        k = (last + j) % n_latents
        misfit = F[k] - values[k] - tau * scale_move.drift[k] if j else slopes[k]
        weighted = misfit / noise[k]
        value += 0.5 * np.dot(misfit, weighted)
        slope = scores * shares[k] + weighted
        if j:
            slope -= by_anchored[k] * alpha
            by_tau += np.dot(slope, scale_move.response[k]) - np.dot(weighted, scale_move.drift[k])
        gamma = _call(solves[k], noise[k] * slope)
        if not j:  # from here on, minus the slope in the anchored link
            alpha = gain * (scores * shares[k] - gamma - alpha)
        for i in range(n):
            slopes[k, i], forces[k, i] = slope[i], noise[k, i] * (slope[i] - gamma[i])
    return value, by_tau + np.dot(scores, z_by_tau) - np.dot(alpha, anchored_by_tau)


def _integrate(
    system: System, offsets: Array, velocity: Array, momentum: float, step: float, n_steps: int
) -> tuple[float, Array, Array, float]:
    """Return the energy error, and the offsets, summed kicks and τ at the end."""
    slopes, forces = np.empty(offsets.shape), np.empty(offsets.shape)
    kicks, kicking = np.zeros(offsets.shape), np.zeros(offsets.shape)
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
    return energy - value if taken == n_steps else np.inf, offsets, kicks, tau


_integrate_compiled = jit(_integrate)


def integrate(system: System, offsets: Array, *path: Any) -> tuple[float, Array, Array, float]:
    parts = *system.solves, system.link, system.likelihood
    compiled = all(isinstance(part, tuple) for part in parts) and offsets.size <= _MAX_COMPILED
    return (_integrate_compiled if compiled else _integrate)(system, offsets, *path)
