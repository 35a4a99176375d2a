"""The Gaussian-sum approximation (Alspach and Sorenson 1972) of a link of Gaussian latents.

    N(u | 0, I) ≈ Σ_j w_j N(u | c_j, ρ² I),   with the centres c_j on a lattice.

The link is linearised within each narrow component, so its value z is a mixture of Gaussians. A
likelihood is then convolved with each of them, which works however sharp the likelihood is and
however many modes the product has.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from skgprn._arrays import Array
from skgprn._jit import jit

# Spacing and radius of the lattice by dimension, in deviations: some hundreds of centres at most.
_LATTICES = {1: (0.25, 5.3), 2: (0.5, 4.6), 3: (0.8, 4.3), 4: (1.1, 3.9)}
_COARSEST = 1.3, 3.7  # beyond this spacing the centres cannot carry their share of the variance


class Lattice(NamedTuple):
    """The link is evaluated at `points` (G, D): first the J centres, then their other neighbours.

    With ρ = spacing / √3, a centre's neighbours along an axis are its Gauss-Hermite nodes.
    """

    points: Array
    log_weights: Array  # (J,)
    neighbors: Array  # (J, D, 2), positions in `points`
    spacing: float


@cache
def lattice(dimension: int, coarse: bool = False) -> Lattice:
    """Return the lattice; a `coarse` one suits a mixture that is averaged with many others."""
    spacing, radius = _LATTICES.get(dimension + 2 * coarse, _COARSEST)
    steps = np.arange(-int(radius / spacing), int(radius / spacing) + 1)
    centres = np.zeros((1, 0), int)
    for _ in range(dimension):
        centres = np.column_stack([centres.repeat(len(steps), 0), np.tile(steps, len(centres))])
        centres = centres[(centres**2).sum(axis=1) * spacing**2 <= radius**2]
    squares = (centres**2).sum(axis=1) * spacing**2

    def missing_variance(precision: float) -> float:
        return 1 - spacing**2 / 3 - softmax(-0.5 * precision * squares) @ squares / dimension

    log_weights = np.log(softmax(-0.5 * brentq(missing_variance, 0.1, 20.0) * squares))
    beside = centres[:, None, None] + np.eye(dimension, dtype=int)[:, None] * np.array([[-1], [1]])
    places = {point: i for i, point in enumerate(map(tuple, centres.tolist()))}
    flat = map(tuple, beside.reshape(-1, dimension).tolist())
    neighbors = np.array([places.setdefault(point, len(places)) for point in flat])
    points = spacing * np.array(list(places), float)
    return Lattice(points, log_weights, neighbors.reshape(-1, dimension, 2), spacing)


class GaussianSum(NamedTuple):
    """The link's value z at n rows, with the latents written as `F = mean + root u + shift t`.

    The standard normal t moves z in exact proportion, and needs no lattice.
    """

    log_weights: Array  # (J,)
    mean: Array  # (n, J), of z in each component
    variance: Array  # (n, J)
    slopes: Array  # (n, J, D), of z in u
    root: Array  # (n, K, D)
    shared: Array  # (n, K), each latent's covariance with z through t
    centres: Array  # (J, D)
    width: float  # ρ²


@jit
def _linearise(
    values: Array, neighbors: Array, spacing: float, straight: Array
) -> tuple[Array, Array, Array]:
    """Return the mean, variance and slopes of z in each component, by central differences."""
    n, (n_centres, dimension, _) = len(values), neighbors.shape
    mean, variance = np.empty((n, n_centres)), np.empty((n, n_centres))
    slopes = np.empty((n, n_centres, dimension))
    for i in range(n):
        for j in range(n_centres):
            centre, shift, spread = values[i, j], 0.0, straight[i]
            for d in range(dimension):
                below, above = values[i, neighbors[j, d, 0]], values[i, neighbors[j, d, 1]]
                bend = (above - centre) + (below - centre)
                slopes[i, j, d] = (above - below) / (2 * spacing)
                shift += bend / 6
                spread += (above - below) ** 2 / 12 + bend**2 / 18
            mean[i, j], variance[i, j] = centre + shift, spread
    return mean, variance, slopes


def latents_at(points: Array, mean: Array, root: Array) -> Array:
    """Return the latents (K, n, G) at the lattice's points."""
    latents = root.transpose(1, 0, 2).reshape(-1, root.shape[2]) @ points.T
    latents += mean.T.reshape(-1, 1)
    return latents.reshape(root.shape[1], len(root), -1)


def linearised(grid: Lattice, values: Array, root: Array, shared: Array) -> GaussianSum:
    """Return the mixture for the link's `values` (n, G); `shared` (n,) is what t adds."""
    mean, variance, slopes = _linearise(values, grid.neighbors, grid.spacing, shared)
    centres, shared = grid.points[: len(grid.log_weights)], np.tile(shared[:, None], root.shape[1])
    return GaussianSum(
        grid.log_weights, mean, variance, slopes, root, shared, centres, grid.spacing**2 / 3
    )


def single(mean: Array, variance: Array) -> GaussianSum:
    """Return the one Gaussian of a sum of latents (n, K)."""
    total, spread = (values.sum(axis=1, keepdims=True) for values in (mean, variance))
    n, none = len(mean), np.empty((1, 0))
    root = np.empty((*mean.shape, 0))
    return GaussianSum(np.zeros(1), total, spread, np.empty((n, 1, 0)), root, variance, none, 0.0)


@jit
def tilted_moments(
    z: GaussianSum, variance: Array, weights: Array, slope: Array, curvature: Array
) -> tuple[Array, Array]:
    """Return how far the latents' means move (n, K), and their variances, under a likelihood.

    `weights` (n, J) are the components' posterior probabilities; `slope` and `curvature` are the
    derivatives of each one's log normaliser in its mean.
    """
    root, shared, slopes, centres, width = z.root, z.shared, z.slopes, z.centres, z.width
    n, n_latents, dimension = root.shape
    shifts, variances = np.empty((n, n_latents)), np.empty((n, n_latents))
    for i in range(n):
        for k in range(n_latents):
            within = variance[i, k]
            for d in range(dimension):
                within -= (1 - width) * root[i, k, d] ** 2
            first = second = 0.0
            for j in range(weights.shape[1]):
                offset, covariance = 0.0, shared[i, k]
                for d in range(dimension):
                    offset += root[i, k, d] * centres[j, d]
                    covariance += root[i, k, d] * width * slopes[i, j, d]
                offset += covariance * slope[i, j]
                first += weights[i, j] * offset
                second += weights[i, j] * (offset * offset + covariance**2 * curvature[i, j])
            shifts[i, k], variances[i, k] = first, within + second - first * first
    return shifts, variances
