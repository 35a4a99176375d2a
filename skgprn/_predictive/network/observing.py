"""Turn a network's Gaussian values z into its outputs y, each by its own observation model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from skgprn._arrays import Array
from skgprn._model.network.model import NetworkModel
from skgprn._model.network.observers import Observer
from skgprn._model.outputs import Scale
from skgprn._predictive.base import Detail
from skgprn._predictive.mixtures import IDENTITY, ONE, GaussianMixture, Mixture, SideBySide
from skgprn._predictive.output import Output, check_mean_exists
from skgprn._predictive.rates import mixture_with_linear_top, with_linear_top
from skgprn.likelihoods import StudentT


class Observing:
    """The observation models of a network's outputs, at the hyperparameters `x`."""

    def __init__(self, model: NetworkModel, x: Array) -> None:
        self.model, self.x, self.observers = model, x, model.noise.observers
        self.each = [self.observers.get(j, Observer()) for j in range(len(model.offsets))]
        self.scale = model.outputs.standardise(x).scale
        # Whether y is z plus noise, apart from its unit.
        self.is_linear = self.scale.is_linear and all(observer.additive for observer in self.each)

    @cached_property
    def _outputs(self) -> dict[int, Output]:
        """The outputs that have a support or their own likelihood. The others are z, unwarped."""
        special, scale = {*self.observers, *self.scale.supports}, self.scale
        noise = self.model.row_noise(self.x) if special else ONE
        return {j: Output(*self.each[j][:2], scale.of_output(j), noise[j]) for j in sorted(special)}

    @cached_property
    def added(self) -> Array:
        """The mean and variance (2, p) that the likelihoods add to z.

        For counts and the like, the variance is that of the typical site.
        """
        mean, variance = moments = np.zeros((2, len(self.each)))
        for j, observer in self.observers.items():
            weights, shifts, variances = observer.gaussians()
            mean[j] = weights @ shifts
            variance[j] = weights @ (variances + (shifts - mean[j]) ** 2)
            if not observer.additive:
                seen = ~np.isnan(self.model.outputs.y[:, j])
                variance[j] = np.median(self.model.cells.site_variance[seen, j])
        return moments

    def mixture(self, z: GaussianMixture, noise: bool, detail: Detail) -> Mixture:
        """Return the distribution of y, or without `noise` that of the noise-free function."""
        if self.is_linear and noise and detail < Detail.SHAPE:  # all the outputs at once
            for likelihood, values, *_ in self.observers.values():
                if isinstance(likelihood, StudentT):
                    check_mean_exists(values["dof"], z.scale)
            return replace(z, mean=z.mean + self.added[0], variance=z.variance + self.added[1])
        if (self.is_linear and not noise) or not self._outputs:
            return z
        parts: list[Any] = [z.of_output(j) for j in range(len(self.each))]
        for j, output in self._outputs.items():
            parts[j] = (output.observed if noise else output.expected)(
                self._limited(j, parts[j]), detail
            )
        return SideBySide(parts)

    def _limited(self, j: int, z: GaussianMixture) -> GaussianMixture:
        """Give output j's log rate its linear top, if it has one."""
        if (limit := self.each[j].rate_limit) == np.inf:
            return z
        scale = self._outputs[j].scale
        f = GaussianMixture(
            z.weights, scale.inverse(z.mean), scale.spread**2 * z.variance, IDENTITY
        )
        f = mixture_with_linear_top(f, limit, split=True)
        return GaussianMixture(
            f.weights, scale.forward(f.mean)[0], f.variance / scale.spread**2, scale
        )

    def observe(self, z: Array, scale: Scale, rng: Generator | None = None) -> Array:
        """Return the noise-free function at values z (draws, n, p), or with `rng` a draw of y."""
        y = scale.inverse(z)
        for j, output in self._outputs.items():
            own, own_scale = z[..., [j]], scale.of_output(j)
            if (limit := self.each[j].rate_limit) < np.inf:
                own = own_scale.forward(with_linear_top(y[..., [j]], limit))[0]
            if rng:
                y[..., [j]] = output.draws(own, own_scale, output.values, rng, ONE)
            else:
                y[..., [j]] = output.expected_scale(own_scale).inverse(own)
        return y
