"""The linear-time solver for a series, or for many side by side (Hartikainen and Särkkä 2010).

Matérn and quasi-periodic terms on one column are the states of a Kalman filter, which starts afresh
in each series. The other terms are features in two layers above it: those private to a series,
then those that all share.

    C = K(states) + noise + Φ(private) Φ(private)ᵀ + Φ(shared) Φ(shared)ᵀ
"""

from collections.abc import Callable, Sized
from functools import partial

import numpy as np

from skgprn._runtime import Array, Caching, chunks
from skgprn._solvers.contract import DrawAdjoint, FactoringSolver, Factorisation, Posterior, Sites
from skgprn._solvers.markov import kalman
from skgprn._solvers.markov.features import FeatureSet
from skgprn._solvers.markov.filtering import Filter
from skgprn._solvers.markov.panel import Panel
from skgprn._solvers.markov.plan import Plan
from skgprn._solvers.markov.state_space import StateSpace
from skgprn._solvers.markov.woodbury import FeatureLayer, Layer, Reader
from skgprn.kernels._terms import Latents


class MarkovSolver(Caching, FactoringSolver):
    """`unroll` compiles the filter for this number of states, if they are few."""

    name = "markov"
    is_cheap = True
    few_drawn = 800

    def __init__(self, latents: Latents, X: Array, plan: Plan, unroll: bool = False) -> None:
        super().__init__(latents, X)
        self.plan, self.unroll = plan, unroll
        self.panel = Panel(X, plan.column, plan.labels)
        self.model = StateSpace(plan.terms(latents, "states"), plan.column, X)
        self.features = {
            role: FeatureSet(plan.terms(latents, role), inducing, self.panel.rows)
            for role, inducing in (("private", plan.private_inducing), ("shared", plan.inducing))
        }
        self.size = self.model.size + sum(features.rank for features in self.features.values())

    @property
    def footprint(self) -> int:
        states, features = self.model.size, self.size - self.model.size
        return len(self.X) * (states * (3 * states + 4) + 2 * features * (states + 1))

    def factor(self, x: Array, noise: Array, *, differentiable: bool = True) -> "_Layers":
        lengths = self.model.size, len(self.latents)
        unroll = self.unroll and kalman.can_unroll(*lengths)
        sizes: list[Sized] = [(0,) * n if unroll else np.zeros(n) for n in lengths]
        layer: Callable[[Array], Layer]
        layer = partial(Filter, self.model, self.panel, sizes, x, differentiable)
        for role, features in self.features.items():
            if features.rank:
                layer = partial(FeatureLayer, features, self.panel, role == "private", x, layer)
        return _Layers(self, layer(self.panel.sort(noise)))

    def _inverted(self, x: Array, sites: Sites) -> tuple[Array, Array]:
        factors = self.factor(x, sites.noise)
        return factors.solve(sites.values[None])[0], self.panel.unsort(factors.top.precision())


class _Layers(Factorisation):
    """Turns the contract's vectors into the layers' and back."""

    def __init__(self, solver: MarkovSolver, top: Layer) -> None:
        self.solver, self.panel, self.top = solver, solver.panel, top
        self.log_det, self.white_size = top.log_det, top.white_size

    def _columns(self, vectors: Array) -> Array:
        return np.ascontiguousarray(self.panel.sort(vectors.transpose(1, 2, 0)))

    def solve(self, vectors: Array) -> Array:
        solved = self.panel.unsort(self.top.solve(self._columns(vectors)))
        return np.ascontiguousarray(solved.transpose(2, 0, 1))

    def gradient(self, vectors: Array, signs: Array, grad: Array) -> Array:
        signed = [(self._columns(vectors[signs == sign]), float(sign)) for sign in set(signs)]
        return self.panel.unsort(self.top.gradient(signed, grad))

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        draw, adjoint = self.top.colour(white)
        return self.panel.unsort(draw), lambda by, grad: adjoint(self.panel.sort(by), grad)

    def compact(self) -> tuple[Array, ...] | None:
        base, n = self.top, len(self.panel.rows)
        corrections = np.empty((0, n))
        if isinstance(base, FeatureLayer) and not base.private:
            corrections = self.panel.unsort(base.corrections)[:, 0].T
            base = base.base
        if not isinstance(base, Filter):
            return None
        smoother = base.T, self.panel.gap, base.H[:, 0], base.gains[:, 0], base.inverses[:, 0, 0]
        return self.panel.sort(np.arange(n)), *smoother, corrections

    def condition(self, vectors: Array) -> tuple[Posterior, float]:
        values = self._columns(vectors)
        alpha, read = self.top.condition(values)
        posterior = _Smoother(self.solver, self.top, read, len(vectors))
        return posterior, float(np.vdot(alpha[:, :, 0], values[:, :, 0]))


class _Smoother(Posterior):
    def __init__(self, solver: MarkovSolver, top: Layer, read: Reader, count: int) -> None:
        self.top, self._read = top, read
        cells = solver.model.size**2 + len(solver.latents) * (solver.size + count)
        self.batch = max(2**16 // cells, 60)  # so that the work stays in the cache

    def _batches(self, X: Array) -> list[Array]:
        return [X[rows] for rows in chunks(len(X), self.batch)]

    def means(self, X: Array) -> Array:
        return np.vstack([self._read(rows) for rows in self._batches(X)]).transpose(2, 0, 1)

    def marginals(self, X: Array) -> tuple[Array, Array]:
        pairs = [(self._read(rows), self.top.blocks(rows)) for rows in self._batches(X)]
        means, blocks = map(np.vstack, zip(*pairs, strict=True))
        return means.transpose(2, 0, 1), blocks

    def covariance(self, X: Array) -> Array:
        return self.top.covariance(X[:])  # a new view, as the filter remembers the last one
