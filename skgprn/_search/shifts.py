"""Find where the level of a series shifts by far more than it usually moves.

At each of several widths, the median of the rows after a time is set against that of those before.
"""

import numpy as np
from scipy.ndimage import median_filter

from skgprn._runtime import Array
from skgprn._search.outliers import MAD
from skgprn._search.priors import SHIFT_SCORE

_WIDTHS = 7 * 3 ** np.arange(4)  # rows: whole weeks, and the last also days, cancel those cycles
_GRID = 24  # starts and ends of a ramp that are tried


def largest_shift(times: Array, values: Array) -> tuple[float, float, float] | None:
    """Return the start, the end and the size of the shift that stands out most, if any does."""
    times, row = np.unique(times, return_inverse=True)
    values, best, found = np.bincount(row, values) / np.bincount(row), SHIFT_SCORE, None
    for width in _WIDTHS[8 * _WIDTHS < len(times)]:
        levels = median_filter(values, width, mode="reflect")
        ahead = np.append(levels, np.full(width // 2, levels[-1]))[width:]
        jumps = ahead - levels[: len(ahead)]
        scores = np.abs(jumps - np.median(jumps))
        scores /= MAD * np.median(scores) + 1e-3 * values.std()
        if scores.max() > best:
            best, centre = scores.max(), scores.argmax() + width // 2
            found = slice(max(centre - 2 * width, 0), centre + 2 * width)
    return found and _ramp(times[found], values[found])


def _ramp(times: Array, values: Array) -> tuple[float, float, float]:
    """Return the ramp of least squares. A sudden one is tried at every row."""
    grid = np.unique(np.linspace(0, len(times) - 1, _GRID).astype(int))
    pairs = grid[np.array(np.triu_indices(len(grid), 1))]
    starts, ends = times[np.hstack([pairs, np.arange(len(times) - 1) + [[0], [1]]])]
    ramps = ((times[:, None] - starts) / (ends - starts)).clip(0, 1)
    ramps -= ramps.mean(axis=0)
    sizes = values @ ramps / (ramps**2).sum(axis=0)
    best = (sizes * (values @ ramps)).argmax()
    return starts[best], ends[best], sizes[best]
