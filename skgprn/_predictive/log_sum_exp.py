"""Predictions of the log-sum-exp model, from its sampled components."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from skgprn._jit import jit
from skgprn._likelihoods.counts import draw_counts
from skgprn._likelihoods.log_sum_exp import soft_maximum
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Detail, LatentPredictor, Predictor, as_correlation, draw_sources
from skgprn._predictive.mixtures import CountMixture, Mixture, NoisyPoints, PointMixture
from skgprn._runtime import Array, Caching
from skgprn._solvers import Sites, Solver
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.low_rank import LowRankSolver
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels._terms import Terms, diagonal

_POINTS = 2048  # mixture components for each row
_JITTER = 1e-8


@jit
def _at_points(means: Array, deviations: Array, points: Array, eta: Array) -> Array:
    """Return the components (K, n, S, J) at the points, in units of η."""
    out = np.empty((len(means), means.shape[2], *points.shape[1:]))
    for k in range(len(means)):
        for i in range(means.shape[2]):
            for s in range(len(eta)):
                mean, deviation = means[k, s, i] / eta[s], deviations[k, s, i] / eta[s]
                for j in range(points.shape[2]):
                    out[k, i, s, j] = mean + deviation * points[k, s, j]
    return out


class Component(LatentPredictor):
    """One zero-mean GP, known in each state at the solver's rows: `values` is (S, n)."""

    def __init__(self, terms: Terms, X: Array, states: Array, values: Array) -> None:
        x = states.mean(axis=0)
        self.jitter = _JITTER * diagonal(terms, x, X)[0].mean()
        choice = SolverChoice(budget=Budget.EACH_DRAW, latent_draws=True)
        solver: Solver = choice.build([terms], X, x, np.array([1e4 * self.jitter]))
        if isinstance(solver, LowRankSolver):  # its inducing rows tell as much as all of them
            position = {row.tobytes(): i for i, row in enumerate(X)}
            rows = [position[row.tobytes()] for row in solver.inducing[0]]
            solver, values = DenseSolver([terms], X[rows]), values[:, rows]
        super().__init__(solver, states)
        self.values = values

    def sites(self, state: int) -> Sites:
        values = self.values[state]
        return Sites(values[:, None], np.full((len(values), 1, 1), self.jitter))


@dataclass(frozen=True, eq=False)
class LogSumExpPredictor(Caching, Predictor):
    """`centre + unit · η lse(F / η)` is the function, or the log rate for counts.

    `unit` is negative for dips. `spread` (S,) holds the noise variances or the sizes.
    """

    components: list[Component]
    means: Array  # (K, S)
    eta: Array  # (S,)
    centre: float
    unit: float
    counts: bool
    spread: Array | None
    exposure: int | None

    @cached_property
    def _points(self) -> Array:
        """Return stratified normal draws (K, S, J) that differ between the states."""
        n_components, n_states = self.means.shape
        n_points, rng = -(-_POINTS // n_states), np.random.default_rng(0)
        within = np.array([rng.permutation(n_states) for _ in range(n_components)])
        levels = (np.arange(n_points) + (within[:, :, None] + 0.5) / n_states) / n_points
        return ndtri(rng.permuted(levels, axis=2))

    def _batches(self, X: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Yield rows with the components' means and deviations (K, S, n)."""
        batches = (c.latent_batches(X, _POINTS * 32 * len(self.means)) for c in self.components)
        for parts in zip(*batches, strict=True):
            means = np.array([mean[0] for _, mean, _ in parts]) + self.means[:, :, None]
            yield parts[0][0], means, np.sqrt(np.array([v[0, 0] for *_, v in parts]).clip(0))

    def _spread_out(self, means: Array, deviations: Array) -> tuple[Array, Array]:
        """Return the function (S, J, n) and the shares (K, S, J, n) at the quadrature points.

        Each row's points are next to each other in memory, where sums and sorts want them.
        """
        F = _at_points(*map(np.ascontiguousarray, (means, deviations)), self._points, self.eta)
        z, shares = soft_maximum(F.reshape(len(F), -1).T, 1.0)
        z = z.reshape(len(F[0]), -1) * np.repeat(self.eta, F.shape[3])
        z, shares = z.reshape(F.shape[1:]), shares.T.reshape(F.shape)
        return z.transpose(1, 2, 0), shares.transpose(0, 2, 3, 1)

    def _rate(self, z: Array, X: Array) -> Array:
        exposure = 1.0 if self.exposure is None else X[:, self.exposure]
        return np.exp(np.clip(self.centre + self.unit * z, -300, 100)) * exposure

    def _mixture(self, z: Array, X: Array, noise: bool) -> Mixture:
        spread = None if self.spread is None else np.repeat(self.spread, z.shape[1])[:, None, None]
        z = z.reshape(-1, len(X))
        if self.counts and noise:
            return CountMixture(self._rate(z, X)[:, :, None], spread)
        if self.counts:
            return PointMixture(self._rate(z, X)[:, :, None])
        if not noise:
            return PointMixture((self.centre + self.unit * z)[:, :, None])
        assert spread is not None
        scale = Scale(np.array([self.centre]), np.array([abs(self.unit)]), {})
        return NoisyPoints(np.sign(self.unit) * z[:, :, None], spread, scale)

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        for rows, means, deviations in self._batches(X):
            yield self._mixture(self._spread_out(means, deviations)[0], X[rows], noise)

    def component_moments(self, X: Array) -> tuple[Array, Array]:
        """Return the components' means and deviations (n, K): counts, or in the units of y."""
        centres, spreads = np.empty((2, len(X), len(self.components)))
        for rows, means, deviations in self._batches(X):
            if self.counts:
                z, shares = self._spread_out(means, deviations)
                parts = shares * self._rate(z, X[rows])
                centres[rows], spreads[rows] = parts.mean(axis=(1, 2)).T, parts.std(axis=(1, 2)).T
            else:
                centres[rows] = self.centre + self.unit * means.mean(axis=1).T
                variance = means.var(axis=1) + (deviations**2).mean(axis=1)
                spreads[rows] = abs(self.unit) * np.sqrt(variance).T
        return centres, spreads

    def correlation(self, X: Array, noise: bool) -> Array:
        """Within each state the function is linearised in the components."""
        centres, slopes, variances = [], [], []
        for rows, means, deviations in self._batches(X):
            z, shares = self._spread_out(means, deviations)
            value = self._rate(z, X[rows]) if self.counts else z
            centres.append(value.mean(axis=1))
            slopes.append((shares * (value if self.counts else 1.0)).mean(axis=2))
            spreads = [self._mixture(z, X[rows], n).moments()[1][:, 0] for n in (False, noise)]
            variances.append(spreads[0] / (spreads[1] + 1e-300))
        apart = np.concatenate(centres, axis=1)
        apart -= apart.mean(axis=0)
        covariance = apart.T @ apart
        for component, own in zip(self.components, np.concatenate(slopes, axis=2), strict=True):
            for state, slope in enumerate(own):
                covariance += component.posterior(state).covariance(X)[:, 0, :, 0] * np.outer(
                    slope, slope
                )
        shared = np.concatenate(variances)
        correlation = as_correlation(covariance) * np.outer(shared, shared)
        np.fill_diagonal(correlation, 1.0)
        return correlation[:, :, None]

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        out = np.empty((count, len(X)))
        for state, which in draw_sources(len(self.eta), count, rng):
            F = np.array(
                [c.latent_draws(state, X, len(which), rng)[:, :, 0] for c in self.components]
            )
            F = F.reshape(len(F), -1).T + self.means[:, state]
            z = soft_maximum(F, self.eta[state])[0].reshape(len(which), -1)
            spread = None if self.spread is None else self.spread[state]
            if self.counts:
                out[which] = (
                    draw_counts(self._rate(z, X), spread, rng) if noise else self._rate(z, X)
                )
            else:
                assert spread is not None
                z += noise * np.sqrt(spread) * rng.standard_normal(z.shape)
                out[which] = self.centre + self.unit * z
        return out[:, :, None]
