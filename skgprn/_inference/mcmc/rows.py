"""The log likelihood of a latent model's rows, given the latents F (n, K), and its gradient.

The built-in links and likelihoods are jitted. Any other is differenced, which costs the sampler no
exactness: only the values enter its Metropolis test.
"""

import math

import numpy as np

from skgprn._jit import jit
from skgprn._model.latent import LatentModel
from skgprn._runtime import Array
from skgprn.likelihoods import Gaussian, NegativeBinomial, Poisson
from skgprn.links import LogSumExp, Sum

NUDGE = 1e-6  # of a standardised value: the root of the rounding error in a sum over rows


@jit
def _soft_maxima(F: Array, scale: float, relative: bool, z: Array, slopes: Array) -> None:
    """Write the value and slopes of `LogSumExp`, or for a scale of 0, of `Sum`."""
    (n, n_latents), sign = F.shape, math.copysign(1.0, scale)
    for i in range(n):
        base, total = F[i, 0] * relative, 0.0
        top = F[i, 0] - base
        for k in range(n_latents):
            slopes[i, k], total = 1.0, total + F[i, k]
            top = max(top, F[i, k]) if k else top
        if scale:
            mass = 0.0
            for k in range(n_latents):
                depth = F[i, k] - (0.0 if k else base) - top
                if depth < 0:
                    slopes[i, k] = math.exp(max(depth / abs(scale), -100.0))
                mass += slopes[i, k]
            total = sign * (base + top) + scale * math.log(mass)
            for k in range(n_latents):
                slopes[i, k] *= sign / mass
            if relative:
                slopes[i, 0] = sign
        z[i] = total


@jit
def _built_in(
    F: Array, scale: float, relative: bool, y: Array, known: Array, unit: float, dispersion: float
) -> tuple[float, Array]:
    """`known` is a measurement's precision, where `unit` is 0; else a count's log rate at z = 0."""
    z, slopes, total = np.empty(len(F)), np.empty(F.shape), 0.0
    _soft_maxima(F, scale, relative, z, slopes)
    for i in range(len(F)):
        if unit:
            log_rate = known[i] + unit * z[i]
            rate = math.exp(log_rate)
            loss = (y[i] + 1 / dispersion) * math.log1p(dispersion * rate) if dispersion else rate
            total += y[i] * log_rate - loss
            score = unit * (y[i] - rate) / (1 + dispersion * rate)
        else:
            score = (y[i] - z[i]) * known[i]
            total -= 0.5 * score * (y[i] - z[i])
        for k in range(F.shape[1]):
            slopes[i, k] *= score
    return total, slopes


class Rows:
    """The rows at one `x`. A call gives the log likelihood, up to a constant, and its slopes."""

    def __init__(self, model: LatentModel, x: Array) -> None:
        self.model, self.theta, self.values = model, x[model.link_slots], model.values(x)
        link, likelihood, outputs = model.link, model.likelihood, model.outputs
        self.y, self.constant = outputs.y, 0.0
        if model.additive:
            self.y, self.errors, self.constant = outputs.standardise(x)[:3]
        else:
            self.offset = outputs.centre[0] + model.log_exposure(model.X)
        self.built_in: tuple | None = None
        if outputs.censored is None and type(link) in (Sum, LogSumExp):
            scale = link._sign * math.exp(self.theta[0]) if isinstance(link, LogSumExp) else 0.0
            y, relative = self.y[:, 0].copy(), bool(getattr(link, "relative", False))
            if type(likelihood) is Gaussian:
                precision = 1 / (self.errors[:, 0] + self.values["noise"] ** 2)
                self.constant += 0.5 * np.log(precision).sum()
                self.built_in = scale, relative, y, precision, 0.0, 0.0
            elif type(likelihood) is Poisson or type(likelihood) is NegativeBinomial:
                self.constant = likelihood._log_constant(y, self.values).sum() if self.values else 0
                dispersion = float(likelihood._dispersion(self.values))
                self.built_in = scale, relative, y, self.offset[:, 0], outputs.unit[0], dispersion

    def __call__(self, F: Array) -> tuple[float, Array]:
        if self.built_in:
            value, slopes = _built_in(F, *self.built_in)
            return value + self.constant, slopes
        try:
            z, slopes = self.linked(F)
            value, score, _ = self.around(z, NUDGE)
        except ValueError:  # NaN from a user's function, far from all that EP has tried
            return np.nan, F
        return value.sum() + self.constant, slopes * score[:, None]

    def linked(self, F: Array) -> tuple[Array, Array]:
        """Return the link's value (n,) and slopes (n, K)."""
        n_latents = F.shape[1]
        nudged = F.T[:, None] + NUDGE * np.eye(n_latents, n_latents + 1, 1)[:, :, None]
        z = self.model.link._standardised(np.ascontiguousarray(nudged), self.theta)
        return z[0], np.ascontiguousarray((z[1:] - z[0]).T) / NUDGE

    def around(self, z: Array, step: float) -> tuple[Array, Array, Array]:
        """Return each row's log likelihood, and its first two derivatives in z."""
        model, side = self.model, self.model.outputs.censored
        if model.additive:
            exact = model.convolve(model.X, self.y, side, z[:, None], self.errors, self.values)
            return exact.log_z[:, 0], exact.slope[:, 0], exact.curvature[:, 0]
        f = self.offset + model.outputs.unit[0] * (z[:, None] + [-step, 0.0, step])
        values = model.likelihood._log_density(self.y, f, self.values)
        if side is not None and (rows := side[:, 0] != 0).any():
            values[rows] = model.likelihood._log_tail(
                self.y[rows], f[rows], side[rows], self.values
            )
        below, at, above = values.T
        return at, (above - below) / (2 * step), (above - 2 * at + below) / step**2
