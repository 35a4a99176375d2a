"""The latents of a latent model as users see them: its components, in the units of y."""

import numpy as np
from scipy.special import softmax

from skgprn._predictive.base import Detail, resample_states
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import total_moments
from skgprn._predictive.rates import with_linear_top
from skgprn._quadrature.gaussian_sum import latents_at, lattice
from skgprn._runtime import TINY, Array
from skgprn.links import LogSumExp


def _are_counts(predictor: LatentPredictor) -> bool:
    """Say whether the components are expected counts, which add up to the prediction."""
    add_up = isinstance(predictor.model.link, LogSumExp) or len(predictor.components) == 1
    return predictor.model.counts and add_up


def _in_user_units(predictor: LatentPredictor, state: int, X: Array, latents: Array) -> Array:
    """Turn one state's standardised latents (K, ..., n) into components."""
    model, link = predictor.model, predictor.model.link
    if not _are_counts(predictor):
        return link._components(link._natural(latents))
    theta = predictor.states[state, model.link_slots]
    shares = link._shares(latents, theta) if isinstance(link, LogSumExp) else np.ones(latents.shape)
    log_rate = link.centre_ + link.unit_ * link._standardised(latents.copy(), theta)
    log_rate = with_linear_top(log_rate, predictor.rate_limit)
    return shares * np.exp((log_rate + model.log_exposure(X)[:, 0]).clip(max=200))


def component_moments(predictor: LatentPredictor, X: Array) -> Array:
    """Return the components' means and deviations (2, n, K)."""
    link, weights = predictor.model.link, predictor.weights[:, None, None]
    out = np.empty((2, len(X), len(predictor.components)))
    for rows, mean, variance in predictor.marginals(X, noise=False, cost=32):
        if not _are_counts(predictor):
            mean = link._components(link._natural(mean.T)).T
            variance = link._components(variance.T).T
            out[:, rows] = total_moments(mean, np.abs(link.units_) * np.sqrt(variance), weights)
            continue
        total = predictor.mixture(X[rows], predictor.linked(mean, variance), False, Detail.MOMENTS)
        out[:, rows] = total.moments()
        if len(predictor.components) > 1:
            each = (_counts(predictor, s, X[rows], mean[s], variance[s]) for s in range(len(mean)))
            means, deviations = np.stack(list(each), axis=1)
            centre, deviation = total_moments(means, deviations, weights)
            out[:, rows] = centre * out[0, rows] / centre.sum(axis=1, keepdims=True), deviation
    return out


def _counts(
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


def sample_components(
    predictor: LatentPredictor, X: Array, count: int, rng: np.random.Generator
) -> Array:
    """Return joint draws (K, count, n)."""
    out = np.empty((len(predictor.components), count, len(X)))
    for state, which in resample_states(predictor.weights, count, rng):
        latents = predictor.draw_latents(state, X, len(which), rng, noise=False)
        out[:, which] = _in_user_units(predictor, state, X, latents)
    return out
