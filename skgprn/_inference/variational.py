"""Fit a regression network by variational Bayes, choosing its structure by the bound.

1. The network is fitted with constant weights, and nodes that do not pay for themselves go.
2. The weights are set free to vary, also in place of weak nodes, and stay so if the bound rises.
3. That search runs on a subset and a cheap solver; the values are then refined on more rows.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from skgprn._inference.network import N_WEIGHT_DRAWS, NetworkModel
from skgprn._inference.network_start import start_network
from skgprn._inference.optimise import Effort, Optimum, climb, score
from skgprn._inference.varying import (
    inducing_rows,
    trading_nodes_for_changes,
    with_free_weights,
    with_noise_node,
)
from skgprn._model.outputs import Outputs
from skgprn._model.weights import VariationalWeights
from skgprn._search.subsets import subset
from skgprn._solvers.selection import Budget, SolverChoice, time_column
from skgprn.kernels import Kernel
from skgprn.kernels._binding import Binder

_MAX_LANE_CELLS = 2**24  # rows times weights times draws in one evaluation of the bound
_CHANCE = 2.0  # nats that varying weights must gain

Fit: TypeAlias = Optimum[NetworkModel]


@dataclass(frozen=True)
class NetworkSpec:
    """`node_kernels` has one kernel per node, or just one if the number is left open."""

    node_kernels: list[Kernel]
    choose_nodes: bool
    weight_kernel: Kernel | None  # None for constant weights
    must_vary: bool


def fit_network(
    spec: NetworkSpec, binder: Binder, outputs: Outputs, choice: SolverChoice, effort: Effort
) -> Fit:
    """Return the optimum on the last subset, which need not hold all the rows."""
    X, p = binder.X, outputs.y.shape[1]
    search = replace(
        choice, budget=Budget.NETWORK_STEP, states_only=len(X) > 1000 and X.shape[1] == 1
    )
    # The start needs only a sample of the rows, on which a forced solver would only be slow.
    first = search if choice.name == "markov" else replace(search, name="auto")
    model = start_network(spec.node_kernels, spec.choose_nodes, binder, outputs, first, effort)
    choice.check(model.latents, len(X))
    n_nodes = len(model.nodes) + 1
    affordable = _MAX_LANE_CELLS // (p * n_nodes * N_WEIGHT_DRAWS)
    in_time = choice.name in ("auto", "markov") and time_column(model.latents) is not None
    size = max(min(affordable, (20_000 if in_time else 8000) // n_nodes), 200)
    part = model.on_rows(subset(X, outputs.y, size if len(X) > 1.3 * size else len(X)))
    fit = climb(part, binder.table.start.copy(), search, effort)
    if spec.choose_nodes:
        fit = _prune(fit, search, effort)
    if spec.weight_kernel is not None:
        fit = _let_weights_vary(fit, spec, binder, search, effort)
    fit = replace(fit, x=binder.table.extended(fit.x))
    varies = isinstance(fit.model.weights, VariationalWeights)
    size = min(affordable * (1 if varies else N_WEIGHT_DRAWS), 8 * len(part.X), len(X))
    if size <= 1.3 * len(part.X):
        return fit
    larger = fit.model.changed(X=X, outputs=outputs).on_rows(subset(X, outputs.y, size))
    return _refine(fit, larger, search.within(Budget.NETWORK_REFINEMENT), effort.rough(0.3, 25))


def _refine(fit: Fit, larger: NetworkModel, choice: SolverChoice, effort: Effort) -> Fit:
    """Take a few more steps on more rows. Running out of them is no failure to converge."""
    x, metric = fit.x.copy(), None
    if isinstance(larger.weights, VariationalWeights):
        x[larger.weights.log_precisions] += np.log(len(larger.X) / len(fit.model.X))
    else:
        metric = fit.curvature(len(larger.X))
    return replace(climb(larger, x, choice, effort, metric), converged=fit.converged)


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
                # The outputs' noise takes over what the other nodes are unlikely to.
                x, own = fit.x.copy(), fit.model.log_noise
                gone = noise + np.minimum(signal, 0.3 * signal + noise)
                x[own] = 0.5 * np.log(np.exp(2 * x[own]) + gone[:, node])
                trials.append((score(model, x, model.solver(x, choice)), node, model, x))
        _, _, model, x = max(trials, key=lambda trial: trial[:2])
        smaller = climb(model, x, choice, effort.rough(0.1, 60), target=target)
        if smaller.score < target:
            break
        fit = smaller
    return fit if fit.converged or fit is first else climb(fit.model, fit.x, choice, effort)


def _let_weights_vary(
    constant: Fit, spec: NetworkSpec, binder: Binder, choice: SolverChoice, effort: Effort
) -> Fit:
    model, x, price = constant.model, constant.x, _node_price(constant.model)
    if spec.choose_nodes:
        model, x = with_noise_node(model, x, binder)
    kernel = binder.bind(spec.weight_kernel, normalised=True)
    x = binder.table.extended(x)
    inducing = inducing_rows(model, x, kernel)
    starts = [with_free_weights(model, x, kernel, inducing)]
    if spec.choose_nodes and (traded := trading_nodes_for_changes(constant, kernel, inducing)):
        starts.insert(0, traded)
    best, record = constant, constant.score + _CHANCE - price * len(constant.model.nodes)
    if spec.must_vary:
        record = -np.inf
    for model, x in starts:
        # A node of noise alone is charged for only if it survives the pruning.
        target = record + price * len(model.latents)
        varying = climb(model, binder.table.extended(x), choice, effort, target=target)
        if varying.score > target and spec.choose_nodes:
            varying = _prune(varying, choice, effort)
        if (merit := varying.score - price * len(varying.model.nodes)) > record:
            best, record = varying, merit
    return best
