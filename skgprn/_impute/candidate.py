"""One Gaussian mixture over latent rows or, as a Gaussian copula, over their normal scores.

A latent row holds the standardised numbers that vary, the contrasts of each label, and then any
context. With responsibilities r_k, and each component's conditional mean m_k and variance v_k, a
gap has

    mean = Σ r_k m_k,    variance = Σ r_k (v_k + (m_k - mean)²).
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._impute.conditioning import Conditional, Mixture, condition
from skgprn._impute.conflicts import condition_robustly
from skgprn._impute.em import subsample
from skgprn._impute.labels import Calibration, Label, Labels
from skgprn._impute.marginals import NormalScores, to_latent
from skgprn._impute.piles import Piles, with_marks

_MAX_JOINT_CELLS = 2**22  # 32 MB for the covariances of a label's contrasts
_MAX_CALIBRATION_WORK = 2**31  # multiplications; a row costs the cube of its contrasts
# A component with a smaller responsibility, relative to the greatest, is skipped for labels.
_LEAST_RESPONSIBILITY = 1e-3
_MAX_PILE_ROWS = 2_000  # enough for the few coefficients of a column's piles
_N_PILE_FOLDS = 10  # beyond this many columns with piles, several are hidden at once


@dataclass(frozen=True)
class Candidate:
    """A mixture with its weight in the model. Its methods take latent rows."""

    weight: float
    mixture: Mixture
    scores: NormalScores | None
    calibrations: dict[int, Calibration] = field(default_factory=dict)  # by the label's column
    piles: dict[int, Piles] = field(default_factory=dict)  # by the latent column

    def moments(self, rows: Array, with_variances: bool) -> tuple[Array, Array]:
        """Return the conditional means of the gaps and, if asked for, their variances."""
        if not self.piles:
            return self._plain_moments(rows, with_variances)
        features, variances = self.pile_features(rows)
        means = features[:, : rows.shape[1]].copy()
        for column, piles in self.piles.items():
            cells = np.flatnonzero(np.isnan(rows[:, column])), column
            means[cells], variances[cells] = piles.moments(features[cells[0]], variances[cells])
        return means, variances

    def pile_features(self, rows: Array) -> tuple[Array, Array]:
        """Return the filled rows with the marks of their piles, and the variances of the gaps."""
        means, variances = self._plain_moments(rows, True)
        filled = np.where(np.isnan(rows), means, rows)
        return with_marks(filled, rows, self.piles.values()), variances

    def with_piles(self, piles: dict[int, Piles], rows: Array, shrinkage: float) -> Self:
        """Fit these piles to rows that the mixture was fitted to, hiding each column in turn."""
        if not piles:
            return self
        unfitted, fitted = replace(self, piles=piles), dict(piles)
        n_observed, rows = (~np.isnan(rows)).sum(axis=0), subsample(rows, _MAX_PILE_ROWS)
        # To first order, leaving a row out takes leverage times residual from its prediction.
        leverages = np.minimum(rows.shape[1] / (1 + n_observed + shrinkage), 0.5)
        for fold in range(min(len(piles), _N_PILE_FOLDS)):
            columns, hidden = list(piles)[fold::_N_PILE_FOLDS], rows.copy()
            hidden[:, columns] = np.nan
            features, variances = unfitted.pile_features(hidden)
            for j in columns:
                seen = ~np.isnan(rows[:, j])
                values, known = rows[seen, j], features[seen]
                known[:, j] -= leverages[j] * (values - known[:, j])
                fitted[j] = piles[j].fitted(values, known, variances[seen, j])
        return replace(self, piles=fitted)

    def _plain_moments(self, rows: Array, with_variances: bool) -> tuple[Array, Array]:
        """Return the moments of the gaps under the mixture alone, without the two-part model."""
        scores, latent = self.scores, to_latent(self.scores, rows)
        given, _ = condition_robustly(self.mixture, latent, with_variances or scores is not None)
        means, variances = given.residuals, given.variances
        means += self.mixture.means[:, None]
        if scores is not None:
            gaps = np.isnan(rows[:, : len(scores.knots)])
            for column in np.flatnonzero(gaps.any(axis=0)).tolist():
                k, row = np.nonzero(gaps[:, column] & (given.responsibilities > 0))
                cells = k, row, column
                moments = scores.inverse_moments(column, means[cells], variances[cells])
                means[cells], variances[cells] = moments
        return mix(given.responsibilities, means, variances, with_variances)

    def probabilities(self, rows: Array, label: Label) -> Array:
        """Return (n, L): the label's probabilities given the rest of each row."""
        (result,), filled = self._discriminate(rows, label)
        calibration = self.calibrations.get(label.column)
        return result if calibration is None else calibration.apply(label, result, filled)

    def log_density(self, rows: Array, labels: Labels) -> Array:
        """Return the log density of the numbers, and of each label given all before it."""
        known = rows.copy()
        for label in labels:
            known[:, label.block] = np.nan
        total = condition(self.mixture, to_latent(self.scores, known)).log_density
        for label in labels:
            seen = ~np.isnan(rows[:, label.start])
            chances = self.probabilities(known[seen], label)
            chances = chances[np.arange(seen.sum()), label.decode(rows[seen])]
            total[seen] += np.log(np.maximum(chances, np.finfo(float).tiny))
            known[:, label.block] = rows[:, label.block]
        return total if self.scores is None else total + self.scores.log_jacobian(rows)

    def calibrated(self, rows: Array, labels: Labels, n_observed: Array) -> Self:
        """Learn each label's calibration from rows that the mixture was fitted to."""
        calibrations = {}
        for label in labels:
            shown = rows[~np.isnan(rows[:, label.start])]
            work = len(shown) * label.contrasts.shape[1] ** 3
            shown = shown[:: 1 + work // _MAX_CALIBRATION_WORK]
            positions = label.decode(shown)
            (fitted, left_out), filled = self._discriminate(shown, label, n_observed[label.column])
            calibration = Calibration.fit(label, fitted, filled, positions)
            calibrations[label.column] = calibration.stacked(label, left_out, filled, positions)
        return replace(self, calibrations=calibrations)

    def _discriminate(self, rows: Array, label: Label, n_fitted: int = 0) -> tuple[Array, Array]:
        """Return a stack of the label's (n, L) uncalibrated probabilities, and the filled rows.

        If the rows are among `n_fitted` that showed the label to EM, the stack has a second table,
        as if each row had been left out. To first order, that takes leverage times residual from
        its prediction.
        """
        block, mixture = label.block, self.mixture
        result = np.zeros((2 if n_fitted else 1, len(rows), len(label.shares)))
        filled, centres = np.empty(rows.shape), mixture.means[:, block]
        priors = label.log_priors(centres, mixture.covariances[:, block, block])
        size = _MAX_JOINT_CELLS // (len(mixture.weights) * label.contrasts.size)
        for part in chunks(len(rows), size):
            rest = to_latent(self.scores, rows[part]).copy()
            rest[:, block] = np.nan
            given, broken = condition_robustly(mixture, rest, joint=block)
            weights = given.responsibilities
            k, row = np.nonzero(weights > _LEAST_RESPONSIBILITY * weights.max(axis=0))
            means = (centres[k] + given.residuals[k, row, block])[None]
            if n_fitted:
                leverage = self._leverage(given, n_fitted)[k, row, None]
                means = np.vstack([means, means - leverage * (rows[part][row, block] - means)])
            row_priors = priors[k]
            if broken.any():
                noisy = label.log_priors(centres, mixture.with_noise.covariances[:, block, block])
                row_priors = np.where(broken[row, None], noisy[k], row_priors)
            chances = label.probabilities(row_priors, means, given.covariances[k, row])
            for table, own in zip(result, chances, strict=True):
                np.add.at(table[part], row, weights[k, row, None] * own)
            filled[part] = np.einsum("kn,knd->nd", weights, given.residuals)
            filled[part] += weights.T @ mixture.means
        result /= result.sum(axis=2, keepdims=True)
        return result, with_marks(filled, rows, self.piles.values())

    def _leverage(self, given: Conditional, n_fitted: int) -> Array:
        """Return (K, n): (1 + squared Mahalanobis distance) / rows, within each component."""
        distances = (given.residuals @ self.mixture.precisions * given.residuals).sum(axis=2)
        return given.responsibilities * (1 + distances) / (n_fitted * self.mixture.weights[:, None])


def mix(weights: Array, means: Any, variances: Any, with_variances: bool) -> tuple[Array, Array]:
    """Mix K tables of means and variances by (K, n) weights, by the law of total variance."""
    mean = means[0] if len(weights) == 1 else np.einsum("kn,knd->nd", weights, means)
    if not with_variances:
        return mean, np.empty(0)
    return mean, np.einsum("kn,knd->nd", weights, variances + (means - mean) ** 2)
