"""The records of what all models are made of: states, kernels, outputs and solvers.

A model's record has its `states` (S, P) and their `prior` (centre, spread and whether learned).
Each part names the columns that hold its values. Restoring binds the public parts afresh and moves
each column to its new position, so neither today's layout of `x` nor today's defaults matter.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._inputs import Schema
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn._solvers import Latents, Solver
from skgprn._solvers.contract import Means
from skgprn._solvers.dense import DenseMeans, DenseSolver
from skgprn._solvers.low_rank import FeatureMeans, LowRankSolver
from skgprn._solvers.markov import MarkovSolver
from skgprn._solvers.neighbors import NeighborSolver
from skgprn._solvers.plan import Plan
from skgprn._store.record import Record
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel

_NEIGHBOURS = "block", "n_neighbors", "has_exact_mean", "n_jobs"


def describe_model(model: Any, states: Array) -> Record:
    """Return what the records of all models have."""
    table, outputs = model.table, model.outputs
    return {
        "X": model.X,
        "states": states,
        "prior": np.array([table.centre, table.spread, table.free]),
        "outputs": {
            "y": outputs.y,
            "y_err": outputs.y_err,
            "censored": outputs.censored,
            "centre": outputs.centre,
            "unit": outputs.unit,
            "warps": [(j, warp, outputs.slots[j]) for j, warp in outputs.warps.items()],
        },
    }


def describe_kernel(bound: BoundKernel) -> Record:
    places = {id(leaf): place for place, leaf in enumerate(bound.kernel._leaves())}
    return {
        "kernel": bound.settled(),
        "log_unit": [*bound.terms, *bound.noise][0].log_unit,
        "values": [(places[id(s.kernel)], s.name, s.positions.tolist()) for s in bound.slots],
    }


class Restorer:
    """Builds one model's parts on a new table; `states` comes last."""

    def __init__(self, record: Record, schema: Schema) -> None:
        self.record, self.table, self.X = record, Parameters(), record["X"]
        self._binder = Binder(schema, self.X, self.table)
        self._positions: list[int] = []
        self._columns: list[int] = []

    def _move(self, columns: Any, positions: Any) -> None:
        table = self.table
        table.centre[positions], table.spread[positions], free = self.record["prior"][:, columns]
        table.free[positions] = free
        self._columns += list(columns)
        self._positions += list(positions)

    def values(self, columns: Array) -> Array:
        """Register these columns, and return their positions in the same shape."""
        positions = self.table.add(self.record["states"][0, columns])
        self._move(columns.ravel(), positions.ravel())
        return positions

    def kernel(self, record: Record) -> BoundKernel:
        bound = self._binder.bind(record["kernel"])
        leaves = list(bound.kernel._leaves())
        slots = {(id(slot.kernel), slot.name): slot.positions for slot in bound.slots}
        pairs = [
            pair
            for place, name, columns in record["values"]
            for pair in zip(columns, slots[id(leaves[place]), name].tolist(), strict=True)
        ]
        self._move(*map(list, zip(*pairs, strict=True)))
        terms, noise = (
            [replace(term, log_unit=record["log_unit"]) for term in part]
            for part in (bound.terms, bound.noise)
        )
        return replace(bound, terms=terms, noise=noise)

    def outputs(self) -> Outputs:
        """The warps come as they were adapted to the data, so they are not bound again."""
        record, blank = self.record["outputs"], np.zeros((1, 1))
        outputs = Outputs(blank, blank, [], self.table)
        outputs.centre, outputs.unit = record["centre"], record["unit"]
        outputs.warps = {j: copy.copy(warp) for j, warp, _ in record["warps"]}
        outputs.slots = {j: self.values(columns) for j, _, columns in record["warps"]}
        outputs.positions = np.concatenate([outputs.positions, *outputs.slots.values()])
        return outputs.with_values(record["y"], record["y_err"], record.get("censored"))

    def states(self, stored: Array | None = None) -> Array:
        """Return the record's states, or others of its layout, in that of the new table."""
        stored = self.record["states"] if stored is None else stored
        states = np.tile(self.table.start, (len(stored), 1))
        states[:, self._positions] = stored[:, self._columns]
        return states

    def solver(self, record: Record, latents: Latents) -> Solver:
        name, X, plan = record["name"], record["X"], dict(record["plan"])
        if name == "markov":
            return MarkovSolver(latents, X, unroll=plan.pop("unroll", False), plan=Plan(**plan))
        if name == "neighbors":
            reference, given = self.record["states"].mean(axis=0), record.get("reference", [])
            reference[: len(given)] = given[: len(reference)]
            solver = NeighborSolver(latents, X, self.states(reference[None])[0])
            vars(solver).update(plan)
            return solver
        return {"dense": DenseSolver, "low_rank": LowRankSolver}[name](latents, X, **plan)


def describe_solver(solver: Solver, means: Means | None = None) -> Record:
    """`means` are those of an optimum. With them, a loaded model's means need no factoring."""
    record: Record = {"name": solver.name, "X": solver.X, "plan": {}}
    if isinstance(solver, MarkovSolver):
        record["plan"] = solver.plan._asdict() | {"unroll": solver.unroll}
    elif isinstance(solver, LowRankSolver):
        record["plan"] = {"inducing": solver.inducing}
    elif isinstance(solver, NeighborSolver):
        record["plan"] = {name: getattr(solver, name) for name in _NEIGHBOURS}
        record["reference"] = solver.nearness.x
    if isinstance(means, DenseMeans):
        record["coefficients"] = means.alpha
    elif isinstance(means, FeatureMeans):
        record["coefficients"] = {k: part.alpha for k, part in means.parts.items()}
    return record


def restore_means(record: Record, latents: Latents, x: Array) -> Means | None:
    if (alpha := record.get("coefficients")) is None:
        return None
    if not isinstance(alpha, dict):
        return DenseMeans(latents, record["X"], x, alpha)
    inducing = record["plan"]["inducing"]
    parts = {k: DenseMeans([latents[k]], inducing[k], x, own) for k, own in alpha.items()}
    return FeatureMeans(len(latents), parts)
