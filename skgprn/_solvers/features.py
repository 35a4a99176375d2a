"""The features Φ in a covariance `C = C₀ + Φ Φᵀ`, for the low-rank and the Markov solver.

Each latent has columns of its own, and the zeros between them are never stored. The variance that
the features miss, the `rest`, belongs in the noise of C₀. Vectors here have shape (n, K, c).

Rows may fall into independent groups. All groups use the same columns, each with its own weights.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import accumulate, pairwise
from operator import iadd
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._solvers.contract import DrawAdjoint
from skgprn._solvers.labels import Runs

Signed = list[tuple[Array, float]]  # sets of vectors, each with its sign


def consecutive(widths: Iterable[int]) -> list[slice]:
    """Return adjacent slices of these widths, starting from 0."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


class Bases:
    """The latents' bases side by side, at one `x`. `slots[k]` are the columns of latent k.

    `each` has an `InducingBasis`, or something with its methods, for each latent with features.
    """

    def __init__(self, n_latents: int, each: dict[int, Any]) -> None:
        self.n_latents, self.each = n_latents, each
        widths = [basis.width for basis in each.values()]
        self.slots, self.rank = dict(zip(each, consecutive(widths), strict=True)), sum(widths)

    def at(self, X: Array) -> tuple[dict[int, Array], Array]:
        """Return each latent's features, and the variance (n, K) that they miss."""
        values, rest = {}, np.zeros((len(X), self.n_latents))
        for k, basis in self.each.items():
            values[k], rest[:, k] = basis.features(X)
        return values, rest

    def covariance(self, root: Array, X: Array, values: dict[int, Array]) -> Array:
        """Return the posterior covariance (n, K, n, K) at new rows with these features.

        It is what the features miss, plus the weights' part, which has this `root` (n, K, rank).
        """
        flat = root.reshape(-1, self.rank)
        covariance = (flat @ flat.T).reshape(root.shape[:2] * 2)
        for k, basis in self.each.items():
            covariance[:, k, :, k] += basis.missed_covariance(X, values[k])
        return covariance


class Features:
    """Φ at the training rows X. Weights have shape (groups, rank, c)."""

    def __init__(self, bases: Bases, X: Array, runs: Runs) -> None:
        self.bases, self.X, self.runs, self.n_groups = bases, X, runs, runs[-1][0] + 1
        self.values, self.rest = bases.at(X)
        self.white_size = self.n_groups * bases.rank + self.rest.size

    def project(self, vectors: Array) -> Array:
        """Apply Φᵀ within each group."""
        weights = np.zeros((self.n_groups, self.bases.rank, vectors.shape[2]))
        for k, slot in self.bases.slots.items():
            values, own, out = self.values[k], vectors[:, k], weights[:, slot]
            for group, rows in self.runs:
                out[group] += np.dot(values[rows].T, own[rows])
        return weights

    def expand(self, weights: Array) -> Array:
        """Apply Φ."""
        vectors = np.zeros((*self.rest.shape, weights.shape[2]))
        for k, slot in self.bases.slots.items():
            for group, rows in self.runs:
                vectors[rows, k] = np.dot(self.values[k][rows], weights[group, slot])
        return vectors

    def gradient(
        self, signed: Signed, corrections: Array, inverse: Array, precision: Array, grad: Array
    ) -> None:
        """Add the features' share of the gradient of `½ Σ sign vᵀ C v - ½ log |C|`.

        That in Φ is `Σ sign v vᵀ Φ - U L⁻¹`, where `L Lᵀ = I + Φᵀ C₀⁻¹ Φ`. `inverse` is L⁻ᵀ, and
        the `corrections` are `U = C₀⁻¹ Φ L⁻ᵀ`, which this overwrites to save memory. `precision`
        has the diagonal blocks of C⁻¹.
        """
        by_rest = np.zeros(self.rest.shape)
        if self.rest.any():
            squares = sum(sign * np.vecdot(vectors, vectors) for vectors, sign in signed)
            by_rest = 0.5 * (squares - np.einsum("nkk->nk", precision))
        products = [(vectors, sign * self.project(vectors)) for vectors, sign in signed]
        self._pullback([(corrections, -inverse), *products], corrections, by_rest, grad)

    def _pullback(self, products: list[tuple], space: Array, by_rest: Array, grad: Array) -> None:
        """Add the gradient in `x`, where that in Φ is `Σ vectors weightsᵀ` over the `products`.

        The sum is written to `space` (n, K, rank), which may be one of the vectors.
        """
        for k, slot in self.bases.slots.items():
            by_values = space[:, k, slot]
            for group, rows in self.runs:
                terms = (np.dot(left[rows, k], right[group, slot].T) for left, right in products)
                by_values[rows] = reduce(iadd, terms)
            self.bases.each[k].pullback(self.X, self.values[k], by_values, by_rest[:, k], grad)

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        """Map white noise to a draw (n, K) of the features plus independent noise for the rest."""
        weights = white[: -self.rest.size].reshape(self.n_groups, -1, 1)
        rough, scale = white[-self.rest.size :].reshape(self.rest.shape), np.sqrt(self.rest)

        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            if grad is not None:
                by_rest = 0.5 * by_draw * rough / np.maximum(scale, 1e-10)
                space = np.empty((*self.rest.shape, self.bases.rank))
                self._pullback([(by_draw[:, :, None], weights)], space, by_rest, grad)
            return np.append(self.project(by_draw[:, :, None]), scale * by_draw)

        return self.expand(weights)[:, :, 0] + scale * rough, adjoint
