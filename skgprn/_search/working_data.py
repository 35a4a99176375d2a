"""Gaussian pseudo-observations of the link's value, from which a fit under any likelihood starts.

They are the working response and weights of a generalised linear model's first iteration, from a
constant f: `f + slope / information`, with variance `1 / information`.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize

from skgprn._inputs.data import Data
from skgprn._inputs.support import PILED_SHARE
from skgprn._model.outputs import Outputs, moments
from skgprn._parameters import Parameters
from skgprn._quadrature.support import ANY_F
from skgprn._runtime import Array
from skgprn._search.effort import NEGLIGIBLE, QUICK_ROWS
from skgprn._search.priors import LEAST_RATE_SPREAD
from skgprn._search.spec import Spec
from skgprn.likelihoods import Gaussian, Likelihood
from skgprn.warps import Asinh, Warp

_WILD = 20.0  # interquartile ranges of the distinct values, beyond which y is clipped for its unit
_QUARTILES = 0.25, 0.75
_WEAKEST = 0.05  # a row's least information, as a share of the prior's


@dataclass(frozen=True)
class WorkingData:
    """The pseudo-observations, with the centre and the unit of the link's value.

    `theta` holds the likelihood's parameters under a constant link, if they were fitted.
    """

    data: Data
    centre: float
    unit: float
    theta: Array | None = None


def working_data(spec: Spec, data: Data) -> WorkingData:
    if spec.additive:
        (centre,), (unit,) = moments(data.y, data.y_err)
        return WorkingData(data, centre, unit)
    assert spec.likelihood
    exposure = np.ones(data.y.shape) if spec.exposure is None else data.X[:, [spec.exposure]]
    if spec.counts:
        centre = float(np.log((data.y.sum() + 0.5) / exposure.sum()))
        expected, theta = np.exp(centre) * exposure, None
        padding = np.minimum(expected, 1.0) / 2  # gives zeros a logarithm
        f = centre + np.log((data.y + padding) / (expected + padding))
        variances = 1 / np.sqrt((data.y + padding) * (expected + padding))
        least = max(LEAST_RATE_SPREAD**2, min(variances.mean() / 4, 1.0))
        unit = float(np.sqrt(max(f.var() - variances.mean(), least)))
    else:
        centre, unit, theta, f, variances = _linearised(spec.likelihood, data.y, np.log(exposure))
    return WorkingData(replace(data, y=f, y_err=np.sqrt(variances)), centre, unit, theta)


def _linearised(
    likelihood: Likelihood, y: Array, offset: Array
) -> tuple[float, float, Array, Array, Array]:
    """Fit a constant f; return it, its scale, the likelihood's parameters, and the rows' sites."""
    table = Parameters()
    slots, some = likelihood._parameters(table), slice(None, None, len(y) // QUICK_ROWS + 1)

    def loss(f: Any, theta: Array) -> Array:
        with np.errstate(all="ignore"):
            densities = likelihood.log_density(
                y[some], f + offset[some], **likelihood._values(theta)
            )
        return -np.fmax(densities, -1e100).mean(axis=0)

    likelihood._log_density(y, offset, likelihood._values(table.start[slots]))  # raises if faulty
    grid = np.append(ANY_F, np.quantile(y, [0.5, *_QUARTILES]))
    first = np.append(grid[loss(grid, table.start[slots]).argmin()], table.start[slots])
    best = minimize(lambda v: loss(v[0], v[1:])[0] + 1e-6 * v[1:] @ v[1:], first, method="Powell").x
    centre, theta = float(best[0]), best[1:]
    # The unit is the step that costs each row half a nat.
    steps = np.geomspace(NEGLIGIBLE**2, NEGLIGIBLE**-2, 500)
    worse_side = np.maximum(loss(centre + steps, theta), loss(centre - steps, theta))
    costs = worse_side - loss(centre, theta)
    unit = float(steps[np.argmax(costs > 0.5)]) if (costs > 0.5).any() else 1.0
    prior = np.full(y.shape, unit**2)
    _, slope, curvature = likelihood._convolve(y, centre + offset, prior, likelihood._values(theta))
    information = np.maximum(-curvature, _WEAKEST / prior)
    variances = (1 / information - prior).clip(1e-4 * prior)
    return centre, unit, theta, centre + slope / information, variances


def outputs_for(
    spec: Spec, working: WorkingData, table: Parameters, warp: Warp | None = None
) -> Outputs:
    """Return the pseudo-observations as outputs, standardised as the link's value is."""
    y, y_err = working.data.y, working.data.y_err
    if spec.additive and type(spec.likelihood) is not Gaussian:  # no wild value sets the unit
        low, high = np.quantile(np.unique(y), _QUARTILES)
        y = y.clip(low - _WILD * (high - low), high + _WILD * (high - low))
    outputs = Outputs(y, y_err, [warp or spec.warp], table).with_values(working.data.y, y_err)
    outputs.supports = {0: spec.support} if spec.support else {}
    # Tied values that count as densities would draw the logarithm's pole to them, without limit.
    if isinstance(own := outputs.warps.get(0), Asinh) and own.centre is None and not spec.support:
        ties = np.sum(working.data.measured & (y == own._low)) - 1
        table.free[outputs.positions] = ties < PILED_SHARE * len(y)
    if not spec.additive:
        outputs.centre[:], outputs.unit[:] = working.centre, working.unit
    return outputs
