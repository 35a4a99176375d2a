"""The cheap statistics by which the search ranks and starts its candidates."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GPRegressor
from skgprn._search import terms
from skgprn._search.screening import screen_columns
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import RBF, White
from tests.models import sine


def test_the_profile_likelihood_is_the_evidence_at_the_best_scale():
    X, y = sine(30)
    kernel = RBF(0.2, amplitude=0.1, fixed=["length_scale", "amplitude"]) + White(
        0.02, fixed="amplitude"
    )
    regressor = GPRegressor(kernel).fit(X, y)
    predictor, covariance = regressor._groups[0][1], RBF(0.2, amplitude=0.1)(X) + 4e-4 * np.eye(30)
    scales = np.geomspace(1, 1000, 400)
    evidence = [stats.multivariate_normal(cov=s * covariance).logpdf(y - y.mean()) for s in scales]
    profile = terms._profile(predictor.model, predictor.states[0], SolverChoice("dense"))
    assert_allclose(profile.evidence - 30 * np.log(y.std()), max(evidence), atol=0.01)


def test_screening_finds_a_wiggle_among_many_columns_and_seldom_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(400, 20))
    found = screen_columns(X, rng.normal(np.sin(40 * X[:, 7]), 1.0), 3)
    assert list(found) == [7] and 0.02 < found[7] < 0.2
    assert sum(len(screen_columns(X, rng.normal(size=400), 3)) for _ in range(50)) <= 3
