"""Propose terms that list particular times: shifts of the level, and special days."""

from typing import Any, NamedTuple

import numpy as np

from skgprn._inputs.columns import as_dates
from skgprn._search.effort import NEGLIGIBLE
from skgprn._search.layout import Layout, days
from skgprn._search.optimum import Fit
from skgprn._search.outliers import MAD, left_out_scores
from skgprn._search.priors import SHIFT_ODDS, TERM_ODDS
from skgprn._search.shifts import largest_shift
from skgprn._search.special_days import special_days
from skgprn.kernels import Calendar, Kernel, Shifts
from skgprn.kernels._calendar import DAY


class Proposal(NamedTuple):
    """A term, the standardised size of its effects, and the prior odds against it."""

    kernel: Kernel
    size: float
    odds: float


def more_days(fit: Fit, layout: Layout, old: Any) -> Proposal | None:
    """Propose a term of special days, if the residuals show any that are new.

    It replaces `old`, the fit's present term of special days if it has one, and keeps its days.
    """
    if not layout.dates or not DAY / 2 < layout.scales(layout.dates[0])[1] <= DAY:
        return None
    known = old.kernel.days if old else []
    scores, deviations = left_out_scores(fit.model, fit.x, fit.solver)
    unit = MAD * np.median(np.abs(scores)) + NEGLIGIBLE
    found = special_days(layout.schema.wall_times(fit.model.X, layout.dates[0]), scores / unit)
    if not (new := [day for day in found if day not in known]):
        return None
    size = np.std([*found.values()], mean=0) * unit * np.median(deviations)
    kernel = Calendar([*known, *new], columns=layout.names(layout.dates))
    return Proposal(kernel, size, TERM_ODDS * len(new))


def more_shifts(fit: Fit, layout: Layout, old: Any, axis: int) -> Proposal | None:
    """Propose a term with one more shift of the level along the column `axis`, if one shows.

    It replaces `old`, the fit's present term of shifts if it has one, and keeps its shifts.
    """
    times, values = fit.model.X[:, axis], fit.model.measurements(fit.x).values
    if old:  # subtract what the known shifts explain
        ramps = old.terms[0].factors[0].parts(fit.model.X)[0]
        values = values - ramps @ np.linalg.lstsq(ramps, values)[0]
    if layout.groups or not (found := largest_shift(times, values)):
        return None

    bounds = np.array([*found[:2], times.max()])
    start, end, last = (as_dates(bounds) if layout.dates else bounds).tolist()
    spans = [*(old.kernel.spans if old else []), (start, end)]
    every = np.ptp(times) / len(spans)
    kernel = Shifts(
        spans, after=last, columns=layout.names([axis]),
        every=days(every).item() if layout.dates else float(every),
    )  # fmt: skip
    return Proposal(kernel, found[2], SHIFT_ODDS)
