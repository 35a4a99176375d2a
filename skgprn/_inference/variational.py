"""Fit a regression network by variational Bayes, choosing its structure by the bound.

1. The network is fitted with constant weights, and nodes that do not pay for themselves go.
2. The weights are set free to vary, and stay so if the bound rises.
3. That search runs on a subset and a cheap solver; the values are then refined on more rows.
"""

from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from skgprn._inference.network import N_WEIGHT_DRAWS, NetworkModel
from skgprn._inference.network_start import WEIGHT_SPREAD, start_network
from skgprn._inference.optimise import Effort, Optimum, climb, score, subset
from skgprn._inference.weights import VariationalWeights
from skgprn._likelihoods.scaling import Outputs
from skgprn._runtime import Array
from skgprn._solvers.inducing import choose_inducing
from skgprn._solvers.selection import SolverChoice, shortened, time_column
from skgprn.kernels import Kernel, White
from skgprn.kernels._binding import Binder
from skgprn.kernels._terms import diagonal

_MAX_LANE_CELLS = 2**24  # rows times weights times draws in one evaluation of the bound
_FIRST_CHANGE = 0.3  # the weights' changes start at this share of their size
_WEAK = 0.2  # of the strongest node's signal
_CHANCE = 2.0  # nats that varying weights must gain

Fit: TypeAlias = Optimum[NetworkModel]


@dataclass(frozen=True)
class NetworkSpec:
    """`node_kernels` has one kernel per node, or just one if the number is left open."""

    node_kernels: list[Kernel]
    choose_nodes: bool
    weight_kernel: Kernel | None  # None for constant weights
    must_vary: bool


def thrifty(choice: SolverChoice) -> SolverChoice:
    """Return the choice for loops of many evaluations, which leaves the dense solver early."""
    return replace(choice, dense_limit=450, max_rank=200)


def fit_network(
    spec: NetworkSpec, binder: Binder, outputs: Outputs, choice: SolverChoice, effort: Effort
) -> Fit:
    X, p = binder.X, outputs.y.shape[1]
    search = replace(thrifty(choice), states_only=len(X) > 1000 and X.shape[1] == 1)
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
        constant = fit
        fit = _let_weights_vary(constant, constant.model, constant.x, spec, binder, search, effort)
        if spec.choose_nodes and (fewer := _without_weak_nodes(constant)):
            # Weak nodes may stand in for the strong ones' changing weights, and so hide them.
            fit = _let_weights_vary(fit, *fewer, spec, binder, search, effort)
    x, whole = binder.table.extended(fit.x), fit.model.changed(X=X, outputs=outputs)
    weights = whole.weights if isinstance(whole.weights, VariationalWeights) else None
    size = min(affordable * (1 if weights else N_WEIGHT_DRAWS), 8 * len(part.X), len(X))
    if size > 1.3 * len(part.X):
        if weights:
            x[weights.log_precisions] += np.log(size / len(part.X))
        larger, metric = (
            whole.on_rows(subset(X, outputs.y, size)),
            None if weights else fit.curvature(size),
        )
        x = climb(larger, x, search, effort.rough(0.3, 25), metric).x
    return replace(fit, model=whole, x=x)


def _node_price(model: NetworkModel) -> float:
    """The rise in the bound that chance alone would give a node's free weights and values."""
    return 2.0 + 1.5 * len(model.offsets)


def _without(fit: Fit, nodes: list[int]) -> tuple[NetworkModel, Array]:
    """Drop some nodes; the outputs' noise takes over what the others are unlikely to."""
    (signal, noise), x, own = fit.model.shares(fit.x), fit.x.copy(), fit.model.log_noise
    gone = noise + np.minimum(signal, 0.3 * signal + noise)
    x[own] = 0.5 * np.log(np.exp(2 * x[own]) + gone[:, nodes].sum(axis=1))
    return fit.model.on_nodes([k for k in range(len(fit.model.nodes)) if k not in nodes]), x


def _without_weak_nodes(fit: Fit) -> tuple[NetworkModel, Array] | None:
    shares = fit.model.shares(fit.x)[0].sum(axis=0)
    weak = np.flatnonzero(shares < _WEAK * shares.max()).tolist()
    return _without(fit, weak) if weak else None


def _prune(fit: Fit, choice: SolverChoice, effort: Effort) -> Fit:
    """Drop the least relevant node for as long as that costs less than its price."""
    first = fit
    while len(fit.model.nodes) > 1:
        target, trials = fit.score - _node_price(fit.model), []
        for node in np.argsort(np.add(*fit.model.shares(fit.x)).sum(axis=0))[:3]:
            model, x = _without(fit, [node])
            if model.latents:
                trials.append((score(model, x, model.solver(x, choice)), node, model, x))
        _, _, model, x = max(trials, key=lambda trial: trial[:2])
        smaller = climb(model, x, choice, effort.rough(0.1, 60), target=target)
        if smaller.score < target:
            break
        fit = smaller
    return fit if fit.converged or fit is first else climb(fit.model, fit.x, choice, effort)


def _with_noise_node(
    model: NetworkModel, x: Array, noise: Array, binder: Binder
) -> tuple[NetworkModel, Array]:
    """Give half of the noise to a new node, which lets it change while the signal does not."""
    table, node = binder.table, binder.bind(White(), normalised=True)
    column = table.add(np.sqrt(noise / 2), centre=0.0, spread=WEIGHT_SPREAD)
    weights = replace(model.weights, constant=np.column_stack([model.weights.constant, column]))
    amplitudes = [term.amplitudes[0] for old in model.nodes for term in old.noise]
    x, others = table.extended(x), np.append(model.log_noise, amplitudes)
    x[others[table.free[others]]] -= 0.5 * np.log(2)
    return model.changed(nodes=[*model.nodes, node], weights=weights), x


def _let_weights_vary(
    best: Fit,
    model: NetworkModel,
    x: Array,
    spec: NetworkSpec,
    binder: Binder,
    choice: SolverChoice,
    effort: Effort,
) -> Fit:
    """Free the constant weights of `model`, and keep the result if it beats `best`."""
    table, price = binder.table, _node_price(model)
    needed = best.score + _CHANCE - price * len(best.model.nodes)
    target = (
        -np.inf if spec.must_vary and best.model is model else needed + price * len(model.nodes)
    )
    noise = model.shares(x)[1].sum(axis=1) + np.exp(2 * x[model.log_noise])
    if spec.choose_nodes:
        model, x = _with_noise_node(model, x, noise, binder)
    kernel, constant = binder.bind(spec.weight_kernel, normalised=True), model.weights.constant
    x, n = table.extended(x), len(model.X)
    rank = int(np.clip(min(n // 6, 30_000 // constant.size), 6, 30))
    roomy = shortened([kernel.terms], x, by=1.5)
    inducing = choose_inducing(kernel.terms, roomy, model.X, 0.0, rank)[0]
    size = x[constant] ** 2 + noise[:, None] / len(model.nodes)
    size /= diagonal(kernel.terms, x, model.X)[0].mean()
    log_scales = table.add(np.log(_FIRST_CHANGE * np.sqrt(size)))
    table.pool(log_scales.ravel(), 1.5)
    zeros = np.zeros((*constant.shape, len(inducing)))
    log_precisions = zeros + np.log(n / len(inducing) / noise)[:, None, None]
    weights = VariationalWeights(
        constant,
        log_scales,
        kernel,
        inducing,
        table.add(zeros),
        table.add(log_precisions, spread=10.0),
    )
    varying = climb(
        model.changed(weights=weights), table.extended(x), choice, effort, target=target
    )
    if varying.score < target:
        return best
    if spec.choose_nodes:
        varying = _prune(varying, choice, effort)
    pays = target == -np.inf or varying.score > needed + price * len(varying.model.nodes)
    return varying if pays else best
