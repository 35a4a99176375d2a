"""Fit a network that has as many nodes as outputs, by EM with one solve for each node.

The nodes `s = A z + b` of the outputs z are independent GPs with noise, so W is the inverse of A.
The identity is separate GPs, a node of noise alone is correlated noise, and a triangular A
regresses each output on the ones before it. With Pₖ the inverse covariance of node k,

    log p(z) = n log |A| - ½ Σₖ (sₖᵀ Pₖ sₖ - log |Pₖ|) + constant.

E-step  The cells that are missing, or known only through a site, are jointly Gaussian; see
        `stretch`.
M-step  Each row of A has a closed form given the others (Ono 2011). Each entry off the diagonal has
        a normal prior whose precision is learned, which makes A sparse (Tipping 2001). The kernels
        take one step of Rprop.

The rows are cut into consecutive stretches that are treated as independent, so the time is linear
in their number.
"""

import math
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.network_noise import with_new_sites
from skgprn._inference.optimise import Limits
from skgprn._inference.rprop import Rprop
from skgprn._inference.stretch import JITTER, Stretch
from skgprn._linalg import jittered_cholesky, log_determinant, solve_lower
from skgprn._model.latent import MEAN_SPREAD
from skgprn._model.network.model import NetworkModel, Residuals
from skgprn._solvers.lags import LowerGram
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._bound import BoundKernel

STRETCH = 512  # rows whose covariance is inverted at once
FEW_STEPS = 4  # enough EM steps for a run to adjust to a change in its model
_BLOCK = 100, 300  # unknown cells whose covariance is worked out at once: in general, on a series
_FIRST_STEP, _LONGEST_STEP = 0.25, 0.6  # of Rprop, in the kernels' log hyperparameters
_OWN_NOISE = 1e-3  # output noise, as a share of its conditional noise: keeps a joint solve stable
_SLIGHT = 0.5  # a term whose variance is above this share of the noise's is never dropped


class Unmixing:
    """A resumable run of EM from `x`. `A` (p, p + 1) has b as its last column.

    A long run drops each small term of a kernel that adds under `term_odds` nats of evidence.
    After a run, `value` is the log evidence.
    """

    def __init__(
        self, model: NetworkModel, x: Array, choice: SolverChoice, term_odds: float
    ) -> None:
        x, (n, p) = model.table.extended(x), model.outputs.y.shape
        self.model, self.x, self.choice, self.term_odds = model, x, choice, term_odds
        W, means = x[model.weights.constant], x[model.offsets]
        self.A = np.linalg.solve(W, np.column_stack([np.eye(p), -means]))
        parts = np.array_split(np.arange(n), math.ceil(n / STRETCH))
        self.stretches = [Stretch(model, x, rows, _BLOCK[model.X.shape[1] == 1]) for rows in parts]
        # The share of the rows that are informative about each entry of A.
        counts = (~np.isnan(model.outputs.y)).sum(axis=0)
        self._informed = np.minimum.outer(counts, np.append(counts, n)).clip(1) / n
        self._prior_precision, self._n_steps = np.zeros(self.A.shape), 0
        self._rprop = Rprop(np.full(len(x), _FIRST_STEP))

    def run(self, n_steps: int, limits: Limits) -> Self:
        """Take this many steps, and write the weights into `x`."""
        n_steps = min(n_steps, limits.max_iter)
        grad = self._expect()
        for _ in range(n_steps):
            self._update_unmixing()
            self._n_steps += 1
            if not self._n_steps % (2 * FEW_STEPS):
                self.model = self.model.changed(nodes=[self._pruned(k) for k in range(len(self.A))])
            self._update_kernels(grad)
            limits.report()
            grad = self._expect()
        limits.counts.append(n_steps)
        model, x, W = self.model, self.x, np.linalg.inv(self.A[:, :-1])
        x[model.weights.constant], x[model.offsets] = W, -W @ self.A[:, -1]
        precision = (
            1 / model.node_noise(x) @ self.A[:, :-1] ** 2
        )  # of each output, given the others
        x[model.log_noise] = 0.5 * np.log(_OWN_NOISE / precision)
        return self

    def _expect(self) -> Array:
        """Run the E-step, update the noise's sites, and return the gradient for the kernels."""
        model, x, data = self.model, self.x, self.model.data(self.x)
        grad, gaussian = np.zeros(len(x)), data.log_jacobian
        for stretch in self.stretches:
            stretch.factor(model, x)
            stretch.expect(self.A, data.values, data.variances)
            stretch.add_gradient(model.nodes, x, self.A, grad)
            gaussian += stretch.bound(self.A)
        model.prior(x, grad)
        residuals = self.residuals(model.inexact_outputs)
        self.model, correction = with_new_sites(model, x, residuals, self.choice, learn=True)
        self.value = gaussian + correction
        return grad

    def residuals(self, outputs: list[int]) -> Residuals:
        """Return the leave-one-out residuals of these outputs' cells."""
        error, variance = np.hstack([s.left_out(self.A, outputs) for s in self.stretches])
        slopes, scales = np.hstack([(s.noise_slopes, s.scales) for s in self.stretches])
        n_values = (~np.isnan(self.model.outputs.y)).sum(axis=1)
        return Residuals(error, variance, (scales * (n_values + 2 * slopes)).clip(0))

    @property
    def nodes(self) -> Array:
        """The posterior means (n, p) of the nodes with their noise."""
        return np.vstack([stretch.filled for stretch in self.stretches]) @ self.A.T

    @property
    def node_jitter(self) -> Array:
        """The variances (p,) that the outputs' jitter adds to the nodes.

        Where an output is an exact sum of others, one node consists of nothing else.
        """
        return JITTER * (self.A[:, :-1] ** 2).sum(axis=1)

    def _update_kernels(self, grad: Array) -> None:
        free = np.concatenate([node.positions for node in self.model.nodes])
        free = free[self.model.table.free[free]]
        # A hyperparameter that is sharply determined, such as a period, has a short `step`.
        unit = np.minimum(2 * self.model.table.step[free], 1.0)
        self.x[free] += unit * self._rprop.step(grad, _LONGEST_STEP)[free]

    def _variances(self, scatter: Array) -> Array:
        """Return the posterior variances of A's entries, given those on its diagonal."""
        p, root = len(self.A), np.sqrt(self._informed)
        own, precision = np.arange(p), scatter * root[:, :, None] * root[:, None]
        precision[own, own, :] = precision[own, :, own] = np.eye(p, p + 1)
        covariance = np.linalg.inv(precision + self._prior_precision[..., None] * np.eye(p + 1))
        return np.einsum("kjj->kj", covariance)

    def _update_unmixing(self) -> None:
        """Run the M-step for the prior of A, and then for A."""
        A, n, p = self.A, len(self.model.X), len(self.A)
        scatter = np.sum([stretch.scatter for stretch in self.stretches], axis=0)
        prior = self._prior_precision
        prior[:, p] = (MEAN_SPREAD * A.diagonal()) ** -2
        if self._n_steps:
            wanted = 1 / (A**2 + self._variances(scatter))
        else:  # the prior starts as strong as two rows
            wanted = 2 * np.einsum("kjj->kj", scatter) / n
        prior[:, :p] = wanted[:, :p] * (1 - np.eye(p))  # flat on the diagonal
        # Each entry's posterior over its prior variance, which is 1 less its degrees of freedom.
        self._shrinkage = self._variances(scatter) * prior + np.eye(p, p + 1)
        n_rows = n - np.minimum((1 - self._shrinkage).sum(axis=1), n * self._informed[:, p] / 2)
        inverses = np.linalg.inv(scatter + prior[..., None] * np.eye(p + 1))
        for k in [*range(p)] * 3:
            column = np.append(np.linalg.solve(A[:, :p], np.eye(p)[k]), 0.0)
            row = inverses[k] @ column
            A[k] = row * np.sqrt(n_rows[k] / (row @ column))

    @property
    def occam_factor(self) -> float:
        """The log evidence that is lost by integrating out the entries off A's diagonal."""
        return 0.5 * (self._prior_precision * self.A**2 - np.log(self._shrinkage))[:, :-1].sum()

    @property
    def link_gain(self) -> float:
        """Roughly the log evidence that the entries off A's diagonal add, by Wald's statistic."""
        wald = (self._prior_precision * self.A**2 / self._shrinkage)[:, :-1].sum()
        return 0.5 * wald - self.occam_factor

    @property
    def n_links(self) -> float:
        """The effective number of entries off A's diagonal."""
        return (1 - self._shrinkage[:, :-1]).sum()

    def _pruned(self, k: int) -> BoundKernel:
        """Return node k's kernel without the terms that are negligible or act like white noise.

        The terms are tried from the smallest up. The noise in `x` takes over what is dropped.
        """
        node, stretches, x = self.model.nodes[k], self.stretches, self.x
        parts, noise = node.split(), self.model.node_noise(x)[k]
        signal = [part for part in parts if part.terms]
        grams = {part: [LowerGram(part.terms, s.X)(x)[0] for s in stretches] for part in signal}
        amplitudes = [t.amplitudes[0] for t in node.noise if self.model.table.free[t.amplitudes[0]]]

        def log_density(kept: list[BoundKernel], noise: float) -> float:
            """Return that of the node's mean values, up to a constant."""
            total = 0.0
            for i, stretch in enumerate(stretches):
                terms = [grams[part][i] for part in kept if part.terms]
                lower = jittered_cholesky(sum(terms, np.diag(noise * stretch.scales)), JITTER)
                white = solve_lower(lower, (stretch.filled @ self.A[k])[None])
                total -= 0.5 * (np.vdot(white, white) + log_determinant(lower))
            return total

        best, squared = log_density(parts, noise), stretches[0].P[k] @ stretches[0].P[k]
        for part in sorted(signal, key=lambda part: grams[part][0].trace()):
            # Project the term onto the noise in the Fisher metric; the noise gains that variance.
            lower, others = grams[part][0], [other for other in parts if other is not part]
            overlap = 2 * np.vdot(np.tril(lower), squared) - lower.diagonal() @ squared.diagonal()
            taken = overlap / (squared.diagonal() @ stretches[0].scales) if amplitudes else 0.0
            # Keep a large slow term: it adds little evidence, but much of the variance in a gap.
            if not others or lower.diagonal().mean() - taken >= _SLIGHT * (noise + taken):
                continue
            if (value := log_density(others, noise + taken)) > best - self.term_odds:
                x[amplitudes] += 0.5 * np.log1p(taken / noise)
                parts, noise, best = others, noise + taken, value
        return reduce(add, parts)
