"""The sampler is exact: known posteriors, and Geweke's joint-distribution test."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from skgprn._likelihoods.log_sum_exp import soft_maximum

from skgprn import GPRNRegressor, LogSumExpGPRegressor
from skgprn._inference.mcmc import hmc
from skgprn._inference.mcmc.chains import Schedule, iterate
from skgprn._inference.mcmc.collapsed import CollapsedTarget, align_nodes, with_sampled_weights
from skgprn._inference.mcmc.diagnostics import diagnose
from skgprn._inference.mcmc.sampling import sample
from skgprn.kernels import RBF, LogNormal, Matern, White
from skgprn.kernels._terms import gram
from tests.models import related_outputs, sine
from tests.reference import log_sum_exp_target


def geweke_score(target, redraw, centre, spread, statistics, n_sweeps):
    """Alternate a transition with fresh data, which leaves the prior as the joint's marginal.

    Returns the largest error, in standard errors, of moments that are 0 under the prior.
    """
    rng, metric, records = np.random.default_rng(0), hmc.Metric(centre, np.diag(spread)), []
    with np.errstate(all="ignore"):
        inner = np.zeros(target.n_inner)
        state = hmc.evaluate(
            target, metric, inner, np.zeros(len(centre) + target.n_white - len(inner))
        )
        for _ in range(n_sweeps):
            redraw(state, rng)
            state = hmc.evaluate(target, metric, inner, state.position)
            state, inner, _ = iterate(target, metric, state, inner, np.array([0.5, 0.5]), 3, rng)
            standard = statistics(state)
            records.append(np.append(standard, standard**2 - 1))
    batches = np.reshape(records, (25, -1, len(records[0]))).mean(axis=1)
    # A chain that drifts away must not hide behind its own standard error.
    errors = np.minimum(batches.std(axis=0, ddof=1) / 5, 0.1)
    return np.abs(batches.mean(axis=0) / errors).max()


def log_sum_exp_score(likelihood, solver, event=Matern, n_sweeps=2000):
    X = np.linspace(0, 1, 4)[:, None]
    priors = [
        {"length_scale": LogNormal(s, 0.2), "amplitude": LogNormal(0.6, 0.2)} for s in (1.0, 0.3)
    ]
    target = log_sum_exp_target(
        X, np.ones(4), [RBF(**priors[0]), event(**priors[1])], likelihood, solver
    )
    model, table = target.model, target.model.table
    assert (target.process is None) == (event is RBF)
    table.centre[model.levels], table.spread[target.free] = 0.3, 0.25
    if likelihood == "gaussian":
        table.centre[model.likelihood.spread] = 0.0

    def redraw(state, rng):
        x = target.expand(state.hyper)
        z = soft_maximum(state.density.latents, np.exp(x[model.log_eta]))[0]
        if likelihood == "gaussian":
            y = rng.normal(z, np.exp(x[model.likelihood.spread]))
        else:
            y = 1.0 * rng.poisson(np.exp(z + model.likelihood.log_exposure))
        target.model = replace(model, likelihood=replace(model.likelihood, y=y))

    def latents(state):
        x = target.expand(state.hyper)
        amplitudes = [component.terms[0].variance(x) ** 0.5 for component in model.components]
        standard = (state.density.latents - model.means(x)) / amplitudes
        return np.append(state.position[: len(target.free)], standard[[0, 2]])

    return geweke_score(
        target, redraw, table.centre[target.free], table.spread[target.free], latents, n_sweeps
    )


def network_score(n_sweeps=2000):
    X, Y = related_outputs(4)
    kernels = {
        "node_kernel": Matern(LogNormal(0.5, 0.3), columns=0) + White(LogNormal(0.5, 0.3)),
        "weight_kernel": RBF(LogNormal(0.5, 0.3), columns=0),
    }
    predictor = GPRNRegressor(1, tol=1e3, **kernels).fit(X, Y[:, :2])._groups[0][1]
    model, x = with_sampled_weights(predictor.model, predictor.states[0])
    table, outputs, target = model.table, model.outputs, CollapsedTarget(model, predictor.solver, x)
    table._groups, table.spread[target.free], table.centre[model.log_noise] = [], 0.4, -0.3

    def redraw(state, rng):
        x = target.expand(state.hyper)
        offsets, node_noise, output_noise, _ = model.observation(x)
        prior = gram(model.latents[0], x, model.X, model.X)[0] + node_noise * np.eye(4)
        node = np.linalg.cholesky(prior) @ rng.normal(size=4)
        z = rng.normal(
            offsets + (model.weights.at(x, model.X).mean[:, 0] * node).T, output_noise**0.5
        )
        outputs.y, outputs._fixed = outputs.centre + outputs.unit * z, None

    centre, spread, loads = table.centre.copy(), table.spread.copy(), model.weights.loads
    centre[loads], spread[loads] = 0.0, np.exp(centre[model.weights.log_scales])[:, :, None]
    table.spread[loads], table.centre[loads] = np.inf, 0.0

    def standardised(state):
        x = target.expand(state.hyper)
        standard = (x - centre) / spread
        standard[loads] = x[loads] / np.exp(x[model.weights.log_scales])[:, :, None]
        return standard[target.free]

    return geweke_score(
        target, redraw, centre[target.free], spread[target.free], standardised, n_sweeps
    )


SCORES = {
    "measurements, dense": lambda **options: log_sum_exp_score("gaussian", "dense", **options),
    "counts, features and states": lambda **options: log_sum_exp_score(
        "poisson", "markov", **options
    ),
    "counts, features and low rank": lambda **options: log_sum_exp_score(
        "poisson", "low_rank", **options
    ),
    "measurements, features alone": lambda **options: log_sum_exp_score(
        "gaussian", "low_rank", RBF, **options
    ),
    "network": network_score,
}


@pytest.mark.parametrize("case", SCORES)
def test_joint_distribution(case):
    assert SCORES[case]() < 4.5


@pytest.mark.parametrize("case", ["counts, features and states", "network"])
def test_joint_distribution_notices_a_broken_acceptance(case, monkeypatch):
    monkeypatch.setattr(hmc, "energy_error", lambda start, end, gained: start.value - end.value)
    assert SCORES[case]() > 4.5


class Stiffening(hmc.Target):
    """A normal so much narrower than the first metric that a short warm-up cannot tune to it."""

    x, free, cost = np.zeros(1), np.arange(1), 1.0

    def density(self, hyper, white):
        return hmc.Density(-0.5e6 * hyper @ hyper, -1e6 * hyper, white, hyper)

    def fitted(self, hyper, latents, rng):
        return latents


def test_stuck_chains_go_back_to_warm_up():
    def run(n_draws):
        schedule, metric = Schedule(2, 8, n_draws, None, int), hmc.Metric(np.zeros(1), np.eye(1))
        return sample(Stiffening(), metric, schedule, np.random.default_rng(0), lambda h: {"h": h})

    assert not run(200).report.passed
    samples = run("auto")
    assert samples.report.passed
    assert_allclose(samples.hypers.std(), 1e-3, rtol=0.25)


@pytest.mark.parametrize("solver", ["dense", "markov", "low_rank"])
def test_one_component_is_the_exact_gp(solver):
    X, y = sine(25, noise=0.3)
    kind = RBF if solver == "low_rank" else Matern
    kernel, new = (
        kind(0.25, amplitude=0.8, fixed=["length_scale", "amplitude"]),
        np.linspace(-0.1, 1.1, 9)[:, None],
    )
    model = LogSumExpGPRegressor(1, kernels=kernel, solver=solver, random_state=0).fit(X, y)
    # Integrate the noise on a grid, and the mean as a constant kernel, under their priors.
    offset, moments, masses = (1.5 * y.std()) ** 2, [], []
    for log_noise in np.linspace(-3, 1, 200):
        gram_ = kernel(X) + offset + np.exp(2 * log_noise) * np.eye(25)
        gain = np.linalg.solve(gram_, kernel(X, new) + offset).T
        mean = y.mean() + gain @ (y - y.mean())
        moments.append(
            [mean, mean**2 + (kernel(new) + offset - gain @ (kernel(X, new) + offset)).diagonal()]
        )
        misfit = (y - y.mean()) @ np.linalg.solve(gram_, y - y.mean()) + np.linalg.slogdet(gram_)[1]
        masses.append(np.exp(-0.5 * (misfit + ((log_noise - np.log(0.2 * y.std())) / 2) ** 2)))
    mean, second = np.average(moments, axis=0, weights=masses)
    ours, std = model.predict(new, return_std=True, noise=False)
    error = 4 / np.sqrt(min(model.diagnostics_["min_ess"], 120))
    assert_allclose((ours - mean) / std, 0, atol=error)
    assert_allclose(std, np.sqrt(second - mean**2), rtol=error / 1.4)


class Cliff(hmc.Target):
    """A standard normal whose arithmetic breaks down beyond 1."""

    def __init__(self, failure):
        self.failure = failure

    def density(self, hyper, white):
        value = -0.5 * hyper @ hyper if hyper[0] < 1 else self.failure()
        return hmc.Density(value, -hyper, white, hyper)

    def fitted(self, hyper, latents, rng):
        return latents


@pytest.mark.parametrize(
    "failure", [lambda: np.nan, lambda: np.inf, lambda: np.linalg.cholesky([[-1.0]])]
)
def test_a_breakdown_is_a_counted_rejection(failure):
    target, metric, rng = (
        Cliff(failure),
        hmc.Metric(np.zeros(1), np.eye(1)),
        np.random.default_rng(0),
    )
    state, n_divergent = hmc.evaluate(target, metric, np.empty(0), np.zeros(1)), 0
    for _ in range(100):
        state, info = hmc.move_outer(target, metric, state, np.empty(0), hmc.Pace(0.5, 1.5, 8), rng)
        n_divergent += info.divergent
        assert state.hyper[0] < 1
    assert 5 < n_divergent < 40


def test_diagnostics_name_what_did_not_mix():
    good = np.random.default_rng(0).normal(size=(2, 300, 3))
    assert diagnose({"a": good}, good, 0, thorough=False).trouble() is None
    assert (
        "worst for b"
        in diagnose({"a": good, "b": good + [[[0]], [[2]]]}, good, 0, thorough=False).trouble()
    )
    assert not diagnose({"a": good}, good.cumsum(axis=1), 0, thorough=False).passed


def test_switched_nodes_are_put_back():
    network = GPRNRegressor(3, node_kernel=RBF(), weight_kernel=RBF(), tol=10.0).fit(
        *related_outputs(30)
    )
    predictor = network._groups[0][1]
    model, x = with_sampled_weights(predictor.model, predictor.states[0])
    switched, weights = x.copy(), model.weights
    first, last = (np.append(model.nodes[k].positions, weights.of_node(k)) for k in (0, 2))
    switched[first], switched[last] = x[last], x[first]
    switched[weights.constant[:, 0]] *= -1
    switched[weights.loads[:, 0]] *= -1
    assert_allclose(
        model.objective(switched, predictor.solver), model.objective(x, predictor.solver), atol=1e-4
    )
    assert_allclose(align_nodes(model, np.array([x, switched]), x), [x, x])
