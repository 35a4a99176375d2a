"""Fit a regression network by variational Bayes, choosing its structure by the bound.

1. A GP on each principal component gives each node its start and its smoothness.
2. The network is fitted with constant weights, and nodes that do not pay for themselves go.
3. The weights are set free to vary, and stay so if the bound rises.
4. The search runs on a subset and a cheap solver; the values are then refined on more rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from skgprn._inference.network import N_WEIGHT_DRAWS, NetworkModel
from skgprn._inference.optimise import Effort, Optimum, climb, score, subset
from skgprn._inference.process import ProcessModel, fit_process
from skgprn._inference.weights import VariationalWeights, Weights
from skgprn._likelihoods.scaling import Outputs
from skgprn._runtime import Array
from skgprn._solvers.inducing import choose_inducing
from skgprn._solvers.selection import SolverChoice, shortened, time_column
from skgprn.kernels import Kernel, White
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import diagonal, gram

MAX_AUTO_NODES = 8
_MAX_LANE_CELLS = 2**24  # rows times weights times draws in one evaluation of the bound
SEARCH_DENSE = 450
_VARY = 0.3  # the weights' changes start at this share of their size

Fit = Optimum[NetworkModel]


@dataclass(frozen=True)
class NetworkSpec:
    """`node_kernels` has one kernel per node, or just one if the number is left open."""

    node_kernels: list[Kernel]
    choose_nodes: bool
    weight_kernel: Kernel | None  # None for constant weights
    must_vary: bool = False


def fit_network(
    spec: NetworkSpec, binder: Binder, outputs: Outputs, choice: SolverChoice, effort: Effort
) -> Fit:
    X, table = binder.X, binder.table
    p = outputs.y.shape[1]
    search = replace(
        choice,
        dense_limit=SEARCH_DENSE,
        max_rank=200,
        states_only=len(X) > 1000 and X.shape[1] == 1,
    )
    model, x = _start(spec, binder, outputs, search, effort)
    choice.check(model.latents, len(X))
    n_nodes = len(model.nodes) + 1
    affordable = _MAX_LANE_CELLS // (p * n_nodes * N_WEIGHT_DRAWS)
    in_time = choice.name in ("auto", "markov") and time_column(model.latents) is not None
    size = max(min(affordable, (20_000 if in_time else 8000) // n_nodes), 200)
    part = model.on_rows(subset(X, outputs.y, size if len(X) > 1.3 * size else len(X)))
    pace = effort.rough(0.1, effort.max_iter)
    fit = climb(part, x, search, pace)
    if spec.choose_nodes:
        fit = _prune(fit, search, effort)
    if spec.weight_kernel is not None:
        fit = _let_weights_vary(fit, spec, binder, search, pace)
    x = np.append(fit.x, table.start[len(fit.x) :])
    whole = fit.model.changed(X=X, outputs=outputs)
    varying = isinstance(whole.weights, VariationalWeights)
    size = min(affordable * (1 if varying else N_WEIGHT_DRAWS), 8 * len(part.X))
    if len(part.X) < len(X) and size > 1.5 * len(part.X):
        larger = whole.on_rows(subset(X, outputs.y, size))
        if varying:
            x[whole.weights.log_precisions] += np.log(len(larger.X) / len(part.X))
        polished = climb(
            larger, x, search, effort.rough(0.3, 25), None if varying else fit.curvature(size)
        )
        x = polished.x
    return replace(fit, model=whole, x=x)


def _principal_components(values: Array) -> tuple[Array, Array, Array]:
    """Return unit-variance scores (n, r), loadings (p, r) and variances, bridging gaps."""
    seen = ~np.isnan(values)
    filled = np.where(seen, values, 0.0)
    for _ in range(1 if seen.all() else 15):
        left, singular, right = np.linalg.svd(filled, full_matrices=False)
        shrunk = np.maximum(
            singular - singular[len(singular) // 2 :].mean() ** 2 / (singular + 1e-300), 0
        )
        filled = np.where(seen, values, (left * shrunk) @ right)
    signs = _signs(right)
    deviations = singular / np.sqrt(len(values))
    return left * signs * np.sqrt(len(values)), right.T * signs * deviations, deviations**2


def _count_nodes(variances: Array, n_rows: int, p: int) -> int:
    """Start with a node per output, or with the components that stand clear of the noise."""
    most = max(min(MAX_AUTO_NODES, p, n_rows // 5), 1)
    if p <= most:
        return p
    clear = variances > max(
        1.5 * np.median(variances) * (1 + np.sqrt(min(p / n_rows, n_rows / p))) ** 2, 1e-7
    )
    return int(np.clip(clear.sum() + 2, min(3, most), most))


def _start(
    spec: NetworkSpec, binder: Binder, outputs: Outputs, choice: SolverChoice, effort: Effort
) -> tuple[NetworkModel, Array]:
    table, p = binder.table, outputs.y.shape[1]
    rows = subset(binder.X, outputs.y, 1000)
    X, values = binder.X[rows], outputs.standardise(table.start).values[rows]
    scores, loadings, variances = _principal_components(values)
    kernels = spec.node_kernels
    if spec.choose_nodes:
        kernels = kernels * _count_nodes(variances, len(X), p)
    # Rows with many gaps would show the way they were bridged as steps in the scores.
    n_seen = (~np.isnan(values)).sum(axis=1)
    full = np.flatnonzero(n_seen >= np.quantile(n_seen, 0.5))
    full = full[subset(X[full], values[full], 300)]
    X, scores, rank = X[full], scores[full, : len(kernels)], min(len(kernels), len(variances))
    whole, binder.X = binder.X, X  # starting values need only a sample of the rows

    def fit_node(kernel: Kernel, values: Array) -> tuple[BoundKernel, Array, float]:
        binder.y = values[:, None]
        return _fit_component(
            binder.bind(as_kernel(kernel), normalised=True), binder, values, choice, effort
        )

    rest = (loadings[:, rank:] ** 2).sum(axis=1)
    loadings = loadings[:, :rank]
    if rank > 1:
        rotation = _by_predictability(*fit_node(kernels[0], scores[:, 0])[:2], X, scores)
        scores, loadings = scores @ rotation, loadings @ rotation
    nodes, columns, learned = [], [], {}
    for k, kernel in enumerate(kernels):
        node, x, size = fit_node(kernel, scores[:, k % rank])
        if k >= rank:  # a further node on the same component starts at a finer scale
            x[node.lengths] -= k // rank * np.log(4)
            size *= 0.4
        nodes.append(node)
        columns.append(size * loadings[:, k % rank])
        learned.update(zip(node.positions, x[node.positions], strict=True))
    binder.X = whole
    W = np.column_stack(columns)
    weights = Weights(table.add(W, centre=0.0, spread=3.0))
    noise = np.array([node.noise_variance(_fill(table.start, learned)) for node in nodes])
    least = (noise * (W**2).sum(axis=0)).min()
    log_noise = table.add(0.5 * np.log(rest + 0.3 * least + 1e-8), centre=np.log(0.2), spread=2.0)
    offsets = table.add(np.zeros(p), spread=2.0)
    model = NetworkModel(table, binder.X, outputs, nodes, weights, offsets, log_noise)
    return model, _fill(table.start, learned)


def _by_predictability(node: BoundKernel, x: Array, X: Array, scores: Array) -> Array:
    """Return the rotation that sorts the scores from best to worst predicted by their neighbours.

    Principal components mix smooth and rough sources, which then could not get their own kernels.
    """
    prior = gram(node.terms, x, X, X)[0]
    inverse = np.linalg.inv(prior + (node.noise_variance(x) + 1e-6 * prior.max()) * np.eye(len(X)))
    left_out = inverse @ (scores - scores.mean(axis=0)) / inverse.diagonal()[:, None]
    rotation = np.linalg.eigh(left_out.T @ left_out)[1]
    return rotation * _signs(rotation.T)


def _signs(directions: Array) -> Array:
    """A fixed sign convention for rows, so that rounding cannot flip a node."""
    return np.where(directions @ (1 + np.arange(directions.shape[1]) / 7.3) < 0, -1.0, 1.0)


def _fill(start: Array, values: dict[int, float]) -> Array:
    x = start.copy()
    x[list(values)] = list(values.values())
    return x


def _fit_component(
    node: BoundKernel, binder: Binder, scores: Array, choice: SolverChoice, effort: Effort
) -> tuple[BoundKernel, Array, float]:
    """Fit `size × node` to one component's scores; return the node, its values and the size."""
    table, X = binder.table, binder.X
    variance = diagonal(node.terms, table.start, X)[0].mean()
    size = table.add([-0.5 * np.log(variance or 1.0)], spread=1.0)
    outputs = Outputs(scores[:, None], np.zeros((len(X), 1)), [None], table)
    model = ProcessModel(table, X, outputs, node.scaled_by(size[0]))
    fit = fit_process(model, table.start.copy(), choice, effort.rough(0.2, 40))
    nu = fit.model.kernel.smoothness
    return (
        node.with_smoothness(nu) if nu else node,
        fit.x.copy(),
        float(np.exp(fit.x[size[0]]) * outputs.unit[0]),
    )


def _node_price(model: NetworkModel) -> float:
    """The rise in the bound that chance alone would give a node's free weights and values."""
    return 2.0 + 1.5 * len(model.offsets)


def _prune(fit: Fit, choice: SolverChoice, effort: Effort) -> Fit:
    """Drop the least relevant node for as long as that costs less than its price."""
    first = fit
    while len(fit.model.nodes) > 1:
        target, trials = fit.score - _node_price(fit.model), []
        signal, noise = fit.model.shares(fit.x)
        for node in np.argsort((signal + noise).sum(axis=0))[:3]:
            model = fit.model.on_nodes([k for k in range(len(fit.model.nodes)) if k != node])
            if model.latents:
                x, own = fit.x.copy(), fit.model.log_noise
                gone = noise[:, node] + np.minimum(
                    signal[:, node], 0.3 * signal[:, node] + noise[:, node]
                )
                x[own] = 0.5 * np.log(np.exp(2 * x[own]) + gone)
                trials.append((score(model, x, model.solver(x, choice)), node, model, x))
        _, _, model, x = max(trials, key=lambda trial: trial[:2])
        smaller = climb(model, x, choice, effort.rough(0.1, 60), target=target)
        if smaller.score < target:
            break
        fit = smaller
    return fit if fit.converged or fit is first else climb(fit.model, fit.x, choice, effort)


def _let_weights_vary(
    fit: Fit, spec: NetworkSpec, binder: Binder, choice: SolverChoice, effort: Effort
) -> Fit:
    model, table, x = fit.model, binder.table, fit.x
    p, n = len(model.offsets), len(model.X)
    signal, noise = model.shares(x)
    output_noise = np.exp(2 * x[model.log_noise])
    total_noise = noise.sum(axis=1) + output_noise
    nodes, constant, changes = model.nodes, model.weights.constant, {}
    if spec.choose_nodes:
        # A node of noise alone lets the noise change while the signal does not.
        extra = np.sqrt(0.5 * total_noise)
        nodes = [*nodes, binder.bind(White(), normalised=True)]
        constant = np.column_stack([constant, table.add(extra, centre=0.0, spread=3.0)])
        changes.update(zip(model.log_noise, x[model.log_noise] - 0.35, strict=True))
        for node in model.nodes:
            for term in node.noise:
                if table.free[term.amplitudes[0]]:
                    changes[term.amplitudes[0]] = x[term.amplitudes[0]] - 0.35
    kernel = binder.bind(spec.weight_kernel, normalised=True)
    rank = int(np.clip(min(n // 6, 30_000 // constant.size), 6, 30))
    roomy = shortened([kernel.terms], table.start, by=1.5)
    inducing = choose_inducing(kernel.terms, roomy, model.X, 0.0, rank)[0]
    shape = (*constant.shape, len(inducing))
    x = _fill(np.append(x, table.start[len(x) :]), changes)
    own = np.sqrt(diagonal(kernel.terms, x, model.X)[0].mean())
    typical = np.sqrt(x[constant] ** 2 + total_noise[:, None] / len(nodes))
    log_scales = table.add(np.log(_VARY * typical / own), spread=1.0)
    table.pool(log_scales.ravel(), 1.5)
    precision = n / len(inducing) / total_noise[:, None, None] * np.ones(shape)
    targets, log_precisions = table.add(np.zeros(shape)), table.add(np.log(precision), spread=10.0)
    weights = VariationalWeights(constant, log_scales, kernel, inducing, targets, log_precisions)
    x = np.append(x, table.start[len(x) :])
    target = -np.inf if spec.must_vary else fit.score + 2.0
    varying = climb(model.changed(nodes=nodes, weights=weights), x, choice, effort, target=target)
    if varying.score < target:
        return fit
    if spec.choose_nodes:
        varying = _prune(varying, choice, effort)
    added = len(varying.model.nodes) - len(model.nodes)
    return varying if varying.score > target + added * _node_price(model) else fit
