"""Threads, processes, clusters and read-only installs."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_info, threadpool_limits

import skgprn
from skgprn import GPRegressor, GPRNRegressor
from skgprn._threads import single_threaded_blas, threaded_if_large
from skgprn.kernels import Matern
from tests.models import MAKERS, SHORT, related_outputs, short_chains, sine

pytestmark = short_chains


def counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def chains(n_jobs):
    model = MAKERS["log_sum_exp"](inference="mcmc", n_jobs=n_jobs, **SHORT | {"n_chains": 2})
    return model.fit(*sine(30)).predict([[0.5], [1.2]])


def outputs(n_jobs):
    return GPRegressor(n_jobs=n_jobs).fit(*related_outputs(30)).predict([[0.5, 0.5]])


def blocks(n_jobs):
    X, Y = related_outputs(2200)
    return (
        GPRegressor(Matern(), solver="neighbors", n_jobs=n_jobs).fit(X, Y[:, 0]).predict(X + 0.01)
    )


def search(n_jobs):
    grid = GridSearchCV(GPRNRegressor(), {"n_nodes": [1, 2]}, cv=2, n_jobs=n_jobs)
    return grid.fit(*related_outputs(30)).cv_results_["mean_test_score"]


JOBS = [chains, outputs, blocks, search]


@pytest.fixture(scope="module")
def serial():
    return {job: job(1) for job in JOBS}


@pytest.mark.parametrize("job", JOBS)
def test_two_jobs_give_the_serial_result(job, serial):
    assert_allclose(job(2), serial[job], rtol=1e-7)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_multiprocessing_backend_gives_the_serial_result(serial):
    with joblib.parallel_config(backend="multiprocessing"):
        for job in chains, outputs, blocks:
            assert_allclose(job(2), serial[job], rtol=1e-7)


def test_a_dask_cluster_gives_the_serial_result(serial):
    cluster = LocalCluster(
        host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None
    )
    with cluster, Client(cluster), joblib.parallel_config(backend="dask"):
        for job in outputs, search:
            assert_allclose(job(2), serial[job], rtol=1e-7)


def test_fits_in_two_threads_agree_and_leave_blas_as_it_was(serial):
    before = [pool["num_threads"] for pool in threadpool_info()]
    with ThreadPoolExecutor(2) as pool:
        for job, result in zip(JOBS, pool.map(lambda job: job(1), JOBS), strict=True):
            assert_allclose(result, serial[job], rtol=1e-7)
    assert [pool["num_threads"] for pool in threadpool_info()] == before


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fit_after_fork(serial):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(GPRegressor().fit, related_outputs(30)).get(60)
    assert_allclose(result.predict([[0.5, 0.5]]), serial[outputs], rtol=1e-7)


def test_pickles_open_in_a_process_with_no_writable_cache(tmp_path):
    # Files stand where the cache folders would go, which stops the superuser too.
    package = shutil.copytree(
        Path(skgprn.__file__).parent,
        tmp_path / "skgprn",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    X, y = sine(30)
    models = [MAKERS[name](solver="dense").fit(X, y) for name in ("gp", "gprn", "log_sum_exp")]
    (tmp_path / "models").write_bytes(pickle.dumps((models, X, y)))
    script = (
        "import pickle, skgprn; models, X, y = pickle.load(open('models', 'rb')); "
        "models[0].fit(X, y); print(skgprn.__file__, *(m.predict(X)[3] for m in models), sep='\\n')"
    )
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.endswith(("CACHE_DIR", "CACHE_HOME"))
    }
    environment["HOME"] = str(tmp_path / "home")
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    where, *predictions = done.stdout.splitlines()
    assert Path(where).parent.samefile(package)
    assert_allclose(
        np.array(predictions, float), [model.predict(X)[3] for model in models], rtol=1e-7
    )


def test_a_thread_lifts_the_limit_that_another_one_set():
    limit = single_threaded_blas()
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        one.submit(limit.__enter__).result()
        assert counts() == {1}
        other.submit(limit.__exit__, None, None, None).result()
        assert counts() == {2}


def test_only_large_matrices_get_the_threads_back():
    during = threaded_if_large(lambda matrix: counts())
    with threadpool_limits(2, "blas"):
        with single_threaded_blas():
            assert [during(range(10)), during(range(5000)), counts()] == [{1}, {2}, {1}]
            with single_threaded_blas(strict=True):
                assert during(range(5000)) == {1}
        assert counts() == {2}


def test_the_markov_solver_runs_without_compiling():
    script = """
import numpy as np
from skgprn import GPRegressor, kernels
X = np.arange(12.0)[:, None] ** 1.3
kernel = kernels.Matern(4.0) + kernels.Matern(9.0) * kernels.Periodic(period=5.0)
found = []
for solver in "markov", "dense":
    model = GPRegressor(kernel, solver=solver, max_iter=1).fit(X, np.sin(X[:, 0] / 3))
    found.append(model.predict(X + 0.4, return_std=True))
np.testing.assert_allclose(*found, atol=0.01)
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
