"""The FITC approximation: inducing-point features, joined to the noise by Woodbury's identity.

    C = N + Φ Φᵀ,   L Lᵀ = I + Φᵀ N⁻¹ Φ,   C⁻¹ = N⁻¹ - N⁻¹ Φ (L Lᵀ)⁻¹ Φᵀ N⁻¹

N is the sites' noise plus the variance that the features miss, so the prior variance stays exact.
"""

from itertools import combinations_with_replacement

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._linalg import (
    Triangle,
    cholesky,
    diagonal_blocks,
    invert_blocks,
    log_determinant,
    multiply_blocks,
    row_products,
    solve_factored,
    solve_lower,
)
from skgprn._solvers.contract import (
    DrawAdjoint,
    FactoringSolver,
    Factorisation,
    Means,
    Posterior,
)
from skgprn._solvers.dense import DenseMeans
from skgprn._solvers.features import Bases, Features
from skgprn._solvers.inducing import InducingBasis
from skgprn._solvers.labels import split_into_runs
from skgprn.kernels._terms import Latents


class LowRankSolver(FactoringSolver):
    """`inducing` has the inducing rows of each latent."""

    name = "low_rank"

    def __init__(self, latents: Latents, X: Array, inducing: dict[int, Array]) -> None:
        super().__init__(latents, X)
        self.inducing = inducing
        self.size = sum(map(len, inducing.values()))

    @property
    def footprint(self) -> int:
        return 4 * self.size**2

    def factor(self, x: Array, noise: Array, *, differentiable: bool = True) -> Factorisation:
        each = {k: InducingBasis(self.latents[k], x, rows) for k, rows in self.inducing.items()}
        bases = Bases(len(self.latents), each)
        return _Woodbury(Features(bases, self.X, split_into_runs([0, len(self.X)])), noise)


class _Woodbury(Factorisation):
    def __init__(self, features: Features, noise: Array) -> None:
        self.features, self.white_size = features, features.white_size
        self.inverse_noise, log_dets = invert_blocks(noise + diagonal_blocks(features.rest))
        self.lower = cholesky(self._inner())
        self.log_det = float(log_dets.sum()) + log_determinant(self.lower)

    def _inner(self) -> Array:
        """Return the lower triangle of `I + Φᵀ N⁻¹ Φ`, skipping the zeros of Φ."""
        values, slots = self.features.values, self.features.bases.slots
        inner = np.eye(self.features.bases.rank)
        for _, rows in self.features.runs:
            for k, j in combinations_with_replacement(slots, 2):
                weights = self.inverse_noise[rows, j, k, None]
                if j == k:  # a symmetric product takes half the time
                    scaled = values[k][rows] * np.sqrt(weights)
                    inner[slots[k], slots[k]] += scaled.T @ scaled
                else:
                    inner[slots[j], slots[k]] += values[j][rows].T @ (values[k][rows] * weights)
        return inner

    def _weights(self, vectors: Array) -> Array:
        """Return the posterior means (c, rank) of the features' weights."""
        whitened = multiply_blocks(self.inverse_noise, np.ascontiguousarray(vectors))
        return solve_factored(self.lower, self.features.project(whitened.transpose(1, 2, 0))[0].T)

    def solve(self, vectors: Array) -> Array:
        explained = self.features.expand(self._weights(vectors).T[None]).transpose(2, 0, 1)
        return multiply_blocks(self.inverse_noise, np.subtract(vectors, explained, order="C"))

    def gradient(self, vectors: Array, signs: Array, grad: Array) -> Array:
        inverse = solve_lower(self.lower, np.eye(len(self.lower)))[None]  # L⁻ᵀ
        corrections = np.einsum("nkl,nlr->nkr", self.inverse_noise, self.features.expand(inverse))
        precision = self.inverse_noise - row_products(corrections)
        signed = [(vectors[signs == sign].transpose(1, 2, 0), sign) for sign in set(signs)]
        self.features.gradient(signed, corrections, inverse, precision, grad)
        return precision

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        return self.features.colour(white)

    def condition(self, vectors: Array) -> tuple[Posterior, float]:
        posterior = _WoodburyPosterior(self.features.bases, self.lower, self._weights(vectors))
        return posterior, np.vdot(self.solve(vectors[:1]), vectors[0])


class FeatureMeans(Means):
    """The latents' means, each a weighted sum of kernels at its inducing rows."""

    def __init__(self, n_latents: int, parts: dict[int, DenseMeans]) -> None:
        self.n_latents, self.parts = n_latents, parts

    def means(self, X: Array) -> Array:
        mean = np.zeros((len(next(iter(self.parts.values())).alpha), len(X), self.n_latents))
        for k, part in self.parts.items():
            mean[:, :, k] = part.means(X)[:, :, 0]
        return mean


class _WoodburyPosterior(Posterior):
    def __init__(self, bases: Bases, lower: Array, weights: Array) -> None:
        self.bases, self.weights, self.factor = bases, weights, Triangle(lower)
        parts = {}
        for k, basis in bases.each.items():
            alpha = solve_lower(basis.lower, weights[:, bases.slots[k]], transpose=True)
            parts[k] = DenseMeans([basis.terms], basis.inducing, basis.x, alpha[:, :, None])
        self._means = FeatureMeans(bases.n_latents, parts)

    def for_means(self) -> Means:
        return self._means

    def means(self, X: Array) -> Array:
        return self._means.means(X)

    def _root(self, values: dict[int, Array]) -> Array:
        """Return a root (n, K, rank) of the covariance that the uncertain weights cause."""
        none = values[min(values)][:, :0]
        return self.factor.whiten_parts([values.get(k, none) for k in range(self.bases.n_latents)])

    def marginals(self, X: Array) -> tuple[Array, Array]:
        n_latents = self.bases.n_latents
        mean = np.zeros((len(self.weights), len(X), n_latents))
        covariance = np.empty((len(X), n_latents, n_latents))
        for rows in chunks(len(X), max(2**20 // (self.bases.rank * n_latents), 64)):
            values, rest = self.bases.at(X[rows])
            for k, slot in self.bases.slots.items():
                mean[:, rows, k] = self.weights[:, slot] @ values[k].T
            covariance[rows] = diagonal_blocks(rest) + row_products(self._root(values))
        return mean, covariance

    def joint(self, X: Array) -> tuple[Array, Array]:
        values, _ = self.bases.at(X)
        # `_root` may overwrite the features.
        root = self._root({k: features.copy() for k, features in values.items()})
        return self.means(X), self.bases.covariance(root, X, values)
