"""Fit several latents under a link: EP from flat sites and a few starts, of which the best goes on.

No rule picks out beforehand which latent explains which row.
"""

from collections.abc import Iterator

import numpy as np

from skgprn._inference.ep import Propagation
from skgprn._inference.optimise import Effort
from skgprn._inputs.data import Data
from skgprn._model.latent import LatentModel
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn._search import components
from skgprn._search.spec import Spec, WorkingData, outputs_for, working_data
from skgprn._search.subsets import subset
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels import Kernel, White
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._defaults import Layout, default_kernel
from skgprn.kernels._factors import MaternFactor, RationalFactor
from skgprn.kernels._terms import column_weights
from skgprn.likelihoods import Poisson
from skgprn.links import Link, LogSumExp

_EVENT_DEPTH, _DEPTH_SPREAD = 2.5, 0.75  # an event's mean lies this many amplitudes below the data
_TRIAL_SWEEPS = 15
_LEARNED_ROWS = 1000, 20_000  # on which the values are learned, with a costly and a cheap solver


def roughness(kernel: BoundKernel, X: Array, x: Array) -> float:
    """Return a latent's typical change over the spread of the inputs, cycles aside."""
    local = MaternFactor | RationalFactor
    terms = [term for term in kernel.terms if any(isinstance(f, local) for f in term.factors)]
    return float(np.linalg.norm(column_weights(terms, x, X.shape[1]) * X.std(axis=0)))


def _kernels(spec: Spec, link: Link, layout: Layout, height: float) -> list[Kernel]:
    if spec.kernels:
        return [as_kernel(kernel) for kernel in spec.kernels]
    if isinstance(link, LogSumExp):
        first = components.background_kernel(layout, link.unit_, spec.counts)
        others = components.event_kernels(layout, spec.n_latents - 1, height)
    else:
        first, *others = (default_kernel(layout) for _ in range(spec.n_latents))
    if isinstance(spec.likelihood, Poisson):
        first += components.overdispersion(abs(link.units_[0]))
    return [first, *others]


def build(spec: Spec, data: Data, working: WorkingData, sign: float = 1.0) -> LatentModel:
    """Return the model, with its start in its table. A `sign` of -1 turns the latents over."""
    assert spec.likelihood
    table, events = Parameters(), isinstance(spec.link, LogSumExp)
    outputs = outputs_for(spec, working, table)
    link = spec.link._bind(spec.n_latents, outputs.centre[0], outputs.unit[0])
    link.units_ = sign * link.units_
    link_slots = link._parameters(table, spec.counts)
    # For measurements an event must be able to reach the highest of them, whatever η is.
    height = components.EVENT_AMPLITUDE * (1.0 if spec.counts else 1.25 * link.unit_)
    binder = Binder(
        data.schema, data.X, table, measured=(data.X, working.data.y), sampled=spec.sampled,
        hold=spec.hold, reserved=spec.exposure,
    )  # fmt: skip
    given, kernels = _kernels(spec, link, Layout(data.schema, data.X, spec.exposure), height), []
    for k, kernel in enumerate(given):
        if all(isinstance(leaf, White) for leaf in kernel._leaves()):
            raise ValueError(
                "Each kernel needs a term other than White; Constant() is the simplest."
            )
        binder.unit = abs(link.units_[k])
        kernels.append(binder.bind(kernel, afresh=not k or repr(kernel) != repr(given[0])))
    depths, spreads = np.zeros(len(kernels)), np.full(len(kernels), 2.0)
    if events:
        steadiest = np.argmin([roughness(kernel, data.X, table.start) for kernel in kernels])
        kernels.insert(0, kernels.pop(0 if spec.kernels is None else steadiest))
        for k, event in enumerate(kernels[1:], 1):
            own = event.open_amplitudes
            table.start[own] = table.centre[own] = np.log(height)
            table.spread[own] = components.EVENT_AMPLITUDE_SPREAD
            amplitude = np.sqrt(sum(term.variance(table.start) for term in event.terms))
            depths[k], spreads[k] = _EVENT_DEPTH * amplitude, _DEPTH_SPREAD * amplitude
    means = table.add(-depths, spread=spreads, step=np.where(depths > 0, spreads / 3, 0.5))
    binder.unit = link.unit_
    noise = binder.bind(White()) if spec.additive else None
    slots = spec.likelihood._parameters(table)
    if working.theta is not None:
        table.start[slots] = table.centre[slots] = working.theta
    outputs = outputs.with_values(data.y, data.y_err, data.censored)
    return LatentModel(
        table, data.X, outputs, kernels, means, link, link_slots, spec.likelihood, slots, noise,
        spec.exposure,
    )  # fmt: skip


def _starts(spec: Spec, data: Data) -> Iterator[tuple[LatentModel, Array]]:
    """Yield peaks and dips where the sign is open, each with a long and a short first latent."""
    working, link = working_data(spec, data), spec.link
    open_sign = isinstance(link, LogSumExp) and link.scale == "auto" and not spec.counts
    for sign in (1.0, -1.0)[: 1 + open_sign]:
        model = build(spec, data, working, sign)
        x, lengths = model.table.start.copy(), model.kernels[0].lengths
        yield model, x
        if len(lengths):
            yield model, x - np.log(4) * np.isin(np.arange(len(x)), lengths)


def fit_several(spec: Spec, data: Data, choice: SolverChoice, effort: Effort) -> Propagation:
    starts, choice = list(_starts(spec, data)), choice.within(Budget.SUBSET)
    model, x = starts[0]
    for kernel in model.kernels:
        choice.check([kernel.terms], len(data.X))
    rows = subset(data.X, data.y, _LEARNED_ROWS[1])
    runs = [Propagation(model.on_rows(rows), x, choice) for model, x in starts]
    if len(rows) > 1.5 * _LEARNED_ROWS[0] and not all(s.is_cheap for s in runs[0].solvers):
        rows = subset(data.X, data.y, _LEARNED_ROWS[0])
        runs = [Propagation(model.on_rows(rows), x, choice) for model, x in starts]
    sweeps = _TRIAL_SWEEPS
    while runs[1:]:  # successive halving
        runs = sorted((run.run(effort, sweeps) for run in runs), key=lambda run: -run.last.score)
        runs, sweeps = runs[: len(runs) // 2], 2 * sweeps
    best = runs[0].run(effort)
    if len(rows) == len(data.X):
        return best
    whole = best.model.changed(X=model.X, outputs=model.outputs)
    final = Propagation(whole, best.x, choice, pace=0.0).run(effort)
    final.converged &= best.converged
    return final
