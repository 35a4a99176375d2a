"""What a regressor asks of a fitted group of outputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from skgprn._model.outputs import Scale
from skgprn._predictive.mixtures import GaussianMixture, Mixture
from skgprn._quadrature.convolution import gaussian
from skgprn._runtime import Array, Caching, chunks
from skgprn._solvers import Posterior, Sites, Solver
from skgprn._solvers.contract import Means

CELLS = 2**21  # numbers in one working array
_KEPT = 2**23  # numbers in the factors that a sampled model keeps between calls


class Detail(IntEnum):
    """How much of a distribution has to be right."""

    MEAN = 0
    MOMENTS = 1
    SHAPE = 2


class Predictor(ABC):
    """Encoded rows in, the units of y out."""

    @property
    def n_latents(self) -> int:
        """The most latents that one joint covariance spans."""
        return 1

    @abstractmethod
    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        """Yield the distributions of consecutive batches of rows."""

    @abstractmethod
    def correlation(self, X: Array, noise: bool) -> Array:
        """Return each output's correlation between the rows, (n, n, p)."""

    @abstractmethod
    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        """Return joint draws (count, n, p)."""

    def moments(self, X: Array, noise: bool) -> Array:
        """Return the means and standard deviations (2, n, p)."""
        mixtures = self.mixtures(X, noise, detail=Detail.MOMENTS)
        return np.concatenate([mixture.moments() for mixture in mixtures], 1)

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return the means (n, p) and each output's covariance between the rows, (n, n, p)."""
        mean, std = self.moments(X, noise)
        return mean, self.correlation(X, noise) * std[:, None] * std

    @abstractmethod
    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        """Return the joint log density (n,) of each row's measured cells."""


class ConstantPredictor(Predictor):
    """Outputs that never changed: each is one level, as sure as its readings' errors (n, p) allow.

    Its spread is at least that of rounding, so densities stay finite.
    """

    def __init__(self, values: Array, y_err: Array | None = None) -> None:
        self.values, self.y_err = values, np.zeros((1, len(values))) if y_err is None else y_err
        rounding = 1e-12 * np.where(values == 0, 1.0, np.abs(values))
        least = np.maximum(self.y_err.min(axis=0), rounding)
        self._weights = (least / np.maximum(self.y_err, rounding)) ** 2  # precisions, at most 1
        self._least = least
        self._spread = np.maximum(least / np.sqrt(self._weights.sum(axis=0)), rounding)

    def leave_one_out(self) -> Array:
        """Return the mean and deviation (2, n) of each reading of the first output."""
        weights, errors = self._weights[:, 0], self.y_err[:, 0]
        with np.errstate(divide="ignore"):  # a single reading has no other to go by
            level = self._least[0] / np.sqrt(weights.sum() - weights) if errors.any() else 0.0
        return np.array([np.full(len(errors), self.values[0]), np.hypot(errors, level)])

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        zeros = np.zeros((1, len(X), len(self.values)))
        yield GaussianMixture(zeros, zeros + 1, Scale(self.values, self._spread, {}))

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            terms = gaussian((y - self.values) / self._spread, np.ones(y.shape), censored).log_z
        terms -= np.log(self._spread) * (1 if censored is None else censored == 0)
        return np.nansum(terms, axis=1)

    def correlation(self, X: Array, noise: bool) -> Array:
        return np.ones((len(X), len(X), len(self.values)))

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        spread = self._spread * self.y_err.all(axis=0)
        levels = self.values + spread * rng.standard_normal((count, 1, len(spread)))
        return levels.repeat(len(X), axis=1)


class Conditioned(Caching, ABC):
    """One optimum or several posterior draws of `x`, each with its sites, and their solver.

    The first states keep their factors for as long as those are small; the others at most what
    their means need.
    """

    def __init__(self, solver: Solver, states: Array) -> None:
        self.solver, self.states = solver, states

    def __getstate__(self) -> dict[str, Any]:
        """An optimum takes along what its means need, so that loading it factors nothing."""
        return super().__getstate__() | ({"_means": self._means} if len(self.states) == 1 else {})

    @cached_property
    def _posteriors(self) -> dict[int, Posterior]:
        return {}

    @cached_property
    def _means(self) -> dict[int, Means | None]:
        return {}

    @abstractmethod
    def sites(self, state: int) -> Sites:
        """Return the sites of one state."""

    def posterior(self, state: int) -> Posterior:
        if state in self._posteriors:
            return self._posteriors[state]
        posterior = self.solver.posterior(self.states[state], self.sites(state))
        if state * self.solver.footprint < _KEPT:
            self._posteriors[state] = posterior
        self._means[state] = posterior.for_means()
        return posterior

    def latent_means(self, state: int, X: Array) -> Array:
        """Return one state's means (K, n)."""
        return (self._means.get(state) or self.posterior(state)).means(X)[0].T

    def latent_batches(
        self, X: Array, cells_per_row: int, spread: bool = True
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows with the latents' means (K, S, n) and covariances (K, K, S, n).

        Each state is factored once for many batches. Without `spread` the covariances are zero.
        """
        n_states, n_latents = len(self.states), len(self.solver.latents)
        for outer in chunks(len(X), min(4 * CELLS // (n_states * n_latents**2 or 1), 2**18)):
            means = np.empty((n_latents, n_states, len(X[outer])))
            covariances = np.zeros((n_latents, *means.shape))
            for state in range(n_states):
                if spread:
                    mean, covariance = self.posterior(state).marginals(X[outer])
                    means[:, state], covariances[:, :, state] = mean[0].T, covariance.T
                else:
                    means[:, state] = self.latent_means(state, X[outer])
            for inner in chunks(means.shape[2], CELLS // cells_per_row):
                rows = slice(outer.start + inner.start, outer.start + inner.stop)
                yield rows, means[..., inner], covariances[..., inner]

    def latent_draws(self, state: int, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return joint draws (count, n, K) from one state."""
        x, sites = self.states[state], self.sites(state)
        return self.solver.draws(x, sites, self.posterior(state), X, count, rng)


def draw_sources(
    weights: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Share `count` draws among weighted states; yield each state with its draws' indices."""
    levels = (rng.permutation(count) + rng.random()) / count  # systematic resampling
    source = np.searchsorted(weights.cumsum()[:-1] / weights.sum(), levels)
    return ((state, np.flatnonzero(source == state)) for state in np.unique(source))


def mixed_correlation(parts: Iterable[tuple[Array, Array, Array]], weights: Array) -> Array:
    """Return a mixture's correlation, from its parts' means, deviations and correlations."""
    total, means, unit = np.zeros(()), [], None
    for weight, (mean, deviation, correlation) in zip(weights, parts, strict=True):
        unit = deviation + 1e-300 if unit is None else unit  # squares of y's units may overflow
        ratio = deviation / unit
        total = total + weight * correlation * ratio[..., None] * ratio[..., None, :]
        means.append(mean / unit)
    apart = np.stack(means, axis=-1)
    apart = (apart - apart @ weights[:, None]) * np.sqrt(weights)
    return as_correlation(total + apart @ apart.mT)


def as_correlation(covariance: Array) -> Array:
    """Normalise matrices on the last two axes."""
    deviation = np.sqrt(np.maximum(np.einsum("...ii->...i", covariance), 1e-300))
    correlation = (covariance / deviation[..., None] / deviation[..., None, :]).clip(-1, 1)
    np.einsum("...ii->...i", correlation)[...] = 1.0
    return correlation


def fixed_normals(count: int, groups: int, size: int) -> Array:
    """Return antithetic draws (groups, size, count), exactly white within each group."""
    half = np.random.default_rng(0).standard_normal((groups, count // 2, size))
    if groups * size <= count // 2:
        joint = np.linalg.qr(half.transpose(1, 0, 2).reshape(count // 2, -1))[0]
        half = joint.reshape(-1, groups, size).transpose(1, 0, 2) * np.sqrt(count // 2)
    elif size <= count // 2:
        half = np.linalg.qr(half)[0] * np.sqrt(count // 2)
    return np.concatenate([half, -half], axis=1).mT
