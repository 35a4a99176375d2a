"""Fit one GP under any likelihood: EP for its sites and L-BFGS for its hyperparameters, in turn.

Under `Contaminated` noise, each row's chance of being in the tail is held with its site, as in EM.
Otherwise a run of L-BFGS gains by moving rows to the tail, and the next one by moving them back.

Where every row is a Gaussian measurement there are no sites, and one run of L-BFGS is the fit.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.optimise import Limits, Optimum, maximise, safely
from skgprn._inference.site_update import SETTLED, SiteUpdate, cavity_of
from skgprn._model.latent import RowSites
from skgprn._model.process import ProcessModel
from skgprn._quadrature.convolution import Convolved
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.likelihoods import Gaussian, StudentT

_ROUGHLY = 2.0  # `SETTLED` times the root of the rows, where the hyperparameters will move anyway
_CONCAVE = 0.3  # the share of its lower bound's curvature that a site keeps at least
_KEPT = 0.3  # the share of its precision that an interval's site keeps at least, in one sweep
_SHIFTING = 0.15  # the share of the sites' total weight that may change, and they count as settled
_WEAKEST = 1e-8  # a standardised precision, which the solvers need positive
_MAX_SWEEPS = 30, 5  # in full, and roughly
_MAX_ROUNDS = 5, 25  # under the loose limits of a search, and otherwise
_ROUND = 12  # iterations of L-BFGS, after which the sites may be too stale to go on
_STALE = 5.0  # tolerances by which new sites must change the score, to call for another run
_LEAST_TOL = 0.05  # nats; a smaller gain is lost in the sites' own drift
_TAIL_TOL = 1.0  # the same in a search under heavy tails, where rows move in and out of the tail


def cavities(model: ProcessModel, x: Array, solver: Solver, left_out: Any = None) -> RowSites:
    """Return the mean and variance (n,) of each row's latent, given all the other rows.

    `left_out` is `solver.leaving_out(x)`, if that is at hand.
    """
    sites = model.sites(x)
    residual, total = left_out(sites) if left_out else solver.left_out(x, sites)
    values = sites.values[:, 0] + model.latent_means(x)
    noise = sites.noise[:, 0, 0] - model.white_variances(x)
    return cavity_of(RowSites(values, noise), residual, total)


def left_out_densities(model: ProcessModel, x: Array, solver: Solver) -> Array:
    """Return each row's log density given the others, in the units of y."""
    mean, variance = cavities(model, x, solver)
    convolved = model.convolve_rows(x, slice(None), mean[:, None], variance[:, None])
    return convolved.log_z[:, 0] + model.log_slopes(x)


def settled(model: ProcessModel, x: Array, choice: SolverChoice) -> ProcessModel:
    """Return the model with sites that roughly suit `x`, building a solver only if it has any."""
    if not model.needs_sites(x):
        return model
    return settle(model, x, model.solver(x, choice.for_learning()), roughly=True)


def settle(model: ProcessModel, x: Array, solver: Solver, roughly: bool = False) -> ProcessModel:
    """Run EP at fixed hyperparameters until the sites converge, and return the model with them."""
    rows = model.inexact_rows(x)
    if not len(rows):
        return model if model.is_exact else model.changed(held=None)
    update, left_out = SiteUpdate(), solver.leaving_out(x)
    tol = max(SETTLED, roughly * _ROUGHLY / np.sqrt(np.clip(len(rows), 200, 5000)))
    for sweeps_left in reversed(range(_MAX_SWEEPS[roughly])):
        cavity = cavities(model, x, solver, left_out).on_rows(rows)
        old = model.row_sites(x).on_rows(rows)
        tilted, tail_chance = _tilted(model, x, rows, cavity)
        new = update(cavity, old, tilted.slope, _precision(model, cavity, old, tilted))
        # Many weak sites can each change little, and yet change much together.
        weight = (cavity.noise / (cavity.noise + old.noise)).sum()
        is_steady = np.abs(update.sharpening).sum() < _SHIFTING * weight + tol
        converged = update.change < tol and is_steady
        if model.has_tail and not (converged or sweeps_left):
            new = old  # a last long step would leave the cavities stale, and the evidence far off
        model = model.with_sites(x, rows, new, cavity, tail_chance)
        if converged:
            break
    return model


def _tilted(
    model: ProcessModel, x: Array, rows: Array, cavity: RowSites
) -> tuple[Convolved, Array]:
    """Return `model.convolve_held`, with a curvature that is safe to follow.

    Under Student-t noise a curvature can be positive, and sites that follow it go round in cycles.
    So it keeps a share of that of EM's lower bound.
    """
    tilted, tail_chance = model.convolve_held(x, rows, cavity)
    if isinstance(model.likelihood, StudentT):
        mean, variance = cavity.values[:, None], cavity.noise[:, None]
        bound = model.convolve_rows(x, rows, mean, variance, concave=True).curvature[:, 0]
        tilted = tilted._replace(curvature=np.minimum(tilted.curvature, _CONCAVE * bound))
    return tilted, tail_chance


def _precision(model: ProcessModel, cavity: RowSites, old: RowSites, tilted: Convolved) -> Array:
    """Return the site precisions that match the tilted variances, within safe bounds."""
    log_z, slope, curvature = tilted
    wanted = -curvature / np.maximum(1 + cavity.noise * curvature, 1e-12)
    # A site with a slope and no precision has no maximum, so the squared slope stands in.
    wanted = np.maximum(np.where(wanted > 0, wanted, slope**2), _WEAKEST)
    if type(model.likelihood) is Gaussian:
        # Where many rows lie in one interval, each cavity is well inside it, and EP would flatten
        # all their sites at once.
        return np.maximum(wanted, _KEPT / old.noise)
    if model.counts:  # a site's peak must not imply a probability above 1
        return np.maximum(wanted, slope**2 / (2 * np.abs(log_z) + _WEAKEST))
    return wanted


def fit_with_sites(
    model: ProcessModel,
    x: Array,
    choice: SolverChoice,
    limits: Limits,
    metric: Any = None,
    target: float = -np.inf,
) -> Optimum[ProcessModel]:
    """Maximise as `maximise` does, but in short runs, and update the sites after each."""
    if not model.needs_sites(x):
        fit = maximise(model, x, choice, limits, metric, target)
        if not model.needs_sites(fit.x):  # as the noise falls, rounding can come to matter
            return fit
        x, metric = fit.x, fit.curvature(len(model.X))
    model, best, precise = settled(model, x, choice), None, bool(limits.tol < _LEAST_TOL)
    short = limits.loosened(_TAIL_TOL if model.has_tail and not precise else _LEAST_TOL, _ROUND)
    tol = short.tol * max(1.0, len(model.X) / 1000)
    for _ in range(min(_MAX_ROUNDS[precise], 1 + limits.max_iter // _ROUND)):
        stale = maximise(model, x, choice, short, metric)
        fit, metric = resettled(stale, precise), stale.curvature(len(model.X))
        if best and fit.score < best.score - tol:  # the run outran its sites: go a third as far
            fit = resettled(replace(stale, x=(2 * x + fit.x) / 3), precise)
        gain = fit.score - best.score if best else np.inf
        if best is None or gain > 0:
            best = fit
        sites_held = fit.converged and abs(fit.score - stale.score) < _STALE * tol
        if gain < tol or sites_held or fit.score + 3 * gain < target:
            return replace(best, converged=True)
        model, x = fit.model, fit.x
    return replace(fit, converged=not precise and limits.max_iter > _ROUND)


def resettled(fit: Optimum[ProcessModel], precise: bool = False) -> Optimum[ProcessModel]:
    """Return the fit with sites that suit its hyperparameters, and its score under them."""
    model = settle(fit.model, fit.x, fit.solver, roughly=not precise)
    value = safely(model.objective, fit.x, fit.solver)
    return replace(fit, model=model, value=value, score=value + model.prior(fit.x))
