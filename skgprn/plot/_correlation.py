"""How two outputs vary together, along one input or over a map."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn.plot._drawing import GUIDE, Display, curve, label, shorten_dates
from skgprn.plot._reading import final_step, input_columns, select_outputs


@dataclass(kw_only=True, eq=False, repr=False)
class CorrelationDisplay(Display):
    """The correlation or covariance of two outputs: a line along one input, or a map over two.

    A map is a filled image where the rows form a full grid, and coloured points elsewhere. Make
    one with :meth:`from_estimator`.

    Parameters
    ----------
    coordinates : list of ndarray of shape (n_points,)
        The rows' positions on one or two axes.
    values : ndarray of shape (n_points,)
        The correlations or covariances.
    feature_names : list of str
        The names of the axes.
    name : str
        What the values are.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure.
    ax_ : matplotlib Axes
        The axes.
    artist_ : matplotlib Line2D, QuadMesh or PathCollection
        The line, the image or the points.
    colorbar_ : matplotlib Colorbar or None
        The scale of a map.
    """

    coordinates: list[Array]
    values: Array
    feature_names: list[str]
    name: str

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: ArrayLike,
        *,
        outputs: Any = (0, 1),
        features: Any = None,
        part: str = "predictive",
        covariance: bool = False,
        ax: Any = None,
        **style: Any,
    ) -> Self:
        """Predict the correlation and draw it.

        Parameters
        ----------
        estimator : fitted estimator
            A `GPRNRegressor`, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_points, n_features)
            The rows to predict.
        outputs : pair of str or int, default=(0, 1)
            Names or positions of the two outputs.
        features : str, int or list, default=None
            One column for a line, or two for a map. None means all the columns of `X`.
        part : {"predictive", "signal", "noise"}, default="predictive"
            As in :meth:`skgprn.GPRNRegressor.output_covariance`.
        covariance : bool, default=False
            Draw the covariance instead.
        ax : matplotlib Axes, default=None
            None makes a figure.
        **style : dict
            Passed to :meth:`plot`.

        Returns
        -------
        CorrelationDisplay
            The display, drawn.
        """
        quantity = "covariance" if covariance else "correlation"
        model, inputs = final_step(estimator, f"output_{quantity}", X)
        coordinates, axis_names = input_columns(X, features, most=2)
        pair, names = select_outputs(model, outputs)
        if len(pair) != 2:
            raise ValueError(f"outputs must name two outputs; got {outputs!r}.")
        matrices = getattr(model, f"output_{quantity}")(inputs, part)
        values = matrices.reshape(-1, model.n_outputs_, model.n_outputs_)[:, pair[0], pair[1]]
        name = f"{part} {quantity}\nof {names[0]} and {names[1]}"
        display = cls(coordinates=coordinates, values=values, feature_names=axis_names, name=name)
        return display.plot(ax, **style)

    def plot(self, ax: Any = None, **style: Any) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            None makes a figure.
        **style : dict
            Passed to matplotlib's ``plot`` for a line, and to ``pcolormesh`` or ``scatter`` for
            a map.

        Returns
        -------
        CorrelationDisplay
            This display.
        """
        is_map = len(self.coordinates) == 2
        (self.ax_,) = self._panels(ax, 1, height=4.0 if is_map else 2.2)
        self.colorbar_ = None
        if is_map:
            self.artist_ = self._draw_map(style)
            self.colorbar_ = self.figure_.colorbar(self.artist_, ax=self.ax_)
            self.colorbar_.set_label(self.name, parse_math=False)
            label(self.ax_, *self.feature_names)
        else:
            self.artist_ = curve(self.ax_, self.coordinates[0], self.values, **style)
            # With zero in view, rounding error in a constant value is not blown up to a trend.
            self.ax_.axhline(0, **GUIDE)
            label(self.ax_, self.feature_names[0], self.name)
        return self

    def _draw_map(self, style: dict[str, Any]) -> Any:
        if self.values.min() < 0 < self.values.max() and "norm" not in style:
            reach = np.abs(self.values).max()
            style = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach} | style
        (xs, column), (ys, row) = (np.unique(c, return_inverse=True) for c in self.coordinates)
        cells = row * len(xs) + column
        if len(xs) * len(ys) == len(cells) == len(np.unique(cells)):
            image = self.values[np.argsort(cells)].reshape(len(ys), len(xs))
            artist = self.ax_.pcolormesh(xs, ys, image, **style)
        else:
            artist = self.ax_.scatter(*self.coordinates, c=self.values, **style)
        shorten_dates(self.ax_.xaxis, xs)
        shorten_dates(self.ax_.yaxis, ys)
        return artist
