"""Starts for a network with changing weights, from one fitted with constant weights."""

from dataclasses import replace

import numpy as np

from skgprn._arrays import Array, thinned
from skgprn._inference.optimise import Optimum
from skgprn._model.network.model import NOISE_FLOOR, NetworkModel
from skgprn._model.network.weights import VariationalWeights
from skgprn._search.effort import QUICK_ROWS, START_RATIO
from skgprn._search.network.start import fullest_rows
from skgprn._search.priors import TRADE_MARGIN, TRADE_MISS, VAGUE_LOG_SD, WEIGHT_SD
from skgprn._solvers.inducing import InducingBasis, choose_inducing, shortened
from skgprn.kernels import White
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import diagonal

_INDUCING = 6, 30  # the fewest and the most inducing rows; each stands for at least six rows
_MOST_VALUES = 30_000  # weights times inducing rows
_SLOWER = 1.0  # in log length scales; quick changes could imitate any smooth node


def with_noise_node(model: NetworkModel, x: Array, binder: Binder) -> tuple[NetworkModel, Array]:
    """Give half of the noise to a new node, which lets it change while the signal does not."""
    table, node = binder.table, binder.bind(White(), normalised=True)
    column = table.add(np.sqrt(model.row_noise(x) / 2), centre=0.0, spread=WEIGHT_SD)
    weights = replace(model.weights, constant=np.column_stack([model.weights.constant, column]))
    amplitudes = [term.amplitudes[0] for old in model.nodes for term in old.noise]
    x, others = table.extended(x), np.array([*model.log_noise, *amplitudes])
    x[others[table.free[others]]] -= 0.5 * np.log(2)
    return model.changed(nodes=[*model.nodes, node], weights=weights), x


def inducing_rows(model: NetworkModel, x: Array, kernel: BoundKernel) -> Array:
    """Return the inducing points, at which the weights' changes are parameters."""
    affordable = _MOST_VALUES // model.weights.constant.size
    rank = int(np.clip(min(len(model.X) // _INDUCING[0], affordable), *_INDUCING))
    shorter = shortened([kernel.terms], x, by=1.5)
    return choose_inducing(kernel.terms, shorter, model.X, 0.0, rank)[0]


def _first_variances(model: NetworkModel, x: Array) -> Array:
    """Return the variances at which the weights' changes start: a fraction of their squares."""
    squares = x[model.weights.constant] ** 2 + model.row_noise(x)[:, None] / len(model.nodes)
    return squares / START_RATIO**2


def regressed_changes(
    fit: Optimum[NetworkModel], model: NetworkModel, x: Array, kernel: BoundKernel, inducing: Array
) -> Array:
    """Regress each output's residuals on changing multiples of the fit's nodes.

    From no change at all, the bound rises fastest by shrinking the changes' scale. That loses a
    weight which changes sign, and so is near zero on average.
    """
    changes = np.zeros((*model.weights.constant.shape, len(inducing)))
    if not (count := len(model.latents) - len(model.private)):
        return changes
    rows = thinned(np.arange(len(model.X)), QUICK_ROWS)
    basis = InducingBasis(kernel.terms, x, inducing)
    latents = fit.model.latent_means(fit.model.table.extended(fit.x), fit.solver, model.X[rows])
    residuals = model.unexplained(x, latents, rows)
    features = _products(latents[:, -count:], basis.features(model.X[rows])[0])
    unit, noise = diagonal(kernel.terms, x, inducing)[0].mean(), model.row_noise(x)
    for j, variances in enumerate(_first_variances(model, x)[:, :count] / unit):
        seen, scales = ~np.isnan(residuals[:, j]), np.sqrt(variances).repeat(len(inducing))
        loads, _ = _ridge(features[seen] * scales, residuals[seen, j, None], noise[j])
        changes[j, :count] = (scales * loads[:, 0]).reshape(count, -1) @ basis.lower.T
    return changes


def _products(nodes: Array, features: Array) -> Array:
    """Return each row's products of every node with every feature, as (n, nodes × features)."""
    return (nodes[:, :, None] * features[:, None]).reshape(len(nodes), -1)


def with_free_weights(
    model: NetworkModel, x: Array, kernel: BoundKernel, inducing: Array, changes: Array
) -> tuple[NetworkModel, Array]:
    """Let the weights vary, from these `changes` (p, q, m) at the inducing rows."""
    table, constant, noise = model.table, model.weights.constant, model.row_noise(x)
    size = _first_variances(model, x) + (changes**2).mean(axis=2)
    size /= diagonal(kernel.terms, x, model.X)[0].mean()
    log_scales = table.add(0.5 * np.log(size))
    table.pool(log_scales.ravel(), VAGUE_LOG_SD)
    by_output = np.log(len(model.X) / len(inducing) / noise)
    log_precisions = by_output[:, None, None] + np.zeros_like(changes)
    weights = VariationalWeights(
        constant, log_scales, kernel, inducing,
        table.add(changes), table.add(log_precisions, spread=10.0),
    )  # fmt: skip
    return model.changed(weights=weights), table.extended(x)


def trading_nodes_for_changes(
    fit: Optimum[NetworkModel], kernel: BoundKernel, inducing: Array
) -> tuple[NetworkModel, Array] | None:
    """Return a start in which changing weights on the strong nodes replace the weak ones.

    As many nodes are replaced as slowly changing multiples of the rest can explain; if none, return
    None. Left in, such nodes would stand in for the changes, which then have nothing to gain.
    """
    model, x = fit.model, fit.model.table.extended(fit.x)
    if len(model.nodes) < 2 or len(model.latents) != len(model.nodes) or model.private:
        return None
    W, noise, (signal, node_noise) = x[model.weights.constant], model.row_noise(x), model.shares(x)
    # In an output's gap, a node that stands in for its changes is unknown.
    rows = thinned(fullest_rows(model.outputs.y), QUICK_ROWS)
    order = np.argsort(-signal.sum(axis=0))
    nodes = model.latent_means(x, fit.solver, model.X[rows])
    x = np.where(model.table.free, shortened([kernel.terms], x, by=-_SLOWER), x)
    basis = InducingBasis(kernel.terms, x, inducing)
    slow = basis.features(model.X[rows])[0]
    for count in range(1, W.shape[1]):
        strong, weak = order[:count], order[count:]
        features = _products(nodes[:, strong], slow)
        precision = ((W[:, weak] ** 2).T @ (1 / noise)).max()  # of the best-measured weak node
        loads, errors = _ridge(features, nodes[:, weak], 1 / (precision + NOISE_FLOOR))
        missed = np.einsum("pk,kl,pl->p", W[:, weak], errors.T @ errors / len(rows), W[:, weak])
        dropped = W[:, weak] ** 2 @ nodes[:, weak].var(axis=0)
        if (missed / noise).sum() < TRADE_MISS * (dropped / noise).sum() - TRADE_MARGIN:
            changes = (W[:, weak] @ loads.T).reshape(len(W), count, -1) @ basis.lower.T
            smaller = model.on_nodes(strong.tolist())
            lost = node_noise[:, weak].sum(axis=1) + missed
            x[model.log_noise] = 0.5 * np.log(np.exp(2 * x[model.log_noise]) + lost)
            return with_free_weights(smaller, x, kernel, inducing, changes)
    return None


def _ridge(features: Array, values: Array, noise: float) -> tuple[Array, Array]:
    """Return the coefficients under a unit prior, and the errors with each row left out."""
    gram = features.T @ features + max(noise, NOISE_FLOOR) * np.eye(features.shape[1])
    gain = np.linalg.solve(gram, features.T)
    loads, leverage = gain @ values, np.einsum("nm,mn->n", features, gain)
    return loads, (values - features @ loads) / (1 - leverage)[:, None]
