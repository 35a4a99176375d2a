"""Solve each of many latents by itself, and join them row by row by expectation propagation.

A row's site on all K latents is replaced by one scalar site on each. Where the sites are diagonal,
as on the complete rows of a network with as many nodes as outputs, that is exact. Otherwise the
means are exact once the sites have settled, and the latents' posteriors count as independent.
"""

from typing import NamedTuple

import numpy as np

from skgprn._runtime import Array
from skgprn._solvers.contract import Evidence, Latents, Posterior, Sites, Solver

_MAX_SWEEPS = 25
_SETTLED = 0.01  # the root mean square of a sweep's change in the means, in their deviations
_DAMPING = 0.8  # all sites move at once, and full steps would overshoot
_UNCORRELATED = 1e-3  # the correlation within a site that counts as none


class _Cavities(NamedTuple):
    """The latents' moments (n, K) without each row, and the evidence of all but the rows' terms."""

    mean: Array
    variance: Array
    evidence: float


class NodewiseSolver(Solver):
    """`solvers` has one for each latent."""

    def __init__(self, latents: Latents, X: Array, solvers: list[Solver]) -> None:
        super().__init__(latents, X)
        self.solvers, self.name = solvers, solvers[0].name

    @property
    def footprint(self) -> int:
        return sum(solver.footprint for solver in self.solvers)

    def _cavities(self, x: Array, scalars: list[Sites], grad: Array) -> _Cavities:
        (mean, variance), total = np.empty((2, len(self.X), len(scalars))), 0.0
        for k, (solver, sites) in enumerate(zip(self.solvers, scalars, strict=True)):
            evidence = solver.evidence(x, sites, grad)
            error, spread = solver.left_out(x, sites, evidence)
            mean[:, k], noise = sites.values[:, 0] - error, sites.noise[:, 0, 0]
            variance[:, k] = np.maximum(spread - noise, 1e-12 * noise)
            total += evidence.value + 0.5 * (error**2 / spread + np.log(2 * np.pi * spread)).sum()
        return _Cavities(mean, variance, total)

    def _scalar_sites(self, x: Array, sites: Sites) -> list[Sites]:
        def split(precision: Array, linear: Array) -> list[Sites]:
            pairs = zip((linear / precision).T, 1 / precision.T, strict=True)
            return [Sites(values[:, None], noise[:, None, None]) for values, noise in pairs]

        joint, identity = np.linalg.inv(sites.noise), np.eye(len(self.solvers))
        pull, own = (joint @ sites.values[:, :, None])[:, :, 0], np.einsum("nkk->nk", joint)
        if (
            np.abs(joint / np.sqrt(own[:, None] * own[:, :, None]) - identity) < _UNCORRELATED
        ).all():
            return split(own, own * sites.values)
        mean, variance, step = np.zeros(own.shape), np.ones(own.shape), 1.0
        precision, linear, last = 0 * own, 0 * own, np.inf * own
        for _ in range(_MAX_SWEEPS):
            spread = np.linalg.inv(joint + identity / variance[:, None])
            tilted = (spread @ (pull + mean / variance)[:, :, None])[:, :, 0]
            narrowed = np.einsum("nkk->nk", spread)
            wanted = np.maximum(1 / narrowed - 1 / variance, 1e-6)
            precision += step * (wanted - precision)
            linear += step * (wanted * tilted + (tilted - mean) / variance - linear)
            if np.mean((tilted - last) ** 2 / narrowed) < _SETTLED**2:
                break
            mean, variance, _ = self._cavities(x, split(precision, linear), np.zeros(len(x)))
            last, step = tilted, _DAMPING
        return split(precision, linear)

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        grad = np.zeros(len(x)) if grad is None else grad
        mean, variance, value = self._cavities(x, self._scalar_sites(x, sites), grad)
        spread = sites.noise + variance[:, None] * np.eye(len(self.solvers))
        precision, error = np.linalg.inv(spread), sites.values - mean
        alpha = (precision @ error[:, :, None])[:, :, 0]
        value -= 0.5 * (np.vdot(alpha, error) + np.linalg.slogdet(2 * np.pi * spread)[1].sum())
        outer = alpha[:, :, None] * alpha[:, None]
        return Evidence(value, alpha, precision, 0.5 * (outer - precision))

    def posterior(self, x: Array, sites: Sites) -> Posterior:
        scalars = self._scalar_sites(x, sites)
        pairs = zip(self.solvers, scalars, strict=True)
        return _Independent([solver.posterior(x, own) for solver, own in pairs], scalars)

    def smooth(self, x: Array, noise: Array, vectors: Array, X: Array) -> Array:
        return np.vstack([self.posterior(x, Sites(values, noise)).means(X) for values in vectors])

    def draws(
        self, x: Array, sites: Sites, posterior: Posterior, X: Array, count: int,
        rng: np.random.Generator,
    ) -> Array:  # fmt: skip
        assert isinstance(posterior, _Independent)
        each = zip(self.solvers, posterior.sites, posterior.parts, strict=True)
        return np.dstack([solver.draws(x, *own, X, count, rng) for solver, *own in each])  # type: ignore[call-arg,arg-type]


class _Independent(Posterior):
    def __init__(self, parts: list[Posterior], sites: list[Sites]) -> None:
        self.parts, self.sites = parts, sites

    def means(self, X: Array) -> Array:
        return np.dstack([part.means(X) for part in self.parts])

    def marginals(self, X: Array) -> tuple[Array, Array]:
        means, variances = zip(*(part.marginals(X) for part in self.parts), strict=True)
        return np.dstack(means), np.dstack(variances) * np.eye(len(self.parts))

    def covariance(self, X: Array) -> Array:
        out = np.zeros((len(X), len(self.parts)) * 2)
        for k, part in enumerate(self.parts):
            out[:, k, :, k] = part.covariance(X)[:, 0, :, 0]
        return out
