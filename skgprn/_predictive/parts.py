"""The posterior of each addend of one GP's kernel.

mean = K_part C⁻¹ values,   variance = K_part - K_part C⁻¹ K_part
"""

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._predictive.base import CELLS
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import total_moments
from skgprn._solvers.contract import FactoringSolver
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels._terms import diagonal, gram


def part_moments(predictor: LatentPredictor, X: Array, spread: bool) -> Array:
    """Return the addends' means and deviations (2, n, parts); the latter need `spread`."""
    model, (component,) = predictor.model, predictor.components
    solver, parts = component.solver, model.kernels[0].addends()
    if not isinstance(solver, FactoringSolver):  # neighbours cannot give the solves with all rows
        noise = 1 / (1 / component.sites(0).noise[:, 0]).mean(axis=0)
        choice = SolverChoice(budget=Budget.ONCE, latent_draws=True)
        solver = choice.build(solver.latents, model.X, predictor.states[0], noise)
    assert isinstance(solver, FactoringSolver)
    means, variances = np.zeros((2, len(predictor.states), len(X), len(parts)))
    for state, x in enumerate(predictor.states):
        sites = component.sites(state)
        factors = solver.factor(x, sites.noise, differentiable=False)
        alpha = factors.solve(sites.values[None]).ravel()
        for rows in chunks(len(X), CELLS // len(alpha)):
            for index, terms in enumerate(parts):
                cross = gram(terms, x, X[rows], model.X)[0]
                means[state, rows, index] = cross @ alpha
                if spread:
                    explained = (cross * factors.solve(cross[:, :, None])[:, :, 0]).sum(axis=1)
                    variances[state, rows, index] = diagonal(terms, x, X[rows])[0] - explained
    moments = total_moments(means, np.sqrt(variances.clip(0)), predictor.weights[:, None, None])
    return model.outputs.unit[0] * np.array(moments)
