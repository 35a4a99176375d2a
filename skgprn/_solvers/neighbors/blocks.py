"""The small dense problems of the neighbours solver.

A block has r rows of K latents, row by row: first the neighbours, then its own rows. U is the part
of the block's L⁻¹ that belongs to its own rows, and β is C⁻¹ values over the neighbours alone. A
block's `factors` are U with β as one more row. Small blocks avoid BLAS, on whose lock threads would
queue.
"""

from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._jit import jit
from skgprn.kernels._terms import Latents, gram

_SMALL = 56  # rows times latents, from which BLAS is quicker than these loops
_PADDING_NOISE = 1e30  # beside which any kernel is lost in rounding


class Rows(NamedTuple):
    """Rows with their sites. The leading axis is n, or those of a table that they were taken by."""

    X: Array
    values: Array
    noise: Array

    def take(self, table: Array) -> "Rows":
        return Rows(*(array.take(table, 0) for array in self))

    def padded(self) -> "Rows":
        """Append a row that says nothing, to fill the blocks with too few neighbours."""
        X, values, noise = self
        last = X[:1], np.zeros_like(values[:1]), _PADDING_NOISE * np.eye(values.shape[1])[None]
        return Rows(*(np.vstack(pair) for pair in zip(self, last, strict=True)))


def factor_rows(latents: Latents, x: Array, rows: Rows, n_own: int) -> tuple[Array, Any]:
    """Return `factor_blocks` for blocks of rows, and the adjoints of the latents' kernels."""
    grams, adjoints = zip(*(gram(terms, x, rows.X, rows.X) for terms in latents), strict=True)
    stacked = grams[0][None] if len(grams) == 1 else np.array(grams)
    values = rows.values.reshape(len(rows.X), -1)
    return factor_blocks(stacked, rows.noise, values, n_own * len(latents)), adjoints


@jit
def _small_cholesky(matrix: Array) -> Array:
    """Factor a copy, as `np.linalg.cholesky` does. The columns are rows here, to vectorise."""
    size, upper = len(matrix), matrix.copy()
    for i in range(size):
        row = upper[i, i:]
        for m in range(0, i - 3, 4):
            a, b, c, d = upper[m, i:], upper[m + 1, i:], upper[m + 2, i:], upper[m + 3, i:]
            a0, b0, c0, d0 = a[0], b[0], c[0], d[0]
            for j in range(len(row)):
                row[j] -= a0 * a[j] + b0 * b[j] + c0 * c[j] + d0 * d[j]
        for m in range(i // 4 * 4, i):
            a = upper[m, i:]
            a0 = a[0]
            for j in range(len(row)):
                row[j] -= a0 * a[j]
        if not row[0] > 0:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        scale = 1.0 / np.sqrt(row[0])
        for j in range(len(row)):
            row[j] *= scale
    return upper.T


@jit
def _subtract_product(left: Array, right: Array, out: Array, width: int, large: bool) -> None:
    """Subtract `leftᵀ right` from the first `width` columns of `out`."""
    if large:
        product = np.dot(left.T, right)
        for i in range(len(out)):
            for j in range(width):
                out[i, j] -= product[i, j]
        return
    for i in range(len(out)):
        for m in range(0, len(left) - 3, 4):
            a, b, c, d = left[m, i], left[m + 1, i], left[m + 2, i], left[m + 3, i]
            for j in range(width):
                out[i, j] -= (
                    a * right[m, j]
                    + b * right[m + 1, j]
                    + c * right[m + 2, j]
                    + d * right[m + 3, j]
                )
        for m in range(len(left) // 4 * 4, len(left)):
            a = left[m, i]
            for j in range(width):
                out[i, j] -= a * right[m, j]


@jit
def factor_blocks(grams: Array, noise: Array, values: Array, n_own: int) -> Array:
    """Return the factors (blocks, n_own + 1, r K), where `n_own` counts rows times latents.

    `grams` is (K, blocks, r, r), `noise` (blocks, r, K, K) and `values` (blocks, r K).
    """
    K, n_blocks, n_rows, _ = grams.shape
    size = n_rows * K
    matrix, panel = np.zeros((size, size)), np.empty(8 * size)
    factors, done = np.zeros((n_blocks, n_own + 1, size)), np.empty((8, n_own + 1))
    for b in range(n_blocks):
        for i in range(n_rows):
            for k in range(K):
                for j in range(n_rows):
                    matrix[i * K + k, j * K + k] = grams[k, b, i, j]
                for m in range(K):
                    own = grams[k, b, i, i] if m == k else 0.0
                    matrix[i * K + k, i * K + m] = own + noise[b, i, k, m]
        lower = _small_cholesky(matrix) if size <= _SMALL else np.linalg.cholesky(matrix)
        work = factors[b]
        for i in range(size - n_own):
            total = values[b, i]
            for j in range(i):
                total -= lower[i, j] * work[n_own, j]
            work[n_own, i] = total / lower[i, i]
        for i in range(n_own):
            work[i, size - n_own + i] = 1.0
        for stop in range(size, 0, -8):  # back-substitution, eight rows of L at a time
            start = max(stop - 8, 0)
            rows = panel[: (stop - start) * start].reshape(stop - start, start)
            for i in range(stop - 1, start - 1, -1):
                for c in range(n_own + 1):
                    total = work[c, i]
                    for j in range(i + 1, stop):
                        total -= lower[j, i] * work[c, j]
                    work[c, i] = done[i - start, c] = total / lower[i, i]
                for j in range(start):
                    rows[i - start, j] = lower[i, j]
            if start:
                _subtract_product(done, rows, work, start, size > _SMALL)
    return factors


@jit
def whiten_blocks(factors: Array, values: Array, real: Array) -> tuple[float, float, Array]:
    """Return the sum of |U values|², the log determinant, and Uᵀ U values (blocks, r, K).

    `real` (blocks, own rows) is false for padding.
    """
    n_blocks, n_own, size = len(factors), factors.shape[1] - 1, factors.shape[2]
    flat, alpha = values.reshape(n_blocks, size), np.zeros((n_blocks, size))
    quadratic = log_det = 0.0
    for b in range(n_blocks):
        for c in range(n_own):
            white = 0.0
            for i in range(size):
                white += factors[b, c, i] * flat[b, i]
            for i in range(size):
                alpha[b, i] += white * factors[b, c, i]
            quadratic += white * white
            if real[b, c // values.shape[2]]:
                log_det -= 2 * np.log(factors[b, c, size - n_own + c])
    return quadratic, log_det, alpha.reshape(values.shape)


@jit
def block_gradients(factors: Array, alpha: Array) -> tuple[Array, Array, Array]:
    """Return the gradient in the Gram matrices, the rows' blocks of Uᵀ U, and that in the noise.

    The gradient in a block's C is the symmetric part of ½ (α (α + 2 β)ᵀ - Uᵀ U).
    """
    (n_blocks, n_rows, K), n_own = alpha.shape, factors.shape[1] - 1
    by_grams = np.zeros((K, n_blocks, n_rows, n_rows))
    precision, by_noise = np.zeros((n_blocks, n_rows, K, K)), np.empty((n_blocks, n_rows, K, K))
    left, right = np.empty((K, n_own + 1, n_rows)), np.empty((K, n_own + 1, n_rows))
    for b in range(n_blocks):
        for k in range(K):
            for c in range(n_own):
                for i in range(n_rows):
                    left[k, c, i] = factors[b, c, i * K + k]
                    right[k, c, i] = 0.5 * left[k, c, i]
            for i in range(n_rows):
                left[k, n_own, i] = alpha[b, i, k]
                right[k, n_own, i] = -0.5 * alpha[b, i, k] - factors[b, n_own, i * K + k]
            _subtract_product(left[k], right[k], by_grams[k, b], n_rows, n_rows * K > _SMALL)
        for k in range(K):
            for m in range(k + 1):
                for i in range(n_rows):
                    total = 0.0
                    for c in range(n_own):
                        total += left[k, c, i] * left[m, c, i]
                    outer = left[k, n_own, i] * right[m, n_own, i]
                    outer += left[m, n_own, i] * right[k, n_own, i]
                    precision[b, i, k, m] = precision[b, i, m, k] = total
                    by_noise[b, i, k, m] = by_noise[b, i, m, k] = -0.5 * (outer + total)
    return by_grams, precision, by_noise
