"""The exact solver (Rasmussen and Williams 2006, algorithm 2.1 and equation 5.9).

    L Lᵀ = C,   α = C⁻¹ values,   ∂ log evidence = ½ tr((α αᵀ - C⁻¹) ∂C)

One Cholesky factor spans all rows and latents, ordered latent by latent.
"""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._linalg import (
    Triangle,
    cholesky,
    cholesky_adjoint,
    diagonal_blocks,
    invert_factored,
    invert_lower,
    jittered_cholesky,
    log_determinant,
    row_products,
    solve_factored,
    solve_inverted,
)
from skgprn._solvers.contract import (
    DrawAdjoint,
    Evidence,
    FactoringSolver,
    Factorisation,
    Means,
    Posterior,
    Sites,
)
from skgprn._solvers.lags import TILE, LowerGram
from skgprn._threads import threaded_if_large
from skgprn.kernels._terms import Adjoint, Latents, diagonal, gram

_JITTER = 1e-9  # of the variance, which lets a smooth prior be factored for the sampler


class DenseSolver(FactoringSolver):
    name = "dense"

    @cached_property
    def grams(self) -> list[LowerGram]:
        return [LowerGram(terms, self.X) for terms in self.latents]

    def factor(self, x: Array, noise: Array, *, differentiable: bool = True) -> "_Cholesky":
        return _Cholesky(self, x, noise, differentiable)

    def _inverted(self, x: Array, sites: Sites) -> tuple[Array, Array]:
        return _invert(self.grams[0](x)[0], sites)

    def leaving_out(self, x: Array) -> Callable[[Sites], tuple[Array, Array]]:
        prior = self.grams[0](x)[0]
        return lambda sites: self.left_out(x, sites, Evidence(0.0, *_invert(prior.copy(), sites)))


def _invert(prior: Array, sites: Sites) -> tuple[Array, Array]:
    """Return C⁻¹ values and the diagonal of C⁻¹ for one latent, overwriting its Gram matrix."""
    prior.flat[:: len(prior) + 1] += sites.noise[:, 0, 0]
    inverse = threaded_if_large(invert_lower)(cholesky(prior))
    alpha = solve_inverted(inverse, sites.values[:, 0].copy())
    return alpha[:, None], np.einsum("ij,ij->j", inverse, inverse)[:, None, None]


@cache
def _lower_half(size: int) -> Array:
    """Return the weights under which a lower triangle sums to half of its symmetric matrix."""
    return np.tri(size) - 0.5 * np.eye(size)


class _Cholesky(Factorisation):
    def __init__(self, solver: DenseSolver, x: Array, noise: Array, differentiable: bool) -> None:
        self.latents, self.X, self.x = solver.latents, solver.X, x
        n, n_latents = self.shape = noise.shape[:2]
        self.white_size = n * n_latents
        matrix = np.zeros((n_latents, n, n_latents, n))
        self._tiles = [
            prior(x, matrix[k, :, k], differentiable)[1] for k, prior in enumerate(solver.grams)
        ]
        np.einsum("kili->ikl", matrix)[...] += noise
        self.lower = cholesky(matrix.reshape(self.white_size, -1))
        self.log_det = log_determinant(self.lower)

    def solve(self, vectors: Array) -> Array:
        by_latent = solve_factored(self.lower, vectors.mT.reshape(len(vectors), -1))
        return np.ascontiguousarray(by_latent.reshape(vectors.mT.shape).mT)

    def gradient(self, vectors: Array, signs: Array, grad: Array) -> Array:
        inverse = invert_factored(self.lower).reshape(self.shape[::-1] * 2)
        plain = np.ascontiguousarray(vectors.transpose(2, 0, 1))
        signed = plain * signs[:, None]
        for k, tiles in enumerate(self._tiles):
            for rows, adjoint in tiles:
                weight = np.dot(signed[k, :, rows].T, plain[k, :, : rows.stop])
                weight -= inverse[k, rows, k, : rows.stop]
                weight[:, rows] *= _lower_half(len(weight))
                adjoint(weight, grad)
        blocks = np.einsum("kili->ikl", inverse) * _lower_half(self.shape[1])
        return blocks + blocks.transpose(0, 2, 1)

    @cached_property
    def _prior(self) -> tuple[list[tuple[Array, Adjoint]], list[Array]]:
        """Each latent's whole Gram matrix with its adjoint, and their Cholesky factors."""
        grams = [gram(terms, self.x, self.X, self.X) for terms in self.latents]
        return grams, [jittered_cholesky(values, _JITTER) for values, _ in grams]

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        white = white.reshape(self.shape[::-1])
        grams, roots = self._prior

        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            by_white = np.array([g @ root for g, root in zip(by_draw.T, roots, strict=True)])
            if grad is not None:
                for k, (_, gram_adjoint) in enumerate(grams):
                    product = np.outer(by_white[k], white[k])
                    gram_adjoint(cholesky_adjoint(roots[k], product, _JITTER), grad)
            return by_white.ravel()

        return np.column_stack([root @ w for root, w in zip(roots, white, strict=True)]), adjoint

    def condition(self, vectors: Array) -> tuple[Posterior, float]:
        alpha = self.solve(vectors)
        return _DensePosterior(self, alpha), np.vdot(alpha[0], vectors[0])


class DenseMeans(Means):
    """The means `K(·, X) α`, where `alpha` (c, n, K) is C⁻¹ times the site values at the rows X."""

    def __init__(self, latents: Latents, X: Array, x: Array, alpha: Array) -> None:
        self.latents, self.X, self.x, self.alpha = latents, X, x, alpha

    def means(self, X: Array) -> Array:
        mean = np.empty((len(self.alpha), len(X), len(self.latents)))
        for rows in chunks(len(X), max(2 * TILE // len(self.X), 32)):
            self._cross(X[rows], mean[:, rows])
        return mean

    def _cross(self, X: Array, mean: Array) -> list[Array]:
        """Return each latent's covariances with the training rows, and fill in the means."""
        crosses, tiles = [], chunks(len(X), max(2 * TILE // len(self.X), 32))
        for k, terms in enumerate(self.latents):
            parts = [gram(terms, self.x, X[rows], self.X)[0] for rows in tiles]
            crosses.append(np.concatenate(parts) if parts[1:] else parts[0])
            mean[:, :, k] = self.alpha[:, :, k] @ crosses[k].T
        return crosses


class _DensePosterior(DenseMeans, Posterior):
    def __init__(self, factors: _Cholesky, alpha: Array) -> None:
        super().__init__(factors.latents, factors.X, factors.x, alpha)
        self.factor = Triangle(factors.lower)

    def for_means(self) -> DenseMeans:
        return DenseMeans(self.latents, self.X, self.x, self.alpha)

    def marginals(self, X: Array) -> tuple[Array, Array]:
        mean = np.empty((len(self.alpha), len(X), len(self.latents)))
        variances = [diagonal(terms, self.x, X)[0] for terms in self.latents]
        covariance = diagonal_blocks(np.array(variances).T)
        vectors = max(2**20 // self.alpha[0].size, 256)  # to whiten at once: one a row and latent
        for rows in chunks(len(X), vectors // len(self.latents)):
            explained = self.factor.whiten_parts(self._cross(X[rows], mean[:, rows]))
            covariance[rows] -= row_products(explained)
        return mean, covariance

    def joint(self, X: Array) -> tuple[Array, Array]:
        mean = np.empty((len(self.alpha), len(X), len(self.latents)))
        explained = self.factor.whiten_parts(self._cross(X, mean)).reshape(-1, self.alpha[0].size)
        covariance = (explained @ explained.T).reshape(mean.shape[1:] * 2)
        covariance *= -1
        for k, terms in enumerate(self.latents):
            covariance[:, k, :, k] += gram(terms, self.x, X, X)[0]
        return mean, covariance
