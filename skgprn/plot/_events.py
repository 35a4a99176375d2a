"""Displays of events against what was expected, one small plot for each series."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn._inputs.columns import as_columns, read_table
from skgprn._inputs.settings import LEVEL
from skgprn._inputs.targets import read_for
from skgprn.plot._drawing import GUIDE, Display, band, curve, label, legend, observations
from skgprn.plot._reading import final_step, input_columns, output_names

_MAX_SERIES = 64  # more plots would be too small to read
_N_DRAWS = 400  # they place the ends of a 90% band to a tenth of a standard deviation
_N_LABELLED = 3  # events in a plot whose totals are written out
_LINE_HEIGHT = 0.09  # of such a total, as a share of the plot
_HEADROOM = 0.13  # that each adds above the data, as a share of its range


class _Series(NamedTuple):
    """One series' measured rows in time order, with draws (n, count) of y without events."""

    key: tuple[Any, ...]
    x: Array
    y: Array
    expected: Array


def _read(estimator: Any, X: Any, y: Any, level: float) -> tuple[Any, list[_Series], dict]:
    """Return the model, its series, and the fields of a `_SeriesDisplay` other than the bands."""
    LEVEL.check("level", level)
    model, inputs = final_step(estimator, "sample_expected", X)
    time, *labels = model.event_columns()
    (x,), (feature_name,) = input_columns(inputs, time)
    values = read_for(model, X, y)[:, 0]
    columns = as_columns(read_table(inputs, "X"))
    rows_of: dict[tuple[Any, ...], list[int]] = {}
    for row in np.argsort(x, kind="stable"):
        if not np.isnan(values[row]):
            rows_of.setdefault(tuple(columns[j].values[row] for j in labels), []).append(row)
    if not 0 < len(rows_of) <= _MAX_SERIES:
        raise ValueError(
            f"This display shows 1 to {_MAX_SERIES} series with a measured value; got "
            f"{len(rows_of)}. Pass the rows of those to show."
        )
    draws = model.sample_expected(inputs, _N_DRAWS, random_state=0)
    series = [_Series(key, x[rows], values[rows], draws[rows]) for key, rows in rows_of.items()]
    series.sort(key=lambda own: str(own.key))
    names = [", ".join(map(str, own.key)) for own in series]
    axes = {"feature_name": feature_name, "output_name": output_names(model)[0]}
    return model, series, {"names": names, "x": [own.x for own in series], **axes}


def _summarise(draws: Array, level: float) -> Array:
    """Return the lower end, the mean and the upper end of each row's draws."""
    low, high = np.quantile(draws, [0.5 - level / 2, 0.5 + level / 2], axis=1)
    return np.array([low, draws.mean(axis=1), high])


@dataclass(kw_only=True, eq=False, repr=False)
class _SeriesDisplay(Display):
    """One plot for each series, with a mean and a band."""

    names: list[str]
    x: list[Array]
    bands: list[Array]
    feature_name: str
    output_name: str

    def _draw_bands(self, ax: Any, y_name: str) -> None:
        several = len(self.x) > 1
        self.axes_ = self._panels(ax, len(self.x), height=1.9 if several else 2.8)
        self.lines_ = []
        for own, name, x, bands in zip(self.axes_, self.names, self.x, self.bands, strict=True):
            low, mean, high = bands
            self.lines_.append(curve(own, x, mean, color="C0", lw=1))
            band(own, x, "C0", low, high, 0.3)
            own.set_title(name, loc="right", fontsize="medium", parse_math=False)
            label(own, "" if several else self.feature_name, y_name)


def _colour(excess: float) -> str:
    return "C3" if excess > 0 else "C2"


def _write_total(ax: Any, x: Array, start: Any, end: Any, totals: list[float], top: float) -> None:
    """Write an event's excess and its interval, running towards the middle of the plot."""
    digits = ",.0f" if abs(totals[0]) >= 10 else ".2g"  # at least two figures
    excess, low, high = (format(total, digits) for total in totals)
    place, side = (end, "right") if start - x[0] > x[-1] - end else (start, "left")
    text = ax.text(place, top, f"{excess} ({low} to {high})", transform=ax.get_xaxis_transform())
    text.set(ha=side, va="top", color=_colour(totals[0]), fontsize="x-small")


@dataclass(kw_only=True, eq=False, repr=False)
class EventDisplay(_SeriesDisplay):
    """The observed values, the band expected without events, and the events with their totals.

    An excess is shaded red, and a deficit green. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    observed : list of ndarray
        Each series' values.
    events : list of list of tuple
        Each series' events as (start, end, excess, low, high), the largest in size first.
    names : list of str
        The series' labels.
    x : list of ndarray
        Each series' times, in order.
    bands : list of ndarray of shape (3, n_rows)
        The lower end, the mean and the upper end of what was expected.
    feature_name, output_name : str
        The axes' labels.

    Attributes
    ----------
    axes_ : ndarray of matplotlib Axes
        One for each series.
    figure_ : matplotlib Figure
        Their figure.
    lines_ : list of matplotlib Line2D
        The expected means.
    """

    observed: list[Array]
    events: list[list[tuple]]

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: ArrayLike, y: ArrayLike, *, level: float = 0.9, ax: Any = None
    ) -> Self:
        """Find the events and draw them.

        Parameters
        ----------
        estimator : fitted estimator
            A `LogSumExpGPRegressor`, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to show, of at most 64 series.
        y : array-like of shape (n_samples,)
            Their observed values.
        level : float, default=0.9
            The probability of the band and of the totals' intervals.
        ax : matplotlib Axes or array of them, default=None
            One for each series. None makes a figure.

        Returns
        -------
        EventDisplay
            The display, drawn.
        """
        model, series, fields = _read(estimator, X, y, level)
        *labels, start, _, end, excess, low, high = model.find_events(level).values()
        if start.dtype == object:  # zoned times, which the axis shows in UTC
            start, end = (input_columns(times[:, None], 0)[0][0] for times in (start, end))
        events = [
            [
                (max(start[i], own.x[0]), min(end[i], own.x[-1]), excess[i], low[i], high[i])
                for i in np.flatnonzero((start <= own.x[-1]) & (end >= own.x[0]))
                if tuple(column[i] for column in labels) == own.key
            ]
            for own in series
        ]
        bands = [_summarise(own.expected, level) for own in series]
        observed = [own.y for own in series]
        return cls(bands=bands, observed=observed, events=events, **fields).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes or array of them, default=None
            One for each series. None makes a figure.

        Returns
        -------
        EventDisplay
            This display.
        """
        self._draw_bands(ax, self.output_name)
        for own, x, y, events in zip(self.axes_, self.x, self.observed, self.events, strict=True):
            points = observations(own, x, y)
            bottom, top = own.get_ylim()
            own.set_ylim(bottom, top + _HEADROOM * min(len(events), _N_LABELLED) * (top - bottom))
            for rank, (start, end, *totals) in enumerate(events):
                own.axvspan(start, end, color=_colour(totals[0]), alpha=0.18, lw=0.5, zorder=0)
                if rank < _N_LABELLED:
                    _write_total(own, x, start, end, totals, 0.98 - _LINE_HEIGHT * rank)
            if own is self.axes_[0]:
                legend(own, [points, self.lines_[0]], ["observed", "expected"])
        return self


class ExcessDisplay(_SeriesDisplay):
    """The cumulative excess of the observed values over those expected without events.

    Make one with :meth:`from_estimator`.

    Parameters
    ----------
    names : list of str
        The series' labels.
    x : list of ndarray
        Each series' times, in order.
    bands : list of ndarray of shape (3, n_rows)
        The lower end, the mean and the upper end of the excess up to each row.
    feature_name, output_name : str
        The axes' labels.

    Attributes
    ----------
    axes_ : ndarray of matplotlib Axes
        One for each series.
    figure_ : matplotlib Figure
        Their figure.
    lines_ : list of matplotlib Line2D
        The means.
    """

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: ArrayLike, y: ArrayLike, *, level: float = 0.9, ax: Any = None
    ) -> Self:
        """Sum the excess from each series' first row in `X`, and draw it.

        Parameters
        ----------
        estimator : fitted estimator
            A `LogSumExpGPRegressor`, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to sum, of at most 64 series. They may lie beyond those of `fit`.
        y : array-like of shape (n_samples,)
            Their observed values.
        level : float, default=0.9
            The probability of the band.
        ax : matplotlib Axes or array of them, default=None
            One for each series. None makes a figure.

        Returns
        -------
        ExcessDisplay
            The display, drawn.
        """
        _, series, fields = _read(estimator, X, y, level)
        totals = [(own.y[:, None] - own.expected).cumsum(axis=0) for own in series]
        return cls(bands=[_summarise(draws, level) for draws in totals], **fields).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes or array of them, default=None
            One for each series. None makes a figure.

        Returns
        -------
        ExcessDisplay
            This display.
        """
        self._draw_bands(ax, f"excess {self.output_name}")
        for own in self.axes_:
            own.axhline(0, **GUIDE)
        return self
