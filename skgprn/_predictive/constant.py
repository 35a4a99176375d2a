"""The predictive distribution of an output that never changed."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy.stats import norm

from skgprn._arrays import Array
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Predictor, Request
from skgprn._predictive.mixtures import ONE, GaussianMixture, Mixture

_ROUNDING = 1e-12  # the least deviation, as a share of the value, so that densities stay finite


class ConstantPredictor(Predictor):
    """Each output is a constant, whose only uncertainty comes from the known errors (n, p).

    Its variance is that of a mean of the readings, weighted by their precisions.
    """

    solver_name, weights = "dense", ONE

    def __init__(self, values: Array, y_err: Array | None = None) -> None:
        self.values, self.n_outputs = values, len(values)
        self.y_err = np.zeros((1, len(values))) if y_err is None else y_err
        rounding = _ROUNDING * np.where(values == 0, 1.0, np.abs(values))
        self._least_error = np.maximum(self.y_err.min(axis=0), rounding)
        # Relative to the best reading's, so that they cannot overflow.
        self._precisions = (self._least_error / np.maximum(self.y_err, rounding)) ** 2
        self._std = np.maximum(self._least_error / np.sqrt(self._precisions.sum(axis=0)), rounding)

    def leave_one_out(self) -> list[Array]:
        """Return the mean and deviation (2, n) of each reading of the first output."""
        others, errors = self._precisions[:, 0].sum() - self._precisions[:, 0], self.y_err[:, 0]
        with np.errstate(divide="ignore"):  # leaving out the only reading leaves no precision
            level = self._least_error[0] / np.sqrt(others) if errors.any() else 0.0
        return [np.array([np.full(len(errors), self.values[0]), np.hypot(errors, level)])]

    def mixtures(self, request: Request, size: int) -> Iterator[Mixture]:
        """Yield all the rows at once, as a constant has no rivals to keep in step with."""
        zeros = np.zeros((1, len(request.X), self.n_outputs))
        scale = Scale(self.values[None, None], self._std[None, None], {})
        yield GaussianMixture(ONE, zeros, zeros + 1, scale)

    def log_density(self, X: Array, y: Array, given: Array | None, censored: Array | None) -> Array:
        with np.errstate(over="ignore"):
            scores = (y - self.values) / self._std
            terms = norm.logpdf(scores) - np.log(self._std)
        if censored is not None:
            terms = np.where(censored == 0, terms, norm.logsf(censored * scores))
        return np.nansum(terms, axis=1)

    def state_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        mean, deviation = self.moments(X, noise).mT
        return mean, deviation[:, :, None] * deviation[:, None]

    def draws(self, state: int, X: Array, n_draws: int, rng: Generator, noise: bool) -> Array:
        spread = self._std * self.y_err.all(axis=0)
        return rng.normal(self.values, spread, (n_draws, 1, len(spread))).repeat(len(X), axis=1)
