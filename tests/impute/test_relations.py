"""Exact linear relations among columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skgprn import GaussianImputer
from skgprn._impute import relations
from skgprn._impute.conditioning import Mixture


def test_columns_that_are_constant_wherever_they_meet_have_no_relation():
    rows = np.vstack([np.full((50, 2), -0.1), [7, np.nan], [np.nan, 7]])
    tight = np.array([[[1, 0.999], [0.999, 1]]])
    gaussian = Mixture.from_covariances(np.ones(1), np.zeros((1, 2)), tight)
    assert not len(relations.find_relations(rows, gaussian, 0))


SCORES = stats.norm.ppf((np.arange(400) + 0.5) / 400)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("n_rows", [4, 7])
def test_a_few_rows_on_a_line(noise, n_rows):
    x = np.r_[1 : n_rows + 1, 2.5, 2 * n_rows]
    table = np.column_stack([x, 5 - 2 * x]) + np.random.default_rng(0).normal(0, noise, (len(x), 2))
    gappy = table.copy()
    gappy[-2, 0] = gappy[-1, 1] = np.nan
    assert_allclose(GaussianImputer().fit_transform(gappy), table, atol=1e-9 + 15 * noise)


def parts_and_total(n_rows, scales, rng):
    z = rng.normal(size=(n_rows, 1))
    parts = np.exp(0.4 * z + 0.6 * rng.normal(size=(n_rows, len(scales)))) * scales
    return np.column_stack([parts, parts.sum(axis=1), z])


def test_parts_add_up_and_keep_their_means(options):
    rng = np.random.default_rng(0)
    table = parts_and_total(400, [3, 1, 0.02], rng)
    gappy = np.where(rng.random(table.shape) < 0.3, np.nan, table)
    imputer = GaussianImputer(**options).fit(gappy)
    for filled in (
        imputer.transform(gappy),
        *imputer.sample(gappy, 1, 0),
        *imputer.sample(gappy[1:], 1, 0),
    ):
        assert_allclose(filled[:, :3].sum(axis=1), filled[:, 3], rtol=1e-9)
        assert filled[:, :4].min() >= 0
        assert_allclose(filled[:, :4].mean(axis=0), table[:, :4].mean(axis=0), rtol=0.1)
    std = imputer.transform_std([[np.nan, 1, 0.02, 4, 0], [np.nan, np.nan, 0.02, 4, 0]])
    assert std[0, 0] == 0 < std[1, 0]


def test_counts_add_up():
    rng = np.random.default_rng(0)
    counts = rng.poisson([1, 12, 3], (300, 3))
    frame = pd.DataFrame(np.column_stack([counts, counts.sum(axis=1)]), dtype="Int64")
    frame = frame.mask(rng.random(frame.shape) < 0.3)
    imputer = GaussianImputer().fit(frame)
    rows = pd.concat([frame, pd.DataFrame([[None, None, 1, 3]] * 30)])
    for filled in imputer.transform(rows), *imputer.sample(rows, 2, 0):
        assert_array_equal(filled[:, :3].sum(axis=1), filled[:, 3])
        assert_array_equal(filled, np.abs(filled).round())


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    scales=st.lists(st.floats(0.01, 10), min_size=1, max_size=4),
    n_others=st.integers(0, 15),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 1000),
)
def test_any_total_is_found_among_other_columns(scales, n_others, dtype, seed):
    rng, n_parts = np.random.default_rng(seed), len(scales)
    table = parts_and_total(200, scales, rng)
    table = np.column_stack([table, table[:, -1:] + rng.normal(size=(200, n_others))]).astype(dtype)
    gappy = np.where(rng.random(table.shape) < 0.15, np.nan, table)
    drawn = GaussianImputer().fit(gappy).sample(gappy, 1, 0)[0]
    assert_allclose(drawn[:, :n_parts].sum(axis=1), drawn[:, n_parts], rtol=1e-4)


def test_a_relation_with_one_exception_is_not_exact():
    table = parts_and_total(5000, [1, 1], np.random.default_rng(0))
    table[1, 2] += 0.1
    assert GaussianImputer().fit(table).transform_std([[1, 1, np.nan, 0]])[0, 2] > 1e-3


def test_no_part_is_drawn_so_large_that_another_turns_negative():
    scores = np.random.default_rng(0).permuted([SCORES, SCORES], axis=1).T
    parts = 10 + scores * [3, 2]
    imputer = GaussianImputer(sample_posterior=True, random_state=0)
    imputer.fit(np.column_stack([parts, parts.sum(axis=1)]))
    drawn = imputer.transform(np.tile([np.nan, np.nan, 5], (500, 1)))
    assert drawn[:, 0].min() > -1e-9 or drawn[:, 1].min() > -1e-9
    assert drawn[:, :2].max(axis=0).min() <= 5 + 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_a_relation_holds_its_small_part_and_no_bystander(seed):
    rng = np.random.default_rng(seed)
    table = parts_and_total(40, [1, 1, 0.002], rng)
    table[:, 4] = table[:, 3] + rng.normal(0, 0.01, 40)
    (relation,) = GaussianImputer().fit(table)._model.relations
    assert_array_equal(np.flatnonzero(relation[:-1]), range(4))


@pytest.mark.parametrize(
    "sums",
    [[[1, 1, 0, 0], [0, 0, 1, 1], [1, 1, 1, 1]], [[2, 0, 0, 0], [1, 1, 1, 1]]],
    ids=["subtotals", "a part in other units"],
)
def test_relations_that_share_columns_all_hold(sums):
    rng = np.random.default_rng(0)
    parts = rng.gamma(3, size=(400, 4)) * [1, 2, 5, 0.5]
    table = np.hstack([parts, parts @ np.transpose(sums)])
    gappy = np.where(rng.random(table.shape) < 0.2, np.nan, table)
    imputer = GaussianImputer().fit(gappy)
    for filled in imputer.transform(gappy), *imputer.sample(gappy, 1, 0):
        assert_allclose(filled[:, :4] @ np.transpose(sums), filled[:, 4:])
