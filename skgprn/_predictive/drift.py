"""Doubt about an output's link to the nodes, in gaps where only other outputs were measured.

Few rows can seem to fix that link, since a spare node or a chance fit hides how it changes. So the
output's weights and mean may drift, by about its own spread over the range of the inputs. Where
it was measured the data rule that out. Only the variance of the drift counts, and only its excess
over what complete data would leave.
"""

from collections.abc import Iterator

import numpy as np

from skgprn._inference.network import NetworkModel
from skgprn._linalg import symmetric_root
from skgprn._runtime import Array
from skgprn._search.subsets import subset
from skgprn._solvers import Posterior
from skgprn._solvers.inducing import InducingBasis, choose_inducing
from skgprn.kernels._terms import Terms

_RANK = 16
_ROWS = 4000
_NEGLIGIBLE = 0.05  # of the noise variance


class Drift:
    """The drift has the kernel `terms` at `values`.

    `gaps` has each output that needs any, with the root and the floor of its variance.
    """

    def __init__(
        self, model: NetworkModel, x: Array, posterior: Posterior, terms: Terms, values: Array
    ) -> None:
        rows = subset(model.X, model.outputs.y, _ROWS)
        X, seen = model.X[rows], ~np.isnan(model.outputs.y[rows])
        self.basis = InducingBasis(terms, values, choose_inducing(terms, values, X, 0.0, _RANK)[0])
        nodes = posterior.means(X)[0].T
        signal = model.shares(x)[0]
        self.sizes = np.sqrt(signal.sum(axis=0)[: len(nodes)] / (signal.sum() + 1e-300))
        self.sizes /= np.sqrt((nodes**2).mean(axis=1)) + 1e-3
        features = self._features(X, nodes)
        noises = model.row_noise(x)
        # In this basis the posterior for complete data is diagonal, whatever the noise.
        strengths, axes = np.linalg.eigh(features.T @ features)
        features = features @ axes
        self.gaps: list[tuple[int, Array, float]] = []
        for j in np.flatnonzero(~seen.all(axis=0)):
            own, noise = features[seen[:, j]], noises[j]
            covariance = np.linalg.inv(np.eye(len(axes)) + own.T @ own / noise)
            root = symmetric_root(covariance - np.diag(noise / (noise + strengths.clip(0))))
            excess = ((features @ root) ** 2).sum(axis=1)
            # A row left out at random is no gap, and the network's own variance covers it.
            leverage = np.einsum("nm,nm->n", own @ covariance, own) / noise
            left_out = excess[seen[:, j]] + noise * leverage**2 / (1 - leverage).clip(1e-9)
            floor = float(np.quantile(left_out, 0.75))
            if (excess[~seen[:, j]] - floor).clip(0).mean() > _NEGLIGIBLE * noise:
                self.gaps.append((int(j), axes @ root, floor))

    def _features(self, X: Array, nodes: Array) -> Array:
        """Return (..., n, m) for the nodes' means (q, ..., n)."""
        scaled = np.moveaxis(nodes[: len(self.sizes)], 0, -1) * self.sizes
        inputs = np.concatenate([scaled, np.ones((*scaled.shape[:-1], 1))], axis=-1)
        products = inputs[..., None] * self.basis.features(X)[0][:, None]
        return products.reshape(*inputs.shape[:-1], -1)

    def roots(self, X: Array, nodes: Array) -> Iterator[tuple[int, Array]]:
        """Yield each output with a root (..., n, r) of its drift's covariance between the rows."""
        features = self._features(X, nodes)
        for j, root, floor in self.gaps:
            loads = features @ root
            variance = np.einsum("...r,...r->...", loads, loads)[..., None]
            yield j, loads * np.sqrt((1 - floor / (variance + 1e-300)).clip(0))
