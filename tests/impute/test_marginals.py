"""Normal scores, and draws that follow a skew."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import trapezoid

from skgprn import GaussianImputer
from skgprn._impute.marginals import NormalScores


def test_normal_scores_are_those_of_the_midranks():
    column = np.array([3.0, 1, 1, 9, 4, 4, 4, 20])
    expected = stats.norm.ppf((stats.rankdata(column) - 0.5) / len(column))
    assert_allclose(NormalScores.fit(column[:, None]).forward(column[:, None])[:, 0], expected)


SHAPES = {
    "log-normal": np.exp,
    "left": lambda u: 3 - np.exp(0.7 * u),
    "many zeros": lambda u: np.maximum(u, 0),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fitted", [True, False])
def test_draws_follow_a_skewed_column(shape, fitted):
    rng = np.random.default_rng(0)
    z, noise = rng.normal(size=(2, 6000))
    table, gaps = (
        np.column_stack([z, SHAPES[shape](0.6 * z + 0.8 * noise)]),
        np.arange(6000) % 2 > 0,
    )
    gappy = np.where(np.outer(gaps, [0, 1]), np.nan, table)
    imputer = GaussianImputer().fit(gappy)
    drawn = (
        imputer.sample(gappy, 4, 0)[:, gaps, 1]
        if fitted
        else imputer.sample(gappy[gaps], 4, 0)[..., 1]
    )
    seen = table[~gaps, 1]
    assert stats.ks_2samp(drawn.ravel(), seen).statistic < (0.03 if fitted else 0.14)
    assert drawn.mean() == pytest.approx(seen.mean(), abs=0.06 * seen.std())
    assert drawn.std() == pytest.approx(seen.std(), rel=0.2)


def test_skewed_draws_have_the_conditional_mean_and_std():
    z = np.random.default_rng(0).normal(size=(500, 2))
    table, row = np.exp(0.7 * z @ [[1, 0.9], [0, 0.4]]), [2, np.nan]
    plain = GaussianImputer().fit(table)
    imputer = GaussianImputer(sample_posterior=True, random_state=0).fit(table)
    draws = imputer.transform(np.tile(row, (20_000, 1)))[:, 1]
    assert draws.mean() == pytest.approx(plain.transform([row])[0, 1], rel=0.01)
    assert draws.std() == pytest.approx(plain.transform_std([row])[0, 1], rel=0.04)
    assert stats.skew(draws) > 0.4
    assert imputer.transform(np.tile([-1, np.nan], (500, 1)))[:, 1].min() > 0.49 * table[:, 1].min()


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


def test_empirical_marginals_recover_a_log_normal_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    table = np.exp(np.column_stack([x, x + rng.normal(0, 0.5, len(x))]))
    imputer = GaussianImputer(marginals="empirical").fit(table)
    rows = np.array([[0.3, np.nan], [1, np.nan], [4, np.nan]])
    mean = rows[:, 0] * np.exp(0.125)
    assert_allclose(imputer.transform(rows)[:, 1], mean, rtol=0.05)
    assert_allclose(imputer.transform_std(rows)[:, 1], mean * np.sqrt(np.expm1(0.25)), rtol=0.08)
