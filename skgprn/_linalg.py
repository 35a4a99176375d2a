"""Cholesky factors of large matrices, and inverses of many small ones."""

import math
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from skgprn._arrays import TINY, Array
from skgprn._jit import jit
from skgprn._threads import threaded_if_large

BREAKDOWNS = (np.linalg.LinAlgError, OverflowError)  # raised at extreme hyperparameters
_MAX_INVERTED = 3000  # rows; beyond that an inverse takes longer than many predictions


@threaded_if_large
def cholesky(matrix: Array) -> Array:
    """Overwrite a C-ordered matrix, read from its lower triangle, with its lower factor."""
    upper, info = lapack.dpotrf(matrix.T, lower=False, overwrite_a=True)
    if info or not math.isfinite(upper.trace()):
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    return upper.T


def solve_lower(lower: Array, rows: Array, *, transpose: bool = False) -> Array:
    """Apply L⁻¹ (or L⁻ᵀ) to each row of `rows`."""
    if len(rows) <= 2:  # the matrix routine is slow for a vector or two
        return np.array([blas.dtrsv(lower.T, row, trans=not transpose) for row in rows])
    return _solve_many(lower, rows, transpose)


@threaded_if_large
def _solve_many(lower: Array, rows: Array, transpose: bool) -> Array:
    return blas.dtrsm(1.0, lower.T, rows.T, trans_a=not transpose).T


@threaded_if_large
def _multiply_lower(lower: Array, rows: Array) -> Array:
    """Overwrite each row of `rows` with L times it."""
    return blas.dtrmm(1.0, lower.T, rows.T, trans_a=True, overwrite_b=True).T


def solve_inverted(inverse: Array, vector: Array) -> Array:
    """Apply (L Lᵀ)⁻¹ to a vector, given L⁻¹."""
    return blas.dtrmv(inverse.T, blas.dtrmv(inverse.T, vector, trans=1), overwrite_x=True)


def solve_factored(lower: Array, rows: Array) -> Array:
    """Apply (L Lᵀ)⁻¹ to each row of `rows`."""
    if len(rows) == 1:
        return blas.dtrsv(lower.T, blas.dtrsv(lower.T, rows[0], trans=True))[None]
    return solve_lower(lower, solve_lower(lower, rows), transpose=True)


def jittered_cholesky(gram: Array, jitter: float) -> Array:
    """Factor a Gram matrix that may be singular, raising its diagonal by a small fraction."""
    gram.flat[:: len(gram) + 1] += jitter * gram.diagonal() + 1e-150
    return cholesky(gram)


def cholesky_adjoint(lower: Array, product: Array, jitter: float) -> Array:
    """Return the gradient in `jittered_cholesky`'s Gram matrix, given Lᵀ times that in L."""
    half = np.tril(product)
    half.flat[:: len(half) + 1] *= 0.5
    adjoint = solve_lower(lower, solve_lower(lower, half, transpose=True).T, transpose=True)
    adjoint.flat[:: len(half) + 1] *= 1 + jitter
    return adjoint


def invert_lower(lower: Array) -> Array:
    """Overwrite a lower-triangular matrix with its inverse.

    Halving puts the work in `trmm`, which OpenBLAS runs several times faster than its `trtri`.
    """
    if len(lower) <= 64:
        lower[:] = lapack.dtrtri(lower.T)[0].T
        return lower
    half = len(lower) // 2
    first, second = invert_lower(lower[:half, :half]), invert_lower(lower[half:, half:])
    corner = blas.dtrmm(-1.0, first.T, lower[half:, :half].T)
    lower[half:, :half] = blas.dtrmm(1.0, second.T, corner, side=1, overwrite_b=True).T
    return lower


class Triangle:
    """A Cholesky factor L that is solved against again and again."""

    def __init__(self, lower: Array) -> None:
        self.lower = lower

    @cached_property
    def _inverse(self) -> Array:
        return threaded_if_large(invert_lower)(self.lower.copy())

    def _pays_to_invert(self, n_rows: int) -> bool:
        return min(len(self.lower) / 4, 100) < n_rows and len(self.lower) <= _MAX_INVERTED

    def whiten(self, rows: Array) -> Array:
        """Apply L⁻¹ to each row, perhaps in place. For many rows, a product beats a solve."""
        if self._pays_to_invert(len(rows)):
            return _multiply_lower(self._inverse, rows)
        return solve_lower(self.lower, rows)

    def whiten_parts(self, parts: list[Array]) -> Array:
        """Apply L⁻¹ to rows that are zero but for one of these consecutive ranges of columns.

        The result is (rows, parts, size). With many rows, the whole inverse skips the zeros.
        """
        if len(parts) == 1:
            return self.whiten(parts[0])[:, None]
        out, start = np.zeros((len(parts[0]), len(parts), len(self.lower))), 0
        many = self._pays_to_invert(len(out) * len(parts))
        for k, part in enumerate(parts):
            own = slice(start, start + part.shape[1])
            if many:
                np.matmul(part, self._inverse[start:, own].T, out=out[:, k, start:])
            else:
                out[:, k, own] = part
            start = own.stop
        return out if many else self.whiten(out.reshape(-1, out.shape[2])).reshape(out.shape)


def diagonal_blocks(diagonals: Array) -> Array:
    """Turn (n, K) into diagonal matrices (n, K, K)."""
    return diagonals[:, :, None] * np.eye(diagonals.shape[1])


def row_products(roots: Array) -> Array:
    """Return R Rᵀ for each row's R, given as (n, K, m)."""
    return np.vecdot(roots[:, :, None], roots[:, None])


@threaded_if_large
def invert_factored(lower: Array) -> Array:
    """Overwrite L with the lower triangle of (L Lᵀ)⁻¹."""
    return lapack.dlauum(invert_lower(lower).T, overwrite_c=True)[0].T


def log_determinant(lower: Array) -> float:
    """Return log |L Lᵀ|."""
    return 2.0 * float(np.log(lower.diagonal()).sum())


@threaded_if_large
def symmetric_root(covariance: Array) -> Array:
    """Return R with R Rᵀ = covariance, which may be singular; R has one column per rank."""
    # The ramp breaks ties between pivots. Otherwise rounding would, and so change seeded draws.
    scale = np.sqrt(np.maximum(covariance.diagonal(), TINY) * np.linspace(1, 2, len(covariance)))
    upper, pivots, rank, _ = lapack.dpstrf(covariance / np.outer(scale, scale), tol=1e-10)
    root = np.empty((len(covariance), rank))
    root[pivots - 1] = np.triu(upper[:rank]).T
    return root * scale[:, None]


@jit
def _sweep(matrices: Array, pivots: Array) -> None:
    """Invert (k, k, lanes) in place by Gauss-Jordan steps, which vectorise over the lanes."""
    size, _, lanes = matrices.shape
    weight = np.empty(lanes)
    for pivot in range(size):
        for lane in range(lanes):
            pivots[pivot, lane] = matrices[pivot, pivot, lane]
            weight[lane] = 1.0 / matrices[pivot, pivot, lane]
            matrices[pivot, pivot, lane] = 1.0
        for column in range(size):
            for lane in range(lanes):
                matrices[pivot, column, lane] *= weight[lane]
        for row in range(size):
            if row != pivot:
                for lane in range(lanes):
                    weight[lane] = matrices[row, pivot, lane]
                    matrices[row, pivot, lane] = 0.0
                for column in range(size):
                    target, source = matrices[row, column], matrices[pivot, column]
                    for lane in range(lanes):
                        target[lane] -= weight[lane] * source[lane]


def invert_lanes(matrices: Array) -> tuple[Array, Array]:
    """Return inverses and log determinants of positive-definite matrices of shape (k, k, ...)."""
    size, lanes = len(matrices), matrices.shape[2:]
    inverse = np.array(matrices, order="C")
    pivots = np.empty((size, int(np.prod(lanes))))
    _sweep(inverse.reshape(size, size, pivots.shape[1]), pivots)
    if not (pivots > 0).all():
        raise np.linalg.LinAlgError("a matrix is not positive definite")
    return inverse, np.log(pivots).sum(axis=0).reshape(lanes)


def invert_blocks(blocks: Array) -> tuple[Array, Array]:
    """Return inverses and log determinants of positive-definite matrices of shape (n, k, k)."""
    inverse, log_det = invert_lanes(blocks.transpose(1, 2, 0))
    return np.ascontiguousarray(inverse.transpose(2, 0, 1)), log_det


@jit
def multiply_blocks(blocks: Array, vectors: Array) -> Array:
    """Apply each row's matrix (n, j, k) to that row of the vectors (c, n, k)."""
    n, height, width = blocks.shape
    out = np.empty((len(vectors), n, height))
    for c in range(len(vectors)):
        for i in range(height):  # the sampler's usual widths get loops that vectorise
            if width == 1:
                for row in range(n):
                    out[c, row, i] = blocks[row, i, 0] * vectors[c, row, 0]
            elif width == 2:
                for row in range(n):
                    first = blocks[row, i, 0] * vectors[c, row, 0]
                    out[c, row, i] = first + blocks[row, i, 1] * vectors[c, row, 1]
            else:
                for row in range(n):
                    total = 0.0
                    for j in range(width):
                        total += blocks[row, i, j] * vectors[c, row, j]
                    out[c, row, i] = total
    return out
