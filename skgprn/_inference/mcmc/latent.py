"""The posterior of a latent model, over its hyperparameters and the white noise behind its latents.

`whitening` maps that noise to the latents through Gaussian sites, which only precondition. The
first sites are EP's, and the warm-up replaces them. Each latent has a solver of its own.
"""

import copy
from functools import partial
from typing import Any

import numpy as np

from skgprn._inference.mcmc.diagnostics import monitored_rows
from skgprn._inference.mcmc.expansions import Expanded
from skgprn._inference.mcmc.hmc import Density, Path, Target, Transition, propose
from skgprn._inference.mcmc.rows import DIFFERENCE, RowTerms
from skgprn._inference.mcmc.sites import MovingSites, fit_sites, perturbed, with_anchor
from skgprn._inference.mcmc.trajectory import ScaleMove, System, integrate
from skgprn._inference.mcmc.whitening import Whitening, WithMean
from skgprn._inference.optimise import safely
from skgprn._model.latent import LatentModel, RowSites
from skgprn._runtime import Array
from skgprn._solvers.markov.plan import time_column, unlabelled
from skgprn._solvers.selection import SolverChoice
from skgprn.links import LogSumExp

_MAX_FEATURES = 600  # of one latent
_FIRST_MARGIN = 0.4  # in log length scales, before the chains have shown their range
_SPEED = 0.4  # of the link's log scale, in posterior deviations; low, as the latents confine it
# With several latents, a trajectory must be long enough for an event to appear or vanish, and its
# steps short enough to stay stable when one appears.
_LONG_PATH = Path(step=0.4, duration=9.0)


class LatentTarget(Target):
    """The target when the latents are sampled along with the hyperparameters.

    Its `Density.latents` (2, K, n) are the latents' values, and the log density's slopes in them.
    """

    speed = 0.0  # of the log-sum-exp's log scale, in inner trajectories

    def __init__(self, model: LatentModel, choice: SolverChoice, x: Array, sites: RowSites) -> None:
        self.model, self.choice, self.x, self.free = model, choice, x, model.free
        self.row_values = model.row_positions[model.table.free[model.row_positions]]
        self.rows, self.cost = monitored_rows(len(model.X)), sites.values.size
        values, noise = (np.ascontiguousarray(part.T) for part in sites)
        drift, zeros = np.zeros((*values.shape, len(model.link_slots))), np.zeros(len(model.X))
        self.solvers = self._solvers(x[None], noise)
        self._set_sites(x, MovingSites(noise, values, drift, zeros, zeros))
        # The latent that is drawn last compensates for the others. That is the background of a
        # log-sum-exp model, and otherwise the latent that the data determine best.
        information = [w.factors.log_det - np.log(w.noise).sum() for w in self._whitenings(x)]
        self.last = 0 if isinstance(model.link, LogSumExp) else int(np.argmax(information))
        if len(model.kernels) > 1:
            self.inner_path = _LONG_PATH

    def _set_sites(self, x: Array, sites: MovingSites) -> None:
        self.x, self.sites, self.y = x, sites, RowTerms(self.model, x).y[:, 0]
        ends = np.cumsum([whitening.size for whitening in self._whitenings(x)]).tolist()
        self.n_white, self.slots = ends[-1], list(map(slice, [0, *ends], ends))

    def _solvers(self, xs: Array, noise: Array) -> list[Any]:
        """Return solvers that are accurate for these values of `x`."""
        model, x, free = self.model, xs.mean(axis=0), self.model.table.free
        margin = free * (np.maximum(3 * xs.std(axis=0), 0.2) if len(xs) > 1 else _FIRST_MARGIN)
        room = min(_MAX_FEATURES, 2**26 // len(model.X), max(len(model.X), 100))
        typical, solvers = 1 / (1 / noise).mean(axis=1) + model.white_variances(x), []
        for k, kernel in enumerate(model.kernels):
            solver: Any = None
            has_states = time_column(unlabelled([kernel.terms])) is not None
            if self.choice.name == "low_rank" or (self.choice.name == "auto" and not has_states):
                solver = Expanded.of(kernel.terms, model.X, free, x - margin, x + margin, room)
            solvers.append(solver or self.choice.build([kernel.terms], model.X, x, typical[[k]]))
        return solvers

    def _whitenings(self, x: Array) -> list[Whitening]:
        parts = zip(self.solvers, self.sites.noise, self.model.white_variances(x), strict=True)
        return [Whitening(solver, x, noise, white) for solver, noise, white in parts]

    def _values(self, x: Array, rows: RowTerms) -> Array:
        """Return the sites' values at `x`, before the last latent's are adjusted for the others."""
        values = self.sites.values + np.dot(self.sites.drift, (x - self.x)[self.model.link_slots])
        values[self.last] += self.sites.gain * (rows.y[:, 0] - self.y)
        return values

    def density(self, hyper: Array, white: Array, maps: list[Whitening] | None = None) -> Density:
        model, x, last, (*_, anchor, gain) = self.model, self.expand(hyper), self.last, self.sites
        rows, means, maps = RowTerms(model, x), model.latent_means(x), maps or self._whitenings(x)
        values, F, drawn = self._values(x, rows), np.tile(anchor, (len(maps), 1)), {}
        for k in sorted(range(len(maps)), key=lambda k: k == last):
            if k == last:
                anchored, shares = rows.link(F)
            residual = values[k] - means[k] - (gain * anchored if k == last else 0.0)
            drawn[k] = maps[k].draw(residual, white[self.slots[k]])
            F[k] = drawn[k].latent + means[k]
        (fit, slopes), grad, by_values = rows.total(F), np.zeros(len(x)), np.empty(F.shape)
        for k in reversed(drawn):
            if k != last:
                slopes[k] -= gain * shares[k] * by_values[last]
            by_values[k], by_variance = drawn[k].adjoint(slopes[k], grad)
            model.kernels[k].pullback_noise(x, by_variance, grad)
        grad[model.means] += (slopes - by_values).sum(axis=1)
        for position, moved in zip(self.row_values, perturbed(x, self.row_values), strict=True):
            other = RowTerms(model, moved)
            change = self._values(moved, other) - values
            change[last] -= gain * (other.link(with_anchor(F, last, anchor))[0] - anchored)
            grad[position] += (other.total(F)[0] - fit + np.vdot(by_values, change)) / DIFFERENCE
        value = fit + sum(draw.correction for draw in drawn.values()) + model.prior(x, grad)
        return Density(value, grad[self.free], np.array([F, slopes]), fit)

    def move_latents(
        self, hyper: Array, white: Array, F: Array, path: Path, rng: np.random.Generator
    ) -> tuple[Transition, tuple[Array, Array, Any] | None]:
        """Run an inner trajectory, in which the latents' means and the link's scale move too.

        Those set how often events occur, and so depend strongly on the latents.
        """
        model, x, last, F = self.model, self.expand(hyper), self.last, F[0]
        rows, maps, (noise, *_, anchor, gain) = RowTerms(model, x), self._whitenings(x), self.sites
        centres, before = model.table.centre[model.means], self._residuals(x, F)
        roots = list(map(WithMean, maps, model.table.spread[model.means]))
        solves = tuple(root.inverse() for root in roots)
        alpha = np.array([solve(vector) for solve, vector in zip(solves, before, strict=True)])
        means = centres[:, None] + before - noise * alpha
        offsets, means[last] = F - means, centres[last]
        system = System(
            solves, rows.link, rows.likelihood, noise, self._values(x, rows), means,
            last, anchor, gain, scale_move := self._scale_move(x, solves, alpha),
        )  # fmt: skip
        fresh = [rng.standard_normal(whitening.size + 1) for whitening in maps]
        velocity = np.array([root.apply(u) for root, u in zip(roots, fresh, strict=True)])
        trajectory = partial(integrate, system, offsets, velocity, rng.standard_normal())
        transition, end = propose(trajectory, path, rng)
        if end is None:
            return transition, None
        (offsets, kicks, tau), angle, whites = end, transition.angle, []
        x[model.link_slots] += tau
        after = self._residuals(x, means + offsets + tau * scale_move.response)
        for k, (root, mean) in enumerate(zip(roots, model.means, strict=True)):
            u = (x[mean] - centres[k]) / root.deviation - root.column @ before[k]
            u = np.cos(angle) * np.append(white[self.slots[k]], u) + np.sin(angle) * fresh[k]
            u += root.transposed(kicks[k])
            x[mean] = centres[k] + root.deviation * (u[-1] + root.column @ after[k])
            whites.append(u[:-1])
        return transition, (x[self.free], np.concatenate(whites), maps)

    def _residuals(self, x: Array, F: Array) -> Array:
        """Return the sites' values less the prior means of the latents' means."""
        rows, (*_, anchor, gain) = RowTerms(self.model, x), self.sites
        out = self._values(x, rows) - self.model.table.centre[self.model.means, None]
        out[self.last] -= gain * rows.link(with_anchor(F, self.last, anchor))[0]
        return out

    def _scale_move(self, x: Array, solves: tuple, alpha: Array) -> ScaleMove:
        drift, table, slot = self.sites.drift.sum(axis=2), self.model.table, self.model.link_slots
        if not self.speed:
            return ScaleMove(0.0, drift, drift, 0.0, 0.0)
        solved = np.array([solve(vector) for solve, vector in zip(solves, drift, strict=True)])
        precision = table.spread[slot[0]] ** -2
        slope = precision * (table.centre[slot[0]] - x[slot[0]]) - np.vdot(drift, alpha)
        response = drift - self.sites.noise * solved
        return ScaleMove(self.speed, drift, response, slope, precision + np.vdot(drift, solved))

    def guessed_root(self) -> Array:
        return np.diag(self.model.table.step[self.free])

    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        theta = self.expand(hyper)[self.model.link_slots]
        return self.model.link._standardised(latents[0][:, self.rows], theta)

    def adapted(self, hypers: Array, latents: Array) -> "LatentTarget":
        """Return a target whose sites and solvers are fitted to these warm-up draws.

        If the new sites overshoot, they are damped as in Levenberg and Marquardt's method.
        """
        xs, target = self.expand(hypers), copy.copy(self)
        x, usual = xs.mean(axis=0), RowTerms(self.model, xs[-1]).total(latents[-1, 0])[0]
        if type(self.model.link) is LogSumExp and self.model.table.free[self.model.link_slots[0]]:
            target.speed = _SPEED * float(xs[:, self.model.link_slots].std())
        target.solvers = self._solvers(xs, self.sites.noise)
        for damping in (0.0, 0.1, 1.0, 10.0, 1e3):
            solver = target.solvers[self.last]
            target._set_sites(x, fit_sites(self.model, xs, latents, self.last, solver, damping))
            if safely(target._central_fit) > usual - self.slack:
                break
        return target

    def _central_fit(self) -> float:
        """Return the log likelihood where the white noise is zero."""
        return self.density(self.x[self.free], np.zeros(self.n_white)).fit
