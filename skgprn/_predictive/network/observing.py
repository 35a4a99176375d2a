"""Turn a network's Gaussian values z into its outputs y, each by its own observation model."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from skgprn._model.network.model import NetworkModel
from skgprn._model.network.observers import Observer
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Detail
from skgprn._predictive.latent import check_mean_exists
from skgprn._predictive.mixtures import GaussianMixture, Mixture
from skgprn._predictive.rounding import ExpectedOutput, expected_outputs
from skgprn._predictive.tabulated import TabulatedMixture
from skgprn._runtime import Array
from skgprn.likelihoods import _Counts
from skgprn.warps import Log


@dataclass(frozen=True, eq=False)
class SideBySide(Mixture):
    """One distribution for each output."""

    parts: list[Mixture]

    @property
    def n_rows(self) -> int:
        return self.parts[0].n_rows

    def moments(self) -> tuple[Array, Array]:
        return tuple(np.concatenate([part.moments() for part in self.parts], axis=2))

    def quantiles(self, levels: Array) -> Array:
        return np.concatenate([part.quantiles(levels) for part in self.parts], axis=2)


class Observing:
    """The observation models of a network's outputs, at the hyperparameters `x`."""

    def __init__(self, model: NetworkModel, x: Array) -> None:
        self.model, self.x, self.observers = model, x, model.noise.observers
        self.each = [self.observers.get(j, Observer()) for j in range(len(model.offsets))]

    @cached_property
    def gaussians(self) -> Array:
        """The weights, means and variances (3, M, p) of the Gaussians that are added to z."""
        each = [observer.gaussians() for observer in self.each]
        most = max(own.shape[1] for own in each)
        return np.dstack([np.pad(own, [(0, 0), (0, most - own.shape[1])]) for own in each])

    @cached_property
    def added(self) -> tuple[Array, Array]:
        """The mean and variance (p,) that the likelihoods add to z.

        For counts and the like, the variance is that of the typical site.
        """
        weights, shifts, variances = self.gaussians
        mean = (weights * shifts).sum(axis=0)
        variance = (weights * (variances + (shifts - mean) ** 2)).sum(axis=0)
        for j, observer in self.observers.items():
            if not observer.additive:
                seen = ~np.isnan(self.model.outputs.y[:, j])
                variance[j] = np.median(self.model.cells.site_variance[seen, j])
        return mean, variance

    @cached_property
    def _expected(self) -> dict[int, tuple[Scale, float]]:
        """For each count or rounded output: the scale of its expected y, and a shift of z."""
        model, found = self.model, {}
        scale, noise = model.outputs.standardise(self.x).scale, model.row_noise(self.x)
        for j, observer in enumerate(self.each):
            own, (weights, shifts, variances) = scale.of_output(j), observer.gaussians()
            if own.supports:
                table = expected_outputs(own, weights, shifts, variances + noise[j])
                found[j] = ExpectedOutput([table]).as_scale(), 0.0
            elif isinstance(observer.likelihood, _Counts):
                rate = replace(own, curves={0: (Log(), np.empty((0, 1, 1)))})
                found[j] = rate, own.spread.item() * noise[j] / 2
        return found

    def noise_free(self, scale: Scale) -> tuple[Scale, Array]:
        """Return the scale between the signal and the expected y, and what to add to the signal."""
        offsets = np.zeros(len(self.each))
        if not self._expected:
            return scale, offsets
        shift, spread, curves = scale.shift.copy(), scale.spread.copy(), dict(scale.curves)
        for j, (own, offsets[j]) in self._expected.items():  # noqa: B020
            shift[..., j], spread[..., j], curves[j] = own.shift[0], own.spread[0], own.curves[0]
        return Scale(shift, spread, curves), offsets

    @property
    def is_linear(self) -> bool:
        """Whether y is z plus noise, apart from its unit."""
        outputs = self.model.outputs
        return not (outputs.warps or outputs.supports) and all(o.additive for o in self.each)

    def mixture(self, z: GaussianMixture, noise: bool, detail: Detail) -> Mixture:
        """Return the distribution of y, or without `noise` that of the expected y."""
        if not noise:
            scale, offsets = self.noise_free(z.scale)
            return replace(z, mean=z.mean + offsets, scale=scale)
        for j, observer in self.observers.items():
            if detail < Detail.SHAPE and "dof" in observer.values:
                check_mean_exists(observer.values["dof"], z.scale.of_output(j))
        if detail < Detail.SHAPE and self.is_linear:
            return replace(z, mean=z.mean + self.added[0], variance=z.variance + self.added[1])
        if all(observer.additive for observer in self.each):
            return z.plus_noise(*self.gaussians[:, :, None])
        assert z.weights is not None
        parts: list[Mixture] = []
        for j, (likelihood, values, _) in enumerate(self.each):
            mean, variance, weights = (part[..., [j]] for part in (z.mean, z.variance, z.weights))
            own = GaussianMixture(mean, variance, z.scale.of_output(j), weights)
            if self.each[j].additive:
                parts.append(own.plus_noise(*self.each[j].gaussians()[..., None, None]))
                continue
            f = weights, own.scale.inverse(mean), own.scale.spread**2 * variance
            each = {name: np.full(len(mean), value) for name, value in values.items()}
            weights, mean, variance = (part[..., 0].T for part in f)
            parts.append(TabulatedMixture(likelihood, weights, mean, variance, each))
        return SideBySide(parts)

    def draws(self, z: Array, scale: Scale, noise: bool, rng: np.random.Generator) -> Array:
        """Return y for draws (count, n, p) of z, which are overwritten."""
        if not noise:
            scale, offsets = self.noise_free(scale)
            return scale.inverse(z + offsets)
        for j, (likelihood, values, _) in self.observers.items():
            if self.each[j].additive:
                z[..., j] = likelihood._sample(z[..., j], rng, values)
        y = scale.rounded(scale.inverse(z))
        for j, (likelihood, values, _) in self.observers.items():
            if not self.each[j].additive:
                y[..., j] = likelihood._sample(y[..., j], rng, values)
        return y
