"""What the optimiser, the sampler and prediction need of a model.

`x` is the vector of all hyperparameters. An *adjoint* takes the derivatives of the objective in a
function's results, and adds those in `x` to `grad`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from skgprn._arrays import Array
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs, Scale
from skgprn._parameters import Parameters, Prior
from skgprn._solvers import Evidence, Latents, Sites, Solver
from skgprn._solvers.selection import SolverChoice


class Collapsed(NamedTuple):
    """The rows as Gaussian sites. The objective is `constant` plus the solver's evidence."""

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
    """A model with its data. Several models may share one table of parameters."""

    table: Parameters
    X: Array
    outputs: Outputs

    @property
    @abstractmethod
    def positions(self) -> Array:
        """The entries of `x` that this model reads."""

    @property
    def free(self) -> Array:
        """Those of `positions` that are learned."""
        positions = self.positions
        return positions[self.table.free[positions]]

    @property
    def prior(self) -> Prior:
        return Prior(self.table, self.positions)

    def changed(self, **attributes: Any) -> Self:
        """Return a shallow copy with these attributes replaced."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), **attributes)
        return other

    def on_rows(self, rows: Array) -> Self:
        """Return the model on these rows. They are in order, so as many as X has are all of X."""
        if len(rows) == len(self.X):
            return self
        return self.changed(X=self.X[rows], outputs=self.outputs.on_rows(rows))


class Model(ModelOnRows):
    """A model whose latents integrate out in closed form, which leaves an objective in `x`."""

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

    def sites(self, x: Array) -> Sites:
        return self.collapse(x).sites

    def metric(self, x: Array) -> Any:
        """Return a matrix whose columns are moves of `x[free]` of about one posterior deviation."""
        return np.diag(self.table.step[self.free])

    def solver(self, x: Array, choice: SolverChoice) -> Solver:
        """Return a solver that suits the kernels and the typical noise at `x`."""
        noise = np.einsum("nkk->nk", self.sites(x).noise)
        return choice.build(self.latents, self.X, x, 1 / (1 / noise).mean(axis=0))

    def objective(self, x: Array, solver: Solver, grad: Array | None = None) -> float:
        """Return the log evidence, or its bound, in the units of y; add its gradient."""
        sites, constant, adjoint = self.collapse(x)
        evidence = solver.evidence(x, sites, grad)
        if grad is not None:
            adjoint(evidence, grad)
        return constant + evidence.value
