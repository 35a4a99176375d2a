"""NumPyro's NUTS on a spectral (Hilbert-space) basis: 2 chains of 500 + 500 iterations."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from arviz_stats.base import array_stats
from numpyro import distributions as dist
from scipy.special import logsumexp
from scipy.stats import norm

numpyro.enable_x64()


def _basis(x, size, half_width):
    frequencies = np.pi * np.arange(1, size + 1) / (2 * half_width)
    return np.sin((x[:, None] + half_width) * frequencies) / np.sqrt(half_width), frequencies


def _rbf_process(name, x, size, half_width, amplitude, length_scale):
    """Sample a non-centred RBF process whose two values have log-normal priors at these medians."""
    basis, frequencies = _basis(x, size, half_width)
    amplitude = numpyro.sample(f"{name}_amplitude", dist.LogNormal(np.log(amplitude), 1))
    length = numpyro.sample(f"{name}_length", dist.LogNormal(np.log(length_scale), 0.7))
    white = numpyro.sample(f"{name}_white", dist.Normal().expand([size]))
    root_spectrum = (2 * np.pi) ** 0.25 * length**0.5 * jnp.exp(-((length * frequencies) ** 2) / 4)
    return basis @ (amplitude * root_spectrum * white)


def _sample(model, x, y, x_test):
    """Return draws at `x_test` and the figures. Compiling is not counted, as it is not for us."""
    compiling = []

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiling.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model, init_strategy=numpyro.infer.init_to_median),
        num_warmup=500, num_samples=500, num_chains=2, chain_method="sequential",
        progress_bar=False,
    )  # fmt: skip
    start = time.process_time()
    sampler.run(jax.random.key(0), x, y)
    chains = jax.device_get(sampler.get_samples(group_by_chain=True))
    seconds = time.process_time() - start - sum(compiling)
    # Hyperparameters and fitted values, as in our own diagnostics.
    watched = np.dstack([draws for name, draws in chains.items() if not name.endswith("_white")])
    figures = {
        "CPU seconds": seconds,
        "max R-hat": array_stats.rhat(watched, chain_axis=0, draw_axis=1).max(),
        "least ESS": array_stats.ess(watched, chain_axis=0, draw_axis=1).min(),
    }
    free = {name: draws for name, draws in sampler.get_samples().items() if name[:4] != "fit_"}
    return numpyro.infer.Predictive(model, free)(jax.random.key(1), x_test), figures


def _peaks_model(x, y=None):
    means = numpyro.sample("means", dist.Normal(0, 2).expand([2]))
    steady = means[0] + _rbf_process("steady", x, 20, 6, 1, 1.5)
    peaked = means[1] + _rbf_process("slow", x, 20, 6, 2, 1.5)
    peaked += _rbf_process("fast", x, 120, 3.5, 1, 0.1)
    mean = numpyro.deterministic("fit_mean", jnp.logaddexp(steady, peaked))
    noise = numpyro.sample("noise", dist.LogNormal(np.log(0.1), 1))
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def peaks(X, y, X_test):
    """Fit Neal's two-component model; return the posterior mean and the figures."""
    draws, figures = _sample(_peaks_model, X[:, 0], y, X_test[:, 0])
    return np.mean(draws["fit_mean"], axis=0), figures


def _gprn_model(x, y=None):
    node = _rbf_process("node", x, 40, 3, 1, 0.4)
    weight = numpyro.sample("constant", dist.Normal()) + _rbf_process("weight", x, 30, 3, 0.7, 0.7)
    noises = numpyro.sample("noises", dist.LogNormal(np.log([0.3, 0.1]), 1))
    mean = numpyro.deterministic(
        "fit_mean", numpyro.sample("offset", dist.Normal()) + weight * node
    )
    std = numpyro.deterministic("fit_std", jnp.hypot(weight * noises[0], noises[1]))
    numpyro.sample("y", dist.Normal(mean, std), obs=y)


def gprn(X, y, X_test, y_test):
    """Fit a GPRN with one input, node and output; return the test log density and the figures."""
    x, x_test = ((inputs[:, 0] - X.mean()) / X.std() for inputs in (X, X_test))
    draws, figures = _sample(_gprn_model, x, (y - y.mean()) / y.std(), x_test)
    each = norm.logpdf(y_test, y.mean() + y.std() * draws["fit_mean"], y.std() * draws["fit_std"])
    return logsumexp(each, axis=0) - np.log(len(each)), figures
