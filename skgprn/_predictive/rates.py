"""Let a predicted rate grow only linearly beyond a limit, as the default warp of y does.

Where a log rate is very uncertain, its far upper tail would otherwise decide the mean.
"""

from dataclasses import replace

import numpy as np

from skgprn._arrays import Array
from skgprn._predictive.mixtures import GaussianMixture
from skgprn._quadrature.gaussian_sum import lattice

_REACH = 5.0  # deviations below the limit, from which a Gaussian is left as it is
_WIDEST = 1.0  # the variance of a log rate within one piece, which is still log-normal


def with_linear_top(log_rate: Array, limit: float) -> Array:
    """Return the log of a rate that goes on along its tangent above `exp(limit)`."""
    return np.minimum(log_rate, limit) + np.log1p(np.maximum(log_rate - limit, 0))


def mixture_with_linear_top(f: GaussianMixture, limit: float, split: bool) -> GaussianMixture:
    """Apply `with_linear_top` to a mixture of log rates, by linearising within each component.

    With `split`, each Gaussian of a row that reaches the limit is first cut into narrow pieces. The
    other rows get as many, but all their weight stays on the first.
    """
    cut = _reaches(f, limit).any(axis=0)
    if not cut.any():
        return f
    if split:
        grid = lattice(1)
        shares = np.exp(grid.log_weights)[:, None, None]
        shares = np.where(cut, shares, np.arange(len(shares))[:, None, None] == 0)
        mean = f.mean[:, None] + cut * f.deviation[:, None] * grid.points[: len(shares), :, None]
        f = f.split(shares, mean, f.variance[:, None] * np.where(cut, grid.spacing**2 / 3, 1.0))
    narrowed = np.minimum(f.variance / (1 + np.maximum(f.mean - limit, 0)) ** 2, _WIDEST)
    variance = np.where(_reaches(f, limit), narrowed, f.variance)
    return replace(f, mean=with_linear_top(f.mean, limit), variance=variance)


def _reaches(f: GaussianMixture, limit: float) -> Array:
    """Say whether rates beyond the limit are likely, or would decide the mean."""
    return f.mean + np.maximum(_REACH * f.deviation, f.variance) > limit
