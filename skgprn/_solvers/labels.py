"""Groups of rows: the series that a term keeps independent, and rows that it cannot tell apart."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from skgprn._arrays import Array
from skgprn.kernels._bound import OFF
from skgprn.kernels._factors import CategoryFactor
from skgprn.kernels._terms import Term, Terms

Runs = list[tuple[int, slice]]  # short runs of consecutive rows, each with the number of its group
_RUN = 4096  # rows whose features fit in the cache


def split_into_runs(bounds: list[int]) -> Runs:
    """Cut up groups of rows, where group g has the rows from `bounds[g]` to `bounds[g + 1]`."""
    return [
        (group, slice(first, min(first + _RUN, stop)))
        for group, (start, stop) in enumerate(pairwise(bounds))
        for first in range(start, stop, _RUN)
    ]


def distinct_rows(terms: Terms, x: Array, X: Array) -> tuple[Array, Array]:
    """Return the rows that these terms can tell apart, and each row's place among them."""
    keys = [factor.keys(x, X) for term in terms for factor in term.factors]
    keys += [X[:, term.signal.columns] for term in terms if term.signal]
    table = np.hstack(keys or [np.zeros((len(X), 1))])
    order = np.lexsort(table.T)
    ordered, places = table[order], np.empty(len(X), int)
    firsts = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    places[order] = np.cumsum(firsts) - 1
    return X[order[firsts]], places


def label_columns(term: Term) -> tuple[int, ...]:
    """Return the columns of a term's `Categorical` factors."""
    factors = (factor for factor in term.factors if isinstance(factor, CategoryFactor))
    return tuple(sorted({int(column) for factor in factors for column in factor.columns}))


def separating_labels(term: Term, x: Array) -> tuple[int, ...] | None:
    """Return the columns whose labels a term keeps apart; None if it lets any correlate."""
    lengths = (x[factor.lengths] for factor in term.factors if isinstance(factor, CategoryFactor))
    return None if any((own > -OFF).any() for own in lengths) else label_columns(term)


def within_series(term: Term, labels: tuple[int, ...]) -> Term:
    """Return the term for rows that agree in these labels."""
    factors = []
    for factor in term.factors:
        if not isinstance(factor, CategoryFactor):
            factors.append(factor)
        elif left := [i for i, column in enumerate(factor.columns) if column not in labels]:
            factors.append(CategoryFactor(factor.columns[left], factor.lengths[left], np.zeros(0)))
    return replace(term, factors=tuple(factors))
