"""A few weighted states for the uncertainty of the hyperparameters, by quadrature along a ridge.

When the data span only a few length scales, the posterior of the kernel's amplitude has a long
upper tail, along which the length scales and the noise move too. At the optimum alone, intervals
beyond the data are too narrow. With aᵀx the log amplitude and Σ the posterior covariance, tilting
the log posterior by `λ aᵀx` moves the optimum by `λ Σ a`. That finds the ridge with no Hessian, and
the trapezoid rule integrates along it.
"""

import copy

import numpy as np
from scipy.special import softmax

from skgprn._arrays import Array
from skgprn._inference.optimise import Limits, Optimum, maximise, score
from skgprn._solvers.selection import SolverChoice

_TILT = 3.0  # nats for each unit of log amplitude: about two posterior deviations
_NODES = np.array([0.0, 1.5, 3.0])  # in posterior deviations; the lower tail adds nothing
_MAX_FREEDOM = 40  # effective degrees of freedom, beyond which the amplitude is known to a tenth
_MAX_ROWS = 5000  # beyond them, each state costs too much to build and to keep
_SLIGHT = 0.01  # a weight below which a state is not worth its predictions


def ridge_states(
    fit: Optimum, weight: float, choice: SolverChoice, limits: Limits
) -> tuple[Array, Array]:
    """Return states (S, len(x)), of which the optimum is the first, and their weights.

    `weight` is the probability of this model among those that are averaged.
    """
    model, x, alone = fit.model, fit.x, (fit.x[None], np.ones(1))
    if len(model.X) > _MAX_ROWS or weight < 3 * _SLIGHT:
        return alone
    sites = model.sites(x)
    leverages = 1 - sites.noise.ravel() / fit.solver.left_out(x, sites)[1]
    if leverages.sum() > _MAX_FREEDOM:
        return alone
    a = np.zeros(len(x))  # each term's log amplitude counts in proportion to its amplitude
    for term in model.latents[0]:
        a[term.amplitudes[0]] = np.sqrt(term.variance(x))
    a *= model.table.free / a.sum()
    table, used = copy.deepcopy(model.table), a > 0
    table.centre[used] += _TILT * a[used] * table.spread[used] ** 2  # a tilted normal prior
    # All the states share one warp and one likelihood, which keeps their quantiles quick.
    table.free[np.append(model.outputs.positions, model.likelihood_slots)] = False
    tilted = model.changed(table=table)
    move = maximise(tilted, x, choice, limits.loosened(0.3, 15), fit.metric_for(tilted)).x - x
    if not a @ move > 0.01:
        return alone
    states = x + np.outer(_NODES, move / np.sqrt(_TILT * a @ move))
    weights = softmax([fit.score, *(score(model, state, fit.solver) for state in states[1:])])
    kept = (weight * weights > _SLIGHT) | (_NODES == 0)
    return states[kept], weights[kept] / weights[kept].sum()
