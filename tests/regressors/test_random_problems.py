"""Default settings on a sample of awkward problems; the benchmark runs 200."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skgprn import GPRegressor, GPRNRegressor
from tests.models import MAKERS, related_outputs
from tests.random_problems import random_problem, solve_random_problem


def forest_error(seed, outputs):
    """Return the better of a random forest's and the mean's errors, over the mean's."""
    X, Y, X_test, Y_test = random_problem(seed)
    errors = []
    for y, y_test in zip(Y.T[outputs], Y_test.T[outputs], strict=True):
        forest, seen = RandomForestRegressor(25, min_samples_leaf=3, random_state=0), ~np.isnan(y)
        missed = forest.fit(X[seen], y[seen]).predict(X_test) - y_test
        errors.append(np.linalg.norm(missed) / np.linalg.norm(y[seen].mean() - y_test))
    return np.minimum(errors, 1).mean()


@pytest.mark.parametrize("name", ["gp", "gprn", "log_sum_exp"])
def test_random_problems(name):
    seeds = range(5 if name == "gprn" else 8)
    results = pd.DataFrame(solve_random_problem(MAKERS[name](), seed) for seed in seeds)
    outputs = slice(1 if name == "log_sum_exp" else None)
    assert results.finite.all() and not results.warned.any()
    # On a handful of rows, a line can fit by chance and then miss.
    assert (results.error < np.where(results.rows < 10, 1.3, 1.02)).all()
    results = results[results.rows >= 10]
    forest = np.mean([forest_error(seed, outputs) for seed in results.index])
    assert results.error.mean() < forest + 0.03
    assert results.coverage[results.rows >= 50].between(0.8, 0.95).all()
    assert 0.85 < results.coverage.mean() < 0.93


@pytest.mark.parametrize("seed", [50, 135])
def test_either_of_two_rows_may_be_the_recording_error(seed):
    assert GPRegressor().fit(*random_problem(seed)[:2]).converged_


@pytest.mark.filterwarnings("ignore:The chains did not mix")
@pytest.mark.parametrize("n_rows", [1, 2, 3])
@pytest.mark.parametrize("name", MAKERS)
def test_very_few_rows(name, n_rows):
    X, Y = related_outputs(n_rows)
    y = Y[:, 0] if name == "log_sum_exp" else Y
    mean, std = MAKERS[name]().fit(X, y).predict(X + 0.1, return_std=True)
    assert np.abs(mean).max() < 5 and (std >= 0).all() and std.max() < 50


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("estimator", [GPRegressor, GPRNRegressor])
def test_deviations_pass_through_a_pipeline(estimator, routing):
    X, Y = related_outputs(20)
    with sklearn.config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), estimator()).fit(X, Y)
        answer = pipeline.predict(X, return_std=True, noise=False)
    assert_array_equal(answer, pipeline[-1].predict(pipeline[0].transform(X), True, noise=False))
