"""One row of the log-sum-exp model: a measurement or a count around `η log Σ exp(F / η)`.

The components F are in standardised units of y, or of the log rate, so η only sets how softly
one takes over from another. Dips are peaks of the negated y.
"""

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
def soft_maximum(F: Array, eta: float) -> tuple[Array, Array]:
    """Return `η log Σ exp(F / η)` for each row of F (n, K), and each component's share."""
    total, shares = np.empty(len(F)), np.empty(F.shape)
    for i in range(len(F)):
        top, mass = F[i, 0], 0.0
        for k in range(1, F.shape[1]):
            top = max(top, F[i, k])
        for k in range(F.shape[1]):
            shares[i, k] = 1.0 if F[i, k] == top else np.exp((F[i, k] - top) / eta)
            mass += shares[i, k]
        for k in range(F.shape[1]):
            shares[i, k] /= mass
        total[i] = top + eta * np.log(mass)
    return total, shares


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

    def dispersion(self, x: Array) -> Array:
        return np.exp(2 * x[..., self.spread]) + _FLOOR

    def information(self, z: Array, x: Array) -> Array:
        return 1 / (self.variances + self.dispersion(x))

    def total(self, z: Array, x: Array, grad: Array) -> tuple[float, Array]:
        precision, residual = self.information(z, x), self.y - z
        slope = precision * residual
        grad[self.spread] += np.exp(2 * x[self.spread]) * (slope @ slope - precision.sum())
        return 0.5 * (np.log(precision).sum() - slope @ residual), slope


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
