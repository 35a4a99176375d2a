"""Predictions with their bands."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn.plot._drawing import Display, band, curve, label, legend, observations
from skgprn.plot._reading import (
    central_intervals,
    final_step,
    horizontal_axis,
    observed_points,
    select_outputs,
)


@dataclass(kw_only=True, eq=False, repr=False)
class PredictionDisplay(Display):
    """The predictive mean and central intervals along one input, in one panel per output.

    The bands are quantiles of the predictive distribution, so they are skewed under a warp and
    whole numbers for counts. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    x : ndarray of shape (n_points,)
        Positions on the horizontal axis: numbers or dates.
    mean : ndarray of shape (n_points, n_outputs)
        The predictive means.
    lower, upper : ndarray of shape (n_points, n_outputs, n_levels)
        The ends of the intervals.
    levels : ndarray of shape (n_levels,)
        The probability of each interval.
    feature_name : str
        The name of the horizontal axis.
    output_names : list of str
        The names of the vertical axes.
    observed : tuple of ndarray, default=None
        Positions (n_samples,) and values (n_samples, n_outputs) of the points to draw.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure.
    axes_ : ndarray of matplotlib Axes
        One per output.
    lines_ : list of matplotlib Line2D
        The means.
    bands_ : list of list of matplotlib PolyCollection
        For each output, one band per level.
    points_ : list of matplotlib PathCollection
        The observations; empty without any.

    Examples
    --------
    >>> from skgprn import GPRegressor
    >>> from skgprn.datasets import make_gprn
    >>> from skgprn.plot import PredictionDisplay
    >>> X, Y = make_gprn(50, n_outputs=2, random_state=0)
    >>> display = PredictionDisplay.from_estimator(GPRegressor().fit(X, Y), X, Y)
    >>> [ax.get_ylabel() for ax in display.axes_]
    ['y0', 'y1']
    """

    x: Array
    mean: Array
    lower: Array
    upper: Array
    levels: Array
    feature_name: str
    output_names: list[str]
    observed: tuple[Array, Array] | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: ArrayLike,
        y: ArrayLike | None = None,
        *,
        grid: ArrayLike | None = None,
        feature: str | int | None = None,
        outputs: Any = None,
        levels: ArrayLike = (0.5, 0.9),
        noise: bool = True,
        given: ArrayLike | None = None,
        ax: Any = None,
        **line_style: Any,
    ) -> Self:
        """Predict and draw.

        Parameters
        ----------
        estimator : fitted estimator
            A regressor of this package, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs), default=None
            Values to draw as points, with NaN where one was not measured.
        grid : array-like or data frame of shape (n_points, n_features), default=None
            The rows to predict, if not `X`. Hold the other columns fixed for a smooth curve.
        feature : str or int, default=None
            The column for the horizontal axis. It may be left out if `X` has only one.
        outputs : str, int or list, default=None
            Names or positions of the outputs to draw; None means all.
        levels : float or array-like, default=(0.5, 0.9)
            The probabilities of the central intervals.
        noise : bool, default=True
            Describe a new observation. False describes the noise-free function.
        given : array-like of shape (n_points, n_outputs), default=None
            For `GPRNRegressor`: outputs already measured at the rows to predict.
        ax : matplotlib Axes or list of Axes, default=None
            One per output. None makes a figure.
        **line_style : dict
            Passed to :meth:`plot`.

        Returns
        -------
        PredictionDisplay
            The display, drawn.
        """
        rows = X if grid is None else grid
        model, inputs = final_step(estimator, "predict_quantiles", rows)
        axis = horizontal_axis(rows, feature)
        chosen, names = select_outputs(model, outputs)
        intervals = central_intervals(model, inputs, levels, chosen, noise=noise, given=given)
        mean = model.predict(inputs, noise=noise, given=given)
        mean = mean.reshape(-1, model.n_outputs_)[:, chosen]
        observed = observed_points(model, X, y, feature, chosen)
        display = cls(mean=mean, output_names=names, observed=observed, **axis, **intervals)
        return display.plot(ax, **line_style)

    def plot(self, ax: Any = None, **line_style: Any) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes or list of Axes, default=None
            One per output. None makes a figure.
        **line_style : dict
            Passed to matplotlib's ``plot`` for the means. The bands take their colour.

        Returns
        -------
        PredictionDisplay
            This display.
        """
        self.axes_ = self._panels(ax, len(self.output_names))
        self.lines_, self.bands_, self.points_ = [], [], []
        shades = 0.18 + 0.2 * (np.max(self.levels) - self.levels)  # opacities: the wider, the paler
        for j, (panel, name) in enumerate(zip(self.axes_, self.output_names, strict=True)):
            line = curve(panel, self.x, self.mean[:, j], **line_style)
            self.lines_.append(line)
            intervals = zip(self.lower[:, j].T, self.upper[:, j].T, shades, strict=True)
            self.bands_.append([band(panel, self.x, line.get_color(), *each) for each in intervals])
            if self.observed is not None:
                self.points_.append(observations(panel, self.observed[0], self.observed[1][:, j]))
            label(panel, self.feature_name, name)
        names = ["mean", *(f"{100 * level:g}% interval" for level in self.levels)]
        names += ["measured"] * bool(self.points_)
        legend(self.axes_[0], [self.lines_[0], *self.bands_[0], *self.points_[:1]], names)
        return self
