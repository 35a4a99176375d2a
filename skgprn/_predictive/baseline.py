"""The baseline: what a log-sum-exp model expects with no event.

The event latents are held at their prior means, as even ordinary rows include that much of them.
With the default kernels the background is conditioned again, only on the rows outside events, as in
Farrington's method. Otherwise the rows of a long event would pull the background their way, since
EP's sites count them as independent.
"""

from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._inference.isolated import isolated_log_density
from skgprn._inputs.rows import row_keys
from skgprn._model.latent import RowSites
from skgprn._predictive.base import CELLS, Detail
from skgprn._predictive.latent import Component, LatentPredictor
from skgprn._predictive.mixtures import total_moments
from skgprn._solvers.labels import distinct_rows, label_columns, within_series
from skgprn._solvers.simulation import draw_prior
from skgprn.kernels._factors import MaternFactor
from skgprn.kernels._terms import Term

_EDGE = 0.25  # the least effect that puts a row in an event, in its deviations with no event
_STEP_SCORE = 2.33  # the z-score of a step that chance exceeds in one window of a hundred
_ABSORBED = 0.75  # the share of such a step that the background must take up, for a warning
_FLAT = 1e8  # the noise variance of a site that carries no information
_HELD = 1e-12  # the variance of an event latent that is held at one value
_N_PROBES = 32  # prior draws of the shared terms, for Monte Carlo estimates of their effect


def _solve(background: Component, vectors: Array) -> Array:
    """Apply C⁻¹ to vectors (c, n), where C is the kernel plus site noise in the first state."""
    noise, x, X = background.sites(0).noise, background.states[0], background.model.X
    smoothed = background.solver.smooth(x, noise, vectors[:, :, None], X)
    return (vectors - smoothed[:, :, 0]) / noise[:, 0, 0]


def _scaled(term: Term, share: float) -> Term:
    """Return the term with its variance multiplied by `share`."""
    return replace(term, log_unit=term.log_unit - np.log(max(share, 1 / _FLAT)) / 2)


class EventFreeBackground(Component):
    """The background given the rows outside events.

    Each series of a panel is fitted with its own independent Matérn terms, because a term common to
    all series would absorb the events that they share. Real series do move together, so here the
    common share of those terms' variance is estimated, from the rows outside events.
    """

    @cached_property
    def _materns(self) -> list[Term]:
        """The Matérn terms that are independent between the series."""
        terms = self.model.kernels[0].terms
        return [t for t in terms if label_columns(t) and isinstance(t.factors[0], MaternFactor)]

    @cached_property
    def shared_terms(self) -> list[Term]:
        """The part of the Matérn terms that all series have in common; empty if there is none."""
        X, x = self.model.X, self.states[0]
        if not (shared := [within_series(term, label_columns(term)) for term in self._materns]):
            return []
        # The method of moments: compare the products of two series' residuals at one time with
        # what they would be if all of those terms' variance were shared.
        probes = draw_prior(shared, x, X, _N_PROBES, np.random.default_rng(0))
        residuals = _solve(self, np.hstack([self.sites(0).values, probes]).T)
        times = distinct_rows(shared, x, X)[1]
        found, *probed = (r @ (np.bincount(times, r)[times] - r) for r in residuals)
        if min(found, sum(probed)) <= 0:
            return []
        return [_scaled(term, found / np.mean(probed)) for term in shared]

    def latent_draws(self, state: int, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return joint draws by Matheron's rule, from a prior that includes the shared terms.

        Each is the posterior mean plus the error that the fitted smoother makes on a prior draw.
        """
        if not self.shared_terms:
            return super().latent_draws(state, X, count, rng)
        x, (values, noise), n = self.states[state], self.sites(state), len(self.model.X)
        own = 1 - self.shared_terms[0].variance(x) / self._materns[0].variance(x)
        terms = [_scaled(t, own) if t in self._materns else t for t in self.model.kernels[0].terms]
        rows, out = np.vstack([self.model.X, X]), np.empty((count, len(X), 1))
        for some in chunks(count, CELLS // len(rows)):
            drawn = draw_prior(terms + self.shared_terms, x, rows, len(out[some]), rng).T[..., None]
            seen = rng.normal(drawn[:, :n], np.sqrt(noise[:, 0]))
            out[some] = drawn[:, n:] + self.solver.smooth(x, noise, values - seen, X)
        return out


class Baseline(LatentPredictor):
    """A fitted model's predictor with no event, and the events' effects on its training rows."""

    _n_drawn = 1  # only the background

    def __init__(self, fitted: LatentPredictor) -> None:
        super().__init__(fitted.components, fitted.weights)
        # A copy, as a reference to `fitted` would keep its entry in `_BASELINES` alive for ever.
        self._fitted = LatentPredictor(fitted.components, fitted.weights)
        background, *events = fitted.components
        if self.model.link.isolated_ and background.held:
            sites = RowSites(background.held.values, background.held.noise + _FLAT * self.signs**2)
            background = EventFreeBackground(self.model, 0, background.solver, self.states, sites)
            self.components = [background, *events]

    def _without_events(self, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the latents' means and variances (S, n, K) with the events at their prior mean."""
        is_event, prior = np.arange(mean.shape[2]) > 0, self.latent_constants[0]
        return np.where(is_event, prior, mean), np.where(is_event, _HELD, variance)

    @cached_property
    def effects(self) -> tuple[Array, Array]:
        """What events add to each training row's expected y, and y's deviation with no event.

        A row that is more probably an isolated event is raised all the way to its own y.
        """
        model, x = self.model, self.states[0]
        rise, deviation = np.empty((2, len(model.X)))
        for rows, mean, variance in self._fitted.marginals(model.X, noise=True):
            own = model.on_rows(np.arange(rows.start, rows.stop))
            no_events, held = self._without_events(mean, variance)
            with_events = self.mixture(own.X, self.linked(mean, held), True, Detail.MOMENTS)
            without = self.mixture(own.X, self.linked(no_events, held), True, Detail.MOMENTS)
            ordinary, deviation[rows] = np.squeeze(without.moments(), 2)
            isolated = isolated_log_density(own, x) > own.tilted(x, mean[0], variance[0]).rows[0]
            raised = np.where(isolated, own.outputs.y[:, 0], with_events.expectation()[:, 0])
            rise[rows] = raised - ordinary
        return rise, np.hypot(deviation, model.outputs.y_err[:, 0])

    @cached_property
    def signs(self) -> Array:
        """For each training row: 1 in a peak, -1 in a dip, and 0 outside events."""
        (rise, deviation), link = self.effects, self.model.link
        signs = np.sign(rise) * (np.abs(rise) > _EDGE * deviation)
        if getattr(link, "gap", None):
            return signs
        return signs * (signs * link.units_[0] > 0)  # without a gap, events have only one sign

    @property
    def shared_terms(self) -> list[Term]:
        return getattr(self.components[0], "shared_terms", [])

    def exceedance(self, X: Array, y: Array, y_err: Array) -> Array:
        """Return the probability (n,) of a value at or above y (n, 1)."""
        outputs = self.model.outputs.with_values(y, y_err, np.ones(y.shape))
        model, out = self.model.changed(X=X, outputs=outputs), np.zeros(len(X))
        for rows, *latents in self.marginals(X, noise=True):
            states = zip(self.weights, self.states, *self._without_events(*latents), strict=True)
            for weight, x, mean, variance in states:
                # With the events held, the link's value is one Gaussian, or very nearly.
                z = model.link._gaussian_sum(mean, variance, x[model.link_slots])
                weights = np.exp(z.log_weights)[:, None]
                centre, deviation = total_moments(z.mean.T, np.sqrt(z.variance.T), weights)
                tails = model.convolve_rows(x, rows, centre[:, None], deviation[:, None] ** 2)
                out[rows] += weight * np.exp(tails.log_z[:, 0])
        return out.clip(max=1)

    def rests_on(self, X: Array) -> bool:
        """Say whether the background may have absorbed a lasting change of level in these rows.

        That is so if a step over the rows is significant by a score test, and the fitted background
        would follow most of such a step.
        """
        model, fitted = self.model, self._fitted.components[0]
        columns = tuple(j for j in range(X.shape[1]) if j != model.exposure)
        step = 1.0 * np.isin(row_keys(model.X, columns), row_keys(X, columns))
        if not (model.link.isolated_ and step.any()):
            return False
        (solved,), (values, noise) = _solve(fitted, step[None]), fitted.sites(0)
        rng = np.random.default_rng(0)
        shared = solved @ draw_prior(self.shared_terms, self.states[0], model.X, _N_PROBES, rng)
        score = solved @ values[:, 0] / np.sqrt(abs(solved @ step) + np.mean(shared**2))
        missed = (solved * noise[:, 0, 0]) @ step / step.sum()
        return bool(abs(score) > _STEP_SCORE and 1 - missed > _ABSORBED)


_BASELINES: WeakKeyDictionary[LatentPredictor, Baseline] = WeakKeyDictionary()


def baseline_of(predictor: LatentPredictor) -> Baseline:
    """Return the baseline, which is made once for each fit."""
    if predictor not in _BASELINES:
        _BASELINES[predictor] = Baseline(predictor)
    return _BASELINES[predictor]
