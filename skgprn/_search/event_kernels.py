"""The default kernels of the log-sum-exp model, with their priors: a background, then events.

A date column with label columns is a panel. Its series share their hyperparameters, and each has
its own level, trend, cycles and events, beside a trend and cycles that all have in common.
"""

import numpy as np

from skgprn._runtime import Array
from skgprn._search.default_kernels import total
from skgprn._search.layout import DAY, WEEK, Layout
from skgprn.kernels import (
    Calendar,
    Categorical,
    Constant,
    Kernel,
    Linear,
    LogNormal,
    Matern,
    OrnsteinUhlenbeck,
)
from skgprn.kernels._calendar import WEEKDAYS

# The priors, which doc/log_sum_exp.rst lists. A spread is the data's, within a series.
RATE_AMPLITUDE = 2.0  # of events in a log rate: two deviations up is fifty times the usual size
AMPLITUDE = 2.5  # spreads, of events in a measurement: they must reach the highest value
AMPLITUDE_SPREAD = 0.4  # of its logarithm: a few events cannot tell their size from their rarity
DEPTH = 3.5  # amplitudes, give or take one, by which an event's mean lies below the data
GAP = 9.0  # amplitudes between the events of one sign and those of the other
ISOLATED = 1e-3  # the probability that a row is an event by itself
OVERDISPERSION = 0.2  # spreads, by which a rate varies from row to row
DAILY_SHAPE_ODDS = 5.0  # nats against each kind of day having a daily shape of its own
_WOBBLE_OF_RATE, _WOBBLE = (
    0.01,
    0.1,
)  # what weather adds to a log rate; to a measurement, in spreads
_WOBBLE_ROWS = 2.5  # for which that lasts
_EVENT_ROWS = 5  # the length scale of an event, in each direction
_WIDER = 4  # each further kind of event, over the one before
_TURNS = 8  # length scales of a wandering level in the span of the data


def series_of(X: Array, labels: list[int]) -> Array:
    """Number the rows by their combination of labels."""
    return np.unique(X[:, labels], axis=0, return_inverse=True)[1]


def _per_series(layout: Layout, kernel: Kernel) -> Kernel:
    return kernel * Categorical(columns=layout.names(layout.groups)) if layout.groups else kernel


def _levels(layout: Layout, spread: float) -> list[Kernel]:
    """Return an effect of each label column, and one of their combination."""
    groups = [[j] for j in layout.groups] + [layout.groups] * (len(layout.groups) > 1)
    return [Categorical(amplitude=LogNormal(spread), columns=layout.names(g)) for g in groups]


def background_kernel(
    layout: Layout, unit: float, spread: float, counts: bool, wanders: bool
) -> Kernel:
    """`unit` is the data's spread within a series, and `spread` that over all of them.

    A background that could follow an event would swallow the long ones. So along a date it is a
    line, the calendar's cycles and a small, fast wobble. Its level moves only if it `wanders`.
    """
    time, levels, small = layout.time, _levels(layout, spread), LogNormal(unit / 2)
    if not layout.continuous:
        return total(levels or [Constant()])
    if time is None or not layout.dates:
        smooth = Matern(nu=None, amplitude=LogNormal(unit), columns=layout.names(layout.continuous))
        private = [_per_series(layout, smooth)] * (time is not None and bool(layout.groups))
        cycles = [cycle for column in layout.dates for cycle in layout.cycles(column, small)]
        return total([smooth, *private, *cycles, *levels])
    (span, gap), names = layout.scales(time), layout.names([time])
    common = [Linear(amplitude=small, columns=names), *layout.cycles(time, small)]
    height = LogNormal(_WOBBLE_OF_RATE if counts else _WOBBLE * unit, 0.5)
    wobble = OrnsteinUhlenbeck(LogNormal(_WOBBLE_ROWS * gap, 0.5), amplitude=height, columns=names)
    own: list[Kernel] = [wobble]
    if wanders:
        length = LogNormal(span / _TURNS)
        own.append(Matern(length, nu=None, amplitude=LogNormal(unit), columns=names))
    terms = [_per_series(layout, kernel) for kernel in common + own] + common * bool(layout.groups)
    if others := [j for j in layout.continuous if j != time]:
        terms.append(Matern(nu=np.inf, amplitude=small, columns=layout.names(others)))
    return total(terms + levels)


def daily_shapes(layout: Layout) -> list[Kernel]:
    """Return the terms by which each weekday, and each flag, has a daily shape of its own."""
    periods = layout.periods(layout.dates[0])
    kinds: list[Kernel] = [Categorical(columns=layout.names([flag])) for flag in layout.flags]
    kinds += [Calendar(WEEKDAYS, columns=layout.names(layout.dates))] * (WEEK in periods)
    shapes = [layout.cycle(layout.dates[0], DAY, LogNormal(1.0)) * kind for kind in kinds]
    return layout.by_series(shapes) if DAY in periods else []


def event_kernels(layout: Layout, count: int, amplitude: float) -> list[Kernel]:
    """Return `count` kinds of event, from narrow to wide."""
    time, height = layout.time, LogNormal(amplitude, AMPLITUDE_SPREAD)
    columns = layout.continuous if time is None else [time]
    if not columns:
        return [Categorical(amplitude=height) for _ in range(count)]
    spans = np.ptp(layout.X[:, columns], axis=0)
    n_varying = int(np.count_nonzero(spans)) or 1
    n_distinct = len(np.unique(layout.X[:, columns], axis=0))
    # In a small table, a few rows would span all of it.
    widths = spans * min(_EVENT_ROWS * n_distinct ** (-1 / n_varying), np.sqrt(n_varying) / _TURNS)
    kernels, nu = [], 1.5 if time in layout.dates else None
    for k in range(count):
        lengths = [LogNormal(float(width * _WIDER**k)) if width else None for width in widths]
        kernel = Matern(lengths, nu=nu, amplitude=height, columns=layout.names(columns))
        kernels.append(kernel if time is None else _per_series(layout, kernel))
    return kernels
