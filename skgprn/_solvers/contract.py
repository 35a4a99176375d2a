"""The contract between inference and the solvers.

There are K independent zero-mean GPs, the latents, at n rows. Each row has a *site*: a
pseudo-observation `values[i] ~ N(f[i], noise[i])` of its K latent values. With C the prior
covariance plus the sites' noise, a solver gives the evidence `log N(values | 0, C)`, its gradient,
and the posterior at new rows. It never learns which model made the sites.

Vectors over all rows and latents have shape (n, K), and several of them (c, n, K).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array, chunks
from skgprn._linalg import multiply_blocks, symmetric_root
from skgprn._solvers.simulation import draw_prior
from skgprn.kernels._terms import Latents

# Given the adjoint of a prior draw, returns that of its white noise, and adds to `grad` if given.
DrawAdjoint: TypeAlias = Callable[[Array, Array | None], Array]

MAX_JOINT = 12_000  # rows times latents in one joint covariance
_DRAWN = 2**25  # numbers in the prior draws that are worked on at once


class Sites(NamedTuple):
    values: Array  # (n, K)
    noise: Array  # (n, K, K)


class Evidence(NamedTuple):
    value: float
    alpha: Array  # C⁻¹ values, which is minus the gradient in the values
    precision: Array | None = None  # the rows' diagonal blocks of C⁻¹
    noise_gradient: Array | None = None

    @classmethod
    def with_blocks(cls, value: float, alpha: Array, precision: Array) -> "Evidence":
        """Fill in the gradient in the noise, which is the rows' blocks of `½ (α αᵀ - C⁻¹)`."""
        return cls(value, alpha, precision, 0.5 * (alpha[:, :, None] * alpha[:, None] - precision))


class Means(ABC):
    """The latents' means given c sets of site values."""

    @abstractmethod
    def means(self, X: Array) -> Array:
        """Return the means (c, n, K)."""


class Posterior(Means):
    """The latents given c sets of site values."""

    evidence: float  # of the one set that `Solver.posterior` was given

    @abstractmethod
    def marginals(self, X: Array) -> tuple[Array, Array]:
        """Return the means, and the covariances (n, K, K) at each row."""

    @abstractmethod
    def joint(self, X: Array) -> tuple[Array, Array]:
        """Return the means, and the joint covariance (n, K, n, K)."""

    def covariance(self, X: Array) -> Array:
        return self.joint(X)[1]

    def for_means(self) -> Means | None:
        """Return something far smaller that gives the same means, if there is any."""
        return None


class Solver(ABC):
    """Kernels and rows, with whatever structure does not change during an optimisation."""

    name: str
    is_cheap = False  # worth learning on all rows, however many
    size = 0  # how fine an approximation is; it is built again when it needs to be larger
    # Rows times latents up to which draws always, and at most, come from the joint covariance.
    few_drawn, most_drawn = 2000, 5000

    def __init__(self, latents: Latents, X: Array) -> None:
        self.latents, self.X = latents, X

    @property
    def footprint(self) -> int:
        """Roughly how many numbers a posterior holds; by default, as many as the dense one."""
        return 2 * (len(self.X) * len(self.latents)) ** 2

    @abstractmethod
    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        """Return the evidence. With `grad`, add its gradient in `x` and fill in the blocks."""

    def left_out(
        self, x: Array, sites: Sites, evidence: Evidence | None = None
    ) -> tuple[Array, Array]:
        """Return each site's residual (n,) and its variance, given all the others, for one latent.

        `evidence` saves work, if it was found with a gradient.
        """
        alpha, precision = evidence[1:3] if evidence else self._inverted(x, sites)
        assert precision is not None
        return alpha[:, 0] / precision[:, 0, 0], 1 / precision[:, 0, 0]

    def _inverted(self, x: Array, sites: Sites) -> tuple[Array, Any]:
        """Return C⁻¹ times the sites' values, and the diagonal blocks of C⁻¹."""
        return self.evidence(x, sites, np.zeros(len(x)))[1:3]

    def leaving_out(self, x: Array) -> Callable[[Sites], tuple[Array, Array]]:
        """Return `left_out` as a function of the sites, for many calls at one `x`."""
        return partial(self.left_out, x)

    @abstractmethod
    def posterior(self, x: Array, sites: Sites) -> Posterior:
        """Condition on the sites."""

    def draws(
        self, x: Array, sites: Sites, posterior: Posterior, X: Array, count: int, rng: Generator
    ) -> Array:
        """Return joint posterior draws (count, n, K), by the quicker of two methods."""
        n, n_latents = sites.values.shape
        size = len(X) * n_latents
        joint_cost = size**2 * (size / 60 + count / 25 + 30)  # in rough nanoseconds
        pathwise_cost = 100 * count * (size + sites.values.size)
        if size <= self.few_drawn or (size <= self.most_drawn and joint_cost < pathwise_cost):
            mean, covariance = posterior.joint(X)
            root = symmetric_root(covariance.reshape(size, size))
            spread = rng.standard_normal((count, root.shape[1])) @ root.T
            return mean + spread.reshape(count, len(X), -1)
        # Matheron's rule: the error in predicting a prior draw has the posterior's covariance.
        rows, root = np.vstack([self.X, X]), np.linalg.cholesky(sites.noise)
        out = np.repeat(posterior.means(X), count, axis=0)
        for some in chunks(count, _DRAWN // (len(rows) * n_latents)):
            drawn = np.array([draw_prior(t, x, rows, len(out[some]), rng) for t in self.latents]).T
            seen = drawn[:, :n] + multiply_blocks(root, rng.standard_normal(drawn[:, :n].shape))
            out[some] += drawn[:, n:]
            out[some] -= self.smooth(x, sites.noise, seen, X)
        return out

    def smooth(self, x: Array, noise: Array, vectors: Array, X: Array) -> Array:
        """Return the posterior means (c, n, K) at new rows for c sets of site values."""
        return np.vstack([self.posterior(x, Sites(values, noise)).means(X) for values in vectors])


class Factorisation(ABC):
    """C at one `x`, ready for solves."""

    log_det: float
    white_size: int

    @abstractmethod
    def solve(self, vectors: Array) -> Array:
        """Apply C⁻¹."""

    @abstractmethod
    def gradient(self, vectors: Array, signs: Array, grad: Array) -> Array:
        """Add the gradient of `½ Σ sign vᵀ C v - ½ log |C|`; return the blocks of C⁻¹.

        This may overwrite the factors, so call it last.
        """

    @abstractmethod
    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        """Map white noise to a draw (n, K) from the prior."""

    @abstractmethod
    def condition(self, vectors: Array) -> tuple[Posterior, float]:
        """Return the posterior for these site values, and `vᵀ C⁻¹ v` for the first."""

    def compact(self) -> tuple[Array, ...] | None:
        """Return C⁻¹ of one latent as the fields of the sampler's `Inverse`, if it fits them."""
        return None


class FactoringSolver(Solver):
    """A solver that factors C. The sampler of latent values needs one."""

    @abstractmethod
    def factor(self, x: Array, noise: Array, *, differentiable: bool = True) -> Factorisation:
        """Factor C; keep what the gradient needs only if `differentiable`."""

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        factors = self.factor(x, sites.noise, differentiable=grad is not None)
        alpha = factors.solve(sites.values[None])[0]
        value = log_normal(np.vdot(alpha, sites.values), factors.log_det, alpha.size)
        if grad is None:
            return Evidence(value, alpha)
        return Evidence.with_blocks(value, alpha, factors.gradient(alpha[None], np.ones(1), grad))

    def posterior(self, x: Array, sites: Sites) -> Posterior:
        factors = self.factor(x, sites.noise, differentiable=False)
        posterior, quadratic = factors.condition(sites.values[None])
        posterior.evidence = log_normal(quadratic, factors.log_det, sites.values.size)
        return posterior

    def smooth(self, x: Array, noise: Array, vectors: Array, X: Array) -> Array:
        return self.factor(x, noise, differentiable=False).condition(vectors)[0].means(X)


def log_normal(quadratic: float, log_det: float, size: int) -> float:
    """Return `log N(v | 0, C)`, given `vᵀ C⁻¹ v`, `log |C|` and the length of v."""
    return -0.5 * float(quadratic + log_det + size * np.log(2 * np.pi))


def check_joint_size(n_rows: int, n_latents: int) -> None:
    if n_rows * n_latents > MAX_JOINT:
        raise ValueError(
            f"A joint covariance is limited to {MAX_JOINT // n_latents:,} rows for this "
            f"model; got {n_rows:,}. Ask for fewer rows at a time, or use return_std, "
            "predict_quantiles or sample_y, which have no limit."
        )
