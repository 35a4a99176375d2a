"""Weigh sharing against private GPs, by the evidence of up to four networks.

shared    Nodes alone: the published model.
separate  A GP for each output, and nodes of noise for the correlation that they leave.
beside    The shared nodes, and private GPs for the outputs that `separate` predicts better.
joint     A few nodes and all the private GPs, learned together.

The weights of the first, and of any that beats it, may then vary, and on a series so may the size
of the noise. Where the data leave the choice open, as in a long gap, the rivals disagree, and their
average says so.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import softmax

from skgprn._inference.network_noise import is_gaussian, settle
from skgprn._inference.optimise import climb
from skgprn._model.network import NetworkModel, Volatility
from skgprn._model.outputs import Outputs
from skgprn._model.process import ProcessModel
from skgprn._parameters import Parameters
from skgprn._predictive.network import NetworkPredictor
from skgprn._predictive.network_private import with_cavities
from skgprn._quadrature.convolution import gaussian
from skgprn._runtime import Array
from skgprn._search import recording_errors
from skgprn._search.network import Fit, NetworkSearch, node_price, quick_rows
from skgprn._search.network_private import Private, PrivateSearch, with_first_sites
from skgprn._search.network_start import MAX_AUTO_NODES, start_noise_network
from skgprn._solvers.selection import Budget
from skgprn.kernels._binding import Binder

_PRICE = 2.0  # nats that chance alone gives the learned values of a private GP or of the volatility
# Each rival's values are at their optimum, where smooth outputs often seem related by chance. So
# the weight of a GP node costs a further nat, and the evidence is tempered.
_WEIGHT_PRICE, _TEMPERATURE = 1.0, 4.0
_LIGHTEST = 0.02  # a rival of less weight is not worth its time in prediction


@dataclass(frozen=True, eq=False)
class Network:
    """A network on all the rows. `own` has the private GPs that are solved apart."""

    model: NetworkModel
    x: Array
    value: float
    fit: Fit
    search: NetworkSearch
    own: dict[int, Private] = field(default_factory=dict)

    @property
    def evidence(self) -> float:
        return self.value + sum(private.correction for private in self.own.values())

    @property
    def merit(self) -> float:
        """The evidence, less what chance would add for the values that were learned."""
        model, noise = self.model, self.model.noise
        n_weights = len(model.offsets) * (len(model.latents) - len(model.private))
        n_kernels = len(model.private) + len(self.own) + (noise.volatility is not None)
        price = node_price(model) * len(model.nodes) + _WEIGHT_PRICE * n_weights
        return (
            self.evidence - price - _PRICE * n_kernels - recording_errors.PRICE * len(noise.errors)
        )

    def predictor(self) -> NetworkPredictor:
        own = {j: private.process for j, private in self.own.items()}
        x = self.model.table.extended(self.x)
        return NetworkPredictor.of(self.model.by_relevance(x), x, self.search.choice, own)


def fit_networks(
    blank: NetworkModel, search: NetworkSearch, private: PrivateSearch, screen: bool
) -> tuple[list[Network], Array]:
    """Return the rivals and their weights. `screen` asks to look for recording errors."""
    table, everything = blank.table, dict.fromkeys(range(blank.outputs.y.shape[1]), 0.0)
    own: dict[int, Private] = {}
    if search.choice.name == "dense":  # refuse before the private GPs take their time
        count = (
            min(len(everything), MAX_AUTO_NODES)
            if search.choose_nodes
            else len(search.node_kernels)
        )
        search.choice.check([[]] * count, len(blank.X))
    if screen or not is_gaussian(blank):
        blank, own = with_first_sites(blank, private.apart(blank, table.start, everything))
    shared = _settled(search.constant(search.start(blank), table.start), blank, search)
    constant, best = [shared], [_varying(shared)]
    if private.kernel:
        warps = blank.outputs.positions
        if table.free[warps].any() or not own:
            table.hold(warps, shared.x)
            table.start[warps] = shared.x[warps]
            own = private.apart(blank, table.start, everything)
        rivals = _rivals(shared, own, private)
        if search.binder.sampled and len(own) <= MAX_AUTO_NODES:
            # Chains would hold the GPs that are solved apart, and here nodes can stand for them.
            rivals = [rival for rival in rivals if not rival.own]
        constant += rivals
        for rank, rival in enumerate(sorted(rivals, key=lambda network: -network.merit)):
            if not rank and rival.merit > shared.merit - _PRICE:
                best.append(_varying(rival))
            elif not search.must_vary:
                best.append(rival)
    if search.volatility_kernel and not search.binder.sampled:
        best += _volatile(max(constant, key=lambda network: network.merit))
    best.sort(key=lambda network: -network.merit)
    best = best[:1] if search.binder.sampled else best
    weights = softmax([network.merit / _TEMPERATURE for network in best])
    return best[: (weights > _LIGHTEST).sum()], weights[weights > _LIGHTEST]


def _settled(
    fit: Fit,
    whole: NetworkModel,
    search: NetworkSearch,
    own: dict[int, Private] | None = None,
    hopeless: float = -np.inf,
) -> Network:
    """Take a fit to all the rows, and let its values and the noise's stand-ins adapt in turn."""
    model, effort = fit.model.on_rows_of(whole), search.effort.rough(0.1, 10)
    rows = np.empty(0) if is_gaussian(model) else quick_rows(model, search.choice)

    def learn(model: NetworkModel, x: Array) -> Array:
        return climb(model.on_rows(rows), x, search.quick, effort).x

    x, choice = whole.table.extended(fit.x), search.choice.for_learning()
    model, x, value = settle(model, x, choice, learn, hopeless)
    return Network(model, x, value, fit, search, own or {})


def _varying(network: Network) -> Network:
    search, fit = network.search, network.fit
    if not is_gaussian(network.model):  # the stand-ins have changed since
        part = network.model.on_rows(quick_rows(network.model, search.choice))
        fit = climb(part, part.table.extended(network.x), search.quick, search.effort)
    varied = search.varying(fit, network.model)
    if varied.model is fit.model:
        return network
    return _settled(varied, network.model, search, network.own)


def _volatile(network: Network) -> list[Network]:
    """Let the size of the noise follow a rough GP in time, if a first look shows a gain."""
    model, search, table = network.model, network.search, Parameters()
    kernel = Binder(search.binder.schema, model.X, table).bind(search.volatility_kernel)
    flat = Outputs(np.zeros((len(model.X), 1)), np.ones((len(model.X), 1)), [None], table)
    process = ProcessModel(table, model.X, flat, kernel)
    whole = model.changed(noise=model.noise._replace(volatility=Volatility(process, table.start)))
    fit, least = replace(network.fit, model=model, x=network.x), network.value + _PRICE
    volatile = _settled(fit, whole, search, network.own, least)
    return [volatile] if volatile.value > least else []


def _rivals(shared: Network, own: dict[int, Private], private: PrivateSearch) -> list[Network]:
    search, table = shared.search, shared.model.table
    whole = with_cavities(shared.model, {j: gp.cavities for j, gp in own.items()})
    free = replace(search, choose_nodes=True)
    fit = free.constant(start_noise_network(whole, search.binder), table.start)
    separate = _settled(fit, whole, free, own)
    rivals = [separate] if search.choose_nodes else []
    if behind := _behind(shared, separate):
        rivals.append(_beside(shared, {j: own[j] for j in behind}, private))
    roomy = replace(search, budget=Budget.PRIVATE_STEP)
    if joint := private.joint(shared.fit, roomy):
        rivals.append(_settled(joint, shared.model, roomy))
    return rivals


def _behind(shared: Network, separate: Network) -> list[int]:
    """Return the outputs whose left-out cells `separate` predicts better by two standard errors."""
    densities = []
    for network in shared, separate:
        model = network.model.on_rows(quick_rows(shared.model, shared.search.choice))
        error, variance, _ = model.residuals(
            network.x, model.solver(network.x, network.search.quick)
        )
        densities.append(gaussian(error, variance).log_z)
    gains = densities[1] - densities[0]
    clear = np.nansum(gains, axis=0) > 2 * np.sqrt(np.nansum(gains**2, axis=0))
    return np.flatnonzero(clear).tolist()


def _beside(shared: Network, own: dict[int, Private], private: PrivateSearch) -> Network:
    """Give these outputs a GP on what the nodes leave, or keep the one on the whole output."""
    model, search, x = shared.model, shared.search, shared.model.table.extended(shared.x)
    nodes = model.solver(x, search.choice).posterior(x, model.collapse(x).sites).means(model.X)[0]
    known = {j: nodes @ x[model.weights.constant[j, : nodes.shape[1]]] for j in own}
    for j, rest in private.apart(model, x, known).items():
        if rest.fit.evidence > own[j].fit.evidence + 1.5 * nodes.shape[1]:
            own[j] = rest
        else:
            x[model.weights.constant[j]] *= 0.01  # at zero they would have no slope
        x[model.offsets[j]] = 0.0
        gp = own[j].fit
        noise = gp.model.values(gp.x)["noise"] * gp.model.outputs.unit[0] / model.outputs.unit[j]
        x[model.log_noise[j]] = np.log(np.clip(noise, 1e-4, 1.0))
    whole = with_cavities(model, {j: gp.cavities for j, gp in own.items()})
    return _settled(search.constant(whole, x), whole, search, own)
