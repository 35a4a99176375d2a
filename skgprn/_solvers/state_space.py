"""Matérn and quasi-periodic terms on one column, as linear stochastic differential equations.

Each Matérn process has 1 to 3 states, scaled so that their stationary covariance is the identity.
A quasi-periodic term has one such process for each sine and cosine of its Fourier series, and the
waves go into the observation matrix H.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import gammainc, ive

from skgprn._runtime import Array
from skgprn.kernels._factors import MaternFactor, PeriodicFactor
from skgprn.kernels._terms import Term

HARMONIC_TOLERANCE = 1e-6  # the share of a periodic factor's variance that its series may drop
_FORGOTTEN = 100.0  # a scaled gap after which the state is independent

# The drift matrices at unit rate: their only eigenvalue is -1, and noise drives the last state.
_DRIFTS = {
    1: np.array([[-1.0]]),
    2: np.array([[0.0, 1.0], [-1.0, -2.0]]),
    3: np.array([[0, 3**-0.5, 0], [-(3**-0.5), 0, (8 / 3) ** 0.5], [0, -((8 / 3) ** 0.5), -3]]),
}


@cache
def _transition_series(order: int) -> Array:
    """Return A with `T(τ) = exp(-τ) Σ A[a] τᵃ`."""
    nilpotent = _DRIFTS[order] + np.eye(order)
    powers = [np.linalg.matrix_power(nilpotent, a) / math.factorial(a) for a in range(order)]
    return np.array(powers)


@cache
def _noise_series(order: int) -> Array:
    """Return B with `I - T Tᵀ = Σ B[a] gammainc(a + 1, 2τ)`, a form that does not cancel."""
    response = _transition_series(order)[:, :, -1]
    series = np.zeros((2 * order - 1, order, order))
    for a, b in np.ndindex(order, order):
        series[a + b] += np.outer(response[a], response[b]) * math.factorial(a + b) / 2 ** (a + b)
    return order * series.reshape(len(series), -1)


def split_term(term: Term, column: int) -> tuple[MaternFactor, PeriodicFactor | None] | None:
    """Return the factors of a term that is a state-space model on `column`, else None."""
    materns = [
        f for f in term.factors if isinstance(f, MaternFactor) and f.nu < np.inf and not f.tails
    ]
    cycles = [f for f in term.factors if isinstance(f, PeriodicFactor)]
    fits = len(materns) == 1 and len(cycles) == len(term.factors) - 1 <= 1
    if fits and all(list(factor.columns) == [column] for factor in term.factors):
        return materns[0], cycles[0] if cycles else None
    return None


def harmonic_variances(log_length: float, count: int) -> tuple[Array, Array]:
    """Return the variances of harmonics 0 to count - 1, and their log derivatives."""
    z, orders = math.exp(-2 * np.clip(log_length, -8, 8)), np.arange(count + 1)
    bessel = np.maximum(ive(orders, z), 1e-200)
    slopes = -2 * (z * bessel[1:] / bessel[:-1] + orders[:-1] - z)
    return np.where(orders[:-1], 2, 1) * bessel[:-1], slopes


def count_harmonics(log_length: float) -> int:
    variances, _ = harmonic_variances(log_length, 500)
    return 1 + int(np.searchsorted(np.cumsum(variances), 1 - HARMONIC_TOLERANCE).clip(1, 499))


@dataclass(frozen=True, eq=False)
class _Process:
    latent: int
    term: Term
    matern: MaternFactor
    cycle: PeriodicFactor | None
    order: int
    starts: Array  # the first state of each copy: the constant, the cosines, then the sines

    def rate(self, x: Array) -> float:
        return math.sqrt(2 * self.matern.nu) * math.exp(min(-x[self.matern.lengths[0]], 200.0))


class StateSpace:
    """The states of all latents. `reference` is the `x` that fixes the number of harmonics."""

    def __init__(self, latents: list[list[Term]], column: int, reference: Array) -> None:
        self.n_latents, self.size = len(latents), 0
        self.processes = []
        for latent, terms in enumerate(latents):
            for term in terms:
                parts = split_term(term, column)
                assert parts is not None
                matern, cycle = parts
                order = int(matern.nu + 0.5)
                copies = 2 * count_harmonics(reference[cycle.lengths[0]]) - 1 if cycle else 1
                starts = self.size + order * np.arange(copies)
                self.processes.append(_Process(latent, term, matern, cycle, order, starts))
                self.size += order * copies
        self.rotates = any(process.cycle for process in self.processes)

    def _assemble(self, blocks: list[Array]) -> Array:
        out = np.zeros((len(blocks[0]), self.size, self.size))
        for process, block in zip(self.processes, blocks, strict=True):
            block = block.reshape(-1, process.order, process.order)
            for start in process.starts:
                out[:, start : start + process.order, start : start + process.order] = block
        return out

    def transitions(self, x: Array, gaps: Array) -> Array:
        """Return T (len(gaps), s, s)."""
        blocks = []
        for process in self.processes:
            scaled = np.minimum(gaps * process.rate(x), _FORGOTTEN)
            powers = np.empty((process.order, len(gaps)))
            np.exp(-scaled, out=powers[0])
            for a in range(1, process.order):
                np.multiply(powers[a - 1], scaled, out=powers[a])
            blocks.append(powers.T @ _transition_series(process.order).reshape(process.order, -1))
        if self.size == self.processes[0].order:
            return blocks[0].reshape(-1, self.size, self.size)
        return self._assemble(blocks)

    def noise_roots(self, x: Array, gaps: Array) -> tuple[Array, Array]:
        """Return the Cholesky factors of `I - T Tᵀ`, and their derivatives in the log rates."""
        blocks, nudge = [], 1e-6
        for process in self.processes:
            scaled = np.clip(gaps * process.rate(x), 1e-12, _FORGOTTEN)
            pair = np.concatenate([scaled * (2 - nudge), scaled * (2 + nudge)])
            shares = gammainc(np.arange(1, 2 * process.order), pair[:, None])
            noise = (shares @ _noise_series(process.order)).reshape(len(pair), process.order, -1)
            blocks.append(np.sqrt(noise) if process.order == 1 else np.linalg.cholesky(noise))
        below, above = self._assemble(blocks).reshape(2, len(gaps), self.size, self.size)
        return (above + below) / 2, (above - below) / nudge

    def observations(self, x: Array, X: Array) -> Array:
        """Return H (n, K, s), with n = 1 where it is the same for all rows."""
        H = np.zeros((len(X) if self.rotates else 1, self.n_latents, self.size))
        for process in self.processes:
            loading = math.sqrt(process.term.variance(x))
            if process.cycle:
                count = len(process.starts) // 2 + 1
                scale = np.sqrt(harmonic_variances(x[process.cycle.lengths[0]], count)[0])
                angles = process.cycle.phases(x, X) * np.arange(count)
                waves = [scale * np.cos(angles), (scale * np.sin(angles))[:, 1:]]
                H[:, process.latent, process.starts] = loading * np.hstack(waves)
            else:
                H[:, process.latent, process.starts[0]] = loading
        return H

    def pull(
        self,
        x: Array,
        X: Array,
        H: Array,
        by_H: Array,
        by_drift: Array,
        by_rate: Array,
        grad: Array,
    ) -> None:
        """Add the gradient in `x`, given those in H, the drift and each state's log rate."""
        for process in self.processes:
            through = 0.0
            for start in process.starts:
                own = slice(start, start + process.order)
                through += process.rate(x) * np.vdot(_DRIFTS[process.order], by_drift[own, own])
                through += by_rate[own].sum()
            grad[process.matern.lengths[0]] -= through
            loads, by_loads = (a[:, process.latent, process.starts] for a in (H, by_H))
            by_log_scale = (loads * by_loads).sum(axis=0)
            process.term.pull_variance(0.5 * by_log_scale.sum(), grad)
            if process.cycle:
                count = len(process.starts) // 2 + 1
                slopes = harmonic_variances(x[process.cycle.lengths[0]], count)[1]
                grad[process.cycle.lengths[0]] += 0.5 * by_log_scale @ np.append(slopes, slopes[1:])
                turn = (
                    by_loads[:, 1:count] * loads[:, count:]
                    - by_loads[:, count:] * loads[:, 1:count]
                )
                phases = process.cycle.phases(x, X)[:, 0]
                grad[process.cycle.periods[0]] += phases @ turn @ np.arange(1, count)
