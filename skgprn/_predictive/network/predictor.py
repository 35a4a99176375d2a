"""The predictive distribution of a regression network, `y = μ + W (f + node noise) + g + noise`.

Given the weights W and the scale of the noise, a row is Gaussian. So it is a mixture over posterior
draws, or over fixed draws of variational weights, times a quadrature rule for that scale. The last
two axes of the arrays are these components and the rows.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from skgprn._inference.network_noise import Cavity, volatility_solver
from skgprn._model.base import Observation
from skgprn._model.network.model import NetworkModel
from skgprn._model.network.rows import apply, diagonal_matrix
from skgprn._model.network.weights import VariationalWeights
from skgprn._model.outputs import Scale
from skgprn._predictive.base import CELLS, Conditioned, Detail, Predictor, resample_states
from skgprn._predictive.covariances import as_correlation, total_covariance, with_deviations
from skgprn._predictive.latent import LatentPredictor, check_mean_exists
from skgprn._predictive.mixtures import GaussianMixture, Mixture
from skgprn._predictive.network.conditioning import NodeMixture, PerOutput
from skgprn._predictive.network.observing import Observing
from skgprn._predictive.network.private import PrivateProcess
from skgprn._runtime import TINY, Array, chunks
from skgprn._solvers import Sites, Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.likelihoods import StudentT

_WEIGHT_DRAWS = 128  # for each row; a draw costs as much as a prediction with constant weights
_MANY_OUTPUTS = 50  # from this many outputs, only a quarter of those draws are taken
_SAME = 1e-7  # the relative difference that float32 makes to a value


class NetworkPredictor(Conditioned, Predictor):
    """Predicts p outputs from q nodes, which include the outputs' private GPs.

    `separate` has the private GPs that version 0.2.0 solved apart; q does not count those.
    """

    def __init__(
        self,
        model: NetworkModel,
        solver: Solver,
        states: Array,
        separate: dict[int, PrivateProcess] | None = None,
        volatility: LatentPredictor | None = None,
    ) -> None:
        super().__init__(solver, states)
        self.model, self.separate, self.volatility = model, separate or {}, volatility
        self.p, self.q = len(model.offsets), len(model.private) + len(model.nodes)
        *parts, scales = zip(*map(model.observation, states), strict=True)
        offsets, node_noise, output_noise = (np.array(part).T[:, :, None] for part in parts)
        self.observed = Observation(offsets, node_noise, output_noise, Scale.stack(list(scales)))
        self.observing = Observing(model, self.x)

    @classmethod
    def of(
        cls,
        model: NetworkModel,
        x: Array,
        choice: SolverChoice,
        separate: dict[int, PrivateProcess] | None = None,
    ) -> "NetworkPredictor":
        """Return the predictor of an optimum."""
        scales = None
        if volatility := model.noise.volatility:
            solvers = [volatility_solver(volatility, choice)]
            scales = LatentPredictor.of(volatility.model, solvers, volatility.x[None])
        return cls(model, model.solver(x, choice), x[None], separate, scales)

    @property
    def x(self) -> Array:
        """The hyperparameters to report: the optimum, or the median of the draws."""
        return np.median(self.states, axis=0)

    @property
    def solver_name(self) -> str:
        """The name of the nodes' solver, or if no node has a GP, of the first private GP's."""
        gps = (
            []
            if self.model.latents
            else [gp.predictor.most_probable for gp in self.separate.values()]
        )
        return gps[0].solver_name if gps else self.solver.name

    def processes(self, noise: bool = False) -> list[Conditioned]:
        inner = [gp.predictor for gp in self.separate.values()]
        inner += [self.volatility] if noise and self.volatility else []
        return [self, *(process for predictor in inner for process in predictor.processes())]

    def sites(self, state: int) -> Sites:
        return self.model.collapse(self.states[state]).sites

    @cached_property
    def _noise_rule(self) -> list[Array]:
        """A quadrature rule (J, 1) over the scale of a row's noise.

        Its parts are the log weights, the variance factors of Student-t noise, and the normal
        scores of the volatility u.
        """
        dof = self.model.noise.dof
        log_weights, scales, scores = np.zeros(1), np.ones(1), np.zeros(1)
        if dof < np.inf:
            log_weights, scales = StudentT()._widths(1.0, dof=dof)
        if self.volatility:  # the heavy tails smooth a coarse rule
            scores = np.linspace(-3.6, 3.6, 7) if dof < np.inf else np.linspace(-5, 5, 31)
        weights = np.add.outer(log_weights, log_softmax(-(scores**2) / 2))
        grid = weights, *np.meshgrid(scales, scores, indexing="ij")
        return [part.reshape(-1, 1) for part in grid]

    @cached_property
    def _normals(self) -> dict[Detail, Array]:
        """Fixed standard normal draws (p, q, J, 1) for the weights; 2 q give exact moments."""
        normals = dict.fromkeys(Detail, np.zeros((self.p, self.q, 1, 1)))
        if isinstance(self.model.weights, VariationalWeights):
            count = _WEIGHT_DRAWS // (1 if self.p < _MANY_OUTPUTS else 4)
            if (n_scales := len(self._noise_rule[0])) > 1:  # each scale gets a few of its own
                count = count // 16 * n_scales
            for detail, needed in (Detail.MOMENTS, 2 * self.q), (Detail.SHAPE, count):
                normals[detail] = _whitened_normals(needed, self.p, self.q)[..., None]
        return normals

    def log_scale(self, X: Array) -> tuple[Array, Array]:
        """Return the mean and the deviation (n,) of the volatility u."""
        if not self.volatility:
            return np.zeros(1), np.zeros(1)
        return tuple(self.volatility.moments(X, False)[..., 0])

    def expected_noise(self, X: Array) -> Observation:
        """Return the noise with its expected scale at each row."""
        (mean, deviation), dof = self.log_scale(X), self.model.noise.dof
        heavy = StudentT()._variance(1.0, dof=dof) if dof < np.inf else 1.0
        return _scaled(self.observed, min(heavy, 1e100) * np.exp(mean + deviation**2 / 2))

    def weight_moments(self, X: Array) -> tuple[Array, Array]:
        """Return the weights' means and variances (p, q, states, n or 1)."""
        moments = [self.model.weights.at(x, X)[:2] for x in self.states]
        means = np.stack([mean for mean, _ in moments], axis=2)
        variance = np.zeros(means.shape) if moments[0][1] is None else moments[0][1][:, :, None]
        return self.model.with_private(means), self.model.with_private(variance, 0.0)

    def node_batches(
        self, X: Array, detail: Detail, width: int = 1
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield `latent_batches`, padded with zeros for the nodes that are only noise."""
        n_scales = len(self._noise_rule[0]) if detail == Detail.SHAPE else 1
        n_components = len(self.states) * max(self._normals[detail].shape[2], n_scales)
        cells = n_components * (self.q + 1) * (self.p + self.q) + width
        for rows, mean, covariance in self.latent_batches(X, cells, detail > Detail.MEAN):
            if len(mean) < self.q:
                pad, rest = (0, self.q - len(mean)), [(0, 0)] * 2
                mean, covariance = np.pad(mean, [pad, *rest]), np.pad(covariance, [pad, pad, *rest])
            yield rows, mean, covariance

    def separate_moments(self, X: Array, detail: Detail) -> Array:
        """Return the means and variances (2, p, 1, n) of the private GPs in `separate`."""
        moments = np.zeros((2, self.p, 1, len(X)))
        for j, process in self.separate.items():
            moments[:, j, 0] = process.moments(X, detail)
        return moments

    def batches(
        self, X: Array, detail: Detail, width: int = 1
    ) -> Iterator[tuple[slice, NodeMixture]]:
        """Yield batches of rows with their nodes, leaving the caller `width` numbers a row."""
        for outer in chunks(len(X), 2 * CELLS // self.p):  # private GPs are faster in large batches
            private = self.separate_moments(X[outer], detail)
            for inner, mean, covariance in self.node_batches(X[outer], detail, width):
                rows = slice(outer.start + inner.start, outer.start + inner.stop)
                yield rows, self._nodes(X[rows], mean, covariance, private[..., inner], detail)

    def _nodes(
        self, X: Array, mean: Array, spread: Array, private: Array, detail: Detail
    ) -> NodeMixture:
        (W, variance), normals = self.weight_moments(X), self._normals[detail]
        if normals.shape[2] > 1:
            W = W + np.sqrt(variance) * normals
        observed, log_weights = self.observed, np.zeros((W.shape[2], 1))
        if detail == Detail.SHAPE and self.model.noise.scales_rows:
            log_weights, scales, scores = self._noise_rule
            centre, deviation = self.log_scale(X)
            count, scales = len(scales), scales * np.exp(centre + deviation * scores)
            if len(self.states) > 1:
                arrays = W, mean, spread, *observed[:3]
                W, mean, spread, *noises = (array.repeat(count, -2) for array in arrays)
                observed = Observation._make([*noises, observed.scale.repeated(count)])
            copies = max(W.shape[2] // count, 1), 1
            observed = _scaled(observed, np.tile(scales, copies))
            log_weights = np.tile(log_weights, copies)
        elif detail == Detail.MOMENTS:
            observed = self.expected_noise(X)
        total, observers = spread + diagonal_matrix(observed.node_noise), self.model.noise.observers
        by_signal, by_noise = self.weight_uncertainty(X, mean[:, 0])
        signal_variance = private[1] + (by_signal**2).sum(axis=1)[:, None]
        own = PerOutput(private[0], signal_variance, by_noise[:, None])
        return NodeMixture(W, mean, spread, mean, total, observed, own, observers, log_weights)

    @cached_property
    def _weight_root(self) -> Array:
        """R (p, r, q + 1), where Rᵀ R is the covariance of each output's weights and mean."""
        if self.model.weight_covariance is None:
            return np.zeros((self.p, 0, self.q + 1))
        values, vectors = np.linalg.eigh(self.model.weight_covariance)
        return np.sqrt(values.clip(0))[:, :, None] * vectors.mT

    def weight_uncertainty(self, X: Array, nodes: Array) -> tuple[Array, Array]:
        """Return what the uncertainty of the constant weights adds, at these nodes' means (q, n).

        That is a root (p, r, n) of each output's covariance between the rows, and a variance
        (p, n or 1) that comes with the node noise.
        """
        root = self._weight_root
        by_signal = root[:, :, :-1] @ nodes + root[:, :, -1:]
        if not root.size:
            return by_signal, np.zeros((self.p, 1))
        node_noise = self.expected_noise(X).node_noise[:, 0]
        return by_signal, (root[:, :, :-1] ** 2).sum(axis=1) @ node_noise

    def _given(self, nodes: NodeMixture, X: Array, given: Array | None) -> NodeMixture:
        """Condition the nodes on the given cells; codes for a missing value are ignored."""
        if given is None:
            return nodes
        given = given.copy()
        for j, codes in self.model.codes.items():
            given[np.isclose(given[:, [j]], codes, _SAME, 0).any(axis=1), j] = np.nan
        counted, sites = self._counted(X, given)
        new, old = np.where(counted, np.nan, given), np.where(counted, given, np.nan)
        return nodes.given(new, old, sites)

    @cached_property
    def _row_index(self) -> dict[bytes, list[int]]:
        index: dict[bytes, list[int]] = {}
        for position, row in enumerate(self.model.X + 0.0):  # the sum turns -0.0 into 0.0
            index.setdefault(row.tobytes(), []).append(position)
        return index

    def _counted(self, X: Array, given: Array) -> tuple[Array, PerOutput]:
        """Return a mask (n, p) of the given cells that were training data, and their sites."""
        outputs, matched_rows = self.model.outputs, np.zeros(len(X), int)
        counted = np.zeros(given.shape, bool)
        for i, row in enumerate(X + 0.0):
            same_X = self._row_index.get(row.tobytes())
            if same_X:
                known = outputs.y[same_X]
                same = np.abs(known - given[i]) <= _SAME * np.abs(known)
                agrees = (same | np.isnan(known + given[i])).all(axis=1)
                best = np.argmax(agrees * same.sum(axis=1))
                counted[i], matched_rows[i] = same[best] & agrees[best], same_X[best]
        cells, known = self.model.cells, outputs.standardise(self.states[0]).variances[matched_rows]
        shift = cells.private_mean[matched_rows] + cells.site_shift[matched_rows]
        variance = known + cells.private_variance[matched_rows] + cells.site_variance[matched_rows]
        return counted, PerOutput(shift.T[:, None], variance.T[:, None], np.zeros(1))

    def mixtures(
        self, X: Array, noise: bool, given: Array | None = None, detail: Detail = Detail.SHAPE
    ) -> Iterator[Mixture]:
        scale, dof = self.observed.scale, self.model.noise.dof
        if noise and detail < Detail.SHAPE and dof < np.inf:
            check_mean_exists(dof, scale)
        needed = Detail.SHAPE if given is not None or not self.observing.is_linear else detail
        for rows, nodes in self.batches(X, needed):
            known = None if given is None else given[rows]
            yield self.observing.mixture(
                self._given(nodes, X[rows], known).values(noise), noise, detail
            )

    def leave_one_out(self) -> list[Array]:
        """Return each output's means and deviations (2, n), given all the other cells."""
        model, each = self.model, np.zeros((2, len(self.states), len(self.model.X), self.p))
        for state, x in enumerate(self.states):
            residuals = model.residuals(x, self.solver)
            for j in range(self.p):
                cavity = Cavity.of(model, x, residuals, j)
                each[:, state, :, j][:, cavity.rows] = cavity[1:]
        weights = np.full(each[0].shape, 1 / len(self.states))
        z = GaussianMixture(each[0], each[1] + TINY, self.observed.scale, weights)
        moments = np.array(self.observing.mixture(z, True, Detail.MOMENTS).moments())
        return [moments[:, ~np.isnan(y), j] for j, y in enumerate(model.outputs.y.T)]

    def log_density_of_given(self, X: Array, given: Array) -> Array:
        """Return the log density (n,) of the given cells, except those that were training data."""
        out, counted = np.zeros(len(X)), self._counted(X, given)[0]
        new = np.flatnonzero((~np.isnan(given) & ~counted).any(axis=1))
        for some, prior in self.batches(X[new], Detail.SHAPE) if len(new) else ():
            rows = new[some]
            out[rows] = self._given(prior, X[rows], given[rows]).log_mass() - prior.log_mass()
        return out

    def log_density(
        self, X: Array, y: Array, given: Array | None = None, censored: Array | None = None
    ) -> Array:
        out = np.empty(len(X))
        for rows, prior in self.batches(X, Detail.SHAPE):
            known, sides = (None if table is None else table[rows] for table in (given, censored))
            nodes = self._given(prior, X[rows], known)
            out[rows] = nodes.log_mass(nodes.update(y[rows], sides).log_density) - nodes.log_mass()
        return np.where(np.isnan(y).all(axis=1), 0.0, out)

    def _joint(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return one state's means (p, n) and covariances (p, n, n) on the standardised scale."""
        model, x, n_signal = self.model, self.states[state], len(self.solver.latents)
        (mean, spread), weights = self.posterior(state).joint(X), model.weights.at(x, X)
        nodes, covariance = mean[0].T, np.zeros((self.p, len(X), len(X)))
        W = np.broadcast_to(model.with_private(weights.mean), (self.p, self.q, len(X)))
        for k in range(n_signal):
            crosses = np.ascontiguousarray(spread[:, k].transpose(2, 0, 1))
            node = k - len(model.private)
            for j in range(self.p):
                mixed = np.einsum("lim,lm->im", crosses, W[j, :n_signal])
                covariance[j] += W[j, k, :, None] * mixed
                if weights.variance is not None and node >= 0:
                    second = crosses[k] + np.outer(nodes[k], nodes[k])
                    covariance[j] += model.weights.covariance(x, X, j, node) * second
        for j, process in self.separate.items():
            covariance[j] += process.covariance(X)
        all_nodes = np.pad(nodes, [(0, self.q - n_signal), (0, 0)])
        by_signal, by_noise = self.weight_uncertainty(X, all_nodes)
        covariance += by_signal.mT @ by_signal
        offsets, node_noise, output_noise = (part[:, state] for part in self.expected_noise(X)[:3])
        if noise:
            squares = W**2
            if weights.variance is not None:
                squares += model.with_private(weights.variance, 0.0)
            shift, added = (part[:, None] for part in self.observing.added)
            offsets, variances = offsets + shift, np.einsum("pii->pi", covariance)
            variances += apply(squares, node_noise) + output_noise + by_noise + added
        private = self.separate_moments(X, Detail.MEAN)[0, :, 0]
        return offsets + private + apply(W[:, :n_signal], nodes), covariance

    def _unwarped(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return `_joint` in the units of y."""
        mean, covariance = self._joint(state, X, noise)
        scale = self.model.observation(self.states[state]).scale
        if self.observing.is_linear:
            covariance *= scale.spread.T**2
            return scale.inverse(mean.T[None])[0].T, covariance
        scale, offsets = (scale, 0.0) if noise else self.observing.noise_free(scale)
        mixture = GaussianMixture(
            mean.T[None] + offsets, np.einsum("pii->ip", covariance)[None], scale
        )
        centre, deviation = mixture.moments()
        correlation = mixture.unwarp_correlation(as_correlation(covariance), "ip,jp->pij")
        return centre.T, with_deviations(correlation, deviation.T)

    def covariance(self, X: Array, noise: bool) -> tuple[Array, Array]:
        count = len(self.states)
        each = (self._unwarped(state, X, noise) for state in range(count))
        mean, covariance = total_covariance(each, np.full(count, 1 / count))
        if not self.observing.is_linear:
            # `_joint` takes z as Gaussian; the marginals do not, so their moments are better.
            mean, deviation = self.moments(X, noise).mT
            covariance = with_deviations(covariance, deviation)
        return mean, covariance

    def sample(self, X: Array, count: int, rng: np.random.Generator, noise: bool) -> Array:
        model, out = self.model, np.zeros((count, len(X), self.p))
        sizes = np.full((count, len(X)), float(noise))
        if noise and self.volatility:
            sizes *= np.exp(self.volatility.sample(X, count, rng, False)[:, :, 0] / 2)
        if noise and (dof := model.noise.dof) < np.inf:
            sizes *= np.sqrt(dof / rng.chisquare(dof, sizes.shape))
        for j, process in self.separate.items():
            out[:, :, j] = process.draws(X, count, rng)
        if model.weight_covariance is not None:
            means = np.hstack([nodes[:, 0] for _, nodes, _ in self.node_batches(X, Detail.MEAN)])
            by_signal, by_noise = self.weight_uncertainty(X, means)
            out += (rng.standard_normal((self.p, count, self.q + 1)) @ by_signal).transpose(1, 2, 0)
            out += noise * np.sqrt(by_noise.T) * rng.standard_normal(out.shape)
        for state, which in resample_states(np.ones(len(self.states)), count, rng):
            x, size = self.states[state], sizes[which]
            offsets, node_noise, output_noise, scale = model.observation(x)
            nodes = np.sqrt(node_noise)[:, None, None] * size
            nodes *= rng.standard_normal(nodes.shape)
            if model.latents:
                drawn = self.latent_draws(state, X, len(which), rng)
                nodes[: len(model.latents)] += drawn.transpose(2, 0, 1)
            W = model.with_private(model.weights.draws(x, X, len(which), rng))
            z = out[which] + offsets + apply(W, nodes).transpose(1, 2, 0)
            z += np.sqrt(output_noise) * size[:, :, None] * rng.standard_normal(z.shape)
            out[which] = self.observing.draws(z, scale, noise, rng)
        return out


def _whitened_normals(count: int, groups: int, size: int) -> Array:
    """Return fixed antithetic draws (groups, size, count), exactly white within each group."""
    half = np.random.default_rng(0).standard_normal((groups, count // 2, size))
    if groups * size <= count // 2:
        joint = np.linalg.qr(half.transpose(1, 0, 2).reshape(count // 2, -1))[0]
        half = joint.reshape(-1, groups, size).transpose(1, 0, 2) * np.sqrt(count // 2)
    elif size <= count // 2:
        half = np.linalg.qr(half)[0] * np.sqrt(count // 2)
    return np.concatenate([half, -half], axis=1).mT


def _scaled(observed: Observation, scale: Array) -> Observation:
    return observed._replace(
        node_noise=observed.node_noise * scale, output_noise=observed.output_noise * scale
    )
