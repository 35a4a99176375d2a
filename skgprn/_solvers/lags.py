"""The lower triangle of a Gram matrix, built in tiles of rows that fit in the cache.

On a regular grid a stationary term depends only on the lag between rows. Such terms are evaluated
once for each lag and then looked up, however many they are. The grid may have gaps and repeats.
"""

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn.kernels._terms import Adjoint, Term, Terms, gram

TILE = 2**15  # Gram entries built at once
_LEAST_ROWS = 100  # below which finding the grid takes as long as it saves
_LAGS_A_ROW = 12  # beyond which the grid is too sparse to pay
_JITTER = 1e-9  # steps by which a row may miss the grid; more could make the matrix indefinite


class LowerGram:
    """The Gram matrix of these terms at the rows X, as a function of `x`."""

    def __init__(self, terms: Terms, X: Array) -> None:
        self.X, self.lagged = X, []
        columns = [_stationary_column(term) for term in terms] if len(X) >= _LEAST_ROWS else []
        column = max({*columns} - {None}, key=columns.count, default=None)
        if column is not None and (grid := _grid(X[:, column])):
            self.lagged = [term for term, own in zip(terms, columns, strict=True) if own == column]
            self.places, step = grid
            self.grid = np.zeros((self.places.max() + 1, X.shape[1]))
            self.grid[:, column] = X[:, column].min() + step * np.arange(len(self.grid))
        self.direct = [term for term in terms if term not in self.lagged]

    def __call__(
        self, x: Array, out: Array | None = None, differentiable: bool = False
    ) -> tuple[Array, list[tuple[slice, Adjoint]]]:
        """Return the lower triangle, and if `differentiable` each tile's rows and adjoint."""
        n, tiles = len(self.X), []
        out = np.zeros((n, n)) if out is None else out
        by_lag = gram(self.lagged, x, self.grid[:1], self.grid) if self.lagged else None
        for rows in chunks(n, max(TILE // n, 48)):
            tile = self._look_up(x, rows, *by_lag) if by_lag else self._evaluate(x, rows)
            out[rows, : rows.stop], adjoint = tile
            if differentiable:
                tiles.append((rows, adjoint))
        return out, tiles

    def _evaluate(self, x: Array, rows: slice) -> tuple[Array, Adjoint]:
        tile = self.X[rows]  # `gram` is quicker if it is given the same array twice
        return gram(self.direct, x, tile, self.X[: rows.stop] if rows.start else tile)

    def _look_up(
        self, x: Array, rows: slice, table: Array, table_adjoint: Adjoint
    ) -> tuple[Array, Adjoint]:
        lags = np.abs(self.places[rows, None] - self.places[: rows.stop])
        values = table.take(lags, mode="clip")  # which skips the check of bounds
        if self.direct:
            rest, rest_adjoint = self._evaluate(x, rows)
            values += rest

        def adjoint(G: Array, grad: Array) -> None:
            table_adjoint(np.bincount(lags.ravel(), G.ravel(), table.size), grad)
            if self.direct:
                rest_adjoint(G, grad)

        return values, adjoint


def _stationary_column(term: Term) -> int | None:
    """Return the one column on whose differences alone the term depends, if there is one."""
    columns = {column for factor in term.factors for column in factor.columns.tolist()}
    is_stationary = not term.signal and all(factor.is_stationary for factor in term.factors)
    return columns.pop() if is_stationary and len(columns) == 1 else None


def _grid(values: Array) -> tuple[Array, float] | None:
    """Return each value's place on a regular grid and its step, if they lie on a dense one."""
    gaps, span = np.diff(np.sort(values)), np.ptp(values)
    least = gaps[gaps > 0].min(initial=np.inf)
    if not 0 < span <= _LAGS_A_ROW * len(values) * least:
        return None
    step = span / round(span / least)
    steps = (values - values.min()) / step
    places = np.rint(steps)
    is_regular = np.abs(steps - places).max() < _JITTER
    return (places.astype(np.intp), step) if is_regular else None
