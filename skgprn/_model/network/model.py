"""The regression network (Wilson, Knowles and Ghahramani 2012), with its GPs integrated out.

    y = μ + W(x) (f(x) + node noise) + g(x) + output noise

The nodes f are shared, and each g is private to one output. A cell that is not a Gaussian
measurement takes part through a Gaussian site.

The node noise is integrated out of each row's likelihood. Inside the nodes' variational posterior
it would make the weights collapse to a constant.
"""

from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from skgprn._arrays import TINY, Array, thinned
from skgprn._inputs import is_map
from skgprn._model.base import Collapsed, Model, Observation
from skgprn._model.network.observers import Observer
from skgprn._model.network.rows import NetworkRows
from skgprn._model.network.weights import VariationalWeights, Weights
from skgprn._model.outputs import Outputs, Standardised
from skgprn._model.process import ProcessModel
from skgprn._parameters import Parameters
from skgprn._solvers import Evidence, Latents, Solver
from skgprn._solvers.dense import DenseSolver
from skgprn._solvers.markov.selection import build_markov, markov_cost
from skgprn._solvers.neighbors.solver import NeighborSolver
from skgprn._solvers.nodewise import NodewiseSolver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import diagonal

N_WEIGHT_DRAWS = 8  # of changing weights, for each row; the errors average out over the rows
FIRST_DOF = 5.0  # the median of the prior of Student-t's degrees of freedom
NOISE_FLOOR = 1e-7  # the least noise variance of a node or a standardised output
_JOINT_CELLS = 1000, 4500  # rows times nodes that are solved together: in a table, and elsewhere
_JOINT_ON_MAPS = 4  # nodes that are solved together on a map of any size
_JOINT_WORK = 3e6  # nanoseconds a row that filtering all the nodes of a series together may take


def antithetic_normals(shape: tuple[int, ...]) -> Array:
    """Return fixed normal draws (p, q, J, n) with exact means and variances over the J."""
    p, q, n_draws, n = shape
    half = np.random.default_rng(0).standard_normal((p, q, n_draws // 2, n))
    half /= np.sqrt((half**2).mean(axis=2, keepdims=True))
    return np.concatenate([half, -half], axis=2)


class CellSites(NamedTuple):
    """The cells' Gaussian sites (n, p): a shift to take from each value, and a variance to add.

    The `site_` pair stands in for a value that is not a Gaussian measurement. The `private_` pair
    is zero except in models stored by version 0.2.0, which solved private GPs separately; it is
    their cavity. `noise_scale` (n,) multiplies the variances of the node and output noise.
    """

    private_mean: Array
    private_variance: Array
    site_shift: Array
    site_variance: Array
    noise_scale: Array

    @classmethod
    def plain(cls, n: int, p: int) -> "CellSites":
        return cls(*[np.broadcast_to(0.0, (n, p))] * 4, np.ones(n))  # type: ignore[call-arg]


class Volatility(NamedTuple):
    """A GP on the logarithm of the rows' noise scale, whose sites are the outputs of `model`."""

    model: ProcessModel
    x: Array


class Noise(NamedTuple):
    """How the noise departs from a Gaussian of constant size.

    Each row's noise is multivariate Student-t with `dof`. `observers` has the outputs whose
    own likelihood is not Gaussian.
    """

    dof: float = np.inf
    learns_dof: bool = False
    observers: dict[int, Observer] = {}  # noqa: RUF012
    volatility: Volatility | None = None

    @property
    def scales_rows(self) -> bool:
        return self.dof < np.inf or self.volatility is not None


class Residuals(NamedTuple):
    """Each cell's error and variance (n, p) when it is left out, NaN where none was measured.

    `misfit` (n,) is the expected squared Mahalanobis norm of each row's noise, at scale 1.
    """

    error: Array
    variance: Array
    misfit: Array


@dataclass(eq=False, repr=False)
class NetworkModel(Model):
    """The network on some rows. `nodes` lists those with a GP first; the others are noise alone.

    `offsets` and `log_noise` are the positions of the outputs' means and noise deviations.
    `private` has the kernels of the private GPs, by output; as latents they come before the nodes.
    `weight_covariance` (p, K + 1, K + 1) is that of each output's constant weights and its mean.
    `codes` has the values of each output that were set aside.
    """

    table: Parameters
    X: Array
    outputs: Outputs
    nodes: list[BoundKernel]
    weights: Weights
    offsets: Array
    log_noise: Array
    private: dict[int, BoundKernel] = field(default_factory=dict)
    codes: dict[int, Array] = field(default_factory=dict)
    weight_covariance: Array | None = None

    def __post_init__(self) -> None:
        self.cells, self.noise = CellSites.plain(*self.outputs.y.shape), Noise()
        self._normals = np.empty(0)

    @property
    def latents(self) -> Latents:
        return [kernel.terms for kernel in [*self.private.values(), *self.nodes] if kernel.terms]

    @property
    def positions(self) -> Array:
        own = [self.weights.positions, self.offsets, self.log_noise, self.outputs.positions]
        return np.concatenate(own + [k.positions for k in [*self.private.values(), *self.nodes]])

    @property
    def is_square(self) -> bool:
        """Whether the outputs are an invertible mix of the nodes, with no noise of their own."""
        return not self.table.free[self.log_noise].any()

    @property
    def inexact_outputs(self) -> list[int]:
        """The outputs with cells that are not Gaussian measurements."""
        sides = self.outputs.censored
        censored = [] if sides is None else np.flatnonzero(sides.any(axis=0)).tolist()
        return sorted({*censored, *self.outputs.supports, *self.noise.observers})

    def on_rows(self, rows: Array) -> Self:
        if len(rows) == len(self.X):
            return self
        return super().on_rows(rows).changed(cells=CellSites(*(part[rows] for part in self.cells)))

    def on_rows_of(self, other: "NetworkModel") -> Self:
        """Take over another network's data, with its sites and its kind of noise."""
        return self.changed(X=other.X, outputs=other.outputs, cells=other.cells, noise=other.noise)

    def on_nodes(self, nodes: list[int]) -> Self:
        """Keep these nodes, in this order."""
        covariance, first = self.weight_covariance, len(self.private)
        if covariance is not None:
            kept = [*range(first), *(first + k for k in nodes), -1]
            covariance = covariance[:, kept][:, :, kept]
        kernels, weights = [self.nodes[k] for k in nodes], self.weights.on_nodes(nodes)
        return self.changed(nodes=kernels, weights=weights, weight_covariance=covariance)

    def by_relevance(self, x: Array) -> Self:
        """Order the nodes by their share of the signal."""
        return self.on_nodes(np.argsort(-self.shares(x)[0].sum(axis=0), kind="stable").tolist())

    def with_private(self, W: Array, weight: float = 1.0) -> Array:
        """Put the private latents' fixed columns before the weights (p, q, ...)."""
        if not self.private:
            return W
        columns = np.zeros((len(W), len(self.private), *W.shape[2:]))
        columns[list(self.private), np.arange(len(self.private))] = weight
        return np.concatenate([columns, W], axis=1)

    def solver(self, x: Array, choice: SolverChoice) -> Solver:
        if not self.latents:
            return NodewiseSolver([], self.X, [])
        # One row cannot separate a private GP from the nodes, so take each noise given the others.
        noise = 1 / np.einsum("nkk->nk", np.linalg.inv(self.sites(x).noise)).mean(axis=0)
        latents, X = self.latents, self.X
        if choice.name != "auto" or not self.is_square:
            return choice.build(latents, X, x, noise)
        # Many nodes are solved one by one, unless a joint solve is affordable: in a long gap of a
        # series they depend on each other.
        markov, size = build_markov(latents, X, x, noise, False, False), len(X) * len(latents)
        affordable = min(_JOINT_WORK * len(X), size**3 / 50)  # the second is a dense solve's cost
        if not isinstance(markov, str) and markov_cost(markov) < affordable:
            return markov
        if size <= _JOINT_CELLS[is_map(X)]:
            return DenseSolver(latents, X)
        if len(latents) <= _JOINT_ON_MAPS and is_map(X):
            return choice.build(latents, X, x, noise)
        solvers = [choice.build([terms], X, x, noise[[k]]) for k, terms in enumerate(latents)]
        return NodewiseSolver(latents, X, solvers)

    def latent_means(self, x: Array, solver: Solver, X: Array) -> Array:
        """Return the posterior means (n, K) of the private latents and the nodes at these rows."""
        return solver.posterior(x, self.sites(x)).means(X)[0]

    def unexplained(self, x: Array, latents: Array, rows: Array | slice = slice(None)) -> Array:
        """Return these rows' values, less what the constant weights make of their latents."""
        W = self.with_private(x[self.weights.constant])[:, : latents.shape[1]]
        return self.data(x).values[rows] - x[self.offsets] - latents @ W.T

    def node_noise(self, x: Array) -> Array:
        """Return the nodes' noise variances (q,)."""
        return np.array([node.noise_variance(x) for node in self.nodes]) + NOISE_FLOOR

    def output_noise(self, x: Array) -> Array:
        """Return the outputs' own noise variances (p,)."""
        return np.exp(2 * x[self.log_noise]) + NOISE_FLOOR

    def observation(self, x: Array) -> Observation:
        node_noise = np.append(np.full(len(self.private), NOISE_FLOOR), self.node_noise(x))
        scale = self.outputs.standardise(x).scale
        return Observation(x[self.offsets], node_noise, self.output_noise(x), scale)

    def data(self, x: Array) -> Standardised:
        """Return the values and known variances that the network has to explain."""
        data, cells = self.outputs.standardise(x), self.cells
        return data._replace(
            values=data.values - cells.private_mean - cells.site_shift,
            variances=data.variances + cells.private_variance + cells.site_variance,
        )

    def _rows(self, x: Array, data: Standardised, W: Array) -> NetworkRows:
        """Return the rows' likelihoods under draws (p, q, J, n) of the weights."""
        (offsets, node_noise, output_noise, _), seen = self.observation(x), ~np.isnan(data.values)
        scale = self.cells.noise_scale if self.noise.scales_rows else self.cells.noise_scale[:1]
        residual = np.where(seen, data.values - offsets, 0.0).T.copy()
        precision = (seen / (data.variances + output_noise * scale[:, None])).T.copy()
        W, node_noise = self.with_private(W), np.outer(node_noise, scale)
        return NetworkRows(W, residual, precision, node_noise, len(self.latents))

    def collapse(self, x: Array) -> Collapsed:
        data, weights, first = self.data(x), self.weights.at(x, self.X), len(self.private)
        W = weights.mean[:, :, None]
        if weights.variance is not None:
            shape = (*W.shape[:2], N_WEIGHT_DRAWS, len(self.X))
            if self._normals.shape != shape:
                self._normals = antithetic_normals(shape)
            normals, deviation = self._normals, np.sqrt(weights.variance)
            W = W + deviation[:, :, None] * normals
        rows = self._rows(x, data, W)

        def adjoint(evidence: Evidence, grad: Array) -> None:
            by, scale = rows.gradients(*rows.posterior(evidence)), self.cells.noise_scale
            by_weights, by_variance = by.weights[:, first:], np.zeros(0)
            if weights.variance is not None:
                by_variance = np.einsum("pqjn,pqjn->pqn", by_weights, normals) / (2 * deviation)
            weights.adjoint(by_weights.sum(axis=2), by_variance, grad)
            grad[self.offsets] -= by.residual.sum(axis=1)
            grad[self.log_noise] += 2 * np.exp(2 * x[self.log_noise]) * (by.output_noise @ scale)
            for node, by_noise in zip(self.nodes, by.node_noise[first:] @ scale, strict=True):
                node.pullback_noise(x, by_noise, grad)
            data.adjoint(by.residual.T, by.output_noise.T, grad)

        constant = rows.constant + data.log_jacobian - weights.divergence
        return Collapsed(rows.sites, constant, adjoint)

    def residuals(self, x: Array, solver: Solver) -> Residuals:
        """Return the cells' leave-one-out residuals, with the weights held at their means."""
        rows = self._rows(x, self.data(x), self.weights.at(x, self.X).mean[:, :, None])
        if isinstance(solver, NeighborSolver):  # whose evidence can imply negative variances
            (mean,), spread = solver.posterior(x, rows.sites).marginals(self.X)
            by = rows.gradients(mean.T, spread.T)
        else:
            by = rows.gradients(*rows.posterior(solver.evidence(x, rows.sites, np.zeros(len(x)))))
        # The slopes in a value and in its noise are -α and (α² - diag C⁻¹) / 2.
        precision, seen = (by.residual**2 - 2 * by.output_noise).T, ~np.isnan(self.outputs.y)
        precision = np.maximum(precision, 1e-9 * rows.precision[:, 0].T + TINY)
        variance, scale = np.where(seen, 1 / precision, np.nan), self.cells.noise_scale
        # The slope in a row's noise scale s is (misfit / s - number of values) / 2s.
        by_nodes = by.node_noise[len(self.private) :]
        slope = self.output_noise(x) @ by.output_noise + self.node_noise(x) @ by_nodes
        misfit = scale * (seen.sum(axis=1) + 2 * scale * slope)
        return Residuals(-by.residual.T * variance, variance, misfit.clip(0))

    def shares(self, x: Array) -> tuple[Array, Array]:
        """Return the signal and the noise variance (p, q) that each node gives each output."""
        rows = thinned(self.X, 2000)
        weights = self.weights.at(x, rows)
        squares = weights.mean**2 + (0.0 if weights.variance is None else weights.variance)
        signal = np.array([diagonal(node.terms, x, rows)[0] for node in self.nodes])
        signal = signal.reshape(len(self.nodes), len(rows))
        return (squares * signal).mean(axis=2), squares.mean(axis=2) * self.node_noise(x)

    def row_noise(self, x: Array) -> Array:
        """Return each output's noise variance, that of the nodes included."""
        return self.shares(x)[1].sum(axis=1) + self.output_noise(x)

    def metric(self, x: Array) -> Any:
        """Return moves of about one posterior deviation, as the columns of a sparse matrix.

        A single weight or mean is tightly determined. So beside the move of each, there are longer
        joint moves that the nodes can make up for: scaling a node, shifting it, and mixing two.
        """
        constant, (p, q), n = self.weights.constant, self.weights.constant.shape, len(self.X)
        W, node_noise, output_noise = x[constant], self.node_noise(x), self.output_noise(x)
        # With few nodes for many outputs, the outputs' own noise sets the weights' errors.
        noise = output_noise + self.shares(x)[1].sum(axis=1) * (q / p) ** 4
        error = np.sqrt(noise / np.maximum((~np.isnan(self.outputs.y)).sum(axis=0), 1))
        step = self.table.step * min(1.0, 10 / np.sqrt(n))
        step[constant], step[self.offsets] = 2 * error[:, None], 2 * error
        for j, kernel in self.private.items():  # a private GP can make up for weights and mean
            size = np.sqrt(diagonal(kernel.terms, x, self.X[:1])[0][0])
            step[constant[j]] += 2 * size / np.sqrt(n)
            step[self.offsets[j]] += 0.5 * size
        if isinstance(self.weights, VariationalWeights):
            step[self.weights.targets] = np.exp(-0.5 * x[self.weights.log_precisions])
            step[self.weights.log_precisions], step[self.weights.log_scales] = 1.0, 0.4
        moves = [(constant[:, k], 0.1 * W[:, k]) for k in range(q)]
        moves += [(self.offsets, 0.3 * W[:, k]) for k in range(q)]
        # Node j can make up for a share of its weights in another column, the more so the noisier.
        node_variance = node_noise + 1 / ((W**2).T @ (1 / output_noise) + 1)
        mixing = np.sqrt(np.outer(0.3 * np.sqrt(node_variance / n), 1 / (1 + node_noise)))
        moves += [(constant[:, k], mixing[j, k] * W[:, j]) for j, k in permutations(range(q), 2)]
        if not moves:
            return sparse.diags_array(step[self.free])
        rows, values = (np.concatenate(part) for part in zip(*moves, strict=True))
        columns = np.repeat(np.arange(len(moves)), p)
        soft = sparse.csr_array((values, (rows, columns)), (len(x), len(moves)))
        return sparse.hstack([sparse.diags_array(step[self.free]), soft[self.free]], format="csr")
