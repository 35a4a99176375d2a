"""Map white noise u to latent values through their Gaussian posterior under fixed sites.

A draw is a prior draw corrected by its misfit to noisy sites (Matheron's rule),

    f = p + K C⁻¹ (v - p - e),   p ~ N(0, K),   e ~ N(0, N),   C = K + N,

which needs only solves and so has a cheap gradient. When the hyperparameters move with u held, the
latents follow as the data would have them. The sites only precondition: the factor
`N(v | 0, C) / N(v | f, N)` makes the posterior exact for any sites.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skgprn._linalg import multiply_blocks
from skgprn._runtime import Array
from skgprn._solvers.contract import FactoringSolver

_SIGNS = np.array([1.0, -1.0, 1.0])


class Drawn(NamedTuple):
    """`adjoint(by_latents, grad)` returns the gradients in the values and the White variances."""

    latents: Array
    correction: float
    adjoint: Callable[[Array, Array], tuple[Array, Array]]


def apply(blocks: Array, vector: Array) -> Array:
    return multiply_blocks(blocks, vector[None])[0]


class Noise:
    """The sites' precisions (n, K, K), with their inverses and the roots of those."""

    def __init__(self, precision: Array) -> None:
        covariance = np.linalg.inv(precision)
        self.precision, self.covariance = precision, (covariance + covariance.mT) / 2
        self.root = np.linalg.cholesky(self.covariance)
        self.root_transposed = np.ascontiguousarray(self.root.mT)


class Whitening:
    """The map at one `x`. K includes the latents' own White noise, of `variances` (K,).

    u lists the noise behind the solver's prior draw, behind that White noise, and behind e.
    """

    def __init__(self, solver: FactoringSolver, noise: Noise, x: Array, variances: Array) -> None:
        self.noise, self.shape, self.noisy = noise, noise.root.shape[:2], np.flatnonzero(variances)
        self.deviations = np.sqrt(variances[self.noisy])
        total = noise.covariance + np.diag(variances) if len(self.noisy) else noise.covariance
        self.factors = solver.factor(x, total)
        self.n_smooth = self.factors.white_size
        self.n_prior = self.n_smooth + len(total) * len(self.noisy)
        self.size = self.n_prior + len(total) * len(variances)

    def _solve(self, vector: Array) -> Array:
        return self.factors.solve(vector[None])[0]

    def _parts(self, white: Array) -> tuple[Array, Array, Callable[..., Array]]:
        """Return p, e and the adjoint of the solver's share of p."""
        prior, adjoint = self.factors.colour(white[: self.n_smooth])
        if len(self.noisy):
            prior[:, self.noisy] += self.deviations * self._rough(white)
        return prior, apply(self.noise.root, white[self.n_prior :].reshape(self.shape)), adjoint

    def _rough(self, white: Array) -> Array:
        return white[self.n_smooth : self.n_prior].reshape(self.shape[0], -1)

    def draw(self, values: Array, white: Array) -> Drawn:
        factors, noise, (prior, jitter, prior_adjoint) = (
            self.factors,
            self.noise,
            self._parts(white),
        )
        alpha, beta = factors.solve(np.array([values, values - prior - jitter]))
        misfit = jitter + apply(noise.covariance, beta)
        weighted = apply(noise.precision, misfit)
        correction = 0.5 * (np.vdot(misfit, weighted) - np.vdot(alpha, values) - factors.log_det)

        def adjoint(by_latents: Array, grad: Array) -> tuple[Array, Array]:
            gamma = self._solve(misfit - apply(noise.covariance, by_latents))
            prior_adjoint(-gamma, grad)
            # -γᵀ dK β as a difference of two squares
            vectors = np.array([alpha, (gamma + beta) * 0.5**0.5, (gamma - beta) * 0.5**0.5])
            blocks, by_variances = factors.gradient(vectors, _SIGNS, grad), np.zeros(self.shape[1])
            if blocks is None and len(self.noisy):
                blocks = factors.blocks()
            for k, deviation, rough in zip(
                self.noisy, self.deviations, self._rough(white).T, strict=True
            ):
                own = alpha[:, k] @ alpha[:, k] - blocks[:, k, k].sum()
                by_variances[k] = own / 2 - gamma[:, k] @ (beta[:, k] + rough / (2 * deviation))
            return by_latents + gamma - alpha, by_variances

        return Drawn(values - misfit, float(correction), adjoint)

    def apply(self, white: Array) -> Array:
        """Apply R, the linear part of `draw`."""
        prior, jitter, _ = self._parts(white)
        return apply(self.noise.covariance, self._solve(prior + jitter)) - jitter

    def squared(self, vector: Array) -> Array:
        """Apply R Rᵀ, the posterior covariance `N - N C⁻¹ N`."""
        covariance = self.noise.covariance
        return apply(covariance, vector - self._solve(apply(covariance, vector)))

    def _pulled(self, by_prior: Array, by_jitter: Array) -> Array:
        smooth = self.factors.colour(np.zeros(self.n_smooth))[1](by_prior, None)
        rough = self.deviations * by_prior[:, self.noisy]
        return np.concatenate([smooth, rough, apply(self.noise.root_transposed, by_jitter)], None)

    def transposed(self, vector: Array) -> Array:
        gamma = self._solve(apply(self.noise.covariance, vector))
        return self._pulled(gamma, gamma - vector)
