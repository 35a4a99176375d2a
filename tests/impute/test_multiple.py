"""The spread between completed tables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skgprn import GaussianImputer
from skgprn._impute import multiple
from skgprn._impute.conditioning import Mixture
from skgprn._impute.multiple import _perturb


def test_drawn_parameters_have_their_standard_errors():
    rng = np.random.default_rng(0)
    covariance = np.array([[4, 1.2], [1.2, 1]])
    mixture = Mixture.from_covariances(
        np.full(2, 0.5), np.zeros((2, 2)), np.array([covariance] * 2)
    )
    drawn = [multiple._perturb(mixture, np.full(2, 400), 400, 0, rng) for _ in range(600)]
    assert_allclose(np.cov([m.means[0] for m in drawn], rowvar=False), covariance / 200, rtol=0.2)
    assert np.var([m.weights[0] for m in drawn]) == pytest.approx(0.25 / 400, rel=0.2)
    assert np.var([m.covariances[0, 0, 0] for m in drawn]) == pytest.approx(32 / 200, rel=0.25)


def test_tables_of_a_skewed_column_differ_by_the_standard_error():
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.normal(size=1000), rng.gamma(2, size=1000)])
    table[150:, 1] = np.nan
    means = GaussianImputer().fit(table).sample(table, 80, 0)[:, :, 1].mean(axis=1)
    assert means.std() == pytest.approx(
        np.nanstd(table[:, 1]) * np.sqrt(1 / 150 - 1 / 1000), rel=0.25
    )


def test_draws_from_a_small_table_are_as_wide_as_the_posterior():
    """At the predictors' mean that is Student's t, with 14 - 4 degrees of freedom."""
    table = np.random.default_rng(0).normal(size=(18, 4))
    known = table[:14]
    table[14:] = *known[:, :3].mean(axis=0), np.nan
    squares = np.linalg.lstsq(np.column_stack([np.ones(14), known[:, :3]]), known[:, 3])[1][0]
    drawn = GaussianImputer(shrinkage=0).fit(table).sample(table, 60, 0)[:, 14:, 3]
    variance = squares / (10 - 2) * (1 + 1 / 14)
    assert drawn.var() == pytest.approx(variance, rel=0.3)  # the bootstrap alone gives 0.4 of it


def test_parameters_are_drawn_around_nearly_singular_covariances():
    rng = np.random.default_rng(0)
    for _ in range(20):
        loadings = rng.normal(size=(30, 20))
        covariance = loadings @ loadings.T / 5 + 1e-9 * np.eye(30)
        mixture = Mixture.from_covariances(np.ones(1), np.zeros((1, 30)), covariance[None])
        drawn = _perturb(mixture, rng.integers(10**6, 10**7, 30), 10**7, 0, rng)
        assert np.abs(drawn.covariances[0] - covariance).max() < 0.05
