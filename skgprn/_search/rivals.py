"""The default model: rival sums of the nested kernel's terms, on y and on a warp of it.

A *scale* is y itself or one warp of it, and each has its own `TermSearch`.

Rivals are weighed by stacking (Yao, Vehtari, Simpson and Gelman 2018). The weights w maximise

    Σᵢ log Σₖ wₖ pₖ(yᵢ | all other rows) + Σₖ cₖ log wₖ,

where the prior counts c follow the evidence. Weights from the evidence alone would go wholly to one
rival, though each is wrong about the data in its own way.

The evidence of a series mostly measures one-step predictions, and says little about long forecasts.
So however long it is, a trend, a random walk and a level that stops rising all stay rivals.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.optimise import Limits
from skgprn._inference.sites import fit_with_sites, left_out_densities
from skgprn._model.process import ProcessModel
from skgprn._search.effort import SLACK
from skgprn._search.optimum import (
    Fit,
    explore_noise,
    has_enough_rows,
    on_all_rows,
    should_retry_smoothness,
    stages,
)
from skgprn._search.priors import (
    FEATURE_ODDS,
    LEAST_WEIGHT,
    PLAIN_ROWS,
    RIVAL_ROWS,
    RIVAL_SHARE,
    RIVAL_TEMPERATURE,
    RIVAL_WINDOW,
    TRIAL_WINDOW,
)
from skgprn._search.terms import WANDERING, TermSearch, parts_of
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._bound import BoundKernel
from skgprn.warps import Asinh

# The roles of the terms in which the rivals of a series differ.
_SMOOTH_LEVEL, _ROUGH_LEVEL = ["long", "scales", "quick", "trend"], ["walk", "quick"]
_STACKING_STEPS = 60  # of EM, which is slow where two rivals predict alike


class WeightedFit(NamedTuple):
    """A model on all the rows, its optimum, perhaps on fewer, and its weight."""

    model: ProcessModel
    fit: Fit
    weight: float


@dataclass(eq=False)
class _Rival:
    """One candidate model. `count` is its prior count c in the stacking weights."""

    search: TermSearch
    fit: Fit
    count: float = 1.0

    @property
    def score(self) -> float:
        """The log posterior of the model: its evidence, less the prior odds against it."""
        has_tail = type(self.fit.model.likelihood) is not type(self.search.whole.likelihood)
        return self.fit.score - FEATURE_ODDS * (int(self.is_unusual) + has_tail)

    @property
    def is_unusual(self) -> bool:
        """Whether the warp has prior odds against it.

        That is a learned logarithm which turns linear within the data, or whose output has values
        of zero or less.
        """
        outputs = self.search.whole.outputs
        if not isinstance(warp := outputs.warps.get(0), Asinh) or warp.centre is not None:
            return False
        return warp._low <= 0 or (warp.linear_above or np.inf) < outputs.y.max()

    def holds(self, *roles: str) -> bool:
        """Say whether the kernel has a term in any of these roles."""
        return self.search.holds(self.fit.model, *roles)

    @property
    def densities(self) -> Array:
        """The log densities of the rows, each left out."""
        x = self.search.table.extended(self.fit.x)
        return left_out_densities(self.fit.model, x, self.fit.solver)


def stack(densities: list[Array], counts: Any) -> Array:
    """Return the stacking weights by EM, from each rival's log densities and prior count."""
    top = np.max(densities, axis=0)
    ratios, weights = np.exp(densities - top), np.full(len(densities), 1 / len(densities))
    for _ in range(_STACKING_STEPS):
        weights = weights * (ratios @ (1 / (weights @ ratios))) + counts
        weights /= weights.sum()
    return weights


def _weights(rivals: list[_Rival]) -> Array:
    if len(rivals) == 1:
        return np.ones(1)
    return stack([rival.densities for rival in rivals], [rival.count for rival in rivals])


def _starts(search: TermSearch, n_rows: int) -> list[list[str]]:
    """Return the roles of the terms that each rival starts with, on this many of the rows."""
    layout, tabular = search.layout, ["smooth", "rough", "linear"]
    if layout.time is None:
        return [[*tabular, "steady", "weekdays", "levels"]]
    rest = ["steady", "drifting", "weekdays", "levels"]
    series = [_SMOOTH_LEVEL, ["walk", "trend"]]
    if not layout.dates:
        return [roles + rest for roles in [tabular, *series]]
    if n_rows < len(layout.X):  # `_with_other_level` adds the random walk later, on all the rows
        return [_SMOOTH_LEVEL + tabular + rest]
    return [roles + tabular + rest for roles in series]


def _first_fits(
    searches: list[TermSearch], rows: Array, choice: SolverChoice, limits: Limits
) -> list[_Rival]:
    """Fit each scale from its first start, then choose the noise of those that are close."""
    rivals: list[_Rival] = []
    for search in searches:
        if len(rivals) > 1 and rivals[1].score < rivals[0].score:
            break  # the second warp refines the logarithm, which has lost to plain y
        parts = search.of_roles(*_starts(search, len(rows))[0])
        model = search.with_parts(search.whole.on_rows(rows), parts)
        if rivals:  # reuse the first optimum: only the priors' centres differ, by the unit of y
            x = rivals[0].fit.x - searches[0].table.centre + search.table.centre
            fit = search.resume(rivals[0].fit, model, x, choice, limits)
        else:
            x = search.start(model, search.table.start, choice)
            fit = fit_with_sites(model, x, choice, limits)
        rivals.append(_Rival(search, search.from_least_squares(fit, choice, limits)))
    least = max(rival.score for rival in rivals) - RIVAL_WINDOW
    return [
        replace(r, fit=explore_noise(r.fit, r.search.tail, choice, limits))
        if r.score > least or r.fit.model.series_noise is not None
        else r
        for r in rivals
    ]


def _first_rivals(
    firsts: list[_Rival], choice: SolverChoice, limits: Limits, averaged: bool, brief: bool
) -> list[_Rival]:
    """Return the rivals on the first subset, from the scales whose first fits are near the best."""
    leader, rivals = max(firsts, key=lambda rival: rival.score), []
    window = TRIAL_WINDOW
    if leader.search.layout.time is not None:
        window = RIVAL_WINDOW if len(leader.fit.model.X) == len(leader.search.whole.X) else 0.0
    for first in firsts if averaged else [leader]:
        if brief:
            rivals.append(replace(first, fit=first.search.prune(first.fit, choice)))
        elif first.score >= leader.score - (0.0 if first.is_unusual else window):
            rivals += _on_one_scale(first, first is leader, choice, limits)
    # Only the leading scale got further terms; drop another that they left far behind.
    least = max(rival.score for rival in rivals) - (2 * RIVAL_WINDOW if averaged else 0.0)
    return [rival for rival in rivals if rival.score >= least]


def _on_one_scale(first: _Rival, leads: bool, choice: SolverChoice, limits: Limits) -> list[_Rival]:
    """Fit one scale from its other starts, and return the rivals that are not far behind.

    Only the scale that `leads` has its columns screened and the forms of its terms chosen.
    """
    search, fits = first.search, [first.fit]
    roles, *others = _starts(search, len(first.fit.model.X))
    if leads and search.screen():
        others.append([r for r in roles if r not in ("smooth", "rough", "linear")] + ["screened"])
    for roles in others:
        model = search.with_parts(first.fit.model, search.of_roles(*roles))
        target = max(fit.score for fit in fits) - RIVAL_WINDOW
        x = search.start(model, first.fit.x, choice)
        fits.append(fit_with_sites(model, x, choice, limits, None, target))
    best, rivals = max(fit.score for fit in fits), []
    for fit in (fit for fit in fits if fit.score > best - RIVAL_WINDOW):
        if search.holds(fit.model, "screened") and fit.score < best - TRIAL_WINDOW:
            continue
        choose = leads and (fit is first.fit or fit.score == best)
        forms = search.choose_terms(fit, choice, limits) if choose else [search.prune(fit, choice)]
        rivals += [_Rival(search, form) for form in forms]
    return _with_counts(rivals)


def _with_counts(rivals: list[_Rival]) -> list[_Rival]:
    """Give the rivals of one scale their prior counts, and drop those that are far behind.

    All rivals with a moving level get the count of the best of them, as the evidence says little
    about which will forecast better.
    """
    wanders = np.array([rival.holds(*WANDERING) for rival in rivals])
    scores = np.array([rival.fit.score for rival in rivals])
    shared = np.where(wanders, scores.max(where=wanders, initial=-np.inf), scores)
    odds = np.exp((shared - scores.max()) / RIVAL_TEMPERATURE)
    odds *= scores > scores.max() - RIVAL_WINDOW
    return [
        replace(r, count=RIVAL_ROWS * o)
        for r, o in zip(rivals, odds, strict=True)
        if o > LEAST_WEIGHT
    ]


def _with_level(
    rival: _Rival, level: list[BoundKernel], choice: SolverChoice, limits: Limits
) -> _Rival:
    """Refit a rival with the terms `level` in place of its trend and its moving level."""
    search, fit = rival.search, rival.fit
    x, parts = search.table.extended(fit.x), parts_of(fit.model)
    for part in level:
        if not np.isin(part.positions, fit.model.positions).all():
            x[part.positions] = search.table.start[part.positions]
    others = [part for part in parts if search.role(part) not in (*WANDERING, "trend")]
    model, target = search.with_parts(fit.model, level + others), fit.score - RIVAL_WINDOW
    other = replace(search.resume(fit, model, x, choice, limits, target), converged=fit.converged)
    return _Rival(search, other if other.score < target else search.prune(other, choice))


def _levelling_off(rival: _Rival, choice: SolverChoice, limits: Limits) -> list[_Rival]:
    """Return a new rival like this one but without its trend, unless that is far behind.

    A series is as likely to level off as to keep its trend. Two rivals keep it (a smooth level, and
    a random walk with drift), so the new one gets twice the prior count.
    """
    if rival.holds("walk") or not rival.holds("trend"):
        return []
    search = rival.search
    scales = [
        part for part in parts_of(rival.fit.model) if search.role(part) in ("scales", "quick")
    ]
    level = _with_level(rival, search.of_roles("long") + scales, choice, limits)
    is_close = level.score > rival.score - RIVAL_WINDOW
    return [replace(level, count=2 * rival.count)] if is_close else []


def _with_other_level(rival: _Rival, choice: SolverChoice, limits: Limits) -> list[_Rival]:
    """Return a long series' model and, unless it is far behind, one with the other kind of level.

    The random walk has no trend, so it gets twice the prior count, as in `_levelling_off`.
    """
    roles = _SMOOTH_LEVEL if rival.holds("walk") else _ROUGH_LEVEL
    both = rival, _with_level(rival, rival.search.of_roles(*roles), choice, limits)
    least, count = max(r.score for r in both) - RIVAL_WINDOW, RIVAL_SHARE * len(rival.fit.model.X)
    return [
        replace(r, count=2 * count if r.holds("walk") else count) for r in both if r.score > least
    ]


def fit_rivals(
    searches: list[TermSearch], choice: SolverChoice, limits: Limits, averaged: bool, brief: bool
) -> list[WeightedFit]:
    """Return the rivals by decreasing weight; unless `averaged`, just the best.

    `searches` has the one for y as it is, perhaps followed by those for its warps. Some model of
    plain y always keeps about one row's weight, if only as it was fitted on the first subset.
    A `brief` search keeps to its first start, and only drops terms from it.
    """
    plain, limits = searches[0], replace(limits, tol=SLACK * limits.tol)
    n_rows, rivals = len(plain.whole.X), list[_Rival]()
    choice.check([[part.terms[0] for part in plain.of_roles(*_starts(plain, n_rows)[-1])]], n_rows)
    dated = bool(plain.layout.dates)
    for rows, solvers, stage_limits in stages(plain.whole, choice, limits, dated):
        if not rivals:
            firsts = _first_fits(searches, rows, solvers, stage_limits)
            rivals = _first_rivals(firsts, solvers, stage_limits, averaged, brief)
            continue
        best = max(rivals, key=lambda rival: rival.score)  # only this one goes on to more rows
        rivals = [
            _Rival(best.search, best.search.on_more_rows(best.fit, rows, solvers, stage_limits))
        ]
        if averaged and len(rows) == n_rows and rivals[0].holds(*WANDERING):
            rivals = _with_other_level(rivals[0], solvers, stage_limits)
        for rival in rivals:
            if should_retry_smoothness(rival.fit, n_rows):
                rival.fit = rival.search.choose_forms(rival.fit, solvers, stage_limits)[0]
        if has_enough_rows(rivals[0].fit):
            break
    if averaged and not any(rival.holds("walk") and not rival.holds("trend") for rival in rivals):
        rivals += [new for rival in rivals for new in _levelling_off(rival, solvers, stage_limits)]
    kept = {r: w for r, w in zip(rivals, _weights(rivals), strict=True) if w > LEAST_WEIGHT}
    if averaged and all(rival.search is not plain for rival in kept):
        kept[firsts[0]] = 1 / max(n_rows, PLAIN_ROWS)
    found: list[WeightedFit] = []
    for rival in sorted(kept, key=lambda rival: -kept[rival]):
        tail = None if found else rival.search.tail  # only the most probable is searched for codes
        model, fit = on_all_rows(rival.fit, rival.search.whole, choice, tail)
        found.append(WeightedFit(model, fit, kept[rival] / sum(kept.values())))
    return found
