"""The latent Gaussian model: K independent GPs, a link and a likelihood.

    F_k = mean_k + f_k + white noise_k,   f_k ~ GP(0, kernel_k),   y ~ likelihood(link(F))

All of it is standardised: the link's value z stands for `outputs.centre + outputs.unit · z`, which
is y on its warped scale, or the log rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from skgprn._arrays import Array, chunks
from skgprn._model.base import ModelOnRows
from skgprn._model.outputs import Outputs, Scale
from skgprn._parameters import Parameters
from skgprn._quadrature.convolution import Convolved, normalised
from skgprn._quadrature.gaussian_sum import tilted_moments
from skgprn._solvers import Sites
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._series import SeriesFactors
from skgprn.likelihoods import Likelihood, Values, _Counts, _ScaleMixture
from skgprn.links import Link

MEAN_SPREAD = 2.0  # of the prior of a constant mean, in deviations of the data
NOISE_FLOOR = 1e-10  # the least learned noise variance, as a share of the output's
_CELLS = 2**15  # quadrature points at a time, so that the temporaries stay in the cache


class RowSites(NamedTuple):
    """Independent Gaussians (..., n, K), or (n,) for one latent.

    As sites they stand for the rows' likelihoods: `values ~ N(F, noise)`. As cavities, `values` and
    `noise` are the latents' means and variances.
    """

    values: Array
    noise: Array

    def on_rows(self, rows: Array) -> "RowSites":
        return RowSites(self.values[rows], self.noise[rows])


class Tilted(NamedTuple):
    """Each row's cavity times its likelihood."""

    rows: Array  # (len(xs), n), the log normalisers under each `x`
    shift: Array  # (n, K), the mean less the cavity's
    variance: Array  # (n, K)


@dataclass(eq=False, repr=False)
class LatentModel(ModelOnRows):
    """The model on some rows. `means` and the `_slots` are positions in `x`.

    The White terms of `noise` are the scale of a likelihood that adds noise to z. Those of any
    other kernel are that latent's own. `exposure` is the column of X that multiplies a rate.
    """

    table: Parameters
    X: Array
    outputs: Outputs
    kernels: list[BoundKernel]
    means: Array
    link: Link
    link_slots: Array
    likelihood: Likelihood
    likelihood_slots: Array
    noise: BoundKernel | None = None
    exposure: int | None = None
    series_noise: SeriesFactors | None = None
    headroom: float = np.inf  # times the largest rate seen, beyond which a prediction is linear

    is_exact = False  # whether its rows are their own Gaussian sites

    @property
    def additive(self) -> bool:
        """Whether y is z plus noise, so that the likelihood works on the standardised scale."""
        return isinstance(self.likelihood, _ScaleMixture)

    @property
    def counts(self) -> bool:
        """Whether the link's value is a log rate."""
        return isinstance(self.likelihood, _Counts)

    @property
    def row_positions(self) -> Array:
        """The entries of `x` that the link and the likelihood read."""
        noise = [p for term in self.noise.noise for p in term.amplitudes] if self.noise else []
        parts = self.link_slots, self.likelihood_slots, self.outputs.positions, noise
        return np.unique(np.concatenate(parts)).astype(int)

    @property
    def free_row_positions(self) -> Array:
        positions = self.row_positions
        return positions[self.table.free[positions]]

    @property
    def positions(self) -> Array:
        kernels = [kernel.positions for kernel in self.kernels]
        return np.unique(np.concatenate([*kernels, self.means, self.row_positions]))

    def latent_means(self, x: Array) -> Array:
        """Return the latents' constant prior means (K,)."""
        return x[self.means] if len(self.means) else np.zeros(1)

    def white_variances(self, x: Array) -> Array:
        """Return each latent's own noise variance (K,)."""
        return np.array([0.0 if k is self.noise else k.noise_variance(x) for k in self.kernels])

    def noise_variance(self, x: Array) -> float:
        assert self.noise
        return self.noise.noise_variance(x) + NOISE_FLOOR

    def values(self, x: Array) -> Values:
        """Return the likelihood's values by name."""
        values = self.likelihood._values(x[self.likelihood_slots])
        return values | {"noise": np.sqrt(self.noise_variance(x))} if self.additive else values

    def noise_factors(self, X: Array) -> Array:
        """Return what multiplies the variance of each row's noise, or its dispersion (n or 1,)."""
        return self.series_noise.at(X) if self.series_noise else np.array([1.0])

    def by_series(self, values: Values, X: Array) -> Values:
        """Turn the likelihood's values (J,) into each row's (n, J), if the series differ."""
        if not self.series_noise:
            return values
        values = self.likelihood._noisier(values, self.series_noise.at(X)[:, None])
        return dict(zip(values, np.broadcast_arrays(*values.values()), strict=True))

    def scale(self, x: Array) -> Scale:
        """Return the map between z and y, or for other than additive noise, between z and f."""
        if self.additive:
            return self.outputs.standardise(x).scale
        return Scale(self.outputs.centre[None, None], self.outputs.unit[None, None], {})

    def log_exposure(self, X: Array) -> Array:
        return np.zeros((len(X), 1)) if self.exposure is None else np.log(X[:, [self.exposure]])

    def sites_of(self, latent: int, x: Array, values: Array, noise: Array) -> Sites:
        """Turn sites (n,) on one latent into those on its zero-mean GP."""
        mean, white = self.latent_means(x)[latent], self.white_variances(x)[latent]
        return Sites((values - mean)[:, None], (noise + white)[:, None, None])

    def convolve_rows(
        self, x: Array, rows: Array | slice, mean: Array, variance: Array, concave: bool = False,
        factor: float = 1.0,
    ) -> Convolved:  # fmt: skip
        """Convolve these training rows' likelihoods, `factor` times as noisy, with z (n, J).

        With `concave`, a mixture's curvature is that of EM's lower bound, which is never positive.
        """
        outputs, likelihood = self.outputs, self.likelihood
        values = likelihood._noisier(self.values(x), factor)
        if self.series_noise:
            values = self.by_series(values, self.X[rows])
        if isinstance(likelihood, _ScaleMixture):
            low, high = (ends[rows] for ends in outputs.intervals(x)[:2])
            spread = variance + outputs.standardise(x).variances[rows]
            return likelihood._convolve_intervals(low, high, mean, spread, values, concave)
        (centre,), (unit,), y = outputs.centre, outputs.unit, outputs.y[rows]
        side = None if outputs.censored is None else outputs.censored[rows]
        f = mean * unit + (centre + self.log_exposure(self.X[rows]))
        log_z, slope, curvature = likelihood._convolve(y, f, variance * unit**2, values, side)
        return Convolved(log_z, slope * unit, curvature * unit**2)

    def log_slopes(self, x: Array) -> Array:
        """Return each row's log Jacobian (n,), which puts its convolution in the units of y."""
        return self.outputs.intervals(x).log_slope[:, 0] if self.additive else np.zeros(len(self.X))

    def tilted(
        self, x: Array, mean: Array, variance: Array, others: Sequence[Array] = ()
    ) -> Tilted:
        """Multiply independent Gaussian latents (n, K) by each row's likelihood.

        `others` are further values of `x`, for which only the normaliser is wanted.
        """
        xs, theta = [x, *others], x[self.link_slots]
        log_z = np.array([self.log_slopes(each) for each in xs])
        tilted = Tilted(log_z, np.empty(mean.shape), np.empty(mean.shape))
        for rows in chunks(len(mean), _CELLS // self.link._n_points(len(self.kernels))):
            linked = partial(self.link._gaussian_sum, mean[rows], variance[rows])
            first = linked(theta)
            for index, each in enumerate(xs):
                own_theta = each[self.link_slots]
                z = first if np.array_equal(own_theta, theta) else linked(own_theta)
                log_terms, slope, curvature = self.convolve_rows(each, rows, z.mean, z.variance)
                total, weights = normalised(log_terms + z.log_weights)
                log_z[index, rows] += total
                if each is x:
                    moments = tilted_moments(z, variance[rows], weights, slope, curvature)
                    tilted.shift[rows], tilted.variance[rows] = moments
        return tilted
