"""The fitted model, a weighted average of mixtures, and its answers for a chunk of rows."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import logsumexp
from scipy.stats import truncnorm

from skgprn._impute._conditioning import Mixture, condition
from skgprn._impute._marginals import NormalScores, Scaling, to_latent
from skgprn._runtime import Array


@dataclass(frozen=True)
class Member:
    """One mixture, over the standardised columns or their normal scores.

    Its methods take and return standardised values.
    """

    weight: float
    mixture: Mixture
    scores: NormalScores | None

    def moments(self, rows: Array, with_variances: bool) -> tuple[Array, Array]:
        """Return the conditional means of the gaps and, if asked for, their variances."""
        _, shares, means, variances, _ = condition(
            self.mixture, to_latent(self.scores, rows), with_variances or self.scores is not None
        )
        means += self.mixture.means[:, None]
        if self.scores is not None:
            gaps = np.isnan(rows)
            for column in np.flatnonzero(gaps.any(axis=0)).tolist():
                components, gappy_rows = np.nonzero(gaps[:, column] & (shares > 0))
                cells = components, gappy_rows, column
                means[cells], variances[cells] = self.scores.inverse_moments(
                    column, means[cells], variances[cells]
                )
        return _blend(shares, means, variances, with_variances)

    def log_density(self, rows: Array) -> Array:
        log_density = condition(self.mixture, to_latent(self.scores, rows)).log_density
        return log_density if self.scores is None else log_density + self.scores.log_jacobian(rows)

    def draw(self, rows: Array, bounds: Array, rng: np.random.Generator) -> Array:
        """Draw each row's gaps jointly, and again one by one where they leave the bounds."""
        latent = to_latent(self.scores, rows)
        given = condition(self.mixture, latent, with_variances=True)
        components = (given.shares.cumsum(axis=0)[:-1] < rng.random(len(rows))).sum(axis=0)
        chosen = (components, np.arange(len(rows)))
        centres = self.mixture.means[components]

        # Matheron's rule: an unconditional draw, plus the conditional mean of what it misses.
        noise = rng.standard_normal(rows.shape)
        for k in np.unique(components):
            root = np.linalg.cholesky(self.mixture.precisions[k], upper=True)
            noise[components == k] = solve_triangular(root, noise[components == k].T).T
        draws = centres + noise + condition(self.mixture, latent - noise).residuals[chosen]

        lower, upper = to_latent(self.scores, bounds)
        outside = np.nonzero(np.isnan(rows) & ((draws < lower) | (draws > upper)))
        if len(outside[0]):
            mean = (centres + given.residuals[chosen])[outside]
            std = np.sqrt(given.variances[chosen][outside])
            ends = (np.array([lower, upper])[:, outside[1]] - mean) / std
            draws[outside] = mean + std * truncnorm.ppf(rng.random(len(mean)), *ends)
        return draws if self.scores is None else self.scores.inverse(draws)


@dataclass(frozen=True)
class Model:
    """All that `fit` learns. Its methods take and return all columns, in the user's units."""

    n_rows: int
    scaling: Scaling
    members: tuple[Member, ...]
    bounds: Array  # (2, d), as the user gave them: draws are truncated to these
    limits: Array  # (2, d), with the automatic ones: fills and draws are clipped to these

    @property
    def weights(self) -> Array:
        return np.array([member.weight for member in self.members])

    @property
    def max_components(self) -> int:
        return max(len(member.mixture.weights) for member in self.members)

    def fill(self, X: Array) -> Array:
        """Return `X` with the conditional means in its gaps."""
        return self._complete(X, self._moments(X, False)[0])

    def std(self, X: Array) -> Array:
        std = self.scaling.spread(np.sqrt(self._moments(X, True)[1]))
        return np.where(np.isnan(X), std, 0)

    def draw(self, X: Array, rng: np.random.Generator) -> Array:
        """Return `X` with conditional draws in its gaps."""
        rows, bounds = self.scaling.standardise(X), self.scaling.rescale(self.bounds)
        choices = rng.choice(len(self.members), len(rows), p=self.weights)
        for index in np.unique(choices):
            rows[choices == index] = self.members[index].draw(rows[choices == index], bounds, rng)
        return self._complete(X, rows)

    def log_density(self, X: Array) -> Array:
        rows = self.scaling.standardise(X)
        by_member = [member.log_density(rows) + np.log(member.weight) for member in self.members]
        log_scales = np.log(self.scaling.scale[self.scaling.varying])
        return logsumexp(by_member, axis=0) - ~np.isnan(rows) @ log_scales

    def _moments(self, X: Array, with_variances: bool) -> tuple[Array, Array]:
        rows = self.scaling.standardise(X)
        if len(self.members) == 1:
            return self.members[0].moments(rows, with_variances)
        means, variances = zip(
            *(m.moments(rows, with_variances) for m in self.members), strict=True
        )
        shares = np.broadcast_to(self.weights[:, None], (len(means), len(rows)))
        return _blend(shares, np.array(means), np.array(variances), with_variances)

    def _complete(self, X: Array, rows: Array) -> Array:
        fills = np.minimum(np.maximum(self.scaling.restore(rows), self.limits[0]), self.limits[1])
        return np.where(np.isnan(X), fills, X)


def _blend(
    shares: Array, means: Array, variances: Array, with_variances: bool
) -> tuple[Array, Array]:
    """Mix over the first axis, by the law of total variance."""
    mean = means[0] if len(shares) == 1 else np.einsum("kn,knd->nd", shares, means)
    if not with_variances:
        return mean, np.empty(0)
    return mean, np.einsum("kn,knd->nd", shares, variances + (means - mean) ** 2)
