"""The record of a regression network. `describe` and `restore` serve the GPs inside it."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from skgprn._inputs import Schema
from skgprn._model.network.model import NetworkModel, Noise, Volatility
from skgprn._model.network.weights import SampledWeights, VariationalWeights, Weights
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.network.private import PrivateProcess
from skgprn._solvers.empty import EmptySolver
from skgprn._store.parts import (
    Restorer,
    describe_conditioned,
    describe_kernel,
    describe_model,
    recall_means,
)
from skgprn._store.record import Record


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
        "noise": tuple(model.noise[:3]),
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
    model.cells = model.cells._replace(**record.get("cells", {}))
    model.noise = Noise(*record.get("noise", ()))._replace(
        volatility=volatility and Volatility(volatility.model, volatility.states[0])
    )
    separate = {
        j: PrivateProcess(restore(gp, schema), *units)
        for j, (gp, *units) in record.get("separate", {}).items()
    }
    solver = (
        parts.solver(record["solver"], model.latents) if model.latents else EmptySolver([], parts.X)
    )
    predictor = NetworkPredictor(model, solver, parts.states(), separate, volatility)
    recall_means(predictor, record["solver"])
    return predictor
