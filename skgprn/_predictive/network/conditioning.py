"""Condition a network's nodes, row by row, on the cells that were measured there.

This is the Kalman update of f plus node noise by `z = W (f + node noise) + output noise`, in each
component of a mixture. Each component's weight is multiplied by its density for the cells. The last
two axes of the arrays are (S, n): components and rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from skgprn._arrays import TINY, Array, log_sum_exp
from skgprn._linalg import invert_lanes
from skgprn._model.base import Observation
from skgprn._model.network.observers import Observer
from skgprn._model.network.rows import apply, diagonal_matrix, dot, observe, times, transposed
from skgprn._predictive.mixtures import GaussianMixture

_JITTER = 1e-12  # on the nodes' covariance, whose scale is 1


class Conditional(NamedTuple):
    """The result of a Kalman update of the nodes.

    `shift` is the change of their mean, `covariance` their posterior covariance, and `prior` their
    prior precision. `log_density` is that of the cells.
    """

    shift: Array
    covariance: Array
    prior: Array
    log_density: Array


class PerOutput(NamedTuple):
    """What each output adds to `W f` by itself: a mean and two variances, (p, 1, n).

    `mean` is that of any separate private GP. `signal` is its variance, plus that from the weights'
    uncertainty times f. `noise` is that from the weights' uncertainty times the node noise.
    """

    mean: Array
    signal: Array
    noise: Array


class NodeMixture(NamedTuple):
    """The nodes at n rows, as a mixture of S Gaussians. Each `_spread` is a covariance."""

    W: Array
    signal: Array  # the mean of f
    signal_spread: Array
    total: Array  # the mean of f plus the node noise
    total_spread: Array
    observed: Observation
    own: PerOutput
    observers: dict[int, Observer]
    log_weights: Array  # before normalising

    def log_mass(self, log_density: Array | float = 0.0) -> Array:
        """Return the log of the total weight (n,), with each component's times a density."""
        return log_sum_exp(self.log_weights + log_density)

    def update(self, y: Array, censored: Array | None = None, exact: bool = False) -> Conditional:
        """Condition nodes plus noise on the cells y (n, p).

        Gaussian measurements enter together. The other cells (counts, censored or rounded values)
        follow one by one, by assumed density filtering. With `exact`, all are taken as Gaussian.
        """
        W, observed, scale = self.W, self.observed, self.observed.scale
        sides = np.zeros(y.shape) if censored is None else censored
        inexact = {*self.observers, *scale.supports, *np.flatnonzero(sides.any(axis=0)).tolist()}
        z, slope = (part.transpose(2, 0, 1) for part in scale.forward(y))
        noise = observed.output_noise + self.own.signal + self.own.noise + TINY
        mean, measured = observed.offsets + self.own.mean + apply(W, self.total), ~np.isnan(y.T)
        measured[[] if exact else list(inexact)] = False
        seen = measured[:, None] & np.isfinite(z)
        jitter = _JITTER * np.eye(W.shape[1])[:, :, None, None]
        prior, log_det = invert_lanes(self.total_spread + jitter)
        residual = np.where(seen, z - mean, 0.0)
        shift, covariance, _, log_density = observe(W, residual, seen / noise, prior, log_det)
        for j in () if exact else sorted(inexact):
            if not (rows := ~np.isnan(y[:, j])).any():
                continue
            cross, observer = apply(covariance, W[j]), self.observers.get(j, Observer())
            cavity = np.broadcast_arrays(mean[j] + dot(W[j], shift), dot(W[j], cross) + noise[j])
            cells = y[rows, j], sides[rows, j], cavity[0][:, rows], cavity[1][:, rows]
            tilted = np.zeros((3, *cavity[0].shape))
            with np.errstate(over="ignore", invalid="ignore"):  # derivatives overflow far out
                tilted[:, :, rows] = observer.convolve(scale.of_output(j), *cells)
            shift, log_density = shift + cross * tilted[1], log_density + tilted[0]
            covariance = covariance + cross * cross[:, None] * tilted[2]
        with np.errstate(divide="ignore"):  # a value outside the warp's domain has density zero
            log_slopes = np.log(np.where(measured[:, None], slope, 1.0))
        return Conditional(shift, covariance, prior, log_density + log_slopes.sum(axis=0))

    def given(self, new: Array, counted: Array, sites: PerOutput) -> "NodeMixture":
        """Condition on the `new` cells, and on the `counted` ones, which were training data.

        The posterior of f already includes the counted cells, so they only update the node noise.
        They enter through their `sites`, as they did in the fit.
        """
        nodes, cross = self, self.signal_spread  # the covariance of f plus its noise with f
        if not np.isnan(counted).all():
            node_noise = diagonal_matrix(self.observed.node_noise)
            old = self._replace(total_spread=node_noise, own=sites).update(counted, exact=True)
            carry = times(old.covariance, old.prior)  # how f moves f plus its noise, given those
            cross = times(carry, cross)
            nodes = self._replace(
                total=self.signal + old.shift,
                total_spread=times(cross, transposed(carry)) + old.covariance,
            )
        seen = nodes.update(new)
        gain = transposed(times(seen.prior, cross))
        learned = times(times(gain, nodes.total_spread - seen.covariance), transposed(gain))
        return self._replace(
            signal=self.signal + apply(gain, seen.shift),
            signal_spread=self.signal_spread - learned,
            total=nodes.total + seen.shift,
            total_spread=seen.covariance,
            log_weights=self.log_weights + seen.log_density,
        )

    def values(self, noise: bool) -> GaussianMixture:
        """Return the distribution of the outputs' Gaussian values z."""
        mean, spread, own = self.signal, self.signal_spread, self.own.signal
        if noise:
            mean, spread = self.total, self.total_spread
            own = own + self.own.noise + self.observed.output_noise
        variance = own + np.einsum("pq...,pq...->p...", times(self.W, spread), self.W).clip(0)
        mean = self.observed.offsets + self.own.mean + apply(self.W, mean)
        mean, variance = (part.transpose(1, 2, 0) for part in np.broadcast_arrays(mean, variance))
        weights = softmax(self.log_weights, axis=0)[:, :, None]
        return GaussianMixture(weights, mean, variance, self.observed.scale)
