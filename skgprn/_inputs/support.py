"""Which values a column can take: a lattice, a floor and a ceiling.

Evidence cannot weigh a probability against a density, so these are read by a rule, and only here.
"""

from dataclasses import dataclass

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.settings import NOT_NEGATIVE

_LEAST_TIES = 0.05  # the share of values that repeat another; with fewer, rounding is immaterial
_STRAYS = 0.01  # the share of the values that may lie off a lattice or beyond a bound
_ROUNDING = 1e-6  # of the largest value: what float32 does to it
OFF_LATTICE = 0.02  # steps, beyond which no rounding error excuses a value
# Euclid's algorithm takes this many gaps, and a remainder within this many rounding errors for 0.
_MOST_GAPS, _EUCLID = 20, 100
_FEWEST_PILED = 4  # values on a bound, and as many more for each value beyond it
PILED_SHARE = 0.04  # of the values, which an end must hold unless it towers over its neighbours
_TOWERS = 3.0  # a value towers over its neighbours if it is this many times as common


@dataclass(frozen=True)
class Support:
    """The values that an output can take. Each stands for an interval of a Gaussian variable.

    Parameters
    ----------
    step : float, default=0.0
        The spacing of the lattice ``origin + k * step``; 0 for a continuous output.
    origin : float, default=0.0
        One value of the lattice.
    floor, ceiling : float, default=-inf and inf
        The least and the largest value. Each stands for everything beyond it too.

    Examples
    --------
    >>> from skgprn.likelihoods import Support
    >>> print(Support(step=0.5, floor=1, ceiling=5))
    steps of 0.5, from 1 to 5
    """

    __module__ = "skgprn.likelihoods"

    step: float = 0.0
    origin: float = 0.0
    floor: float = -np.inf
    ceiling: float = np.inf

    def __post_init__(self) -> None:
        NOT_NEGATIVE.check("step of Support", self.step)
        if not self.floor < self.ceiling:
            raise ValueError(f"The floor of a Support must lie below its ceiling; got {self!r}.")

    def __bool__(self) -> bool:
        return bool(self.step) or self.is_bounded

    def __str__(self) -> str:
        values = f"steps of {self.step:g}" if self.step else "any number"
        if self.floor == -np.inf:
            return values if self.ceiling == np.inf else f"{values}, up to {self.ceiling:g}"
        end = "" if self.ceiling == np.inf else f" to {self.ceiling:g}"
        return f"{values}, from {self.floor:g}{end}"

    @property
    def is_bounded(self) -> bool:
        """Whether it has a floor or a ceiling."""
        return bool(np.isfinite([self.floor, self.ceiling]).any())

    def nearest(self, y: Array) -> Array:
        """Round values to the support.

        Parameters
        ----------
        y : ndarray
            Any values.

        Returns
        -------
        ndarray
            The nearest ones that the output can take.
        """
        if self.step:
            index = np.round((y - self.origin) / self.step)
            # Dividing by 10 gives the float that is written 0.3, and multiplying by 0.1 does not.
            y = self.origin + (index / (1 / self.step) if self.step < 1 else index * self.step)
        return np.clip(y, self.floor, self.ceiling) + 0.0

    def intervals(self, y: Array) -> tuple[Array, Array]:
        """Return the interval that each value stands for.

        Parameters
        ----------
        y : ndarray
            Values, which are first rounded to the support.

        Returns
        -------
        low, high : ndarray
            The ends: equal for a continuous value, and infinite beyond a floor or a ceiling.
        """
        y, half = self.nearest(y), self.step / 2
        low = np.where(y <= self.floor + half, -np.inf, y - half)
        return low, np.where(y >= self.ceiling - half, np.inf, y + half)


def censored_intervals(low: Array, high: Array, side: Array | None) -> tuple[Array, Array]:
    """Open the intervals downwards where `side` is -1, and upwards where it is 1."""
    if side is None:
        return low, high
    return np.where(side < 0, -np.inf, low), np.where(side > 0, np.inf, high)


def read_support(values: Array, X: Array | None = None) -> Support:
    """Return the support of a column, in which NaN is a gap. `X` has the inputs of its rows."""
    seen = ~np.isnan(values)
    values, X = values[seen], None if X is None else X[seen]
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2 or len(values) - len(levels) < _LEAST_TIES * len(values):
        return Support()
    # The commonest value may be nearly all of them, and then the others are no strays.
    strays = min(1 + int(_STRAYS * len(values)), (len(values) - counts.max()) // 5)
    lattice = _lattice(levels, counts, strays)
    values = lattice.nearest(values)
    floor = _floor(values, X, lattice.step, strays)
    ceiling = -_floor(-values, X, lattice.step, strays)
    if not floor < ceiling:  # one pile, with strays on either side
        floor, ceiling = -np.inf, np.inf
    if lattice.step and values.min() == 0:  # counts
        floor = max(floor, 0.0)
    return Support(lattice.step, lattice.origin, float(floor) + 0.0, float(ceiling) + 0.0)


def _lattice(levels: Array, counts: Array, strays: int) -> Support:
    """Return the most likely lattice that holds all the values but at most `strays` of them.

    A value's probability is proportional to the step, so a coarse lattice wins unless its few
    values may fit by chance, while its strays are improbable.

    The candidate steps are the gap between the two commonest values, the five gaps between the
    commonest neighbours, the five smallest gaps, and a common divisor of the gaps.
    """
    origin, gaps = levels[counts.argmax()], np.diff(levels)
    offsets, shared = levels - origin, np.minimum(counts[1:], counts[:-1])
    tolerance = _ROUNDING * np.maximum(np.abs(levels), abs(origin))
    commonest = np.ptp(levels[np.argsort(-counts)[:2]])
    likely = [commonest, *gaps[np.argsort(-shared)[:5]], *np.sort(gaps)[:5]]
    best, most, n_others = Support(), -np.inf, counts.sum() - counts.max()
    for gap in np.unique([*likely, _common_divisor(gaps, tolerance.max())])[::-1]:
        if gap < np.spacing(np.abs(offsets).max()):  # no float could count such steps
            break
        index = np.round(offsets / gap)
        near = (index != 0) & (np.abs(offsets / gap - index) < OFF_LATTICE)
        step = np.median(offsets[near] / index[near]) if near.any() else gap
        missed = np.abs(offsets - step * np.round(offsets / step))
        n_off = counts[missed > np.minimum(tolerance, OFF_LATTICE * step)].sum()
        log_likelihood = n_others * np.log(step) + n_off * np.log(_STRAYS)
        if n_off <= strays and log_likelihood > most:
            if abs((short := float(f"{step:.5g}")) / step - 1) <= _ROUNDING:
                step = short
            rest = origin - step * np.round(origin / step)
            best = Support(float(step), float(rest) if abs(rest) > 1e-4 * step else 0.0)
            most = log_likelihood
        if not n_off:  # no finer lattice can be more likely
            break
    return best


def _common_divisor(gaps: Array, tolerance: float) -> float:
    """Return the largest step that divides the smallest gaps, by Euclid's algorithm."""
    step, *others = np.sort(gaps)[:_MOST_GAPS]
    for rest in others:
        while rest > _EUCLID * tolerance:
            step, rest = rest, abs(step - rest * np.round(step / rest))
    return step


def _floor(values: Array, X: Array | None, step: float, strays: int) -> float:
    """Return the least value, but for strays, if more pile up there than a smooth tail would give.

    A smooth tail whose counts fall from `inner` to `count` would have about `count² / inner` rows
    at the next value. If that is several rows and they are missing, the tail was cut off.
    """
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) == 2:
        return levels[0]
    beyond = counts.cumsum() - counts
    is_pile = (beyond <= strays) & (counts >= _FEWEST_PILED * (1 + beyond))
    for k in np.flatnonzero(is_pile[:-1]):
        count, inner = counts[k], counts[k + 1 : k + 4].mean()
        towers = count >= _TOWERS * inner
        cut_short = count >= PILED_SHARE * len(values)
        if len(values) - beyond[k] - count - counts[k + 1] <= strays:  # a flag
            return levels[k]
        if count**2 >= _TOWERS * inner * (1 + _FEWEST_PILED * beyond[k]):
            if towers or (cut_short and not (step and _is_still_moving(values == levels[k], X))):
                return levels[k]
    return -np.inf


def _is_still_moving(at_end: Array, X: Array | None) -> bool:
    """Say whether the output takes this value only at one end of an input, as a trend does."""
    if X is None:
        return False
    own = X[at_end]
    rows_beyond = np.minimum((X >= own.min(axis=0)).sum(axis=0), (X <= own.max(axis=0)).sum(axis=0))
    return bool((rows_beyond < 2 * len(own)).any())
