"""Matérn and quasi-periodic terms on one column, as linear stochastic differential equations.

Each Matérn process has 1 to 3 states, scaled so that their stationary covariance is the identity.
A Matérn times a cycle or a line has one such process for each feature of that factor, and the
features go into the observation matrix H. Times `Categorical(0)`, all that is repeated for each of
its labels, and H picks the row's own.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from scipy.special import gammainc

from skgprn._arrays import Array
from skgprn._inputs.rows import find_keys, row_keys
from skgprn._solvers.labels import label_columns, within_series
from skgprn._solvers.markov.finite_basis import FiniteBasis, is_finite
from skgprn.kernels._factors import Factor, MaternFactor
from skgprn.kernels._terms import Term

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


def split_term(term: Term, column: int) -> tuple[MaternFactor, tuple[Factor, ...]] | None:
    """Return the Matérn and the other factors of a state-space model on `column`, else None."""
    for matern in term.factors:
        if isinstance(matern, MaternFactor) and matern.nu < np.inf and not matern.tails:
            others = tuple(factor for factor in term.factors if factor is not matern)
            if list(matern.columns) == [column] and is_finite(others):
                return matern, others
    return None


class _Process:
    """One term's states from `start` on: a copy of its Matérn for each label and each feature."""

    def __init__(
        self, latent: int, term: Term, width: int, column: int, X: Array, start: int
    ) -> None:
        self.latent, self.term, self.width, self.labels = latent, term, width, label_columns(term)
        self.keys = np.unique(row_keys(X if self.labels else X[:1], self.labels))
        parts = split_term(within_series(term, self.labels), column)
        assert parts is not None
        self.matern, self.others = parts
        self.order, self.copies = int(self.matern.nu + 0.5), width * len(self.keys)
        self.states = slice(start, start + self.order * self.copies)
        self.firsts = slice(start, self.states.stop, self.order)  # the states that H reads

    def rate(self, x: Array) -> float:
        return math.sqrt(2 * self.matern.nu) * math.exp(min(-x[self.matern.lengths[0]], 200.0))

    def basis(self, x: Array) -> FiniteBasis:
        return FiniteBasis(self.term, self.others, self.width, x)

    def groups(self, X: Array) -> Array:
        """Return the place of each row's labels in `keys`; one past the last if they are new."""
        return find_keys(self.keys, row_keys(X, self.labels))


class StateSpace:
    """The states of all latents. Each term comes with its number of features; X has the labels."""

    def __init__(self, latents: list[list[tuple[Term, int]]], column: int, X: Array) -> None:
        self.n_latents, self.size = len(latents), 0
        self.processes = []
        for latent, terms in enumerate(latents):
            for term, width in terms:
                self.processes.append(_Process(latent, term, width, column, X, self.size))
                self.size = self.processes[-1].states.stop
        self.varies = any(own.others or own.labels or own.term.signal for own in self.processes)

    def unseen(self, X: Array) -> Iterator[tuple[int, Term, Array]]:
        """Yield a latent, a term, and the rows with new labels, where that term keeps its prior."""
        for own in self.processes:
            if own.labels and len(rows := np.flatnonzero(own.groups(X) == len(own.keys))):
                yield own.latent, own.term, rows

    def _assemble(self, blocks: list[Array]) -> Array:
        """Return block-diagonal matrices, with each process's block once for each of its copies."""
        out = np.zeros((len(blocks[0]), self.size, self.size))
        for process, block in zip(self.processes, blocks, strict=True):
            block = block.reshape(-1, process.order, process.order)
            for start in range(self.size)[process.firsts]:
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
        blocks, step = [], 1e-6
        for process in self.processes:
            scaled = np.clip(gaps * process.rate(x), 1e-12, _FORGOTTEN)
            pair = np.concatenate([scaled * (2 - step), scaled * (2 + step)])
            shares = gammainc(np.arange(1, 2 * process.order), pair[:, None])
            noise = (shares @ _noise_series(process.order)).reshape(len(pair), process.order, -1)
            blocks.append(np.sqrt(noise) if process.order == 1 else np.linalg.cholesky(noise))
        below, above = self._assemble(blocks).reshape(2, len(gaps), self.size, self.size)
        return (above + below) / 2, (above - below) / step

    def observations(self, x: Array, X: Array) -> Array:
        """Return H (n, K, s), with n = 1 where it is the same for all rows."""
        X = X if self.varies else X[:1]
        H = np.zeros((len(X), self.n_latents, self.size))
        for process in self.processes:
            loads = process.basis(x).features(X)
            if process.labels:
                own = process.groups(X)[:, None] == np.arange(len(process.keys))
                loads = (own[:, :, None] * loads[:, None]).reshape(len(X), -1)
            H[:, process.latent, process.firsts] = loads
        return H

    def pullback(
        self, x: Array, X: Array, H: Array, by_H: Array, by_drift: Array, grad: Array
    ) -> None:
        """Add the gradient in `x`, given those in H and the drift."""
        for process in self.processes:
            own = by_drift[process.states, process.states]
            blocks = own.reshape((process.copies, process.order) * 2)
            through = np.einsum("cicj,ij->", blocks, _DRIFTS[process.order])
            grad[process.matern.lengths[0]] -= process.rate(x) * through
            loads, by_loads = (a[:, process.latent, process.firsts] for a in (H, by_H))
            if process.labels:
                picked, shape = (np.arange(len(X)), process.groups(X)), (len(X), -1, process.width)
                loads, by_loads = loads.reshape(shape)[picked], by_loads.reshape(shape)[picked]
            process.basis(x).pullback(X, loads, by_loads, grad)

    def pullback_rates(self, by_log_rates: Array, grad: Array) -> None:
        """Add the gradient in `x`, given that in each state's log rate."""
        for process in self.processes:
            grad[process.matern.lengths[0]] -= by_log_rates[process.states].sum()
