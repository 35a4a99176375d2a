"""What a regressor asks of a fitted group of outputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from skgprn._predictive.mixtures import Mixture
from skgprn._runtime import Array, Caching, chunks
from skgprn._solvers import Posterior, Sites, Solver
from skgprn._solvers.contract import Means

CELLS = 2**21  # the most numbers in one temporary array
_KEPT = 2**23  # the most numbers in the factorisations that a model caches between calls
_MAX_ROWS = 2**18  # the most new rows that are predicted from one factorisation of a state


class Detail(IntEnum):
    """What the caller needs of a distribution; asking for less is cheaper.

    `MOMENTS` are the mean and the variance. `SHAPE` is the whole distribution, as for quantiles.
    """

    MEAN = 0
    MOMENTS = 1
    SHAPE = 2


class Predictor(ABC):
    """The predictive distribution of a group of p outputs, at encoded rows X, in the units of y.

    `noise` asks for a new observation rather than the noise-free function. `given` (n, p) has
    outputs that are measured at the new rows; only a network conditions on them.
    """

    @property
    def most_probable(self) -> Any:
        """The most probable of the averaged models, which the fitted attributes describe."""
        return self

    @property
    def heaviest(self) -> Any:
        return self.most_probable

    def processes(self, noise: bool = False) -> list["Conditioned"]:
        """Return every GP posterior in the model; with `noise`, also that of the volatility."""
        return []

    @abstractmethod
    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        """Yield the distributions of consecutive batches of rows."""

    def mean(self, X: Array, noise: bool = False, given: Array | None = None) -> Array:
        """Return the means (n, p)."""
        mixtures = self.mixtures(X, noise, given, Detail.MEAN)
        return np.concatenate([mixture.expectation() for mixture in mixtures])

    def moments(self, X: Array, noise: bool, given: Array | None = None) -> Array:
        """Return the means and standard deviations (2, n, p)."""
        mixtures = self.mixtures(X, noise, given, Detail.MOMENTS)
        return np.concatenate([mixture.moments() for mixture in mixtures], 1)

    def quantiles(self, X: Array, levels: Array, noise: bool, given: Array | None = None) -> Array:
        """Return the quantiles (len(levels), n, p)."""
        mixtures = self.mixtures(X, noise, given, Detail.SHAPE)
        return np.concatenate([mixture.quantiles(levels) for mixture in mixtures], 1)

    @abstractmethod
    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return the means (p, n) and each output's covariance between the rows, (p, n, n)."""

    @abstractmethod
    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        """Return joint draws (count, n, p)."""

    @abstractmethod
    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        """Return the joint log density (n,) of each row's measured cells."""

    def log_density_of_given(self, X: Array, given: Array) -> Array:
        """Return the log density (n,) of the given cells that this model conditions on."""
        return np.zeros(len(X))


class Conditioned(Caching, ABC):
    """GP posteriors under S states, which share one solver.

    A state is a vector `x` of hyperparameters (the optimum, or a posterior draw) with its sites,
    the Gaussian pseudo-observations that stand for the data. The first states' factorisations are
    cached, as far as `_KEPT` allows. The other states keep at most what their means need.
    """

    def __init__(self, solver: Solver, states: Array) -> None:
        self.solver, self.states = solver, states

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
        for outer in chunks(len(X), min(4 * CELLS // (n_states * n_latents**2 or 1), _MAX_ROWS)):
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


def resample_states(
    weights: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[int, Array]]:
    """Divide `count` draws among weighted states; yield each state with its draws' indices."""
    levels = (rng.permutation(count) + rng.random()) / count  # systematic resampling
    source = np.searchsorted(weights.cumsum()[:-1] / weights.sum(), levels)
    return ((state, np.flatnonzero(source == state)) for state in np.unique(source))
