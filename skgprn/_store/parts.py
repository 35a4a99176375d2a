"""The records of what all models are made of: states, kernels, outputs and solvers.

A model's record has its `states` (S, P), and their `prior` as the rows of the parameter table. Each
public part names the columns that hold its values, so today's defaults and order do not matter.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs import Schema
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters
from skgprn._predictive.base import Conditioned
from skgprn._solvers import Latents, Solver
from skgprn._solvers.contract import Means
from skgprn._solvers.dense import DenseMeans, DenseSolver
from skgprn._solvers.low_rank import FeatureMeans, LowRankSolver
from skgprn._solvers.markov.plan import Plan
from skgprn._solvers.markov.solver import MarkovSolver
from skgprn._solvers.neighbors.solver import NeighborSolver
from skgprn._store.record import Record
from skgprn.kernels._binding import Binder, Default
from skgprn.kernels._bound import BoundKernel, Slot
from skgprn.kernels._series import SeriesFactors

_FEW_STATES = 9  # a sampled model has far more, whose coefficients would outweigh its data
_NEIGHBOURS = "block", "n_neighbors", "has_exact_mean", "n_jobs"


def describe_model(model: Any, states: Array) -> Record:
    """Return what the records of all models have."""
    table, outputs = model.table, model.outputs
    return {
        "X": model.X,
        "states": states,
        "prior": np.array([table.start, table.centre, table.spread, table.step, table.free]),
        "pools": list(table._groups),
        "outputs": {
            "y": outputs.y,
            "y_err": outputs.y_err,
            "censored": outputs.censored,
            "centre": outputs.centre,
            "unit": outputs.unit,
            "supports": outputs.supports,
            "warps": [(j, warp, outputs.slots[j]) for j, warp in outputs.warps.items()],
        },
    }


def describe_kernel(bound: BoundKernel) -> Record:
    places = {id(leaf): place for place, leaf in enumerate(bound.kernel._leaves())}
    return {
        "kernel": bound.settled(),
        "log_unit": [*bound.terms, *bound.noise][0].log_unit,
        "values": [(places[id(s.kernel)], s.name, s.positions.tolist()) for s in bound.slots],
        "origins": [factor.origin.tolist() for term in bound.terms for factor in term.factors],
        "lengths": bound.lengths.tolist(),
        "signal": bound.signal and tuple(bound.signal),
    }


class _Replay(Binder):
    """Gives a kernel's values the positions that they had, and so chooses no starts or priors."""

    stored: dict[tuple[int, str], list[int]]

    def default_lengths(self, columns: Array) -> Default:
        return Default(np.ones(len(columns)), 1.0)

    def value(
        self, kernel: Any, name: str, default: Default, dated: Any = None, **options: Any
    ) -> Array:
        size = len(default.median)
        positions = np.array(self.stored[id(kernel), name] if size else [], int)
        dated = dated or [False] * size
        if size:
            dated = dated if len(positions) == size else [all(dated)]
            self._slots.append(Slot(kernel, name, positions, dated))
        return positions if len(positions) == size else positions.repeat(size)

    def angles(self, kernel: Any, count: int) -> Array:
        return self.value(kernel, "angles", Default(np.ones(count), 1.0))


class Restorer:
    """Builds the parts of one model; `states` comes last, as a part may add to the table."""

    def __init__(self, record: Record, schema: Schema) -> None:
        self.record, self.table, self.X = record, Parameters(), record["X"]
        table = self.table
        table.start, table.centre, table.spread, table.step, free = record["prior"].copy()
        table.free, table._groups = free > 0, list(record["pools"])
        self._binder = _Replay(schema, self.X, table)

    def kernel(self, record: Record) -> BoundKernel:
        leaves, binder = list(record["kernel"]._leaves()), self._binder
        binder.stored = {(id(leaves[place]), name): at for place, name, at in record["values"]}
        bound = binder.bind(record["kernel"])
        factors = (factor for term in bound.terms for factor in term.factors)
        for factor, origin in zip(factors, record.get("origins", ()), strict=False):
            factor.origin[:] = origin  # the rows may have changed since, and with them the rounding
        terms, noise = (
            [replace(term, log_unit=record["log_unit"]) for term in part]
            for part in (bound.terms, bound.noise)
        )
        positions = np.concatenate([*(slot.positions for slot in bound.slots), bound.positions])
        lengths = np.array(record.get("lengths", []), int)
        bound = replace(bound, terms=terms, noise=noise, positions=positions, lengths=lengths)
        signal = record.get("signal")
        return bound.with_signal(signal and SeriesFactors(*signal), self.table.start)

    def outputs(self) -> Outputs:
        """The warps come as they were adapted to the data, so they are not bound again."""
        record, outputs = self.record["outputs"], object.__new__(Outputs)
        outputs.centre, outputs.unit = record["centre"], record["unit"]
        outputs.supports = record.get("supports", {})
        outputs.warps = {j: warp for j, warp, _ in record["warps"]}
        outputs.slots = {j: positions for j, _, positions in record["warps"]}
        outputs.positions = np.concatenate([np.empty(0, int), *outputs.slots.values()])
        return outputs.with_values(record["y"], record["y_err"], record.get("censored"))

    def states(self) -> Array:
        return np.array([self.table.extended(x) for x in self.record["states"]])

    def solver(self, record: Record, latents: Latents) -> Solver:
        name, X, plan = record["name"], record["X"], dict(record["plan"])
        if name == "markov":
            return MarkovSolver(latents, X, unroll=plan.pop("unroll", False), plan=Plan(**plan))
        if name == "neighbors":
            reference = record.get("reference", self.record["states"].mean(axis=0))
            solver = NeighborSolver(latents, X, self.table.extended(reference))
            vars(solver).update(plan)
            return solver
        return {"dense": DenseSolver, "low_rank": LowRankSolver}[name](latents, X, **plan)


def describe_solver(solver: Solver) -> Record:
    record: Record = {"name": solver.name, "X": solver.X, "plan": {}}
    if isinstance(solver, MarkovSolver):
        record["plan"] = solver.plan._asdict() | {"unroll": solver.unroll}
    elif isinstance(solver, LowRankSolver):
        record["plan"] = {"inducing": solver.inducing}
    elif isinstance(solver, NeighborSolver):
        record["plan"] = {name: getattr(solver, name) for name in _NEIGHBOURS}
        record["reference"] = solver.nearness.x
    return record


def describe_means(means: Means) -> Array | dict[int, Array] | None:
    """Return the coefficients of the kernel on the rows, or on each latent's inducing rows."""
    if isinstance(means, FeatureMeans):
        return {k: part.alpha for k, part in means.parts.items()}
    return means.alpha if isinstance(means, DenseMeans) else None


def restore_means(alpha: Array | dict[int, Array], solver: Any, x: Array) -> Means:
    latents = solver.latents
    if not isinstance(alpha, dict):
        return DenseMeans(latents, solver.X, x, alpha)
    parts = {k: DenseMeans([latents[k]], solver.inducing[k], x, own) for k, own in alpha.items()}
    return FeatureMeans(len(latents), parts)


def describe_conditioned(part: Conditioned) -> Record:
    """With the means that are known, a loaded model's `predict` needs no factoring."""
    known = part._means.items() if len(part.states) <= _FEW_STATES else ()
    means = {state: describe_means(each) for state, each in known if each}
    return describe_solver(part.solver) | {"coefficients": means}


def recall_means(part: Conditioned, solver: Record) -> None:
    for state, alpha in solver.get("coefficients", {}).items():
        if alpha is not None:
            part._means[state] = restore_means(alpha, part.solver, part.states[state])
