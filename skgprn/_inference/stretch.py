"""The E-step of `unmixing`, on one stretch of consecutive rows.

The nodes are `Z Aᵀ`, where Z holds the outputs and a column of ones, and node k has the inverse
covariance Pₖ. So the cells (i, j) and (i', j') of Z have the precision

    Σₖ A[k, j] Pₖ[i, i'] A[k, j'].

A cell is *exact* if it was measured with next to no error. The others are *unknown*: missing, or
seen through a site. Their posterior is Gaussian, and is taken to factorise over blocks of rows.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._linalg import cholesky, invert_factored, log_determinant
from skgprn._model.network.model import NetworkModel
from skgprn._solvers.lags import LowerGram
from skgprn.kernels._bound import BoundKernel

JITTER = 1e-10  # the least noise variance, as a share of the signal's
_EXACT = 0.05  # a site counts as exact below this share of its cell's variance given all others
_LOG_2PI = np.log(2 * np.pi)


def _inverse(matrix: Array) -> tuple[Array, float]:
    """Return the inverse of a covariance matrix, which is overwritten, and its log determinant."""
    lower = cholesky(matrix)
    log_det, half = log_determinant(lower), invert_factored(lower)
    inverse = half + half.T
    inverse.flat[:: len(inverse) + 1] /= 2
    return inverse, log_det


class _Block(NamedTuple):
    """Consecutive rows, the positions (i, j) of their unknown cells, and the cells' covariance."""

    rows: slice
    i: Array
    j: Array
    covariance: Array


class Stretch:
    """Call `factor`, then `expect`, and then any of the other methods.

    `filled` (n, p + 1) is the posterior mean of Z. `block` is the number of unknown cells in a
    block. A (p, p + 1) has the nodes' offsets as its last column.
    """

    def __init__(self, model: NetworkModel, x: Array, rows: Array, block: int) -> None:
        self.rows, self.X, self.block = rows, model.X[rows], block
        values = np.nan_to_num(model.data(x).values[rows])
        self.filled = np.column_stack([values, np.ones(len(rows))])

    def factor(self, model: NetworkModel, x: Array) -> None:
        """Compute each node's inverse covariance, `P` (p, n, n)."""
        n, self.scales = len(self.X), model.cells.noise_scale[self.rows]
        self.P, self.tiles, self.log_det = np.empty((len(model.nodes), n, n)), [], 0.0
        for k, (node, noise) in enumerate(zip(model.nodes, model.node_noise(x), strict=True)):
            covariance, tiles = LowerGram(node.terms, self.X)(x, differentiable=True)
            covariance.flat[:: n + 1] += noise * self.scales + JITTER * covariance.diagonal()
            self.P[k], log_det = _inverse(covariance)
            self.tiles.append(tiles)
            self.log_det += log_det

    def alphas(self, A: Array, rows: slice = slice(None)) -> Array:
        """Return Pₖ times the mean of node k, at these rows: (p, n)."""
        return (self.P[:, rows] @ (A @ self.filled.T)[:, :, None])[:, :, 0]

    def expect(self, A: Array, values: Array, variances: Array) -> None:
        """Condition on the cells' values and known variances, which are given for all rows.

        This sets `filled`, and each node's `scatter`, `E[Zᵀ Pₖ Z]`.
        """
        P, Z, p = self.P, self.filled, len(A)
        self.values, missing = np.nan_to_num(values[self.rows]), np.isnan(values[self.rows])
        variances, diagonals = variances[self.rows], np.einsum("kii->ik", P)
        self.prior_precision = diagonals @ A[:, :p] ** 2
        noisy = ~missing & (variances * self.prior_precision > _EXACT)
        self.exact, self.site_precision = ~(missing | noisy), 1 / np.where(noisy, variances, np.inf)
        Z[:, :p][self.exact] = self.values[self.exact]
        self.scatter, self.variances = np.zeros((p, p + 1, p + 1)), np.zeros(variances.shape)
        self.blocks, self.entropy = [], 0.0
        for rows in self._block_rows():
            i, j = np.nonzero(~self.exact[rows])
            i, outputs = i + rows.start, np.eye(p + 1)[j]
            among = P[:, i].take(i, axis=2)
            precision = np.einsum("km,kmn,kn->mn", A[:, j], among, A[:, j])
            covariance, log_det = _inverse(precision + np.diag(self.site_precision[i, j]))
            self.blocks.append(_Block(rows, i, j, covariance))
            self.variances[i, j] = covariance.diagonal()
            self.scatter += outputs.T @ (among * covariance) @ outputs
            self.entropy += 0.5 * (len(i) * (_LOG_2PI + 1) - log_det)
        for rows, i, j, covariance in self.blocks + self.blocks[-2::-1]:  # symmetric Gauss-Seidel
            by_prior = -(A[:, j] * self.alphas(A, rows)[:, i - rows.start]).sum(axis=0)
            by_sites = self.site_precision[i, j] * (self.values[i, j] - Z[i, j])
            Z[i, j] += covariance @ (by_prior + by_sites)
        self.scatter += Z.T @ (P @ Z)
        # Outputs that are exact multiples of each other would leave the scatter singular.
        self.scatter[:, :p, :p] += JITTER * diagonals.sum(axis=0)[:, None, None] * np.eye(p)

    def _block_rows(self) -> list[slice]:
        """Split the rows into blocks with about equally many unknown cells; skip any with none."""
        unknown = (~self.exact).sum(axis=1).cumsum()
        shares = np.linspace(0, unknown[-1], unknown[-1] // self.block + 2)[1:-1]
        edges = np.unique([0, *np.searchsorted(unknown, shares), len(unknown)])
        return [slice(*ends) for ends in pairwise(edges) if not self.exact[slice(*ends)].all()]

    def bound(self, A: Array) -> float:
        """Return the lower bound on the cells' log density, which is exact for a single block."""
        n, p = self.values.shape
        misfit = np.einsum("ki,kij,kj", A, self.scatter, A) + self.log_det + n * p * _LOG_2PI
        squares = (self.values - self.filled[:, :p]) ** 2 + self.variances
        precision, noisy = self.site_precision, self.site_precision > 0
        misfit += np.vdot(precision, squares) + (_LOG_2PI - np.log(precision[noisy])).sum()
        return n * np.linalg.slogdet(A[:, :p])[1] - misfit / 2 + self.entropy

    def add_gradient(self, nodes: list[BoundKernel], x: Array, A: Array, grad: Array) -> None:
        """Add the bound's gradient in the kernels' hyperparameters to `grad`.

        Its gradient in node k's covariance is `(E[α αᵀ] - Pₖ) / 2`. That in the log of each row's
        noise scale is kept as `noise_slopes`.
        """
        self.noise_slopes = np.zeros(len(self.X))
        for k, (node, P, alpha) in enumerate(zip(nodes, self.P, self.alphas(A), strict=True)):
            left, right = [alpha[None]], [alpha[None]]  # stacked, leftᵀ right is E[α αᵀ]
            for _, i, j, covariance in self.blocks:
                uncertain, first = np.unique(i, return_index=True)
                weighted = A[k, j, None] * covariance * A[k, j]
                of_node = np.add.reduceat(np.add.reduceat(weighted, first, 0), first, 1)
                left.append(P[uncertain])
                right.append(of_node @ left[-1])
            by_covariance = 0.5 * (np.vstack(left).T @ np.vstack(right) - P)
            for rows, adjoint in self.tiles[k]:
                tile = by_covariance[rows, : rows.stop].copy()
                tile[:, : rows.start] *= 2  # for its mirror image
                adjoint(tile, grad)
            by_noise = by_covariance.diagonal() * self.scales
            node.pullback_noise(x, by_noise.sum(), grad)
            self.noise_slopes += by_noise * node.noise_variance(x)

    def by_cells(self, A: Array) -> tuple[Array, Array]:
        """Return the bound's gradients (n, p) in the cells' values and in their known variances."""
        precision = self.site_precision
        alpha = precision * (self.values - self.filled[:, :-1])
        by_variances = (alpha**2 - precision + precision**2 * self.variances) / 2
        return -np.where(self.exact, self.alphas(A).T @ A[:, :-1], alpha), by_variances

    def left_out(self, A: Array, outputs: list[int]) -> Array:
        """Return these outputs' errors and variances (2, n, p) with each cell left out; else NaN.

        A cell's precision given the others is a Schur complement, which integrates out the unknown
        cells of its block.
        """
        own = np.where(self.exact, self.prior_precision, self.site_precision)
        explained = self.site_precision**2 * self.variances
        for rows, i, j, covariance in self.blocks if outputs else ():
            cross = np.tensordot(A.T[outputs], self.P[:, rows].take(i, axis=2) * A[:, None, j], 1)
            through_unknown = np.vecdot(cross @ covariance, cross).T
            explained[rows, outputs] += self.exact[rows, outputs] * through_unknown
        wanted = (own > 0) & np.isin(np.arange(len(A)), outputs)
        variance = 1 / np.where(wanted, np.maximum(own - explained, 1e-9 * own), np.nan)
        return np.array([-self.by_cells(A)[0] * variance, variance])
