"""Give each series of a panel its own noise, pooled by empirical Bayes.

The log factors have a normal prior whose mean and spread maximise the marginal likelihood. A
series' likelihood is that of its rows, each left out. One with few rows stays near the mean.
"""

import numpy as np
from scipy.interpolate import Akima1DInterpolator
from scipy.special import softmax

from skgprn._inference.sites import cavities, settled
from skgprn._model.process import ProcessModel
from skgprn._model.series_noise import SeriesNoise
from skgprn._runtime import Array
from skgprn._search.outliers import Tail, with_tail, without_tail
from skgprn._search.priors import SERIES_NOISE_ODDS
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice

_EVALUATED = np.array([-12, -9, -6.5, -4.5, -3, -2, -1.2, -0.6, 0, 0.6, 1.2, 2, 3, 4.5, 6.5])
_LOG_FACTORS = np.linspace(_EVALUATED[0], _EVALUATED[-1], 371)
_MEANS, _SPREADS = _LOG_FACTORS[::5], np.geomspace(0.2, 6, 10)


def with_series_noise(
    model: ProcessModel, x: Array, solver: Solver, tail: Tail | None, choice: SolverChoice
) -> tuple[ProcessModel, Array]:
    """Return the model with factors that suit its residuals, or none if they gain too little."""
    if model.series_noise is None:
        return model, x
    columns = model.series_noise.columns
    labels, series = np.unique(model.X[:, columns], axis=0, return_inverse=True)
    log_likelihoods = _log_likelihoods(model, x, solver, series.ravel())
    likelihoods = np.exp(log_likelihoods) + 1e-300
    priors = softmax(-0.5 * ((_LOG_FACTORS - _MEANS[:, None]) / _SPREADS[:, None, None]) ** 2, -1)
    priors = priors.reshape(-1, len(_LOG_FACTORS))
    evidences = np.log(likelihoods @ priors.T).sum(axis=0)
    found = SeriesNoise(columns)
    if evidences.max() > log_likelihoods.sum(axis=0).max() + SERIES_NOISE_ODDS:
        posteriors = likelihoods * priors[evidences.argmax()]
        chosen = np.round(posteriors @ np.arange(len(_LOG_FACTORS)) / posteriors.sum(axis=1))
        fitted = np.take_along_axis(log_likelihoods, chosen[:, None].astype(int), 1).sum()
        factors = np.exp(_LOG_FACTORS[chosen.astype(int)])
        log_occam = float(evidences.max() - fitted) - SERIES_NOISE_ODDS
        found = SeriesNoise(columns, labels, np.append(factors, factors.mean()), log_occam)
    if not (found or model.series_noise):
        return model, x
    # A heavy tail may only have stood in for the noisy series, so it is tested again.
    model = without_tail(model.changed(series_noise=found), tail)
    return with_tail(settled(model, x, choice), x, solver, tail)


def _log_likelihoods(model: ProcessModel, x: Array, solver: Solver, series: Array) -> Array:
    """Return each series' log likelihood at each of the log factors, less its largest."""
    mean, variance = (part[:, None] for part in cavities(model, x, solver))
    pooled, totals = model.changed(series_noise=None), []
    for factor in np.exp(_EVALUATED):
        # Less noise would narrow the cavities too. If not, they alone could explain the residuals.
        narrowing = np.minimum(factor / model.noise_factors(model.X)[:, None], 1) ** model.additive
        rows = pooled.convolve_rows(x, slice(None), mean, narrowing * variance, factor=factor)
        totals.append(np.bincount(series, rows.log_z[:, 0].clip(-1e6)))
    curves = Akima1DInterpolator(_EVALUATED, totals, method="makima")(_LOG_FACTORS).T
    return curves - curves.max(axis=1, keepdims=True)
