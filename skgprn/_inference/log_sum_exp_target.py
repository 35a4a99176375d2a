"""The log-sum-exp posterior over hyperparameters and site-whitened latents."""

import copy
import math
from dataclasses import replace

import numpy as np

from skgprn._inference.diagnostics import monitored_rows
from skgprn._inference.hmc import Density, Excess, InnerPlan, Root, Target
from skgprn._inference.log_sum_exp import LogSumExpModel, RowSites
from skgprn._inference.optimise import safely
from skgprn._inference.whitening import FeatureBlock, ProcessBlock
from skgprn._jit import jit
from skgprn._likelihoods.log_sum_exp import soft_maximum
from skgprn._linalg import multiply_blocks
from skgprn._runtime import Array
from skgprn._solvers.contract import FactoringSolver
from skgprn._solvers.expansions import Expansion, expand
from skgprn._solvers.selection import Budget, SolverChoice, time_column
from skgprn._solvers.state_space import split_term
from skgprn.kernels._terms import Term

MAX_EXPANSION = 1200  # features over all components
_QUICK_EXPANSION = 350
_FIRST_MARGIN = 0.4  # in log length scales, before the chains have shown their range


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
        table.hold(positions, x)
    return model


@jit
def _above_sites(
    likelihood: float, by_z: Array, shares: Array, F: Array, precision: Array, linear: Array
) -> tuple[float, Array]:
    """Return the log likelihood less that of the sites, and its flat gradient in F."""
    n, n_components = F.shape
    slope = np.empty(F.size)
    for i in range(n):
        for k in range(n_components):
            pull = -linear[i, k]
            for m in range(n_components):
                pull += precision[i, k, m] * F[i, m]
            likelihood += 0.5 * F[i, k] * (pull - linear[i, k])
            slope[i * n_components + k] = by_z[i] * shares[i, k] + pull
    return likelihood, slope


class LogSumExpTarget(Target):
    """`xs` are typical values of `x`, for which the features and the solver must be accurate."""

    expansions: list[tuple[int, Expansion]]

    def __init__(
        self,
        model: LogSumExpModel,
        choice: SolverChoice,
        xs: Array,
        sites: RowSites,
        earlier: "LogSumExpTarget | None" = None,
    ) -> None:
        self.model, self.choice, self.x, self.free = model, choice, xs.mean(axis=0), model.free
        self.sites = sites
        if len(model.components) > 1:
            # Events must have time to come and go, and a step must survive one that is new.
            self.inner_plan = InnerPlan(n_trajectories=2, duration=3.0, longest_step=0.4)
        self.rows, self.cost = monitored_rows(len(model.X)), sites.linear.size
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
            noise = 1 / np.einsum("nkk->nk", sites.precision).mean(axis=0)[members]
            held = not any(
                model.table.free[term.positions].any() for k in members for term in others[k]
            )
            roomy = choice.within(Budget.HELD) if held else choice
            solver = roomy.build([others[k] for k in members], model.X, self.x, noise)
            assert isinstance(solver, FactoringSolver)
            if earlier and earlier.process and _still_suits(earlier.process, solver, members):
                solver = earlier.process.solver
            self.process = ProcessBlock(solver, members, *sites[:2], self.x, held)
        if self.expansions:
            self.features = FeatureBlock(self.expansions, *sites, self._marginalise, len(self.x))
        blocks = [block for block in (self.features, self.process) if block]
        self.n_white, self.n_inner = sum(block.n_white for block in blocks), blocks[-1].n_white

    def _marginalise(self, linear: Array) -> Array:
        return self.process.marginalise(linear) if self.process else linear

    @property
    def solver_name(self) -> str:
        return self.process.solver.name if self.process else "low_rank"

    def adapted(self, hypers: Array, latents: Array) -> "LogSumExpTarget":
        return target_around(self.model, self.choice, self.expand(hypers), latents, 0.0, self)

    def _eta(self, x: Array) -> tuple[float, float]:
        """Return η, and its change since the sites were made."""
        eta = math.exp(x[self.model.log_eta])
        return eta, eta - math.exp(self.x[self.model.log_eta])

    def density(self, hyper: Array, white: Array) -> Density:
        model, x, grad = self.model, self.expand(hyper), np.zeros(len(self.x))
        value, means, (eta, change) = model.table.log_prior(x, grad), model.means(x), self._eta(x)
        first = second = None
        if self.features:
            first = self.features.draw(x, np.append(means, change), white[: self.features.n_white])
            value += first.correction
        F = first.latents if first else np.tile(means, (len(model.X), 1))
        if self.process:
            shift = change * self.sites.eta_slope if change else 0.0
            second = self.process.draw(x, F + shift, white[-self.n_inner :])
            F, value = second.latents - shift, value + second.correction
        z, shares = soft_maximum(F, eta)
        likelihood, by_z = model.likelihood.total(z, x, grad)
        by_F, by_white = shares * by_z[:, None], np.empty(0)
        grad[model.log_eta] += by_z @ z - np.vdot(by_F, F)
        if second:
            grad[model.log_eta] -= eta * np.vdot(by_F, self.sites.eta_slope)
            by_F = second.adjoint(by_F, grad)
            grad[model.log_eta] += eta * np.vdot(by_F, self.sites.eta_slope)
        if first:
            by_means, by_white = first.adjoint(by_F, grad)
            grad[model.log_eta] += eta * by_means[-1]
        model.pull_means(x, by_means if first else by_F.sum(axis=0), grad)
        outer = by_white[: self.n_white - self.n_inner]
        return Density(value + likelihood, grad[self.free], outer, F, likelihood)

    def conditional(self, hyper: Array) -> tuple[Root, Excess]:
        x, block = self.expand(hyper), self.process or self.features
        precision, linear, eta_slope = self.sites
        (eta, change), unused = self._eta(x), np.zeros(len(x))
        linear = linear - change * multiply_blocks(precision, eta_slope[None])[0]

        def excess(flat: Array) -> tuple[float, Array]:
            F = flat.reshape(linear.shape)
            z, shares = soft_maximum(F, eta)
            likelihood, by_z = self.model.likelihood.total(z, x, unused)
            return _above_sites(likelihood, by_z, shares, F, precision, linear)

        assert block
        return block.root_at(x), excess

    def central_fit(self) -> float:
        """Return the log likelihood at the sites' posterior mean."""
        return self.density(self.x[self.free], np.zeros(self.n_white)).fit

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
    precision, linear, eta_slope = model.sites(x, latents)
    z = soft_maximum(latents[-1], np.exp(x[model.log_eta]))[0]
    usual = model.likelihood.total(z, x, np.zeros(len(x)))[0]
    for damping in (0.0, 0.1, 1.0, 10.0, 1e3):
        pull = np.broadcast_to(hold + damping, centre.shape)
        sites = RowSites(precision + pull[:, :, None] * unit, linear + pull * centre, eta_slope)
        target = LogSumExpTarget(model, choice, xs, sites, earlier)
        if safely(target.central_fit) > usual - target.slack:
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
