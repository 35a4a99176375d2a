"""Sample a GP or a regression network with its latents integrated out.

Given the weights both are Gaussian, so the sites are exact and only `x` is left to sample.
"""

import numpy as np

from skgprn._inference.mcmc.diagnostics import N_FITTED, monitored_rows
from skgprn._inference.mcmc.hmc import Density, Target
from skgprn._inference.optimise import square_metric
from skgprn._model.base import Model
from skgprn._runtime import Array
from skgprn._solvers import Solver


class CollapsedTarget(Target):
    """`latents` in its densities are the means and covariances of the latents at a few rows."""

    def __init__(self, model: Model, solver: Solver, x: Array) -> None:
        self.model, self.solver, self.x, self.free = model, solver, x, model.free
        self.cost = len(model.X) * max(len(model.latents), 1)
        self.rows = monitored_rows(len(model.X), len(model.weights.constant))

    def density(self, hyper: Array, white: Array, factors: None = None) -> Density:
        grad = np.zeros(len(self.x))
        value, latents = self._evidence(self.expand(hyper), grad)
        return Density(value, grad[self.free], latents)

    def _evidence(self, x: Array, grad: Array) -> tuple[float, Array]:
        sites, constant, adjoint = self.model.collapse(x)
        evidence = self.solver.evidence(x, sites, grad)
        adjoint(evidence, grad)
        value = constant + evidence.value + self.model.prior(x, grad)
        assert evidence.precision is not None
        noise = sites.noise[self.rows]
        means = sites.values[self.rows, :, None] - noise @ evidence.alpha[self.rows, :, None]
        spreads = noise - noise @ evidence.precision[self.rows] @ noise
        return value, np.concatenate([means, spreads], axis=2)

    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        """Draw each cell's noise-free value from its conditional posterior."""
        x, means, spreads = self.expand(hyper), latents[:, :, 0], latents[:, :, 1:]
        W = self.model.weights.at(x, self.model.X[self.rows]).mean[:, : means.shape[1]]
        W = np.broadcast_to(W, (*W.shape[:2], len(means)))
        mean = self.model.observation(x).offsets[:, None] + (W * means.T).sum(axis=1)
        variance = np.einsum("pkn,nkl,pln->pn", W, spreads, W).clip(0)
        return rng.normal(mean, np.sqrt(variance)).ravel()[:N_FITTED]

    def guessed_root(self) -> Array:
        return square_metric(self.model, self.x)
