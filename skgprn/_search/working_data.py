"""Gaussian pseudo-observations of the link's value, from which a fit under any likelihood starts.

Measurements are used as they are, counts give log rates, and any other likelihood is linearised.
"""

from dataclasses import dataclass, replace

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.linearise import linearise
from skgprn._inputs.data import Data
from skgprn._inputs.support import PILED_SHARE
from skgprn._model.outputs import Outputs, moments
from skgprn._parameters import Parameters
from skgprn._search.priors import LEAST_RATE_SPREAD
from skgprn._search.spec import Spec
from skgprn.likelihoods import Gaussian
from skgprn.warps import Asinh, Warp

_WILD = 20.0  # interquartile ranges of the distinct values, beyond which y is clipped for its unit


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
    """Return the pseudo-observations of this output, with their standard errors as `y_err`."""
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
        centre, unit, theta, f, variances = linearise(spec.likelihood, data.y, np.log(exposure))
    return WorkingData(replace(data, y=f, y_err=np.sqrt(variances)), centre, unit, theta)


def outputs_for(
    spec: Spec, working: WorkingData, table: Parameters, warp: Warp | None = None
) -> Outputs:
    """Return the pseudo-observations as outputs, standardised as the link's value is."""
    y, y_err = working.data.y, working.data.y_err
    if spec.additive and type(spec.likelihood) is not Gaussian:  # no wild value sets the unit
        low, high = np.quantile(np.unique(y), [0.25, 0.75])
        y = y.clip(low - _WILD * (high - low), high + _WILD * (high - low))
    outputs = Outputs(y, y_err, [warp or spec.warp], table).with_values(working.data.y, y_err)
    outputs.supports = {0: spec.support} if spec.support else {}
    # Hold the warp if many values tie at the minimum: moving the logarithm's pole towards them
    # would raise their density without limit.
    if isinstance(warp := outputs.warps.get(0), Asinh) and warp.centre is None and not spec.support:
        ties = np.sum(working.data.measured & (y == warp._low)) - 1
        table.free[outputs.positions] = ties < PILED_SHARE * len(y)
    if not spec.additive:
        outputs.centre[:], outputs.unit[:] = working.centre, working.unit
    return outputs
