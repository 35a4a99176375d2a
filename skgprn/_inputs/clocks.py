"""The clock on the wall of a time zone, which calendar cycles follow."""

import datetime
from bisect import bisect_left
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from skgprn._runtime import Array

_DAY = 86_400  # seconds
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# From before the first summer time to the year 2250. Two changes do not fall in one week.
_WEEKS = range(-70 * 365 * _DAY, 280 * 365 * _DAY, 7 * _DAY)
_known: dict[str, "Clock"] = {}  # by name, as some zones cannot be hashed


class Clock(NamedTuple):
    """A zone's offsets from UTC and the instants between them, all in days."""

    changes: Array
    offsets: Array

    def read(self, instants: Array) -> Array:
        """Return the times that the clock shows."""
        return instants + self.offsets[self.changes.searchsorted(instants, "right")]


def clock_of(zone: datetime.tzinfo) -> Clock:
    if str(zone) not in _known:
        _known[str(zone)] = _tabulate(zone)
    return _known[str(zone)]


def _tabulate(zone: datetime.tzinfo) -> Clock:
    """Search for the changes, which no kind of zone lists in public."""

    def offset(second: int) -> float:
        local = (_EPOCH + datetime.timedelta(seconds=second)).astimezone(zone)
        return (local.utcoffset() or datetime.timedelta()).total_seconds()

    weeks = _WEEKS if zone.utcoffset(None) is None else _WEEKS[:1]
    changes = [
        start + bisect_left(range(start, stop), True, key=lambda second: offset(second) != before)
        for (start, before), (stop, after) in pairwise((week, offset(week)) for week in weeks)
        if before != after
    ]
    return Clock(np.array(changes) / _DAY, np.array([*map(offset, [weeks[0], *changes])]) / _DAY)


def without_pandas(value: Any) -> Any:
    """Return pandas' times and durations as Python's equal ones, which skops can load too."""
    if type(value) in (list, tuple):
        return type(value)(map(without_pandas, value))
    if isinstance(value, datetime.timedelta) and hasattr(value, "to_pytimedelta"):
        return value.to_pytimedelta()
    if isinstance(value, datetime.datetime) and hasattr(value, "to_pydatetime"):
        return value.to_pydatetime()
    return value
