"""The latent functions: log-sum-exp components, and a network's nodes and weights."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn.likelihoods import NegativeBinomial, Poisson
from skgprn.links import LogSumExp
from skgprn.plot._drawing import GUIDE, Display, band, curve, label, legend, observations
from skgprn.plot._reading import (
    final_step,
    horizontal_axis,
    observed_points,
    output_names,
    select_outputs,
)


def _curves_with_bands(
    ax: Any, x: Array, mean: Array, std: Array, n_std: float, counts: bool = False
) -> list[Any]:
    """Draw each column; its position sets its colour, so that colours agree between panels."""
    lines = []
    for k, (centre, reach) in enumerate(zip(mean.T, n_std * std.T, strict=True)):
        lines.append(curve(ax, x, centre, color=f"C{k}"))
        floor = np.where(counts & (centre >= 0), 0.0, -np.inf)
        band(ax, x, f"C{k}", np.maximum(centre - reach, floor), centre + reach)
    return lines


def _predicts_counts(model: Any) -> bool:
    """Say whether the components are expected counts, which add up to the prediction."""
    add_up = isinstance(model.link_, LogSumExp) or len(model.kernels_) == 1
    return add_up and isinstance(model.likelihood_, Poisson | NegativeBinomial)


@dataclass(kw_only=True, eq=False, repr=False)
class ComponentDisplay(Display):
    """The components of a log-sum-exp model along one input, with the prediction that they make.

    For counts they are expected counts that add up to the prediction. For measurements they are
    latent functions, of which it is a soft maximum. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    x : ndarray of shape (n_points,)
        Positions on the horizontal axis: numbers or dates.
    mean, std : ndarray of shape (n_points, n_components)
        The components' posterior means and standard deviations.
    prediction : ndarray of shape (n_points,)
        The predictive mean.
    feature_name, output_name : str
        The names of the axes.
    counts : bool, default=False
        Whether the components are counts, whose bands stop at zero except in a dip.
    observed : tuple of ndarray, default=None
        Positions and values of the points to draw.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure.
    ax_ : matplotlib Axes
        The axes.
    lines_ : list of matplotlib Line2D
        The components, the steadiest first.
    prediction_line_ : matplotlib Line2D
        The predictive mean.
    """

    x: Array
    mean: Array
    std: Array
    prediction: Array
    feature_name: str
    output_name: str
    counts: bool = False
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
        n_std: float = 1.0,
        ax: Any = None,
    ) -> Self:
        """Predict the components and draw them.

        Parameters
        ----------
        estimator : fitted estimator
            A `LogSumExpGPRegressor`, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        y : array-like of shape (n_samples,), default=None
            Values to draw as points.
        grid : array-like or data frame of shape (n_points, n_features), default=None
            The rows to predict, if not `X`.
        feature : str or int, default=None
            The column for the horizontal axis. It may be left out if `X` has only one.
        n_std : float, default=1.0
            The half-width of the bands, in standard deviations.
        ax : matplotlib Axes, default=None
            None makes a figure.

        Returns
        -------
        ComponentDisplay
            The display, drawn.
        """
        rows = X if grid is None else grid
        model, inputs = final_step(estimator, "predict_components", rows)
        fields = horizontal_axis(rows, feature)
        fields["mean"], fields["std"] = model.predict_components(inputs, return_std=True)
        fields["prediction"] = model.predict(inputs)
        fields["observed"] = observed_points(model, X, y, feature, 0)
        display = cls(output_name=output_names(model)[0], counts=_predicts_counts(model), **fields)
        return display.plot(ax, n_std=n_std)

    def plot(self, ax: Any = None, *, n_std: float = 1.0) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            None makes a figure.
        n_std : float, default=1.0
            The half-width of the bands, in standard deviations.

        Returns
        -------
        ComponentDisplay
            This display.
        """
        (self.ax_,) = self._panels(ax, 1, height=2.8)
        self.lines_ = _curves_with_bands(self.ax_, self.x, self.mean, self.std, n_std, self.counts)
        self.prediction_line_ = curve(self.ax_, self.x, self.prediction, color="black", lw=0.8)
        handles = [*self.lines_, self.prediction_line_]
        names = [*(f"component {k}" for k in range(len(self.lines_))), "prediction"]
        if self.observed is not None:
            handles.append(observations(self.ax_, *self.observed))
            names.append("measured")
        label(self.ax_, self.feature_name, self.output_name)
        legend(self.ax_, handles, names)
        return self


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkDisplay(Display):
    """A network's nodes along one input, and below them each output's weights on those nodes.

    A node and its weights share a colour. Their signs can be flipped together without changing
    the model. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    x : ndarray of shape (n_points,)
        Positions on the horizontal axis: numbers or dates.
    nodes, node_std : ndarray of shape (n_points, n_nodes)
        The nodes' posterior means and standard deviations.
    weights, weight_std : ndarray of shape (n_points, n_outputs, n_nodes)
        The same for the weights.
    relevance : ndarray of shape (n_nodes,)
        Each node's share of the signal.
    feature_name : str
        The name of the horizontal axis.
    output_names : list of str
        The names of the outputs.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure.
    axes_ : ndarray of matplotlib Axes
        That of the nodes, then one per output.
    node_lines_ : list of matplotlib Line2D
        One per node.
    weight_lines_ : list of list of matplotlib Line2D
        For each output, one per node.
    """

    x: Array
    nodes: Array
    node_std: Array
    weights: Array
    weight_std: Array
    relevance: Array
    feature_name: str
    output_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: ArrayLike,
        *,
        feature: str | int | None = None,
        outputs: Any = None,
        n_std: float = 1.0,
        ax: Any = None,
    ) -> Self:
        """Predict the nodes and weights and draw them.

        Parameters
        ----------
        estimator : fitted estimator
            A `GPRNRegressor`, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_points, n_features)
            The rows to predict.
        feature : str or int, default=None
            The column for the horizontal axis. It may be left out if `X` has only one.
        outputs : str, int or list, default=None
            Names or positions of the outputs whose weights to draw; None means all.
        n_std : float, default=1.0
            The half-width of the bands, in standard deviations.
        ax : list of matplotlib Axes, default=None
            One for the nodes and one per output. None makes a figure.

        Returns
        -------
        NetworkDisplay
            The display, drawn.
        """
        model, inputs = final_step(estimator, "predict_nodes", X)
        fields = horizontal_axis(X, feature)
        chosen, names = select_outputs(model, outputs)
        fields["nodes"], fields["node_std"] = model.predict_nodes(inputs, return_std=True)
        shape = (2, len(fields["x"]), model.n_outputs_, model.n_nodes_)
        weights = np.reshape(model.predict_weights(inputs, return_std=True), shape)
        fields["weights"], fields["weight_std"] = weights[:, :, chosen]
        display = cls(relevance=model.node_relevance_, output_names=names, **fields)
        return display.plot(ax, n_std=n_std)

    def plot(self, ax: Any = None, *, n_std: float = 1.0) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : list of matplotlib Axes, default=None
            One for the nodes and one per output. None makes a figure.
        n_std : float, default=1.0
            The half-width of the bands, in standard deviations.

        Returns
        -------
        NetworkDisplay
            This display.
        """
        self.axes_ = self._panels(ax, 1 + len(self.output_names), height=1.7)
        top = self.axes_[0]
        self.node_lines_ = _curves_with_bands(top, self.x, self.nodes, self.node_std, n_std)
        label(top, self.feature_name, "nodes")
        shares = [f"node {k}: {share:.0%} of signal" for k, share in enumerate(self.relevance)]
        legend(top, self.node_lines_, shares)
        self.weight_lines_ = []
        for j, (panel, name) in enumerate(zip(self.axes_[1:], self.output_names, strict=True)):
            mean, std = self.weights[:, j], self.weight_std[:, j]
            self.weight_lines_.append(_curves_with_bands(panel, self.x, mean, std, n_std))
            panel.axhline(0, **GUIDE)
            label(panel, self.feature_name, f"weights of {name}")
        return self
