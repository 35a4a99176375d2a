"""Leave-one-out predictions in closed form (Rasmussen and Williams 2006, section 5.4.2).

A row's residual given the others is `α / diag(C⁻¹)`, and its variance `1 / diag(C⁻¹)`. Where sites
only approximate the rows, these are EP's cavities.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from skgprn._arrays import TINY, Array
from skgprn._inference.network_noise import Cavity
from skgprn._inference.site_update import cavity_of
from skgprn._model.latent import RowSites
from skgprn._predictive.base import Detail, Predictor
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.latent import Component, LatentPredictor
from skgprn._predictive.mixtures import GaussianMixture, Mixture
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.rivals import MixtureOfRivals, Rivals
from skgprn.links import Sum


def _cavities(component: Component) -> Array:
    """Return each training row's cavity: the posterior of a latent without that row's site.

    The three arrays (S, n) are the means, the variances, and the log density of each site under its
    cavity, up to a constant.
    """
    model, k, each = component.model, component.latent, []
    for state, x in enumerate(component.states):
        sites = component.sites(state)
        residual, spread = component.solver.left_out(x, sites)
        noise = sites.noise[:, 0, 0] - model.white_variances(x)[k]
        on_latent = RowSites(sites.values[:, 0] + model.latent_means(x)[k], noise)
        log_density = -0.5 * (residual**2 / spread + np.log(spread))
        each.append([*cavity_of(on_latent, residual, spread), log_density])
    return np.stack(each, axis=1)


def _of_latent_model(predictor: LatentPredictor, detail: Detail) -> Mixture:
    model = predictor.model
    mean, variance, log_density = np.stack([*map(_cavities, predictor.components)], axis=-1)
    z = predictor.linked(mean, variance)
    if model.additive:
        known = np.array([model.outputs.standardise(x).variances for x in predictor.states])
        z = replace(z, variance=z.variance + known.repeat(len(z.mean) // len(known), axis=0))
    if len(predictor.components) == 1 and isinstance(model.link, Sum):
        if not model.is_exact:  # use the rows' own likelihood, not their sites' density
            for s, x in enumerate(predictor.states):
                log_density[s] = model.convolve_rows(x, slice(None), mean[s], variance[s]).log_z
        # Importance weights 1 / p(y_i | other rows, x) leave the row out of the hyperparameters'
        # posterior too.
        z = replace(z, weights=softmax(np.log(z.weights + TINY) - log_density, axis=0))
    return predictor.mixture(model.X, z, True, detail)


def _of_network(network: NetworkPredictor, detail: Detail) -> Mixture:
    """Leave out one cell at a time, so that the row's other outputs count too."""
    model, weights = network.model, network.weights[:, None, None]
    each = np.zeros((2, len(network.states), *model.outputs.y.shape))
    for state, x in enumerate(network.states):
        residuals = model.residuals(x, network.solver)
        for j in range(network.n_outputs):
            cavity = Cavity.of(model, x, residuals, j)
            each[:, state, cavity.rows, j] = cavity.mean, cavity.variance
    z = GaussianMixture(weights, each[0], each[1] + TINY, network.observed.scale)
    return network.observing.mixture(z, True, detail)


def left_out_mixture(predictor: Any, detail: Detail) -> Mixture:
    """Return each training value's distribution, given the other values."""
    if isinstance(predictor, Rivals):
        parts = [left_out_mixture(member, detail) for member in predictor.members]
        return MixtureOfRivals(parts, predictor.weights[:, None, None])
    if isinstance(predictor, NetworkPredictor):
        return _of_network(predictor, detail)
    return _of_latent_model(predictor, detail)


def leave_one_out(predictor: Predictor) -> list[Array]:
    """Return, for each output, the means and deviations (2, n) at the rows that measure it."""
    if isinstance(predictor, ConstantPredictor):
        return predictor.leave_one_out()
    moments = np.array(left_out_mixture(predictor, Detail.MOMENTS).moments())
    measured = ~np.isnan(predictor.most_probable.model.outputs.y)
    return [moments[:, rows, j] for j, rows in enumerate(measured.T)]
