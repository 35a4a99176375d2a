"""The kernels that the regressors use when given none."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from skgprn._arrays import Array
from skgprn._search.layout import Layout, days
from skgprn._search.priors import (
    CYCLE_REPEATS,
    CYCLE_SHAPE,
    DRIFT_CYCLES,
    DRIFT_SHAPE,
    QUICK_GAPS,
    SAFE_NU,
    SMOOTH_NU,
    VAGUE_LOG_SD,
    VOLATILITY_AMPLITUDE,
    VOLATILITY_GAPS,
    WEIGHT_LENGTH,
)
from skgprn.kernels._base import Kernel
from skgprn.kernels._binding import LogNormal
from skgprn.kernels._calendar import CYCLES, DAY, WEEK, Calendar
from skgprn.kernels._library import (
    Categorical,
    Constant,
    Matern,
    OrnsteinUhlenbeck,
)

_SHAPE = LogNormal(*CYCLE_SHAPE)
# The weekdays that may have a daily shape of their own, by role.
_KINDS_OF_DAY = ("weekdays", "Sat Sun"), ("rare", "Mon Fri"), ("rare", "Tue Wed Thu")
_PHASES = 12  # bins of a cycle's phase; a sparsely sampled cycle needs rows in more than two


def total(kernels: list[Kernel]) -> Kernel:
    """Return the sum of these kernels."""
    return functools.reduce(operator.add, kernels)


def nested_terms(
    layout: Layout, values: Array | None = None, bounded: bool = False
) -> dict[str, list[Kernel]]:
    """Return every term that a default fit may hold, by role. The simpler models are its limits.

    smooth, rough, linear
        A Matérn kernel, an exponential one and a line, on the numeric columns.
    levels
        A random effect for each label column, and one for their combination.
    long, scales, quick
        Matérn kernels in time, whose length scales are about the span of the series, the
        geometric mean of span and gap, and a few gaps.
    walk, trend
        Nearly a random walk in time, and a line.
    steady, drifting, weekdays
        Calendar cycles, slow changes in their shapes, and the weekend's own daily shape.
    rare
        Terms that few data need. No fit starts with them, but they are offered later.

    `values` and `bounded` are as in `Layout.linear`.
    """
    terms: dict[str, list[Kernel]] = defaultdict(list)
    names, dated = layout.names(layout.numbers), len(layout.dates) == 1
    if layout.numbers:
        terms["smooth"] = [layout.smooth(layout.numbers)]
    if layout.numbers and layout.numbers != [layout.time]:
        terms["rough"] = [layout.joint(Matern(nu=0.5, tails="auto", columns=names))]
        terms["linear"] = [layout.linear(layout.numbers, values, bounded)]
    if layout.numbers and dated:
        both = layout.names(sorted(layout.numbers + layout.dates))
        terms["rare"].append(layout.joint(Matern(columns=both)))
    terms["levels"] = [Categorical(columns=layout.names([j])) for j in layout.groups]
    if len(layout.groups) > 1 and (dated or not layout.numbers):
        terms["levels"].append(
            Categorical(0 if dated else None, columns=layout.names(layout.groups))
        )
    if layout.time is not None:
        span, gap = layout.scales(layout.time)
        terms["long"] = layout.by_series([layout.on_time(SAFE_NU, span, 1.0)])
        terms["scales"] = layout.by_series(
            [layout.on_time(SMOOTH_NU, np.sqrt(span * gap), VAGUE_LOG_SD)]
        )
        terms["quick"] = layout.by_series([layout.on_time(0.5, QUICK_GAPS * gap, 1.0)])
        terms["walk"] = layout.by_series([layout.on_time(0.5, span, VAGUE_LOG_SD)])
        terms["trend"] = layout.by_series([layout.linear([layout.time], None if dated else values)])
    for column in layout.dates:
        for role, kernel in _calendar(layout, column):
            terms[role] += layout.by_series([kernel]) if dated else [kernel]
    if not any(terms.values()):
        terms["levels"] = [Constant()]
    return terms


def _calendar(layout: Layout, column: int) -> Iterator[tuple[str, Kernel]]:
    """Yield the calendar terms of a date column, each with its role.

    A well-sampled cycle gives a "steady" and a "drifting" term, and a sparsely sampled one a "rare"
    term. Groups of weekdays, and flags, may have a daily shape of their own.
    """
    periods = layout.periods(column, CYCLE_REPEATS)
    times = layout.schema.wall_times(layout.X, column)
    for period in CYCLES:
        if period in periods:
            drift_length = LogNormal(days(DRIFT_CYCLES * max(period, WEEK)), VAGUE_LOG_SD)
            drift = OrnsteinUhlenbeck(drift_length, columns=layout.names([column]))
            yield "steady", layout.cycle(column, period, _SHAPE)
            yield "drifting", layout.cycle(column, period, DRIFT_SHAPE) * drift
        elif np.ptp(times) > CYCLE_REPEATS * period:
            phases = np.unique(np.round(_PHASES * times / period) % _PHASES)
            if len(phases) > 2:
                yield "rare", layout.cycle(column, period, _SHAPE)
    if DAY in periods and WEEK in periods:
        for role, kinds in _KINDS_OF_DAY:
            weekdays = Calendar(kinds.split(), columns=layout.names([column]))
            yield role, layout.cycle(column, DAY, _SHAPE) * weekdays
    for flag in layout.flags if DAY in periods else ():
        kinds = Categorical(columns=layout.names([flag]))
        yield "rare", layout.cycle(column, DAY, _SHAPE) * kinds


def terms_of(layout: Layout, *roles: str) -> list[Kernel]:
    """Return the nested kernel's terms that have these roles."""
    terms = nested_terms(layout)
    return [kernel for role in roles for kernel in terms[role]]


def default_kernel(layout: Layout) -> Kernel:
    """Return the leading terms of the nested kernel, for models that cannot afford them all."""
    if len(layout.dates) == 1:
        return total(terms_of(layout, "long", "scales", "quick", "steady", "smooth", "levels"))
    return total(terms_of(layout, "smooth" if layout.numbers else "levels", "steady"))


def node_kernel(layout: Layout) -> Kernel:
    """Return the kernel of a shared node, which on a series has a trend and a random walk.

    Without the trend a forecast falls back to the mean, and without the walk any drift is taken for
    a trend.
    """
    if layout.time is None:
        return default_kernel(layout)
    dated = ["long", "scales", "steady", "levels"] if layout.dates else []
    return total(terms_of(layout, "smooth", "walk", "trend", *dated))


def weight_kernel(layout: Layout) -> Kernel:
    """Return the kernel of a network's weights, which change slowly over the inputs' range."""
    spreads = layout.X[:, layout.continuous].std(axis=0)
    typical = spreads * (WEIGHT_LENGTH * np.count_nonzero(spreads))
    lengths = [LogNormal(float(length), 1.0) if length > 0 else None for length in typical]
    return layout.joint(
        Matern(lengths or None, nu=SMOOTH_NU, columns=layout.names(layout.continuous))
    )


def volatility_kernel(layout: Layout, column: int) -> Kernel:
    """Return the kernel of the noise's log variance along this column."""
    length, names = LogNormal(VOLATILITY_GAPS * layout.scales(column)[1]), layout.names([column])
    return OrnsteinUhlenbeck(length, amplitude=LogNormal(VOLATILITY_AMPLITUDE), columns=names)
