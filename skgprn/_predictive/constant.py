"""The predictive distribution of an output that never changed."""

from collections.abc import Iterator

import numpy as np

from skgprn._model.outputs import Scale
from skgprn._predictive.base import Detail, Predictor
from skgprn._predictive.mixtures import GaussianMixture, Mixture
from skgprn._quadrature.convolution import gaussian
from skgprn._runtime import Array

_ROUNDING = 1e-12  # the least deviation, as a share of the value, so that densities stay finite


class ConstantPredictor(Predictor):
    """Each output is a constant, whose only uncertainty comes from the known errors (n, p)."""

    solver_name = "dense"

    def __init__(self, values: Array, y_err: Array | None = None) -> None:
        self.values = values
        self.y_err = np.zeros((1, len(values))) if y_err is None else y_err
        rounding = _ROUNDING * np.where(values == 0, 1.0, np.abs(values))
        self._least = np.maximum(self.y_err.min(axis=0), rounding)
        self._precisions = (self._least / np.maximum(self.y_err, rounding)) ** 2  # at most 1
        self._spread = np.maximum(self._least / np.sqrt(self._precisions.sum(axis=0)), rounding)

    def leave_one_out(self) -> list[Array]:
        """Return the mean and deviation (2, n) of each reading of the first output."""
        precisions, errors = self._precisions[:, 0], self.y_err[:, 0]
        with np.errstate(divide="ignore"):  # leaving out the only reading leaves no precision
            level = self._least[0] / np.sqrt(precisions.sum() - precisions) if errors.any() else 0.0
        return [np.array([np.full(len(errors), self.values[0]), np.hypot(errors, level)])]

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        zeros = np.zeros((1, len(X), len(self.values)))
        yield GaussianMixture(zeros, zeros + 1, Scale(self.values, self._spread, {}))

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            terms = gaussian((y - self.values) / self._spread, np.ones(y.shape), censored).log_z
        terms -= np.log(self._spread) * (1 if censored is None else censored == 0)
        return np.nansum(terms, axis=1)

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        mean, deviation = self.moments(X, noise).mT
        return mean, deviation[:, :, None] * deviation[:, None]

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        spread = self._spread * self.y_err.all(axis=0)
        levels = self.values + spread * rng.standard_normal((count, 1, len(spread)))
        return levels.repeat(len(X), axis=1)
