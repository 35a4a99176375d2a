"""Add a few rows to a posterior, by using it as their prior.

That is exact, and the earlier rows are not solved again: with m and S that posterior's mean and
covariance at the new rows, C = S + noise, and the site values enter less m.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import block_diag, cho_solve, solve_triangular

from skgprn._arrays import Array
from skgprn._linalg import cholesky, log_determinant
from skgprn._solvers.contract import Evidence, Posterior, Sites, Solver, log_normal
from skgprn.kernels._terms import Latents


class UpdateSolver(Solver):
    """`earlier` gives the posterior for each `x`. Nothing is learned, so `grad` stays as it is."""

    name = "dense"
    few_drawn = 10**9  # Matheron's rule would need draws from the earlier posterior

    def __init__(self, latents: Latents, X: Array, earlier: Callable[[Array], Posterior]) -> None:
        super().__init__(latents, X)
        self.earlier = earlier
        self._priors: dict[bytes, tuple[Array, Array]] = {}

    def posterior(self, x: Array, sites: Sites) -> "_Updated":
        if (key := x.tobytes()) not in self._priors:
            self._priors[key] = self.earlier(x).joint(self.X)
        return _Updated(lambda: self.earlier(x), self.X, *self._priors[key], sites)

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        posterior = self.posterior(x, sites)
        alpha = posterior.alpha.reshape(sites.values.shape)
        inverse = cho_solve((posterior.lower, True), np.eye(alpha.size)).reshape(alpha.shape * 2)
        return Evidence.with_blocks(posterior.evidence, alpha, np.einsum("ikil->ikl", inverse))


class _Updated(Posterior):
    def __init__(
        self, earlier: Callable[[], Posterior], X: Array, mean: Array, prior: Array, sites: Sites
    ) -> None:
        self.earlier, self.X, residual = earlier, X, (sites.values - mean).ravel()
        self.lower = cholesky(prior.reshape(len(residual), -1) + block_diag(*sites.noise))
        self.alpha = cho_solve((self.lower, True), residual)
        log_det = log_determinant(self.lower)
        self.evidence = log_normal(self.alpha @ residual, log_det, len(residual))

    def joint(self, X: Array) -> tuple[Array, Array]:
        (mean, prior), m = self.earlier().joint(np.vstack([self.X, X])), len(self.X)
        cross = prior[:m, :, m:].reshape(len(self.alpha), -1)
        explained = solve_triangular(self.lower, cross, lower=True)
        covariance = prior[m:, :, m:]
        return (
            mean[:, m:] + (self.alpha @ cross).reshape(len(X), -1),
            covariance - (explained.T @ explained).reshape(covariance.shape),
        )

    def means(self, X: Array) -> Array:
        return self.joint(X)[0]

    def marginals(self, X: Array) -> tuple[Array, Array]:
        mean, covariance = self.joint(X)
        return mean, np.einsum("ikil->ikl", covariance)
