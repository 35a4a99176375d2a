"""The predictive distribution of a latent model, over weighted states.

A state is a vector `x` with its sites. An optimum is one state; draws, and points that stand for
the hyperparameters' uncertainty, are several. In each, a new row's latents are Gaussian, the link
turns them into a mixture of Gaussians z, and the likelihood turns that into y.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skgprn._model.base import Model
from skgprn._model.latent import LatentModel, RowSites
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Conditioned, Detail, Predictor, draw_sources, mixed_correlation
from skgprn._predictive.mixtures import GaussianMixture, Mixture, log_sum
from skgprn._predictive.tabulated import TabulatedMixture, pooled
from skgprn._quadrature.gaussian_sum import GaussianSum
from skgprn._quadrature.mehler import correlation_of, hermite_rule
from skgprn._runtime import Array, Caching
from skgprn._solvers import Sites, Solver
from skgprn.likelihoods import Gaussian, StudentT, Values, _Counts, _ScaleMixture
from skgprn.links import Sum
from skgprn.warps import BoxCox, Log

_MANY = 16  # states, whose average smooths what a coarse lattice leaves
_POOLED = 100  # components in a row, beyond which those of like mean are merged for quantiles


class Component(Conditioned):
    """One latent's zero-mean GP. `held` (S or 1, n) are its sites, or None where they are exact."""

    def __init__(
        self,
        model: LatentModel,
        latent: int,
        solver: Solver,
        states: Array,
        held: RowSites | None = None,
    ) -> None:
        super().__init__(solver, states)
        self.model, self.latent, self.held = model, latent, held

    def sites(self, state: int) -> Sites:
        if self.held is None:
            assert isinstance(self.model, Model)
            return self.model.collapse(self.states[state]).sites
        values, noise = (part[min(state, len(part) - 1)] for part in self.held)
        return self.model.sites_of(self.latent, self.states[state], values, noise)


class Linked(NamedTuple):
    """The link's value at n rows, as Gaussians (n, S · J) listed state by state."""

    weights: Array
    mean: Array
    variance: Array
    values: Values
    scale: Scale


class LatentPredictor(Caching, Predictor):
    """`weights` (S,) sum to one."""

    def __init__(self, components: list[Component], weights: Array | None = None) -> None:
        self.components, self.model, self.states = (
            components,
            components[0].model,
            components[0].states,
        )
        self.weights = (
            np.full(len(self.states), 1 / len(self.states)) if weights is None else weights
        )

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
        held: list[RowSites | None] = [None] * len(solvers)
        if sites is not None:
            held = [
                RowSites(*(np.atleast_2d(a[..., k]) for a in sites)) for k in range(len(solvers))
            ]
        parts = enumerate(zip(solvers, held, strict=True))
        return cls(
            [Component(model, k, solver, states, own) for k, (solver, own) in parts], weights
        )

    @cached_property
    def offsets(self) -> tuple[Array, Array]:
        """The latents' constant means and their own noise variances, (S, 1, K)."""
        model = self.model
        means, whites = zip(
            *((model.latent_means(x), model.white_variances(x)) for x in self.states), strict=True
        )
        return np.array(means)[:, None], np.array(whites)[:, None]

    @cached_property
    def values(self) -> Values:
        """The likelihood's values (S,)."""
        each = [self.model.values(x) for x in self.states]
        return {name: np.array([own[name] for own in each]) for name in each[0]}

    @cached_property
    def scale(self) -> Scale:
        return Scale.stack([self.model.scale(x) for x in self.states])

    @property
    def counts(self) -> bool:
        return isinstance(self.model.likelihood, _Counts)

    def marginals(
        self, X: Array, noise: bool, spread: bool = True, cost: int = 8
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows with the latents' means and variances (S, n, K).

        Without `noise`, a log rate keeps what its own noise adds to the expected count.
        """
        (means, whites), link = self.offsets, self.model.link
        if self.counts and not noise:
            means = means + whites * link.units_ / 2
        cells = (
            cost
            * len(self.states)
            * link._n_points(len(self.components), len(self.states) >= _MANY)
        )
        for parts in zip(
            *(c.latent_batches(X, cells, spread) for c in self.components), strict=True
        ):
            mean, variance = np.empty((2, *parts[0][1].shape[1:], len(parts)))
            for k, (_, own_mean, own_variance) in enumerate(parts):
                mean[:, :, k], variance[:, :, k] = own_mean[0], own_variance[0, 0]
            yield parts[0][0], mean + means, np.maximum(variance, 1e-150) + noise * whites

    def _gaussian_sums(self, mean: Array, variance: Array) -> list[GaussianSum]:
        link, thetas = self.model.link, self.states[:, self.model.link_slots]
        coarse = len(self.states) >= _MANY
        return [
            link._gaussian_sum(*own, coarse) for own in zip(mean, variance, thetas, strict=True)
        ]

    def linked(self, mean: Array, variance: Array) -> Linked:
        if mean.shape[2] == 1 and isinstance(self.model.link, Sum):
            return Linked(
                self.weights, mean[:, :, 0].T, variance[:, :, 0].T, self.values, self.scale
            )
        sums = self._gaussian_sums(mean, variance)
        count = len(sums[0].log_weights)
        return Linked(
            np.outer(self.weights, np.exp(sums[0].log_weights)).ravel(),
            np.hstack([z.mean for z in sums]),
            np.hstack([z.variance for z in sums]),
            {name: values.repeat(count) for name, values in self.values.items()},
            self.scale.repeated(count),
        )

    def mixture(self, X: Array, z: Linked, noise: bool, detail: Detail) -> Mixture:
        """Return the distribution of y, or without `noise` that of the link's value or the rate."""
        likelihood = self.model.likelihood
        if isinstance(likelihood, _ScaleMixture):
            return self._with_noise(likelihood, z, detail) if noise else _gaussians(z, detail)
        unit = self.model.outputs.unit[0]
        f = self.model.outputs.centre[0] + self.model.log_exposure(X) + unit * z.mean
        if noise:
            return TabulatedMixture(likelihood, z.weights, f, unit**2 * z.variance, z.values)
        curves = {0: (Log(), np.empty((0, 1, 1)))} if self.counts else {}
        scale = Scale(np.zeros((1, 1, 1)), np.ones((1, 1, 1)), curves)
        return _gaussians(z._replace(mean=f, variance=unit**2 * z.variance, scale=scale), detail)

    def _with_noise(self, likelihood: _ScaleMixture, z: Linked, detail: Detail) -> GaussianMixture:
        if detail < Detail.SHAPE and isinstance(likelihood, StudentT):
            _check_mean_exists(z.values["dof"].min(), z.scale)
        if isinstance(likelihood, Gaussian) or (detail < Detail.SHAPE and not z.scale.curves):
            return _gaussians(
                z._replace(variance=z.variance + likelihood._variance(**z.values)), detail
            )
        values = z.values
        if len(z.weights) > _POOLED and len(z.scale.shift) == 1:
            values = {name: np.median(own, keepdims=True) for name, own in values.items()}
        signal = (
            _gaussians(z, Detail.SHAPE)
            if len(values["noise"]) == 1
            else _gaussians(z, Detail.MOMENTS)
        )
        log_weights, widths = (a.T[:, :, None, None] for a in likelihood._widths(**values))
        assert signal.weights is not None
        parts = (
            signal.mean[:, None],
            signal.variance[:, None] + widths,
            signal.weights[:, None] * np.exp(log_weights),
        )
        mean, variance, weights = (a.reshape(-1, *a.shape[2:]) for a in np.broadcast_arrays(*parts))
        return GaussianMixture(mean, variance, z.scale.repeated(widths.shape[1]), weights)

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        model = self.model
        linear = model.additive and isinstance(model.link, Sum) and not self.scale.curves
        cheap = isinstance(model.likelihood, Gaussian) or (
            detail < Detail.SHAPE and (linear or self.counts)
        )
        for rows, *latents in self.marginals(
            X, noise, detail > Detail.MEAN or not linear, 8 if cheap else 400
        ):
            yield self.mixture(X[rows], self.linked(*latents), noise, detail)

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        model, seen, out = self.model, np.flatnonzero(~np.isnan(y[:, 0])), np.zeros(len(X))
        for some, *latents in self.marginals(X[seen], True, cost=50):
            z, rows, log_slope = self.linked(*latents), seen[some], np.zeros(())
            own, side = y[rows], None if censored is None else censored[rows]
            if model.additive:
                own, slope = (a[:, :, 0].T for a in z.scale.forward(own))
                with np.errstate(divide="ignore"):  # outside the warp's domain
                    log_slope = np.log(slope if side is None else np.where(side == 0, slope, 1.0))
                own = own.clip(-1e100, 1e100)
            with np.errstate(over="ignore", invalid="ignore"):  # in the derivatives, far out
                log_z = model.convolve(X[rows], own, side, z.mean, z.variance, z.values).log_z
            out[rows] = log_sum((log_z + log_slope + np.log(z.weights + 1e-300)).T)
        return out

    def _state_correlation(
        self, state: int, X: Array, mean: Array, variance: Array, noise: bool
    ) -> tuple[Array, Array, Array]:
        """Return one state's means, deviations and correlations, given its latents (n, K)."""
        model, x = self.model, self.states[state]
        z = model.link._gaussian_sum(mean, variance, x[model.link_slots])
        values = {name: np.full(len(z.log_weights), v) for name, v in model.values(x).items()}
        linked = Linked(np.exp(z.log_weights), z.mean, z.variance, values, model.scale(x))
        centre, deviation = np.array(self.mixture(X, linked, noise, Detail.MOMENTS).moments())[
            ..., 0
        ]
        if noise and linked.scale.curves:  # the noise is warped along with the one latent
            variance = variance + model.noise_variance(x)
        spread = np.sqrt(variance.T)
        correlations = [
            (c.posterior(state).covariance(X)[:, 0, :, 0] / np.outer(own, own)).clip(-1, 1)
            for c, own in zip(self.components, spread, strict=True)
        ]
        latents = mean.T[:, None] + hermite_rule(len(spread))[0][:, :, None] * spread[:, None]
        correlation, signal = correlation_of(self.observe(state, X, latents), correlations)
        if noise:
            if not (model.additive or self.counts):  # y follows f by its slope
                step = signal[:, None] / model.outputs.unit
                shifted = (linked._replace(mean=z.mean + side * step) for side in (-0.5, 0.5))
                low, high = (
                    self.mixture(X, own, True, Detail.MEAN).expectation() for own in shifted
                )
                signal = (high - low)[:, 0]
            share = (signal / (deviation + 1e-300)).clip(-1, 1)
            correlation *= np.outer(share, share)
        np.fill_diagonal(correlation, 1.0)
        return centre, deviation, correlation

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        if self.states[1:].size or self.scale.curves or not isinstance(self.model, Model):
            return super().covariance(X, noise)
        mean, covariance = self.components[0].posterior(0).joint(X)
        covariance = covariance.reshape(len(X), len(X), 1)
        covariance.flat[:: len(X) + 1] += noise * self.values["noise"][0] ** 2
        covariance *= self.scale.spread**2
        return self.scale.inverse(mean)[0], covariance

    def correlation(self, X: Array, noise: bool) -> Array:
        _, *latents = zip(*self.marginals(X, noise), strict=True)
        mean, variance = (np.concatenate(parts, axis=1) for parts in latents)
        states = (
            self._state_correlation(s, X, mean[s], variance[s], noise) for s in range(len(mean))
        )
        return mixed_correlation(states, self.weights)[:, :, None]

    def draw_latents(
        self,
        state: int,
        X: Array,
        count: int,
        rng: np.random.Generator,
        noise: bool,
        n_varying: int | None = None,
    ) -> Array:
        """Return joint draws (K, count, n). Latents after the first `n_varying` are their means."""
        means, whites = (part[state, 0] for part in self.offsets)
        draws = np.tile(means[:, None, None], (count, len(X)))
        for k, component in enumerate(self.components[:n_varying]):
            draws[k] += component.latent_draws(state, X, count, rng)[:, :, 0]
            if noise and whites[k]:
                draws[k] += np.sqrt(whites[k]) * rng.standard_normal(draws[k].shape)
            elif self.counts:
                draws[k] += whites[k] * self.model.link.units_[k] / 2
        return draws

    def observe(
        self, state: int, X: Array, latents: Array, rng: np.random.Generator | None = None
    ) -> Array:
        """Return y (draws, n) for standardised latents, which are overwritten; `rng` adds noise."""
        model, x = self.model, self.states[state]
        z, scale = model.link._standardised(latents, x[model.link_slots]), model.scale(x)
        if model.additive:
            z = model.likelihood._sample(z, rng, model.values(x)) if rng else z
            return scale.inverse(z[:, :, None])[:, :, 0]
        f = scale.inverse(z[:, :, None])[:, :, 0] + model.log_exposure(X).T
        if rng:
            return model.likelihood._sample(f, rng, model.values(x))
        return np.exp(f.clip(max=300)) if self.counts else f

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        out = np.empty((count, len(X), 1))
        for state, which in draw_sources(self.weights, count, rng):
            latents = self.draw_latents(state, X, len(which), rng, noise)
            out[which, :, 0] = self.observe(state, X, latents, rng if noise else None)
        return out


def _gaussians(z: Linked, detail: Detail) -> GaussianMixture:
    weights, mean, variance = np.atleast_2d(z.weights), z.mean, z.variance
    if detail == Detail.SHAPE and mean.shape[1] > 2 * _POOLED and len(z.scale.shift) == 1:
        weights, mean, variance = pooled(z.weights, mean, variance)
    return GaussianMixture(
        mean.T[:, :, None], variance.T[:, :, None], z.scale, weights.T[:, :, None]
    )


def _check_mean_exists(dof: float, scale: Scale) -> None:
    """The inverse of a warp with this power raises Student-t noise to one over it."""
    warp, theta = scale.curves.get(0, (None, np.zeros(1)))
    power = (
        0.0 if isinstance(warp, Log) else np.exp(theta).min() if isinstance(warp, BoxCox) else 1.0
    )
    if dof * power <= 1:
        under = f" under the {type(warp).__name__} warp" if power != 1 else ""
        raise ValueError(
            f"Student-t noise with dof={dof:.3g}{under} has no mean. Use predict_quantiles for the "
            "median and intervals, or noise=False."
        )
