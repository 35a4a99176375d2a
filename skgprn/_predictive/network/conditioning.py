"""Condition a network's nodes, row by row, on the cells that were measured there.

This is the Kalman update of f plus node noise by `y = W (f + node noise) + output noise`, in each
component of a mixture. The components' weights take on the cells' density. Arrays end in (S, n).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from skgprn._inference.network_noise import cell_likelihood
from skgprn._linalg import invert_lanes
from skgprn._model.base import Observation
from skgprn._model.network.rows import apply, diagonal_matrix, dot, observe, times, transposed
from skgprn._predictive.base import Detail
from skgprn._predictive.mixtures import GaussianMixture
from skgprn._runtime import Array, log_sum_exp
from skgprn.likelihoods import Values

_JITTER = 1e-12  # on the nodes' covariance, whose scale is 1


class Conditional(NamedTuple):
    """The nodes' change of mean, covariance and prior precision, and the cells' density."""

    shift: Array
    covariance: Array
    prior: Array
    log_density: Array


class NodeMixture(NamedTuple):
    """Gaussian nodes in each component."""

    W: Array
    signal: Array  # the mean of f
    signal_spread: Array
    total: Array  # the mean of f plus the node noise
    total_spread: Array
    observed: Observation
    private: Array  # the mean and variance (2, p, 1, n) of the separate private GPs
    errors: dict[int, Values]
    log_weights: Array  # before normalising

    def log_mass(self, log_density: Array | float = 0.0) -> Array:
        """Return the log of the total weight (n,), with each component's times a density."""
        return log_sum_exp(self.log_weights + log_density)

    def update(self, y: Array, censored: Array | None = None) -> Conditional:
        """Condition nodes plus noise on the cells y (n, p).

        Those that are censored or may be errors follow one by one, by matching moments.
        """
        W, observed = self.W, self.observed
        sides = np.zeros(y.shape) if censored is None else censored
        late = sorted({*self.errors, *np.flatnonzero(sides.any(axis=0)).tolist()})
        z, slope = (part.transpose(2, 0, 1) for part in observed.scale.forward(y))
        seen, noise = np.isfinite(z), observed.output_noise + self.private[1] + 1e-300
        residual = np.where(
            seen, z - observed.offsets - self.private[0] - apply(W, self.total), 0.0
        )
        precision = seen / noise
        precision[late] = 0.0
        prior, log_det = invert_lanes(
            self.total_spread + _JITTER * np.eye(W.shape[1])[:, :, None, None]
        )
        shift, covariance, _, log_density = observe(W, residual, precision, prior, log_det)
        for j in late:
            cross = apply(covariance, W[j])
            miss, variance = np.broadcast_arrays(
                residual[j] - dot(W[j], shift), dot(W[j], cross) + noise[j]
            )
            tilted = cell_likelihood(self.errors.get(j), miss, variance, sides[:, j])
            log_z, by_mean, curvature = (part * seen[j] for part in tilted)
            shift, log_density = shift + cross * by_mean, log_density + log_z
            covariance = covariance + cross * cross[:, None] * curvature
        slope = np.where((np.isnan(y) | (sides != 0)).T[:, None], 1.0, slope)
        with np.errstate(divide="ignore"):  # a value outside the warp's domain has density zero
            return Conditional(shift, covariance, prior, log_density + np.log(slope).sum(axis=0))

    def given(self, new: Array, counted: Array, sites: Array) -> "NodeMixture":
        """Condition on cells. The fit has `counted` some, which tell only about the node noise.

        `sites` takes the place of `private` for those.
        """
        nodes, spread, covary = self, self.signal_spread, self.signal_spread
        if not np.isnan(counted).all():
            node_noise = diagonal_matrix(self.observed.node_noise)
            old = self._replace(total_spread=node_noise, private=sites, errors={}).update(counted)
            carry = times(old.covariance, old.prior)
            covary = times(carry, spread)
            nodes = self._replace(
                total=self.signal + old.shift,
                total_spread=times(covary, transposed(carry)) + old.covariance,
            )
        seen = nodes.update(new)
        gain = transposed(times(seen.prior, covary))
        learned = times(times(gain, nodes.total_spread - seen.covariance), transposed(gain))
        return self._replace(
            signal=self.signal + apply(gain, seen.shift),
            signal_spread=spread - learned,
            total=nodes.total + seen.shift,
            total_spread=seen.covariance,
            log_weights=self.log_weights + seen.log_density,
        )

    def mixture(self, noise: bool, detail: Detail) -> GaussianMixture:
        mean, spread = (self.total, self.total_spread) if noise else self[1:3]
        variance = np.einsum("pq...,pq...->p...", times(self.W, spread), self.W)
        variance = np.maximum(variance, 0) + (noise * self.observed.output_noise + self.private[1])
        mean = self.observed.offsets + self.private[0] + apply(self.W, mean)
        if noise and detail < Detail.SHAPE:
            variance = variance + error_variances(self.errors, self.W, self.observed)
        parts = [mean, variance, softmax(self.log_weights, axis=0)]
        mean, variance, weights = (a.transpose(1, 2, 0) for a in np.broadcast_arrays(*parts))
        scale = self.observed.scale
        if noise and self.errors and detail == Detail.SHAPE:
            rates, scales = error_values(self.errors, len(self.W))
            pairs = (
                (mean, mean),
                (variance, variance + scales**2),
                (weights * (1 - rates), weights * rates),
            )
            mean, variance, weights = (np.stack(a, 1).reshape(-1, *mean.shape[1:]) for a in pairs)
            scale = scale.repeated(2)
        return GaussianMixture(mean, variance, scale, weights)


def error_values(errors: dict[int, Values], p: int) -> Array:
    """Return each output's rate and scale of recording errors, (2, p)."""
    values = np.zeros((2, p))
    for j, own in errors.items():
        values[:, j] = own["error_rate"], own["error_scale"]
    return values


def error_variances(errors: dict[int, Values], W: Array, observed: Observation) -> Array:
    """Return what errors add to the variances (p, S, n), each as ten deviations at most."""
    if not errors:
        return np.zeros((len(W), 1, 1))
    noise = apply(W**2, observed.node_noise) + observed.output_noise
    rates, scales = error_values(errors, len(W))[:, :, None, None]
    return rates * np.minimum(scales**2, 100 * noise)
