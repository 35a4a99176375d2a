"""The record of a regression network. `describe` and `restore` serve the GPs inside it."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from skgprn._arrays import Array
from skgprn._inputs import Schema
from skgprn._model.network.model import NetworkModel, Noise, Volatility
from skgprn._model.network.observers import Observer
from skgprn._model.network.weights import SampledWeights, VariationalWeights, Weights
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.network.private import PrivateProcess
from skgprn._solvers import Solver
from skgprn._solvers.nodewise import NodewiseSolver
from skgprn._store.format_2 import _SET_ASIDE
from skgprn._store.parts import (
    Restorer,
    describe_conditioned,
    describe_kernel,
    describe_model,
    describe_solver,
    recall_means,
)
from skgprn._store.record import Record
from skgprn.likelihoods import Contaminated

_CODES = 2  # the most recording errors of an output that are taken for codes


def describe_network(predictor: NetworkPredictor, describe: Callable[[Any], Record]) -> Record:
    model: Any = predictor.model
    weights = {f.name: getattr(model.weights, f.name) for f in fields(model.weights)}
    if "kernel" in weights:
        weights["kernel"] = describe_kernel(weights["kernel"])
    return describe_model(model, predictor.states) | {
        "kind": "network",
        "nodes": [describe_kernel(node) for node in model.nodes],
        "mixing": weights,
        "offsets": model.offsets,
        "log_noise": model.log_noise,
        "private": {j: describe_kernel(kernel) for j, kernel in model.private.items()},
        "separate": {j: (describe(gp[0]), *gp[1:]) for j, gp in predictor.separate.items()},
        "cells": {name: part for name, part in model.cells._asdict().items() if part.any()},
        "noise": (*model.noise[:2], {j: tuple(own) for j, own in model.noise.observers.items()}),
        "codes": model.codes,
        "weight_covariance": model.weight_covariance,
        "node_solvers": [*map(describe_solver, getattr(predictor.solver, "solvers", ()))],
        "volatility": predictor.volatility and describe(predictor.volatility),
        "solver": describe_conditioned(predictor),
    }


def restore_network(
    record: Record, schema: Schema, restore: Callable[[Record, Schema], Any]
) -> NetworkPredictor:
    parts, mixing = Restorer(record, schema), dict(record["mixing"])
    kinds: Any = {"loads": SampledWeights, "targets": VariationalWeights, "constant": Weights}
    kind = next(kinds[key] for key in kinds if key in mixing)
    if "kernel" in mixing:
        mixing["kernel"] = parts.kernel(mixing["kernel"])
    model = NetworkModel(
        parts.table, parts.X, parts.outputs(), [parts.kernel(node) for node in record["nodes"]],
        kind(**mixing), record["offsets"], record["log_noise"],
    )  # fmt: skip
    volatility = record.get("volatility") and restore(record["volatility"], schema)
    model.private = {j: parts.kernel(kernel) for j, kernel in record.get("private", {}).items()}
    model.codes = record.get("codes", {})
    model.cells = model.cells._replace(**record.get("cells", {}))
    model.noise = Noise(*record.get("noise", ()))
    model.weight_covariance, states = record.get("weight_covariance"), parts.states()
    model.noise = model.noise._replace(
        observers={
            j: _observer(own, model, states[0], j) for j, own in model.noise.observers.items()
        },
        volatility=volatility and Volatility(volatility.model, volatility.states[0]),
    )
    separate = {
        j: PrivateProcess(restore(gp, schema), *units)
        for j, (gp, *units) in record.get("separate", {}).items()
    }
    solver: Solver = NodewiseSolver([], parts.X, [])
    if each := record.get("node_solvers"):
        solvers = [
            parts.solver(own, [terms]) for own, terms in zip(each, model.latents, strict=True)
        ]
        solver = NodewiseSolver(model.latents, parts.X, solvers)
    elif model.latents:
        solver = parts.solver(record["solver"], model.latents)
    predictor = NetworkPredictor(model, solver, parts.states(), separate, volatility)
    recall_means(predictor, record["solver"])
    return predictor


def _observer(record: Any, model: NetworkModel, x: Array, j: int) -> Observer:
    """Version 0.2.0 kept only the values of a tail. One that stood for codes is narrowed."""
    if not isinstance(record, dict):
        return Observer(*record)
    values = record | {"noise": 0.0}
    if values["error_rate"] * len(model.X) < _CODES + 0.5:
        values["error_scale"] = min(
            values["error_scale"], _SET_ASIDE * model.row_noise(x)[j] ** 0.5
        )
    return Observer(Contaminated(), values)
