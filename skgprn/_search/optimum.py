"""Optimise one GP: choose its start, noise and smoothness, on ever larger subsets of the rows.

Each subset starts from the last one's optimum and curvature, so the large ones need few steps.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.optimise import Limits, Optimum, score
from skgprn._inference.sites import fit_with_sites, settle, settled
from skgprn._model.process import ProcessModel
from skgprn._search.effort import (
    ENOUGH_ROWS,
    FEW_ROUNDS,
    MOST_SEARCH_ROWS,
    SLACK,
    START_RATIO,
    TRIAL,
)
from skgprn._search.outliers import Tail, with_tail
from skgprn._search.priors import CHANCE_GAIN
from skgprn._search.series_scales import with_series_scales
from skgprn._search.smoothness import climb, log_lengthening, smoothnesses
from skgprn._search.subsets import subset, subset_sizes
from skgprn._solvers.selection import SMALL, Budget, SolverChoice

_GAIN_A_ROW = 0.05  # nats a row that a round of the series' scales must gain for another to run

Fit: TypeAlias = Optimum[ProcessModel]


def fit_process(
    model: ProcessModel, x: Array, choice: SolverChoice, limits: Limits, tail: Tail | None = None
) -> Fit:
    """Maximise one GP with a given kernel, and return the optimum on the last subset tried.

    That subset need not hold all the rows; `on_all_rows` takes the fit to them.
    """
    if model.table.free[model.outputs.positions].any():
        limits = replace(limits, tol=SLACK * limits.tol)
    choice.check(model.latents, len(model.X))
    if not len(model.free) and tail is None:
        return fit_with_sites(model, x, choice, limits)
    fit = None
    for rows, solvers, stage_limits in stages(model, choice, limits):
        part = model.on_rows(rows)
        if fit is None:
            fit = fit_with_sites(part, best_start(part, x, solvers), solvers, stage_limits)
            fit = explore_noise(fit, tail, solvers, stage_limits)
            fit = choose_compression(fit, solvers, stage_limits)
            fit = explore_smoothness(fit, solvers, stage_limits)[0]
        else:
            part, metric = part.shaped_like(fit.model), fit.curvature(len(rows))
            fit = fit_with_sites(part, fit.x, solvers, stage_limits, metric)
            if should_retry_smoothness(fit, len(model.X)):
                fit = explore_smoothness(fit, solvers, stage_limits)[0]
        if has_enough_rows(fit):
            break
    assert fit
    return fit


def on_rows(
    fit: Fit, part: ProcessModel, choice: SolverChoice, tail: Tail | None
) -> tuple[ProcessModel, Array]:
    """Return the fit's model on the rows of `part`, with its hyperparameters.

    The heavy tail and the series' scales are tested again, on the residuals of those rows.
    """
    model, x = part.shaped_like(fit.model), fit.x
    model = settled(model, x, choice)
    if tail is None and model.series_noise is None:
        return model, x
    solver = model.solver(x, choice.for_learning())
    model, x = with_tail(model, x, solver, tail)
    return with_series_scales(model, x, solver, tail, choice)


def on_all_rows(
    fit: Fit, whole: ProcessModel, choice: SolverChoice, tail: Tail | None
) -> tuple[ProcessModel, Fit]:
    """Return the model on all the rows with its sites settled, and the fit for it."""
    model, x = fit.model, whole.table.extended(fit.x)
    if len(model.X) < len(whole.X):
        model, x = on_rows(replace(fit, x=x), whole, choice, tail)
    if not (model.is_exact or (model.has_tail and model is fit.model)):
        solver = fit.solver if model is fit.model else model.solver(x, choice.for_learning())
        model = settle(model, x, solver)
    return model, replace(fit, x=x)


def explore_noise(fit: Fit, tail: Tail | None, choice: SolverChoice, limits: Limits) -> Fit:
    """Refit with heavy-tailed noise, and each series' own scales, if the residuals call for it."""
    fit = _refine_series_scales(fit, tail, choice, limits)
    model, x = with_tail(fit.model, fit.x, fit.solver, tail)
    if model is fit.model:
        return fit
    # From a new start, as outliers may have misled the fit.
    fit = fit_with_sites(model, best_start(model, x, choice), choice, limits)
    return _refine_series_scales(fit, tail, choice, limits)


def _refine_series_scales(fit: Fit, tail: Tail | None, choice: SolverChoice, limits: Limits) -> Fit:
    """Estimate the series' scales and the other hyperparameters in turn, while that gains much."""
    for _ in range(FEW_ROUNDS):
        model, x = with_series_scales(fit.model, fit.x, fit.solver, tail, choice)
        if model is fit.model:
            break
        before = fit.score
        refitted = fit_with_sites(model, x, choice, limits, fit.metric_for(model))
        fit = refitted if refitted.score > before else fit
        if fit.score < before + CHANCE_GAIN + _GAIN_A_ROW * len(model.X):
            break
    return fit


def stages(
    model: ProcessModel, choice: SolverChoice, limits: Limits, in_time: bool = False
) -> Iterator[tuple[Array, SolverChoice, Limits]]:
    """Yield each subset's rows, solvers and limits; all but the last have loose limits."""
    sizes = subset_sizes(len(model.X), in_time)
    for size in sizes:
        last = size == sizes[-1]
        solvers = _solver_for(size, choice, first=size == sizes[0], last=last)
        rows = subset(model.X, model.outputs.y, size)
        yield rows, solvers, limits if last else limits.loosened(TRIAL[0])


def should_retry_smoothness(fit: Optimum, n_rows: int) -> bool:
    """Say whether to choose the smoothness again on a larger subset, whose rows lie closer.

    That is done only where it is quick: not by the dense solver, nor on all or very many rows.
    """
    return fit.solver.name != "dense" and len(fit.model.X) < min(n_rows, MOST_SEARCH_ROWS)


def has_enough_rows(fit: Optimum) -> bool:
    """Say whether to stop at this subset, as a larger one would be slow and add little."""
    return len(fit.model.X) >= ENOUGH_ROWS and not fit.solver.is_cheap


def _solver_for(size: int, choice: SolverChoice, first: bool, last: bool) -> SolverChoice:
    """Return the solvers for a subset: dense on few rows, where any other is only slower."""
    markov = choice.name == "markov"
    if choice.name != "auto" and (size <= SMALL or (first and not last and not markov)):
        return SolverChoice("dense", states_only=markov)
    return choice if last else choice.within(Budget.SUBSET)


def _starts(model: ProcessModel, x: Array) -> Iterator[Array]:
    """Yield the given start, then the priors' centres at ever shorter length scales."""
    typical, lengths = x.copy(), model.kernel.lengths
    free = np.intersect1d(model.free, model.kernel.positions)
    typical[free] = model.table.centre[free]
    for term in model.kernel.terms:
        for factor in term.factors:  # periods keep their values in `x`
            typical[getattr(factor, "periods", [])] = x[getattr(factor, "periods", [])]
    if not np.array_equal(typical, x):
        yield x
    yield typical
    if len(lengths):
        n_columns = max(len(f.columns) for term in model.kernel.terms for f in term.factors)
        spacing = np.log(len(model.X)) / n_columns  # the log of the rows along one column
        for steps in range(1, 1 + round(spacing / np.log(START_RATIO))):
            shorter = typical.copy()
            shorter[lengths] -= steps * np.log(START_RATIO)
            yield shorter


def best_start(model: ProcessModel, x: Array, choice: SolverChoice, *others: Array) -> Array:
    """Return the start with the highest score, among `x`, the `others` and shorter length scales.

    From too long a length scale, the optimiser can mistake the signal for noise.
    """
    solver = model.solver(x, choice)

    def value_of(start: Array) -> float:
        try:
            return score(model, start, model.solver(start, choice) if solver.size else solver)
        except ValueError:  # the solver that was asked for cannot take such short length scales
            return -np.inf

    starts = [*_starts(model, x), *others]
    best = max(starts, key=value_of)
    if best is starts[0]:
        return best
    # Noise too looks like a short length scale, so each start is also tried with much more of it.
    return max([best, *(_noisier(model, start) for start in starts)], key=value_of)


def _noisier(model: ProcessModel, start: Array) -> Array:
    """Halve the signal's amplitude, and make the noise's `START_RATIO` times as large."""
    x, kernel, free = start.copy(), model.kernel, model.table.free
    x[[term.amplitudes[-1] for term in kernel.terms if free[term.amplitudes[-1]]]] -= np.log(2)
    for term in kernel.noise:
        if free[term.amplitudes[0]]:
            shrinkage = np.sqrt(term.variance(x) / term.variance(start))  # by a shared amplitude
            x[term.amplitudes[0]] += np.log(START_RATIO / shrinkage)
    return x


def choose_compression(fit: Fit, choice: SolverChoice, limits: Limits) -> Fit:
    """Stop compressing skewed columns if the raw ones are clearly better, as for a line."""
    kernel, target = fit.model.kernel.without_open_tails(), fit.score + CHANCE_GAIN
    if kernel is None:
        return fit
    model, metric = fit.model.changed(kernel=kernel), fit.curvature(len(fit.model.X))
    plain = fit_with_sites(model, fit.x, choice, limits, metric, target)
    return plain if plain.score > target else fit


def explore_smoothness(fit: Fit, choice: SolverChoice, limits: Limits) -> list[Fit]:
    """Refit at neighbouring values of Matérn's ν, if that is open; return all, the best first."""
    if (nu := fit.model.kernel.smoothness) is None:
        return [fit]

    def refit(fit: Fit, nu: float) -> Fit:
        old, x = fit.model.kernel, fit.x.copy()
        x[old.lengths] += log_lengthening(old.smoothness or nu, nu)
        model = fit.model.changed(kernel=old.with_smoothness(nu))
        metric = fit.curvature(len(fit.model.X))
        return fit_with_sites(model, x, choice, limits, metric, fit.score - CHANCE_GAIN)

    options = smoothnesses(fit.model.X, choice.name == "markov" or choice.states_only)
    return climb(fit, nu, options, refit, lambda fit: fit.score)
