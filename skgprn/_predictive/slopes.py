"""Slopes of the noise-free prediction, by finite differences with steps from the length scales.

Differences serve every link, warp, solver and kernel alike, a user's own included.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skgprn._predictive.base import CELLS, Predictor
from skgprn._runtime import TINY, Array, chunks, thinned

_STEP = 1e-4  # the step for the mean of a slope, in length scales
# The step for its deviation, by the Matérn smoothness ν. Second differences of a covariance lose
# more digits, and more so when it is smooth. With ν = 1/2 there is no derivative at all, so the
# slope is an average over a wider window.
_WINDOWS = {0.5: 0.1, 1.5: 5e-4, np.inf: 3e-3}
_FADED = 1e-8  # the share of the output's variance below which a term sets no step
_OFF = 1e6  # a length scale of this many times its column's range means that the column is ignored
_JOINT = 128  # rows in one joint covariance


class _Steps(NamedTuple):
    """Each column's step for a slope's mean and deviation; infinite if no kernel reads it."""

    mean: Array
    deviation: Array


def _steps(predictor: Predictor, width: int) -> _Steps:
    lengths, windows = np.full((2, width), np.inf)
    rough, gaps = np.zeros(width, bool), np.zeros(width)
    for process in predictor.processes():
        x, X = process.states[0], process.solver.X
        spreads = np.ptp(thinned(X, 1000), axis=0)
        for terms in process.solver.latents:
            for factor in (f for term in terms if term.variance(x) > _FADED for f in term.factors):
                columns, nu = factor.columns, getattr(factor, "nu", np.inf)
                own = 1 / np.maximum(factor.inverse_lengths(x), TINY)
                read = own < _OFF * spreads[columns]
                columns, own = columns[read], np.minimum(own, spreads[columns])[read]
                lengths[columns] = np.minimum(lengths[columns], own)
                share = _WINDOWS.get(nu, _WINDOWS[np.inf])
                windows[columns] = np.minimum(windows[columns], share * own)
                for column in columns[~rough[columns]] if nu == 0.5 else ():
                    rough[column] = True
                    gaps[column] = np.median(np.diff(np.unique(X[:, column])))
    windows = np.where(rough, np.maximum(_WINDOWS[0.5] * lengths, gaps), windows)
    return _Steps(_STEP * lengths, windows)


def _moved(
    X: Array, columns: Array, steps: Array, multiples: Array, count: int
) -> Iterator[tuple[Array, Array]]:
    """Shift each row along each column by `multiples` of its step, `count` such pairs at a time.

    Yield the shifted rows (pairs, multiples, width), and the distances between adjacent ones
    (pairs, multiples - 1, 1).
    """
    for some in chunks(len(X) * len(columns), count):
        row, place = np.divmod(np.arange(some.start, some.stop), len(columns))
        values, own = X[row, columns[place]], steps[columns[place]]
        sizes = np.where(np.isfinite(own), own, _STEP * np.abs(values) + 1e-100)
        sizes = np.maximum(sizes, 16 * np.spacing(np.abs(values)))
        places = values[:, None] + sizes[:, None] * multiples
        rows = X[row, None].repeat(len(multiples), axis=1)
        rows[np.arange(len(row)), :, columns[place]] = places
        yield rows, np.diff(places)[..., None]


def mean_slopes(predictor: Predictor, X: Array, columns: Array) -> Array:
    """Return the slopes (n, p, columns) of the predictive mean.

    The median of four adjacent differences is the central one where the mean is smooth or has a
    kink. It also ignores a jump, as between two tiles of the neighbours solver.
    """
    steps, width, slopes = _steps(predictor, X.shape[1]).mean, X.shape[1], []
    for rows, intervals in _moved(X, columns, steps, np.arange(-2, 3), CELLS // (5 * width)):
        means = predictor.mean(rows.reshape(-1, width)).reshape(*rows.shape[:2], -1)
        slopes.append(np.median(np.diff(means, axis=1) / intervals, axis=1))
    return np.concatenate(slopes).reshape(len(X), len(columns), -1).mT


def slope_deviations(predictor: Predictor, X: Array, columns: Array) -> Array:
    """Return the slopes' deviations (n, p, columns), from the differences on either side of a row.

    The covariance under a nonlinear link has a remainder on its diagonal, which would act like
    white noise and swamp a difference. So every row is passed twice, and the covariance between the
    two copies is used, which lacks that remainder.
    """
    steps, variances = _steps(predictor, X.shape[1]).deviation, []
    # Neighbours are chosen for all the rows of a joint covariance together, and may jump.
    local = any(process.solver.name == "neighbors" for process in predictor.processes())
    batches = _moved(X, columns, steps, np.arange(-1, 2), len(columns) if local else _JOINT // 6)
    for rows, intervals in batches:
        twice = np.tile(rows.reshape(-1, X.shape[1]), (2, 1))
        count, joint = len(rows), predictor.covariance(twice, False)[1].T
        across = joint[: 3 * count, 3 * count :].reshape(count, 3, count, 3, -1)
        differences = np.diff(np.diff(np.einsum("iaibp->iabp", across), axis=1), axis=2)
        sides = np.einsum("iaap->iap", differences) / intervals**2
        variances.append(sides.min(axis=1) if local else sides.mean(axis=1))
    return np.sqrt(np.concatenate(variances).clip(0)).reshape(len(X), len(columns), -1).mT
