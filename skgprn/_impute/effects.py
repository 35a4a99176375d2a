"""A label with many values as a random effect (Laird and Ware, 1982).

Each label g shifts the rows that have it by its own vector,

    x = b_g + e,    b_g ~ N(μ, B),    e ~ N(0, W).

Two rows of one label have the covariance B, so one Gaussian fitted to such pairs gives B and W.
The posterior of b_g then has the precision inv(B) + Σ inv(W_oo), over the observed cells o of its
rows. It joins each row as context: further columns, which the rest of the model treats as numbers.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import eigh
from scipy.special import softmax

from skgprn._arrays import Array, chunks
from skgprn._impute.em import EM, fit_gaussian, subsample

_MAX_PAIRS = 20_000  # enough to settle B and W
_MAX_CELLS = 2**21  # 16 MB for a stack of matrices
# A missing label is one of this many commonest, so that time stays linear in the rows.
_MAX_FILL_LABELS = 1_000


@dataclass(frozen=True)
class Effect:
    """The posterior effects of L labels on d latent columns."""

    column: int  # in the table
    shares: Array  # (L,), among the observed cells
    centre: Array  # (d,), μ
    scale: Array  # (d,), of the effects; `means` and `deviations` are in these units
    means: Array  # (L, d)
    deviations: Array  # (L, d)
    correlation_root: Array  # (d, d), of the posteriors' mean correlation
    noise: Array  # (d, d), the covariance of a new row around its label's mean

    @classmethod
    def fit(cls, X: Array, column: int, rows: Array, em: EM) -> Self:
        """Fit the effects of the labels in a column of `X` on its latent `rows`."""
        labelled = np.flatnonzero(X[:, column] >= 0)
        labelled = labelled[np.argsort(X[labelled, column], kind="stable")]
        labels, rows = X[labelled, column].astype(int), rows[labelled]
        counts = np.bincount(labels)
        centre, between, within = _variance_components(rows, counts, em)
        means, deviations = np.empty((2, len(counts), len(centre)))
        correlation = np.zeros(within.shape)
        for part in chunks(len(counts), _MAX_CELLS // within.size):
            own = slice(*labels.searchsorted([part.start, part.stop]))
            residuals, positions = rows[own] - centre, labels[own] - part.start
            means[part], covariances = _posteriors(residuals, positions, between, within)
            deviations[part] = std = np.sqrt(covariances.diagonal(axis1=1, axis2=2))
            correlation += (covariances / std[:, None] / std[:, :, None]).sum(axis=0) / len(counts)
        scale, typical = np.sqrt(between.diagonal()), np.median(deviations, axis=0)
        return cls(
            column=column,
            shares=counts / counts.sum(),
            centre=centre,
            scale=scale,
            means=means / scale,
            deviations=deviations / scale,
            correlation_root=np.linalg.cholesky(correlation),
            noise=within + correlation * np.outer(typical, typical),
        )

    def context(self, X: Array, rng: np.random.Generator | None = None) -> Array:
        """Return each row's effect, or a draw of it; NaN if its label is missing or new."""
        effects = self.means
        if rng is not None:
            noise = rng.standard_normal(effects.shape) @ self.correlation_root.T
            effects = effects + self.deviations * noise
        labels = X[:, self.column]
        return np.where(labels[:, None] >= 0, effects[np.fmax(labels, 0).astype(int)], np.nan)

    @property
    def commonest(self) -> Array:
        """The labels that may fill a gap."""
        return np.argsort(-self.shares, kind="stable")[:_MAX_FILL_LABELS]

    def probabilities(self, rows: Array) -> Array:
        """Return the probabilities of the `commonest` labels, given each row's observed cells."""
        commonest = self.commonest
        effects = (self.means[commonest] * self.scale).T
        logs = np.tile(np.log(self.shares[commonest]), (len(rows), 1))
        for part in chunks(len(rows), _MAX_CELLS // max(effects.size, self.noise.size)):
            offsets = np.nan_to_num(rows[part] - self.centre)[:, :, None] - effects
            precisions = _observed_precisions(rows[part], self.noise)
            logs[part] -= np.einsum("ndl,ndl->nl", precisions @ offsets, offsets) / 2
        return softmax(logs, axis=1)


def _variance_components(rows: Array, counts: Array, em: EM) -> tuple[Array, Array, Array]:
    """Return μ, B and W, from rows that are sorted by their labels."""
    # Each row is paired with the next of its label, and the last with the first.
    partners = np.arange(1, len(rows) + 1)
    partners[counts.cumsum() - 1] -= counts
    alone = np.repeat(counts == 1, counts)[:, None]
    pairs = subsample(np.hstack([rows, np.where(alone, np.nan, rows[partners])]), _MAX_PAIRS)
    _, (mean,), (covariance,) = fit_gaussian(pairs, em).moments
    blocks = covariance.reshape(2, rows.shape[1], 2, rows.shape[1])
    between = (blocks[0, :, 1] + blocks[1, :, 0]) / 2
    within = (blocks[0, :, 0] + blocks[1, :, 1]) / 2 - between
    # No ratio of B to W is known to be less than its standard error.
    ratios, directions = eigh(between, within)
    loadings = within @ directions * np.sqrt(np.maximum(ratios, len(pairs) ** -0.5))
    return mean.reshape(2, -1).mean(axis=0), loadings @ loadings.T, within


def _posteriors(
    residuals: Array, labels: Array, between: Array, within: Array
) -> tuple[Array, Array]:
    """Return the mean and the covariance of each label's effect. `labels` are sorted, from 0."""
    precisions = np.tile(np.linalg.inv(between), (labels[-1] + 1, 1, 1))
    pulls = np.zeros((*precisions.shape[:2], 1))
    for part in chunks(len(labels), _MAX_CELLS // within.size):
        own = _observed_precisions(residuals[part], within)
        present, starts = np.unique(labels[part], return_index=True)
        precisions[present] += np.add.reduceat(own, starts)
        pulls[present] += np.add.reduceat(own @ np.nan_to_num(residuals[part, :, None]), starts)
    return np.linalg.solve(precisions, pulls)[..., 0], np.linalg.inv(precisions)


def _observed_precisions(rows: Array, covariance: Array) -> Array:
    """Return (n, d, d): the inverse covariance of each row's observed cells, and 0 elsewhere."""
    seen = ~np.isnan(rows)
    both = seen[:, :, None] & seen[:, None]
    return both * np.linalg.inv(np.where(both, covariance, np.eye(len(covariance))))
