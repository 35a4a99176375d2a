"""Which rows condition which, for the neighbours solver. Row n, one past the end, is padding."""

import operator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from skgprn._arrays import TINY, Array, chunks, thinned
from skgprn._inputs import is_map
from skgprn._parallel import parallel_map
from skgprn.kernels._maps import RotatedFactor, SphereFactor
from skgprn.kernels._terms import Terms, column_weights

_EXACT_SEARCH = 2000  # rows, among which even a full search is quick
_COARSER = 8  # how much sparser each further layer of a prediction's neighbours is
_UNMEASURED = 1e3  # a site's noise, in standardised units, beyond which it says nothing
_TILE_REACH = 0.75  # from a tile's centre to its corner, over the radius of its neighbours
_SPARE_TILES = 30_000  # for closing in on the data from far outliers


class Nearness:
    """Coordinates in which the near rows are the well-correlated ones, at this `x`."""

    def __init__(self, terms: Terms, x: Array, X: Array) -> None:
        self.x, plain = x, []
        self.maps = []  # rotated or spherical factors, which no scaling of the columns can follow
        for term in terms:
            own = [f for f in term.factors if isinstance(f, RotatedFactor | SphereFactor)]
            self.maps += [(factor, term.variance(x) ** 0.5) for factor in own]
            plain.append(replace(term, factors=tuple(f for f in term.factors if f not in own)))
        weights = column_weights(plain, x, X.shape[1])
        reach = weights * np.ptp(X, axis=0)
        self.columns = np.flatnonzero(reach >= max(1e-9 * reach.max(), TINY * bool(self.maps)))
        self.weights, self.origin = weights[self.columns], X[0, self.columns]
        used = set(self.columns).union(*(factor.columns for factor, _ in self.maps))
        self.is_map = is_map(X[:, list(used)])
        self._axes = None
        if self.maps:  # several views of one map span no more dimensions than it has
            points = self.points(thinned(X, 1000))
            _, sizes, axes = np.linalg.svd(points - points[0], full_matrices=False)
            kept = sizes >= 1e-9 * sizes[0]
            self._axes = None if kept.all() else axes[kept].T

    def points(self, X: Array) -> Array:
        plain = (X[:, self.columns] - self.origin) * self.weights
        points = np.hstack([plain, *(f._scaled(self.x, X, scale) for f, scale in self.maps)])
        return points if self._axes is None else points @ self._axes


def nearest(tree: KDTree, points: Array, count: int) -> Array:
    """Return the places (..., count) in the tree of about the nearest, beginning with the nearest.

    In many dimensions, proving that no row is nearer takes nearly quadratic time. The slack saves
    that, and those found are on average within 1% of the true distances.
    """
    squares = (tree.maxes - tree.mins) ** 2 + 1e-100
    dimension = squares.sum() ** 2 / (squares**2).sum()
    slack = np.clip(dimension / 8, 1, 3) if dimension > 3 and tree.n > _EXACT_SEARCH else 0
    return tree.query(points, range(1, min(count, tree.n) + 1), eps=slack)[1]


def compact_blocks(points: Array, size: int) -> Array:
    """Return (blocks, size): groups of close rows, found by halving along the widest axis."""
    order, starts = np.arange(len(points)), np.zeros(1, int)
    while (lengths := np.diff(starts, append=len(points))).max() > size:
        inside, group = points.take(order, 0), np.repeat(np.arange(len(starts)), lengths)
        low = np.minimum.reduceat(inside, starts)
        widths = np.maximum.reduceat(inside, starts) - low
        axis = widths.argmax(axis=1)[group]
        place = inside[np.arange(len(order)), axis] - low[group, axis]
        order = order[np.argsort(group + place / (2 * widths[group, axis] + TINY))]
        starts = np.union1d(starts, starts + size * (-(-lengths // size) // 2))
    return np.append(order, np.full(-len(points) % size, len(points))).reshape(-1, size)


def conditioning_blocks(points: Array, size: int, n_neighbors: int, n_jobs: int | None) -> Array:
    """Return (blocks, n_neighbors + size): each block's earlier neighbours, then its own rows.

    Random layers, each four times as dense as the last, go from coarse to fine. That lets a few
    neighbours carry the long-range correlations too.
    """
    n, shuffled = len(points), np.random.default_rng(0).permutation(len(points))
    ends = [n]
    while ends[-1] > n_neighbors:
        ends.append(ends[-1] // 4 // size * size)
    layers = list(pairwise(sorted({0, *ends})))
    # The costly last layer comes first, so that its blocks and its tree are made side by side.
    jobs: list[tuple] = []
    for start, end in reversed(layers):
        jobs.append((partial(KDTree, balanced_tree=False), points[shuffled[:end]]))
        jobs.append((compact_blocks, points[shuffled[start:end]], size))
    made = list(parallel_map(operator.call, jobs, n_jobs, threads=True))
    block_of, count, tasks = np.full(n + 1, n), 0, []
    for start, end in layers:
        own, tree = np.append(shuffled[start:end], n)[made.pop()], made.pop()
        block_of[own] = count + np.arange(len(own))[:, None]
        count += len(own)
        for some in chunks(len(own), 128):
            tasks.append((tree, points, shuffled, block_of, own[some], n_neighbors))
    return np.vstack(list(parallel_map(_earlier_neighbors, tasks, n_jobs, threads=True)))


def surrounding(points: Array, own: Array, among: Array, count: int) -> Array:
    """Return (blocks, count): the rows `among` that are nearest to each block, on all sides."""
    tree, block_of = KDTree(points[among], balanced_tree=False), np.empty(len(points) + 1, int)
    block_of[own], found = np.arange(len(own))[:, None], []
    for some in chunks(len(own), 128):
        members = np.where(own[some] < len(points), own[some], own[some, :1])
        near = among[nearest(tree, points[members], count // 2)]
        outside = block_of[near] != block_of[members][:, :, None]
        found.append(_pick_in_turns(near, outside, count, len(points)))
    return np.vstack(found)


def informative_rows(noise: Array) -> Array:
    """Mark the rows that say far more than most, given their sites' noise (n, K, K)."""
    total = np.einsum("nkk->n", noise)
    measured = total < _UNMEASURED
    return measured if 0 < measured.mean() < 0.7 else total < np.median(total) / 10


def without_repeats(near: Array, padding: int) -> Array:
    """Sort each list of neighbours, and replace any row's repeats by padding."""
    near = np.sort(near)
    near[:, 1:][near[:, 1:] == near[:, :-1]] = padding
    return near


def _earlier_neighbors(
    tree: KDTree, points: Array, shuffled: Array, block_of: Array, own: Array, count: int
) -> Array:
    """Return these blocks' rows of the table. `tree` holds the first of the `shuffled` rows."""
    members = np.where(own < len(points), own, own[:, :1])
    near = shuffled[nearest(tree, points[members], count)]
    earlier = block_of[near] < block_of[members][:, :, None]
    return np.hstack([_pick_in_turns(near, earlier, count, len(points)), own])


def _pick_in_turns(near: Array, allowed: Array, count: int, padding: int) -> Array:
    """Let the rows of each block pick their allowed neighbours in turns, nearest first.

    `near` and `allowed` are (blocks, own rows, candidates); the result is (blocks, count).
    """
    width = near.shape[2]
    turn = np.where(allowed, allowed.cumsum(axis=2) * width + np.arange(width), width**2 + width)
    span = width**2 + width + 1
    # Sorting by row and then turn leaves each row's earliest turn first.
    row, turn = np.divmod(np.sort((near * span + turn).reshape(len(near), -1)), span)
    turn[:, 1:][row[:, 1:] == row[:, :-1]] = span - 1
    turn, row = np.divmod(np.sort(turn * padding + row)[:, :count], padding)
    picked = np.full((len(near), count), padding)
    picked[:, : row.shape[1]] = np.where(turn < span - 1, row, padding)
    return picked


class NeighborSearch:
    """The rows that predict a new one: its nearest, and the nearest of ever sparser layers.

    The sparse layers reach across a gap in the data, where the nearest rows all lie on one edge.
    `informative` marks rows that say more than most, which get a layer of their own.
    """

    def __init__(self, points: Array, informative: Array, count: int, further: int) -> None:
        self.n = len(points)
        shuffled = np.random.default_rng(0).permutation(self.n)
        layers = [(shuffled, count)]
        if informative.any():
            layers.append((np.flatnonzero(informative), count // 2))
        for depth in range(1, 4):
            if self.n // _COARSER**depth >= further:
                layers.append((shuffled[: self.n // _COARSER**depth], further))
        self.layers = [(rows, KDTree(points[rows]), min(k, len(rows))) for rows, k in layers]
        self.width = sum(k for _, _, k in self.layers)

    def find(self, points: Array) -> Array:
        found = [rows[nearest(tree, points, k)] for rows, tree, k in self.layers]
        return without_repeats(np.hstack(found), self.n)

    def tile_centres(self) -> Array:
        """Halve the rows' bounding box until each part lies well inside its centre's neighbours."""
        _, tree, count = self.layers[0]
        centres, half = (tree.mins + tree.maxes)[None] / 2, (tree.maxes - tree.mins) / 2
        done = centres[:0]
        while tree.n > count and len(centres) and len(done) + len(centres) < self.n + _SPARE_TILES:
            first, last = tree.query(centres, [1, count])[0].T
            # Seen from a gap, the neighbours are a cap of the data, and this is its radius.
            reach = np.maximum(np.sqrt(last**2 - first**2), 0.3 * first)
            small = np.linalg.norm(half) <= _TILE_REACH * reach
            done, centres = np.vstack([done, centres[small]]), centres[~small]
            step = np.where(np.arange(len(half)) == half.argmax(), half / 2, 0.0)
            centres, half = np.vstack([centres - step, centres + step]), half - step
        return np.vstack([done, centres])
