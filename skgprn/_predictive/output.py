"""The observation model of one output: from its Gaussian value z to y.

A latent model has one, and a network one for each output that is not a Gaussian measurement. Noise
is either added to z, and the sum unwarped and rounded, or y is drawn from the likelihood given z.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator

from skgprn._arrays import TINY, Array, log_sum_exp
from skgprn._model.network.observers import Observer
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Detail
from skgprn._predictive.mixtures import IDENTITY, ONE, GaussianMixture, Mixture
from skgprn._predictive.rounding import ExpectedOutput, expected_outputs
from skgprn._predictive.tabulated import TabulatedMixture
from skgprn._quadrature.merging import merged
from skgprn.likelihoods import Gaussian, Likelihood, StudentT, Values, _Counts, _ScaleMixture
from skgprn.warps import Asinh, BoxCox, Log

_MANY = 100  # components, beyond which all take the median noise; twice as many are merged
_NO_THETA = np.empty((0, 1, 1))


@dataclass(frozen=True, eq=False)
class Output:
    """A likelihood, with its `values` and the output's `scale` at the reported hyperparameters.

    A network keeps its Gaussian noise in z. Its variance, `hidden_noise`, is missing from a
    noise-free z, but counts in the expected y. `merges` allows many components to be merged, which
    suits those that differ mainly in their means. In the methods, `factors` (n or 1,) multiply each
    row's noise variance, or its dispersion.
    """

    likelihood: Likelihood
    values: Values
    scale: Scale
    hidden_noise: float = 0.0
    merges: bool = False
    _tables: dict[float, Array] = field(default_factory=dict)  # of the expected y, by factor

    def _values_in(self, z: GaussianMixture, factors: Array) -> Values:
        """Return the likelihood's values for each component and row, (S or 1, n or 1, 1)."""
        values = {name: np.reshape(v, (-1, 1, 1)) for name, v in (z.values or self.values).items()}
        return self.likelihood._noisier(values, factors[:, None])

    def _merged(self, z: GaussianMixture, detail: Detail = Detail.SHAPE) -> GaussianMixture:
        """Merge the components if there are very many, and quantiles are wanted."""
        if not self._has_many(z, 2 * _MANY) or detail < Detail.SHAPE:
            return z
        strata = merged(*(part[..., 0].T for part in (z.weights, z.mean, z.variance)))
        weights, mean, variance = strata.mT[..., None]
        return GaussianMixture(weights, mean, variance, z.scale)

    def _has_many(self, z: GaussianMixture, count: int) -> bool:
        """Say whether z has more components than this, on one scale, and they may be merged."""
        return self.merges and len(z.mean) > count and len(z.scale.shift) == 1

    def observed(self, z: GaussianMixture, detail: Detail, factors: Array = ONE) -> Mixture:
        """Return the distribution of a new observation."""
        likelihood, values = self.likelihood, self._values_in(z, factors)
        if not isinstance(likelihood, _ScaleMixture):
            f = z.scale.inverse(z.mean), z.scale.spread**2 * z.variance
            return TabulatedMixture(likelihood, z.weights, *f, values)
        if detail < Detail.SHAPE and isinstance(likelihood, StudentT):
            check_mean_exists(values["dof"].min(), z.scale)
        if isinstance(likelihood, Gaussian) or (detail < Detail.SHAPE and z.scale.is_linear):
            mean = z.mean + likelihood._mean(**values)
            variance = z.variance + likelihood._variance(**values)
            return self._merged(GaussianMixture(z.weights, mean, variance, z.scale), detail)
        # The noise is itself a mixture of Gaussians, each of which is added to each component.
        if self._has_many(z, _MANY):
            z = self._merged(z)
            values = {name: np.median(each, axis=0, keepdims=True) for name, each in values.items()}
        parts = *likelihood._widths(**values), likelihood._shifts(**values)
        log_shares, widths, shifts = (part.swapaxes(0, 1) for part in parts)
        return z.split(np.exp(log_shares), z.mean[:, None] + shifts, z.variance[:, None] + widths)

    def expected(self, z: GaussianMixture, detail: Detail, factors: Array = ONE) -> GaussianMixture:
        """Return the distribution of the noise-free function."""
        scale = self.expected_scale(z.scale, factors)
        return self._merged(GaussianMixture(z.weights, z.mean, z.variance, scale), detail)

    def expected_scale(self, scale: Scale, factors: Array = ONE) -> Scale:
        """Return the map from a noise-free z to the function that `noise=False` describes.

        For counts and for an output with a support, that is the expected y. Otherwise it is what
        `scale` makes of z.
        """
        likelihood = self.likelihood
        if isinstance(likelihood, _Counts):
            shift = scale.shift + scale.spread**2 * self.hidden_noise / 2
            return Scale(shift, scale.spread, {0: (Log(), _NO_THETA)})
        if not (scale.supports and isinstance(likelihood, _ScaleMixture)):
            return scale
        factors, which = np.unique(factors, return_inverse=True)
        for factor in set(factors.tolist()) - set(self._tables):
            values = likelihood._noisier(self.values, factor)
            log_weights, variances = likelihood._widths(**values)
            noise = np.exp(log_weights), likelihood._shifts(**values), variances + self.hidden_noise
            self._tables[factor] = expected_outputs(self.scale, *noise)
        warp = ExpectedOutput([self._tables[factor] for factor in factors.tolist()], which)
        return replace(IDENTITY, curves={0: (warp, _NO_THETA)})

    def log_density(self, z: GaussianMixture, y: Array, sides: Array, factors: Array) -> Array:
        """Return the log density (n,) of y (n, 1), or where `sides` is not 0 the mass beyond it."""
        values = {name: each[..., 0] for name, each in self._values_in(z, factors).items()}
        if not isinstance(self.likelihood, _ScaleMixture):  # its convolution has the rows first
            values = {name: each.T for name, each in values.items()}
        cells = z.scale, y[:, 0], sides[:, 0], z.mean[..., 0], z.variance[..., 0]
        with np.errstate(over="ignore", invalid="ignore"):  # derivatives overflow in the tails
            log_z = Observer(self.likelihood, values).convolve(*cells).log_z
        return log_sum_exp(log_z + np.log(z.weights[..., 0] + TINY))

    def draws(
        self, z: Array, scale: Scale, values: Values, rng: Generator, factors: Array
    ) -> Array:
        """Draw an observation for each z (draws, n, 1), under one state's scale and values."""
        likelihood, factors = self.likelihood, factors[:, None]
        if not isinstance(likelihood, _ScaleMixture):
            return likelihood._sample(scale.inverse(z), rng, likelihood._noisier(values, factors))
        noise = np.sqrt(factors) * likelihood._sample(np.zeros(z.shape), rng, values)
        return scale.rounded(scale.inverse(z + noise))


def check_mean_exists(dof: float, scale: Scale) -> None:
    """Raise a ValueError if Student-t noise has no mean in the units of y.

    Undoing a warp of power λ raises the noise to the power 1 / λ, so the mean needs `dof · λ > 1`.
    A logarithm counts as λ = 0.
    """
    for warp, theta in scale.curves.values() or [(None, np.zeros(1))]:
        exponential = isinstance(warp, Log | Asinh) and warp.linear_above is None
        power = np.exp(theta).min() if isinstance(warp, BoxCox) else 1.0 - exponential
        if dof * power <= 1:
            under = f" under the {type(warp).__name__} warp" if power != 1 else ""
            raise ValueError(
                f"Student-t noise with dof={dof:.3g}{under} has no mean. Use predict_quantiles for "
                "the median and intervals, or noise=False."
            )
