"""The map between the outputs' units and the standardised, warped scale of the models."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from skgprn._arrays import Array
from skgprn._inputs.support import OFF_LATTICE, Support, censored_intervals
from skgprn._introspection import Caching
from skgprn._parameters import Parameters
from skgprn.warps import Asinh, BoxCox, Log, Tanh, Warp

_NAMED: dict[str, type[Warp]] = {"log": Log, "asinh": Asinh, "boxcox": BoxCox, "tanh": Tanh}
_STRAY_CHANCE = 1e-3  # of a value outside the support, beside the nearest one within it
_TABLE_REACH = 24.0  # in standard deviations of the warped data


def resolve_warps(warp: Any, y: Array, names: list[Any]) -> list[Warp | None]:
    """Turn the `warp` argument into a fresh warp, or None, for each output."""
    wanted = list(warp) if isinstance(warp, list | tuple) else [warp] * len(names)
    if len(wanted) != len(names):
        raise ValueError(f"warp lists {len(wanted)} warps for {len(names)} outputs.")
    warps: list[Warp | None] = []
    for entry in wanted:
        if isinstance(entry, str) and entry in _NAMED:
            entry = _NAMED[entry]()
        if entry is not None and not isinstance(entry, Warp):
            raise ValueError(
                'warp must be "auto", None, "log", "asinh", "boxcox", "tanh" or a skgprn.warps '
                f"object; got {entry!r}."
            )
        warps.append(entry and clone(entry))
    check_domain(warps, y, names, "y")
    return warps


def check_domain(warps: list[Any], y: Array, names: list[Any], role: str) -> None:
    """Raise a ValueError if a warp is undefined at a value of y, the argument named `role`."""
    for warp, values, name in zip(warps, y.T, names, strict=True):
        if warp is not None and warp._needs_positive and (values <= 0).any():
            raise ValueError(
                f"Output {name!r} of {role} has zeros or negative values, but the "
                f'{type(warp).__name__} warp needs positive ones. Use warp="tanh" or None for it.'
            )


def moments(values: Array, errors: Array | float = 0.0) -> tuple[Array, Array]:
    """Return column means and standard deviations, safe from overflow; 1 for a constant.

    Readings that agree better than their errors do so by chance, so the least error is a floor.
    """
    centre = np.nanmean(values, axis=0)
    reach = np.nanmax(np.abs(values - centre), axis=0)
    reach = np.where(reach > 0, reach, 1.0)
    spread = reach * np.nanstd((values - centre) / reach, axis=0)
    spread = np.maximum(spread, np.where(np.isnan(values), np.inf, errors).min(axis=0))
    return centre, np.where(spread > 0, spread, 1.0)


def _warped(warp: Warp, theta: Array, y: Array) -> tuple[Array, Array]:
    """Return the warp's curve and slope, which are -inf and 0 outside its domain."""
    if not (isinstance(warp, Log) and (outside := y <= 0).any()):
        return warp._curve(theta, y)
    curve, slope = warp._curve(theta, np.where(outside, 1.0, y))
    return np.where(outside, -np.inf, curve), np.where(outside, 0.0, slope)


class Intervals(NamedTuple):
    """Where cells lie on the standardised scale; a continuous value has `low == high`.

    `log_slope` turns a log density or log mass there into one for each unit of y.
    """

    low: Array
    high: Array
    log_slope: Array


@dataclass(frozen=True, eq=False)
class Scale(Caching):
    """`z = (curve(y) - shift) / spread` for arrays (S, n, p), with S parameter sets or one.

    What is observed is y rounded to its output's support, if that has one.
    """

    shift: Array  # (S, 1, p)
    spread: Array
    curves: dict[int, tuple[Warp, Array]]  # output: warp and theta (len(theta), S, 1)
    supports: dict[int, Support] = field(default_factory=dict)

    @property
    def is_linear(self) -> bool:
        return not (self.curves or self.supports)

    def of_output(self, j: int) -> "Scale":
        curves, supports = ({0: own[j]} if j in own else {} for own in (self.curves, self.supports))
        return Scale(self.shift[..., [j]], self.spread[..., [j]], curves, supports)  # type: ignore

    def rounded(self, y: Array) -> Array:
        """Round y (..., p) to the supports, in place."""
        for j, support in self.supports.items():
            y[..., j] = support.nearest(y[..., j])
        return y

    def intervals(self, y: Array, censored: Array | None = None) -> Intervals:
        """Return the intervals (S, n, p) that these values (n, p) stand for."""
        low, high, log_slope = y.copy(), y.copy(), np.zeros(y.shape)
        for j, support in self.supports.items():
            low[:, j], high[:, j] = support.intervals(y[:, j])
            outside = np.abs(support.nearest(y[:, j]) - y[:, j]) > OFF_LATTICE * support.step
            log_slope[:, j] = outside * np.log(_STRAY_CHANCE) - np.log(support.step or 1.0)
        ends = censored_intervals(low, high, censored)
        (low, slope), (high, _) = (self.forward(np.where(np.isinf(end), y, end)) for end in ends)
        low[:, np.isinf(ends[0])], high[:, np.isinf(ends[1])] = -np.inf, np.inf
        with np.errstate(divide="ignore"):  # outside a warp's domain
            log_slope = log_slope + np.where(ends[0] == ends[1], np.log(slope), 0.0)
        return Intervals(low, high, log_slope if censored is None else log_slope * (censored == 0))

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z and its slope. Outside a warp's domain they are -inf and 0."""
        z = (y - self.shift) / self.spread
        slope = np.empty(z.shape)
        slope[:] = 1 / self.spread
        for j, (warp, theta) in self.curves.items():
            curve, steepness = _warped(warp, theta, y[..., j])
            z[..., j] = (curve - self.shift[..., j]) / self.spread[..., j]
            slope[..., j] *= steepness
        return z, slope

    def inverse(self, z: Array, *, exact: bool = True) -> Array:
        """Return y. Unless `exact`, a costly inverse is read from a table, made on first use."""
        y = self.shift + self.spread * z
        for j, (warp, theta) in self.curves.items():
            y[..., j] = warp._invert(theta, y[..., j]) if exact else self._quick[j](y[..., j])
        return y

    @cached_property
    def _quick(self) -> dict[int, Callable[[Array], Array]]:
        low, high = self.shift - _TABLE_REACH * self.spread, self.shift + _TABLE_REACH * self.spread
        return {
            j: warp._quick_inverse(theta, low[..., j], high[..., j])
            for j, (warp, theta) in self.curves.items()
        }

    def repeated(self, count: int) -> "Scale":
        """Return each parameter set `count` times in a row."""
        if len(self.shift) == 1 or count == 1:
            return self
        curves = {j: (warp, theta.repeat(count, 1)) for j, (warp, theta) in self.curves.items()}
        shift, spread = self.shift.repeat(count, 0), self.spread.repeat(count, 0)
        return Scale(shift, spread, curves, self.supports)

    @staticmethod
    def stack(scales: list["Scale"]) -> "Scale":
        """Join the scales of several states; one will do if they share their warps."""
        curves = {
            j: (warp, np.concatenate([scale.curves[j][1] for scale in scales], axis=1))
            for j, (warp, _) in scales[0].curves.items()
        }
        if all((theta == theta[:, :1]).all() for _, theta in curves.values()):
            return scales[0]
        shifts, spreads = zip(*((scale.shift, scale.spread) for scale in scales), strict=True)
        return Scale(np.concatenate(shifts), np.concatenate(spreads), curves, scales[0].supports)


class Standardised(NamedTuple):
    """The outputs at one `x`. `adjoint(by_values, by_variances, grad)` includes the Jacobian."""

    values: Array  # NaN where not measured
    variances: Array  # the known errors, squared
    log_jacobian: float
    scale: Scale
    adjoint: Callable[[Array, Array, Array], None]
    log_slopes: Array  # each cell's term of the log Jacobian


class Outputs(Caching):
    """The measured outputs, their known errors, their warps and their supports.

    `centre` and `unit` are the mean and spread on the warped scale that users see. `censored` is
    -1 or 1 where the true value lies below or above y, or None if all were measured.
    """

    censored: Array | None = None
    supports: dict[int, Support] = {}  # noqa: RUF012
    anchor: Array | None = None  # the values that a learned warp standardises, if not y

    def __init__(self, y: Array, y_err: Array, warps: list[Warp | None], table: Parameters) -> None:
        self.y, self.y_err = y, y_err
        self.warps = {j: warp for j, warp in enumerate(warps) if warp is not None}
        self.slots = {j: w._bind(y[~np.isnan(y[:, j]), j], table) for j, w in self.warps.items()}
        self.positions = np.concatenate([np.empty(0, int), *self.slots.values()])
        shown, errors = y.copy(), y_err.copy()
        for j, warp in self.warps.items():
            shown[:, j], slopes = warp._shown(y[:, j])
            errors[:, j] *= slopes
        self.centre, self.unit = moments(shown, errors)

    @cached_property
    def _known(self) -> dict[tuple[str, bytes], Any]:
        return {}

    def on_rows(self, rows: Array) -> "Outputs":
        censored = None if self.censored is None else self.censored[rows]
        return self.with_values(self.y[rows], self.y_err[rows], censored)

    def with_values(self, y: Array, y_err: Array, censored: Array | None = None) -> "Outputs":
        """Return other values under the same warps, centre and unit."""
        other = copy.copy(self)
        other.y, other.y_err, other.censored = y, y_err, censored
        return other

    @property
    def measured(self) -> Array:
        """The cells with a density, and so with a Jacobian."""
        return ~np.isnan(self.y) & (True if self.censored is None else self.censored == 0)

    def _cached(self, name: str, x: Array, evaluate: Callable[[Array], Any]) -> Any:
        """Return `evaluate(x)`. It depends on the warps alone, so recent results are reused."""
        key, known = (name, x[self.positions].tobytes()), self._known
        if key not in known:
            self._known = known = dict([*known.items()][-3:]) | {key: evaluate(x)}
        return known[key]

    def intervals(self, x: Array) -> Intervals:
        """Return the intervals (n, p) that the cells stand for."""

        def evaluate(x: Array) -> Intervals:
            found = self.standardise(x).scale.intervals(self.y, self.censored)
            return Intervals(*(part[0] for part in found))

        return self._cached("intervals", x, evaluate)

    def standardise(self, x: Array) -> Standardised:
        """Return the outputs under the warps' parameters in `x`."""
        return self._cached("values", x, self._evaluate)

    def _evaluate(self, x: Array) -> Standardised:
        shift, spread, seen = self.centre.copy(), self.unit.copy(), ~np.isnan(self.y)
        curve, slope, curves = self.y.copy(), seen * 1.0, {}
        for j, warp in self.warps.items():
            theta, rows = x[self.slots[j]], seen[:, j]
            curves[j] = warp, theta.reshape(-1, 1, 1)
            own, slope[rows, j] = _warped(warp, theta, self.y[rows, j])
            curve[rows, j] = own
            if warp._keeps_spread:
                if self.anchor is not None:
                    own = warp._curve(theta, self.anchor[~np.isnan(self.anchor[:, j]), j])[0]
                shift[j] = own.sum() / len(own)
                spread[j] = np.linalg.norm(own - shift[j]) / len(own) ** 0.5 or 1.0
        values, measured = (curve - shift) / spread, self.measured
        variances = np.where(seen, self.y_err * slope / spread, 0.0) ** 2
        log_slopes = np.log(np.where(measured, slope / spread, 1.0))
        warps = [(j, self.warps[j], x[slot], slot) for j, slot in self.slots.items() if len(slot)]
        y = self.y  # the adjoint must not refer to self, which caches it

        def adjoint(by_values: Array, by_variances: Array, grad: Array) -> None:
            for j, warp, theta, slot in warps:
                rows = seen[:, j]
                z, by_z = values[rows, j], by_values[rows, j]
                by_log_slope = (measured + 2 * by_variances * variances)[rows, j]
                # The mean and spread of the warped values move with the parameters too.
                by_curve = by_z - (by_z.sum() + z * (by_z @ z + by_log_slope.sum())) / len(z)
                curve_rates, slope_rates = warp._derivatives(theta, y[rows, j])
                grad[slot] += curve_rates @ by_curve / spread[j]
                grad[slot] += slope_rates @ (by_log_slope / slope[rows, j])

        scale = Scale(shift[None, None], spread[None, None], curves, self.supports)
        return Standardised(values, variances, float(log_slopes.sum()), scale, adjoint, log_slopes)

    def named_draws(self, draws: Array) -> dict[str, Array]:
        return {"warp": draws[..., self.positions]} if len(self.positions) else {}

    def fitted_warps(self, x: Array) -> list[Warp | None]:
        """Return copies of the warps with their learned values, for the fitted attributes."""
        scale = self.standardise(x).scale
        fitted: list[Warp | None] = [None] * len(self.unit)
        for j, warp in self.warps.items():
            factor = self.unit[j] / scale.spread[0, 0, j]
            offset = self.centre[j] - factor * scale.shift[0, 0, j]
            fitted[j] = copy.copy(warp)._finish(x[self.slots[j]], offset, factor)
        return fitted
