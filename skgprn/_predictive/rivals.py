"""Model averaging: `p(y) = Σ w_r p_r(y)` over rival kernels, warps or networks.

Where some outputs are given at a new row, Bayes' rule updates the weights for that row: each is
multiplied by the density of those outputs under its model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import ndtri, softmax

from skgprn._arrays import TINY, Array, chunks, log_sum_exp
from skgprn._predictive.base import CELLS, Conditioned, Predictor, Request
from skgprn._predictive.mixtures import Mixture, SideBySide, average, solve_quantiles, total_moments
from skgprn._predictive.tabulated import TabulatedMixture, tabulated_quantiles

_PER_CELL = 64  # the numbers that a rival may hold for each cell, which limits the rows at a time


@dataclass(frozen=True, eq=False)
class MixtureOfRivals(Mixture):
    """The rivals' distributions of the same cells, with `weights` (rivals, n or 1, 1)."""

    parts: list[Any]
    weights: Array

    def expectation(self) -> Array:
        return average(np.array([part.expectation() for part in self.parts]), self.weights)

    def moments(self) -> tuple[Array, Array]:
        means, deviations = np.stack([part.moments() for part in self.parts], axis=1)
        return total_moments(means, deviations, self.weights)

    def of_output(self, j: int) -> Mixture:
        return MixtureOfRivals([part.of_output(j) for part in self.parts], self.weights)

    def quantiles(self, levels: Array) -> Array:
        for part in self.parts:
            if isinstance(part, SideBySide):
                return SideBySide([*map(self.of_output, range(len(part.parts)))]).quantiles(levels)
        if isinstance(self.parts[0], TabulatedMixture):
            return tabulated_quantiles(self.parts, self.weights, levels)
        found = solve_quantiles(self.parts, self.weights, ndtri(levels)[:, None, None])
        return self.parts[0].scale.rounded(found)


class Rivals(Predictor):
    """A weighted average of predictors of the same outputs, with the same supports.

    Its states are the `members`, which are sorted with the most probable first.
    """

    def __init__(self, members: list[Any], weights: Array) -> None:
        order = np.argsort(-weights, kind="stable")
        total = round(weights.sum(), 12)  # rounded, so that stored weights are restored exactly
        self.members, self.weights = [members[i] for i in order], weights[order] / total
        self.n_outputs = members[0].n_outputs

    @property
    def most_probable(self) -> Any:
        return self.members[0]

    def processes(self, noise: bool = False) -> list[Conditioned]:
        return [process for member in self.members for process in member.processes(noise)]

    def _weights_given(self, X: Array, given: Array | None) -> Array:
        """Return the weights (rivals, n)."""
        if given is None:
            return self.weights[:, None].repeat(len(X), axis=1)
        densities = [member.log_density_of_given(X, given) for member in self.members]
        return softmax(np.log(self.weights)[:, None] + densities, axis=0)

    def batch_size(self, request: Request) -> int:
        return min(member.batch_size(request) for member in self.members)

    def mixtures(self, request: Request, size: int) -> Iterator[Mixture]:
        per_row = _PER_CELL * len(self.members) * self.n_outputs
        for outer in chunks(len(request.X), CELLS // per_row):
            block = request.on_rows(outer)
            weights = self._weights_given(block.X, block.given)[:, :, None]
            each = [member.mixtures(block, size) for member in self.members]
            for rows, *parts in zip(chunks(len(block.X), size), *each, strict=True):
                yield MixtureOfRivals(parts, weights[:, rows])

    def log_density(self, X: Array, y: Array, given: Array | None, censored: Array | None) -> Array:
        densities = [member.log_density(X, y, given, censored) for member in self.members]
        total = log_sum_exp(np.log(self._weights_given(X, given) + TINY) + densities)
        return np.where(np.isnan(y).all(axis=1), 0.0, total)

    def state_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        return self.members[state].covariance(X, noise)

    def draws(self, state: int, X: Array, n_draws: int, rng: Generator, noise: bool) -> Array:
        return self.members[state].sample(X, n_draws, rng, noise)


def averaged(members: list[Any], weights: Array) -> Predictor:
    """Return the weighted average of these predictors, or the only one."""
    return Rivals(members, weights) if members[1:] else members[0]
