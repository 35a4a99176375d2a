"""The public kernels."""

from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.columns import CONTINUOUS, LABELS
from skgprn.kernels._base import ColumnKernel, Kernel, Role, kernel_class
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
from skgprn.kernels._terms import Term


@kernel_class
class _Scaled(ColumnKernel):
    """A kernel with a length scale for each of its columns."""

    length_scale: Any = None

    def _geometry(self, binder: Binder) -> tuple[Array, Array, Array]:
        """Register the length scales of a distance; return the fields that each `Factor` has."""
        columns = binder.columns(self, CONTINUOUS)
        default = binder.default_lengths(columns)
        lengths = binder.value(self, "length_scale", default, binder.dated(columns))
        return columns, lengths, binder.X[:, columns].mean(axis=0)


@kernel_class
class _Radial(_Scaled):
    """A Matérn kernel of any smoothness: along the columns, on rotated axes or on the Earth."""

    _: KW_ONLY
    rotate: bool = False
    angles: Any = None
    units: Any = None
    metric: str = "euclidean"

    def _radial(self, binder: Binder, nu: float, open_nu: bool = False) -> Factor:
        name = type(self).__name__
        if self.metric not in ("euclidean", "haversine") or self.rotate not in (False, True):
            raise ValueError(
                f'{name} takes rotate=True or False, and metric="euclidean" or "haversine"; got '
                f"{self.rotate!r} and {self.metric!r}."
            )
        if self.rotate and self.metric == "haversine":
            raise ValueError(f'{name} cannot rotate under metric="haversine". Project the map.')
        if self.rotate:
            return bind_rotated(self, binder, nu, open_nu)
        if self.angles is not None or self.units is not None:
            raise ValueError(f"angles and units of {name} need rotate=True.")
        if self.metric == "haversine":
            return bind_sphere(self, binder, nu, open_nu)
        return MaternFactor(*self._geometry(binder), nu, open_nu)


@kernel_class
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


@kernel_class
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


@kernel_class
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

    _: KW_ONLY
    nu: float | None = 1.5
    tails: Any = None

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        nu = 2.5 if self.nu is None else self.nu
        if nu not in SMOOTHNESSES:
            raise self._invalid("nu", "be 0.5, 1.5, 2.5, inf or None")
        factor = self._radial(binder, float(nu), open_nu=self.nu is None)
        tails = binder.tails(self, factor.columns)
        if not tails:
            return (factor,)
        if not isinstance(factor, MaternFactor):
            raise ValueError('Matern cannot have tails with rotate=True or metric="haversine".')
        return (replace(factor, tails=tails, open_tails=self.tails == "auto"),)


@kernel_class
class RationalQuadratic(_Scaled):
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

    _: KW_ONLY
    alpha: Any = None

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        alpha = binder.value(self, "alpha", Default(np.ones(1), 1.5))
        return (RationalFactor(*self._geometry(binder), alpha),)


@kernel_class
class Periodic(_Scaled):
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

    _: KW_ONLY
    period: Any = None

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, CONTINUOUS)
        origin, spreads = binder.X[:, columns].mean(axis=0), binder.spreads(columns)
        lengths = binder.value(self, "length_scale", Default(1.0 * (spreads > 0), 0.7))
        typical, schema = spreads, binder.schema
        if self.period is None and binder.measured is not None:
            rows, y = binder.measured
            typical = np.array([strongest_period(schema.wall_times(rows, j), y) for j in columns])
        periods = binder.value(self, "period", Default(typical, 1.0), binder.dated(columns))
        # Over many cycles the evidence is sharp in the period, and a long step leaves its peak.
        cycles = spreads * np.exp(-binder.table.start[periods])
        binder.table.step[periods] = 0.05 / np.maximum(cycles, 0.2)
        clocks = tuple((i, clock) for i, j in enumerate(columns) if (clock := schema.clocks.get(j)))
        learns = bool(binder.table.free[periods].any())
        return (PeriodicFactor(columns, lengths, origin, periods, clocks, learns),)


@kernel_class
class Linear(_Scaled):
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

    _: KW_ONLY
    origin: Any = None
    tails: Any = None
    relations: Any = None

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        columns = binder.columns(self, CONTINUOUS)
        default = Default(binder.spreads(columns) * np.sqrt(len(columns)), 1.0)
        # One length scale alone would only repeat the amplitude.
        shared = self.length_scale is not None and np.size(self.length_scale) == 1
        alone = shared or len(columns) == 1
        lengths = binder.value(self, "length_scale", default, binder.dated(columns), held=alone)
        tails, values = binder.tails(self, columns), binder.X[:, columns]
        # The fitted kernel is a copy of this private one, and shows what was read from the data.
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


@kernel_class
class Categorical(_Scaled):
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

    length_scale: Any = 0

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        has_labels = self.columns is None and bool(binder.schema.levels)
        columns = binder.columns(self, LABELS if has_labels else LABELS + CONTINUOUS)
        typical = 3.0 * len(columns) * (binder.spreads(columns) > 0)
        lengths = binder.value(self, "length_scale", Default(typical, 2.0))
        return (CategoryFactor(columns, lengths, np.zeros(len(columns))),)


@kernel_class
class Spectrum(ColumnKernel):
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

    k: int = 3

    def _sequences(self) -> list[tuple[Any, int]]:
        if not isinstance(self.k, int | np.integer) or self.k < 1:
            raise self._invalid("k", "be a positive integer")
        return [(self.columns, self.k)]

    def _factors(self, binder: Binder) -> tuple[Factor, ...]:
        sources = binder.columns(self, LABELS)
        counts = np.concatenate([binder.schema.kmers[j, self.k][0] for j in sources])
        length = binder.table.add(0.5 * np.log(len(sources)), free=False)
        return (LinearFactor(counts, np.full(len(counts), length), np.zeros(len(counts))),)


@kernel_class
class Constant(Kernel):
    """Constant kernel, ``amplitude²``: an unknown offset.

    Parameters
    ----------
    $amplitude
    $fixed
    """

    amplitude: Any = None
    _: KW_ONLY
    fixed: Any = ()


@kernel_class
class White(Kernel):
    """Independent noise on each observation.

    It takes the place of the noise that an estimator would add itself, so it is how to start,
    hold or set a prior on that noise.

    Parameters
    ----------
    $amplitude
    $fixed
    """

    amplitude: Any = None
    _: KW_ONLY
    fixed: Any = ()

    def _bind(self, binder: Binder, role: Role) -> list[Term]:
        return [Term((self._bind_amplitude(binder, role, share=0.3, spread=2.0),), white=True)]


def with_noise(kernel: Kernel) -> Kernel:
    """Return the kernel, plus a White term if it has none."""
    return kernel if kernel._has(White) else kernel + White()


def check_signal(kernel: Kernel, name: str) -> Kernel:
    """Return the kernel, or refuse it if it is only noise."""
    if kernel._is_only(White):
        raise ValueError(f"{name} needs a term other than White; Constant() is the simplest.")
    return kernel
