"""The values that each column's fills can take: its support, within the bounds that the user gives.

A column also has a floor at 0 if a likelihood ratio prefers a positive law to the Gaussian: the
Gaussian truncated at 0, with log ratio -n log Φ(mean / sd), or the gamma.
"""

from typing import Any

import numpy as np
from scipy.special import log_ndtr

from skgprn._arrays import Array
from skgprn._impute.em import subsample
from skgprn._impute.layout import Layout
from skgprn._impute.outliers import outside, real_piles
from skgprn._impute.summary import QUANTILE_LEVELS, QUANTILE_SCORES, QUANTILE_WEIGHTS, Summary
from skgprn._inputs.settings import AUTO
from skgprn._inputs.support import Support, read_support

_MAX_READ_ROWS = 20_000  # enough to show a support
_LONGEST_SCALE = 11  # values, as from 0 to 10
_EVIDENCE = 2.5  # a log likelihood ratio; odds of 12 to 1
# The density at a column's low end is taken from the values below the normal score -2.
_LOW_END = QUANTILE_SCORES.searchsorted(-2)
# It runs up to 0 if, at that density, at most this many values would fit under its least.
_FEW_VALUES = 10


def read_bounds(min_value: Any, max_value: Any, layout: Layout) -> Array:
    """Return the (2, d) bounds that the user gave. They apply to numbers only."""
    min_value = None if AUTO.accepts(min_value) else min_value
    lower = _per_column("min_value", min_value, -np.inf, len(layout.names))
    upper = _per_column("max_value", max_value, np.inf, len(layout.names))
    if not (lower < upper).all():
        raise ValueError(
            f"min_value must be below max_value, but is not in column {(lower < upper).argmin()}."
        )
    numbers = [kind == "number" and j not in layout.labels for j, kind in enumerate(layout.kinds)]
    return np.where(numbers, [lower, upper], [[-np.inf], [np.inf]])


def _per_column(name: str, value: Any, default: float, n_columns: int) -> Array:
    try:
        return np.broadcast_to(np.asarray(default if value is None else value, float), n_columns)
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be a number, or one for each of the {n_columns} columns, not {value!r}."
        ) from None


@np.errstate(over="ignore", invalid="ignore")  # a gap near the least float is tried as a step
def read_numbers(X: Array, measured: Array, bounds: Array) -> tuple[Summary, dict[int, Support]]:
    """Return the summary, whose bulks include any real pile, and the supports that columns have."""
    summary, supports = Summary.of(X), {}
    if len(far := np.flatnonzero(measured & summary.has_outliers)):
        summary = Summary.of(X, real_piles(subsample(X, _MAX_READ_ROWS), summary.bulk, far, bounds))
    tied = (summary.scale > 0) & (summary.n_distinct < summary.n_observed)
    for j in np.flatnonzero(measured & tied).tolist():
        values = subsample(X[:, j], _MAX_READ_ROWS).astype(float)
        if support := read_support(values[~outside(values, summary.quantiles[[0, -1], j])]):
            supports[j] = support
    return summary, supports


def narrow_bounds(
    bounds: Array, summary: Summary, supports: dict[int, Support], automatic: Array, whole: Array
) -> tuple[Array, Array]:
    """Return the (2, d) bounds, and which columns end at 0. Only the `automatic` ones may."""
    floored = automatic & (summary.scale > 0)
    quantiles = summary.quantiles[:, floored] / summary.scale[floored]
    floored[floored] = _ends_at_zero(quantiles, summary.n_observed[floored])
    ends = np.array([np.where(floored, 0, -np.inf), np.full(len(floored), np.inf)])
    for j, support in supports.items():
        ends[:, j] = max(ends[0, j], support.floor), support.ceiling
        # A short scale that piles up at one end has another, even if few rows reach it.
        if support.step and support.is_bounded and summary.n_distinct[j] <= _LONGEST_SCALE:
            ends[:, j] = ends[:, j].clip(*summary.bulk[:, j])
    bounds = ends.clip(*bounds)
    bounds[:, whole] = np.ceil(bounds[0, whole]), np.floor(bounds[1, whole])
    return bounds, floored


def _ends_at_zero(quantiles: Array, counts: Array) -> Array:
    """Whether a positive law fits each column better. `quantiles` are in standard deviations."""
    least = quantiles[0]
    n_low = QUANTILE_LEVELS[_LOW_END] * counts
    reaches_zero = least * np.maximum(n_low / _FEW_VALUES, 1) <= quantiles[_LOW_END] - least
    is_truncated = reaches_zero & (-counts * log_ndtr(QUANTILE_WEIGHTS @ quantiles) > _EVIDENCE)

    # The cube root of a gamma variable is close to Gaussian (Wilson and Hilferty, 1931).
    roots = np.cbrt(np.where(least > 0, quantiles, 1))
    plain, rooted = (QUANTILE_WEIGHTS @ (x - QUANTILE_WEIGHTS @ x) ** 2 for x in (quantiles, roots))
    with np.errstate(divide="ignore", invalid="ignore"):
        gain = np.log(plain / rooted) / 2 - QUANTILE_WEIGHTS @ np.log(3 * roots**2)
    is_gamma = (least > 0) & (counts * gain > _EVIDENCE) & np.isfinite(gain)
    return (least >= 0) & (is_truncated | is_gamma)
