"""The rivals with few nodes: with constant weights, with volatility, and with changing weights."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from skgprn._arrays import TINY, Array, thinned
from skgprn._inference.network_noise import is_gaussian, update_sites
from skgprn._inference.optimise import maximise
from skgprn._model.network.model import NetworkModel
from skgprn._model.network.weights import VariationalWeights
from skgprn._predictive.latent import LatentPredictor
from skgprn._search.effort import BETWEEN_SWEEPS, FEW_ROUNDS, FIRST_ROWS
from skgprn._search.network.candidate import (
    Candidate,
    small_sample_penalty,
    weight_covariance,
    with_volatility,
)
from skgprn._search.network.nodes import Fit, fit_constant, fit_varying, node_penalty, quick_rows
from skgprn._search.network.own import own_kernel
from skgprn._search.network.spec import NetworkSearch
from skgprn._search.network.start import start_network
from skgprn._search.priors import CHANCE_GAIN, MOST_PRIVATE_GPS, RIVAL_WINDOW, SIGNIFICANT_SCORE
from skgprn._solvers.selection import Budget
from skgprn.kernels._terms import gram


def few_node_rivals(
    empty: NetworkModel, search: NetworkSearch, gps: list[LatentPredictor], best: float
) -> Iterator[Candidate]:
    """Yield the networks with few nodes that may come near `best`, the best score so far.

    `gps` are the outputs' own fits, whose kernels may become private GPs; if empty, none do.
    """
    start = start_network(empty, search)
    needed = best - RIVAL_WINDOW + node_penalty(start) - _site_terms(start, search)
    fit = fit_constant(start, start.table.start, search, needed)
    shared = _on_all_rows(fit, start, search, 1 if fit.score < needed else FEW_ROUNDS)
    if search.spec.must_vary:
        fit, shared = _with_private_gps(shared, search, gps) or (fit, shared)
        yield from _with_changing_weights(fit, shared, search, -np.inf)
        return
    rivals = [*_with_constant_weights(fit, shared, search, best)]
    best = max([best, *(rival.score for rival in rivals)])
    changing = [*_with_changing_weights(fit, shared, search, best)]
    yield from rivals + changing
    # Skip private GPs if the weights change: they would only mimic that, and be slow to fit.
    changes = any(isinstance(rival.model.weights, VariationalWeights) for rival in changing)
    if not (changes and search.most_nodes) and (found := _with_private_gps(shared, search, gps)):
        yield from _with_constant_weights(*found, search, best)


def _with_constant_weights(
    fit: Fit, constant: Candidate, search: NetworkSearch, best: float
) -> Iterator[Candidate]:
    """Unless this network is far behind, yield it without and then with volatility."""
    if constant.score >= best - RIVAL_WINDOW:
        yield constant
        if volatile := with_volatility(constant.model, constant.x, search):
            yield _on_all_rows(replace(fit, x=constant.x), volatile, search)


def _with_changing_weights(
    fit: Fit, constant: Candidate, search: NetworkSearch, best: float
) -> Iterator[Candidate]:
    """Yield the network with changing weights if they gain enough, or if it got more rows."""
    model = constant.model
    if not is_gaussian(model):  # the sites have changed since the fit
        part = model.on_rows(quick_rows(model, search.choice))
        fit = maximise(
            part, model.table.extended(constant.x), search.quick, search.limits.loosened(0, 1)
        )
    varied = fit_varying(fit, model, search, max(best - RIVAL_WINDOW - constant.score, 0.0))
    if varied.model is not fit.model:
        yield _on_all_rows(varied, model, search)


def _with_private_gps(
    shared: Candidate, search: NetworkSearch, gps: list[LatentPredictor]
) -> tuple[Fit, Candidate] | None:
    """Refit with a private GP for each output whose residuals still follow its own kernel.

    Return None if there is no such output.
    """
    if not gps:
        return None
    model, x, table = shared.model, shared.x, shared.model.table
    error, variance, _ = model.residuals(x, model.solver(x, search.choice.for_learning()))
    scores = np.array([*map(_score_test, gps, (error / np.sqrt(variance)).T)])
    ranked = np.argsort(-scores)[:MOST_PRIVATE_GPS].tolist()
    chosen = [j for j in ranked if scores[j] > SIGNIFICANT_SCORE or search.spec.all_private]
    if not chosen:
        return None
    private = {j: own_kernel(gps[j], search.binder, []) for j in sorted(chosen)}
    x = table.extended(x)
    for j, kernel in private.items():
        # The output has its own noise, so the private GP's is held.
        table.free[[term.amplitudes[0] for term in kernel.noise]] = False
        x[model.log_noise[j]] = min(x[model.log_noise[j]], 0.5 * np.log(kernel.noise_variance(x)))
    search = replace(search, budget=Budget.PRIVATE_STEP, most_nodes=None)
    fit = fit_constant(model.changed(private=private), x, search)
    return fit, _on_all_rows(fit, model, search)


def _score_test(gp: LatentPredictor, residuals: Array) -> float:
    """Return the z-score of a test for a component with this GP's kernel in the residuals."""
    rows = thinned(np.arange(len(gp.model.X)), FIRST_ROWS)
    X, errors = gp.model.X[rows], residuals[~np.isnan(residuals)][rows]
    K = gram(gp.model.kernels[0].terms, gp.x, X, X)[0]
    # Test with the smoother (K + I)⁻¹ K, since K itself is dominated by the longest wavelengths.
    K = np.linalg.solve(K + np.eye(len(K)), K)
    K -= K.mean(axis=0) + K.mean(axis=1)[:, None] - K.mean()
    return (errors @ K @ errors / errors.var() - K.trace()) / np.sqrt(2 * np.vdot(K, K) + TINY)


def _site_terms(model: NetworkModel, search: NetworkSearch) -> float:
    """Return what the true likelihoods add to the evidence of their sites, at the start."""
    if is_gaussian(model):
        return 0.0
    x, quick = model.table.start, search.quick
    evidence = update_sites(model, x, quick, max_sweeps=1).value
    return evidence - model.objective(x, model.solver(x, quick))


def _on_all_rows(
    fit: Fit, whole: NetworkModel, search: NetworkSearch, max_sweeps: int = FEW_ROUNDS
) -> Candidate:
    """Return a fit as a candidate on all the rows, updating its parameters and sites in turn."""
    model, limits = fit.model.on_rows_of(whole), search.limits.loosened(*BETWEEN_SWEEPS)
    rows = quick_rows(model, search.choice)

    def learn(model: NetworkModel, x: Array) -> Array:
        return maximise(model.on_rows(rows), x, search.quick, limits).x

    x, choice = whole.table.extended(fit.x), search.choice.within(Budget.FEW_SWEEPS)
    model, x, value = update_sites(model, x, choice, learn, max_sweeps)
    penalty = node_penalty(model) * len(model.nodes) + CHANCE_GAIN * len(model.private)
    penalty += small_sample_penalty(model, len(model.nodes) + 2)
    return Candidate(model, x, value, penalty, fit.converged)


def with_weight_covariance(candidate: Candidate, search: NetworkSearch) -> Candidate:
    """Attach the weights' covariance, from a regression of each output on the nodes."""
    model, x, first = candidate.model, candidate.x, len(candidate.model.private)
    part = model.on_rows(quick_rows(model, search.choice))
    solver, nodes = part.solver(x, search.quick), np.zeros((len(part.X), len(model.nodes)))
    nodes[:, : len(model.latents) - first] = part.latent_means(x, solver, part.X)[:, first:]
    noise, variances = model.observation(x).node_noise[first:], part.residuals(x, solver).variance
    covariance = weight_covariance(part, nodes, noise, variances, len(model.X) / len(part.X))
    covariance = np.pad(covariance, [(0, 0), (first, 0), (first, 0)])
    return candidate._replace(model=model.changed(weight_covariance=covariance))
