"""A private GP that was solved apart from the nodes, in a network that version 0.2.0 stored."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._linalg import symmetric_root
from skgprn._predictive.base import Detail
from skgprn._solvers import Solver


class PrivateProcess(NamedTuple):
    """The noise-free part of a GP on one output, on the network's standardised scale.

    `signal` is the variance that it explains.
    """

    predictor: Any
    centre: float
    unit: float
    signal: float = 0.0

    def moments(self, X: Array, detail: Detail) -> tuple[Array, Array]:
        """Return the means and the variances, which are zero if only means are asked for."""
        if detail == Detail.MEAN:
            mean, deviation = self.predictor.mean(X)[:, 0], np.zeros(len(X))
        else:
            mean, deviation = self.predictor.moments(X, False)[..., 0]
        return (mean - self.centre) / self.unit, (deviation / self.unit) ** 2

    def covariance(self, X: Array) -> Array:
        return self.predictor.covariance(X, False)[1][0] / self.unit**2

    def draws(self, X: Array, n_draws: int, rng: Generator) -> Array:
        """Return joint draws (n_draws, n).

        For few rows they are Gaussian, to agree with the network's other predictions. For many rows
        that is too slow, and the GP's own sampler is used.
        """
        if len(X) <= Solver.few_drawn:
            root = symmetric_root(self.covariance(X))
            spread = rng.standard_normal((n_draws, root.shape[1])) @ root.T
            return self.moments(X, Detail.MEAN)[0] + spread
        return (self.predictor.sample(X, n_draws, rng, False)[:, :, 0] - self.centre) / self.unit
