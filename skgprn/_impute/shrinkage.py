"""The prior of one Gaussian's covariance: a number of rows, and the sparse target that they have.

The number of rows maximises the marginal likelihood of an inverse-Wishart prior (empirical Bayes).
Were those rows uncorrelated, each idle column would weaken the relations among the others. So in
the target, each column keeps its regression on the columns that matter to it beyond doubt, and only
the rest is shrunk.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from skgprn._arrays import Array

_MAX_PREDICTORS = 12  # of one column in the target; the weaker ones are shrunk
# The prior is worth from next to nothing up to this many rows a column. Without that cap, a table
# that is mostly gaps shrinks all the way to the target.
_LEAST_ROWS = 1e-3
_MOST_ROWS_PER_COLUMN = 2
_N_GRID_POINTS = 48
# Of a column's variance in the target. Towards an exact relation EM would only crawl.
_LEAST_UNEXPLAINED = 0.01
_PILE_VARIANCE = 0.3  # in a component, at least; as a share of the column's variance given the rest
_RIDGE = 1e-7  # lets a regression take exact duplicates


class Prior(NamedTuple):
    """Each covariance is fitted as if `n_rows` more rows had the covariance `target`."""

    target: Array  # (d, d)
    n_rows: float
    # (d, k): the columns that each is regressed on in the target, padded with -1.
    predictors: Array | None = None
    least_variances: Array | float = 0.0

    def widened(self, width: int) -> "Prior":
        """Return the prior for further columns, which have no predictors."""
        if self.predictors is None:
            return Prior(np.eye(width), self.n_rows)
        more = (0, width - len(self.predictors)), (0, 0)
        return Prior(np.eye(width), self.n_rows, np.pad(self.predictors, more, constant_values=-1))

    def covariance(self, rows: Array) -> Array:
        """Return the covariance of rows without gaps, shrunk towards a target fitted to them."""
        centred = rows - rows.mean(axis=0)
        own = centred.T @ centred / len(rows) + _RIDGE * np.eye(rows.shape[1])
        return own + (self.refitted(own).target - own) * self.n_rows / (len(rows) + self.n_rows)

    def refitted(self, covariance: Array) -> "Prior":
        """Return the prior whose target has the same regressions as this covariance."""
        if self.predictors is None:
            return self
        width, size = self.predictors.shape
        # The padding reads a last row and column of zeros.
        padded = np.zeros((width + 1, width + 1))
        padded[:-1, :-1] = covariance
        cells = np.arange(width)[:, None], self.predictors
        blocks = padded[self.predictors[:, :, None], self.predictors[:, None]]
        slopes = np.linalg.solve(blocks + _RIDGE * np.eye(size), padded[cells][..., None])[..., 0]
        variances = covariance.diagonal() - (slopes * padded[cells]).sum(axis=1)
        whitening = np.eye(width, width + 1)
        whitening[cells] = -slopes
        root = np.linalg.inv(whitening[:, :-1]) * np.sqrt(variances.clip(_LEAST_UNEXPLAINED))
        return self._replace(target=root @ root.T)


def mixture_prior(covariance: Array, n_rows: float, piled: Sequence[int]) -> Prior:
    """Return the prior that shrinks each component towards the one Gaussian's covariance.

    A pile stands for an interval. A component that closed in on it would get a density without
    bound, and so claim every row that lies on the pile.
    """
    least = np.zeros(len(covariance))
    least[list(piled)] = _PILE_VARIANCE / np.linalg.inv(covariance).diagonal()[list(piled)]
    return Prior(covariance, n_rows, least_variances=least)


def learn_prior(scatter: Array, n_rows: float, pairs: Array) -> Prior:
    """Estimate the prior's number of rows, and each column's predictors in the target.

    `pairs[i, j]` is the number of rows in which columns i and j are both observed.
    """
    eigenvalues, vectors = np.linalg.eigh(scatter)
    eigenvalues = np.maximum(eigenvalues, _LEAST_ROWS)
    prior_rows = _best_prior_rows(eigenvalues, n_rows)
    # The squared t statistics of each column's ridge regression on all the others.
    precision = vectors / (eigenvalues + prior_rows) @ vectors.T
    variances = vectors**2 @ (eigenvalues / (eigenvalues + prior_rows) ** 2)
    scores = pairs * precision**2 / np.outer(variances, variances)
    # Of two related columns, the one with more gaps is regressed on the other.
    ranks = np.argsort(-pairs.diagonal(), kind="stable").argsort()
    # A slope must pass the risk inflation criterion (Foster and George, 1994).
    strong = (ranks[:, None] > ranks) & (scores > 2 * np.log(1 + len(pairs)))
    counts = strong.sum(axis=1, keepdims=True)
    size = min(counts.max(initial=0), _MAX_PREDICTORS)
    strongest = np.argsort(-scores * strong, axis=1)[:, :size]
    return Prior(np.eye(len(pairs)), prior_rows, np.where(np.arange(size) < counts, strongest, -1))


def _best_prior_rows(eigenvalues: Array, n_rows: float) -> float:
    """Maximise the marginal likelihood of an inverse-Wishart prior whose mean is the identity."""
    width = len(eigenvalues)
    grid = np.geomspace(_LEAST_ROWS, _MOST_ROWS_PER_COLUMN * max(1, width), _N_GRID_POINTS)
    freedom = grid + width + 1
    halves = (freedom[:, None] - np.arange(width)) / 2
    evidence = (gammaln(halves + n_rows / 2) - gammaln(halves)).sum(axis=1)
    evidence += freedom * width * np.log(grid) / 2
    evidence -= (freedom + n_rows) / 2 * np.log(eigenvalues + grid[:, None]).sum(axis=1)
    # The vertex of a parabola moves smoothly with the data, where a grid point would jump.
    peak = min(max(evidence.argmax(), 1), len(grid) - 2)
    left, middle, right = evidence[peak - 1 : peak + 2]
    offset = (right - left) / (2 * max(2 * middle - left - right, np.finfo(float).eps))
    return float(grid[peak] * (grid[1] / grid[0]) ** min(max(offset, -1), 1))
