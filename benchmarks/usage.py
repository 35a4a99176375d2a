"""Everyday use: importing, compiling, small fits, searches, threads, growth and odd problems."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from timeit import timeit
from unittest.mock import patch

import numpy as np
from joblib.externals.loky import get_reusable_executor
from numba.core.event import install_timer
from sklearn.model_selection import GridSearchCV
from threadpoolctl import ThreadpoolController

import skgprn
from benchmarks import calls, peers
from benchmarks.harness import THREAD_VARIABLES, average, main, report, timed
from skgprn.datasets import make_gprn
from skgprn.kernels import RBF
from skgprn.metrics import log_density_scorer
from tests.random_problems import solve_random_problem


def _in_new_process(variables, function, *arguments):
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, variables), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def importing(bench):
    def run(modules):
        start = partial(subprocess.run, [sys.executable, "-c", f"import {modules}"], check=True)
        return {"wall seconds": timed(start, clock=time.perf_counter, repeat_for=8)[1]}

    rivals = {"sklearn GP + numba": lambda: run("sklearn.gaussian_process, numba")}
    bench.compare("import skgprn", lambda: run("skgprn"), rivals, {"wall seconds": "ratio >= 0.67"})


def _seconds_compiling(name):
    setup, spent = calls.SETUPS[name], [0.0]
    model, data = setup.model(), setup.data(50)
    with install_timer("numba:compiler_lock", spent.append):
        model.fit(*data)
    return sum(spent)


def compiling(bench):
    targets = {"first process": "<= 20", "second process": "<= 1"}
    for name in calls.SETUPS:
        with tempfile.TemporaryDirectory() as cache:
            run = partial(_in_new_process, {"NUMBA_CACHE_DIR": cache}, _seconds_compiling, name)
            figures = {process: run() for process in targets}
        report(f"Seconds in Numba's compiler during the first fit: {name}", figures, {}, targets)


def small_fit(bench):
    def run(fit):
        draws = (make_gprn(100, n_features=2, random_state=seed) for seed in range(5))
        return average({"CPU seconds": timed(partial(fit, X, Y))[1]} for X, Y in draws)

    bench.compare(
        "Default GPRN fit, 100 rows x 3 outputs, mean of 5 draws",
        lambda: run(skgprn.GPRNRegressor(random_state=0).fit),
        {"scikit-learn GPs": lambda: run(lambda X, Y: [peers.sklearn.fit(X, y) for y in Y.T])},
        {"CPU seconds": "<= 0.5"},
    )


def search(bench):
    X, Y = make_gprn(300, n_features=2, random_state=0)
    model = skgprn.GPRNRegressor()
    _, one_fit = timed(lambda: model.fit(X[:240], Y[:240]))
    grid = {"random_state": range(max(2, round(60 / (5 * one_fit))))}  # about a minute in all

    def run(n_jobs):
        searcher = GridSearchCV(model, grid, scoring=log_density_scorer, n_jobs=n_jobs, refit=False)
        return {"wall seconds": timed(lambda: searcher.fit(X, Y), clock=time.perf_counter)[1]}

    targets = {"wall seconds": "ratio >= 1.5"}
    bench.compare("GridSearchCV, n_jobs=2", lambda: run(2), {"n_jobs=1": lambda: run(1)}, targets)
    get_reusable_executor(reuse=True).shutdown()  # or this process waits minutes for its workers


def _wall_seconds(name, n_rows):
    """Time each call with all threads and with one in turns, so that both meet the same noise."""
    pools, every, one = ThreadpoolController(), {}, {}
    for label, call in calls.public_calls(calls.SETUPS[name], n_rows):
        call()
        turns, stop = [], time.perf_counter() + 0.6
        while len(turns) < 3 or time.perf_counter() < stop:
            turns.append([timeit(call, number=1)])
            with pools.limit(limits=1):
                turns[-1].append(timeit(call, number=1))
        every[label], one[label] = np.min(turns, axis=0)
    return every, one


def threads(name, bench):
    default, usual = (
        dict.fromkeys(THREAD_VARIABLES, str(os.cpu_count())),
        calls.SETUPS[name].usual_rows,
    )
    # BLAS keeps its threads only for large dense matrices.
    for n_rows in [usual, 10 * usual][: 1 + (name == "gp_dense")]:
        every, one = _in_new_process(default, _wall_seconds, name, n_rows)
        title = f"Wall seconds with BLAS on every core, as by default: {name}, {n_rows:,} rows"
        report(title, every, {"one thread": one}, dict.fromkeys(one, "ratio >= 0.91"))


def _rank(model):
    """Return the most features, or rows, that a low-rank model predicts from."""
    predictor = model._groups[0][1]
    solvers = [part.solver for part in predictor.processes()]
    return max(solver.size or len(solver.X) for solver in solvers)


def growth(name, bench, scale=1):
    def run(setup, n_rows):
        figures = {}
        for label, call in calls.public_calls(setup, n_rows, n_queries=n_rows, joint=False):
            result, seconds, peak = calls.measure(label, call)
            if label == "fit":  # sampled setups have a fixed number of iterations
                model, count = result, 1 if "n_draws" in setup.options else result.n_iter_
                label, seconds = "fit iteration", seconds / count
            figures |= {f"{label}, s": seconds, f"{label}, MB": peak / 1e6}
        return figures, _rank(model) if name.endswith("low_rank") else 1

    setup = calls.SETUPS[name]
    if setup.estimator == "GPRNRegressor":  # or more rows would get a richer network
        setup = replace(setup, options=setup.options | {"n_nodes": 2, "weight_kernel": RBF()})
    rows = scale * setup.usual_rows
    (small, rank), (large, larger_rank) = run(setup, rows), run(setup, 10 * rows)
    # The documented orders are n³ and n² when dense, and else n rank² and n rank.
    width = 10 if name.endswith("dense") else max(larger_rank / rank, 1)
    limits = {"s": 12 * width**2, "MB": 12 * width}
    title = f"Growth from {rows:,} to {10 * rows:,} rows, fitted and predicted: {name}"
    factors = {label: large[label] / small[label] for label in small}
    report(title, factors, {}, {label: f"<= {limits[label.split()[-1]]:.0f}" for label in small})


def _random_problems(model):
    results, failures, slowest = {}, [], 0.0
    for seed in range(200):
        start = time.process_time()
        try:
            results[seed] = solve_random_problem(model, seed)
        except Exception as error:  # a crash is a figure here
            print(f"  seed {seed}: {error!r}")
        if seed not in results or not results[seed]["finite"]:
            failures.append(seed)
        slowest = max(slowest, time.process_time() - start)
    sizeable = {seed: result for seed, result in results.items() if result["rows"] >= 50}
    worst = max(sizeable, key=lambda seed: sizeable[seed]["error"])
    warned = [seed for seed, result in sizeable.items() if result["warned"]]
    figures = {
        "crashes or NaN": len(failures),
        "worst RMSE over the mean's": sizeable[worst]["error"],
        "share that warn": len(warned) / len(sizeable),
        "90% coverage": np.mean([result["coverage"] for result in sizeable.values()]),
        "slowest, CPU seconds": slowest,
    }
    targets = dict(zip(figures, ["0", "<= 1.25", "< 0.05", "0.85 to 0.95"], strict=False))
    report(f"200 random problems: {type(model).__name__}", figures, {}, targets)
    print(f"  seeds: failed {failures}, worst {worst}, warned {warned}")


def random_gp(bench):
    _random_problems(skgprn.GPRegressor(random_state=0))


def random_gprn(bench):
    _random_problems(skgprn.GPRNRegressor(random_state=0))


def random_log_sum_exp(bench):
    _random_problems(skgprn.LogSumExpGPRegressor(random_state=0))


if __name__ == "__main__":
    main(
        __doc__, importing, compiling, small_fit, search,
        random_gp, random_gprn, random_log_sum_exp,
        **{f"{case.__name__}_{name}": partial(case, name)
           for case in (threads, growth) for name in calls.SETUPS},
        **{f"further_growth_{name}": partial(growth, name, scale=10)
           for name in ("gp_markov", "gp_neighbors")},
    )  # fmt: skip
