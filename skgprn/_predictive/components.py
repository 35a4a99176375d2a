"""The latents of a latent model as users see them: its components, in the units of y."""

import numpy as np
from numpy.random import Generator
from scipy.special import softmax

from skgprn._arrays import TINY, Array
from skgprn._predictive.base import Detail
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import total_moments
from skgprn._quadrature.gaussian_sum import latents_at, lattice
from skgprn.links import LogSumExp

_LARGEST = 1e87  # an expected count, whose square and its inflation stay finite
_COST = 32  # the numbers held for each point of the link's lattice


def _are_counts(predictor: LatentPredictor) -> bool:
    """Say whether the components are expected counts, which add up to the prediction."""
    add_up = isinstance(predictor.model.link, LogSumExp) or len(predictor.components) == 1
    return predictor.model.counts and add_up


def _in_user_units(predictor: LatentPredictor, state: int, X: Array, latents: Array) -> Array:
    """Turn one state's standardised latents (K, draws, n) into components; they are overwritten."""
    link = predictor.model.link
    if not _are_counts(predictor):
        return link._components(link._natural(latents))
    theta = predictor.states[state, predictor.model.link_slots]
    shares = link._shares(latents, theta) if isinstance(link, LogSumExp) else 1.0
    return shares * predictor.observe(state, X, latents)[..., 0].clip(max=_LARGEST)


def component_moments(predictor: LatentPredictor, X: Array) -> Array:
    """Return the components' means and deviations (2, n, K).

    A component of a measurement is linear in the latents. That of a count is its share of the rate.
    """
    link, weights = predictor.model.link, predictor.weights[:, None, None]
    out = np.empty((2, len(X), len(predictor.components)))
    for rows, mean, variance in predictor.marginals(X, False, predictor.rows_at(_COST)):
        if not _are_counts(predictor):
            mean = link._components(link._natural(mean.T)).T
            variance = link._components(variance.T).T
            out[:, rows] = total_moments(mean, np.abs(link.units_) * np.sqrt(variance), weights)
            continue
        total = predictor.mixture(X[rows], predictor.linked(mean, variance), False, Detail.MOMENTS)
        out[:, rows] = total.moments()
        if len(predictor.components) > 1:
            states = enumerate(zip(mean, variance, strict=True))
            each = [_count_moments(predictor, state, X[rows], *own) for state, own in states]
            means, deviations = np.stack(each, axis=1)
            centre, deviation = total_moments(means, deviations, weights)
            # Rescale the means, so that they add up to the prediction exactly.
            out[:, rows] = centre * out[0, rows] / centre.sum(axis=1, keepdims=True), deviation
    return out


def _count_moments(
    predictor: LatentPredictor, state: int, X: Array, mean: Array, variance: Array
) -> Array:
    """Return the moments (2, n, K) of each component's expected count, by the trapezoid rule."""
    link = predictor.model.link
    root, shared = link._split(variance)
    points = lattice(root.shape[2], len(predictor.states) > 1).points
    weights = softmax(-0.5 * (points**2).sum(axis=1))[:, None]
    counts = _in_user_units(predictor, state, X, latents_at(points, mean, root).mT)
    # A shift common to all latents multiplies every component by one log-normal factor.
    inflation = np.exp(np.minimum(link.unit_**2 * shared, 100.0))
    first, second = (weights * counts).sum(axis=1), (weights * counts**2).sum(axis=1)
    deviation = np.sqrt((second * inflation - first**2).clip(0) * inflation)
    return np.array([first * np.sqrt(inflation) + TINY, deviation]).mT


def sample_components(predictor: LatentPredictor, X: Array, count: int, rng: Generator) -> Array:
    """Return joint draws (K, count, n)."""
    out = np.empty((len(predictor.components), count, len(X)))
    for state, which in predictor.resample_states(count, rng):
        latents = predictor.draw_latents(state, X, len(which), rng, noise=False)
        out[:, which] = _in_user_units(predictor, state, X, latents)
    return out
