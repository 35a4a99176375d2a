"""The predictive distribution of a latent model, as a mixture over S weighted states.

A state is a vector `x` of hyperparameters with its sites. An optimum is one state; posterior draws,
or quadrature points over the hyperparameters, are several. In each, a new row's latents are
Gaussian, the link turns them into z, which is a mixture of J Gaussians, and the likelihood turns z
into y.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._inference.isolated import isolated_log_density
from skgprn._introspection import Caching
from skgprn._model.base import Model
from skgprn._model.latent import LatentModel, RowSites
from skgprn._model.outputs import Scale
from skgprn._predictive.base import CELLS, Conditioned, Detail, Predictor, Request
from skgprn._predictive.mixtures import IDENTITY, ONE, ExpectedMixture, GaussianMixture, Mixture
from skgprn._predictive.output import Output
from skgprn._predictive.rates import mixture_with_linear_top, with_linear_top
from skgprn._quadrature.mehler import correlation_of, hermite_rule
from skgprn._solvers import Sites, Solver
from skgprn.likelihoods import Gaussian, Likelihood, Values
from skgprn.links import Sum

_MANY = 16  # from this many states, a coarse lattice will do, as its errors average out
# The numbers held for each point of the link's quadrature lattice, which set the size of a batch:
# for a Gaussian mixture, for a log density, and for a tabulated distribution.
_GAUSSIAN_COST, _DENSITY_COST, _TABLE_COST = 8, 50, 400


@dataclass(eq=False, repr=False)
class Component(Conditioned):
    """The posterior of one latent's zero-mean GP.

    `held` (S or 1, n) are its sites from EP or MCMC. If it is None, the model gives the sites.
    """

    model: LatentModel
    latent: int
    solver: Solver
    states: Array
    held: RowSites | None = None

    def sites(self, state: int) -> Sites:
        if self.held is None:
            assert isinstance(self.model, Model)
            return self.model.sites(self.states[state])
        values, noise = (part[min(state, len(part) - 1)] for part in self.held)
        return self.model.sites_of(self.latent, self.states[state], values, noise)


class LatentPredictor(Caching, Predictor):
    """Predicts one output from its latents' posteriors."""

    _n_drawn: int | None = None  # if set, draws hold the latents after these at their prior means

    def __init__(self, components: list[Component], weights: Array | None = None) -> None:
        self.components = components
        self.model, self.states = components[0].model, components[0].states
        count, outputs = len(self.states), self.model.outputs
        self.weights = np.full(count, 1 / count) if weights is None else weights
        self.has_exact_covariance = self.model.is_exact and not (outputs.warps or outputs.supports)

    @classmethod
    def of(
        cls,
        model: LatentModel,
        solvers: list[Solver],
        states: Array,
        weights: Array | None = None,
        sites: RowSites | None = None,
    ) -> "LatentPredictor":
        """Take a solver for each latent, and sites (n, K) for all states or (S, n, K) for each."""
        components = []
        for k, solver in enumerate(solvers):
            held = sites and RowSites(*(np.atleast_2d(part[..., k]) for part in sites))
            components.append(Component(model, k, solver, states, held))
        return cls(components, weights)

    @property
    def x(self) -> Array:
        """The hyperparameters to report: the optimum, or the median of equally likely states."""
        is_sample = len(self.states) > 1 and not np.ptp(self.weights)
        return np.median(self.states, axis=0) if is_sample else self.states[0]

    @property
    def solver_name(self) -> str:
        """The name of the latents' solver; if they differ, that of one which is not dense."""
        return max((part.solver.name for part in self.components), key=lambda name: name != "dense")

    @property
    def fitted_likelihood(self) -> Likelihood:
        return self.model.likelihood._fitted(self.output.values, self.model.outputs.unit[0])

    def processes(self, noise: bool = False) -> list[Conditioned]:
        return list(self.components)

    @cached_property
    def latent_constants(self) -> tuple[Array, Array]:
        """The latents' constant means, and the variances of their white noise, (S, 1, K)."""
        means = np.array([self.model.latent_means(x) for x in self.states])
        whites = np.array([self.model.white_variances(x) for x in self.states])
        return means[:, None], whites[:, None]

    @cached_property
    def values(self) -> Values:
        """The likelihood's parameters by name, each (S,)."""
        each = [self.model.values(x) for x in self.states]
        return {name: np.array([own[name] for own in each]) for name in each[0]}

    @cached_property
    def scale(self) -> Scale:
        return Scale.stack([self.model.scale(x) for x in self.states])

    @cached_property
    def output(self) -> Output:
        model, x = self.model, self.x
        return Output(model.likelihood, model.values(x), model.scale(x), merges=True)

    @cached_property
    def rate_limit(self) -> float:
        """The log rate beyond which a predicted rate grows linearly."""
        model = self.model
        if model.headroom == np.inf:
            return np.inf
        log_rates = np.log(model.outputs.y + 0.5) - model.log_exposure(model.X)
        return np.log(model.headroom) + log_rates.max()

    @cached_property
    def _has_linear_mean(self) -> bool:
        """Whether the mean of y is linear in the latents' means, so that it needs no variances.

        Rounding does not bias the mean if its step is below the noise's deviation.
        """
        model, scale = self.model, self.scale
        if not (model.additive and isinstance(model.link, Sum)) or scale.curves:
            return False
        noise = (self.values["noise"] * scale.spread[:, 0, 0]).min()
        noise *= np.sqrt(model.series_noise.factors.min()) if model.series_noise else 1.0
        return all(s.step < noise and not s.is_bounded for s in scale.supports.values())

    def _with_constants(
        self, mean: Array, variance: Array, noise: bool, states: Any = slice(None)
    ) -> tuple[Array, Array]:
        """Turn the moments (S, n, K) of the zero-mean GPs into those of the latents.

        `noise` adds each latent's white noise. Without it, a log rate is raised by half that
        variance, so that the expected count is the same.
        """
        means, whites = (part[states] for part in self.latent_constants)
        if self.model.counts and not noise:
            means = means + whites * self.model.link.units_ / 2
        return mean + means, np.maximum(variance, 1e-150) + noise * whites

    def marginals(
        self, X: Array, noise: bool, size: int | None = None, spread: bool = True
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield `size` rows at a time, with the latents' means and variances (S, n, K).

        Without `spread`, the GPs' variances are not computed.
        """
        size = size or self.rows_at(_GAUSSIAN_COST)
        batches = (component.latent_batches(X, size, spread) for component in self.components)
        for latents in zip(*batches, strict=True):
            mean = np.dstack([means[0] for _, means, _ in latents])
            variance = np.dstack([covariances[0, 0] for _, _, covariances in latents])
            yield latents[0][0], *self._with_constants(mean, variance, noise)

    def all_marginals(self, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return the means and variances of `marginals` for all the rows at once."""
        return next(self.marginals(X, noise, len(X)))[1:]

    def rows_at(self, cost: int) -> int:
        """Return the rows in a batch, if each point of the link's lattice holds `cost` numbers."""
        n_points = self.model.link._n_points(len(self.components), len(self.states) >= _MANY)
        return max(CELLS // (cost * len(self.states) * n_points), 1)

    def batch_size(self, request: Request) -> int:
        """Return far fewer rows if each Gaussian is tabulated, or split into many."""
        model = self.model
        closed_form = request.detail < Detail.SHAPE and (self._has_linear_mean or model.counts)
        cheap = closed_form or isinstance(model.likelihood, Gaussian)
        may_split = model.headroom < np.inf and isinstance(model.link, Sum)
        return self.rows_at(_GAUSSIAN_COST if cheap and not may_split else _TABLE_COST)

    def linked(self, mean: Array, variance: Array, state: int | None = None) -> GaussianMixture:
        """Return z, for Gaussian latents (S, n, K) in every state, or (1, n, K) in one `state`."""
        model, states = self.model, self.states
        weights, scale, values = self.weights, self.scale, self.values
        if state is not None:
            states, weights, scale = states[[state]], ONE, model.scale(states[state])
            values = {name: each[[state]] for name, each in values.items()}
        sums = mean.sum(axis=2, keepdims=True), variance.sum(axis=2, keepdims=True)
        z = GaussianMixture(weights[:, None, None], *sums, scale, values)
        if isinstance(model.link, Sum):
            return z
        latents = zip(mean, variance, states[:, model.link_slots], strict=True)
        each = [model.link._gaussian_sum(*own, len(states) >= _MANY) for own in latents]
        moments = np.stack([(own.mean, own.variance) for own in each], axis=2)  # (2, n, S, J)
        mean, variance = np.moveaxis(moments, 1, -1)[..., None]
        return z.split(np.exp(each[0].log_weights)[:, None, None], mean, variance)

    def _for_likelihood(self, X: Array, z: GaussianMixture) -> GaussianMixture:
        """Return what the likelihood acts on.

        That is z itself if noise is added to it. Otherwise it is f, in the user's units, with any
        linear top and the log exposure.
        """
        if self.model.additive:
            return z
        mean, variance = z.scale.inverse(z.mean), z.scale.spread**2 * z.variance
        f = GaussianMixture(z.weights, mean, variance, IDENTITY, z.values)
        if self.rate_limit < np.inf:
            f = mixture_with_linear_top(f, self.rate_limit, split=isinstance(self.model.link, Sum))
        return replace(f, mean=f.mean + self.model.log_exposure(X))

    def mixture(self, X: Array, z: GaussianMixture, noise: bool, detail: Detail) -> Mixture:
        """Return the distribution of y, or without `noise` that of the noise-free function."""
        z, factors = self._for_likelihood(X, z), self.model.noise_factors(X)
        if noise:
            return self.output.observed(z, detail, factors)
        expected = self.output.expected(z, detail, factors)
        if detail == Detail.SHAPE or not z.scale.supports:
            return expected
        return ExpectedMixture(**vars(expected), observed=self.output.observed(z, detail, factors))

    def mixtures(self, request: Request, size: int) -> Iterator[Mixture]:
        X, noise, _, detail = request
        spread = detail > Detail.MEAN or not self._has_linear_mean
        for rows, mean, variance in self.marginals(X, noise, size, spread):
            yield self.mixture(X[rows], self.linked(mean, variance), noise, detail)

    def log_density(self, X: Array, y: Array, given: Array | None, censored: Array | None) -> Array:
        model, out = self.model, np.zeros(len(X))
        measured = np.flatnonzero(~np.isnan(y[:, 0]))
        sides = np.zeros(y.shape) if censored is None else censored
        for some, mean, variance in self.marginals(X[measured], True, self.rows_at(_DENSITY_COST)):
            rows = measured[some]
            z = self._for_likelihood(X[rows], self.linked(mean, variance))
            factors = model.noise_factors(X[rows])
            out[rows] = self.output.log_density(z, y[rows], sides[rows], factors)
            if model.link.isolated_:  # the row may be an isolated event
                own = model.outputs.with_values(y[rows], np.zeros((len(rows), 1)), sides[rows])
                isolated = isolated_log_density(model.changed(X=X[rows], outputs=own), self.x)
                out[rows] = np.logaddexp(out[rows] + np.log1p(-model.link.isolated_), isolated)
        return out

    def state_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        if not self.has_exact_covariance:
            return self._linked_covariance(state, X, noise)
        mean, covariance = self.components[0].posterior(state).joint(X)
        covariance = covariance.reshape(1, len(X), len(X))
        variances = self.model.noise_factors(X) * self.values["noise"][state] ** 2
        covariance.flat[:: len(X) + 1] += noise * variances
        covariance *= self.scale.spread**2
        return self.scale.inverse(mean + self.latent_constants[0][state])[..., 0], covariance

    def _linked_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return `state_covariance` by Mehler's series.

        The series gives the correlations of the noise-free function. Noise adds to the diagonal.
        """
        model, joints = self.model, [part.posterior(state).joint(X) for part in self.components]
        matrices = [covariance[:, 0, :, 0] for _, covariance in joints]
        latents = np.dstack([mean for mean, _ in joints]), np.dstack([*map(np.diag, matrices)])
        mean, variance = self._with_constants(*latents, noise, [state])
        z = self.linked(mean, variance, state)
        centre, deviation = np.squeeze(self.mixture(X, z, noise, Detail.MOMENTS).moments(), 2)
        if noise and z.scale.curves and not z.scale.supports:
            # The noise is added before the warp, so it goes through the warp with the signal.
            variance += model.noise_factors(X)[:, None] * self.values["noise"][state] ** 2
        spread = np.sqrt(variance[0].T)
        for matrix, own in zip(matrices, spread, strict=True):  # turn them into correlations
            np.clip(matrix / np.outer(own, own), -1, 1, out=matrix)
        points = mean[0].T[:, None] + hermite_rule(len(spread))[0][:, :, None] * spread[:, None]
        correlation, signal = correlation_of(self.observe(state, X, points)[..., 0], matrices)
        if noise and not (model.additive or model.counts):
            # Carry the deviation of f over to y by a central difference of E[y | f].
            step = signal[:, None] / model.outputs.unit
            shifted = (replace(z, mean=z.mean + side * step) for side in (-0.5, 0.5))
            low, high = (self.mixture(X, end, True, Detail.MEAN).expectation() for end in shifted)
            signal = (high - low)[:, 0]
        signal = signal.clip(-deviation, deviation) if noise else deviation
        covariance = correlation * np.outer(signal, signal)
        np.fill_diagonal(covariance, deviation**2)
        return centre[None], covariance[None]

    def draw_latents(self, state: int, X: Array, count: int, rng: Generator, noise: bool) -> Array:
        """Return joint draws (K, count, n). `noise` is as in `_with_constants`."""
        means, whites = (part[state, 0] for part in self.latent_constants)
        draws = np.tile(means[:, None, None], (count, len(X)))
        for k, component in enumerate(self.components[: self._n_drawn]):
            draws[k] += component.latent_draws(state, X, count, rng)[:, :, 0]
            if noise and whites[k]:
                draws[k] += np.sqrt(whites[k]) * rng.standard_normal(draws[k].shape)
            elif self.model.counts:
                draws[k] += whites[k] * self.model.link.units_[k] / 2
        return draws

    def observe(self, state: int, X: Array, latents: Array, rng: Generator | None = None) -> Array:
        """Return the noise-free function (draws, n, 1), or with `rng` a draw of y.

        The standardised latents (K, draws, n) are overwritten.
        """
        model, x = self.model, self.states[state]
        z = model.link._standardised(latents, x[model.link_slots])[:, :, None]
        scale, factors = model.scale(x), model.noise_factors(X)
        if not model.additive:
            z = with_linear_top(scale.inverse(z), self.rate_limit) + model.log_exposure(X)
            scale = IDENTITY
        if rng:
            return self.output.draws(z, scale, model.values(x), rng, factors)
        return self.output.expected_scale(scale, factors).inverse(z)

    def draws(self, state: int, X: Array, n_draws: int, rng: Generator, noise: bool) -> Array:
        latents = self.draw_latents(state, X, n_draws, rng, noise)
        return self.observe(state, X, latents, rng if noise else None)
