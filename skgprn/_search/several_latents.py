"""The fit of several latents under a link: EP from flat sites, with a few starts that race.

The race is successive halving (Jamieson and Talwalkar 2016). No rule picks out beforehand which
latent explains which row.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.ep import ExpectationPropagation
from skgprn._inference.optimise import Limits
from skgprn._inputs.data import Data
from skgprn._model.latent import LatentModel
from skgprn._search.effort import (
    EM_STEPS,
    FIRST_ROWS,
    LEAST_GROWTH,
    MOST_SEARCH_ROWS,
    QUICK_ROWS,
)
from skgprn._search.event_kernels import daily_shapes
from skgprn._search.latent_model import build_model, local_lengths, with_both_signs
from skgprn._search.layout import Layout
from skgprn._search.priors import FEATURE_ODDS, SAFE_NU, START_WINDOW_A_ROW, TRIAL_WINDOW
from skgprn._search.recurring import recurring_days, recurring_weeks
from skgprn._search.smoothness import climb, log_lengthening, smoothnesses
from skgprn._search.spec import Spec
from skgprn._search.subsets import subset
from skgprn._search.working_data import WorkingData, working_data
from skgprn._solvers.markov.plan import time_column, unlabelled
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels import Kernel
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._factors import LinearFactor
from skgprn.links import LogSumExp, Product, Sum

_SHORTER = np.log(4)  # the log ratio of one start's length scales to the next's
_SMALL_STEP = 0.05  # a first step that takes some fifteen sweeps to grow to the usual size


class _Start(NamedTuple):
    """`step_size` scales the first steps; `odds` are the nats by which the start must lead."""

    model: LatentModel
    x: Array
    step_size: Array | float = 1.0
    odds: float = 0.0


def _moved(x: Array, positions: Array, change: float) -> Array:
    """Return `x` with `change` added at these positions."""
    return x + change * np.isin(np.arange(len(x)), positions)


def _starts(spec: Spec, model: LatentModel, y: Array) -> Iterator[_Start]:
    """Yield starts with long and short length scales, events of one sign or both, and a wave.

    `y` holds the pseudo-observations plus their errors, as noise lowers their lower quartile.
    """
    table, (first, *others), events = model.table, model.kernels, isinstance(spec.link, LogSumExp)
    x, step_size = table.start.copy(), np.ones(len(table.start))
    lengths = local_lengths(first, table)
    if events:  # slow the background, or it would fit the events before their latents do
        step_size[lengths] = _SMALL_STEP
    other_lengths = [local_lengths(kernel, table) for kernel in others]
    for k, (kernel, slots) in enumerate(zip(others, other_lengths, strict=True), 1):
        if kernel.kind == first.kind and np.array_equal(x[slots], x[lengths]):
            x[slots] -= k * _SHORTER  # break the symmetry between equal kernels
    yield _Start(model, x, step_size)
    if len(loose := lengths[table.spread[lengths] > _SHORTER / 2]):
        yield _Start(model, _moved(x, loose, -_SHORTER))
        if events and spec.kernels:  # the user's start may be one that suits the events
            yield _Start(model, _moved(x, loose, 1.5 * _SHORTER), step_size)
    if not spec.kernels and (gap := getattr(model.link, "gap", None)):
        yield _Start(model, with_both_signs(model, gap, x), step_size)
    trends = [term.amplitudes[0] for term in first.terms if type(term.factors[0]) is LinearFactor]
    if events and spec.counts and others and trends and not spec.kernels:
        # In a log rate the flank of a long wave is nearly a line, which the trend takes before the
        # events can rise. So start flat and low, under long events that are close to showing. That
        # is a head start on any data, so it must lead by what the other starts may yet gain.
        wave = _moved(x, np.concatenate(other_lengths), _SHORTER)
        wave = _moved(wave, np.array(trends), -2 * _SHORTER)
        floor = np.median(y[y <= np.median(y)]) - model.link.centre_  # the lower quartile
        wave[model.means] = floor / model.link.unit_, *x[model.means[1:]] / 2
        yield _Start(model, wave, step_size, START_WINDOW_A_ROW * len(model.X))
    if not isinstance(spec.link, LogSumExp | Sum | Product):
        # Where a link is even in a latent, as a square is, EP would keep that latent at zero.
        shifted = _moved(x, model.means[1:], 1.0)
        yield _Start(model, shifted)
        yield _Start(model, _moved(shifted, np.concatenate([[], *other_lengths]), -_SHORTER))


def _with_smoothness(
    latent: int, limits: Limits, run: ExpectationPropagation, nu: float
) -> ExpectationPropagation:
    """Continue a run with another ν for one latent; stop early if it falls far behind."""
    kernels, x = list(run.model.kernels), run.x.copy()
    old = kernels[latent]
    factors = [f for term in old.terms for f in term.factors if getattr(f, "open_nu", False)]
    lengths = np.intersect1d(np.concatenate([f.lengths for f in factors]), run.free)
    x[lengths] += log_lengthening(old.smoothness or nu, nu)
    kernels[latent] = old.with_smoothness(nu)
    model = run.model.changed(kernels=kernels)
    trial = ExpectationPropagation(model, x, run.choice, run.sites, step_size=0.5)
    if trial.run(limits, EM_STEPS // 2).last.score >= run.last.score - TRIAL_WINDOW:
        trial.run(limits, 2 * EM_STEPS)
    return trial


def _choose_smoothness(run: ExpectationPropagation, limits: Limits) -> ExpectationPropagation:
    """Choose each latent's smoothness in turn, the events' first."""
    for latent, kernel in reversed(list(enumerate(run.model.kernels))):
        if kernel.smoothness is not None:
            options = _smoothnesses(kernel, run.model.X, run.choice)
            refit = partial(_with_smoothness, latent, limits)
            run = climb(run, kernel.smoothness, options, refit, lambda run: run.last.score)[0]
    return run


def _in_time(kernel: BoundKernel) -> bool:
    """Say whether the kernel lies along one column, as the Markov solver needs."""
    return time_column(unlabelled([kernel.with_smoothness(SAFE_NU).terms])) is not None


def _smoothnesses(kernel: BoundKernel, X: Array, choice: SolverChoice) -> Sequence[float]:
    """Return the values of ν to try for this kernel, from rough to smooth."""
    is_long = len(X) > 2 * FIRST_ROWS  # so that the Markov solver is the quicker one
    return smoothnesses(X, _in_time(kernel) and (choice.name == "markov" or is_long))


def _first_run(start: _Start, rows: Array, choice: SolverChoice) -> ExpectationPropagation:
    """Set up EP with the smoothest background, so that the other latents take the detail."""
    model = start.model.on_rows(rows)
    kernels: list[BoundKernel] = []
    for k, kernel in enumerate(model.kernels):
        smoothest = _smoothnesses(kernel, model.X, choice)[-1]
        nu = SAFE_NU if k > 0 and _in_time(kernel) else smoothest
        kernels.append(kernel.with_smoothness(nu))
    return ExpectationPropagation(
        model.changed(kernels=kernels), start.x, choice, step_size=start.step_size
    )


def _race(starts: list[_Start], choice: SolverChoice, limits: Limits) -> ExpectationPropagation:
    """Return the best start's run, by successive halving on a subset of the rows.

    The hyperparameters are then held, while EP finds the sites of all the rows.
    """
    whole = starts[0].model
    for kernel in whole.kernels:
        choice.check([kernel.terms], len(whole.X))
    rows = subset(whole.X, whole.outputs.y, MOST_SEARCH_ROWS)
    if len(rows) > LEAST_GROWTH * QUICK_ROWS:
        if not all(solver.is_cheap for solver in _first_run(starts[0], rows, choice).solvers):
            rows = subset(whole.X, whole.outputs.y, QUICK_ROWS)
    odds = {_first_run(start, rows, choice): start.odds for start in starts}
    runs, sweeps = list(odds), EM_STEPS
    while len(runs) > 1:  # keep the better half, less any that is far behind
        scores = {run: run.run(limits, sweeps).last.score - odds[run] for run in runs}
        least = max(scores.values()) - START_WINDOW_A_ROW * max(len(rows), FIRST_ROWS)
        runs = sorted(runs, key=scores.__getitem__, reverse=True)[: len(runs) // 2]
        runs, sweeps = [run for run in runs if scores[run] > least], 2 * sweeps
    best = _choose_smoothness(runs[0].run(limits, 2 * EM_STEPS), limits).run(limits)
    if len(rows) == len(whole.X):
        return best
    model = best.model.changed(X=whole.X, outputs=whole.outputs)
    final = ExpectationPropagation(model, best.x, choice, step_size=0.0).run(limits)
    final.converged &= best.converged
    return final


def _residuals(run: ExpectationPropagation, working: WorkingData) -> Array:
    """Return each row's pseudo-observation less the background, given the other rows."""
    return working.data.y[:, 0] - run.model.link._natural(run.last.cavity_mean.T)[0]


def fit_several_latents(
    spec: Spec, data: Data, choice: SolverChoice, limits: Limits
) -> ExpectationPropagation:
    """Fit the model by EP, and return the run.

    If the residuals of a default background show recurring days or weeks, the model is fitted again
    with terms for them.
    """
    working, layout = working_data(spec, data), Layout(data.schema, data.X, spec.exposure)
    dated = isinstance(spec.link, LogSumExp) and not spec.kernels and len(layout.dates) == 1
    open_sign = getattr(spec.link, "scale", None) == "auto" and not spec.counts
    y = (working.data.y + working.data.y_err)[:, 0]

    def fit(calendar: list[Kernel]) -> ExpectationPropagation:
        starts: list[_Start] = []
        for sign in (1.0, -1.0) if open_sign else (1.0,):
            starts += _starts(spec, build_model(spec, data, working, sign, calendar), y)
            if dated and (shapes := daily_shapes(layout)):
                richer = build_model(spec, data, working, sign, calendar + shapes)
                starts += [s._replace(odds=s.odds + FEATURE_ODDS) for s in _starts(spec, richer, y)]
        return _race(starts, choice.within(Budget.SUBSET), limits)

    calendar: list[Kernel] = []
    run = fit(calendar)
    for find in (recurring_days, recurring_weeks) if dated else ():
        if terms := find(layout, _residuals(run, working), working.data.y_err[:, 0]):
            calendar += terms
            run = fit(calendar)
    return run
