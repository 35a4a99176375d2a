"""What the optimiser, the sampler and prediction need of a model whose latents integrate out."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs, Scale
from skgprn._parameters import Parameters, Prior
from skgprn._runtime import Array
from skgprn._solvers import Evidence, Latents, Sites, Solver
from skgprn._solvers.selection import SolverChoice


class Collapsed(NamedTuple):
    """The objective is `constant` plus the solver's evidence for `sites`."""

    sites: Sites
    constant: float
    adjoint: Callable[[Evidence, Array], None]


class Observation(NamedTuple):
    """How nodes become outputs, in standardised units. A plain GP has one node of weight 1."""

    offsets: Array  # (p,)
    node_noise: Array  # (q,) variances
    output_noise: Array  # (p,) variances
    scale: Scale


class ModelOnRows(ABC):
    """A function of `x`, on some rows. Several models may share one table."""

    table: Parameters
    X: Array
    outputs: Outputs

    @property
    @abstractmethod
    def positions(self) -> Array:
        """The entries of `x` that this model reads."""

    @property
    def free(self) -> Array:
        positions = self.positions
        return positions[self.table.free[positions]]

    @property
    def prior(self) -> Prior:
        return Prior(self.table, self.positions)

    def changed(self, **attributes: Any) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def on_rows(self, rows: Array) -> Self:
        if len(rows) == len(self.X):
            return self
        return self.changed(X=self.X[rows], outputs=self.outputs.on_rows(rows))


class Model(ModelOnRows):
    """One whose rows turn into Gaussian sites in closed form."""

    weights: Weights

    @property
    @abstractmethod
    def latents(self) -> Latents:
        """The kernel terms of each latent GP."""

    @abstractmethod
    def collapse(self, x: Array) -> Collapsed:
        """Turn the rows into sites."""

    @abstractmethod
    def observation(self, x: Array) -> Observation:
        """Describe the likelihood, for prediction."""

    def metric(self, x: Array) -> Any:
        """Return a matrix whose columns are moves of `x[free]` of about one posterior deviation."""
        return np.diag(self.table.step[self.free])

    def solver(self, x: Array, choice: SolverChoice) -> Solver:
        noise = np.einsum("nkk->nk", self.collapse(x).sites.noise)
        return choice.build(self.latents, self.X, x, 1 / (1 / noise).mean(axis=0))

    def objective(self, x: Array, solver: Solver, grad: Array | None = None) -> float:
        """Return the log evidence, or its bound, in the units of y; add its gradient."""
        sites, constant, adjoint = self.collapse(x)
        evidence = solver.evidence(x, sites, grad)
        if grad is not None:
            adjoint(evidence, grad)
        return constant + evidence.value
