"""Measure the screening effect: how little the farther rows add once the nearest are known.

With rows ordered by their distance from a probe, one Cholesky factor L gives the probe's variance
after each number of neighbours: `k(a, a) - cumsum((L⁻¹ k)²)`.
"""

from typing import NamedTuple

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._linalg import cholesky, solve_lower
from skgprn.kernels._terms import Latents, gram

_PROBES = 10  # rows, which give the losses to about a third
_COUNTS = 48, 128, 256  # a block's neighbours in the evidence; half of a prediction's, and all
_ROUNDING = 1e-12  # the share of the prior variance below which a remainder means nothing


class Screening(NamedTuple):
    """`variance` (K,) is what a prediction from neighbours leaves. The losses are in nats a row."""

    variance: Array
    evidence_loss: float  # in the density of a noisy value, from having only a block's neighbours
    prediction_loss: float  # in that of a latent value, from halving a prediction's neighbours


def measure_screening(
    latents: Latents, x: Array, X: Array, points: Array, noise: Array
) -> Screening:
    """`points` are the rows' coordinates of nearness, and `noise` (K,) their typical variance."""
    counts = np.minimum(_COUNTS, len(X) - 1)
    left = np.empty((_PROBES, len(counts), len(latents)))
    for probe, out in zip(np.random.default_rng(0).choice(len(X), _PROBES), left, strict=True):
        distances = np.einsum("nd,nd->n", offsets := points - points[probe], offsets)
        distances[probe] = -1
        near = np.argpartition(distances, counts[-1])[: counts[-1] + 1]
        rows = X[near[np.argsort(distances[near])]]
        for k, terms in enumerate(latents):
            joint = gram(terms, x, rows, rows)[0]
            least = _ROUNDING * joint.diagonal().max() + TINY
            lower = cholesky(joint[1:, 1:] + (noise[k] + least) * np.eye(counts[-1]))
            explained = np.cumsum(solve_lower(lower, joint[:1, 1:])[0] ** 2)
            out[:, k] = np.maximum(joint[0, 0] - explained[counts - 1], least)
    few, half, full = left.swapaxes(0, 1)
    ratios = (few + noise) / (full + noise), half / full
    return Screening(full.mean(axis=0), *(np.log(own).mean(axis=0).max() / 2 for own in ratios))
