"""Sample a network that has a node for each output, in terms of A, the inverse of its weights.

The likelihood barely changes when similar nodes are rotated into each other. The usual fit settles
that by a sparse prior on A, and the chains keep it: each entry is normal around zero (Tipping
2001). Its variance is its fitted square, plus the largest square in its row of A over n.
"""

import numpy as np

from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.hmc import Density
from skgprn._inference.unmixing import Stretch
from skgprn._model.network.model import NOISE_FLOOR, NetworkModel
from skgprn._runtime import Array
from skgprn._solvers import Solver
from skgprn._solvers.selection import Budget


class SquareTarget(CollapsedTarget):
    """The chains' values at the positions of the weights are those of A."""

    model: NetworkModel

    def __init__(self, model: NetworkModel, solver: Solver, x: Array) -> None:
        super().__init__(model, solver, x.copy())
        self.slots, n = model.weights.constant, len(model.X)
        self.x[self.slots] = A = np.linalg.inv(x[self.slots])
        self.errors = np.abs(A).max(axis=1, keepdims=True) / np.sqrt(n)
        self.variances = A**2 + self.errors**2
        # Dense solves of single nodes are exact and cheapest, unless many cells are unknown.
        self.stretch = None
        if n <= Budget.PROCESS_STEP.dense and solver.name != "markov":
            stretch = Stretch(model, x, np.arange(n), block=A.size * n)
            self._expect(stretch, x, A)
            if (~stretch.exact).sum() <= Budget.PROCESS_STEP.dense:
                self.stretch = stretch

    def expand(self, hypers: Array) -> Array:
        xs = super().expand(hypers)
        xs[..., self.slots] = np.linalg.inv(xs[..., self.slots])
        return xs

    def guessed_root(self) -> Array:
        steps = self.model.table.step * min(1.0, 10 / np.sqrt(len(self.model.X)))
        steps[self.slots] = self.errors
        return np.diag(steps[self.free])

    def density(self, hyper: Array, white: Array, factors: None = None) -> Density:
        x, A, grad = self.expand(hyper), super().expand(hyper)[self.slots], np.zeros(len(self.x))
        by_entries, W = -A / self.variances, x[self.slots]
        value, latents = self._nodewise(x, A, grad) if self.stretch else self._evidence(x, grad)
        grad[self.slots] = by_entries - W.T @ grad[self.slots] @ W.T
        return Density(value + 0.5 * np.vdot(A, by_entries), grad[self.free], latents)

    def _expect(self, stretch: Stretch, x: Array, A: Array) -> Array:
        """Condition on the cells, and return A with the nodes' offsets as a last column."""
        A = np.column_stack([A, -A @ x[self.model.offsets]])
        stretch.factor(self.model, x)
        stretch.expect(A, *self.model.data(x)[:2])
        return A

    def _nodewise(self, x: Array, A: Array, grad: Array) -> tuple[float, Array]:
        """Return what `_evidence` does, from one solve for each node."""
        model, stretch, data = self.model, self.stretch, self.model.data(x)
        assert stretch
        whole = self._expect(stretch, x, A)
        alphas = stretch.alphas(whole)
        stretch.add_gradient(model.nodes, x, whole, grad)
        by_whole = -np.einsum("kij,kj->ki", stretch.scatter, whole)
        by_entries = by_whole[:, :-1] - np.outer(by_whole[:, -1], x[model.offsets])
        grad[self.slots] += -A.T @ by_entries @ A.T - len(model.X) * A.T
        grad[model.offsets] -= by_whole[:, -1] @ A
        data.adjoint(*stretch.by_cells(whole), grad)
        noise = np.array([[node.noise_variance(x) + NOISE_FLOOR] for node in model.nodes])
        noise = noise * stretch.scales
        means = (whole @ stretch.filled.T - noise * alphas).T[self.rows, :, None]
        spreads = (noise - noise**2 * np.einsum("kii->ki", stretch.P)).T[self.rows, :, None]
        value = stretch.bound(whole) + data.log_jacobian + model.prior(x, grad)
        return value, np.concatenate([means, spreads * np.eye(len(A))], axis=2)
