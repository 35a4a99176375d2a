"""The sites that precondition the sampler of a latent model, fitted to its warm-up draws.

Their precisions are the rows' Gauss-Newton curvature, averaged over the draws. The link makes the
latents of a row dependent, as the data only fix its value z. So one latent is drawn last, from
sites that shift to compensate for the others. The others' precisions are lowered by the share of
their variation that the last latent can compensate for.
"""

from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._inference.mcmc.rows import RowTerms
from skgprn._inference.mcmc.whitening import Whitening
from skgprn._model.latent import LatentModel
from skgprn.kernels._terms import diagonal

_WEAKEST = 1e-4  # a site's least precision, as a share of the prior's
_CURVATURE_STEP = 1e-3  # the finite difference in z


class MovingSites(NamedTuple):
    """`values + drift · log η ~ N(F, noise)`, for latents F (K, n) and a log-sum-exp's scale η.

    The values of the `last` latent move instead by `gain · (y - z)`. Here z is the *anchored* link:
    its value with the last latent set to `anchor`, a typical value of it.
    """

    noise: Array
    values: Array
    drift: Array
    last: int
    anchor: Array  # (n,)
    gain: Array  # (n,)

    def values_at(self, rows: RowTerms) -> Array:
        """Return the values for these hyperparameters, without the term in the anchored link."""
        values = self.values + self.drift * rows.x[rows.model.link_slots].sum()
        values[self.last] += self.gain * rows.y
        return values

    def values_given(self, rows: RowTerms, F: Array) -> Array:
        """Return the values for these hyperparameters and latents."""
        values, anchored = self.values_at(rows), F.copy()
        anchored[self.last] = self.anchor
        values[self.last] -= self.gain * rows.link(anchored, 0.0)[0]
        return values


def prior_variances(model: LatentModel, x: Array) -> Array:
    """Return each latent's mean variance (K,), without its White noise."""
    return np.array([diagonal(k.terms, x, model.X)[0].mean() for k in model.kernels]) + 1e-100


def _linearised(rows: RowTerms, F: Array) -> tuple[Array, Array, Array]:
    """Return the rows' information on z (n,), and z's slopes in F and in the link's log scale."""
    z, by_latents, by_scale = rows.link(F, 0.0)
    below, above = (rows.likelihood(z + side * _CURVATURE_STEP / 2)[1] for side in (-1, 1))
    return np.maximum(below - above, 0) / _CURVATURE_STEP, by_latents, by_scale


def fit_sites(
    model: LatentModel, xs: Array, draws: Array, last: int, solver: Any, damping: float
) -> MovingSites:
    """Fit sites to draws (S, 2, K, n) of the latents and the log density's slopes in them.

    `solver` is that of the `last` latent. The sites' posterior mean is a Newton step from the
    draws' mean, which `damping` shortens.
    """
    x, latents, (centre, slopes) = xs.mean(axis=0), draws[:, 0], draws.mean(axis=0)
    each = [_linearised(RowTerms(model, at), F) for at, F in zip(xs, latents, strict=True)]
    information, by_latents, by_scale = map(np.array, zip(*each, strict=True))
    by_last, white = by_latents[:, last], model.white_variances(x)
    least = (_WEAKEST + damping) / (prior_variances(model, x) + white)[:, None]
    precision = (information * by_last**2).mean(axis=0) + least[last]
    gain = (information * by_last).mean(axis=0) / precision

    # The other latents get the information that is left, given the last one's White noise.
    left = information / (1 + white[last] * information * by_last**2)
    precisions = (left[:, None] * by_latents**2).mean(axis=0) + least
    drift = -((left * by_scale)[:, None] * by_latents).mean(axis=0) / precisions
    solve = Whitening(solver, x, 1 / precision, white[last]).solve
    for k in np.delete(np.arange(len(centre)), last):
        changes = by_latents[:, k] * (latents[:, k] - centre[k])
        absorbed = sum(precision @ v**2 - v @ solve(v) for v in gain * changes)
        kept = ((information * changes**2).sum() - absorbed) / ((left * changes**2).sum() + TINY)
        precisions[k] = np.maximum(precisions[k] * np.clip(kept, _WEAKEST, 1), least[k])
    precisions[last], drift[last] = precision, 0.0

    # Shift the values so that, over the draws, they average to those of the Newton step.
    sites = MovingSites(1 / precisions, np.zeros(centre.shape), drift, last, centre[last], gain)
    moves = (sites.values_given(RowTerms(model, at), F) for at, F in zip(xs, latents, strict=True))
    return sites._replace(values=centre + slopes / precisions - sum(moves) / len(xs))
