"""The update of scalar Gaussian sites in expectation propagation, or EP (Minka 2001).

A *site* `N(value, noise)` stands in for one row's likelihood. Its *cavity* `N(m, v)` is the
posterior of the row's latent under all the other sites, and the cavity times the true likelihood is
the *tilted* distribution. Let g and c be the slope and the curvature in m of the log of its
normaliser. Then cavity times site has the tilted mean and variance if

    value = m + g (v + noise),    noise = -1 / c - v.

That noise can be negative, and the solvers need it positive. So each caller bounds it in the way
that suits its likelihoods, and the mean alone always matches.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._model.latent import RowSites

SETTLED = 0.01  # sites have converged when `SiteUpdate.change` is below this
_SHRINK, _GROW = 0.5, 1.2  # the factors on the step of a site that oscillates, and of any other


def cavity_of(sites: RowSites, residual: Array, total: Array, least: float = 1e-9) -> RowSites:
    """Return the cavities, given the sites' leave-one-out residuals and those residuals' variances.

    A cavity's variance is a difference, so it is kept above the share `least` of the `total`.
    """
    return RowSites(sites.values - residual, np.maximum(total - sites.noise, least * total))


def matching_mean(cavity: RowSites, slope: Array, noise: Array) -> RowSites:
    """Return the sites of this noise under which each marginal has the tilted mean."""
    return RowSites(cavity.values + slope * (cavity.noise + noise), noise)


def damped(old: RowSites, new: RowSites, step: Array | float) -> RowSites:
    """Go the share `step` of the way from the old sites to the new, in natural parameters."""
    of_old, of_new = (1 - step) / old.noise, step / new.noise
    precision = of_old + of_new
    return RowSites((of_old * old.values + of_new * new.values) / precision, 1 / precision)


class SiteUpdate:
    """Successive damped updates of the same sites, all at once.

    Each site takes a share of its update, its *step*, which starts at `first` and never exceeds
    `longest`. The step shrinks whenever an update takes back over half of the one before.

    The attributes describe the last update before damping. `shift` is each marginal mean's move, in
    deviations, and `sharpening` the rise in its log precision. `change` is their root mean square.
    """

    def __init__(self, first: float = 1.0, longest: float = 1.0) -> None:
        self.steps, self.longest, self.shift = np.array(first), longest, np.zeros(())

    def __call__(
        self, cavity: RowSites, old: RowSites, slope: Array, precision: Array, shortest: float = 0.0
    ) -> RowSites:
        """Move the sites towards this precision and the tilted mean, by at least `shortest`."""
        mean, variance = cavity
        marginal = 1 / variance + 1 / old.noise
        shift = variance * (slope - (old.values - mean) / (variance + old.noise)) * marginal**0.5
        oscillates = shift * self.shift < -0.5 * self.shift**2
        steps = self.steps * np.where(oscillates, _SHRINK, _GROW)
        self.steps, self.shift = steps.clip(shortest, self.longest), shift
        self.sharpening = np.log((1 / variance + precision) / marginal)
        self.change = np.sqrt(np.mean(shift**2 + self.sharpening**2 / 4))
        return damped(old, matching_mean(cavity, slope, 1 / precision), self.steps)
