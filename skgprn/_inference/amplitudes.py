"""Raise fitted amplitudes by what their own uncertainty adds to a prediction.

A function that turns only a few times shows too little of its range, and the mean of y takes up
some more. At the optimum the intervals beyond the data are therefore too narrow.
"""

import numpy as np

from skgprn._inference.optimise import Optimum
from skgprn._runtime import Array
from skgprn._solvers import Sites

# Degrees of freedom: one for the mean, two from a variance's mode to its posterior mean, and two
# for the length scales. That gives about the coverage of sampling them all.
_LOST = 5.0
_FEWEST = 2.0


def with_wider_amplitudes(fit: Optimum) -> Array:
    """Return `fit.x` with each term's variance raised, the more so the less the data show of it."""
    x, grad, sites = fit.x.copy(), np.zeros(len(fit.x)), fit.model.collapse(fit.x).sites
    # With no data to fit, a log amplitude's slope is minus its term's degrees of freedom.
    fit.solver.evidence(x, Sites(0 * sites.values, sites.noise), grad)
    positions = [term.amplitudes[0] for terms in fit.model.latents for term in terms]
    x[positions] += 0.5 * np.log1p(_LOST / np.maximum(-grad[positions], _FEWEST))
    return x
