"""Labels in a Gaussian: the general location model (Olkin and Tate, 1961).

A label c enters a row as a vector of contrasts e_c, and the rest of the row is Gaussian around a
mean that is linear in e_c. Bayes' rule then gives linear discriminant analysis,

    p(c | rest) ∝ p(c) N(e_c | rest) / N(e_c),

where both densities are those of the one Gaussian over contrasts and numbers. It is overconfident
where the rest holds other labels, or says little, so `Calibration` corrects it.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax

from skgprn._arrays import Array

# Enough rows to settle a calibration, which has far fewer slopes.
MAX_CALIBRATION_ROWS = 20_000
# Ordered labels act through a trend, a bend and a twist; more would mostly fit noise.
_ORDERED_DEGREE = 3
# The least share of a label in a component, relative to its share in the table.
_LEAST_RATIO = 1e-3
# Precisions of the Gaussian priors that hold a calibration to none: it takes about 30 rows to move
# a slope half way, and a few to move an intercept.
_SLOPE_PRECISION = 6
_INTERCEPT_PRECISION = 0.3
# No evidence counts for more than this log likelihood ratio, so that no label is impossible.
_STRONGEST = 30
_TOLERANCE = 0.01  # of a calibration's gradient, in standard errors


@dataclass(frozen=True)
class Label:
    """One column of L labels, which stand in the table as their positions 0 to L - 1."""

    column: int  # in the table
    start: int  # of its r contrasts in a latent row
    shares: Array  # (L,), among the observed cells
    contrasts: Array  # (L, r), with mean 0 and covariance I under those shares

    @classmethod
    def fit(cls, X: Array, column: int, start: int, ordered: bool) -> Self:
        """Build orthonormal contrasts: of polynomials in the rank, or of the indicators."""
        counts = np.bincount(X[~np.isnan(X[:, column]), column].astype(int))
        shares = counts / counts.sum()
        if ordered:
            ranks = shares.cumsum() - shares / 2 - 0.5
            basis = np.vander(ranks, min(len(shares), _ORDERED_DEGREE + 1), increasing=True)
        else:
            # Common labels first, so that renaming the labels changes nothing.
            indicators = np.eye(len(shares))[:, np.argsort(-counts, kind="stable")[:-1]]
            basis = np.column_stack([np.ones(len(shares)), indicators])
        roots = np.sqrt(shares)[:, None]
        orthonormal, triangle = np.linalg.qr(roots * basis)
        contrasts = orthonormal * np.sign(triangle.diagonal()) / roots
        return cls(column, start, shares, contrasts[:, 1:])

    @property
    def block(self) -> slice:
        """The columns of its contrasts in a latent row."""
        return slice(self.start, self.start + self.contrasts.shape[1])

    def encode(self, X: Array) -> Array:
        """Return the contrasts of each row; NaN for a gap, or for a label that is new."""
        positions = np.fmax(X[:, self.column], -1).astype(int)
        return np.vstack([self.contrasts, np.full(self.contrasts.shape[1], np.nan)])[positions]

    def decode(self, rows: Array) -> Array:
        """Return the positions of the labels in latent rows."""
        return cdist(rows[:, self.block], self.contrasts, "sqeuclidean").argmin(axis=1)

    def log_priors(self, means: Array, covariances: Array) -> Array:
        """Return log p(c) - log N(e_c), from the contrasts' moments in the whole population."""
        shares = self.shares * np.maximum(1 + means @ self.contrasts.T, _LEAST_RATIO)
        return np.log(shares) + self._distances(means, covariances) / 2

    def probabilities(self, log_priors: Array, means: Array, covariances: Array) -> Array:
        """Return (n, L), from the contrasts' moments given the rest of each row."""
        return softmax(log_priors - self._distances(means, covariances) / 2, axis=-1)

    def _distances(self, means: Array, covariances: Array) -> Array:
        """Squared Mahalanobis distances to each label, up to a term that all labels share."""
        solved = np.linalg.solve(covariances, self.contrasts.T)
        squares = np.einsum("lr,...rl->...l", self.contrasts, solved)
        return squares - 2 * (means[..., None, :] @ solved)[..., 0, :]


Labels = tuple[Label, ...]


class Calibration(NamedTuple):
    """A penalised logistic regression on the log likelihood ratios and the row (Platt scaling),

        q(c) ∝ share_c · (p(c) / share_c)^(1 - discount) · exp(slopes_c · [1, row]),

    stacked with the label's shares: p'(c) = weight · q(c) + (1 - weight) · share_c.
    """

    discount: float
    slopes: Array  # (L, 1 + columns of a row)
    weight: float = 1.0

    @classmethod
    def fit(cls, label: Label, probabilities: Array, rows: Array, positions: Array) -> Self:
        """Maximise the posterior of q, given each row's p and its true label."""
        design, evidence = _terms(label, probabilities, rows)
        truth = (positions == np.arange(len(label.shares))[:, None]).astype(float)
        offset = np.log(label.shares)[:, None] + evidence
        precisions = np.r_[_INTERCEPT_PRECISION, np.full(rows.shape[1], _SLOPE_PRECISION)]
        # Units in which the curvature is about 1, so that L-BFGS needs few steps.
        slope_units = (np.outer(label.shares, (design**2).sum(axis=0)) + precisions) ** -0.5
        discount_unit = ((probabilities.T * evidence**2).sum() / 4 + _SLOPE_PRECISION) ** -0.5

        def unpack(x: Array) -> tuple[float, Array]:
            return x[0] * discount_unit, x[1:].reshape(slope_units.shape) * slope_units

        def loss(x: Array) -> tuple[float, Array]:
            discount, slopes = unpack(x)
            logs = log_softmax(offset - discount * evidence + slopes @ design.T, axis=0)
            penalty = (np.vdot(precisions * slopes, slopes) + _SLOPE_PRECISION * discount**2) / 2
            errors = np.exp(logs) - truth
            by_discount = _SLOPE_PRECISION * discount - np.vdot(errors, evidence)
            by_slopes = errors @ design + precisions * slopes
            gradient = np.append(by_discount * discount_unit, by_slopes * slope_units)
            return penalty - np.vdot(logs, truth), gradient

        # The probabilities have seen these rows, so the discount may not be negative.
        bounds = Bounds(np.r_[0, np.full(slope_units.size, -np.inf)])
        start = np.zeros(1 + slope_units.size)
        best = minimize(loss, start, jac=True, bounds=bounds, options={"gtol": _TOLERANCE})
        return cls(*unpack(best.x))

    def stacked(self, label: Label, left_out: Array, rows: Array, positions: Array) -> Self:
        """Give q the weight with the least Brier score, from each row's leave-one-out p."""
        claimed = self.apply(label, left_out, rows) - label.shares
        actual = np.eye(len(label.shares))[positions] - label.shares
        weight = np.vdot(claimed, actual) / (np.vdot(claimed, claimed) + np.finfo(float).tiny)
        return self._replace(weight=float(weight.clip(0, 1)))

    def apply(self, label: Label, probabilities: Array, rows: Array) -> Array:
        """Return the calibrated probabilities p'."""
        design, evidence = _terms(label, probabilities, rows)
        logits = (1 - self.discount) * evidence + self.slopes @ design.T
        calibrated = softmax(np.log(label.shares)[:, None] + logits, axis=0).T
        return label.shares + self.weight * (calibrated - label.shares)


def _terms(label: Label, probabilities: Array, rows: Array) -> tuple[Array, Array]:
    """Return the design matrix, and the log likelihood ratios as (L, n), which sums faster."""
    design = np.column_stack([np.ones(len(rows)), rows])
    design[:, 1:][:, label.block] = 0
    return design, np.log(probabilities / label.shares + np.exp(-_STRONGEST)).T.copy()
