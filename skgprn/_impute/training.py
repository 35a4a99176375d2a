"""Check the imputer's parameters, and fit the model that they ask for.

One Gaussian comes first, fitted to the bulk of each column. It tests the cells beyond, and points
to exact relations. By default, and without context, it is also the only candidate.
"""

from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from skgprn._impute.bounds import MAX_READ_ROWS, narrow_bounds, read_supports
from skgprn._impute.candidate import Candidate
from skgprn._impute.conditioning import Mixture, row_chunks
from skgprn._impute.effects import Effect
from skgprn._impute.em import EM, Fit, fit_gaussian, fit_mixture, subsample
from skgprn._impute.labels import MAX_CALIBRATION_ROWS, Label
from skgprn._impute.layout import Layout, marks_with_nan
from skgprn._impute.marginals import Marginal, NormalScores, Scaling, is_skewed, to_latent
from skgprn._impute.model import Model, latent_rows
from skgprn._impute.outliers import Cutoffs, outside, real_piles
from skgprn._impute.piles import Piles, at
from skgprn._impute.relations import find_relations
from skgprn._impute.series import Series
from skgprn._impute.stacking import stack_mixtures
from skgprn._impute.summary import QUANTILE_LEVELS, Summary
from skgprn._inputs.settings import AUTO, FLAG, JOBS, NOT_NEGATIVE, Rule, integer, one_of
from skgprn._inputs.support import Support
from skgprn._runtime import Array

MAX_COLUMNS = 5_000  # a covariance matrix then takes 200 MB, and EM holds a dozen
# Contrasts may widen a table to this many cells, a gigabyte; beyond it, EM sees a sample of rows.
_MAX_LATENT_CELLS = 2**27
# A column with more labels is a random effect. So is one with over a dozen that have few rows each,
# whose contrasts would be shrunk like idle columns.
_MAX_CONTRASTED_LABELS = 20
_FEW_LABELS = 12
_FEW_ROWS_PER_LABEL = 10
_FARTHEST = 1e5  # deviations; the squares of further values would drown all others in rounding
_MAX_ORDERED_LABELS = 200  # an ordered column has few contrasts, but a row weighs every label

RULES = {
    "n_components": AUTO | integer(1),
    "marginals": one_of("gaussian", "empirical"),
    "shrinkage": AUTO | NOT_NEGATIVE,
    "missing_values": Rule(
        "a number, NaN, None or pandas.NA",
        lambda value: marks_with_nan(value) or isinstance(value, Real),
    ),
    "categorical_features": one_of("from_dtype")
    | Rule("a list of names or positions, or a mask", lambda value: np.ndim(value) == 1),
    "max_iter": integer(1),
    "tol": NOT_NEGATIVE,
    "n_jobs": JOBS,
} | dict.fromkeys(["add_indicator", "keep_empty_features", "sample_posterior", "copy"], FLAG)


class Settings(NamedTuple):
    """The imputer's parameters. None stands for `"auto"`."""

    n_components: int | None
    empirical: bool
    shrinkage: float | None
    bounds: Array  # (2, d)
    automatic_floor: Array  # (d,), where a column's distribution decides
    time: int | None
    groups: list[int]
    em: EM

    @property
    def is_linear(self) -> bool:
        return self.n_components == 1 and not self.empirical


def fit_model(
    X: Array, layout: Layout, steps: Array, settings: Settings, rng: np.random.Generator
) -> tuple[Model, Fit, Fit]:
    """Return the model, its one Gaussian, and the fit whose progress to report."""
    summary, supports = _read_numbers(X, layout, settings.bounds)
    scaling = Scaling.fit(summary, list(layout.labels))
    numbers = scaling.varying
    labels, many_valued = _fit_labels(X, layout, len(numbers))
    width = labels[-1].block.stop if labels else len(numbers)
    n_contexts = len(many_valued) + (settings.time is not None)
    _check_size(len(X), max(width * (1 + n_contexts), X.shape[1]), settings.n_components or 1)

    has_outliers = summary.has_outliers[numbers].any()
    bulk = scaling.rescale(summary.bulk) if has_outliers else None
    rows = _training_rows(X, scaling, labels, bulk)
    plain = last = fit_gaussian(rows, settings.shrinkage, settings.em)
    gaussian = Mixture.from_covariances(*plain.moments)
    cutoffs = Cutoffs.clean(len(numbers))
    if has_outliers:
        cutoffs = _fit_cutoffs(X, summary.bulk, scaling, labels, gaussian)
    whole, automatic = steps == 1, settings.automatic_floor
    bounds, floored = narrow_bounds(settings.bounds, summary, supports, automatic, whole)
    piles, marginals = _find_piles(supports, scaling, rows)
    model = Model(
        n_rows=len(X),
        scaling=scaling,
        candidates=(Candidate(1.0, gaussian, None),),
        bounds=bounds,
        limits=_limits(bounds, summary, numbers, cutoffs, settings),
        steps=steps,
        labels=labels,
        gaussian=gaussian,
        cutoffs=cutoffs,
        relations=find_relations(rows[:, : len(numbers)], gaussian, plain.prior.n_rows),
        marginals=_fit_marginals(summary, scaling, floored, whole) | marginals,
        supports=supports,
    )

    if width and n_contexts:
        model, rows = _fit_context(model, X, many_valued, settings)
        last = fit_gaussian(rows, settings.shrinkage, settings.em)
        gaussian = Mixture.from_covariances(*last.moments)
    elif has_outliers and not settings.is_linear:
        # A sound outlier would decide a line, which reaches it anyway; a curve must learn it.
        rows = _training_rows(X, scaling, labels, cutoffs.limits)
    candidates, shrinkage = [Candidate(1.0, gaussian, None)], last.prior.n_rows
    if not settings.is_linear:
        settings = settings._replace(em=replace(settings.em, piled=tuple(piles)))
        candidates, last = _fit_candidates(model, rows, last, settings, rng)
    rows = subsample(rows, MAX_CALIBRATION_ROWS)
    for index, candidate in enumerate(candidates):
        # Stacked mixtures fit these rows too closely to be calibrated on them.
        if settings.n_components or len(candidate.mixture.weights) == 1:
            candidate = candidate.with_piles(piles, rows, shrinkage)
            candidates[index] = candidate.calibrated(rows, labels, scaling.n_observed)
    return replace(model, candidates=tuple(candidates)), plain, last


@np.errstate(over="ignore", invalid="ignore")  # a gap of TINY is tried as a step
def _read_numbers(X: Array, layout: Layout, bounds: Array) -> tuple[Summary, dict[int, Support]]:
    """Return each column's bulk, with any real pile beyond it, and the supports."""
    summary = Summary.of(X)
    measured = np.array([kind in ("number", "duration") for kind in layout.kinds])
    measured[list(layout.labels)] = False
    if len(far := np.flatnonzero(measured & summary.has_outliers)):
        summary = Summary.of(X, real_piles(subsample(X, MAX_READ_ROWS), summary.bulk, far, bounds))
    tied = (summary.scale > 0) & (summary.n_distinct < summary.n_observed)
    return summary, read_supports(X, summary.bulk, np.flatnonzero(measured & tied))


def _check_size(n_rows: int, n_columns: int, n_components: int) -> None:
    """Refuse a model whose covariances would not fit in memory, or that has too few rows."""
    limit = int(MAX_COLUMNS / np.sqrt(n_components))
    if n_columns > limit:
        raise ValueError(
            f"X has {n_columns} columns, counting those that labels and time add, but the limit is "
            f"{limit} with {n_components} component(s), as each has a full covariance matrix. "
            "Impute groups of related columns separately with a ColumnTransformer, or use "
            "SimpleImputer."
        )
    if n_rows < n_components:
        raise ValueError(
            f"X has n_samples={n_rows}, fewer than n_components={n_components}. "
            "Use fewer components, or 'auto'."
        )


def _fit_labels(X: Array, layout: Layout, start: int) -> tuple[tuple[Label, ...], list[int]]:
    """Return the labels that enter as contrasts, and the columns of those that are effects."""
    labels, many_valued = [], []
    for column, names in layout.labels.items():
        ordered = column in layout.ordered
        most = np.clip(len(X) // _FEW_ROWS_PER_LABEL, _FEW_LABELS, _MAX_CONTRASTED_LABELS)
        if len(names) > (_MAX_ORDERED_LABELS if ordered else most):
            many_valued.append(column)
        elif len(names) > 1:
            labels.append(Label.fit(X, column, start, ordered))
            start = labels[-1].block.stop
    return tuple(labels), many_valued


def _fit_context(
    model: Model, X: Array, many_valued: list[int], settings: Settings
) -> tuple[Model, Array]:
    """Return the model with its effects and series, and the rows with a draw of their context.

    A draw and its row are a sample of their joint law, which a mean and its row are not.
    """
    rows, rng, series = model.encode(X).clip(-_FARTHEST, _FARTHEST), np.random.default_rng(0), None
    effects: dict[int, Effect] = {}
    residuals, shifts = rows, dict.fromkeys(many_valued, np.zeros(1))
    # Backfitting. Coarse labels come first, so a patient's effect is what the hospital's leaves.
    for column in sorted(many_valued, key=lambda j: model.scaling.maximum[j]) * min(
        len(many_valued), 2
    ):
        residuals = residuals + shifts[column]
        effects[column] = effect = Effect.fit(X, column, residuals, settings.em)
        shifts[column] = np.nan_to_num(effect.context(X, rng) * effect.scale)
        residuals = residuals - shifts[column]
    if settings.time is not None:
        columns = np.flatnonzero(~np.isin(model.sources, [settings.time, *settings.groups]))
        if len(columns):
            series = Series.fit(X, settings.time, settings.groups, rows, columns, settings.em)
    model = replace(model, effects=tuple(effects.values()), series=series)
    return model, np.hstack([rows, model.context(X, rng)])[~np.isnan(rows).all(axis=1)]


def _find_piles(
    supports: dict[int, Support], scaling: Scaling, rows: Array
) -> tuple[dict[int, Piles], dict[int, Marginal]]:
    """Return the unfitted piles of each latent column, and the distribution of its other values."""
    piles, marginals = {}, {}
    for j, support in supports.items():
        if support.is_bounded:
            column = int(scaling.varying.searchsorted(j))
            ends = np.array([support.floor, support.ceiling]) - scaling.centre[j]
            values = rows[~np.isnan(rows[:, column]), column]
            piles[column] = own = Piles.of(column, ends / scaling.scale[j], values)
            others = values[~at(values[:, None], own.ends).any(axis=1)].clip(*own.between)
            quantiles = np.quantile(others, QUANTILE_LEVELS, method="hazen")
            marginals[column] = Marginal(quantiles, len(others), support.floor > -np.inf)
    return piles, marginals


def _training_rows(
    X: Array, scaling: Scaling, labels: tuple[Label, ...], limits: Array | None
) -> Array:
    """Return latent rows with numbers beyond `limits` as gaps, less those that are all gaps."""
    width = labels[-1].block.stop if labels else len(scaling.varying)
    if labels:
        X = subsample(X, max(_MAX_LATENT_CELLS, X.size) // width)
    rows = np.empty((len(X), width), X.dtype)
    count = 0
    for chunk in row_chunks(rows.shape):
        part = latent_rows(scaling, labels, X[chunk])
        if limits is not None:
            numbers = part[:, : limits.shape[1]]
            numbers[outside(numbers, limits)] = np.nan
        part = part[~np.isnan(part).all(axis=1)]
        rows[count : count + len(part)] = part
        count += len(part)
    return rows[:count] if width else rows


def _fit_cutoffs(
    X: Array, bulk: Array, scaling: Scaling, labels: tuple[Label, ...], gaussian: Mixture
) -> Cutoffs:
    numbers = scaling.varying
    far = X[outside(X, bulk)[:, numbers].any(axis=1)]
    rows = latent_rows(scaling, labels, far)
    return Cutoffs.fit(gaussian, rows, scaling.rescale(bulk), far[:, numbers], bulk[:, numbers])


def _fit_candidates(
    model: Model,
    rows: Array,
    plain: Fit,
    settings: Settings,
    rng: np.random.Generator,
) -> tuple[list[Candidate], Fit]:
    shrinkage, em, n_numbers = settings.shrinkage, settings.em, len(model.scaling.varying)
    stacked = settings.n_components is None and rows.shape[1] > 1
    scores = NormalScores.fit(rows[:, :n_numbers]) if settings.empirical or stacked else None
    latent = to_latent(scores, rows)
    gaussian = plain if scores is None else fit_gaussian(latent, shrinkage, em)
    if stacked:
        scales = [(None, plain.moments), (scores, gaussian.moments)][settings.empirical :]
        return stack_mixtures(rows, model.labels, n_numbers, scales, shrinkage, em, rng), plain
    fit = fit_mixture(latent, n_numbers, gaussian, settings.n_components or 1, em, rng)
    return [Candidate(1.0, Mixture.from_covariances(*fit.moments), scores)], fit


def _limits(
    bounds: Array, summary: Summary, numbers: Array, cutoffs: Cutoffs, settings: Settings
) -> Array:
    """Local slopes and the tails of normal scores say nothing beyond the data, so stop there."""
    if settings.n_components and not settings.empirical:
        return bounds
    seen = np.array([summary.minimum, summary.maximum])
    seen[:, numbers] = np.where(cutoffs.had_errors, summary.bulk[:, numbers], seen[:, numbers])
    return seen.clip(*bounds)


def _fit_marginals(
    summary: Summary, scaling: Scaling, floored: Array, whole: Array
) -> dict[int, Marginal]:
    """Keep the distribution of each latent column that Gaussian draws would misrepresent."""
    quantiles, counts = scaling.rescale(summary.quantiles), summary.n_observed[scaling.varying]
    # A positive column may go below its least value, but not to 0, which has no logarithm.
    quantiles[0] = scaling.rescale(summary.quantiles[:1] / (1 + floored))
    return {
        j: Marginal(quantiles[:, j].copy(), int(counts[j]), bool(floored[scaling.varying[j]]))
        for j in np.flatnonzero(
            (floored | whole)[scaling.varying] | is_skewed(quantiles, counts)
        ).tolist()
    }
