"""Scores over the measured cells of y."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from skgprn._runtime import Array


def weighted_cells(y: ArrayLike, sample_weight: ArrayLike | None) -> tuple[Array, Array]:
    """Return the targets and their weights, both (n, p); an unmeasured cell weighs nothing."""
    Y = check_array(y, ensure_2d=False, dtype=float, ensure_all_finite="allow-nan", input_name="y")
    Y = Y.reshape(len(Y), -1)
    rows = np.ones(len(Y)) if sample_weight is None else np.asarray(sample_weight, float)
    if rows.shape != Y.shape[:1]:
        raise ValueError(
            f"y and sample_weight have inconsistent lengths: {len(Y)} and {rows.size}."
        )
    if not (rows >= 0).all():
        raise ValueError("sample_weight must not be negative or NaN.")
    weights = ~np.isnan(Y) * rows[:, None]
    if not weights.any():
        raise ValueError("y has no measured value to score: every cell is NaN or has weight 0.")
    return Y, weights


def measured_r2(y: ArrayLike, predicted: ArrayLike, sample_weight: ArrayLike | None) -> float:
    """Return R², averaged over the outputs with two measured cells or more."""
    Y, weights = weighted_cells(y, sample_weight)
    scored = np.count_nonzero(weights, axis=0) > 1
    if not scored.any():
        return np.nan
    errors = np.where(weights > 0, Y - np.reshape(predicted, Y.shape), 0.0)[:, scored]
    Y, weights = np.where(weights > 0, Y, 0.0)[:, scored], weights[:, scored]
    apart = Y - (weights * Y).sum(axis=0) / weights.sum(axis=0)
    missed, total = ((weights * values**2).sum(axis=0) for values in (errors, apart))
    # As in scikit-learn, a constant output scores 1 if it is met and 0 if not.
    return float(np.mean(1 - np.divide(missed, total, out=1.0 * (missed > 0), where=total > 0)))
