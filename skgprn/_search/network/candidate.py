"""A fitted network among its rivals, and the volatility that any of them may take on."""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from skgprn._arrays import TINY, Array
from skgprn._inference.network_noise import with_row_scales
from skgprn._model.network.model import NetworkModel, Residuals, Volatility
from skgprn._model.outputs import Outputs
from skgprn._model.process import ProcessModel
from skgprn._parameters import Parameters
from skgprn._search.default_kernels import volatility_kernel
from skgprn._search.effort import EM_STEPS, NEGLIGIBLE
from skgprn._search.layout import Layout
from skgprn._search.network.spec import NetworkSearch
from skgprn._search.priors import CHANCE_GAIN, SIGNIFICANT_SCORE, VOLATILITY_LAGS
from skgprn.kernels._binding import Binder


class Candidate(NamedTuple):
    """A network on all the rows, with its log evidence at `x`.

    `penalty` is what integrating out its parameters would take from that, in nats.
    """

    model: NetworkModel
    x: Array
    evidence: float
    penalty: float
    converged: bool = True

    @property
    def score(self) -> float:
        """The log evidence, less the penalty and the prior odds against any volatility."""
        is_volatile = self.model.noise.volatility is not None
        return self.evidence - self.penalty - CHANCE_GAIN * is_volatile


def small_sample_penalty(model: NetworkModel, size: float) -> float:
    """Return the correction of AICc, for `size` parameters in each output."""
    counts = np.isfinite(model.outputs.y).sum(axis=0)
    return (size * (size + 1) / np.maximum(counts - size - 1, 1)).sum()


def weight_covariance(
    model: NetworkModel, nodes: Array, noise: Array, variances: Array, growth: float
) -> Array:
    """Return the covariance (p, K + 1, K + 1) of each output's weights and mean.

    It is that of a regression on the `nodes` (n, K), which have this further `noise` (K,). The
    residuals' `variances` (n, p) are NaN where a cell is missing. These n rows are a subset of
    `growth` times as many.
    """
    regressors = np.column_stack([nodes, np.ones(len(nodes))])
    # A flag's flat sites leave its scale open, but that scale does not move its probabilities.
    rounded = np.isin(np.arange(variances.shape[1]), [*model.outputs.supports])
    variances = np.maximum(variances - rounded * model.cells.site_variance, NEGLIGIBLE * variances)
    weights = np.nan_to_num(1 / variances)
    precision = (weights.T[:, None] * regressors.T) @ regressors
    precision += weights.sum(axis=0)[:, None, None] * np.diag(np.append(noise, 0.0))
    # The regressors' mean squares, which make the prior as wide as the output.
    sizes = np.append((nodes**2).mean(axis=0) + noise + NEGLIGIBLE, 1.0)
    # The fitted noise is too small by as much as the weights add, and is itself uncertain.
    counts = growth * (weights > 0).sum(axis=0)[:, None, None]
    precision *= growth * np.maximum(counts - 4, 1) / (2 * counts)
    return np.linalg.inv(precision + len(sizes) * np.diag(sizes))


def clustering_column(X: Array, sizes: Array, layout: Layout) -> int | None:
    """Return the column, if any, along which neighbouring rows clearly have noise of like size."""
    ranks = rankdata(sizes) - (len(X) + 1) / 2

    def score(column: int) -> float:
        """Return the z-score of the ranks' autocorrelation in this order."""
        ordered = ranks[np.argsort(X[:, column], kind="stable")]
        products = sum(ordered[lag:] @ ordered[:-lag] for lag in range(1, VOLATILITY_LAGS + 1))
        return products / (ranks.var() * np.sqrt(len(X) * VOLATILITY_LAGS) + TINY)

    column = max(layout.dates or layout.numbers, key=score, default=None)
    return column if column is not None and score(column) > SIGNIFICANT_SCORE else None


def with_volatility(
    model: NetworkModel, x: Array, search: NetworkSearch, found: Residuals | None = None
) -> NetworkModel | None:
    """Return the model with a rough GP for the noise's log variance, or None if it gains little.

    The GP lies along the column in which large residuals cluster. `found` are the model's residuals
    at `x`, if they are known.
    """
    if not search.spec.may_be_volatile:
        return None
    table, n, layout, choice = Parameters(), len(model.X), search.layout, search.choice
    found = found or model.residuals(x, model.solver(x, choice.for_learning()))
    sizes = np.sqrt(found.misfit / (~np.isnan(model.outputs.y)).sum(axis=1).clip(1))
    column = clustering_column(model.X, sizes, layout)
    if column is None:
        return None
    kernel = Binder(layout.schema, model.X, table).bind(volatility_kernel(layout, column))
    flat = Outputs(np.zeros((n, 1)), np.ones((n, 1)), [None], table)
    volatility = Volatility(ProcessModel(table, model.X, flat, kernel), table.start)
    volatile = model.changed(noise=model.noise._replace(volatility=volatility))
    volatile, gain = with_row_scales(volatile, found, choice, True, EM_STEPS)
    _, steady_gain = with_row_scales(model, found, choice, False)
    return volatile if gain > steady_gain + CHANCE_GAIN else None
