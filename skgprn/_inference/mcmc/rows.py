"""The link and the log likelihood of a latent model's rows at one `x`, with their slopes.

The slopes of a link or likelihood that has no compiled form are finite differences. The sampler is
still exact, as only the values enter its Metropolis test.
"""

import math
from typing import Any

import numpy as np

from skgprn._arrays import Array
from skgprn._inference.isolated import isolated_log_density
from skgprn._inference.mcmc.trajectory import RowScores, SoftMaximum
from skgprn._model.latent import LatentModel
from skgprn.likelihoods import Gaussian, NegativeBinomial, Poisson
from skgprn.links import LogSumExp, Sum

DIFFERENCE = 1e-6  # the finite difference: about the root of the rounding error in a sum of rows


class RowTerms:
    """Two functions of all rows, in the form that `trajectory` calls:

    - `link(F, τ)` maps latents (K, n) to z, its slopes in them, and its slope in τ, which is a
      change in the log scale of a log-sum-exp.
    - `likelihood(z)` returns the log likelihood less `constant`, and its slopes (n,).

    `y` is on the scale of z if the noise is added to z, and otherwise 0.
    """

    def __init__(self, model: LatentModel, x: Array) -> None:
        self.model, self.x, outputs = model, x, model.outputs
        self.values = model.by_series(model.values(x), model.X)
        self.y = outputs.standardise(x).values[:, 0] if model.additive else np.zeros(len(model.X))
        self.offset = outputs.centre[0] + model.log_exposure(model.X)
        log_slopes = model.log_slopes(x)
        self.log_isolated = isolated_log_density(model, x) - log_slopes
        self.link = self._link()
        self.likelihood, constant = self._likelihood()
        self.constant = constant + log_slopes.sum()

    def total(self, F: Array) -> tuple[float, Array]:
        """Return the log likelihood, and its slopes in the latents."""
        z, by_latents, _ = self.link(F, 0.0)
        value, scores = self.likelihood(z)
        return value + self.constant, by_latents * scores

    def _link(self) -> Any:
        link = self.model.link
        if isinstance(link, LogSumExp):
            scale = link._sign * math.exp(self.x[self.model.link_slots[0]])
            return SoftMaximum(scale, bool(link.relative), (link.gap or math.inf) / link.unit_)
        return SoftMaximum(0.0, False, math.inf) if isinstance(link, Sum) else self._any_link

    def _likelihood(self) -> tuple[Any, float]:
        """Return the likelihood, compiled if it can be, and the constant that it leaves out."""
        likelihood, outputs = self.model.likelihood, self.model.outputs
        is_plain = outputs.censored is None and not outputs.supports
        if is_plain and type(likelihood) is Gaussian:
            variances = outputs.standardise(self.x).variances + self.values["noise"] ** 2
            constants = -0.5 * np.log(2 * np.pi * variances[:, 0])
            fields = self.y, variances[:, 0], self.offset[:, 0], 0.0
        elif is_plain and (type(likelihood) is Poisson or type(likelihood) is NegativeBinomial):
            constants = likelihood._log_constant(outputs.y, self.values)[:, 0]
            dispersions = np.zeros(outputs.y.shape) + likelihood._dispersion(self.values)
            fields = outputs.y[:, 0].copy(), dispersions[:, 0], self.offset[:, 0], outputs.unit[0]
        else:
            return self._any_likelihood, 0.0
        return RowScores(*fields, self.log_isolated - constants), constants.sum()

    def _any_link(self, F: Array, tau: float) -> tuple[Array, Array, Array]:
        perturbed = F[:, None] + DIFFERENCE * np.eye(len(F), len(F) + 1, 1)[:, :, None]
        z = self.model.link._standardised(perturbed, self.x[self.model.link_slots])
        return z[0], (z[1:] - z[0]) / DIFFERENCE, np.zeros(len(z[0]))

    def _any_likelihood(self, z: Array) -> tuple[float, Array]:
        model, outputs = self.model, self.model.outputs
        if model.additive:
            exact = model.convolve_rows(self.x, slice(None), z[:, None], np.zeros(()))
            terms, slopes = exact.log_z[:, 0], exact.slope[:, 0]
        else:
            f = self.offset + outputs.unit * (z[:, None] + [0, DIFFERENCE])
            both = model.likelihood._log_terms(outputs.y, f, outputs.censored, self.values)
            terms, slopes = both[:, 0], (both[:, 1] - both[:, 0]) / DIFFERENCE
        mixed = np.logaddexp(terms, self.log_isolated)
        return mixed.sum(), slopes * np.exp(terms - mixed)
