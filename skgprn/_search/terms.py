"""Choose which terms of the default kernel one output needs, on one scale (y, or a warp of it).

This is a stepwise search for the mode under a spike-and-slab prior on each amplitude. A term is
dropped once it no longer raises the evidence by its prior odds, and is offered again whenever more
rows are taken in.

A *part* is one addend of the kernel, and its *role* says what it is for. `nested_terms` lists most
roles; the search adds "screened", "effect", "rotated", "shifts" and "days".
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from skgprn._arrays import Array, thinned
from skgprn._inference.optimise import Limits, Optimum, safely, score
from skgprn._inference.sites import fit_with_sites, resettled
from skgprn._model.process import ProcessModel
from skgprn._search.anisotropy import best_shear
from skgprn._search.default_kernels import nested_terms
from skgprn._search.effort import MOST_SEARCH_ROWS, SCREENED_ROWS, START_RATIO
from skgprn._search.layout import Layout
from skgprn._search.optimum import (
    Fit,
    best_start,
    choose_compression,
    explore_smoothness,
    on_rows,
)
from skgprn._search.outliers import Tail
from skgprn._search.priors import (
    COSTLY_TERM_ODDS_A_ROW,
    MOST_EFFECTS,
    RIVAL_WINDOW,
    SAFE_NU,
    TERM_ODDS,
)
from skgprn._search.proposals import more_days, more_shifts
from skgprn._search.screening import screen_columns
from skgprn._solvers import Solver
from skgprn._solvers.markov.solver import MarkovSolver
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels import Kernel
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._bound import BoundKernel

WANDERING = ("long", "scales", "quick", "walk")  # the roles of the terms that move a level
_SLOW = ("long", "trend", "linear")  # roles that may be large, yet barely show in residuals

_LEAST_NOISE = 0.01  # deviations of y; from a start with less noise the optimiser hardly moves


def parts_of(model: ProcessModel) -> list[BoundKernel]:
    """Return the addends of the kernel, apart from its noise."""
    return [part for part in model.kernel.split() if part.terms]


def _amplitude(part: BoundKernel) -> int:
    """Return where a part's amplitude is in `x`, which also tells it from the other parts."""
    return int(part.positions[0])


class TermSearch:
    """The moves of the search. `whole` is the model on all the rows, with no term but its noise.

    `terms` holds the candidate terms by role. They share one table of hyperparameters, so a vector
    `x` serves any sum of them.
    """

    def __init__(
        self, layout: Layout, binder: Binder, whole: ProcessModel, tail: Tail | None
    ) -> None:
        self.layout, self.binder, self.table = layout, binder, binder.table
        self.whole, self.tail = whole, tail
        self.noise = [whole.kernel] if whole.additive else []
        self._roles = {_amplitude(whole.kernel): "noise"}
        self._axis = layout.time  # along which the level may shift
        self._values = whole.row_sites(self.table.start).values
        self._bounded = bool(whole.outputs.warps) or not whole.additive  # y may be an exponential
        nested = nested_terms(layout, self._values, self._bounded)
        self.terms = {role: self._bind(role, *each) for role, each in nested.items()}

    def _bind(self, role: str, *kernels: Kernel) -> list[BoundKernel]:
        """Bind these kernels to the shared table, and record their role."""
        parts = [self.binder.bind(as_kernel(kernel), afresh=False) for kernel in kernels]
        self._roles |= {_amplitude(part): role for part in parts}
        return parts

    def of_roles(self, *roles: str) -> list[BoundKernel]:
        """Return the candidate parts that have these roles."""
        parts = self.terms | {"noise": self.noise}
        return [part for role in roles for part in parts.get(role, [])]

    def role(self, part: BoundKernel) -> str:
        return self._roles[_amplitude(part)]

    def holds(self, model: ProcessModel, *roles: str) -> bool:
        """Say whether the model's kernel has a term in any of these roles."""
        return any(self._roles[term.amplitudes[0]] in roles for term in model.kernel.terms)

    def with_parts(self, model: ProcessModel, parts: list[BoundKernel]) -> ProcessModel:
        """Return the model whose kernel is these parts plus the noise, with one ν for all."""
        kernel = functools.reduce(operator.add, parts + self.noise)
        if signal := model.kernel.signal:
            kernel = kernel.with_signal(signal, self.table.start)
        return model.changed(kernel=kernel.with_smoothness(kernel.smoothness))

    def screen(self) -> bool:
        """If at most half the columns show an effect, add "screened" terms on those alone.

        Return whether any were added.
        """
        layout, rows = self.layout, thinned(np.arange(len(self._values)), SCREENED_ROWS)
        X, values = layout.X[rows][:, layout.numbers], rankdata(self._values[rows])
        found = (
            screen_columns(X, values, MOST_EFFECTS[0], pairs=True)
            if len(layout.numbers) > 1
            else {}
        )
        if not 0 < len(found) <= len(layout.numbers) / 2:
            return False
        columns = [layout.numbers[place] for place in sorted(found)]
        if self._axis is None and len(columns) == 1 and not layout.dates:
            (self._axis,) = columns
        kernels = layout.smooth(columns), layout.linear(columns, self._values, self._bounded)
        self.terms["screened"] = self._bind("screened", *kernels)
        self._screened_lengths = np.log([found[place] for place in sorted(found)])
        return True

    def start(self, model: ProcessModel, known: Array, choice: SolverChoice) -> Array:
        """Return the best of several starts for the kernel's hyperparameters.

        Those of the likelihood, the mean and the warp are taken from `known`.
        """
        x, others = self.table.extended(known), []
        x[model.kernel.positions] = self.table.start[model.kernel.positions]
        if self.holds(model, "screened"):
            screened, lengths = x.copy(), self.terms["screened"][0].terms[0].factors[0].lengths
            screened[lengths] = self._screened_lengths
            others.append(screened)
        return best_start(model, x, choice.for_learning(), *others, *self._faster_starts(model, x))

    def from_least_squares(self, fit: Fit, choice: SolverChoice, limits: Limits) -> Fit:
        """Start again with a linear term as large as its least-squares slopes, if that is better.

        Where collinear columns act through their difference, small slopes gain nothing.
        """
        model, parts, x = fit.model, parts_of(fit.model), fit.x.copy()
        line = next((part for part in parts if self.role(part) == "linear"), None)
        if line is None:
            return fit
        features = line.terms[0].factors[0]._scaled(x, model.X)
        features, values = features - features.mean(axis=0), model.row_sites(x).values
        slopes, _, rank, _ = np.linalg.lstsq(features, values - values.mean(), _LEAST_NOISE**2)
        if 2 * rank >= len(values):
            return fit
        rest = np.std(values - features @ slopes, ddof=rank + 1) + _LEAST_NOISE
        x[[*map(_amplitude, parts)]] = np.log(self.binder.unit * rest / 2)
        x[[*map(_amplitude, self.noise)]] = np.log(self.binder.unit * rest)
        x[_amplitude(line)] = np.log(self.binder.unit * (np.std(slopes, mean=0) + rest))
        if score(model, x, model.solver(x, choice.for_learning())) <= fit.score:
            return fit
        return max(fit, fit_with_sites(model, x, choice, limits), key=lambda each: each.score)

    def _faster_starts(self, model: ProcessModel, x: Array) -> Iterator[Array]:
        """Yield starts with short time scales and little noise, so that fast signal is not lost."""
        step = np.log(START_RATIO)
        for shorter in (0, step, 2 * step) if self.holds(model, "scales") else ():
            start = x.copy()
            for role, smaller in ("noise", step), ("scales", step), ("quick", 2 * step):
                for part in self.of_roles(role):
                    start[part.positions] = self.table.start[part.positions]
                    start[_amplitude(part)] -= smaller
                    if role == "scales":
                        start[part.lengths] -= shorter
            yield start

    def resume(
        self, fit: Fit, model: ProcessModel, x: Array, choice: SolverChoice, limits: Limits,
        target: float = -np.inf,
    ) -> Fit:  # fmt: skip
        """Maximise another model, reusing this fit's curvature in their shared hyperparameters."""
        x, metric = self.table.extended(x), fit.metric_for(model)
        return fit_with_sites(model, x, choice, limits, metric, target)

    def choose_terms(self, fit: Fit, choice: SolverChoice, limits: Limits) -> list[Fit]:
        """Add the terms that the first subset calls for, then return as `choose_forms` does."""
        lacking = ["smooth"] if self.holds(fit.model, "screened") else []
        model, x = self._offer(fit.model, fit.x, self.of_roles("rare", *lacking), choice)
        if model is not fit.model:
            fit = self.resume(fit, model, x, choice, limits)
        fit = self._with_shifts_and_days(choose_compression(fit, choice, limits), choice, limits)
        return self.choose_forms(fit, choice, limits)

    def choose_forms(self, fit: Fit, choice: SolverChoice, limits: Limits) -> list[Fit]:
        """Try anisotropy, prune, and return a fit for each smoothness tried, the best first."""
        if self.holds(fit.model, "rotated"):
            # This one term serves all scales. Chosen again on denser rows, its smoothness would
            # suit the finest detail, and predict badly across gaps.
            return [fit]
        fit = self.prune(self._rotate(fit, choice, limits), choice)
        best, *others = explore_smoothness(fit, choice, limits)
        return [best if best is fit else self.prune(best, choice), *others]

    def on_more_rows(self, fit: Fit, rows: Array, choice: SolverChoice, limits: Limits) -> Fit:
        """Refit on a larger subset, and offer again the terms that fewer rows could not show."""
        model, x = on_rows(fit, self.whole.on_rows(rows), choice, self.tail)
        if len(rows) >= MOST_SEARCH_ROWS:
            return self.resume(fit, model, x, choice, limits)
        barred = self._barred_roles(model)
        offered = self.of_roles(*(role for role in self.terms if role not in barred))
        model, x = self._offer(model, x, offered, choice)
        fit = self.resume(fit, model, x, choice, limits)
        return self.prune(self._with_shifts_and_days(fit, choice, limits), choice)

    def _barred_roles(self, model: ProcessModel) -> list[str]:
        """Return the roles not to offer again: those of other rivals, or that a term replaces."""
        barred = ["walk", "trend", "screened"]
        if self.layout.time is None:
            barred.append("drifting")
        if self.holds(model, "walk"):
            barred += ["long", "scales"]
        for part in parts_of(model):
            if self.role(part) == "rotated":  # a smooth one leaves the fine detail to another term
                factor: Any = part.terms[0].factors[0]
                barred += ["smooth", "rough"] if factor.nu <= SAFE_NU else ["smooth"]
        return barred

    def _with_shifts_and_days(self, fit: Fit, choice: SolverChoice, limits: Limits) -> Fit:
        """Add shifts of the level and special days, while they gain more than their prior odds."""
        if not fit.model.additive or self._axis is None or len(fit.model.X) < len(self.whole.X):
            return fit
        shifts = functools.partial(more_shifts, axis=self._axis)
        for role, propose in ("shifts", shifts), ("days", more_days):
            while True:
                parts, x = parts_of(fit.model), self.table.extended(fit.x)
                old = next((part for part in parts if self.role(part) == role), None)
                if role == "days":
                    x = self._with_blunt_cycles(x)
                if not (proposal := propose(replace(fit, x=x), self.layout, old)):
                    break
                (new,), x = self._bind(role, proposal.kernel), self.table.extended(x)
                size = np.log(abs(proposal.size) * self.binder.unit)
                x[_amplitude(new)] = max(size, x[_amplitude(old)]) if old else size
                model = self.with_parts(fit.model, [*(p for p in parts if p is not old), new])
                model = model.changed(held=None)  # the new term may explain former outliers
                richer = self.resume(fit, model, x, choice, limits, fit.score + proposal.odds)
                if richer.score < fit.score + proposal.odds:
                    break
                fit = richer
        return fit

    def _with_blunt_cycles(self, x: Array) -> Array:
        """Keep the cycles' length scales above their prior's centre, less two deviations.

        A sharper cycle mimics special days, badly, and so hides them from the residuals.
        """
        least = self.table.centre - 2 * self.table.spread
        for part in self.of_roles("steady"):
            cycle: Any = part.terms[0].factors[0]
            x[cycle.lengths] = np.maximum(x, least)[cycle.lengths]
        return x

    def _penalty(self, with_it: Solver | None, without: Solver | None, n_rows: int) -> float:
        """Return the nats that a term must gain, given the solvers with it and without.

        On a long series, a term that rules out the Markov solver must gain more.
        """
        loses_states = isinstance(without, MarkovSolver) and not isinstance(with_it, MarkovSolver)
        if loses_states and len(self.whole.X) > Budget.LEARNING.dense:
            return max(TERM_ODDS, COSTLY_TERM_ODDS_A_ROW * n_rows)
        return TERM_ODDS

    def _offer(
        self, model: ProcessModel, x: Array, offered: list[BoundKernel], choice: SolverChoice
    ) -> tuple[ProcessModel, Array]:
        """Add the terms that raise the evidence at once, and those that the residuals suggest."""
        parts = parts_of(model)
        base, alpha, solver = _profile(model, self.table.extended(x), choice)
        offered = [part for part in offered if _amplitude(part) not in map(_amplitude, parts)]
        columns = sorted({*self.layout.numbers, *self.layout.dates})
        for place, length in screen_columns(model.X[:, columns], alpha, MOST_EFFECTS[1]).items():
            offered += self._bind("effect", self.layout.effect(columns[place], length))
        x = self.table.extended(x)
        # A new term starts at half the size of the leave-one-out residuals, about 1 / rms(α).
        unit = model.outputs.unit[0]
        amplitude = np.log(0.5 * unit / (np.sqrt(np.mean(alpha**2)) + _LEAST_NOISE))
        for part in offered:
            trial, moved = self.with_parts(model, [*parts, part]), x.copy()
            moved[part.positions] = self.table.start[part.positions]
            moved[_amplitude(part)] = np.log(unit / 2) if self.role(part) in _SLOW else amplitude
            value, _, other = _profile(trial, moved, choice)
            # The term is not yet optimised, so it pays only half of any penalty beyond TERM_ODDS.
            if value > base + (TERM_ODDS + self._penalty(other, solver, len(model.X))) / 2:
                model, x, base, solver, parts = trial, moved, value, other, [*parts, part]
        return model, x

    def prune(self, fit: Fit, choice: SolverChoice) -> Fit:
        """Drop the terms that gain less than their penalty or imitate noise, weakest first."""
        parts, fit = parts_of(fit.model), replace(fit, x=self.table.extended(fit.x))
        # The smooth term is tried last: if it or a line would do, it extrapolates more safely.
        for part in sorted(
            parts, key=lambda p: (self.role(p) == "smooth", p.terms[0].variance(fit.x))
        ):
            others = [other for other in parts if other is not part]
            if not others or self._is_protected(part, others):
                continue
            model, starts = self.with_parts(fit.model, others), [fit.x]
            try:
                solver = model.solver(fit.x, choice.for_learning())
            except ValueError:  # the solver that was asked for needs this term
                continue
            if self.noise and self.role(part) in ("rough", "scales", "quick"):
                # Also try moving the term's variance into the noise.
                ratio = part.terms[0].variance(fit.x) / model.kernel.noise_variance(fit.x)
                starts.append(fit.x.copy())
                starts[1][_amplitude(self.noise[0])] += 0.5 * np.log1p(ratio)
            values = [safely(model.objective, x, solver) for x in starts]
            x, value = starts[np.argmax(values)], max(values)
            total = value + model.prior(x)
            least = fit.score - self._penalty(fit.solver, solver, len(model.X))
            if total <= least:
                continue
            smaller = Optimum(model, x, value, total, fit.converged, solver, fit.metric_for(model))
            # A row far beyond a bound has a flat site, which hides the loss of such a term.
            if model.is_exact or resettled(smaller).score > least - RIVAL_WINDOW:
                fit, parts = smaller, others
        return fit

    def _is_protected(self, part: BoundKernel, others: list[BoundKernel]) -> bool:
        """Say whether to keep a part whatever its evidence: the trend, or the last moving level.

        A series that has been flat so far may still move, and forecasts must allow for that.
        """
        if self.role(part) in WANDERING:
            alike = ["walk"] if self.role(part) == "walk" else WANDERING
            return not any(self.role(other) in alike for other in others)
        return self.role(part) == "trend"

    def _rotate(self, fit: Fit, choice: SolverChoice, limits: Limits) -> Fit:
        """With two or three numeric columns, try one rotated term for "smooth" and "rough".

        The rotated fit is returned only if it gains more than its prior odds.
        """
        numbers, parts = self.layout.numbers, parts_of(fit.model)
        plain = [part for part in parts if self.role(part) in ("smooth", "rough")]
        if len(numbers) not in (2, 3) or not plain:
            return fit
        units, kernel = self.binder.spreads(np.array(numbers)), self.layout.smooth(numbers)
        next(kernel._leaves()).set_params(rotate=True, units=units.tolist(), tails=None)
        (anisotropic,) = self._bind("rotated", kernel)
        largest = max(plain, key=lambda part: part.terms[0].variance(fit.x))
        old: Any = largest.terms[0].factors[0]
        factor: Any = anisotropic.terms[0].factors[0]
        x = self.table.extended(fit.x)
        x[np.setdiff1d(anisotropic.positions, factor.angles)] = x[largest.positions]
        x[factor.lengths] -= np.log(units)
        others = [part for part in parts if part not in plain]
        model = self.with_parts(fit.model, [anisotropic.with_smoothness(old.nu), *others])
        solver = model.solver(x, choice.for_learning())
        gain, start = best_shear(lambda x: safely(model.objective, x, solver), x, factor)
        odds = TERM_ODDS * len(numbers)
        if gain < odds / 2:  # half will do, as the other hyperparameters are not yet refitted
            return fit
        target = fit.score + odds
        rotated = self.resume(fit, model, start, choice, limits, target)
        return rotated if rotated.score > target else fit


class _Profile(NamedTuple):
    """A profile log likelihood, with the α and the solver behind it; None if that failed."""

    evidence: float
    alpha: Array
    solver: Solver | None


def _profile(model: ProcessModel, x: Array, choice: SolverChoice) -> _Profile:
    """Return the profile likelihood: the evidence at the best multiple of the covariance."""
    sites = model.sites(x)
    try:
        solver = model.solver(x, choice.for_learning())
        value, alpha = solver.evidence(x, sites)[:2]
    except ValueError:  # a singular matrix, or a term that the solver asked for cannot take
        return _Profile(-np.inf, np.zeros(len(model.X)), None)
    ratio = max(np.vdot(alpha, sites.values) / alpha.size, _LEAST_NOISE**2)
    if model.is_exact and not model.outputs.y_err.any():
        value += alpha.size / 2 * (ratio - 1 - np.log(ratio))
    return _Profile(value, alpha[:, 0], solver)
