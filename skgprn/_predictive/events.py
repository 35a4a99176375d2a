"""The excess of an event: the observed total, less what would have been seen with no event.

The event components are never exactly zero, so their sum would overstate the excess, with intervals
that are too narrow. Instead, whole paths of observations are drawn from the baseline, and
subtracted from the data.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from skgprn._arrays import Array, chunks
from skgprn._inputs.data import Data
from skgprn._predictive.base import CELLS, Predictor
from skgprn._predictive.baseline import baseline_of
from skgprn._predictive.latent import LatentPredictor

_N_DRAWS = 400, 4000  # the least and the most; a 5% quantile then errs by 0.1 and 0.03 deviations
_BREAK = 8.0  # a gap in time of more than this many median gaps ends an event


def sample_expected(predictor: Predictor, X: Array, count: int, rng: np.random.Generator) -> Array:
    """Return joint draws (count, n) of y with no event."""
    baseline = baseline_of(predictor) if isinstance(predictor, LatentPredictor) else predictor
    return baseline.sample(X, count, rng, True)[:, :, 0]


def _beyond_bounds(predictor: Predictor, rows: Data, count: int, rng: np.random.Generator) -> Array:
    """Return draws (count, n) of censored rows' true values.

    Each predictive draw is replaced by the draw of the same quantile among those that respect the
    row's bound. That truncates each marginal and keeps the dependence between rows.
    """
    assert rows.censored is not None
    sides = rows.censored[:, 0]
    draws = sides * predictor.sample(rows.X, count, rng, True)[:, :, 0]
    bounds, ranks = sides * rows.y[:, 0], draws.argsort(axis=0).argsort(axis=0)
    n_outside = (draws < bounds).sum(axis=0).clip(max=count - 1)
    places = n_outside + ranks * (count - n_outside) // count
    return sides * np.maximum(np.take_along_axis(np.sort(draws, axis=0), places, axis=0), bounds)


def excess_quantiles(predictor: Predictor, rows: Data, firsts: Array, levels: Array) -> Array:
    """Return the quantiles (levels, groups) of each group's total excess.

    The groups are consecutive rows, and `firsts` has the position at which each begins.
    """
    n_rows = len(rows.X)
    if isinstance(predictor, LatentPredictor) and baseline_of(predictor).shared_terms:
        n_rows += len(predictor.model.X)  # each draw then covers the training rows too
    rng, count = np.random.default_rng(0), int(np.clip(CELLS // 2 // n_rows, *_N_DRAWS))
    censored = np.flatnonzero([] if rows.censored is None else rows.censored)
    parts = []
    for some in chunks(count, 8 * CELLS // n_rows):
        size = some.stop - some.start
        observed = np.tile(rows.y[:, 0], (size, 1))
        if len(censored):
            observed[:, censored] = _beyond_bounds(predictor, rows.on_rows(censored), size, rng)
        observed -= sample_expected(predictor, rows.X, size, rng)
        parts.append(np.add.reduceat(observed, firsts, axis=1))
    totals = np.vstack(parts)
    totals += np.hypot.reduceat(rows.y_err[:, 0], firsts) * rng.standard_normal(totals.shape)
    return np.quantile(totals, levels, axis=0)


class Events(NamedTuple):
    """Positions among the model's rows, and the excess (3, events): its median, low and high."""

    start: Array
    peak: Array
    end: Array
    excess: Array


NONE = Events(np.empty(0, int), np.empty(0, int), np.empty(0, int), np.empty((3, 0)))


def find_events(
    predictor: LatentPredictor, data: Data, time: int, series: Array, level: float
) -> Events:
    """Return the significant runs of raised or lowered rows, the largest first.

    `data` has the model's rows. A run must pass two tests at this `level`: the effect that the
    model gives it must be significant, and the interval of its excess must exclude zero. The second
    test alone would pass the many runs of high rows that arise by chance.
    """
    baseline = baseline_of(predictor)
    (rise, deviation), signs = baseline.effects, baseline.signs
    order, runs = np.lexsort([data.X[:, time], series]), []
    for rows in np.split(order, np.flatnonzero(np.diff(series[order])) + 1):  # each series in time
        gaps = np.diff(data.X[rows, time])
        usual = np.median(gaps[gaps > 0]) if gaps.any() else 0.0
        cuts = np.flatnonzero((np.diff(signs[rows]) != 0) | (gaps > _BREAK * usual)) + 1
        runs += [run for run in np.split(rows, cuts) if signs[run[0]]]
    score = ndtri(0.5 + level / 2)
    runs = [run for run in runs if abs(rise[run].sum()) > score * np.hypot.reduce(deviation[run])]
    if not runs:
        return NONE
    start, peak, end = np.array([[r[0], r[np.abs(rise[r]).argmax()], r[-1]] for r in runs]).T
    firsts, levels = np.cumsum([0, *map(len, runs[:-1])]), 0.5 + level / 2 * np.array([0, -1, 1])
    excess = excess_quantiles(predictor, data.on_rows(np.concatenate(runs)), firsts, levels)
    kept = np.flatnonzero((signs[start] * excess > 0).all(axis=0))
    kept = kept[np.argsort(-np.abs(excess[0, kept]), kind="stable")]
    return Events(start[kept], peak[kept], end[kept], excess[:, kept])
