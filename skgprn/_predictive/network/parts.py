"""What a network's prediction is made of: its nodes, its weights, and the outputs' covariances.

signal      E[W Var(f) Wᵀ] under the prior of f, plus the private GPs' variances
noise       E[W diag(node noise) Wᵀ] + diag(output noise)
predictive  the noise, plus the posterior covariance of W f + g
"""

from typing import Any

import numpy as np

from skgprn._model.network.rows import apply, diagonal_matrix, times
from skgprn._predictive.base import CELLS, Detail
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.covariances import as_correlation, total_covariance, with_deviations
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import total_moments
from skgprn._predictive.network.conditioning import NodeMixture
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.rivals import Rivals
from skgprn._runtime import Array, chunks
from skgprn.kernels._terms import diagonal

_INDUCING = 32  # the most inducing points of a weight, to size the batches


def _over_states(means: Array, variances: Array) -> Array:
    """Turn moments (..., states, n) into the mixture's mean and deviation (2, n, ...)."""
    means, variances = (np.moveaxis(part, (-2, -1), (0, 1)) for part in (means, variances))
    return np.array(total_moments(means, np.sqrt(variances.clip(0)), None))


def node_moments(network: NetworkPredictor, X: Array, detail: Detail) -> Array:
    """Return the shared nodes' means and deviations (2, n, q), without their noise."""
    out, first = np.zeros((2, len(X), len(network.model.nodes))), len(network.model.private)
    for rows, means, covariances in network.node_batches(X, detail):
        out[:, rows] = _over_states(means[first:], np.einsum("kk...->k...", covariances)[first:])
    return out


def weight_moments(network: NetworkPredictor, X: Array) -> Array:
    """Return the means and deviations (2, n, p, q) of the shared nodes' weights.

    For a node that is only noise, the weights are multiplied by the volatility `exp(u / 2)`.
    """
    model, p, q = network.model, network.p, network.q
    out, first = np.empty((2, len(X), p, len(model.nodes))), len(model.private)
    noise_alone = (np.arange(first, q) >= len(model.latents))[:, None, None]
    for rows in chunks(len(X), CELLS // (p * (q + 1) * (len(network.states) + _INDUCING))):
        mean, deviation = network.log_scale(X[rows])
        size = np.exp(noise_alone * (mean / 2 + deviation**2 / 8))  # moments of exp(u / 2)
        square = np.exp(noise_alone * (mean + deviation**2 / 2))
        W, variance = (part[:, first:] for part in network.weight_moments(X[rows]))
        if model.weight_covariance is not None:
            variance = (
                variance + np.einsum("pkk->pk", model.weight_covariance)[:, first:-1, None, None]
            )
        out[:, rows] = _over_states(W * size, variance * square + W**2 * (square - size**2))
    return out * model.outputs.unit[:, None]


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
    top, predictive = predictor.most_probable, part == "predictive"
    if isinstance(top, ConstantPredictor):
        return (predictive and top.y_err.any()) * top.moments(X, True)[1][:, :, None] ** 2
    if isinstance(top, LatentPredictor):
        variance = predictor.moments(X, True)[1] ** 2 if predictive else _variance(top, X, part)
        return variance.reshape(-1, 1, 1)
    if predictive and isinstance(predictor, Rivals):
        each = ((m.moments(X, True)[0], output_covariance(m, X, part)) for m in predictor.members)
        return total_covariance(each, predictor.weights)[1]
    out, detail = np.empty((len(X), top.p, top.p)), Detail.MEAN
    if predictive:
        detail = Detail.MOMENTS if top.observing.is_linear else Detail.SHAPE
    for rows, nodes in top.batches(X, detail, top.p**2):
        covariance = _standardised_covariance(top, X[rows], nodes, part)
        if predictive:
            z = nodes.values(True)
            correlation = z.unwarp_correlation(as_correlation(covariance), "ni,nj->nij")
            deviations = top.observing.mixture(z, True, Detail.MOMENTS).moments()[1]
            covariance = with_deviations(correlation, deviations)
        else:
            covariance *= np.outer(top.model.outputs.unit, top.model.outputs.unit)
        out[rows] = (covariance + covariance.mT) / 2
    return out


def _variance(gp: LatentPredictor, X: Array, part: str) -> Array:
    """Return the signal or the noise variance (n,) of an output that shares nothing."""
    model = gp.model
    variance = diagonal(model.kernels[0].terms, gp.x, X)[0]
    if part == "noise":
        likelihood: Any = model.likelihood
        variance[:] = likelihood._variance(**model.values(gp.x)) if model.additive else 0.0
    return model.outputs.unit**2 * variance


def _standardised_covariance(
    network: NetworkPredictor, X: Array, nodes: NodeMixture, part: str
) -> Array:
    """Return `E[W inner Wᵀ] + diag(variances)`, where `inner` is the nodes' covariance."""
    (W, weight_variance), noise = network.weight_moments(X), network.expected_noise(X)
    n_states, predictive = len(network.states), part == "predictive"
    step = nodes.signal.shape[1] // n_states  # the components of one state
    mean, spread = nodes.signal[:, ::step], nodes.signal_spread[:, :, ::step]
    W = np.broadcast_to(W, (*W.shape[:3], len(X)))
    if part == "signal":
        inner, variances = diagonal_matrix(_prior_variances(network, X)), np.zeros((len(W), 1, 1))
        variances[list(network.separate), 0, 0] = [gp.signal for gp in network.separate.values()]
    else:
        inner = diagonal_matrix(noise.node_noise) + spread
        variances = noise.output_noise + network.observing.added[1][:, None, None]
        variances = variances + predictive * (nodes.own.signal + nodes.own.noise)
    squares = np.einsum("kk...->k...", inner) + predictive * mean**2
    variances = variances + apply(weight_variance, squares)
    shape = len(X), network.p, network.q * n_states
    left, right = (A.transpose(3, 0, 1, 2).reshape(shape) for A in (times(W, inner), W))
    covariance = left @ right.mT / n_states + variances.mean(axis=1).T[:, :, None] * np.eye(len(W))
    if predictive:
        centres = (network.observed.offsets + apply(W, mean)).transpose(2, 0, 1)
        centres -= centres.mean(axis=2, keepdims=True)
        covariance += centres @ centres.mT / n_states
    return covariance


def _prior_variances(network: NetworkPredictor, X: Array) -> Array:
    variances = np.zeros((network.q, len(network.states), len(X)))
    for state, x in enumerate(network.states):
        for k, terms in enumerate(network.solver.latents):
            variances[k, state] = diagonal(terms, x, X)[0]
    return variances
