"""Evaluate a kernel as a sum of terms, each a variance times a product of factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from skgprn._arrays import Array
from skgprn.kernels._factors import Factor, Pullback, no_values
from skgprn.kernels._series import SeriesFactors

# Adds Σ G ∘ ∂values/∂x to the second argument, given G as the first.
Adjoint: TypeAlias = Callable[[Array, Array], None]


@dataclass(frozen=True, eq=False)
class Term:
    """A variance times a product of factors, or white noise of that variance.

    The standard deviation is the product of the amplitudes, whose logarithms stand in `x` at the
    positions `amplitudes`, divided by the unit of y. `signal` multiplies the variance in each
    series of a panel.
    """

    amplitudes: tuple[int, ...]
    factors: tuple[Factor, ...] = ()
    white: bool = False
    log_unit: float = 0.0
    signal: SeriesFactors | None = None

    @property
    def positions(self) -> Array:
        return np.concatenate([self.amplitudes, *(factor.positions for factor in self.factors)])

    def variance(self, x: Array) -> float:
        """Return the variance in the model's standardised units."""
        return math.exp(2 * min(sum(map(x.item, self.amplitudes)) - self.log_unit, 150.0))

    def pullback_variance(self, by_log_variance: float, grad: Array) -> None:
        for position in self.amplitudes:
            grad[position] += 2 * by_log_variance


Terms: TypeAlias = Sequence[Term]
Latents: TypeAlias = Sequence[Terms]


def _combine(
    terms: Terms, x: Array, parts: list[list[tuple[Array, Pullback]]], shape: tuple[int, ...]
) -> tuple[Array, Adjoint]:
    """Sum the terms, given the values and pullbacks of their factors, by the product rule."""
    variances = [term.variance(x) for term in terms]
    total = None
    for variance, factors in zip(variances, parts, strict=True):
        value = variance * factors[0][0] if factors else np.full(shape, variance)
        for factor, _ in factors[1:]:
            value *= factor
        total = value if total is None else np.add(total, value, out=total)

    def adjoint(G: Array, grad: Array) -> None:
        G = np.ascontiguousarray(G).reshape(shape)
        for term, variance, factors in zip(terms, variances, parts, strict=True):
            weight = G
            for index, (_, pullback) in enumerate(factors):
                others = (value for i, (value, _) in enumerate(factors) if i != index)
                weight = math.prod(others, start=G)
                pullback(weight, variance, grad)
            share = np.vdot(weight, factors[-1][0]) if factors else G.sum()
            term.pullback_variance(variance * share, grad)

    return np.zeros(shape) if total is None else total, adjoint


def gram(terms: Terms, x: Array, A: Array, B: Array) -> tuple[Array, Adjoint]:
    """Return the covariances of rows A (..., n, d) with rows B (..., m, d), and their adjoint."""
    batched = A.ndim == 3
    if not batched:
        A, B = (A[None],) * 2 if A is B else (A[None], B[None])
    parts = [[factor.gram(x, A, B) for factor in term.factors] for term in terms]
    for term, part in zip(terms, parts, strict=True):
        if term.signal:
            a = np.sqrt(term.signal.at(A))
            b = a if A is B else np.sqrt(term.signal.at(B))
            part.append((a[:, :, None] * b[:, None], no_values))
    value, adjoint = _combine(terms, x, parts, (*A.shape[:2], B.shape[1]))
    return value if batched else value[0], adjoint


def diagonal(terms: Terms, x: Array, X: Array) -> tuple[Array, Adjoint]:
    """Return the variance at each row of X, and its adjoint."""
    parts = [[part for f in term.factors if (part := f.diagonal(x, X))] for term in terms]
    for term, own in zip(terms, parts, strict=True):
        if term.signal:
            own.append((term.signal.at(X), no_values))
    return _combine(terms, x, parts, (len(X),))


def column_weights(terms: Terms, x: Array, n_columns: int) -> Array:
    """Return scales for the columns under which near rows are the well-correlated ones."""
    squares = np.zeros(n_columns)
    for term in terms:
        for factor in term.factors:
            squares[factor.columns] += term.variance(x) * factor.inverse_lengths(x) ** 2
    return np.sqrt(squares)
