"""The conditional Gaussian of each row's gaps, by the sweep operator (Goodnight, 1979).

With precision P and a residual r = x - μ that is zero in the gaps m,

    x_m | x_o ~ N(μ_m - inv(P_mm) (P r)_m, inv(P_mm)).

So one matrix product serves all rows, and each row inverts only its gap-by-gap block. The blocks
are too small for LAPACK, so rows with about as many gaps are swept side by side, one per vector
lane.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._introspection import Caching
from skgprn._jit import jit

_NOISE = 0.1  # of a column's variance: enough to explain any break of a relation
_LANES = 32  # a few vector registers' worth
_MAX_BLOCK_CELLS = 2**24  # 128 MB for the blocks of all lanes
_MAX_WORK_PER_CALL = 2**30  # multiplications; Ctrl-C waits for jitted code
_NEGLIGIBLE = 1e-12  # a responsibility below this share of the greatest is not worth its sums
_PIVOTS_PER_LOG = 16  # logs are slow, and longer products of pivots overflow
_CHUNK_CELLS = 2**17  # a megabyte, which stays in the cache
_MIN_CHUNK_ROWS = 256  # fewer would not pay for a call


@dataclass(frozen=True)
class Mixture(Caching):
    """K Gaussians over d latent columns."""

    weights: Array  # (K,)
    means: Array  # (K, d)
    precisions: Array  # (K, d, d)
    log_determinants: Array  # (K,), of the covariances

    @classmethod
    def from_covariances(cls, weights: Array, means: Array, covariances: Array) -> "Mixture":
        """Raises `LinAlgError` unless every covariance is positive definite."""
        roots = np.linalg.cholesky(covariances)
        inverse_roots = np.linalg.inv(roots)
        log_determinants = 2 * np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1)
        return cls(weights, means, inverse_roots.mT @ inverse_roots, log_determinants)

    @cached_property
    def covariances(self) -> Array:
        return np.linalg.inv(self.precisions)

    @cached_property
    def with_noise(self) -> "Mixture":
        """The mixture with independent noise added to every column; see `conflicts`."""
        noise = _NOISE * np.eye(self.means.shape[1])
        return self.from_covariances(self.weights, self.means, self.covariances + noise)


class Conditional(NamedTuple):
    """The conditional distribution of the gaps of n rows, in each of K components."""

    log_density: Array  # (n,), of the observed cells
    responsibilities: Array  # (K, n), the probability that a row is from a component
    residuals: Array  # (K, n, d), from the component's mean; conditional means in the gaps
    variances: Array  # (K, n, d), zero where observed; without rows unless asked for
    gap_scatter: Array  # (K, d, d), the conditional covariances, summed by responsibility
    covariances: Array  # (K, n, r, r), of the r columns in `joint`


def row_chunks(shape: tuple[int, ...], n_components: int = 1) -> list[slice]:
    """Return cache-sized slices. They ignore `n_jobs`, so that sums keep their order."""
    n_rows, n_columns = shape
    size = max(_MIN_CHUNK_ROWS, _CHUNK_CELLS // max(1, n_columns * n_components))
    return chunks(n_rows, size)


def condition(
    mixture: Mixture, rows: Array, with_variances: bool = False, joint: slice = slice(0, 0)
) -> Conditional:
    """Condition on the cells of `rows` that are not NaN. The columns `joint` must be all gaps."""
    rows = np.require(rows, np.float64, ["C", "W"])  # any other kind of array compiles again
    means = np.require(mixture.means, requirements=["C", "W"])
    precisions = np.require(mixture.precisions, requirements=["C", "W"])
    n_components, (n_rows, n_columns) = len(means), rows.shape
    residuals = np.empty((n_components, n_rows, n_columns))
    n_gaps = np.empty(n_rows, np.int16)
    _subtract_means(rows, means, residuals, n_gaps)

    result = Conditional(
        log_density=np.empty(n_rows),
        responsibilities=np.empty((n_components, n_rows)),
        residuals=residuals,
        variances=np.zeros((n_components, n_rows * with_variances, n_columns)),
        gap_scatter=np.zeros(precisions.shape),
        covariances=np.empty((n_components, n_rows, *[joint.stop - joint.start] * 2)),
    )
    order = np.argsort(n_gaps, kind="stable")
    size = int(n_gaps[order[-1]]) + 1
    n_lanes = max(1, min(_LANES, n_rows, _MAX_BLOCK_CELLS // (n_components * size**2)))
    log_factors = np.log(mixture.weights) - mixture.log_determinants / 2
    inputs = rows, precisions, log_factors, residuals @ precisions, joint.start
    workspace = (
        np.empty((n_components, size * (size + 1) // 2, n_lanes)),  # blocks
        np.empty((size + 3, n_lanes)),  # scratch
        np.empty((size, n_lanes), np.uint32),  # gaps; unsigned indices need no wrap-around
        np.empty(n_lanes, np.int64),  # n_gaps
    )
    for part in chunks(n_rows, max(n_lanes, _MAX_WORK_PER_CALL // (n_components * size**3))):
        _condition_rows(order[part], inputs, workspace, tuple(result))
    result.log_density[:] -= (n_columns - n_gaps) * (np.log(2 * np.pi) / 2)
    return result


@jit
def _subtract_means(rows: Array, means: Array, residuals: Array, n_gaps: Array) -> None:
    """Write each row's number of gaps, and its residuals from each mean, with 0 in the gaps."""
    for row in range(len(rows)):
        count = 0
        for column in range(rows.shape[1]):
            count += np.isnan(rows[row, column])
        n_gaps[row] = count
    for k in range(len(means)):
        for row in range(len(rows)):
            for column in range(rows.shape[1]):
                residual = rows[row, column] - means[k, column]
                residuals[k, row, column] = 0.0 if np.isnan(residual) else residual


@jit
def _condition_rows(order: Array, inputs: tuple, workspace: tuple, result: tuple) -> None:
    """Write the fields of `Conditional` for the rows `order`, sorted by their number of gaps."""
    rows, precisions, log_factors, gradients, first_joint = inputs
    blocks, scratch, gaps, n_gaps = workspace
    log_density, responsibilities, residuals, variances, gap_scatter, covariances = result
    for start in range(0, len(order), len(n_gaps)):
        batch = order[start : start + len(n_gaps)]
        size = _find_gaps(rows, batch, gaps, n_gaps)
        border = size * (size + 1) // 2  # where the last row of a packed triangle starts
        for k in range(len(precisions)):
            block = blocks[k]
            _gather(precisions[k], gradients[k], residuals[k], (batch, gaps, n_gaps), size, block)
            _sweep(block, size, len(batch), scratch)
            for lane in range(len(batch)):
                responsibilities[k, batch[lane]] = log_factors[k] - block[border + size, lane] / 2
        _normalise(responsibilities, batch, log_density)
        for k in range(len(precisions)):
            for lane in range(len(batch)):
                row, weight = batch[lane], responsibilities[k, batch[lane]]
                for i in range(n_gaps[lane]):
                    column, first = gaps[i, lane], i * (i + 1) // 2
                    residuals[k, row, column] = -blocks[k, border + i, lane]
                    if variances.shape[1]:
                        variances[k, row, column] = -blocks[k, first + i, lane]
                    if weight > 0:
                        for j in range(i + 1):
                            covariance = -blocks[k, np.uint32(first + j), lane]
                            gap_scatter[k, column, gaps[j, lane]] += weight * covariance
                    # The joint columns are adjacent gaps, and this one is their a-th.
                    a = column - first_joint
                    if 0 <= a < covariances.shape[2]:
                        for b in range(a + 1):
                            covariance = -blocks[k, first + i - a + b, lane]
                            covariances[k, row, a, b] = covariances[k, row, b, a] = covariance
    for k in range(len(precisions)):
        for i in range(rows.shape[1]):
            for j in range(i):
                gap_scatter[k, j, i] = gap_scatter[k, i, j]


@jit
def _find_gaps(rows: Array, batch: Array, gaps: Array, n_gaps: Array) -> int:
    """List each lane's missing columns, and return the length of the last and longest list."""
    count = 0
    for lane in range(len(batch)):
        row, count = rows[batch[lane]], 0
        for column in range(len(row)):
            gaps[count, lane] = column  # no branch: it would be unpredictable
            count += np.isnan(row[column])
        n_gaps[lane] = count
    return count


@jit
def _gather(
    precision: Array, gradients: Array, residuals: Array, lanes: tuple, size: int, block: Array
) -> None:
    """Pack the lower triangle of [[P_mm, (P r)_m], [., r' P r]], padded with the identity."""
    batch, gaps, n_gaps = lanes
    border = size * (size + 1) // 2
    for lane in range(len(batch)):
        row, entry = batch[lane], 0
        for i in range(n_gaps[lane]):
            column = gaps[i, lane]
            for j in range(i + 1):
                block[np.uint32(entry + j), lane] = precision[column, gaps[j, lane]]
            block[border + i, lane] = gradients[row, column]
            entry += i + 1
        for i in range(n_gaps[lane], size):
            for j in range(i + 1):
                block[np.uint32(entry + j), lane] = i == j
            block[border + i, lane] = 0.0
            entry += i + 1
        distance = 0.0
        for j in range(len(precision)):
            distance += residuals[row, j] * gradients[row, j]
        block[border + size, lane] = distance


@jit
def _sweep(block: Array, size: int, n_lanes: int, scratch: Array) -> None:
    """Turn [[A, b], [., c]] into [[-inv(A), inv(A) b], [., c - b' inv(A) b + log det A]]."""
    determinant, reciprocal, scaled, column = scratch[0], scratch[1], scratch[2], scratch[3:]
    corner = size * (size + 3) // 2
    for pivot in range(size):
        diagonal = pivot * (pivot + 3) // 2
        # With these entries in the pivot's row and column, one rank-one update does it all.
        for i in range(size + 1):
            entry = i * (i + 1) // 2 + pivot if i > pivot else diagonal - pivot + i
            for lane in range(n_lanes):
                column[i, lane] = block[entry, lane]
                block[entry, lane] = 0.0
        for lane in range(n_lanes):
            so_far = determinant[lane] if pivot % _PIVOTS_PER_LOG else 1.0
            determinant[lane] = so_far * column[pivot, lane]
            reciprocal[lane] = 1.0 / column[pivot, lane]
            column[pivot, lane] = -1.0
        entry = 0
        for i in range(size + 1):
            for lane in range(n_lanes):
                scaled[lane] = column[i, lane] * reciprocal[lane]
            for j in range(i + 1):
                for lane in range(n_lanes):
                    block[entry, lane] -= scaled[lane] * column[j, lane]
                entry += 1
        if (pivot + 1) % _PIVOTS_PER_LOG == 0 or pivot == size - 1:
            for lane in range(n_lanes):
                block[corner, lane] += np.log(determinant[lane])


@jit
def _normalise(responsibilities: Array, batch: Array, log_density: Array) -> None:
    """Turn log joint densities into probabilities, and keep the log of their sum."""
    for row in batch:
        peak, total = responsibilities[0, row], 0.0
        for k in range(1, len(responsibilities)):
            peak = responsibilities[k, row] if responsibilities[k, row] > peak else peak
        for k in range(len(responsibilities)):
            excess = responsibilities[k, row] - peak
            responsibilities[k, row] = np.exp(excess) if excess > np.log(_NEGLIGIBLE) else 0.0
            total += responsibilities[k, row]
        for k in range(len(responsibilities)):
            responsibilities[k, row] /= total
        log_density[row] = peak + np.log(total)
