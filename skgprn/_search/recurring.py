"""Find days and weeks that stand out each month or year, to put in the background of events.

They are read from the residuals. The evidence cannot decide this, as it prefers to explain a few
recurring days as events.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._search.layout import Layout
from skgprn._search.outliers import MAD
from skgprn._search.special_days import special_days
from skgprn.kernels import Calendar, Kernel, LogNormal
from skgprn.kernels._calendar import DAY, MONTHS, WEEK, YEAR


def _effects(layout: Layout, period: float, residuals: Array, errors: Array) -> dict[str, float]:
    """Return the names and effects of the days or weeks whose mean residuals recur.

    `period` is `DAY` or `WEEK`. A week is named by its first day.
    """
    times = layout.schema.wall_times(layout.X, layout.dates[0])
    firsts, block, sizes = np.unique(times // period, return_inverse=True, return_counts=True)
    means = np.bincount(block, residuals) / sizes
    means -= np.median(means)
    known = np.sqrt(np.bincount(block, errors**2)) / sizes
    scale = max(MAD * np.median(np.abs(means)), np.median(known), np.finfo(float).tiny)
    return {day: scale * z for day, z in special_days(firsts * period, means / scale).items()}


def recurring_days(layout: Layout, residuals: Array, errors: Array) -> list[Kernel]:
    """Return an effect for each special day, given the rows' residuals and their known errors."""
    if layout.scales(layout.dates[0])[1] > DAY:
        return []
    if not (found := _effects(layout, DAY, residuals, errors)):
        return []
    size = LogNormal(float(np.std([*found.values()], mean=0)))
    return layout.by_series(
        [Calendar([*found], amplitude=size, columns=layout.names(layout.dates))]
    )


def recurring_weeks(layout: Layout, residuals: Array, errors: Array) -> list[Kernel]:
    """Return a sharp yearly cycle, and an effect for each day in or next to a special week.

    The cycle's correlation lasts half a row or half a week. The days make up for its blunt edges,
    as when a holiday falls just inside the week of one year and just outside that of the next.
    """
    (time,) = layout.dates
    found = _effects(layout, WEEK, residuals, errors) if YEAR in layout.periods(time) else {}
    if not (found := {week: effect for week, effect in found.items() if week.split()[0] in MONTHS}):
        return []
    times = layout.schema.wall_times(layout.X, time)
    firsts = np.unique(times // WEEK * WEEK).astype(int).astype("datetime64[D]")
    special = firsts[Calendar([*found])(firsts[:, None]).any(axis=1)]
    near = (special[:, None] + np.arange(-WEEK, 2 * WEEK, dtype=int)).ravel().tolist()
    days = [f"{MONTHS[month - 1]} {day}" for month, day in sorted({(d.month, d.day) for d in near})]
    share, size = max(layout.scales(time)[1], WEEK) / YEAR, np.linalg.norm([*found.values()])
    cycle = layout.cycle(time, YEAR, np.pi * share, LogNormal(size * np.sqrt(share)))
    edges = Calendar(days, amplitude=LogNormal(size * np.sqrt(share)), columns=layout.names([time]))
    return [cycle, edges]
