"""The default kernels of the log-sum-exp model, with their priors: a background, then events.

A date column with label columns is a panel. Its series share their hyperparameters, and each has
its own level, trend, cycles and events, as well as a trend and cycles that all have in common.
"""

import numpy as np

from skgprn._search.default_kernels import total
from skgprn._search.layout import Layout
from skgprn._search.priors import (
    EVENT_AMPLITUDE_LOG_SD,
    EVENT_ROWS,
    EVENT_WIDENING,
    LEVEL_TURNS,
    SAFE_NU,
    WOBBLE_AMPLITUDE,
    WOBBLE_RATE_AMPLITUDE,
    WOBBLE_ROWS,
)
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
from skgprn.kernels._calendar import DAY, WEEK, WEEKDAYS


def _levels(layout: Layout, spread: float) -> list[Kernel]:
    """Return an effect of each label column, and one of their combination."""
    groups = [[j] for j in layout.groups]
    if len(groups) > 1:
        groups.append(layout.groups)
    return [Categorical(amplitude=LogNormal(spread), columns=layout.names(g)) for g in groups]


def background_kernel(
    layout: Layout, unit: float, spread: float, counts: bool, wanders: bool
) -> Kernel:
    """Return the kernel of the background, which is the latent that holds no events.

    `unit` is the standard deviation within a series, and `spread` that over all series. Along a
    date the background is a line, the calendar's cycles and a small, fast term (the *wobble*). A
    more flexible one would absorb long events, so its level moves only if it `wanders`.
    """
    time, levels, small = layout.time, _levels(layout, spread), LogNormal(unit / 2)
    if not layout.continuous:
        return total(levels or [Constant()])
    if time is None or not layout.dates:
        smooth = Matern(nu=None, amplitude=LogNormal(unit), columns=layout.names(layout.continuous))
        private = [layout.per_series(smooth)] if layout.is_panel else []
        cycles = [cycle for column in layout.dates for cycle in layout.cycles(column, small)]
        return total([smooth, *private, *cycles, *levels])
    (span, gap), names = layout.scales(time), layout.names([time])
    common = [Linear(amplitude=small, columns=names), *layout.cycles(time, small)]
    height = LogNormal(WOBBLE_RATE_AMPLITUDE if counts else WOBBLE_AMPLITUDE * unit, 0.5)
    wobble = OrnsteinUhlenbeck(LogNormal(WOBBLE_ROWS * gap, 0.5), amplitude=height, columns=names)
    own: list[Kernel] = [wobble]
    if wanders:
        length = LogNormal(span / LEVEL_TURNS)
        own.append(Matern(length, nu=None, amplitude=LogNormal(unit), columns=names))
    terms = [layout.per_series(kernel) for kernel in common + own]
    if layout.groups:
        terms += common
    if others := [j for j in layout.continuous if j != time]:
        terms.append(Matern(nu=np.inf, amplitude=small, columns=layout.names(others)))
    return total(terms + levels)


def daily_shapes(layout: Layout) -> list[Kernel]:
    """Return the terms by which each weekday, and each flag, has a daily shape of its own."""
    periods = layout.periods(layout.dates[0])
    kinds: list[Kernel] = [Categorical(columns=layout.names([flag])) for flag in layout.flags]
    if WEEK in periods:
        kinds.append(Calendar(WEEKDAYS, columns=layout.names(layout.dates)))
    shapes = [layout.cycle(layout.dates[0], DAY, LogNormal(1.0)) * kind for kind in kinds]
    return layout.by_series(shapes) if DAY in periods else []


def event_kernels(layout: Layout, count: int, amplitude: float) -> list[Kernel]:
    """Return the kernels of `count` kinds of event, from narrow to wide."""
    time, height = layout.time, LogNormal(amplitude, EVENT_AMPLITUDE_LOG_SD)
    columns = layout.continuous if time is None else [time]
    if not columns:
        return [Categorical(amplitude=height) for _ in range(count)]
    spans = np.ptp(layout.X[:, columns], axis=0)
    n_varying = int(np.count_nonzero(spans)) or 1
    n_distinct = len(np.unique(layout.X[:, columns], axis=0))
    # In a small table a few rows would span the whole range, so the width has a cap.
    widest = np.sqrt(n_varying) / LEVEL_TURNS
    widths = spans * min(EVENT_ROWS * n_distinct ** (-1 / n_varying), widest)
    kernels, nu = [], SAFE_NU if time in layout.dates else None
    for k in range(count):
        lengths = [LogNormal(float(w * EVENT_WIDENING**k)) if w else None for w in widths]
        kernel = Matern(lengths, nu=nu, amplitude=height, columns=layout.names(columns))
        kernels.append(kernel if time is None else layout.per_series(kernel))
    return kernels
