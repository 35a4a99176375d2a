"""Sample a GP or a regression network with its latents integrated out.

Given the weights both are Gaussian, so the sites are exact and only `x` is left to sample.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment

from skgprn._inference.mcmc.diagnostics import N_FITTED, monitored_rows
from skgprn._inference.mcmc.hmc import Density, Metric, Target
from skgprn._inference.optimise import log_prior, whitening
from skgprn._model.base import Model
from skgprn._model.network import NetworkModel
from skgprn._model.weights import SampledWeights, VariationalWeights
from skgprn._runtime import Array
from skgprn._solvers import Solver

MAX_SAMPLED = 2000  # parameters, for which the metric is a dense matrix
_NOISE_SPREAD, _SCALE_SPREAD, _LENGTH_SPREAD, _ANGLE_SPREAD = 0.3, 0.3, 0.1, 0.1


class CollapsedTarget(Target):
    """A load that the data leave vague is sampled relative to its scale, to avoid a funnel."""

    def __init__(self, model: Model, solver: Solver, x: Array) -> None:
        self.model, self.solver, self.x, self.free = model, solver, x, model.free
        self.cost = len(model.X) * len(model.latents)
        self.rows = monitored_rows(len(model.X), len(model.weights.constant))
        if len(self.free) > MAX_SAMPLED:
            raise ValueError(
                f'inference="mcmc" is limited to {MAX_SAMPLED:,} parameters; this network has '
                f'{len(self.free):,}. Use inference="vb", or fewer nodes.'
            )

    def _stretches(self, xs: Array, weights: SampledWeights) -> Array:
        growth = (xs - self.x)[..., weights.log_scales, None]
        return np.exp(weights.vagueness * growth)

    def expand(self, hypers: Array) -> Array:
        xs, weights = super().expand(hypers), self.model.weights
        if isinstance(weights, SampledWeights):
            xs[..., weights.loads] *= self._stretches(xs, weights)
        return xs

    def density(self, hyper: Array, white: Array, factors: None = None) -> Density:
        x, grad = self.expand(hyper), np.zeros(len(self.x))
        sites, constant, adjoint = self.model.collapse(x)
        evidence = self.solver.evidence(x, sites, grad)
        adjoint(evidence, grad)
        value = constant + evidence.value + log_prior(self.model, x, grad)
        if isinstance(weights := self.model.weights, SampledWeights):
            moved = weights.vagueness * (1 + grad[weights.loads] * x[weights.loads])
            stretches = self._stretches(x, weights)
            grad[weights.log_scales] += moved.sum(axis=2)
            grad[weights.loads] *= stretches
            value += np.log(stretches).sum()
        assert evidence.precision is not None
        noise = sites.noise[self.rows]
        means = sites.values[self.rows, :, None] - noise @ evidence.alpha[self.rows, :, None]
        spreads = noise - noise @ evidence.precision[self.rows] @ noise
        return Density(value, grad[self.free], np.concatenate([means, spreads], axis=2))

    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        """Draw each cell's noise-free value from its conditional posterior."""
        x, means, spreads = self.expand(hyper), latents[:, :, 0], latents[:, :, 1:]
        W = self.model.weights.at(x, self.model.X[self.rows]).mean[:, : means.shape[1]]
        W = np.broadcast_to(W, (*W.shape[:2], len(means)))
        mean = self.model.observation(x).offsets[:, None] + (W * means.T).sum(axis=1)
        variance = np.einsum("pkn,nkl,pln->pn", W, spreads, W).clip(0)
        return rng.normal(mean, np.sqrt(variance)).ravel()[:N_FITTED]

    def initial_metric(self) -> Metric:
        return Metric(self.x[self.free], whitening(self.model, self.x, self.solver))


def with_sampled_weights(model: NetworkModel, x: Array) -> tuple[NetworkModel, Array]:
    """Replace the variational weights by free ones, started at their posterior mean."""
    old = model.weights
    if not isinstance(old, VariationalWeights):
        return model, x
    means, vagueness = old.load_moments(x)
    loads = model.table.add(means, step=np.exp(x[old.log_scales])[:, :, None])
    weights = SampledWeights(
        old.constant, old.log_scales, old.kernel, old.inducing, loads, vagueness
    )
    return model.changed(weights=weights), model.table.extended(x)


def anchored(model: NetworkModel, x: Array, given_weight_kernel: bool) -> NetworkModel:
    """Hold near the variational fit `x` what the data leave open, and chains would crawl along.

    That is the rotation of similar nodes into each other, the split of the noise between nodes and
    outputs, and the scales of the weights' changes. The default weight kernel keeps its values;
    priors that the user gave stay as they are.
    """
    weights, table = model.weights, model.table
    noise = [
        position for node in model.nodes for term in node.noise for position in term.amplitudes
    ]
    vague = np.array([p for p in [*noise, *model.log_noise] if table.spread[p] >= 2.0], dtype=int)
    table = table.narrowed(vague, x[vague], _NOISE_SPREAD)
    if isinstance(weights, SampledWeights):
        scales = weights.log_scales.ravel()
        table = table.narrowed(scales, x[scales], _SCALE_SPREAD)
        lengths = weights.kernel.lengths
        table = table.narrowed(lengths, x[lengths], _LENGTH_SPREAD)
        if not given_weight_kernel:
            table.free[weights.kernel.positions] = False
            weights = replace(weights, held=(model.X, weights.features(x, model.X)))
    table.tie(*_rotations(model, x))
    return model.changed(table=table, weights=weights)


def _rotations(model: NetworkModel, x: Array) -> tuple[Array, Array]:
    """Return the weights' positions, and the linear forms of the angles by which they have turned.

    To first order, turning nodes j and k by the angle a adds `a (W_j e_kᵀ - W_k e_jᵀ)` to W.
    """
    weights, rows = model.weights, model.X[monitored_rows(len(model.X), 5)]
    W = weights.at(x, rows).mean
    positions, slopes = weights.constant[:, :, None], np.ones((*W.shape, 1))
    if isinstance(weights, SampledWeights):
        features = np.tile(weights.features(x, rows), (*W.shape[:2], 1, 1))
        positions, slopes = (
            np.dstack([positions, weights.loads]),
            np.concatenate([slopes, features], 3),
        )
    forms = []
    for j, k in combinations(range(W.shape[1]), 2):
        turn = np.zeros(W.shape)
        turn[:, k], turn[:, j] = W[:, j], -W[:, k]
        forms.append(np.einsum("pqn,pqnm->pqm", turn, slopes) / (np.vdot(turn, turn) + 1e-12))
    return positions.ravel(), np.reshape(forms, (-1, positions.size)) / _ANGLE_SPREAD


def align_nodes(model: NetworkModel, draws: Array, reference: Array) -> Array:
    """Undo switches of sign and of label in draws (..., len(x)) by matching the weights."""
    weights, rows = model.weights, model.X[monitored_rows(len(model.X), 25)]
    signed = [weights.constant, *([weights.loads] if isinstance(weights, SampledWeights) else [])]
    places = [np.append(node.positions, weights.of_node(k)) for k, node in enumerate(model.nodes)]
    kinds = np.array([node.kind for node in model.nodes])
    barred = 1e12 * (kinds[:, None] != kinds)
    wanted, aligned = weights.at(reference, rows).mean, draws.copy()
    flat = aligned.reshape(-1, len(reference))
    matrices = np.array([weights.at(x, rows).mean for x in flat])
    for _ in range(2):  # first to the start of the chains, then to the mean of the aligned draws
        for x, W in zip(flat, matrices, strict=True):
            overlap = np.einsum("pkn,pln->kl", wanted, W)
            order = linear_sum_assignment(barred - np.abs(overlap))[1]
            signs = np.where(overlap[np.arange(len(order)), order] < 0, -1.0, 1.0)
            x[np.concatenate(places)] = x[np.concatenate([places[k] for k in order])]
            W[:] = W[:, order] * signs[:, None]
            for slots in signed:
                x[slots[:, signs < 0]] *= -1
        wanted = matrices.mean(axis=0)
    return aligned
