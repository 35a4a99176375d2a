"""The roles of the input columns, and the kernel terms that suit each."""

from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs import Schema
from skgprn._inputs.columns import as_dates
from skgprn._search.compression import linear_relations, linear_tails
from skgprn._search.priors import CYCLE_SAMPLES, EVENT_CYCLE_REPEATS, SMOOTH_NU, VAGUE_LOG_SD
from skgprn.kernels import (
    Categorical,
    Kernel,
    Linear,
    LogNormal,
    Matern,
    OrnsteinUhlenbeck,
    Periodic,
)
from skgprn.kernels._calendar import CYCLES


class Layout:
    """The input columns by role, as positions.

    `time` is the column that orders a series: the only date, or else the only number. `numbers`
    are the continuous columns that vary, apart from such a date, and `groups` the labels that vary.
    `flags` are the numbers that take two values. The `reserved` column, an exposure, has no role.
    """

    def __init__(self, schema: Schema, X: Array, reserved: int | None = None) -> None:
        self.schema, self.X = schema, X
        usable = [j for j in range(len(schema.kinds)) if j != reserved]
        self.continuous = [j for j in usable if schema.kinds[j] in ("number", "date")]
        self.labels = [j for j in usable if j not in self.continuous and not schema.is_sequence(j)]
        varies = (X != X[0]).any(axis=0)
        self.dates = [j for j in usable if schema.kinds[j] == "date" and varies[j]]
        self.groups = [j for j in self.labels if varies[j]]
        self.numbers = [j for j in self.continuous if varies[j] and [j] != self.dates]
        self.flags = [
            j for j in self.numbers if np.isin(X[:, j], (X[:, j].min(), X[:, j].max())).all()
        ]
        axes = self.dates or self.numbers
        self.time = axes[0] if len(axes) == 1 else None
        self.is_panel = bool(self.groups) and self.time is not None

    def names(self, positions: list[int]) -> list | None:
        """Return these columns as a kernel's `columns` argument, or None if that is the same."""
        names = self.schema.names
        if positions == self.continuous and len(positions) + len(self.labels) == len(names):
            return None
        return [names[j] if isinstance(names[j], str) else j for j in positions]

    def scales(self, column: int) -> tuple[float, float]:
        """Return the span of a column and the typical gap between its values."""
        values = np.unique(self.X[:, column])
        return float(np.ptp(values)), float(np.median(np.diff(values)))

    def periods(self, column: int, repeats: float = EVENT_CYCLE_REPEATS) -> list[float]:
        """Return the periods of the calendar cycles that the column covers `repeats` times.

        Only the stretches with at least `CYCLE_SAMPLES` rows a cycle count.
        """
        if column not in self.dates:
            return []
        gaps = np.diff(np.unique(self.X[:, column]))
        return [
            period
            for period in CYCLES
            if gaps[gaps <= period / CYCLE_SAMPLES].sum() >= repeats * period
        ]

    def cycle(self, column: int, period: float, shape: Any, amplitude: Any = None) -> Kernel:
        """Return a calendar cycle. Its length scale `shape` is a prior, or else a fixed number."""
        fixed = ["period"] if isinstance(shape, LogNormal) else ["period", "length_scale"]
        names = self.names([column])
        return Periodic(shape, period=days(period), amplitude=amplitude, columns=names, fixed=fixed)

    def cycles(self, column: int, amplitude: LogNormal | None = None) -> list[Kernel]:
        """Return the column's calendar cycles, of a fixed smooth shape."""
        return [self.cycle(column, period, 1.0, amplitude) for period in self.periods(column)]

    def on_time(self, nu: float, length: float, spread: float) -> Kernel:
        """Return a Matérn kernel on `time`; its length scale has a log-normal prior."""
        assert self.time is not None
        prior = LogNormal(days(length) if self.dates else length, spread)
        if nu == 0.5:
            return OrnsteinUhlenbeck(prior, columns=self.names([self.time]))
        return Matern(prior, nu=nu, columns=self.names([self.time]))

    def smooth(self, columns: list[int]) -> Kernel:
        """Return a Matérn kernel on these columns, with its smoothness left to the search.

        With a date column it is an RBF, as no other has few enough features for the Markov solver.
        """
        nu = np.inf if len(self.dates) == 1 else None
        return self.joint(Matern(nu=nu, tails="auto", columns=self.names(columns)))

    def effect(self, column: int, length: float) -> Kernel:
        """Return a main effect, or a further time scale, of about this length scale."""
        prior = LogNormal(days(length) if column in self.dates else length, VAGUE_LOG_SD)
        nu = SMOOTH_NU if self.time in (None, column) else np.inf
        return Matern(prior, nu=nu, columns=self.names([column]))

    def linear(
        self, columns: list[int], values: Array | None = None, bounded: bool = False
    ) -> Kernel:
        """Return a linear term. Given the rows' `values`, it may compress skewed columns.

        If `bounded`, it limits its extrapolation for rows that break a collinearity of the columns.
        """
        X, kernel = self.X[:, columns], Linear(columns=self.names(columns), fixed="length_scale")
        if values is not None and (tails := linear_tails(X, values, bounded)):
            kernel.tails, X = tails.by_column(np.array(columns)), tails.applied(X)
        kernel.relations = linear_relations(X) if bounded else None
        return kernel

    def by_series(self, kernels: list[Kernel]) -> list[Kernel]:
        """Return these terms, shared by all series, then in a panel a copy of each per series."""
        return kernels + [self.per_series(kernel) for kernel in kernels if self.groups]

    def per_series(self, kernel: Kernel) -> Kernel:
        """Return an independent copy of this term for each series of a panel."""
        return kernel * Categorical(columns=self.names(self.groups)) if self.groups else kernel

    def joint(self, kernel: Kernel) -> Kernel:
        """Multiply a kernel on the continuous columns by a learned correlation between labels."""
        if not self.groups:
            return kernel
        labels = Categorical(None, columns=self.names(self.groups))
        return kernel * labels if self.continuous else labels


def days(value: float) -> np.timedelta64:
    """Return a positive number of days as a duration."""
    duration: Any = as_dates(np.array(value)) - np.datetime64(0, "us")
    return max(duration, np.timedelta64(1, "us"))
