"""Neal's log-sum-exp of latent GPs."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from skgprn._arrays import TINY, Array
from skgprn._inputs import check_pairing
from skgprn._inputs.data import Data
from skgprn._inputs.rows import series_of
from skgprn._inputs.settings import AUTO, LEVEL, NOT_ZERO, integer, one_of
from skgprn._predictive import events
from skgprn._predictive.baseline import baseline_of
from skgprn._predictive.latent import LatentPredictor
from skgprn._regressors.base import read_levels
from skgprn._regressors.docstrings import estimator_docstring
from skgprn._regressors.fitting import Fits
from skgprn._regressors.latent import ComponentRegressor
from skgprn._search.layout import Layout
from skgprn._seeds import Seed, as_generator
from skgprn._threads import single_threaded_blas
from skgprn.links import Link, LogSumExp

_LASTING = (
    "Even between its events, this window lies at another level than the other rows, and the "
    "baseline has taken up part of that. The data cannot tell such a lasting change from a trend. "
    "To count it as excess, hide the window: set its y to NaN in fit, and give excess the values."
)


@estimator_docstring
class LogSumExpGPRegressor(ComponentRegressor):
    """Peaks and dips on a smooth background, for measurements and counts.

    The function is ``η log Σ exp(F_k(x) / η)``, a soft maximum of independent GPs (Neal 2005). For
    counts it is the log rate, so with η = 1 the expected count is a sum of causes. This is
    :class:`LatentGPRegressor` with that link.

    Parameters
    ----------
    n_components : int, default=2
        The number of GPs. One gives a plain latent GP. A list of `kernels` sets it.
    kernels : kernel or list of kernels, default=None
        One kernel, copied for each component, or one per component. Amplitudes are in the units
        of `y`, or of the log rate. None is a smooth background and events of a learned length. With
        a date column the background is a trend and the calendar, and labels make a panel.
        Kernels of your own give Neal's model exactly, whose events have one sign.
    likelihood : str or Likelihood, default="gaussian"
        The distribution of an observation: "gaussian", "student_t", "poisson",
        "negative_binomial", or an object from :mod:`skgprn.likelihoods`.
    scale : float or "auto", default="auto"
        η, in the units of `y`. A number keeps the events to its sign, so a negative one gives dips.
        "auto" learns it for measurements, is 1 for counts, and gives the default events both signs.
    background : {"steady", "wandering"}, default="steady"
        The default background along a date. A steady one cannot follow an event of any size.
        "wandering" lets its level move, for short events on a drifting level.
    exposure : str or int, default=None
        The column of `X` that multiplies the expected count. It is no input to the kernels.
    inference : {"ep", "mcmc"}, default="ep"
        Expectation propagation, or sampling from where that ends.
    $solver
    $ep_limits
    $chains
    $running

    Attributes
    ----------
    kernels_ : list of kernels
        The components' fitted kernels, the background first. Under sampling, posterior medians.
    scale_ : float
        η. For measurements it has the sign of the events that explain more.
    $components
    $fitted

    Examples
    --------
    >>> from skgprn import LogSumExpGPRegressor
    >>> from skgprn.datasets import make_peaks
    >>> X, y = make_peaks(random_state=0)
    >>> model = LogSumExpGPRegressor().fit(X, y)
    >>> background, events = model.predict_components([[0.0], [-2.0]]).T
    >>> events > background
    array([False,  True])
    """

    _rules = ComponentRegressor._rules | {
        "n_components": integer(1),
        "scale": AUTO | NOT_ZERO,
        "background": one_of("steady", "wandering"),
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        kernels: Any = None,
        likelihood: Any = "gaussian",
        scale: float | str = "auto",
        background: str = "steady",
        exposure: str | int | None = None,
        inference: str = "ep",
        solver: str = "auto",
        max_iter: int = 500,
        tol: float = 0.03,
        n_chains: int = 2,
        n_warmup: int = 120,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.kernels = kernels
        self.likelihood = likelihood
        self.scale = scale
        self.background = background
        self.exposure = exposure
        self.inference = inference
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.n_chains = n_chains
        self.n_warmup = n_warmup
        self.n_draws = n_draws
        self.n_jobs = n_jobs
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state

    def _link(self) -> tuple[Link, int]:
        if not isinstance(self.kernels, list | tuple):
            return LogSumExp(self.scale), self.n_components
        if not self.kernels or self.n_components not in (2, len(self.kernels)):
            raise ValueError(
                f"kernels lists {len(self.kernels)} kernels, but n_components={self.n_components}."
            )
        return LogSumExp(self.scale), len(self.kernels)

    def _describe(self, fits: Fits) -> None:
        super()._describe(fits)
        scale = getattr(self.link_, "scale", self.scale)
        self.scale_ = 1.0 if scale == "auto" else float(scale)

    def sample_expected(self, X: ArrayLike, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draw what would have been observed with no event, jointly over the rows.

        The events stay at their median, which is part of ordinary life, and a default background
        is learned from the rows outside events. Sum the draws over any rows for their total.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            Inputs: training rows or new ones.
        n_samples : int, default=1
            The number of draws.
        random_state : int, RandomState, Generator or None, default=None
            None gives fresh draws at each call.

        Returns
        -------
        ndarray of shape (n_rows, n_samples)
            The draws, with their noise.
        """
        inputs, rng = self._encode(X), as_generator(random_state)
        integer(1).check("n_samples", n_samples)
        with single_threaded_blas():
            return events.sample_expected(self._groups[0][1], inputs, n_samples, rng).T

    def excess(
        self,
        X: ArrayLike,
        y: ArrayLike,
        quantiles: ArrayLike = (0.05, 0.5, 0.95),
        *,
        y_err: ArrayLike | None = None,
        censored: ArrayLike | None = None,
    ) -> Array:
        """Estimate the sum of y over these rows, less what would have been seen with no event.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows of the window: training rows or new ones, of one series or several.
        y : array-like of shape (n_samples,)
            Their observed values. Rows with NaN are left out.
        quantiles : array-like of shape (n_quantiles,), default=(0.05, 0.5, 0.95)
            Levels strictly between 0 and 1.
        y_err : float or array-like of shape (n_samples,), default=None
            As in `fit`.
        censored : array-like of shape (n_samples,), default=None
            As in `fit`. Such a row counts by what the model expects beyond its bound.

        Returns
        -------
        ndarray of shape (n_quantiles,)
            The quantiles of the excess, which is negative for a deficit.

        Warns
        -----
        UserWarning
            If the baseline may have taken up a lasting change in this window as a trend.
        """
        self._check_fitted()
        check_pairing(X, y=y)
        if not np.size(y) or np.isnan(self._like_y(y, None, "y")).all():
            raise ValueError("The window is empty: y has no measured value. Check its dates.")
        rows, predictor = self._read(X, y, y_err, censored).of_outputs([0]), self._groups[0][1]
        with single_threaded_blas():
            found = events.excess_quantiles(
                predictor, rows, np.zeros(1, int), read_levels(quantiles)
            )
            if isinstance(predictor, LatentPredictor) and baseline_of(predictor).rests_on(rows.X):
                warnings.warn(_LASTING, stacklevel=2)
        return found[:, 0]

    def exceedance(self, X: ArrayLike, y: ArrayLike, *, y_err: ArrayLike | None = None) -> Array:
        """Return the probability of a value at least as large as y, had there been no event.

        One under 0.01 is the usual alarm. See :doc:`/alarms`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            The rows to watch. Those that `fit` has seen raise fewer alarms than new ones.
        y : array-like of shape (n_samples,)
            Their observed values.
        y_err : float or array-like of shape (n_samples,), default=None
            As in `fit`.

        Returns
        -------
        ndarray of shape (n_samples,)
            The probabilities, and NaN where y is NaN.
        """
        data, predictor = self._read(X, y, y_err), self._groups[0][1]
        rows, out = data.of_outputs([0]), np.full(len(data.X), np.nan)
        with single_threaded_blas():
            if isinstance(predictor, LatentPredictor):
                out[rows.rows] = baseline_of(predictor).exceedance(rows.X, rows.y, rows.y_err)
            else:
                mean, deviation = predictor.moments(rows.X, True)
                spread = np.hypot(deviation, rows.y_err).clip(TINY)
                out[rows.rows] = np.where(mean == rows.y, 1.0, ndtr((mean - rows.y) / spread))[:, 0]
        return out

    def _read(self, X: Any, y: Any, y_err: Any, censored: Any = None) -> Data:
        inputs = self._encode(X)
        check_pairing(X, y=y, y_err=y_err, censored=censored)
        values = self._like_y(y, len(inputs), "y")
        self._check_outputs(values)
        return Data.read(self._schema, inputs, values, self._output_names, y_err, censored)

    def event_columns(self) -> list[int]:
        """Return the columns that place an event.

        Returns
        -------
        list of int
            The position in `X` of the time, then those of the labels that tell the series apart.
        """
        self._check_fitted()
        predictor = self._groups[0][1]
        # A constant output keeps no rows, so every column counts as varying.
        X = np.outer([0.0, 1.0], np.ones(self._schema.width))
        X = predictor.model.X if isinstance(predictor, LatentPredictor) else X
        layout = Layout(self._schema, X, self._exposure)
        if layout.time is None:
            raise ValueError(
                "Events are listed along one column that orders them: a date, or the only numeric "
                f"column. X has {self._schema.names}. Use excess for the rows of a region."
            )
        return [layout.time, *layout.labels]

    def find_events(self, level: float = 0.9) -> dict[Any, Array]:
        """List the events in the training data, the largest in size first.

        An event is a run of rows that the model raises or lowers, and whose excess has an interval
        clear of zero. The data must be a series or a panel. Censored rows count as in `excess`.

        Parameters
        ----------
        level : float, default=0.9
            The probability of the intervals. A higher one lists fewer events.

        Returns
        -------
        dict of ndarray
            Columns for ``pandas.DataFrame``: the series' labels; ``start``, ``peak`` and ``end``,
            which are times of rows; and the median ``excess``, negative for a deficit, with its
            interval, ``low`` and ``high``.
        """
        LEVEL.check("level", level)
        (time, *labels), predictor, schema = self.event_columns(), self._groups[0][1], self._schema
        X, found = np.empty((0, schema.width)), events.NONE
        if isinstance(predictor, LatentPredictor):
            X, outputs = predictor.model.X, predictor.model.outputs
            if np.isnan(outputs.y).all():
                raise ValueError(
                    "This model was stored without its y. Fit it again to list events."
                )
            data = Data(schema, X, outputs.y, outputs.y_err, [], censored=outputs.censored)
            with single_threaded_blas():
                found = events.find_events(predictor, data, time, series_of(X, labels), level)
        table = {
            key: schema.decode(time, X[getattr(found, key), time]) for key in found._fields[:3]
        }
        table |= dict(zip(("excess", "low", "high"), found.excess, strict=True))
        names = {j: f"{name}_label" if (name := schema.names[j]) in table else name for j in labels}
        return {name: schema.decode(j, X[found.start, j]) for j, name in names.items()} | table
