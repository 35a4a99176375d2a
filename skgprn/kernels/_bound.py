"""A kernel bound to data: its values have positions in a model's parameter vector `x`."""

import datetime
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn.kernels._factors import CategoryFactor
from skgprn.kernels._series import SeriesFactors
from skgprn.kernels._terms import Term

OFF = 650.0  # a log length scale that switches a column off
SMOOTHNESSES = (0.5, 1.5, 2.5, np.inf)


class Slot(NamedTuple):
    """Where one value of one leaf kernel is; `dated` marks the entries that are durations."""

    kernel: Any
    name: str
    positions: Array
    dated: list[bool]


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A public kernel, the terms that evaluate it, and the `slots` that link the two.

    The smoothness (`nu=None`) and the compression (`tails="auto"`) of a Matérn kernel are *open*:
    the search chooses them, and they are kept in the factors rather than in `x`.
    """

    kernel: Any
    terms: list[Term]
    noise: list[Term]  # the White terms
    positions: Array
    lengths: Array  # the free length scales that have no prior of the user's
    slots: list[Slot]

    def _factors_with(self, flag: str) -> list[Any]:
        return [f for term in self.terms for f in term.factors if getattr(f, flag, False)]

    def _changed(self, flag: str, **changes: Any) -> "BoundKernel":
        """Return this kernel with these changes to the factors that have the flag."""
        new = {factor: replace(factor, **changes) for factor in self._factors_with(flag)}
        terms = [replace(t, factors=tuple(new.get(f, f) for f in t.factors)) for t in self.terms]
        return replace(self, terms=terms)

    @property
    def smoothness(self) -> float | None:
        """The current value of the open `nu`, if there are any."""
        return next((factor.nu for factor in self._factors_with("open_nu")), None)

    def with_smoothness(self, nu: float | None) -> "BoundKernel":
        return self._changed("open_nu", nu=nu)

    def without_open_tails(self) -> "BoundKernel | None":
        """Return this kernel on the plain columns, or None if it has no open compression."""
        if not self._factors_with("open_tails"):
            return None
        return self._changed("open_tails", tails=None, open_tails=False)

    @property
    def kind(self) -> str:
        """A key that is equal for kernels which differ only in `x`, so draws can swap them."""
        return repr((self.kernel, self.smoothness, bool(self._factors_with("open_tails"))))

    def shaped_like(self, other: "BoundKernel") -> "BoundKernel":
        """Take over the smoothness and tails that a fit chose for a scaled copy."""
        pairs = zip(self.terms, other.terms, strict=True)
        return replace(self, terms=[replace(own, factors=term.factors) for own, term in pairs])

    @property
    def signal(self) -> SeriesFactors | None:
        """The factors on the variance of each series' own terms."""
        return next((term.signal for term in self.terms if term.signal), None)

    def with_signal(self, signal: SeriesFactors | None, x: Array) -> "BoundKernel":
        """Put these factors on the terms that vary within a series, and independently in each."""

        def is_own(term: Term) -> bool:
            labels = term.factors[-1] if len(term.factors) > 1 else None
            return isinstance(labels, CategoryFactor) and bool((x[labels.lengths] <= -OFF).all())

        terms = [replace(t, signal=signal if signal and is_own(t) else None) for t in self.terms]
        return replace(self, terms=terms)

    def scaled_by(self, position: int) -> "BoundKernel":
        """Return this kernel times the square of one more amplitude."""
        terms = [replace(term, amplitudes=(*term.amplitudes, position)) for term in self.terms]
        noise = [replace(term, amplitudes=(*term.amplitudes, position)) for term in self.noise]
        return replace(self, terms=terms, noise=noise, positions=np.r_[self.positions, position])

    @property
    def open_amplitudes(self) -> Array:
        """The positions of the amplitudes, in the units of y, that were left as None."""
        scaled = {term.amplitudes[0] for term in self.terms}
        slots = (s for s in self.slots if s.name == "amplitude" and s.kernel.amplitude is None)
        return np.array([s.positions[0] for s in slots if s.positions[0] in scaled], dtype=int)

    def __add__(self, other: "BoundKernel") -> "BoundKernel":
        kernel, slots = self.kernel + other.kernel, self.slots + other.slots
        terms, noise = self.terms + other.terms, self.noise + other.noise
        positions = np.append(self.positions, other.positions)
        lengths = np.append(self.lengths, other.lengths)
        return BoundKernel(kernel, terms, noise, positions, lengths, slots)

    def split(self) -> list["BoundKernel"]:
        """Return the addends of the public kernel, each bound as it is here."""
        parts = []
        for addend in self.kernel._addends():
            leaves = {id(leaf) for leaf in addend._leaves()}
            slots = [slot for slot in self.slots if id(slot.kernel) in leaves]
            own = {position for slot in slots for position in slot.positions.tolist()}
            terms = [term for term in self.terms if term.amplitudes[0] in own]
            noise = [term for term in self.noise if term.amplitudes[0] in own]
            positions = np.unique(np.concatenate([term.positions for term in terms + noise]))
            lengths = np.array([p for p in self.lengths.tolist() if p in own], int)
            parts.append(BoundKernel(addend, terms, noise, positions, lengths, slots))
        return parts

    def addends(self) -> list[list[Term]]:
        """Group the terms by the addend of the public kernel that they came from."""
        return [part.terms for part in self.split() if part.terms]

    def noise_variance(self, x: Array) -> float:
        return sum(term.variance(x) for term in self.noise)

    def pullback_noise(self, x: Array, by_variance: float, grad: Array) -> None:
        for term in self.noise:
            term.pullback_variance(by_variance * term.variance(x), grad)

    def settled(self) -> Any:
        """Return a copy of the public kernel, with its open `nu` and `tails` as they are now."""
        result = self.kernel._copy()
        # A leaf's factor is the one that has its first length scale.
        firsts = {id(s.kernel): s.positions[0] for s in self.slots if s.name == "length_scale"}
        compressed = {factor.lengths[0]: factor for factor in self._factors_with("open_tails")}
        for leaf, copy in zip(self.kernel._leaves(), result._leaves(), strict=True):
            if getattr(leaf, "tails", None) == "auto":
                factor = compressed.get(firsts.get(id(leaf)))
                copy.tails = factor.tails.by_column(factor.columns) if factor else None
            if getattr(leaf, "nu", 0) is None:
                copy.nu = self.smoothness
        return result

    def fitted(self, x: Array) -> Any:
        """Return a copy of the public kernel with the values in `x`."""
        result = self.settled()
        copies = dict(zip(map(id, self.kernel._leaves()), result._leaves(), strict=True))
        for leaf, name, positions, dated in self.slots:
            if _is_angle(leaf, name):
                values = np.degrees(x[positions]).tolist()
            else:
                values = list(map(_as_value, x[positions], dated))
            setattr(copies[id(leaf)], name, values if len(values) > 1 else values[0])
        return result

    def named_draws(self, prefix: str, draws: Array, free: Array) -> dict[str, Array]:
        """Return the sampled values (chain, draw, ...) under their `get_params` names."""
        paths = {id(value): f"{key}__" for key, value in self.kernel.get_params().items()}
        paths[id(self.kernel)] = ""
        named = {}
        for leaf, name, positions, _ in self.slots:
            if free[positions].any():
                values = draws[..., positions if len(positions) > 1 else positions[0]]
                to_public = np.degrees if _is_angle(leaf, name) else np.exp
                named[f"{prefix}__{paths[id(leaf)]}{name}"] = to_public(values)
        return named


def _is_angle(leaf: Any, name: str) -> bool:
    """Angles stand in `x` as radians, and all other values as logarithms."""
    return name == "angles" and hasattr(leaf, "_radial")


def _as_value(log_value: float, dated: bool) -> Any:
    """Return a value as a user would give it: a duration on a date, if `timedelta` can hold it."""
    if abs(log_value) >= OFF:
        return np.inf if log_value > 0 else 0.0
    value = float(np.exp(log_value))
    return datetime.timedelta(days=value) if dated and 1e-8 < value < 1e8 else value
