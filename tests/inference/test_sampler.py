"""The sampler is exact: known posteriors, and Geweke's joint-distribution test."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skgprn import GPRegressor, GPRNRegressor, LatentGPRegressor, LogSumExpGPRegressor
from skgprn._inference.mcmc import chains, hmc, latent, trajectory
from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.collapsed import CollapsedTarget
from skgprn._inference.mcmc.diagnostics import Report, combine_reports, diagnose
from skgprn._inference.mcmc.expansions import expand_terms
from skgprn._inference.mcmc.network import align_nodes, with_sampled_weights
from skgprn._inference.mcmc.posterior import relabelled
from skgprn._inference.mcmc.sampling import sample
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, Categorical, LogNormal, Matern, Periodic, White
from skgprn.kernels._terms import diagonal, gram
from skgprn.links import LogSumExp, Product, Sum
from tests.models import SHORT, related_outputs, short_chains, sine
from tests.reference import bind, latent_target, numerical_gradient


def geweke_score(target, redraw, centre, spread, statistics, n_sweeps):
    """Alternate a transition with fresh data, which leaves the prior as the joint's marginal.

    Returns the largest error, in standard errors, of moments that are 0 under the prior.
    """
    target.prior = target.model.prior  # the caller has changed it
    dynamics = hmc.Dynamics(target, centre, np.diag(spread))
    rng, records = np.random.default_rng(0), []
    with np.errstate(all="ignore"):
        state = dynamics.state_at(centre, np.zeros(target.n_white))
        for _ in range(n_sweeps):
            redraw(state, rng)
            state = dynamics.evaluate(state.position, state.white)
            if state is None:
                return np.inf
            state = dynamics.iterate(state, np.array([0.5, 0.5]), 3, rng)[0]
            standard = statistics(state)
            records.append(np.append(standard, standard**2 - 1))
    batches = np.reshape(records, (25, -1, len(records[0]))).mean(axis=1)
    # A chain that drifts away must not hide behind its own standard error.
    errors = np.minimum(batches.std(axis=0, ddof=1) / 5, 0.1)
    return np.abs(batches.mean(axis=0) / errors).max()


def latent_score(likelihood, link, solver, event=Matern, n_sweeps=1000):
    X = np.linspace(0, 1, 4)[:, None]
    kernels = [
        kind(LogNormal(length, 0.2), amplitude=LogNormal(0.4, 0.2))
        for kind, length in ((RBF if solver == "low_rank" else Matern, 1.0), (event, 0.3))
    ]
    kernels[0] += White(LogNormal(0.2, 0.2))
    target = latent_target(X, np.array([1, 2, 0, 1]), kernels, likelihood, link, solver)
    model, table, outputs = target.model, target.model.table, target.model.outputs
    table.centre[model.means], table.spread[target.free] = 0.0, 0.25
    if model.additive:
        table.centre[model.noise.positions] = 0.5

    def redraw(state, rng):
        x = state.density.x
        z = model.link._standardised(state.density.latents[0].copy(), x[model.link_slots])
        if model.additive:
            y = outputs.centre + outputs.unit * model.likelihood._sample(z, rng, model.values(x))
            sites = target.sites  # they move with y, which must not move the latents
            sites.values[sites.last] -= sites.gain * (y - outputs.y[:, 0]) / outputs.unit
        else:
            y = 1.0 * rng.poisson(np.exp(np.minimum(outputs.centre + outputs.unit * z, 30)))
        outputs.y, outputs._known = y[:, None], {}

    def latents(state):
        x = state.density.x
        smooth = [diagonal(k.terms, x, X)[0][0] for k in model.kernels]
        variances = smooth + model.white_variances(x)
        standard = (state.density.latents[0].T - x[model.means]) / np.sqrt(variances)
        return np.append(state.position, standard[[0, 2]])

    return geweke_score(
        target, redraw, table.centre[target.free], table.spread[target.free], latents, n_sweeps
    )


def network_score(n_sweeps=1000):
    X, Y = related_outputs(4)
    kernels = {
        "node_kernel": Matern(LogNormal(0.5, 0.3), columns=0) + White(LogNormal(0.5, 0.3)),
        "weight_kernel": RBF(LogNormal(0.5, 0.3), columns=0),
    }
    network = GPRNRegressor(1, private_kernel=None, likelihood="gaussian", tol=1e3, **kernels)
    predictor = network.fit(X, Y[:, :2])._groups[0][1].most_probable
    target = with_sampled_weights(predictor.model, predictor.states[0], SolverChoice())
    target.inverse_error[:] = 0.3
    model, table, outputs = target.model, target.model.table, target.model.outputs
    table._groups, table.spread[target.free], table.centre[model.log_noise] = [], 0.4, -0.3

    def redraw(state, rng):
        x = state.density.x
        offsets, node_noise, output_noise, _ = model.observation(x)
        prior = gram(model.latents[0], x, model.X, model.X)[0] + node_noise * np.eye(4)
        node = np.linalg.cholesky(prior) @ rng.normal(size=4)
        z = rng.normal(
            offsets + (model.weights.at(x, model.X).mean[:, 0] * node).T, output_noise**0.5
        )
        outputs.y, outputs._known = outputs.centre + outputs.unit * z, {}

    centre, spread, loads = table.centre.copy(), table.spread.copy(), model.weights.loads
    centre[loads], spread[loads] = 0.0, 1.0
    table.spread[loads], table.centre[loads] = np.inf, 0.0

    def standardised(state):
        x = state.density.x
        standard = (x - centre) / spread
        standard[loads] = x[loads] / np.exp(x[model.weights.log_scales])[:, :, None]
        return standard[target.free]

    return geweke_score(
        target, redraw, centre[target.free], spread[target.free], standardised, n_sweeps
    )


SCORES = {
    "measurements, dense": lambda: latent_score("gaussian", LogSumExp(), "dense"),
    "counts, states": lambda: latent_score("poisson", LogSumExp(relative=True), "markov"),
    "a differenced link, waves": lambda: latent_score("gaussian", Product(), "low_rank", RBF),
    "network": network_score,
}


@pytest.mark.parametrize("case", SCORES)
def test_joint_distribution(case):
    assert SCORES[case]() < 4.5


def test_joint_distribution_notices_a_broken_acceptance(monkeypatch):
    propose = hmc.propose

    def careless(integrate, *others):
        return propose(lambda *path: (0.0, integrate(1.5, 3)[1]), *others)

    monkeypatch.setattr("skgprn._inference.mcmc.latent.propose", careless)
    assert latent_score("poisson", LogSumExp(), "markov", n_sweeps=250) > 4.5


class Toy(hmc.Target):
    """A density of one number."""

    x, free, size = np.zeros(1), np.arange(1), 1

    def __init__(self, log_density, slope):
        self.log_density, self.slope = log_density, slope

    def density(self, hyper, white, factors=None):
        return hmc.Density(self.log_density(hyper[0]), self.slope(hyper), hyper, hyper)

    def fitted(self, density, rng):
        return density.x

    def guessed_root(self):
        return np.eye(1)


def test_the_kept_draws_span_the_run_and_have_their_own_latents():
    normal, schedule = Toy(lambda h: -0.5 * h**2, np.negative), Schedule(2, 10, 600, None, int)
    samples = sample(normal, schedule, np.random.default_rng(0), lambda h: {"h": h})
    assert len(samples.kept) == 60 and np.diff([0, *samples.kept, 600]).max() <= 20
    assert_allclose(samples.latents, samples.xs[:, samples.kept])


def test_the_diagnosed_values_are_draws_of_the_fit():
    X, y = sine(12, noise=0.3)
    model = GPRegressor(Matern(), warp=None).fit(X, y)
    predictor, rng = model._groups[0][1], np.random.default_rng(0)
    target = CollapsedTarget(predictor.model, predictor.components[0].solver, predictor.states[0])
    density = target.density(target.x[target.free], np.empty(0))
    draws = y.mean() + y.std() * np.array([target.fitted(density, rng) for _ in range(500)])
    mean, std = model.predict(X, return_std=True, noise=False)
    assert_allclose((draws.mean(axis=0) - mean) / std, 0, atol=0.2)
    assert_allclose(draws.std(axis=0), std, rtol=0.15)


def test_stuck_chains_go_back_to_warm_up(monkeypatch):
    # A normal so much narrower than the first metric that a short warm-up cannot tune to it.
    narrow = Toy(lambda h: -0.5e6 * h**2, lambda h: -1e6 * h)
    monkeypatch.setattr(chains, "curvature_root", lambda gradient, guess: guess)

    def run(n_draws):
        schedule = Schedule(2, 8, n_draws, None, int)
        return sample(narrow, schedule, np.random.default_rng(0), lambda h: {"h": h})

    assert not run(200).report.passed
    samples = run("auto")
    assert samples.report.passed
    assert_allclose(np.quantile(np.abs(samples.xs), 0.68), 1e-3, rtol=0.25)


@pytest.mark.parametrize("solver", ["dense", "markov", "low_rank"])
def test_a_sum_of_latents_is_the_exact_gp(solver):
    (X, y), new = sine(25, noise=0.3), np.linspace(-0.1, 1.1, 9)[:, None]
    kind, fixed = RBF if solver == "low_rank" else Matern, ["length_scale", "amplitude"]
    kernels = [kind(0.25, amplitude=0.8, fixed=fixed), kind(1.0, amplitude=0.5, fixed=fixed)]
    model = LatentGPRegressor(kernels=kernels, inference="mcmc", solver=solver, random_state=0)
    model, kernel = model.fit(X, y), kernels[0] + kernels[1]
    # Integrate the noise on a grid, and the means as a constant kernel, under their priors.
    offset, moments, masses = 2 * (2 * y.std()) ** 2, [], []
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


@pytest.mark.parametrize("case", ["counts", "events"])
def test_expectation_propagation_agrees_with_sampling(case):
    X, y = sine(50, noise=0.2)
    smooth, sharp = (
        Matern(v, amplitude=1.0, fixed=["length_scale", "amplitude"]) for v in (0.5, 0.05)
    )
    if case == "counts":
        model, y = GPRegressor(smooth, likelihood="poisson"), np.round(2 * np.exp(y))
    else:
        model = LogSumExpGPRegressor(kernels=[smooth, sharp], scale=0.3)
        y = y + 2 * np.exp(-(((X[:, 0] - 0.6) / 0.04) ** 2))

    def answers():
        model.fit(X, y)
        return model.predict(X, return_std=True, noise=False), getattr(model, "predict_loo", int)()

    (mean, std), left_out = answers()
    model.set_params(inference="mcmc", random_state=0)
    (sampled_mean, sampled_std), sampled_left_out = answers()
    assert np.sqrt(np.mean(((mean - sampled_mean) / sampled_std) ** 2)) < 0.25
    assert_allclose(np.mean(std / sampled_std), 1, atol=0.15)
    if case == "counts":  # importance weights take each row out of the draws
        assert np.std(sampled_left_out - sampled_mean - left_out + mean) < 0.4 * np.std(
            left_out - mean
        )


@short_chains
def test_draws_are_named_and_like_events_are_ordered():
    X, y = sine(30)
    model = LogSumExpGPRegressor(3, kernels=Matern(), inference="mcmc", **SHORT).fit(X, 10 + y)
    draws, predictor = model.draws_, model._groups[0][1]
    assert {"mean", "scale", "noise_std", "component_0__amplitude"} < set(draws)
    assert draws["mean"].shape == (1, 30, 3) and abs(draws["mean"][..., 0].mean() - 10) < 2
    assert (draws["component_1__length_scale"] >= draws["component_2__length_scale"]).all()
    fitted, states = predictor.model, predictor.states
    first, second = (np.append(fitted.kernels[k].positions, fitted.means[k]) for k in (1, 2))
    switched = states.copy()
    switched[:, first], switched[:, second] = states[:, second], states[:, first]
    restored, sources = relabelled(fitted, switched)
    assert_allclose(restored, states)
    assert (sources == [0, 2, 1]).all()


@pytest.mark.parametrize(
    "failure", [lambda: np.nan, lambda: np.inf, lambda: np.linalg.cholesky([[-1.0]])]
)
def test_a_breakdown_is_a_counted_rejection(failure):
    cliff = Toy(lambda h: -0.5 * h**2 if h < 1 else failure(), np.negative)
    dynamics, rng = hmc.Dynamics(cliff, np.zeros(1), np.eye(1), 1.5), np.random.default_rng(0)
    state, n_divergent = dynamics.state_at(np.zeros(1), np.empty(0)), 0
    for _ in range(100):
        state, outer, _ = dynamics.iterate(state, np.array([0.5, 0.5]), 8, rng)
        n_divergent += outer.divergent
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
    predictor = network._groups[0][1].most_probable
    target = with_sampled_weights(predictor.model, predictor.states[0], SolverChoice())
    model, x = target.model, target.model.table.extended(predictor.states[0])
    switched, weights = x.copy(), model.weights
    first, last = (np.append(model.nodes[k].positions, weights.of_node(k)) for k in (0, 2))
    switched[first], switched[last] = x[last], x[first]
    switched[weights.constant[:, 0]] *= -1
    switched[weights.loads[:, 0]] *= -1
    assert_allclose(
        model.objective(switched, predictor.solver), model.objective(x, predictor.solver), atol=1e-4
    )
    assert_allclose(align_nodes(model, np.array([x, switched]), x), [x, x])


def test_the_worst_quantity_may_be_the_one_with_the_lower_r_hat():
    reports = [Report(1.06, 500.0, 1, "a", 100), Report(1.02, 20.0, 2, "b", 100)]
    assert combine_reports(reports) == Report(1.06, 20.0, 3, "b", 100)


def test_chains_of_unlike_spread_fail_on_r_hat_alone():
    draws = np.random.default_rng(0).normal(size=(2, 1000, 1)) * [[[1]], [[3]]]
    report = diagnose({"a": draws}, draws, 0, thorough=True)
    assert report.min_ess > 1000 and report.max_rhat > 1.1 and not report.passed


SERIES = [Matern(columns=0) + Periodic(period=2.0, columns=0), Matern(0.5, nu=0.5, columns=0)]
WAVES = [RBF(3.0) + White(0.1), RBF(0.8, columns=0)]
PANEL = [Matern(columns=0) * Categorical(columns=1) + White(0.1), RBF(0.8, columns=0)]


@pytest.mark.parametrize(
    ("solver", "kernels", "likelihood", "link"),
    [
        ("dense", [RBF(), Matern(0.5) + White(0.1)], "gaussian", LogSumExp()),
        ("dense", [RBF(), Matern(0.5)], "student_t", Product()),
        ("dense", [RBF(), RBF(0.5), Matern(0.5)], "gaussian", LogSumExp(-1.0, relative=True)),
        ("low_rank", [*WAVES, Matern()], "poisson", Sum()),
        ("auto", WAVES, "gaussian", LogSumExp(relative=True)),
        ("auto", PANEL, "poisson", LogSumExp(relative=True)),
        ("markov", SERIES, "negative_binomial", LogSumExp()),
        ("markov", SERIES, "gaussian", LogSumExp(-1.0, relative=True, gap=30.0)),
        ("auto", None, "negative_binomial", LogSumExp(relative=True, gap=8.0)),
    ],
)
def test_the_latent_targets_slopes(solver, kernels, likelihood, link, monkeypatch):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(0, 5, 60), rng.integers(3, size=60)])
    y = rng.poisson(5 + 3 * np.sin(X[:, 0]))
    target = latent_target(X, y, kernels, likelihood, link, solver)
    hyper = target.x[target.free] + rng.normal(0, 0.05, len(target.free))
    white = rng.normal(0, 0.5, target.n_white)
    state = hmc.Dynamics(target, hyper, np.eye(len(hyper))).state_at(hyper, white)
    expected = numerical_gradient(lambda h: target.density(h, white).value, hyper, step=1e-4)
    assert_allclose(state.density.by_hyper, expected, rtol=2e-3, atol=5e-3)

    # The compiled rows are those of the model, which differences can stand in for.
    F, rows = state.density.latents[0], latent.RowTerms(target.model, state.density.x)
    z, by_latents, by_tau = rows.link(F, 0.0)
    for own, general in zip((z, by_latents), rows._any_link(F, 0.0), strict=False):
        assert_allclose(own, general, atol=1e-4)
    assert_allclose(by_tau, (rows.link(F, 1e-6)[0] - z) / 1e-6, atol=1e-4)
    value, scores = rows._any_likelihood(z)
    assert_allclose(rows.total(F)[0], value + target.model.log_slopes(state.density.x).sum())
    assert_allclose(rows.likelihood(z)[1], scores, rtol=1e-4, atol=1e-4)

    # An inner trajectory keeps its energy, and ends where the outer density says it does.
    runs = []

    def integrate(system, *others):
        error, end = trajectory.integrate(system, *others)
        assert_allclose(end[0], trajectory._integrate(system, *others)[1][0], atol=1e-6)
        runs.append((system, error, end))
        return error, end

    monkeypatch.setattr(latent, "integrate", integrate)
    moved = target.move_latents(state, hmc.Path(0.001, 0.3, 500), rng).end
    (system, error, (offsets, _, tau, _)), others = runs[0], np.arange(len(F)) != target.sites.last
    assert abs(error) < 0.003
    expected = system.means + offsets + tau * system.scale_move.response
    assert_allclose(target.density(*moved).latents[0, others], expected[others], atol=1e-4)


@given(
    d=st.integers(1, 2),
    length=st.floats(0.15, 5),
    margin=st.floats(0.1, 1.0),
    place=st.floats(-1, 1),
)
def test_spectral_expansion_holds_its_tolerance(d, length, margin, place):
    points = np.random.default_rng(0).uniform(size=(40, d))
    (terms,), table = bind([RBF([length] * d, amplitude=1.0)], points)
    found = expand_terms(terms, points, table.start - margin, table.start + margin, 10**5)
    x = table.start.copy()
    x[terms[0].factors[0].lengths] += place * margin
    features = found.features.T * np.exp(
        found.offsets + found.slopes @ x - found.decays @ np.exp(2 * x)
    )
    assert_allclose(features @ features.T, RBF(length * np.exp(place * margin))(points), atol=2e-3)


@short_chains
def test_each_series_of_counts_keeps_its_own_dispersion():
    rng, day, series = np.random.default_rng(0), np.tile(np.arange(30), 4), np.repeat(range(4), 30)
    X = pd.DataFrame({"day": pd.to_datetime(day, unit="D"), "series": pd.Categorical(series)})
    size = np.where(series < 2, 1000, 2)
    y = rng.poisson(200 * np.exp(0.2 * np.sin(day / 5 + series)) * rng.gamma(size, 1 / size))
    mean, std = GPRegressor(likelihood="poisson").fit(X, y).predict(X, return_std=True)
    sampled = GPRegressor(likelihood="poisson", inference="mcmc", **SHORT).fit(X, y)
    sampled_mean, sampled_std = sampled.predict(X, return_std=True)
    assert_allclose((sampled_mean - mean) / std, 0, atol=0.4)
    assert_allclose(sampled_std, std, rtol=0.25)
