"""Kinds of table on which a default fit can go far wrong: each must stay near its known truth."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import ndtr

from skgprn import GPRegressor

few_seeds = given(seed=st.integers(0, 1000))


@settings(max_examples=4)
@few_seeds
def test_a_flag_that_a_label_decides_is_nearly_certain(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"arm": rng.choice(["drug", "placebo"], 200), "age": rng.normal(40, 9, 200)})
    y = 1.0 * (X.arm == "drug")
    assert_allclose(GPRegressor().fit(X, y).predict(X), y, atol=0.02)


@settings(max_examples=4)
@few_seeds
def test_an_exact_sum_of_whole_numbers_is_predicted_exactly(seed):
    X = np.random.default_rng(seed).integers(0, 11, (350, 3))
    model = GPRegressor().fit(X[:300], X[:300] @ [1, 2, -1])
    assert_allclose(model.predict(X[300:]), X[300:] @ [1, 2, -1], atol=0.1)


@settings(max_examples=4)
@few_seeds
def test_the_small_difference_of_two_large_columns_is_found(seed):
    rng = np.random.default_rng(seed)
    cost, profit, idle = rng.normal([500, 0, 0], [60, 2, 1], (90, 3)).T
    X = np.column_stack([cost + profit, cost, idle, rng.normal(size=90)])
    model = GPRegressor().fit(X[:60], rng.normal(profit[:60], 0.1))
    assert_allclose(model.predict(X[60:]), profit[60:], atol=0.3)


@pytest.mark.parametrize("shape", [0.1, 0.3])
def test_values_near_zero_do_not_inflate_the_mean(shape):
    rng = np.random.default_rng(1)
    X = rng.uniform(size=(300, 2))
    y = rng.gamma(shape, 1 + X[:, 0])
    assert GPRegressor().fit(X, y).predict(X).mean() == pytest.approx(y.mean(), rel=0.4)


@pytest.mark.parametrize(
    "levels", [[0, 2, 4, 6, 11], [0, 10, 90, 365, 540], [0, 1, np.e, np.pi**2]]
)
def test_a_few_uneven_levels_keep_their_mean(levels):
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=(120, 2)), rng.choice(levels, 120)
    assert_allclose(GPRegressor().fit(X, y).predict(X), y.mean(), atol=0.4 * y.std())


def test_a_column_that_is_mostly_zero_is_compressed_too():
    rng = np.random.default_rng(0)
    size = (np.arange(200) % 9 == 0) * rng.lognormal(0, 1, 200)
    X = np.column_stack([size, rng.normal(size=200)])
    model = GPRegressor().fit(X, rng.normal(3 * np.log1p(size), 0.5))
    assert model.predict([[500, 0]])[0] == pytest.approx(3 * np.log1p(500), rel=0.5)


def test_an_output_in_proportion_to_an_amount_stays_so_beyond_the_data():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(5, 100, 80), rng.normal(size=80)])
    model = GPRegressor().fit(X, 3 * X[:, 0] * rng.lognormal(0, 0.2, 80))
    assert model.predict([[180, 0]])[0] == pytest.approx(540, rel=0.15)


def test_series_without_noise_can_be_factored():
    days = pd.date_range("2020-01-01", periods=60)
    X = pd.concat([pd.DataFrame({"day": days, "item": name}) for name in "abcde"])
    t, size = np.tile(np.arange(60), 5), np.repeat([1e5, 1e3, 10, 1, 1], 60)
    y = size * (1 + t / 100) + (size == 1) * np.random.default_rng(0).normal(0, 0.1, 300)
    assert_allclose(GPRegressor().fit(X, y).predict(X), y, rtol=0.01, atol=0.5)


def test_a_step_in_the_one_column_that_matters_is_sharp():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.linspace(0, 1, 300), rng.uniform(size=300)])
    f = np.sin(9 * X[:, 0]) + 10 * (X[:, 0] > 0.85)
    model = GPRegressor().fit(X, rng.normal(f, 0.2))
    assert_allclose(model.predict(X * [1, 0.5]), f, atol=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_counts_that_are_mostly_zero_and_otherwise_large_stay_near_their_mean(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"size": rng.lognormal(0, 1, 200), "kind": rng.choice(list("abcd"), 200)})
    y = (rng.random(200) < 0.25) * rng.integers(1, 4000, 200)
    model = GPRegressor(likelihood="poisson").fit(X[:140], y[:140])
    assert 0.5 < model.predict(X[140:]).mean() / y.mean() < 2.5


def test_the_rate_of_a_new_label_is_bounded_and_its_draws_agree():
    X = pd.DataFrame({"shop": np.repeat(list("abcdef"), 25)})
    y = np.random.default_rng(0).poisson(np.repeat([0, 0, 0, 40, 60, 300], 25))
    model, new = GPRegressor(likelihood="poisson").fit(X, y), pd.DataFrame({"shop": ["new", "d"]})
    mean, draws = model.predict(new), model.sample_y(new, 40_000, random_state=0)
    assert mean[0] < 2 * y.max() and mean[1] == pytest.approx(model.predict(new[1:])[0])
    assert_allclose(draws.mean(axis=1), mean, rtol=0.06)
    assert_allclose(
        np.quantile(draws, 0.95, axis=1), model.predict_quantiles(new, [0.95])[:, 0], 0.1
    )


@pytest.mark.parametrize("likelihood", ["gaussian", "student_t"])
def test_tied_low_values_do_not_capture_the_warp(likelihood):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(200, 2))
    y = rng.poisson(0.5 + 2 * X[:, 0])
    mean = GPRegressor(likelihood=likelihood).fit(X, y).predict(X).mean()
    assert mean == pytest.approx(y.mean(), rel=0.35)


def test_quantiles_of_counts_do_not_depend_on_a_far_row_among_the_others():
    t = np.arange(60.0)[:, None]
    y = np.random.default_rng(0).poisson(np.exp(2 + np.sin(t[:, 0] / 6) / 2))
    model = GPRegressor(likelihood="poisson").fit(t, y)
    many = np.vstack([np.tile(t[:20], (300, 1)), [[900.0]]])  # several batches
    together = model.predict_quantiles(many, [0.05, 0.95])
    assert_allclose(together[:20], model.predict_quantiles(t[:20], [0.05, 0.95]))
    assert_allclose(together[-1:], model.predict_quantiles([[900.0]], [0.05, 0.95]))


@pytest.mark.parametrize("seed", [33, 35])
def test_the_centre_of_the_warp_stays_below_the_ordinary_values(seed):
    rng = np.random.default_rng(seed)
    X, _, _ = rng.uniform(size=(800, 1)), rng.random(800), rng.exponential(size=800)
    y = rng.lognormal(size=800) - 1
    model = GPRegressor().fit(X, y)
    assert model.warp_.centre < y.min()
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.1)


def test_the_noise_of_a_flag_does_not_pass_for_a_short_length_scale():
    rng = np.random.default_rng(61)
    X = rng.normal(size=(900, 3))
    chance = ndtr(2 * X[:, 0] - 1)
    model = GPRegressor().fit(X[:300], (rng.random(900) < chance)[:300])
    assert np.std(model.predict(X[300:]) - chance[300:], mean=0) < 0.06
