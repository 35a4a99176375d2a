"""The log-sum-exp model as a function of `x`, and the sites that stand in for its rows."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from skgprn._likelihoods.log_sum_exp import Likelihood, soft_maximum
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn.kernels._bound import BoundKernel

_RIDGE = 1e-5


class RowSites(NamedTuple):
    """Gaussian stand-ins for the rows' likelihoods, in `F + eta_slope · (change of η)`."""

    precision: Array  # (n, K, K)
    linear: Array  # (n, K)
    eta_slope: Array  # (n, K)


@dataclass(frozen=True, eq=False)
class LogSumExpModel:
    """The first component is the background, with mean `x[levels[0]]`.

    Each other one has its mean `x[levels[k]]` of its own amplitudes below that of the data, so the
    share of rows where it shows does not change with its amplitude.
    """

    table: Parameters
    X: Array
    components: list[BoundKernel]
    levels: Array
    log_eta: int
    likelihood: Likelihood

    @property
    def free(self) -> Array:
        spread = [] if self.likelihood.spread is None else [self.likelihood.spread]
        own = np.array([*self.levels, self.log_eta, *spread])
        positions = np.concatenate([*(component.positions for component in self.components), own])
        return positions[self.table.free[positions]]

    def event_amplitudes(self, x: Array) -> list[float]:
        return [sum(term.variance(x) for term in c.terms) ** 0.5 for c in self.components[1:]]

    def means(self, x: Array) -> Array:
        return x[self.levels] * [1.0, *(-amplitude for amplitude in self.event_amplitudes(x))]

    def pull_means(self, x: Array, by_means: Array, grad: Array) -> None:
        grad[self.levels[0]] += by_means[0]
        for k, amplitude in enumerate(self.event_amplitudes(x), 1):
            level, by_mean = self.levels.item(k), by_means.item(k)
            grad[level] -= by_mean * amplitude
            by_variance = -0.5 * by_mean * x.item(level) / (amplitude + 1e-300)
            for term in self.components[k].terms:
                term.pull_variance(by_variance * term.variance(x), grad)

    def sites(self, x: Array, latents: Array) -> RowSites:
        """Return the sites that match the likelihood around draws (S, n, K)."""
        (n_draws, n, n_components), eta = latents.shape, np.exp(x[self.log_eta])
        precision = np.zeros((n, n_components, n_components))
        slopes, presence, squares, by_eta = np.zeros((4, n, n_components))
        for F in latents:
            z, shares = soft_maximum(F, eta)
            weighted = shares * self.likelihood.information(z, x)[:, None] / n_draws
            precision += weighted[:, :, None] * shares[:, None]
            by_eta += weighted * ((z - np.einsum("nk,nk->n", shares, F)) / eta)[:, None]
            slopes += shares * self.likelihood.total(z, x, np.zeros(len(x)))[1][:, None] / n_draws
            presence += shares / n_draws
            squares += shares**2 / n_draws
        own = np.einsum("nkk->nk", precision)
        own += _RIDGE + 1e-6 * own
        eta_slope = np.linalg.solve(precision, by_eta[:, :, None])[:, :, 0]
        # A component that is on in only some of the draws must be free to leave: a weaker site.
        firmness = np.clip(1.1 * presence**2 / (squares + 1e-300), 0.4, 1.0)
        precision *= firmness[:, :, None] * firmness[:, None]
        linear = np.einsum("nkl,nl->nk", precision, latents.mean(axis=0)) + slopes
        return RowSites(precision, linear, eta_slope)
