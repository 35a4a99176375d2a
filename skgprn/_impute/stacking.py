"""Stacking (Breiman, 1996) of mixtures of several sizes, on values and on normal scores.

With e_k the errors of candidate k on hidden cells, the weights minimise

    |Σ w_k e_k|²,    with w ≥ 0 and Σ w_k = 1.

Each fold hides its own cells and fits every size briefly from a fresh start. The mixtures that get
a weight then take a few steps on the whole table.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.optimize import nnls

from skgprn._arrays import Array
from skgprn._impute.candidate import Candidate
from skgprn._impute.conditioning import Mixture, row_chunks
from skgprn._impute.em import EM, Moments, fit_gaussian, kmeans_start, subsample
from skgprn._impute.labels import Labels
from skgprn._impute.marginals import NormalScores, to_latent
from skgprn._impute.model import Model
from skgprn._impute.shrinkage import mixture_prior
from skgprn._parallel import parallel_map

_SIZES = (1, 3, 9, 27)  # nearer sizes fill too much alike to add anything
_N_FOLDS = 4  # also the number of starts that are averaged for each size
# Labels already tell groups of rows apart, and their contrasts make each component cost more.
_SIZES_WITH_LABELS = (1, 8)
_N_FOLDS_WITH_LABELS = 2
_MIN_ROWS_PER_COMPONENT = 4  # with fewer, a component is all prior
_MAX_COVARIANCE_CELLS = 2_000_000  # 16 MB a mixture
_MAX_TRIAL_ROWS = 5_000  # enough to settle eight weights
_HIDDEN_SHARE = 0.1  # of the cells in a fold; small, so that a trial's rows are like the real ones
# Steps of EM. Stopping early keeps the mixtures unlike each other, which their average gains from.
_TRIAL_STEPS = 4
_FINAL_STEPS = 2
# Less than a lone mixture needs: the average smooths what each candidate overfits.
_POOLED_ROWS = 0.5
# A ridge pulls the weights together. It counts as much as this many hidden cells.
_RIDGE_CELLS = 20
_MIN_WEIGHT = 0.02  # less is not worth its time in `transform`

Gaussian = tuple[NormalScores | None, Moments]  # on normal scores, or on values


def stack_mixtures(
    model: Model, rows: Array, gaussians: list[Gaussian], em: EM, rng: Generator
) -> list[Candidate]:
    """Return the weighted candidates: mixtures on the scale of each of these Gaussians."""
    trial_rows = subsample(rows, _MAX_TRIAL_ROWS, rng)
    folds = _assign_folds(model, trial_rows, rng)
    n_folds = _N_FOLDS_WITH_LABELS if model.labels else _N_FOLDS
    tasks = [
        (trial_rows, model.labels, folds == fold, scores, replace(em, n_jobs=1), stream)
        for scores, _ in gaussians
        for fold, stream in enumerate(rng.spawn(n_folds))
    ]
    results = list(parallel_map(_run_trial, tasks, em.n_jobs, threads=True))
    trials = [results[start : start + n_folds] for start in range(0, len(results), n_folds)]
    errors = np.vstack([np.hstack([errors for _, errors in trial]) for trial in trials])
    weights = _stacking_weights(errors).reshape(len(gaussians), -1)
    weights[0, 0] += np.finfo(float).eps  # the first Gaussian stays, as it draws the piles

    candidates = []
    for (scores, gaussian), trial, by_size in zip(gaussians, trials, weights, strict=True):
        latent = to_latent(scores, rows)
        prior = mixture_prior(gaussian.covariances[0], _POOLED_ROWS, em.piled)
        for size in np.flatnonzero(by_size):
            fits = [gaussian]
            if size:
                fits = [em.take_steps(latent, own[size], prior, _FINAL_STEPS) for own, _ in trial]
            for fit in fits:
                mixture = Mixture.from_covariances(*fit)
                candidates.append(Candidate(by_size[size] / len(fits), mixture, scores))
    return candidates


def _assign_folds(model: Model, rows: Array, rng: Generator) -> Array:
    """Return each cell's fold; -1 for gaps and context. A label's contrasts are hidden together."""
    folds = rng.random(rows.shape) // _HIDDEN_SHARE
    for label in model.labels:
        folds[:, label.block] = folds[:, [label.start]]
    folds[:, len(model.sources) :] = -1
    return np.where(np.isnan(rows), -1, folds)


def _run_trial(
    rows: Array, labels: Labels, hidden: Array, scores: NormalScores | None, em: EM, rng: Generator
) -> tuple[list[Moments], Array]:
    """Return a mixture of each size, fitted without the hidden cells, and its errors on them."""
    latent = to_latent(scores, np.where(hidden, np.nan, rows))
    gaussian = fit_gaussian(latent, em).moments
    prior = mixture_prior(gaussian.covariances[0], _POOLED_ROWS, em.piled)
    largest = min(len(rows) / _MIN_ROWS_PER_COMPONENT, _MAX_COVARIANCE_CELLS / prior.target.size)
    fits = [gaussian]
    for size in (_SIZES_WITH_LABELS if labels else _SIZES)[1:]:
        if size <= largest:
            start = kmeans_start(latent, gaussian, size, prior, rng)
            fits.append(em.take_steps(latent, start, prior, _TRIAL_STEPS))
    candidates = [Candidate(1, Mixture.from_covariances(*fit), scores) for fit in fits]
    return fits, np.array([_errors(candidate, rows, labels, hidden) for candidate in candidates])


def _errors(candidate: Candidate, rows: Array, labels: Labels, hidden: Array) -> Array:
    """Return the errors of the hidden numbers, and those of the labels' probabilities (Brier)."""
    shown = np.where(hidden, np.nan, rows)
    numbers = slice(labels[0].start if labels else None)
    chunks = row_chunks(rows.shape, len(candidate.mixture.weights))
    fills = np.vstack([candidate.moments(shown[chunk], False)[0] for chunk in chunks])
    fills = fills.clip(np.fmin.reduce(rows), np.fmax.reduce(rows))
    errors = [(fills - rows)[:, numbers][hidden[:, numbers]]]
    for label in labels:
        gaps = hidden[:, label.start]
        truth = np.eye(len(label.shares))[label.decode(rows[gaps])]
        # In units of the error of guessing, as for a standardised number.
        guessing = np.sqrt(1 - label.shares @ label.shares)
        errors.append((candidate.probabilities(shown[gaps], label) - truth).ravel() / guessing)
    return np.concatenate(errors)


def _stacking_weights(errors: Array) -> Array:
    """Return weights that sum to 1 and minimise the squares of the weighted rows of `errors`."""
    n_candidates, n_cells = errors.shape
    ridge = _RIDGE_CELLS / max(1, n_cells) * np.eye(n_candidates)
    products = errors @ errors.T
    least = products.diagonal().min() + 1e-6  # a candidate may make no error
    root = np.linalg.cholesky(products / least + ridge, upper=True)
    # The loss is homogeneous, so a soft constraint on the sum changes only the weights' scale.
    weights, _ = nnls(np.vstack([root, np.ones(n_candidates)]), np.eye(n_candidates + 1)[-1])
    weights[weights < _MIN_WEIGHT * weights.sum()] = 0
    return weights / weights.sum()
