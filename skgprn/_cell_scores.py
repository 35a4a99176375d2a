"""Scores over the measured cells of y."""

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array


def cell_weights(Y: Array, sample_weight: ArrayLike | None) -> Array:
    """Return the weights of the targets (n, p); an unmeasured cell weighs nothing."""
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
    return weights


def measured_r2(Y: Array, predicted: ArrayLike, sample_weight: ArrayLike | None) -> float:
    """Return R², averaged over the outputs with two measured cells or more."""
    weights = cell_weights(Y, sample_weight)
    seen = weights > 0
    scored = seen.sum(axis=0) > 1
    if not scored.any():
        return np.nan
    Y, errors = np.where(seen, [Y, Y - np.reshape(predicted, Y.shape)], 0.0)
    apart = Y - np.einsum("np,np->p", weights, Y) / np.where(scored, weights.sum(axis=0), 1.0)
    missed, total = (np.einsum("np,np,np->p", weights, v, v)[scored] for v in (errors, apart))
    # As in scikit-learn, a constant output scores 1 if it is met and 0 if not.
    return float(np.mean(1 - np.divide(missed, total, out=1.0 * (missed > 0), where=total > 0)))
