"""Rows in time, as a vector autoregression with gaps.

Each series is laid on a grid of equal steps, and one Gaussian is fitted to windows of that grid.
Its regression of a step on the steps before gives all cells a banded precision Λ, so the gaps m are

    x_m | x_o ~ N(-inv(Λ_mm) Λ_mo x_o, inv(Λ_mm))

in linear time (Rue, 2001). What the other steps then predict for a step joins its rows as context:
further columns, which the rest of the model treats as numbers.

A long break takes no room on the grid. The step after it has its own regression on the step before,
fitted to all such pairs, so readings that come in bursts are tied as closely as the data show.

All series share that Gaussian, so their moves must be alike in size. Where a column's moves grow
with its level, as from a small country to a large one, a power of it stands for it (Box and Cox).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import block_diag, cho_solve_banded, cholesky_banded
from scipy.linalg.lapack import dtbtrs

from skgprn._arrays import Array
from skgprn._impute.em import EM, fit_gaussian, subsample
from skgprn._impute.marginals import NormalScores
from skgprn._impute.shrinkage import Prior

ORDER = 2  # the steps before that predict a step: enough for a level and a slope
_LAGS = range(ORDER + 1)
_LONGEST_BREAK = 50  # steps without a row; more are a long break
_RESUMED = ORDER + 1  # stands for the depth of the step after a long break
_MAX_WINDOWS = 20_000  # enough to settle the regression
_POWERS = np.linspace(1, 0.05, 20)  # the last is close to a logarithm, but allows zeros
_LEAST_GAIN = 0.1  # about 5% of a typical error; less is not worth bending linear relations


@dataclass(frozen=True)
class Series:
    """The autoregression of d of the latent columns."""

    time: int  # in the table
    groups: list[int]  # in the table
    columns: Array  # (d,), in a latent row
    step: float  # in the time's own units
    centre: Array  # (d,)
    # (ORDER + 2, ORDER + 1, d, d): at the depth k, Σ_l whitening[k, l] x[t - l] ~ N(0, I).
    whitening: Array
    scale: Array  # (d,), of the context
    knots: tuple[Array, ...] = ()  # of each latent column of numbers, if any takes a power

    @classmethod
    def fit(
        cls, X: Array, time: int, groups: list[int], rows: Array, own: Array, zeros: Array, em: EM
    ) -> Self:
        """Fit the autoregression of the columns `own` of the latent `rows`.

        `zeros` has the latent value of 0 in each column of numbers.
        """
        order, intervals = _in_order(X, time, groups)
        knots = tuple(_power_knots(rows[order, j], zero, intervals) for j, zero in enumerate(zeros))
        knots = knots if any(len(each.T) > 2 for each in knots) else ()
        intervals = intervals[(intervals > 0) & np.isfinite(intervals)]
        step = np.quantile(intervals, 0.5, method="lower") if len(intervals) else np.inf
        width, centre, scale = len(own), np.zeros(len(own)), np.ones(len(own))
        whitening = np.zeros((_RESUMED + 1, ORDER + 1, width, width))
        series = cls(time, groups, own, float(step), centre, whitening, scale, knots)
        _, depths, grid = series._lay_out(X, rows)
        lagged = [np.where(depths % _RESUMED >= k, np.roll(grid, k, 0).T, np.nan).T for k in _LAGS]
        windows = subsample(np.hstack(lagged[::-1])[~np.isnan(grid).all(axis=1)], _MAX_WINDOWS)
        _, (mean,), (covariance,) = fit_gaussian(windows, em).moments
        joints = [covariance[-(lag + 1) * width :, -(lag + 1) * width :] for lag in _LAGS]
        # The two sides of a long break are unrelated a priori. Mirroring holds their mean at 0,
        # and a row of gaps leaves that prior to a table without such breaks.
        pairs = np.hstack([np.roll(grid, 1, 0), grid] - mean[-width:])[depths == _RESUMED]
        pairs = subsample(np.vstack([pairs, -pairs, np.full(2 * width, np.nan)]), _MAX_WINDOWS)
        em = replace(em, shrinkage=Prior(block_diag(joints[0], joints[0]), 2 * width))
        for depth, joint in enumerate([*joints, *fit_gaussian(pairs, em).moments.covariances]):
            whitened, size = np.linalg.inv(np.linalg.cholesky(joint))[-width:], len(joint) // width
            whitening[depth, :size] = np.hsplit(whitened, size)[::-1]
        series = replace(series, centre=mean[-width:])
        context = np.ma.masked_invalid(series.context(X, rows, np.random.default_rng(0)))
        return replace(series, scale=np.sqrt((context**2).mean(axis=0).filled(1)).clip(1e-6))

    def context(self, X: Array, rows: Array, rng: np.random.Generator | None = None) -> Array:
        """Return what the other steps predict for each row; with `rng`, from a draw of their gaps.

        It is NaN for a row without a time, and for one that is alone in its series.
        """
        steps, depths, grid = self._lay_out(X, rows)
        # ahead[t, l] is the depth of step t + l. A depth of 0 ties a step to none before it.
        ahead = np.column_stack([np.roll(depths, -lag) for lag in _LAGS])
        products = np.einsum("klia,kmib->klmab", self.whitening, self.whitening, optimize=True)
        gaps = np.isnan(grid)
        grid = np.nan_to_num(grid - self.centre)
        if gaps.any():
            root = cholesky_banded(_band(gaps, ahead, products), lower=True)
            grid[gaps] = -cho_solve_banded((root, True), self._times_precision(grid, depths)[gaps])
            if rng is not None:
                grid[gaps] += dtbtrs(root, rng.standard_normal((gaps.sum(), 1)), "L", "T")[0][:, 0]
        # Given all other steps, a step has the mean x_t - inv(Λ_tt) (Λ x)_t.
        pulls = self._times_precision(grid, depths)
        for pattern in np.unique(ahead, axis=0):
            own = (ahead == pattern).all(axis=1)
            precision = products[pattern, _LAGS, _LAGS].sum(axis=0)
            is_alone = not pattern[:2].any()
            grid[own] -= np.nan if is_alone else np.linalg.solve(precision, pulls[own].T).T
        return np.vstack([grid, np.full(len(self.scale), np.nan)])[steps] / self.scale

    def steps(self, X: Array) -> tuple[Array, Array]:
        """Return each row's step on the grid, or -1, and each step's depth.

        The depth is the number of steps before it since the start of its series or a long break, up
        to `ORDER`. It is `_RESUMED` just after such a break.
        """
        order, intervals = _in_order(X, self.time, self.groups)
        starts = intervals >= _LONGEST_BREAK * self.step
        strides = np.round(np.where(starts, 0, intervals) / self.step).clip(intervals > 0)
        steps = np.full(len(X), -1)
        steps[order] = strides.cumsum() - 1
        firsts, every = steps[order[starts]], np.arange(steps.max() + 1)
        depths = np.minimum(every - firsts[firsts.searchsorted(every, "right") - 1], ORDER)
        depths[firsts[np.isfinite(intervals[starts])]] = _RESUMED
        return steps, depths

    def _lay_out(self, X: Array, rows: Array) -> tuple[Array, Array, Array]:
        """Return the steps, the depths and the grid, on which rows of one time are averaged."""
        steps, depths = self.steps(X)
        values = NormalScores(self.knots).forward(rows)[:, self.columns]
        sums, counts = np.zeros((2, len(depths) + 1, len(self.columns)))
        np.add.at(sums, steps, np.nan_to_num(values))
        np.add.at(counts, steps, ~np.isnan(values))
        return steps, depths, (sums / np.where(counts, counts, np.nan))[:-1]

    def _times_precision(self, grid: Array, depths: Array) -> Array:
        """Return Λ x."""
        result = np.zeros(grid.shape)
        for depth, blocks in enumerate(self.whitening):
            own, lags = np.flatnonzero(depths == depth), _LAGS[: depth + 1]
            innovations = sum(grid[own - lag] @ blocks[lag].T for lag in lags)
            for lag in lags:
                result[own - lag] += innovations @ blocks[lag]
        return result


def _in_order(X: Array, time: int, groups: list[int]) -> tuple[Array, Array]:
    """Sort the rows that have a time and a group. Also return the time since the row before.

    That is infinite for the first row of a series.
    """
    keys = X[:, [time, *groups]].astype(float)
    order = np.flatnonzero(~np.isnan(keys).any(axis=1))
    order = order[np.lexsort(keys[order].T)]
    changes = np.diff(keys[order], axis=0, prepend=-np.inf)
    return order, np.where(changes[:, 1:].any(axis=1), np.inf, changes[:, 0])


def _power_knots(column: Array, zero: float, intervals: Array) -> Array:
    """Return the knots of the standardised power whose moves are most alike from series to series.

    The measure is Bartlett's statistic for equal variances, per move. A power must earn its BIC
    penalty and `_LEAST_GAIN`. Else, or if any value is negative, two knots change nothing.
    """
    members, x = np.isinf(intervals).cumsum()[~np.isnan(column)], column[~np.isnan(column)] - zero
    moves = (np.diff(members) == 0) & ~np.isclose(x[1:], x[:-1], rtol=1e-12, atol=0)
    _, members, counts = np.unique(members[1:][moves], return_inverse=True, return_counts=True)
    if len(counts) > 1 and x.min() >= 0:
        sums = np.array([np.bincount(members, np.diff(x**power)[moves] ** 2) for power in _POWERS])
        costs = np.log(sums.sum(axis=1)) - np.log(sums) @ counts / len(members)
        if costs[0] - costs.min() > _LEAST_GAIN + np.log(len(members)) / len(members):
            # The knots reach far beyond the values seen, for series of other sizes.
            power, grid = _POWERS[costs.argmin()], x.max() * np.r_[0, np.geomspace(1e-10, 1e4, 500)]
            return np.array([grid + zero, (grid**power - np.mean(x**power)) / np.std(x**power)])
    return np.array([[-1e5, 1e5]] * 2)


def _band(gaps: Array, ahead: Array, products: Array) -> Array:
    """Return Λ_mm in LAPACK's lower banded form."""
    steps, columns = np.nonzero(gaps)
    count = len(steps)
    band = np.zeros(((steps.searchsorted(steps + ORDER, "right") - np.arange(count)).max(), count))
    for offset, diagonal in enumerate(band):
        apart = steps[offset:] - steps[: count - offset]
        # Two cells meet in the innovation of each step that is at most ORDER after both.
        for lag in _LAGS:
            first = np.flatnonzero(apart + lag <= ORDER)
            second = first + offset
            depths = ahead[steps[second], lag]
            cells = depths, apart[first] + lag, lag, columns[first], columns[second]
            diagonal[first] += products[cells]
    return band
