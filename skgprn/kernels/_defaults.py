"""The kernels that the regressors use when given none."""

import functools
import operator

import numpy as np

from skgprn._inputs import Schema
from skgprn._runtime import Array
from skgprn.kernels._base import Kernel
from skgprn.kernels._binding import LogNormal
from skgprn.kernels._library import RBF, Categorical, Matern, OrnsteinUhlenbeck, Periodic, White

_CYCLES = (365.2425, 7.0, 1.0)  # days


def total(kernels: list[Kernel]) -> Kernel:
    return functools.reduce(operator.add, kernels)


def with_noise(kernel: Kernel) -> Kernel:
    has_noise = any(isinstance(leaf, White) for leaf in kernel._leaves())
    return kernel if has_noise else kernel + White()


class Layout:
    """The input columns by role, as the names that a kernel's `columns` takes."""

    def __init__(self, schema: Schema, X: Array, reserved: int | None = None) -> None:
        self.schema, self.X = schema, X
        usable = [j for j in range(len(schema.kinds)) if j != reserved]
        self.continuous = [j for j in usable if schema.kinds[j] in ("number", "date")]
        self.labels = [j for j in usable if j not in self.continuous and not schema.is_sequence(j)]
        self.dates = [j for j in usable if schema.kinds[j] == "date" and np.ptp(X[:, j])]
        # A series has about one row per date; a panel or a map through time has many.
        self.is_series = len(self.dates) == 1 and 2 * len(np.unique(X[:, self.dates[0]])) > len(X)

    def names(self, positions: list[int]) -> list | None:
        if positions == self.continuous and len(positions) + len(self.labels) == len(
            self.schema.names
        ):
            return None
        names = self.schema.names
        return [names[j] if isinstance(names[j], str) else j for j in positions]

    def scales(self, column: int) -> tuple[float, float]:
        """Return the span of a column and the typical gap between its values."""
        values = np.unique(self.X[:, column])
        return float(np.ptp(values)), float(np.median(np.diff(values)))

    def cycles(self, column: int, amplitude: LogNormal | None = None) -> list[Kernel]:
        """Return the calendar cycles that the data cover twice and sample often enough."""
        (span, gap), names = self.scales(column), self.names([column])
        return [
            Periodic(1.0, period=days(period), amplitude=amplitude,
                     columns=names, fixed=["period", "length_scale"])
            for period in _CYCLES
            if span >= 1.9 * period and gap <= period / 3.5
        ]  # fmt: skip

    def joint(self, kernel: Kernel) -> Kernel:
        """Let the labels modify a kernel on the continuous columns."""
        if not self.labels:
            return kernel
        labels = Categorical(None, columns=self.names(self.labels))
        return kernel * labels if self.continuous else labels

    def covariates(self, amplitude: LogNormal | None = None) -> list[Kernel]:
        """Return additive effects of the columns beside the date of a series."""
        others = [j for j in self.continuous if j not in self.dates]
        smooth: list[Kernel] = (
            [RBF(amplitude=amplitude, columns=self.names(others))] if others else []
        )
        return smooth + [
            Categorical(amplitude=amplitude, columns=self.names([j])) for j in self.labels
        ]


def days(value: float) -> np.timedelta64:
    return np.timedelta64(max(round(value * 86_400e6), 1), "us")


def default_kernel(layout: Layout) -> Kernel:
    """A Matérn kernel of open smoothness; a date adds time scales and calendar cycles."""
    cycles = [cycle for column in layout.dates for cycle in layout.cycles(column)]
    if not layout.is_series:
        return total([layout.joint(Matern(nu=None, tails="auto")), *cycles])
    (span, gap), names = layout.scales(layout.dates[0]), layout.names(layout.dates)
    scales = [
        Matern(LogNormal(days(span), 1.0), columns=names),
        Matern(LogNormal(days(np.sqrt(span * gap)), 1.5), nu=2.5, columns=names),
        OrnsteinUhlenbeck(LogNormal(days(3 * gap), 1.0), columns=names),
    ]
    return total([*scales, *cycles, *layout.covariates()])


def default_weight_kernel(layout: Layout) -> Kernel:
    """Weights change smoothly, a few times over the range of the inputs."""
    spreads = layout.X[:, layout.continuous].std(axis=0)
    typical = spreads * (0.6 * np.count_nonzero(spreads))
    lengths = [LogNormal(float(length), 1.0) if length > 0 else None for length in typical]
    return layout.joint(Matern(lengths or None, nu=2.5, columns=layout.names(layout.continuous)))
