"""Mehler's series for the correlation between rows of a function g of Gaussian latents.

    Cov(g_i, g_j) = Σ_k Σ_m a_ikm a_jkm ρ_kij^m + interactions,   a_ikm = E[g_i He_m(u_k)] / √m!

where ρ_k is latent k's correlation. The interactions are given the product of those correlations.
"""

from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander

from skgprn._arrays import TINY, Array

_MOST_POINTS = 1024  # evaluations of g for each row
_MOST_NODES = 40  # on one axis: enough for an exponential over five deviations
_MOST_TERMS = 16  # beyond which those nodes no longer resolve the polynomials
_NEGLIGIBLE = 1e-6  # a coefficient whose square is lost in rounding


@cache
def hermite_rule(n_latents: int) -> tuple[Array, Array, Array]:
    """Return Gauss-Hermite points (K, G), their weights, and orthonormal polynomials (K, G, m)."""
    nodes, weights = hermegauss(min(int(_MOST_POINTS ** (1 / n_latents) + 1e-9), _MOST_NODES))
    index = np.indices([len(nodes)] * n_latents).reshape(n_latents, -1)
    weights /= weights.sum()
    basis = hermevander(nodes, min(len(nodes) - 1, _MOST_TERMS))[:, 1:]
    return nodes[index], weights[index].prod(axis=0), (basis / np.sqrt(weights @ basis**2))[index]


def hermite_terms(values: Array, n_latents: int) -> tuple[Array, Array]:
    """Return a (K, m, ...) for g at unit variance, and g's deviations, from its values (G, ...)."""
    _, weights, basis = hermite_rule(n_latents)
    values = values - np.tensordot(weights, values, 1)
    unit = np.abs(values).max(axis=0) + TINY  # squares of y's units may overflow
    deviation = unit * np.sqrt(np.tensordot(weights, (values / unit) ** 2, 1)) + TINY
    return np.tensordot((basis * weights[:, None]).mT, values / deviation, 1), deviation


def mehler_series(terms: Array, correlation: Array) -> Array:
    """Return one latent's sum over m, by Horner's rule, for terms (m, ..., n)."""
    sizes = np.abs(terms).reshape(len(terms), -1).max(axis=1)
    total = np.zeros(correlation.shape)
    for term in terms[np.flatnonzero(sizes > _NEGLIGIBLE).max(initial=0) :: -1]:
        total = (total + term[..., :, None] * term[..., None, :]) * correlation
    return total


def correlation_of(values: Array, correlations: list[Array]) -> tuple[Array, Array]:
    """Return g's correlations (n, n) and deviations, from its values (G, n) on the rule."""
    terms, deviation = hermite_terms(values, len(correlations))
    rest = np.sqrt((1 - (terms**2).sum(axis=(0, 1))).clip(0))
    interactions = np.outer(rest, rest) * np.prod(correlations, axis=0)
    return interactions + sum(map(mehler_series, terms, correlations)), deviation
