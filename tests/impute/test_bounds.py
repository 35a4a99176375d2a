"""Which columns stay positive."""

import numpy as np
import pytest
from scipy import stats

from skgprn import GaussianImputer

SCORES = stats.norm.ppf((np.arange(400) + 0.5) / 400)


def beside_its_double(column):
    """Fit a column with a close relative, and fill it where that relative is -50."""
    noise = np.random.default_rng(0).normal(0, 0.02, len(column))
    imputer = GaussianImputer().fit(np.column_stack([column, 2 * column + noise]))
    return imputer.transform([[np.nan, -50]])[0, 0], imputer.sample([[np.nan, -50]], 1, 0)[0, 0, 0]


@pytest.mark.parametrize(
    "column",
    [np.exp(0.4 * SCORES), np.abs(SCORES), stats.norm.cdf(SCORES), np.arange(12) % 2],
    ids=["log-normal", "half-normal", "uniform", "flag"],
)
def test_a_column_that_ends_at_zero_stays_positive(column):
    assert min(beside_its_double(column)) >= 0


@pytest.mark.parametrize(
    "column",
    [10 + 3 * SCORES, 4 + 20 * stats.norm.cdf(SCORES), np.exp(SCORES) - 0.1],
    ids=["normal", "uniform above 0", "once negative"],
)
def test_a_column_that_merely_was_positive_may_turn_negative(column):
    assert beside_its_double(column)[0] == pytest.approx(-25, abs=0.5)


def test_a_draw_goes_where_its_row_plainly_points():
    assert beside_its_double(10 + 3 * SCORES)[1] == pytest.approx(-25, abs=0.5)
