"""Scorers that value uncertainty, skip unmeasured cells, and reach through pipelines and searches.

Pass one as ``scoring=``, or call it as ``scorer(estimator, X, y, sample_weight=None)``. Higher is
better. NaN in `y` means not measured, and the columns of a frame are matched to the outputs of
`fit` by name.
"""

from functools import cache
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.metadata_routing import MetadataRequest

from skgprn._arrays import Array
from skgprn._cell_scores import cell_weights, measured_r2
from skgprn._inputs.settings import LEVEL
from skgprn._inputs.targets import check_pairing, read_for
from skgprn._pipelines import final_step

__all__ = [
    "interval_coverage",
    "log_density_scorer",
    "neg_crps_scorer",
    "neg_mae_scorer",
    "r2_scorer",
]

_N_CRPS_LEVELS = 48  # Gauss-Legendre nodes, which give a Gaussian's CRPS to about 0.1%
_legendre = cache(np.polynomial.legendre.leggauss)


def _scorer(function: Any) -> Any:
    """Make a scoring function receive `sample_weight`, with metadata routing on or off."""

    def get_metadata_routing() -> MetadataRequest:
        request = MetadataRequest(owner=function.__name__)
        for name in list(signature(function).parameters)[3:]:  # those after estimator, X and y
            request.score.add_request(param=name, alias=True)
        return request

    function.get_metadata_routing = get_metadata_routing
    # With routing off, a weighted search over several scores asks each of them this.
    function._accept_sample_weight = lambda: True
    return function


@_scorer
def log_density_scorer(
    estimator: Any,
    X: Any,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    censored: ArrayLike | None = None,
) -> float:
    """Score by the mean joint log density (or mass) of each row's measured cells.

    Parameters
    ----------
    estimator : fitted estimator
        One with ``log_density``, or a pipeline or search that ends in one.
    X : array-like or data frame of shape (n_samples, n_features)
        The inputs.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs)
        The targets. Rows with no measured cell are left out.
    sample_weight : array-like of shape (n_samples,), default=None
        The weight of each row.
    censored : array-like of the shape of y, default=None
        -1 or 1 where the true value lies below or above y. With metadata routing on, a search
        passes it here as it does to ``fit``.

    Returns
    -------
    float
        In nats per row; higher is better.

    Examples
    --------
    >>> from sklearn.model_selection import cross_val_score
    >>> from skgprn import GPRegressor
    >>> from skgprn.datasets import make_gprn
    >>> from skgprn.metrics import log_density_scorer
    >>> X, Y = make_gprn(60, random_state=0)
    >>> cross_val_score(GPRegressor(), X, Y, scoring=log_density_scorer, cv=3).shape
    (3,)
    """
    Y, weights = _weighted_cells(estimator, X, y, sample_weight)
    weights = weights.max(axis=1)
    rows = weights > 0
    sides = {} if censored is None else {"censored": censored}
    values = Y if np.ndim(y) > 1 else Y[:, 0]
    densities = _call_final_step(estimator, "log_density", X, values, **sides)
    return float(np.average(densities[rows], weights=weights[rows]))


@_scorer
def neg_crps_scorer(
    estimator: Any, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Score by minus the continuous ranked probability score, averaged over outputs.

    The CRPS is twice the pinball loss integrated over all quantile levels, here by quadrature.
    It is in the units of `y`, and outliers sway it less than they do the log density.

    Parameters
    ----------
    estimator : fitted estimator
        One with ``predict_quantiles``, or a pipeline or search that ends in one.
    X, y, sample_weight
        As for :func:`log_density_scorer`.

    Returns
    -------
    float
        At most 0; higher is better.

    Examples
    --------
    >>> from skgprn import GPRegressor
    >>> from skgprn.datasets import make_peaks
    >>> from skgprn.metrics import neg_crps_scorer
    >>> X, y = make_peaks(random_state=0)
    >>> round(neg_crps_scorer(GPRegressor().fit(X[::2], y[::2]), X[1::2], y[1::2]), 1)
    -0.1
    """
    Y, weights = _weighted_cells(estimator, X, y, sample_weight)
    nodes, node_weights = _legendre(_N_CRPS_LEVELS)
    levels = (nodes + 1) / 2
    quantiles = _call_final_step(estimator, "predict_quantiles", X, levels)
    errors = Y[..., None] - quantiles.reshape(*Y.shape, len(levels))
    # The pinball loss is level · e - min(e, 0). The weights sum to 2, which doubles it.
    crps = np.einsum("npl,l->np", errors, levels * node_weights)
    crps -= np.einsum("npl,l->np", np.minimum(errors, 0, out=errors), node_weights)
    return -_mean_loss(crps, weights)


@_scorer
def neg_mae_scorer(
    estimator: Any, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Score by minus the mean absolute error of ``predict``, averaged over outputs.

    Parameters
    ----------
    estimator : fitted estimator
        Any regressor.
    X, y, sample_weight
        As for :func:`log_density_scorer`.

    Returns
    -------
    float
        At most 0; higher is better.

    Examples
    --------
    >>> from sklearn.dummy import DummyRegressor
    >>> from skgprn.metrics import neg_mae_scorer
    >>> model = DummyRegressor().fit([[0], [1]], [1, 3])
    >>> neg_mae_scorer(model, [[0], [1], [2]], [1, float("nan"), 4])
    -1.5
    """
    Y, weights = _weighted_cells(estimator, X, y, sample_weight)
    return -_mean_loss(np.abs(Y - np.reshape(estimator.predict(X), Y.shape)), weights)


@_scorer
def r2_scorer(
    estimator: Any, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Score by R², averaged over the outputs that have at least two measured cells.

    Parameters
    ----------
    estimator : fitted estimator
        Any regressor.
    X, y, sample_weight
        As for :func:`log_density_scorer`.

    Returns
    -------
    float
        At most 1; higher is better. NaN if no output has two measured cells.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from skgprn.metrics import r2_scorer
    >>> model = LinearRegression().fit([[0], [1]], [0, 2])
    >>> round(r2_scorer(model, [[0], [1], [2]], [1, float("nan"), 5]), 2)
    0.75
    """
    Y = _weighted_cells(estimator, X, y, sample_weight)[0]
    return measured_r2(Y, estimator.predict(X), sample_weight)


def interval_coverage(estimator: Any, X: Any, y: ArrayLike, level: float = 0.9) -> float:
    """Return the share of measured cells that lie in their central predictive interval.

    Parameters
    ----------
    estimator : fitted estimator
        One with ``predict_quantiles``, or a pipeline or search that ends in one.
    X, y
        As for :func:`log_density_scorer`.
    level : float, default=0.9
        The probability of each interval, between 0 and 1.

    Returns
    -------
    float
        Near `level` for a calibrated model. Both ends count as inside, so small counts give more.

    Examples
    --------
    >>> from skgprn import GPRegressor
    >>> from skgprn.datasets import make_gprn
    >>> from skgprn.metrics import interval_coverage
    >>> X, Y = make_gprn(400, random_state=0)
    >>> round(interval_coverage(GPRegressor().fit(X[:200], Y[:200]), X[200:], Y[200:]), 1)
    0.9
    """
    LEVEL.check("level", level)
    Y, weights = _weighted_cells(estimator, X, y, None)
    ends = _call_final_step(estimator, "predict_quantiles", X, [0.5 - level / 2, 0.5 + level / 2])
    ends = ends.reshape(*Y.shape, 2)
    return float(np.average((ends[..., 0] <= Y) & (Y <= ends[..., 1]), weights=weights))


def _weighted_cells(
    estimator: Any, X: Any, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[Array, Array]:
    Y = read_for(final_step(estimator, None)[0], X, y)
    check_pairing(X, sample_weight=sample_weight)
    return Y, cell_weights(Y, sample_weight)


def _mean_loss(losses: Array, weights: Array) -> float:
    """Average within each output, then over the outputs that were measured at all."""
    totals = weights.sum(axis=0)
    sums = np.sum(np.where(weights > 0, losses, 0) * weights, axis=0)
    return float(np.mean(sums[totals > 0] / totals[totals > 0]))


def _call_final_step(estimator: Any, method: str, X: Any, argument: Any, **options: Any) -> Array:
    estimator, X = final_step(estimator, method, X)
    return getattr(estimator, method)(X, argument, **options)
