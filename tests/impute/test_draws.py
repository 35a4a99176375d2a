"""Conditional draws and multiple imputation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skgprn import GaussianImputer

ROWS = np.tile([0.5, np.nan, np.nan, np.nan, np.nan], (8000, 1))


def test_draws_have_the_conditional_mean_and_std(gappy, options):
    imputer = GaussianImputer(**options).fit(gappy)
    mean, std = imputer.transform(ROWS[:1])[0], imputer.transform_std(ROWS[:1])[0]
    draws = imputer.set_params(sample_posterior=True).transform(ROWS)
    assert_allclose(draws.mean(axis=0), mean, atol=0.05)
    assert_allclose(draws.std(axis=0), std, rtol=0.05)


def test_gaps_of_a_row_are_drawn_jointly(gappy):
    imputer = GaussianImputer(sample_posterior=True, random_state=0).fit(gappy)
    prior = imputer.covariance_
    expected = prior - np.outer(prior[0], prior[0]) / prior[0, 0]
    assert_allclose(np.cov(imputer.transform(ROWS).T), expected, atol=0.06)


def test_bounds_truncate_the_draws(gappy):
    plain = GaussianImputer().fit(gappy)
    mean, std = plain.transform(ROWS[:1])[0, 1], plain.transform_std(ROWS[:1])[0, 1]
    imputer = GaussianImputer(sample_posterior=True, min_value=-1, max_value=0.2, random_state=0)
    truncated = stats.truncnorm((-1 - mean) / std, (0.2 - mean) / std, mean, std)
    assert stats.kstest(imputer.fit(gappy).transform(ROWS)[:, 1], truncated.cdf).pvalue > 0.01


def test_draws_are_fresh_and_follow_the_seed(gappy):
    first, second = (GaussianImputer(sample_posterior=True, random_state=0) for _ in range(2))
    draws = first.fit_transform(gappy)
    assert_array_equal(draws, second.fit_transform(gappy))
    assert (draws != first.transform(gappy))[np.isnan(gappy)].all()
    assert_array_equal(first.sample(gappy, 2, 1), second.sample(gappy, 2, 1))
    assert (first.sample(gappy) != first.sample(gappy))[0, np.isnan(gappy)].all()


def test_pooled_interval_of_a_slope_covers():
    """The outcome is missing where the predictor is high: fixed parameters cover far less."""
    rng, n_rows, n_tables, covered = np.random.default_rng(0), 150, 6, []
    for _ in range(120):
        x = rng.normal(size=n_rows)
        y = np.where(x + rng.normal(0, 0.5, n_rows) > 0, np.nan, 0.6 * x + rng.normal(size=n_rows))
        gappy = np.column_stack([x, y])
        outcomes = GaussianImputer().fit(gappy).sample(gappy, n_tables, rng)[:, :, 1]
        x = x - x.mean()
        slopes = outcomes @ x / (x @ x)
        within = (outcomes - slopes[:, None] * x).var(axis=1, ddof=2).mean() / (x @ x)
        between = (1 + 1 / n_tables) * slopes.var(ddof=1)
        quantile = stats.t.ppf(0.975, (n_tables - 1) * (1 + within / between) ** 2)
        covered.append(abs(slopes.mean() - 0.6) < quantile * np.sqrt(within + between))
    assert 0.89 <= np.mean(covered) <= 0.995  # 0.95, less three standard errors


def test_new_rows_carry_the_standard_error_of_the_regression(make_table):
    table = make_table(400, 2)[0]
    table[100:, 1] = np.nan
    x, y = table[:100].T
    rows = np.tile([3.0, np.nan], (2000, 1))
    means = GaussianImputer().fit(table).sample(rows, 300, random_state=0)[:, :, 1].mean(axis=1)
    coefficients, covariance = np.polyfit(x, y, 1, cov=True)
    error = np.sqrt([3, 1] @ covariance @ [3, 1])
    assert means.std() == pytest.approx(error, rel=0.2)
    assert means.mean() == pytest.approx(np.polyval(coefficients, 3), abs=error)


def test_every_model_samples_new_rows(gappy, options):
    imputer = GaussianImputer(**options).fit(gappy)
    draws = imputer.sample(ROWS[:40], 60, random_state=0).reshape(-1, 5)
    assert_allclose(draws.mean(axis=0), imputer.transform(ROWS[:1])[0], atol=0.15)
    assert_allclose(draws.std(axis=0), imputer.transform_std(ROWS[:1])[0], rtol=0.2)


def test_bounds_that_never_bind_change_no_distribution(options):
    """Bounded columns are drawn one at a time, and the others at once."""
    rng = np.random.default_rng(0)
    group = 5 * (rng.random((600, 1)) < 0.4)
    table = group + rng.normal(size=(600, 1)) + rng.normal(0, 0.3, (600, 2))
    imputer = GaussianImputer(sample_posterior=True, max_value=99, **options).fit(table)
    draws = imputer.transform(np.full((5000, 2), np.nan))
    assert_allclose(draws.mean(axis=0), table.mean(axis=0), atol=0.15)
    assert np.corrcoef(draws.T)[0, 1] > 0.9


@pytest.mark.parametrize("max_value", [np.inf, 99], ids=["jointly", "singly"])
@pytest.mark.parametrize("size", [0.15, 0.3, 1])
def test_a_row_that_breaks_a_relation_is_drawn_as_it_is_filled(size, max_value):
    """The first two columns differ by 0.01 in `fit`. Only the larger breaks count as noise."""
    x, e, first, second = np.random.default_rng(0).normal(size=(4, 300))
    table = np.column_stack([x, x + 0.01 * e, x + 0.2 * (e + first), 0.02 * e + 0.1 * second + x])
    imputer = GaussianImputer(max_value=max_value, random_state=0).fit(table)
    row = np.array([[0, size, np.nan, np.nan]])
    mean, std = imputer.transform(row)[0], imputer.transform_std(row)[0]
    draws = imputer.set_params(sample_posterior=True).transform(row.repeat(2000, axis=0))
    assert_allclose(draws.mean(axis=0), mean, atol=0.04)
    assert_allclose(draws.std(axis=0), std, rtol=0.07, atol=1e-9)
