"""The posterior of a network whose weights change with X, in a partially centred form.

At the inducing rows a weight is `w = constant + L loads`, where `L Lᵀ` is the weights' kernel and
the loads have the prior deviation `scale`. In place of the loads, the chains move

    h = w / error + loads / scale = A loads + b,

where `error` is the deviation of w under the variational fit. So when the kernel moves, w stays
where the data fix it, and follows the kernel where they do not. The Jacobian is 1 / |A|.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.hmc import Density
from skgprn._linalg import cholesky_adjoint, jittered_cholesky
from skgprn._model.network.model import NetworkModel
from skgprn._solvers import Solver
from skgprn._solvers.inducing import _JITTER
from skgprn.kernels._terms import Adjoint, gram


class ChangingTarget(CollapsedTarget):
    """The chains' values at the positions of the loads are those of h."""

    def __init__(self, model: NetworkModel, solver: Solver, x: Array, inverse_error: Array) -> None:
        super().__init__(model, solver, x)
        self.weights, self.inverse_error = self.model.weights, inverse_error
        A, b, *_ = self._affine_map(x)
        self.x[self.weights.loads] = np.vecdot(A, x[self.weights.loads][:, :, None]) + b

    def _affine_map(self, x: Array) -> tuple[Array, Array, Array, Adjoint]:
        """Return A (p, q, m, m) and b (p, q, m), then L and the adjoint of L Lᵀ."""
        weights, Z = self.weights, self.weights.inducing
        prior, adjoint = gram(weights.kernel.terms, x, Z, Z)
        L, inverse_scales = jittered_cholesky(prior, _JITTER), np.exp(-x[weights.log_scales])
        A = self.inverse_error[..., None] * L + inverse_scales[..., None, None] * np.eye(len(Z))
        return A, self.inverse_error * x[weights.constant][..., None], L, adjoint

    def density(self, hyper: Array, white: Array, factors: None = None) -> Density:
        weights, x, grad = self.weights, self.expand(hyper), np.zeros(len(self.x))
        A, b, L, adjoint = self._affine_map(x)
        x[weights.loads] = np.linalg.solve(A, (x[weights.loads] - b)[..., None])[..., 0]
        value, latents = self._log_posterior(x, grad)
        grad[weights.loads] = by_h = np.linalg.solve(A.mT, grad[weights.loads, None])[..., 0]
        diagonals = np.einsum("...ii->...i", A)  # A is triangular
        by_A = -by_h[..., None] * x[weights.loads][:, :, None]
        by_A -= np.eye(len(L)) / diagonals[..., None]
        grad[weights.constant] -= np.vecdot(by_h, self.inverse_error)
        grad[weights.log_scales] -= np.einsum("...ii", by_A) * np.exp(-x[weights.log_scales])
        by_L = np.einsum("pqi,pqij->ij", self.inverse_error, by_A)
        adjoint(cholesky_adjoint(L, L.T @ by_L, _JITTER), grad)
        return Density(value - np.log(diagonals).sum(), grad[self.free], x, latents)
