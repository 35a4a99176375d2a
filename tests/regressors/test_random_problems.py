"""Default settings on a sample of awkward problems; the benchmark runs 200."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.usage import solve_random_problem
from skgprn import GPRegressor, GPRNRegressor
from tests.models import MAKERS, related_outputs


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["gp", "gprn", "log_sum_exp"])
def test_random_problem(name, seed):
    result = solve_random_problem(MAKERS[name](), seed)
    assert result["finite"]
    if result["rows"] >= 50:
        assert result["error"] <= 1.1
        assert result["coverage"] >= 0.75
        assert not result["warned"]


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
