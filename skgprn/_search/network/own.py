"""Each output's own GP, from which a network takes its observation model and its first kernel."""

from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.data import Data
from skgprn._model.network.model import FIRST_DOF, NetworkModel, Noise
from skgprn._model.network.observers import Observer
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters
from skgprn._predictive.latent import LatentPredictor
from skgprn._search.default_kernels import total
from skgprn._search.fit import Fitted, fit_outputs
from skgprn._search.priors import SAFE_NU
from skgprn._search.spec import Options, Spec
from skgprn.kernels import Kernel
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._library import with_noise
from skgprn.likelihoods import Gaussian, StudentT


def fit_alone(
    specs: list[Spec], data: Data, options: Options, rng: Any = None
) -> tuple[list[Fitted], Array]:
    """Return each output's fit by itself, and which cells (n, p) it set aside as codes."""
    columns = [
        data.of_columns([j]).on_rows(np.flatnonzero(~np.isnan(y))) for j, y in enumerate(data.y.T)
    ]
    fits = fit_outputs(specs, columns, options, rng)
    return fits, np.column_stack([np.isin(np.asarray(data.rows), fit.codes) for fit in fits])


def empty_network(
    table: Parameters, data: Data, gps: list[LatentPredictor], warped: list[bool], scales_rows: bool
) -> NetworkModel:
    """Return a network with no nodes, whose outputs are observed as in their own GPs.

    An output keeps its GP's warp, which is held, only where `warped` says so. With `scales_rows`,
    the outputs' Student-t noise becomes one scale for each row.
    """
    none, outputs = np.empty((len(gps), 0), int), _outputs(table, data, gps, warped)
    model = NetworkModel(table, data.X, outputs, [], Weights(none), none.ravel(), none.ravel())
    shifts, variances = np.zeros((2, *data.y.shape))
    ratios, observers = np.zeros(data.y.shape), {}
    values = outputs.standardise(table.start).values
    for j, gp in enumerate(gps):
        own: Any = gp.model
        rows, sites, gaussian = ~np.isnan(data.y[:, j]), own.row_sites(gp.x), own.measurements(gp.x)
        shifts[rows, j] = (gaussian.values if own.additive else values[rows, j]) - sites.values
        variances[rows, j] = (sites.noise - (gaussian.noise if own.additive else 0.0)).clip(0)
        if scales_rows:
            ratios[rows, j] = sites.noise / gaussian.noise
        elif type(own.likelihood) is not Gaussian:
            observers[j] = _observer(gp)
    if not scales_rows:
        cells = model.cells._replace(site_shift=shifts, site_variance=variances)
        return model.changed(cells=cells, noise=Noise(observers=observers))
    dof = getattr(gps[0].model.likelihood, "dof", None)
    cells = model.cells._replace(noise_scale=ratios.sum(axis=1) / (ratios > 0).sum(axis=1))
    return model.changed(cells=cells, noise=Noise(dof or FIRST_DOF, learns_dof=dof is None))


def without_tails(model: NetworkModel, outputs: list[int]) -> NetworkModel:
    """Return the model with Gaussian noise in these outputs."""
    kept = {j: own for j, own in model.noise.observers.items() if j not in outputs}
    shifts, variances = model.cells.site_shift.copy(), model.cells.site_variance.copy()
    shifts[:, outputs] = variances[:, outputs] = 0.0
    cells = model.cells._replace(site_shift=shifts, site_variance=variances)
    return model.changed(cells=cells, noise=model.noise._replace(observers=kept))


def _outputs(
    table: Parameters, data: Data, gps: list[LatentPredictor], warped: list[bool]
) -> Outputs:
    """Return the network's outputs, with the supports, units and held warps of their own GPs."""
    outputs = Outputs(data.y, data.y_err, [None] * len(gps), table)
    outputs.supports, outputs.anchor = {}, data.y
    for j, gp in enumerate(gps):
        own = gp.model.outputs
        if own.supports:
            outputs.supports[j] = own.supports[0]
        if warped[j] or not own.warps:
            outputs.centre[j], outputs.unit[j] = own.centre[0], own.unit[0]
        if warped[j] and own.warps:
            slots, prior = own.slots[0], gp.model.table
            outputs.warps[j] = own.warps[0]
            outputs.slots[j] = table.add(
                gp.x[slots], centre=prior.centre[slots], spread=prior.spread[slots],
                free=prior.free[slots],
            )  # fmt: skip
            table.free[outputs.slots[j]] = False
    outputs.positions = np.concatenate([outputs.positions, *outputs.slots.values()])
    return outputs.with_values(data.y, data.y_err, data.censored)


def _observer(gp: LatentPredictor) -> Observer:
    """Return the observation model that an output keeps from its own GP.

    Gaussian noise is left to the network, but Student-t noise keeps a scale of its own.
    """
    model = gp.model
    values, theta = dict(model.values(gp.x)), gp.x[model.likelihood_slots]
    if isinstance(model.likelihood, StudentT):
        return Observer(model.likelihood, values, np.append(theta, np.log(values["noise"])))
    if model.additive:
        values["noise"] = 0.0
    return Observer(model.likelihood, values, theta, gp.rate_limit)


def own_kernel(gp: LatentPredictor, binder: Binder, others: list[Kernel]) -> BoundKernel:
    """Return the GP's kernel plus the `others` and noise, bound to the network's table.

    Its hyperparameters start at the GP's fitted values, with the amplitudes standardised.
    """
    old, table = gp.model.kernels[0], binder.table
    binder.measured = gp.model.X, gp.model.outputs.y
    new = binder.bind(with_noise(as_kernel(total([old.settled(), *others]))))
    leaves = dict(zip(map(id, old.kernel._leaves()), map(id, new.kernel._leaves()), strict=False))
    places = {(id(slot.kernel), slot.name): slot.positions for slot in new.slots}
    for slot in old.slots:
        table.start[places[leaves[id(slot.kernel)], slot.name]] = gp.x[slot.positions]
    # The amplitudes that were copied are in the units of y.
    copied = {p for s in new.slots if id(s.kernel) in leaves.values() for p in s.positions.tolist()}
    amplitudes = sorted({term.amplitudes[0] for term in new.terms + new.noise} & copied)
    table.start[amplitudes] -= np.log(gp.model.outputs.unit[0])
    return new.with_smoothness(SAFE_NU)
