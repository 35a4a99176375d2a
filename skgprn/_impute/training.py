"""Fit the model that the imputer's parameters ask for.

One Gaussian comes first, fitted to the bulk of each column. It tests the cells beyond, and points
to exact relations. By default, and without context, it is also the only candidate.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._impute.bounds import narrow_bounds, read_bounds, read_numbers
from skgprn._impute.candidate import Candidate
from skgprn._impute.conditioning import Mixture, row_chunks
from skgprn._impute.effects import Effect
from skgprn._impute.em import EM, Fit, fit_gaussian, fit_mixture, subsample
from skgprn._impute.labels import MAX_CALIBRATION_ROWS, Label, Labels
from skgprn._impute.layout import Layout
from skgprn._impute.marginals import Marginal, NormalScores, Scaling, is_skewed, to_latent
from skgprn._impute.model import Model, latent_rows
from skgprn._impute.outliers import Cutoffs, outside
from skgprn._impute.piles import Piles, at
from skgprn._impute.relations import find_relations
from skgprn._impute.series import Series
from skgprn._impute.settings import Settings
from skgprn._impute.stacking import stack_mixtures
from skgprn._impute.summary import QUANTILE_LEVELS, Summary
from skgprn._inputs.settings import AUTO

_MAX_COLUMNS = 5_000  # a covariance matrix then takes 200 MB, and EM holds a dozen
# Contrasts may widen a table to this many cells, a gigabyte; beyond it, EM sees a sample of rows.
_MAX_LATENT_CELLS = 2**27
# A column with more labels is a random effect. So is one with over a dozen that have few rows each,
# whose contrasts would be shrunk like idle columns.
_MAX_CONTRASTED_LABELS = 20
_FEW_LABELS = 12
_FEW_ROWS_PER_LABEL = 10
_FARTHEST = 1e5  # deviations; the squares of further values would drown all others in rounding
_MAX_ORDERED_LABELS = 200  # an ordered column has few contrasts, but a row weighs every label


def fit_model(
    X: Array, layout: Layout, steps: Array, settings: Settings, rng: Generator
) -> tuple[Model, Fit, Fit]:
    """Return the model, its one Gaussian, and the fit whose progress to report."""
    em = EM(settings.max_iter, settings.tol, settings.n_jobs, settings.shrinkage)
    stacked, empirical = settings.n_components == "auto", settings.marginals == "empirical"
    time, groups = layout.locate_series(settings.time, settings.group)
    bounds = read_bounds(settings.min_value, settings.max_value, layout)

    # Each column on its own.
    summary, supports = read_numbers(X, layout.measured, bounds)
    automatic = layout.measured & AUTO.accepts(settings.min_value)
    bounds, floored = narrow_bounds(bounds, summary, supports, automatic, whole=steps == 1)
    scaling = Scaling.fit(summary, list(layout.labels))
    numbers = scaling.varying
    labels, many_valued = _fit_labels(X, layout, len(numbers))
    width = labels[-1].block.stop if labels else len(numbers)
    n_contexts = len(many_valued) + (time is not None)
    n_columns = max(width * (1 + n_contexts), X.shape[1])
    _check_size(len(X), n_columns, 1 if stacked else int(settings.n_components))

    # One Gaussian, and what it reveals.
    has_outliers = summary.has_outliers[numbers].any()
    bulk = scaling.rescale(summary.bulk) if has_outliers else None
    rows = _training_rows(X, scaling, labels, bulk)
    plain = last = fit_gaussian(rows, em)
    gaussian = Mixture.from_covariances(*plain.moments)
    cutoffs = Cutoffs.clean(len(numbers))
    if has_outliers:
        far = X[outside(X, summary.bulk)[:, numbers].any(axis=1)]
        cutoffs = Cutoffs.fit(gaussian, latent_rows(scaling, labels, far), far, scaling, summary)
    # Local slopes and the tails of normal scores say nothing beyond the values seen.
    seen = np.array([summary.minimum, summary.maximum])
    seen[:, numbers] = np.where(cutoffs.had_errors, summary.bulk[:, numbers], seen[:, numbers])
    model = Model(
        n_rows=len(X),
        scaling=scaling,
        candidates=(Candidate(1.0, gaussian, None),),
        bounds=bounds,
        limits=seen.clip(*bounds) if stacked or empirical else bounds,
        steps=steps,
        labels=labels,
        gaussian=gaussian,
        cutoffs=cutoffs,
        relations=find_relations(rows[:, : len(numbers)], gaussian, plain.prior.n_rows),
        marginals=_fit_marginals(summary, scaling, floored, whole=steps == 1),
        supports=supports,
    )
    piles = _find_piles(model, rows)

    # The candidates.
    is_linear, scores = settings.n_components == 1 and not empirical, None
    if width and n_contexts:
        model, rows = _fit_context(model, X, many_valued, time, groups, em)
        scores = NormalScores(model.series.knots) if model.series and model.series.knots else None
        last = fit_gaussian(to_latent(scores, rows), em)
        gaussian = Mixture.from_covariances(*last.moments)
    elif has_outliers and not is_linear:
        # A genuine outlier would dominate a line, which reaches it anyway. A curve must learn it.
        rows = _training_rows(X, scaling, labels, cutoffs.limits)
    candidates, shrinkage = [Candidate(1.0, gaussian, scores)], last.prior.n_rows
    if not is_linear:
        em = replace(em, piled=tuple(piles))
        candidates, last = _fit_candidates(model, rows, scores, last, settings, em, rng)
    rows = subsample(rows, MAX_CALIBRATION_ROWS)
    for index, candidate in enumerate(candidates):
        # Stacked mixtures fit these rows too closely to be calibrated on them.
        if not stacked or len(candidate.mixture.weights) == 1:
            candidate = candidate.with_piles(piles, rows, shrinkage)
            candidates[index] = candidate.calibrated(rows, labels, scaling.n_observed)
    return replace(model, candidates=tuple(candidates)), plain, last


def _check_size(n_rows: int, n_columns: int, n_components: int) -> None:
    """Refuse a model whose covariances would not fit in memory, or that has too few rows."""
    limit = int(_MAX_COLUMNS / np.sqrt(n_components))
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


def _fit_labels(X: Array, layout: Layout, start: int) -> tuple[Labels, list[int]]:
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
    model: Model, X: Array, many_valued: list[int], time: int | None, groups: list[int], em: EM
) -> tuple[Model, Array]:
    """Return the model with its effects and series, and the rows with a draw of their context.

    A row with a draw of its context is a sample of their joint law; with the mean it would not be.
    """
    em, rng = replace(em, shrinkage="auto"), np.random.default_rng(0)
    residuals = rows = model.encode(X).clip(-_FARTHEST, _FARTHEST)
    effects, shifts = {}, dict.fromkeys(many_valued, np.zeros(1))
    # Backfitting. Coarse labels come first, so a patient's effect is what the hospital's leaves.
    coarse_first = sorted(many_valued, key=lambda column: model.scaling.maximum[column])
    n_passes = 2 if len(many_valued) > 1 else 1
    for column in coarse_first * n_passes:
        residuals = residuals + shifts[column]
        effects[column] = effect = Effect.fit(X, column, residuals, em)
        shifts[column] = np.nan_to_num(effect.context(X, rng) * effect.scale)
        residuals = residuals - shifts[column]
    if time is not None and len(own := np.flatnonzero(~np.isin(model.sources, [time, *groups]))):
        zeros = model.scaling.rescale(np.zeros((1, X.shape[1])))[0]
        model = replace(model, series=Series.fit(X, time, groups, rows, own, zeros, em))
    model = replace(model, effects=tuple(effects.values()))
    return model, np.hstack([rows, model.context(X, rng)])[~np.isnan(rows).all(axis=1)]


def _find_piles(model: Model, rows: Array) -> dict[int, Piles]:
    """Return the unfitted piles by latent column, and leave them out of `model.marginals`."""
    piles, scaling = {}, model.scaling
    for j, support in model.supports.items():
        if support.is_bounded:
            column = int(scaling.varying.searchsorted(j))
            ends = np.array([support.floor, support.ceiling]) - scaling.centre[j]
            values = rows[~np.isnan(rows[:, column]), column]
            piles[column] = own = Piles.of(column, ends / scaling.scale[j], values)
            others = values[~at(values[:, None], own.ends).any(axis=1)].clip(*own.between)
            quantiles = np.quantile(others, QUANTILE_LEVELS, method="hazen")
            model.marginals[column] = Marginal(quantiles, len(others), support.floor > -np.inf)
    return piles


def _training_rows(X: Array, scaling: Scaling, labels: Labels, limits: Array | None) -> Array:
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


def _fit_candidates(
    model: Model, rows: Array, powers: NormalScores | None, plain: Fit, settings: Settings, em: EM,
    rng: Generator,
) -> tuple[list[Candidate], Fit]:  # fmt: skip
    """Return the candidates of a model that is not linear, and the fit whose progress to report.

    `powers` are the scores that `plain` was fitted to, or None. The context is on their scale, so
    all candidates keep it.
    """
    automatic, empirical = settings.n_components == "auto", settings.marginals == "empirical"
    stacked = automatic and rows.shape[1] > 1
    ranked = (empirical or stacked) and not powers
    scores = NormalScores.fit(rows[:, : model.n_numbers]) if ranked else powers
    latent = to_latent(scores, rows)
    gaussian = fit_gaussian(latent, em) if ranked else plain
    if stacked:
        on_values = [] if empirical or powers else [(None, plain.moments)]
        return stack_mixtures(model, rows, [*on_values, (scores, gaussian.moments)], em, rng), plain
    n_components = 1 if automatic else int(settings.n_components)
    fit = fit_mixture(latent, model.n_numbers, gaussian, n_components, em, rng)
    return [Candidate(1.0, Mixture.from_covariances(*fit.moments), scores)], fit


def _fit_marginals(
    summary: Summary, scaling: Scaling, floored: Array, whole: Array
) -> dict[int, Marginal]:
    """Return the distribution of each latent column that Gaussian draws would misrepresent."""
    quantiles, counts = scaling.rescale(summary.quantiles), summary.n_observed[scaling.varying]
    # A positive column may go down to half its least value, but not to 0, which has no logarithm.
    quantiles[0] = scaling.rescale(summary.quantiles[:1] / (1 + floored))
    floored, whole = floored[scaling.varying], whole[scaling.varying]
    columns = np.flatnonzero(floored | whole | is_skewed(quantiles, counts)).tolist()
    return {j: Marginal(quantiles[:, j].copy(), int(counts[j]), bool(floored[j])) for j in columns}
