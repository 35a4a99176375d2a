"""The weighted average of rival models' predictive distributions, as of kernels or warps."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from skgprn._predictive.base import CELLS, Detail, Predictor, draw_sources, mixed_correlation
from skgprn._predictive.mixtures import Mixture, log_sum, solve_quantiles, total_moments
from skgprn._runtime import Array, chunks


@dataclass(frozen=True, eq=False)
class _Blend(Mixture):
    """`parts` has each rival's consecutive batches of the same rows."""

    parts: list[list[Any]]
    weights: Array  # (R, n or 1, 1), the heaviest rival's first

    @property
    def n_rows(self) -> int:
        return sum(batch.n_rows for batch in self.parts[0])

    def _each(self, method: str, *arguments: Any) -> Array:
        return np.array(
            [
                np.concatenate([getattr(b, method)(*arguments) for b in own], -2)
                for own in self.parts
            ]
        )

    def expectation(self) -> Array:
        means = [
            np.vstack([b.expectation().reshape(b.n_rows, -1) for b in own]) for own in self.parts
        ]
        return (self.weights * means).sum(axis=0)

    def moments(self) -> tuple[Array, Array]:
        means, deviations = self._each("moments").swapaxes(0, 1)
        return total_moments(means, deviations, self.weights)

    def _distribution(self, y: Array) -> tuple[Array, Array]:
        total = np.zeros((2, *y.shape))
        for weight, batches in zip(self.weights, self.parts, strict=True):
            start = 0
            for batch in batches:
                rows = slice(start, start := start + batch.n_rows)
                total[:, :, rows] += weight * np.array(batch.distribution(y[:, rows]))
        return total[0], total[1]

    def quantiles(self, levels: Array) -> Array:
        own, scores = self._each("quantiles", levels), ndtri(levels)[:, None, None]
        guess = own[0]
        return solve_quantiles(self._distribution, scores, own.min(axis=0), own.max(axis=0), guess)


class Rivals(Predictor):
    """Predictors of the same outputs, with additive noise. The heaviest comes first."""

    def __init__(self, members: list[Any], weights: Array) -> None:
        order = np.argsort(-weights, kind="stable")
        total = round(weights.sum(), 12)  # so that weights that were stored come back as they were
        self.members, self.weights = [members[i] for i in order], weights[order] / total

    @property
    def n_latents(self) -> int:
        return max(member.n_latents for member in self.members)

    @property
    def heaviest(self) -> Any:
        return self.members[0]

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        for rows in chunks(len(X), CELLS // 64 // len(self.members)):
            own = None if given is None else given[rows]
            parts = [list(member.mixtures(X[rows], noise, own, detail)) for member in self.members]
            yield self.blend(parts)

    def blend(self, parts: list[list[Any]]) -> Mixture:
        """Weigh the members' batches of the same rows."""
        return _Blend(parts, self.weights[:, None, None])

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        densities = [member.log_density(X, y, given, censored) for member in self.members]
        total = log_sum(np.array(densities) + np.log(self.weights)[:, None])
        return np.where(np.isnan(y).all(axis=1), 0.0, total)

    def correlation(self, X: Array, noise: bool) -> Array:
        def parts() -> Iterator[tuple[Array, Array, Array]]:
            for member in self.members:
                mean, deviation = member.moments(X, noise)
                yield mean.T, deviation.T, member.correlation(X, noise).transpose(2, 0, 1)

        return mixed_correlation(parts(), self.weights).transpose(1, 2, 0)

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        sources = list(draw_sources(self.weights, count, rng))
        draws = [self.members[index].sample(X, len(which), rng, noise) for index, which in sources]
        return np.concatenate(draws)[np.argsort(np.concatenate([which for _, which in sources]))]
