"""Find where the level of a series shifts by far more than it usually moves.

At each of several widths, the median of the rows after a time is set against that of those before.
"""

from typing import Any

import numpy as np
from scipy.ndimage import median_filter

from skgprn._arrays import Array
from skgprn._search.effort import FEW_ROUNDS
from skgprn._search.outliers import MAD
from skgprn._search.priors import SHIFT_SCORE, SHIFT_WIDTHS


def largest_shift(times: Array, values: Array) -> tuple[float, float, float] | None:
    """Return the start, the end and the size of the shift that stands out most, if any does."""
    times, row = np.unique(times, return_inverse=True)
    values, best, window = np.bincount(row, values) / np.bincount(row), SHIFT_SCORE, None
    for width in (width for width in SHIFT_WIDTHS if 8 * width < len(times)):
        levels = median_filter(values, width, mode="reflect")
        ahead = np.append(levels, np.full(width // 2, levels[-1]))[width:]
        jumps = ahead - levels[: len(ahead)]
        scores = np.abs(jumps - np.median(jumps))
        scores /= MAD * np.median(scores) + 1e-3 * values.std()
        if scores.max() > best:
            best, centre = scores.max(), scores.argmax() + width // 2
            window = slice(max(centre - 2 * width, 0), centre + 2 * width)
    return None if window is None else _ramp(times[window], values[window])


def _ramp(times: Array, values: Array) -> tuple[float, float, float]:
    """Return the start, end and size of a linear ramp between two levels, by least squares.

    The search begins at the best sudden step, then moves each end in turn.
    """

    def best(starts: Any, ends: Any) -> tuple[float, float, float]:
        starts, ends = np.broadcast_arrays(starts, ends)
        ramps = ((times[:, None] - starts) / (ends - starts)).clip(0, 1)
        ramps -= ramps.mean(axis=0)
        sizes = values @ ramps / (ramps**2).sum(axis=0)
        index = (sizes * (values @ ramps)).argmax()
        return starts[index], ends[index], sizes[index]

    start, end, size = best(times[:-1], times[1:])
    for _ in range(FEW_ROUNDS):
        start = best(times[times < end], end)[0]
        start, end, size = best(start, times[times > start])
    return start, end, size
