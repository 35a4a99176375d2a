"""The posterior of a latent model, over its hyperparameters and the white noise behind its latents.

`whitening` maps that noise to the latents through Gaussian sites, which only precondition. The
first sites are EP's, and the warm-up replaces them. Each latent has a solver of its own.
"""

import copy
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._inference.mcmc.diagnostics import monitored_rows
from skgprn._inference.mcmc.expansions import expand_terms
from skgprn._inference.mcmc.hmc import Density, Path, State, Target, Transition, propose
from skgprn._inference.mcmc.rows import DIFFERENCE, RowTerms
from skgprn._inference.mcmc.sites import MovingSites, fit_sites
from skgprn._inference.mcmc.trajectory import ScaleMove, System, integrate
from skgprn._inference.mcmc.whitening import Whitening, WithMean
from skgprn._inference.optimise import safely
from skgprn._model.latent import LatentModel, RowSites
from skgprn._parameters import nudged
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

    sites: MovingSites
    speed = 0.0  # of the log-sum-exp's log scale, in inner trajectories

    def __init__(self, model: LatentModel, choice: SolverChoice, x: Array, sites: RowSites) -> None:
        super().__init__(model, x, sites.values.size)
        self.choice, self.rows = choice, monitored_rows(len(model.X))
        self.differenced = model.free_row_positions
        values, noise = (np.ascontiguousarray(part.T) for part in sites)
        self.solvers = self._solvers(x[None], noise)
        self._set_sites(MovingSites(noise, values, 0 * noise, 0, *np.zeros((2, len(model.X)))))
        # The latent that is drawn last compensates for the others. That is the background of a
        # log-sum-exp model, and otherwise the latent that the data determine best.
        if not isinstance(model.link, LogSumExp):
            information = [w.factors.log_det - np.log(w.noise).sum() for w in self._whitenings(x)]
            self.sites = self.sites._replace(last=int(np.argmax(information)))
        if len(model.kernels) > 1:
            self.inner_path = _LONG_PATH

    def _set_sites(self, sites: MovingSites) -> None:
        """Take these sites, and find which slice of the white noise belongs to each latent."""
        self.sites = sites
        ends = np.cumsum([whitening.size for whitening in self._whitenings(self.x)]).tolist()
        self.n_white, self.slices = ends[-1], list(map(slice, [0, *ends], ends))

    def _solvers(self, xs: Array, noise: Array) -> list[Any]:
        """Return a solver or an expansion for each latent, accurate around these values of `x`."""
        model, x, free = self.model, xs.mean(axis=0), self.model.table.free
        margin = free * (np.maximum(3 * xs.std(axis=0), 0.2) if len(xs) > 1 else _FIRST_MARGIN)
        room = min(_MAX_FEATURES, 2**26 // len(model.X), max(len(model.X), 100))
        typical, solvers = 1 / (1 / noise).mean(axis=1) + model.white_variances(x), []
        for k, kernel in enumerate(model.kernels):
            solver: Any = None
            has_states = time_column(unlabelled([kernel.terms])) is not None
            if self.choice.name == "low_rank" or (self.choice.name == "auto" and not has_states):
                solver = expand_terms(kernel.terms, model.X, x - margin, x + margin, room)
            solvers.append(solver or self.choice.build([kernel.terms], model.X, x, typical[[k]]))
        return solvers

    def _whitenings(self, x: Array) -> list[Whitening]:
        parts = zip(self.solvers, self.sites.noise, self.model.white_variances(x), strict=True)
        return [Whitening(solver, x, noise, white) for solver, noise, white in parts]

    def density(self, hyper: Array, white: Array, factors: Any = None) -> Density:
        model, x, sites, last = self.model, self.expand(hyper), self.sites, self.sites.last
        rows, means = RowTerms(model, x), model.latent_means(x)
        maps = factors or self._whitenings(x)
        # Draw the other latents, and then the last one from sites that depend on them.
        values, F, drawn = sites.values_at(rows), np.tile(sites.anchor, (len(maps), 1)), {}
        for k in sorted(range(len(maps)), key=lambda k: k == last):
            if k == last:
                anchored, by_latents, _ = rows.link(F, 0.0)
                values[k] -= sites.gain * anchored
            drawn[k] = maps[k].draw(values[k] - means[k], white[self.slices[k]])
            F[k] = drawn[k].latent + means[k]
        log_likelihood, slopes = rows.total(F)

        # Pass the slopes back through the draws, in the opposite order.
        grad, by_values = np.zeros(len(x)), np.empty(F.shape)
        for k in reversed(drawn):
            if k != last:
                slopes[k] -= sites.gain * by_latents[k] * by_values[last]
            by_values[k], by_variance = drawn[k].adjoint(slopes[k], grad)
            model.kernels[k].pullback_noise(x, by_variance, grad)
        grad[model.means] += (slopes - by_values).sum(axis=1)
        for position in self.differenced:  # the hyperparameters of the link and the likelihood
            moved = RowTerms(model, nudged(x, position, DIFFERENCE))
            change = np.vdot(by_values, sites.values_given(moved, F) - values)
            grad[position] += (moved.total(F)[0] - log_likelihood + change) / DIFFERENCE
        value = log_likelihood + sum(draw.correction for draw in drawn.values())
        value += self.prior(x, grad)
        return Density(value, grad[self.free], x, np.array([F, slopes]), log_likelihood)

    def move_latents(self, state: State, path: Path, rng: Generator) -> Transition:
        """Run an inner trajectory, in which the latents' means and the link's scale move too.

        Those set how often events occur, and so depend strongly on the latents.
        """
        model, sites, table = self.model, self.sites, self.model.table
        x, F, white = state.density.x.copy(), state.density.latents[0], state.white.copy()
        rows, maps, centres = RowTerms(model, x), self._whitenings(x), table.centre[model.means]
        roots = list(map(WithMean, maps, table.spread[model.means]))
        solves = tuple(root.inverse() for root in roots)

        # Split the latents into their posterior means under the sites, and offsets from those.
        # `before` and `after` are the sites' residuals at the two ends of the trajectory.
        values = sites.values_given(rows, F)
        before = values - centres[:, None]
        alpha = _solve_each(solves, before)
        means = values - sites.noise * alpha
        offsets = F - means
        means[sites.last] = centres[sites.last]  # the trajectory conditions this one at each step

        scale_move = self._scale_move(x, solves, alpha)
        current = sites._replace(values=sites.values_at(rows))
        system = System(solves, rows.link, rows.likelihood, current, means, scale_move)
        momenta = [rng.standard_normal(whitening.size + 1) for whitening in maps]
        velocity = np.array([root.apply(u) for root, u in zip(roots, momenta, strict=True)])
        trajectory = partial(integrate, system, offsets, velocity, rng.standard_normal())
        transition = propose(trajectory, path, rng)
        if transition.end is None:
            return transition

        # Find the white noise and the means that give the trajectory's last latents.
        offsets, kicks, tau, angle = transition.end
        x[model.link_slots] += tau
        F = means + offsets + tau * scale_move.response
        after = sites.values_given(RowTerms(model, x), F) - centres[:, None]
        for k, (root, mean) in enumerate(zip(roots, model.means, strict=True)):
            of_mean = (x[mean] - centres[k]) / root.deviation - root.column @ before[k]
            u = np.cos(angle) * np.append(white[self.slices[k]], of_mean)
            u += np.sin(angle) * momenta[k] + root.transposed(kicks[k])
            white[self.slices[k]] = u[:-1]
            x[mean] = centres[k] + root.deviation * (u[-1] + root.column @ after[k])
        return transition._replace(end=(x[self.free], white, maps))

    def _scale_move(self, x: Array, solves: tuple, alpha: Array) -> ScaleMove:
        """Return how the sites' Gaussian posterior depends on the link's log scale."""
        drift, table, slots = self.sites.drift, self.model.table, self.model.link_slots
        if not self.speed:
            return ScaleMove(0.0, drift, 0.0, 0.0)
        solved, precision = _solve_each(solves, drift), table.spread[slots[0]] ** -2
        slope = precision * (table.centre[slots[0]] - x[slots[0]]) - np.vdot(drift, alpha)
        response = drift - self.sites.noise * solved
        return ScaleMove(self.speed, response, slope, precision + np.vdot(drift, solved))

    def fitted(self, density: Density, rng: Generator) -> Array:
        theta = density.x[self.model.link_slots]
        return self.model.link._standardised(density.latents[0][:, self.rows], theta)

    def adapted(self, xs: Array, latents: Array) -> "LatentTarget":
        """Return a target whose sites and solvers are fitted to these warm-up draws.

        If the new sites overshoot, they are damped as in Levenberg and Marquardt's method.
        """
        model, last, target = self.model, self.sites.last, copy.copy(self)
        target.x, target.solvers = xs.mean(axis=0), self._solvers(xs, self.sites.noise)
        if model.table.free[model.link_slots].any():
            target.speed = _SPEED * float(xs[:, model.link_slots].std())
        least = RowTerms(model, xs[-1]).total(latents[-1, 0])[0] - self.slack
        for damping in (0.0, 0.1, 1.0, 10.0, 1e3):
            target._set_sites(fit_sites(model, xs, latents, last, target.solvers[last], damping))
            if safely(target._central_log_likelihood) > least:
                break
        return target

    def _central_log_likelihood(self) -> float:
        """Return the log likelihood at `x`, where the white noise is zero."""
        return self.density(self.x[self.free], np.zeros(self.n_white)).log_likelihood


def _solve_each(solves: tuple, vectors: Array) -> Array:
    """Apply each latent's C⁻¹ to its row of `vectors` (K, n)."""
    return np.array([solve(vector) for solve, vector in zip(solves, vectors, strict=True)])
