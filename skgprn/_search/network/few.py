"""The rivals with few nodes: with constant weights, with volatility, and with changing weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from skgprn._inference.network_noise import Cavity, is_gaussian, update_sites
from skgprn._inference.optimise import maximise
from skgprn._inference.sites import left_out_densities
from skgprn._model.network.model import NetworkModel
from skgprn._predictive.latent import LatentPredictor
from skgprn._runtime import Array
from skgprn._search.layout import Layout
from skgprn._search.network.candidate import (
    Candidate,
    small_sample_penalty,
    weight_covariance,
    with_volatility,
)
from skgprn._search.network.nodes import CHANCE, Fit, NetworkSearch, node_penalty, quick_rows
from skgprn._search.network.own import own_kernel
from skgprn._solvers.selection import Budget

WINDOW = 12.0  # nats behind the best network, beyond which another is given up
_SWEEPS = 5  # of the sites, between which the values are learned again
_MOST_PRIVATE = 24  # GPs beside the nodes in their solver, whose time is cubic in their number


def few_nodes(
    empty: NetworkModel,
    search: NetworkSearch,
    gps: list[LatentPredictor],
    layout: Layout,
    volatile: bool,
    best: float,
) -> Iterator[Candidate]:
    """Yield the networks that may rival the score `best`. `gps` are there to become private GPs."""
    start = search.start(empty)
    needed = best - WINDOW + node_penalty(start) - _site_terms(start, search)
    fit = search.constant(start, start.table.start, -np.inf if search.must_vary else needed)
    constant = _on_all_rows(fit, start, search, max_sweeps=1 if fit.score < needed else _SWEEPS)
    if gps and constant.score > best - WINDOW:
        if private := _with_private_gps(constant, search, gps):
            search = replace(search, budget=Budget.PRIVATE_STEP)
            fit, constant = private if private[1].score > constant.score else (fit, constant)
    model, x = constant.model, constant.x
    if constant.score > best - WINDOW:
        rivals = [constant]
        solver = model.solver(x, search.choice.for_learning())
        if volatile and (
            found := with_volatility(
                model, lambda: model.residuals(x, solver), layout, search.choice
            )
        ):
            rivals.append(_on_all_rows(replace(fit, x=x), found, search))
        best = max(best, *(rival.score for rival in rivals))
        yield from () if search.must_vary else rivals
    if not is_gaussian(model):  # the sites have changed since
        part = model.on_rows(quick_rows(model, search.choice))
        fit = maximise(part, model.table.extended(x), search.quick, search.limits.loosened(1e9, 1))
    varied = search.varying(fit, model, max(best - WINDOW - constant.score, 0.0) / len(model.X))
    if varied.model is not fit.model:
        yield _on_all_rows(varied, model, search)


def _site_terms(model: NetworkModel, search: NetworkSearch) -> float:
    """Return what the true likelihoods add to the evidence of their sites, at the start."""
    if is_gaussian(model):
        return 0.0
    x, quick = model.table.start, search.quick
    return update_sites(model, x, quick, max_sweeps=1).value - model.objective(
        x, model.solver(x, quick)
    )


def _on_all_rows(
    fit: Fit, whole: NetworkModel, search: NetworkSearch, max_sweeps: int = _SWEEPS
) -> Candidate:
    """Take a fit to all the rows, and let its values and the noise's sites adapt in turn."""
    model, limits = fit.model.on_rows_of(whole), search.limits.loosened(0.1, 10)
    rows = quick_rows(model, search.choice)

    def learn(model: NetworkModel, x: Array) -> Array:
        return maximise(model.on_rows(rows), x, search.quick, limits).x

    x, choice = whole.table.extended(fit.x), search.choice.for_learning()
    model, x, value = update_sites(model, x, choice, learn, max_sweeps)
    penalty = node_penalty(model) * len(model.nodes) + CHANCE * len(model.private)
    penalty += small_sample_penalty(model, len(model.nodes) + 2)
    return Candidate(model, x, value, penalty, fit.converged)


def _with_private_gps(
    shared: Candidate, search: NetworkSearch, gps: list[LatentPredictor]
) -> tuple[Fit, Candidate] | None:
    """Give a GP to each output that its own predicts better, or to all if the nodes were given."""
    model, x, table = shared.model, shared.x, shared.model.table
    residuals = model.residuals(x, model.solver(x, search.choice.for_learning()))
    behind = np.empty(len(gps))  # in standard errors
    for j, gp in enumerate(gps):
        own: Any = gp.model
        gains = left_out_densities(own, gp.x, gp.components[0].solver)
        gains -= Cavity.of(model, x, residuals, j).tilted(model, x, j)[0]
        behind[j] = gains.sum() / np.linalg.norm(gains)
    chosen = [j for j in np.argsort(-behind).tolist() if behind[j] > 2 or not search.most_nodes]
    if not chosen:
        return None
    private = {j: own_kernel(gps[j], search.binder, []) for j in sorted(chosen[:_MOST_PRIVATE])}
    x = table.extended(x)
    for j, kernel in private.items():
        table.free[[term.amplitudes[0] for term in kernel.noise]] = False  # the output has its own
        x[model.log_noise[j]] = min(x[model.log_noise[j]], 0.5 * np.log(kernel.noise_variance(x)))
    search = replace(search, budget=Budget.PRIVATE_STEP, most_nodes=None)
    fit = search.constant(model.changed(private=private), x)
    return fit, _on_all_rows(fit, model, search)


def with_weight_covariance(candidate: Candidate, search: NetworkSearch) -> Candidate:
    """Take each output's weights as a regression on the nodes, at the rows that measure it."""
    model, x, first = candidate.model, candidate.x, len(candidate.model.private)
    part = model.on_rows(quick_rows(model, search.choice))
    solver, nodes = part.solver(x, search.quick), np.zeros((len(part.X), len(model.nodes)))
    nodes[:, : len(model.latents) - first] = part.latent_means(x, solver, part.X)[:, first:]
    noise, variances = model.observation(x).node_noise[first:], part.residuals(x, solver).variance
    covariance = weight_covariance(nodes, noise, variances, len(model.X) / len(part.X))
    covariance = np.pad(covariance, [(0, 0), (first, 0), (first, 0)])
    return candidate._replace(model=model.changed(weight_covariance=covariance))
