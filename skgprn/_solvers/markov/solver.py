"""The linear-time solver for a series, or for many side by side (Hartikainen and Särkkä 2010).

Matérn and quasi-periodic terms on one column are the states of a Kalman filter, which starts afresh
in each series. The other terms are features in two layers above it: those private to a series,
then those that all share.

    C = K(states) + noise + Φ(private) Φ(private)ᵀ + Φ(shared) Φ(shared)ᵀ
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._solvers.contract import DrawAdjoint, FactoringSolver, Factorisation, Posterior, Sites
from skgprn._solvers.features import Bases
from skgprn._solvers.markov.features import FeatureTerms, MixedBasis
from skgprn._solvers.markov.filtering import Filter, Reader
from skgprn._solvers.markov.interpolation import Sides
from skgprn._solvers.markov.panel import Panel
from skgprn._solvers.markov.plan import Plan
from skgprn._solvers.markov.state_space import StateSpace
from skgprn._solvers.markov.woodbury import FeatureLayer, LayerMaker
from skgprn.kernels._terms import Latents


class MarkovSolver(FactoringSolver):
    """`unroll` compiles the filter for this number of states, if they are few."""

    name = "markov"
    is_cheap = True
    few_drawn = 800

    def __init__(self, latents: Latents, X: Array, plan: Plan, unroll: bool = False) -> None:
        super().__init__(latents, X)
        self.plan, self.unroll = plan, unroll
        self.panel = Panel(X, plan.column, plan.labels)
        self.model = StateSpace(plan.terms(latents, "states"), plan.column, X)
        self.layers: dict[str, dict[int, FeatureTerms]] = {}
        self.size, rows = self.model.size, self.panel.rows
        for role, inducing in ("private", plan.private_inducing), ("shared", plan.inducing):
            for k, terms in enumerate(plan.terms(latents, role)):
                if terms:
                    own = FeatureTerms(terms, inducing.get(k, rows[:0]), rows)
                    self.layers.setdefault(role, {})[k] = own
                    self.size += own.last.stop

    @property
    def footprint(self) -> int:
        states, features = self.model.size, self.size - self.model.size
        return len(self.X) * (states * (3 * states + 4) + 2 * features * (states + 1))

    def factor(self, x: Array, noise: Array, *, differentiable: bool = True) -> "_Layers":
        layer: LayerMaker = partial(Filter, self.model, self.panel, self.unroll, x, differentiable)
        for role, latents in self.layers.items():
            bases = Bases(len(self.latents), {k: MixedBasis(own, x) for k, own in latents.items()})
            layer = partial(FeatureLayer, bases, self.panel, role == "private", layer)
        return _Layers(self, layer(self.panel.sort(noise)))

    def _inverted(self, x: Array, sites: Sites) -> tuple[Array, Array]:
        factors = self.factor(x, sites.noise)
        return factors.solve(sites.values[None])[0], self.panel.unsort(factors.top.precision())


class _Layers(Factorisation):
    """Converts between the contract's vectors (c, n, K) and the layers', sorted and (n, K, c)."""

    def __init__(self, solver: MarkovSolver, top: Filter | FeatureLayer) -> None:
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
        """Only a filter with at most a shared layer on top has that form."""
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
        cells = self.solver.model.size**2 + values.shape[1] * (self.solver.size + len(vectors))
        posterior = _Smoother(self.top, read, batch=max(2**16 // cells, 60))
        return posterior, float(np.vdot(alpha[:, :, 0], values[:, :, 0]))


class _Smoother(Posterior):
    """`read` gives the means. New rows are taken a `batch` at a time, to stay in the cache."""

    def __init__(self, top: Filter | FeatureLayer, read: Reader, batch: int) -> None:
        self.top, self._read, self.batch = top, read, batch

    def _batches(self, X: Array) -> Iterator[Sides]:
        return (self.top.locate(X[rows]) for rows in chunks(len(X), self.batch))

    def means(self, X: Array) -> Array:
        return np.vstack([self._read(rows) for rows in self._batches(X)]).transpose(2, 0, 1)

    def marginals(self, X: Array) -> tuple[Array, Array]:
        pairs = [(self._read(rows), self.top.blocks(rows)) for rows in self._batches(X)]
        means, blocks = map(np.vstack, zip(*pairs, strict=True))
        return means.transpose(2, 0, 1), blocks

    def joint(self, X: Array) -> tuple[Array, Array]:
        return self.means(X), self.top.covariance(self.top.locate(X))
