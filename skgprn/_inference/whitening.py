"""Map white noise to latent values through their Gaussian posterior under fixed sites.

When the hyperparameters move with the noise held, the latents follow as the data would have them.
The sites only precondition: each block returns the term that makes the posterior exact for any
sites. A draw is a prior draw corrected by its misfit to noisy sites (Matheron's rule), which needs
only solves and so has a cheap gradient.

A latent is its mean, plus weighted features (`FeatureBlock`), plus a GP of its remaining terms
(`ProcessBlock`), which is drawn given the other two.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from skgprn._jit import jit
from skgprn._linalg import cholesky, invert_lower, log_determinant, multiply_blocks, symmetric_root
from skgprn._runtime import Array
from skgprn._solvers.contract import FactoringSolver, Factorisation
from skgprn._solvers.expansions import Expansion

_SIGNS = np.array([1.0, -1.0, 1.0])


class Drawn(NamedTuple):
    """`adjoint(by_latents, grad)` returns the adjoints of the block's input and white noise."""

    latents: Array
    correction: float
    adjoint: Callable[[Array, Array], tuple[Array, Array]]


def _apply(blocks: Array, vector: Array) -> Array:
    return multiply_blocks(blocks, vector[None])[0]


@jit
def _scaled_precision(gram: Array, scales: Array) -> Array:
    """Return the lower triangle of `I + diag(scales) gram diag(scales)`."""
    matrix = np.empty(gram.shape)
    for i in range(len(gram)):
        for j in range(i + 1):
            matrix[i, j] = scales[i] * scales[j] * gram[i, j]
        matrix[i, i] += 1.0
    return matrix


class ProcessBlock:
    """GPs for the latents `members`, under sites of this precision (n, K, K) and linear term.

    If their kernels are `held` at `x`, one factorisation serves all steps.
    """

    def __init__(
        self,
        solver: FactoringSolver,
        members: list[int],
        precision: Array,
        linear: Array,
        x: Array,
        held: bool,
    ) -> None:
        # A slice where it can be, since that needs no copies.
        self.solver, self.members = solver, members
        self.own = slice(members[0], members[-1] + 1) if np.ptp(members) < len(members) else members
        self.rows = np.ascontiguousarray(precision[:, members])
        self.precision = np.ascontiguousarray(self.rows[:, :, members])
        self.noise = np.linalg.inv(self.precision)
        self.noise = (self.noise + self.noise.mT) / 2
        self.root = np.linalg.cholesky(self.noise)
        self.root_transposed = np.ascontiguousarray(self.root.mT)
        # The sites' values for the members are `values - gain @ base`.
        self.values, self.gain = (
            _apply(self.noise, linear[:, members].copy()),
            self.noise @ self.rows,
        )
        self.gain_transposed = np.ascontiguousarray(self.gain.mT)
        self.x, self.held = x, held
        self.n_prior = self.reference.white_size
        self.n_white = self.n_prior + self.values.size

    @cached_property
    def reference(self) -> Factorisation:
        return self.solver.factor(self.x, self.noise, differentiable=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "reference"}

    def marginalise(self, linear: Array) -> Array:
        """Return what is left of linear terms (c, n, K) once these GPs are integrated out."""
        values = multiply_blocks(self.noise, np.ascontiguousarray(linear[:, :, self.members]))
        alpha = self.reference.solve(values)
        smooth = values - multiply_blocks(self.noise, alpha)
        return linear - multiply_blocks(np.ascontiguousarray(self.rows.mT), smooth)

    def draw(self, x: Array, base: Array, white: Array) -> Drawn:
        factors = self.reference if self.held else self.solver.factor(x, self.noise)
        values = self.values - _apply(self.gain, base)
        prior, prior_adjoint = factors.colour(white[: self.n_prior])
        jitter = _apply(self.root, white[self.n_prior :].reshape(values.shape))
        alpha, beta = factors.solve(np.array([values, values - prior - jitter]))
        misfit = jitter + _apply(self.noise, beta)
        weighted = _apply(self.precision, misfit)
        latents = base.copy()
        latents[:, self.own] += values - misfit
        correction = 0.5 * (np.vdot(misfit, weighted) - np.vdot(alpha, values) - factors.log_det)

        def adjoint(by_latents: Array, grad: Array) -> tuple[Array, Array]:
            by_own = by_latents[:, self.own]
            by_misfit = np.subtract(weighted, by_own, order="C")
            gamma = factors.solve(_apply(self.noise, by_misfit)[None])[0]
            by_prior = prior_adjoint(-gamma, None if self.held else grad)
            by_jitter = _apply(self.root_transposed, by_misfit - gamma)
            if not self.held:  # -γᵀ dK β as a difference of two squares
                vectors = np.array([alpha, (gamma + beta) * 0.5**0.5, (gamma - beta) * 0.5**0.5])
                factors.gradient(vectors, _SIGNS, grad)
            by_values = np.add(by_own, gamma - alpha, order="C")
            by_base = by_latents - _apply(self.gain_transposed, by_values)
            return by_base, np.concatenate([by_prior, by_jitter.ravel()])

        return Drawn(latents, float(correction), adjoint)


class FeatureBlock:
    """The weights of all expansions, each given with its latent, drawn together.

    `marginalise` integrates the later block out of linear terms (c, n, K).
    """

    def __init__(
        self,
        expansions: list[tuple[int, Expansion]],
        precision: Array,
        linear: Array,
        marginalise: Callable[[Array], Array],
    ) -> None:
        self.expansions, self.shape = expansions, linear.shape
        ends = np.cumsum([0] + [expansion.features.shape[1] for _, expansion in expansions])
        self.slots = [slice(*pair) for pair in zip(ends[:-1], ends[1:], strict=True)]
        self.size, self.by_latent, stop = int(ends[-1]), [], 0
        for latent in range(linear.shape[1]):
            own = [expansion.features.T for k, expansion in expansions if k == latent]
            features = np.ascontiguousarray(np.vstack([np.empty((0, len(linear))), *own]))
            self.by_latent.append((features, slice(stop, stop := stop + len(features))))

        def projected(vectors: Array) -> Array:
            left = np.ascontiguousarray(
                marginalise(np.ascontiguousarray(vectors)).transpose(2, 0, 1)
            )
            return np.hstack([left[k] @ expansion.features for k, expansion in expansions])

        gram = np.vstack(
            [projected(e.features.T[:, :, None] * precision[:, k]) for k, e in expansions]
        )
        self.gram = (gram + gram.T) / 2
        self.root = symmetric_root(self.gram)
        self.linear, self.by_means = (
            projected(linear[None])[0],
            projected(precision.transpose(1, 0, 2)),
        )
        self._last: Any = None
        self.n_white = self.size + self.root.shape[1]

    def _factor(self, scales: Array) -> tuple[float, Array, Array]:
        """Return log |B|, L⁻¹ and the diagonal of B⁻¹; B is the scaled weights' precision."""
        last = self._last
        if last is None or not np.array_equal(scales, last[0]):
            lower = cholesky(_scaled_precision(self.gram, scales))
            log_det, inverse = log_determinant(lower), invert_lower(lower)
            self._last = last = scales, (log_det, inverse, np.einsum("ij,ij->j", inverse, inverse))
        return last[1]

    def draw(self, x: Array, means: Array, white: Array) -> Drawn:
        log_scales = np.concatenate([expansion.log_scales(x) for _, expansion in self.expansions])
        scales, own = np.exp(np.maximum(log_scales, -25.0)), white[: self.size]
        log_det, inverse, variances = self._factor(scales)
        linear = self.linear - means @ self.by_means
        jittered = scales * (linear + self.root @ white[self.size :]) + own
        centre, unit = ((inverse @ vector) @ inverse for vector in (scales * linear, jittered))
        weights, latents = scales * unit, np.empty(self.shape)
        for k, (features, slot) in enumerate(self.by_latent):
            latents[:, k] = means[k] + weights[slot] @ features
        pulled = self.gram @ weights
        correction = 0.5 * (centre @ (scales * linear) - log_det + weights @ (pulled - 2 * linear))

        def adjoint(by_latents: Array, grad: Array) -> tuple[Array, Array]:
            by_latent = np.ascontiguousarray(by_latents.T)
            by_weights = np.concatenate(
                [own[0] @ by for own, by in zip(self.by_latent, by_latent, strict=True)]
            )
            gamma = (inverse @ (scales * (by_weights + pulled - linear))) @ inverse
            by_log_scales = gamma * (2 * unit - own) + centre**2 - 1 + variances
            for (_, expansion), slot in zip(self.expansions, self.slots, strict=True):
                expansion.pull(x, by_log_scales[slot], grad)
            by_means = by_latent.sum(axis=1) - self.by_means @ (scales * (gamma + centre) - weights)
            return by_means, np.concatenate([gamma, (scales * gamma) @ self.root])

        return Drawn(latents, float(correction), adjoint)
