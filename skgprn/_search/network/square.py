"""Fit networks with a node for each output, whose weights are sparse in their inverse.

Two are averaged. One starts from the outputs' own GPs, with their warps and terms. The other has
rough kernels and no learned warp: a warp breaks a sum such as NOx = NO + NO₂, and a smooth kernel
learns the weights from the finest detail, which may not hold across a long gap. Their weights
are inverse to their squared errors (Bates and Granger 1969).
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import gmean

from skgprn._arrays import Array
from skgprn._inference.network_noise import Cavity, update_sites
from skgprn._inference.unmixing import FEW_STEPS, STRETCH, Unmixing
from skgprn._inputs.rows import series_of
from skgprn._model.latent import MEAN_SPREAD
from skgprn._model.network.model import NOISE_FLOOR, NetworkModel, Residuals
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import moments
from skgprn._search.default_kernels import terms_of
from skgprn._search.effort import EM_STEPS
from skgprn._search.layout import Layout
from skgprn._search.network.candidate import (
    Candidate,
    small_sample_penalty,
    weight_covariance,
    with_volatility,
)
from skgprn._search.network.own import without_tails
from skgprn._search.network.spec import NetworkSearch
from skgprn._search.priors import (
    CHANCE_GAIN,
    EXACT_ENOUGH,
    LINK_ODDS,
    MOST_SQUARE_OUTPUTS,
    TERM_ODDS,
    WEIGHT_SD,
)
from skgprn._search.subsets import subset
from skgprn.kernels import Kernel
from skgprn.kernels._bound import BoundKernel
from skgprn.likelihoods import Contaminated

_MOST_ROWS = 4 * STRETCH  # on which the weights and kernels are learned


class Square(NamedTuple):
    """A fitted square network. `error` is its squared leave-one-out error, from `_left_out_error`.

    `link_gain` is the nats by which it beats the same nodes as separate GPs.
    """

    candidate: Candidate
    error: float
    link_gain: float


def is_affordable(n_rows: int, n_outputs: int) -> bool:
    """Say whether the outputs are few, or their p × p matrices cost no more than if they were."""
    cost = (n_rows + n_outputs) * n_outputs**2  # there is one for each row, and for each node
    return n_outputs <= MOST_SQUARE_OUTPUTS or cost <= _MOST_ROWS * MOST_SQUARE_OUTPUTS**2


def rough_terms(layout: Layout) -> list[Kernel]:
    """Return the general-purpose terms of a node's kernel, which are chosen from X alone."""
    series = ["long", "scales", "quick", "steady", "smooth" if layout.dates else "linear"]
    roles = ["smooth", "linear", "steady"] if layout.time is None else series
    return terms_of(layout, *roles, "levels")


def lacking_terms(own: BoundKernel, layout: Layout) -> list[Kernel]:
    """Return the rough terms of any type that an output's kernel lacks; its node may need them."""

    def kind(kernel: Kernel) -> list[type]:
        return [type(leaf) for leaf in kernel._leaves()][:1]

    held = [kind(addend) for addend in own.kernel._addends()]
    return [kernel for kernel in rough_terms(layout) if kind(kernel) not in held]


def on_learning_rows(model: NetworkModel) -> NetworkModel:
    """Return the model on a subset. There the volatility is not fitted, and its scales are held."""
    part = model.on_rows(subset(model.X, model.outputs.y, _MOST_ROWS))
    return part if part is model else part.changed(noise=part.noise._replace(volatility=None))


def fit_square(
    empty: NetworkModel, nodes: list[BoundKernel], means: Array, search: NetworkSearch
) -> Square:
    """Fit by EM, starting from separate GPs with these kernels and means."""
    table, p, choice, limits = empty.table, len(nodes), search.choice, search.limits
    whole = empty.changed(
        nodes=nodes,
        weights=Weights(table.add(np.eye(p), centre=0.0, spread=WEIGHT_SD)),
        offsets=table.add(means, centre=0.0, spread=MEAN_SPREAD),
        log_noise=table.add(np.full(p, np.log(NOISE_FLOOR)), free=False),
    )
    # An outlier in its own series may be explained by the other outputs, as on a holiday.
    # So the tails join only once the weights are roughly known.
    observers = whole.noise.observers
    tails = [j for j, own in observers.items() if isinstance(own.likelihood, Contaminated)]
    run = Unmixing(on_learning_rows(without_tails(whole, tails)), table.start, choice, TERM_ODDS)
    if tails:
        run.run(FEW_STEPS, limits)
        run.model.noise = run.model.noise._replace(observers=observers | run.model.noise.observers)
    # EM converges more slowly the more values are missing.
    measured = np.isfinite(run.model.outputs.y).mean(axis=0).min()
    steps = int(EM_STEPS * np.clip(0.35 / measured**2, 1, 5))
    run.run(steps - (FEW_STEPS - 1) if tails else steps, limits)
    on_all_rows = len(run.model.X) == len(whole.X)
    if on_all_rows and (volatile := with_volatility(run.model, run.x, search, run.residuals([]))):
        run.model = volatile
        run.run(FEW_STEPS, limits)
    x, evidence, model = run.x, run.value, run.model
    residuals, growth = run.residuals([*range(p)]), len(whole.X) / len(model.X)
    covariance = weight_covariance(model, run.nodes, run.node_jitter, residuals.variance, growth)
    model = model.changed(weight_covariance=covariance).by_relevance(x)
    if not on_all_rows:
        model = model.on_rows_of(whole.changed(noise=model.noise))
    if len(run.stretches) > 1:
        quick, sweeps = choice.for_learning(), 1 if on_all_rows else FEW_STEPS
        model, x, evidence = update_sites(model, x, quick, max_sweeps=sweeps)
        if not on_all_rows and (volatile := with_volatility(model, x, search)):
            model, x, evidence = update_sites(volatile, x, quick, max_sweeps=sweeps)
    penalty = run.occam_factor + LINK_ODDS * run.n_links + CHANCE_GAIN * p
    penalty += small_sample_penalty(model, run.n_links / p)
    return Square(
        Candidate(model, x, evidence, penalty),
        _left_out_error(run, residuals),
        run.link_gain - LINK_ODDS * run.n_links,
    )


def gap_share(y: Array, layout: Layout) -> float:
    """Return how long the outputs' gaps in a series are, from 0 to 1; 0 if there is no time.

    It is the length of the gap around a typical missing cell, over n / 4.
    """
    if layout.time is None:
        return 0.0
    in_order = np.lexsort([layout.X[:, layout.time], series_of(layout.X, layout.groups)])
    edges = np.diff(np.isnan(y[in_order].T).astype(int), prepend=0, append=0)
    lengths = np.flatnonzero(edges < 0) - np.flatnonzero(edges > 0)
    return min(4 * float(lengths @ lengths / max(lengths.sum(), 1)) / len(y), 1.0)


def _left_out_error(run: Unmixing, residuals: Residuals) -> float:
    """Return the outputs' typical squared leave-one-out error, relative to their variances.

    It is the geometric mean, over the outputs, of the square of the mean absolute error.
    """
    model, outputs, shares = run.model, run.model.outputs, []
    for j, spread in enumerate(moments(outputs.y)[1]):
        rows, mean, _ = Cavity.of(model, run.x, residuals, j)
        scale = outputs.standardise(run.x).scale.of_output(j)
        errors = scale.rounded(scale.inverse(mean[None, :, None])).ravel() - outputs.y[rows, j]
        shares.append(np.mean(np.abs(errors / spread), where=outputs.measured[rows, j]))
    return float(gmean(np.square(shares) + EXACT_ENOUGH**2))
