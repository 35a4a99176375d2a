"""Mix and rescale covariance matrices, which lie on the last two axes."""

from collections.abc import Iterable

import numpy as np

from skgprn._runtime import TINY, Array


def total_covariance(parts: Iterable[tuple[Array, Array]], weights: Array) -> tuple[Array, Array]:
    """Return a mixture's mean and covariance, `E[covariance] + Cov[mean]`, from its parts'."""
    within, means = np.zeros(()), []
    for weight, (mean, covariance) in zip(weights, parts, strict=True):
        if len(weights) == 1:
            return mean, covariance
        within = within + weight * covariance
        means.append(mean)
    stacked = np.stack(means, axis=-1)
    mean = stacked @ weights
    offsets = (stacked - mean[..., None]) * np.sqrt(weights)
    return mean, within + offsets @ offsets.mT


def as_correlation(covariance: Array) -> Array:
    deviation = np.sqrt(np.maximum(np.einsum("...ii->...i", covariance), TINY))
    correlation = (covariance / deviation[..., None] / deviation[..., None, :]).clip(-1, 1)
    np.einsum("...ii->...i", correlation)[...] = 1.0
    return correlation


def with_deviations(covariance: Array, deviation: Array) -> Array:
    """Keep the correlations, and set the standard deviations."""
    return as_correlation(covariance) * deviation[..., None] * deviation[..., None, :]
