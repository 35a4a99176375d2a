"""Give each series of a panel its own scale and its own ratio of signal to noise.

The scale multiplies the series' noise and its own terms alike; for counts it is the dispersion.
Both are pooled by empirical Bayes, so a series with few rows stays near the others. A series'
likelihood is that of its rows, each left out.
"""

from functools import partial

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.empirical_bayes import pooled_factors
from skgprn._inference.sites import cavities, left_out_densities, settled
from skgprn._model.latent import RowSites
from skgprn._model.process import ProcessModel
from skgprn._search.outliers import Tail, with_tail, without_tail
from skgprn._search.priors import FEATURE_ODDS
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._series import SeriesFactors


def with_series_scales(
    model: ProcessModel, x: Array, solver: Solver, tail: Tail | None, choice: SolverChoice
) -> tuple[ProcessModel, Array]:
    """Return the model with each series' scale and ratio estimated from its residuals.

    Either set of factors is left out if it gains less than its prior odds.
    """
    if model.series_noise is None:
        return model, x
    densities = partial(_at_scale, model, x, cavities(model, x, solver))
    noise = pooled_factors(model.X, model.series_noise.columns, densities, FEATURE_ODDS)
    scaled = _with_ratios(model.changed(series_noise=noise), x, choice)
    if not any([noise, scaled.kernel.signal, model.series_noise, model.kernel.signal]):
        return model, x
    # A heavy tail may only have stood in for the noisier series, so it is tested again.
    scaled = settled(without_tail(scaled, tail), x, choice)
    return with_tail(scaled, x, scaled.solver(x, choice.for_learning()), tail)


def _at_scale(model: ProcessModel, x: Array, left_out: RowSites, factor: float) -> Array:
    """Return the rows' log densities if all series had this scale, which leaves the means alone."""
    mean, variance = (part[:, None] for part in left_out)
    if model.additive:  # for counts the scale is the dispersion, which leaves the latent alone
        variance = variance * (factor / model.noise_factors(model.X)[:, None])
    pooled = model.changed(series_noise=None)
    return pooled.convolve_rows(x, slice(None), mean, variance, factor=factor).log_z[:, 0]


def _with_ratios(model: ProcessModel, x: Array, choice: SolverChoice) -> ProcessModel:
    """Return the model with each series' own terms at its scale times its own ratio."""
    assert model.series_noise is not None
    columns = model.series_noise.columns
    labels = np.unique(model.X[:, columns], axis=0)
    scales = np.ones(len(labels) + 1) * (model.series_noise.factors if model.additive else 1.0)

    def with_ratios(ratios: Array | float, log_occam: float = 0.0) -> ProcessModel:
        signal = SeriesFactors(columns, labels, scales * ratios, log_occam)
        return model.changed(kernel=model.kernel.with_signal(signal, x))

    def densities(ratio: float) -> Array:
        scaled = with_ratios(ratio)
        return left_out_densities(scaled, x, scaled.solver(x, choice.for_learning()))

    if not with_ratios(1.0).kernel.signal:  # no term is a series' own
        return model
    if (ratios := pooled_factors(model.X, columns, densities, FEATURE_ODDS)) or np.ptp(scales):
        return with_ratios(ratios.factors, ratios.log_occam)
    return model.changed(kernel=model.kernel.with_signal(None, x))
