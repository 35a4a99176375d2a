"""Let a predicted rate grow only linearly beyond a limit, as the default warp of y does.

Where a log rate is very uncertain, its far upper tail would otherwise decide the mean.
"""

import numpy as np

from skgprn._quadrature.gaussian_sum import lattice
from skgprn._runtime import Array

_REACH = 5.0  # deviations below the limit, from which a Gaussian is left as it is
_WIDEST = 1.0  # the variance of a log rate within one piece, which is still log-normal


def with_linear_top(log_rate: Array, limit: float) -> Array:
    """Return the log of a rate that goes on along its tangent above `exp(limit)`."""
    return np.minimum(log_rate, limit) + np.log1p(np.maximum(log_rate - limit, 0))


def mixture_with_linear_top(
    weights: Array, mean: Array, variance: Array, limit: float, split: bool
) -> tuple[Array, Array, Array]:
    """Do the same for a mixture of Gaussian log rates (n, J); return its weights and moments.

    With `split`, each Gaussian of a row that reaches the limit is first cut into narrow pieces. The
    other rows get as many, but all their weight stays on the first.
    """
    cut = _reaches(mean, variance, limit)[:, :, None].any(axis=1, keepdims=True)
    if not cut.any():
        return weights, mean, variance
    if split:
        grid = lattice(1)
        centres, shares = grid.points[: len(grid.log_weights), 0], np.exp(grid.log_weights)
        pieces = np.broadcast_arrays(
            weights[..., None] * np.where(cut, shares, np.arange(len(shares)) == 0),
            mean[..., None] + cut * np.sqrt(variance)[..., None] * centres,
            variance[..., None] * np.where(cut, grid.spacing**2 / 3, 1.0),
        )
        weights, mean, variance = (part.reshape(len(mean), -1) for part in pieces)
    narrowed = np.minimum(variance / (1 + np.maximum(mean - limit, 0)) ** 2, _WIDEST)
    variance = np.where(_reaches(mean, variance, limit), narrowed, variance)
    return weights, with_linear_top(mean, limit), variance


def _reaches(mean: Array, variance: Array, limit: float) -> Array:
    """Say whether rates beyond the limit are likely, or would decide the mean."""
    return mean + np.maximum(_REACH * np.sqrt(variance), variance) > limit
