"""Slopes of the noise-free prediction, by finite differences with steps from the length scales.

Differences serve every link, warp, solver and kernel alike, a user's own included.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from skgprn._arrays import TINY, Array, chunks, thinned
from skgprn._model.network.weights import VaryingWeights
from skgprn._predictive.base import CELLS, Conditioned, Predictor
from skgprn.kernels._terms import Term

_STEP = 1e-4  # the step for the mean of a slope, in length scales
# The step for its deviation, by the Matérn smoothness ν. Second differences of a covariance lose
# more digits, and more so when it is smooth. With ν = 1/2 there is no derivative at all, so the
# slope is an average over a wider window.
_WINDOWS = {0.5: 0.1, 1.5: 5e-4, np.inf: 3e-3}
_FADED = 1e-8  # the share of the output's variance below which a term sets no step
_OFF = 1e6  # a length scale of this many times its column's range means that the column is ignored
_JOINT = 128  # rows in one joint covariance


def _factors(predictor: Predictor) -> Iterator[tuple[Conditioned, Term, Any]]:
    """Yield every factor of the kernels, a network's weights' too, with its GP and its term."""
    for process in predictor.processes():
        weights = getattr(process.model, "weights", None)
        changes = weights.kernel.terms if isinstance(weights, VaryingWeights) else []
        for term in chain(*process.solver.latents, changes):
            yield from ((process, term, factor) for factor in term.factors)


def _steps(predictor: Predictor, width: int) -> tuple[Array, Array]:
    """Return each column's step for a slope's mean and for its deviation.

    They are infinite for a column that has no length scale. Along a rough column (ν = 1/2), the
    second is at least the usual gap between the training rows.
    """
    lengths, windows = np.full((2, width), np.inf)
    rough, gaps = np.zeros(width, bool), np.zeros(width)
    for process, term, factor in _factors(predictor):
        x, X, nu = process.states[0], process.solver.X, getattr(factor, "nu", np.inf)
        if term.variance(x) <= _FADED:
            continue
        ranges = np.ptp(thinned(X, 1000)[:, factor.columns], axis=0)
        own = 1 / np.maximum(factor.inverse_lengths(x), TINY)
        read = own < _OFF * ranges
        columns, own = factor.columns[read], np.minimum(own, ranges)[read]
        lengths[columns] = np.minimum(lengths[columns], own)
        windows[columns] = np.minimum(windows[columns], _WINDOWS.get(nu, _WINDOWS[np.inf]) * own)
        if nu == 0.5:
            for column in columns[~rough[columns]]:
                rough[column], gaps[column] = True, np.median(np.diff(np.unique(X[:, column])))
    return _STEP * lengths, np.where(rough, np.maximum(_WINDOWS[0.5] * lengths, gaps), windows)


def _places_read(predictor: Predictor, columns: Array) -> Array:
    """Return the places in `columns` of the exposure, and of those that some kernel reads.

    Each column's differences cost a prediction, so a wide table is cheap only if the others are
    skipped.
    """
    read = [j for *_, factor in _factors(predictor) for j in factor.columns]
    read += [getattr(process.model, "exposure", None) for process in predictor.processes()]
    return np.flatnonzero([column in read for column in columns])


def _moved(X: Array, row: Array, column: Array, steps: Array, reach: int) -> tuple[Array, Array]:
    """Shift each `row` along its `column`, by every whole number of steps up to ±`reach`.

    Return the shifted rows (pairs · (2 reach + 1), width), and the distances between adjacent ones
    (pairs, 2 reach, 1).
    """
    values, multiples = X[row, column], np.arange(-reach, reach + 1)
    sizes = np.where(np.isfinite(steps[column]), steps[column], _STEP * np.abs(values) + 1e-100)
    sizes = np.maximum(sizes, 16 * np.spacing(np.abs(values)))
    shifted = values[:, None] + sizes[:, None] * multiples
    rows = X[row, None].repeat(len(multiples), axis=1)
    rows[np.arange(len(row)), :, column] = shifted
    return rows.reshape(-1, X.shape[1]), np.diff(shifted)[..., None]


def _pairs(n_rows: int, places: Array, size: int) -> Iterator[tuple[Array, Array]]:
    """Yield every row with every place, `size` such pairs at a time."""
    for some in chunks(n_rows * len(places), size):
        row, which = np.divmod(np.arange(some.start, some.stop), len(places))
        yield row, places[which]


def mean_slopes(predictor: Predictor, X: Array, columns: Array) -> Array:
    """Return the slopes (n, p, columns) of the predictive mean.

    The median of four adjacent differences is the central one where the mean is smooth or has a
    kink. It also ignores a jump, as between two tiles of the neighbours solver.
    """
    steps, places = _steps(predictor, X.shape[1])[0], _places_read(predictor, columns)
    out = np.zeros((len(X), predictor.n_outputs, len(columns)))
    for row, place in _pairs(len(X), places, CELLS // (5 * X.shape[1])):
        rows, intervals = _moved(X, row, columns[place], steps, reach=2)
        means = predictor.mean(rows).reshape(len(row), 5, -1)
        out[row, :, place] = np.median(np.diff(means, axis=1) / intervals, axis=1)
    return out


def slope_deviations(predictor: Predictor, X: Array, columns: Array) -> Array:
    """Return the slopes' deviations (n, p, columns), from the differences on either side of a row.

    The covariance under a nonlinear link has a remainder on its diagonal, which would act like
    white noise and swamp a difference. So every row is passed twice, and the covariance between the
    two copies is used, which lacks that remainder.
    """
    steps, places = _steps(predictor, X.shape[1])[1], _places_read(predictor, columns)
    out = np.zeros((len(X), predictor.n_outputs, len(columns)))
    # Neighbours are chosen for all the rows of a joint covariance together, and may jump.
    local = any(process.solver.name == "neighbors" for process in predictor.processes())
    for row, place in _pairs(len(X), places, len(places) if local else _JOINT // 6):
        rows, intervals = _moved(X, row, columns[place], steps, reach=1)
        joint = predictor.covariance(np.vstack([rows, rows]), False)[1].T
        across = joint[: len(rows), len(rows) :].reshape(len(row), 3, len(row), 3, -1)
        differences = np.diff(np.diff(np.einsum("iaibp->iabp", across), axis=1), axis=2)
        sides = np.einsum("iaap->iap", differences) / intervals**2
        out[row, :, place] = sides.min(axis=1) if local else sides.mean(axis=1)
    return np.sqrt(out.clip(0))
