"""Turn the values that users give to kernels into starts and priors for one data set."""

import datetime
from collections import Counter
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs import Schema
from skgprn._inputs.clocks import without_pandas
from skgprn._inputs.columns import as_days, locate
from skgprn._parameters import Parameters
from skgprn.kernels._bound import OFF, BoundKernel, Slot
from skgprn.kernels._tails import Tails, bulk_spreads, long_tails

DURATIONS = datetime.timedelta, np.timedelta64
_FLAT = 30.0  # the prior spread of a plain starting value: it only stops a drift to infinity
_SAMPLED = 1.5  # the same under sampling, which needs a proper prior
_STEP = 0.5  # a guess at the posterior spread of a log value


@dataclass(frozen=True)
class LogNormal:
    """A log-normal prior, to be given in place of a kernel's value.

    Parameters
    ----------
    median : float or duration
        The median, in the units of the value.
    spread : float, default=1.0
        The standard deviation of the logarithm. 95% of the prior lies within a factor of
        ``exp(2 * spread)`` of the median.

    Examples
    --------
    >>> from skgprn.kernels import RBF, LogNormal
    >>> RBF(length_scale=LogNormal(0.1, 0.5))
    RBF(length_scale=LogNormal(median=0.1, spread=0.5))
    """

    median: Any
    spread: float = 1.0

    def __getstate__(self) -> dict[str, Any]:
        return {"median": without_pandas(self.median), "spread": self.spread}


@dataclass(frozen=True)
class Default:
    """The log-normal prior of a value left as None, with a median for each column.

    A median of 0 marks a constant column, which is switched off. With a `shared_spread`, the
    columns' values are pooled under one hierarchical prior.
    """

    median: Array
    spread: float
    shared_spread: float = 0.0


@dataclass(eq=False)
class Binder:
    """Adds the values of kernels to a parameter table, with starts and priors that suit X."""

    schema: Schema
    X: Array
    table: Parameters
    _: KW_ONLY
    unit: float = 1.0  # the scale of y
    measured: tuple[Array, Array] | None = None  # rows and their outputs, to find a period in
    hold: bool = False  # keep each value that the user gave
    sampled: bool = False  # the priors must be proper
    reserved: int | None = None  # the exposure column
    direct: bool = False  # the kernel is being called, so None stands for 1

    def __post_init__(self) -> None:
        self._tails: dict[tuple[int, ...], Tails | None] = {}
        self._seen: Counter[tuple[int, ...]] = Counter()  # kernels so far on each set of columns

    def bind(self, kernel: Any, *, normalised: bool = False, afresh: bool = True) -> BoundKernel:
        """Register a private copy of a kernel. `normalised` holds its overall amplitude.

        Unless `afresh`, its length scales start shorter than those of the last kernel.
        """
        if afresh:
            self._seen.clear()
        self._slots: list[Slot] = []
        self._lengths: list[int] = []
        first = len(self.table.start)
        terms = kernel._bind(self, "held" if normalised else "scale")
        terms = [replace(term, log_unit=float(np.log(self.unit))) for term in terms]
        signal, noise = [t for t in terms if not t.white], [t for t in terms if t.white]
        positions, lengths = np.arange(first, len(self.table.start)), np.array(self._lengths, int)
        return BoundKernel(kernel, signal, noise, positions, lengths, self._slots)

    def columns(self, kernel: Any, kinds: tuple[str, ...]) -> Array:
        """Return the positions of the columns that a kernel reads."""
        name = type(kernel).__name__
        positions = self.schema.select(kernel.columns, kinds, name)
        if kernel.columns is not None and self.reserved in positions:
            raise ValueError(f"{name} cannot read the exposure column, which is no kernel input.")
        return np.array([j for j in positions if j != self.reserved], dtype=int)

    def dated(self, columns: Array) -> list[bool]:
        return [self.schema.kinds[j] == "date" for j in columns]

    @cached_property
    def _spreads(self) -> Array:
        return bulk_spreads(self.X)

    def spreads(self, columns: Array) -> Array:
        """Return the columns' standard deviations, exactly 0 for a constant one."""
        return self._spreads[columns]

    def default_lengths(self, columns: Array) -> Default:
        """Return length scales at which typical rows are moderately correlated.

        Each further kernel on the same columns starts six times shorter, since two kernels that
        start alike get the same gradient and stay alike.
        """
        spreads, repeats = self.spreads(columns), self._seen[tuple(columns)]
        self._seen[tuple(columns)] += 1
        return Default(spreads * np.sqrt(np.count_nonzero(spreads)) / 6**repeats, 2.0, 2.0)

    def tails(self, kernel: Any, columns: Array) -> Tails | None:
        """Return the compression that a kernel's `tails` asks for on its columns."""
        if not kernel.tails or (kernel.tails == "auto" and self.direct):
            return None
        if kernel.tails == "auto":
            if (key := tuple(columns)) not in self._tails:
                self._tails[key] = long_tails(self.X[:, columns])
            return self._tails[key]
        with suppress(AttributeError, TypeError, ValueError):
            positions = (locate(name, self.schema.names, "column") for name in kernel.tails)
            places = np.array([list(columns).index(j) for j in positions])
            centres, widths, stretches = np.array(list(kernel.tails.values()), float).T
            if (widths > 0).all() and (stretches > 0).all():
                return Tails(places, centres, widths, stretches)
        shape = "a centre, a positive width and a positive stretch"
        raise kernel._invalid("tails", f'be None, "auto", or map columns that it reads to {shape}')

    def angles(self, kernel: Any, count: int) -> Array:
        """Register a kernel's angles, which are given in degrees and learned in radians."""
        given = kernel.angles is not None
        degrees = np.ravel(kernel.angles) if given else np.zeros(count)
        is_finite = degrees.dtype.kind in "if" and np.isfinite(degrees).all()
        if len(degrees) != count or not is_finite:
            raise kernel._invalid("angles", f"be None or {count} number(s) in degrees")
        free = "angles" not in kernel._fixed_names() and not (self.hold and given)
        # A quarter turn only swaps two length scales, so this prior hardly favours any direction.
        positions = self.table.add(np.radians(degrees), spread=np.pi / 2, step=0.2, free=free)
        self._slots.append(Slot(kernel, "angles", positions, [False] * count))
        return positions

    def value(
        self, kernel: Any, name: str, default: Default, dated: Any = None, *, held: bool = False
    ) -> Array:
        """Register a kernel's positive value; return one position for each median of `default`.

        `dated` lists whether each entry may be a duration. A value that is `held` is learned only
        if the user gave it a prior.
        """
        given, size = getattr(kernel, name), len(default.median)
        label = f"{name} of {type(kernel).__name__}"
        entries = list(given) if np.ndim(given) else [given]
        if len(entries) not in (1, size):
            raise ValueError(f"{label} has {len(entries)} values for {size} column(s).")
        medians, dated = np.ones(size) if self.direct else default.median, dated or [False] * size
        if given is None or isinstance(given, LogNormal):
            entries *= size
        elif len(entries) < size:  # all the columns share one value
            varying = medians[medians > 0]
            medians = np.exp(np.log(varying).mean(keepdims=True)) if len(varying) else medians[:1]
            dated = [all(dated)]
        fixed = name in kernel._fixed_names()
        add = partial(self._add, label=label, spread=default.spread, fixed=fixed, held=held)
        positions = np.array(list(map(add, entries, medians, dated)), int)
        if size:
            self._slots.append(Slot(kernel, name, positions, dated))
        if default.shared_spread and not any(isinstance(entry, LogNormal) for entry in entries):
            learned = positions[self.table.free[positions]]
            self._lengths.extend(learned)
            if given is None:
                # With few rows per column, free length scales would fit the noise.
                self.table.pool(learned, default.shared_spread, 1 + 4 * len(learned) / len(self.X))
        return np.broadcast_to(positions, size).copy()

    def _add(
        self, entry: Any, median: Any, date: bool, label: str, spread: Any, fixed: bool, held: bool
    ) -> Array:
        """Add one entry of a value to the table. `median` and `spread` are its default prior."""
        centre = np.log(median) if median > 0 else OFF
        if entry is None:
            start, free = centre, not (fixed or held) and median > 0
        elif isinstance(entry, LogNormal):
            if not (isinstance(entry.spread, int | float | np.number) and entry.spread > 0):
                raise ValueError(f"The prior on {label} needs a positive spread.")
            start = centre = _log_of(entry.median, date, label)
            spread, free = entry.spread, not (fixed or self.hold)
        else:
            start, spread = _log_of(entry, date, label), _SAMPLED if self.sampled else _FLAT
            free = not (fixed or held or self.hold) and median > 0 and abs(start) < OFF
            centre = start if self.sampled or not free else centre
        step = min(_STEP, spread)
        return self.table.add(start, centre=centre, spread=spread, step=step, free=free)


def _log_of(value: Any, dated: bool, label: str) -> float:
    """Return the logarithm of a value that the user gave, in days if it is a duration."""
    if isinstance(value, DURATIONS):
        if not dated:
            raise ValueError(f"{label} is a duration, but its column is not a date.")
        value = as_days(value)
    is_number = isinstance(value, int | float | np.number)
    if not is_number or not (value > 0 or (value == 0 and label == "length_scale of Categorical")):
        raise ValueError(
            f"{label} must be a positive number, a duration, a LogNormal or None; got {value!r}."
        )
    return float(np.clip(np.log(value), -OFF, OFF)) if value else -OFF
