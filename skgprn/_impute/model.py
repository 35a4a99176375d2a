"""The fitted model, a weighted average of candidates, and its answers for a chunk of rows.

Each answer takes rows in the user's units, turns them into latent rows with recording errors as
gaps, appends their context, and asks the candidates. Fills are then made valid: within bounds, on
their column's step, and true to exact relations.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

from skgprn._arrays import Array
from skgprn._impute.candidate import Candidate, mix
from skgprn._impute.conditioning import Mixture, row_chunks
from skgprn._impute.effects import Effect
from skgprn._impute.labels import Label, Labels
from skgprn._impute.marginals import Marginal, Scaling
from skgprn._impute.outliers import Cutoffs, outside
from skgprn._impute.piles import Piles
from skgprn._impute.relations import feasible, in_order
from skgprn._impute.series import Series
from skgprn._inputs.support import Support


@dataclass(frozen=True)
class Model:
    """All that `fit` learns. `X` has all columns, in the user's units, with labels as positions."""

    n_rows: int
    scaling: Scaling
    candidates: tuple[Candidate, ...]
    bounds: Array  # (2, d): draws are truncated to these
    limits: Array  # (2, d), as narrow or narrower: fills and draws are clipped to these
    steps: Array  # (d,): fills and draws are multiples of these, where they are not 0
    labels: Labels
    gaussian: Mixture  # the one Gaussian, which tests the cells beyond the cutoffs
    cutoffs: Cutoffs
    relations: Array  # as `find_relations` gives them
    marginals: dict[int, Marginal]  # of the latent columns that are not Gaussian, but for piles
    supports: dict[int, Support] = field(default_factory=dict)  # by position in the table
    effects: tuple[Effect, ...] = ()
    series: Series | None = None

    @property
    def weights(self) -> Array:
        return np.array([candidate.weight for candidate in self.candidates])

    @property
    def piles(self) -> dict[int, Piles]:
        """The piles of the first candidate, which also serve the candidates that have none."""
        return self.candidates[0].piles

    @property
    def sources(self) -> Array:
        """The column of the table behind each latent column, but for the context."""
        contrasts = [np.full(label.contrasts.shape[1], label.column) for label in self.labels]
        return np.concatenate([self.scaling.varying, *contrasts])

    @property
    def n_numbers(self) -> int:
        """The number of latent columns that are numbers. They come first."""
        return len(self.scaling.varying)

    @property
    def n_context(self) -> int:
        """The number of latent columns that are context. They come last."""
        return self.candidates[0].mixture.means.shape[1] - self.gaussian.means.shape[1]

    def chunks(self, n_rows: int) -> list[slice]:
        """Return slices of rows whose working arrays fit in the cache."""
        cells_per_row = max(candidate.mixture.means.size for candidate in self.candidates)
        return row_chunks((n_rows, cells_per_row))

    def encode(self, X: Array) -> Array:
        """Return the latent rows without context, and with recording errors as gaps."""
        rows = latent_rows(self.scaling, self.labels, X)
        rows[self.errors(rows, X)] = np.nan
        return rows

    def context(self, X: Array, rng: np.random.Generator | None = None) -> Array:
        """Return the columns that the effects and the series add: means, or with `rng` a draw."""
        parts = [np.empty((len(X), 0)), *(effect.context(X, rng) for effect in self.effects)]
        if self.series:
            parts.append(self.series.context(X, self.encode(X), rng))
        return np.hstack(parts)

    def fill(self, X: Array, context: Array) -> Array:
        """Return `X` with the conditional means, and the most probable labels, in its gaps."""
        rows = self._with_context(X, context)
        filled = self._moments(rows, False)[0]
        for label in self.labels:
            gaps = np.isnan(rows[:, label.start])
            likeliest = self._probabilities(rows[gaps], label).argmax(axis=1)
            filled[gaps, label.block] = label.contrasts[likeliest]
        for column in in_order(self.relations):
            gaps = np.isnan(rows[:, column])
            values = filled[gaps, column].clip(*self.scaling.rescale(self.limits)[:, column])
            values = values.clip(*self.interval(rows[gaps], column))
            filled[gaps, column] = rows[gaps, column] = self.round(values, column)
        return self.complete(self.with_effect_labels(X, lambda p: p.argmax(axis=1)), filled)

    def with_effect_labels(self, X: Array, pick: Callable[[Array], Array]) -> Array:
        """Return `X` with the missing labels of random effects, picked by their probabilities."""
        X = X.copy() if self.effects else X
        for effect in self.effects:
            gaps = np.flatnonzero(np.isnan(X[:, effect.column]))
            for part in row_chunks((len(gaps), len(effect.commonest))):
                chances = self._effect_probabilities(X[gaps[part]], effect)
                X[gaps[part], effect.column] = effect.commonest[pick(chances)]
        return X

    def moments(self, X: Array, context: Array) -> Array:
        """Return (2, n, latent numbers): means and variances. An exact relation leaves none."""
        rows = self._with_context(X, context)
        means, variances = self._moments(rows, True)
        for relation in self.relations:
            columns = np.flatnonzero(relation[:-1])
            variances[np.ix_(np.isnan(rows[:, columns]).sum(axis=1) == 1, columns)] = 0
        return np.array([means, variances])[:, :, : self.n_numbers]

    def probabilities(self, X: Array, context: Array, column: int, n_labels: int) -> Array:
        """Return (n, L) for a column of labels; one that was observed has probability 1."""
        gaps = ~(X[:, column] >= 0)
        result = (np.fmax(X[:, [column]], 0) == np.arange(n_labels)).astype(float)
        for label in self.labels:
            if label.column == column:
                result[gaps] = self._probabilities(self._with_context(X, context)[gaps], label)
        for effect in self.effects:
            if effect.column == column:
                result[gaps] = 0
                result[np.ix_(gaps, effect.commonest)] = self._effect_probabilities(X[gaps], effect)
        return result

    def log_density(self, X: Array) -> Array:
        """Return the log density of each row's observed cells, in the user's units."""
        rows = latent_rows(self.scaling, self.labels, X)
        log_scales = np.log(self.scaling.scale[self.scaling.varying])
        total = -(~np.isnan(rows[:, : len(log_scales)]) @ log_scales)
        # An error has the density of a Cauchy tail, 1 / (pi x²).
        errors = self.errors(rows, X)
        np.subtract.at(total, errors[0], np.log(np.pi * rows[errors] ** 2))
        rows[errors] = np.nan
        rows = np.hstack([rows, np.full((len(rows), self.n_context), np.nan)])
        each = [c.log_density(rows, self.labels) + np.log(c.weight) for c in self.candidates]
        return total + logsumexp(each, axis=0)

    def interval(self, rows: Array, column: int) -> Array:
        """Return (2, n): the values that a gap of one latent column may take."""
        # Through a relation, it must not force another gap below 0 in a column that never was.
        others = self.bounds.copy()
        others[0] = np.where(self.scaling.minimum >= 0, others[0].clip(0, others[1]), others[0])
        own = self.scaling.rescale(self.bounds)[:, column]
        return feasible(self.relations, rows, column, own, self.scaling.rescale(others))

    def round(self, values: Array, column: int, to_support: bool = False) -> Array:
        """Round the values of one latent column to its step; a draw also to its support."""
        position = self.scaling.varying[column]
        support = self.supports.get(position) if to_support else None
        if not (support := support or Support(self.steps[position])):
            return values
        centre, scale = self.scaling.centre[position], self.scaling.scale[position]
        return (support.nearest(values * scale + centre) - centre) / scale

    def complete(self, X: Array, rows: Array) -> Array:
        """Return `X` with valid values from the latent `rows` in its gaps."""
        fills = self.scaling.restore(rows)
        if self.steps.any():
            stepped, steps = self.steps > 0, self.steps[self.steps > 0]
            fills[:, stepped] = np.round(fills[:, stepped] / steps) * steps + 0.0  # no -0
        clipped = np.minimum(np.maximum(fills, self.limits[0]), self.limits[1])
        # An exact relation holds beyond the values seen, unless it leads to an outlier.
        for column in in_order(self.relations):
            near = ~outside(rows[:, column], self.cutoffs.limits[:, column])
            position = self.scaling.varying[column]
            clipped[near, position] = fills[near, position].clip(*self.bounds[:, position])
        for label in self.labels:
            clipped[:, label.column] = label.decode(rows)
        return np.where(np.isnan(X), clipped, X)

    def errors(self, rows: Array, X: Array) -> tuple[Array, Array]:
        """Return the row and the latent column of each recording error."""
        return self.cutoffs.errors(self.gaussian, rows, X, self.scaling.varying)

    def _effect_probabilities(self, X: Array, effect: Effect) -> Array:
        """Return the probabilities of a missing label, from each row less its other effects."""
        shifts = (np.nan_to_num(other.context(X) * other.scale) for other in self.effects)
        return effect.probabilities(self.encode(X) - sum(shifts))

    def _with_context(self, X: Array, context: Array) -> Array:
        """Return the whole latent rows."""
        return np.hstack([self.encode(X), context]) if context.size else self.encode(X)

    def _moments(self, rows: Array, with_variances: bool) -> tuple[Array, Array]:
        """Return the conditional means and, if asked for, variances, over all candidates."""
        each = [candidate.moments(rows, with_variances) for candidate in self.candidates]
        means, variances = zip(*each, strict=True)
        return mix(self.weights[:, None], means, variances, with_variances)

    def _probabilities(self, rows: Array, label: Label) -> Array:
        return np.sum([c.weight * c.probabilities(rows, label) for c in self.candidates], axis=0)


def latent_rows(scaling: Scaling, labels: Labels, X: Array) -> Array:
    """Return the standardised numbers that vary, and then the contrasts of each label."""
    rows = scaling.standardise(X)
    return np.hstack([rows, *(label.encode(X) for label in labels)]) if labels else rows
