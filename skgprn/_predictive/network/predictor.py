"""The predictive distribution of a regression network, `y = μ + W (f + node noise) + g + noise`.

Given the weights W and the scale of the noise, a row is Gaussian. So it is a mixture over posterior
draws, or over fixed draws of variational weights, times a quadrature rule for that scale. The last
two axes of the arrays are these components and the rows.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy.special import log_softmax

from skgprn._arrays import Array
from skgprn._inference.network_noise import volatility_solver
from skgprn._model.base import Observation
from skgprn._model.network.model import NetworkModel
from skgprn._model.network.rows import apply, diagonal_matrix
from skgprn._model.network.weights import VariationalWeights
from skgprn._model.outputs import Scale
from skgprn._predictive.base import CELLS, Conditioned, Detail, Predictor, Request
from skgprn._predictive.covariances import transformed
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.mixtures import Mixture
from skgprn._predictive.network.conditioning import NodeMixture, PerOutput
from skgprn._predictive.network.observing import Observing
from skgprn._predictive.network.private import PrivateProcess
from skgprn._predictive.output import check_mean_exists
from skgprn._solvers import Sites, Solver
from skgprn._solvers.selection import SolverChoice
from skgprn.likelihoods import StudentT

Separate = dict[int, PrivateProcess]

_WEIGHT_DRAWS = 128  # for each row; a draw costs as much as a prediction with constant weights
_MANY_OUTPUTS = 50  # from this many outputs, only a quarter of those draws are taken
_SAME = 1e-7  # the relative difference that float32 makes to a value
_SPLIT_COST, _SPLIT_TABLE_COST = 50, 4000  # numbers that a split Gaussian takes up


class NetworkPredictor(Conditioned, Predictor):
    """Predicts p outputs from q nodes, which include the outputs' private GPs.

    `observed` has the states' offsets and noise variances, (p or q, S, 1). `separate` has the
    private GPs that version 0.2.0 solved apart; q does not count those.
    """

    def __init__(
        self,
        model: NetworkModel,
        solver: Solver,
        states: Array,
        separate: Separate | None = None,
        volatility: LatentPredictor | None = None,
    ) -> None:
        self.model, self.solver, self.states = model, solver, states
        self.separate, self.volatility = separate or {}, volatility
        self.n_outputs, self.q = len(model.offsets), len(model.private) + len(model.nodes)
        self.weights = np.full(len(states), 1 / len(states))
        *parts, scales = zip(*map(model.observation, states), strict=True)
        offsets, node_noise, output_noise = (np.array(part).T[:, :, None] for part in parts)
        self.observed = Observation(offsets, node_noise, output_noise, Scale.stack(list(scales)))
        self.observing = Observing(model, self.x)
        self.has_exact_covariance = self.observing.is_linear

    @classmethod
    def of(
        cls, model: NetworkModel, x: Array, choice: SolverChoice, separate: Separate | None = None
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
        if self.model.latents or not self.separate:
            return self.solver.name
        return next(iter(self.separate.values())).predictor.most_probable.solver_name

    def processes(self, noise: bool = False) -> list[Conditioned]:
        inner = [gp.predictor for gp in self.separate.values()]
        inner += [self.volatility] if noise and self.volatility else []
        return [self, *(process for predictor in inner for process in predictor.processes())]

    def sites(self, state: int) -> Sites:
        return self.model.sites(self.states[state])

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
    def _normals(self) -> Array:
        """Fixed standard normal draws (p, q, J, 1) for variational weights; else a single zero."""
        if not isinstance(self.model.weights, VariationalWeights):
            return np.zeros((1, 1, 1, 1))
        count = _WEIGHT_DRAWS // (1 if self.n_outputs < _MANY_OUTPUTS else 4)
        if (n_scales := len(self._noise_rule[0])) > 1:  # each scale gets a few of its own
            count = count // 16 * n_scales
        return _whitened_normals(count, self.n_outputs, self.q)[..., None]

    def log_scale(self, X: Array) -> tuple[Array, Array]:
        """Return the mean and deviation (n or 1,) of u, the log factor on the noise's variance."""
        if not self.volatility:
            return np.zeros(1), np.zeros(1)
        return tuple(self.volatility.moments(X, False)[..., 0])

    def expected_noise(self, X: Array) -> Observation:
        """Return `observed`, with the noise's variances at their expected size for each row."""
        (mean, deviation), dof = self.log_scale(X), self.model.noise.dof
        heavy = StudentT()._variance(1.0, dof=dof) if dof < np.inf else 1.0
        return _scaled(self.observed, min(heavy, 1e100) * np.exp(mean + deviation**2 / 2))

    def weight_moments(self, X: Array) -> tuple[Array, Array]:
        """Return the weights' means and variances (p, q, states, n or 1)."""
        moments = [self.model.weights.at(x, X)[:2] for x in self.states]
        means = np.stack([mean for mean, _ in moments], axis=2)
        variance = np.zeros(means.shape) if moments[0][1] is None else moments[0][1][:, :, None]
        return self.model.with_private(means), self.model.with_private(variance, 0.0)

    @cached_property
    def _weight_root(self) -> Array:
        """R (p, r, q + 1), where Rᵀ R is the covariance of each output's weights and mean."""
        if self.model.weight_covariance is None:
            return np.zeros((self.n_outputs, 0, self.q + 1))
        values, vectors = np.linalg.eigh(self.model.weight_covariance)
        return np.sqrt(values.clip(0))[:, :, None] * vectors.mT

    @cached_property
    def constant_weight_variance(self) -> Array:
        """The posterior variances (p, q) of the constant part of the weights."""
        return (self._weight_root[:, :, :-1] ** 2).sum(axis=1)

    def _weight_errors(self, nodes: Array) -> Array:
        """Return what the constant weights' errors add to the signal, for nodes' means (K, n).

        It is a root (p, r, n) of each output's covariance between the rows.
        """
        return self._weight_root[:, :, : len(nodes)] @ nodes + self._weight_root[:, :, -1:]

    def separate_moments(self, X: Array, detail: Detail) -> Array:
        """Return the means and variances (2, p, 1, n) of the private GPs in `separate`."""
        moments = np.zeros((2, self.n_outputs, 1, len(X)))
        for j, process in self.separate.items():
            moments[:, j, 0] = process.moments(X, detail)
        return moments

    def rows_at(self, detail: Detail, more: int = 0) -> int:
        """Return the rows in a batch, if the caller holds `more` numbers for each component."""
        count = len(self.states)
        if detail == Detail.SHAPE:
            count *= max(self._normals.shape[2], len(self._noise_rule[0]))
        return CELLS // (count * ((self.q + 1) * (self.n_outputs + self.q) + more))

    def batches(self, X: Array, detail: Detail, size: int) -> Iterator[tuple[slice, NodeMixture]]:
        """Yield `size` rows at a time, with their nodes."""
        private = self.separate_moments(X, detail)
        for rows, mean, spread in self.latent_batches(X, size, detail > Detail.MEAN):
            if len(mean) < self.q:  # the last nodes are only noise
                pad, rest = (0, self.q - len(mean)), [(0, 0)] * 2
                mean, spread = np.pad(mean, [pad, *rest]), np.pad(spread, [pad, pad, *rest])
            yield rows, self._nodes(X[rows], mean, spread, private[..., rows], detail)

    def _nodes(
        self, X: Array, mean: Array, spread: Array, private: Array, detail: Detail
    ) -> NodeMixture:
        """Join the nodes' posterior with the weights and the noise.

        For the moments, one Gaussian for each state is enough, and the weights' variances are added
        in closed form. For the shape, there is one for each draw of W and scale of the noise.
        """
        W, weight_variance = self.weight_moments(X)
        observed = self.expected_noise(X) if detail > Detail.MEAN else self.observed
        # Only an optimum has a covariance of its constant weights, so the first state will do.
        own_signal = private[1] + (self._weight_errors(mean[:, 0]) ** 2).sum(axis=1)[:, None]
        own_noise = apply(self.constant_weight_variance, observed.node_noise[:, :1])
        if detail == Detail.MOMENTS:
            squares = mean**2 + np.einsum("kk...->k...", spread)
            own_signal = own_signal + apply(weight_variance, squares)
            own_noise = own_noise + apply(weight_variance, observed.node_noise)
        elif detail == Detail.SHAPE:
            W = W + np.sqrt(weight_variance) * self._normals
        log_weights = np.zeros((W.shape[2], 1))
        if detail == Detail.SHAPE and self.model.noise.scales_rows:
            # Each state takes every scale of the noise, and draws of W take the scales in turn.
            (log_weights, scales, scores), observed = self._noise_rule, self.observed
            centre, deviation = self.log_scale(X)
            count, scales = len(scales), scales * np.exp(centre + deviation * scores)
            if len(self.states) > 1:
                arrays = W, mean, spread, *observed[:3]
                W, mean, spread, *noises = (array.repeat(count, -2) for array in arrays)
                observed = Observation._make([*noises, observed.scale.repeated(count)])
            copies = max(W.shape[2] // count, 1), 1
            observed = _scaled(observed, np.tile(scales, copies))
            log_weights = np.tile(log_weights, copies)
        total, observers = spread + diagonal_matrix(observed.node_noise), self.model.noise.observers
        own = PerOutput(private[0], own_signal, own_noise)
        return NodeMixture(W, mean, spread, mean, total, observed, own, observers, log_weights)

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
        """The positions of the training rows, by their X."""
        index: dict[bytes, list[int]] = {}
        for position, row in enumerate(self.model.X + 0.0):  # the sum turns -0.0 into 0.0
            index.setdefault(row.tobytes(), []).append(position)
        return index

    def _counted(self, X: Array, given: Array) -> tuple[Array, PerOutput]:
        """Return a mask (n, p) of the given cells that were training data, and their sites.

        A row is matched with the training row at the same X that shares the most values with it,
        among those that contradict none.
        """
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

    def _node_detail(self, request: Request) -> Detail:
        """Return the detail needed of the nodes: all, unless y is linear in them."""
        is_linear = request.given is None and self.observing.is_linear
        return request.detail if is_linear else Detail.SHAPE

    def batch_size(self, request: Request) -> int:
        """Return far fewer rows if a count's Gaussians may be split at its limit, and tabulated."""
        n_limited = sum(observer.rate_limit < np.inf for observer in self.observing.each)
        cost = _SPLIT_TABLE_COST if request.detail == Detail.SHAPE else _SPLIT_COST
        return self.rows_at(self._node_detail(request), n_limited * cost)

    def mixtures(self, request: Request, size: int) -> Iterator[Mixture]:
        if request.noise and request.detail < Detail.SHAPE and self.model.noise.dof < np.inf:
            check_mean_exists(self.model.noise.dof, self.observed.scale)
        for rows, nodes in self.batches(request.X, self._node_detail(request), size):
            X, noise, given, detail = request.on_rows(rows)
            yield self.observing.mixture(self._given(nodes, X, given).values(noise), noise, detail)

    def log_density_of_given(self, X: Array, given: Array) -> Array:
        """Return the log density (n,) of the given cells, except those that were training data."""
        out, counted = np.zeros(len(X)), self._counted(X, given)[0]
        new = np.flatnonzero((~np.isnan(given) & ~counted).any(axis=1))
        if len(new):
            for some, prior in self.batches(X[new], Detail.SHAPE, self.rows_at(Detail.SHAPE)):
                rows = new[some]
                out[rows] = self._given(prior, X[rows], given[rows]).log_mass() - prior.log_mass()
        return out

    def log_density(self, X: Array, y: Array, given: Array | None, censored: Array | None) -> Array:
        out = np.empty(len(X))
        for rows, prior in self.batches(X, Detail.SHAPE, self.rows_at(Detail.SHAPE)):
            known, sides = (None if table is None else table[rows] for table in (given, censored))
            nodes = self._given(prior, X[rows], known)
            out[rows] = nodes.log_mass(nodes.update(y[rows], sides).log_density) - nodes.log_mass()
        return np.where(np.isnan(y).all(axis=1), 0.0, out)

    def _joint(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        """Return one state's means (p, n) and covariances (p, n, n) of z.

        For independent w and f, `Cov(w f, w' f') = E[w] E[w'] Cov(f, f') + Cov(w, w') E[f f']`.
        """
        model, x, p = self.model, self.states[state], self.n_outputs
        (mean, spread), weights = self.posterior(state).joint(X), model.weights.at(x, X)
        nodes, W = mean[0].T, np.broadcast_to(model.with_private(weights.mean), (p, self.q, len(X)))
        errors, of_gps = self._weight_errors(nodes), W[:, : len(nodes)]
        covariance = errors.mT @ errors
        for k in range(len(nodes)):
            node = k - len(model.private)  # among the shared nodes, whose weights may vary
            crosses = np.ascontiguousarray(spread[:, k].transpose(2, 0, 1))
            for j in range(p):
                covariance[j] += W[j, k, :, None] * np.einsum("lim,lm->im", crosses, of_gps[j])
                if weights.variance is not None and node >= 0:
                    second = crosses[k] + np.outer(nodes[k], nodes[k])
                    covariance[j] += model.weights.covariance(x, X, j, node) * second
        for j, process in self.separate.items():
            covariance[j] += process.covariance(X)
        offsets, node_noise, output_noise = (part[:, state] for part in self.expected_noise(X)[:3])
        if noise:
            squares = W**2 + self.constant_weight_variance[:, :, None]
            if weights.variance is not None:
                squares += model.with_private(weights.variance, 0.0)
            shift, added = self.observing.added[:, :, None]
            offsets, variances = offsets + shift, np.einsum("pii->pi", covariance)
            variances += apply(squares, node_noise) + output_noise + added
        private = self.separate_moments(X, Detail.MEAN)[0, :, 0]
        return offsets + private + apply(of_gps, nodes), covariance

    def state_covariance(self, state: int, X: Array, noise: bool) -> tuple[Array, Array]:
        mean, covariance = self._joint(state, X, noise)
        scale = self.model.observation(self.states[state]).scale
        if self.has_exact_covariance:
            covariance *= scale.spread.T**2
            return scale.inverse(mean.T)[0].T, covariance
        if noise:
            return transformed(lambda z: unwarped(z.mT, scale).mT, mean, covariance)
        return transformed(lambda z: self.observing.observe(z.mT, scale).mT, mean, covariance)

    def draws(self, state: int, X: Array, n_draws: int, rng: Generator, noise: bool) -> Array:
        model, x, normal = self.model, self.states[state], rng.standard_normal
        offsets, node_noise, output_noise, scale = model.observation(x)
        sizes = np.full((n_draws, len(X)), float(noise))  # the factor on the noise's deviations
        if noise and self.volatility:
            sizes *= np.exp(self.volatility.sample(X, n_draws, rng, False)[:, :, 0] / 2)
        if noise and (dof := model.noise.dof) < np.inf:
            sizes *= np.sqrt(dof / rng.chisquare(dof, sizes.shape))
        nodes = np.sqrt(node_noise)[:, None, None] * sizes * normal((self.q, *sizes.shape))
        if model.latents:
            signal = self.latent_draws(state, X, n_draws, rng).transpose(2, 0, 1)
            nodes[: len(signal)] += signal
        z = apply(model.with_private(model.weights.draws(x, X, n_draws, rng)), nodes)
        z += np.sqrt(output_noise)[:, None, None] * sizes * normal(z.shape)
        for j, process in self.separate.items():
            z[j] += process.draws(X, n_draws, rng)
        if model.weight_covariance is not None:
            errors = self._weight_errors(self.latent_means(state, X))
            z += normal((len(z), n_draws, self.q + 1)) @ errors
            variance = apply(self.constant_weight_variance, self.expected_noise(X).node_noise)
            z += noise * np.sqrt(variance[:, :1]) * normal(z.shape)
        return self.observing.observe(offsets + z.transpose(1, 2, 0), scale, rng if noise else None)


def unwarped(z: Array, scale: Scale) -> Array:
    """Return the y of values z (..., n, p) that include their noise."""
    return scale.rounded(scale.inverse(z, exact=False))


def _whitened_normals(count: int, groups: int, size: int) -> Array:
    """Return fixed antithetic draws (groups, size, count), exactly white within each group."""
    half = np.random.default_rng(0).standard_normal((groups, count // 2, size))
    if groups * size <= count // 2:
        joint = np.linalg.qr(half.transpose(1, 0, 2).reshape(count // 2, -1))[0]
        half = joint.reshape(-1, groups, size).transpose(1, 0, 2) * np.sqrt(count // 2)
    elif size <= count // 2:
        half = np.linalg.qr(half)[0] * np.sqrt(count // 2)
    return np.concatenate([half, -half], axis=1).mT


def _scaled(observed: Observation, factor: Array) -> Observation:
    """Multiply the variances of the node noise and of the output noise."""
    offsets, node_noise, output_noise, unwarping = observed
    return Observation(offsets, node_noise * factor, output_noise * factor, unwarping)
