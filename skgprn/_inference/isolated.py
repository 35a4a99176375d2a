"""Isolated events: with a small prior probability ε, a row takes any value, whatever the latents.

    p(y | latents) ∝ likelihood(y | link(latents)) + ε Cauchy(y)

The Cauchy distribution is on the standardised value, or on the log rate. A row that nothing else
explains then has a flat site, so it moves neither the latents nor their hyperparameters.
"""

from collections.abc import Sequence

import numpy as np

from skgprn._arrays import Array
from skgprn._model.latent import LatentModel, Tilted


def isolated_log_density(model: LatentModel, x: Array) -> Array:
    """Return `log(ε Cauchy(y))` for each row (n,); -inf where the model has no isolated events."""
    outputs, rate = model.outputs, model.link.isolated_
    if not rate or not (model.additive or model.counts):
        return np.full(len(model.X), -np.inf)
    if model.additive:
        value, slope = outputs.standardise(x).values, 1 / outputs.unit
    else:
        slope = 1 / (outputs.y + 0.5)
        value = -np.log(slope) - outputs.centre - model.log_exposure(model.X)
    density = np.log(slope / np.pi) - 2 * np.log(np.hypot(1, value))
    if outputs.censored is not None:
        tail = np.arctan2(1, outputs.censored * value) / np.pi
        density = np.where(outputs.censored == 0, density, np.log(tail))
    return np.log(rate) + density[:, 0]


def tilted_with_isolated(
    model: LatentModel, x: Array, mean: Array, variance: Array, others: Sequence[Array] = ()
) -> Tilted:
    """Return `model.tilted`, allowing for isolated events.

    An isolated row says nothing about its latents. So this is a mixture of the usual tilted
    distribution and the cavity, weighted by each row's posterior probability of being isolated.
    """
    usual = model.tilted(x, mean, variance, others)
    if not model.link.isolated_:
        return usual
    rows = np.logaddexp(usual.rows, isolated_log_density(model, x))
    share = np.exp(usual.rows[0] - rows[0])[:, None]
    mixed_variance = share * usual.variance + (1 - share) * (variance + share * usual.shift**2)
    return Tilted(rows, share * usual.shift, mixed_variance)
