"""Which rows condition which, for the neighbours solver. Row n, one past the end, is padding."""

import numpy as np
from scipy.spatial import KDTree

from skgprn._runtime import Array, chunks

_COARSER = 8  # how much sparser each further layer of a prediction's neighbours is


def _split(points: Array, rows: Array, size: int) -> list[Array]:
    """Halve `rows` along their widest direction into compact blocks of `size`."""
    if len(rows) <= size:
        return [rows]
    inside = points[rows]
    rows = rows[np.argsort(inside[:, np.argmax(np.ptp(inside, axis=0))], kind="stable")]
    half = size * (-(-len(rows) // size) // 2)
    return _split(points, rows[:half], size) + _split(points, rows[half:], size)


def conditioning_blocks(points: Array, size: int, n_neighbors: int, workers: int) -> Array:
    """Return (blocks, n_neighbors + size): each block's earlier neighbours, then its own rows.

    Random layers, each four times as dense as the last, go from coarse to fine. That lets a few
    neighbours carry the long-range correlations too.
    """
    n, shuffled = len(points), np.random.default_rng(0).permutation(len(points))
    ends = [n]
    while ends[-1] > n_neighbors:
        ends.append(ends[-1] // 4 // size * size)
    ends.append(0)
    block_of, table, count = np.full(n, n), [], 0
    for start, end in zip(ends[:0:-1], ends[-2::-1], strict=True):
        if end == start:
            continue
        blocks = _split(points, shuffled[start:end], size)
        own = np.full((len(blocks), size), n)
        for index, rows in enumerate(blocks):
            block_of[rows], own[index, : len(rows)] = count + index, rows
        tree, k = KDTree(points[shuffled[:end]]), min(n_neighbors, end)
        for some in chunks(len(own), 1024):
            members = np.where(own[some] < n, own[some], own[some, :1])
            near = shuffled[tree.query(points[members], range(1, k + 1), workers=workers)[1]]
            earlier = block_of[near] < block_of[members][:, :, None]
            table.append(np.hstack([_share(near, earlier, n_neighbors, n), own[some]]))
        count += len(blocks)
    return np.vstack(table)


def _share(near: Array, allowed: Array, count: int, padding: int) -> Array:
    """Let the rows of each block pick their allowed neighbours in turns, nearest first."""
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

    def __init__(self, points: Array, informative: Array, count: int) -> None:
        self.n = len(points)
        shuffled = np.random.default_rng(0).permutation(self.n)
        layers = [(shuffled, count)]
        if 0 < informative.mean() < 0.7:
            layers.append((np.flatnonzero(informative), count // 2))
        for depth in range(1, 4):
            if self.n // _COARSER**depth >= count // 2:
                layers.append((shuffled[: self.n // _COARSER**depth], count // 3))
        self.layers = [(rows, KDTree(points[rows]), min(k, len(rows))) for rows, k in layers]
        self.width = sum(k for _, _, k in self.layers)

    def find(self, points: Array) -> Array:
        found = [rows[tree.query(points, range(1, k + 1))[1]] for rows, tree, k in self.layers]
        near = np.sort(np.hstack(found))
        near[:, 1:][near[:, 1:] == near[:, :-1]] = self.n
        return near
