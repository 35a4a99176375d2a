"""Kernel terms as fixed features whose weights have independent priors.

This makes sampling fast: a change of hyperparameters only rescales the weights' priors, so that
`C = N + Φ S² Φᵀ` is factored at a cost that does not grow with the number of rows. An RBF kernel
gets Fourier features, by quadrature of its spectrum (Bochner's theorem).
"""

import numpy as np
from sklearn.utils.extmath import cartesian

from skgprn._arrays import Array
from skgprn._linalg import cholesky, invert_lower, log_determinant, solve_inverted
from skgprn._solvers.contract import DrawAdjoint
from skgprn._solvers.inducing import InducingBasis, choose_inducing
from skgprn.kernels._factors import MaternFactor
from skgprn.kernels._terms import Term, Terms, diagonal

_REACH = 4.0  # in length scales, and their inverses: an RBF has fallen to 3e-4 there
_MISSED = 1e-5  # the share of its variance that a term of fixed shape may lose


class Expansion:
    """Features Φᵀ (m, n), whose weights have the log deviations `a + B x - C exp(2 x)`.

    `offsets`, `slopes` and `decays` are a, B and C. To the sampler it is a `FactoringSolver`.
    """

    def __init__(self, features: Array, offsets: Array, slopes: Array, decays: Array) -> None:
        self.features = np.ascontiguousarray(features)
        self.offsets, self.slopes, self.decays = offsets, slopes, decays
        self._last = np.empty(0), np.empty(0)  # N⁻¹ and Φᵀ N⁻¹ Φ, which seldom change

    def factor(self, x: Array, noise: Array) -> "ScaledWeights":
        precision, last = 1 / noise[:, 0, 0], self._last
        if not np.array_equal(precision, last[0]):
            weighted = self.features * np.sqrt(precision)
            self._last = last = precision, weighted @ weighted.T
        return ScaledWeights(self, x, *last)


def expand_terms(terms: Terms, X: Array, low: Array, high: Array, room: int) -> Expansion | None:
    """Return an expansion that holds for `low <= x <= high`, if `room` features are enough."""
    parts = []
    for term in terms:
        is_fixed = all((low == high)[factor.positions].all() for factor in term.factors)
        expand = _nystrom_features if is_fixed else _fourier_features
        if room < 1 or not (found := expand(term, X, low, high, room)):
            return None
        features, log_variances, slopes, decays = found
        np.add.at(slopes.T, list(term.amplitudes), 1.0)
        parts.append((features, log_variances / 2 - term.log_unit, slopes, decays))
        room -= len(features)
    return Expansion(*map(np.concatenate, zip(*parts, strict=True)))


def _nystrom_features(term: Term, X: Array, low: Array, high: Array, room: int) -> tuple | None:
    """Expand a term of fixed shape on inducing rows.

    Return the features, their weights' log variances at unit amplitude, and B and C.
    """
    tolerance = _MISSED / 2 * diagonal([term], high, X)[0].mean()
    rows, missed = choose_inducing([term], high, X, tolerance, room)
    if missed > 2 * tolerance:
        return None
    features = InducingBasis([term], high, rows).features(X)[0].T
    log_variances = np.full(len(rows), -np.log(term.variance(high)))
    return features, log_variances, *np.zeros((2, len(rows), len(high)))


def _fourier_features(term: Term, X: Array, low: Array, high: Array, room: int) -> tuple | None:
    """Expand an RBF on one or two columns in waves; return the same as `_nystrom_features`.

    A wave of frequency ω has the variance `mass · Π ℓ exp(-½ (ω ℓ)²)`, over the columns.
    """
    factor = term.factors[0] if len(term.factors) == 1 else None
    if type(factor) is not MaternFactor or factor.nu < np.inf:
        return None
    varies = np.ptp(X[:, factor.columns], axis=0) > 0
    points, lengths = factor._centred(X)[:, varies], factor.lengths[varies]
    if not 1 <= len(lengths) <= 2:
        return None
    shortest, longest = np.exp(low[lengths]), np.exp(high[lengths])
    axes = list(map(_frequencies, np.ptp(points, axis=0), shortest, longest))
    if np.prod([len(nodes) for nodes, _ in axes]) > 4 * room:
        return None
    # The spectrum is even, so only a second column needs its negative frequencies.
    axes[1:] = [(np.append(nodes, -nodes), np.tile(weights, 2)) for nodes, weights in axes[1:]]
    nodes, weights = (cartesian(part) for part in zip(*axes, strict=True))
    inside = ((nodes * shortest) ** 2).sum(axis=1) < _REACH**2
    nodes, masses = nodes[inside], 2 * (weights[inside] / np.sqrt(2 * np.pi)).prod(axis=1)
    if 2 * len(nodes) > room:
        return None
    features = np.vstack([np.cos(nodes @ points.T), np.sin(nodes @ points.T)])
    of_column = np.equal.outer(lengths, np.arange(len(high)))  # columns may share a length scale
    slopes = np.full((len(features), len(lengths)), 0.5) @ of_column
    return features, np.tile(np.log(masses), 2), slopes, np.tile(nodes**2 / 4, (2, 1)) @ of_column


def _frequencies(span: float, shortest: float, longest: float) -> tuple[Array, Array]:
    """Return quadrature nodes and weights for the spectrum on ω > 0.

    The spacing keeps the aliased copies of the kernel beyond the data. It widens with ω, where
    only the shorter length scales still have any mass.
    """
    fine, coarse = (2 * np.pi / (span + _REACH * length) for length in (longest, shortest))
    coarse = min(coarse, 1.25 * fine * (longest / shortest) ** 0.5)
    bend = 6.0  # nodes over which the spacing widens
    steps = np.arange(0.5, min(_REACH / shortest / coarse + bend + 1, 1e5))
    ramp = np.tanh(steps / bend)
    return coarse * steps - (coarse - fine) * bend * ramp, coarse - (coarse - fine) * (1 - ramp**2)


class ScaledWeights:
    """An expansion at one `x`, where S holds the weights' deviations.

    Its methods are those of `Factorisation`, by Woodbury's identity with `I + S Φᵀ N⁻¹ Φ S`.
    """

    def __init__(self, basis: Expansion, x: Array, precision: Array, gram: Array) -> None:
        self.basis, self.features, self.white_size = basis, basis.features, len(gram)
        self.precision, self.squares = precision, np.exp(2 * np.minimum(x, 200.0))
        log_scales = basis.offsets + basis.slopes @ x - basis.decays @ self.squares
        self.scales = np.exp(np.maximum(log_scales, -25.0))
        matrix = gram * self.scales
        matrix *= self.scales[:, None]
        matrix.flat[:: len(gram) + 1] += 1.0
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
        """Return V (m, n) of `C⁻¹ = N⁻¹ - Vᵀ V`."""
        return (self.inverse * self.scales) @ self.features * self.precision

    def blocks(self) -> Array:
        return self.precision - (self._corrections() ** 2).sum(axis=0)

    def compact(self) -> tuple[Array, ...]:
        """Return C⁻¹ as a smoother that has no state, less the corrections."""
        n, none = len(self.precision), np.empty((1, 0, 0))
        smoother = none, np.zeros(n, np.uint32), np.empty((1, 0)), np.empty((n, 0))
        return np.arange(n), *smoother, self.precision, self._corrections()
