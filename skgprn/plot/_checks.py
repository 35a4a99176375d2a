"""Checks of a fit: whether its intervals hold, and whether its chains mixed."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn._inputs.columns import as_list
from skgprn._inputs.targets import read_for
from skgprn.plot._drawing import GUIDE, Display, label, legend
from skgprn.plot._reading import central_intervals, final_step, select_outputs

_LEVELS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(kw_only=True, eq=False, repr=False)
class CalibrationDisplay(Display):
    """The share of values inside each central interval, against the interval's probability.

    A calibrated model follows the diagonal, and one below it is too sure. Both ends of an
    interval count as inside, so small counts lie above it. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    levels : ndarray of shape (n_levels,)
        The probabilities of the intervals.
    coverage : ndarray of shape (n_outputs, n_levels)
        The share of each output's measured values inside them.
    names : list of str
        The legend's entry for each output.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure.
    ax_ : matplotlib Axes
        The axes.
    lines_ : list of matplotlib Line2D
        One per output.
    """

    levels: Array
    coverage: Array
    names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: ArrayLike,
        y: ArrayLike,
        *,
        outputs: Any = None,
        levels: ArrayLike = _LEVELS,
        given: ArrayLike | None = None,
        name: str | None = None,
        ax: Any = None,
        **line_style: Any,
    ) -> Self:
        """Measure the coverage and draw it. Use data that the model was not fitted to.

        Parameters
        ----------
        estimator : fitted estimator
            A regressor of this package, or a pipeline or search that ends in one.
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Outputs, with NaN where one was not measured. One with no value is left out.
        outputs : str, int or list, default=None
            Names or positions of the outputs to draw; None means all.
        levels : array-like, default=(0.05, 0.1, 0.2, ..., 0.9, 0.95, 0.99)
            The probabilities of the central intervals.
        given : array-like of the shape of y, default=None
            For `GPRNRegressor`: outputs to condition on. These cells are not scored.
        name : str, default=None
            The model's name in the legend, to tell several apart on the same axes.
        ax : matplotlib Axes, default=None
            None makes a figure.
        **line_style : dict
            Passed to :meth:`plot`.

        Returns
        -------
        CalibrationDisplay
            The display, drawn.
        """
        model, inputs = final_step(estimator, "predict_quantiles", X)
        chosen, names = select_outputs(model, outputs)
        intervals = central_intervals(model, inputs, levels, chosen, given=given)
        values = read_for(model, X, y)[:, chosen, None]
        if given is not None:
            values[~np.isnan(read_for(model, X, given)[:, chosen])] = np.nan
        inside = ((intervals["lower"] <= values) & (values <= intervals["upper"])).sum(axis=0)
        totals = (~np.isnan(values)).sum(axis=0)
        scored = np.flatnonzero(totals)
        if not len(scored):
            raise ValueError("y has no measured value to check: every cell is NaN or given.")
        names = [names[j] for j in scored]
        if name is not None:
            names = [name] if len(names) == 1 else [f"{name}: {output}" for output in names]
        coverage = inside[scored] / totals[scored]
        display = cls(levels=intervals["levels"], coverage=coverage, names=names)
        return display.plot(ax, **line_style)

    def plot(self, ax: Any = None, **line_style: Any) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes, default=None
            None makes a figure.
        **line_style : dict
            Passed to matplotlib's ``plot``.

        Returns
        -------
        CalibrationDisplay
            This display.
        """
        (self.ax_,) = self._panels(ax, 1, height=3.3, width=4.5)
        self.ax_.plot([0, 1], [0, 1], **GUIDE)
        style = {"marker": ".", "gid": "coverage"} | line_style
        self.lines_ = [
            self.ax_.plot(self.levels, shares, **{"label": name} | style)[0]
            for shares, name in zip(self.coverage, self.names, strict=True)
        ]
        label(self.ax_, "probability of the interval", "share of values inside")
        # The legend keeps the models that were drawn on these axes before.
        handles = [line for line in self.ax_.lines if line.get_gid() == "coverage"]
        legend(self.ax_, handles, [handle.get_label() for handle in handles])
        return self


@dataclass(kw_only=True, eq=False, repr=False)
class TraceDisplay(Display):
    """The draws of a sampled model, in one panel per value and one line per chain.

    Chains that have mixed overlap and show no drift. Make one with :meth:`from_estimator`.

    Parameters
    ----------
    traces : dict of ndarray of shape (n_chains, n_draws)
        The draws of each value, by name.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure.
    axes_ : ndarray of matplotlib Axes
        One per value.
    lines_ : list of list of matplotlib Line2D
        For each value, one per chain.
    """

    traces: dict[str, Array]

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, names: Any = None, ax: Any = None, **line_style: Any
    ) -> Self:
        """Draw the chains.

        Parameters
        ----------
        estimator : fitted estimator
            A regressor that was fitted by sampling, or a pipeline or search that ends in one.
        names : str or list of str, default=None
            Keys of ``draws_``; None means all. Each entry of an array gets its own panel.
        ax : matplotlib Axes or list of Axes, default=None
            One per value. None makes a figure.
        **line_style : dict
            Passed to :meth:`plot`.

        Returns
        -------
        TraceDisplay
            The display, drawn.
        """
        draws = getattr(final_step(estimator, "predict_quantiles")[0], "draws_", None)
        if not draws:
            raise ValueError('This model has no draws. Fit it with inference="mcmc".')
        traces = {}
        for name in draws if names is None else as_list(names):
            if name not in draws:
                raise ValueError(f"There are no draws of {name!r}. Choose from {list(draws)}.")
            for index in np.ndindex(draws[name].shape[2:]):
                traces[f"{name}{list(index) or ''}"] = draws[name][:, :, *index]
        return cls(traces=traces).plot(ax, **line_style)

    def plot(self, ax: Any = None, **line_style: Any) -> Self:
        """Draw the stored values.

        Parameters
        ----------
        ax : matplotlib Axes or list of Axes, default=None
            One per value. None makes a figure.
        **line_style : dict
            Passed to matplotlib's ``plot``.

        Returns
        -------
        TraceDisplay
            This display.
        """
        self.axes_ = self._panels(ax, len(self.traces), height=1.3)
        self.lines_ = []
        for panel, (name, chains) in zip(self.axes_, self.traces.items(), strict=True):
            panel.set_title(name, loc="left", fontsize="medium", parse_math=False)
            panel.set_xlabel("draw")
            lines = panel.plot(chains.T, lw=0.6, alpha=0.8)
            for line in lines:
                line.set(**line_style)
            self.lines_.append(lines)
        return self
