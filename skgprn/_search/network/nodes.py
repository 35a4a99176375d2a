"""Fit a network with few nodes, whose evidence comes from one solve over all of them.

1. The network is fitted with constant weights, and nodes that gain too little are dropped.
2. The weights are set free to vary, also in place of weak nodes, and stay so if the bound rises.
3. That search runs on a subset and a cheap solver; the result is then refined on more rows.
"""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.optimise import Optimum, maximise, score
from skgprn._model.network.model import N_WEIGHT_DRAWS, NetworkModel
from skgprn._model.network.weights import VariationalWeights
from skgprn._search.default_kernels import weight_kernel
from skgprn._search.effort import FIRST_ROWS, GROWTH, LEAST_GROWTH, MOST_SEARCH_ROWS, TRIAL
from skgprn._search.network.spec import NetworkSearch
from skgprn._search.network.weights import (
    inducing_rows,
    regressed_changes,
    trading_nodes_for_changes,
    with_free_weights,
    with_noise_node,
)
from skgprn._search.priors import CHANCE_GAIN, TERM_ODDS
from skgprn._search.subsets import subset
from skgprn._solvers.markov.plan import time_column
from skgprn._solvers.selection import Budget, SolverChoice

_MAX_BOUND_CELLS = 2**24  # rows times weights times draws in one evaluation of the bound
_QUICK_CELLS = 8000  # rows times nodes in a step of the search, unless the rows are a series

Fit: TypeAlias = Optimum[NetworkModel]


def fit_constant(
    model: NetworkModel, x: Array, search: NetworkSearch, needed: float = -np.inf
) -> Fit:
    """Fit the constant weights and choose the nodes, on as many rows as is quick.

    The fit is given up once its progress shows that it will not reach the score `needed`.
    """
    search.choice.check(model.latents, len(model.X))
    part = model.on_rows(quick_rows(model, search.choice))
    target = needed if part is model else -np.inf
    fit = maximise(part, model.table.extended(x), search.quick, search.limits, target=target)
    return fit if fit.score < target else _prune(fit, search)


def fit_varying(fit: Fit, whole: NetworkModel, search: NetworkSearch, needed: float) -> Fit:
    """Let the weights vary if that gains `needed` nats on `whole`, then refine on more rows.

    Running out of steps in that refinement is no failure to converge.
    """
    if search.spec.may_vary:
        # A subset has fewer rows, which also lie further apart and so gain less each.
        fit = _let_weights_vary(fit, search, needed * (len(fit.model.X) / len(whole.X)) ** 2)
    fit, model = replace(fit, x=whole.table.extended(fit.x)), fit.model
    # `_affordable` allows for the draws of changing weights, which constant ones do not need.
    factor = 1 if isinstance(model.weights, VariationalWeights) else N_WEIGHT_DRAWS
    size = min(_affordable(model) * factor, GROWTH * len(model.X), len(whole.X))
    if size <= LEAST_GROWTH * len(model.X):
        return fit
    larger = model.on_rows_of(whole).on_rows(subset(whole.X, whole.outputs.y, size))
    choice = search.quick if larger.private else search.quick.within(Budget.NETWORK_REFINEMENT)
    x, metric = fit.x.copy(), None
    if isinstance(model.weights, VariationalWeights):
        x[model.weights.log_precisions] += np.log(len(larger.X) / len(model.X))
    else:
        metric = fit.curvature(len(larger.X))
    refined = maximise(larger, x, choice, search.limits.loosened(*TRIAL), metric)
    return replace(refined, converged=fit.converged)


def quick_rows(model: NetworkModel, choice: SolverChoice) -> Array:
    """Return the rows on which the steps of a search are quick."""
    in_time = choice.name in ("auto", "markov") and time_column(model.latents) is not None
    cells = MOST_SEARCH_ROWS if in_time or not model.latents else _QUICK_CELLS
    quick = cells // (len(model.nodes) + 1)
    n, size = len(model.X), max(min(_affordable(model), quick), FIRST_ROWS)
    return subset(model.X, model.outputs.y, size if n > LEAST_GROWTH * size else n)


def _affordable(model: NetworkModel) -> int:
    """Return the most rows on which this network's weights can vary."""
    width = len(model.nodes) + len(model.private) + 1
    return _MAX_BOUND_CELLS // (len(model.offsets) * width * N_WEIGHT_DRAWS)


def node_penalty(model: NetworkModel) -> float:
    """Return the nats that a node must gain: what chance would give its parameters."""
    return CHANCE_GAIN + TERM_ODDS * len(model.offsets)


def _prune(fit: Fit, search: NetworkSearch) -> Fit:
    """Drop the least relevant node for as long as that costs less than its penalty."""
    first, choice, limits = fit, search.quick, search.limits
    while search.most_nodes and len(fit.model.nodes) > 1:
        model, x = _without_weakest_node(fit, choice)
        target = fit.score - node_penalty(fit.model)
        smaller = maximise(model, x, choice, limits.loosened(*TRIAL), target=target)
        if smaller.score < target:
            break
        fit = smaller
    return fit if fit.converged or fit is first else maximise(fit.model, fit.x, choice, limits)


def _without_weakest_node(fit: Fit, choice: SolverChoice) -> tuple[NetworkModel, Array]:
    """Return the best start among those that lack one of the two smallest nodes."""
    whole, trials = fit.model, []
    signal, noise = whole.shares(fit.x)
    # The variance that the other nodes are unlikely to absorb goes to the outputs' noise.
    lost = noise + np.minimum(signal, 0.3 * signal + noise)
    for node in np.argsort((signal + noise).sum(axis=0))[:2]:
        model = whole.on_nodes([k for k in range(len(whole.nodes)) if k != node])
        if len(model.latents) > len(model.private):
            x = fit.x.copy()
            x[whole.log_noise] = 0.5 * np.log(np.exp(2 * x[whole.log_noise]) + lost[:, node])
            trials.append((score(model, x, model.solver(x, choice)), node, model, x))
    return max(trials, key=lambda trial: trial[:2])[2:]


def _let_weights_vary(constant: Fit, search: NetworkSearch, needed: float) -> Fit:
    """Return the best fit with changing weights, or the `constant` one if none gains `needed`.

    There are up to two starts: one replaces weak nodes by changes in the weights of the strong
    ones, and one keeps all nodes. Each fit is charged for its nodes. If the user asked for changing
    weights, they need gain nothing.
    """
    binder, choice, limits = search.binder, search.quick, search.limits
    model, x, penalty = constant.model, constant.x, node_penalty(constant.model)
    if search.most_nodes:
        model, x = with_noise_node(model, x, binder)
    kernel = binder.bind(search.spec.weight_kernel or weight_kernel(search.layout), normalised=True)
    x = binder.table.extended(x)
    inducing = inducing_rows(model, x, kernel)
    changes = regressed_changes(constant, model, x, kernel, inducing)
    starts = [with_free_weights(model, x, kernel, inducing, changes)]
    if search.most_nodes and (traded := trading_nodes_for_changes(constant, kernel, inducing)):
        starts.insert(0, traded)
    best, to_beat = constant, -np.inf
    if not search.spec.must_vary:
        to_beat = constant.score + max(needed, CHANCE_GAIN) - penalty * len(constant.model.nodes)
    for model, x in starts:
        # The new node of noise alone is charged for only if it survives the pruning.
        target = to_beat + penalty * min(len(model.nodes), len(constant.model.nodes))
        varying = maximise(model, binder.table.extended(x), choice, limits, target=target)
        if varying.score > target:
            varying = _prune(varying, search)
        if (penalised := varying.score - penalty * len(varying.model.nodes)) > to_beat:
            best, to_beat = varying, penalised
    return best
