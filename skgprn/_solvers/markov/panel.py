"""Rows as series: one after another, each in time order. A series is a combination of labels."""

from functools import cached_property

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.rows import find_keys, row_keys
from skgprn._introspection import Caching
from skgprn._solvers.labels import Runs, split_into_runs


class Panel(Caching):
    """Series g starts at row `bounds[g]`. The step into row t is `gaps[gap[t]]`."""

    def __init__(self, X: Array, column: int, labels: tuple[int, ...]) -> None:
        self.column, self.labels = column, labels
        self.keys, self.order = np.zeros(1), None
        series = np.zeros(len(X), int)
        if labels:
            self.keys, series = np.unique(row_keys(X, labels), return_inverse=True)
        if labels or (np.diff(X[:, column]) < 0).any():
            self.order = np.lexsort((X[:, column], series))
        self.rows = self.sort(X)
        self.times = np.ascontiguousarray(self.rows[:, column])
        self.bounds = np.append(0, np.cumsum(np.bincount(series)))
        self.steps = np.diff(self.times, prepend=self.times[0])
        # An infinite first gap starts the state from its stationary distribution.
        self.gaps, self.gap = self.steps.copy(), np.arange(len(X))
        self.steps[self.bounds[:-1]], self.gaps[self.bounds[:-1]] = 0.0, np.inf
        # Rows share their transitions where few gaps are distinct.
        if labels or len(np.unique(self.gaps[:1000])) < min(len(X), 1000) / 4:
            self.gaps, self.gap = np.unique(self.gaps, return_inverse=True)
        self.gap = self.gap.astype(np.uint32)  # unsigned, so that indexing skips a sign check

    def sort(self, rows: Array) -> Array:
        """Put an array's first axis in the panel's order."""
        return np.ascontiguousarray(rows) if self.order is None else rows.take(self.order, 0)

    def unsort(self, rows: Array) -> Array:
        return rows if self.order is None else rows.take(self._ranks, 0)

    @cached_property
    def _ranks(self) -> Array:
        assert self.order is not None
        return np.argsort(self.order)

    @cached_property
    def runs(self) -> Runs:
        return split_into_runs(self.bounds.tolist())

    @cached_property
    def _places(self) -> Array:
        """Each row's series and time as one complex number, which sorts by its real part first."""
        return np.repeat(np.arange(len(self.keys)), np.diff(self.bounds)) + 1j * self.times

    def series(self, X: Array) -> Array:
        """Return each row's series; one past the last for those that are new."""
        return find_keys(self.keys, row_keys(X, self.labels))

    def locate(self, X: Array) -> tuple[Array, Array, Array]:
        """Return how many rows come before each new one, and the rows and gaps (2, n) beside it.

        A gap is infinite where the series has no row on that side.
        """
        times, (first, last) = X[:, self.column], self.bounds[[0, -1], None]
        if self.labels:
            series = self.series(X)
            before = np.searchsorted(self._places, series + 1j * times, side="right")
            first, last = self.bounds[series], self.bounds.take(series + 1, mode="clip")
        else:
            before = np.searchsorted(self.times, times, side="right")
        wanted = before - np.array([[1], [0]])
        rows = np.minimum(np.maximum(wanted, 0), len(self.times) - 1)
        inside = (first <= wanted) & (wanted < last)
        return before, rows, np.where(inside, np.abs(times - self.times[rows]), np.inf)
