"""The predictive distribution of a group of outputs, as a weighted average over states.

    p(y | data) = Σ_s weights_s p(y | state s)

A state is one vector of hyperparameters, or one of several rival models. A subclass describes its
states, and `Predictor` derives the means, quantiles, covariances and draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array, chunks
from skgprn._introspection import Caching
from skgprn._predictive.covariances import total_covariance, with_deviations
from skgprn._predictive.mixtures import Mixture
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


class Request(NamedTuple):
    """Which distribution is wanted, at the encoded rows X.

    `noise` asks for a new observation rather than the noise-free function. `given` (n, p) has
    outputs that are measured at these rows; only a network conditions on them.
    """

    X: Array
    noise: bool
    given: Array | None
    detail: Detail

    def on_rows(self, rows: slice) -> "Request":
        given = None if self.given is None else self.given[rows]
        return Request(self.X[rows], self.noise, given, self.detail)


class Predictor(ABC):
    """The predictive distribution of p outputs, in the units of y. `weights` (S,) sum to one."""

    weights: Array
    n_outputs = 1
    has_exact_covariance = True  # if not, only the correlations of `state_covariance` are used

    @property
    def most_probable(self) -> Any:
        """The most probable of the averaged models, which the fitted attributes describe."""
        return self

    def processes(self, noise: bool = False) -> list["Conditioned"]:
        """Return every GP posterior in the model; with `noise`, also that of the volatility."""
        return []

    def batch_size(self, request: Request) -> int:
        """Return how many rows' distributions fit in memory at once."""
        return CELLS

    @abstractmethod
    def mixtures(self, request: Request, size: int) -> Iterator[Mixture]:
        """Yield the distributions of consecutive batches of `size` rows."""

    @abstractmethod
    def state_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return `covariance` in one state."""

    @abstractmethod
    def draws(self, state: int, X: Array, n_draws: int, rng: Generator, noise: bool) -> Array:
        """Return joint draws (n_draws, n, p) from one state."""

    @abstractmethod
    def log_density(self, X: Array, y: Array, given: Array | None, censored: Array | None) -> Array:
        """Return the joint log density (n,) of each row's measured cells."""

    def log_density_of_given(self, X: Array, given: Array) -> Array:
        """Return the log density (n,) of the given cells that this model conditions on."""
        return np.zeros(len(X))

    def _summarise(self, request: Request, summary: Callable[[Mixture], Any]) -> Array:
        """Join the batches' summaries, whose last axes are (n, p)."""
        mixtures = self.mixtures(request, max(self.batch_size(request), 1))
        return np.concatenate([summary(mixture) for mixture in mixtures], axis=-2)

    def mean(self, X: Array, noise: bool = False, given: Array | None = None) -> Array:
        """Return the means (n, p)."""
        return self._summarise(Request(X, noise, given, Detail.MEAN), lambda m: m.expectation())

    def moments(self, X: Array, noise: bool, given: Array | None = None) -> Array:
        """Return the means and standard deviations (2, n, p)."""
        return self._summarise(Request(X, noise, given, Detail.MOMENTS), lambda m: m.moments())

    def quantiles(self, X: Array, levels: Array, noise: bool, given: Array | None = None) -> Array:
        """Return the quantiles (len(levels), n, p)."""
        request = Request(X, noise, given, Detail.SHAPE)
        return self._summarise(request, lambda m: m.quantiles(levels))

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return the means (p, n) and each output's covariance between the rows, (p, n, n)."""
        each = (self.state_covariance(state, X, noise) for state in range(len(self.weights)))
        mean, covariance = total_covariance(each, self.weights)
        if self.has_exact_covariance:
            return mean, covariance
        mean, deviation = self.moments(X, noise).mT
        return mean, with_deviations(covariance, deviation)

    def resample_states(self, n_draws: int, rng: Generator) -> Iterator[tuple[int, Array]]:
        """Divide draws among the states by systematic resampling; yield each with its draws."""
        levels = (rng.permutation(n_draws) + rng.random()) / n_draws
        source = np.searchsorted(self.weights.cumsum()[:-1], levels)
        return ((state, np.flatnonzero(source == state)) for state in np.unique(source))

    def sample(self, X: Array, n_draws: int, rng: Generator, noise: bool) -> Array:
        """Return joint draws (n_draws, n, p)."""
        out = np.empty((n_draws, len(X), self.n_outputs))
        for state, which in self.resample_states(n_draws, rng):
            out[which] = self.draws(state, X, len(which), rng, noise)
        return out


class Conditioned(Caching, ABC):
    """GP posteriors under S states, which share one solver.

    A row of `states` is a vector `x` of hyperparameters (the optimum, or a posterior draw). Its
    sites are the Gaussian pseudo-observations that stand for the data. The first states'
    factorisations are cached, as far as `_KEPT` allows. The others keep only what their means need.
    """

    model: Any

    solver: Solver
    states: Array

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
        """Return one state's posterior, and cache as much of it as there is room for."""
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
        self, X: Array, size: int, spread: bool
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield `size` rows at a time, with the latents' means (K, S, n) and covariances.

        Each state is factored once for many batches. The covariances are (K, K, S, n), and zero
        without `spread`.
        """
        n_states, n_latents, size = len(self.states), len(self.solver.latents), max(size, 1)
        most = min(4 * CELLS // (n_states * n_latents**2 or 1), _MAX_ROWS)
        for outer in chunks(len(X), size * max(most // size, 1)):
            means = np.empty((n_latents, n_states, len(X[outer])))
            covariances = np.zeros((n_latents, *means.shape))
            for state in range(n_states):
                if spread:
                    mean, covariance = self.posterior(state).marginals(X[outer])
                    means[:, state], covariances[:, :, state] = mean[0].T, covariance.T
                else:
                    means[:, state] = self.latent_means(state, X[outer])
            for inner in chunks(means.shape[2], size):
                rows = slice(outer.start + inner.start, outer.start + inner.stop)
                yield rows, means[..., inner], covariances[..., inner]

    def latent_draws(self, state: int, X: Array, n_draws: int, rng: Generator) -> Array:
        """Return joint draws (n_draws, n, K) from one state."""
        x, sites = self.states[state], self.sites(state)
        return self.solver.draws(x, sites, self.posterior(state), X, n_draws, rng)
