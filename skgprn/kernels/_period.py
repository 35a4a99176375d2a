"""A starting value for a period that the user left open, from the periodogram of all the rows.

The rows are spread onto an even grid, so that one FFT gives every frequency (Press and Rybicki
1989). Frequencies count cycles over the span of the rows.
"""

import numpy as np
from scipy import fft

from skgprn._arrays import Array

_FEWEST_CYCLES = 1.5  # fewer cannot be told from a trend
_MAX_CYCLES = 2**19  # for which the FFT takes a tenth of a second
_PADDING = 4  # frequencies within the width of a peak
_SIGNIFICANT = 8.0  # nats by which a peak must be less likely than the highest of pure noise
_OVERTONES = 6  # that may stand out more than a fundamental which is seen only a few times


def strongest_period(times: Array, y: Array) -> float:
    """Return the period of the highest peak that stands out, for the detrended outputs y (n, p).

    A peak stands out if its power is significantly above the median power within an octave of it.
    This passes over a slow drift, which has more power than most cycles but no peak. If that peak
    is an overtone of the highest of all, the highest is taken.
    """
    distinct = np.unique(times)
    span = float(distinct[-1] - distinct[0])
    if len(distinct) < 8:
        return span
    n_gaps = max(len(distinct) - 1, round(span / np.median(np.diff(distinct)) - 1e-6))
    n_gaps = min(n_gaps, 2 * _MAX_CYCLES)
    cycles, power = _periodogram((times - distinct[0]) / span, y[:, :10], n_gaps)
    count = int(2 * np.log2(n_gaps / 2 / _FEWEST_CYCLES)) + 1  # bands of half an octave
    edges = np.searchsorted(cycles, np.geomspace(_FEWEST_CYCLES, n_gaps / 2, count + 1) - 1e-9)
    bands = zip(edges, edges[1:], strict=False)
    peaks = [low + power[low:high].argmax() for low, high in bands if high > low]
    peaks.sort(key=lambda peak: -power[peak])
    ratio = (np.log(n_gaps) + _SIGNIFICANT) / np.log(2)  # noise's power is exponential
    clear = (p for p in peaks if power[p] > ratio * np.median(power[p // 2 : 2 * p]))
    peak = next(clear, peaks[0])
    multiple = round(peak / peaks[0])
    if multiple <= _OVERTONES and abs(peak - multiple * peaks[0]) <= multiple:
        peak = peaks[0]
    below, top, above = power[peak - 1 : peak + 2]  # the vertex of the parabola through these
    shift = (above - below) / (2 * top - above - below) / 2 if top > max(below, above) else 0.0
    return span / float(cycles[peak] + shift * cycles[1])


def _periodogram(position: Array, y: Array, n_gaps: int) -> tuple[Array, Array]:
    """Return the frequencies and their power, for rows at positions from 0 to 1.

    The grid has two nodes in each of `n_gaps` gaps, so that evenly spaced rows fall on nodes.
    """
    size = fft.next_fast_len(2 * n_gaps * _PADDING, real=True)
    share, node = np.modf(position * 2 * n_gaps)
    node, power = node.astype(int), np.zeros(size // 2 + 1)
    for values in y.T:
        if (seen := ~np.isnan(values)).sum() >= 8:
            trend = np.polynomial.polynomial.polyvander(position[seen], 2)
            rest = values[seen] - trend @ np.linalg.lstsq(trend, values[seen])[0]
            grid = np.bincount(node[seen], rest * (1 - share[seen]), size)
            grid += np.bincount(node[seen] + 1, rest * share[seen], size)
            power += np.abs(fft.rfft(grid)) ** 2 / (rest @ rest or 1.0)
    return np.arange(len(power)) * (2 * n_gaps / size), power
