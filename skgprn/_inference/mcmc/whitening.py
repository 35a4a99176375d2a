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

from skgprn._inference.mcmc.hmc import Root
from skgprn._jit import jit
from skgprn._linalg import (
    cholesky,
    invert_lower,
    log_determinant,
    multiply_blocks,
    solve_inverted,
    symmetric_root,
)
from skgprn._runtime import Array, Caching
from skgprn._solvers.contract import FactoringSolver, Factorisation
from skgprn._solvers.expansions import Expansion

_SIGNS = np.array([1.0, -1.0, 1.0])


class Drawn(NamedTuple):
    """`adjoint(by_latents, grad)` returns the adjoint of the block's input.

    For features that of the white noise follows; a process leaves its own to inner trajectories.
    """

    latents: Array
    correction: float
    adjoint: Callable[[Array, Array], Any]


def _apply(blocks: Array, vector: Array) -> Array:
    return multiply_blocks(blocks, vector[None])[0]


def _squares(log_values: Array) -> Array:
    return np.exp(2 * np.minimum(log_values, 200.0))


@jit
def _scaled_precision(gram: Array, scales: Array) -> Array:
    """Return the lower triangle of `I + diag(scales) gram diag(scales)`."""
    matrix = np.empty(gram.shape)
    for i in range(len(gram)):
        for j in range(i + 1):
            matrix[i, j] = scales[i] * scales[j] * gram[i, j]
        matrix[i, i] += 1.0
    return matrix


class ProcessBlock(Caching):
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

        def adjoint(by_latents: Array, grad: Array) -> Array:
            by_own = by_latents[:, self.own]
            by_misfit = np.subtract(weighted, by_own, order="C")
            gamma = factors.solve(_apply(self.noise, by_misfit)[None])[0]
            if not self.held:  # -γᵀ dK β as a difference of two squares
                prior_adjoint(-gamma, grad)
                vectors = np.array([alpha, (gamma + beta) * 0.5**0.5, (gamma - beta) * 0.5**0.5])
                factors.gradient(vectors, _SIGNS, grad)
            by_values = np.add(by_own, gamma - alpha, order="C")
            return by_latents - _apply(self.gain_transposed, by_values)

        return Drawn(latents, float(correction), adjoint)

    def root_at(self, x: Array) -> Root:
        """Return the linear part of `draw`."""
        factors = (
            self.reference if self.held else self.solver.factor(x, self.noise, differentiable=False)
        )
        shape = len(self.noise), self.rows.shape[2]

        def widened(own: Array) -> Array:
            if own.shape == shape:
                return own.ravel()
            latents = np.zeros(shape)
            latents[:, self.own] = own
            return latents.ravel()

        def smoothed(flat: Array) -> tuple[Array, Array]:
            own = np.ascontiguousarray(flat.reshape(shape)[:, self.own])
            gamma = factors.solve(multiply_blocks(self.noise, own[None]))[0]
            return gamma, own - gamma

        def apply(white: Array) -> Array:
            jitter = _apply(self.root, white[self.n_prior :].reshape(self.values.shape))
            beta = factors.solve((factors.colour(white[: self.n_prior])[0] + jitter)[None])
            return widened(multiply_blocks(self.noise, beta)[0] - jitter)

        def transposed(flat: Array) -> Array:
            gamma, left = smoothed(flat)
            by_prior = factors.colour(np.zeros(self.n_prior))[1](gamma, None)
            return np.append(by_prior, _apply(np.ascontiguousarray(self.root.mT), -left))

        return Root(apply, transposed, lambda flat: widened(_apply(self.noise, smoothed(flat)[1])))


class FeatureBlock:
    """The weights of all expansions, each given with its latent, drawn together.

    `marginalise` integrates the later block out of linear terms (c, n, K). The sites see the
    latents plus `eta_slope` times the entry that follows the K means in `draw`.
    """

    def __init__(
        self,
        expansions: list[tuple[int, Expansion]],
        precision: Array,
        linear: Array,
        eta_slope: Array,
        marginalise: Callable[[Array], Array],
        n_parameters: int,
    ) -> None:
        forms = zip(*(e.log_scale_form(n_parameters) for _, e in expansions), strict=True)
        self.offsets, self.slopes, self.decays = map(np.concatenate, forms)
        self.shape, self.size, self.by_latent, stop = linear.shape, len(self.offsets), [], 0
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
        self.linear = projected(linear[None])[0]
        self.by_means = projected(
            np.vstack([precision.transpose(1, 0, 2), [_apply(precision, eta_slope)]])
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

    def _scales(self, x: Array) -> Array:
        log_scales = self.offsets + self.slopes @ x - self.decays @ _squares(x)
        return np.exp(np.maximum(log_scales, -25.0))

    def _expand(self, weights: Array) -> Array:
        latents = np.empty(self.shape)
        for k, (features, slot) in enumerate(self.by_latent):
            latents[:, k] = weights[slot] @ features
        return latents

    def _project(self, by_latents: Array) -> Array:
        pairs = zip(self.by_latent, by_latents.T.copy(), strict=True)
        return np.concatenate([features @ by_latent for (features, _), by_latent in pairs])

    def root_at(self, x: Array) -> Root:
        """Return the linear part of `draw`."""
        scales = self._scales(x)
        inverse = self._factor(scales)[1]

        def apply(white: Array) -> Array:
            jittered = scales * (self.root @ white[self.size :]) + white[: self.size]
            return self._expand(scales * solve_inverted(inverse, jittered)).ravel()

        def pulled(flat: Array) -> Array:
            return solve_inverted(inverse, scales * self._project(flat.reshape(self.shape)))

        def transposed(flat: Array) -> Array:
            gamma = pulled(flat)
            return np.concatenate([gamma, (scales * gamma) @ self.root])

        return Root(apply, transposed, lambda flat: self._expand(scales * pulled(flat)).ravel())

    def draw(self, x: Array, means: Array, white: Array) -> Drawn:
        scales, own = self._scales(x), white[: self.size]
        log_det, inverse, variances = self._factor(scales)
        linear = self.linear - means @ self.by_means
        jittered = scales * (linear + self.root @ white[self.size :]) + own
        centre, unit = (solve_inverted(inverse, vector) for vector in (scales * linear, jittered))
        weights = scales * unit
        latents, pulled = self._expand(weights) + means[:-1], self.gram @ weights
        correction = 0.5 * (centre @ (scales * linear) - log_det + weights @ (pulled - 2 * linear))

        def adjoint(by_latents: Array, grad: Array) -> tuple[Array, Array]:
            by_weights = self._project(by_latents)
            gamma = solve_inverted(inverse, scales * (by_weights + pulled - linear))
            by_log_scales = gamma * (2 * unit - own) + centre**2 - 1 + variances
            grad += by_log_scales @ self.slopes - 2 * (by_log_scales @ self.decays) * _squares(x)
            by_means = self.by_means @ (weights - scales * (gamma + centre))
            by_means[:-1] += np.ones(len(by_latents)) @ by_latents
            return by_means, np.concatenate([gamma, (scales * gamma) @ self.root])

        return Drawn(latents, float(correction), adjoint)
