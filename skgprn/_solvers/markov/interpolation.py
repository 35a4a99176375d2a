"""The Markov posterior at new rows, from what is known at the training rows on either side.

The notation is that of `kalman`. The matrices are tiny, so the new rows are the last axis, over
which the loops vectorise.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._jit import jit
from skgprn._solvers.markov.panel import Panel
from skgprn._solvers.markov.state_space import StateSpace

_BAND = 2  # a transition's blocks are at most 3 wide
_NEGLIGIBLE = 1e-100  # smaller numbers are set to zero, since denormal ones are slow


@jit
def _gather(matrices: Array, rows: Array) -> Array:
    """Return these of the matrices as (a, b, rows); a single matrix serves every row."""
    flat = matrices.reshape(len(matrices), -1)
    out = np.empty((flat.shape[1], len(rows)))
    for i in range(len(rows)):
        row = np.uint64(min(rows[i], len(flat) - 1))
        for a in range(len(out)):
            out[a, i] = flat[row, a]
    return out.reshape(matrices.shape[1], matrices.shape[2], len(rows))


@jit
def _times(A: Array, B: Array, transposed: bool, band: int) -> Array:
    """Return A B or A Bᵀ for each row, where B is zero beyond `band` of its diagonal."""
    out = np.zeros((len(A), B.shape[0 if transposed else 1], A.shape[2]))
    for k in range(len(A)):
        for b in range(out.shape[1]):
            for a in range(max(b - band, 0), min(b + band + 1, A.shape[1])):
                c, d = (b, a) if transposed else (a, b)
                for i in range(A.shape[2]):
                    out[k, b, i] += A[k, a, i] * B[c, d, i]
    return out


def _dense(A: Array, matrices: Array, rows: Array, transposed: bool = False) -> Array:
    """Multiply each new row's A by the full matrix that belongs to its training row."""
    return _times(A, _gather(matrices, rows), transposed, max(matrices.shape[1:]))


class Sides:
    """New rows X with their H, and their links to the training rows on the left and right.

    `before` counts the training rows before each. `steps` (2 n, s, s) has the transitions from the
    left, then those to the right.
    """

    def __init__(self, model: StateSpace, panel: Panel, x: Array, X: Array) -> None:
        self.before, (self.left, self.right), gaps = panel.locate(X)
        steps, own = model.transitions(x, gaps.ravel()), np.arange(len(X))
        self.X, self.H, self.steps = X, _gather(model.observations(x, X), own), steps
        self.into, self.onward = _gather(steps, own), _gather(steps, own + len(own))
        self.from_left = _times(self.H, self.into, False, _BAND)

    @property
    def from_right(self) -> Array:
        """H T, for a state that was carried backwards in time as if forwards."""
        return _times(self.H, self.onward, False, _BAND)

    def loadings(
        self, H: Array, gains: Array, explained: Array, information: Array
    ) -> tuple[Array, Array]:
        """Return H P and H (I - P N) as (K, s, n). Earlier rows leave P, and later ones hold N."""
        # M after a row is M + gainsᵀ H (I - M).
        known = _dense(_dense(self.from_left, gains, self.left, True), H, self.left)
        known += _dense(self.from_left - known, explained, self.left)
        filtered = self.H - _times(known, self.into, True, _BAND)
        later = _dense(_times(filtered, self.onward, True, _BAND), information, self.right)
        return filtered, self.H - _times(later, self.onward, False, _BAND)


@jit
def _multiply(A: Array, i: int, B: Array, out: Array, width: int, band: int) -> None:
    """Write the first `width` columns of `A[i] B`. A is zero beyond `band` of its diagonal."""
    for a in range(len(out)):
        for c in range(width):
            out[a, c] = 0.0
        for b in range(max(a - band, 0), min(a + band + 1, len(B))):
            for c in range(width):
                out[a, c] += A[i, a, b] * B[b, c]


@jit
def _link(system: tuple, after: Array, steps: Array, i: int) -> Array:
    """Return the matrix that takes the filter's error from new row i - 1, past some rows, to i."""
    T, gap, H, gains = system
    (K, s), onward = gains.shape[1:], steps[len(after) + i - 1]
    link, moved, seen = onward.copy(), onward.copy(), np.empty(K)
    for t in range(after[i - 1], after[i]):
        if t > after[i - 1]:
            _multiply(T, gap[t], link, moved, s, _BAND)
        for c in range(s):
            for k in range(K):
                seen[k] = 0.0
                for a in range(s):
                    seen[k] += H[min(t, len(H) - 1), k, a] * moved[a, c]
            for a in range(s):
                total = moved[a, c]
                for k in range(K):
                    total -= gains[t, k, a] * seen[k]
                link[a, c] = total if abs(total) > _NEGLIGIBLE else 0.0
    _multiply(steps, i, link, moved, s, _BAND)
    return moved.reshape(1, s, s)


@jit
def covariance(
    system: tuple, after: Array, steps: Array, direct: Array, loadings: tuple, order: Array
) -> Array:
    """Return the joint covariance (n, K, n, K) of new rows, which are given in time `order`.

    The filter's error at each new row is carried on to all the later ones. `system` is T, `gap`, H
    and the gains. `after` is the first training row beyond each new row, and `direct` the
    transition from the new row before. `steps` and `loadings` are those of `Sides`.
    """
    filtered, smoothed = loadings
    K, s, n = filtered.shape
    out, errors, moved = np.empty((n * K, n * K)), np.zeros((s, n * K)), np.zeros((s, n * K))
    places, row = np.empty(n * K, np.uint64), np.empty(n * K)
    for i in range(n):
        if i and after[i] == after[i - 1]:
            _multiply(direct, i, errors, moved, i * K, _BAND)
        elif i:
            _multiply(_link(system, after, steps, i), 0, errors, moved, i * K, s)
            for a in range(s):
                for c in range(i * K):
                    moved[a, c] = moved[a, c] if abs(moved[a, c]) > _NEGLIGIBLE else 0.0
        errors, moved = moved, errors
        for k in range(K):
            places[i * K + k], width = order[i] * K + k, i * K + k + 1
            for c in range(width):
                row[c] = 0.0
            for a in range(s):
                errors[a, width - 1] = filtered[k, a, i]
                for c in range(width):
                    row[c] += smoothed[k, a, i] * errors[a, c]
            for c in range(width):
                out[places[width - 1], places[c]] = out[places[c], places[width - 1]] = row[c]
    return out.reshape(n, K, n, K)
