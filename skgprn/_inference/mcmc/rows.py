"""The link and the log likelihood of a latent model's rows at one `x`, with their slopes.

The slopes of a link or likelihood that has no compiled form are finite differences. The sampler is
still exact, as only the values enter its Metropolis test.
"""

import math
from typing import Any

import numpy as np

from skgprn._inference.isolated import isolated_log_density
from skgprn._inference.mcmc.trajectory import RowScores, SoftMaximum
from skgprn._model.latent import LatentModel
from skgprn._runtime import Array
from skgprn.likelihoods import Gaussian, NegativeBinomial, Poisson
from skgprn.links import LogSumExp, Sum

DIFFERENCE = 1e-6  # the finite difference: about the root of the rounding error in a sum of rows


class RowTerms:
    """`link` maps latents (K, n) to z and its slopes; `likelihood` z to a sum and its slopes.

    `constant` is what that sum leaves out, and `y` is on the scale of z if the noise is additive.
    """

    link: Any
    likelihood: Any

    def __init__(self, model: LatentModel, x: Array) -> None:
        self.model, self.theta, self.values = model, x[model.link_slots], model.values(x)
        self.x, link, likelihood, outputs = x, model.link, model.likelihood, model.outputs
        self.link, self.likelihood = self._any_link, self._any_likelihood
        if type(link) is LogSumExp:
            scale, gap = link._sign * math.exp(self.theta[0]), (link.gap or math.inf) / link.unit_
            self.link = SoftMaximum(scale, bool(link.relative), gap)
        elif type(link) is Sum:
            self.link = SoftMaximum(0.0, False)
        self.y, self.constant = outputs.y, 0.0
        if model.additive:
            (self.y, self.errors), self.constant = outputs.standardise(x)[:2], model.log_jacobian(x)
        else:
            self.offset = outputs.centre[0] + model.log_exposure(model.X)
        self.floor = isolated_log_density(model, x) - model.log_slopes(x)
        if outputs.censored is not None or outputs.supports:
            return
        y = self.y[:, 0].copy()
        if type(likelihood) is Gaussian:
            precision = 1 / (self.errors[:, 0] + self.values["noise"] ** 2)
            constants = 0.5 * np.log(precision / (2 * np.pi))
            self.likelihood = RowScores(y, precision, 0.0, 0.0, self.floor - constants)
        elif type(likelihood) is Poisson or type(likelihood) is NegativeBinomial:
            constants, offset = likelihood._log_constant(y, self.values), self.offset[:, 0]
            dispersion, floor = float(likelihood._dispersion(self.values)), self.floor - constants
            self.likelihood = RowScores(y, offset, outputs.unit[0], dispersion, floor)
        else:
            return
        self.constant += constants.sum()

    def total(self, F: Array) -> tuple[float, Array]:
        """Return the log likelihood, and its slopes in the latents."""
        z, shares = self.link(F)
        value, scores = self.likelihood(z)
        return value + self.constant, shares * scores

    def _any_link(self, F: Array) -> tuple[Array, Array]:
        perturbed = F[:, None] + DIFFERENCE * np.eye(len(F), len(F) + 1, 1)[:, :, None]
        z = self.model.link._standardised(perturbed, self.theta)
        return z[0], (z[1:] - z[0]) / DIFFERENCE

    def _any_likelihood(self, z: Array) -> tuple[float, Array]:
        model, side = self.model, self.model.outputs.censored
        if model.additive:
            exact = model.convolve_rows(self.x, slice(None), z[:, None], np.zeros(()))
            return self._with_isolated(exact.log_z[:, 0], exact.slope[:, 0])
        likelihood = model.likelihood
        f = self.offset + model.outputs.unit * (z[:, None] + [0, DIFFERENCE])
        values = likelihood._log_density(self.y, f, self.values)
        if side is not None and (rows := side[:, 0] != 0).any():
            values[rows] = likelihood._log_tail(self.y[rows], f[rows], side[rows], self.values)
        return self._with_isolated(values[:, 0], (values[:, 1] - values[:, 0]) / DIFFERENCE)

    def _with_isolated(self, terms: Array, slopes: Array) -> tuple[float, Array]:
        mixed = np.logaddexp(terms, self.floor)
        return mixed.sum(), slopes * np.exp(terms - mixed)
