"""The matplotlib work that the displays share."""

import math
from typing import Any

import numpy as np

from skgprn._arrays import Array

GUIDE = {"color": "0.7", "lw": 0.8, "zorder": 0}  # a line to compare with, behind the data
_ROWS_PER_COLUMN = 5  # more panels would not fit on a screen
_MARGIN = 1.2  # inches of height for the legend and the labels


class Display:
    """Base class of the displays, whose fields are the values that they draw."""

    def _panels(self, ax: Any, count: int, *, height: float = 2.2, width: float = 7.0) -> Array:
        """Return `count` axes: the user's, or those of a new figure. Sizes are in inches."""
        try:
            import matplotlib.pyplot as plt
        except ImportError as error:
            raise ImportError('skgprn.plot needs matplotlib: pip install "skgprn[plot]"') from error
        if ax is None:
            n_columns = math.ceil(count / _ROWS_PER_COLUMN)
            n_rows = math.ceil(count / n_columns)
            size = (width * (1 + n_columns) / 2, _MARGIN + height * n_rows)
            figure = plt.figure(figsize=size, layout="constrained")
            ax = [figure.add_subplot(n_rows, n_columns, i + 1) for i in range(count)]
        axes = np.ravel(ax)
        if len(axes) != count:
            raise ValueError(f"This display needs {count} axes, but ax has {len(axes)}.")
        self.figure_ = axes[0].figure
        return axes


def label(ax: Any, x_name: str, y_name: str) -> None:
    """Name the axes. Names come from the user's data, so `$` must not start mathematics."""
    ax.set_xlabel(x_name, parse_math=False)
    ax.set_ylabel(y_name, parse_math=False)


def legend(ax: Any, handles: list[Any], names: list[str]) -> None:
    """Put a legend above the axes, where it hides no data."""
    place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
    look = {"frameon": False, "fontsize": "small", "columnspacing": 1.2, "handlelength": 1.2}
    box = ax.legend(handles, [""] * len(names), ncols=4, **place, **look)
    # Set afterwards, since some versions of matplotlib drop labels that start with "_".
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)


def shorten_dates(axis: Any, values: Array) -> None:
    if values.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        axis.set_major_formatter(ConciseDateFormatter(axis.get_major_locator()))


def curve(ax: Any, x: Array, values: Array, **style: Any) -> Any:
    """Draw a line from left to right, whatever the order of the rows."""
    order = np.argsort(x, kind="stable")
    (line,) = ax.plot(x[order], values[order], **style)
    shorten_dates(ax.xaxis, x)
    return line


def band(ax: Any, x: Array, color: Any, lower: Array, upper: Array, alpha: float = 0.2) -> Any:
    order = np.argsort(x, kind="stable")
    return ax.fill_between(x[order], lower[order], upper[order], color=color, alpha=alpha, lw=0)


def observations(ax: Any, x: Array, values: Array) -> Any:
    """Draw the measured values, smaller the more there are."""
    seen = ~np.isnan(values)
    size = np.clip(2000 / max(seen.sum(), 1), 2, 12)  # square points: a fixed amount of ink
    return ax.scatter(x[seen], values[seen], s=size, color="0.25", lw=0, zorder=1.5)
