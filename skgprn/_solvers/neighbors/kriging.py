"""Local kriging: each new row is predicted exactly from the training rows near it."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from skgprn._arrays import TINY, Array, chunks
from skgprn._inputs.rows import group_rows
from skgprn._linalg import invert_blocks
from skgprn._parallel import parallel_map
from skgprn._solvers.contract import Means, Posterior, Sites
from skgprn._solvers.dense import DenseMeans, DenseSolver
from skgprn._solvers.neighbors.blocks import Rows, factor_rows
from skgprn._solvers.neighbors.ordering import NeighborSearch, informative_rows, nearest

_JOINT_SUPPORT = 3000  # training rows times latents behind a joint covariance


def _run_all(function: Callable[..., tuple], tasks: list[tuple]) -> list[tuple]:
    return [function(*task) for task in tasks]


class LocalPosterior(Posterior):
    """The posterior of a `NeighborSolver` for c sets of site values, `vectors` (c, n, K).

    With `exact`, a table's means come from the solver's `exact_alpha`, if that converges.
    """

    counts: tuple[int, int]  # for one latent: the nearest rows, and those of each sparser layer

    def __init__(self, solver: Any, x: Array, noise: Array, vectors: Array, exact: bool) -> None:
        self.solver, self.x, self.exact, self.points = solver, x, exact, solver.nearness.points
        self.sites, self.vectors = Sites(vectors[0], noise), vectors

    @cached_property
    def known(self) -> Rows:
        """The training rows, with values (n, K, c). Merged repeats cannot crowd others out."""
        values = np.ascontiguousarray(self.vectors.transpose(1, 2, 0))
        rows, order = Rows(self.solver.X, values, self.sites.noise), np.lexsort(self.solver.X.T)
        X = rows.X[order]
        firsts = np.flatnonzero(np.append(True, (X[1:] != X[:-1]).any(axis=1)))
        if len(firsts) == len(X):
            return rows
        precision = invert_blocks(rows.noise[order])[0]
        linear = np.add.reduceat(precision @ values[order], firsts)
        noise = invert_blocks(np.add.reduceat(precision, firsts))[0]
        return Rows(X[firsts], noise @ linear, noise)

    @cached_property
    def search(self) -> NeighborSearch:
        thinning = min(int(np.sqrt(len(self.solver.latents)) + 0.5), 5)
        counts, (X, _, noise) = (count // thinning for count in self.counts), self.known
        return NeighborSearch(self.points(X), informative_rows(noise), *counts)

    @cached_property
    def evidence(self) -> float:  # type: ignore[override]
        return self.solver.evidence(self.x, self.sites).value

    def _exact_on(self, rows: Array) -> Posterior:
        X, values, noise = self.known.take(rows)
        factors = DenseSolver(self.solver.latents, X).factor(self.x, noise, differentiable=False)
        return factors.condition(values.transpose(2, 0, 1))[0]

    def _each(self, function: Callable[..., tuple], tasks: list[tuple]) -> list[Array]:
        """Stack what `function` returns. Few jobs, since a cluster is sent `self` with each."""
        jobs = [(function, tasks[some]) for some in chunks(len(tasks), len(tasks) // 16 + 4)]
        results = chain(*parallel_map(_run_all, jobs, self.solver.n_jobs, threads=True))
        return [np.vstack(parts) for parts in zip(*results, strict=True)]

    def joint(self, X: Array) -> tuple[Array, Array]:
        """Rescale the exact covariance on the nearest training rows to the marginal variances."""
        rows, tree, _ = self.search.layers[0]
        depth = min(max(_JOINT_SUPPORT // len(X), 64), 2 * self.search.width, len(rows))
        by_rank = rows[nearest(tree, self.points(X), depth)].T.ravel()
        first = np.sort(np.unique(by_rank, return_index=True)[1])
        support = by_rank[first[: max(_JOINT_SUPPORT // len(self.solver.latents), len(X))]]
        joint, (mean, blocks) = self._exact_on(support).covariance(X), self.marginals(X)
        ratio = np.einsum("nkk->nk", blocks).clip(0) / np.einsum("nknk->nk", joint).clip(TINY)
        return mean, joint * np.multiply.outer(np.sqrt(ratio), np.sqrt(ratio))


class TilePosterior(LocalPosterior):
    """On a map, all new rows in one tile share their neighbours, and so one factorisation."""

    counts = 224, 32

    @cached_property
    def _centres(self) -> KDTree:
        return KDTree(self.search.tile_centres())

    @cached_property
    def _means(self) -> dict[int, Means | None]:
        return {}

    def _solve_tile(self, tile: int) -> Posterior:
        near = self.search.find(self._centres.data[[tile]])[0]
        local = self._exact_on(near[near < self.search.n])
        self._means[tile] = local.for_means()
        return local

    def _by_tile(self, answer: Callable[[int, Array], tuple], X: Array) -> list[Array]:
        """Gather the arrays, with rows first, that `answer` gives for each tile's rows."""
        tiles = self._centres.query(self.points(X))[1]
        groups = group_rows(tiles)
        tasks = [(tiles[rows[0]], X[rows]) for rows in groups]
        back = np.argsort(np.concatenate(groups))
        return [stacked[back] for stacked in self._each(answer, tasks)]

    def means(self, X: Array) -> Array:
        def answer(tile: int, rows: Array) -> tuple[Array]:
            return ((self._means.get(tile) or self._solve_tile(tile)).means(rows).swapaxes(0, 1),)

        return self._by_tile(answer, X)[0].swapaxes(0, 1)

    def marginals(self, X: Array) -> tuple[Array, Array]:
        def answer(tile: int, rows: Array) -> tuple[Array, Array]:
            mean, covariance = self._solve_tile(tile).marginals(rows)
            return mean.swapaxes(0, 1), covariance

        mean, covariance = self._by_tile(answer, X)
        return mean.swapaxes(0, 1), covariance


class RowPosterior(LocalPosterior):
    """In a table, each new row has neighbours of its own."""

    counts = 128, 42

    @cached_property
    def _exact_means(self) -> DenseMeans | None:
        if not self.exact or (alpha := self.solver.exact_alpha(self.x, self.sites)) is None:
            return None
        return DenseMeans(self.solver.latents, self.solver.X, self.x, alpha[None])

    @cached_property
    def _padded(self) -> Rows:
        return self.known.padded()

    def means(self, X: Array) -> Array:
        return self._exact_means.means(X) if self._exact_means else self.marginals(X)[0]

    def marginals(self, X: Array) -> tuple[Array, Array]:
        batches = chunks(len(X), 2**17 // self.search.width**2 + 1)
        mean, covariance = self._each(self._krige, [(X[rows],) for rows in batches])
        return self._exact_means.means(X) if self._exact_means else mean.swapaxes(0, 1), covariance

    def _krige(self, X: Array) -> tuple[Array, Array]:
        """Treat each new row as a block of its own, with unit noise that is then taken off."""
        near = np.column_stack([self.search.find(self.points(X)), np.full(len(X), self.search.n)])
        (rows, values, noise), unit = self._padded.take(near), np.eye(len(self.solver.latents))
        rows[:, -1], noise[:, -1] = X, unit
        blocks = Rows(rows, np.zeros(noise.shape[:3]), noise)
        U = factor_rows(self.solver.latents, self.x, blocks, 1)[0][:, :-1]
        root = np.linalg.inv(U[:, :, -len(unit) :])
        mean = -root @ (U @ values.reshape(len(X), -1, values.shape[3]))
        return mean.mT, root @ root.mT - unit
