"""Piles, flags and ratings."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.stats import norm

from skgprn import GaussianImputer
from skgprn._impute.piles import fit_probit


def test_the_probit_finds_the_posterior_mode():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(80), rng.normal(size=(80, 2))])
    hits = design @ [0.5, 2, -1] > rng.normal(size=80)

    def loss(b):
        return b**2 @ [0.1, 1, 1] / 2 - norm.logcdf((2 * hits - 1) * (design @ b)).sum()

    assert_allclose(fit_probit(design, hits), minimize(loss, np.zeros(3)).x, atol=0.01)


def test_a_flag_is_filled_with_its_probability():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    imputer = GaussianImputer().fit(np.column_stack([x, 2 * x - 1 > noise]))
    asked = np.column_stack([[-1, 0, 0.5, 1.5], np.full(4, np.nan)])
    chances = norm.cdf(2 * asked[:, 0] - 1)
    assert_allclose(imputer.transform(asked)[:, 1], chances, atol=0.04)
    assert_allclose(imputer.transform_std(asked)[:, 1] ** 2, chances * (1 - chances), atol=0.03)


def test_a_label_and_a_pile_decide_each_other(options):
    rng = np.random.default_rng(1)
    income, owns = rng.uniform(1, 5, 600), rng.random(600) < 0.5
    table = pd.DataFrame({"income": income, "car": np.where(owns, "yes", "no")})
    table["km"] = owns * income * rng.gamma(5, 600, 600)
    gappy = table.mask(rng.random(table.shape) < [0, 0.15, 0.2])
    imputer = pickle.loads(pickle.dumps(GaussianImputer(**options).fit(gappy)))
    filled, drawn = imputer.transform(gappy), imputer.sample(gappy, 1, 0)[0]
    asked = (gappy.car == "no") & gappy.km.isna()
    assert filled.km[asked].mean() < 0.03 * table.km[owns].mean()
    assert (drawn.km[asked] == 0).mean() > 0.9
    assert (filled.car == table.car)[gappy.car.isna() & gappy.km.notna()].mean() > 0.96


def test_draws_are_valid_and_keep_the_means(options):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(1500, 1)) + rng.normal(size=(1500, 4))
    stars = (3.5 + z[:, 0]).clip(1, 5) // 0.5 * 0.5
    rare = (z[:, 2] > 1.7) * rng.gamma(3, 70, 1500)
    table = np.column_stack([stars, z[:, 1] > 1.5, rare, z[:, 3]])
    gaps = rng.random(table.shape) < 0.25
    gappy = np.where(gaps, np.nan, table)
    imputer = GaussianImputer(**options).fit(gappy)
    tables = imputer.sample(gappy, 3, 0), imputer.sample(gappy[1:], 3, 0)
    for drawn in tables:
        assert set(drawn[:, :, 0].flat) == set(stars) and set(drawn[:, :, 1].flat) == {0, 1}
        assert np.mean(drawn[:, :, 2] == 0) == pytest.approx(np.mean(rare == 0), abs=0.015)
    for filled in imputer.transform(gappy), tables[0].mean(axis=0):
        means = [filled[gaps[:, j], j].mean() for j in range(3)]
        assert_allclose(means, np.nanmean(gappy[:, :3], axis=0), rtol=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_draws_of_a_point_mass_are_exact(seed):
    z = np.random.default_rng(seed).normal(size=(300, 2)) @ [[1, 0.6], [0, 0.8]]
    table = np.column_stack([z[:, 0], (37.1 * z[:, 1]).clip(0, 30.3)])
    table[::3, 1] = np.nan
    drawn = GaussianImputer().fit(table).sample(table, 2, 0)[:, ::3, 1]
    for mass in 0, 30.3:
        assert np.mean(drawn == mass) == np.mean(np.abs(drawn - mass) < 1e-9) > 0.1


def test_a_flag_that_nothing_predicts_is_filled_with_its_share():
    table = np.random.default_rng(0).normal(size=(450, 41))
    table[:, 0] = table[:, 0] > 0
    table[150:, 0] = np.nan
    fills = GaussianImputer().fit(table[:150]).transform(table[150:])[:, 0]
    assert np.sqrt(np.mean((fills - 0.5) ** 2)) < 0.15  # a probit on in-sample means gives over 0.2
