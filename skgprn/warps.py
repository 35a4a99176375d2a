"""Increasing transformations of an output, under which it is modelled as Gaussian.

Give one as `warp`, or its name: ``"log"``, ``"asinh"``, ``"boxcox"`` or ``"tanh"``. A fitted
regressor keeps a copy with the learned values in `warp_`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from skgprn._arrays import TINY, Array
from skgprn._inputs.settings import NONE, NUMBER, POSITIVE, integer
from skgprn._parameters import Parameters
from skgprn._quadrature.interpolation import Table
from skgprn._quadrature.roots import solve_increasing

__all__ = ["Asinh", "BoxCox", "Log", "Tanh", "Warp"]


class Warp(BaseEstimator):
    """Base class of the warps."""

    # A subclass is a curve with parameters `theta`, whose first axis lists them and whose other
    # axes broadcast against y.
    _needs_positive = False
    _keeps_spread = True  # a learned curve is rescaled so that the data keep their mean and spread

    def transform(self, y: ArrayLike) -> Array:
        """Warp values, with the parameters that a regressor learned.

        Parameters
        ----------
        y : array-like
            Values in the units of the output.

        Returns
        -------
        ndarray
            The values on the scale where the model is Gaussian.
        """
        self._check_learned()
        return self.offset_ + self.factor_ * self._curve(self.theta_, np.asarray(y, float))[0]

    def inverse_transform(self, z: ArrayLike) -> Array:
        """Undo `transform`.

        Parameters
        ----------
        z : array-like
            Warped values.

        Returns
        -------
        ndarray
            The values in the units of the output.
        """
        self._check_learned()
        return self._invert(self.theta_, (np.asarray(z, float) - self.offset_) / self.factor_)

    def _check_learned(self) -> None:
        if not hasattr(self, "theta_"):
            raise NotFittedError("This warp has no values yet. Use `warp_` of a fitted regressor.")

    def _finish(self, theta: Array, offset: float, factor: float) -> Self:
        """Keep the learned parameters; users then see `offset + factor · curve`."""
        self.theta_, self.offset_, self.factor_ = theta, offset, factor
        return self

    def _bind(self, y: Array, table: Parameters) -> Array:
        """Check the arguments, adapt to the measured values, and return `theta`'s positions."""
        return np.empty(0, int)

    def _shown(self, y: Array) -> tuple[Array, Array | float]:
        """Return values whose mean and spread the users' warped scale is to have, and slopes."""
        return (y, 0.0) if self._keeps_spread else self._curve(np.empty(0), y)

    def _curve(self, theta: Array, y: Array) -> tuple[Array, Array]:
        """Return the curve and its slope."""
        raise NotImplementedError

    def _invert(self, theta: Array, z: Array) -> Array:
        """Return the y at which the curve is z."""
        raise NotImplementedError

    def _quick_inverse(self, theta: Array, low: Array, high: Array) -> Callable[[Array], Array]:
        """Return `_invert` as a function for very many z, mostly from `low` to `high` (S, 1)."""
        return partial(self._invert, theta)

    def _derivatives(self, theta: Array, y: Array) -> tuple[Array, Array]:
        """Return the derivatives (len(theta), n) of the curve and of its slope."""
        raise NotImplementedError


@dataclass(repr=False, eq=False)
class Log(Warp):
    """The logarithm, for positive outputs whose noise grows with their size.

    Parameters
    ----------
    linear_above : float, default=None
        Above this value the curve goes on along its tangent. A trend or a wide interval on the log
        scale then cannot make predictions explode.
    """

    linear_above: float | None = None

    _needs_positive = True
    _keeps_spread = False

    def _bind(self, y: Array, table: Parameters) -> Array:
        (POSITIVE | NONE).check("linear_above of Log", self.linear_above)
        return super()._bind(y, table)

    def _curve(self, theta: Array, y: Array) -> tuple[Array, Array]:
        if self.linear_above is None:
            return np.log(y), 1 / y
        below = np.minimum(y, self.linear_above)
        return np.log(below) + (y - below) / self.linear_above, 1 / below

    def _invert(self, theta: Array, z: Array) -> Array:
        if self.linear_above is None:
            return np.exp(np.minimum(z, 300.0))
        below = np.minimum(z, np.log(self.linear_above))
        return np.exp(below) + (z - below) * self.linear_above


@dataclass(repr=False, eq=False)
class Asinh(Warp):
    """The shifted logarithm ``stretch * asinh((y - centre) / width)``, for outputs of any sign.

    It is the logarithm of ``y - centre`` from a few widths above the centre. The further the
    centre lies below the data, the straighter it is among them.

    Parameters
    ----------
    centre, width : float, default=None
        Give both to hold them. None learns the centre, which starts at 0 for a positive output,
        and keeps the width at a twentieth of its distance from the lowest values.
    stretch : float, default=1.0
        A factor on a held curve. It only sets the unit of the kernel's amplitudes.
    linear_below, linear_above : float, default=None
        Beyond these values the curve goes on along its tangent, so that predictions cannot explode.
    """

    centre: float | None = None
    width: float | None = None
    _: KW_ONLY
    stretch: float = 1.0
    linear_below: float | None = None
    linear_above: float | None = None

    _sharpness = 20.0  # widths from the centre to the lowest values, where it is a log to 0.1%
    # The logarithm of that distance lies `pull · sinh(theta)` from its start, for a standard normal
    # theta. The second pull is for a positive output, which so keeps its plain logarithm unless the
    # evidence against that is strong.
    _pulls = 1.0, 0.1
    # The longest such distance, in ranges of y. The curve is then straight, and further out its
    # rounding errors can pass for evidence.
    _most_ranges = 1e4

    @property
    def _keeps_spread(self) -> bool:  # type: ignore[override]
        return self.centre is None

    @staticmethod
    def _first_distance(y: Array) -> tuple[float, float]:
        """Return the lowest y apart from outliers, and how far below it the centre starts."""
        low, quartile = np.quantile(y, 0.02, method="higher"), np.quantile(np.unique(y), 0.25)
        above = y[y > low].min() if (y > low).any() else low + 1
        if low > 0:
            return float(low), float(low)
        # Keep the centre below the ordinary values, or the warp would turn them into outliers.
        centre = 2 * low - max(quartile, above)
        low = y[y >= (low + centre) / 2].min()
        return float(low), float(low - centre)

    def _bind(self, y: Array, table: Parameters) -> Array:
        for name in "centre", "linear_below", "linear_above":
            (NUMBER | NONE).check(f"{name} of Asinh", getattr(self, name))
        width_rule = NONE if self.centre is None else POSITIVE
        width_rule.check("width of Asinh, like centre,", self.width)
        POSITIVE.check("stretch of Asinh", self.stretch)
        if self.centre is not None:
            return np.empty(0, int)
        self._low, self._distance = self._first_distance(y)
        self._pull = self._pulls[self._low > 0]
        self._furthest = np.log1p(self._most_ranges * np.ptp(y) / self._distance)
        return table.add([0.0], spread=1.0)

    def _shape(self, theta: Array) -> tuple[Any, Any]:
        """Return the centre and the width."""
        if self.centre is not None:
            return self.centre, self.width
        log_ratio = np.fmin(np.fmax(self._pull * np.sinh(theta[0]), -30), self._furthest)
        distance = self._distance * np.exp(log_ratio)
        return self._low - distance, distance / self._sharpness

    def _curved(self, y: Array) -> Array:
        """Clip y to the stretch between the two tangents."""
        y = y if self.linear_below is None else np.maximum(y, self.linear_below)
        return y if self.linear_above is None else np.minimum(y, self.linear_above)

    def _shown(self, y: Array) -> tuple[Array, Array | float]:
        return self._curve(np.zeros(1), y)

    def _finish(self, theta: Array, offset: float, factor: float) -> Self:
        self.centre, self.width = map(float, self._shape(theta))
        self.stretch = float(self.stretch * factor)
        return super()._finish(theta, offset, 1.0)

    def _curve(self, theta: Array, y: Array) -> tuple[Array, Array]:
        (centre, width), curved = self._shape(theta), self._curved(y)
        slope = self.stretch / np.hypot(curved - centre, width)
        return self.stretch * np.arcsinh((curved - centre) / width) + slope * (y - curved), slope

    def _invert(self, theta: Array, z: Array) -> Array:
        centre, width = self._shape(theta)
        curved = self._curved(centre + width * np.sinh(np.clip(z / self.stretch, -300, 300)))
        reached, slope = self._curve(theta, curved)
        return curved + (z - reached) / slope

    def _derivatives(self, theta: Array, y: Array) -> tuple[Array, Array]:
        # Each `by_` is a derivative in the log distance, whose own derivative in theta is `rate`.
        (centre, width), curved = self._shape(theta), self._curved(y)
        radius, distance = np.hypot(curved - centre, width), self._low - centre
        slope = self.stretch / radius
        growth = ((curved - centre) / radius * distance + width / radius * width) / radius
        by_slope = -slope * growth
        by_curve, rate = slope * (self._low - curved), self._pull * np.cosh(theta[:1, None])
        return rate * (by_curve + by_slope * (y - curved)), rate * by_slope


@dataclass(repr=False, eq=False)
class BoxCox(Warp):
    """The power transformation ``(y**power - 1) / power``, for positive outputs.

    The power is positive, as the mean would otherwise be infinite; near 0 it is the logarithm.
    The curve is mirrored below zero so that the predictive density integrates to one.

    Parameters
    ----------
    power : float, default=None
        A power to hold. None learns it.

    Attributes
    ----------
    power_ : float
        The power in use.
    """

    power: float | None = None

    _needs_positive = True

    def _bind(self, y: Array, table: Parameters) -> Array:
        if self.power is not None and not self.power > 0:
            raise ValueError(
                f'power of BoxCox must be positive; got {self.power!r}. Use "log" for 0.'
            )
        self._typical = np.exp(np.log(y).mean())
        return table.add([np.log(self.power or 0.5)], spread=2.0, free=self.power is None)

    def _finish(self, theta: Array, offset: float, factor: float) -> Self:
        self.power_ = float(np.exp(theta[0]))
        return super()._finish(theta, offset, factor)

    def _curve(self, theta: Array, y: Array) -> tuple[Array, Array]:
        power, size = np.exp(theta[0]), np.maximum(np.abs(y) / self._typical, TINY)
        raised = size**power
        return (np.sign(y) * raised - 1) / power, raised / size / self._typical

    def _invert(self, theta: Array, z: Array) -> Array:
        power = np.exp(theta[0])
        raised = 1 + power * z
        log_size = np.log(np.maximum(np.abs(raised), TINY)) / power
        return self._typical * np.sign(raised) * np.exp(np.minimum(log_size, 300.0))

    def _derivatives(self, theta: Array, y: Array) -> tuple[Array, Array]:
        (curve, slope), log_size = self._curve(theta, y), np.log(y / self._typical)
        power = np.exp(theta[0])
        return (log_size * (1 + power * curve) - curve)[None], (power * log_size * slope)[None]


@dataclass(repr=False, eq=False)
class Tanh(Warp):
    """The sum of steps ``y + Σ a tanh(b (y - c))`` of Snelson, Rasmussen and Ghahramani (2003).

    It suits outputs of any sign. No step is narrower than the spacing of the measured values, so
    whole-number outputs cannot turn the density into spikes.

    Parameters
    ----------
    n_steps : int, default=3
        The number of steps.
    """

    n_steps: int = 3

    def _bind(self, y: Array, table: Parameters) -> Array:
        integer(1).check("n_steps of Tanh", self.n_steps)
        self._centre, self._scale = y.mean(), y.std() or 1.0
        spacing = np.median(np.diff(np.unique(y))) / self._scale if np.ptp(y) else 1.0
        self._steepest = min(0.5 / spacing, 10.0)
        ones, places = np.ones(self.n_steps), np.linspace(-2, 2, self.n_steps + 2)[1:-1]
        steepness = -np.log(max(self._steepest - 1, 1.0))
        heights = table.add(np.log(0.5) * ones, spread=2.0)
        steepnesses = table.add(steepness * ones, spread=1.0, step=0.3)
        return np.concatenate([heights, steepnesses, table.add(places, spread=2.0, step=0.3)])

    def _steps(self, theta: Array) -> Any:
        """Return a, b and c of each step, for y in standard units."""
        heights, steepness, places = theta.reshape(3, self.n_steps, *theta.shape[1:])
        return zip(np.exp(heights), self._steepest * expit(steepness), places, strict=True)

    def _curve(self, theta: Array, y: Array) -> tuple[Array, Array]:
        curve = standard = (y - self._centre) / self._scale
        slope = np.ones(1)
        for height, steepness, place in self._steps(theta):
            step = np.tanh(steepness * (standard - place))
            curve, slope = curve + height * step, slope + height * steepness * (1 - step * step)
        return curve, slope / self._scale

    def _invert(self, theta: Array, z: Array) -> Array:
        def misfit(y: Array) -> tuple[Array, Array]:
            curve, slope = self._curve(theta, y)
            return curve - z, slope

        # A table of the curve at its mean values saves half of the steps.
        grid = self._centre + self._scale * np.sinh(np.linspace(-6, 6, 400)) / 2
        curve = self._curve(theta.reshape(len(theta), -1).mean(axis=1), grid)[0]
        reach = np.exp(theta[: self.n_steps]).sum(axis=0)
        low, high = (self._centre + self._scale * (z + r) for r in (-reach, reach))
        return solve_increasing(misfit, low, high, np.interp(z, curve, grid))

    def _quick_inverse(self, theta: Array, low: Array, high: Array) -> Callable[[Array], Array]:
        grid = low + (high - low) * np.linspace(0, 1, 4097)
        values = self._invert(theta, grid)
        table = Table.through(grid, values, 1 / self._curve(theta, values)[1])

        def inverse(z: Array) -> Array:
            y = table(z)
            if (beyond := np.isnan(y)).any():
                own = [np.broadcast_to(entry, y.shape)[beyond] for entry in theta]
                y[beyond] = self._invert(np.array(own), np.broadcast_to(z, y.shape)[beyond])
            return y

        return inverse

    def _derivatives(self, theta: Array, y: Array) -> tuple[Array, Array]:
        by_curve, by_slope = np.empty((2, 3, self.n_steps, len(y)))
        for i, (height, steepness, place) in enumerate(self._steps(theta)):
            inner = steepness * ((y - self._centre) / self._scale - place)
            step, room = np.tanh(inner), 1 - steepness / self._steepest
            bump = height * (1 - step * step)
            by_curve[:, i] = height * step, bump * inner * room, -bump * steepness
            bump *= steepness / self._scale
            by_slope[:, i] = bump, bump * (1 - 2 * step * inner) * room, 2 * bump * step * steepness
        return by_curve.reshape(-1, len(y)), by_slope.reshape(-1, len(y))
