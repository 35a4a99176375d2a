"""Bring the record of a regressor from version 0.2.0 up to date."""

from typing import Any

import numpy as np

from skgprn.likelihoods import Contaminated

_SET_ASIDE = 10.0  # noise deviations: as wide as a code counted in that version's deviations


def upgrade(record: Any) -> None:
    """Change, in place, every model in a record."""
    if isinstance(record, dict):
        if record.get("kind") == "latent" and isinstance(record["likelihood"][0], Contaminated):
            _give_the_tail_a_shift(record)
        record = list(record.values())
    for part in record if isinstance(record, list | tuple) else ():
        upgrade(part)


def _give_the_tail_a_shift(record: dict[str, Any]) -> None:
    """It is 0. A tail that only stood for a code or two is narrowed, as codes no longer count."""
    (likelihood, slots), states = record["likelihood"], record["states"]
    record["likelihood"] = likelihood, np.append(slots, states.shape[1])
    record["prior"] = np.column_stack([record["prior"], [0, 0, np.inf, 1, False]])
    record["states"] = states = np.column_stack([states, np.zeros(len(states))])
    noise = record["latents"][0]["sites"][1][0]
    widest = _SET_ASIDE * np.sqrt(np.median(noise))
    if len(np.unique(record["outputs"]["y"][noise > _SET_ASIDE * np.median(noise)])) <= 2:
        states[:, slots[1]] = np.minimum(states[:, slots[1]], np.log(widest))
