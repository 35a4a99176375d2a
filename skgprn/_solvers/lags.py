"""Gram matrices on a regular grid, where a stationary term depends only on the lag between rows.

Such terms are evaluated once for each lag and then looked up, however many they are. The grid may
have gaps and repeats.
"""

from collections.abc import Callable

import numpy as np

from skgprn._runtime import Array
from skgprn.kernels._terms import Adjoint, Term, Terms, gram

_LEAST_ROWS = 100  # below which finding the grid takes as long as it saves
_LAGS_A_ROW = 12  # beyond which the grid is too sparse to pay
_JITTER = 1e-9  # steps by which a row may miss the grid; more could make the matrix indefinite


def tiled_gram(terms: Terms, x: Array, X: Array) -> Callable[[slice], tuple[Array, Adjoint]]:
    """Return a function that gives some consecutive rows of the Gram matrix, up to the diagonal."""

    def direct(terms: Terms, rows: slice) -> tuple[Array, Adjoint]:
        tile = X[rows]  # `gram` is quicker if it is given the same array twice
        return gram(terms, x, tile, X[: rows.stop] if rows.start else tile)

    columns = [_stationary_column(term) for term in terms] if len(X) >= _LEAST_ROWS else []
    column = max({*columns} - {None}, key=columns.count, default=None)
    if column is None or (grid := _grid(X[:, column])) is None:
        return lambda rows: direct(terms, rows)
    (places, step), stationary = grid, [own == column for own in columns]
    others = [term for term, is_lagged in zip(terms, stationary, strict=True) if not is_lagged]
    lagged = np.zeros((places.max() + 1, X.shape[1]))
    lagged[:, column] = X[:, column].min() + step * np.arange(len(lagged))
    (table,), table_adjoint = gram([t for t in terms if t not in others], x, lagged[:1], lagged)

    def looked_up(rows: slice) -> tuple[Array, Adjoint]:
        lags = np.abs(places[rows, None] - places[: rows.stop])
        values = table.take(lags, mode="clip")  # which skips the check of bounds
        if others:
            rest, rest_adjoint = direct(others, rows)
            values += rest

        def adjoint(G: Array, grad: Array) -> None:
            table_adjoint(np.bincount(lags.ravel(), G.ravel(), len(table)), grad)
            if others:
                rest_adjoint(G, grad)

        return values, adjoint

    return looked_up


def _stationary_column(term: Term) -> int | None:
    """Return the one column on whose differences alone the term depends, if there is one."""
    columns = {column for factor in term.factors for column in factor.columns.tolist()}
    is_stationary = not term.signal and all(factor.is_stationary for factor in term.factors)
    return columns.pop() if is_stationary and len(columns) == 1 else None


def _grid(values: Array) -> tuple[Array, float] | None:
    """Return each value's place on a regular grid and its step, if they lie on a dense one."""
    ordered = np.sort(values)
    span, gaps = ordered[-1] - ordered[0], np.diff(ordered)
    if not span > 0 or span > _LAGS_A_ROW * len(values) * (least := gaps[gaps > 0].min()):
        return None
    step = span / round(span / least)
    steps = (values - ordered[0]) / step
    places = np.rint(steps)
    is_regular = np.abs(steps - places).max() < _JITTER
    return (places.astype(np.intp), step) if is_regular else None
