"""One GP under any likelihood, as a function that an optimiser can climb.

Under Gaussian noise it is the plain or the warped GP (Snelson, Rasmussen and Ghahramani 2003):

    log evidence = log N(warp(y) | mean, K + noise) + Σ log warp'(y).

A row that is not a Gaussian measurement takes part through a Gaussian site, and adds

    log ∫ likelihood · cavity - log ∫ site · cavity.

That is the evidence of expectation propagation. Between its updates, a site and its cavity keep
their distance from the row's warped value, and the site's noise follows the model's. The gradient
is then exact once the sites have settled, and the values can move far before they must be updated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import entr, expit

from skgprn._model.base import Collapsed, Model, Observation
from skgprn._model.latent import NOISE_FLOOR, LatentModel, RowSites
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters
from skgprn._quadrature.convolution import gaussian
from skgprn._runtime import TINY, Array, thinned
from skgprn._solvers import Evidence, Latents, Sites
from skgprn._solvers.selection import MAX_DENSE
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import diagonal
from skgprn.likelihoods import Contaminated, Gaussian, Likelihood, StudentT
from skgprn.links import Sum

_ROUNDING = 5e-16  # a further least noise variance, per row, as a share of the signal's
_AMPLE_NOISE = 1e-3  # of the signal's variance, beside which that is too small to compute
_NARROW = 0.3  # noise deviations: rounding to a shorter step adds under 1% to the variance
_FINE = 0.01  # deviations of y: a shorter step is not worth sites, even where there is no noise
_DIFFERENCE = 1e-5  # a step in the likelihood's and the warp's values


class HeldSites(NamedTuple):
    """Each row's site (n,), relative to its value z and its Gaussian noise s².

    The site is `N(z + shift, share · s² + extra)`, and the cavity `N(z - residual, variance)`.
    A row whose cavity has no variance adds nothing to the evidence but its site. `noise` is s²
    as it was when the site was set. `wild` is the chance that a row is in the tail of its noise.
    """

    shift: Array
    share: Array
    extra: Array
    residual: Array
    variance: Array
    noise: Array
    wild: Array

    @classmethod
    def plain(cls, n: int) -> "HeldSites":
        return cls(np.zeros(n), np.ones(n), *np.zeros((5, n)))


_NO_SITES = HeldSites.plain(1)  # which broadcast to any rows


class ProcessModel(Model, LatentModel):
    """Its prior mean is the mean of the output, unless `means` has the position of a learned one.

    `held` is None where every row is a Gaussian measurement.
    """

    likelihood: Likelihood = Gaussian()
    exposure: int | None = None
    means = link_slots = likelihood_slots = np.empty(0, int)
    held: HeldSites | None = None

    def __init__(self, table: Parameters, X: Array, outputs: Outputs, kernel: BoundKernel) -> None:
        self.table, self.X, self.outputs, self.kernel = table, X, outputs, kernel
        self.link = Sum()._bind(1, outputs.centre[0], outputs.unit[0])
        self.weights = Weights(table.add([[1.0]], free=False))
        learned = any(table.free[list(term.amplitudes)].any() for term in kernel.noise)
        self.floor = NOISE_FLOOR * learned

    @property
    def kernels(self) -> list[BoundKernel]:  # type: ignore[override]
        return [self.kernel]

    @property
    def noise(self) -> BoundKernel | None:  # type: ignore[override]
        return self.kernel if self.additive else None

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return self.held is None

    @property
    def has_tail(self) -> bool:
        return self.additive and type(self.likelihood) is not Gaussian

    @property
    def latents(self) -> Latents:
        return [self.kernel.terms]

    @property
    def positions(self) -> Array:
        own = self.kernel.positions, self.outputs.positions, self.likelihood_slots, self.means
        return np.concatenate(own)

    def on_rows(self, rows: Array) -> Self:
        part = super().on_rows(rows)
        if part is not self and self.held:
            part.held = HeldSites(*(each[rows] for each in self.held))
        return part

    def shaped_like(self, other: "ProcessModel") -> Self:
        """Take over the kernel and the kind of noise of a model on other rows."""
        names = "kernel", "likelihood", "likelihood_slots", "means", "series_noise"
        return self.changed(**{name: getattr(other, name) for name in names})

    def noise_variance(self, x: Array) -> float:
        return self.kernel.noise_variance(x) + self.floor if self.held else self._noise(x)[0]

    def _noise(self, x: Array) -> tuple[float, float, Callable[[float, Array], None]]:
        """Return the noise variance, the part of it that covers rounding errors, and its adjoint.

        Learned noise stays above the rounding error of the Gram matrix, which noise-free data would
        otherwise drive it below, by way of a huge amplitude.
        """
        white = self.kernel.noise_variance(x) + self.floor
        if white > _AMPLE_NOISE * sum([term.variance(x) for term in self.kernel.terms]):
            return white, 0.0, partial(self.kernel.pullback_noise, x)
        rows, is_learned = thinned(self.X, 16), self.floor > 0 or not self.additive
        share = is_learned * _ROUNDING * min(len(self.X), MAX_DENSE) / len(rows)
        signal, signal_pullback = diagonal(self.kernel.terms, x, rows)

        def adjoint(by_noise: float, grad: Array) -> None:
            self.kernel.pullback_noise(x, by_noise, grad)
            signal_pullback(np.full(len(rows), share * by_noise), grad)

        return white + share * signal.sum(), share * signal.sum(), adjoint

    def inexact_rows(self, x: Array) -> Array:
        """Return the rows that are not, or not nearly, Gaussian measurements."""
        if type(self.likelihood) is not Gaussian:
            return np.arange(len(self.X))
        if self.outputs.censored is None and not self.outputs.supports:
            return np.empty(0, int)
        low, high, _ = self.outputs.intervals(x)
        noise = self.noise_variance(x) * self.noise_factors(self.X)[:, None]
        return np.flatnonzero(high - low > np.maximum(_NARROW * np.sqrt(noise), _FINE))

    def measurements(self, x: Array) -> RowSites:
        """Return the rows' values z and Gaussian noise (n,); z is 0 unless the noise is added."""
        factors = self.noise_factors(self.X)
        if not self.additive:
            zeros, dispersion = np.zeros(len(self.X)), self.likelihood._dispersion(self.values(x))
            return RowSites(zeros, zeros + factors * dispersion / self.outputs.unit[0] ** 2)
        values, known = self.outputs.standardise(x)[:2]
        return RowSites(values[:, 0], known[:, 0] + factors * self.noise_variance(x))

    def _held_at(self, x: Array) -> HeldSites:
        """Return the held sites and cavities. Those of intervals stretch with the noise.

        The likelihood of a value beyond a bound depends on its distance in noise deviations alone.
        """
        held = self.held
        if held is None or type(self.likelihood) is not Gaussian or not held.variance.any():
            return held or _NO_SITES
        now, then = held.variance + self.measurements(x).noise, held.variance + held.noise
        ratio = np.divide(now, then, out=np.ones(len(then)), where=held.variance > 0)
        return held._replace(
            shift=held.shift * np.sqrt(ratio),
            extra=held.extra * ratio,
            residual=held.residual * np.sqrt(ratio),
            variance=held.variance * ratio,
        )

    def row_sites(self, x: Array) -> RowSites:
        """Return the sites (n,) on the latent, its mean included."""
        (values, noise), held = self.measurements(x), self._held_at(x)
        return RowSites(values + held.shift, held.share * noise + held.extra)

    def with_sites(
        self, x: Array, rows: Array, sites: RowSites, cavities: RowSites, wild: Any = 0.0
    ) -> Self:
        """Hold these rows' sites and cavities. The other rows are Gaussian measurements."""
        values, noise = (part[rows] for part in self.measurements(x))
        held, kept = HeldSites.plain(len(self.X)), np.minimum(sites.noise, noise)
        held.shift[rows], held.share[rows] = sites.values - values, kept / (noise + TINY)
        held.extra[rows], held.noise[rows], held.wild[rows] = sites.noise - kept, noise, wild
        held.residual[rows], held.variance[rows] = values - cavities.values, cavities.noise
        return self.changed(held=held)

    def convolve_held(
        self, x: Array, rows: Array, cavities: RowSites, wild: Array | None = None
    ) -> tuple[Array, Array]:
        """Return these rows' log normalisers, slopes and curvatures (3, n), and their `wild`.

        Under `Contaminated` noise they are those of EM's lower bound for the given `wild`.
        """
        mean, variance = cavities.values[:, None], cavities.noise[:, None]
        if not isinstance(self.likelihood, Contaminated):
            return np.array(self.convolve_rows(x, rows, mean, variance))[:, :, 0], 0 * mean[:, 0]
        values = self.by_series(self.values(x), self.X[rows])
        rate, shift, scale = (values[f"error_{name}"] for name in ("rate", "shift", "scale"))
        plain = self.changed(likelihood=Gaussian(), likelihood_slots=rows[:0])
        both = np.hstack([mean, mean + shift]), np.hstack([variance, variance + scale**2])
        usual, tail = np.array(plain.convolve_rows(x, rows, *both)).transpose(2, 0, 1)
        usual[0] += np.log1p(-rate).ravel()
        tail[0] += np.log(rate).ravel()
        wild = expit(tail[0] - usual[0]) if wild is None else wild
        bound = (1 - wild) * usual + wild * tail
        bound[0] += entr(wild) + entr(1 - wild)
        return bound, wild

    def _correction(self, x: Array) -> float:
        """Return what the rows' true likelihoods add to the evidence of their sites."""
        if self.held is None or not self.held.variance.any():
            return 0.0
        held, rows = self._held_at(x), np.flatnonzero(self.held.variance)
        values, noise = (part[rows] for part in self.measurements(x))
        residual, variance = held.residual[rows], held.variance[rows]
        if isinstance(self.likelihood, StudentT):
            # With the cavities held, less noise would pass ever more rows to the tail at no cost.
            # In truth they widen as it falls. This term has no slope where the sites were set.
            variance = variance + np.minimum(noise - held.noise[rows], 0) ** 2 / held.noise[rows]
        cavities = RowSites(values - residual, variance)
        true = self.convolve_held(x, rows, cavities, held.wild[rows])[0][0]
        noise = held.share[rows] * noise + held.extra[rows]
        sites = gaussian(residual + held.shift[rows], variance + noise).log_z
        total = true.sum() + self.log_slopes(x)[rows].sum() - sites.sum()
        if self.additive:  # the Gaussian part has counted the warp's slope at these rows
            total -= self.outputs.standardise(x).log_slopes[rows].sum()
        return float(total)

    def collapse(self, x: Array) -> Collapsed:
        (white, rounding, noise_pullback), held = self._noise(x), self._held_at(x)
        correction = constant = self._correction(x)
        constant += sum([own.log_occam for own in (self.series_noise, self.kernel.signal) if own])
        if self.additive:
            data, factors = self.outputs.standardise(x), self.noise_factors(self.X)
            values, noise = data.values[:, 0], data.variances[:, 0] + factors * white
            constant, share = constant + data.log_jacobian, held.share
            if self.held:
                values, noise = values + held.shift, share * noise + held.extra
        else:
            values, share, factors = held.shift, _NO_SITES.share, _NO_SITES.share
            own_noise = self.row_sites(x).noise
            noise = own_noise + white

        def adjoint(evidence: Evidence, grad: Array) -> None:
            assert evidence.noise_gradient is not None
            by_values, by_sites = -evidence.alpha, evidence.noise_gradient[:, 0, 0]
            by_noise = share * by_sites
            noise_pullback((factors * by_noise).sum(), grad)
            if len(self.means):
                grad[self.means] -= by_values.sum()
            if np.count_nonzero(self.table.free[self.outputs.positions]):
                data.adjoint(by_values, by_noise[:, None], grad)
            for position in self.row_positions if self.held else ():
                if self.table.free[position]:
                    moved = x + _DIFFERENCE * (np.arange(len(x)) == position)
                    change: Any = self._correction(moved) - correction
                    if self.additive:
                        stretched = self._held_at(moved)
                        change += by_sites @ (stretched.extra - held.extra)
                        change += by_values[:, 0] @ (stretched.shift - held.shift)
                    else:
                        change += by_sites @ (self.row_sites(moved).noise - own_noise)
                    grad[position] += change / _DIFFERENCE

        values, noise = values - self.latent_means(x), np.maximum(noise, rounding)
        return Collapsed(Sites(values[:, None], noise[:, None, None]), constant, adjoint)

    def observation(self, x: Array) -> Observation:
        noise = np.array([self._noise(x)[0]])
        return Observation(self.latent_means(x), np.zeros(1), noise, self.scale(x))
