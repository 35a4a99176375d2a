"""How one output of a network is observed, given its Gaussian value z.

z holds the signal and the Gaussian noise. What is left to the likelihood is a tail of the noise, or
for counts and the like the whole draw of y. The output's warp and support are in its `Scale`.
"""

from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array
from skgprn._model.outputs import Scale
from skgprn._quadrature.convolution import Convolved
from skgprn.likelihoods import Gaussian, Likelihood, Values, _ScaleMixture

_HUGE = 1e100  # stands for an infinite end of an interval


class Observer(NamedTuple):
    """A likelihood with its standardised parameters: `values` by name, and `theta` as learned.

    `rate_limit` is the log rate beyond which a predicted count grows only linearly.
    """

    likelihood: Likelihood = Gaussian()
    values: Values = {"noise": 0.0}  # noqa: RUF012
    theta: Array = np.empty(0)
    rate_limit: float = np.inf

    @property
    def additive(self) -> bool:
        """Whether y is z plus noise, on its warped scale."""
        return isinstance(self.likelihood, _ScaleMixture)

    def gaussians(self) -> Array:
        """Return the weights, means and variances (3, M) of the Gaussians that are added to z."""
        if not isinstance(self.likelihood, _ScaleMixture):
            return np.array([[1.0], [0.0], [0.0]])
        log_weights, variances = self.likelihood._widths(**self.values)
        shifts = self.likelihood._shifts(**self.values)
        return np.array(np.broadcast_arrays(np.exp(log_weights), shifts, variances))

    def convolve(
        self, scale: Scale, y: Array, side: Array, mean: Array, variance: Array,
        concave: bool = False,
    ) -> Convolved:  # fmt: skip
        """Convolve the likelihood of y (n,) with Gaussians z (S, n).

        The log density is in the units of y. `scale` is that of this output alone.
        """
        if isinstance(self.likelihood, _ScaleMixture):
            *ends, log_slope = (part[..., 0] for part in scale.intervals(y[:, None], side[:, None]))
            low, high = np.clip(ends, -_HUGE, _HUGE)
            found = self.likelihood._convolve_intervals(
                low, high, mean, variance, self.values, concave
            )
            return found._replace(log_z=found.log_z + log_slope)
        centre, unit = scale.shift[0].item(), scale.spread[0].item()
        log_z, slope, curvature = self.likelihood._convolve(
            y[:, None], centre + unit * mean.T, unit**2 * variance.T, self.values, side[:, None]
        )
        return Convolved(log_z.T, slope.T * unit, curvature.T * unit**2)
