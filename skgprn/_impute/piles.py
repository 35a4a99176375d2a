"""Columns whose values pile up at a floor or a ceiling, as a two-part model (Cragg, 1971).

A pile stands for an interval of a latent Gaussian, so its probability is a probit regression. The
values between the piles have a linear regression of their own. Both start from the cell's
conditional mean m and deviation s, and add the features f that say more of the piles than m:

    P(pile) = Φ(β · [1, (m - pile) / s, f]),    E[x | no pile] = m + s γ · [1, m, f].

A flag is a pile and one other value. A rating has a pile at each end.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import ndtr

from skgprn._arrays import Array
from skgprn._quadrature.truncated import truncated_normal

ROUNDING = 1e-5  # in standard deviations; what float32 may do to a pile's value
_FARTHEST = 30  # deviations from a pile; beyond, a probit is saturated
_LEAST_VARIANCE = 1e-12  # keeps a divisor from 0
_MOST_SHIFT = 5  # deviations from the Gaussian's mean, so that a cell it is sure of stays exact
_MAX_FEATURES = 8
# Of the Gaussian priors on the coefficients: vague for the intercept, and a row's worth for others.
_INTERCEPT_PRECISION = 0.1
_MAX_NEWTON_STEPS = 30
_TOLERANCE = 0.01  # of the log posterior


@dataclass(frozen=True)
class Piles:
    """The two parts of one latent column."""

    column: int
    ends: Array  # (k,): the one or two piles
    between: Array  # (2,): the range of the other values, which is open where there is no pile
    # The positions of f among the columns of `with_marks`.
    features: Array = field(default_factory=lambda: np.empty(0, int))
    # (k, 2 + f), β. The second is given that the cell is not at the first pile.
    probits: Array = field(default_factory=lambda: np.empty(0))
    slopes: Array = field(default_factory=lambda: np.empty(0))  # (2 + f,), γ
    spread: float = 1.0  # of the other values around their mean, in units of s

    @classmethod
    def of(cls, column: int, ends: Array, values: Array) -> Self:
        """Return unfitted piles. `ends` are the floor and the ceiling; one may be infinite."""
        closed = np.isfinite(ends)
        others = values[(values > ends[0] + ROUNDING) & (values < ends[1] - ROUNDING)]
        if not len(others):  # a flag
            return cls(column, ends[closed][:1], ends[closed][[-1, -1]])
        return cls(column, ends[closed], np.where(closed, [others.min(), others.max()], ends))

    def fitted(self, x: Array, features: Array, variance: Array) -> Self:
        """Fit to the values `x`, from features and variances that were found without them."""
        mean, std = features[:, self.column], np.sqrt(variance + _LEAST_VARIANCE)
        hits = at(x[:, None], self.ends)
        side = hits @ [1, -1][: len(self.ends)]  # 1 at the first pile, -1 at the second, else 0
        chosen = _select_features(features, mean, side)
        probits, left = [], np.ones(len(x), bool)
        for end, hit in zip(self.ends, hits.T, strict=True):
            design = _design(_distance(mean, std, end), features[:, chosen])
            probits.append(fit_probit(design[left], hit[left]))
            left &= ~hit
        design, errors = _design(mean, features[:, chosen])[left], ((x - mean) / std)[left]
        slopes = np.linalg.solve(design.T @ design + _prior(design), design.T @ errors)
        spread = np.sqrt((np.sum((errors - design @ slopes) ** 2) + 1) / max(len(errors) - 1, 1))
        return replace(
            self, features=chosen, probits=np.array(probits), slopes=slopes, spread=float(spread)
        )

    def parts(self, features: Array, variance: Array) -> tuple[Array, Array, Array]:
        """Return the probabilities of each pile and of none, and the moments given none."""
        mean, std = features[:, self.column], np.sqrt(variance + _LEAST_VARIANCE)
        features = features[:, self.features]
        chances = np.ones((len(mean), len(self.ends) + 1))
        for k, (end, probit) in enumerate(zip(self.ends, self.probits, strict=True)):
            score = _design(_distance(mean, std, end), features) @ probit
            chances[:, k] *= ndtr(score)
            chances[:, k + 1 :] *= ndtr(-score)[:, None]
        mean = (mean + std * (_design(mean, features) @ self.slopes)).clip(*self.between)
        widest = np.diff(self.between) ** 2 / 4  # the largest variance within that range
        return chances, mean, np.minimum(variance * self.spread**2, widest)

    def moments(self, features: Array, variance: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of each row's cell."""
        plain, reach = features[:, self.column], _MOST_SHIFT * np.sqrt(variance)
        chances, mean, variance = self.parts(features, variance)
        values = np.column_stack([np.tile(self.ends, (len(mean), 1)), mean])
        mean = (chances * values).sum(axis=1).clip(plain - reach, plain + reach)
        mean = mean.clip(values.min(axis=1), values.max(axis=1))
        between = (chances * (values - mean[:, None]) ** 2).sum(axis=1)
        return mean, between + chances[:, -1] * variance


def at(values: Array, piles: Array) -> Array:
    """Whether the values equal the piles, but for rounding."""
    return np.abs(values - piles) < ROUNDING


def with_marks(filled: Array, rows: Array, piles: Iterable[Piles]) -> Array:
    """Append a column for each pile: 1 where a row is at it, -1 where not, and 0 for a gap."""
    columns = [(rows[:, [own.column]], own.ends) for own in piles]
    marks = [np.where(np.isnan(values), 0, 2 * at(values, ends) - 1) for values, ends in columns]
    return np.hstack([filled, *marks])


def fit_probit(design: Array, hits: Array) -> Array:
    """Return the posterior mode of a probit regression whose first column is the intercept."""
    low, high = np.where(hits, 0, -np.inf), np.where(hits, np.inf, 0)
    prior, coefficients = _prior(design), np.zeros(design.shape[1])
    for _ in range(_MAX_NEWTON_STEPS):
        _, slope, curvature = truncated_normal(low, high, design @ coefficients, np.ones(1))
        gradient = slope @ design - prior @ coefficients
        step = np.linalg.solve(prior - design.T * curvature @ design, gradient)
        coefficients += step
        if step @ gradient < _TOLERANCE:
            break
    return coefficients


def _prior(design: Array) -> Array:
    """Return the prior precision of the coefficients."""
    return np.diag(np.r_[_INTERCEPT_PRECISION, np.ones(design.shape[1] - 1)])


def _design(first: Array, others: Array) -> Array:
    return np.column_stack([np.ones(len(first)), first, others])


def _distance(mean: Array, std: Array, end: float) -> Array:
    return ((mean - end) / std).clip(-_FARTHEST, _FARTHEST)


def _select_features(features: Array, mean: Array, side: Array) -> Array:
    """Return the features whose partial correlation with `side` passes the extended BIC."""
    basis = np.linalg.qr(np.column_stack([np.ones(len(mean)), mean])).Q
    both = np.column_stack([side, features])
    both -= basis @ (basis.T @ both)
    both /= np.linalg.norm(both, axis=0) + ROUNDING
    scores = len(both) * (both[:, 0] @ both[:, 1:]) ** 2
    best = np.argsort(-scores)[:_MAX_FEATURES]
    return best[scores[best] > np.log1p(len(both) * len(scores) ** 2)]
