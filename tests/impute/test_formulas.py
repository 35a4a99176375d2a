"""Fills, spreads, densities and EM against textbook formulas."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import trapezoid
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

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
    fills = imputer.transform(gappy)
    for index in range(0, 40, 4):
        expected = textbook(gappy[index], imputer.mean_, imputer.covariance_)[0]
        assert_allclose(fills[index], expected, atol=1e-8)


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


def test_monotone_pattern_has_the_closed_form_estimate(make_table):
    table = make_table(300, 3)[0]
    table[table[:, 0] > 0.3, 2] = np.nan
    whole = table[~np.isnan(table[:, 2])]
    design = np.column_stack([np.ones(len(whole)), whole[:, :2]])
    coefficients, squares = np.linalg.lstsq(design, whole[:, 2])[:2]
    lift = np.vstack([np.eye(2), coefficients[1:]])
    mean = lift @ table[:, :2].mean(axis=0) + [0, 0, coefficients[0]]
    covariance = lift @ np.cov(table[:, :2].T, bias=True) @ lift.T
    covariance[2, 2] += squares[0] / len(whole)

    imputer = GaussianImputer(shrinkage=0, tol=1e-9).fit(table)
    assert_allclose(imputer.mean_, mean, atol=1e-7)
    assert_allclose(imputer.covariance_, covariance, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_likelihood_never_falls(make_table, seed):
    gappy = make_table(80, missing=0.6, seed=seed)[1]
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fits = [GaussianImputer(shrinkage=0, tol=0, max_iter=n).fit(gappy) for n in range(1, 25)]
    gains = np.diff([fit.score(gappy) for fit in fits])
    assert gains.min() > -1e-9 and gains.sum() > 0.01


def test_mixture_agrees_with_scikit_learn_on_whole_rows(make_table):
    table = np.vstack([make_table(3000, 3)[0] + 2, make_table(2000, 3, seed=1)[0] - 2])
    peer = GaussianMixture(2, tol=1e-6, random_state=0).fit(table)
    imputer = GaussianImputer(2, tol=1e-4, random_state=0).fit(table)
    assert imputer.score(table) == pytest.approx(peer.score(table), abs=0.005)


def test_fill_and_std_are_the_moments_of_the_density(options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    table = np.column_stack([x, np.exp(0.4 * np.abs(x) + 0.3 * rng.normal(size=400)) - 1])
    imputer = GaussianImputer(**options).fit(table)
    grid = np.linspace(-6, 15, 5000)
    density = np.exp(imputer.score_samples(np.column_stack([np.full_like(grid, np.nan), grid])))
    assert trapezoid(density, grid) == pytest.approx(1, abs=0.01)
    mean = trapezoid(density * grid, grid)
    std = np.sqrt(trapezoid(density * (grid - mean) ** 2, grid))
    assert imputer.transform([[np.nan, np.nan]])[0, 1] == pytest.approx(mean, abs=0.02)
    assert imputer.transform_std([[np.nan, np.nan]])[0, 1] == pytest.approx(std, rel=0.04)


@pytest.mark.parametrize("n_components", [6, "auto"])
def test_mixtures_follow_a_curve(n_components):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 600)
    table = np.column_stack([x, x**2 + rng.normal(0, 0.1, 600)])
    table[:100, 1] = np.nan
    fills = GaussianImputer(n_components, random_state=0).fit_transform(table)[:100, 1]
    assert np.std(fills - x[:100] ** 2) < 0.2  # a line leaves 1.2


def test_empirical_marginals_recover_a_log_normal_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    table = np.exp(np.column_stack([x, x + rng.normal(0, 0.5, len(x))]))
    imputer = GaussianImputer(marginals="empirical").fit(table)
    rows = np.array([[0.3, np.nan], [1, np.nan], [4, np.nan]])
    mean = rows[:, 0] * np.exp(0.125)
    assert_allclose(imputer.transform(rows)[:, 1], mean, rtol=0.05)
    assert_allclose(imputer.transform_std(rows)[:, 1], mean * np.sqrt(np.expm1(0.25)), rtol=0.08)
