"""Chained equations with local residual draws (Morris, White and Royston, 2014).

One Gaussian knows only straight lines and constant spreads, which biases draws of skewed columns
when the gaps depend on other columns. So each column in turn is regressed on the others and their
normal scores. A gap i borrows the residual of a donor j, a row with a similar prediction:

    x_i = m_i + (x_j - m_j) s_i / s_j,

where the mean m is a linear spline in the prediction plus products of the strongest predictors, and
the spread s is a line in m. A label is drawn by discriminant analysis with its logistic
calibration, and a pile by a probit regression.
"""

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._impute.draws import choose
from skgprn._impute.labels import MAX_CALIBRATION_ROWS, Calibration, Label
from skgprn._impute.marginals import NormalScores
from skgprn._impute.model import Model
from skgprn._impute.outliers import outside
from skgprn._impute.piles import at, fit_probit
from skgprn._impute.relations import in_order
from skgprn._impute.shrinkage import Prior

# The chain starts from the Gaussian's draws, which are close. Calibrations cost most, so come last.
_N_SWEEPS = 5
_N_CALIBRATED_SWEEPS = 2
# With fewer observed rows for each coefficient, the residuals understate the spread.
_ROWS_PER_FEATURE = 10
_N_DONORS = 12  # Morris et al. advise about ten; a bootstrap sample repeats some
_KNOTS = (0.25, 0.75)  # quantiles of the prediction, so that each tail has its own slope
_N_INTERACTING = 4  # features whose products enter the mean,
_ROWS_PER_INTERACTING = 50  # if there are this many rows for each
_BOUND = 1.5  # in standard deviations; where a feature levels off, so that products stay tame
# A line can fall to 0, and residuals are divided by it. As a share of the average spread:
_LEAST_SPREAD = 0.25
_RIDGE = 0.3  # rows; it holds products that are nearly collinear
_JITTER = 1e-6  # in standard deviations; breaks ties among predictions at random


def refine(
    model: Model, rows: Array, drawn: Array, resampled: Array, prior: Prior, rng: Generator
) -> Array:
    """Return `drawn` with new draws in the gaps of `rows`, learned from the rows `resampled`."""
    gaps, n_features = np.isnan(rows), rows.shape[1] + len(model.marginals)
    chained = gaps.any(axis=0) & ((~gaps).sum(axis=0) >= _ROWS_PER_FEATURE * n_features)
    # Given all other columns, one in an exact relation cannot move.
    chained[in_order(model.relations)] = False
    labels = [label for label in model.labels if chained[label.start]]
    columns = np.flatnonzero(chained[: model.n_numbers]).tolist()
    if not labels and not (model.marginals and columns):
        return drawn
    chain, prior = _Chain(model, rows, drawn, rng), prior.widened(n_features)
    for sweep in range(_N_SWEEPS):
        chain.fit(resampled, prior)
        for label in labels:
            chain.draw_label(label, calibrate=sweep >= _N_SWEEPS - _N_CALIBRATED_SWEEPS)
        for column in columns:
            chain.draw_number(column)
    return chain.features[:, : rows.shape[1]]


class _Chain:
    """The state of the chain. Its features are the completed latent rows, and then the normal
    scores of the skewed columns. One precision matrix gives the regression of any on the others.
    """

    def __init__(self, model: Model, rows: Array, drawn: Array, rng: Generator) -> None:
        self.model, self.gaps, self.rng = model, np.isnan(rows), rng
        self.skewed = list(model.marginals)
        self.scores = NormalScores.fit(rows[:, self.skewed])
        self.features = np.hstack([drawn, self.scores.forward(drawn[:, self.skewed])])

    def fit(self, resampled: Array, prior: Prior) -> None:
        """Estimate the moments of the features from the rows `resampled`."""
        sample, self.resampled = self.features[resampled], resampled
        self.mean, self.covariance = sample.mean(axis=0), prior.covariance(sample)
        self.precision = np.linalg.inv(self.covariance)

    def draw_label(self, label: Label, calibrate: bool) -> None:
        """Draw the gaps of a label anew."""
        block, (gappy, pool) = label.block, self._split(label.start)
        priors = label.log_priors(self.mean[block], self.covariance[block, block])
        chances = label.probabilities(priors, *self._predict(self.features[gappy], block))
        if calibrate:
            seen = self.features[pool[:MAX_CALIBRATION_ROWS]]
            fitted = label.probabilities(priors, *self._predict(seen, block))
            calibration = Calibration.fit(label, fitted, seen, label.decode(seen))
            chances = calibration.apply(label, chances, self.features[gappy])
        self.features[gappy, block] = label.contrasts[choose(chances, self.rng)]

    def draw_number(self, column: int) -> None:
        """Draw the gaps of a number anew: first whether each is at a pile, and then the others."""
        model, features, rng = self.model, self.features, self.rng
        gappy, pool = self._split(column)
        own = [column]  # the features that are this column's
        if column in self.skewed:
            own.append(self.gaps.shape[1] + self.skewed.index(column))
            knots = self.scores.knots[self.skewed.index(column)]
        predictions, covariance = self._predict(features, own)
        values, unpiled = features[:, column].copy(), gappy.copy()
        ends = limits = model.scaling.rescale(model.limits)[:, column]
        if piles := model.piles.get(column):
            design, ends = np.column_stack([np.ones(len(values)), predictions]), piles.between
            for end in piles.ends:
                hits = at(values[pool], end)
                probits = design @ fit_probit(design[pool], hits)
                piled = unpiled & (probits > rng.normal(size=len(values)))
                values[piled], unpiled[piled], pool = end, False, pool[~hits]
        if len(pool):
            # Of the values and their scores, the one is drawn that the others explain better.
            best = int((covariance.diagonal() / self.covariance.diagonal()[own]).argmin())
            count = min(_N_INTERACTING, len(pool) // _ROWS_PER_INTERACTING)
            leading = features[:, self._strongest(own, best)[:count]]
            actual, predicted = features[:, own[best]], predictions[:, best]
            drawn, donors = _draw_locally(actual, predicted, leading, unpiled, pool, rng)
            drawn = np.interp(drawn, *knots[::-1]) if best else drawn
            values[unpiled] = np.where(outside(drawn, ends), values[donors], drawn)
        values = model.round(values[gappy].clip(*limits), column, to_support=True)
        features[gappy, column] = values
        if column in self.skewed:
            features[gappy, own[1]] = np.interp(values, *knots)

    def _split(self, column: int) -> tuple[Array, Array]:
        """Return the mask of a column's gaps, and the resampled rows in which it is observed."""
        gappy = self.gaps[:, column]
        return gappy, self.resampled[~gappy[self.resampled]]

    def _predict(self, features: Array, block: slice | list[int]) -> tuple[Array, Array]:
        """Return the block's conditional mean in each row, and its conditional covariance."""
        covariance = np.linalg.inv(self.precision[block][:, block])
        gain = self.precision[:, block] @ covariance
        return features[:, block] - features @ gain + self.mean @ gain, covariance

    def _strongest(self, block: list[int], member: int) -> Array:
        """Return the other features, ordered by their slopes for one member of the block."""
        slopes = np.linalg.solve(self.precision[block][:, block], self.precision[block])[member]
        order = np.argsort(-np.abs(slopes))
        return order[~np.isin(order, block)]


def _draw_locally(
    actual: Array, predicted: Array, leading: Array, gappy: Array, pool: Array, rng: Generator
) -> tuple[Array, Array]:
    """Return draws for the rows `gappy`, and their donors from `pool`."""
    hinges = np.maximum(predicted[:, None] - np.quantile(predicted[pool], _KNOTS), 0)
    leading = np.tanh(leading / _BOUND)
    first, second = np.triu_indices(leading.shape[1])
    basis = np.column_stack([predicted, hinges, leading, leading[:, first] * leading[:, second]])
    mean = predicted + _ridge_fit(basis, actual - predicted, pool)
    residuals, donors = actual - mean, _match(mean, gappy, pool, rng)
    least = _LEAST_SPREAD * np.abs(residuals[pool]).mean() + np.finfo(float).tiny
    spread = np.maximum(_ridge_fit(mean[:, None], np.abs(residuals), pool), least)
    return mean[gappy] + residuals[donors] * spread[gappy] / spread[donors], donors


def _ridge_fit(basis: Array, target: Array, pool: Array) -> Array:
    """Return the fitted values of all rows, from a ridge regression with an intercept on `pool`."""
    basis = basis - basis[pool].mean(axis=0)
    known = basis[pool]
    gram = known.T @ known + _RIDGE * np.eye(basis.shape[1])
    return target[pool].mean() + basis @ np.linalg.solve(gram, target[pool] @ known)


def _match(predicted: Array, gappy: Array, pool: Array, rng: Generator) -> Array:
    """For each gap, draw one of the rows in `pool` whose predictions are nearest in rank."""
    keys = predicted + rng.normal(0, _JITTER, len(predicted))
    pool = pool[np.argsort(keys[pool])]
    size = min(_N_DONORS, len(pool))
    first = (np.searchsorted(keys[pool], keys[gappy]) - size // 2).clip(0, len(pool) - size)
    return pool[first + rng.integers(size, size=len(first))]
