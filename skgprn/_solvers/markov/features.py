"""The features beside the Markov solver's states: exact ones first, then those of inducing rows."""

from functools import cached_property

import numpy as np
from scipy import sparse

from skgprn._runtime import Array, Caching, chunks
from skgprn._solvers.inducing import InducingBasis
from skgprn._solvers.labels import distinct_rows
from skgprn._solvers.markov.finite_basis import FiniteBasis
from skgprn.kernels._terms import Term

_BATCH = 8192  # rows


def spanned_terms(latents: list[list[tuple[Term, int]]]) -> list[list[Term]]:
    return [[term for term, width in terms if not width] for terms in latents]


class FeatureSet(Caching):
    """Terms with their widths, as `Plan.terms` gives them, at the training rows X."""

    def __init__(
        self, latents: list[list[tuple[Term, int]]], inducing: dict[int, Array], X: Array
    ) -> None:
        self.inducing, self.X, self.spanned = inducing, X, spanned_terms(latents)
        self.finite, self.slots, self.rank = [], {}, 0
        for k, terms in enumerate(latents):
            for term, width in terms:
                if width:
                    self.finite.append((k, term, self._next(width)))
        self.n_finite = self.rank
        self.slots = {k: self._next(len(rows)) for k, rows in inducing.items()}

    def _next(self, width: int) -> slice:
        self.rank += width
        return slice(self.rank - width, self.rank)

    @cached_property
    def _distinct(self) -> dict[int, tuple[Array, Array, sparse.csr_array]]:
        return {}

    def distinct(self, latent: int, x: Array) -> tuple[Array, Array, sparse.csr_array]:
        """Return the rows that differ, each row's place, and a matrix that sums over repeats.

        Dates repeat in a panel, and hours in a week, so each is worked out once.
        """
        if latent not in self._distinct:
            (rows, places), n = distinct_rows(self.spanned[latent], x, self.X), len(self.X)
            total = sparse.csr_array((np.ones(n), (places, np.arange(n))))
            self._distinct[latent] = rows, places, total
        return self._distinct[latent]


class Features:
    """A set of features at one `x`. Values are (n, K, rank), and zero outside their own latent."""

    def __init__(self, features: FeatureSet, x: Array) -> None:
        self.set, self.x = features, x
        self.shape = len(features.X), len(features.spanned), features.rank
        self.finite = [
            (k, FiniteBasis(term, term.factors, slot.stop - slot.start, x), slot)
            for k, term, slot in features.finite
        ]
        self.bases = {
            k: InducingBasis(features.spanned[k], x, rows) for k, rows in features.inducing.items()
        }

    def _exact(self, X: Array) -> Array:
        shape = len(X), len(self.set.spanned)
        values = (np.zeros if shape[1] > 1 else np.empty)((*shape, self.set.rank))
        for rows in chunks(len(X), _BATCH):
            for k, basis, slot in self.finite:
                values[rows, k, slot] = basis.features(X[rows])
        return values

    def at(self, X: Array) -> tuple[Array, Array]:
        """Return the values, and the variance (n, K) that they miss."""
        values, rest = self._exact(X), np.zeros((len(X), self.shape[1]))
        for k, basis in self.bases.items():
            values[:, k, self.set.slots[k]], rest[:, k] = basis.features(X)
        return values, rest

    @cached_property
    def _once(self) -> dict[int, tuple[Array, Array]]:
        return {
            k: basis.features(self.set.distinct(k, self.x)[0]) for k, basis in self.bases.items()
        }

    @cached_property
    def rest(self) -> Array:
        """The variance (n, K) that is missed at the training rows."""
        rest = np.zeros(self.shape[:2])
        for k, (_, missed) in self._once.items():
            rest[:, k] = missed[self.set.distinct(k, self.x)[1]]
        return rest

    def __getitem__(self, rows: slice) -> Array:
        """Return the values at these training rows."""
        values = self._exact(self.set.X[rows])
        for k, (features, _) in self._once.items():
            values[:, k, self.set.slots[k]] = features[self.set.distinct(k, self.x)[1][rows]]
        return values

    def pullback(
        self, values: "Columns", by_values: Array, by_rest: Array | None, grad: Array
    ) -> None:
        """Add the gradient in `x`, given those in the values and the rest at the training rows."""
        for rows in chunks(len(by_values), _BATCH):
            own = values[rows]
            for k, exact, slot in self.finite:
                exact.pullback(self.set.X[rows], own[:, k, slot], by_values[rows, k, slot], grad)
        for k, basis in self.bases.items():
            assert by_rest is not None
            distinct, _, total = self.set.distinct(k, self.x)
            by_features = (total @ by_values[:, k])[:, self.set.slots[k]]
            basis.pullback(distinct, self._once[k][0], by_features, total @ by_rest[:, k], grad)


Columns = Array | Features  # the latter works out a slice of rows whenever it is asked for
