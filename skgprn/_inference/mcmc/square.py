"""Sample a network that has a node for each output, in terms of A, the inverse of its weights.

The likelihood barely changes when similar nodes are rotated into each other. The usual fit settles
that by a sparse prior on A, and the chains keep it: each entry is normal around zero (Tipping
2001). Its variance is its fitted square, plus the largest square in its row of A over n.
"""

from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.hmc import Density
from skgprn._inference.stretch import Stretch
from skgprn._model.network.model import NetworkModel
from skgprn._solvers import Solver
from skgprn._solvers.selection import Budget


class SquareTarget(CollapsedTarget):
    """The chains' values at the positions of the weights are those of A."""

    def __init__(self, model: NetworkModel, solver: Solver, x: Array) -> None:
        super().__init__(model, solver, x)
        self.slots, n = model.weights.constant, len(model.X)
        self.x[self.slots] = A = np.linalg.inv(x[self.slots])
        self.errors = np.abs(A).max(axis=1, keepdims=True) / np.sqrt(n)
        self.variances = A**2 + self.errors**2
        # Dense solves of single nodes are exact and cheapest, unless many cells are unknown.
        self.stretch: Any = None
        if n <= Budget.PROCESS_STEP.dense and solver.name != "markov":
            self.stretch = Stretch(model, x, np.arange(n), block=A.size * n)
            self._expect(x, A)
            if (~self.stretch.exact).sum() > Budget.PROCESS_STEP.dense:
                self.stretch = None

    def expand(self, hyper: Array) -> Array:
        x = super().expand(hyper)
        x[self.slots] = np.linalg.inv(x[self.slots])
        return x

    def guessed_root(self) -> Array:
        steps = self.model.table.step * min(1.0, 10 / np.sqrt(len(self.model.X)))
        steps[self.slots] = self.errors
        return np.diag(steps[self.free])

    def density(self, hyper: Array, white: Array, factors: None = None) -> Density:
        x, A, grad = self.expand(hyper), super().expand(hyper)[self.slots], np.zeros(len(self.x))
        W, prior_slopes = x[self.slots], -A / self.variances
        value, latents = self._by_node(x, A, grad) if self.stretch else self._log_posterior(x, grad)
        grad[self.slots] = prior_slopes - W.T @ grad[self.slots] @ W.T
        return Density(value + 0.5 * np.vdot(A, prior_slopes), grad[self.free], x, latents)

    def _expect(self, x: Array, A: Array) -> Array:
        """Condition on the cells, and return A with the nodes' offsets as a last column."""
        A = np.column_stack([A, -A @ x[self.model.offsets]])
        self.stretch.factor(self.model, x)
        self.stretch.expect(A, *self.model.data(x)[:2])
        return A

    def _by_node(self, x: Array, A: Array, grad: Array) -> tuple[float, Array]:
        """Return what `_log_posterior` does, from one solve for each node."""
        model, stretch, data = self.model, self.stretch, self.model.data(x)
        whole = self._expect(x, A)  # each `by_` below is a derivative of the log evidence
        stretch.add_gradient(model.nodes, x, whole, grad)
        by_whole = -np.einsum("kij,kj->ki", stretch.scatter, whole)
        by_entries = by_whole[:, :-1] - np.outer(by_whole[:, -1], x[model.offsets])
        grad[self.slots] += -A.T @ by_entries @ A.T - len(model.X) * A.T
        grad[model.offsets] -= by_whole[:, -1] @ A
        data.adjoint(*stretch.by_cells(whole), grad)
        noise = model.node_noise(x)[:, None] * stretch.scales
        means = (whole @ stretch.filled.T - noise * stretch.alphas(whole)).T[self.rows, :, None]
        variances = (noise - noise**2 * np.einsum("kii->ki", stretch.P)).T[self.rows, :, None]
        value = stretch.bound(whole) + data.log_jacobian + self.prior(x, grad)
        return value, np.concatenate([means, variances * np.eye(len(A))], axis=2)
