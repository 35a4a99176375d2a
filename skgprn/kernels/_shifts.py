"""Levels that shift at known times, and may shift again."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.columns import CONTINUOUS, as_days
from skgprn._inputs.settings import POSITIVE
from skgprn.kernels._base import ColumnKernel, kernel_class
from skgprn.kernels._binding import Binder
from skgprn.kernels._factors import Factor, Pullback, no_values


@dataclass(frozen=True, eq=False)
class ShiftFactor(Factor):
    """The inner product of centred ramps, plus a random walk of this `rate` from `after` on."""

    spans: Array  # (m, 2)
    after: float
    rate: float

    def parts(self, X: Array) -> tuple[Array, Array]:
        """Return the centred ramps (..., n, m), and the variance (..., n, 1) of the walk."""
        times, (starts, ends) = X[..., self.columns], self.spans.T
        ramps = ((times - starts) / (ends - starts)).clip(0, 1) - self.origin
        return ramps, self.rate * (times - self.after).clip(0)

    def keys(self, x: Array, X: Array) -> Array:
        return np.hstack(self.parts(X))

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        (a, walk_a), (b, walk_b) = self.parts(A), self.parts(B)
        return a @ b.mT + np.minimum(walk_a, walk_b.mT), no_values

    def diagonal(self, x: Array, X: Array) -> tuple[Array, Pullback]:
        ramps, walk = self.parts(X)
        return (ramps**2).sum(axis=1) + walk[:, 0], no_values

    def inverse_lengths(self, x: Array) -> Array:
        return np.array([1 / np.diff(self.spans).min()])


@kernel_class
class Shifts(ColumnKernel):
    """Kernel on a time: the level moves in each listed span, and then stays where it is.

    Parameters
    ----------
    spans : list of (start, end), default=((0, 1),)
        The times between which each shift takes place, evenly: numbers, or dates without a zone,
        which are taken as UTC.
    after : float, date or None, default=None
        From this time on, further shifts come as often as `every`, and are taken as a random walk.
        None allows none.
    every : float or duration, default=1.0
        The mean time between further shifts.
    amplitude : float, LogNormal or None, default=None
        The standard deviation of a shift, in the units of y.
    columns : str, int or None, default=None
        The column of the time; None if there is only one number or date.
    $fixed

    Examples
    --------
    >>> from skgprn.kernels import Shifts
    >>> Shifts([(1, 3)])([[0], [2], [9]])[2]
    array([0. , 0.5, 1. ])
    """

    spans: Any = ((0, 1),)
    _: KW_ONLY
    after: Any = None
    every: Any = 1.0

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, CONTINUOUS)
        if len(columns) != 1:
            raise ValueError(f"Shifts reads one column; got {len(columns)}. Name it in `columns`.")
        dtype = "datetime64[us]" if binder.dated(columns)[0] else float
        spans, every = as_days(np.asarray(self.spans, dtype)), as_days(self.every)
        if spans.ndim != 2 or spans.shape[1] != 2 or not (np.diff(spans) > 0).all():
            raise self._invalid("spans", "list starts and later ends")
        POSITIVE.check("every of Shifts", every)
        after, rate = 0.0, 0.0
        if self.after is not None:
            after, rate = float(as_days(np.asarray(self.after, dtype))), 1 / every
        factor = ShiftFactor(columns, np.empty(0, int), np.zeros(len(spans)), spans, after, rate)
        if not binder.direct:
            factor.origin[:] = factor.parts(binder.X)[0].mean(axis=0)
        return (factor,)
