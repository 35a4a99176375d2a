"""EM for a Gaussian mixture on rows with gaps (Ghahramani and Jordan, 1993).

The E-step sums each component's responsibilities n_k and its expected scatter S_k. The M-step is

    Σ_k = (S_k + ν T) / (n_k + ν),

as under an inverse-Wishart prior of ν rows with the covariance T. For one Gaussian, `shrinkage`
learns both. For a mixture, T is that one Gaussian's covariance. Anderson acceleration (Walker and
Ni, 2011) saves most of the steps where half of the cells or more are gaps.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.distance import cdist
from sklearn.cluster import kmeans_plusplus

from skgprn._arrays import Array
from skgprn._impute.conditioning import Mixture, condition, row_chunks
from skgprn._impute.shrinkage import Prior, learn_prior, mixture_prior
from skgprn._parallel import parallel_map

# Keeps a covariance invertible when columns are exact duplicates and nothing shrinks it.
_RIDGE = 1e-9
_TINY = 1e-12  # keeps a divisor from 0
_ANDERSON_MEMORY = 5  # steps; older ones are nearly collinear with these
_ANDERSON_RIDGE = 1e-8  # relative; keeps the steps' Gram matrix invertible
# ν of a mixture: enough that a component cannot collapse onto a few rows.
_POOLED_ROWS = 3
_MAX_CLUSTERED_ROWS = 10_000  # enough for a start
_START_ROWS = 10  # uncorrelated rows that steady each pairwise correlation of a start
# Beyond this many rows, whole rows and EM's expected scatter give the same fills.
_FEW_ROWS = 100
_USUAL_KURTOSIS = 6  # twice a Gaussian's; up to this, all of a column's rows count as evidence
# The prior is learned anew in these steps, and held between them so that EM can converge.
_LEARNING_STEPS = (1, 3, 6, 12)


class Moments(NamedTuple):
    """A mixture in the form that the M-step gives."""

    weights: Array  # (K,)
    means: Array  # (K, d)
    covariances: Array  # (K, d, d)


class Statistics(NamedTuple):
    """Expected sums over rows, of residuals from each component's current mean."""

    log_likelihood: float
    counts: Array  # (K,)
    sums: Array  # (K, d)
    scatters: Array  # (K, d, d)

    def centred_scatters(self) -> Array:
        shifts = self.sums / (self.counts[:, None] + _TINY)
        return self.scatters - self.sums[:, :, None] * shifts[:, None, :]


class Fit(NamedTuple):
    """The result of EM."""

    moments: Moments
    prior: Prior
    n_iter: int
    converged: bool


@dataclass(frozen=True)
class EM:
    """The settings of EM, and its iteration."""

    max_iter: int
    tol: float
    n_jobs: int | None
    # For one Gaussian: a number of uncorrelated rows, an earlier fit's prior, or "auto".
    shrinkage: float | Prior | str = "auto"
    piled: tuple[int, ...] = ()  # the latent columns that have piles

    def run(self, rows: Array, start: Moments, prior: Prior, pairs: Array | None = None) -> Fit:
        """Iterate with Anderson acceleration, never lowering the penalised likelihood.

        If `pairs` is given, as for `learn_prior`, one Gaussian also learns its prior.
        """
        best, mixture = start, Mixture.from_covariances(*start)
        statistics = self._expect(rows, mixture)
        history: deque[tuple[Moments, Array]] = deque(maxlen=_ANDERSON_MEMORY)
        for n_iter in range(1, self.max_iter + 1):
            if len(best.weights) == 1:
                scatter, count = statistics.centred_scatters()[0], statistics.counts[0]
                if pairs is not None and n_iter in _LEARNING_STEPS:
                    prior = learn_prior(scatter, count, pairs)
                prior = prior.refitted(scatter / count)
            update = _maximise(statistics, best.means, prior)
            if _step_length(best, update, mixture.precisions) <= self.tol:
                return Fit(update, prior, n_iter, True)
            step = [(new - old).ravel() for new, old in zip(update, best, strict=True)]
            history.append((update, np.concatenate(step)))
            to_beat = _objective(statistics, mixture, prior)
            for best in _proposals(update, history):
                try:
                    mixture = Mixture.from_covariances(*best)
                except np.linalg.LinAlgError:  # the extrapolation went too far
                    continue
                statistics = self._expect(rows, mixture)
                if _objective(statistics, mixture, prior) >= to_beat:
                    break
        return Fit(best, prior, self.max_iter, False)

    def take_steps(self, rows: Array, moments: Moments, prior: Prior, n_steps: int) -> Moments:
        """Return the moments after a fixed number of steps without acceleration."""
        for _ in range(n_steps):
            statistics = self._expect(rows, Mixture.from_covariances(*moments))
            moments = _maximise(statistics, moments.means, prior)
        return moments

    def _expect(self, rows: Array, mixture: Mixture) -> Statistics:
        tasks = [(rows[chunk], mixture) for chunk in row_chunks(rows.shape, len(mixture.weights))]
        parts = parallel_map(_expect_chunk, tasks, self.n_jobs, threads=True)
        return reduce(lambda total, part: Statistics(*map(add, total, part)), parts)


def fit_gaussian(rows: Array, em: EM) -> Fit:
    """Fit one Gaussian to standardised rows."""
    start, pairs, fourth_powers = _pairwise_start(rows)
    # EM's steps shorten with the share of pairs that are observed, however far it has to go.
    em = replace(em, tol=em.tol * _typical(pairs) / max(1, len(rows)))
    if isinstance(em.shrinkage, Prior):
        return em.run(rows, start, em.shrinkage)
    if em.shrinkage != "auto":
        return em.run(rows, start, Prior(np.eye(rows.shape[1]), float(em.shrinkage)))
    # A relation that rests on a few far values has only those rows behind it.
    effective = _USUAL_KURTOSIS * pairs.diagonal() ** 2 / (fourth_powers + 1)
    pairs = np.minimum(pairs, np.minimum.outer(effective, effective) + np.diag(pairs.diagonal()))
    if len(rows) <= _FEW_ROWS:
        # Gaps that are filled under strong shrinkage are vague, which favours strong shrinkage.
        # The exact evidence of the complete rows has no such feedback.
        whole = rows[~np.isnan(rows).any(axis=1)].astype(float)
        if len(whole) >= max(rows.shape[1] + 2, len(rows) / 2):
            whole -= whole.mean(axis=0)
            return em.run(rows, start, learn_prior(whole.T @ whole, len(whole), pairs))
    return em.run(rows, start, Prior(np.eye(rows.shape[1]), 0), pairs)


def fit_mixture(
    rows: Array, n_numbers: int, gaussian: Fit, n_components: int, em: EM, rng: Generator
) -> Fit:
    """Split the one Gaussian into components, whose covariances shrink towards its own."""
    n_components = min(n_components, len(rows))
    if n_components == 1 or not rows.shape[1]:
        return gaussian
    prior = mixture_prior(gaussian.moments.covariances[0], _POOLED_ROWS, em.piled)
    clustered = subsample(rows, max(_MAX_CLUSTERED_ROWS, n_components), rng)
    # Only the numbers are clustered: labels would dominate the distances, and are known already.
    start = kmeans_start(clustered, gaussian.moments, n_components, prior, rng, n_numbers)
    return em.run(rows, start, prior)


def kmeans_start(
    rows: Array, gaussian: Moments, size: int, prior: Prior, rng: Generator, n_leading: int = 0
) -> Moments:
    """Fill the rows under one Gaussian, and fit a component to each of `size` k-means++ clusters.

    The clusters are those of the `n_leading` first columns; 0 stands for all.
    """
    filled = condition(Mixture.from_covariances(*gaussian), rows)
    residuals = filled.residuals[0]
    points = residuals[:, : n_leading or None]
    seeds, _ = kmeans_plusplus(points, size, random_state=rng.integers(2**31))
    nearest = cdist(points, seeds, "sqeuclidean").argmin(axis=1)
    clusters = [residuals[nearest == k] for k in range(size)]
    counts = np.bincount(nearest, minlength=size)
    scatters = np.array([cluster.T @ cluster for cluster in clusters])
    scatters += counts[:, None, None] / len(rows) * filled.gap_scatter
    sums = np.array([cluster.sum(axis=0) for cluster in clusters])
    return _maximise(Statistics(np.nan, counts, sums, scatters), gaussian.means, prior)


def subsample(rows: Array, limit: int, rng: Generator | None = None) -> Array:
    """Return at most `limit` of the rows; without `rng`, always the same ones."""
    if len(rows) <= limit:
        return rows
    return rows[(rng or np.random.default_rng(0)).choice(len(rows), limit, replace=False)]


def _pairwise_start(rows: Array) -> tuple[Moments, Array, Array]:
    """Return positive definite pairwise correlations, the rows behind each, and each Σ x⁴."""
    n_columns = rows.shape[1]
    products, pairs = np.zeros((2, n_columns, n_columns))
    fourth_powers = np.zeros(n_columns)
    for chunk in row_chunks(rows.shape):
        observed = ~np.isnan(rows[chunk])
        zeroed = np.where(observed, rows[chunk], np.float64(0))
        products += zeroed.T @ zeroed
        fourth_powers += np.einsum("ij,ij->j", zeroed**2, zeroed**2)
        ones = observed.astype(np.float32)
        pairs += ones.T @ ones
    correlations = products / (pairs + _START_ROWS)
    np.fill_diagonal(correlations, 1)
    eigenvalues, vectors = np.linalg.eigh(correlations)
    # Eigenvalues below the sampling error that the gaps add are mostly noise. 1e-6 is for no gaps.
    noise = np.sqrt(n_columns * (1 / _typical(pairs) - 1 / max(1, len(rows))) + 1e-6) / 2
    vectors *= np.sqrt(np.maximum(eigenvalues, min(noise, 1)))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    start = Moments(np.ones(1), np.zeros((1, n_columns)), (vectors @ vectors.T)[None])
    return start, pairs, fourth_powers


def _typical(pairs: Array) -> float:
    """Return the mean number of rows in which a pair of columns is observed, or at least 1."""
    return max(1, pairs.sum() / max(1, pairs.size))


def _expect_chunk(rows: Array, mixture: Mixture) -> Statistics:
    """The E-step."""
    given = condition(mixture, rows)
    weights, residuals = given.responsibilities, given.residuals
    sums = (weights[:, None, :] @ residuals)[:, 0]
    if len(weights) > 1:
        residuals *= np.sqrt(weights)[:, :, None]
    scatters = residuals.mT @ residuals + given.gap_scatter
    return Statistics(given.log_density.sum(), weights.sum(axis=1), sums, scatters)


def _maximise(statistics: Statistics, means: Array, prior: Prior) -> Moments:
    """The M-step, from statistics taken around `means`."""
    counts = statistics.counts + _TINY  # a component may lose all its rows
    shifts = statistics.sums / counts[:, None]
    scatters = statistics.centred_scatters()
    covariances = (scatters + prior.n_rows * prior.target) / (counts + prior.n_rows)[:, None, None]
    variances = np.einsum("kii->ki", covariances)  # a view
    np.maximum(variances + _RIDGE, prior.least_variances, out=variances)
    return Moments(counts / counts.sum(), means + shifts, covariances)


def _objective(statistics: Statistics, mixture: Mixture, prior: Prior) -> float:
    """The log posterior, up to a constant."""
    penalty = mixture.log_determinants.sum() + (mixture.precisions * prior.target).sum()
    return statistics.log_likelihood - prior.n_rows * penalty / 2


def _step_length(old: Moments, new: Moments, precisions: Array) -> float:
    """The change per column in the Fisher metric, which no linear map of the table alters."""
    shifts = new.means - old.means
    stretches = precisions @ (new.covariances - old.covariances)
    squares = np.einsum("ki,kij,kj->k", shifts, precisions, shifts)
    squares += np.einsum("kij,kji->k", stretches, stretches) / 2
    return np.sqrt(abs(new.weights @ squares) / max(1, shifts.shape[1]))


def _proposals(update: Moments, history: deque[tuple[Moments, Array]]) -> list[Moments]:
    """Return Anderson's mix of the recent updates, whose steps cancel best, and then `update`."""
    if len(history) < 2:
        return [update]
    steps = np.array([step for _, step in history])
    gram = steps @ steps.T
    gram += np.diag(_ANDERSON_RIDGE * gram.diagonal() + 1e-100)  # a step may be exactly 0
    mix = np.linalg.solve(gram, np.ones(len(gram)))
    fields = zip(*(moments for moments, _ in history), strict=True)
    mixed = Moments._make(np.einsum("h,h...", mix / mix.sum(), field) for field in fields)
    return [mixed, update] if mixed.weights.min() > 0 else [update]
