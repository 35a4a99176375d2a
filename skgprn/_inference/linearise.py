"""Linearise any likelihood around a constant f, as the first iteration of a GLM does.

Each row becomes a Gaussian pseudo-observation `f + slope / information`, with variance
`1 / information`.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from skgprn._arrays import Array
from skgprn._parameters import Parameters
from skgprn._quadrature.support import ANY_F
from skgprn.likelihoods import Likelihood

_MOST_ROWS = 1000  # to which the constant is fitted
_STEPS = 2.0 ** np.arange(-60, 60, 0.25)  # the units that f may have
_WEAKEST = 0.05  # a row's least information, as a share of the prior's


class Linearised(NamedTuple):
    """The constant f, its unit and the likelihood's parameters; the rows' pseudo-observations."""

    centre: float
    unit: float
    theta: Array
    values: Array
    variances: Array


def linearise(likelihood: Likelihood, y: Array, offset: Array) -> Linearised:
    """Fit f by maximum likelihood. Its unit is the step that costs each row half a nat."""
    table = Parameters()
    slots, some = likelihood._parameters(table), slice(None, None, len(y) // _MOST_ROWS + 1)

    def loss(f: Any, theta: Array) -> Array:
        with np.errstate(all="ignore"):
            values = likelihood._values(theta)
            densities = likelihood.log_density(y[some], f + offset[some], **values)
        return -np.fmax(densities, -1e100).mean(axis=0)

    likelihood._log_density(y, offset, likelihood._values(table.start[slots]))  # raises if faulty
    grid = np.append(ANY_F, np.quantile(y, [0.1, 0.5, 0.9]))
    first = np.append(grid[loss(grid, table.start[slots]).argmin()], table.start[slots])
    best = minimize(lambda v: loss(v[0], v[1:])[0] + 1e-6 * v[1:] @ v[1:], first, method="Powell").x
    centre, theta = float(best[0]), best[1:]
    worse_side = np.maximum(loss(centre + _STEPS, theta), loss(centre - _STEPS, theta))
    costs = worse_side - loss(centre, theta)
    unit = float(_STEPS[np.argmax(costs > 0.5)]) if (costs > 0.5).any() else 1.0
    prior = np.full(y.shape, unit**2)
    _, slope, curvature = likelihood._convolve(y, centre + offset, prior, likelihood._values(theta))
    information = np.maximum(-curvature, _WEAKEST / prior)
    variances = (1 / information - prior).clip(1e-4 * prior)
    return Linearised(centre, unit, theta, centre + slope / information, variances)
