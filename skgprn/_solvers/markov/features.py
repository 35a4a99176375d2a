"""One latent's basis beside the Markov solver's states: finite terms, then inducing rows."""

import numpy as np
from scipy import sparse

from skgprn._arrays import Array, chunks
from skgprn._solvers.features import consecutive
from skgprn._solvers.inducing import InducingBasis
from skgprn._solvers.labels import distinct_rows
from skgprn._solvers.markov.finite_basis import FiniteBasis
from skgprn.kernels._terms import Term

_BATCH = 8192  # rows whose features are computed at once


class FeatureTerms:
    """Terms with their widths, as `Plan.terms` gives them, at the training rows X.

    The terms of width 0 are spanned together by the `inducing` rows.
    """

    def __init__(self, terms: list[tuple[Term, int]], inducing: Array, X: Array) -> None:
        self.inducing, self.X = inducing, X
        self.finite = [(term, width) for term, width in terms if width]
        self.spanned = [term for term, width in terms if not width]
        *self.slots, self.last = consecutive([*(width for _, width in self.finite), len(inducing)])
        self._repeats: tuple = ()

    def repeats(self, x: Array) -> tuple[Array, Array, sparse.csr_array]:
        """Return the rows that the spanned terms tell apart, and each row's place among them.

        The third result is the matrix that sums over the repeats of each. Dates repeat in a panel,
        and hours in a week, so this saves most kernel evaluations.
        """
        if not self._repeats:
            (rows, places), n = distinct_rows(self.spanned, x, self.X), len(self.X)
            self._repeats = rows, places, sparse.csr_array((np.ones(n), (places, np.arange(n))))
        return self._repeats


class MixedBasis:
    """The features of these terms at one `x`, with the methods of an `InducingBasis`.

    Slicing it computes the features of those training rows, so it can stand in for their array.
    """

    def __init__(self, terms: FeatureTerms, x: Array) -> None:
        self.terms, self.width = terms, terms.last.stop
        self.finite = [FiniteBasis(term, term.factors, width, x) for term, width in terms.finite]
        if terms.spanned:
            self.spanned = InducingBasis(terms.spanned, x, terms.inducing)
            self.distinct, self.places, self.sum_repeats = terms.repeats(x)
            self.distinct_values, self.distinct_rest = self.spanned.features(self.distinct)

    def _finite_features(self, X: Array) -> Array:
        """Return an array for all the features, with the inducing rows' columns still empty."""
        values = np.empty((len(X), self.width))
        for rows in chunks(len(X), _BATCH):
            for basis, slot in zip(self.finite, self.terms.slots, strict=True):
                values[rows, slot] = basis.features(X[rows])
        return values

    def __getitem__(self, rows: slice) -> Array:
        values = self._finite_features(self.terms.X[rows])
        if self.terms.spanned:
            values[:, self.terms.last] = self.distinct_values[self.places[rows]]
        return values

    def features(self, X: Array) -> tuple[Array, Array | float]:
        if not self.terms.spanned:
            return self._finite_features(X), 0.0
        if X is self.terms.X:
            return self[:], self.distinct_rest[self.places]
        values = self._finite_features(X)
        values[:, self.terms.last], rest = self.spanned.features(X)
        return values, rest

    def missed_covariance(self, X: Array, features: Array) -> Array | float:
        if not self.terms.spanned:
            return 0.0
        return self.spanned.missed_covariance(X, features[:, self.terms.last])

    def pullback(
        self, X: Array, features: Array, by_features: Array, by_rest: Array, grad: Array
    ) -> None:
        """X must be the training rows."""
        for rows in chunks(len(X), _BATCH):
            own = features[rows]
            for basis, slot in zip(self.finite, self.terms.slots, strict=True):
                basis.pullback(X[rows], own[:, slot], by_features[rows, slot], grad)
        if self.terms.spanned:
            by_values = (self.sum_repeats @ by_features)[:, self.terms.last]
            by_rest = self.sum_repeats @ by_rest
            self.spanned.pullback(self.distinct, self.distinct_values, by_values, by_rest, grad)
