"""A starting value for a period that the user left open."""

import numpy as np

from skgprn._runtime import Array

_MAX_ROWS = 2000


def strongest_period(times: Array, y: Array) -> float:
    """Return the period of the highest periodogram peak of the detrended outputs y (n, p)."""
    from scipy.signal import lombscargle  # slow to import, and seldom needed

    rows = np.argsort(times)[:_MAX_ROWS]
    times, y = times[rows] - times[rows[0]], y[rows]
    n_times = len(np.unique(times))
    if n_times < 8:
        return float(times[-1])
    position = times / times[-1]
    cycles = np.arange(1.5, n_times / 2, 0.125)
    power = np.zeros(len(cycles))
    for values in y.T[:10]:
        seen = ~np.isnan(values)
        if seen.sum() >= 8:
            trend = np.polynomial.polynomial.polyvander(position[seen], 2)
            rest = values[seen] - trend @ np.linalg.lstsq(trend, values[seen])[0]
            power += lombscargle(position[seen], rest, 2 * np.pi * cycles) / (rest.var() or 1.0)
    return float(times[-1] / cycles[np.argmax(power)])
