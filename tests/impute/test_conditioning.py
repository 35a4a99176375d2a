"""Fills, spreads and densities against textbook formulas."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

from skgprn import GaussianImputer
from skgprn._impute.conditioning import Mixture, condition


def textbook(row, mean, covariance):
    """Return the filled row, its covariance and the log density of its observed cells."""
    gaps = np.isnan(row)
    if gaps.all():
        return mean, covariance, 0.0
    seen = ~gaps
    gain = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[seen]).T
    density = multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)]).logpdf(row[seen])
    return mean + gain @ (row - mean)[seen], covariance - gain @ covariance[seen], density


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    n_rows=st.integers(1, 70),
    n_columns=st.integers(1, 40),
    n_components=st.integers(1, 3),
    missing=st.floats(0, 1),
    seed=st.integers(0, 1000),
)
def test_conditioning_matches_the_textbook(n_rows, n_columns, n_components, missing, seed):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(n_components, n_columns, n_columns + 3))
    weights, covariances = rng.dirichlet(np.ones(n_components)), roots @ roots.mT
    means = rng.normal(size=(n_components, n_columns))
    rows = rng.normal(size=(n_rows, n_columns))
    rows[rng.random(rows.shape) < missing] = np.nan

    result = condition(Mixture.from_covariances(weights, means, covariances), rows, True)

    answers = [[textbook(r, means[k], covariances[k]) for r in rows] for k in range(n_components)]
    fills, spreads, densities = (np.array([[a[i] for a in k] for k in answers]) for i in range(3))
    joint = densities + np.log(weights)[:, None]
    shares = softmax(joint, axis=0)
    assert_allclose(result.log_density, logsumexp(joint, axis=0), atol=1e-8)
    assert_allclose(result.responsibilities, shares, atol=1e-8)
    assert_allclose(result.residuals + means[:, None], fills, atol=1e-8)
    assert_allclose(result.variances, spreads.diagonal(axis1=2, axis2=3), atol=1e-8)
    assert_allclose(result.gap_scatter, np.einsum("kn,knij->kij", shares, spreads), atol=1e-6)


def test_rows_with_hundreds_of_gaps(make_table):
    table, gappy = make_table(40, 400, missing=0.9)
    imputer = GaussianImputer().fit(table)
    for row, filled in zip(gappy[::4], imputer.transform(gappy[::4]), strict=True):
        assert_allclose(filled, textbook(row, imputer.mean_, imputer.covariance_)[0], atol=1e-8)


def test_rows_with_several_gaps_get_the_exact_conditional(make_table):
    units = np.array([1, 10, 0.1, 1000, 3])
    imputer = GaussianImputer().fit(make_table()[0] * units)
    rows = make_table(30, missing=0.5, seed=1)[1] * units * 20
    rows[0] = np.nan
    answers = [textbook(row, imputer.mean_, imputer.covariance_) for row in rows]
    fills, spreads, densities = map(np.array, zip(*answers, strict=True))
    assert_allclose(imputer.transform(rows), fills, rtol=1e-8)
    assert_allclose(imputer.transform_std(rows) ** 2, spreads.diagonal(0, 1, 2), atol=1e-7)
    assert_allclose(imputer.score_samples(rows), densities, rtol=1e-6, atol=1e-8)
    assert imputer.score(rows) == pytest.approx(densities.mean())
