"""What a latent model's prediction is made of: its latents, its kernel's terms, and its rows."""

from typing import Any

import numpy as np
from scipy.special import softmax

from skgprn._inference.ep import Propagation, sweep
from skgprn._inference.optimise import Effort, log_prior
from skgprn._model.base import Model
from skgprn._predictive.base import CELLS, ConstantPredictor, Detail
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import Mixture, total_moments
from skgprn._predictive.rivals import Rivals
from skgprn._quadrature.gaussian_sum import latents_at, lattice
from skgprn._runtime import Array, chunks
from skgprn._solvers.contract import FactoringSolver
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels._terms import diagonal, gram
from skgprn.links import LogSumExp, Sum


def are_counts(predictor: LatentPredictor) -> bool:
    """Say whether the components are expected counts, which add up to the prediction."""
    causes = isinstance(predictor.model.link, LogSumExp) or len(predictor.components) == 1
    return predictor.counts and causes


def in_user_units(predictor: LatentPredictor, state: int, X: Array, latents: Array) -> Array:
    """Turn one state's standardised latents (K, ..., n) into components."""
    model, link = predictor.model, predictor.model.link
    if not are_counts(predictor):
        return link._components(link._natural(latents))
    theta = predictor.states[state, model.link_slots]
    shares = link._shares(latents, theta) if isinstance(link, LogSumExp) else np.ones(latents.shape)
    log_rate = link.centre_ + link.unit_ * link._standardised(latents.copy(), theta)
    return shares * np.exp((log_rate + model.log_exposure(X)[:, 0]).clip(max=200))


def component_moments(predictor: LatentPredictor, X: Array) -> Array:
    """Return the components' means and deviations (2, n, K)."""
    link, weights = predictor.model.link, predictor.weights[:, None, None]
    out = np.empty((2, len(X), len(predictor.components)))
    for rows, mean, variance in predictor.marginals(X, noise=False, cost=32):
        if not are_counts(predictor):
            mean, variance = (
                link._components(link._natural(mean.T)).T,
                link._components(variance.T).T,
            )
            out[:, rows] = total_moments(mean, np.abs(link.units_) * np.sqrt(variance), weights)
            continue
        total = predictor.mixture(X[rows], predictor.linked(mean, variance), False, Detail.MOMENTS)
        out[:, rows] = total.moments()
        if len(predictor.components) > 1:
            states = [
                _counts(predictor, s, X[rows], mean[s], variance[s]) for s in range(len(mean))
            ]
            means, deviations = np.swapaxes(states, 0, 1)
            centre, deviation = total_moments(means, deviations, weights)
            out[:, rows] = centre * out[0, rows] / centre.sum(axis=1, keepdims=True), deviation
    return out


def _counts(
    predictor: LatentPredictor, state: int, X: Array, mean: Array, variance: Array
) -> Array:
    """Return the moments (2, n, K) of each cause's expected count, by the trapezoid rule."""
    link = predictor.model.link
    root, shared = link._split(variance)
    points = lattice(root.shape[2], len(predictor.states) > 1).points
    weights = softmax(-0.5 * (points**2).sum(axis=1))[:, None]
    counts = in_user_units(predictor, state, X, latents_at(points, mean, root).mT)
    # What the latents share multiplies every cause by one log-normal factor.
    inflation = np.exp(np.minimum(link.unit_**2 * shared, 100.0))
    first, second = (weights * counts).sum(axis=1), (weights * counts**2).sum(axis=1)
    deviation = np.sqrt((second * inflation - first**2).clip(0) * inflation)
    return np.array([first * np.sqrt(inflation) + 1e-300, deviation]).mT


def evidence(predictor: LatentPredictor, x: Array, eval_gradient: bool) -> tuple[float, Array]:
    """Return the log evidence of one latent at `x`, and its gradient if asked for."""
    model, solvers = predictor.model, [component.solver for component in predictor.components]
    if isinstance(model, Model):
        grad = np.zeros(len(x))
        return model.objective(x, solvers[0], grad if eval_gradient else None), grad
    run = Propagation(model, x, SolverChoice(solvers[0].name), pace=0.0).run(Effort(500, 0.0))
    last, prior = sweep(model, run.solvers, x, run.sites), np.zeros(len(x))
    log_prior(model, x, prior)
    return last.evidence, last.grad - prior


def cavities(predictor: LatentPredictor, latent: int = 0) -> tuple[Array, Array, Array]:
    """Return each training row's latent without its own site, from `α / diag(C⁻¹)`.

    They are the means and variances (S, n), and the log densities of the sites under them.
    """
    model, component = predictor.model, predictor.components[latent]
    out = np.empty((3, len(predictor.states), len(model.X)))
    for state, x in enumerate(predictor.states):
        sites = component.sites(state)
        residual, variance = component.solver.left_out(x, sites)
        out[0, state] = model.latent_means(x)[latent] + sites.values[:, 0] - residual
        out[1, state] = variance - sites.noise[:, 0, 0] + model.white_variances(x)[latent]
        out[2, state] = -0.5 * (residual**2 / variance + np.log(variance))
    return out[0], out[1].clip(1e-150), out[2]


def left_out_mixture(predictor: Any, detail: Detail) -> Mixture:
    """Return each training value's distribution, given the other rows."""
    if isinstance(predictor, Rivals):
        return predictor.blend([[left_out_mixture(own, detail)] for own in predictor.members])
    model, each = predictor.model, range(len(predictor.components))
    mean, variance, log_density = np.stack([cavities(predictor, k) for k in each], axis=-1)
    z = predictor.linked(mean, variance)
    if model.additive:
        known = np.array([model.outputs.standardise(x).variances[:, 0] for x in predictor.states])
        z = z._replace(variance=z.variance + known.repeat(z.mean.shape[1] // len(known), 0).T)
    if len(each) == 1 and isinstance(model.link, Sum):
        if not isinstance(model, Model):  # such sites only stand in for the rows
            for state, x in enumerate(predictor.states):
                own = model.link._gaussian_sum(mean[state], variance[state], x[:0])
                log_density[state] = model._observed(x)(slice(None), own).log_z
        # Dividing a state by its density for a row removes that row from the hyperparameters too.
        log_weights = np.log(predictor.weights + 1e-300)[:, None] - log_density[:, :, 0]
        z = z._replace(weights=softmax(log_weights, axis=0).T)
    return predictor.mixture(model.X, z, True, detail)


def leave_one_out(predictor: Any) -> Array:
    """Return the means and deviations (2, n) of those."""
    if isinstance(predictor, ConstantPredictor):
        return np.array(predictor.leave_one_out())
    return np.array(left_out_mixture(predictor, Detail.MOMENTS).moments())[:, :, 0]


def part_moments(predictor: LatentPredictor, X: Array, spread: bool) -> Array:
    """Return the means and deviations (2, n, parts) of the kernel's addends."""
    model, (component,) = predictor.model, predictor.components
    solver, parts = component.solver, model.kernels[0].addends()
    if not isinstance(solver, FactoringSolver):  # a part is global, which neighbours are not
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
