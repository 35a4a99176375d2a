"""Give each series of a panel its own scale and its own ratio of signal to noise.

The scale multiplies the series' noise and its own terms alike; for counts it is the dispersion.
Each kind of log factor has a normal prior whose mean and spread maximise the marginal likelihood.
A series' likelihood is that of its rows, each left out. One with few rows stays near the mean.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.interpolate import Akima1DInterpolator
from scipy.special import softmax

from skgprn._inference.sites import cavities, left_out_densities, settled
from skgprn._model.latent import RowSites
from skgprn._model.process import ProcessModel
from skgprn._runtime import TINY, Array
from skgprn._search.outliers import Tail, with_tail, without_tail
from skgprn._search.priors import FEATURE_ODDS, SERIES_SPREADS
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._series import SeriesFactors

_EVALUATED = np.sinh(np.linspace(-3.2, 2.6, 13))  # log factors, closest where most lie
_LOG_FACTORS = np.linspace(_EVALUATED[0], _EVALUATED[-1], 371)
_MEANS, _SPREADS = _LOG_FACTORS[::5], np.geomspace(*SERIES_SPREADS, 10)


def with_series_scales(
    model: ProcessModel, x: Array, solver: Solver, tail: Tail | None, choice: SolverChoice
) -> tuple[ProcessModel, Array]:
    """Return the model with factors that suit its residuals, or none if they gain too little."""
    if model.series_noise is None:
        return model, x
    noise = _pooled_factors(model, partial(_at_scale, model, x, cavities(model, x, solver)))
    own = _with_ratios(model.changed(series_noise=noise), x, choice)
    if not any([noise, own.kernel.signal, model.series_noise, model.kernel.signal]):
        return model, x
    # A heavy tail may only have stood in for the variable series, so it is tested again.
    own = settled(without_tail(own, tail), x, choice)
    return with_tail(own, x, own.solver(x, choice.for_learning()), tail)


def _at_scale(model: ProcessModel, x: Array, left_out: RowSites, factor: float) -> Array:
    """Return the rows' log densities if all series had this scale, which leaves the means alone."""
    mean, variance = (part[:, None] for part in left_out)
    variance = variance * (factor / model.noise_factors(model.X)[:, None]) ** model.additive
    pooled = model.changed(series_noise=None)
    return pooled.convolve_rows(x, slice(None), mean, variance, factor=factor).log_z[:, 0]


def _with_ratios(model: ProcessModel, x: Array, choice: SolverChoice) -> ProcessModel:
    """Return the model with each series' own terms at its scale times its own ratio."""
    assert model.series_noise is not None
    columns = model.series_noise.columns
    labels = np.unique(model.X[:, columns], axis=0)
    scales = model.series_noise.factors**model.additive + np.zeros(len(labels) + 1)

    def with_ratios(ratios: Array | float, log_occam: float = 0.0) -> ProcessModel:
        signal = SeriesFactors(columns, labels, scales * ratios, log_occam)
        return model.changed(kernel=model.kernel.with_signal(signal, x))

    def densities(ratio: float) -> Array:
        scaled = with_ratios(ratio)
        return left_out_densities(scaled, x, scaled.solver(x, choice.for_learning()))

    if not with_ratios(1.0).kernel.signal:  # no term is a series' own
        return model
    if (ratios := _pooled_factors(model, densities)) or np.ptp(scales):
        return with_ratios(ratios.factors, ratios.log_occam)
    return model.changed(kernel=model.kernel.with_signal(None, x))


def _pooled_factors(model: ProcessModel, densities: Callable[[float], Array]) -> SeriesFactors:
    """Return the posterior means of the log factors, given the rows' log densities under one."""
    assert model.series_noise is not None
    columns = model.series_noise.columns
    labels, series = np.unique(model.X[:, columns], axis=0, return_inverse=True)
    totals = [np.bincount(series.ravel(), densities(f).clip(-1e6)) for f in np.exp(_EVALUATED)]
    curves = Akima1DInterpolator(_EVALUATED, totals, method="makima")(_LOG_FACTORS).T
    curves -= curves.max(axis=1, keepdims=True)
    likelihoods = np.exp(curves) + TINY
    priors = softmax(-0.5 * ((_LOG_FACTORS - _MEANS[:, None]) / _SPREADS[:, None, None]) ** 2, -1)
    priors = priors.reshape(-1, len(_LOG_FACTORS))
    evidences = np.log(likelihoods @ priors.T).sum(axis=0) - FEATURE_ODDS
    if evidences.max() < curves.sum(axis=0).max():
        return SeriesFactors(columns)
    posteriors = likelihoods * priors[evidences.argmax()]
    places = np.round(posteriors @ np.arange(len(_LOG_FACTORS)) / posteriors.sum(axis=1))
    fitted = np.take_along_axis(curves, places[:, None].astype(int), 1).sum()
    factors = np.exp(_LOG_FACTORS[places.astype(int)])
    log_occam = float(evidences.max() - fitted)
    return SeriesFactors(columns, labels, np.append(factors, factors.mean()), log_occam)
