"""Map white noise u to one latent's values, through their Gaussian posterior under fixed sites.

A draw is a prior draw corrected by its misfit to noisy sites (Matheron's rule),

    f = p + K C⁻¹ (v - p - e),   p ~ N(0, K),   e ~ N(0, N),   C = K + N,

which needs only solves and so has a cheap gradient. When the hyperparameters move with u held, the
latent stays close to the data. The sites only precondition: the factor
`N(v | 0, C) / N(v | f, N)` makes the posterior exact for any sites.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.mcmc.trajectory import Inverse


class Drawn(NamedTuple):
    """One latent's values, and the log of the factor that makes up for its sites.

    `adjoint(by_latent, grad)` adds the gradient in the kernel's hyperparameters, and returns those
    in the sites' values and in the White variance.
    """

    latent: Array
    correction: float
    adjoint: Callable[[Array, Array], tuple[Array, float]]


class Whitening:
    """The map at one `x`, for sites of `noise` (n,). K includes a White term of this `variance`.

    u lists the noise behind the solver's prior draw, behind e, and behind the White term.
    """

    def __init__(self, solver: Any, x: Array, noise: Array, variance: float) -> None:
        self.factors = solver.factor(x, (noise + variance)[:, None, None])
        self.noise, self.root, self.deviation = noise, np.sqrt(noise), math.sqrt(variance)
        self.n_smooth = self.factors.white_size
        self.size = self.n_smooth + len(noise) * (1 + bool(variance))

    def solve(self, vector: Array) -> Array:
        """Apply C⁻¹."""
        return self.factors.solve(vector[None, :, None])[0, :, 0]

    def _parts(self, white: Array) -> tuple[Array, Array, Callable[..., Array]]:
        """Return p + e, e and the adjoint of the solver's share of p."""
        n, (prior, adjoint) = len(self.noise), self.factors.colour(white[: self.n_smooth])
        error = self.root * white[self.n_smooth :][:n]
        return prior[:, 0] + self.deviation * white[-n:] + error, error, adjoint

    def draw(self, values: Array, white: Array) -> Drawn:
        """Return the latent for these values v of the sites, and this white noise."""
        factors, noise = self.factors, self.noise
        seen, error, prior_adjoint = self._parts(white)
        alpha, beta = factors.solve(np.array([values, values - seen])[:, :, None])[:, :, 0]
        misfit = error + noise * beta  # v - f
        correction = 0.5 * (misfit @ (misfit / noise) - alpha @ values - factors.log_det)

        def adjoint(by_latent: Array, grad: Array) -> tuple[Array, float]:
            gamma, by_variance = self.solve(misfit - noise * by_latent), 0.0
            prior_adjoint(-gamma[:, None], grad)
            # -γᵀ dK β as a difference of two squares
            vectors = np.array([alpha, (gamma + beta) * 0.5**0.5, (gamma - beta) * 0.5**0.5])
            precision = factors.gradient(vectors[:, :, None], np.array([1.0, -1.0, 1.0]), grad)
            if self.deviation:
                trace = (factors.blocks() if precision is None else precision).sum()
                rough = white[-len(noise) :] / (2 * self.deviation)
                by_variance = (alpha @ alpha - trace) / 2 - gamma @ (beta + rough)
            return by_latent + gamma - alpha, by_variance

        return Drawn(values - misfit, float(correction), adjoint)


class WithMean:
    """The linear part R of a `Whitening`, with the latent's constant mean as one more entry of u.

    The mean's prior deviation is `spread`. Integrating the mean out subtracts `column columnᵀ` from
    C⁻¹.
    """

    def __init__(self, whitening: Whitening, spread: float) -> None:
        self.whitening, solved = whitening, whitening.solve(np.ones(len(whitening.noise)))
        self.deviation = (spread**-2 + solved.sum()) ** -0.5  # of the mean, given the sites
        self.column = solved * self.deviation

    def inverse(self) -> Any:
        """Return a function that applies that inverse, in compiled form if the solver has one."""
        if form := self.whitening.factors.compact():
            corrections = np.ascontiguousarray(np.vstack([form[-1], self.column]))
            return Inverse._make(form)._replace(corrections=corrections)
        return lambda vector: self.whitening.solve(vector) - (self.column @ vector) * self.column

    def apply(self, white: Array) -> Array:
        """Return `R white`."""
        whitening = self.whitening
        seen, error, _ = whitening._parts(white[:-1])
        return whitening.noise * (whitening.solve(seen) + white[-1] * self.column) - error

    def transposed(self, vector: Array) -> Array:
        """Return `Rᵀ vector`."""
        whitening, scaled = self.whitening, self.whitening.noise * vector
        gamma = whitening.solve(scaled)
        smooth = whitening.factors.colour(np.zeros(whitening.n_smooth))[1](gamma[:, None], None)
        error = whitening.root * (gamma - vector)
        rough = whitening.deviation * gamma if whitening.deviation else np.empty(0)
        return np.concatenate([smooth, error, rough, [self.column @ scaled]])
