"""Leave-one-out predictions in closed form (Rasmussen and Williams 2006, section 5.4.2).

A row's residual given the others is `α / diag(C⁻¹)`, and its variance `1 / diag(C⁻¹)`. Where sites
only approximate the rows, these are EP's cavities.
"""

from typing import Any

import numpy as np
from scipy.special import softmax

from skgprn._predictive.base import Detail
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import Mixture, total_moments
from skgprn._predictive.rivals import MixtureOfRivals, Rivals
from skgprn._runtime import TINY, Array
from skgprn.links import Sum


def cavities(predictor: LatentPredictor, latent: int = 0) -> tuple[Array, Array, Array]:
    """Return each training row's cavity: the posterior of its latent without its own site.

    The three arrays (S, n) are the means, the variances, and the log density of each site under its
    cavity, up to a constant.
    """
    model, component = predictor.model, predictor.components[latent]
    out = np.empty((3, len(predictor.states), len(model.X)))
    for state, x in enumerate(predictor.states):
        sites = component.sites(state)
        residual, variance = component.solver.left_out(x, sites)
        out[0, state] = model.latent_means(x)[latent] + sites.values[:, 0] - residual
        out[1, state] = variance - sites.noise[:, 0, 0] + model.white_variances(x)[latent]
        out[2, state] = -0.5 * (residual**2 / variance + np.log(variance))
    return out[0], out[1].clip(1e-150), out[2]


def left_out_mixture(predictor: Any, detail: Detail) -> Mixture:
    """Return each training value's distribution, given the other rows."""
    if isinstance(predictor, Rivals):
        batches = [[left_out_mixture(member, detail)] for member in predictor.members]
        return MixtureOfRivals(batches, predictor.weights[:, None, None])
    model, each = predictor.model, range(len(predictor.components))
    mean, variance, log_density = np.stack([cavities(predictor, k) for k in each], axis=-1)
    z = predictor.linked(mean, variance)
    if model.additive:
        known = np.array([model.outputs.standardise(x).variances[:, 0] for x in predictor.states])
        z = z._replace(variance=z.variance + known.repeat(z.mean.shape[1] // len(known), 0).T)
    if len(each) == 1 and isinstance(model.link, Sum):
        if not model.is_exact:  # use the rows' own likelihood, not their sites' density
            for state, x in enumerate(predictor.states):
                z_state = model.link._gaussian_sum(mean[state], variance[state], x[:0])
                log_density[state] = model.convolution_at(x)(slice(None), z_state).log_z
        # Importance weights 1 / p(y_i | other rows, x) leave the row out of the hyperparameters'
        # posterior too.
        log_weights = np.log(predictor.weights + TINY)[:, None] - log_density[:, :, 0]
        z = z._replace(weights=softmax(log_weights, axis=0).T)
    return predictor.mixture(model.X, z, True, detail)


def leave_one_out(predictor: Any) -> list[Array]:
    """Return, for each output, the means and deviations (2, n) at the rows that measure it."""
    if hasattr(predictor, "leave_one_out"):
        return predictor.leave_one_out()
    if hasattr(predictor.most_probable, "leave_one_out"):  # rival networks
        each = zip(*(member.leave_one_out() for member in predictor.members), strict=True)
        weights = predictor.weights[:, None]
        stacked = (np.stack(own, axis=1) for own in each)
        return [np.array(total_moments(mean, deviation, weights)) for mean, deviation in stacked]
    return [np.array(left_out_mixture(predictor, Detail.MOMENTS).moments())[:, :, 0]]
