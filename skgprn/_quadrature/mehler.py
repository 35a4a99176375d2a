"""Mehler's series for the correlation between rows of a function g of Gaussian latents.

    Cov(g_i, g_j) = Σ_k Σ_m a_ikm a_jkm ρ_kij^m + interactions,   a_ikm = E[g_i He_m(u_k)] / √m!

where ρ_k is latent k's correlation. The interactions are given the product of those correlations.
"""

from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander

from skgprn._runtime import Array

_MOST_POINTS, _MOST_NODES, _MOST_TERMS = 1024, 40, 16


@cache
def hermite_rule(n_latents: int) -> tuple[Array, Array, Array]:
    """Return Gauss-Hermite points (K, G), their weights, and orthonormal polynomials (K, G, m)."""
    nodes, weights = hermegauss(min(int(_MOST_POINTS ** (1 / n_latents) + 1e-9), _MOST_NODES))
    index = np.indices([len(nodes)] * n_latents).reshape(n_latents, -1)
    weights /= weights.sum()
    basis = hermevander(nodes, min(len(nodes) - 1, _MOST_TERMS))[:, 1:]
    return nodes[index], weights[index].prod(axis=0), (basis / np.sqrt(weights @ basis**2))[index]


def correlation_of(values: Array, correlations: list[Array]) -> tuple[Array, Array]:
    """Return g's correlations (n, n) and deviations, from its values (G, n) on the rule."""
    _, weights, basis = hermite_rule(len(correlations))
    values = values - weights @ values
    unit = np.abs(values).max(axis=0) + 1e-300  # squares of y's units may overflow
    deviation = unit * np.sqrt(weights @ (values / unit) ** 2) + 1e-300
    terms = (basis * weights[:, None]).mT @ (values / deviation)
    rest = np.sqrt((1 - (terms**2).sum(axis=(0, 1))).clip(0))
    total = np.outer(rest, rest) * np.prod(correlations, axis=0)
    for own, correlation in zip(terms, correlations, strict=True):
        series = np.zeros(correlation.shape)
        for term in own[np.flatnonzero(np.abs(own).max(axis=1) > 1e-6).max(initial=0) :: -1]:
            series = (series + np.outer(term, term)) * correlation
        total += series
    return total, deviation
