"""Limit leverage in a linear term: compress skewed columns, and bound collinear directions."""

import numpy as np

from skgprn._arrays import TINY, Array, thinned
from skgprn._search.effort import SCREENED_ROWS
from skgprn._search.priors import (
    CHANCE_GAIN,
    COLLINEAR_VARIANCE,
    LEAST_AMOUNT_RATIO,
    WILD_SCORE,
)
from skgprn.kernels._tails import Tails, long_tails

_LOGARITHM = 4.0  # a compression this much narrower is a logarithm for all but the lowest values


def linear_relations(X: Array) -> list | None:
    """Return the `relations` of a linear term: one for each principal component of low variance.

    Slopes along such a component are large and barely known, so a row that breaks the collinearity
    would get an absurd prediction. So the part of a score beyond its usual range is treated as
    mostly measurement error, and shrunk in proportion to the component's variance.
    """
    X = thinned(X, SCREENED_ROWS)
    spreads = X.std(axis=0) + TINY
    _, singular, axes = np.linalg.svd((X - X.mean(axis=0)) / spreads, full_matrices=False)
    variances = (singular**2 + X.shape[1]) / len(X)  # the smallest are biased low
    is_relation = variances < COLLINEAR_VARIANCE
    variances, axes = variances[is_relation, None], axes[is_relation]
    limits = WILD_SCORE * np.sqrt(variances)
    discounts = 1 - variances / COLLINEAR_VARIANCE
    relations = [axes / spreads / limits, axes * spreads * limits * discounts]
    return np.array(relations).tolist() if len(axes) else None


def linear_tails(X: Array, values: Array, bounded: bool) -> Tails | None:
    """Return the compressions under which a ridge regression of `values` fits best.

    A skewed column has three forms: a mild asinh, a logarithm or nearly so, and raw. All columns
    start in the one form that fits best. One pass of backfitting then chooses the form of each.

    `bounded` says that y may be an exponential of the term. Then a skewed column cannot stay raw.
    An *amount* (a non-negative column with a wide range) may then be compressed too, even if it is
    not skewed, which makes y a power of it.
    """
    amounts = bounded & (X.min(axis=0) >= 0) & (X.max(axis=0) > LEAST_AMOUNT_RATIO * X.min(axis=0))
    amounts &= ((X > X.min(axis=0)) & (X < X.max(axis=0))).any(axis=0)
    if (mild := long_tails(X, amounts)) is None:
        return None
    skewed = getattr(long_tails(X), "places", []) if amounts.any() else mild.places
    least = X[:, mild.places].min(axis=0)  # a positive column gets its plain logarithm
    widths = np.where(least > 0, least, mild.widths) / _LOGARITHM
    log_like = Tails.of(X, mild.places, np.where(least > 0, 0.0, mild.centres), widths)
    # The prior odds against each column's forms, in the order mild, logarithm, raw.
    odds = np.tile([CHANCE_GAIN, CHANCE_GAIN, 0.0], (X.shape[1], 1))
    odds[skewed] = 0.0, 0.0, np.inf if bounded else CHANCE_GAIN
    X, values = thinned(X, SCREENED_ROWS), thinned(values, SCREENED_ROWS)
    forms = np.array([mild.applied(X), log_like.applied(X), X])
    forms -= forms.mean(axis=1, keepdims=True)
    forms /= np.linalg.norm(forms, axis=1, keepdims=True) + TINY
    values = values - values.mean()

    def costs(misfits: Array) -> Array:
        """Return minus the Gaussian profile log likelihood of these residual sums of squares."""
        return len(X) / 2 * np.log(misfits.clip(TINY))

    ridge = np.eye(X.shape[1]) * X.shape[1] / len(X) / 10  # more would leave a line looking bent
    slopes = np.linalg.solve(forms.mT @ forms + ridge, forms.mT @ values[:, None])[:, :, 0]
    residuals = values - np.einsum("fnd,fd->fn", forms, slopes)
    common_odds = odds[mild.places].max(axis=0).clip(max=CHANCE_GAIN)
    first = (costs(residuals @ values) + common_odds).argmin()
    residual, chosen = residuals[first], []
    for j in mild.places:
        partial = residual + slopes[first, j] * forms[first, :, j]
        form_slopes = forms[:, :, j] @ partial
        # Leave out the farthest row, whose leverage could make any form look linear.
        others = np.arange(len(X)) != np.abs(forms[2, :, j]).argmax()
        near = forms[:, others, j] - forms[:, others, j].mean(axis=1, keepdims=True)
        explained = (near @ partial[others]) ** 2 / ((near**2).sum(axis=1) + TINY)
        misfits = partial[others].var() * others.sum() - explained
        chosen.append(form := (costs(misfits) + odds[j]).argmin())
        residual = partial - form_slopes[form] * forms[form, :, j]
    kept = np.array(chosen) < 2  # not raw
    picked = Tails(*(np.where(chosen, b, a)[kept] for a, b in zip(mild, log_like, strict=True)))
    return picked if kept.any() else None
