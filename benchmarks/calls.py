"""Time and peak memory of every public call, beside scikit-learn's nearest call."""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import skgprn
from benchmarks import peers
from benchmarks.harness import main, timed, traced_bytes
from skgprn import metrics
from skgprn.datasets import make_gprn, make_log_sum_exp

LEVELS = [0.05, 0.5, 0.95]
JOINT_ROWS = 200  # covariances and joint draws are quadratic in the rows asked for
OPTIMISED_ROWS = 2000  # on more, scikit-learn's GP only factors once, as a fit would take minutes


@dataclass
class Setup:
    """One estimator, inference method and solver, with data that suit it."""

    estimator: str
    make: Callable
    usual_rows: int
    options: dict = field(default_factory=dict)

    def model(self):
        return getattr(skgprn, self.estimator)(random_state=0, **self.options)

    def data(self, n_rows):
        X, y = self.make(n_rows, random_state=0)
        if self.estimator == "GaussianImputer":
            return np.where(np.random.default_rng(0).random(y.shape) < 0.2, np.nan, y), None
        return X, y[:, 0] if y.shape[1:] == (1,) else y


def _setups():
    # Short chains of fixed length: this table times calls, and `sampling` times convergence.
    chains = {"n_chains": 2, "n_warmup": 30, "n_draws": 30}
    inputs = {"dense": 3, "low_rank": 5, "markov": 1, "neighbors": 2}
    for prefix, estimator, make, options, solvers in [
        ("gp", "GPRegressor", partial(make_gprn, n_outputs=1), {}, inputs),
        ("gp_given", "GPRegressor", partial(make_gprn, n_outputs=1),
         {"kernel": skgprn.kernels.Matern(nu=2.5)}, ["dense"]),
        ("gp_tanh", "GPRegressor", partial(make_gprn, n_outputs=1), {"warp": "tanh"}, ["dense"]),
        ("gp_mcmc", "GPRegressor", partial(make_gprn, n_outputs=1),
         {"inference": "mcmc", **chains}, ["dense"]),
        ("gprn", "GPRNRegressor", make_gprn, {}, inputs),
        ("gprn_mcmc", "GPRNRegressor", make_gprn,
         {"inference": "mcmc", **chains}, ["low_rank", "markov"]),
        ("lse", "LogSumExpGPRegressor", make_log_sum_exp, {}, ["dense", "low_rank", "markov"]),
        ("poisson", "LogSumExpGPRegressor", partial(make_log_sum_exp, likelihood="poisson"),
         {"likelihood": "poisson"}, ["markov"]),
    ]:  # fmt: skip
        for solver in solvers:
            # Dense rows stay few, since ten times as many times the latents are factored.
            dense_rows = 200 if prefix in ("gp", "gp_given", "gp_tanh") else 60
            rows = dense_rows if solver == "dense" else 1000
            rows = min(rows, 300) if "n_draws" in options else rows
            make_data = partial(make, n_features=inputs[solver])
            if solver == "low_rank":  # which is for smooth functions
                name = "length_scale" if "LogSumExp" in estimator else "node_length_scale"
                make_data = partial(make_data, **{name: 3.0 if "LogSumExp" in estimator else 1.0})
            yield (
                f"{prefix}_{solver}",
                Setup(estimator, make_data, rows, options | {"solver": solver}),
            )
    table = partial(make_gprn, n_features=4, n_outputs=20, n_nodes=5, weight_length_scale=3)
    yield "imputer", Setup("GaussianImputer", table, 2000)
    yield "imputer_mixture", Setup("GaussianImputer", table, 2000, {"n_components": 4})


SETUPS = dict(_setups())


def _fit(model, X, y):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X, y)


def _split(setup, n_rows, n_queries):
    X, y = setup.data(n_rows + n_queries)
    if y is None:
        return X[:n_rows], None, X[n_rows:], None
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def _regressor_calls(model, X, y, joint):
    yield "predict", partial(model.predict, X)
    yield "predict, std", partial(model.predict, X, return_std=True)
    yield "predict, one row", partial(model.predict, X[:1], return_std=True)
    if joint:
        yield "predict, cov", partial(model.predict, X[:JOINT_ROWS], return_cov=True)
        yield "sample_y", partial(model.sample_y, X[:JOINT_ROWS], 10, random_state=0)
    yield "score", partial(model.score, X, y)


def _own_regressor_calls(model, X, y):
    yield "predict_quantiles", partial(model.predict_quantiles, X, LEVELS)
    yield "log_density", partial(model.log_density, X, y)
    for name in metrics.__all__:
        yield name, partial(getattr(metrics, name), model, X, y)
    for name in ["output_covariance", "output_correlation", "predict_nodes", "predict_weights",
                 "predict_components"]:  # fmt: skip
        if hasattr(model, name):
            yield name, partial(getattr(model, name), X)
    if y.ndim == 2:
        yield "predict, given", partial(model.predict, X, given=y * [np.nan, 1, 1])


def _imputer_calls(model, X):
    yield "transform", partial(model.transform, X)
    yield "transform, one row", partial(model.transform, X[:1])


def _stored_calls(model, X, method):
    """A loaded model has none of the factors that the repeated calls above reuse."""
    yield "pickle", lambda: pickle.loads(pickle.dumps(model))
    stored = pickle.dumps(model)
    yield "load, first call", lambda: getattr(pickle.loads(stored), method)(X)


def public_calls(setup, n_rows, n_queries=1000, joint=True, frame=np.asarray):
    """Yield each label and call. The first is the fit, which the others need to have run."""
    X, y, X_new, y_new = _split(setup, n_rows, n_queries)
    model, X, X_new = setup.model(), frame(X), frame(X_new)
    yield "fit", partial(_fit, model, X, y)
    if y is None:
        yield from _imputer_calls(model, X_new)
        for name in ["transform_std", "sample", "score_samples"]:
            yield name, partial(getattr(model, name), X_new)
    else:
        yield from _regressor_calls(model, X_new, y_new, joint)
        yield from _own_regressor_calls(model, X_new, y_new)
    yield from _stored_calls(model, X_new, "transform" if y is None else "predict")


def _peer_calls(setup, n_rows, frame):
    """Yield scikit-learn's calls under our labels, for one output of a regressor."""
    X, y, X_new, y_new = _split(setup, n_rows, 1000)
    X, X_new = frame(X), frame(X_new)
    if y is None:
        model = IterativeImputer()
        yield "fit", partial(_fit, model, X, y)
        yield from _imputer_calls(model, X_new)
    else:
        y, y_new = (values.reshape(len(values), -1)[:, 0] for values in (y, y_new))
        model = clone(peers.sklearn.pipeline(X.shape[1])[-1])  # the inputs need no scaling
        model.set_params(kernel__k1__k2__length_scale=np.full(X.shape[1], 0.3 * X.shape[1] ** 0.5))
        if n_rows > OPTIMISED_ROWS:
            model.set_params(optimizer=None)
        yield "fit", partial(_fit, model, X, y)
        yield from _regressor_calls(model, X_new, y_new, joint=True)
        yield "log_density", lambda: norm.logpdf(y_new, *model.predict(X_new, return_std=True))
    yield from _stored_calls(model, X_new, "transform" if y is None else "predict")


def measure(label, call):
    """Return the result, the CPU seconds and the peak bytes; tracing is slow, so it runs apart.

    A slow call still runs twice if the first may leave factors behind.
    """
    least = 1 if label in ("fit", "load, first call") else 2
    return *timed(call, repeat_for=0.3, least=least), traced_bytes(call)


def _nearest(label, theirs, warped):
    """Name the peer's call that does the same, or else the one that ours has to include."""
    of_means = label in ("predict", "score", "r2_scorer", "neg_mae_scorer")
    if of_means and warped:  # such a mean depends on the variance
        return "predict, std"
    if label in theirs:
        return label
    if "transform" in theirs:
        return "transform"
    return "score" if of_means else "predict, std"


def _print_table(bench, name, n_rows, frame=np.asarray, container="array"):
    setup, y = SETUPS[name], SETUPS[name].data(n_rows)[1]
    # One GP for each output, and for each draw of a sampled model, does the nearest job.
    outputs = 1 if y is None else y.size // n_rows
    copies = outputs * setup.options.get("n_chains", 1) * setup.options.get("n_draws", 1)
    theirs, ours = (
        {label: measure(label, call)[1:] for label, call in calls} if wanted else {}
        for wanted, calls in [
            (bench.peers, _peer_calls(setup, n_rows, frame)),
            (bench.ours, public_calls(setup, n_rows, frame=frame)),
        ]
    )
    print(f"{name}, {n_rows:,} rows, 1,000 queries, {container}; target: ratio >= 1, usually >= 2")
    for label in ours or theirs:
        line = f"  {label:<20}"
        if ours:
            line += f" {1e3 * ours[label][0]:10.2f} ms {ours[label][1] / 1e6:8.2f} MB"
        if theirs:
            nearest = _nearest(label, theirs, "warp" in setup.options)
            (seconds, peak), count = theirs[nearest], outputs if label == "fit" else copies
            if label == "fit" and y is not None and n_rows > OPTIMISED_ROWS:
                nearest = "fit, no optimiser"
            source = f"{count} x scikit-learn {nearest}"
            line += f" | {source:<37} {1e3 * count * seconds:10.2f} ms {peak / 1e6:8.2f} MB"
            line += f" | ratio {count * seconds / ours[label][0]:.3g}" if ours else ""
        print(line, flush=True)


def _as_frame(library, X):
    return library.DataFrame({f"x{j}": column for j, column in enumerate(X.T)})


def run_setup(name, bench):
    """Print the tables of one setup: 50 rows, the usual size and ten times that, then frames.

    Frames get 50 rows, where reading them weighs most.
    """
    usual = SETUPS[name].usual_rows
    for n_rows in (50, usual, 10 * usual):
        _print_table(bench, name, n_rows)
    for library in (pd, pl):
        _print_table(bench, name, 50, partial(_as_frame, library), library.__name__)


if __name__ == "__main__":
    main(__doc__, **{name: partial(run_setup, name) for name in SETUPS})
