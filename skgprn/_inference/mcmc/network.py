"""Sample a regression network's weights and hyperparameters, with its nodes integrated out.

Rotating nodes that have the same kernel leaves the likelihood unchanged. So convergence is judged
on `W Wᵀ`, which is identified, and not on the weights W.
"""

from functools import partial

import numpy as np
from numpy.random import Generator
from scipy.optimize import linear_sum_assignment

from skgprn._arrays import Array
from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.changing import ChangingTarget
from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.diagnostics import N_FITTED, Report, monitored_rows
from skgprn._inference.mcmc.sampling import sample
from skgprn._inference.mcmc.square import SquareTarget
from skgprn._model.network.model import NetworkModel
from skgprn._model.network.weights import SampledWeights, VariationalWeights
from skgprn._solvers.selection import Budget, SolverChoice

TYPICAL_CHANGE = 0.2  # the prior median of a weight's change, in deviations of its output
_SLIGHT = 0.05  # a site counts as exact if its variance is below this share of the noise's
_SCALE_LOG_SD = 1.0  # around a term's fitted length scale, which keeps it to its role
MAX_SAMPLED = 2000  # parameters, for which the metric is a dense matrix


def sample_network(
    model: NetworkModel, x: Array, choice: SolverChoice, schedule: Schedule, rng: Generator
) -> tuple[NetworkModel, Array, dict[str, Array], Report]:
    """Start from a variational fit; return the model, its kept states, all draws and a report."""
    target = with_sampled_weights(_set_free(model, x), x, choice.within(Budget.NETWORK_STEP))
    model, start = target.model, target.model.table.extended(x)
    samples = sample(target, schedule, rng, partial(_identified_draws, model, start))
    xs = align_nodes(model, samples.xs, start)
    model = model.by_relevance(np.median(xs, axis=(0, 1)))
    return model, np.concatenate(xs[:, samples.kept]), _named_draws(model, xs), samples.report


def _set_free(model: NetworkModel, x: Array) -> NetworkModel:
    """Choose what is sampled, and under which priors, where that differs from the usual fit."""
    # Free the warps that the fit held, unless an output's fixed sites depend on its warp.
    sited = model.cells.site_variance.max(axis=0) > _SLIGHT * model.row_noise(x)
    for j, slots in model.outputs.slots.items():
        # A value that the output's own fit held has no prior, and stays held.
        model.table.free[slots] = np.isfinite(model.table.spread[slots]) & ~sited[j]
    if model.is_square:  # a node's size is confounded with its weights, so fix its largest term
        largest = (max(n.terms + n.noise, key=lambda term: term.variance(x)) for n in model.nodes)
        model.table.hold(np.array([term.amplitudes[0] for term in largest]), x)
        # A node's terms could swap their scales, in modes that the chains seldom cross between.
        for lengths in (node.lengths for node in model.nodes if node.terms[1:]):
            model.table.centre[lengths], model.table.spread[lengths] = x[lengths], _SCALE_LOG_SD
    return model.changed(weight_covariance=None)


def _named_draws(model: NetworkModel, xs: Array) -> dict[str, Array]:
    """Return the draws (chain, draw, len(x)) by name, in the user's units."""
    outputs, weights, free = model.outputs, model.weights, model.table.free
    named = {
        "mean": outputs.centre + outputs.unit * xs[..., model.offsets],
        "noise_std": outputs.unit * np.exp(xs[..., model.log_noise]),
        "weights": outputs.unit[:, None] * xs[..., weights.constant],
    }
    for k, node in enumerate(model.nodes):
        named |= node.named_draws(f"node_{k}", xs, free)
    for j, kernel in model.private.items():
        named |= kernel.named_draws(f"private_{j}", xs, free)
    if isinstance(weights, SampledWeights):
        named |= weights.kernel.named_draws("weight_kernel", xs, free)
        named["weight_scales"] = outputs.unit[:, None] * np.exp(xs[..., weights.log_scales])
    return named | outputs.named_draws(xs)


def _identified_draws(model: NetworkModel, start: Array, xs: Array) -> dict[str, Array]:
    """Return the named draws, with the weights in forms that no rotation of the nodes changes."""
    if len({node.kind for node in model.nodes}) < len(model.nodes):  # like nodes may have swapped
        xs = align_nodes(model, xs, start)
    named = _named_draws(model, xs)
    if "weight_scales" in named:
        named["weight_scales"] = np.linalg.norm(named["weight_scales"], axis=-1)
    W = xs[..., model.weights.constant]
    return named | {"weights": (W @ W.mT)[..., *np.triu_indices(W.shape[-2])][..., :N_FITTED]}


def with_sampled_weights(model: NetworkModel, x: Array, choice: SolverChoice) -> CollapsedTarget:
    """Return the target, with any variational weights replaced by free ones at their mean."""
    old = model.weights
    if isinstance(old, VariationalWeights):
        loads = model.table.add(old.mean_loads(x), step=1.0)
        model.table.centre[old.log_scales] = np.log(TYPICAL_CHANGE)
        weights = SampledWeights(old.constant, old.log_scales, old.kernel, old.inducing, loads)
        model, x = model.changed(weights=weights), model.table.extended(x)
    if len(model.free) > MAX_SAMPLED:
        raise ValueError(
            f'inference="mcmc" is limited to {MAX_SAMPLED:,} parameters; this network has '
            f'{len(model.free):,}. Use inference="vb", or fewer nodes.'
        )
    if isinstance(old, VariationalWeights):
        return ChangingTarget(model, model.solver(x, choice), x, np.exp(x[old.log_precisions] / 2))
    target = SquareTarget if model.is_square else CollapsedTarget
    return target(model, model.solver(x, choice), x)


def align_nodes(model: NetworkModel, draws: Array, reference: Array) -> Array:
    """Undo switches of sign and of label in draws (..., len(x)) by matching the weights.

    Each draw's nodes are assigned to those of a reference so that their weights overlap most.
    """
    weights, rows = model.weights, model.X[monitored_rows(len(model.X), 25)]
    signed = [weights.constant, *([weights.loads] if isinstance(weights, SampledWeights) else [])]
    places = [np.append(node.positions, weights.of_node(k)) for k, node in enumerate(model.nodes)]
    kinds = np.array([node.kind for node in model.nodes])
    barred = 1e12 * (kinds[:, None] != kinds)  # the cost of swapping unlike nodes
    wanted, aligned = weights.at(reference, rows).mean, draws.copy()
    flat = aligned.reshape(-1, len(reference))
    matrices = np.array([weights.at(x, rows).mean for x in flat])
    for _ in range(2):  # first to the start of the chains, then to the mean of the aligned draws
        for x, W in zip(flat, matrices, strict=True):
            overlap = np.einsum("pkn,pln->kl", wanted, W)
            order = linear_sum_assignment(barred - np.abs(overlap))[1]
            signs = np.where(overlap[np.arange(len(order)), order] < 0, -1.0, 1.0)
            x[np.concatenate(places)] = x[np.concatenate([places[k] for k in order])]
            W[:] = W[:, order] * signs[:, None]
            for slots in signed:
                x[slots[:, signs < 0]] *= -1
        wanted = matrices.mean(axis=0)
    return aligned
