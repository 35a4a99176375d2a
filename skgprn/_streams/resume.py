"""Carry a fitted model over to other rows, keeping its structure.

`appended` adds rows and holds the hyperparameters. `updated` does the same in a time that does not
depend on the earlier rows, which it sees only through their posterior. `relearned` replaces the
rows, and optimises the hyperparameters again, starting from the old ones.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.ep import ExpectationPropagation, matching_moments
from skgprn._inference.optimise import Limits
from skgprn._inference.sites import fit_with_sites, settle
from skgprn._inputs.data import Data, stacked
from skgprn._model.latent import RowSites
from skgprn._model.process import HeldSites, ProcessModel
from skgprn._predictive.base import Conditioned
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.rivals import Rivals, averaged
from skgprn._search.effort import ENOUGH_ROWS
from skgprn._search.fit import Fitted
from skgprn._search.spec import Options
from skgprn._search.subsets import subset
from skgprn._solvers import Latents, Solver
from skgprn._solvers.selection import SolverChoice
from skgprn._solvers.update import UpdateSolver
from skgprn._streams.network import resume_network

_MAX_SWEEPS = 200  # of EP with the hyperparameters held, which ends far sooner
_RIVALS_TOL = 0.2  # nats, as in the search that found them


def appended(predictor: Any, data: Data, choice: SolverChoice) -> Any:
    """Return the predictor on its own rows and these, with its hyperparameters held."""
    return _Task(choice, keeps_rows=True).resume(predictor, data).predictor


def updated(predictor: Any, data: Data) -> Any:
    """Return a predictor on these rows alone, whose prior is the old posterior."""
    choice = _UpdateChoice(parts=predictor.processes(noise=True))
    return _Task(choice).resume(predictor, data).predictor


def relearned(predictor: Any, data: Data, options: Options, network: bool) -> Fitted:
    """Return the fit on these rows alone, optimised from the old hyperparameters."""
    with options.limits(network) as limits:
        fitted = _Task(options.choice, limits=limits).resume(predictor, data)
    return fitted._replace(n_iter=sum(limits.counts))


@dataclass(frozen=True)
class _UpdateChoice(SolverChoice):
    """A choice of solver whose prior is an earlier posterior.

    That posterior belongs to the one of `parts` with the same latents and hyperparameters.
    """

    name: str = "dense"  # under "auto", a square network would pick a solver without that prior
    parts: list[Conditioned] = field(default_factory=list)
    built: dict[int, Solver] = field(default_factory=dict)

    def build(self, latents: Latents, X: Array, x: Array, noise: Array) -> Solver:
        part = next(
            part
            for part in self.parts
            if [*map(id, part.solver.latents)] == [*map(id, latents)]
            and any(np.array_equal(x, state) for state in part.states)
        )

        def earlier(x: Array) -> Any:
            return part.posterior(int((part.states == x).all(axis=1).argmax()))

        return self.built.setdefault(id(part), UpdateSolver(latents, X, earlier))


@dataclass(frozen=True)
class _Task:
    """How to carry a model over: `keeps_rows` appends the new rows, else they replace the old."""

    choice: SolverChoice
    keeps_rows: bool = False
    limits: Limits | None = None  # None holds the hyperparameters

    def resume(self, predictor: Any, data: Data) -> Fitted:
        """Carry any kind of predictor over to the rows of `data` that have a value."""
        data = data.on_rows(np.flatnonzero(~np.isnan(data.y).all(axis=1)))
        if len(data.X) and isinstance(predictor, Rivals):
            # A rival whose warp rules out one of the values has no weight left.
            kept = [i for i, member in enumerate(predictor.members) if _admits(member, data.y)]
            task = replace(self, limits=self.limits and self.limits.loosened(_RIVALS_TOL))
            each = [task.resume(predictor.members[i], data) for i in kept]
            rivals = averaged([fitted.predictor for fitted in each], predictor.weights[kept])
            return each[0]._replace(predictor=rivals)
        if len(data.X) and isinstance(predictor, LatentPredictor):
            return self._latent(predictor, data)
        if len(data.X) and isinstance(predictor, NetworkPredictor):
            return resume_network(self, predictor, data)
        return Fitted(predictor)

    def joined(self, old: Array, new: Array) -> Array:
        """Return an array over the rows that the new model has."""
        return np.concatenate([old, new]) if self.keeps_rows else new

    def model_on(self, model: Any, data: Data) -> Any:
        """Return the model on the new rows, after its own if the task keeps them.

        If the hyperparameters are held, so is the standardisation of a learned warp.
        """
        outputs = model.outputs
        if self.keeps_rows:
            old = Data(data.schema, model.X, outputs.y, outputs.y_err, [], None, outputs.censored)
            data = stacked([old, data])
        outputs = outputs.with_values(data.y, data.y_err, data.censored)
        if not self.limits and outputs.anchor is None:
            outputs.anchor = model.outputs.y
        return model.changed(X=data.X, outputs=outputs)

    def _latent(self, old: LatentPredictor, data: Data) -> Fitted:
        """Carry one output's predictor over. All its states move as far as its optimum does."""
        model, evidence, converged, sites = self.model_on(old.model, data), 0.0, True, None
        x = first = old.x if self.limits else old.states[0]  # an update needs a state's posterior
        if isinstance(model, ProcessModel):
            model = self._with_new_sites(old, model, data)
            if self.limits:
                size = len(model.X) if old.components[0].solver.is_cheap else ENOUGH_ROWS
                part = model.on_rows(subset(model.X, data.y, size))
                fit = fit_with_sites(part, x, self.choice, self.limits)
                x, converged = fit.x, fit.converged
            solvers = [model.solver(x, self.choice)]
            model = settle(model, x, solvers[0])
            evidence = model.objective(x, solvers[0]) if self.limits else 0.0
        else:
            step = min(0.3, 3 / np.sqrt(len(model.X))) if self.limits else 0.0
            run = ExpectationPropagation(model, x, self.choice, self._first_sites(old, data), step)
            run.run(self.limits or Limits(_MAX_SWEEPS, 0.0))
            x, evidence, converged, sites = run.x, run.last.evidence, run.converged, run.sites
            solvers = run.solvers_for(self.choice)
        states = old.states + (x - first)
        predictor = LatentPredictor.of(model, solvers, states, old.weights, sites)
        return Fitted(predictor, evidence, converged)

    def _new_sites(self, old: LatentPredictor, data: Data) -> tuple[Any, RowSites, RowSites]:
        """Return the model of the new rows, their sites, and the old predictions as cavities."""
        model = replace(self, keeps_rows=False).model_on(old.model, data)
        cavities = RowSites(*(part[0] for part in old.all_marginals(data.X, noise=True)))
        return model, matching_moments(cavities, model.tilted(old.states[0], *cavities)), cavities

    def _first_sites(self, old: LatentPredictor, data: Data) -> RowSites:
        """Return the sites from which EP starts, for a model of several latents."""
        values, noise = np.array([part.held for part in old.components])[:, :, 0].transpose(1, 2, 0)
        return RowSites(*map(self.joined, (values, noise), self._new_sites(old, data)[1]))

    def _with_new_sites(
        self, old: LatentPredictor, model: ProcessModel, data: Data
    ) -> ProcessModel:
        """Return a model of one latent with sites for the new rows, unless it needs none."""
        if model.held is None:
            return model
        new, *gaussians = self._new_sites(old, data)
        sites, cavities = (RowSites(*np.squeeze(each, 2)) for each in gaussians)
        held = new.with_sites(old.states[0], np.arange(len(data.X)), sites, cavities).held
        return model.changed(held=HeldSites(*map(self.joined, model.held, held)))


def _admits(predictor: Any, y: Array) -> bool:
    """Say whether the predictor's warps are defined at all these values."""
    warps = predictor.model.outputs.warps
    return not any(warp._needs_positive and (y[:, j] <= 0).any() for j, warp in warps.items())
