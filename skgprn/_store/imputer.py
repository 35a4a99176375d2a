"""The record of a fitted imputer."""

from dataclasses import fields
from typing import Any

from skgprn._impute.candidate import Candidate
from skgprn._impute.conditioning import Mixture
from skgprn._impute.effects import Effect
from skgprn._impute.labels import Calibration, Label
from skgprn._impute.layout import Layout
from skgprn._impute.marginals import Marginal, NormalScores, Scaling
from skgprn._impute.model import Model
from skgprn._impute.outliers import Cutoffs
from skgprn._impute.piles import Piles
from skgprn._impute.series import Series
from skgprn._inputs.support import Support
from skgprn._store.record import Record


def describe(attributes: dict[str, Any]) -> Record | None:
    """Take the private state out of the attributes, and return its record."""
    if "_model" not in attributes:
        return None
    model = attributes.pop("_model")
    return _plain(model) | {
        "scaling": _plain(model.scaling),
        "candidates": [
            {
                "weight": candidate.weight,
                "mixture": _plain(candidate.mixture),
                "knots": candidate.scores and list(candidate.scores.knots),
                "calibrations": [(j, *own) for j, own in candidate.calibrations.items()],
                "piles": [_plain(piles) for piles in candidate.piles.values()],
            }
            for candidate in model.candidates
        ],
        "labels": [_plain(label) for label in model.labels],
        "cutoffs": _plain(model.cutoffs),
        "gaussian": _plain(model.gaussian),
        "marginals": [(j, _plain(marginal)) for j, marginal in model.marginals.items()],
        "supports": [(j, _plain(support)) for j, support in model.supports.items()],
        "effects": [_plain(effect) for effect in model.effects],
        "series": model.series and _plain(model.series),
        "layout": _plain(attributes.pop("_layout")),
        "kept": attributes.pop("_kept"),
        "rng": attributes.pop("_rng"),
    }


def restore(fit: Record) -> dict[str, Any]:
    """Return the private attributes that a record describes."""
    candidates = tuple(
        Candidate(
            candidate["weight"],
            Mixture(**candidate["mixture"]),
            None if candidate["knots"] is None else NormalScores(tuple(candidate["knots"])),
            {j: Calibration(*calibration) for j, *calibration in candidate["calibrations"]},
            {piles["column"]: Piles(**piles) for piles in candidate.get("piles", ())},
        )
        for candidate in fit["candidates"]
    )
    model = Model(
        **{name: fit[name] for name in ("n_rows", "bounds", "limits", "steps", "relations")},
        scaling=Scaling(**fit["scaling"]),
        candidates=candidates,
        labels=tuple(Label(**label) for label in fit["labels"]),
        cutoffs=Cutoffs(**fit["cutoffs"]),
        gaussian=Mixture(**fit["gaussian"]),
        marginals={j: Marginal(**marginal) for j, marginal in fit["marginals"]},
        # Formats 1 and 2 have none of these.
        supports={j: Support(**support) for j, support in fit.get("supports", ())},
        effects=tuple(Effect(**effect) for effect in fit.get("effects", ())),
        series=Series(**fit["series"]) if fit.get("series") else None,
    )
    layout = Layout(**fit["layout"])
    return {"_model": model, "_layout": layout, "_kept": fit["kept"], "_rng": fit["rng"]}


def _plain(part: Any) -> Record:
    return {field.name: getattr(part, field.name) for field in fields(part)}
