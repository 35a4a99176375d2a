"""Laplace's approximation for the hyperparameters of a fit by EP: `x ~ N(optimum, H⁻¹)`.

H is the curvature of the log evidence and prior with the sites held, so all states share them.
"""

import numpy as np
from scipy.linalg import hadamard

from skgprn._arrays import Array
from skgprn._inference.ep import ExpectationPropagation
from skgprn._parameters import nudged
from skgprn.links import LogSumExp

_PAIRS = 4  # of states: each multiplies the time of a prediction
_DIFFERENCE = 0.05  # the finite difference for H, as a share of a guessed posterior deviation
_MOST_ROWS = 400, 2500  # for costly and cheap solvers; with more rows the optimum is enough
_MOST_VALUES = 30  # the most free hyperparameters, as each costs one sweep


def laplace_states(run: ExpectationPropagation) -> Array:
    """Return equally weighted hyperparameters (S, len(x)) that stand for the Laplace posterior.

    They are antithetic pairs, at ±1 in every whitened coordinate. For a large problem, the optimum
    is the only state.
    """
    model, x, free = run.model, run.x, run.model.free
    if isinstance(model.link, LogSumExp):
        # Outside events the sites are flat, so they would not limit the events' amplitudes.
        amplitudes = [term.amplitudes for kernel in model.kernels[1:] for term in kernel.terms]
        free = np.setdiff1d(free, np.concatenate([*amplitudes, model.means[1:]]))
    cheap = all(solver.is_cheap for solver in run.solvers)
    if len(model.X) > _MOST_ROWS[cheap] or not 0 < len(free) <= _MOST_VALUES:
        return x[None]
    steps = model.table.step[free]
    nearby = [run.sweep(nudged(x, i, _DIFFERENCE * model.table.step[i])).grad[free] for i in free]
    hessian = (run.last.grad[free] - nearby) * steps / _DIFFERENCE
    values, axes = np.linalg.eigh((hessian + hessian.T) / 2)
    # A quadratic is a poor guide where the evidence is flat: cap a deviation at twice its guess.
    root = steps[:, None] * ((axes / np.sqrt(values.clip(0.25))) @ axes.T)
    # Hadamard columns are uncorrelated with unit variance; past `_PAIRS` coordinates they repeat.
    moves = hadamard(_PAIRS)[:, np.arange(len(free)) % _PAIRS] @ root.T
    states = np.tile(x, (2 * _PAIRS, 1))
    states[:, free] += np.vstack([moves, -moves])
    return states
