"""The Kalman filter and smoother as the lowest layer of the Markov solver.

A layer has the methods of `Factorisation` and `Posterior`, but its training rows are in the panel's
order, and its vectors have shape (n, K, c).
"""

from collections.abc import Callable, Sized
from functools import cache, cached_property, partial

import numpy as np

from skgprn._arrays import Array
from skgprn._inputs.rows import series_of
from skgprn._linalg import multiply_blocks
from skgprn._solvers.contract import DrawAdjoint
from skgprn._solvers.features import Signed
from skgprn._solvers.markov import interpolation, kalman
from skgprn._solvers.markov.interpolation import Sides
from skgprn._solvers.markov.panel import Panel
from skgprn._solvers.markov.state_space import StateSpace
from skgprn.kernels._terms import diagonal, gram

Reader = Callable[[Sides], Array]  # maps new rows to an array (rows, K, c)
_SAVED = 2**22  # numbers; beyond that, states are kept only at every few rows
_MAX_STRIDE = 64  # rows that a prediction may have to step through


class Filter:
    """The factored covariance of the states plus noise. The notation is that of `kalman`.

    With `history` it keeps M at every row, which gradients and variances need.
    """

    def __init__(
        self, model: StateSpace, panel: Panel, unroll: bool, x: Array, history: bool, noise: Array
    ) -> None:
        self.model, self.panel, self.x, self.noise = model, panel, x, noise
        self.T, self.H = model.transitions(x, panel.gaps), model.observations(x, panel.rows)
        self.white_size, lengths = len(noise) * model.size, (model.size, model.n_latents)
        self.unroll = unroll and kalman.can_unroll(*lengths)
        states, latents = ((0,) * n if self.unroll else np.zeros(n) for n in lengths)
        self.system = self.T, panel.gap, panel.steps, self.H, states, latents
        self.locate = partial(Sides, model, panel, x)  # once for all layers, for some new rows
        self._filter(history)

    def _filter(self, history: bool) -> None:
        n, n_latents, _ = self.noise.shape
        s, determinants = self.model.size, np.empty(n)
        explained = np.empty((n if history else 1, s, s))
        gains, inverses = np.empty((n, n_latents, s)), np.empty(self.noise.shape)
        kalman.run_filter(self.system, self.noise, explained, gains, inverses, determinants)
        if not determinants.min() > 0:
            raise np.linalg.LinAlgError("the matrix is not positive definite")
        self.gains, self.inverses, self.explained = gains, inverses, explained
        self.log_det = float(np.log(determinants, out=determinants).sum())

    def _columns(self, vectors: Array) -> Sized:
        return (0,) if self.unroll and vectors.shape[2] == 1 else np.empty(vectors.shape[2])

    def solve(self, vectors: Array, overwrite: bool = False) -> Array:
        out = vectors if overwrite else np.empty(vectors.shape)
        kalman.solve(self.system, self.gains, self.inverses, self._columns(vectors), vectors, out)
        return out

    def _look_back(self, history: bool) -> tuple[Array, Array, Array, Array]:
        """Return the information, the blocks of C⁻¹, and the gradients in H and the drift."""
        n, s = len(self.noise), self.model.size
        if len(self.explained) < n:
            self._filter(history=True)
        information = np.empty((n if history else 1, s, s))
        results = information, np.empty(self.noise.shape), np.empty(self.H.shape), np.zeros((s, s))
        kalman.run_information(self.system, self.explained, self.gains, self.inverses, results)
        return results

    def precision(self) -> Array:
        """Return the blocks of C⁻¹, without the cost of a gradient."""
        return self._look_back(history=False)[1]

    def gradient(self, signed: Signed, grad: Array) -> Array:
        _, precision, by_H, by_drift = self._look_back(history=False)
        # With a constant H, only sums over all rows count, and both directions give the same.
        directions = (False, True) if len(self.H) > 1 else (False,)
        for vectors, sign in signed:
            given = self.system, self._columns(vectors), vectors, 2 * sign / len(directions)
            for backward in directions:
                kalman.quadratic_gradient(*given, backward, by_H, by_drift)
        self.model.pullback(self.x, self.panel.rows, self.H, by_H, by_drift, grad)
        return precision

    @cached_property
    def _roots(self) -> list[Array]:
        """The root of each row's process noise, and its derivative in the log rates."""
        pair = self.model.noise_roots(self.x, self.panel.gaps)
        return [matrices.take(self.panel.gap, 0) for matrices in pair]

    def _propagate(self, inputs: Array, vector: Array) -> tuple[Array, Array, Array]:
        results = np.empty(inputs.shape), np.empty(inputs.shape), np.zeros(self.T.shape[1:])
        kalman.propagate(self.system, inputs, vector, *results)
        return results

    def colour(self, white: Array) -> tuple[Array, DrawAdjoint]:
        (roots, slopes), H, varies = self._roots, self.H, len(self.H) > 1
        white = np.ascontiguousarray(white).reshape(1, -1, self.model.size)
        inputs = multiply_blocks(roots, white)[0]
        states = inputs + self._propagate(inputs, np.zeros(self.noise.shape[:2]))[0]

        def adjoint(by_draw: Array, grad: Array | None) -> Array:
            _, after, by_drift = self._propagate(inputs, by_draw)
            if grad is not None:
                by_rates = np.einsum("ns,ns->s", after, multiply_blocks(slopes, white)[0])
                self.model.pullback_rates(by_rates, grad)
                by_H = by_draw[:, :, None] * states[:, None] if varies else by_draw.T @ states
                by_H = by_H.reshape(H.shape)
                self.model.pullback(self.x, self.panel.rows, H, by_H, by_drift, grad)
            return multiply_blocks(np.ascontiguousarray(roots.mT), after[None]).ravel()

        draw = np.einsum("nks,ns->nk", H, states) if varies else np.dot(states, H[0].T)
        return draw, adjoint

    def cross(self, vectors: Array) -> Reader:
        """Return the function that multiplies the vectors by new rows' prior covariances.

        A new row needs only two states, which sum up the vectors before it and after it.
        """
        (n, n_latents, width), s = vectors.shape, self.model.size
        stride = min(n * s * width // _SAVED + 1, width, _MAX_STRIDE)
        given = self.T, self.panel.gap, self.H, vectors

        @cache
        def saved(backward: bool) -> Array:
            counts, start = np.arange(0, n + 1, stride), np.zeros((1, s, width))
            out = np.zeros((len(counts), s, width))
            kalman.carry(given, backward, start, n + 1, counts, np.eye(s)[:, :, None], out)
            return out

        def read(sides: Sides) -> Array:
            before, out = sides.before, np.zeros((len(sides.X), n_latents, width))
            kalman.carry(given, False, saved(False), stride, before, sides.from_left, out)
            kalman.carry(given, True, saved(True), stride, n - before, sides.from_right, out)
            return out

        return read

    def condition(self, vectors: Array) -> tuple[Array, Reader]:
        """Return C⁻¹ times these site values, and the function that gives their posterior means."""
        alpha = self.solve(vectors)
        return alpha, self.cross(alpha)

    @cached_property
    def _information(self) -> Array:
        return self._look_back(history=True)[0]

    def _loadings(self, sides: Sides) -> tuple[Array, Array]:
        information = self._information  # first, as it makes the filter keep its history
        return sides.loadings(self.H, self.gains, self.explained, information)

    def blocks(self, sides: Sides) -> Array:
        """Return the posterior covariances (n, K, K) at new rows."""
        blocks = np.einsum("ksn,lsn->kln", *self._loadings(sides)).T
        for k, term, rows in self.model.unseen(sides.X):
            blocks[rows, k, k] += diagonal([term], self.x, sides.X[rows])[0]
        return blocks

    def covariance(self, new: Sides) -> Array:
        """Return the joint posterior covariance (n, K, n, K) of new rows."""
        panel, X = self.panel, new.X
        keys = series_of(X, panel.labels)
        order = np.lexsort((X[:, panel.column], keys, panel.series(X)))
        times, sides = X[order, panel.column], self.locate(X[order])
        gaps = np.where(np.diff(keys[order], prepend=-1), np.inf, np.diff(times, prepend=0))
        direct, loadings = self.model.transitions(self.x, gaps), self._loadings(sides)
        system, before = (self.T, panel.gap, self.H, self.gains), sides.before
        covariance = interpolation.covariance(system, before, sides.steps, direct, loadings, order)
        for k, term, rows in self.model.unseen(X):
            covariance[rows[:, None], k, rows, k] += gram([term], self.x, X[rows], X[rows])[0]
        return covariance
