"""Fit one GP under any likelihood: update its sites by EP, and its values by L-BFGS, in turn.

Where every row is a Gaussian measurement there are no sites, and one run of L-BFGS is all.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._inference.ep import matched
from skgprn._inference.optimise import Limits, Optimum, log_prior, maximise, safely
from skgprn._model.latent import RowSites, Tilted
from skgprn._model.process import ProcessModel
from skgprn._runtime import Array
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice

SETTLED = 0.01  # the root mean square of a sweep's change in the marginals, in their deviations
_ROUGHLY = 0.15  # the same, where the values are about to move anyway
_WEAKEST = 1e-8  # a standardised precision, which the solvers need positive
_MAX_SWEEPS = 40
_MAX_ROUNDS = 25
_ROUND = 12  # iterations of L-BFGS, after which the sites may be too stale to go on
_LEAST_TOL = 0.05  # nats; a smaller gain is lost in the sites' own drift


def cavities(model: ProcessModel, x: Array, solver: Solver) -> RowSites:
    """Return the mean and variance (n,) of each row's latent, given all the other rows."""
    sites = model.collapse(x).sites
    residual, total = solver.left_out(x, sites)
    noise = sites.noise[:, 0, 0] - model.white_variances(x)
    mean = sites.values[:, 0] + model.latent_means(x) - residual
    return RowSites(mean, np.maximum(total - noise, 1e-9 * total))


def settled(model: ProcessModel, x: Array, choice: SolverChoice) -> ProcessModel:
    """Return the model with sites that suit `x`."""
    if model.is_exact and not len(model.inexact_rows(x)):
        return model
    return settle(model, x, model.solver(x, choice.for_learning()), _ROUGHLY)[0]


def left_out_densities(model: ProcessModel, x: Array, solver: Solver) -> Array:
    """Return each row's log density given the others, in the units of y."""
    mean, variance = cavities(model, x, solver)
    convolved = model.convolve_rows(x, slice(None), mean[:, None], variance[:, None])
    return convolved.log_z[:, 0] + model.log_slopes(x)


def settle(
    model: ProcessModel, x: Array, solver: Solver, enough: float = SETTLED
) -> tuple[ProcessModel, float]:
    """Sweep until the sites change by less than `enough`; also return their first change."""
    rows, changes = model.inexact_rows(x), []
    if not len(rows):
        return model if model.is_exact else model.changed(held=None), 0.0
    damping, last = np.ones(len(rows)), np.zeros(len(rows))
    for _ in range(_MAX_SWEEPS):
        mean, variance = cavity = RowSites(*(part[rows] for part in cavities(model, x, solver)))
        # A mixture's own curvature can be positive, and sites that follow it go round in cycles.
        convolved = model.convolve_rows(x, rows, mean[:, None], variance[:, None], concave=True)
        log_z, slope, curvature = (part[:, 0] for part in convolved)
        tilted = Tilted(log_z, mean + variance * slope, variance * (1 + variance * curvature))
        values, noise = (part[rows] for part in model.row_sites(x))
        precision, linear = matched(mean, variance, tilted, _precision(variance, slope, curvature))
        marginal = 1 / variance + 1 / noise
        change = (tilted.mean - mean - (values - mean) / (noise * marginal)) * np.sqrt(marginal)
        widening = np.log((precision + 1 / variance) / marginal)
        changes.append(float(np.sqrt(np.mean(change**2 + widening**2 / 4))))
        # A site that swings back and forth takes shorter steps.
        swings = change * last < -0.5 * last**2
        damping, last = np.where(swings, damping / 2, np.minimum(1.2 * damping, 1)), change
        precision = damping * precision + (1 - damping) / noise
        linear = damping * linear + (1 - damping) * values / noise
        model = model.with_sites(x, rows, RowSites(linear / precision, 1 / precision), cavity)
        if changes[-1] < enough:
            break
    return model, changes[0]


def _precision(variance: Array, slope: Array, curvature: Array) -> Array:
    """Return the site precision that gives cavity and site together this curvature.

    Where there is none, the squared slope stands in, so that no site can promise an endless gain.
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
    model = settled(model, x, choice)
    short, last = limits.loosened(_LEAST_TOL, _ROUND), -np.inf
    tol = short.tol * max(1.0, len(model.X) / 1000)
    for _ in range(min(_MAX_ROUNDS, limits.max_iter)):
        fit = maximise(model, x, choice, short, metric)
        x, metric = fit.x, fit.curvature(len(model.X))
        model, change = settle(model, x, fit.solver, _ROUGHLY)
        value = safely(model.objective, x, fit.solver)
        score = value + log_prior(model, x, np.zeros(len(x)))
        gain, last = abs(score - last), score
        done = fit.converged and (change < _ROUGHLY / 3 or gain < tol)
        if done or score + 3 * gain < target:
            break
    return replace(fit, model=model, value=value, score=score, converged=done or gain < 10 * tol)
