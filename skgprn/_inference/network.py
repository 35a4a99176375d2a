"""The regression network as a function of `x`, with its nodes integrated out."""

from itertools import permutations
from typing import Any, Self

import numpy as np
from scipy import sparse

from skgprn._likelihoods.network import NetworkRows
from skgprn._model.base import Collapsed, Model, Observation
from skgprn._model.outputs import Outputs
from skgprn._model.weights import VariationalWeights, Weights
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn._solvers import Evidence, Latents
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import diagonal

N_WEIGHT_DRAWS = 8
_FLOOR = 1e-7  # the least noise variance of a node or a standardised output


def antithetic_normals(shape: tuple[int, ...]) -> Array:
    """Return fixed normal draws (p, q, J, n) with exact means and variances over the J."""
    p, q, n_draws, n = shape
    half = np.random.default_rng(0).standard_normal((p, q, n_draws // 2, n))
    half /= np.sqrt((half**2).mean(axis=2, keepdims=True))
    return np.concatenate([half, -half], axis=2)


class NetworkModel(Model):
    """`nodes` lists those with a GP first; the others are noise alone.

    `offsets` and `log_noise` are the positions of the outputs' means and noise deviations.
    """

    def __init__(
        self,
        table: Parameters,
        X: Array,
        outputs: Outputs,
        nodes: list[BoundKernel],
        weights: Weights,
        offsets: Array,
        log_noise: Array,
    ) -> None:
        self.table, self.X, self.outputs, self.nodes = table, X, outputs, nodes
        self.weights, self.offsets, self.log_noise = weights, offsets, log_noise
        self._normals = np.empty(0)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_normals": np.empty(0)}

    @property
    def latents(self) -> Latents:
        return [node.terms for node in self.nodes if node.terms]

    @property
    def positions(self) -> Array:
        own = [self.weights.positions, self.offsets, self.log_noise, self.outputs.positions]
        return np.concatenate(own + [node.positions for node in self.nodes])

    def on_nodes(self, nodes: list[int]) -> Self:
        return self.changed(
            nodes=[self.nodes[k] for k in nodes], weights=self.weights.on_nodes(nodes)
        )

    def _noise(self, x: Array) -> tuple[Array, Array]:
        nodes = np.array([node.noise_variance(x) for node in self.nodes])
        return nodes + _FLOOR, np.exp(2 * x[self.log_noise]) + _FLOOR

    def observation(self, x: Array) -> Observation:
        return Observation(x[self.offsets], *self._noise(x), self.outputs.standardise(x).scale)

    def collapse(self, x: Array) -> Collapsed:
        data, weights = self.outputs.standardise(x), self.weights.at(x, self.X)
        node_noise, output_noise = self._noise(x)
        seen = ~np.isnan(data.values)
        residual = np.where(seen, data.values - x[self.offsets], 0.0).T.copy()
        precision = (seen / (data.variances + output_noise)).T.copy()
        W = weights.mean[:, :, None]
        if weights.variance is not None:
            shape = (*W.shape[:2], N_WEIGHT_DRAWS, len(self.X))
            if self._normals.shape != shape:
                self._normals = antithetic_normals(shape)
            normals, deviation = self._normals, np.sqrt(weights.variance)
            W = W + deviation[:, :, None] * normals
        rows = NetworkRows(W, residual, precision, node_noise, len(self.latents))

        def adjoint(evidence: Evidence, grad: Array) -> None:
            by = rows.gradients(evidence)
            by_variance = np.zeros(0)
            if weights.variance is not None:
                by_variance = np.einsum("pqjn,pqjn->pqn", by.weights, normals) / (2 * deviation)
            weights.adjoint(by.weights.sum(axis=2), by_variance, grad)
            grad[self.offsets] -= by.residual.sum(axis=1)
            grad[self.log_noise] += 2 * (output_noise - _FLOOR) * by.output_noise.sum(axis=1)
            for node, by_noise in zip(self.nodes, by.node_noise, strict=True):
                node.pull_noise(x, by_noise, grad)
            data.adjoint(by.residual.T, by.output_noise.T, grad)

        return Collapsed(
            rows.sites, rows.constant + data.log_jacobian - weights.divergence, adjoint
        )

    def shares(self, x: Array) -> tuple[Array, Array]:
        """Return the signal and the noise variance (p, q) that each node gives each output."""
        rows = self.X[:: len(self.X) // 2000 + 1]
        weights = self.weights.at(x, rows)
        squares = weights.mean**2 + (0.0 if weights.variance is None else weights.variance)
        signal = np.array([diagonal(node.terms, x, rows)[0] for node in self.nodes])
        return (squares * signal).mean(axis=2), squares.mean(axis=2) * self._noise(x)[0]

    def normalised(self, x: Array) -> Array:
        """Return the same network with each node's leading amplitude moved into its weights."""
        x = x.copy()
        for k, node in enumerate(self.nodes):
            amplitudes = [term.amplitudes[0] for term in [*node.terms, *node.noise]]
            self.weights.stretch(x, k, x[amplitudes[0]])
            x[amplitudes] -= x[amplitudes[0]]
        return x

    def row_noise(self, x: Array) -> Array:
        """Return each output's noise variance, that of the nodes included."""
        return self.shares(x)[1].sum(axis=1) + self._noise(x)[1]

    def metric(self, x: Array) -> Any:
        """Weights and means are stiff one by one, but soft where the nodes can follow them."""
        constant, (p, q), n = self.weights.constant, self.weights.constant.shape, len(self.X)
        W, (node_noise, output_noise) = x[constant], self._noise(x)
        # With few nodes for many outputs, the outputs' own noise sets the weights' errors.
        noise = output_noise + self.shares(x)[1].sum(axis=1) * (q / p) ** 4
        error = np.sqrt(noise / np.maximum((~np.isnan(self.outputs.y)).sum(axis=0), 1))
        step = self.table.step * min(1.0, 10 / np.sqrt(n))
        step[constant], step[self.offsets] = 2 * error[:, None], 2 * error
        if isinstance(self.weights, VariationalWeights):
            step[self.weights.targets] = np.exp(-0.5 * x[self.weights.log_precisions])
            step[self.weights.log_precisions], step[self.weights.log_scales] = 1.0, 0.4
        moves = [(constant[:, k], 0.1 * W[:, k]) for k in range(q)]
        moves += [(self.offsets, 0.3 * W[:, k]) for k in range(q)]
        # Node j can make up for a share of its weights in another column, the more so the noisier.
        blur = node_noise + 1 / ((W**2).T @ (1 / output_noise) + 1)
        give = np.sqrt(np.outer(0.3 * np.sqrt(blur / n), 1 / (1 + node_noise)))
        moves += [(constant[:, k], give[j, k] * W[:, j]) for j, k in permutations(range(q), 2)]
        rows, values = (np.concatenate(part) for part in zip(*moves, strict=True))
        columns = np.repeat(np.arange(len(moves)), p)
        soft = sparse.csr_array((values, (rows, columns)), (len(x), len(moves)))
        return sparse.hstack([sparse.diags_array(step[self.free]), soft[self.free]], format="csr")
