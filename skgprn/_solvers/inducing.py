"""The Nyström approximation `K ≈ K(X, Z) K(Z, Z)⁻¹ K(Z, X)`, and the choice of its rows Z."""

import numpy as np
from scipy.linalg import lapack

from skgprn._arrays import TINY, Array, chunks
from skgprn._linalg import Triangle, cholesky_adjoint, jittered_cholesky, solve_lower
from skgprn.kernels._terms import Latents, Terms, diagonal, gram

MAX_FEATURE_CELLS = 2**27  # rows times latents times features: a gigabyte
ENOUGH = 0.003  # a low rank is enough once it misses this share of the noise variance
TOLERABLE = 0.1  # the missed share of the noise variance beyond which neighbours are better
_JITTER = 1e-11  # of the variance; pivoting has kept the inducing rows well apart
_BATCH = 192  # candidates offered to each round of pivoting


def choose_inducing(
    terms: Terms, x: Array, X: Array, tolerance: float, max_rank: int, give_up_below: float = np.inf
) -> tuple[Array, float]:
    """Pick rows until the mean unexplained variance is below `tolerance`; return both.

    This is a pivoted Cholesky factorisation in rounds. Candidates are drawn in proportion to
    their unexplained variance, so a rare category is found and an outlier is not favoured.
    It gives up early if the decay so far will not get below `give_up_below` by `max_rank`.
    """
    rng = np.random.default_rng(0)
    residual = diagonal(terms, x, X)[0]
    tolerance = max(tolerance, 1e-9 * residual.mean())
    chosen, features = np.empty(0, int), np.empty((0, len(X)))
    while not len(chosen) or (len(chosen) < max_rank and residual.mean() > tolerance):
        # Sorting exponential waiting times samples rows in proportion to their residuals.
        race = rng.exponential(size=len(X)) / np.maximum(residual, 1e-200)
        rows = np.argsort(race)[:_BATCH]
        block = gram(terms, x, X[rows], X[rows])[0] - features[:, rows].T @ features[:, rows]
        # A slight tilt decides ties, which rounding would otherwise do.
        tilt = 1 - 1e-6 * np.arange(len(rows))
        upper, pivots, rank, _ = lapack.dpstrf(block * np.outer(tilt, tilt), tol=tolerance)
        rank = min(rank, max_rank - len(chosen), _BATCH // 2 if len(X) > _BATCH else _BATCH)
        if rank == 0:
            break
        pivots = pivots[:rank] - 1
        lower, rows = np.triu(upper[:rank, :rank]).T / tilt[pivots, None], rows[pivots]
        cross = gram(terms, x, X, X[rows])[0] - features.T @ features[:, rows]
        added = solve_lower(np.ascontiguousarray(lower), cross).T
        earlier = residual.mean()
        residual = np.maximum(residual - np.einsum("mn,mn->n", added, added), 0)
        chosen, features = np.append(chosen, rows), np.vstack([features, added])
        decay = residual.mean() / (earlier or 1.0)  # in this round
        if residual.mean() * decay ** ((max_rank - len(chosen)) / rank) > give_up_below:
            break
    return X[chosen if len(chosen) else [0]], float(residual.mean())


class InducingBasis:
    """The features `K(X, Z) L⁻ᵀ`, where `L Lᵀ = K(Z, Z)`, at one `x`."""

    def __init__(self, terms: Terms, x: Array, inducing: Array) -> None:
        self.terms, self.x, self.inducing, self.width = terms, x, inducing, len(inducing)
        self.lower = jittered_cholesky(gram(terms, x, inducing, inducing)[0], _JITTER)
        self._factor = Triangle(self.lower)

    def features(self, X: Array) -> tuple[Array, Array]:
        """Return the features (n, m) and the variance (n,) that they leave unexplained."""
        features = np.empty((len(X), self.width))
        for rows in self._batches(X):
            cross = gram(self.terms, self.x, X[rows], self.inducing)[0]
            features[rows] = self._factor.whiten(cross)
        variance = diagonal(self.terms, self.x, X)[0]
        rest = (1 + _JITTER) * variance - np.einsum("nm,nm->n", features, features)
        return features, np.maximum(rest, TINY)

    def missed_covariance(self, X: Array, features: Array) -> Array:
        """Return the covariance (n, n) that these rows' features leave unexplained."""
        return gram(self.terms, self.x, X, X)[0] - features @ features.T

    def pullback(
        self, X: Array, features: Array, by_features: Array, by_rest: Array, grad: Array
    ) -> None:
        """Add the gradient in `x`, given the adjoints of the two results of `features`."""
        diagonal(self.terms, self.x, X)[1](by_rest, grad)
        product = np.zeros_like(self.lower)
        for rows in self._batches(X):
            total = by_features[rows] - 2 * by_rest[rows, None] * features[rows]
            product -= total.T @ features[rows]
            adjoint = gram(self.terms, self.x, X[rows], self.inducing)[1]
            adjoint(solve_lower(self.lower, total, transpose=True), grad)
        adjoint = gram(self.terms, self.x, self.inducing, self.inducing)[1]
        adjoint(cholesky_adjoint(self.lower, product, _JITTER), grad)

    def _batches(self, X: Array) -> list[slice]:
        return chunks(len(X), max(2**16 // self.width, 512))


def shortened(latents: Latents, x: Array, by: float = 0.3) -> Array:
    """Return `x` with shorter length scales, to leave an approximation some room."""
    shorter = x.copy()
    for factor in (factor for terms in latents for term in terms for factor in term.factors):
        shorter[factor.lengths] = x[factor.lengths] - by
    return shorter
