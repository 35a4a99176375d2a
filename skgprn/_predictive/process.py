"""Predictions of a GP on one output, with its leave-one-out values and additive parts."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import softmax

from skgprn._predictive.base import CELLS, ConstantPredictor, Detail, Predictor
from skgprn._predictive.mixtures import GaussianMixture
from skgprn._predictive.network import NetworkPredictor
from skgprn._runtime import Array, chunks
from skgprn._solvers.contract import FactoringSolver
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels._terms import diagonal, gram


class ProcessPredictor(NetworkPredictor):
    """A network of one node with weight 1, which needs none of the mixing."""

    log_density = Predictor.log_density

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[GaussianMixture]:
        scale, added = self.observed.scale, self.observed.output_noise[0] if noise else 0.0
        spread = detail > Detail.MEAN or bool(scale.curves)
        for _, mean, variance in self.latent_batches(X, 8 * len(self.states), spread):
            total = np.maximum(variance[0, 0], 0) + added
            yield GaussianMixture(mean[0, :, :, None], total[:, :, None], scale)

    def _joint(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        mean, covariance = self.posterior(state).joint(X)
        covariance = covariance.reshape(1, len(X), len(X))
        covariance.flat[:: len(X) + 1] += noise * self.observed.output_noise[0, state]
        return mean[:, :, 0], covariance


def leave_one_out(predictor: Any) -> Array:
    """Return the means and deviations (2, n), from `α / diag(C⁻¹)`."""
    if isinstance(predictor, ConstantPredictor):
        return np.array([predictor.values, [0.0]])
    means, variances, surprises = [], [], []
    for state, x in enumerate(predictor.states):
        sites = predictor.sites(state)
        evidence = predictor.solver.evidence(x, sites, np.zeros(len(x)))
        variances.append(1 / evidence.precision[:, 0])
        means.append(sites.values - evidence.alpha * variances[-1])
        surprises.append(0.5 * (evidence.alpha**2 * variances[-1] + np.log(variances[-1])))
    # Dividing a state by its density for a row removes that row from the hyperparameters too.
    weights = softmax(surprises, axis=0)
    mixture = GaussianMixture(
        np.array(means), np.array(variances), predictor.observed.scale, weights
    )
    return np.array(mixture.moments())[:, :, 0]


def part_moments(predictor: Any, X: Array, spread: bool) -> Array:
    """Return the means and deviations (2, n, parts) of the kernel's addends."""
    model, solver = predictor.model, predictor.solver
    if not isinstance(solver, FactoringSolver):  # a part is global, which neighbours are not
        solver = model.solver(
            predictor.states[0], SolverChoice(budget=Budget.ONCE, latent_draws=True)
        )
    parts = model.kernel.addends()
    means, variances = np.zeros((2, len(predictor.states), len(X), len(parts)))
    for state, x in enumerate(predictor.states):
        sites = predictor.sites(state)
        factors = solver.factor(x, sites.noise, differentiable=False)
        alpha = factors.solve(sites.values[None]).ravel()
        for rows in chunks(len(X), CELLS // len(alpha)):
            for index, terms in enumerate(parts):
                cross = gram(terms, x, X[rows], model.X)[0]
                means[state, rows, index] = cross @ alpha
                if spread:
                    explained = (cross * factors.solve(cross[:, :, None])[:, :, 0]).sum(axis=1)
                    variances[state, rows, index] = diagonal(terms, x, X[rows])[0] - explained
    deviations = np.sqrt(variances.clip(0).mean(axis=0) + means.var(axis=0))
    return model.outputs.unit[0] * np.array([means.mean(axis=0), deviations])
