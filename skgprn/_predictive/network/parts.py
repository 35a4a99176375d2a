"""What a network's prediction is made of: its nodes, its weights, and the outputs' covariances.

signal      E[W Var(f) Wᵀ] under the prior of f, plus the private GPs' variances
noise       E[W diag(node noise) Wᵀ] + diag(output noise)
predictive  the noise, plus the posterior covariance of W f + g
"""

from functools import partial
from typing import Any

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._model.network.rows import apply, diagonal_matrix, times, transposed
from skgprn._predictive.base import CELLS, Detail
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.covariances import total_covariance, transformed, with_deviations
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import total_moments
from skgprn._predictive.network.conditioning import NodeMixture
from skgprn._predictive.network.predictor import NetworkPredictor, unwarped
from skgprn._predictive.rivals import Rivals
from skgprn.kernels._terms import diagonal

_INDUCING = 32  # the most inducing points of a weight, to size the batches
_HERMITE = 40  # the points of the quadrature through a warp, to size the batches


def _over_states(network: NetworkPredictor, means: Array, variances: Array) -> Array:
    """Turn moments (..., states, n) into the mixture's mean and deviation (2, n, ...)."""
    means, variances = (np.moveaxis(part, (-2, -1), (0, 1)) for part in (means, variances))
    weights = network.weights.reshape(-1, *[1] * (means.ndim - 1))
    return np.array(total_moments(means, np.sqrt(variances.clip(0)), weights))


def node_moments(network: NetworkPredictor, X: Array, detail: Detail) -> Array:
    """Return the shared nodes' means and deviations (2, n, q), without their noise."""
    out = np.zeros((2, len(X), network.q))  # which stays zero for a node that is only noise
    size = network.rows_at(detail)
    for rows, mean, spread in network.latent_batches(X, size, detail > Detail.MEAN):
        out[:, rows, : len(mean)] = _over_states(network, mean, np.einsum("kk...->k...", spread))
    return out[:, :, len(network.model.private) :]


def weight_moments(network: NetworkPredictor, X: Array) -> Array:
    """Return the means and deviations (2, n, p, q) of the shared nodes' weights.

    For a node that is only noise, the weights are multiplied by the volatility `exp(u / 2)`.
    """
    model, p, q = network.model, network.n_outputs, network.q
    out = np.empty((2, len(X), p, q))
    noise_alone = (np.arange(q) >= len(model.latents))[:, None, None]
    for rows in chunks(len(X), CELLS // (p * (q + 1) * (len(network.states) + _INDUCING))):
        mean, deviation = network.log_scale(X[rows])
        size = np.exp(noise_alone * (mean / 2 + deviation**2 / 8))  # moments of exp(u / 2)
        square = np.exp(noise_alone * (mean + deviation**2 / 2))
        W, variance = network.weight_moments(X[rows])
        variance = (variance + network.constant_weight_variance[:, :, None, None]) * square
        out[:, rows] = _over_states(network, W * size, variance + W**2 * (square - size**2))
    return out[..., len(model.private) :] * model.outputs.unit[:, None]


def private_kernel(network: NetworkPredictor, output: int, x: Array) -> Any:
    """Return an output's private kernel, if any, in its own units and with its noise."""
    model = network.model
    if output in network.separate:
        gp = network.separate[output].predictor.most_probable
        return gp.model.kernels[0].fitted(gp.x)
    if (kernel := model.private.get(output)) is None:
        return None
    x, log_unit = x.copy(), np.log(model.outputs.unit[output])
    x[[term.amplitudes[0] for term in kernel.terms]] += log_unit
    x[[term.amplitudes[0] for term in kernel.noise]] = log_unit + x[model.log_noise[output]]
    return kernel.fitted(x)


def output_covariance(predictor: Any, X: Array, part: str) -> Array:
    """Return the covariance (n, p, p) between the outputs at each row.

    `part` is one of the three above. The signal and the noise are those of the most probable model,
    on its warped scale.
    """
    top = predictor.most_probable
    if isinstance(top, ConstantPredictor):
        return (part == "predictive" and top.y_err.any()) * top.moments(X, True)[1][..., None] ** 2
    if isinstance(top, LatentPredictor):
        is_predictive = part == "predictive"
        variance = predictor.moments(X, True)[1] ** 2 if is_predictive else _variance(top, X, part)
        return variance.reshape(-1, 1, 1)
    if isinstance(predictor, Rivals) and part == "predictive":
        each = ((m.mean(X, True), output_covariance(m, X, part)) for m in predictor.members)
        return total_covariance(each, predictor.weights)[1]
    p, is_linear = top.n_outputs, top.observing.is_linear
    detail = Detail.SHAPE if part == "predictive" and not is_linear else Detail.MOMENTS
    out, size = np.empty((len(X), p, p)), top.rows_at(detail, p * (p + _HERMITE))
    if part == "predictive":
        for rows, nodes in top.batches(X, detail, size):
            out[rows] = _predictive_covariance(top, nodes)
    else:
        for rows in chunks(len(X), size):
            out[rows] = _prior_covariance(top, X[rows], part)
    return (out + out.mT) / 2


def _variance(gp: LatentPredictor, X: Array, part: str) -> Array:
    """Return the signal or the noise variance (n,) of an output that shares nothing."""
    model = gp.model
    variance = diagonal(model.kernels[0].terms, gp.x, X)[0]
    if part == "noise":
        likelihood: Any = model.likelihood
        variance[:] = likelihood._variance(**model.values(gp.x)) if model.additive else 0.0
    return model.outputs.unit**2 * variance


def _mixed(W: Array, covariance: Array) -> Array:
    """Return `W covariance Wᵀ` for each component and row, (S, n, p, p)."""
    return times(times(W, covariance), transposed(W)).transpose(2, 3, 0, 1)


def _predictive_covariance(network: NetworkPredictor, nodes: NodeMixture) -> Array:
    """Pass each Gaussian component through the warps by Mehler's series, and mix the results."""
    z, observing = nodes.values(noise=True), network.observing
    mean, covariance = z.mean, _mixed(nodes.W, nodes.total_spread)
    np.einsum("snii->sni", covariance)[:] = z.variance + observing.added[1]
    if not z.scale.is_linear:
        mean, covariance = transformed(partial(unwarped, scale=z.scale), mean, covariance)
    total = total_covariance(zip(mean, covariance, strict=True), z.weights.ravel())[1]
    return with_deviations(total, observing.mixture(z, True, Detail.MOMENTS).moments()[1])


def _prior_covariance(network: NetworkPredictor, X: Array, part: str) -> Array:
    """Return the signal's or the noise's covariance (n or 1, p, p), in the warped units."""
    nodes = np.zeros((network.q, len(network.states), len(X)))
    own = np.zeros((network.n_outputs, 1, 1))
    if part == "signal":
        for state, x in enumerate(network.states):
            for k, terms in enumerate(network.solver.latents):
                nodes[k, state] = diagonal(terms, x, X)[0]
        own[list(network.separate), 0, 0] = [gp.signal for gp in network.separate.values()]
    else:
        _, nodes, own, _ = network.expected_noise(X)
        own = own + network.observing.added[1][:, None, None]
    W, weight_variance = network.weight_moments(X)
    own = (own + apply(weight_variance, nodes)).mean(axis=1).T
    covariance = _mixed(W, diagonal_matrix(nodes)).mean(axis=0) + own[:, :, None] * np.eye(len(W))
    return covariance * np.outer(network.model.outputs.unit, network.model.outputs.unit)
