"""Features on top of a base covariance, joined by Woodbury's identity: `C = C₀ + Φ Φᵀ`.

With `L Lᵀ = I + Φᵀ C₀⁻¹ Φ` and the corrections `U = C₀⁻¹ Φ L⁻ᵀ`, `C⁻¹ = C₀⁻¹ - U Uᵀ`. Keeping U
makes a solve cost one pass of the filter. Private features have weights of their own in each
series, and so an L of their own.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.rows import group_rows, series_of
from skgprn._linalg import diagonal_blocks, row_products
from skgprn._solvers.contract import DrawAdjoint
from skgprn._solvers.features import Bases, Features, Signed
from skgprn._solvers.labels import split_into_runs
from skgprn._solvers.markov.filtering import Filter, Reader
from skgprn._solvers.markov.interpolation import Sides
from skgprn._solvers.markov.panel import Panel

_KEPT = 2**23  # numbers in Φ, beyond which it is computed again whenever it is needed


def _flat(vectors: Array) -> Array:
    return vectors.reshape(-1, vectors.shape[2])


class FeatureLayer:
    """A factored C, with the methods of `Filter`. `base` factors C₀, given its noise."""

    def __init__(
        self, bases: Bases, panel: Panel, private: bool, base: "LayerMaker", noise: Array
    ) -> None:
        self.bases, self.panel, self.private = bases, panel, private
        runs = panel.runs if private else split_into_runs([0, len(noise)])
        features = self.features = Features(bases, panel.rows, runs)
        self.base: Filter | FeatureLayer = base(noise + diagonal_blocks(features.rest))
        stacked, is_large = self._stack(features.values), len(noise) * bases.rank > _KEPT
        if is_large:
            features.values = bases.each
        solved = self.base.solve(stacked, overwrite=is_large or bases.n_latents > 1)
        lower = np.linalg.cholesky(features.project(solved) + np.eye(bases.rank))
        self.log_det: float = self.base.log_det + 2 * np.log(np.einsum("gii->gi", lower)).sum()
        self.inverse = np.linalg.inv(lower.mT)  # L⁻ᵀ, which needs no pivoting
        for group, rows in runs:
            _flat(solved[rows])[:] = np.dot(_flat(solved[rows]), self.inverse[group])
        self.corrections: Array = solved
        self.locate: Callable[[Array], Sides] = self.base.locate
        self.white_size: int = features.white_size + self.base.white_size

    def _stack(self, values: dict[int, Array]) -> Array:
        """Return Φ as (n, K, rank), with its zeros. For one latent that is a view."""
        if self.bases.n_latents == 1:
            return values[0][:, None]
        stacked = np.zeros((len(values[min(values)]), self.bases.n_latents, self.bases.rank))
        for k, slot in self.bases.slots.items():
            stacked[:, k, slot] = values[k]
        return stacked

    def _project(self, vectors: Array) -> Array:
        """Apply Uᵀ within each group."""
        weights = np.zeros((*self.inverse.shape[:2], vectors.shape[2]))
        for group, rows in self.features.runs:
            weights[group] += np.dot(_flat(self.corrections[rows]).T, _flat(vectors[rows]))
        return weights

    def solve(self, vectors: Array, overwrite: bool = False) -> Array:
        weights = self._project(vectors)
        solved = self.base.solve(vectors, overwrite)
        for group, rows in self.features.runs:
            _flat(solved[rows])[:] -= np.dot(_flat(self.corrections[rows]), weights[group])
        return solved

    def precision(self) -> Array:
        return self.base.precision() - row_products(self.corrections)

    def gradient(self, signed: Signed, grad: Array) -> Array:
        precision = self.base.gradient([*signed, (self.corrections, 1.0)], grad)
        precision -= row_products(self.corrections)
        self.features.gradient(signed, self.corrections, self.inverse, precision, grad)
        return precision

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        draw, own = self.features.colour(white[: self.features.white_size])
        base_draw, base = self.base.colour(white[self.features.white_size :])
        return draw + base_draw, lambda by, grad: np.append(own(by, grad), base(by, grad))

    def _times(self, X: Array, values: dict, matrices: Array, unseen: Array) -> Array:
        """Multiply new rows' features by their series' matrices, or by `unseen` in a new series."""
        stacked = self._stack(values)
        if not self.private:
            return np.dot(_flat(stacked), matrices[0]).reshape(*stacked.shape[:2], -1)
        series, out = self.panel.series(X), np.empty((*stacked.shape[:2], matrices.shape[2]))
        for rows in group_rows(series):
            group = series[rows[0]]
            own = matrices[group] if group < len(matrices) else unseen
            out[rows] = np.dot(_flat(stacked[rows]), own).reshape(len(rows), out.shape[1], -1)
        return out

    def _reader(self, weights: Array, base: Reader) -> Reader:
        """Return the function that adds new rows' weighted features to what `base` gives."""
        zeros = np.zeros(weights.shape[1:])
        return lambda new: base(new) + self._times(new.X, self.bases.at(new.X)[0], weights, zeros)

    def cross(self, vectors: Array) -> Reader:
        return self._reader(self.features.project(vectors), self.base.cross(vectors))

    def condition(self, vectors: Array) -> tuple[Array, Reader]:
        # Weights found as `Φᵀ C⁻¹ vectors` would lose their digits where the noise is tiny.
        weights = self.inverse @ self._project(vectors)
        alpha, base = self.base.condition(vectors - self.features.expand(weights))
        return alpha, self._reader(weights, base)

    @cached_property
    def _absorbed(self) -> Reader:
        """The part of `Φ L⁻ᵀ` at new rows that the base predicts from the training rows."""
        return self.base.cross(self.corrections)

    def _root(self, new: Sides, values: dict) -> Array:
        """Return a root (n, K, rank) of the covariance that the uncertain weights cause."""
        whitened = self._times(new.X, values, self.inverse, np.eye(self.bases.rank))
        return whitened - self._absorbed(new)

    def blocks(self, new: Sides) -> Array:
        values, rest = self.bases.at(new.X)
        return row_products(self._root(new, values)) + diagonal_blocks(rest) + self.base.blocks(new)

    def covariance(self, new: Sides) -> Array:
        values, _ = self.bases.at(new.X)
        covariance = self.bases.covariance(self._root(new, values), new.X, values)
        if self.private:
            keys = series_of(new.X, self.panel.labels)
            covariance *= (keys[:, None] == keys)[:, None, :, None]
        return covariance + self.base.covariance(new)


LayerMaker = Callable[[Array], Filter | FeatureLayer]  # factors a covariance, given its noise
