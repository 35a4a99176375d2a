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

    With `split`, Gaussians are first cut into consecutive narrow pieces, if any reaches the limit.
    """
    reaches = (mean + _REACH * np.sqrt(variance) > limit).any(axis=1, keepdims=True)
    if not reaches.any():
        return weights, mean, variance
    if split:
        grid = lattice(1)
        centres = np.expand_dims(reaches, 2) * grid.points[: len(grid.log_weights), 0]
        weights = (weights[..., None] * np.exp(grid.log_weights)).reshape(*weights.shape[:-1], -1)
        mean = (mean[:, :, None] + np.sqrt(variance)[:, :, None] * centres).reshape(len(mean), -1)
        variance = variance.repeat(centres.shape[2], 1) * np.where(reaches, grid.spacing**2 / 3, 1)
    narrowed = np.minimum(variance / (1 + np.maximum(mean - limit, 0)) ** 2, _WIDEST)
    return weights, with_linear_top(mean, limit), np.where(reaches, narrowed, variance)
