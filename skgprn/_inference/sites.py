"""Fit one GP under any likelihood: EP for its sites and L-BFGS for its hyperparameters, in turn.

Under `Contaminated` noise, each row's chance of being in the tail is held with its site, as in EM.
Otherwise a run of L-BFGS gains by moving rows to the tail, and the next one by moving them back.

Where every row is a Gaussian measurement there are no sites, and one run of L-BFGS is all.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._inference.ep import matched
from skgprn._inference.optimise import Limits, Optimum, maximise, safely
from skgprn._model.latent import RowSites, Tilted
from skgprn._model.process import ProcessModel
from skgprn._runtime import Array
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.likelihoods import Gaussian, StudentT

_SETTLED = 0.01  # the root mean square of a sweep's change in the marginals, in their deviations
_ROUGHLY = 2.0  # the root of its sum of squares, where the hyperparameters will move anyway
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
    sites = model.collapse(x).sites
    residual, total = left_out(sites) if left_out else solver.left_out(x, sites)
    noise = sites.noise[:, 0, 0] - model.white_variances(x)
    mean = sites.values[:, 0] + model.latent_means(x) - residual
    return RowSites(mean, np.maximum(total - noise, 1e-9 * total))


def settled(model: ProcessModel, x: Array, choice: SolverChoice) -> ProcessModel:
    """Return the model with sites that suit `x`."""
    if model.is_exact and not len(model.inexact_rows(x)):
        return model
    return settle(model, x, model.solver(x, choice.for_learning()), roughly=True)


def left_out_densities(model: ProcessModel, x: Array, solver: Solver) -> Array:
    """Return each row's log density given the others, in the units of y."""
    mean, variance = cavities(model, x, solver)
    convolved = model.convolve_rows(x, slice(None), mean[:, None], variance[:, None])
    return convolved.log_z[:, 0] + model.log_slopes(x)


def settle(model: ProcessModel, x: Array, solver: Solver, roughly: bool = False) -> ProcessModel:
    """Sweep until the sites hardly change.

    Where many rows say the same, each one's cavity lies well inside its interval, and EP would
    flatten all their sites at once. So those sites weaken only gradually.
    """
    rows = model.inexact_rows(x)
    if not len(rows):
        return model if model.is_exact else model.changed(held=None)
    damping, last, left_out = np.ones(len(rows)), np.zeros(len(rows)), solver.leaving_out(x)
    enough = max(_SETTLED, roughly * _ROUGHLY / np.sqrt(np.clip(len(rows), 200, 5000)))
    kept = _KEPT * (type(model.likelihood) is Gaussian)
    for sweep in range(1, _MAX_SWEEPS[roughly] + 1):
        every = cavities(model, x, solver, left_out)
        mean, variance = cavity = RowSites(*(part[rows] for part in every))
        (log_z, slope, curvature), wild = _convolved(model, x, rows, cavity)
        tilted = Tilted(log_z, mean + variance * slope, variance * (1 + variance * curvature))
        values, noise = sites = RowSites(*(part[rows] for part in model.row_sites(x)))
        wanted = np.maximum(_precision(variance, slope, curvature), kept / noise)
        if model.counts:  # a probability cannot exceed 1, so no site may promise more than that
            wanted = np.maximum(wanted, slope**2 / (2 * np.abs(log_z) + _WEAKEST))
        precision, linear = matched(mean, variance, tilted, wanted)
        marginal = 1 / variance + 1 / noise
        change = (tilted.mean - mean - (values - mean) / (noise * marginal)) * np.sqrt(marginal)
        widening = np.log((precision + 1 / variance) / marginal)
        is_settled = np.mean(change**2 + widening**2 / 4) < enough**2
        is_settled &= np.abs(widening).sum() < _SHIFTING * (1 / (noise * marginal)).sum() + enough
        if sweep == _MAX_SWEEPS[roughly] and model.has_tail and not is_settled:
            # A further long step would leave the cavities stale, and the evidence far off.
            return model.with_sites(x, rows, sites, cavity, wild)
        # A site that swings back and forth takes shorter steps.
        swings = change * last < -0.5 * last**2
        damping, last = np.where(swings, damping / 2, np.minimum(1.2 * damping, 1)), change
        precision = damping * precision + (1 - damping) / noise
        linear = damping * linear + (1 - damping) * values / noise
        model = model.with_sites(x, rows, RowSites(linear / precision, 1 / precision), cavity, wild)
        if is_settled:
            break
    return model


def _convolved(model: ProcessModel, x: Array, rows: Array, cavity: RowSites) -> tuple[Array, Array]:
    """Return the rows' log normalisers, slopes and curvatures (3, n), and their `wild`.

    Under Student-t noise a curvature can be positive, and sites that follow it go round in cycles.
    So it keeps a share of that of EM's lower bound.
    """
    found, wild = model.convolve_held(x, rows, cavity)
    if isinstance(model.likelihood, StudentT):
        mean, variance = cavity.values[:, None], cavity.noise[:, None]
        bound = model.convolve_rows(x, rows, mean, variance, concave=True)
        found[2] = np.minimum(found[2], _CONCAVE * bound.curvature[:, 0])
    return found, wild


def _precision(variance: Array, slope: Array, curvature: Array) -> Array:
    """Return the site precision that gives cavity and site together this curvature.

    Where there is none, the squared slope stands in, as a site with a slope alone has no maximum.
    """
    wanted = -curvature / np.maximum(1 + variance * curvature, 1e-12)
    return np.maximum(np.where(wanted > 0, wanted, slope**2), _WEAKEST)


def fit_with_sites(
    model: ProcessModel,
    x: Array,
    choice: SolverChoice,
    limits: Limits,
    metric: Any = None,
    target: float = -np.inf,
) -> Optimum[ProcessModel]:
    """`maximise`, with the sites brought up to date between short runs."""
    if model.is_exact and not len(model.inexact_rows(x)):
        fit = maximise(model, x, choice, limits, metric, target)
        if not len(model.inexact_rows(fit.x)):
            return fit
        x, metric = fit.x, fit.curvature(len(model.X))
    model, short, best = settled(model, x, choice), limits.loosened(_LEAST_TOL, _ROUND), None
    precise = bool(limits.tol < _LEAST_TOL)
    if model.has_tail and not precise:
        short = short.loosened(_TAIL_TOL)
    tol = short.tol * max(1.0, len(model.X) / 1000)
    for _ in range(min(_MAX_ROUNDS[precise], 1 + limits.max_iter // _ROUND)):
        promised = maximise(model, x, choice, short, metric)
        fit, metric = resettled(promised, precise), promised.curvature(len(model.X))
        if best and fit.score < best.score - tol:  # the run went where its sites no longer held
            fit = resettled(replace(promised, model=model, x=(2 * x + fit.x) / 3), precise)
        gain = fit.score - best.score if best else np.inf
        best = fit if gain > 0 or not best else best
        as_promised = fit.converged and abs(fit.score - promised.score) < _STALE * tol
        if gain < tol or as_promised or fit.score + 3 * gain < target:
            return replace(best, converged=True)
        model, x = fit.model, fit.x
    return replace(fit, converged=not precise and limits.max_iter > _ROUND)


def resettled(fit: Optimum[ProcessModel], precise: bool = False) -> Optimum[ProcessModel]:
    """Return the fit with sites that suit its hyperparameters, and its score under them."""
    model = settle(fit.model, fit.x, fit.solver, roughly=not precise)
    value = safely(model.objective, fit.x, fit.solver)
    score = value + model.prior(fit.x)
    return replace(fit, model=model, value=value, score=score)
