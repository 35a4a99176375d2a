"""The prior of the covariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.special import multigammaln

from skgprn import GaussianImputer
from skgprn._impute.shrinkage import Prior


def test_its_rows_maximise_the_marginal_likelihood(make_table):
    table = make_table(40, 6)[0]
    (n, d), scatter = table.shape, len(table) * np.corrcoef(table.T)

    def loss(rows):
        freedom = rows + d + 1
        evidence = multigammaln((freedom + n) / 2, d) - multigammaln(freedom / 2, d)
        evidence -= (freedom + n) / 2 * np.linalg.slogdet(scatter + rows * np.eye(d))[1]
        return -evidence - freedom * d / 2 * np.log(rows)

    best = minimize_scalar(loss, bounds=(0.01, 12)).x
    assert GaussianImputer().fit(table).shrinkage_ == pytest.approx(best, rel=0.01)


def test_a_given_number_of_rows_is_uncorrelated(make_table):
    table = make_table(40, 6)[0]
    covariance = np.cov(table.T, bias=True)
    expected = (40 * covariance + 7 * np.diag(covariance.diagonal())) / 47
    assert_allclose(GaussianImputer(shrinkage=7).fit(table).covariance_, expected, rtol=1e-6)


def test_the_target_of_a_chain_multiplies_its_correlations(make_table):
    r = np.corrcoef(make_table(30, 4)[0].T)
    target = Prior(np.eye(4), 1, np.array([[-1], [0], [1], [-1]])).refitted(r).target
    expected = np.eye(4)
    expected[[1, 2, 2], [0, 1, 0]] = r[1, 0], r[2, 1], r[2, 1] * r[1, 0]
    assert_allclose(np.tril(target), expected, atol=1e-6)


@pytest.mark.parametrize("n_idle", [30, 150])
def test_idle_columns_leave_a_strong_relation_alone(n_idle):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(120, 3 + n_idle))
    table[:, 0] = table[:, 1] - table[:, 2] + 0.3 * table[:, 0]
    expected = np.linalg.lstsq(table[40:, 1:3], table[40:, 0])[0]
    table[:40, 0] = np.nan
    imputer = GaussianImputer().fit(table)
    assert imputer.shrinkage_ > n_idle / 2
    for filled in imputer.transform(table), imputer.sample(table, 4, 0).mean(axis=0):
        assert_allclose(np.linalg.lstsq(table[:40, 1:3], filled[:40, 0])[0], expected, atol=0.1)
