"""Compress long-tailed columns by asinh, as their few extreme rows would have no neighbours."""

from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array, thinned

_LONG = 6.0  # widths from the median, which no Gaussian column reaches
_SKEWED = 4.0  # widths from the median, if the other end lies a third as far at most
_STRAY = 100.0  # widths, which hardly a log-normal column reaches, but a code such as -9999 does


class Tails(NamedTuple):
    """A factor's columns `places` become `stretch · asinh((x - centre) / width)`."""

    places: Array
    centres: Array
    widths: Array
    stretches: Array

    @classmethod
    def of(cls, values: Array, places: Array, centres: Array, widths: Array) -> "Tails":
        """Return the compression of these columns that keeps their standard deviations."""
        spreads = bulk_spreads((values[:, places] - centres) / widths) * widths
        plain = cls(places, centres, widths, np.ones(len(places)))
        return plain._replace(stretches=spreads / plain.compress(values).std(axis=0))

    def by_column(self, columns: Array) -> dict[int, tuple[float, ...]]:
        """Return the `tails` argument of a kernel that reads these columns."""
        shapes = map(tuple, np.transpose(self[1:]).tolist())
        return dict(zip(columns[self.places].tolist(), shapes, strict=True))

    def applied(self, values: Array) -> Array:
        """Return all the columns, with those in `places` compressed."""
        values = values.copy()
        values[..., self.places] = self.compress(values)
        return values

    def compress(self, values: Array) -> Array:
        return self.stretches * np.arcsinh((values[..., self.places] - self.centres) / self.widths)


def _centres_and_widths(values: Array) -> tuple[Array, Array]:
    """Return the medians, and widths that are near the standard deviations of Gaussian columns."""
    low, centres, high = np.percentile(thinned(values, 10_000), [15, 50, 85], axis=0)
    return centres, (high - low) / 2


def bulk_spreads(values: Array) -> Array:
    """Return the columns' standard deviations, without values that stray far from the rest."""
    centres, widths = _centres_and_widths(values)
    offsets = values - centres
    return offsets.std(axis=0, where=(np.abs(offsets) <= _STRAY * widths) | (widths == 0))


def long_tails(values: Array, amounts: Array | bool = False) -> Tails | None:
    """Return the compression of the columns with long tails.

    A column has long tails if its extremes lie many widths from its median. The asinh is centred
    there, or on the short end of a skewed column, for which it is then nearly a logarithm.
    Columns that are `amounts` count as skewed to the right, however short their tails.
    """
    centres, widths = _centres_and_widths(values)
    for j in np.flatnonzero(widths == 0):  # mostly one value, such as zero: take the others' size
        offsets = np.abs(values[:, j] - centres[j])
        widths[j] = np.quantile(offsets[offsets > 0], 0.25) if offsets.any() else 0.0
    ends = np.percentile(values, [1, 99], axis=0, method="nearest")
    reach = np.array([centres - values.min(axis=0), values.max(axis=0) - centres])
    short = reach.argmin(axis=0), np.arange(len(centres))
    skewed = reach.max(axis=0) > np.maximum(_SKEWED * widths, 3 * np.abs(ends - centres)[short])
    is_long = skewed | (reach.max(axis=0) > _LONG * widths)
    places = np.flatnonzero((widths > 0) & (is_long | amounts))
    skewed &= np.abs(ends - centres).max(axis=0) > 2 * np.abs(ends - centres)[short]
    centres = np.where(is_long, np.where(skewed, ends[short], centres), ends[0])
    return Tails.of(values, places, centres[places], widths[places]) if len(places) else None
