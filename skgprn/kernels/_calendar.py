"""Kinds of day, read from a date: weekdays, days of the month and days of the year."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.clocks import Clock
from skgprn.kernels._base import ColumnKernel, kernel_class
from skgprn.kernels._binding import Binder
from skgprn.kernels._factors import Factor, Pullback, no_values

MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun".split()
CYCLES = {365.2425: "Yearly", 7.0: "Weekly", 1.0: "Daily"}  # by their periods in days
YEAR, WEEK, DAY = CYCLES
_CYCLE = 146_097  # days in 400 years, after which dates and weekdays repeat
_MIDNIGHT = 1e-9  # days, by which rounding may leave a midnight in the day before

# What a calendar says of a day. Days and weeks count from 1 at the start of the month, and back
# from -1 at its end.
FIELDS = "month", "weekday", "day", "day_back", "week", "week_back"


def day_numbers(times: Array) -> Array:
    """Return the days since 1970 on which these wall-clock times fall."""
    return np.floor(times + _MIDNIGHT).astype(int)


def calendar_fields(days: Array) -> dict[str, Array]:
    """Return the `FIELDS` of these days since 1970, by name."""
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    first, after = ((months + k).astype("datetime64[D]").astype(int) for k in (0, 1))
    forward, back = days - first, after - 1 - days
    counts = forward + 1, -back - 1, forward // 7 + 1, -(back // 7) - 1
    return dict(zip(FIELDS, [months.astype(int) % 12, (days + 3) % 7, *counts], strict=True))


def _packed(fields: dict[str, Any]) -> Any:
    """Return the fields as the bytes of one integer, so that one comparison tests them all."""
    return sum((value % 256) << (8 * FIELDS.index(name)) for name, value in fields.items())


@cache
def _packed_cycle() -> Array:
    return _packed(calendar_fields(np.arange(_CYCLE)))


def kind_name(kind: dict[str, int]) -> str:
    """Spell a kind of day, which is given by the values of some `FIELDS`."""
    names = {"month": MONTHS, "weekday": WEEKDAYS}
    return " ".join(names[key][v] if key in names else str(v) for key, v in kind.items())


def _read_kind(name: Any) -> dict[str, int]:
    """The inverse of `kind_name`."""
    words, kind = str(name).split(), {}
    for key, names in ("month", MONTHS), ("weekday", WEEKDAYS):
        if words and words[0] in names:
            kind[key] = names.index(words.pop(0))
    unit, most = ("week", 5) if "weekday" in kind else ("day", 31)
    if words and words[0].removeprefix("-").isdigit() and 0 < abs(int(words[0])) <= most:
        count = int(words.pop(0))
        kind[unit if count > 0 else f"{unit}_back"] = count
    if words or not kind:
        raise ValueError(
            f'Calendar cannot read the day {name!r}. Write it as "Sat", "Dec 25", "1" or "-1" for '
            'the first or last of each month, or "Nov Thu 4" for the fourth Thursday of November.'
        )
    return kind


@dataclass(frozen=True, eq=False)
class CalendarFactor(Factor):
    """The number of listed kinds that two days share.

    `kinds` (m,) has each kind's packed fields, and `masks` the bytes of the fields that it gives.
    """

    kinds: Array
    masks: Array
    clock: Clock | None

    def _indicators(self, X: Array) -> Array:
        times = X[..., self.columns]
        days = day_numbers(self.clock.read(times) if self.clock else times)
        return ((_packed_cycle().take(days % _CYCLE) & self.masks) == self.kinds).astype(float)

    def keys(self, x: Array, X: Array) -> Array:
        return self._indicators(X)

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        a = self._indicators(A)
        return a @ (a.copy() if A is B else self._indicators(B)).mT, no_values

    def diagonal(self, x: Array, X: Array) -> tuple[Array, Pullback]:
        return self._indicators(X).sum(axis=1), no_values

    def inverse_lengths(self, x: Array) -> Array:
        return np.zeros(1)


@kernel_class
class Calendar(ColumnKernel):
    """Kernel on a date: each listed kind of day has an effect of its own, and other days none.

    Times a daily :class:`Periodic`, it gives each kind a daily shape of its own.

    Parameters
    ----------
    days : list of str, default=("Sat", "Sun")
        Each is a month, a weekday and a count, or some of these in that order: "Sat", "Dec 25",
        "Nov Thu 4". A count is of the days, or of that weekday, within the month; "-1" is the last.
    amplitude : float, LogNormal or None, default=None
        The standard deviation of the effects, in the units of y.
    columns : str, int or None, default=None
        The date column; None if there is only one.
    $fixed

    Examples
    --------
    >>> import numpy as np
    >>> from skgprn.kernels import Calendar
    >>> dates = np.array([["2023-11-23"], ["2024-11-28"], ["2024-11-23"]], "datetime64[D]")
    >>> Calendar(["Nov Thu 4"])(dates)[0]
    array([1., 1., 0.])
    """

    days: Any = ("Sat", "Sun")

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, ("date",))
        if len(columns) != 1:
            raise ValueError(f"Calendar reads one date column; got {len(columns)}. Name it.")
        kinds = [_read_kind(name) for name in np.ravel(self.days)]
        packed = np.array([_packed(kind) for kind in kinds], int)
        masks = np.array([_packed(dict.fromkeys(kind, 255)) for kind in kinds], int)
        clock = binder.schema.clocks.get(columns[0])
        return (CalendarFactor(columns, np.empty(0, int), np.zeros(1), packed, masks, clock),)
