"""The predictive distribution of a latent model, as a mixture over S weighted states.

A state is a vector `x` of hyperparameters with its sites. An optimum is one state; posterior draws,
or quadrature points over the hyperparameters, are several. In each, a new row's latents are
Gaussian, the link turns them into z, which is a mixture of J Gaussians, and the likelihood turns z
into y.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skgprn._inference.isolated import isolated_log_density
from skgprn._model.base import Model
from skgprn._model.latent import LatentModel, RowSites
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Conditioned, Detail, Predictor, resample_states
from skgprn._predictive.covariances import total_covariance, with_deviations
from skgprn._predictive.mixtures import ExpectedMixture, GaussianMixture, Mixture
from skgprn._predictive.rates import mixture_with_linear_top, with_linear_top
from skgprn._predictive.rounding import ExpectedOutput, expected_outputs
from skgprn._predictive.tabulated import TabulatedMixture, pooled
from skgprn._quadrature.mehler import correlation_of, hermite_rule
from skgprn._runtime import TINY, Array, Caching, log_sum_exp
from skgprn._solvers import Sites, Solver
from skgprn.likelihoods import Gaussian, Likelihood, StudentT, Values, _ScaleMixture
from skgprn.links import Sum
from skgprn.warps import Asinh, BoxCox, Log

_MANY = 16  # from this many states, a coarse lattice will do, as its errors average out
_POOLED = 100  # components in a row, beyond which those of similar mean are merged for quantiles
# The numbers held for each point of the link's quadrature lattice, which set the size of a batch:
# for a Gaussian mixture, for a log density, and for a tabulated distribution.
_GAUSSIAN_COST, _DENSITY_COST, _TABLE_COST = 8, 50, 400


class Component(Conditioned):
    """The posterior of one latent's zero-mean GP.

    `held` (S or 1, n) are its sites from EP or MCMC. If it is None, the model gives the sites.
    """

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
    """The link's value z at n rows, as Gaussians (n, S · J) listed state by state.

    `values` are the likelihood's parameters for each of them, and `scale` maps z to y.
    """

    weights: Array
    mean: Array
    variance: Array
    values: Values
    scale: Scale


class LatentPredictor(Caching, Predictor):
    """Predicts one output from its latents' posteriors. The states' `weights` (S,) sum to one."""

    _n_drawn: int | None = None  # if set, draws hold the latents after these at their prior means

    def __init__(self, components: list[Component], weights: Array | None = None) -> None:
        self.components = components
        self.model, self.states = components[0].model, components[0].states
        count = len(self.states)
        self.weights = np.full(count, 1 / count) if weights is None else weights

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
        model = self.model
        return model.likelihood._fitted(model.values(self.x), model.outputs.unit[0])

    def processes(self, noise: bool = False) -> list[Conditioned]:
        return list(self.components)

    @cached_property
    def offsets(self) -> tuple[Array, Array]:
        """The latents' constant means and their own noise variances, (S, 1, K)."""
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
    def _expected_outputs(self) -> dict[float, Array]:
        """A cache of the expected y on a grid of z, by the factor on a series' noise variance."""
        return {}

    def _expected_scale(self, X: Array) -> Scale:
        """Return the map from the link's value to the expected y, for an output with a support."""
        model, tables = self.model, self._expected_outputs
        likelihood, scale = model.likelihood, model.scale(self.x)
        assert isinstance(likelihood, _ScaleMixture)
        factors, which = np.unique(model.noise_factors(X), return_inverse=True)
        for factor in set(factors.tolist()) - set(tables):
            values = likelihood._noisier(model.values(self.x), factor)
            log_weights, variances = likelihood._widths(**values)
            shifts = likelihood._shifts(**values)
            tables[factor] = expected_outputs(scale, np.exp(log_weights), shifts, variances)
        return ExpectedOutput([tables[factor] for factor in factors.tolist()], which).as_scale()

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

    @property
    def _coarse(self) -> bool:
        return len(self.states) >= _MANY

    def marginals(
        self, X: Array, noise: bool, spread: bool = True, cost: int = _GAUSSIAN_COST
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield batches of rows with the latents' means and variances (S, n, K).

        `noise` adds each latent's white noise. Without it, a log rate is raised by half that
        variance, so that the expected count is the same. Without `spread`, the GPs' variances are
        not computed.
        """
        (means, whites), link = self.offsets, self.model.link
        if self.model.counts and not noise:
            means = means + whites * link.units_ / 2
        cells = cost * len(self.states) * link._n_points(len(self.components), self._coarse)
        batches = (component.latent_batches(X, cells, spread) for component in self.components)
        for latents in zip(*batches, strict=True):
            mean, variance = np.empty((2, *latents[0][1].shape[1:], len(latents)))
            for k, (_, latent_mean, latent_variance) in enumerate(latents):
                mean[:, :, k], variance[:, :, k] = latent_mean[0], latent_variance[0, 0]
            yield latents[0][0], mean + means, np.maximum(variance, 1e-150) + noise * whites

    def all_marginals(self, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return the means and variances of `marginals` for all the rows at once."""
        _, means, variances = zip(*self.marginals(X, noise), strict=True)
        return np.concatenate(means, axis=1), np.concatenate(variances, axis=1)

    def linked(self, mean: Array, variance: Array) -> Linked:
        """Pass each state's Gaussian latents (S, n, K) through the link."""
        link, thetas = self.model.link, self.states[:, self.model.link_slots]
        if mean.shape[2] == 1 and isinstance(link, Sum):
            return Linked(self.weights, mean[..., 0].T, variance[..., 0].T, self.values, self.scale)
        states = zip(mean, variance, thetas, strict=True)
        sums = [link._gaussian_sum(*state, self._coarse) for state in states]
        count = len(sums[0].log_weights)
        return Linked(
            np.outer(self.weights, np.exp(sums[0].log_weights)).ravel(),
            np.hstack([z.mean for z in sums]),
            np.hstack([z.variance for z in sums]),
            {name: values.repeat(count) for name, values in self.values.items()},
            self.scale.repeated(count),
        )

    @cached_property
    def rate_limit(self) -> float:
        """The log rate beyond which a predicted rate grows linearly."""
        model = self.model
        if model.headroom == np.inf:
            return np.inf
        log_rates = np.log(model.outputs.y + 0.5) - model.log_exposure(model.X)
        return np.log(model.headroom) + log_rates.max()

    def _limited(self, z: Linked) -> Linked:
        """Give a default model's log rate its linear top."""
        if self.model.headroom == np.inf:
            return z
        centre, unit = self.model.outputs.centre[0], self.model.outputs.unit[0]
        weights, mean, variance = mixture_with_linear_top(
            z.weights, centre + unit * z.mean, unit**2 * z.variance, self.rate_limit,
            split=isinstance(self.model.link, Sum),
        )  # fmt: skip
        count = mean.shape[1] // z.mean.shape[1]
        values = {name: np.repeat(each, count, axis=-1) for name, each in z.values.items()}
        return Linked(weights, (mean - centre) / unit, variance / unit**2, values, z.scale)

    def mixture(self, X: Array, z: Linked, noise: bool, detail: Detail) -> Mixture:
        """Return the distribution of y, or without `noise` that of the link's value or the rate."""
        likelihood, z = self.model.likelihood, self._limited(z)
        z = z._replace(values=self.model.by_series(z.values, X))
        if isinstance(likelihood, _ScaleMixture):
            if noise or not z.scale.supports:
                return _with_noise(likelihood, z, detail) if noise else _gaussians(z, detail)
            expected = _gaussians(z._replace(scale=self._expected_scale(X)), detail)
            return ExpectedMixture(**vars(expected), observed=_with_noise(likelihood, z, detail))
        unit = self.model.outputs.unit[0]
        f = self.model.outputs.centre[0] + self.model.log_exposure(X) + unit * z.mean
        if noise:
            return TabulatedMixture(likelihood, z.weights, f, unit**2 * z.variance, z.values)
        curves = {0: (Log(), np.empty((0, 1, 1)))} if self.model.counts else {}
        scale = Scale(np.zeros((1, 1, 1)), np.ones((1, 1, 1)), curves)
        return _gaussians(z._replace(mean=f, variance=unit**2 * z.variance, scale=scale), detail)

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        model, linear = self.model, self._has_linear_mean
        closed_form = detail < Detail.SHAPE and (linear or model.counts)
        cheap = closed_form or isinstance(model.likelihood, Gaussian)
        may_split = model.headroom < np.inf and isinstance(model.link, Sum)
        cost = _GAUSSIAN_COST if cheap and not may_split else _TABLE_COST
        for rows, *latents in self.marginals(X, noise, detail > Detail.MEAN or not linear, cost):
            yield self.mixture(X[rows], self.linked(*latents), noise, detail)

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        model, out = self.model, np.zeros(len(X))
        measured = np.flatnonzero(~np.isnan(y[:, 0]))
        for some, *latents in self.marginals(X[measured], True, cost=_DENSITY_COST):
            z, rows = self._limited(self.linked(*latents)), measured[some]
            z = z._replace(values=model.by_series(z.values, X[rows]))
            values, side = y[rows], None if censored is None else censored[rows]
            log_weights = np.log(z.weights + TINY)
            with np.errstate(over="ignore", invalid="ignore"):  # derivatives overflow in the tails
                if isinstance(model.likelihood, _ScaleMixture):
                    *ends, log_slope = (part[:, :, 0].T for part in z.scale.intervals(values, side))
                    low, high = np.clip(ends, -1e100, 1e100)
                    noisy = model.likelihood._convolve_intervals(low, high, *z[1:4])
                    log_z = noisy.log_z + log_slope
                else:
                    log_z = model.convolve(X[rows], values, side, *z[1:4]).log_z
            out[rows] = log_sum_exp((log_z + log_weights).T)
            if model.link.isolated_:  # the row may be an isolated event
                own = model.outputs.with_values(values, np.zeros(values.shape), side)
                isolated = isolated_log_density(model.changed(X=X[rows], outputs=own), self.x)
                out[rows] = np.logaddexp(out[rows] + np.log1p(-model.link.isolated_), isolated)
        return out

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        states = range(len(self.states))
        if self.model.is_exact and self.scale.is_linear:
            exact = (self._gaussian_covariance(state, X, noise) for state in states)
            mean, covariance = total_covariance(exact, self.weights)
            covariance *= self.scale.spread[0] ** 2
            return self.scale.inverse(mean[:, None])[:, :, 0], covariance[None]
        mean, variance = self.all_marginals(X, noise)
        each = (self._linked_covariance(s, X, mean[s], variance[s], noise) for s in states)
        centre, deviation = self.moments(X, noise).mT
        return centre, with_deviations(total_covariance(each, self.weights)[1], deviation)

    def _gaussian_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        mean, covariance = self.components[0].posterior(state).joint(X)
        covariance = covariance.reshape(len(X), len(X))
        variances = self.model.noise_factors(X) * self.values["noise"][state] ** 2
        covariance.flat[:: len(X) + 1] += noise * variances
        return mean.ravel() + self.offsets[0][state, 0], covariance

    def _linked_covariance(
        self, state: int, X: Array, mean: Array, variance: Array, noise: bool
    ) -> tuple[Array, Array]:
        """Return one state's means and covariances by Mehler's series, from its latents (n, K)."""
        model, x = self.model, self.states[state]
        z = model.link._gaussian_sum(mean, variance, x[model.link_slots])
        values = {name: np.full(len(z.log_weights), v) for name, v in model.values(x).items()}
        linked = Linked(np.exp(z.log_weights), z.mean, z.variance, values, model.scale(x))
        centre, deviation = np.squeeze(self.mixture(X, linked, noise, Detail.MOMENTS).moments(), 2)
        if noise and linked.scale.curves and not linked.scale.supports:
            # The noise is added before the warp, so it goes through the warp with the signal.
            variance = variance + model.noise_factors(X)[:, None] * model.noise_variance(x)
        spread = np.sqrt(variance.T)
        correlations = [
            (part.posterior(state).covariance(X)[:, 0, :, 0] / np.outer(sd, sd)).clip(-1, 1)
            for part, sd in zip(self.components, spread, strict=True)
        ]
        latents = mean.T[:, None] + hermite_rule(len(spread))[0][:, :, None] * spread[:, None]
        correlation, signal = correlation_of(self.observe(state, X, latents), correlations)
        if noise and not (model.additive or model.counts):
            # Carry the deviation of f over to y by a central difference of E[y | f].
            step = signal[:, None] / model.outputs.unit
            shifted = (linked._replace(mean=z.mean + side * step) for side in (-0.5, 0.5))
            low, high = (self.mixture(X, end, True, Detail.MEAN).expectation() for end in shifted)
            signal = (high - low)[:, 0]
        signal = signal.clip(-deviation, deviation) if noise else deviation
        covariance = correlation * np.outer(signal, signal)
        np.fill_diagonal(covariance, deviation**2)
        return centre, covariance

    def draw_latents(
        self, state: int, X: Array, count: int, rng: np.random.Generator, noise: bool
    ) -> Array:
        """Return joint draws (K, count, n)."""
        means, whites = (part[state, 0] for part in self.offsets)
        draws = np.tile(means[:, None, None], (count, len(X)))
        for k, component in enumerate(self.components[: self._n_drawn]):
            draws[k] += component.latent_draws(state, X, count, rng)[:, :, 0]
            if noise and whites[k]:
                draws[k] += np.sqrt(whites[k]) * rng.standard_normal(draws[k].shape)
            elif self.model.counts:
                draws[k] += whites[k] * self.model.link.units_[k] / 2
        return draws

    def observe(
        self, state: int, X: Array, latents: Array, rng: np.random.Generator | None = None
    ) -> Array:
        """Return y (draws, n) for standardised latents, which are overwritten; `rng` adds noise."""
        model, x = self.model, self.states[state]
        z, scale = model.link._standardised(latents, x[model.link_slots]), model.scale(x)
        if model.additive:
            if rng:
                noise = model.likelihood._sample(np.zeros(z.shape), rng, model.values(x))
                z = z + np.sqrt(model.noise_factors(X)) * noise
            elif scale.supports:
                scale = self._expected_scale(X)
            return scale.rounded(scale.inverse(z[:, :, None]))[:, :, 0]
        f = scale.inverse(z[:, :, None])[:, :, 0]
        f = with_linear_top(f, self.rate_limit) + model.log_exposure(X).T
        if rng:
            values = model.likelihood._noisier(model.values(x), model.noise_factors(X))
            return model.likelihood._sample(f, rng, values)
        return np.exp(f.clip(max=300)) if self.model.counts else f

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        out = np.empty((count, len(X), 1))
        for state, which in resample_states(self.weights, count, rng):
            latents = self.draw_latents(state, X, len(which), rng, noise)
            out[which, :, 0] = self.observe(state, X, latents, rng if noise else None)
        return out


def _gaussians(z: Linked, detail: Detail) -> GaussianMixture:
    """Return z as a mixture. For quantiles, many components are first merged into fewer."""
    weights, mean, variance = np.atleast_2d(z.weights), z.mean, z.variance
    if detail == Detail.SHAPE and mean.shape[1] > 2 * _POOLED and len(z.scale.shift) == 1:
        weights, mean, variance = pooled(z.weights, mean, variance)
    return GaussianMixture(
        mean.T[:, :, None], variance.T[:, :, None], z.scale, weights.T[:, :, None]
    )


def _with_noise(likelihood: _ScaleMixture, z: Linked, detail: Detail) -> GaussianMixture:
    """Convolve z with the noise, itself a mixture of Gaussians.

    Where only linear moments are needed, the noise's mean and variance are simply added.
    """
    if detail < Detail.SHAPE and isinstance(likelihood, StudentT):
        check_mean_exists(z.values["dof"].min(), z.scale)
    if isinstance(likelihood, Gaussian) or (detail < Detail.SHAPE and z.scale.is_linear):
        mean, variance = likelihood._mean(**z.values), likelihood._variance(**z.values)
        return _gaussians(z._replace(mean=z.mean + mean, variance=z.variance + variance), detail)
    values = {name: np.atleast_2d(each) for name, each in z.values.items()}
    if z.mean.shape[1] > _POOLED and len(z.scale.shift) == 1:
        values = {name: np.median(each, 1, keepdims=True) for name, each in values.items()}
    signal = _gaussians(z, Detail.SHAPE if values["noise"].shape[1] == 1 else Detail.MOMENTS)
    parts = *likelihood._widths(**values), likelihood._shifts(**values)
    log_weights, widths, shifts = (part.transpose(2, 0, 1)[..., None] for part in parts)
    return signal.plus_noise(np.exp(log_weights), shifts, widths)


def check_mean_exists(dof: float, scale: Scale) -> None:
    """Raise a ValueError if Student-t noise has no mean in the units of y.

    Undoing a warp of power λ raises the noise to the power 1 / λ, so the mean needs `dof · λ > 1`.
    A logarithm counts as λ = 0.
    """
    for warp, theta in scale.curves.values() or [(None, np.zeros(1))]:
        exponential = isinstance(warp, Log | Asinh) and warp.linear_above is None
        power = np.exp(theta).min() if isinstance(warp, BoxCox) else 1.0 - exponential
        if dof * power <= 1:
            under = f" under the {type(warp).__name__} warp" if power != 1 else ""
            raise ValueError(
                f"Student-t noise with dof={dof:.3g}{under} has no mean. Use predict_quantiles for "
                "the median and intervals, or noise=False."
            )
