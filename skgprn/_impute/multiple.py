"""Multiple imputation by bootstrap and EM (Honaker and King, 2010).

Rubin's rules need each completed table to have its own draw of the parameters,

    θ* ~ p(θ | observed),    gaps ~ p(gaps | observed, θ*).

How much the gaps cost depends on where they are, which only the training table can tell. For that
table θ* is EM's fit to a bootstrap sample. In a small table such a fit is too tight, so one
Gaussian then takes a few steps of data augmentation (Schafer, 1997), which lead to its posterior.
The model keeps no rows, so for another table θ* comes from a normal-inverse-Wishart law with each
column's number of observed cells.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.linalg import solve_triangular

from skgprn._arrays import Array
from skgprn._impute.candidate import Candidate
from skgprn._impute.chained import refine
from skgprn._impute.conditioning import Mixture
from skgprn._impute.draws import draw_context, draw_jointly, draw_rows, write_draws
from skgprn._impute.em import EM, fit_gaussian, fit_mixture
from skgprn._impute.marginals import to_latent
from skgprn._impute.model import Model
from skgprn._impute.outliers import outside
from skgprn._impute.shrinkage import Prior
from skgprn._impute.summary import Summary

_TOLERANCE = 0.1  # in standard errors: EM must stop well within the spread between its refits
_N_AUGMENTATIONS = 3  # each leaves the share of missing information of the error before it
_MANY_ROWS_PER_COLUMN = 50  # from here on, the bootstrap is as wide as the posterior
_LEAST_FREEDOM = 3  # keeps the draws of a nearly empty component finite in variance


def draw_tables(model: Model, X: Array, n_prior: float, em: EM, rng: Generator) -> Iterator[Array]:
    """Yield completions of `X`, each under its own parameters. The prior had `n_prior` rows."""
    rows = model.encode(X)
    numbers, summary = rows[:, : model.n_numbers], Summary.of(X)
    # A row with a genuine outlier has no similar rows to borrow from, and its gaps slow EM down.
    beyond = outside(numbers, model.scaling.rescale(summary.bulk))
    beyond[:, list(model.piles)] = False
    alone = beyond.any(axis=1)
    far = (alone & np.isnan(rows).any(axis=1)) | outside(numbers, model.cutoffs.limits).any(axis=1)
    usable = np.flatnonzero(~far & ~np.isnan(rows).all(axis=1))
    refit = len(usable) > 0 and len(X) == model.n_rows and _was_fitted(summary, model)
    counts = np.append(model.scaling.n_observed[model.sources], [model.n_rows] * model.n_context)
    em, prior = replace(em, piled=tuple(model.piles)), None
    while True:
        labelled, rows = draw_context(model, X, rng)
        candidate = model.candidates[rng.choice(len(model.candidates), p=model.weights)]
        if refit:
            # Rows that a bootstrap sample repeats would pass for strong relations.
            prior = prior or fit_gaussian(rows[usable], em).prior
            resampled = rng.choice(usable, len(usable))
            drawn = _refit(model, candidate, rows[usable], rows[resampled], prior, em, rng)
        else:
            mixture = _perturb(candidate.mixture, counts, model.n_rows, n_prior, rng)
            drawn = replace(candidate, weight=1.0, mixture=mixture)
        # The first candidate stays, with no weight, for its piles.
        candidates = (replace(model.candidates[0], weight=0.0), drawn)
        completed = draw_rows(replace(model, candidates=candidates), labelled, rows, rng, em.n_jobs)
        if prior and len(drawn.mixture.weights) == 1 and not (candidate.scores or model.series):
            completed[~alone] = refine(model, rows, completed, resampled, prior, rng)[~alone]
        yield write_draws(model, labelled, completed)


def _was_fitted(summary: Summary, model: Model) -> bool:
    """Recognise the training table by summaries that do not depend on the order of rows."""
    names = "n_observed", "minimum", "maximum"
    return all(np.array_equal(getattr(summary, n), getattr(model.scaling, n)) for n in names)


def _refit(
    model: Model, like: Candidate, rows: Array, sample: Array, prior: Prior, em: EM, rng: Generator
) -> Candidate:
    """Return a draw of the candidate's parameters, given `rows` and a bootstrap sample of them."""
    latent = to_latent(like.scores, sample)
    tol = min(em.tol, _TOLERANCE / np.sqrt(model.n_rows))
    gaussian = fit_gaussian(latent, replace(em, tol=tol, shrinkage=prior))
    n_components = len(like.mixture.weights)
    fit = fit_mixture(latent, model.n_numbers, gaussian, n_components, em, rng)
    mixture = Mixture.from_covariances(*fit.moments)
    is_small = len(rows) < _MANY_ROWS_PER_COLUMN * rows.shape[1]
    for _ in range(_N_AUGMENTATIONS if n_components == 1 and is_small else 0):
        completed = draw_jointly(mixture, to_latent(like.scores, rows), rng)
        moments = np.ones(1), completed.mean(axis=0)[None], prior.covariance(completed)[None]
        counts = np.full(rows.shape[1], len(rows))
        mixture = _perturb(Mixture.from_covariances(*moments), counts, len(rows), prior.n_rows, rng)
    return Candidate(1.0, mixture, like.scores).with_piles(model.piles, sample, prior.n_rows)


def _perturb(
    mixture: Mixture, counts: Array, n_rows: int, n_prior: float, rng: Generator
) -> Mixture:
    """Draw the parameters from a normal-inverse-Wishart law around the mixture's.

    Each column has `counts` observed cells, and its regression on the better-observed columns is
    drawn on its own (Bartlett's decomposition).
    """
    order = np.argsort(-counts, kind="stable")
    undo, n_columns = np.argsort(order), len(counts)
    means, covariances = mixture.means.copy(), np.empty(mixture.precisions.shape)
    for k, weight in enumerate(mixture.weights):
        seen = weight * counts[order] + (1 - weight) * _LEAST_FREEDOM
        # The prior's rows steady the slopes, but know nothing of a column's mean and spread.
        noise = np.tril(rng.standard_normal((n_columns, n_columns)), -1)
        noise /= np.sqrt(seen + n_prior)[:, None]
        n_slopes = np.arange(n_columns) * seen / (seen + n_prior)
        freedom = np.maximum(seen - 1 - n_slopes, _LEAST_FREEDOM)
        noise += np.diag(np.sqrt(rng.chisquare(freedom) / seen))
        # The covariance's root comes from the precision, whose inverse may round to indefinite.
        backwards = np.linalg.cholesky(mixture.precisions[k][np.ix_(order[::-1], order[::-1])])
        upper = np.linalg.inv(backwards)[::-1, ::-1]
        root = solve_triangular(noise, upper, trans="T", lower=True).T[undo]
        means[k] += root @ (rng.standard_normal(n_columns) / np.sqrt(seen))
        covariances[k] = root @ root.T
    return Mixture.from_covariances(rng.dirichlet(n_rows * mixture.weights + 1), means, covariances)
