"""The rows that a regressor has seen, and its predictors once rows have been added.

Added rows are scored for surprise, and stored. The posterior takes them in when it is next asked
for, as a function of the rows alone, so that it does not depend on when that is.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy.special import ndtri

from skgprn._arrays import Array
from skgprn._inputs.data import Data, stacked
from skgprn._predictive.base import Predictor
from skgprn._search.priors import CONTRADICTION, USUAL_SURPRISE
from skgprn._solvers.selection import SolverChoice
from skgprn._streams.resume import appended, updated
from skgprn._threads import single_threaded_blas

# Each predictor, with the positions of the outputs that it predicts.
Groups: TypeAlias = list[tuple[list[int], Predictor]]

_QUARTILES = np.array([0.25, 0.75])
_LONG = 400  # rows from which solving them all again is slower than an update
_FEW = 256  # rows to predict, up to which an update is the quicker way to the same answer
_LEAST_RECENT = 32  # recent rows that may always wait, as their update is as quick as one row's


def surprise_at(groups: Groups, data: Data, total: float = 0.0) -> float:
    """Continue Page's CUSUM of the rows' surprise; return infinity once they contradict the fit.

    A value's surprise is how far its log density lies below the peak of a Gaussian with the
    predicted quartiles.
    """
    excess = np.zeros(len(data.X))
    with single_threaded_blas(), np.errstate(all="ignore"):
        for outputs, predictor in groups:
            own = data.of_columns(outputs)
            quartiles = predictor.quantiles(own.X, _QUARTILES, True)
            spread = np.ptp(quartiles, axis=0) / np.ptp(ndtri(_QUARTILES))
            peaks = np.where(own.measured & (spread > 0), -np.log(spread * np.sqrt(2 * np.pi)), 0.0)
            excess += peaks.sum(axis=1) - predictor.log_density(own.X, own.y, None, own.censored)
    excess -= USUAL_SURPRISE * (~np.isnan(data.y)).sum(axis=1)
    sums = np.append(0.0, total + np.nan_to_num(excess, nan=CONTRADICTION).clip(-1e3, 1e3).cumsum())
    sums -= np.minimum.accumulate(sums)
    return np.inf if sums.max() > CONTRADICTION else float(sums[-1])


@dataclass(frozen=True, eq=False)
class Past:
    """The rows that the posterior has taken in, as batches.

    `learned` was fitted to the first batch, under `settings`. `rows`, if it is kept, has that
    batch's number of rows, and for each output the positions of those it was fitted to. A model
    that was sampled, or stored by version 0.1.0, has no batches and takes no more.
    """

    learned: Groups
    rows: tuple[int, list[Array]] | None
    batches: tuple[Data, ...]
    settings: str = ""
    choice: SolverChoice = SolverChoice()

    @cached_property
    def n_rows(self) -> int:
        return sum(len(batch.X) for batch in self.batches)

    @cached_property
    def groups(self) -> Groups:
        """The predictors on all the batches."""
        if len(self.batches) <= 1:
            return self.learned
        added = stacked(self.batches[1:])
        with single_threaded_blas():
            return [
                (j, appended(predictor, added.of_columns(j), self.choice))
                for j, predictor in self.learned
            ]


@dataclass(frozen=True, eq=False)
class Stream:
    """All the rows seen: the `past`, and the `recent` rows that it has not yet taken in.

    The recent rows join a past of n rows once they number about √n / 4.
    """

    past: Past
    recent: Data | None = None
    surprise: float = 0.0  # the running sum of `surprise_at`

    def _whole(self) -> Past:
        """Return the past with the recent rows as its last batch."""
        batches = self.past.batches
        return replace(self.past, batches=(*batches, self.recent)) if self.recent else self.past

    def plus(self, data: Data) -> "Stream":
        """Return the stream with these rows added, and their surprise counted."""
        surprise = surprise_at(self.groups_for(len(data.X)), data, self.surprise)
        stream = Stream(self.past, stacked([self.recent, data]) if self.recent else data, surprise)
        assert stream.recent
        full = len(stream.recent.X) > np.clip(np.sqrt(self.past.n_rows) / 4, _LEAST_RECENT, _FEW)
        return Stream(stream._whole(), None, surprise) if full else stream

    @property
    def n_rows(self) -> int:
        return self.past.n_rows + (len(self.recent.X) if self.recent else 0)

    @property
    def data(self) -> Data:
        return stacked(self._whole().batches)

    @property
    def is_outgrown(self) -> bool:
        """Whether the rows have doubled since the fit, or the new ones contradict it."""
        return self.n_rows >= 2 * len(self.past.batches[0].X) or self.surprise == np.inf

    @cached_property
    def groups(self) -> Groups:
        """The predictors on all the rows."""
        return self._whole().groups

    def groups_for(self, n_rows: int) -> Groups:
        """Return the quickest predictors for this many test rows; they may lack training rows."""
        return self._updates if n_rows <= _FEW and self.past.n_rows >= _LONG else self.groups

    @cached_property
    def _updates(self) -> Groups:
        """The past's predictors updated by the recent rows, without solving all rows again."""
        # The neighbour solver's joint covariance is too inexact to be the prior of an update.
        parts = [
            part for _, predictor in self.past.learned for part in predictor.processes(noise=True)
        ]
        if not self.recent or any(part.solver.name == "neighbors" for part in parts):
            return self.groups
        with single_threaded_blas():
            return [
                (j, updated(predictor, self.recent.of_columns(j)))
                for j, predictor in self.past.groups
            ]

    def positions(self) -> tuple[int, list[Array]] | None:
        """Return `Past.rows` for all the rows."""
        if not (self.past.rows and self.past.batches):
            return self.past.rows
        (first, learned), seen = self.past.rows, ~np.isnan(self.data.y)
        added = (first + np.flatnonzero(column[first:]) for column in seen.T)
        return self.n_rows, [*map(np.append, learned, added)]
