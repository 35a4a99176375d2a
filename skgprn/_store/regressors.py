"""The record of a fitted regressor: its columns, and one model for each group of outputs.

Each kind of predictor has a function that describes it and one that restores it.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any

from skgprn._inputs import Schema
from skgprn._inputs.clocks import without_pandas
from skgprn._inputs.data import Data, stacked
from skgprn._model.latent import LatentModel, RowSites
from skgprn._model.process import HeldSites, ProcessModel
from skgprn._predictive.base import Predictor
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.latent import Component, LatentPredictor
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.rivals import Rivals
from skgprn._solvers.selection import SolverChoice
from skgprn._store.columns import describe_columns, restore_columns
from skgprn._store.network import describe_network, restore_network
from skgprn._store.parts import (
    Restorer,
    describe_conditioned,
    describe_kernel,
    describe_model,
    recall_means,
)
from skgprn._store.record import Record
from skgprn._streams.stream import Past, Stream
from skgprn.kernels._series import SeriesFactors

# The private attributes that are plain already, by their keys. Not every regressor has them all.
_PLAIN = {
    "outputs": "_output_names",
    "flat": "_flat",
    "copies": "_copies",
    "codes": "_codes",
    "warps": "_warps",
    "likelihood": "_likelihoods",
    "exposure": "_exposure",
}


def describe(attributes: dict[str, Any]) -> Record | None:
    if not (stream := attributes.pop("_stream", None)):
        return None
    record = {
        "columns": describe_columns(attributes.pop("_schema")),
        "groups": [(outputs, _describe(predictor)) for outputs, predictor in stream.past.learned],
        "rows": stream.past.rows,
        "stream": _describe_stream(stream) if stream.past.batches else None,
    }
    plain = {key: attributes.pop(name) for key, name in _PLAIN.items() if name in attributes}
    return record | {key: without_pandas(value) for key, value in plain.items()}


def restore(fit: Record) -> dict[str, Any]:
    schema = restore_columns(fit["columns"])
    groups = [(outputs, _restore(record, schema)) for outputs, record in fit["groups"]]
    attributes = {name: fit[key] for key, name in _PLAIN.items() if key in fit}
    if not isinstance(fit.get("likelihood"), list):  # formats 1 and 2 had one for all outputs
        attributes["_likelihoods"] = [fit.get("likelihood")] * len(fit["outputs"])
    return attributes | {"_schema": schema, "_stream": _restore_stream(fit, schema, groups)}


def _describe_stream(stream: Stream) -> Record:
    """The rows that were added since the fit are taken in again on demand."""
    past = stream.past
    batches = [*past.batches[:1], past.batches[1:] and stacked(past.batches[1:]), stream.recent]
    return {
        "batches": [data and (data.X, data.y, data.y_err, data.censored) for data in batches],
        "settings": past.settings,
        "surprise": stream.surprise,
        "solver": (past.choice.name, past.choice.n_jobs),
    }


def _restore_stream(fit: Record, schema: Schema, groups: Any) -> Stream:
    if not (record := fit.get("stream")):
        return Stream(Past(groups, fit["rows"], ()))
    *batches, recent = (
        Data(schema, b[0], b[1], b[2], fit["outputs"], censored=b[3]) if b else None
        for b in record["batches"]
    )
    earlier, choice = tuple(filter(None, batches)), SolverChoice(*record["solver"])
    past = Past(groups, fit["rows"], earlier, record["settings"], choice)
    return Stream(past, recent, record.get("surprise", 0.0))


@singledispatch
def _describe(predictor: Predictor) -> Record:
    raise NotImplementedError(f"{type(predictor).__name__} has no record.")


def _restore(record: Record, schema: Schema) -> Any:
    return _RESTORERS[record["kind"]](record, schema)


@_describe.register
def _describe_constant(predictor: ConstantPredictor) -> Record:
    return {"kind": "constant", "values": predictor.values, "y_err": predictor.y_err}


def _restore_constant(record: Record, schema: Schema) -> ConstantPredictor:
    return ConstantPredictor(record["values"], record.get("y_err"))


@_describe.register
def _describe_rivals(predictor: Rivals) -> Record:
    members = [_describe(member) for member in predictor.members]
    return {"kind": "rivals", "members": members, "weights": predictor.weights}


def _restore_rivals(record: Record, schema: Schema) -> Rivals:
    return Rivals([_restore(member, schema) for member in record["members"]], record["weights"])


@_describe.register
def _describe_latent(predictor: LatentPredictor) -> Record:
    """A "process" has one latent, and holds its own sites."""
    model = predictor.model
    record = describe_model(model, predictor.states) | {"weights": predictor.weights}
    record["latents"] = [
        {
            "kernel": describe_kernel(kernel),
            "solver": describe_conditioned(component),
            "sites": component.held and tuple(component.held),
        }
        for kernel, component in zip(model.kernels, predictor.components, strict=True)
    ]
    record["means"], record["exposure"] = model.means, model.exposure
    record["likelihood"] = model.likelihood, model.likelihood_slots
    record["headroom"] = model.headroom
    if isinstance(model, ProcessModel):
        record["series_noise"] = None if model.series_noise is None else tuple(model.series_noise)
        return record | {"kind": "process", "held": model.held and tuple(model.held)}
    owner = next((k for k, kernel in enumerate(model.kernels) if kernel is model.noise), None)
    return record | {
        "kind": "latent",
        "link": (model.link, model.link_slots),
        # The latent whose White terms are the noise, or a kernel of its own.
        "noise": describe_kernel(model.noise) if model.noise and owner is None else owner,
    }


def _restore_latent(record: Record, schema: Schema) -> LatentPredictor:
    parts = Restorer(record, schema)
    outputs, kernels = (
        parts.outputs(),
        [parts.kernel(latent["kernel"]) for latent in record["latents"]],
    )
    model: LatentModel
    if record["kind"] == "process":
        model = ProcessModel(parts.table, parts.X, outputs, kernels[0])
        if "likelihood" in record:  # formats 1 and 2 had only Gaussian ones
            model.likelihood, model.likelihood_slots = record["likelihood"]
            model.means, model.exposure = record["means"], record["exposure"]
            model.held = record["held"] and HeldSites(*record["held"])
            model.series_noise = record["series_noise"] and SeriesFactors(*record["series_noise"])
    else:
        (link, by_link), (likelihood, by_likelihood) = record["link"], record["likelihood"]
        noise = record["noise"]
        model = LatentModel(
            parts.table, parts.X, outputs, kernels, record["means"],
            link, by_link, likelihood, by_likelihood,
            kernels[noise] if isinstance(noise, int) else noise and parts.kernel(noise),
            record["exposure"],
        )  # fmt: skip
    model.headroom = record.get("headroom", model.headroom)  # formats 1 and 2 had none
    states, components = parts.states(), []
    for k, latent in enumerate(record["latents"]):
        solver = parts.solver(latent["solver"], [kernels[k].terms])
        held = latent["sites"] and RowSites(*latent["sites"])
        components.append(Component(model, k, solver, states, held))
        recall_means(components[k], latent["solver"])
    return LatentPredictor(components, record.get("weights"))


@_describe.register
def _describe_network(predictor: NetworkPredictor) -> Record:
    return describe_network(predictor, _describe)


_RESTORERS: dict[str, Callable[[Record, Schema], Predictor]] = {
    "constant": _restore_constant,
    "rivals": _restore_rivals,
    "process": _restore_latent,
    "latent": _restore_latent,
    "network": lambda record, schema: restore_network(record, schema, _restore),
}
