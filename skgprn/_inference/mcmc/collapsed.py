"""The posterior of a GP or a regression network, with its latents integrated out.

Given the weights both are Gaussian, so the sites are exact and only `x` is left to sample.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.diagnostics import N_FITTED, monitored_rows
from skgprn._inference.mcmc.hmc import Density, Target
from skgprn._inference.optimise import square_metric
from skgprn._model.base import Model
from skgprn._solvers import Solver


class CollapsedTarget(Target):
    """The evidence times the prior.

    Its `Density.latents` (n, K, 1 + K) has the latents' means and covariances at a few rows.
    """

    def __init__(self, model: Model, solver: Solver, x: Array) -> None:
        super().__init__(model, x, len(model.X) * max(len(model.latents), 1))
        self.solver, self.rows = solver, monitored_rows(len(model.X), len(model.weights.constant))

    def density(self, hyper: Array, white: Array, factors: None = None) -> Density:
        x, grad = self.expand(hyper), np.zeros(len(self.x))
        value, latents = self._log_posterior(x, grad)
        return Density(value, grad[self.free], x, latents)

    def _log_posterior(self, x: Array, grad: Array) -> tuple[float, Array]:
        """Return the log posterior at `x` and the latents' moments; add the gradient to `grad`."""
        sites, constant, adjoint = self.model.collapse(x)
        evidence = self.solver.evidence(x, sites, grad)
        adjoint(evidence, grad)
        value = constant + evidence.value + self.prior(x, grad)
        assert evidence.precision is not None
        noise = sites.noise[self.rows]
        means = sites.values[self.rows, :, None] - noise @ evidence.alpha[self.rows, :, None]
        covariances = noise - noise @ evidence.precision[self.rows] @ noise
        return value, np.concatenate([means, covariances], axis=2)

    def fitted(self, density: Density, rng: np.random.Generator) -> Array:
        """Draw each monitored cell's noise-free value from its posterior given `x`."""
        means, covariances = density.latents[:, :, 0], density.latents[:, :, 1:]
        W = self.model.weights.at(density.x, self.model.X[self.rows]).mean[:, : means.shape[1]]
        mean = self.model.observation(density.x).offsets[:, None] + (W * means.T).sum(axis=1)
        variance = np.einsum("pkn,nkl,pln->pn", W, covariances, W).clip(0)
        return rng.normal(mean, np.sqrt(variance)).ravel()[:N_FITTED]

    def guessed_root(self) -> Array:
        return square_metric(self.model, self.x)
