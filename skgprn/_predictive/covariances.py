"""Mix, rescale and transform covariance matrices, which lie on the last two axes."""

from collections.abc import Callable, Iterable

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._quadrature.mehler import hermite_rule, hermite_terms, mehler_series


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


def _deviations(covariance: Array) -> Array:
    return np.sqrt(np.maximum(np.einsum("...ii->...i", covariance), TINY))


def as_correlation(covariance: Array) -> Array:
    deviation = _deviations(covariance)
    correlation = (covariance / deviation[..., None] / deviation[..., None, :]).clip(-1, 1)
    np.einsum("...ii->...i", correlation)[...] = 1.0
    return correlation


def with_deviations(covariance: Array, deviation: Array) -> Array:
    """Keep the correlations, and set the standard deviations."""
    return as_correlation(covariance) * deviation[..., None] * deviation[..., None, :]


def transformed(g: Callable[[Array], Array], mean: Array, covariance: Array) -> tuple[Array, Array]:
    """Return the mean and covariance of g(z), for Gaussian vectors z.

    g acts on each entry by itself. The correlations are those of Mehler's series.
    """
    (nodes,), weights, _ = hermite_rule(1)
    values = g(mean + np.multiply.outer(nodes, _deviations(covariance)))
    (terms,), deviation = hermite_terms(values, 1)
    terms /= np.linalg.norm(terms, axis=0) + TINY
    correlation = mehler_series(terms, as_correlation(covariance))
    return np.tensordot(weights, values, 1), with_deviations(correlation, deviation)
