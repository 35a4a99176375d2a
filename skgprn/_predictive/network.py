"""Predictions of a regression network."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from skgprn._likelihoods.network import (
    Update,
    apply,
    diagonal_matrix,
    dot,
    observe,
    times,
    transposed,
)
from skgprn._linalg import invert_lanes
from skgprn._model.base import Model, Observation
from skgprn._model.outputs import Scale
from skgprn._model.weights import VariationalWeights
from skgprn._predictive.base import (
    CELLS,
    Conditioned,
    Detail,
    Predictor,
    as_correlation,
    draw_sources,
    fixed_normals,
)
from skgprn._predictive.drift import Drift
from skgprn._predictive.mixtures import GaussianMixture, log_sum
from skgprn._runtime import Array, chunks
from skgprn._solvers import Sites, Solver
from skgprn.kernels._terms import diagonal

_WEIGHT_DRAWS = 128
_TINY = 1e-12


class _Rows(NamedTuple):
    """Gaussian nodes for each draw of the weights, in lanes (S, n)."""

    W: Array
    signal: Array  # the mean of f
    signal_spread: Array
    total: Array  # the mean of f plus the node noise
    total_spread: Array
    doubt: Array | float  # the variance (p, S, n) of each output's drift
    log_weights: Array | None = None


class NetworkPredictor(Conditioned, Predictor):
    drift: Drift | None = None

    def __init__(self, model: Model, solver: Solver, states: Array) -> None:
        super().__init__(solver, states)
        self.model = model
        self.p, self.q = model.weights.constant.shape
        *parts, scales = zip(*map(model.observation, states), strict=True)
        offsets, node_noise, output_noise = (np.array(part).T[:, :, None] for part in parts)
        self.observed = Observation(offsets, node_noise, output_noise, Scale.stack(list(scales)))

    @cached_property
    def _normals(self) -> dict[Detail, Array]:
        """Fixed draws (p, q, J, 1) of the weights; 2 q of them already give exact moments."""
        normals = dict.fromkeys(Detail, np.zeros((self.p, self.q, 1, 1)))
        if isinstance(self.model.weights, VariationalWeights):
            count = _WEIGHT_DRAWS if self.p < 50 else _WEIGHT_DRAWS // 4
            for detail, needed in (Detail.MOMENTS, 2 * self.q), (Detail.SHAPE, count):
                normals[detail] = fixed_normals(needed, self.p, self.q)[..., None]
        return normals

    @property
    def n_latents(self) -> int:
        return len(self.solver.latents)

    def sites(self, state: int) -> Sites:
        return self.model.collapse(self.states[state]).sites

    def objective(self) -> float:
        """Return the model's objective at the first state; the factors stay for prediction."""
        return self.model.collapse(self.states[0]).constant + self.posterior(0).evidence

    def weight_moments(self, X: Array) -> tuple[Array, Array]:
        """Return the weights' means and variances (p, q, states, n or 1)."""
        moments = [self.model.weights.at(x, X)[:2] for x in self.states]
        means = np.stack([mean for mean, _ in moments], axis=2)
        variance = moments[0][1]
        return means, np.zeros(means.shape) if variance is None else variance[:, :, None]

    def weight_batches(self, n_rows: int) -> list[slice]:
        return chunks(n_rows, CELLS // (self.p * self.q * (len(self.states) + 32)))

    def node_batches(
        self, X: Array, detail: Detail, width: int = 1
    ) -> Iterator[tuple[slice, Array, Array]]:
        """`latent_batches`, with zeros for the nodes that are noise alone."""
        lanes = len(self.states) * self._normals[detail].shape[2]
        cells = lanes * self.q * (self.p + self.q) + width
        if self.drift:
            cells += 3 * len(self.states) * len(self.drift.gaps[0][1])
        for rows, mean, covariance in self.latent_batches(X, cells, detail > Detail.MEAN):
            if len(mean) < self.q:
                pad, rest = (0, self.q - len(mean)), [(0, 0)] * 2
                mean, covariance = np.pad(mean, [pad, *rest]), np.pad(covariance, [pad, pad, *rest])
            yield rows, mean, covariance

    def _drift_roots(self, X: Array, nodes: Array) -> Iterable[tuple[int, Array]]:
        return self.drift.roots(X, nodes) if self.drift else ()

    def _doubt(self, X: Array, nodes: Array) -> Array | float:
        if not self.drift:
            return 0.0
        doubt = np.zeros((self.p, *nodes.shape[1:]))
        for j, root in self.drift.roots(X, nodes):
            doubt[j] = dot(root.T, root.T).T
        return doubt

    def _batches(
        self, X: Array, given: Array | None, detail: Detail
    ) -> Iterator[tuple[slice, _Rows]]:
        normals = self._normals[detail]
        for rows, mean, covariance in self.node_batches(X, detail):
            W, variance = self.weight_moments(X[rows])
            if normals.shape[2] > 1:
                W = W + np.sqrt(variance) * normals
            total = covariance + diagonal_matrix(self.observed.node_noise)
            doubt = self._doubt(X[rows], mean) if detail > Detail.MEAN else 0.0
            batch = _Rows(W, mean, covariance, mean, total, doubt)
            yield rows, batch if given is None else self._given(batch, X[rows], given[rows])

    def _see(
        self, batch: _Rows, mean: Array, spread: Array, y: Array, errors: Array | float = 0.0
    ) -> tuple[Update, Array]:
        """Condition nodes plus noise on the cells y (n, p); also return their prior precision."""
        W, noise = batch.W, self.observed.output_noise + batch.doubt
        z, slope = (lanes.transpose(2, 0, 1) for lanes in self.observed.scale.forward(y))
        seen = np.isfinite(z)
        residual = np.where(seen, z - self.observed.offsets - apply(W, mean), 0.0)
        slope = np.where(np.isnan(y.T[:, None]), 1.0, slope)
        precision = seen / (noise + (errors * slope) ** 2 + 1e-300)
        prior, log_det = invert_lanes(spread + _TINY * np.eye(self.q)[:, :, None, None])
        update = observe(W, residual, precision, prior, log_det)
        with np.errstate(divide="ignore"):  # a value outside the warp's domain has density zero
            log_density = update.log_density + np.log(slope).sum(axis=0)
        return update._replace(log_density=log_density), prior

    def _given(self, batch: _Rows, X: Array, given: Array) -> _Rows:
        """Condition on measured cells. Those that the fit saw tell only about the node noise."""
        W, mean, spread = batch.W, batch.signal, batch.signal_spread
        counted, errors = self._counted(X, given)
        total, total_spread, covary = mean, batch.total_spread, spread
        if counted.any():
            node_noise = diagonal_matrix(self.observed.node_noise)
            old, inverse_noise = self._see(
                batch, mean, node_noise, np.where(counted, given, np.nan), errors.T[:, None]
            )
            carry = times(old.covariance, inverse_noise)
            total, covary = mean + old.shift, times(carry, spread)
            total_spread = times(covary, transposed(carry)) + old.covariance
        new, precision = self._see(batch, total, total_spread, np.where(counted, np.nan, given))
        gain = transposed(times(precision, covary))
        learned = times(times(gain, total_spread - new.covariance), transposed(gain))
        signal = mean + apply(gain, new.shift)
        return _Rows(
            W,
            signal,
            spread - learned,
            total + new.shift,
            new.covariance,
            batch.doubt,
            new.log_density,
        )

    @cached_property
    def _row_index(self) -> dict[bytes, list[int]]:
        index: dict[bytes, list[int]] = {}
        for position, row in enumerate(self.model.X + 0.0):  # the sum turns -0.0 into 0.0
            index.setdefault(row.tobytes(), []).append(position)
        return index

    def _counted(self, X: Array, given: Array) -> tuple[Array, Array]:
        """Find the given cells that were training data, and their known errors."""
        outputs = self.model.outputs
        counted, errors = np.zeros(given.shape, bool), np.zeros(given.shape)
        for i, row in enumerate(X + 0.0):
            twins = self._row_index.get(row.tobytes())
            if twins:
                known = outputs.y[twins]
                same = np.abs(known - given[i]) <= 1e-7 * np.abs(known)  # float32 survives
                agrees = (same | np.isnan(known + given[i])).all(axis=1)
                best = np.argmax(agrees * same.sum(axis=1))
                counted[i] = same[best] & agrees[best]
                errors[i] = outputs.y_err[twins[best]]
        return counted, errors

    def _mixture(self, batch: _Rows, noise: bool) -> GaussianMixture:
        mean, spread = batch[3:5] if noise else batch[1:3]
        variance = np.einsum("pq...,pq...->p...", times(batch.W, spread), batch.W)
        variance = np.maximum(variance, 0) + (noise * self.observed.output_noise + batch.doubt)
        mean = self.observed.offsets + apply(batch.W, mean)
        weights = (
            None if batch.log_weights is None else softmax(batch.log_weights, axis=0)[..., None]
        )
        return GaussianMixture(
            mean.transpose(1, 2, 0), variance.transpose(1, 2, 0), self.observed.scale, weights
        )

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[GaussianMixture]:
        if given is not None or self.observed.scale.curves:
            detail = Detail.SHAPE
        return (self._mixture(batch, noise) for _, batch in self._batches(X, given, detail))

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        densities = []
        for rows, batch in self._batches(X, given, Detail.SHAPE):
            terms = self._see(batch, batch.total, batch.total_spread, y[rows])[0].log_density
            if len(terms) > 1:
                weights = np.zeros(terms.shape) if batch.log_weights is None else batch.log_weights
                terms = (log_sum(terms + weights) - log_sum(weights))[None]
            densities.append(terms[0])
        return np.where(np.isnan(y).all(axis=1), 0.0, np.concatenate(densities))

    def _joint(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return one state's means (p, n) and covariances (p, n, n) on the standardised scale."""
        x, n_signal = self.states[state], len(self.solver.latents)
        (mean, spread), weights = self.posterior(state).joint(X), self.model.weights.at(x, X)
        nodes, covariance = mean[0].T, np.zeros((self.p, len(X), len(X)))
        W = np.broadcast_to(weights.mean, (self.p, self.q, len(X)))
        for k in range(n_signal):
            crosses = np.ascontiguousarray(spread[:, k].transpose(2, 0, 1))
            for j in range(self.p):
                mixed = np.einsum("lim,lm->im", crosses, W[j, :n_signal])
                covariance[j] += W[j, k, :, None] * mixed
                if weights.variance is not None:
                    second = crosses[k] + np.outer(nodes[k], nodes[k])
                    covariance[j] += self.model.weights.covariance(x, X, j, k) * second
        for j, root in self._drift_roots(X, nodes):
            covariance[j] += root @ root.T
        offsets, node_noise, output_noise = (part[:, state] for part in self.observed[:3])
        squares = W**2 + (0.0 if weights.variance is None else weights.variance)
        np.einsum("pii->pi", covariance)[...] += noise * (apply(squares, node_noise) + output_noise)
        return offsets + apply(W[:, :n_signal], nodes), covariance

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        scale = self.observed.scale
        if scale.curves or len(self.states) > 1:
            return super().covariance(X, noise)
        mean, covariance = self._joint(0, X, noise)
        covariance *= scale.spread.T**2
        return scale.inverse(mean.T[None])[0], covariance.transpose(1, 2, 0)

    def correlation(self, X: Array, noise: bool) -> Array:
        total, means, unit = np.zeros((self.p, len(X), len(X))), [], None
        for state, x in enumerate(self.states):
            mean, covariance = self._joint(state, X, noise)
            scale = self.model.observation(x).scale if self.states[1:].size else self.observed.scale
            mixture = GaussianMixture(mean.T[None], np.einsum("pii->ip", covariance)[None], scale)
            correlation = mixture.unwarp_correlation(as_correlation(covariance), "ip,jp->pij")
            if len(self.states) == 1:
                return correlation.transpose(1, 2, 0)
            centre, deviation = (moment.T for moment in mixture.moments())
            unit = deviation + 1e-300 if unit is None else unit  # squares of y's units may overflow
            total += correlation * (deviation / unit)[:, None] * (deviation / unit)[:, :, None]
            means.append(centre / unit)
        apart = (np.array(means) - np.mean(means, axis=0)).transpose(1, 2, 0)
        return as_correlation(total + apart @ apart.mT).transpose(1, 2, 0)

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        out = np.empty((count, len(X), self.p))
        for state, which in draw_sources(np.ones(len(self.states)), count, rng):
            signal = self.latent_draws(state, X, len(which), rng)
            x, nodes = self.states[state], np.zeros((self.q, len(which), len(X)))
            offsets, node_noise, output_noise, scale = self.model.observation(x)
            nodes[: signal.shape[2]] = signal.transpose(2, 0, 1)
            if noise and node_noise.any():
                nodes += np.sqrt(node_noise)[:, None, None] * rng.standard_normal(nodes.shape)
            z = offsets + apply(self.model.weights.draws(x, X, len(which), rng), nodes).transpose(
                1, 2, 0
            )
            if self.drift:
                for j, root in self.drift.roots(X, self.latent_means(state, X)):
                    z[:, :, j] += rng.standard_normal((len(which), root.shape[1])) @ root.T
            if noise:
                z += np.sqrt(output_noise) * rng.standard_normal(z.shape)
            out[which] = scale.inverse(z)
        return out

    def output_covariance(self, X: Array, part: str) -> Array:
        """Return (n, p, p) on the warped scale, or for "predictive" in the units of y."""
        out, identity = np.empty((len(X), self.p, self.p)), np.eye(self.p)
        node_noise = diagonal_matrix(self.observed.node_noise)
        detail = Detail.SHAPE if self.observed.scale.curves else Detail.MOMENTS
        detail = detail if part == "predictive" else Detail.MEAN
        for rows, mean, spread in self.node_batches(X, detail, self.p**2):
            W, variance = self.weight_moments(X[rows])
            W = np.broadcast_to(W, (*W.shape[:3], mean.shape[2]))
            if part == "signal":
                inner = diagonal_matrix(self._prior_variances(X[rows]))
            else:
                inner = node_noise + spread
            second = np.einsum("kk...->k...", inner) + (part == "predictive") * mean**2
            doubt = self._doubt(X[rows], mean) if part == "predictive" else 0.0
            own = apply(variance, second) + (part != "signal") * self.observed.output_noise + doubt
            left, right = (
                A.transpose(3, 0, 1, 2).reshape(W.shape[3], self.p, -1)
                for A in (times(W, inner), W)
            )
            covariance = (
                left @ right.mT / len(self.states) + own.mean(axis=1).T[:, :, None] * identity
            )
            if part == "predictive":
                centres = (self.observed.offsets + apply(W, mean)).transpose(2, 0, 1)
                apart = centres - centres.mean(axis=2, keepdims=True)
                covariance += apart @ apart.mT / len(self.states)
                drawn = W + np.sqrt(variance) * self._normals[detail]
                mixture = self._mixture(_Rows(drawn, mean, spread, mean, inner, doubt), noise=True)
                deviation = mixture.moments()[1]
                correlation = mixture.unwarp_correlation(as_correlation(covariance), "ni,nj->nij")
                covariance = (
                    as_correlation(correlation) * deviation[:, None] * deviation[:, :, None]
                )
            else:
                covariance *= np.outer(self.model.outputs.unit, self.model.outputs.unit)
            out[rows] = (covariance + covariance.mT) / 2
        return out

    def _prior_variances(self, X: Array) -> Array:
        variances = np.zeros((self.q, len(self.states), len(X)))
        for state, x in enumerate(self.states):
            for k, terms in enumerate(self.solver.latents):
                variances[k, state] = diagonal(terms, x, X)[0]
        return variances
