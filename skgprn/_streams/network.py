"""Carry a fitted network over to other rows. `task` is a `_Task` of `_streams.resume`."""

from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.network_noise import is_gaussian, update_sites
from skgprn._inference.optimise import maximise
from skgprn._inference.unmixing import FEW_STEPS, Unmixing
from skgprn._inputs.data import Data
from skgprn._model.network.model import CellSites, NetworkModel, Volatility
from skgprn._predictive.base import Detail
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._search.effort import BETWEEN_SWEEPS
from skgprn._search.fit import Fitted
from skgprn._search.network.nodes import quick_rows
from skgprn._search.network.square import on_learning_rows
from skgprn._search.priors import TERM_ODDS
from skgprn._solvers.selection import Budget


def resume_network(task: Any, old: NetworkPredictor, data: Data) -> Fitted:
    """Give the new rows their sites, and relearn the hyperparameters if the task has limits."""
    x, converged, limits = old.states[0], True, task.limits
    mean, variance = old.separate_moments(data.X, Detail.MOMENTS)[:, :, 0].mT
    fresh = _first_sites(old, data)._replace(private_mean=mean, private_variance=variance)
    model = task.model_on(old.model, data)
    model.cells = CellSites(*map(task.joined, old.model.cells, fresh))
    if old.volatility:
        zeros = np.zeros((len(data.X), 1))
        flat = Data(data.schema, data.X, zeros, zeros + 1, [])
        volatility = Volatility(task.model_on(old.volatility.model, flat), old.volatility.states[0])
        model.noise = model.noise._replace(volatility=volatility)

    def learn(model: NetworkModel, x: Array) -> Array:
        nonlocal converged
        if model.is_square:
            em = Unmixing(on_learning_rows(model), x, task.choice, TERM_ODDS)
            return em.run(FEW_STEPS, limits).x
        budget = Budget.PRIVATE_STEP if model.private else Budget.NETWORK_STEP
        quick = task.choice.within(budget)
        step_limits = limits if is_gaussian(model) else limits.loosened(*BETWEEN_SWEEPS)
        fit = maximise(model.on_rows(quick_rows(model, quick)), x, quick, step_limits)
        converged = fit.converged or step_limits is not limits
        return fit.x

    # With few nodes and non-Gaussian noise, the hyperparameters are learned between sweeps.
    evidence, interleaved = 0.0, limits and not (is_gaussian(model) or model.is_square)
    if limits and not interleaved:
        x = learn(update_sites(model, x, task.choice, max_sweeps=FEW_STEPS).model, x)
    if limits or not is_gaussian(model):
        model, x, evidence = update_sites(model, x, task.choice, learn if interleaved else None)
    if limits:
        model = model.by_relevance(x)
    return Fitted(NetworkPredictor.of(model, x, task.choice, old.separate), evidence, converged)


def _first_sites(old: NetworkPredictor, data: Data) -> CellSites:
    """Return the new rows' starting sites.

    A count is not on the latent scale, so it gets a wide site at the output's mean.
    """
    model, x, cells = old.model, old.states[0], CellSites.plain(*data.y.shape)
    counts = [not observer.additive for observer in old.observing.each]
    z = model.outputs.standardise(x).scale.forward(data.y)[0][0]
    shifts = np.where(counts, np.nan_to_num(z) - x[model.offsets], 0.0)
    return cells._replace(site_shift=shifts, site_variance=cells.site_variance + counts)
