"""Model averaging: `p(y) = Σ w_r p_r(y)` over rival kernels, warps or networks.

Where some outputs are given at a new row, Bayes' rule updates the weights for that row: each is
multiplied by the density of those outputs under its model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri, softmax

from skgprn._predictive.base import CELLS, Conditioned, Detail, Predictor, resample_states
from skgprn._predictive.covariances import total_covariance
from skgprn._predictive.mixtures import Mixture, solve_quantiles, total_moments
from skgprn._predictive.tabulated import TabulatedMixture
from skgprn._runtime import TINY, Array, chunks, log_sum_exp

_COMPONENTS = 64  # the mixture components assumed for each cell and rival, to size the batches


@dataclass(frozen=True, eq=False)
class MixtureOfRivals(Mixture):
    """`batches` has, for each rival, the consecutive batches of the same rows."""

    batches: list[list[Any]]
    weights: Array  # (rivals, n or 1, 1), the most probable rival's first

    @property
    def n_rows(self) -> int:
        return sum(batch.n_rows for batch in self.batches[0])

    def _each(self, method: str, *arguments: Any) -> Array:
        """Stack every rival's answer, whose last axes are (n, p)."""
        answers = [[getattr(b, method)(*arguments) for b in rival] for rival in self.batches]
        return np.array([np.concatenate(answer, axis=-2) for answer in answers])

    def expectation(self) -> Array:
        return (self.weights * self._each("expectation")).sum(axis=0)

    def moments(self) -> tuple[Array, Array]:
        means, deviations = self._each("moments").swapaxes(0, 1)
        return total_moments(means, deviations, self.weights)

    def _distribution(self, y: Array) -> tuple[Array, Array]:
        total = np.zeros((2, *y.shape))
        for weight, rival in zip(self.weights, self.batches, strict=True):
            parts = np.split(y, np.cumsum([batch.n_rows for batch in rival[:-1]], dtype=int), 1)
            answers = [batch.distribution(part) for batch, part in zip(rival, parts, strict=True)]
            total += weight * np.concatenate(answers, axis=-2)
        return total[0], total[1]

    def quantiles(self, levels: Array) -> Array:
        first = self.batches[0][0]
        if isinstance(first, TabulatedMixture):
            return TabulatedMixture.of_rivals(self.batches, self.weights[:, :, 0]).quantiles(levels)
        scores = ndtri(levels)[:, None, None]
        guess = (self.weights[:, None] * self._each("rough_quantiles", scores)).sum(axis=0)
        low, high = self._each("bracket", scores).swapaxes(0, 1)
        found = solve_quantiles(self._distribution, scores, low.min(0), high.max(0), guess)
        return first.scale.rounded(found)


class Rivals(Predictor):
    """A weighted average of predictors of the same outputs, with the same supports.

    `members` are sorted with the most probable first.
    """

    def __init__(self, members: list[Any], weights: Array) -> None:
        order = np.argsort(-weights, kind="stable")
        total = round(weights.sum(), 12)  # rounded, so that stored weights are restored exactly
        self.members, self.weights = [members[i] for i in order], weights[order] / total

    @property
    def most_probable(self) -> Any:
        return self.members[0]

    def processes(self, noise: bool = False) -> list[Conditioned]:
        return [process for member in self.members for process in member.processes(noise)]

    def _weights_given(self, X: Array, given: Array | None) -> Array:
        """Return the weights (rivals, n or 1)."""
        if given is None:
            return self.weights[:, None]
        densities = [member.log_density_of_given(X, given) for member in self.members]
        return softmax(np.log(self.weights)[:, None] + densities, axis=0)

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        cells_per_row = _COMPONENTS * len(self.members) * len(self.most_probable.model.outputs.unit)
        for rows in chunks(len(X), CELLS // cells_per_row):
            known = None if given is None else given[rows]
            batches = [[*member.mixtures(X[rows], noise, known, detail)] for member in self.members]
            yield MixtureOfRivals(batches, self._weights_given(X[rows], known)[:, :, None])

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        densities = [member.log_density(X, y, given, censored) for member in self.members]
        total = log_sum_exp(np.log(self._weights_given(X, given) + TINY) + densities)
        return np.where(np.isnan(y).all(axis=1), 0.0, total)

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        return total_covariance((m.covariance(X, noise) for m in self.members), self.weights)

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        sources = list(resample_states(self.weights, count, rng))
        draws = [self.members[index].sample(X, len(which), rng, noise) for index, which in sources]
        return np.concatenate(draws)[np.argsort(np.concatenate([which for _, which in sources]))]


def averaged(members: list[Any], weights: Array) -> Predictor:
    """Return the weighted average of these predictors, or the only one."""
    return Rivals(members, weights) if members[1:] else members[0]
