"""One row of the log-sum-exp model: a measurement or a count around `η log Σ exp(F / η)`.

The components F are in standardised units of y, or of the log rate, so η only sets how softly
one takes over from another. Dips are peaks of the negated y.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln

from skgprn._jit import jit
from skgprn._runtime import Array

_FLOOR = 1e-8  # the least noise variance, as a share of the output's


@jit
def _below_top(F: Array, eta: float) -> tuple[Array, Array]:
    """Return each row's maximum, and how far its components are below that, in units of η."""
    top, depths = F[:, 0].copy(), np.empty_like(F)
    for k in range(1, F.shape[1]):
        for i in range(len(F)):
            top[i] = max(top[i], F[i, k])
    for k in range(F.shape[1]):
        for i in range(len(F)):
            depths[i, k] = max((F[i, k] - top[i]) / eta, -300.0)
    return top, depths


@jit
def _normalise(shares: Array) -> Array:
    """Divide each row by its sum, which is returned."""
    mass = shares[:, 0].copy()
    for k in range(1, shares.shape[1]):
        for i in range(len(mass)):
            mass[i] += shares[i, k]
    inverse = 1 / mass
    for k in range(shares.shape[1]):
        for i in range(len(mass)):
            shares[i, k] *= inverse[i]
    return mass


def soft_maximum(F: Array, eta: float) -> tuple[Array, Array]:
    """Return `η log Σ exp(F / η)` for each row of F (n, K), and each component's share."""
    top, shares = _below_top(F, eta)
    return top + eta * np.log(_normalise(np.exp(shares, out=shares))), shares


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """The density of y given the combined value z. `spread` is a position in `x`, or None."""

    y: Array
    spread: int | None

    @abstractmethod
    def total(self, z: Array, x: Array, grad: Array) -> tuple[float, Array]:
        """Return the log likelihood up to a constant and its gradient in z; add that in `x`."""

    @abstractmethod
    def dispersion(self, x: Array) -> Any:
        """Return the noise variance or the size for `x` (..., len(x)); None for Poisson counts."""

    @abstractmethod
    def information(self, z: Array, x: Array) -> Array:
        """Return each row's Fisher information about z."""


@dataclass(frozen=True, eq=False)
class Measurements(Likelihood):
    """Gaussian noise of log deviation `x[spread]`, on top of the known variances."""

    variances: Array

    @cached_property
    def _distinct(self) -> tuple[Array, Array, Array]:
        known, index, tally = np.unique(self.variances, return_inverse=True, return_counts=True)
        return known, index, tally.astype(float)

    def dispersion(self, x: Array) -> Array:
        return np.exp(2 * x[..., self.spread]) + _FLOOR

    def information(self, z: Array, x: Array) -> Array:
        return 1 / (self.variances + self.dispersion(x))

    def total(self, z: Array, x: Array, grad: Array) -> tuple[float, Array]:
        noise, (known, index, tally) = math.exp(2 * x[self.spread]), self._distinct
        precision, residual = 1 / (known + (noise + _FLOOR)), self.y - z
        slope = residual * (precision if len(known) == 1 else precision[index])
        grad[self.spread] += noise * (slope.dot(slope) - precision.dot(tally))
        return 0.5 * (np.log(precision).dot(tally) - slope.dot(residual)), slope


@dataclass(frozen=True, eq=False)
class Counts(Likelihood):
    """Counts of mean `exp(z + log_exposure)`; negative binomial of log size `x[spread]`."""

    log_exposure: Array

    def dispersion(self, x: Array) -> Array | None:
        return None if self.spread is None else np.exp(x[..., self.spread])

    @cached_property
    def _tally(self) -> tuple[Array, Array]:
        return np.unique(self.y, return_counts=True)

    def information(self, z: Array, x: Array) -> Array:
        rate, size = np.exp(z + self.log_exposure), self.dispersion(x)
        return rate if size is None else rate * size / (rate + size)

    def total(self, z: Array, x: Array, grad: Array) -> tuple[float, Array]:
        rate, size = np.exp(z + self.log_exposure), self.dispersion(x)
        if size is None:
            return self.y @ z - rate.sum(), self.y - rate
        # Special functions are costly, so they are taken once for each distinct count.
        (counts, tally), inflation = self._tally, np.log1p(rate / size)
        slope = (self.y - rate) / (1 + rate / size)
        by_size = tally @ (digamma(counts + size) - digamma(size)) - inflation.sum()
        grad[self.spread] += size * by_size - slope.sum()
        normaliser = tally @ (gammaln(counts + size) - gammaln(size) - counts * np.log(size))
        return normaliser + self.y @ z - (self.y + size) @ inflation, slope
