"""The record of a fitted imputer."""

from typing import Any

from skgprn._impute._conditioning import Mixture
from skgprn._impute._marginals import NormalScores, Scaling
from skgprn._impute._model import Member, Model
from skgprn._store.record import Record


def describe(attributes: dict[str, Any]) -> Record | None:
    if "_model" not in attributes:
        return None
    model = attributes.pop("_model")
    return {
        "n_rows": model.n_rows,
        "scaling": dict(vars(model.scaling)),
        "members": [
            {
                "weight": member.weight,
                "mixture": dict(vars(member.mixture)),
                "knots": member.scores and list(member.scores.knots),
            }
            for member in model.members
        ],
        "bounds": model.bounds,
        "limits": model.limits,
        "kept": attributes.pop("_kept"),
        "rng": attributes.pop("_rng"),
    }


def restore(fit: Record) -> dict[str, Any]:
    members = tuple(
        Member(
            member["weight"],
            Mixture(**member["mixture"]),
            None if member["knots"] is None else NormalScores(tuple(member["knots"])),
        )
        for member in fit["members"]
    )
    model = Model(fit["n_rows"], Scaling(**fit["scaling"]), members, fit["bounds"], fit["limits"])
    return {"_model": model, "_kept": fit["kept"], "_rng": fit["rng"]}
