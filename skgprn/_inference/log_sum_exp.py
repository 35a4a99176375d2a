"""The log-sum-exp posterior over hyperparameters and site-whitened latents."""

import copy
from dataclasses import dataclass, replace

import numpy as np

from skgprn._inference.diagnostics import monitored_rows
from skgprn._inference.hmc import Density, Metric, Target, evaluate
from skgprn._inference.whitening import FeatureBlock, ProcessBlock
from skgprn._likelihoods.log_sum_exp import Likelihood, soft_maximum
from skgprn._parameters import Parameters
from skgprn._runtime import Array
from skgprn._solvers.contract import FactoringSolver
from skgprn._solvers.expansions import Expansion, expand
from skgprn._solvers.selection import SolverChoice, time_column
from skgprn._solvers.state_space import split_term
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._terms import Term

MAX_EXPANSION = 1200  # features over all components
_QUICK_EXPANSION = 350
_FIRST_MARGIN = 0.4  # in log length scales, before the chains have shown their range
_RIDGE = 1e-5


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

    def amplitudes(self, x: Array) -> Array:
        return np.sqrt([sum(term.variance(x) for term in c.terms) for c in self.components])

    def means(self, x: Array) -> Array:
        return x[self.levels] * [1.0, *-self.amplitudes(x)[1:]]

    def pull_means(self, x: Array, by_means: Array, grad: Array) -> None:
        grad[self.levels[0]] += by_means[0]
        for k, amplitude in enumerate(self.amplitudes(x)[1:], 1):
            grad[self.levels[k]] -= by_means[k] * amplitude
            by_variance = -0.5 * by_means[k] * x[self.levels[k]] / amplitude
            for term in self.components[k].terms:
                term.pull_variance(by_variance * term.variance(x), grad)

    def sites(self, x: Array, latents: Array) -> tuple[Array, Array]:
        """Return the precision and linear term that match the likelihood around draws (S, n, K)."""
        n_draws, n, n_components = latents.shape
        precision = np.zeros((n, n_components, n_components))
        slopes, presence = np.zeros((2, n, n_components))
        for F in latents:
            z, shares = soft_maximum(F, np.exp(x[self.log_eta]))
            weighted = shares * self.likelihood.information(z, x)[:, None]
            precision += weighted[:, :, None] * shares[:, None] / n_draws
            slopes += shares * self.likelihood.total(z, x, np.zeros(len(x)))[1][:, None] / n_draws
            presence += shares / n_draws
        # A component that is on only at times must be free to leave, so its site is made weaker.
        firmness = np.clip(presence / 0.6, 0.4, 1.0)
        precision *= firmness[:, :, None] * firmness[:, None]
        own = np.einsum("nkk->nk", precision)
        own += _RIDGE + 1e-6 * own
        return precision, np.einsum("nkl,nl->nk", precision, latents.mean(axis=0)) + slopes


def split_terms(
    model: LogSumExpModel,
    solver: str,
    low: Array,
    high: Array,
    room: int,
    known: dict[int, Expansion],
) -> tuple[list[tuple[int, Expansion]], list[list[Term]]]:
    """Return the expansions that fit in `room`, and each component's other terms."""
    column = time_column([c.terms for c in model.components]) if solver != "low_rank" else None
    room = 0 if solver == "dense" else min(room, 2**26 // len(model.X))
    expansions: list[tuple[int, Expansion]] = []
    others: list[list[Term]] = [[] for _ in model.components]
    for k, component in enumerate(model.components):
        for term in component.terms:
            expansion = known.get(id(term))
            if not (expansion and expansion.suits(low, high)):
                wanted = room > 0 and not (column is not None and split_term(term, column))
                expansion = (
                    expand(term, model.X, model.table.free, low, high, room) if wanted else None
                )
            if expansion:
                expansions.append((k, expansion))
                room -= expansion.features.shape[1]
            else:
                others[k].append(term)
    return expansions, others


def hold_costly_terms(model: LogSumExpModel, x: Array) -> LogSumExpModel:
    """Hold at `x` the values whose every change would need a large new factorisation.

    Beside states, a term whose shape is held may have few enough features for its amplitude to
    move. Otherwise all terms are held, and are factored once.
    """
    model = replace(model, table=copy.deepcopy(model.table))
    table, column = model.table, time_column([c.terms for c in model.components])
    margin = _FIRST_MARGIN * table.free
    others = split_terms(model, "auto", x - margin, x + margin, _QUICK_EXPANSION, {})[1]
    if column is None:
        held = [component.positions for component in model.components] if any(others) else []
    else:
        costly = [term for terms in others for term in terms if not split_term(term, column)]
        held = [factor.positions for term in costly for factor in term.factors]
    for positions in held:
        table.free[positions], table.centre[positions] = False, x[positions]
    return model


class LogSumExpTarget(Target):
    """`xs` are typical values of `x`, for which the features and the solver must be accurate."""

    expansions: list[tuple[int, Expansion]]

    def __init__(
        self,
        model: LogSumExpModel,
        choice: SolverChoice,
        xs: Array,
        sites: tuple[Array, Array],
        earlier: "LogSumExpTarget | None" = None,
    ) -> None:
        self.model, self.choice, self.x, self.free = model, choice, xs.mean(axis=0), model.free
        self.rows, self.cost = monitored_rows(len(model.X)), sites[1].size
        margin = np.where(model.table.free, np.clip(2.5 * xs.std(axis=0), 0.2, 1.2), 0.0)
        if len(xs) == 1:
            margin = _FIRST_MARGIN * model.table.free
        known: dict[int, Expansion] = (
            {id(e.term): e for _, e in earlier.expansions} if earlier else {}
        )
        self.expansions, others = split_terms(
            model, choice.name, self.x - margin, self.x + margin, MAX_EXPANSION, known
        )
        members = [k for k, terms in enumerate(others) if terms]
        self.process = self.features = None
        if members:
            noise = 1 / np.einsum("nkk->nk", sites[0]).mean(axis=0)[members]
            held = not any(
                model.table.free[term.positions].any() for k in members for term in others[k]
            )
            roomy = replace(choice, dense_limit=1200, max_rank=1000) if held else choice
            solver = roomy.build([others[k] for k in members], model.X, self.x, noise)
            assert isinstance(solver, FactoringSolver)
            if earlier and earlier.process and _still_suits(earlier.process, solver, members):
                solver = earlier.process.solver
            self.process = ProcessBlock(solver, members, *sites, self.x, held)
        if self.expansions:
            self.features = FeatureBlock(self.expansions, *sites, self._marginalise)
        self.n_first = self.features.n_white if self.features else 0
        self.n_white = self.n_first + (self.process.n_white if self.process else 0)

    def _marginalise(self, linear: Array) -> Array:
        return self.process.marginalise(linear) if self.process else linear

    @property
    def solver_name(self) -> str:
        return self.process.solver.name if self.process else "low_rank"

    def expand(self, hypers: Array) -> Array:
        full = np.empty((*hypers.shape[:-1], len(self.x)))
        full[:] = self.x
        full[..., self.free] = hypers
        return full

    def adapted(self, hypers: Array, latents: Array) -> "LogSumExpTarget":
        return target_around(self.model, self.choice, self.expand(hypers), latents, 0.0, self)

    def density(self, hyper: Array, white: Array) -> Density:
        model, x, grad = self.model, self.expand(hyper), np.zeros(len(self.x))
        value, means = model.table.log_prior(x, grad), model.means(x)
        first = self.features.draw(x, means, white[: self.n_first]) if self.features else None
        base = first.latents if first else np.tile(means, (len(model.X), 1))
        second = self.process.draw(x, base, white[self.n_first :]) if self.process else None
        F = second.latents if second else base
        z, shares = soft_maximum(F, np.exp(x[model.log_eta]))
        likelihood, by_z = model.likelihood.total(z, x, grad)
        by_F, by_white = shares * by_z[:, None], np.empty(self.n_white)
        grad[model.log_eta] += by_z @ z - np.vdot(by_F, F)
        if second:
            value += second.correction
            by_F, by_white[self.n_first :] = second.adjoint(by_F, grad)
        if first:
            value += first.correction
            by_means, by_white[: self.n_first] = first.adjoint(by_F, grad)
        model.pull_means(x, by_means if first else by_F.sum(axis=0), grad)
        return Density(value + likelihood, grad[self.free], by_white, F, likelihood)

    def fitted(self, hyper: Array, latents: Array, rng: np.random.Generator) -> Array:
        return soft_maximum(latents[self.rows], np.exp(self.expand(hyper)[self.model.log_eta]))[0]


def target_around(
    model: LogSumExpModel,
    choice: SolverChoice,
    xs: Array,
    latents: Array,
    hold: Array | float,
    earlier: LogSumExpTarget | None = None,
) -> LogSumExpTarget:
    """Build the target whose sites match these draws, and pull toward their mean by `hold`.

    The sites' posterior mean is a Newton step from the draws. Where that overshoots, the pull is
    made stronger, as in Levenberg and Marquardt's method.
    """
    x, centre, unit = xs.mean(axis=0), latents.mean(axis=0), np.eye(latents.shape[2])
    precision, linear = model.sites(x, latents)
    z = soft_maximum(latents[-1], np.exp(x[model.log_eta]))[0]
    usual = model.likelihood.total(z, x, np.zeros(len(x)))[0]
    for damping in (0.0, 0.1, 1.0, 10.0, 1e3):
        pull = np.broadcast_to(hold + damping, centre.shape)
        sites = precision + pull[:, :, None] * unit, linear + pull * centre
        target = LogSumExpTarget(model, choice, xs, sites, earlier)
        with np.errstate(all="ignore"):
            state = evaluate(
                target,
                Metric(x[target.free], np.eye(len(target.free))),
                np.zeros(len(target.free) + target.n_white),
            )
        if state and state.density.fit > usual - target.slack:
            break
    return target


def _still_suits(block: ProcessBlock, solver: FactoringSolver, members: list[int]) -> bool:
    """Keeping a solver keeps the meaning of the chains' white noise."""
    old = block.solver
    same_terms = block.members == members and list(map(len, old.latents)) == list(
        map(len, solver.latents)
    )
    return (
        same_terms and old.name == solver.name and 0.7 * old.size <= solver.size <= 1.15 * old.size
    )
