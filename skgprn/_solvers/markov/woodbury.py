"""Features on top of a base covariance, joined by Woodbury's identity: `C = C₀ + Φ Φᵀ`.

With `L Lᵀ = I + Φᵀ C₀⁻¹ Φ` and the corrections `U = C₀⁻¹ Φ L⁻ᵀ`, `C⁻¹ = C₀⁻¹ - U Uᵀ`. Private
features have weights of their own in each series, and so an L of their own; as their base keeps the
series apart too, one set of columns serves all series.

Rows are in the panel's order, and vectors are (n, K, c).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from skgprn._inputs.rows import group_rows, series_of
from skgprn._linalg import row_products
from skgprn._runtime import Array
from skgprn._solvers.contract import DrawAdjoint, prior_covariance
from skgprn._solvers.markov.features import Columns, Features, FeatureSet
from skgprn._solvers.markov.panel import Panel, spans

# Maps new rows to an array (rows, K, c).
Reader = Callable[[Array], Array]
_KEPT = 2**23  # numbers in Φ, beyond which memory is dearer than working it out again


class Layer(ABC):
    """A factored covariance. The methods are those of `Factorisation` and `Posterior`."""

    log_det: float
    white_size: int

    @abstractmethod
    def solve(self, vectors: Array, overwrite: bool = False) -> Array: ...

    @abstractmethod
    def gradient(self, signed: list[tuple[Array, float]], grad: Array) -> Array: ...

    @abstractmethod
    def precision(self) -> Array:
        """Return the blocks of C⁻¹, which `gradient` also finds."""

    @abstractmethod
    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]: ...

    @abstractmethod
    def cross(self, vectors: Array) -> Reader:
        """Multiply the vectors by the prior covariance of new rows with these."""

    def condition(self, vectors: Array) -> tuple[Array, Reader]:
        """Return C⁻¹ times these site values, and their posterior means."""
        alpha = self.solve(vectors)
        return alpha, self.cross(alpha)

    @abstractmethod
    def blocks(self, X: Array) -> Array:
        """Return the posterior covariances (n, K, K) at new rows."""

    @abstractmethod
    def covariance(self, X: Array) -> Array: ...


def _flat(vectors: Array) -> Array:
    return vectors.reshape(-1, vectors.shape[2])


class FeatureLayer(Layer):
    """`base` factors C₀ for a given noise, to which the variance that Φ misses is added."""

    def __init__(
        self,
        features: FeatureSet,
        panel: Panel,
        private: bool,
        x: Array,
        base: Callable[[Array], Layer],
        noise: Array,
    ) -> None:
        self.features, self.panel, self.private = Features(features, x), panel, private
        n, n_latents, _ = noise.shape
        self.spans = panel.spans if private else spans(np.array([0, n]))
        self.n_groups = len(panel.keys) if private else 1
        values, self.rest = self.features[:], self.features.rest
        self.values: Columns = values if values.size <= _KEPT else self.features
        self.base = base(noise + self.rest[:, :, None] * np.eye(n_latents))
        solved = self.base.solve(values, overwrite=self.values is not values)
        lower = np.linalg.cholesky(self._project(self.values, solved) + np.eye(features.rank))
        self.log_det = self.base.log_det + 2 * float(np.log(np.einsum("gii->gi", lower)).sum())
        self.inverse = np.linalg.inv(lower.mT)  # L⁻ᵀ, which needs no pivoting
        self.corrections = self._expand([(solved, self.inverse)], solved)
        self._own_white = self.n_groups * features.rank + self.rest.size
        self.white_size = self._own_white + self.base.white_size

    def _project(self, left: Columns, right: Columns) -> Array:
        """Return `leftᵀ right` over each group's rows."""
        out = np.zeros((self.n_groups, left.shape[2], right.shape[2]))
        for group, rows in self.spans:
            out[group] += np.dot(_flat(left[rows]).T, _flat(right[rows]))
        return out

    def _expand(self, products: list[tuple[Columns, Array]], out: Array | None = None) -> Array:
        """Sum columns times each group's matrix. `out` may be one of the columns' arrays."""
        (first, matrices), *others = products
        out = np.empty((*first.shape[:2], matrices.shape[2])) if out is None else out
        for group, rows in self.spans:
            total = np.dot(_flat(first[rows]), matrices[group])
            for columns, own in others:
                total += np.dot(_flat(columns[rows]), own[group])
            _flat(out[rows])[:] = total
        return out

    def solve(self, vectors: Array, overwrite: bool = False) -> Array:
        weights = self._project(self.corrections, vectors)
        solved = self.base.solve(vectors, overwrite)
        for group, rows in self.spans:
            _flat(solved[rows])[:] -= np.dot(_flat(self.corrections[rows]), weights[group])
        return solved

    def precision(self) -> Array:
        return self.base.precision() - row_products(self.corrections)

    def gradient(self, signed: list[tuple[Array, float]], grad: Array) -> Array:
        corrections = self.corrections
        precision = self.base.gradient([*signed, (corrections, 1.0)], grad)
        precision -= row_products(corrections)
        by_rest = None
        if self.features.set.inducing:
            squares = sum(sign * np.vecdot(vectors, vectors) for vectors, sign in signed)
            by_rest = 0.5 * (squares - np.einsum("nkk->nk", precision))
        products = [(v, sign * self._project(v, self.values)) for v, sign in signed]
        by_values = self._expand([(corrections, -self.inverse.mT), *products], corrections)
        self.features.pullback(self.values, by_values, by_rest, grad)
        return precision

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        weights, rough, others = np.split(
            white, [self._own_white - self.rest.size, self._own_white]
        )
        weights = weights.reshape(self.n_groups, -1, 1)
        rough, scale = rough.reshape(self.rest.shape), np.sqrt(self.rest)
        draw, base_adjoint = self.base.colour(others)
        draw += self._expand([(self.values, weights)])[:, :, 0] + scale * rough

        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            if grad is not None:
                by_values = self._expand([(by_draw[:, :, None], weights.mT)])
                by_rest = 0.5 * by_draw * rough / np.maximum(scale, 1e-10)
                self.features.pullback(self.values, by_values, by_rest, grad)
            parts = self._project(self.values, by_draw[:, :, None]), scale * by_draw
            return np.concatenate([*parts, base_adjoint(by_draw, grad)], axis=None)

        return draw, adjoint

    def _times(self, X: Array, values: Array, matrices: Array, unseen: Array | float) -> Array:
        """Multiply new rows (n, K, m) by their series' matrices, or by `unseen` in a new series."""
        if not self.private:
            return np.dot(_flat(values), matrices[0]).reshape(*values.shape[:2], -1)
        series, out = self.panel.series(X), np.empty((*values.shape[:2], matrices.shape[2]))
        for rows in group_rows(series):
            group = series[rows[0]]
            own = matrices[group] if group < self.n_groups else unseen + 0 * matrices[0]
            out[rows] = np.dot(_flat(values[rows]), own).reshape(len(rows), values.shape[1], -1)
        return out

    def _plus(self, weights: Array, base: Reader) -> Reader:
        return lambda X: base(X) + self._times(X, self.features.at(X)[0], weights, 0.0)

    def cross(self, vectors: Array) -> Reader:
        return self._plus(self._project(self.values, vectors), self.base.cross(vectors))

    def condition(self, vectors: Array) -> tuple[Array, Reader]:
        """Weights found as `Φᵀ C⁻¹ vectors` would lose their digits where the noise is tiny."""
        weights = self.inverse @ self._project(self.corrections, vectors)
        alpha, base = self.base.condition(vectors - self._expand([(self.values, weights)]))
        return alpha, self._plus(weights, base)

    @cached_property
    def _absorbed(self) -> Reader:
        return self.base.cross(self.corrections)

    def _root(self, X: Array, values: Array) -> Array:
        """Return a root (n, K, rank) of the covariance that the features' weights cause."""
        return self._times(X, values, self.inverse, np.eye(values.shape[2])) - self._absorbed(X)

    def blocks(self, X: Array) -> Array:
        values, rest = self.features.at(X)
        root, blocks = self._root(X, values), self.base.blocks(X)
        np.einsum("nkk->nk", blocks)[...] += rest
        return blocks + row_products(root)

    def covariance(self, X: Array) -> Array:
        values, _ = self.features.at(X)
        root = _flat(self._root(X, values))
        covariance = (root @ root.T).reshape(values.shape[:2] * 2)
        if self.features.set.inducing:
            spanned = _flat(values)[:, self.features.set.n_finite :]
            covariance += prior_covariance(self.features.set.spanned, self.features.x, X, X)
            covariance -= (spanned @ spanned.T).reshape(covariance.shape)
        if self.private:
            keys = series_of(X, self.panel.labels)
            covariance *= (keys[:, None] == keys)[:, None, :, None]
        return covariance + self.base.covariance(X)
