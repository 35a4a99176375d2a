"""Local kriging: each new row is predicted exactly from the training rows near it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import ClassVar

import numpy as np
from scipy.spatial import KDTree

from skgprn._inputs.rows import group_rows
from skgprn._linalg import invert_blocks
from skgprn._parallel import parallel_map
from skgprn._runtime import TINY, Array, chunks
from skgprn._solvers.contract import Means, Posterior, Sites, Solver
from skgprn._solvers.dense import DenseMeans, DenseSolver
from skgprn._solvers.neighbors.blocks import factor_rows
from skgprn._solvers.neighbors.ordering import NeighborSearch, informative_rows, nearest

_JOINT_SUPPORT = 3000  # training rows times latents behind a joint covariance
_PADDING_NOISE = 1e30  # beside which any kernel is lost in rounding


def padded(X: Array, sites: Sites) -> tuple[Array, Sites]:
    """Append a row that says nothing, to fill the blocks with too few neighbours."""
    n_latents = sites.values.shape[1]
    values = np.vstack([sites.values, np.zeros_like(sites.values[:1])])
    noise = np.vstack([sites.noise, _PADDING_NOISE * np.eye(n_latents)[None]])
    return np.vstack([X, X[:1]]), Sites(values, noise)


def _run_all(function: Callable[..., tuple], tasks: list[tuple]) -> list[tuple]:
    return [function(*task) for task in tasks]


@dataclass(eq=False)
class LocalPosterior(Posterior):
    """`points` scales rows so that the near ones are the well-correlated ones.

    The sites' values are (n, K, c): c sets of them.
    """

    solver: Solver
    x: Array
    sites: Sites
    points: Callable[[Array], Array]
    n_jobs: int | None

    counts: ClassVar[tuple[int, int]]  # for one latent: the nearest rows, and of each sparser layer

    @cached_property
    def known(self) -> tuple[Array, Sites]:
        """The training rows with their repeats merged, which would crowd out other neighbours."""
        order = np.lexsort(self.solver.X.T)
        X = self.solver.X[order]
        firsts = np.flatnonzero(np.append(True, (X[1:] != X[:-1]).any(axis=1)))
        if len(firsts) == len(X):
            return self.solver.X, self.sites
        precision = invert_blocks(self.sites.noise[order])[0]
        linear = np.add.reduceat(precision @ self.sites.values[order], firsts)
        noise = invert_blocks(np.add.reduceat(precision, firsts))[0]
        return X[firsts], Sites(noise @ linear, noise)

    @cached_property
    def search(self) -> NeighborSearch:
        thinning = min(int(np.sqrt(len(self.solver.latents)) + 0.5), 5)
        X, sites = self.known
        counts = (count // thinning for count in self.counts)
        return NeighborSearch(self.points(X), informative_rows(sites.noise), *counts)

    @cached_property
    def evidence(self) -> float:  # type: ignore[override]
        return self.solver.evidence(
            self.x, Sites(self.sites.values[:, :, 0], self.sites.noise)
        ).value

    def _exact_on(self, rows: Array) -> Posterior:
        X, (values, noise) = self.known
        solver = DenseSolver(self.solver.latents, X[rows])
        factors = solver.factor(self.x, noise[rows], differentiable=False)
        return factors.condition(values[rows].transpose(2, 0, 1))[0]

    def _each(self, function: Callable[..., tuple], tasks: list[tuple]) -> list[Array]:
        """Stack what `function` returns. Few jobs, since a cluster is sent `self` with each."""
        jobs = [(function, tasks[some]) for some in chunks(len(tasks), len(tasks) // 16 + 4)]
        results = chain(*parallel_map(_run_all, jobs, self.n_jobs, threads=True))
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


@dataclass(eq=False)
class RowPosterior(LocalPosterior):
    """In a table, each new row has neighbours of its own.

    `solve` returns the exact C⁻¹ values, where they are affordable and found, for the means.
    """

    solve: Callable[[], Array | None] | None

    counts = 128, 42

    @cached_property
    def _exact_means(self) -> DenseMeans | None:
        if self.solve is None or (alpha := self.solve()) is None:
            return None
        return DenseMeans(self.solver.latents, self.solver.X, self.x, alpha[None])

    @cached_property
    def _padded(self) -> tuple[Array, Sites]:
        return padded(*self.known)

    def means(self, X: Array) -> Array:
        return self._exact_means.means(X) if self._exact_means else self.marginals(X)[0]

    def marginals(self, X: Array) -> tuple[Array, Array]:
        batches = chunks(len(X), 2**17 // self.search.width**2 + 1)
        mean, covariance = self._each(self._krige, [(X[rows],) for rows in batches])
        return self._exact_means.means(X) if self._exact_means else mean.swapaxes(0, 1), covariance

    def _krige(self, X: Array) -> tuple[Array, Array]:
        """Treat each new row as a block of its own, with unit noise that is then taken off."""
        unit, (known, sites) = np.eye(len(self.solver.latents)), self._padded
        near = np.column_stack([self.search.find(self.points(X)), np.full(len(X), self.search.n)])
        rows, noise, values = known[near], sites.noise[near], sites.values[near]
        rows[:, -1], noise[:, -1] = X, unit
        whiteners, _, _ = factor_rows(
            self.solver.latents, self.x, rows, noise, np.zeros(noise.shape[:3]), 1
        )
        root = np.linalg.inv(whiteners[:, :, -len(unit) :])
        mean = -root @ (whiteners @ values.reshape(len(X), -1, values.shape[3]))
        return mean.mT, root @ root.mT - unit
