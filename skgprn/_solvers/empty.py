"""The solver for no latents at all, as in a network whose nodes are noise alone."""

import numpy as np

from skgprn._runtime import Array
from skgprn._solvers.contract import Evidence, Posterior, Sites, Solver


class EmptySolver(Solver):
    name = "dense"
    is_cheap = True
    footprint = 0

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        return Evidence(0.0, sites.values, sites.noise, sites.noise)

    def posterior(self, x: Array, sites: Sites) -> Posterior:
        return _Nothing()

    def smooth(self, x: Array, noise: Array, vectors: Array, X: Array) -> Array:
        return np.empty((len(vectors), len(X), 0))


class _Nothing(Posterior):
    evidence = 0.0

    def means(self, X: Array) -> Array:
        return np.empty((1, len(X), 0))

    def marginals(self, X: Array) -> tuple[Array, Array]:
        return self.means(X), np.empty((len(X), 0, 0))

    def covariance(self, X: Array) -> Array:
        return np.empty((len(X), 0, len(X), 0))
