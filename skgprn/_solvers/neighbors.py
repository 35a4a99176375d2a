"""Vecchia's approximation: each small block of rows is conditioned on a few earlier neighbours.

The sites' values are approximated, noise included, so every block is a small dense problem and
the blocks are independent work for threads.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from skgprn._linalg import multiply_blocks
from skgprn._runtime import Array, chunks, parallel_map
from skgprn._solvers.blocks import block_gradients, factor_blocks, whiten_blocks
from skgprn._solvers.contract import Evidence, Latents, Posterior, Sites, Solver, log_normal
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.ordering import NeighborSearch, conditioning_blocks
from skgprn.kernels._tails import MAX_MAP_COLUMNS
from skgprn.kernels._terms import Adjoint, column_weights, gram

_PADDING_NOISE = 1e30
_EXACT_MEAN_ENTRIES = 10**8  # the Gram matrices that the exact mean may hold
_JOINT_SUPPORT = 3000  # training rows times latents behind a joint covariance


def _padded(sites: Sites) -> Sites:
    n_latents = sites.values.shape[1]
    return Sites(
        np.vstack([sites.values, np.zeros(n_latents)]),
        np.vstack([sites.noise, _PADDING_NOISE * np.eye(n_latents)[None]]),
    )


def _factor(
    latents: Latents, x: Array, X: Array, noise: Array, values: Array, n_own: int
) -> tuple[Array, Array, list[Adjoint]]:
    grams, adjoints = zip(*(gram(terms, x, X, X) for terms in latents), strict=True)
    stacked = grams[0][None] if len(grams) == 1 else np.array(grams)
    flat = values.reshape(len(X), -1)
    whiteners, solved = factor_blocks(stacked, noise, flat, n_own * len(latents))
    return whiteners, solved, list(adjoints)


class NeighborSolver(Solver):
    """`reference` is the `x` whose length scales decide which rows are near."""

    name = "neighbors"

    def __init__(
        self,
        latents: Latents,
        X: Array,
        reference: Array,
        n_jobs: int | None = None,
        wide: bool = False,
    ) -> None:
        super().__init__(latents, X)
        weights = column_weights(
            [term for terms in latents for term in terms], reference, X.shape[1]
        )
        reach = weights * np.ptp(X, axis=0)
        self.columns = np.flatnonzero(reach >= 1e-9 * reach.max())
        self.weights, self.n_jobs = weights[self.columns], n_jobs
        self.is_map = self.is_cheap = len(self.columns) <= MAX_MAP_COLUMNS
        self.block, self.n_neighbors = (16, 32) if len(latents) == 1 else (8, 16)
        if not self.is_map:
            self.block, self.n_neighbors = (
                (2 + wide) * self.block,
                (2 + 2 * wide) * self.n_neighbors,
            )
        # With many inputs the nearest rows miss much that distant ones say about the mean.
        self.has_exact_mean = not self.is_map and len(X) ** 2 * len(latents) <= _EXACT_MEAN_ENTRIES
        self._padded_X = np.vstack([X, X[:1]])

    def points(self, X: Array) -> Array:
        return (X[:, self.columns] - self.X[0, self.columns]) * self.weights

    @cached_property
    def table(self) -> Array:
        return conditioning_blocks(self.points(self.X), self.block, self.n_neighbors, self.n_jobs)

    @cached_property
    def _gather(self) -> sparse.csr_array:
        """The sum over all the places where each row stands in the table."""
        rows = self.table.ravel()
        return sparse.csr_array(
            (np.ones(len(rows)), (rows, np.arange(len(rows)))), (len(self.X) + 1, len(rows))
        )[:-1]

    def _sum_rows(self, batches: Sequence[Array]) -> Array:
        per_entry = np.concatenate(batches)
        flat = per_entry.reshape(self.table.size, -1)
        return (self._gather @ flat).reshape(len(self.X), *per_entry.shape[2:])

    def _batches(self, table: Array) -> list[Array]:
        return [table[some] for some in chunks(len(table), 2**17 // table.shape[1] ** 2 + 1)]

    def evidence(self, x: Array, sites: Sites, grad: Array | None = None) -> Evidence:
        padded = _padded(sites)
        # The split does not depend on n_jobs, so neither does the rounding.
        tasks = [(x, padded, rows, grad is not None) for rows in self._batches(self.table)]
        results = parallel_map(self._evaluate, tasks, self.n_jobs, threads=True)
        grads, quadratic, log_det, *per_entry = zip(*results, strict=True)
        value = log_normal(sum(quadratic), sum(log_det), sites.values.size)
        if grad is not None:
            grad += sum(grads)
        sums = parallel_map(
            self._sum_rows, [(part,) for part in per_entry], self.n_jobs, threads=True
        )
        return Evidence(value, *sums)

    def _evaluate(self, x: Array, sites: Sites, rows: Array, differentiate: bool) -> tuple:
        values, grad = sites.values.take(rows, 0), np.zeros(len(x))
        whiteners, before, adjoints = _factor(
            self.latents,
            x,
            self._padded_X.take(rows, 0),
            sites.noise.take(rows, 0),
            values,
            self.block,
        )
        real = rows[:, -self.block :] < len(self.X)
        quadratic, log_det, alpha = whiten_blocks(whiteners, values, real)
        if not differentiate:
            return grad, quadratic, log_det, alpha
        by_grams, precision, by_noise = block_gradients(whiteners, alpha, before)
        for adjoint, by_gram in zip(adjoints, by_grams, strict=True):
            adjoint(by_gram, grad)
        return grad, quadratic, log_det, alpha, precision, by_noise

    def exact_alpha(self, x: Array, sites: Sites) -> Array:
        """Solve the exact system by conjugate gradients, preconditioned by the approximation."""
        padded, shape = _padded(sites), sites.values.shape
        parts = []
        for rows in self._batches(self.table):
            X, noise, values = self._padded_X[rows], padded.noise[rows], padded.values[rows]
            parts.append(_factor(self.latents, x, X, noise, values, self.block)[0])
        whiteners, real = np.concatenate(parts), self.table[:, -self.block :] < shape[0]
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
            return self._sum_rows([whiten_blocks(whiteners, vector, real)[2]]).ravel()

        square = (sites.values.size,) * 2
        system, guess = (LinearOperator(square, f, dtype=float) for f in (multiply, precondition))
        return cg(system, sites.values.ravel(), M=guess, rtol=1e-6, maxiter=500)[0].reshape(shape)

    def typical_variance(self, x: Array, noise: Array) -> Array:
        """Return each latent's variance (K,) at a new row, given sites of this noise."""
        n = len(self.X)
        sites = Sites(np.zeros((n, len(noise))), np.tile(np.diag(noise), (n, 1, 1)))
        blocks = _NeighborPosterior(self, x, sites).krige(self.X[:: n // 24 + 1])[1]
        seen = np.einsum("nkk->nk", blocks).clip(0, 0.999 * noise)
        return (seen * noise / (noise - seen)).mean(axis=0)  # takes the row's own site out

    def posterior(self, x: Array, sites: Sites) -> Posterior:
        return _NeighborPosterior(self, x, sites)


class _NeighborPosterior(Posterior):
    def __init__(self, solver: NeighborSolver, x: Array, sites: Sites) -> None:
        self.solver, self.x, self.sites = solver, x, _padded(sites)
        n_latents = sites.values.shape[1]
        vagueness = np.einsum("nkk->n", sites.noise)
        count = max((48 if solver.is_map else 128) // int(np.sqrt(n_latents) + 0.5), 24)
        self.search = NeighborSearch(solver.points(solver.X), vagueness < 1e3, count)
        self._given = sites

    @cached_property
    def evidence(self) -> float:  # type: ignore[override]
        return self.solver.evidence(self.x, self._given).value

    @cached_property
    def alpha(self) -> Array | None:
        return self.solver.exact_alpha(self.x, self._given) if self.solver.has_exact_mean else None

    def marginals(self, X: Array, spread: bool = True) -> tuple[Array, Array | None]:
        tasks = [
            (X[rows], spread, self.alpha) for rows in chunks(len(X), max(len(X) // 16 + 1, 1024))
        ]
        results = chain(*parallel_map(self._task, tasks, self.solver.n_jobs, threads=True))
        means, covariances = zip(*results, strict=True)
        return np.concatenate(means)[None], np.concatenate(covariances) if spread else None

    def _task(
        self, X: Array, spread: bool, alpha: Array | None
    ) -> list[tuple[Array, Array | None]]:
        results = []
        for rows in chunks(len(X), 2**17 // self.search.width**2 + 1):
            mean, covariance = self.krige(X[rows]) if spread or alpha is None else (X, None)
            if alpha is not None:
                crosses = (gram(t, self.x, X[rows], self.solver.X)[0] for t in self.solver.latents)
                mean = np.column_stack([c @ a for c, a in zip(crosses, alpha.T, strict=True)])
            results.append((mean, covariance))
        return results

    def krige(self, X: Array) -> tuple[Array, Array]:
        """Treat each new row as a block of its own, with unit noise that is then taken off."""
        solver, unit = self.solver, np.eye(len(self.solver.latents))
        near = self.search.find(solver.points(X))
        near = np.column_stack([near, np.full(len(X), len(solver.X))])
        rows, noise, values = (
            solver._padded_X[near],
            self.sites.noise[near],
            self.sites.values[near],
        )
        rows[:, -1], noise[:, -1] = X, unit
        whiteners, _, _ = _factor(solver.latents, self.x, rows, noise, values, 1)
        root = np.linalg.inv(whiteners[:, :, -len(unit) :])
        mean = -root @ (whiteners @ values.reshape(len(X), -1, 1))
        return mean[:, :, 0], root @ root.mT - unit

    def covariance(self, X: Array) -> Array:
        """Take the correlations from the dense solver on the nearest training rows."""
        solver, n_latents = self.solver, len(self.solver.latents)
        rows, tree, _ = self.search.layers[0]
        depth = min(max(_JOINT_SUPPORT // len(X), 64), len(rows))
        by_rank = rows[tree.query(solver.points(X), range(1, depth + 1))[1]].T.ravel()
        first = np.sort(np.unique(by_rank, return_index=True)[1])
        support = by_rank[first[: max(_JOINT_SUPPORT // n_latents, len(X))]]
        sites = Sites(self.sites.values[support], self.sites.noise[support])
        joint = (
            DenseSolver(solver.latents, solver.X[support]).posterior(self.x, sites).covariance(X)
        )
        blocks = self.marginals(X)[1]
        assert blocks is not None
        ratio = np.einsum("nkk->nk", blocks).clip(0) / np.einsum("nknk->nk", joint).clip(1e-300)
        return joint * np.multiply.outer(np.sqrt(ratio), np.sqrt(ratio))
