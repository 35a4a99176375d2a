"""Pool a positive factor over many series, by empirical Bayes on a grid.

The log factors have a normal prior, whose mean and spread maximise the marginal likelihood.
"""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import Akima1DInterpolator
from scipy.special import softmax

from skgprn._arrays import TINY, Array
from skgprn.kernels._series import SeriesFactors

_EVALUATED = np.sinh(np.linspace(-3.2, 2.6, 13))  # log factors, closest where most lie
_LOG_FACTORS = np.linspace(_EVALUATED[0], _EVALUATED[-1], 371)  # at which those are interpolated
_MEANS, _SPREADS = _LOG_FACTORS[::5], np.geomspace(0.2, 6.0, 10)  # of the priors that are tried


def pooled_factors(
    X: Array, columns: Array, densities: Callable[[float], Array], odds: float
) -> SeriesFactors:
    """Return each series' posterior mean log factor, given the rows' log densities under a factor.

    `columns` hold the series' labels. There are no factors unless they beat one common factor by
    the prior `odds` against them.
    """
    labels, series = np.unique(X[:, columns], axis=0, return_inverse=True)
    totals = [np.bincount(series, densities(f).clip(-1e6)) for f in np.exp(_EVALUATED)]
    curves = Akima1DInterpolator(_EVALUATED, totals, method="makima")(_LOG_FACTORS).T
    curves -= curves.max(axis=1, keepdims=True)
    likelihoods = np.exp(curves) + TINY
    priors = softmax(-0.5 * ((_LOG_FACTORS - _MEANS[:, None]) / _SPREADS[:, None, None]) ** 2, -1)
    priors = priors.reshape(-1, len(_LOG_FACTORS))
    evidences = np.log(likelihoods @ priors.T).sum(axis=0) - odds
    if evidences.max() < curves.sum(axis=0).max():
        return SeriesFactors(columns)
    posteriors = likelihoods * priors[evidences.argmax()]
    places = np.round(posteriors @ np.arange(len(_LOG_FACTORS)) / posteriors.sum(axis=1))
    fitted = np.take_along_axis(curves, places[:, None].astype(int), 1).sum()
    factors = np.exp(_LOG_FACTORS[places.astype(int)])
    log_occam = float(evidences.max() - fitted)
    return SeriesFactors(columns, labels, np.append(factors, factors.mean()), log_occam)
