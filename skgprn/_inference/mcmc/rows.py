"""The link and the log likelihood of a latent model's rows at one `x`, with their slopes.

Those that are not built in are differenced. That costs the sampler no exactness, as only their
values enter its Metropolis test.
"""

import math
from typing import Any

import numpy as np

from skgprn._inference.mcmc.trajectory import RowScores, SoftMaximum
from skgprn._model.latent import LatentModel
from skgprn._runtime import Array
from skgprn.likelihoods import Gaussian, NegativeBinomial, Poisson
from skgprn.links import LogSumExp, Sum

DIFFERENCE = 1e-6  # of a standardised value: the root of the rounding error in a sum over rows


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
            self.link = SoftMaximum(link._sign * math.exp(self.theta[0]), bool(link.relative))
        elif type(link) is Sum:
            self.link = SoftMaximum(0.0, False)
        self.y, self.constant = outputs.y, 0.0
        if model.additive:
            (self.y, self.errors), self.constant = outputs.standardise(x)[:2], model.log_jacobian(x)
        else:
            self.offset = outputs.centre[0] + model.log_exposure(model.X)
        if outputs.censored is not None or outputs.supports:
            return
        y = self.y[:, 0].copy()
        if type(likelihood) is Gaussian:
            precision = 1 / (self.errors[:, 0] + self.values["noise"] ** 2)
            self.constant += 0.5 * np.log(precision).sum()
            self.likelihood = RowScores(y, precision, 0.0, 0.0)
        elif type(likelihood) is Poisson or type(likelihood) is NegativeBinomial:
            self.constant = likelihood._log_constant(y, self.values).sum() if self.values else 0.0
            dispersion = float(likelihood._dispersion(self.values))
            self.likelihood = RowScores(y, self.offset[:, 0], outputs.unit[0], dispersion)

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
            return exact.log_z.sum(), exact.slope[:, 0]
        likelihood = model.likelihood
        f = self.offset + model.outputs.unit * (z[:, None] + [0, DIFFERENCE])
        values = likelihood._log_density(self.y, f, self.values)
        if side is not None and (rows := side[:, 0] != 0).any():
            values[rows] = likelihood._log_tail(self.y[rows], f[rows], side[rows], self.values)
        return values[:, 0].sum(), (values[:, 1] - values[:, 0]) / DIFFERENCE
