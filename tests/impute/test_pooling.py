"""Rubin's rules."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.imputation.bayes_mi import MI, BayesGaussMI
from statsmodels.regression.linear_model import OLS

from skgprn import pool

ESTIMATES = np.array([[2.1, -0.3], [2.6, -0.1], [1.7, -0.4], [2.2, 0.2], [2.9, -0.3]])
VARIANCES = np.array([[0.30, 0.02], [0.25, 0.03], [0.41, 0.02], [0.33, 0.01], [0.28, 0.02]])


@pytest.mark.parametrize(
    ("dof", "freedom", "missing"),
    [
        (None, [19.66131843, 6.681166855], [0.4994972398, 0.8204947212]),
        (np.inf, [19.66131843, 6.681166855], [0.4994972398, 0.8204947212]),
        (20, [6.6392843, 2.552830359], [0.5649476663, 0.8552435926]),
    ],
)
def test_against_the_pool_scalar_of_mice_3_19(dof, freedom, missing):
    pooled, errors = pool(ESTIMATES, VARIANCES, dof), [0.756306816, 0.2973213749]
    assert_allclose(pooled.estimate, [2.3, -0.18])
    assert_allclose(pooled.std_error, errors)
    assert_allclose(pooled.dof, freedom)
    assert_allclose(pooled.missing_information, missing)
    assert_allclose(pooled.interval.T, stats.t.interval(0.95, freedom, [2.3, -0.18], errors), 1e-6)
    assert_allclose(pool(ESTIMATES[:, 1], VARIANCES[:, 1], dof).interval, pooled.interval[1])


def test_against_statsmodels():
    rng, fits = np.random.default_rng(0), []
    table = rng.normal(size=(40, 3))
    table[:12, 0] = np.nan
    analysis = MI(BayesGaussMI(table), OLS, lambda t: (t[:, 0], t[:, 1:]), burn=1, nrep=6, skip=1)
    theirs = analysis.fit(results_cb=lambda fit: fits.append((fit.params, fit.bse**2)))
    ours = pool(*zip(*fits, strict=True))
    assert_allclose([ours.estimate, ours.std_error], [theirs.params, theirs.bse])


def test_tables_that_agree_give_the_plain_interval():
    pooled = pool([3, 3, 3], [4, 4, 4])
    assert (pooled.dof, pooled.missing_information) == (np.inf, 0)
    assert_allclose(pooled.interval, stats.norm.interval(0.95, 3, 2))
    assert_allclose(pool([3, 3], [0, 0], dof=9).interval, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [0.1]), "at least two tables"),
        ((1.0, 0.1), "at least two tables"),
        ((ESTIMATES, np.ones((5, 2, 2))), "diagonal"),
        (([1, np.nan], [1, 1]), "finite"),
        (([1, 2], [1, -1]), "at least 0"),
        (([1, 2], [1, 1], 0), "dof must be"),
        (([1, 2], [1, 1], "many"), "dof must be"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        pool(*arguments)
