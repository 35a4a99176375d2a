"""The public kernels."""

from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._docstrings import documented
from skgprn._inputs.columns import locate
from skgprn._runtime import Array
from skgprn.kernels._base import Kernel, Role
from skgprn.kernels._binding import Binder, Default
from skgprn.kernels._bound import SMOOTHNESSES
from skgprn.kernels._factors import (
    CategoryFactor,
    Factor,
    LinearFactor,
    MaternFactor,
    PeriodicFactor,
    RationalFactor,
)
from skgprn.kernels._maps import bind_rotated, bind_sphere
from skgprn.kernels._period import strongest_period
from skgprn.kernels._tails import Tails
from skgprn.kernels._terms import Term

_CONTINUOUS = ("number", "date")
_LABELS = ("category", "text")

_documented = documented(
    amplitude="""amplitude : float, LogNormal or None, default=None
        The standard deviation, in the units of y. None is chosen from the data; a number is a
        starting value.""",
    length_scale="""length_scale : float, duration, LogNormal, list or None, default=None
        The distance over which the function changes, in the units of the columns. None and a
        prior give each column its own; one number is shared by all.""",
    columns="""columns : str, int, list or None, default=None
        Names or positions of the columns to read; None means all that this kernel can read.""",
    fixed="""fixed : str or list of str, default=()
        Names of the values not to learn.""",
    geometry="""rotate : bool, default=False
        On two or three columns, let the grain run at an angle to them. The length scales then lie
        along the turned axes.
    angles : float, list or None, default=None
        Starts for the angles of `rotate`, in degrees from the first column towards the second.
        Three columns have two more: from the first, and from the second, towards the third.
    units : list or None, default=None
        Under `rotate`, divide each column by this first. Columns in unlike units need it.
    metric : {"euclidean", "haversine"}, default="euclidean"
        "haversine" reads latitude and longitude, in this order and in degrees. There is then one
        length scale, in km, and distances are chords through the Earth.""",
)


def _read_tails(kernel: Any, binder: Binder, columns: Array) -> Tails | None:
    if kernel.tails == "auto":
        return None if binder.direct else binder.long_tails(columns)
    if not kernel.tails:
        return None
    try:
        positions = (locate(name, binder.schema.names, "column") for name in kernel.tails)
        places = list(map(list(columns).index, positions))
        centres, widths, stretches = np.array(list(kernel.tails.values()), float).T
        if (widths > 0).all() and (stretches > 0).all():
            return Tails(np.array(places), centres, widths, stretches)
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(
        f'tails of {type(kernel).__name__} must be None, "auto", or map columns that it reads to '
        f"a centre, a positive width and a positive stretch; got {kernel.tails!r}."
    )


class _Stationary(Kernel):
    def __init__(
        self,
        length_scale: Any = None,
        *,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
    ) -> None:
        self.length_scale = length_scale
        self.amplitude = amplitude
        self.columns = columns
        self.fixed = fixed

    def _geometry(self, binder: Binder) -> tuple[Array, Array, Array]:
        columns = binder.columns(self, _CONTINUOUS)
        lengths = binder.value(
            self, "length_scale", binder.default_lengths(columns), binder.dated(columns)
        )
        return columns, lengths, binder.X[:, columns].mean(axis=0)


class _Radial(_Stationary):
    """A Matérn kernel of any smoothness, on a plane that may be turned or on the Earth."""

    def __init__(
        self,
        length_scale: Any = None,
        *,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
        rotate: bool = False,
        angles: Any = None,
        units: Any = None,
        metric: str = "euclidean",
    ) -> None:
        super().__init__(length_scale, amplitude=amplitude, columns=columns, fixed=fixed)
        self.rotate = rotate
        self.angles = angles
        self.units = units
        self.metric = metric

    def _radial(self, binder: Binder, nu: float, open_nu: bool = False) -> Factor:
        name = type(self).__name__
        if self.metric not in ("euclidean", "haversine") or self.rotate not in (False, True):
            raise ValueError(
                f'{name} takes rotate=True or False, and metric="euclidean" or "haversine"; got '
                f"{self.rotate!r} and {self.metric!r}."
            )
        if self.rotate and self.metric == "haversine":
            raise ValueError(f'{name} cannot rotate under metric="haversine". Project the map.')
        if not self.rotate and not (self.angles is None and self.units is None):
            raise ValueError(f"angles and units of {name} need rotate=True.")
        if self.metric == "haversine":
            return bind_sphere(self, binder, nu, open_nu)
        if self.rotate:
            return bind_rotated(self, binder, nu, open_nu)
        return MaternFactor(*self._geometry(binder), nu, open_nu)


@_documented
class RBF(_Radial):
    """Squared exponential kernel, ``amplitude² exp(-r² / 2)``: very smooth functions.

    Here and in the other kernels r is the distance in length scales.

    Parameters
    ----------
    $length_scale
    $amplitude
    $columns
    $fixed
    $geometry

    Examples
    --------
    >>> from skgprn.kernels import RBF
    >>> RBF(2.0, amplitude=3.0)([[0.0], [2.0]]).round(2)
    array([[9.  , 5.46],
           [5.46, 9.  ]])
    """

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        return (self._radial(binder, np.inf),)


@_documented
class OrnsteinUhlenbeck(_Radial):
    """Exponential kernel, ``amplitude² exp(-r)``: rough functions, like a random walk.

    Parameters
    ----------
    $length_scale
    $amplitude
    $columns
    $fixed
    $geometry
    """

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        return (self._radial(binder, 0.5),)


@_documented
class Matern(_Radial):
    """Matérn kernel: functions of a chosen smoothness.

    Parameters
    ----------
    $length_scale
    nu : 0.5, 1.5, 2.5, inf or None, default=1.5
        The smoothness, from Ornstein-Uhlenbeck (0.5) to RBF (inf). None is chosen by the
        evidence.
    $amplitude
    $columns
    $fixed
    tails : "auto", dict or None, default=None
        Maps columns to ``(centre, width, stretch)``. Distances along them are taken between the
        values of ``stretch * asinh((x - centre) / width)``. "auto" does so for the columns with
        long tails, unless the evidence speaks against it.
    $geometry
    """

    def __init__(
        self,
        length_scale: Any = None,
        *,
        nu: float | None = 1.5,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
        tails: Any = None,
        rotate: bool = False,
        angles: Any = None,
        units: Any = None,
        metric: str = "euclidean",
    ) -> None:
        super().__init__(
            length_scale, amplitude=amplitude, columns=columns, fixed=fixed,
            rotate=rotate, angles=angles, units=units, metric=metric,
        )  # fmt: skip
        self.nu = nu
        self.tails = tails

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        nu = 2.5 if self.nu is None else self.nu
        if nu not in SMOOTHNESSES:
            raise ValueError(f"nu of Matern must be 0.5, 1.5, 2.5, inf or None; got {nu!r}.")
        factor = self._radial(binder, float(nu), self.nu is None)
        tails = _read_tails(self, binder, factor.columns)
        if isinstance(factor, MaternFactor):
            return (replace(factor, tails=tails, open_tails=self.tails == "auto"),)
        if tails:
            raise ValueError('Matern cannot have tails with rotate=True or metric="haversine".')
        return (factor,)


@_documented
class RationalQuadratic(_Stationary):
    """Rational quadratic kernel, ``amplitude² (1 + r² / (2 alpha))^-alpha``: many scales at once.

    Parameters
    ----------
    $length_scale
    alpha : float, LogNormal or None, default=None
        The smaller, the wider the mix of length scales.
    $amplitude
    $columns
    $fixed
    """

    def __init__(
        self,
        length_scale: Any = None,
        *,
        alpha: Any = None,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
    ) -> None:
        super().__init__(length_scale, amplitude=amplitude, columns=columns, fixed=fixed)
        self.alpha = alpha

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        alpha = binder.value(self, "alpha", Default(np.ones(1), 1.5))
        return (RationalFactor(*self._geometry(binder), alpha),)


@_documented
class Periodic(_Stationary):
    """Periodic kernel, ``amplitude² exp(-2 sin²(π d / period) / length_scale²)``.

    On several columns it is the product of one such kernel per column. On times with a zone, d is
    read from that zone's clock; convert them to UTC for a cycle that ignores summer time.

    Parameters
    ----------
    length_scale : float, LogNormal, list or None, default=None
        The smoothness within one cycle, with no unit: from about 2 upwards the cycle is a sine.
    period : float, duration, LogNormal, list or None, default=None
        The length of a cycle. None starts at the highest peak of the periodogram.
    $amplitude
    $columns
    $fixed
    """

    def __init__(
        self,
        length_scale: Any = None,
        *,
        period: Any = None,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
    ) -> None:
        super().__init__(length_scale, amplitude=amplitude, columns=columns, fixed=fixed)
        self.period = period

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, _CONTINUOUS)
        inputs, spreads = binder.X[:, columns], binder.spreads(columns)
        lengths = binder.value(self, "length_scale", Default(1.0 * (spreads > 0), 0.7))
        typical = spreads
        if self.period is None and binder.measured is not None:
            rows, y = binder.measured
            typical = np.array(
                [strongest_period(binder.schema.wall_times(rows, j), y) for j in columns]
            )
        periods = binder.value(self, "period", Default(typical, 1.0), binder.dated(columns))
        # Over many cycles the evidence is sharp in the period, and a long step leaves its peak.
        cycles = spreads * np.exp(-binder.table.start[periods])
        binder.table.step[periods] = 0.05 / np.maximum(cycles, 0.2)
        clocks = tuple((i, c) for i, j in enumerate(columns) if (c := binder.schema.clocks.get(j)))
        learns = bool(binder.table.free[periods].any())
        return (PeriodicFactor(columns, lengths, inputs.mean(axis=0), periods, clocks, learns),)


@_documented
class Linear(_Stationary):
    """Linear kernel, ``amplitude² Σ (x - origin)(x' - origin) / length_scale²``: straight lines.

    Parameters
    ----------
    $length_scale
    origin : float, list or None, default=None
        Where the lines pass through zero. None is the columns' mean in a fit, and 0 in a call.
    $amplitude
    $columns
    $fixed
    tails : "auto", dict or None, default=None
        As for :class:`Matern`: the lines are straight in the compressed columns, as is `origin`.
    relations : array of shape (2, n_relations, n_columns), default=None
        Limits on how far a row may break the relations between collinear columns. Its scores are
        ``(x - origin) @ relations[0].T``, and what they have beyond ±1, times ``relations[1]``,
        is split off x and gets slopes of its own.
    """

    def __init__(
        self,
        length_scale: Any = None,
        *,
        origin: Any = None,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
        tails: Any = None,
        relations: Any = None,
    ) -> None:
        super().__init__(length_scale, amplitude=amplitude, columns=columns, fixed=fixed)
        self.origin = origin
        self.tails = tails
        self.relations = relations

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, _CONTINUOUS)
        typical = binder.spreads(columns) * np.sqrt(len(columns))
        # One length scale alone would only repeat the amplitude.
        alone = len(columns) == 1 or (
            self.length_scale is not None and np.size(self.length_scale) == 1
        )
        lengths = binder.value(
            self, "length_scale", Default(typical, 1.0), binder.dated(columns), held=alone
        )
        tails, values = _read_tails(self, binder, columns), binder.X[:, columns]
        self.tails = tails and tails.by_column(columns)
        if self.origin is None and not binder.direct:
            self.origin = (tails.applied(values) if tails else values).mean(axis=0).tolist()
        origin = np.zeros(len(columns)) + (0.0 if self.origin is None else self.origin)
        if self.relations is None:
            return (LinearFactor(columns, lengths, origin, tails),)
        if (relations := np.array(self.relations, float)).shape[::2] != (2, len(columns)):
            raise ValueError(
                f"relations of Linear must have the shape (2, n_relations, {len(columns)}); "
                f"got {relations.shape}."
            )
        return (LinearFactor(np.tile(columns, 2), np.tile(lengths, 2), origin, tails, relations),)


@_documented
class Categorical(_Stationary):
    """Kernel on labels: ``amplitude²`` for rows of the same category, else 0.

    Parameters
    ----------
    length_scale : float, LogNormal, list or None, default=0
        With a positive value, different labels correlate by ``exp(-1 / length_scale)``. None
        learns that for each column.
    $amplitude
    columns : str, int, list or None, default=None
        The columns to read, which may be numeric codes; None means the text and category columns.
    $fixed
    """

    def __init__(
        self,
        length_scale: Any = 0,
        *,
        amplitude: Any = None,
        columns: Any = None,
        fixed: Any = (),
    ) -> None:
        super().__init__(length_scale, amplitude=amplitude, columns=columns, fixed=fixed)

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        has_labels = self.columns is None and bool(binder.schema.levels)
        columns = binder.columns(self, _LABELS if has_labels else _LABELS + _CONTINUOUS)
        typical = 3.0 * len(columns) * (binder.spreads(columns) > 0)
        lengths = binder.value(self, "length_scale", Default(typical, 2.0))
        return (CategoryFactor(columns, lengths, np.zeros(len(columns))),)


@_documented
class Spectrum(Kernel):
    """Kernel on sequences such as DNA: the cosine of their k-mer counts, times ``amplitude²``.

    Parameters
    ----------
    k : int, default=3
        The length of the substrings that are counted.
    $amplitude
    $columns
    $fixed

    Examples
    --------
    >>> from skgprn.kernels import Spectrum
    >>> Spectrum(k=2)([["ACGT"], ["ACGA"]]).round(2)
    array([[1.  , 0.67],
           [0.67, 1.  ]])
    """

    def __init__(
        self, k: int = 3, *, amplitude: Any = None, columns: Any = None, fixed: Any = ()
    ) -> None:
        self.k = k
        self.amplitude = amplitude
        self.columns = columns
        self.fixed = fixed

    def _sequences(self) -> list[tuple[Any, int]]:
        if not isinstance(self.k, int | np.integer) or self.k < 1:
            raise ValueError(f"k of Spectrum must be a positive integer; got {self.k!r}.")
        return [(self.columns, self.k)]

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        sources = binder.columns(self, _LABELS)
        counts = np.concatenate([binder.schema.kmers[j, self.k][0] for j in sources])
        length = binder.table.add(0.5 * np.log(len(sources)), free=False)
        return (LinearFactor(counts, np.full(len(counts), length), np.zeros(len(counts))),)


@_documented
class Constant(Kernel):
    """Constant kernel, ``amplitude²``: an unknown offset.

    Parameters
    ----------
    $amplitude
    $fixed
    """

    def __init__(self, amplitude: Any = None, *, fixed: Any = ()) -> None:
        self.amplitude = amplitude
        self.fixed = fixed


@_documented
class White(Kernel):
    """Independent noise on each observation.

    It takes the place of the noise that an estimator would add itself, so it is how to start,
    hold or set a prior on that noise.

    Parameters
    ----------
    $amplitude
    $fixed
    """

    def __init__(self, amplitude: Any = None, *, fixed: Any = ()) -> None:
        self.amplitude = amplitude
        self.fixed = fixed

    def _bind(self, binder: Binder, role: Role) -> list[Term]:
        return [Term((self._bind_amplitude(binder, role, 0.3, 2.0),), white=True)]


def with_noise(kernel: Kernel) -> Kernel:
    return kernel if kernel._has(White) else kernel + White()


def check_signal(kernel: Kernel, name: str) -> Kernel:
    if kernel._is_only(White):
        raise ValueError(f"{name} needs a term other than White; Constant() is the simplest.")
    return kernel
