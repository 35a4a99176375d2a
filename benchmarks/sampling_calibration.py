"""Simulation-based calibration (Talts et al. 2018) of each sampled model.

Values are drawn from the prior and data from the model. If the sampler is right, the true value's
rank among the draws is uniform. A fit scales its priors to the data, so each model is built once
on other data and then sampled through the private interface.
"""

import copy
from functools import partial

import numpy as np
from scipy.stats import kstest

import skgprn
from benchmarks.harness import main
from skgprn._inference.ep import ExpectationPropagation
from skgprn._inference.mcmc import Schedule, sample_network, sample_posterior
from skgprn._inference.mcmc.network import TYPICAL_CHANGE
from skgprn._inference.optimise import Limits, maximise
from skgprn._model.process import ProcessModel
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, LogNormal, Matern, White
from skgprn.kernels._terms import gram

N_DATA_SETS = 100
X = np.linspace(0, 1, 25)[:, None]
CHOICE, SCHEDULE = SolverChoice(), Schedule(1, 80, 120, None, int)
NETWORK_SCHEDULE = Schedule(1, 400, 500, None, int)  # its chains mix more slowly


def _kernel(length, kind=Matern):
    return kind(LogNormal(length, 0.4), amplitude=LogNormal(0.7, 0.4))


def _draw(kernel, x, rng):
    return rng.multivariate_normal(np.zeros(len(X)), gram(kernel.terms, x, X, X)[0], method="eigh")


def _from_prior(model, positions, rng):
    """Return a copy of the model, and `x` with these entries drawn from their priors."""
    model = copy.deepcopy(model)
    x = model.table.start.copy()
    x[positions] = rng.normal(model.table.centre[positions], model.table.spread[positions])
    return model, x


def _with_outputs(model, y):
    return model.changed(outputs=model.outputs.with_values(y, np.zeros(y.shape)))


def _latent_ranks(model, rng):
    model, x = _from_prior(model, model.free, rng)
    F = np.array([_draw(kernel, x, rng) for kernel in model.kernels])
    F += rng.normal(model.latent_means(x), np.sqrt(model.white_variances(x)), F.T.shape).T
    z, outputs = model.link._standardised(F.copy(), x[model.link_slots]), model.outputs
    if model.additive:
        y = outputs.centre + outputs.unit * model.likelihood._sample(z, rng, model.values(x))
    else:
        y = model.likelihood._sample(outputs.centre + outputs.unit * z, rng, model.values(x))
    model, limits = _with_outputs(model, y[:, None]), Limits(100, 0.03)
    if isinstance(model, ProcessModel):
        start = maximise(model, model.table.start, CHOICE, limits).x, None
    else:
        run = ExpectationPropagation(model, model.table.start, CHOICE).run(limits)
        start = run.x, run.sites
    result = sample_posterior(model, *start, CHOICE, SCHEDULE, rng, True)
    below = (result.states < x)[:, model.free]
    if result.sites:
        below = np.hstack([below, result.sites.values[:, len(X) // 2] < F[:, len(X) // 2]])
    return below


def _network_ranks(model, rng):
    weights, (node,) = model.weights, model.nodes
    known = [weights.constant.ravel(), model.offsets, model.log_noise, node.positions]
    known = np.concatenate([*known, weights.kernel.positions])
    known = known[model.table.free[known]]
    model, x = _from_prior(model, known, rng)
    x[weights.log_scales] = rng.normal(np.log(TYPICAL_CHANGE), 1.5)
    w = x[weights.constant[0]] + np.exp(x[weights.log_scales[0]]) * _draw(weights.kernel, x, rng)
    offsets, node_noise, output_noise, _ = model.observation(x)
    z = rng.normal(w * rng.normal(_draw(node, x, rng), node_noise**0.5), output_noise**0.5)
    model = _with_outputs(model, model.outputs.centre + model.outputs.unit * (offsets + z)[:, None])
    start = maximise(model, model.table.start, CHOICE, Limits(100, 0.03)).x
    states = sample_network(model, start, CHOICE, NETWORK_SCHEDULE, rng)[1]
    for values in states, x:  # the node's sign is open
        values[..., weights.constant] = np.abs(values[..., weights.constant])
    watched = np.append(known, weights.log_scales)
    return states[:, watched] < x[watched]


def _calibrate(bench, title, regressor, ranks=_latent_ranks):
    def ours():
        rng = np.random.default_rng(0)
        predictor = regressor.fit(X, rng.poisson(4 + 3 * np.sin(7 * X[:, 0])))._groups[0][1]
        model = predictor.most_probable.model
        runs = [ranks(model, stream) for stream in rng.spawn(N_DATA_SETS)]
        shares = np.array([(r.sum(0) + rng.random(r.shape[1])) / (len(r) + 1) for r in runs])
        least = kstest(shares, "uniform").pvalue.min()
        return {
            "least p-value, Bonferroni": min(least * shares.shape[1], 1.0),
            "90% intervals cover": np.mean(np.abs(shares - 0.5) < 0.45),
        }

    targets = {"least p-value, Bonferroni": ">= 0.01", "90% intervals cover": "0.87 to 0.93"}
    bench.compare(f"Calibration over {N_DATA_SETS} data sets: {title}", ours, targets=targets)


NOISE, EVENTS = White(LogNormal(0.4, 0.4)), [_kernel(0.5, RBF), _kernel(0.08)]
CASES = {
    "gaussian": skgprn.GPRegressor(_kernel(0.3) + NOISE, likelihood="gaussian"),
    "student_t": skgprn.GPRegressor(_kernel(0.3) + NOISE, likelihood="student_t"),
    "counts": skgprn.GPRegressor(_kernel(0.3), likelihood="negative_binomial"),
    "events": skgprn.LogSumExpGPRegressor(kernels=EVENTS),
    "counted_events": skgprn.LogSumExpGPRegressor(kernels=EVENTS, likelihood="poisson"),
}


def network(bench):
    regressor = skgprn.GPRNRegressor(
        1,
        node_kernel=Matern(LogNormal(0.3, 0.4)) + NOISE,
        weight_kernel=RBF(LogNormal(0.6, 0.2)),
        private_kernel=None,
        likelihood="gaussian",
    )
    _calibrate(bench, "a network with a changing weight", regressor, _network_ranks)


if __name__ == "__main__":
    cases = {name: partial(_calibrate, title=name, regressor=own) for name, own in CASES.items()}
    main(__doc__, network, **cases)
