"""Parallel expectation propagation (Minka 2001), with one scalar site for each row and latent.

A sweep takes each row's cavity from the solver, multiplies it by the row's likelihood, and sets
the site so that cavity times site has the moments of that tilted distribution:

    site precision = 1 / tilted variance - 1 / cavity variance

The sites factorise over the latents, so each latent is solved by itself. At a fixed point, the
gradient of the evidence is that with the sites and cavities held, and each sweep's solves give it
as well. So the hyperparameters move with every sweep, by Rprop. That needs only the signs of the
gradient, which stay right while the sites lag behind.
"""

from typing import NamedTuple

import numpy as np

from skgprn._inference.isolated import tilt
from skgprn._inference.optimise import Limits
from skgprn._inference.rprop import rprop_step
from skgprn._linalg import BREAKDOWNS
from skgprn._model.latent import NOISE_FLOOR, LatentModel, RowSites, Tilted
from skgprn._runtime import Array
from skgprn._solvers import Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._terms import diagonal

_WEAKEST = 1e-3  # a site's least precision, as a share of its cavity's: solvers need it positive
_SETTLED = 0.01  # the root mean square of a sweep's change in the marginals, in their deviations
_LEAST_GAIN = 0.03  # nats per 1,000 rows; a step that gains less is lost in the sites' own drift
_COOLING = 25  # sweeps before steps shrink: enough for a hyperparameter to cross its whole prior
# Sweeps after which the sites keep their precisions and only match the means. Where either of two
# rows could be an outlier, matching the variances too goes round in a cycle at any damping.
_CYCLING = 100
_LEAST_DAMPING = 0.05  # the least share of its update that a site takes in one sweep
_MOST_DAMPING = 0.8, 0.6  # the largest share: for one latent, and for several that move at once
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


def sweep(
    model: LatentModel, solvers: list[Solver], x: Array, sites: RowSites, learn: bool = True
) -> Sweep:
    """Evaluate EP's log evidence and its gradient, for these sites."""
    grad, evidence = np.zeros(len(x)), 0.0
    mean, variance = np.empty((2, *sites.values.shape))
    for k, (solver, kernel) in enumerate(zip(solvers, model.kernels, strict=True)):
        latent_sites = model.sites_of(k, x, sites.values[:, k], sites.noise[:, k])
        solved = solver.evidence(x, latent_sites, grad)
        assert solved.precision is not None and solved.noise_gradient is not None
        alpha, precision = solved.alpha[:, 0], solved.precision[:, 0, 0]
        residual, total = solver.left_out(x, latent_sites, solved)
        mean[:, k] = sites.values[:, k] - residual
        variance[:, k] = np.maximum(total - sites.noise[:, k], 1e-9 * sites.noise[:, k])
        grad[model.means[k]] += alpha.sum()
        if kernel is not model.noise:
            kernel.pullback_noise(x, solved.noise_gradient.sum(), grad)
        # EP's evidence replaces each site's normaliser under its cavity by the tilted one.
        normalisers = 0.5 * (np.log(precision / 2 / np.pi) - alpha**2 / precision)
        evidence += solved.value - normalisers.sum()
    positions = model.row_positions[model.table.free[model.row_positions] & learn]
    perturbed = [x + _DIFFERENCE * (np.arange(len(x)) == position) for position in positions]
    tilted = tilt(model, x, mean, variance, perturbed)
    rows = tilted.log_z[0]
    grad[positions] += (tilted.log_z[1:] - rows) / _DIFFERENCE
    score = evidence + rows + model.prior(x, grad)
    return Sweep(evidence + rows, score, grad, mean, variance, tilted)


def matched(
    mean: Array, variance: Array, tilted: Tilted, precision: Array | None = None
) -> tuple[Array, Array]:
    """Return the sites' precisions and precision-weighted values that match the tilted moments.

    If `precision` is given, or has to be raised to stay positive, only the mean matches.
    """
    if precision is None:
        narrowest = np.maximum(tilted.variance, 1e-12 * variance)
        precision = np.maximum(1 / narrowest - 1 / variance, _WEAKEST / variance)
    return precision, precision * tilted.mean + (tilted.mean - mean) / variance


class ExpectationPropagation:
    """A resumable run of EP, from the hyperparameters `x` and these sites, or from flat sites.

    `pace` multiplies the first step size of all the hyperparameters, or of each; 0 fixes them.
    """

    last: Sweep

    def __init__(
        self,
        model: LatentModel,
        x: Array,
        choice: SolverChoice,
        sites: RowSites | None = None,
        pace: Array | float = 1.0,
    ) -> None:
        self.model, self.x, self.choice = model, x.copy(), choice.for_learning()
        steps = _FIRST_STEP * pace * model.table.step[: len(x)]
        self.free = model.free[steps[model.free] > 0]
        self.steps, self._signs = steps[self.free], np.zeros(len(self.free))
        self._warm_up = 4 if sites is None else 1  # sweeps before the gradient means anything
        self.sites = self._from_prior() if sites is None else sites
        self._most_damping = _MOST_DAMPING[len(model.kernels) > 1]
        self._damping = np.full(self.sites.values.shape, 0.7 * self._most_damping)
        self._change = np.zeros(self._damping.shape)
        self.n_sweeps, self.converged = 0, False
        self._build()

    def _from_prior(self) -> RowSites:
        """Return the first sites. Under flat sites each cavity is the prior: no solve is needed."""
        model, x = self.model, self.x
        variance = np.column_stack([diagonal(k.terms, x, model.X)[0] for k in model.kernels])
        variance += model.white_variances(x) + 1e-12
        mean = np.tile(model.latent_means(x), (len(variance), 1))
        precision, linear = matched(mean, variance, tilt(model, x, mean, variance))
        return RowSites(linear / precision, 2 / precision)

    def _build(self) -> None:
        self.solvers, self._built = self.solvers_for(self.choice), (self.x.copy(), self.n_sweeps)

    def solvers_for(self, choice: SolverChoice) -> list[Solver]:
        model = self.model
        noise = 1 / (1 / (self.sites.noise + model.white_variances(self.x))).mean(axis=0)
        return [
            choice.build([kernel.terms], model.X, self.x, noise[[k]])
            for k, kernel in enumerate(model.kernels)
        ]

    def run(self, limits: Limits, until: float = np.inf) -> "ExpectationPropagation":
        """Sweep until the sites have settled and a step gains little, or up to sweep `until`."""
        tol = max(limits.tol, _LEAST_GAIN) * max(1.0, len(self.model.X) / 1000)
        first = self.n_sweeps
        while not self.converged and self.n_sweeps < min(limits.max_iter, until):
            if self.n_sweeps:
                self._update_sites()
                if self.n_sweeps > self._warm_up:
                    self._update_hyperparameters()
                self._refresh_solvers()
            try:
                self.last = sweep(self.model, self.solvers, self.x, self.sites, any(self.steps))
            except BREAKDOWNS as error:
                raise np.linalg.LinAlgError(_BROKEN) from error
            self.n_sweeps += 1
            limits.report()
            change, gain = self._propose_sites(), np.abs(self.last.grad[self.free]) @ self.steps
            self.converged = bool(change < _SETTLED and gain < tol)
        limits.counts.append(self.n_sweeps - first)
        return self

    def _propose_sites(self) -> float:
        """Compute the undamped sites from the last sweep, and adapt their damping.

        Return the root mean square change that they would make to the marginals.
        """
        last, (values, noise) = self.last, self.sites
        moments = last.cavity_mean, last.cavity_variance, last.tilted
        wanted = 1 / noise if self.n_sweeps >= _CYCLING else matched(*moments)[0]
        # On noise-free data, sharper sites would be lost in the rounding of the covariances.
        least = [sum(term.variance(self.x) for term in k.terms) for k in self.model.kernels]
        self._proposed = matched(*moments, wanted / np.maximum(wanted * least * NOISE_FLOOR, 1))
        precision = 1 / last.cavity_variance + 1 / noise
        mean = last.cavity_mean + (values - last.cavity_mean) / (noise * precision)
        change = (last.tilted.mean - mean) * np.sqrt(precision)
        # A site that swings back and forth takes shorter steps.
        swings = change * self._change < 0
        self._damping *= np.where(swings, 0.7, 1.1)
        self._damping.clip(_LEAST_DAMPING * self._cooling(), self._most_damping, out=self._damping)
        self._change = change
        widening = np.log((self._proposed[0] + 1 / last.cavity_variance) / precision)
        return float(np.sqrt(np.mean(change**2 + widening**2 / 4)))

    def _cooling(self) -> float:
        """Return a factor that falls to zero with the sweeps, which ends any cycle of updates."""
        return min(1.0, (_COOLING / self.n_sweeps) ** 2)

    def _update_sites(self) -> None:
        (values, noise), (precision, linear), share = self.sites, self._proposed, self._damping
        precision = share * precision + (1 - share) / noise
        linear = share * linear + (1 - share) * values / noise
        self.sites = RowSites(linear / precision, 1 / precision)

    def _update_hyperparameters(self) -> None:
        grad = self.last.grad[self.free]
        longest = self.model.table.step[self.free] * self._cooling()
        self.steps, self._signs = rprop_step(grad, self.steps, self._signs, longest)
        self.x[self.free] += self._signs * self.steps

    def _refresh_solvers(self) -> None:
        x, when = self._built
        stale = np.abs(self.x - x).max() > _STALE and self.n_sweeps >= when + _REBUILD_EVERY
        approximate = any(solver.name != "dense" for solver in self.solvers)
        if approximate and (stale or self.n_sweeps == self._warm_up):
            self._build()
