"""Kernel terms as fixed features whose weights have independent priors.

The sampler likes these: a change of hyperparameters only rescales the weights' priors, so its cost
does not grow with the number of rows.
"""

from dataclasses import dataclass

import numpy as np

from skgprn._runtime import Array
from skgprn._solvers.inducing import InducingBasis, choose_inducing
from skgprn.kernels._factors import MaternFactor
from skgprn.kernels._terms import Term, diagonal

REACH = 4.0  # in length scales, and their inverses: an RBF has fallen to 3e-4 there
_MISSED = 1e-5  # the share of its variance that a term of fixed shape may lose


@dataclass(frozen=True, eq=False)
class Expansion:
    """Weight j has variance `term.variance(x) exp(offsets[j]) Π ℓ exp(-½ (frequencies[j] ℓ)²)`.

    It is accurate for log length scales between `shortest` and `longest`.
    """

    term: Term
    features: Array  # (n, m)
    offsets: Array
    lengths: Array  # positions in x, one per column; none for a term of fixed shape
    squared_frequencies: Array  # (m, len(lengths))
    shortest: Array
    longest: Array

    def log_scale_form(self, size: int) -> tuple[Array, Array, Array]:
        """Return a, B and C of the weights' log deviations `a + B x - C exp(2 x)`."""
        slopes, decays = np.zeros((2, size, len(self.offsets)))
        np.add.at(slopes, list(self.term.amplitudes), 1.0)
        np.add.at(slopes, self.lengths, 0.5)
        np.add.at(decays, self.lengths, self.squared_frequencies.T / 4)
        return self.offsets / 2 - self.term.log_unit, slopes.T, decays.T

    def suits(self, shortest: Array, longest: Array) -> bool:
        """Say whether this range of `x` is covered, and without much waste."""
        spare = np.append(
            shortest[self.lengths] - self.shortest, self.longest - longest[self.lengths]
        )
        return bool((spare > -0.05).all() and (spare[: len(self.lengths)] < 0.2).all())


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


def expand(
    term: Term, X: Array, free: Array, shortest: Array, longest: Array, max_size: int
) -> Expansion | None:
    """Return the expansion of a term for a range of `x`, if it has one of at most `max_size`."""
    if not any(free[factor.positions].any() for factor in term.factors):
        tolerance = _MISSED / 2 * diagonal([term], longest, X)[0].mean()
        rows, missed = choose_inducing([term], longest, X, tolerance, max_size)
        if missed <= 2 * tolerance:
            features = InducingBasis([term], longest, rows).features(X)[0]
            offsets, none = np.full(len(rows), -np.log(term.variance(longest))), np.empty(0)
            return Expansion(
                term, features, offsets, none.astype(int), np.empty((len(rows), 0)), none, none
            )
        return None
    factor = term.factors[0] if len(term.factors) == 1 else None
    if not isinstance(factor, MaternFactor) or factor.nu < np.inf or factor.tails:
        return None
    varies = np.ptp(X[:, factor.columns], axis=0) > 0
    points, lengths = (X[:, factor.columns] - factor.origin)[:, varies], factor.lengths[varies]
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
    return Expansion(term, features, offsets, lengths, squares, np.log(low), np.log(high))
