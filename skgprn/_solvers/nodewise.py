"""Solve each of many latents by itself, and join them row by row by expectation propagation.

A row's site on all K latents is replaced by one scalar site on each. Where the sites are diagonal,
as on the complete rows of a network with as many nodes as outputs, that is exact. Otherwise the
means are exact once the sites have settled, and the latents' posteriors count as independent.
"""

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._linalg import diagonal_blocks
from skgprn._solvers.contract import Evidence, Latents, Posterior, Sites, Solver

_MAX_SWEEPS = 25
_SETTLED = 0.005  # the root mean square of a sweep's change in the means, in their deviations
_DAMPING = 0.8  # of the sites' precisions, which all move at once and would overshoot
_UNCORRELATED = 1e-3  # the correlation within a site that counts as none


class NodewiseSolver(Solver):
    """`solvers` has one for each latent. It is empty for a network whose nodes are noise alone."""

    def __init__(self, latents: Latents, X: Array, solvers: list[Solver]) -> None:
        super().__init__(latents, X)
        self.solvers, self.is_cheap = solvers, not solvers
        self.name = solvers[0].name if solvers else "dense"

    @property
    def footprint(self) -> int:
        return sum(solver.footprint for solver in self.solvers)

    def _cavities(self, x: Array, scalars: list[Sites], grad: Array) -> tuple[Array, Array, float]:
        """Return the latents' means and variances (n, K) without each row's own site.

        The third result is the latents' total evidence, less each site's density under its cavity.
        """
        (mean, variance), total = np.empty((2, len(self.X), len(scalars))), 0.0
        for k, (solver, sites) in enumerate(zip(self.solvers, scalars, strict=True)):
            evidence = solver.evidence(x, sites, grad)
            error, spread = solver.left_out(x, sites, evidence)
            mean[:, k], noise = sites.values[:, 0] - error, sites.noise[:, 0, 0]
            variance[:, k] = np.maximum(spread - noise, 1e-12 * noise)
            total += evidence.value + 0.5 * (error**2 / spread + np.log(2 * np.pi * spread)).sum()
        return mean, variance, total

    def _scalar_sites(self, x: Array, sites: Sites) -> list[Sites]:
        """Return each latent's own sites, by parallel EP."""
        joint, identity = np.linalg.inv(sites.noise), np.eye(len(self.solvers))
        joint_linear, own = (joint @ sites.values[:, :, None])[:, :, 0], np.einsum("nkk->nk", joint)
        correlations = joint / np.sqrt(own[:, None] * own[:, :, None]) - identity
        if (np.abs(correlations) < _UNCORRELATED).all():
            return _split(own, own * sites.values)
        mean, variance = np.zeros(own.shape), np.ones(own.shape)
        precision, linear, proposals, changes = 0 * own, 0 * own, [], []
        for sweep in range(_MAX_SWEEPS):
            covariance = np.linalg.inv(joint + identity / variance[:, None])
            tilted_mean = (covariance @ (joint_linear + mean / variance)[:, :, None])[:, :, 0]
            tilted_variance = np.einsum("nkk->nk", covariance)
            slope = (tilted_mean - mean) / variance
            change = (precision * tilted_mean + slope - linear) * np.sqrt(tilted_variance)
            wanted = np.maximum(1 / tilted_variance - 1 / variance, 1e-6)
            precision += (_DAMPING if sweep else 1.0) * (wanted - precision)
            linear = precision * tilted_mean + slope
            if sweep:  # the first cavities were only a guess
                if np.mean(change**2) < _SETTLED**2:
                    break
                proposals.append(linear / precision)
                changes.append(change)
                linear = precision * _anderson_mix(proposals, changes)
            mean, variance, _ = self._cavities(x, _split(precision, linear), np.zeros(len(x)))
        return _split(precision, linear)

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        grad = np.zeros(len(x)) if grad is None else grad
        mean, variance, value = self._cavities(x, self._scalar_sites(x, sites), grad)
        spread = sites.noise + diagonal_blocks(variance)
        precision, error = np.linalg.inv(spread), sites.values - mean
        alpha = (precision @ error[:, :, None])[:, :, 0]
        value -= 0.5 * (np.vdot(alpha, error) + np.linalg.slogdet(2 * np.pi * spread)[1].sum())
        return Evidence.with_blocks(value, alpha, precision)

    def posterior(self, x: Array, sites: Sites) -> Posterior:
        scalars = self._scalar_sites(x, sites)
        pairs = zip(self.solvers, scalars, strict=True)
        return _Independent([solver.posterior(x, own) for solver, own in pairs], scalars)

    def draws(
        self, x: Array, sites: Sites, posterior: Posterior, X: Array, count: int, rng: Generator
    ) -> Array:
        assert isinstance(posterior, _Independent)
        out = np.empty((count, len(X), len(self.solvers)))
        for k, solver in enumerate(self.solvers):
            out[:, :, [k]] = solver.draws(x, posterior.sites[k], posterior.parts[k], X, count, rng)
        return out


def _anderson_mix(proposals: list[Array], changes: list[Array]) -> Array:
    """Return the affine mix of the proposals for which that of their changes is least.

    This is Anderson's (1965) acceleration. Plain steps diverge if a row ties many latents closely.
    """
    differences = np.diff(changes, axis=0).reshape(len(changes) - 1, changes[-1].size)
    weights = np.linalg.lstsq(differences.T, changes[-1].ravel())[0]
    return proposals[-1] - np.tensordot(weights, np.diff(proposals, axis=0), 1)


def _split(precision: Array, linear: Array) -> list[Sites]:
    """Return each latent's sites, given their natural parameters (n, K)."""
    pairs = zip((linear / precision).T, 1 / precision.T, strict=True)
    return [Sites(values[:, None], noise[:, None, None]) for values, noise in pairs]


class _Independent(Posterior):
    """Each latent's own posterior, and the sites that gave it."""

    def __init__(self, parts: list[Posterior], sites: list[Sites]) -> None:
        self.parts, self.sites = parts, sites

    def means(self, X: Array) -> Array:
        return np.reshape([part.means(X) for part in self.parts], (len(self.parts), len(X), 1)).T

    def marginals(self, X: Array) -> tuple[Array, Array]:
        mean, variance = np.empty((2, len(X), len(self.parts)))
        for k, part in enumerate(self.parts):
            mean[:, k], variance[:, k] = map(np.ravel, part.marginals(X))
        return mean[None], diagonal_blocks(variance)

    def joint(self, X: Array) -> tuple[Array, Array]:
        shape = len(X), len(self.parts)
        mean, covariance = np.empty((1, *shape)), np.zeros(shape * 2)
        for k, part in enumerate(self.parts):
            mean[:, :, k, None], covariance[:, k, None, :, k, None] = part.joint(X)
        return mean, covariance
