"""Vecchia's approximation: each small block of rows is conditioned on a few earlier neighbours.

    p(values) ≈ Π p(block | its earlier neighbours)

The sites' values are approximated, noise included, so every block is a small dense problem and
the blocks are independent work for threads.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from skgprn._arrays import Array, chunks
from skgprn._linalg import multiply_blocks
from skgprn._parallel import parallel_map
from skgprn._solvers.contract import Evidence, Posterior, Sites, Solver, log_normal
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.neighbors.blocks import Rows, block_gradients, factor_rows, whiten_blocks
from skgprn._solvers.neighbors.kriging import RowPosterior, TilePosterior
from skgprn._solvers.neighbors.ordering import (
    Nearness,
    compact_blocks,
    conditioning_blocks,
    informative_rows,
    surrounding,
    without_repeats,
)
from skgprn.kernels._terms import Latents, gram

_EXACT_MEAN_ENTRIES = 10**8  # the Gram matrices that the exact mean may hold
_BLOCKS = (16, 32), (8, 16)  # rows and their neighbours, for one latent and for several
_MAX_STEPS = 500  # of conjugate gradients, which then cost as much as a dense factor
_ALL_NEAR = 256  # rows times latents that would all be one another's neighbours in a prediction


class NeighborSolver(Solver):
    """The length scales at `x` decide which rows are near. `wide` doubles a table's neighbours."""

    name = "neighbors"

    def __init__(
        self, latents: Latents, X: Array, x: Array, n_jobs: int | None = None, wide: bool = False
    ) -> None:
        super().__init__(latents, X)
        self.nearness = Nearness([term for terms in latents for term in terms], x, X)
        self.is_map = self.is_cheap = self.nearness.is_map
        self.n_jobs = n_jobs
        self.block, self.n_neighbors = _BLOCKS[len(latents) > 1]
        if not self.is_map:  # in a table, near rows screen the others less well
            self.block *= 2 + wide
            self.n_neighbors *= 2 + 2 * wide
        # With many inputs the nearest rows miss much that distant ones say about the mean.
        self.has_exact_mean = not self.is_map and len(X) ** 2 * len(latents) <= _EXACT_MEAN_ENTRIES

    @property
    def footprint(self) -> int:
        return len(self.X) * (self.X.shape[1] + len(self.latents)) * 20 + _ALL_NEAR**2

    @cached_property
    def table(self) -> Array:
        """The rows of each block: its earlier neighbours, then its own."""
        points = self.nearness.points(self.X)
        return conditioning_blocks(points, self.block, self.n_neighbors, self.n_jobs)

    @cached_property
    def _gather(self) -> sparse.csr_array:
        """The sum over all the places where each row stands in the table."""
        size, shape = self.table.size, (len(self.X) + 1, self.table.size)
        return sparse.csr_array((np.ones(size), (self.table.ravel(), np.arange(size))), shape)[:-1]

    def _sum_rows(self, batches: Sequence[Array]) -> Array:
        per_entry = np.concatenate(batches)
        flat = per_entry.reshape(self.table.size, -1)
        return (self._gather @ flat).reshape(len(self.X), *per_entry.shape[2:])

    def _batches(self, table: Array) -> list[Array]:
        return [table[some] for some in chunks(len(table), 2**17 // table.shape[1] ** 2 + 1)]

    def _map(self, function: Callable[[Any], Any], items: Sequence) -> list:
        return list(parallel_map(function, [(item,) for item in items], self.n_jobs, threads=True))

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        evaluate = partial(self._evaluate, x, Rows(self.X, *sites).padded(), grad is not None)
        # The batches do not depend on n_jobs, so neither does the rounding.
        results = self._map(evaluate, self._batches(self.table))
        grads, quadratic, log_det, *per_entry = zip(*results, strict=True)
        value = log_normal(sum(quadratic), sum(log_det), sites.values.size)
        if grad is not None:
            grad += sum(grads)
        return Evidence(value, *self._map(self._sum_rows, per_entry))

    def _evaluate(self, x: Array, rows: Rows, differentiate: bool, table: Array) -> tuple:
        """Return these blocks' gradient, quadratic form, log determinant and `Evidence` arrays."""
        blocks, grad = rows.take(table), np.zeros(len(x))
        factors, adjoints = factor_rows(self.latents, x, blocks, self.block)
        real = table[:, -self.block :] < len(self.X)
        quadratic, log_det, alpha = whiten_blocks(factors, blocks.values, real)
        if not differentiate:
            return grad, quadratic, log_det, alpha
        by_grams, precision, by_noise = block_gradients(factors, alpha)
        for adjoint, by_gram in zip(adjoints, by_grams, strict=True):
            adjoint(by_gram, grad)
        return grad, quadratic, log_det, alpha, precision, by_noise

    def exact_alpha(self, x: Array, sites: Sites) -> Array | None:
        """Solve the exact system by conjugate gradients, preconditioned by the approximation.

        Return None if they do not converge, as without noise: the iterate may then be far worse
        than the neighbours' own mean.
        """
        rows, shape = Rows(self.X, *sites).padded(), sites.values.shape
        batches = map(rows.take, self._batches(self.table))
        factors = np.vstack([factor_rows(self.latents, x, own, self.block)[0] for own in batches])
        real = self.table[:, -self.block :] < len(self.X)
        grams = np.empty((shape[1], shape[0], shape[0]))
        for k, terms in enumerate(self.latents):
            for some in chunks(shape[0], 32):
                grams[k, some] = gram(terms, x, self.X[some], self.X)[0]

        def multiply(flat: Array) -> Array:
            vector = flat.reshape(shape)
            smooth = (grams @ np.ascontiguousarray(vector.T)[:, :, None])[:, :, 0].T
            return (smooth + multiply_blocks(sites.noise, vector[None])[0]).ravel()

        def precondition(flat: Array) -> Array:
            vector = np.vstack([flat.reshape(shape), np.zeros(shape[1])])[self.table]
            return self._sum_rows([whiten_blocks(factors, vector, real)[2]]).ravel()

        square = (sites.values.size,) * 2
        system, guess = (LinearOperator(square, f, dtype=float) for f in (multiply, precondition))
        alpha, failure = cg(system, sites.values.ravel(), M=guess, rtol=1e-6, maxiter=_MAX_STEPS)
        return None if failure else alpha.reshape(shape)

    @cached_property
    def _surrounded(self) -> tuple[Array, Array]:
        """Compact blocks of all rows, and each one's neighbours among all and among an eighth."""
        points = self.nearness.points(self.X)
        own, rows = compact_blocks(points, 32), np.random.default_rng(0).permutation(len(points))
        layers = (rows, 64 if self.is_map else 96), (rows[: len(rows) // 8 + 1], 24)
        return own, np.hstack([surrounding(points, own, *layer) for layer in layers])

    def left_out(
        self, x: Array, sites: Sites, evidence: Evidence | None = None
    ) -> tuple[Array, Array]:
        """Leave rows out of an exact GP on their block and the rows all around it.

        The evidence's own precision will not do: where sites differ widely in noise, it implies
        negative variances.
        """
        (own, near), n = self._surrounded, len(self.X)
        if len(strong := np.flatnonzero(informative_rows(sites.noise))):
            near = np.hstack([near, surrounding(self.nearness.points(self.X), own, strong, 40)])
        table, size = np.hstack([without_repeats(near, n), own]), own.shape[1]
        rows = Rows(self.X, *sites).padded()

        def solve(batch: Array) -> Array:
            blocks = rows.take(batch)
            U = factor_rows(self.latents, x, blocks, size)[0][:, :-1]
            last = U[:, :, -size:]
            return np.array([(last * (U @ blocks.values)).sum(axis=1), (last**2).sum(axis=1)])

        alpha, precision = np.empty((2, n + 1))
        alpha[own], precision[own] = np.hstack(self._map(solve, self._batches(table)))
        return alpha[:n] / precision[:n], 1 / precision[:n]

    def posterior(self, x: Array, sites: Sites) -> Posterior:
        if sites.values.size <= _ALL_NEAR:
            return DenseSolver(self.latents, self.X).posterior(x, sites)
        local = TilePosterior if self.is_map else RowPosterior
        return local(self, x, sites.noise, sites.values[None], self.has_exact_mean)

    def smooth(self, x: Array, noise: Array, vectors: Array, X: Array) -> Array:
        local = TilePosterior if self.is_map else RowPosterior
        return local(self, x, noise, vectors, exact=False).means(X)
