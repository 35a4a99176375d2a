"""The sites that precondition the sampler of a latent model, fitted to its warm-up draws.

Their precisions are the rows' Gauss-Newton curvature, averaged over the draws. The link makes the
latents of a row dependent, as the data only fix its value z. So one latent is drawn last, from
sites that shift to compensate for the others. The others' precisions are lowered by the share of
their variation that the last latent can compensate for.
"""

from typing import Any, NamedTuple

import numpy as np

from skgprn._inference.mcmc.rows import DIFFERENCE, RowTerms
from skgprn._inference.mcmc.whitening import Whitening
from skgprn._model.latent import LatentModel
from skgprn._runtime import TINY, Array
from skgprn.kernels._terms import diagonal

_WEAKEST = 1e-4  # a site's least precision, as a share of the prior's
_CURVATURE_STEP = 1e-3  # the finite difference in z


class MovingSites(NamedTuple):
    """`values + drift · (change of the link's values) ~ N(F, noise)`, for latents F (K, n).

    The last latent's values move instead by `gain` times the change of `y - z`, where z is the
    link's value with the last latent set to `anchor`, a typical value of it.
    """

    noise: Array
    values: Array
    drift: Array  # (K, n, link's values)
    anchor: Array
    gain: Array


def prior_variances(model: LatentModel, x: Array) -> Array:
    """Return each latent's mean variance (K,), without its White noise."""
    return np.array([diagonal(k.terms, x, model.X)[0].mean() for k in model.kernels]) + 1e-100


def perturbed(x: Array, positions: Array) -> Array:
    return x + DIFFERENCE * np.eye(len(x))[positions]


def with_anchor(F: Array, last: int, anchor: Array) -> Array:
    """Return a copy of the latents (K, n), with the `last` one set to `anchor`."""
    F = F.copy()
    F[last] = anchor
    return F


def _linearised(model: LatentModel, x: Array, F: Array) -> tuple[Array, Array, Array]:
    """Return the rows' information on z (n,), and z's slopes in F and in the link's values."""
    rows = RowTerms(model, x)
    z, shares = rows.link(F)
    below, above = (rows.likelihood(z + side * _CURVATURE_STEP / 2)[1] for side in (-1, 1))
    moved = [RowTerms(model, other).link(F)[0] - z for other in perturbed(x, model.link_slots)]
    information = np.maximum(below - above, 0) / _CURVATURE_STEP
    return information, shares, np.reshape(moved, (-1, len(z))).T / DIFFERENCE


def fit_sites(
    model: LatentModel, xs: Array, draws: Array, last: int, solver: Any, damping: float
) -> MovingSites:
    """Fit sites to draws (S, 2, K, n) of the latents and their slopes.

    `solver` is that of the `last` latent. The sites' posterior mean is a Newton step from the
    draws' mean, which `damping` shortens.
    """
    x, latents, (centre, slopes) = xs.mean(axis=0), draws[:, 0], draws.mean(axis=0)
    each = [_linearised(model, *draw) for draw in zip(xs, latents, strict=True)]
    information, shares, by_link = map(np.array, zip(*each, strict=True))
    own, white = shares[:, last], model.white_variances(x)
    least = (_WEAKEST + damping) / (prior_variances(model, x) + white)[:, None]
    precision = (information * own**2).mean(axis=0) + least[last]
    gain = (information * own).mean(axis=0) / precision

    left = information / (1 + white[last] * information * own**2)  # given the last's White noise
    precisions = (left[:, None] * shares**2).mean(axis=0) + least
    drift = -np.einsum("sn,skn,snj->knj", left / len(xs), shares / precisions, by_link)
    solve = Whitening(solver, x, 1 / precision, white[last]).solve
    for k in np.flatnonzero(np.arange(len(centre)) != last):
        changes = shares[:, k] * (latents[:, k] - centre[k])
        absorbed = sum(precision @ v**2 - v @ solve(v) for v in gain * changes)
        kept = ((information * changes**2).sum() - absorbed) / ((left * changes**2).sum() + TINY)
        precisions[k] = np.maximum(precisions[k] * np.clip(kept, _WEAKEST, 1), least[k])
    precisions[last], drift[last] = precision, 0.0

    values = centre + slopes / precisions
    for state, F in zip(xs, latents, strict=True):
        values[last] += (
            gain * RowTerms(model, state).link(with_anchor(F, last, centre[last]))[0] / len(xs)
        )
    return MovingSites(1 / precisions, values, drift, centre[last], gain)
