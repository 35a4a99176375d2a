"""Turn the values that users give to kernels into starts and priors for one data set."""

import datetime
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from skgprn._inputs import Schema
from skgprn._inputs.clocks import without_pandas
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn.kernels._bound import OFF, BoundKernel, Slot
from skgprn.kernels._tails import Tails, bulk_spreads, long_tails

DURATIONS = datetime.timedelta, np.timedelta64
_FLAT = 30.0  # the prior spread of a plain starting value: it only stops a drift to infinity
_SAMPLED = 1.5  # the same under sampling, which needs a proper prior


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
    """Where a value left as None starts, per column, and how far it may stray."""

    median: Array
    spread: float
    shared_spread: float = 0.0
    step: float = 0.5


class Binder:
    """Registers kernel values in a parameter table.

    `unit` is the scale of y, and `measured` some rows with their outputs, in which to look for a
    period. `hold` keeps every given value as it is. `sampled` asks for proper
    priors. Without a `table`, None stands for 1, as when a kernel is called directly.
    """

    def __init__(
        self,
        schema: Schema,
        X: Array,
        table: Parameters | None = None,
        *,
        unit: float = 1.0,
        measured: tuple[Array, Array] | None = None,
        hold: bool = False,
        sampled: bool = False,
        reserved: int | None = None,
    ) -> None:
        self.schema, self.X, self.measured = schema, X, measured
        self.direct = table is None
        self.table = Parameters() if table is None else table
        self.unit, self.hold, self.sampled, self.reserved = unit, hold, sampled, reserved
        self._lengths: list[int] = []
        self._slots: list[Slot] = []
        self._tails: dict[tuple[int, ...], Tails | None] = {}
        self._seen: Counter[tuple[int, ...]] = Counter()

    def bind(self, kernel: Any, *, normalised: bool = False, afresh: bool = True) -> BoundKernel:
        """Register a private copy of a kernel. `normalised` holds its overall amplitude.

        Unless `afresh`, its length scales start shorter than those of the last kernel.
        """
        self._seen, self._slots, self._lengths = Counter() if afresh else self._seen, [], []
        first = len(self.table.start)
        terms = kernel._bind(self, "held" if normalised else "scale")
        terms = [replace(term, log_unit=float(np.log(self.unit))) for term in terms]
        return BoundKernel(
            kernel,
            [term for term in terms if not term.white],
            [term for term in terms if term.white],
            np.arange(first, len(self.table.start)),
            np.array(self._lengths, dtype=int),
            self._slots,
        )

    def columns(self, kernel: Any, kinds: tuple[str, ...]) -> Array:
        """Return the positions of the columns that a kernel reads."""
        name = type(kernel).__name__
        positions = self.schema.select(kernel.columns, kinds, name)
        if kernel.columns is not None and self.reserved in positions:
            raise ValueError(f"{name} cannot read the exposure column, which is no kernel input.")
        return np.array([j for j in positions if j != self.reserved], dtype=int)

    def default_lengths(self, columns: Array) -> Default:
        """Length scales at which typical rows are moderately correlated.

        A second kernel on the same columns starts shorter, or the two would never part.
        """
        spreads = self.spreads(columns)
        repeats = self._seen[tuple(columns)]
        self._seen[tuple(columns)] += 1
        return Default(
            spreads * np.sqrt(int(np.count_nonzero(spreads)) or 1) / 6**repeats, 2.0, 2.0
        )

    def spreads(self, columns: Array) -> Array:
        """Return the columns' standard deviations, exactly 0 for a constant one."""
        return self._spreads[columns]

    def long_tails(self, columns: Array) -> Tails | None:
        """Return the compression of those of the columns that have long tails."""
        if (key := tuple(columns)) not in self._tails:
            self._tails[key] = long_tails(self.X[:, columns])
        return self._tails[key]

    @cached_property
    def _spreads(self) -> Array:
        return bulk_spreads(self.X)

    def value(
        self,
        kernel: Any,
        name: str,
        default: Default,
        dated: list[bool] | None = None,
        *,
        held: bool = False,
    ) -> Array:
        """Register the value `name` of a kernel; return one position per entry of `default`.

        `dated` marks the entries that may be durations.
        """
        given, size = getattr(kernel, name), len(default.median)
        label = f"{name} of {type(kernel).__name__}"
        dated = dated or [False] * size
        entries = list(given) if np.ndim(given) else [given]
        if len(entries) not in (1, size):
            raise ValueError(f"{label} has {len(entries)} values for {size} column(s).")
        if len(entries) < size and (given is None or isinstance(given, LogNormal)):
            entries *= size
        medians = np.full(size, 1.0) if self.direct else default.median
        if len(entries) < size:
            varying = medians[medians > 0]
            medians = np.exp(np.log(varying).mean(keepdims=True)) if len(varying) else medians[:1]
            dated = [all(dated)]
        fixed = name in kernel._fixed_names()
        positions = np.array(
            [
                self._add(entry, median, default, is_date, label, fixed, held)
                for entry, median, is_date in zip(entries, medians, dated, strict=False)
            ],
            dtype=int,
        )
        if size:
            self._slots.append(Slot(kernel, name, positions, dated))
        if default.shared_spread:
            chosen = positions[self.table.free[positions]]
            if given is None:
                # With few rows per column, free length scales would fit the noise.
                self.table.pool(chosen, default.shared_spread, 1 + 4 * len(chosen) / len(self.X))
            if not any(isinstance(entry, LogNormal) for entry in entries):
                self._lengths.extend(chosen)
        return np.broadcast_to(positions, size).copy()

    def angles(self, kernel: Any, count: int) -> Array:
        """Register a kernel's angles, which are given in degrees."""
        given = kernel.angles is not None
        degrees = np.ravel(kernel.angles) if given else np.zeros(count)
        if (
            len(degrees) != count
            or degrees.dtype.kind not in "if"
            or not np.isfinite(degrees).all()
        ):
            raise ValueError(
                f"angles of {type(kernel).__name__} must be None or {count} number(s) in degrees; "
                f"got {kernel.angles!r}."
            )
        free = "angles" not in kernel._fixed_names() and not (self.hold and given)
        # A quarter turn only swaps two length scales, so this prior hardly favours any grain.
        positions = self.table.add(np.radians(degrees), spread=np.pi / 2, step=0.2, free=free)
        self._slots.append(Slot(kernel, "angles", positions, [False] * count))
        return positions

    def dated(self, columns: Array) -> list[bool]:
        return [self.schema.kinds[j] == "date" for j in columns]

    def _add(
        self, entry: Any, median: float, default: Default, dated: bool, label: str, *stays: bool
    ) -> int:
        fixed, held = stays
        centre = np.log(median) if median > 0 else OFF
        if entry is None:
            start, spread, free = centre, default.spread, not (fixed or held) and median > 0
        elif isinstance(entry, LogNormal):
            if not (isinstance(entry.spread, int | float | np.number) and entry.spread > 0):
                raise ValueError(f"The prior on {label} needs a positive spread.")
            start = centre = _log_of(entry.median, dated, label)
            spread, free = entry.spread, not (fixed or self.hold)
        else:
            start = _log_of(entry, dated, label)
            spread = _SAMPLED if self.sampled else _FLAT
            free = not (fixed or held or self.hold) and median > 0 and abs(start) < OFF
            centre = start if self.sampled or not free else centre
        step = min(default.step, spread)
        return int(self.table.add(start, centre=centre, spread=spread, step=step, free=free))


def as_days(value: Any) -> Any:
    """Return a duration in days, and a number as it is."""
    if isinstance(value, datetime.timedelta):
        return value / datetime.timedelta(days=1)
    return value / np.timedelta64(1, "D") if np.asarray(value).dtype.kind == "m" else value


def _log_of(value: Any, dated: bool, label: str) -> float:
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
