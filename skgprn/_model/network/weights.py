"""The mixing weights of a regression network: a constant matrix plus smooth GP deviations.

Each of the p q deviations has the weight kernel times a scale of its own, and is known through
its values at a few inducing rows Z. Under variational Bayes the bound is

    E[log p(y | W)] - KL(q(W) ‖ p(W)),

with the nodes at their optimum for each q(W), which is in closed form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from skgprn._arrays import Array
from skgprn._linalg import invert_blocks
from skgprn._solvers.inducing import InducingBasis
from skgprn._solvers.simulation import draw_prior
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import diagonal, gram


class WeightMoments(NamedTuple):
    """Independent Gaussian weights at n rows; n is 1 where they do not change."""

    mean: Array  # (p, q, n)
    variance: Array | None
    divergence: float  # from the prior
    adjoint: Callable[[Array, Array, Array], None]  # (by_mean, by_variance, grad)


@dataclass(frozen=True, eq=False)
class Weights:
    """Constant weights. The fields in `_per_weight` hold positions in `x`, as (p, q, ...)."""

    constant: Array

    _per_weight: ClassVar[tuple[str, ...]] = ("constant",)

    def _slots(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self._per_weight}

    @property
    def positions(self) -> Array:
        return np.concatenate([slots.ravel() for slots in self._slots().values()])

    def of_node(self, node: int) -> Array:
        """Return the positions of all that describes one node's weights."""
        return np.concatenate([slots[:, node].ravel() for slots in self._slots().values()])

    def on_nodes(self, nodes: list[int]) -> Self:
        return replace(self, **{name: a[:, nodes] for name, a in self._slots().items()})

    def at(self, x: Array, X: Array) -> WeightMoments:
        def adjoint(by_mean: Array, by_variance: Array, grad: Array) -> None:
            grad[self.constant] += by_mean.sum(axis=2)

        return WeightMoments(x[self.constant][:, :, None], None, 0.0, adjoint)

    def covariance(self, x: Array, X: Array, output: int, node: int) -> Array | float:
        """Return the posterior covariance of one weight between the rows."""
        return 0.0

    def draws(self, x: Array, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Return joint draws (p, q, count, n), or an array that broadcasts to that."""
        return self.at(x, X).mean[:, :, None]


@dataclass(frozen=True, eq=False)
class VaryingWeights(Weights):
    """Weights with GP deviations, of amplitudes `exp(log_scales)`, and their inducing rows Z."""

    log_scales: Array
    kernel: BoundKernel
    inducing: Array

    _per_weight: ClassVar[tuple[str, ...]] = ("constant", "log_scales")

    @property
    def positions(self) -> Array:
        return np.concatenate([super().positions, self.kernel.positions])


@dataclass(frozen=True, eq=False)
class SampledWeights(VaryingWeights):
    """For the sampler: a deviation is the features of Z times `loads`, each N(0, scale²)."""

    loads: Array

    _per_weight = (*VaryingWeights._per_weight, "loads")

    def at(self, x: Array, X: Array) -> WeightMoments:
        basis, loads = InducingBasis(self.kernel.terms, x, self.inducing), x[self.loads]
        features = basis.features(X)[0]
        white = loads * np.exp(-x[self.log_scales])[:, :, None]
        divergence = 0.5 * np.vdot(white, white) + len(self.inducing) * x[self.log_scales].sum()

        def adjoint(by_mean: Array, by_variance: Array, grad: Array) -> None:
            grad[self.constant] += by_mean.sum(axis=2)
            grad[self.log_scales] += (white**2 - 1).sum(axis=2)
            grad[self.loads] += by_mean @ features - white * np.exp(-x[self.log_scales])[:, :, None]
            by_features = by_mean.reshape(-1, len(X)).T @ loads.reshape(-1, len(self.inducing))
            basis.pullback(X, features, by_features, np.zeros(len(X)), grad)

        mean = x[self.constant][:, :, None] + loads @ features.T
        return WeightMoments(mean, None, divergence, adjoint)


@dataclass(frozen=True, eq=False)
class VariationalWeights(VaryingWeights):
    """Each deviation's posterior is that of a GP which saw `targets` at Z with these precisions.

    That stays sensible when the kernel changes, and needs 2 m numbers for a full covariance.
    """

    targets: Array
    log_precisions: Array

    _per_weight = (*VaryingWeights._per_weight, "targets", "log_precisions")

    def _regression(self, x: Array, prior: Array) -> tuple[Array, ...]:
        """Return the scales, and at unit scale the noise, targets, C⁻¹, log |C| and C⁻¹ targets.

        C is the `prior` covariance at Z plus the noise. The first axis lists the p q weights.
        """
        m, scales = len(prior), np.exp(x[self.log_scales]).reshape(-1, 1)
        noise = np.exp(-x[self.log_precisions]).reshape(-1, m) / scales**2
        targets = x[self.targets].reshape(-1, m) / scales
        inverse, log_det = invert_blocks(prior + noise[:, :, None] * np.eye(m))
        return scales, noise, targets, inverse, log_det, (inverse @ targets[:, :, None])[:, :, 0]

    def at(self, x: Array, X: Array) -> WeightMoments:
        terms, Z, shape = self.kernel.terms, self.inducing, (*self.constant.shape, -1)
        (prior, prior_adjoint), (cross, cross_adjoint) = gram(terms, x, Z, Z), gram(terms, x, Z, X)
        own, own_adjoint = diagonal(terms, x, X)
        scales, noise, targets, inverse, log_det, alpha = self._regression(x, prior)
        solved = (inverse.reshape(-1, len(Z)) @ cross).reshape(len(inverse), len(Z), -1)
        mean = scales * (alpha @ cross)
        variance = scales**2 * np.maximum(own - np.einsum("wmn,mn->wn", solved, cross), 1e-12 * own)
        kept = noise * np.einsum("wmm->wm", inverse)  # 1 less each target's leverage
        divergences = alpha * (targets - noise * alpha) + kept - 1 - np.log(noise)
        divergence = 0.5 * (divergences.sum() + log_det.sum())

        def adjoint(by_mean: Array, by_variance: Array, grad: Array) -> None:
            grad[self.constant] += by_mean.sum(axis=2)
            by_mean, by_variance = by_mean.reshape(mean.shape), by_variance.reshape(mean.shape)
            by_alpha = scales * (by_mean @ cross.T) + noise * alpha - targets / 2
            through = (inverse @ by_alpha[:, :, None])[:, :, 0]
            weighted = solved * (scales**2 * by_variance)[:, None]
            by_matrix = weighted @ solved.mT - through[:, :, None] * alpha[:, None]
            by_matrix += 0.5 * (inverse * noise[:, None]) @ inverse - 0.5 * inverse
            by_log_noise = noise * (np.einsum("wmm->wm", by_matrix) + alpha**2 / 2) + (1 - kept) / 2
            by_targets = through - alpha / 2
            grad[self.targets] += (by_targets / scales).reshape(shape)
            grad[self.log_precisions] -= by_log_noise.reshape(shape)
            by_scales = (by_mean * mean + 2 * by_variance * variance).sum(axis=1)
            by_scales -= (2 * by_log_noise + by_targets * targets).sum(axis=1)
            grad[self.log_scales] += by_scales.reshape(shape[:2])
            prior_adjoint(by_matrix.sum(axis=0), grad)
            cross_adjoint((scales * alpha).T @ by_mean - 2 * weighted.sum(axis=0), grad)
            own_adjoint((scales**2 * by_variance).sum(axis=0), grad)

        total = x[self.constant][:, :, None] + mean.reshape(shape)
        return WeightMoments(total, variance.reshape(shape), float(divergence), adjoint)

    def _gram(self, x: Array, A: Array, B: Array) -> Array:
        return gram(self.kernel.terms, x, A, B)[0]

    def covariance(self, x: Array, X: Array, output: int, node: int) -> Array:
        Z, cross = self.inducing, self._gram(x, self.inducing, X)
        noise = np.diag(np.exp(-x[self.log_precisions[output, node]]))
        scale = np.exp(2 * x[self.log_scales[output, node]])
        explained = cross.T @ np.linalg.solve(self._gram(x, Z, Z) + noise / scale, cross)
        return scale * (self._gram(x, X, X) - explained)

    def draws(self, x: Array, X: Array, count: int, rng: np.random.Generator) -> Array:
        """Correct prior draws by their error in predicting the targets: Matheron's rule."""
        Z, rows = self.inducing, np.vstack([self.inducing, X])
        scales, noise, targets, inverse, _, _ = self._regression(x, self._gram(x, Z, Z))
        prior = draw_prior(self.kernel.terms, x, rows, len(noise) * count, rng)
        seen, prior = np.split(prior.T.reshape(len(noise), count, -1), [len(Z)], axis=2)
        seen += np.sqrt(noise)[:, None] * rng.standard_normal(seen.shape)
        drawn = prior + (targets[:, None] - seen) @ inverse @ self._gram(x, Z, X)
        deviation = (scales[:, :, None] * drawn).reshape(*self.constant.shape, count, -1)
        return x[self.constant][:, :, None, None] + deviation

    def mean_loads(self, x: Array) -> Array:
        """Return the posterior mean of `SampledWeights.loads`."""
        lower = InducingBasis(self.kernel.terms, x, self.inducing).lower
        scales, *_, alpha = self._regression(x, lower @ lower.T)
        return (scales * (alpha @ lower)).reshape(self.targets.shape)
