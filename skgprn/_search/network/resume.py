"""Carry a fitted network over to other rows. `task` is that of `_search.resume`."""

from typing import Any

import numpy as np

from skgprn._inference.network_noise import is_gaussian, update_sites
from skgprn._inference.optimise import maximise
from skgprn._inputs.data import Data
from skgprn._model.network.model import CellSites, NetworkModel, Volatility
from skgprn._predictive.base import Detail
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.network.private import with_cavities
from skgprn._runtime import Array
from skgprn._search.fit import Fitted
from skgprn._search.network.nodes import quick_rows
from skgprn._search.network.private import output_data
from skgprn._solvers.selection import Budget


def resume_network(task: Any, old: NetworkPredictor, data: Data) -> Fitted:
    x, converged = old.states[0], True
    mean, variance = old.separate_moments(data.X, Detail.MOMENTS)[:, :, 0].mT
    fresh = CellSites.plain(*data.y.shape)._replace(private_mean=mean, private_variance=variance)
    model = task.on(old.model, data)
    model.cells = CellSites(*map(task.after, old.model.cells, fresh))
    if old.volatility:
        zeros = np.zeros((len(data.X), 1))
        flat = Data(data.schema, data.X, zeros, zeros + 1, [])
        volatility = Volatility(task.on(old.volatility.model, flat), old.volatility.states[0])
        model.noise = model.noise._replace(volatility=volatility)
    model, gps, correction = _private(task, old, model, data)

    def learn(model: NetworkModel, x: Array) -> Array:
        nonlocal converged
        assert task.limits
        budget = Budget.PRIVATE_STEP if model.private else Budget.NETWORK_STEP
        quick = task.choice.within(budget)
        limits = task.limits if is_gaussian(model) else task.limits.loosened(0.1, 10)
        fit = maximise(model.on_rows(quick_rows(model, quick)), x, quick, limits)
        converged = fit.converged or limits is not task.limits
        return fit.x

    evidence = 0.0
    if task.limits and is_gaussian(model):
        x = learn(model, x)
    if task.limits or not is_gaussian(model):
        model, x, evidence = update_sites(model, x, task.choice, learn if task.limits else None)
    if task.limits:
        model = model.by_relevance(x)
    predictor = NetworkPredictor.of(model, x, task.choice, gps)
    return Fitted(predictor, evidence + correction, converged)


def _private(
    task: Any, old: NetworkPredictor, model: NetworkModel, data: Data
) -> tuple[NetworkModel, dict[int, Any], float]:
    """Hand each private GP that is solved separately what the nodes leave of the new values."""
    if not old.separate:
        return model, {}, 0.0
    x, new = old.states[0], model.on_rows(np.arange(len(model.X))[-len(data.X) :])
    nodes = model.latent_means(x, model.solver(x, task.choice), new.X).T
    known = (model.weights.at(x, new.X).mean[:, : len(nodes)] * nodes).sum(axis=1)
    gps, cavities, correction, values = {}, {}, 0.0, new.outputs.standardise(x)
    for j, process in old.separate.items():
        resumed = task.resume(process.predictor, output_data(new, values, data, j, known[j]))
        gps[j] = process._replace(predictor=resumed.predictor)
        if not np.isnan(model.outputs.y[:, j]).all():
            cavities[j] = gps[j].cavities()
            correction += resumed.evidence - cavities[j].log_density
    return with_cavities(model, cavities), gps, correction
