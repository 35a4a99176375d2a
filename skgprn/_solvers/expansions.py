"""Kernel terms as fixed features whose weights have independent priors.

The sampler likes these: a change of hyperparameters only rescales the weights' priors, so that
`C = N + Φ S² Φᵀ` is factored at a cost that does not grow with the number of rows. An RBF is a sum
of waves, by quadrature of its spectrum.
"""

from dataclasses import dataclass

import numpy as np

from skgprn._linalg import (
    cholesky,
    invert_blocks,
    invert_lower,
    log_determinant,
    multiply_blocks,
    solve_inverted,
)
from skgprn._runtime import Array
from skgprn._solvers.contract import DrawAdjoint, Latents
from skgprn._solvers.inducing import InducingBasis, choose_inducing
from skgprn.kernels._factors import MaternFactor
from skgprn.kernels._terms import Term, diagonal

REACH = 4.0  # in length scales, and their inverses: an RBF has fallen to 3e-4 there
_MISSED = 1e-5  # the share of its variance that a term of fixed shape may lose


@dataclass(frozen=True, eq=False)
class Expansion:
    """Weight j has variance `term.variance(x) exp(offsets[j]) Π ℓ exp(-½ (frequencies[j] ℓ)²)`."""

    term: Term
    features: Array  # (n, m)
    offsets: Array
    lengths: Array  # positions in x, one per column; none for a term of fixed shape
    squared_frequencies: Array  # (m, len(lengths))

    def log_scale_form(self, size: int) -> tuple[Array, Array, Array]:
        """Return a, B and C of the weights' log deviations `a + B x - C exp(2 x)`."""
        slopes, decays = np.zeros((2, size, len(self.offsets)))
        np.add.at(slopes, list(self.term.amplitudes), 1.0)
        np.add.at(slopes, self.lengths, 0.5)
        np.add.at(decays, self.lengths, self.squared_frequencies.T / 4)
        return self.offsets / 2 - self.term.log_unit, slopes.T, decays.T


def _frequencies(span: float, shortest: float, longest: float) -> tuple[Array, Array]:
    """Return quadrature nodes and weights for the spectrum on ω > 0.

    The spacing keeps the aliased copies of the kernel beyond the data. It widens with ω, where
    only the shorter length scales still have any mass.
    """
    fine, coarse = (2 * np.pi / (span + REACH * length) for length in (longest, shortest))
    coarse, bend = (
        min(coarse, 2.5 * np.pi / (span + REACH * longest) * (longest / shortest) ** 0.5),
        6.0,
    )
    steps = np.arange(0.5, min(REACH / shortest / coarse + bend + 1, 1e5))
    ramp = np.tanh(steps / bend)
    return coarse * steps - (coarse - fine) * bend * ramp, coarse - (coarse - fine) * (1 - ramp**2)


def _expand(
    term: Term, X: Array, free: Array, shortest: Array, longest: Array, max_size: int
) -> Expansion | None:
    """Return the expansion of a term for a range of `x`, if it has one of at most `max_size`."""
    if not any(free[factor.positions].any() for factor in term.factors):
        tolerance = _MISSED / 2 * diagonal([term], longest, X)[0].mean()
        rows, missed = choose_inducing([term], longest, X, tolerance, max_size)
        if missed <= 2 * tolerance:
            features = InducingBasis([term], longest, rows).features(X)[0]
            offsets, none = np.full(len(rows), -np.log(term.variance(longest))), np.empty(0, int)
            return Expansion(term, features, offsets, none, np.empty((len(rows), 0)))
        return None
    factor = term.factors[0] if len(term.factors) == 1 else None
    if type(factor) is not MaternFactor or factor.nu < np.inf:
        return None
    varies = np.ptp(X[:, factor.columns], axis=0) > 0
    points, lengths = factor._centred(X)[:, varies], factor.lengths[varies]
    if not 1 <= len(lengths) <= 2:
        return None
    low, high = np.exp(shortest[lengths]), np.exp(longest[lengths])
    axes = [_frequencies(*ranges) for ranges in zip(np.ptp(points, axis=0), low, high, strict=True)]
    if np.prod([len(nodes) for nodes, _ in axes]) > 4 * max_size:
        return None
    axes[1:] = [(np.append(nodes, -nodes), np.tile(weights, 2)) for nodes, weights in axes[1:]]
    nodes, weights = (
        np.stack(np.meshgrid(*part), axis=-1).reshape(-1, len(axes))
        for part in zip(*axes, strict=True)
    )
    inside = ((nodes * low) ** 2).sum(axis=1) < REACH**2
    nodes, masses = nodes[inside], 2 * (weights[inside] / np.sqrt(2 * np.pi)).prod(axis=1)
    if 2 * len(nodes) > max_size:
        return None
    features = np.hstack([np.cos(points @ nodes.T), np.sin(points @ nodes.T)])
    offsets, squares = np.tile(np.log(masses), 2), np.tile(nodes**2, (2, 1))
    return Expansion(term, features, offsets, lengths, squares)


class Expanded:
    """Expansions of all terms, by latent. It offers the sampler what a `FactoringSolver` would."""

    name = "low_rank"

    def __init__(self, latents: list[list[Expansion]], n_parameters: int) -> None:
        forms = (e.log_scale_form(n_parameters) for own in latents for e in own)
        self.offsets, self.slopes, self.decays = map(np.concatenate, zip(*forms, strict=True))
        self.size, self.parts, stop = len(self.offsets), [], 0
        for own in latents:
            features = np.vstack([e.features.T for e in own]).copy("C")
            self.parts.append((features, slice(stop, stop := stop + len(features))))
        self._last: tuple = (None,)

    @classmethod
    def of(
        cls, latents: Latents, X: Array, free: Array, shortest: Array, longest: Array, room: int
    ) -> "Expanded | None":
        """Return expansions for this range of `x`, if `room` features are enough."""
        expansions: list[list[Expansion]] = [[] for _ in latents]
        for own, terms in zip(expansions, latents, strict=True):
            for term in terms:
                if room < 1 or not (found := _expand(term, X, free, shortest, longest, room)):
                    return None
                own.append(found)
                room -= len(found.offsets)
        return cls(expansions, len(shortest))

    def combine(self, weights: Array) -> Array:
        """Apply Φ."""
        out = np.empty((self.parts[0][0].shape[1], len(self.parts)))
        for k, (features, slot) in enumerate(self.parts):
            out[:, k] = weights[slot] @ features
        return out

    def project(self, vector: Array) -> Array:
        """Apply Φᵀ."""
        pairs = zip(self.parts, vector.T.copy(), strict=True)
        return np.concatenate([features @ own for (features, _), own in pairs])

    def weighted(self, noise: Array) -> tuple[Array, float, Array]:
        """Return N⁻¹, log |N| and the lower triangle of Φᵀ N⁻¹ Φ, which outlast a change of `x`."""
        if (last := self._last)[0] is not noise:
            (precision, log_dets), gram = invert_blocks(noise), np.zeros((self.size,) * 2)
            for k, (left, rows) in enumerate(self.parts):
                for j, (right, columns) in enumerate(self.parts[: k + 1]):
                    gram[rows, columns] = (left * precision[:, k, j]) @ right.T
            self._last = last = noise, precision, float(log_dets.sum()), np.tril(gram)
        return last[1:]

    def factor(self, x: Array, noise: Array) -> "ScaledWeights":
        return ScaledWeights(self, x, noise)


class ScaledWeights:
    """The methods are those of `Factorisation`, through `B = I + S Φᵀ N⁻¹ Φ S`."""

    def __init__(self, basis: Expanded, x: Array, noise: Array) -> None:
        self.basis, self.white_size = basis, basis.size
        self.squares = np.exp(2 * np.minimum(x, 200.0))
        log_scales = basis.offsets + basis.slopes @ x - basis.decays @ self.squares
        self.scales = np.exp(np.maximum(log_scales, -25.0))
        self.precision, log_det, gram = basis.weighted(noise)
        matrix = gram * self.scales
        matrix *= self.scales[:, None]
        matrix.flat[:: basis.size + 1] += 1.0
        lower = cholesky(matrix)
        self.log_det, self.inverse = log_det + log_determinant(lower), invert_lower(lower)

    def smoothed(self, vector: Array) -> Array:
        """Apply the posterior covariance `Φ S B⁻¹ S Φᵀ`."""
        weights = solve_inverted(self.inverse, self.scales * self.basis.project(vector))
        return self.basis.combine(self.scales * weights)

    def solve(self, vectors: Array) -> Array:
        smooth = [self.smoothed(own) for own in multiply_blocks(self.precision, vectors)]
        return multiply_blocks(self.precision, vectors - smooth)

    def _pull(self, by_log_scales: Array, grad: Array) -> None:
        basis = self.basis
        grad += by_log_scales @ basis.slopes - 2 * (by_log_scales @ basis.decays) * self.squares

    def gradient(self, vectors: Array, signs: Array, grad: Array) -> None:
        projected = np.array([self.basis.project(vector) for vector in vectors]) * self.scales
        variances = np.einsum("ij,ij->j", self.inverse, self.inverse)
        self._pull(signs @ projected**2 - 1 + variances, grad)

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            by_white = self.scales * self.basis.project(by_draw)
            if grad is not None:
                self._pull(by_white * white, grad)
            return by_white

        return self.basis.combine(self.scales * white), adjoint

    def blocks(self) -> Array:
        """Return the rows' diagonal blocks of C⁻¹."""
        scaled = self.inverse * self.scales
        roots = [scaled[:, slot] @ features for features, slot in self.basis.parts]
        spread = np.array([[np.einsum("mn,mn->n", a, b) for a in roots] for b in roots]).T
        return self.precision - self.precision @ spread @ self.precision
