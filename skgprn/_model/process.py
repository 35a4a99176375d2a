"""One GP under any likelihood, as an objective for the optimiser.

Under Gaussian noise it is the plain or the warped GP (Snelson, Rasmussen and Ghahramani 2003):

    log evidence = log N(warp(y) | mean, K + noise) + Σ log warp'(y).

A row that is not a Gaussian measurement takes part through a Gaussian site, and adds

    log ∫ likelihood · cavity - log ∫ site · cavity.

That is the evidence of expectation propagation. Between its updates the sites are *held*: a site
and its cavity keep their distance from the row's warped value, and the site's noise follows the
model's. The gradient is then exact once the sites have converged, and the hyperparameters can move
far before the sites must be updated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import entr, expit

from skgprn._arrays import TINY, Array, thinned
from skgprn._model.base import Collapsed, Model, Observation
from skgprn._model.latent import NOISE_FLOOR, LatentModel, RowSites
from skgprn._model.network.weights import Weights
from skgprn._model.outputs import Outputs
from skgprn._parameters import Parameters, nudged
from skgprn._quadrature.convolution import Convolved, gaussian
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
_DIFFERENCE = 1e-5  # the finite difference in the parameters of the likelihood and the warp


class HeldSites(NamedTuple):
    """Each row's site (n,), relative to its value z and its Gaussian noise s².

    The site is `N(z + shift, share · s² + extra)`, and the cavity `N(z - residual, variance)`.
    A row whose cavity has no variance adds nothing to the evidence but its site. `noise` is s²
    as it was when the site was set. `tail_chance` is the probability that a row is in the tail of
    `Contaminated` noise.
    """

    shift: Array
    share: Array
    extra: Array
    residual: Array
    variance: Array
    noise: Array
    tail_chance: Array

    @classmethod
    def plain(cls, n: int) -> "HeldSites":
        """Return the sites of n Gaussian measurements."""
        return cls(np.zeros(n), np.ones(n), *np.zeros((5, n)))


class ProcessModel(Model, LatentModel):
    """Its prior mean is the mean of the output, unless `means` has the position of a learned one.

    `held` is None where every row is a Gaussian measurement.
    """

    likelihood: Likelihood = Gaussian()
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
        white = self.kernel.noise_variance(x) + self.floor
        return white if self.held else white + self._jitter(x, white)[0]

    def _jitter(self, x: Array, white: float) -> tuple[float, Callable[[float, Array], None]]:
        """Return a noise variance that covers the Gram matrix's rounding errors, and its adjoint.

        Noise-free data would otherwise drive the noise below those, by way of a huge amplitude.
        Noise that the user fixed gets none.
        """
        is_fixed = self.additive and not self.floor
        if is_fixed or white > _AMPLE_NOISE * sum([term.variance(x) for term in self.kernel.terms]):
            return 0.0, lambda by_jitter, grad: None
        rows = thinned(self.X, 16)
        shares = np.full(len(rows), _ROUNDING * min(len(self.X), MAX_DENSE) / len(rows))
        signal, pullback = diagonal(self.kernel.terms, x, rows)
        return shares @ signal, lambda by_jitter, grad: pullback(by_jitter * shares, grad)

    def needs_sites(self, x: Array) -> bool:
        return not self.is_exact or len(self.inexact_rows(x)) > 0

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

    def _held_at(self, noise: Array) -> HeldSites:
        """Return the held sites and cavities, where the rows' Gaussian noise is now `noise`.

        Those of intervals stretch with the noise, since the likelihood of a value beyond a bound
        depends only on its distance in noise deviations.
        """
        held = self.held
        assert held
        if type(self.likelihood) is not Gaussian:
            return held
        now, then = held.variance + noise, held.variance + held.noise
        ratio = np.divide(now, then, out=np.ones(len(then)), where=held.variance > 0)
        return held._replace(
            shift=held.shift * np.sqrt(ratio),
            extra=held.extra * ratio,
            residual=held.residual * np.sqrt(ratio),
            variance=held.variance * ratio,
        )

    def row_sites(self, x: Array) -> RowSites:
        """Return the sites (n,) on the latent, its mean included."""
        values, noise = measured = self.measurements(x)
        if self.held is None:
            return measured
        held = self._held_at(noise)
        return RowSites(values + held.shift, held.share * noise + held.extra)

    def with_sites(
        self, x: Array, rows: Array, sites: RowSites, cavities: RowSites, tail_chance: Any = 0.0
    ) -> Self:
        """Hold these rows' sites and cavities. The other rows are Gaussian measurements."""
        values, noise = self.measurements(x).on_rows(rows)
        held, kept = HeldSites.plain(len(self.X)), np.minimum(sites.noise, noise)
        held.shift[rows], held.share[rows] = sites.values - values, kept / (noise + TINY)
        held.extra[rows], held.noise[rows] = sites.noise - kept, noise
        held.residual[rows], held.variance[rows] = values - cavities.values, cavities.noise
        held.tail_chance[rows] = tail_chance
        return self.changed(held=held)

    def convolve_held(
        self, x: Array, rows: Array, cavities: RowSites, tail_chance: Array | None = None
    ) -> tuple[Convolved, Array]:
        """Convolve these rows' likelihoods with their cavities (n,); also return `tail_chance`.

        Under `Contaminated` noise the convolution is EM's lower bound for that chance of being in
        the tail. By default the chance is the posterior one, for which the bound is tight.
        """
        mean, variance = cavities.values[:, None], cavities.noise[:, None]
        if not isinstance(self.likelihood, Contaminated):
            convolved = self.convolve_rows(x, rows, mean, variance)
            return Convolved(*(part[:, 0] for part in convolved)), np.zeros(len(rows))
        values = self.by_series(self.values(x), self.X[rows])
        rate, shift, scale = (values[f"error_{name}"] for name in ("rate", "shift", "scale"))
        plain = self.changed(likelihood=Gaussian(), likelihood_slots=rows[:0])
        both = np.hstack([mean, mean + shift]), np.hstack([variance, variance + scale**2])
        usual, tail = np.array(plain.convolve_rows(x, rows, *both)).transpose(2, 0, 1)
        usual[0] += np.log1p(-rate).ravel()
        tail[0] += np.log(rate).ravel()
        chance = expit(tail[0] - usual[0]) if tail_chance is None else tail_chance
        log_z, slope, curvature = (1 - chance) * usual + chance * tail
        return Convolved(log_z + entr(chance) + entr(1 - chance), slope, curvature), chance

    def _held_constant(self, x: Array) -> float:
        """Return what the log Jacobian and the true likelihoods add to the sites' evidence."""
        (values, noise), log_slopes = self.measurements(x), np.zeros(len(self.X))
        held = self._held_at(noise)
        rows = np.flatnonzero(held.variance)
        if self.additive:
            log_slopes = self.outputs.standardise(x).log_slopes
        total = log_slopes.sum() - log_slopes[rows].sum()
        if not len(rows):
            return total
        variance = held.variance
        if isinstance(self.likelihood, StudentT):
            # With the cavities held, less noise would pass ever more rows to the tail at no cost.
            # In truth they widen as it falls. This term has no slope where the sites were set.
            variance = variance + np.minimum(noise - held.noise, 0) ** 2 / (held.noise + TINY)
        cavities = RowSites(values - held.residual, variance).on_rows(rows)
        true = self.convolve_held(x, rows, cavities, held.tail_chance[rows])[0].log_z
        spread = variance + held.share * noise + held.extra
        of_sites = gaussian((held.residual + held.shift)[rows], spread[rows]).log_z
        return total + (true + self.log_slopes(x)[rows] - of_sites).sum()

    def sites(self, x: Array) -> Sites:
        """Return the sites of `collapse`, without the convolutions that its constant needs."""
        if self.held is None:
            return self.collapse(x).sites
        (values, noise), jitter = self.row_sites(x), self._jitter(x, self.noise_variance(x))[0]
        return self.sites_of(0, x, values, noise + jitter)

    def collapse(self, x: Array) -> Collapsed:
        white = self.kernel.noise_variance(x) + self.floor
        jitter, jitter_adjoint = self._jitter(x, white)
        if self.held is None:
            data, factors = self.outputs.standardise(x), self.noise_factors(self.X)
            noise = np.maximum(data.variances[:, 0] + factors * (white + jitter), jitter)
            sites = Sites(data.values - self.latent_means(x), noise[:, None, None])
            constant = data.log_jacobian
        else:
            rows, constant = self.row_sites(x), self._held_constant(x)
            sites = self.sites_of(0, x, rows.values, rows.noise + jitter)

        def adjoint(evidence: Evidence, grad: Array) -> None:
            assert evidence.noise_gradient is not None
            by_values, by_noise = -evidence.alpha, evidence.noise_gradient[:, 0, 0]
            by_white = by_noise.sum() if self.held else (factors * by_noise).sum()
            jitter_adjoint(by_white, grad)
            if len(self.means):
                grad[self.means] -= by_values.sum()
            if self.held is None or not self.additive:  # otherwise it is among the row positions
                self.kernel.pullback_noise(x, by_white, grad)
            if self.held:
                for position in self.free_row_positions:
                    moved = nudged(x, position, _DIFFERENCE)
                    of_sites = np.subtract(self.row_sites(moved), rows)
                    change = by_values[:, 0] @ of_sites[0] + by_noise @ of_sites[1]
                    grad[position] += (change + self._held_constant(moved) - constant) / _DIFFERENCE
            elif np.count_nonzero(self.table.free[self.outputs.positions]):
                data.adjoint(by_values, by_noise[:, None], grad)

        occam = sum([own.log_occam for own in (self.series_noise, self.kernel.signal) if own])
        return Collapsed(sites, constant + occam, adjoint)

    def observation(self, x: Array) -> Observation:
        noise = np.array([self.noise_variance(x)])
        return Observation(self.latent_means(x), np.zeros(1), noise, self.scale(x))
