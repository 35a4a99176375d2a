"""The first state of a network with few nodes: one GP on each well-predicted mix of the outputs."""

from dataclasses import replace

import numpy as np

from skgprn._arrays import TINY, Array
from skgprn._model.latent import MEAN_SPREAD
from skgprn._model.network.model import NOISE_FLOOR, NetworkModel
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs
from skgprn._model.process import ProcessModel
from skgprn._search.default_kernels import node_kernel
from skgprn._search.effort import EM_STEPS, FIRST_ROWS, QUICK_ROWS, START_RATIO, TRIAL
from skgprn._search.network.spec import NetworkSearch
from skgprn._search.optimum import fit_process
from skgprn._search.priors import OUTPUT_NOISE, WEIGHT_SD, WILD_SCORE
from skgprn._search.subsets import subset
from skgprn.kernels import Kernel
from skgprn.kernels._base import as_kernel
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._library import with_noise
from skgprn.kernels._terms import diagonal, gram

_ROWS_A_NODE = 5  # the fewest rows for each node that a network starts with


def _without_outliers(model: NetworkModel) -> Array:
    """Return the values, with NaN for those that the noise model has all but set aside."""
    cells = model.cells
    outlying = (cells.site_variance > 1) | (cells.noise_scale > WILD_SCORE**2)[:, None]
    return np.where(outlying, np.nan, model.data(model.table.start).values)


def fullest_rows(values: Array) -> Array:
    """Return the rows that have at least the median number of values."""
    n_seen = (~np.isnan(values)).sum(axis=1)
    return np.flatnonzero(n_seen >= np.median(n_seen))


def start_network(empty: NetworkModel, search: NetworkSearch) -> NetworkModel:
    """Return a model with constant weights on the data of `empty`, whose start is in its table."""
    spec, table, p = search.spec, empty.table, empty.outputs.y.shape[1]
    rows = subset(empty.X, empty.outputs.y, QUICK_ROWS)
    X, values = empty.X[rows], _without_outliers(empty.on_rows(rows))
    scores, loadings = _principal_components(values)
    kernels = [with_noise(kernel) for kernel in spec.node_kernels or [node_kernel(search.layout)]]
    most = min(search.most_nodes or 1, p, len(X) // _ROWS_A_NODE)
    # A single kernel is repeated for every node.
    kernels *= (spec.n_nodes or max(most, 1)) // len(kernels)
    rank = min(len(kernels), scores.shape[1])
    unexplained, loadings = (loadings[:, rank:] ** 2).sum(axis=1), loadings[:, :rank]
    # In rows with many gaps, the imputed values would show as false steps in the scores.
    full = fullest_rows(values)
    full = full[subset(X[full], values[full], FIRST_ROWS)]
    X, scores = X[full], scores[full, :rank]
    if rank > 1:
        probe, _ = _fit_node(kernels[0], X, scores[:, 0], search)
        rotation = _by_predictability(probe, table.start, X, scores)
        scores, loadings = scores @ rotation, loadings @ rotation
    nodes, W = [], np.empty((p, len(kernels)))
    for k, kernel in enumerate(kernels):
        node, size = _fit_node(kernel, X, scores[:, k % rank], search)
        # A further node on the same component starts smaller, at a finer scale.
        table.start[node.lengths] -= k // rank * np.log(START_RATIO)
        W[:, k] = (size if k < rank else size / START_RATIO) * loadings[:, k % rank]
        nodes.append(node)
    least = ([node.noise_variance(table.start) for node in nodes] * (W**2).sum(axis=0)).min()
    return empty.changed(
        nodes=nodes,
        weights=Weights(table.add(W, centre=0.0, spread=WEIGHT_SD)),
        log_noise=table.add(
            0.5 * np.log(unexplained + least / START_RATIO + NOISE_FLOOR),
            centre=np.log(OUTPUT_NOISE[0]),
            spread=OUTPUT_NOISE[1],
        ),
        offsets=table.add(np.zeros(p), spread=MEAN_SPREAD),
    )


def _principal_components(values: Array) -> tuple[Array, Array]:
    """Return unit-variance scores (n, r) and their loadings (p, r).

    Gaps are imputed by iterating a singular value decomposition with shrinkage.
    """
    seen = ~np.isnan(values)
    filled = np.where(seen, values, 0.0)
    for _ in range(1 if seen.all() else EM_STEPS):
        left, singular, right = np.linalg.svd(filled, full_matrices=False)
        noise = singular[len(singular) // 2 :].mean() ** 2
        shrunk = np.maximum(singular - noise / (singular + TINY), 0)
        filled = np.where(seen, values, (left * shrunk) @ right)
    signs, deviations = _signs(right), singular / np.sqrt(len(values))
    return left * signs * np.sqrt(len(values)), right.T * signs * deviations


def _by_predictability(node: BoundKernel, x: Array, X: Array, scores: Array) -> Array:
    """Return the rotation that sorts the scores from best to worst predicted by their neighbours.

    Principal components mix smooth and rough sources, which then could not get their own kernels.
    """
    prior = gram(node.terms, x, X, X)[0]
    inverse = np.linalg.inv(
        prior + (node.noise_variance(x) + NOISE_FLOOR * prior.max()) * np.eye(len(X))
    )
    left_out = inverse @ (scores - scores.mean(axis=0)) / inverse.diagonal()[:, None]
    rotation = np.linalg.eigh(left_out.T @ left_out)[1]
    return rotation * _signs(rotation.T)


def _signs(directions: Array) -> Array:
    """Return a sign for each row that fixes its arbitrary orientation.

    It is that of a weighted sum, whose weights are unequal so that symmetry leaves no tie.
    """
    return np.where(directions @ np.sqrt(np.arange(directions.shape[1]) + 2) < 0, -1.0, 1.0)


def _fit_node(
    kernel: Kernel, X: Array, scores: Array, search: NetworkSearch
) -> tuple[BoundKernel, float]:
    """Fit `size × node` to the scores, and store its hyperparameters as the table's start."""
    binder, limits = search.binder, search.limits.loosened(*TRIAL)
    table, binder.measured = binder.table, (X, scores[:, None])
    node = binder.bind(as_kernel(kernel), normalised=True)
    variance = diagonal(node.terms, table.start, X)[0].mean()
    (size,) = table.add([-0.5 * np.log(variance or 1.0)], spread=1.0)
    outputs = Outputs(scores[:, None], np.zeros((len(X), 1)), [None], table)
    model = ProcessModel(table, X, outputs, node.scaled_by(size))
    # On so few rows any solver that was asked for would be slow, but Markov's limits the kernel.
    choice = search.quick if search.choice.name == "markov" else replace(search.quick, name="auto")
    fit = fit_process(model, table.start.copy(), choice, limits)
    table.start[node.positions] = fit.x[node.positions]
    return node.shaped_like(fit.model.kernel), np.exp(fit.x[size]) * outputs.unit[0]
