"""Fit a network with few nodes, whose evidence comes from one solve over all of them.

1. The network is fitted with constant weights, and nodes that gain too little are dropped.
2. The weights are set free to vary, also in place of weak nodes, and stay so if the bound rises.
3. That search runs on a subset and a cheap solver; the result is then refined on more rows.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from skgprn._inference.optimise import Limits, Optimum, maximise, score
from skgprn._model.network.model import N_WEIGHT_DRAWS, NetworkModel
from skgprn._model.network.weights import VariationalWeights
from skgprn._runtime import Array
from skgprn._search.effort import TRIAL
from skgprn._search.network.start import start_network
from skgprn._search.network.weights import (
    inducing_rows,
    regressed_changes,
    trading_nodes_for_changes,
    with_free_weights,
    with_noise_node,
)
from skgprn._search.priors import CHANCE_GAIN, WEIGHT_ODDS
from skgprn._search.subsets import subset
from skgprn._solvers.markov.plan import time_column
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels import Kernel
from skgprn.kernels._binding import Binder

_MAX_BOUND_CELLS = 2**24  # rows times weights times draws in one evaluation of the bound
_QUICK_CELLS = 8000, 20_000  # rows times nodes in a step of the search, and the same on a series
_MORE_ROWS = 1.3  # a ratio of rows that is worth another stage
_LONG_SERIES = 1000  # rows from which a series must keep to the Markov solver

Fit: TypeAlias = Optimum[NetworkModel]


@dataclass(frozen=True)
class NetworkSearch:
    """The steps of that search. `node_kernels` has one for each node, or one for any number."""

    node_kernels: list[Kernel]
    most_nodes: int | None  # None if the number is given
    weight_kernel: Kernel | None  # None for constant weights
    must_vary: bool
    binder: Binder
    choice: SolverChoice
    limits: Limits
    budget: Budget = Budget.NETWORK_STEP

    @property
    def quick(self) -> SolverChoice:
        """The solvers for the steps of the search."""
        n, d = self.binder.X.shape
        return replace(self.choice, budget=self.budget, states_only=n > _LONG_SERIES and d == 1)

    @property
    def first(self) -> SolverChoice:
        """The solvers for the starts, whose few rows would make a requested solver slow."""
        return self.quick if self.choice.name == "markov" else replace(self.quick, name="auto")

    def start(self, empty: NetworkModel) -> NetworkModel:
        kernels, binder = self.node_kernels, self.binder
        return start_network(empty, kernels, self.most_nodes, binder, self.first, self.limits)

    def constant(self, model: NetworkModel, x: Array, needed: float = -np.inf) -> Fit:
        """Fit the constant weights and choose the nodes, on as many rows as is quick.

        The fit is given up once its progress shows that it will not reach the score `needed`.
        """
        self.choice.check(model.latents, len(model.X))
        part = model.on_rows(quick_rows(model, self.choice))
        target = needed if part is model else -np.inf
        fit = maximise(part, model.table.extended(x), self.quick, self.limits, target=target)
        if fit.score < target or not self.most_nodes:
            return fit
        return _prune(fit, self.quick, self.limits)

    def varying(self, fit: Fit, whole: NetworkModel, needed: float) -> Fit:
        """Let the weights vary if that gains `needed` nats a row, and refine on more of `whole`."""
        if self.weight_kernel is not None:
            # A subset's rows lie far apart and gain less each, so ask for proportionally less.
            share = len(fit.model.X) / len(whole.X)
            fit = _let_weights_vary(fit, self, needed * share * len(fit.model.X))
        fit = replace(fit, x=whole.table.extended(fit.x))
        lanes = 1 if isinstance(fit.model.weights, VariationalWeights) else N_WEIGHT_DRAWS
        size = min(_affordable(fit.model) * lanes, 8 * len(fit.model.X), len(whole.X))
        if size <= _MORE_ROWS * len(fit.model.X):
            return fit
        larger = fit.model.on_rows_of(whole).on_rows(subset(whole.X, whole.outputs.y, size))
        choice = self.quick if larger.private else self.quick.within(Budget.NETWORK_REFINEMENT)
        return _refine(fit, larger, choice, self.limits.loosened(*TRIAL))


def quick_rows(model: NetworkModel, choice: SolverChoice) -> Array:
    """Return the rows on which the steps of a search are quick."""
    in_time = choice.name in ("auto", "markov") and time_column(model.latents) is not None
    quick = _QUICK_CELLS[in_time or not model.latents] // (len(model.nodes) + 1)
    n, size = len(model.X), max(min(_affordable(model), quick), 200)
    return subset(model.X, model.outputs.y, size if n > _MORE_ROWS * size else n)


def _affordable(model: NetworkModel) -> int:
    """Return the most rows on which this network's weights can vary."""
    width = len(model.nodes) + len(model.private) + 1
    return _MAX_BOUND_CELLS // (len(model.offsets) * width * N_WEIGHT_DRAWS)


def _refine(fit: Fit, larger: NetworkModel, choice: SolverChoice, limits: Limits) -> Fit:
    """Take a few more steps on more rows. Running out of them is no failure to converge."""
    x, metric = fit.x.copy(), None
    if isinstance(larger.weights, VariationalWeights):
        x[larger.weights.log_precisions] += np.log(len(larger.X) / len(fit.model.X))
    else:
        metric = fit.curvature(len(larger.X))
    return replace(maximise(larger, x, choice, limits, metric), converged=fit.converged)


def node_penalty(model: NetworkModel) -> float:
    """The rise in the bound that chance alone would give a node's weights and hyperparameters."""
    return CHANCE_GAIN + WEIGHT_ODDS * len(model.offsets)


def _prune(fit: Fit, choice: SolverChoice, limits: Limits) -> Fit:
    """Drop the least relevant node for as long as that costs less than its penalty."""
    first = fit
    while len(fit.model.nodes) > 1:
        model, x = _without_weakest_node(fit, choice)
        target = fit.score - node_penalty(fit.model)
        smaller = maximise(model, x, choice, limits.loosened(*TRIAL), target=target)
        if smaller.score < target:
            break
        fit = smaller
    return fit if fit.converged or fit is first else maximise(fit.model, fit.x, choice, limits)


def _without_weakest_node(fit: Fit, choice: SolverChoice) -> tuple[NetworkModel, Array]:
    """Return the best start among those that lack one of the three smallest nodes."""
    whole, trials = fit.model, []
    signal, noise = whole.shares(fit.x)
    # The variance that the other nodes are unlikely to absorb goes to the outputs' noise.
    lost = noise + np.minimum(signal, 0.3 * signal + noise)
    for node in np.argsort((signal + noise).sum(axis=0))[:3]:
        model = whole.on_nodes([k for k in range(len(whole.nodes)) if k != node])
        if len(model.latents) > len(model.private):
            x = fit.x.copy()
            x[whole.log_noise] = 0.5 * np.log(np.exp(2 * x[whole.log_noise]) + lost[:, node])
            trials.append((score(model, x, model.solver(x, choice)), node, model, x))
    return max(trials, key=lambda trial: trial[:2])[2:]


def _let_weights_vary(constant: Fit, search: NetworkSearch, needed: float) -> Fit:
    binder, choice, limits = search.binder, search.quick, search.limits
    model, x, penalty = constant.model, constant.x, node_penalty(constant.model)
    if search.most_nodes:
        model, x = with_noise_node(model, x, binder)
    kernel = binder.bind(search.weight_kernel, normalised=True)
    x = binder.table.extended(x)
    inducing = inducing_rows(model, x, kernel)
    changes = regressed_changes(constant, model, x, kernel, inducing)
    starts = [with_free_weights(model, x, kernel, inducing, changes)]
    if search.most_nodes and (traded := trading_nodes_for_changes(constant, kernel, inducing)):
        starts.insert(0, traded)
    best, record = constant, -np.inf
    if not search.must_vary:
        record = constant.score + max(needed, CHANCE_GAIN) - penalty * len(constant.model.nodes)
    for model, x in starts:
        # The new node of noise alone is charged for only if it survives the pruning.
        target = record + penalty * min(len(model.nodes), len(constant.model.nodes))
        varying = maximise(model, binder.table.extended(x), choice, limits, target=target)
        if varying.score > target and search.most_nodes:
            varying = _prune(varying, choice, limits)
        if (penalised := varying.score - penalty * len(varying.model.nodes)) > record:
            best, record = varying, penalised
    return best
