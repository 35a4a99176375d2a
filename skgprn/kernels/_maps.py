"""Matérn correlations on maps: geometric anisotropy, and chordal distance on the Earth."""

import functools
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.columns import CONTINUOUS
from skgprn.kernels._binding import Binder, Default
from skgprn.kernels._factors import Distances, Pullback, RadialFactor

EARTH_RADIUS = 6371.0088  # km, the mean radius


def planes(n_columns: int) -> list[tuple[int, int]]:
    """Return the pairs of columns that the angles turn, in order."""
    return list(combinations(range(n_columns), 2))


@dataclass(frozen=True, eq=False)
class RotatedFactor(RadialFactor):
    """Distances between `diag(1 / ℓ) R (x / units)`, where R is a product of Givens rotations.

    `angles` are the positions in `x` of their angles, in radians.
    """

    angles: Array
    units: Array

    @property
    def positions(self) -> Array:
        return np.append(self.lengths, self.angles)

    def _rotation(self, angles: Array) -> Array:
        """Return the matrix whose columns are the principal axes."""
        steps = np.tile(np.eye(len(self.columns), dtype=angles.dtype), (len(angles), 1, 1))
        for step, angle, plane in zip(steps, angles, planes(len(self.columns)), strict=True):
            cos, sin = np.cos(angle), np.sin(angle)
            step[np.ix_(plane, plane)] = [[cos, -sin], [sin, cos]]
        return functools.reduce(np.matmul, steps)

    def _map(self, x: Array, stretch: float = 1.0) -> Array:
        """Return the matrix that takes centred rows to the scaled principal axes."""
        rates = stretch * np.exp(-x[self.lengths])
        return self._rotation(x[self.angles]) * rates / self.units[:, None]

    def _scaled(self, x: Array, X: Array, stretch: float = 1.0) -> Array:
        return self._centred(X) @ self._map(x, stretch)

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        a, b, linear = self._centred(A), self._centred(B), self._map(x, self._stretch)
        distances = Distances(a @ linear, b @ linear)
        value, slope = self._profile(distances)

        def pullback(G: Array, scale: float, grad: Array) -> None:
            np.add.at(grad, self.lengths, scale * distances.contract(G, slope))
            for position in self.angles:
                # The derivative of the map, by a complex step.
                nudged = x + 1e-30j * (np.arange(len(x)) == position)
                turn = self._map(nudged, self._stretch).imag * 1e30
                # 4 u·du = |u + du|² - |u - du|², which are sums that `contract` can form.
                maps = linear + turn, linear - turn
                more, less = (Distances(a @ m, b @ m).contract(G, slope).sum() for m in maps)
                grad[position] -= scale * (more - less) / 4

        return value, pullback

    def inverse_lengths(self, x: Array) -> Array:
        return np.linalg.norm(self._map(x), axis=1)


@dataclass(frozen=True, eq=False)
class SphereFactor(RadialFactor):
    """Distances along the chord, between latitudes and longitudes in degrees.

    The chord keeps every smoothness positive definite, which the great circle does not.
    """

    def _centred(self, X: Array) -> Array:
        latitude, longitude = np.moveaxis(np.radians(X.take(self.columns, -1)), -1, 0)
        ring = np.cos(latitude)
        points = [ring * np.cos(longitude), ring * np.sin(longitude), np.sin(latitude)]
        return EARTH_RADIUS * np.stack(points, axis=-1)

    def inverse_lengths(self, x: Array) -> Array:
        per_degree = np.radians(EARTH_RADIUS) * np.exp(-x[self.lengths[0]])
        return per_degree * np.array([1.0, np.cos(np.radians(self.origin[0]))])


def bind_rotated(kernel: Any, binder: Binder, nu: float, open_nu: bool) -> RotatedFactor:
    """Register the length scales and the angles of a kernel on rotated axes."""
    name, columns = type(kernel).__name__, binder.columns(kernel, CONTINUOUS)
    if len(columns) not in (2, 3):
        raise ValueError(
            f"{name}(rotate=True) needs two or three columns; got {len(columns)}. Name them in "
            "`columns`."
        )
    units = np.ones(len(columns)) if kernel.units is None else np.asarray(kernel.units)
    if units.shape != columns.shape or units.dtype.kind not in "if" or not (units > 0).all():
        raise kernel._invalid("units", f"be {len(columns)} positive numbers")
    typical = np.linalg.norm(binder.spreads(columns) / units)
    default = Default(np.full(len(columns), typical), 2.0, 2.0)
    lengths = binder.value(kernel, "length_scale", default)
    angles, origin = binder.angles(kernel, len(planes(len(columns)))), binder.X[0, columns]
    return RotatedFactor(columns, lengths, origin, nu, open_nu, angles, units)


def bind_sphere(kernel: Any, binder: Binder, nu: float, open_nu: bool) -> SphereFactor:
    """Register the one length scale of a kernel on latitude and longitude."""
    name, columns = type(kernel).__name__, binder.columns(kernel, ("number",))
    degrees = binder.X[:, columns]
    if len(columns) != 2 or (np.abs(degrees) > [90, 360]).any():
        raise ValueError(
            f'{name}(metric="haversine") reads two columns: latitude from -90 to 90, then '
            f"longitude, in degrees. The columns {[binder.schema.names[j] for j in columns]} are "
            "not that; name them in `columns`."
        )
    if np.size(kernel.length_scale) != 1:
        raise ValueError(f'{name}(metric="haversine") has one length_scale, in km.')
    factor = SphereFactor(columns, np.empty(0, int), degrees.mean(axis=0), nu, open_nu)
    points = factor._centred(binder.X)
    typical = np.linalg.norm((points - points[0]).std(axis=0))
    length = binder.value(kernel, "length_scale", Default(np.array([typical]), 2.0, 2.0))
    return replace(factor, lengths=length.repeat(3))
