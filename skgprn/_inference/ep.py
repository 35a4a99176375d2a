"""Parallel expectation propagation (Minka 2001), with one scalar site for each row and latent.

A sweep takes each row's cavity from the solver, multiplies it by the row's likelihood, and sets
the site so that cavity times site has the moments of that tilted distribution:

    site precision = 1 / tilted variance - 1 / cavity variance

The sites factorise over the latents, so each latent is solved by itself. At a fixed point, the
gradient of the evidence is that with the sites and cavities held, and each sweep's solves give it
as well. So the hyperparameters move with every sweep, by Rprop. That needs only the signs of the
gradient, which stay right while the sites lag behind.
"""

from typing import NamedTuple, Self

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.isolated import tilted_with_isolated
from skgprn._inference.optimise import Limits
from skgprn._inference.rprop import Rprop
from skgprn._inference.site_update import SETTLED, SiteUpdate, cavity_of, matching_mean
from skgprn._linalg import BREAKDOWNS
from skgprn._model.latent import NOISE_FLOOR, LatentModel, RowSites, Tilted
from skgprn._parameters import nudged
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._terms import diagonal

_WEAKEST = 1e-3  # a site's least precision, as a share of its cavity's: solvers need it positive
_LEAST_GAIN = 0.03  # nats per 1,000 rows; a step that gains less is lost in the sites' own drift
_COOLING = 25  # sweeps before steps shrink: enough for a hyperparameter to cross its whole prior
# Sweeps after which the sites keep their precisions and only match the means. Where either of two
# rows could be an outlier, matching the variances too goes round in a cycle at any damping.
_CYCLING = 100
_SHORTEST = 0.05  # the least share of its update that a site takes in one sweep
_LONGEST = 0.8, 0.6  # the largest share: for one latent, and for several that move at once
_FIRST_STEP = 0.3  # of a hyperparameter, as a share of its guessed posterior deviation
_REBUILD_EVERY = 10  # the fewest sweeps between builds of a solver, as a build costs several
_DIFFERENCE = 1e-3  # the finite difference in the likelihood's parameters; above quadrature error
_STALE = 0.3  # the change in a log hyperparameter after which an approximate solver is rebuilt
_BROKEN = (
    "Expectation propagation broke down. A link of your own must be finite and continuous for all "
    "real numbers: take exp of a latent that has to be positive. Otherwise, rows without noise may "
    "be too close for the kernel: add a White term."
)


class Sweep(NamedTuple):
    """The result of one sweep. `score` is the log evidence plus log prior, `grad` its gradient."""

    evidence: float
    score: float
    grad: Array
    cavity_mean: Array
    cavity_variance: Array
    tilted: Tilted


def matching_moments(cavity: RowSites, tilted: Tilted) -> RowSites:
    """Return the sites that give the tilted means and, as far as they can, the tilted variances."""
    narrowest = np.maximum(tilted.variance, 1e-12 * cavity.noise)
    precision = np.maximum(1 / narrowest - 1 / cavity.noise, _WEAKEST / cavity.noise)
    return matching_mean(cavity, tilted.shift / cavity.noise, 1 / precision)


class ExpectationPropagation:
    """A resumable run of EP, from the hyperparameters `x` and these sites, or from flat sites.

    `step_size` multiplies the first step of all the hyperparameters, or of each; 0 fixes them.
    """

    last: Sweep

    def __init__(
        self,
        model: LatentModel,
        x: Array,
        choice: SolverChoice,
        sites: RowSites | None = None,
        step_size: Array | float = 1.0,
    ) -> None:
        self.model, self.x, self.choice = model, x.copy(), choice.for_learning()
        steps = _FIRST_STEP * step_size * model.table.step[: len(x)]
        self.free = model.free[steps[model.free] > 0]
        self._rprop, self._prior = Rprop(steps[self.free]), model.prior
        self._warm_up = 4 if sites is None else 1  # sweeps before the gradient means anything
        self.sites = self._first_sites() if sites is None else sites
        longest = _LONGEST[len(model.kernels) > 1]
        self._update = SiteUpdate(0.7 * longest, longest)
        self.n_sweeps, self.converged = 0, False
        self._build()

    def _first_sites(self) -> RowSites:
        """Take half a step from flat sites, under which each cavity is the prior."""
        model, x = self.model, self.x
        variance = np.column_stack([diagonal(k.terms, x, model.X)[0] for k in model.kernels])
        variance += model.white_variances(x) + 1e-12
        prior = RowSites(np.tile(model.latent_means(x), (len(variance), 1)), variance)
        values, noise = matching_moments(prior, tilted_with_isolated(model, x, *prior))
        return RowSites(values, 2 * noise)

    def solvers_for(self, choice: SolverChoice) -> list[Solver]:
        """Return a solver for each latent that suits the current sites and hyperparameters."""
        model = self.model
        noise = 1 / (1 / (self.sites.noise + model.white_variances(self.x))).mean(axis=0)
        return [
            choice.build([kernel.terms], model.X, self.x, noise[[k]])
            for k, kernel in enumerate(model.kernels)
        ]

    def _build(self) -> None:
        self.solvers = self.solvers_for(self.choice)
        self._built_x, self._built_at = self.x.copy(), self.n_sweeps

    def sweep(self, x: Array, learn: bool = True) -> Sweep:
        """Evaluate EP's log evidence and its gradient at `x`, under the current sites.

        Without `learn`, the gradient lacks the parameters of the link and the likelihood.
        """
        model, sites, grad, evidence = self.model, self.sites, np.zeros(len(x)), 0.0
        residual, total = np.empty((2, *sites.values.shape))
        for k, (solver, kernel) in enumerate(zip(self.solvers, model.kernels, strict=True)):
            latent_sites = model.sites_of(k, x, sites.values[:, k], sites.noise[:, k])
            solved = solver.evidence(x, latent_sites, grad)
            assert solved.precision is not None and solved.noise_gradient is not None
            alpha, precision = solved.alpha[:, 0], solved.precision[:, 0, 0]
            residual[:, k], total[:, k] = solver.left_out(x, latent_sites, solved)
            grad[model.means[k]] += alpha.sum()
            if kernel is not model.noise:
                kernel.pullback_noise(x, solved.noise_gradient.sum(), grad)
            # EP's evidence replaces each site's normaliser under its cavity by the tilted one.
            normalisers = 0.5 * (np.log(precision / 2 / np.pi) - alpha**2 / precision)
            evidence += solved.value - normalisers.sum()
        cavity = cavity_of(sites, residual, total)
        positions = model.free_row_positions if learn else np.empty(0, int)
        others = [nudged(x, position, _DIFFERENCE) for position in positions]
        tilted = tilted_with_isolated(model, x, *cavity, others)
        log_z = tilted.rows.sum(axis=1)
        grad[positions] += (log_z[1:] - log_z[0]) / _DIFFERENCE
        evidence += log_z[0]
        return Sweep(evidence, evidence + self._prior(x, grad), grad, *cavity, tilted)

    def run(self, limits: Limits, until: float = np.inf) -> Self:
        """Sweep until the sites have settled and a step gains little, or up to sweep `until`."""
        tol = max(limits.tol, _LEAST_GAIN) * max(1.0, len(self.model.X) / 1000)
        first = self.n_sweeps
        while not self.converged and self.n_sweeps < min(limits.max_iter, until):
            if self.n_sweeps:
                self._advance()
            try:
                self.last = self.sweep(self.x, learn=len(self.free) > 0)
            except BREAKDOWNS as error:
                raise np.linalg.LinAlgError(_BROKEN) from error
            self.n_sweeps += 1
            limits.report()
            self._next_sites: RowSites = self._updated_sites()
            gain = np.abs(self.last.grad[self.free]) @ self._rprop.sizes
            self.converged = bool(self._update.change < SETTLED and gain < tol)
        limits.counts.append(self.n_sweeps - first)
        return self

    def _cooling(self) -> float:
        """Return a factor that falls to zero with the sweeps, which ends any cycle of updates."""
        return min(1.0, (_COOLING / self.n_sweeps) ** 2)

    def _updated_sites(self) -> RowSites:
        """Return the sites after a damped step towards the last sweep's tilted moments."""
        cavity, tilted = (
            RowSites(self.last.cavity_mean, self.last.cavity_variance),
            self.last.tilted,
        )
        wanted = self.sites if self.n_sweeps >= _CYCLING else matching_moments(cavity, tilted)
        # On noise-free data, sharper sites would be lost in the rounding of the covariances.
        signal = [sum(term.variance(self.x) for term in k.terms) for k in self.model.kernels]
        precision = 1 / np.maximum(wanted.noise, NOISE_FLOOR * np.array(signal))
        slope = tilted.shift / cavity.noise
        return self._update(cavity, self.sites, slope, precision, _SHORTEST * self._cooling())

    def _advance(self) -> None:
        """Take the next sites and a step of Rprop, and rebuild solvers that have gone stale."""
        self.sites = self._next_sites
        if self.n_sweeps > self._warm_up:
            longest = self.model.table.step[self.free] * self._cooling()
            self.x[self.free] += self._rprop.step(self.last.grad[self.free], longest)
        moved = np.abs(self.x - self._built_x).max() > _STALE
        stale = moved and self.n_sweeps >= self._built_at + _REBUILD_EVERY
        approximate = any(solver.name != "dense" for solver in self.solvers)
        if approximate and (stale or self.n_sweeps == self._warm_up):
            self._build()
