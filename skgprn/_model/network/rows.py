"""One row of a regression network: `y ~ N(W f, W diag(node noise) Wᵀ + diag(output noise))`.

Matrix axes come first and the *lanes* (draws of W, rows) last, so that NumPy vectorises over the
lanes: W is (p, q, J, n). Nothing here is of size p². An unmeasured cell has precision 0.
"""

from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._linalg import invert_lanes
from skgprn._solvers import Evidence, Sites

_RIDGE = 1e-6  # keeps a site proper along nodes that its row says nothing about
_CONDITION = 1e10  # a site's largest condition number, or rounding would make it indefinite
_HARMLESS = 1.0  # nats of rounding error over all rows that are not charged to the evidence
_BLAS_WORK = 3.3  # multiplications for each number, from which reordering them for BLAS pays


def times(A: Array, B: Array) -> Array:
    """Multiply two matrices in each lane."""
    a, b, c = *A.shape[:2], B.shape[1]
    if a * b * c <= _BLAS_WORK * (a * b + b * c + a * c):
        return np.einsum("ab...,bc...->ac...", A, B)
    left, right = (np.ascontiguousarray(np.moveaxis(M, (0, 1), (-2, -1))) for M in (A, B))
    return np.moveaxis(left @ right, (-2, -1), (0, 1))


def apply(A: Array, v: Array) -> Array:
    """Multiply a matrix and a vector in each lane."""
    return np.einsum("ab...,b...->a...", A, v)


def transposed(A: Array) -> Array:
    return A.swapaxes(0, 1)


def dot(u: Array, v: Array) -> Array:
    return np.einsum("a...,a...->...", u, v)


def diagonal_matrix(values: Array) -> Array:
    return np.einsum("ab,a...->ab...", np.eye(len(values)), values)


class Update(NamedTuple):
    """A Gaussian over the nodes, after seeing some cells."""

    shift: Array  # the change of the mean
    covariance: Array
    information: Array  # Wᵀ precision W
    log_density: Array  # of the cells


def observe(
    W: Array, residual: Array, precision: Array, prior_precision: Array, prior_log_det: Array
) -> Update:
    """Condition on cells that differ by `residual` (p, J, n) from their prior mean."""
    weighted = transposed(W * precision[:, None])
    information = times(weighted, W)
    covariance, log_det = invert_lanes(prior_precision + information)
    shift = apply(covariance, apply(weighted, residual))
    error = residual - apply(W, shift)
    # A sum of two squares, since the shorter form cancels when the noise is small.
    misfit = dot(error * precision, error) + dot(shift, apply(prior_precision, shift))
    normaliser = np.log(np.where(precision > 0, precision / (2 * np.pi), 1.0)).sum(axis=0)
    log_density = 0.5 * (normaliser - misfit - log_det - prior_log_det)
    return Update(shift, covariance, information, log_density)


class RowGradients(NamedTuple):
    """The derivatives of the bound in the arguments of `NetworkRows`; noises are variances."""

    weights: Array  # (p, q, J, n)
    residual: Array  # (p, n)
    output_noise: Array  # (p, n)
    node_noise: Array  # (q, n)


class NetworkRows:
    """The rows' log likelihood, averaged over draws of W: `constant` plus that of Gaussian `sites`.

    The first `n_signal` nodes are GPs plus noise, and the rest are noise alone. `node_noise` is
    (q, n), or (q, 1) where it does not change.
    """

    def __init__(
        self, W: Array, residual: Array, precision: Array, node_noise: Array, n_signal: int
    ) -> None:
        self.W, self.residual, self.precision = W, residual[:, None], precision[:, None]
        self.inverse_noise = (1 / node_noise)[:, None]
        prior = diagonal_matrix(self.inverse_noise)
        self.update = observe(
            W, self.residual, self.precision, prior, np.log(node_noise).sum(axis=0)
        )
        self.signal = signal = slice(n_signal)
        # With the node noise integrated out, each draw is a quadratic in f with these terms.
        self.linear = self.update.shift * self.inverse_noise
        self.quadratic = times(self.update.covariance, self.update.information[:, signal])
        self.quadratic *= self.inverse_noise[:, None]
        linear, quadratic = self.linear[signal].mean(axis=1), self.quadratic[signal].mean(axis=2)
        ridge = np.maximum(_RIDGE, np.trace(quadratic) / _CONDITION)
        quadratic = (quadratic + transposed(quadratic)) / 2 + ridge * np.eye(n_signal)[:, :, None]
        noise, log_det = invert_lanes(quadratic)
        self.noise = (noise + transposed(noise)) / 2
        self.values = apply(self.noise, linear)
        self.sites = Sites(self.values.T.copy(), self.noise.transpose(2, 0, 1).copy())
        of_sites = np.vdot(linear, self.values) - log_det.sum() + linear.size * np.log(2 * np.pi)
        self.constant = self.update.log_density.mean(axis=0).sum() + 0.5 * of_sites
        # With more latents than cells and little noise, a site is so near singular that its
        # rounding errors could pass for evidence. So their size is subtracted.
        rounding = np.abs((linear - apply(quadratic, self.values)) * self.values).sum()
        self.constant -= max(rounding - _HARMLESS, 0.0)

    def posterior(self, evidence: Evidence) -> tuple[Array, Array]:
        """Return the means (K, n) and covariances (K, K, n) of f that the evidence implies."""
        assert evidence.noise_gradient is not None
        alpha = np.ascontiguousarray(evidence.alpha.T)
        inverse = alpha[:, None] * alpha - 2 * evidence.noise_gradient.transpose(1, 2, 0)
        spread = self.noise - times(self.noise, times(inverse, self.noise))
        return self.values - apply(self.noise, alpha), spread

    def gradients(self, mean: Array, spread: Array) -> RowGradients:
        """Return the expected gradient of the log likelihood, under this posterior of f."""
        W, signal, n_draws = self.W, self.signal, self.W.shape[2]
        mean, spread, update = mean[:, None], spread[:, :, None], self.update
        # The nodes plus their noise, given f and the row, have the mean `shift + carry f`.
        carry = update.covariance[:, signal] * self.inverse_noise[signal]
        total = update.shift + apply(carry, mean)
        total_spread = times(times(carry, spread), transposed(carry)) + update.covariance
        alpha = (self.residual - apply(W, total)) * self.precision
        cross = times(W, total_spread)
        variance = np.einsum("pq...,pq...->p...", cross, W)
        cross *= self.precision[:, None]
        by_weights = (alpha[:, None] * total - cross) / n_draws
        by_output = 0.5 * (alpha**2 + self.precision * (variance * self.precision - 1))
        # In a node's noise variance, the slope is half its expected squared score plus curvature.
        score, mixed = self.linear - apply(self.quadratic, mean), times(self.quadratic, spread)
        squared = score**2 + np.einsum("ab...,ab...->a...", mixed, self.quadratic)
        leverage = np.einsum("ab...,ba...->a...", update.covariance, update.information)
        by_node = 0.5 * (squared - leverage * self.inverse_noise).mean(axis=1)
        return RowGradients(by_weights, -alpha.mean(axis=1), by_output.mean(axis=1), by_node)
