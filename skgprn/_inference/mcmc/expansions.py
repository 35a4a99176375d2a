"""Kernel terms as fixed features whose weights have independent priors.

This makes sampling fast: a change of hyperparameters only rescales the weights' priors, so that
`C = N + Φ S² Φᵀ` is factored at a cost that does not grow with the number of rows. An RBF kernel
gets Fourier features, by quadrature of its spectrum (Bochner's theorem).
"""

from dataclasses import dataclass

import numpy as np

from skgprn._linalg import cholesky, invert_lower, log_determinant, solve_inverted
from skgprn._runtime import Array
from skgprn._solvers.contract import DrawAdjoint
from skgprn._solvers.inducing import InducingBasis, choose_inducing
from skgprn.kernels._factors import MaternFactor
from skgprn.kernels._terms import Term, Terms, diagonal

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
    coarse = min(coarse, 1.25 * fine * (longest / shortest) ** 0.5)
    bend = 6.0  # nodes over which the spacing widens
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
    """One latent's terms as expansions. It offers the sampler what a `FactoringSolver` would."""

    name = "low_rank"

    def __init__(self, expansions: list[Expansion], n_parameters: int) -> None:
        forms = (expansion.log_scale_form(n_parameters) for expansion in expansions)
        self.offsets, self.slopes, self.decays = map(np.concatenate, zip(*forms, strict=True))
        self.features = np.vstack([expansion.features.T for expansion in expansions]).copy("C")
        self.size, self._last = len(self.features), (np.empty(0), np.empty(0))

    @classmethod
    def of(
        cls, terms: Terms, X: Array, free: Array, shortest: Array, longest: Array, room: int
    ) -> "Expanded | None":
        """Return expansions for this range of `x`, if `room` features are enough."""
        expansions = []
        for term in terms:
            if room < 1 or not (found := _expand(term, X, free, shortest, longest, room)):
                return None
            expansions.append(found)
            room -= len(found.offsets)
        return cls(expansions, len(shortest))

    def factor(self, x: Array, noise: Array) -> "ScaledWeights":
        precision, last = 1 / noise[:, 0, 0], self._last
        if not np.array_equal(precision, last[0]):
            weighted = self.features * np.sqrt(precision)
            self._last = last = precision, weighted @ weighted.T
        return ScaledWeights(self, x, *last)


class ScaledWeights:
    """The methods are those of `Factorisation`, through `B = I + S Φᵀ N⁻¹ Φ S`."""

    def __init__(self, basis: Expanded, x: Array, precision: Array, gram: Array) -> None:
        self.basis, self.features, self.white_size = basis, basis.features, basis.size
        self.precision, self.squares = precision, np.exp(2 * np.minimum(x, 200.0))
        log_scales = basis.offsets + basis.slopes @ x - basis.decays @ self.squares
        self.scales = np.exp(np.maximum(log_scales, -25.0))
        matrix = gram * self.scales
        matrix *= self.scales[:, None]
        matrix.flat[:: basis.size + 1] += 1.0
        lower = cholesky(matrix)
        self.log_det = log_determinant(lower) - np.log(precision).sum()
        self.inverse = invert_lower(lower)

    def solve(self, vectors: Array) -> Array:
        out = vectors[:, :, 0] * self.precision
        for own in out:
            weights = solve_inverted(self.inverse, self.scales * (self.features @ own))
            own -= self.precision * ((self.scales * weights) @ self.features)
        return out[:, :, None]

    def _pullback(self, by_log_scales: Array, grad: Array) -> None:
        basis = self.basis
        grad += by_log_scales @ basis.slopes - 2 * (by_log_scales @ basis.decays) * self.squares

    def gradient(self, vectors: Array, signs: Array, grad: Array) -> None:
        """Add the gradient in `x`. The blocks of C⁻¹ are costly, so only `blocks` returns them."""
        projected = np.array([self.features @ own for own in vectors[:, :, 0]]) * self.scales
        variances = np.einsum("ij,ij->j", self.inverse, self.inverse)
        self._pullback(signs @ projected**2 - 1 + variances, grad)

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            by_white = self.scales * (self.features @ by_draw[:, 0])
            if grad is not None:
                self._pullback(by_white * white, grad)
            return by_white

        return ((self.scales * white) @ self.features)[:, None], adjoint

    def _corrections(self) -> Array:
        return (self.inverse * self.scales) @ self.features * self.precision

    def blocks(self) -> Array:
        return self.precision - (self._corrections() ** 2).sum(axis=0)

    def compact(self) -> tuple[Array, ...]:
        n, none = len(self.precision), np.empty((1, 0, 0))
        smoother = none, np.zeros(n, np.uint32), np.empty((1, 0)), np.empty((n, 0))
        return np.arange(n), *smoother, self.precision, self._corrections()
