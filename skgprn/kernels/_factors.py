"""The correlation functions, each with its derivatives.

`gram(x, A, B)` takes encoded rows of shapes (batch, n, d) and (batch, m, d). It returns the values
(batch, n, m) and a pullback: `pullback(G, scale, grad)` adds `scale * Σ G ∘ ∂values/∂x` to `grad`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.clocks import Clock
from skgprn._jit import jit
from skgprn.kernels._tails import Tails

Pullback = Callable[[Array, float, Array], None]
_FLOOR = -100.0  # on exponents; it keeps denormal numbers, which are slow, out of factorisations
_PHASE_STEPS = 2**30  # in a cycle; phases that differ by less do so by rounding
_LOG_2, _TAYLOR = math.log(2), tuple(1 / math.factorial(k) for k in range(14))


@jit
def _decay(exponents: Array, out: Array) -> None:
    """Write the exponentials of values from `_FLOOR` to 0.

    This loop vectorises, unlike the `exp` of Numba, and that of NumPy on most processors.
    """
    for i in range(len(out)):
        power = np.floor(exponents[i] / _LOG_2 + 0.5)
        rest = exponents[i] - power * _LOG_2
        square, even, odd = rest * rest, 0.0, 0.0
        for k in range(len(_TAYLOR) - 2, -1, -2):
            even, odd = even * square + _TAYLOR[k], odd * square + _TAYLOR[k + 1]
        bits = np.int64((np.int64(np.int32(power)) + 1023) << 52)  # those of the float 2**power
        out[i] = (even + rest * odd) * bits.view(np.float64)


@jit
def _exponents(A: Array, Bt: Array, root: bool, floor: float, out: Array) -> None:
    """Write -r or -r²/2."""
    for batch in range(A.shape[0]):
        for i in range(A.shape[1]):
            row = out[batch, i]
            for j in range(len(row)):
                row[j] = 0.0
            for column in range(A.shape[2]):
                here, others = A[batch, i, column], Bt[batch, column]
                for j in range(len(row)):
                    row[j] += (here - others[j]) ** 2
            if root:
                for j in range(len(row)):
                    row[j] = max(-np.sqrt(row[j]), floor)
            else:
                for j in range(len(row)):
                    row[j] = max(-0.5 * row[j], floor)


@jit
def _matern(order: int, exponent: Array, decay: Array) -> None:
    """Turn -r and exp(-r) into the slope -2 ∂k/∂r² and the value k, for nu = order + 1/2."""
    if order == 0:
        for i in range(len(decay)):
            exponent[i] = decay[i] / max(-exponent[i], 1e-100)
    elif order == 1:
        for i in range(len(decay)):
            r, e = -exponent[i], decay[i]
            exponent[i], decay[i] = e, (1.0 + r) * e
    else:
        for i in range(len(decay)):
            r, e = -exponent[i], decay[i]
            exponent[i], decay[i] = (1.0 + r) * e / 3.0, (1.0 + r + r * r / 3.0) * e


@jit
def _contract(A: Array, Bt: Array, G: Array, slope: Array, labels: bool, out: Array) -> None:
    """Add Σ G ∘ slope ∘ (a - b)² for each column. Labels that differ are 1 apart."""
    weight = np.empty(Bt.shape[2])
    for batch in range(A.shape[0]):
        for i in range(A.shape[1]):
            for j in range(len(weight)):
                weight[j] = G[batch, i, j] * slope[batch, i, j]
            for column in range(A.shape[2]):
                here, others, total = A[batch, i, column], Bt[batch, column], 0.0
                if labels:
                    for j in range(len(weight)):
                        total += weight[j] * (here != others[j])
                else:
                    for j in range(len(weight)):
                        total += weight[j] * (here - others[j]) ** 2
                out[column] += total


@jit
def _match(A: Array, Bt: Array, correlations: Array) -> Array:
    """Multiply the correlations of the columns whose labels differ."""
    out = np.ones((A.shape[0], A.shape[1], Bt.shape[2]))
    for batch in range(A.shape[0]):
        for i in range(A.shape[1]):
            for column in range(A.shape[2]):
                here, others, row = A[batch, i, column], Bt[batch, column], out[batch, i]
                for j in range(len(row)):
                    row[j] *= 1.0 if here == others[j] else correlations[column]
    return out


class Distances:
    """Distances between two sets of scaled coordinates."""

    def __init__(self, A: Array, B: Array) -> None:
        self.A, self.Bt = np.ascontiguousarray(A), np.ascontiguousarray(B.transpose(0, 2, 1))

    def exponents(self, root: bool, floor: float = _FLOOR) -> Array:
        """Return -r if `root`, and else -r²/2, but no less than `floor`."""
        out = np.empty((*self.A.shape[:2], self.Bt.shape[2]))
        _exponents(self.A, self.Bt, root, floor, out)
        return out

    def contract(self, G: Array, slope: Array, labels: bool = False) -> Array:
        """Return Σ G ∘ slope ∘ distance² for each column: the derivative in its log length."""
        out = np.zeros(self.A.shape[2])
        _contract(self.A, self.Bt, G, slope, labels, out)
        return out


def no_values(G: Array, scale: float, grad: Array) -> None:
    """The pullback of a factor that has nothing to learn."""


def _exp(exponent: Array) -> Array:
    value = np.empty(exponent.shape)
    _decay(exponent.reshape(-1), value.reshape(-1))
    return value


@dataclass(frozen=True, eq=False)
class Factor:
    """A function of some columns; `lengths` are the positions in `x` of their log length scales.

    `origin` is subtracted from the columns first, which keeps the digits of dates.
    """

    columns: Array
    lengths: Array
    origin: Array

    @property
    def positions(self) -> Array:
        return self.lengths

    @property
    def is_stationary(self) -> bool:
        """Whether it depends on the differences of its columns alone."""
        return False

    def keys(self, x: Array, X: Array) -> Array:
        """Return values (n, k) that are equal for rows which it cannot tell apart."""
        return X[:, self.columns]

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        raise NotImplementedError

    def diagonal(self, x: Array, X: Array) -> tuple[Array, Pullback] | None:
        """The same for each row of X with itself; None where that is always 1."""
        return None

    def inverse_lengths(self, x: Array) -> Array:
        """How fast the correlation falls along each column."""
        return np.exp(-x[self.lengths])

    def _centred(self, X: Array) -> Array:
        return X.take(self.columns, -1) - self.origin

    def _scaled(self, x: Array, X: Array, stretch: float = 1.0) -> Array:
        return self._centred(X) * (stretch * np.exp(-x[self.lengths]))


@dataclass(frozen=True, eq=False)
class RadialFactor(Factor):
    """Matérn correlation of some distance; `nu = inf` is the squared exponential."""

    nu: float
    open_nu: bool  # the fit may choose another

    @property
    def _stretch(self) -> float:
        """The factor √(2 nu) on distances in the Matérn formula."""
        return (2 * self.nu) ** 0.5 if self.nu < np.inf else 1.0

    def _profile(self, distances: Distances) -> tuple[Array, Array]:
        """Return the correlations k and their slopes -2 ∂k/∂r²."""
        rough = self.nu < np.inf
        slope = distances.exponents(root=rough)
        value = _exp(slope)
        if rough:
            _matern(int(self.nu), slope.reshape(-1), value.reshape(-1))
        return value, slope if rough else value

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        scaled = self._scaled(x, A, self._stretch)
        distances = Distances(scaled, scaled if A is B else self._scaled(x, B, self._stretch))
        value, slope = self._profile(distances)

        def pullback(G: Array, scale: float, grad: Array) -> None:
            np.add.at(grad, self.lengths, scale * distances.contract(G, slope))

        return value, pullback


@dataclass(frozen=True, eq=False)
class MaternFactor(RadialFactor):
    """Distances along the columns, each in its own length scale."""

    open_nu: bool = False
    tails: Tails | None = None
    open_tails: bool = False  # the fit may do without them

    @property
    def is_stationary(self) -> bool:
        return not self.tails

    def inverse_lengths(self, x: Array) -> Array:
        inverse = super().inverse_lengths(x)
        if self.tails:
            inverse[self.tails.places] *= self.tails.stretches / self.tails.widths
        return inverse

    def _centred(self, X: Array) -> Array:
        centred = super()._centred(X)
        if self.tails:
            centred[..., self.tails.places] = self.tails.compress(X[..., self.columns])
        return centred


@dataclass(frozen=True, eq=False)
class RationalFactor(Factor):
    """Rational quadratic correlation; `alpha` is the position of its log shape."""

    alpha: Array

    @property
    def positions(self) -> Array:
        return np.append(self.lengths, self.alpha)

    @property
    def is_stationary(self) -> bool:
        return True

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        alpha = np.exp(x[self.alpha[0]])
        distances = Distances(self._scaled(x, A), self._scaled(x, B))
        ratio = distances.exponents(root=False, floor=-np.inf) / -alpha
        log_base = np.log1p(ratio)
        value = _exp(np.maximum(-alpha * log_base, _FLOOR))

        def pullback(G: Array, scale: float, grad: Array) -> None:
            slope = value / (1 + ratio)
            np.add.at(grad, self.lengths, scale * distances.contract(G, slope))
            grad[self.alpha] += scale * alpha * np.vdot(G, slope * ratio - value * log_base)

        return value, pullback


@dataclass(frozen=True, eq=False)
class PeriodicFactor(Factor):
    """A squared exponential of the points `(cos φ, sin φ)`, where φ is each column's phase."""

    periods: Array
    clocks: tuple[tuple[int, Clock], ...] = ()  # by place in `columns`, for those with a time zone
    learns_period: bool = True

    @property
    def positions(self) -> Array:
        return np.append(self.lengths, self.periods)

    def _centred(self, X: Array) -> Array:
        centred = super()._centred(X)
        for place, clock in self.clocks:
            centred[..., place] = clock.read(X[..., self.columns[place]]) - self.origin[place]
        return centred

    @property
    def is_stationary(self) -> bool:
        return not self.clocks

    def keys(self, x: Array, X: Array) -> Array:
        if self.learns_period:
            return super().keys(x, X)
        return np.rint(self.phases(x, X) * (_PHASE_STEPS / (2 * np.pi))) % _PHASE_STEPS

    def phases(self, x: Array, X: Array) -> Array:
        return self._centred(X) * (2 * np.pi * np.exp(-x[self.periods]))

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        lengths = np.concatenate([self.lengths, self.lengths])
        radius = np.exp(-x[lengths])

        def on_circle(X: Array) -> tuple[Array, Array]:
            phases = self.phases(x, X)
            return phases, np.concatenate([np.cos(phases), np.sin(phases)], -1) * radius

        phase_a, a = on_circle(A)
        phase_b, b = (phase_a, a) if A is B else on_circle(B)
        distances = Distances(a, b)
        value = _exp(distances.exponents(root=False))

        def pullback(G: Array, scale: float, grad: Array) -> None:
            np.add.at(grad, lengths, scale * distances.contract(G, value))
            if not self.learns_period:
                return
            # Σ G k (φ - φ') sin(φ - φ') / ℓ², with the sine of the difference expanded.
            cos_b, sin_b = np.split(b, 2, axis=-1)
            turned = np.concatenate([-sin_b, cos_b], -1)
            weight = G * value
            sums = a * (
                np.tile(phase_a, 2) * (weight @ turned) - weight @ (turned * np.tile(phase_b, 2))
            )
            np.add.at(grad, np.tile(self.periods, 2), scale * sums.sum(axis=(0, 1)))

        return value, pullback

    def inverse_lengths(self, x: Array) -> Array:
        return 2 * np.pi * np.exp(-x[self.lengths] - x[self.periods])


@dataclass(frozen=True, eq=False)
class LinearFactor(Factor):
    """The inner product of the scaled columns.

    With `relations`, `columns` and `lengths` are listed twice: the second half stands for the part
    of a row that breaks the relations, which has slopes of its own.
    """

    tails: Tails | None = None
    relations: Array | None = None

    def _centred(self, X: Array) -> Array:
        values = X.take(self.columns[: len(self.origin)], -1)
        values = (self.tails.applied(values) if self.tails else values) - self.origin
        if self.relations is None:
            return values
        scores = values @ self.relations[0].T
        excess = (scores - scores.clip(-1, 1)) @ self.relations[1]
        return np.concatenate([values - excess, excess], axis=-1)

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        a = self._scaled(x, A)
        b = a.copy() if A is B else self._scaled(x, B)  # NumPy's symmetric product is slower

        def pullback(G: Array, scale: float, grad: Array) -> None:
            np.add.at(grad, self.lengths, -2 * scale * (a * (G @ b)).sum(axis=(0, 1)))

        return a @ b.transpose(0, 2, 1), pullback

    def diagonal(self, x: Array, X: Array) -> tuple[Array, Pullback]:
        squares = self._scaled(x, X) ** 2

        def pullback(G: Array, scale: float, grad: Array) -> None:
            np.add.at(grad, self.lengths, -2 * scale * (G @ squares))

        return squares.sum(axis=1), pullback


@dataclass(frozen=True, eq=False)
class CategoryFactor(Factor):
    """Each column whose labels differ multiplies the correlation by exp(-1 / length scale)."""

    def gram(self, x: Array, A: Array, B: Array) -> tuple[Array, Pullback]:
        rates = np.exp(-x[self.lengths])
        related = rates < -_FLOOR  # in the other columns, labels that differ are independent
        distances = Distances(A.take(self.columns, -1), B.take(self.columns, -1))
        value = _match(distances.A, distances.Bt, np.exp(-rates) * related)

        def pullback(G: Array, scale: float, grad: Array) -> None:
            if related.any():
                sums = distances.contract(G, value, labels=True)
                np.add.at(grad, self.lengths, scale * rates * sums * related)

        return value, pullback

    def inverse_lengths(self, x: Array) -> Array:
        return np.sqrt(2 * np.minimum(np.exp(-x[self.lengths]), 4.0))
