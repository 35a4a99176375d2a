"""Find the days of the month or year that stand out each time, by matching pursuit on residuals.

An effect must recur in other months or years, so its strongest day is left out of its gain.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.rows import group_rows, series_of
from skgprn._search.priors import SPECIAL_DAY_DOF, SPECIAL_DAY_ODDS, SPECIAL_DAY_VARIATION
from skgprn.kernels._calendar import calendar_fields, day_numbers, kind_name

# The calendar fields that may define a kind of day; `_back` counts from the end of the month.
_FAMILIES = [
    ["day"],
    ["day_back"],
    ["weekday", "week"],
    ["weekday", "week_back"],
    ["month", "day"],
    ["month", "weekday", "week"],
    ["month", "weekday", "week_back"],
]


def _cost(scores: Array, scale: Array | float = 1.0) -> Array:
    """Return minus the Student-t log density, up to a constant."""
    dof = SPECIAL_DAY_DOF
    return (dof + 1) / 2 * np.log1p((scores / scale) ** 2 / dof) + np.log(scale)


def special_days(times: Array, scores: Array) -> dict[str, float]:
    """Return each recurring day's name and effect, given the rows' times and normal scores."""
    days, day = np.unique(day_numbers(times), return_inverse=True)
    rest = np.bincount(day, scores) / np.bincount(day)
    fields = calendar_fields(days)
    names, members = [], []
    for family in _FAMILIES:
        key = series_of(np.column_stack([fields[name] for name in family]), range(len(family)))
        for rows in (rows for rows in group_rows(key) if len(rows) > 1):
            names.append({name: fields[name][rows[0]] for name in family})
            members.append(rows)
    found: dict[str, float] = {}
    if not members:
        return found
    rows, sizes = np.concatenate(members), np.array([len(member) for member in members])
    starts, kind = sizes.cumsum() - sizes, np.repeat(np.arange(len(sizes)), sizes)
    while True:
        values = rest[rows]
        # Each kind's effect is the median of its days.
        ordered = values[np.lexsort([values, kind])]
        effects = (ordered[starts + sizes // 2] + ordered[starts + (sizes - 1) // 2]) / 2
        scales = np.hypot(1, SPECIAL_DAY_VARIATION * effects[kind])
        day_gains = _cost(values) - _cost(values - effects[kind], scales)
        gains = np.add.reduceat(day_gains, starts) - np.maximum.reduceat(day_gains, starts)
        best = int(gains.argmax())
        if gains[best] < SPECIAL_DAY_ODDS or kind_name(names[best]) in found:
            return found
        found[kind_name(names[best])] = float(effects[best])
        rest[members[best]] -= effects[best]
