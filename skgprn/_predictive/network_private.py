"""A private GP of a network that is solved apart from the nodes."""

from typing import Any, NamedTuple

import numpy as np

from skgprn._model.network import NetworkModel
from skgprn._predictive.base import Detail
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.parts import cavities
from skgprn._runtime import Array


class Cavities(NamedTuple):
    """A GP's noise-free moments (n,) at its rows, each left out, and the values' log density."""

    mean: Array
    variance: Array
    log_density: float


class OwnProcess(NamedTuple):
    """The noise-free part of a GP on one output, on the network's standardised scale.

    `signal` is the variance that it explains.
    """

    predictor: Any
    centre: float
    unit: float
    signal: float = 0.0

    @property
    def heaviest(self) -> LatentPredictor:
        return getattr(self.predictor, "heaviest", self.predictor)

    def moments(self, X: Array, detail: Detail) -> tuple[Array, Array]:
        """Return the means and the variances, which are zero if only means are asked for."""
        if detail == Detail.MEAN:
            parts = self.predictor.mixtures(X, False, None, detail)
            mean = np.concatenate([part.expectation().ravel() for part in parts])
            return self._standardised(mean, np.zeros(len(X)))
        return self._standardised(*self.predictor.moments(X, False)[..., 0])

    def _standardised(self, mean: Array, deviation: Array) -> tuple[Array, Array]:
        return (mean - self.centre) / self.unit, (deviation / self.unit) ** 2

    def cavities(self) -> Cavities:
        gp = self.heaviest
        (mean, variance, _), top = cavities(gp), gp.weights.argmax()
        z = gp.linked(mean[:, :, None], variance[:, :, None])
        moments = np.array(gp.mixture(gp.model.X, z, False, Detail.MOMENTS).moments())[..., 0]
        tilted = gp.model.tilted(gp.states[top], mean[top, :, None], variance[top, :, None])
        return Cavities(*self._standardised(*moments), float(tilted.log_z[0]))

    def covariance(self, X: Array) -> Array:
        deviation = np.sqrt(self.moments(X, Detail.MOMENTS)[1])
        return self.predictor.correlation(X, False)[:, :, 0] * np.outer(deviation, deviation)

    def draws(self, X: Array, count: int, rng: np.random.Generator) -> Array:
        return (self.predictor.sample(X, count, rng, False)[:, :, 0] - self.centre) / self.unit


def with_cavities(model: NetworkModel, own: dict[int, Cavities]) -> NetworkModel:
    """Let the network explain only what these private GPs leave."""
    mean, variance = np.zeros((2, *model.outputs.y.shape))
    for j, cavity in own.items():
        seen = ~np.isnan(model.outputs.y[:, j])
        mean[seen, j], variance[seen, j] = cavity.mean, cavity.variance
    return model.changed(cells=model.cells._replace(private_mean=mean, private_variance=variance))
