"""Fit a network that has as many nodes as outputs, by EM with one solve for each node.

The nodes `s = A z + b` of the outputs z are independent GPs with noise, so W is the inverse of A.
The identity is separate GPs, a node of noise alone is correlated noise, and a triangular A
regresses each output on the ones before it. With Pₖ the inverse covariance of node k,

    log p(z) = n log |A| - ½ Σₖ (sₖᵀ Pₖ sₖ - log |Pₖ|) + constant.

E-step  The cells that are missing, or known only through a site, are jointly Gaussian. Their
        covariance is worked out in blocks of consecutive rows.
M-step  Each row of A has a closed form given the others (Ono 2011), under a sparse prior on the
        entries off the diagonal (Tipping 2001). The kernels take one step of Rprop.

The rows are cut into consecutive stretches that are treated as independent, so the time is linear
in their number.
"""

from functools import reduce
from itertools import pairwise
from operator import add
from typing import NamedTuple

import numpy as np

from skgprn._inference.network_noise import with_new_sites
from skgprn._inference.optimise import Limits
from skgprn._inference.rprop import rprop_step
from skgprn._linalg import (
    cholesky,
    invert_factored,
    jittered_cholesky,
    log_determinant,
    solve_lower,
)
from skgprn._model.latent import MEAN_SPREAD
from skgprn._model.network.model import NOISE_FLOOR, NetworkModel, Residuals
from skgprn._runtime import Array
from skgprn._solvers.dense import lower_gram
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._bound import BoundKernel

STRETCH = 512  # rows whose covariance is inverted at once
FEW_STEPS = 4  # enough EM steps for a run to adjust to a change in its model
_BLOCK = 100, 300  # unknown cells whose covariance is worked out at once: in general, on a series
_EXACT = 0.05  # a site counts as exact below this share of its cell's variance given all others
_ROUNDING = 1e-10  # the least noise variance, as a share of the signal's
_FIRST_STEP, _LONGEST_STEP = 0.25, 0.6  # of Rprop, in the kernels' log hyperparameters
_OWN_NOISE = 1e-3  # output noise, as a share of its conditional noise: keeps a joint solve stable
_SLIGHT = 0.5  # a term whose variance is above this share of the noise's is never dropped
_TERM_ODDS = 1.5  # nats of evidence that a kernel's term must add to be kept
_LOG_2PI = np.log(2 * np.pi)


def _inverse(matrix: Array) -> tuple[Array, float]:
    """Return the inverse of a covariance matrix, which is overwritten, and its log determinant."""
    lower = cholesky(matrix)
    log_det, half = log_determinant(lower), invert_factored(lower)
    inverse = half + half.T
    inverse.flat[:: len(inverse) + 1] /= 2
    return inverse, log_det


class _Block(NamedTuple):
    """Consecutive rows, and the positions and posterior covariance of their unknown cells."""

    rows: slice
    i: Array
    j: Array
    covariance: Array


class Stretch:
    """Some rows, with each node's inverse covariance P (p, n, n) and the outputs' posterior.

    `filled` has the outputs' posterior means, and a last column of ones. `block` is the number of
    unknown cells whose covariance is worked out at once.
    """

    def __init__(self, model: NetworkModel, x: Array, rows: Array, block: int) -> None:
        self.rows, self.X, self.block = rows, model.X[rows], block
        self.filled = np.column_stack(
            [np.nan_to_num(model.data(x).values[rows]), np.ones(len(rows))]
        )

    def factor(self, model: NetworkModel, x: Array) -> None:
        n, self.scales = len(self.X), model.cells.noise_scale[self.rows]
        self.P, self.tiles, self.log_det = np.empty((len(model.nodes), n, n)), [], 0.0
        for k, node in enumerate(model.nodes):
            covariance, tiles = lower_gram(node.terms, x, self.X, differentiable=True)
            noise = (node.noise_variance(x) + NOISE_FLOOR) * self.scales
            covariance.flat[:: n + 1] += noise + _ROUNDING * covariance.diagonal()
            self.P[k], log_det = _inverse(covariance)
            self.tiles.append(tiles)
            self.log_det += log_det

    def alphas(self, A: Array) -> Array:
        """Return each node's mean values times its P, (p, n)."""
        return (self.P @ (A @ self.filled.T)[:, :, None])[:, :, 0]

    def expect(self, A: Array, values: Array, variances: Array) -> None:
        """Run the E-step: condition on the cells, and find each node's `scatter`, `E[Zᵀ P Z]`."""
        P, Z, p = self.P, self.filled, len(A)
        self.values, missing = np.nan_to_num(values[self.rows]), np.isnan(values[self.rows])
        variances = variances[self.rows]
        soft = ~missing & (variances * (np.einsum("kii->ik", P) @ A[:, :p] ** 2) > _EXACT)
        self.exact, self.precision = ~(missing | soft), soft / np.where(soft, variances, 1.0)
        Z[:, :p][self.exact] = self.values[self.exact]
        self.scatter, self.blocks, self.entropy = np.zeros((p, p + 1, p + 1)), [], 0.0
        for rows in self._cuts():
            i, j = np.nonzero(~self.exact[rows])
            i, a, outputs = i + rows.start, A[:, j], np.eye(p + 1)[j]
            among = P[:, i].take(i, axis=2)
            precision = np.einsum("km,kmn,kn->mn", a, among, a) + np.diag(self.precision[i, j])
            covariance, log_det = _inverse(precision) if len(i) else (precision, 0.0)
            self.blocks.append(_Block(rows, i, j, covariance))
            self.scatter += outputs.T @ (among * covariance) @ outputs
            self.entropy += 0.5 * (len(i) * (_LOG_2PI + 1) - log_det)
            self.entropy -= 0.5 * self.precision[i, j] @ covariance.diagonal()
        for rows, i, j, covariance in self.blocks + self.blocks[-2::-1]:  # Gauss-Seidel
            alphas = (P[:, rows] @ (A @ Z.T)[:, :, None])[:, i - rows.start, 0]
            pull = self.precision[i, j] * (self.values[i, j] - Z[i, j])
            Z[i, j] += covariance @ (pull - (A[:, j] * alphas).sum(axis=0))
        self.scatter += Z.T @ (P @ Z)
        # Outputs that are exact multiples of each other would leave that singular.
        self.scatter[:, :p, :p] += _ROUNDING * np.einsum("kii->k", P)[:, None, None] * np.eye(p)

    def _cuts(self) -> list[slice]:
        """Split the rows into blocks with about equal numbers of unknown cells."""
        unknown = (~self.exact).sum(axis=1).cumsum()
        shares = np.linspace(0, unknown[-1], unknown[-1] // self.block + 2)[1:-1]
        edges = np.unique([0, *np.searchsorted(unknown, shares), len(unknown)])
        return [slice(*pair) for pair in pairwise(edges)]

    def bound(self, A: Array) -> float:
        """Return the bound on the cells' log density, which is exact for a single block."""
        n, p = self.values.shape
        misfit = np.einsum("ki,kij,kj", A, self.scatter, A) + self.log_det + n * p * _LOG_2PI
        soft = self.precision > 0
        precision, errors = self.precision[soft], (self.values - self.filled[:, :p])[soft]
        misfit += (precision * errors**2 + _LOG_2PI - np.log(precision)).sum()
        return n * np.linalg.slogdet(A[:, :p])[1] - misfit / 2 + self.entropy

    def add_gradient(self, nodes: list[BoundKernel], x: Array, A: Array, grad: Array) -> None:
        """Add the gradient in the kernels' hyperparameters to `grad`.

        The gradient in the log of each row's noise scale is kept as `noise_slopes`.
        """
        self.noise_slopes = np.zeros(len(self.X))
        for k, (node, P, alpha) in enumerate(zip(nodes, self.P, self.alphas(A), strict=True)):
            spread = [alpha[None]]  # stacked, spreadᵀ other is the expectation of α αᵀ
            other = [alpha[None]]
            for _, i, j, covariance in self.blocks:
                if len(i):
                    uncertain, first = np.unique(i, return_index=True)
                    weighted = A[k, j, None] * covariance * A[k, j]
                    of_node = np.add.reduceat(np.add.reduceat(weighted, first, 0), first, 1)
                    spread.append(P[uncertain])
                    other.append(of_node @ spread[-1])
            by_covariance = 0.5 * (np.vstack(spread).T @ np.vstack(other) - P)
            for rows, adjoint in self.tiles[k]:
                tile = by_covariance[rows, : rows.stop].copy()
                tile[:, : rows.start] *= 2  # for its mirror image
                adjoint(tile, grad)
            by_noise = by_covariance.diagonal() * self.scales
            node.pullback_noise(x, by_noise.sum(), grad)
            self.noise_slopes += by_noise * node.noise_variance(x)

    def by_cells(self, A: Array) -> tuple[Array, Array]:
        """Return the gradients (n, p) in the cells' values and in their known variances."""
        pull = self.precision * (self.values - self.filled[:, :-1])
        by_variances = pull**2 - self.precision
        for _, i, j, covariance in self.blocks:
            by_variances[i, j] += self.precision[i, j] ** 2 * covariance.diagonal()
        return -np.where(self.exact, self.alphas(A).T @ A[:, :-1], pull), by_variances / 2

    def node_density(self, row: Array, grams: list[Array], noise: float) -> float:
        """Return the log density of one node's mean values, up to a constant, under these terms."""
        covariance = sum(grams, np.diag(noise * self.scales))
        lower = jittered_cholesky(covariance, _ROUNDING)
        white = solve_lower(lower, (self.filled @ row)[None])
        return -0.5 * (np.vdot(white, white) + log_determinant(lower))

    def left_out(self, A: Array, outputs: list[int]) -> Array:
        """Return the errors and variances (2, n, p) of these outputs, each cell left out."""
        out, alpha = np.full((2, *self.values.shape), np.nan), -self.by_cells(A)[0]
        for rows, i, j, covariance in self.blocks if outputs else ():
            crosses = np.tensordot(
                A[:, outputs].T, self.P[:, rows].take(i, axis=2) * A[:, None, j], 1
            )
            for output, cross in zip(outputs, crosses, strict=True):
                exact, precision = self.exact[:, output], self.precision[:, output]
                seen = rows.start + np.flatnonzero((exact | (precision > 0))[rows])
                # Integrate out the block's unknown cells, by a Schur complement of the precision.
                cross = cross[seen - rows.start] * exact[seen, None]
                cross -= precision[seen, None] * ((seen[:, None] == i) & (j == output))
                taken, squares = cross @ covariance, A[:, output] ** 2
                own = np.where(exact[seen], squares @ self.P[:, seen, seen], precision[seen])
                variance = 1 / np.maximum(own - (taken * cross).sum(axis=1), 1e-9 * own)
                out[:, seen, output] = alpha[seen, output] * variance, variance
        return out


class Unmixing:
    """A resumable run of EM from `x`. `A` (p, p + 1) has b as its last column.

    `value` is the log evidence, and `correction` the part of it that is due to non-Gaussian noise.
    """

    def __init__(self, model: NetworkModel, x: Array, choice: SolverChoice) -> None:
        self.model, self.x, self.choice = model, model.table.extended(x), choice
        n, p = model.outputs.y.shape
        self.A = np.linalg.solve(
            self.x[model.weights.constant], np.column_stack([np.eye(p), -self.x[model.offsets]])
        )
        parts = np.array_split(np.arange(n), -(-n // STRETCH))
        block = _BLOCK[model.X.shape[1] == 1]
        self.stretches = [Stretch(model, self.x, rows, block) for rows in parts]
        # The share of the rows that are informative about each entry of A.
        counts = (~np.isnan(model.outputs.y)).sum(axis=0)
        self._informed = np.minimum.outer(counts, np.append(counts, n)).clip(1) / n
        self._ridge, self._n_steps = np.empty(0), 0
        self._steps, self._signs = np.full(len(self.x), _FIRST_STEP), np.zeros(len(self.x))

    def run(self, n_steps: int, limits: Limits) -> "Unmixing":
        """Take this many steps, and write the weights into `x`."""
        n_steps = min(n_steps, limits.max_iter)
        for step in range(n_steps + 1):
            for stretch in self.stretches:
                stretch.factor(self.model, self.x)
            self._expect()
            grad = self._gradient()
            gaussian = sum(stretch.bound(self.A) for stretch in self.stretches)
            gaussian += self.model.data(self.x).log_jacobian
            self.model, self.correction = with_new_sites(
                self.model, self.x, self.residuals(self.model.inexact_outputs), self.choice, True
            )
            if step < n_steps:
                self._update_unmixing()
                self._n_steps += 1
                if not self._n_steps % (2 * FEW_STEPS):
                    self.model = self.model.changed(nodes=[*map(self._pruned, range(len(self.A)))])
                self._update_kernels(grad)
                limits.report()
        limits.counts.append(n_steps)
        self.value, W = gaussian + self.correction, np.linalg.inv(self.A[:, :-1])
        self.x[self.model.weights.constant], self.x[self.model.offsets] = W, -W @ self.A[:, -1]
        noise = np.array([node.noise_variance(self.x) for node in self.model.nodes]) + NOISE_FLOOR
        self.x[self.model.log_noise] = 0.5 * np.log(_OWN_NOISE / (1 / noise @ self.A[:, :-1] ** 2))
        return self

    def residuals(self, outputs: list[int]) -> Residuals:
        """Return the leave-one-out residuals of these outputs' cells."""
        left_out = np.hstack([stretch.left_out(self.A, outputs) for stretch in self.stretches])
        slopes, scales = np.hstack([(s.noise_slopes, s.scales) for s in self.stretches])
        n_values = (~np.isnan(self.model.outputs.y)).sum(axis=1)
        return Residuals(left_out[0], left_out[1], (scales * (n_values + 2 * slopes)).clip(0))

    def _expect(self) -> None:
        values, variances = self.model.data(self.x)[:2]
        for stretch in self.stretches:
            stretch.expect(self.A, values, variances)

    def _gradient(self) -> Array:
        grad = np.zeros(len(self.x))
        for stretch in self.stretches:
            stretch.add_gradient(self.model.nodes, self.x, self.A, grad)
        self.model.prior(self.x, grad)
        return grad

    def _update_kernels(self, grad: Array) -> None:
        free = np.concatenate([node.positions for node in self.model.nodes])
        free = free[self.model.table.free[free]]
        steps, signs = rprop_step(grad[free], self._steps[free], self._signs[free], _LONGEST_STEP)
        self._steps[free], self._signs[free] = steps, signs
        # A hyperparameter that is sharply determined, such as a period, has a short `step`.
        size = np.minimum(2 * self.model.table.step[free], 1.0)
        self.x[free] += signs * steps * size

    def _variances(self, scatter: Array) -> Array:
        """Return the posterior variances of A's entries, given those on its diagonal."""
        p, root = len(self.A), np.sqrt(self._informed)
        own, precision = np.arange(p), scatter * root[:, :, None] * root[:, None]
        self._ridge[own, own], self._ridge[:, p] = 0.0, (MEAN_SPREAD * self.A[own, own]) ** -2
        precision[own, own, :] = precision[own, :, own] = np.eye(p, p + 1)
        return np.einsum(
            "kjj->kj", np.linalg.inv(precision + self._ridge[..., None] * np.eye(p + 1))
        )

    def _update_unmixing(self) -> None:
        A, n, p = self.A, len(self.model.X), len(self.A)
        scatter = np.sum([stretch.scatter for stretch in self.stretches], axis=0)
        if self._ridge.size:
            self._ridge = 1 / (A**2 + self._variances(scatter))
        else:  # the prior starts as strong as two rows
            self._ridge = 2 * np.einsum("kjj->kj", scatter) / n
        # Each entry's posterior over prior variance; 1 minus it is its degrees of freedom.
        self._left = np.where(np.eye(p, p + 1), 1.0, self._variances(scatter) * self._ridge)
        n_rows = n - np.minimum((1 - self._left).sum(axis=1), n * self._informed[:, p] / 2)
        inverses = np.linalg.inv(scatter + self._ridge[..., None] * np.eye(p + 1))
        for k in [*range(p)] * 3:
            column = np.append(np.linalg.solve(A[:, :p], np.eye(p)[k]), 0.0)
            row = inverses[k] @ column
            A[k] = row * np.sqrt(n_rows[k] / (row @ column))

    @property
    def occam_factor(self) -> float:
        """The log evidence that is lost by integrating out the entries off A's diagonal."""
        return 0.5 * (self._ridge * self.A**2 - np.log(self._left))[:, :-1].sum()

    @property
    def link_gain(self) -> float:
        """Roughly the log evidence that the entries off A's diagonal add, by Wald's statistic."""
        squares = (self._ridge * self.A**2 / self._left)[:, :-1]
        return 0.5 * squares.sum() - self.occam_factor

    @property
    def n_links(self) -> float:
        """The effective number of entries off A's diagonal."""
        return (1 - self._left[:, :-1]).sum()

    def _pruned(self, k: int) -> BoundKernel:
        """Return node k's kernel without the terms that are negligible or act like white noise."""
        node, stretches = self.model.nodes[k], self.stretches
        parts, noise = node.split(), node.noise_variance(self.x) + NOISE_FLOOR
        grams = {
            part: [lower_gram(part.terms, self.x, s.X)[0] for s in stretches]
            for part in parts
            if part.terms
        }
        amplitudes = [t.amplitudes[0] for t in node.noise if self.model.table.free[t.amplitudes[0]]]

        def log_density(kept: list[BoundKernel], noise: float) -> float:
            return sum(
                s.node_density(self.A[k], [grams[part][i] for part in kept if part.terms], noise)
                for i, s in enumerate(stretches)
            )

        best, first = log_density(parts, noise), stretches[0]
        squared = first.P[k] @ first.P[k]
        for part in sorted(grams, key=lambda part: grams[part][0].trace()):
            # Project the term onto the noise in the Fisher metric; the noise gains that variance.
            lower, others = grams[part][0], [other for other in parts if other is not part]
            overlap = 2 * np.vdot(np.tril(lower), squared) - lower.diagonal() @ squared.diagonal()
            taken = bool(amplitudes) * overlap / (squared.diagonal() @ first.scales)
            # Keep a large slow term: it adds little evidence, but much of the variance in a gap.
            slight = lower.diagonal().mean() - taken < _SLIGHT * (noise + taken)
            if (
                others
                and slight
                and (value := log_density(others, noise + taken)) > best - _TERM_ODDS
            ):
                self.x[amplitudes] += 0.5 * np.log1p(taken / noise)
                parts, noise, best = others, noise + taken, value
        return reduce(add, parts)

    @property
    def nodes(self) -> Array:
        """The posterior means (n, p) of the nodes with their noise."""
        return np.vstack([stretch.filled for stretch in self.stretches]) @ self.A.T
