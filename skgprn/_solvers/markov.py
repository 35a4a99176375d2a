"""The linear-time solver for one continuous input.

Matérn and quasi-periodic terms on that column are states of a Kalman filter. All other terms
(cycles, categories, covariates) are features that join them through `low_rank.Woodbury`.
"""

from collections.abc import Iterator, Sized
from functools import cached_property, partial

import numpy as np

from skgprn._linalg import multiply_blocks
from skgprn._runtime import Array, Caching, chunks
from skgprn._solvers import interpolation, kalman
from skgprn._solvers.contract import (
    DrawAdjoint,
    FactoringSolver,
    Factorisation,
    Latents,
    Posterior,
    Sites,
)
from skgprn._solvers.low_rank import Features, Woodbury
from skgprn._solvers.state_space import StateSpace, split_term
from skgprn.kernels._terms import Term

_FEW_DRAWN = 800  # rows times latents whose joint covariance is quicker to factor


def split_latents(latents: Latents, column: int) -> tuple[list[list[Term]], list[list[Term]]]:
    """Return each latent's state-space terms, and its other terms."""
    return (
        [[term for term in terms if split_term(term, column)] for terms in latents],
        [[term for term in terms if not split_term(term, column)] for terms in latents],
    )


class MarkovSolver(Caching, FactoringSolver):
    """`inducing` spans each latent's other terms. `unroll` compiles for this state size."""

    name = "markov"
    is_cheap = True

    def __init__(
        self,
        latents: Latents,
        X: Array,
        column: int,
        model: StateSpace,
        inducing: dict[int, Array],
        unroll: bool = False,
    ) -> None:
        super().__init__(latents, X)
        self.column, self.model, self.inducing, self.unroll = column, model, inducing, unroll
        self.dynamic, self.static = split_latents(latents, column)
        self.size = model.size + sum(map(len, inducing.values()))
        ordered = bool((np.diff(X[:, column]) >= 0).all())
        self.order = None if ordered else np.argsort(X[:, column], kind="stable")
        self.rows = X if self.order is None else X[self.order]
        self.times = np.ascontiguousarray(self.rows[:, column])
        self.steps = np.diff(self.times, prepend=self.times[0])
        # An endless first gap starts the state from its stationary distribution.
        self.gaps, self.gap = np.append(np.inf, self.steps[1:]), np.arange(len(X))
        if len(np.unique(self.gaps[:1000])) < min(len(X), 1000) / 4:
            self.gaps, self.gap = np.unique(self.gaps, return_inverse=True)
        self.gap = self.gap.astype(np.uint32)  # unsigned, so that indexing skips a sign check
        sizes = (model.size, len(latents))
        self.sizes: list[Sized] = [(0,) * n if unroll else np.zeros(n) for n in sizes]

    @property
    def footprint(self) -> int:
        states, features = self.model.size, self.size - self.model.size
        return len(self.X) * states * (3 * states + 2 * features + 4) + 4 * features**2

    def sort(self, vectors: Array, axis: int = 1) -> Array:
        if self.order is None:
            return np.ascontiguousarray(vectors)
        return vectors.take(self.order, axis)

    def unsort(self, vectors: Array, axis: int = 1) -> Array:
        return vectors if self.order is None else vectors.take(self._ranks, axis)

    @cached_property
    def _ranks(self) -> Array:
        assert self.order is not None
        return np.argsort(self.order)

    def factor(self, x: Array, noise: Array, *, differentiable: bool = True) -> Factorisation:
        states = partial(_Filter, self, x, differentiable)
        if not self.inducing:
            return states(noise)
        return Woodbury(Features(self.static, x, self.inducing), self.X, noise, states)

    def draws(
        self,
        x: Array,
        sites: Sites,
        posterior: Posterior,
        X: Array,
        count: int,
        rng: np.random.Generator,
    ) -> Array:
        """Correct prior draws by their misfit at the sites, which takes linear time."""
        if len(X) * len(self.latents) <= _FEW_DRAWN:
            return super().draws(x, sites, posterior, X, count, rng)
        n, rows = len(self.X), np.vstack([self.X, X])
        both = MarkovSolver(self.latents, rows, self.column, self.model, self.inducing, self.unroll)
        unit = np.tile(np.eye(len(self.latents)), (len(rows), 1, 1))
        prior, factors = both.factor(x, unit), self.factor(x, sites.noise)
        root, out = np.linalg.cholesky(sites.noise), np.empty((count, len(X), len(self.latents)))
        for some in chunks(count, 2**22 // (len(rows) * self.model.size)):
            white = rng.standard_normal((len(out[some]), prior.white_size))
            drawn = np.array([prior.colour(noise)[0] for noise in white])
            seen = drawn[:, :n] + multiply_blocks(root, rng.standard_normal(drawn[:, :n].shape))
            correction = factors.condition(sites.values - seen)[0].means(X)
            out[some] = drawn[:, n:] + correction
        return out


class _Filter(Factorisation):
    def __init__(self, solver: MarkovSolver, x: Array, keep_history: bool, noise: Array) -> None:
        self.solver, self.x, self.noise = solver, x, solver.sort(noise, 0)
        self.T = solver.model.transitions(x, solver.gaps)
        self.H = solver.model.observations(x, solver.rows)
        self.white_size = len(noise) * solver.model.size
        self._filter(keep_history)

    def _filter(self, keep_history: bool) -> None:
        n, n_latents, _ = self.noise.shape
        s, determinants = self.solver.model.size, np.empty(n)
        self.explained = np.empty((n if keep_history else 1, s, s))
        self.gains, self.inverses = np.empty((n, n_latents, s)), np.empty(self.noise.shape)
        kalman.run_filter(
            self.T, self.solver.gap, self.H, self.noise, *self.solver.sizes,
            self.explained, self.gains, self.inverses, determinants,
        )  # fmt: skip
        if not determinants.min() > 0:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        self.log_det = float(np.log(determinants, out=determinants).sum())

    def solve(self, vectors: Array) -> Array:
        solver, out = self.solver, np.empty(vectors.shape)
        kalman.solve(
            self.T, solver.gap, self.H, self.gains, self.inverses, *solver.sizes,
            solver.sort(vectors), out,
        )  # fmt: skip
        return solver.unsort(out)

    def look_back(self, keep_history: bool) -> tuple[Array, Array, Array, Array]:
        """Return the information, the blocks of C⁻¹, and the gradients in H and the drift."""
        solver, s = self.solver, self.solver.model.size
        if len(self.explained) < len(self.noise):
            self._filter(keep_history=True)
        information = np.empty((len(self.noise) if keep_history else 1, s, s))
        results = information, np.empty(self.noise.shape), np.zeros(self.H.shape), np.zeros((s, s))
        kalman.run_information(
            self.T, solver.gap, solver.steps, self.H, self.explained, self.gains, self.inverses,
            *solver.sizes, *results,
        )  # fmt: skip
        return results

    def propagate(
        self, inputs: Array, vector: Array, sign: float, by_drift: Array
    ) -> tuple[Array, Array]:
        solver, before, after = self.solver, np.empty(inputs.shape), np.empty(inputs.shape)
        kalman.propagate(
            self.T, solver.gap, solver.steps, self.H, *solver.sizes,
            inputs, vector, sign, before, after, by_drift,
        )  # fmt: skip
        return before, after

    def to_states(self, vector: Array) -> Array:
        """Apply Hᵀ."""
        if len(self.H) == 1:
            return np.dot(vector, self.H[0])
        return np.einsum("nk,nks->ns", vector, self.H)

    def _outer(self, vector: Array, states: Array) -> Array:
        return (
            np.dot(vector.T, states) if len(self.H) == 1 else vector[:, :, None] * states[:, None]
        )

    def gradient(self, vectors: Array, signs: Array, grad: Array) -> Array:
        solver = self.solver
        _, precision, by_H, by_drift = self.look_back(keep_history=False)
        for vector, sign in zip(solver.sort(vectors), signs, strict=True):
            before, after = self.propagate(self.to_states(vector), vector, sign, by_drift)
            before += after
            by_H += sign * self._outer(vector, before)
        no_rates = np.zeros(solver.model.size)
        solver.model.pull(self.x, solver.rows, self.H, by_H, by_drift, no_rates, grad)
        return solver.unsort(precision, 0)

    @cached_property
    def _roots(self) -> list[Array]:
        pair = self.solver.model.noise_roots(self.x, self.solver.gaps)
        return [matrices.take(self.solver.gap, 0) for matrices in pair]

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        solver, s = self.solver, self.solver.model.size
        roots, slopes = self._roots
        white = np.ascontiguousarray(white).reshape(1, -1, s)
        inputs = multiply_blocks(roots, white)[0]
        states = (
            inputs
            + self.propagate(inputs, np.zeros(self.noise.shape[:2]), 0.0, np.zeros((s, s)))[0]
        )

        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            by_draw, by_drift = solver.sort(by_draw, 0), np.zeros((s, s))
            _, after = self.propagate(inputs, by_draw, 1.0, by_drift)
            if grad is not None:
                by_rate = np.dot(after.T, multiply_blocks(slopes, white)[0]).diagonal()
                by_H = self._outer(by_draw, states).reshape(self.H.shape)
                solver.model.pull(self.x, solver.rows, self.H, by_H, by_drift, by_rate, grad)
            return multiply_blocks(
                np.ascontiguousarray(roots.transpose(0, 2, 1)), after[None]
            ).ravel()

        draw = (
            np.dot(states, self.H[0].T)
            if len(self.H) == 1
            else np.einsum("nks,ns->nk", self.H, states)
        )
        return solver.unsort(draw, 0), adjoint

    def condition(self, vectors: Array) -> tuple[Posterior, float]:
        alpha = self.solve(vectors)
        return _Smoother(self, alpha), np.vdot(alpha[0], vectors[0])


class _Smoother(Posterior):
    """A new row needs only what is known at the training rows on either side of it."""

    def __init__(self, factors: _Filter, alphas: Array) -> None:
        self.factors, self.solver = factors, factors.solver
        s = self.solver.model.size
        self.past, self.future = np.empty((2, alphas.shape[1], s, len(alphas)))
        for c, alpha in enumerate(self.solver.sort(alphas)):
            inputs = factors.to_states(alpha)
            before, self.future[:, :, c] = factors.propagate(inputs, alpha, 0.0, np.zeros((s, s)))
            self.past[:, :, c] = before + inputs

    @cached_property
    def _information(self) -> Array:
        return self.factors.look_back(keep_history=True)[0]

    def _sides(self, X: Array) -> interpolation.Sides:
        model, x = self.solver.model, self.factors.x
        rows, gaps = interpolation.locate(self.solver.times, X[:, self.solver.column])
        return interpolation.Sides(
            model.observations(x, X), rows, model.transitions(x, gaps.ravel())
        )

    def _batches(self, X: Array) -> Iterator[interpolation.Sides]:
        _, s, count = self.past.shape
        return (
            self._sides(X[rows]) for rows in chunks(len(X), max(2**15 // (s * (s + count)), 32))
        )

    def means(self, X: Array) -> Array:
        return np.hstack([sides.means(self.past, self.future) for sides in self._batches(X)])

    def _loadings(self, sides: interpolation.Sides) -> tuple[Array, Array]:
        information = self._information  # first, as it makes the filter keep its history
        return sides.loadings(
            self.factors.H, self.factors.gains, self.factors.explained, information
        )

    def marginals(self, X: Array) -> tuple[Array, Array]:
        means, covariances = [], []
        for sides in self._batches(X):
            means.append(sides.means(self.past, self.future))
            covariances.append(np.einsum("ksn,lsn->kln", *self._loadings(sides)).T)
        return np.hstack(means), np.vstack(covariances)

    def covariance(self, X: Array) -> Array:
        """In time order, the filter's error at one new row carries over to all later ones."""
        solver, factors, order = self.solver, self.factors, np.argsort(X[:, self.solver.column])
        times, sides = X[order, solver.column], self._sides(X[order])
        return interpolation.covariance(
            factors.T, solver.gap, factors.H, factors.gains,
            np.searchsorted(solver.times, times, side="right"), *np.split(sides.steps, 2),
            solver.model.transitions(factors.x, np.diff(times, prepend=times[0])),
            *self._loadings(sides), order,
        )  # fmt: skip
