"""Chained equations with local residual draws."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from skgprn import GaussianImputer
from skgprn._impute import chained


def test_local_draws_follow_the_slope_and_the_spread_beyond_their_donors():
    rng = np.random.default_rng(0)
    z = np.r_[rng.uniform(0, 4, 20_000), rng.uniform(5.9, 6.1, 4000)]
    mean = z + np.maximum(z - 3, 0)
    actual, gappy = mean + 0.1 * mean * rng.choice([-1, 1], len(z)), z > 5
    drawn = chained._draw_locally(
        actual, z, np.empty((len(z), 0)), gappy, np.flatnonzero(~gappy), rng
    )[0]
    assert np.abs(drawn - mean[gappy]).mean() == pytest.approx(0.9, rel=0.1)  # donors have 0.5
    assert (drawn.min() + drawn.max()) / 2 == pytest.approx(9, abs=0.3)  # one line gives 7


def test_a_tail_that_is_mostly_gaps_keeps_its_slope():
    rng = np.random.default_rng(0)
    ratios = []
    for x in np.exp(0.7 * rng.normal(size=(25, 600))):
        y = x + rng.normal(size=len(x))
        gappy = np.column_stack([np.where(rng.random(len(x)) < expit(y - 2.5), np.nan, x), y])
        drawn = GaussianImputer().fit(gappy).sample(gappy, 3, rng).reshape(-1, 2)
        ratios.append(np.polyfit(*drawn.T, 1)[0] / np.polyfit(x, y, 1)[0])
    assert np.mean(ratios) == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize("cause", ["z", "y"])
def test_gaps_that_depend_on_other_columns_bias_nothing(cause):
    """One Gaussian would miss the mean when gaps follow z, and the slope when they follow y."""
    rng, n_rows = np.random.default_rng(0), 12_000
    z = rng.normal(size=n_rows)
    x, label = (
        np.exp(0.6 * z + 0.5 * rng.normal(size=n_rows)),
        rng.random(n_rows) < expit(2 * z - 2),
    )
    y = x * (cause == "y") + rng.normal(size=n_rows)
    table = np.column_stack([z, y, x, label])
    gappy = table.copy()
    gappy[:, 2:][
        rng.random((n_rows, 2)) < expit(1.5 * stats.zscore({"z": z, "y": y}[cause])[:, None] - 0.7)
    ] = np.nan
    drawn = GaussianImputer(categorical_features=[3]).fit(gappy).sample(gappy, 3, 0).reshape(-1, 4)
    assert drawn[:, 2].mean() == pytest.approx(x.mean(), rel=0.025)
    assert drawn[:, 3].mean() == pytest.approx(label.mean(), abs=0.012)
    assert np.polyfit(*drawn.T[[2, 1]], 1)[0] == pytest.approx(np.polyfit(x, y, 1)[0], abs=0.08)
