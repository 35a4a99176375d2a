"""The clock on the wall of a time zone, which calendar cycles follow."""

import datetime
from bisect import bisect_left
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array

_DAY = 86_400  # seconds
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
# From before the first summer time to the year 2250. Two changes do not fall in one week.
_WEEKS = range(-70 * 365 * _DAY, 280 * 365 * _DAY, 7 * _DAY)
_PROBES = range(0, 60 * 365 * _DAY, 500 * _DAY)  # instants in every season of several decades
_known: dict[tuple, "Clock"] = {}  # by `zone_key`, as some zones cannot be hashed


class Clock(NamedTuple):
    """A zone's offsets from UTC and the instants between them, all in days."""

    changes: Array
    offsets: Array

    def read(self, instants: Array) -> Array:
        """Return the times that the clock shows."""
        return instants + self.offsets[self.changes.searchsorted(instants, "right")]


def zone_key(zone: datetime.tzinfo) -> tuple:
    """Identify a zone. Its name alone does not, as a fixed offset may be called EET too."""
    return str(zone), *(_offset(zone, second) for second in _PROBES)


def clock_of(zone: datetime.tzinfo) -> Clock:
    if (key := zone_key(zone)) not in _known:
        _known[key] = _tabulate(zone)
    return _known[key]


def _offset(zone: datetime.tzinfo, second: int) -> float:
    local = (_EPOCH + datetime.timedelta(seconds=second)).astimezone(zone)
    return (local.utcoffset() or datetime.timedelta()).total_seconds()


def _tabulate(zone: datetime.tzinfo) -> Clock:
    """Search for the changes, which no kind of zone lists in public."""
    offset = partial(_offset, zone)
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
