"""The fit of a regression network: from its model and its data to predictors of its outputs.

1. Each output is fitted by itself, which finds its observation model and its kernel's terms.
2. The network is fitted with a node for each output (`square`), and with few nodes (`few`).
3. Their evidence weighs them. If neither beats the outputs' own GPs, those are the answer.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from skgprn._arrays import Array
from skgprn._inference.mcmc import sample_network
from skgprn._inference.optimise import Limits
from skgprn._inputs.data import Data
from skgprn._model.network.model import NetworkModel
from skgprn._parameters import Parameters
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._predictive.rivals import averaged
from skgprn._search.default_kernels import total
from skgprn._search.effort import SLACK, TRIAL
from skgprn._search.fit import Fitted
from skgprn._search.layout import Layout
from skgprn._search.network import square
from skgprn._search.network.candidate import Candidate, clustering_column
from skgprn._search.network.few import few_node_rivals, with_weight_covariance
from skgprn._search.network.own import (
    empty_network,
    fit_alone,
    own_kernel,
    without_tails,
)
from skgprn._search.network.spec import NetworkSearch, NetworkSpec
from skgprn._search.priors import (
    CHANCE_GAIN,
    LEAST_WARP_BEND,
    LEAST_WEIGHT,
    MOST_NODES,
    MOST_SQUARE_OUTPUTS,
    NETWORK_TEMPERATURE,
    RIVAL_WINDOW,
    SAFE_NU,
)
from skgprn._search.spec import Options
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._library import with_noise

_MOST_NATS = 10  # the loosest tolerance for an output's own fit, reached with very many outputs


def fit_network(
    spec: NetworkSpec, data: Data, options: Options, rng: Any
) -> tuple[list[tuple[list[int], Fitted]], Array]:
    """Return the fits with the positions of their outputs, and the cells (n, p) that are codes."""
    if options.solver == "dense":  # refuse before the outputs' own fits take their time
        options.choice.check([[]] * (spec.n_nodes or len(data.names)), len(data.X))
    nats = np.clip(len(data.names) / MOST_SQUARE_OUTPUTS, 1, _MOST_NATS)
    is_brief = len(data.names) > MOST_SQUARE_OUTPUTS
    specs = [replace(output, is_start=True, is_brief=is_brief) for output in spec.outputs]
    own, codes = fit_alone(specs, data, replace(options, tol=nats / SLACK, title=None))
    varying = [
        j for j, fit in enumerate(own) if isinstance(fit.predictor.most_probable, LatentPredictor)
    ]
    constant = [([j], fit) for j, fit in enumerate(own) if j not in varying]
    if not varying:
        return constant, codes
    shared = replace(spec, outputs=[spec.outputs[j] for j in varying])
    starts, columns = [own[j] for j in varying], data.of_columns(varying)
    if fitted := _fit_shared(shared, columns, starts, codes[:, varying], options, rng):
        return [(varying, fitted), *constant], codes
    # No network is better, so fit each output by itself in full.
    specs = [replace(output, sampled=spec.sampled) for output in spec.outputs]
    own, codes = fit_alone(specs, data, replace(options, tol=TRIAL[0] / SLACK), rng)
    for j, fit in enumerate(own):
        if fit.draws:
            own[j] = fit._replace(draws={f"private_{j}__{k}": v for k, v in fit.draws.items()})
    return [([j], fit) for j, fit in enumerate(own)], codes


def _fit_shared(
    spec: NetworkSpec, data: Data, own: list[Fitted], codes: Array, options: Options, rng: Any
) -> Fitted | None:
    """Return the network of outputs that all vary, or None if their `own` GPs are better."""
    values = {j: np.unique(data.y[rows, j]) for j, rows in enumerate(codes.T) if rows.any()}
    data = replace(data, y=np.where(codes, np.nan, data.y))
    data = data.on_rows(np.flatnonzero(~np.isnan(data.y).all(axis=1)))
    to_beat = -np.inf
    if spec.is_open:
        to_beat = sum(fit.evidence - CHANCE_GAIN for fit in own) + CHANCE_GAIN
    with options.limits(network=True) as limits:
        search = _Search(
            spec, data, [fit.predictor.most_probable for fit in own], options.choice, limits
        )
        if not (rivals := search.rivals(to_beat)):
            return None
        best, draws, report = rivals[0][0], None, None
        members = [_predictor(rival, values, options.choice) for rival, _ in rivals]
        if spec.sampled:
            model, states, draws, report = sample_network(
                members[0].model, members[0].x, options.choice, options.schedule(limits), rng
            )
            solver = model.solver(np.median(states, axis=0), options.choice)
            members = [NetworkPredictor(model, solver, states, None, members[0].volatility)]
    predictor = averaged(members, np.array([weight for _, weight in rivals]))
    return Fitted(predictor, best.evidence, best.converged, sum(limits.counts), draws, report)


def _predictor(
    candidate: Candidate, codes: dict[int, Array], choice: SolverChoice
) -> NetworkPredictor:
    """Return a candidate's predictor, with its nodes in order of relevance."""
    x = candidate.model.table.extended(candidate.x)
    return NetworkPredictor.of(candidate.model.by_relevance(x).changed(codes=codes), x, choice)


class _Search:
    """The rival networks on some data. `gps` are the outputs' own."""

    def __init__(
        self, spec: NetworkSpec, data: Data, gps: list[LatentPredictor], choice: SolverChoice,
        limits: Limits,
    ) -> None:  # fmt: skip
        self.spec, self.data, self.gps, self.choice, self.limits = spec, data, gps, choice, limits
        self.layout = Layout(data.schema, data.X)
        # A warp that is nearly straight gains little, and bends the relations between outputs.
        bends = (np.ptp(np.log(gp.scale.forward(gp.model.outputs.y)[1][0])) for gp in gps)
        self._warped = [
            not output.open_warp or bend > LEAST_WARP_BEND
            for output, bend in zip(spec.outputs, bends, strict=True)
        ]

    def rivals(self, to_beat: float) -> list[tuple[Candidate, float]]:
        """Return networks and their weights, the largest first; none unless one beats `to_beat`."""
        # Only other outputs can fill a long gap, which the evidence barely rewards. So a long gap
        # lowers the score to beat, and evens out the weights.
        gap = square.gap_share(self.data.y, self.layout)
        to_beat -= gap * RIVAL_WINDOW
        squares: list[square.Square] = []
        # A network whose matrices cannot be factored, as on noise-free data, has simply lost.
        may_be_square = self.spec.is_open and not self.spec.all_private
        if may_be_square and len(self.gps) > 1 and square.is_affordable(*self.data.y.shape):
            with suppress(np.linalg.LinAlgError):
                squares.extend(self._squares())
        top = max((fit.candidate.score for fit in squares), default=-np.inf)
        # If the outputs are clearly linked, keep the network even if separate GPs score higher:
        # they are then ahead only by the shape of their noise.
        if squares and squares[0].link_gain > RIVAL_WINDOW:
            to_beat = min(to_beat, top)
        few: list[Candidate] = []
        empty, search = self._few_nodes(squares)
        may_be_private = self.spec.has_private and not squares and len(self.gps) > 1
        private = self.gps if may_be_private else []
        try:
            few.extend(few_node_rivals(empty, search, private, max(top, to_beat)))
        except np.linalg.LinAlgError:
            if not (few or self.spec.is_open):
                raise
        scores = np.array([top, *(rival.score for rival in few)])
        if scores.max() < to_beat:
            return []
        # The square networks count as one, and split its weight by their leave-one-out errors.
        shares = softmax(scores / (NETWORK_TEMPERATURE * np.sqrt(np.isfinite(self.data.y).sum())))
        shares += gap / 2 * (softmax(scores / (3 * RIVAL_WINDOW)) - shares)
        precisions = np.array([fit.error ** (gap - 1) for fit in squares])
        weights = [*(shares[0] * precisions / precisions.sum()), *shares[1:]]
        pairs = zip([fit.candidate for fit in squares] + few, weights, strict=True)
        ranked = sorted(pairs, key=lambda pair: -pair[1])
        ranked = ranked[:1] if self.spec.sampled else ranked
        return [
            (rival if rival.model.is_square else with_weight_covariance(rival, search), weight)
            for rival, weight in ranked
            if weight > LEAST_WEIGHT
        ]

    def _found_tails(self, model: NetworkModel) -> list[int]:
        """Return the outputs whose noise model the search chose, and not the user."""
        return [j for j in model.noise.observers if self.spec.outputs[j].likelihood is None]

    def _empty(self, warped: list[bool]) -> tuple[NetworkModel, NetworkSearch]:
        """Return a network with no nodes yet, and a search with a new table for it."""
        table, data, spec = Parameters(), self.data, self.spec
        empty = empty_network(table, data, self.gps, warped, spec.scales_rows)
        # Outliers that lie together suggest volatility, so such an output loses its heavy tail.
        sizes = empty.cells.site_variance
        clustered = [
            j
            for j in self._found_tails(empty)
            if spec.may_be_volatile
            and clustering_column(data.X, sizes[:, j], self.layout) is not None
        ]
        binder = Binder(data.schema, data.X, table, sampled=spec.sampled)
        search = NetworkSearch(spec, self.layout, binder, self.choice, self.limits)
        return without_tails(empty, clustered), search

    def _squares(self) -> Iterator[square.Square]:
        """Yield the square network from the outputs' own GPs, then the one with rough kernels.

        The second is left out if the user gave a kernel. It keeps the learned warps only on a
        panel, where nothing else puts series of unlike size on one scale.
        """
        layout, gps, given = self.layout, self.gps, self.spec.outputs[0].kernels
        means = np.concatenate([gp.model.latent_means(gp.x) for gp in gps])
        empty, search = self._empty(self._warped)
        others = [[] if given else square.lacking_terms(gp.model.kernels[0], layout) for gp in gps]
        nodes = [
            own_kernel(gp, search.binder, terms) for gp, terms in zip(gps, others, strict=True)
        ]
        yield square.fit_square(empty, nodes, means, search)
        if not given:
            fixed = [not output.open_warp for output in self.spec.outputs]
            empty, search = self._empty(self._warped if layout.is_panel else fixed)
            empty = without_tails(empty, self._found_tails(empty))
            kernel = with_noise(total(square.rough_terms(layout)))
            nodes = [search.binder.bind(as_kernel(kernel)).with_smoothness(SAFE_NU) for _ in gps]
            yield square.fit_square(empty, nodes, means, search)

    def _few_nodes(self, squares: list[square.Square]) -> tuple[NetworkModel, NetworkSearch]:
        """Return the empty model and the settings from which the search with few nodes starts."""
        spec, (empty, search) = self.spec, self._empty(self._warped)
        if squares and not spec.scales_rows:  # reuse their sites, which mark lone outliers
            first = squares[0].candidate.model
            empty.cells = first.cells._replace(noise_scale=empty.cells.noise_scale)
            empty.noise = first.noise._replace(volatility=None)
        # If there is a square network too, half a nat is precise enough.
        limits = self.limits.loosened(0.5 if squares else 0.0, self.limits.max_iter)
        most = MOST_NODES[0] if squares else MOST_NODES[1]
        return empty, replace(search, limits=limits, most_nodes=None if spec.n_nodes else most)
