"""The posterior of a latent model, over its hyperparameters and site-whitened latents.

The first sites are EP's. The warm-up replaces them with K by K ones, from the Gauss-Newton
curvature of the rows averaged over its draws, since a link ties the latents of a row together.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from skgprn._inference.mcmc.diagnostics import monitored_rows
from skgprn._inference.mcmc.hmc import Density, Excess, InnerPlan, Metric, Target
from skgprn._inference.mcmc.rows import NUDGE, Rows
from skgprn._inference.mcmc.whitening import Noise, Whitening, apply
from skgprn._inference.optimise import curvature_root, log_prior, safely
from skgprn._model.latent import LatentModel, RowSites
from skgprn._runtime import Array
from skgprn._solvers.contract import FactoringSolver
from skgprn._solvers.expansions import Expanded
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._terms import diagonal

_MAX_FEATURES = 1200  # over all latents
_FIRST_MARGIN = 0.4  # in log length scales, before the chains have shown their range
_WEAKEST = 1e-4  # a site's least precision, as a share of the prior's
_CURVATURE_STEP = 1e-3  # in z, for second differences


class MovingSites(NamedTuple):
    """`values + drift · (change of the link's and likelihood's values) ~ N(F, 1 / precision)`."""

    precision: Array  # (n, K, K)
    values: Array  # (n, K)
    drift: Array  # (n, K, those values)


def own_positions(model: LatentModel) -> Array:
    return model.row_positions[model.table.free[model.row_positions]]


def prior_variances(model: LatentModel, x: Array) -> Array:
    """Return each latent's mean variance (K,), without its White noise."""
    return np.array([diagonal(k.terms, x, model.X)[0].mean() for k in model.kernels]) + 1e-100


def _nudged(x: Array, positions: Array) -> Array:
    return x + NUDGE * np.eye(len(x))[positions]


class LatentTarget(Target):
    """`xs` are typical values of `x`, for which the solver must be accurate."""

    def __init__(
        self,
        model: LatentModel,
        choice: SolverChoice,
        xs: Array,
        sites: MovingSites,
        solver: FactoringSolver | Expanded | None = None,
    ) -> None:
        self.model, self.choice, self.x, self.free = model, choice, xs.mean(axis=0), model.free
        self.sites, self.noise, self.own = sites, Noise(sites.precision), own_positions(model)
        self.rows, self.cost = monitored_rows(len(model.X)), sites.values.size
        if len(model.kernels) > 1:
            # Events must have time to come and go, and a step must survive one that is new.
            self.inner_plan = InnerPlan(n_trajectories=2, duration=3.0, longest_step=0.4)
        self.solver = solver or self._solver(xs)
        self.n_white = self._whitening(self.x).size

    @classmethod
    def after_ep(
        cls, model: LatentModel, choice: SolverChoice, x: Array, sites: RowSites
    ) -> "LatentTarget":
        values, noise = sites
        drift = np.zeros((*values.shape, len(own_positions(model))))
        precision = np.eye(noise.shape[1]) / noise[:, None]
        return cls(model, choice, x[None], MovingSites(precision, values, drift))

    def _solver(self, xs: Array) -> FactoringSolver | Expanded:
        model, x, latents = self.model, self.x, [kernel.terms for kernel in self.model.kernels]
        margin = np.clip(2.5 * xs.std(axis=0), 0.2, 1.2) if len(xs) > 1 else _FIRST_MARGIN
        low, high = x - margin * model.table.free, x + margin * model.table.free
        if self.choice.name in ("auto", "low_rank"):
            room = min(_MAX_FEATURES, 2**26 // len(model.X), max(self.cost, 100))
            if expanded := Expanded.of(latents, model.X, model.table.free, low, high, room):
                return expanded
        noise = 1 / np.einsum("nkk->nk", self.sites.precision).mean(axis=0)
        solver = self.choice.build(latents, model.X, x, noise + model.white_variances(x))
        assert isinstance(solver, FactoringSolver)
        return solver

    def _whitening(self, x: Array) -> Whitening:
        return Whitening(self.solver, self.noise, x, self.model.white_variances(x))

    def _values(self, x: Array) -> Array:
        return self.sites.values + np.dot(self.sites.drift, (x - self.x)[self.own])

    def density(self, hyper: Array, white: Array) -> Density:
        model, x, grad = self.model, self.expand(hyper), np.zeros(len(self.x))
        means = model.latent_means(x)
        drawn = self._whitening(x).draw(self._values(x) - means, white)
        F = drawn.latents + means
        fit, slopes = Rows(model, x)(F)
        by_values, by_variances = drawn.adjoint(slopes, grad)
        grad[model.means] += (slopes - by_values).sum(axis=0)
        grad[self.own] += np.tensordot(by_values, self.sites.drift)
        grad[self.own] += [
            (Rows(model, moved)(F)[0] - fit) / NUDGE for moved in _nudged(x, self.own)
        ]
        for kernel, by_variance in zip(model.kernels, by_variances, strict=True):
            kernel.pull_noise(x, by_variance, grad)
        value = fit + drawn.correction + log_prior(model, x, grad)
        return Density(value, grad[self.free], F, fit, partial(self._whitening, x))

    def initial_metric(self) -> Metric:
        """Take the curvature of EP's evidence, with its sites held."""
        centre, white = self.x[self.free], np.zeros(self.n_white)
        guess = np.diag(self.model.table.step[self.free])
        return Metric(
            centre, curvature_root(lambda move: self.density(centre + move, white).by_hyper, guess)
        )

    def excess(self, hyper: Array) -> Excess:
        x = self.expand(hyper)
        rows, values = Rows(self.model, x), self._values(x)

        def excess(F: Array) -> tuple[float, Array]:
            (fit, slopes), misfit = rows(F), F - values
            weighted = apply(self.noise.precision, misfit)
            return fit + 0.5 * np.vdot(misfit, weighted), slopes + weighted

        return excess

    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        theta = self.expand(hyper)[self.model.link_slots]
        return self.model.link._standardised(latents[self.rows].T.copy(), theta)

    def adapted(self, hypers: Array, latents: Array) -> "LatentTarget":
        """The sites' posterior mean is a Newton step from the draws.

        Where that overshoots, it is damped as in Levenberg and Marquardt's method.
        """
        xs, model, centre = self.expand(hypers), self.model, latents.mean(axis=0)
        x, solver = xs.mean(axis=0), None
        precision, slopes, drift = _curvature(model, x, latents)
        usual = Rows(model, x)(latents[-1])[0]
        for damping in (0.0, 0.1, 1.0, 10.0, 1e3):
            firm = precision + damping * np.eye(centre.shape[1])
            values = centre + np.linalg.solve(firm, slopes[:, :, None])[:, :, 0]
            target = LatentTarget(model, self.choice, xs, MovingSites(firm, values, drift), solver)
            solver = target.solver
            if safely(target._central_fit) > usual - self.slack:
                break
        return target

    def _central_fit(self) -> float:
        return self.density(self.x[self.free], np.zeros(self.n_white)).fit


def _curvature(model: LatentModel, x: Array, latents: Array) -> tuple[Array, Array, Array]:
    """Return the rows' curvature, slopes and drift, averaged over draws (S, n, K)."""
    rows, (n_draws, n, n_latents) = Rows(model, x), latents.shape
    others = [Rows(model, moved) for moved in _nudged(x, own_positions(model))]
    precision, drift = np.zeros((n, n_latents, n_latents)), np.zeros((n, n_latents, len(others)))
    slopes, presence, squares = np.zeros((3, n, n_latents))
    for F in latents:
        z, shares = rows.linked(F)
        _, score, curvature = rows.around(z, _CURVATURE_STEP)
        weighted = shares * np.maximum(-curvature, 0)[:, None] / n_draws
        precision += weighted[:, :, None] * shares[:, None]
        slopes += shares * score[:, None] / n_draws
        presence += np.abs(shares) / n_draws
        squares += shares**2 / n_draws
        for j, other in enumerate(others):
            drift[:, :, j] += weighted * ((z - other.linked(F)[0]) / NUDGE)[:, None]
    own = np.einsum("nkk->nk", precision)
    own += _WEAKEST / (prior_variances(model, x) + model.white_variances(x)) + 1e-6 * own
    drift = np.linalg.solve(precision, drift)
    # A latent that shows in only some of the draws must be free to leave: a weaker site.
    firmness = np.clip(1.1 * presence**2 / (squares + 1e-300), 0.4, 1.0)
    return precision * firmness[:, :, None] * firmness[:, None], slopes, drift
