"""Kinds of day, read from a date: weekdays, days of the month and days of the year."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from skgprn._inputs.clocks import Clock
from skgprn._runtime import Array
from skgprn.kernels._base import Kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._factors import Factor, Pullback, no_values

MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()
WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun".split()
_CYCLE = 146_097  # days in 400 years, after which dates and weekdays repeat
_MIDNIGHT = 1e-9  # days, by which rounding may leave a midnight in the day before


class Fields(NamedTuple):
    """What a calendar says of some days. The last two pairs count from either end of the month."""

    month: Array
    weekday: Array
    day: Array
    day_back: Array
    week: Array
    week_back: Array


@cache
def _cycle() -> Array:
    days = np.arange(_CYCLE)
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    first, after = ((months + k).astype("datetime64[D]").astype(int) for k in (0, 1))
    forward, back = days - first, after - 1 - days
    counted = forward + 1, -back - 1, forward // 7 + 1, -(back // 7) - 1
    return _padded(np.transpose([months.astype(int) % 12, (days + 3) % 7, *counted]))


def _padded(fields: Array) -> Array:
    """Return the fields (n, 6) as the eight bytes of each row."""
    return np.ascontiguousarray(np.pad(fields, [(0, 0), (0, 2)]), np.int8)


def day_numbers(times: Array) -> Array:
    """Return the days since 1970 on which these wall-clock times fall."""
    return np.floor(times + _MIDNIGHT).astype(int)


def fields_of(days: Array) -> Array:
    """Return the `Fields` on a new last axis, and two zeros."""
    return _cycle().take(days % _CYCLE, axis=0)


def kind_name(kind: dict[str, int]) -> str:
    """Spell a kind of day, which is given by the values of some `Fields`."""
    names = {"month": MONTHS, "weekday": WEEKDAYS}
    return " ".join(names[key][v] if key in names else str(v) for key, v in kind.items())


def _read_kind(name: Any) -> dict[str, int]:
    words, kind = str(name).split(), {}
    for key, names in ("month", MONTHS), ("weekday", WEEKDAYS):
        if words and words[0] in names:
            kind[key] = names.index(words.pop(0))
    unit, most = ("week", 5) if "weekday" in kind else ("day", 31)
    if words and words[0].removeprefix("-").isdigit() and 0 < abs(int(words[0])) <= most:
        count = int(words.pop(0))
        kind[unit + "_back" * (count < 0)] = count
    if words or not kind:
        raise ValueError(
            f'Calendar cannot read the day {name!r}. Write it as "Sat", "Dec 25", "1" or "-1" for '
            'the first or last of each month, or "Nov Thu 4" for the fourth Thursday of November.'
        )
    return kind


@dataclass(frozen=True, eq=False)
class CalendarFactor(Factor):
    """The number of listed kinds that two days share.

    `kinds` (m,) has each kind's `Fields` as the bytes of one integer, and `read` masks the bytes
    that count.
    """

    kinds: Array
    read: Array
    clock: Clock | None

    def _indicators(self, X: Array) -> Array:
        times = X[..., self.columns[0]]
        days = day_numbers(self.clock.read(times) if self.clock else times)
        fields = fields_of(days).view(np.uint64)  # all the fields are compared at once
        return (fields & self.read == self.kinds).astype(float)

    def keys(self, x: Array, X: Array) -> Array:
        return self._indicators(X)

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        a = self._indicators(A)
        return a @ (a.copy() if A is B else self._indicators(B)).mT, no_values

    def diagonal(self, x: Array, X: Array) -> tuple[Array, Pullback]:
        return self._indicators(X).sum(axis=1), no_values

    def inverse_lengths(self, x: Array) -> Array:
        return np.zeros(1)


class Calendar(Kernel):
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
    fixed : str or list of str, default=()
        Names of the values not to learn.

    Examples
    --------
    >>> import numpy as np
    >>> from skgprn.kernels import Calendar
    >>> dates = np.array([["2023-11-23"], ["2024-11-28"], ["2024-11-23"]], "datetime64[D]")
    >>> Calendar(["Nov Thu 4"])(dates)[0]
    array([1., 1., 0.])
    """

    def __init__(
        self,
        days: Any = ("Sat", "Sun"),
        *,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
    ) -> None:
        self.days = days
        self.amplitude = amplitude
        self.columns = columns
        self.fixed = fixed

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, ("date",))
        if len(columns) != 1:
            raise ValueError(f"Calendar reads one date column; got {len(columns)}. Name it.")
        kinds = [_read_kind(name) for name in np.ravel(self.days)]
        table = np.array([[kind.get(key, np.nan) for key in Fields._fields] for kind in kinds])
        values, read = (
            _padded(part).view(np.uint64)[:, 0]
            for part in (np.nan_to_num(table), -1 * ~np.isnan(table))
        )
        clock = binder.schema.clocks.get(columns[0])
        return (CalendarFactor(columns, np.empty(0, int), np.zeros(1), values, read, clock),)
