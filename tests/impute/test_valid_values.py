"""Bounds, outliers, skew and exact relations."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit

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


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize("n_rows", [4, 7])
def test_a_few_rows_on_a_line(noise, n_rows):
    x = np.r_[1 : n_rows + 1, 2.5, 2 * n_rows]
    table = np.column_stack([x, 5 - 2 * x]) + np.random.default_rng(0).normal(0, noise, (len(x), 2))
    gappy = table.copy()
    gappy[-2, 0] = gappy[-1, 1] = np.nan
    assert_allclose(GaussianImputer().fit_transform(gappy), table, atol=1e-9 + 15 * noise)


@pytest.mark.parametrize("where", ["one column", "whole rows", "anywhere", "wrong unit"])
def test_many_errors_count_as_gaps(make_table, where):
    table, gappy = (part + 20 for part in make_table(500))
    draws = np.random.default_rng(1).random(table.shape)
    wrong = {"anywhere": draws, "whole rows": draws[:, :1]}.get(
        where, draws + [0, 1, 1, 1, 1]
    ) < 0.07
    wrong = wrong & ~np.isnan(gappy)
    spoilt = np.where(wrong, 1000 * table if where == "wrong unit" else -999, gappy)
    expected = GaussianImputer().fit_transform(np.where(wrong, np.nan, gappy))
    imputer = GaussianImputer().fit(spoilt)
    assert_allclose(imputer.transform(spoilt), np.where(wrong, spoilt, expected), atol=1e-6)
    assert np.abs(imputer.sample(spoilt, 1, 0)[0] - 20)[~wrong].max() < 6
    scores, clean = imputer.score_samples(spoilt), ~wrong.any(axis=1)
    assert -100 < scores[~clean].mean() < scores[clean].mean() - 5


def test_a_row_tells_a_giant_from_a_first_error():
    rng = np.random.default_rng(0)
    size = rng.uniform(2, 40, 120)
    table = size[:, None] * [1, 5, 0.5] + rng.normal(0, 0.5, (120, 3))
    imputer = GaussianImputer().fit(table)
    rows = [[9000, 45_000, np.nan], [9000, np.nan, np.nan], [9000, 100, np.nan]]
    assert_allclose(imputer.transform(rows)[:, 2], [4500, 4500, 10], rtol=0.05)
    for giant in [900, 4500, 450], [900, np.nan, np.nan]:
        imputer.fit(np.vstack([table, giant]))
        assert imputer.transform([[800, np.nan, np.nan]])[0, 1] == pytest.approx(4000, rel=0.02)
    imputer.fit(np.vstack([table, [900, 100, 10]]))
    rows = [[800, np.nan, np.nan], [800, 4000, np.nan], [60, np.nan, np.nan]]
    assert_allclose(imputer.transform(rows)[:, 2], [table[:, 2].mean(), 400, 30], rtol=0.05)


def test_a_group_at_zero_is_no_error():
    rng = np.random.default_rng(0)
    running = np.arange(500) % 8 > 0
    table = np.column_stack([running * rng.normal(100, 3, 500), running + rng.normal(0, 0.3, 500)])
    assert GaussianImputer().fit(table).transform([[0, np.nan]])[0, 1] == pytest.approx(0, abs=0.15)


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


def test_tables_of_a_skewed_column_differ_by_the_standard_error():
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.normal(size=1000), rng.gamma(2, size=1000)])
    table[150:, 1] = np.nan
    means = GaussianImputer().fit(table).sample(table, 80, 0)[:, :, 1].mean(axis=1)
    assert means.std() == pytest.approx(
        np.nanstd(table[:, 1]) * np.sqrt(1 / 150 - 1 / 1000), rel=0.25
    )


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


def test_a_far_value_that_recurs_is_a_code():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 60, 200)
    table = np.column_stack([x, x + rng.normal(size=200)])
    table[:5] = 999, np.nan
    assert GaussianImputer().fit_transform(table)[0, 1] == pytest.approx(table[5:, 1].mean())


def test_a_giant_is_drawn_on_the_line_and_teaches_a_mixture():
    rng = np.random.default_rng(5)
    size = np.r_[rng.uniform(1, 50, 90), 1000]
    table = np.column_stack([size, 4 * size + rng.normal(size=91), rng.normal(size=91)])
    fill = GaussianImputer("auto", random_state=0).fit(table).transform([[900, np.nan, 0]])
    assert fill[0, 1] == pytest.approx(3600, rel=0.06)
    table[::5, 1] = np.nan
    assert_allclose(GaussianImputer().fit(table).sample(table, 10, 0)[:, -1, 1], 4000, rtol=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_draws_of_a_point_mass_are_exact(seed):
    z = np.random.default_rng(seed).normal(size=(300, 2)) @ [[1, 0.6], [0, 0.8]]
    table = np.column_stack([z[:, 0], (37.1 * z[:, 1]).clip(0, 30.3)])
    table[::3, 1] = np.nan
    drawn = GaussianImputer().fit(table).sample(table, 2, 0)[:, ::3, 1]
    for mass in 0, 30.3:
        assert np.mean(drawn == mass) == np.mean(np.abs(drawn - mass) < 1e-9) > 0.1


@pytest.mark.parametrize(("low", "wild"), [(20, 900), (0, -900), (0, 1e9)])
def test_an_implausible_value_alone_in_its_row_is_an_error(low, wild):
    rng = np.random.default_rng(0)
    x = np.r_[low, rng.uniform(low, low + 10, 200)]
    table = np.column_stack([x, x + rng.normal(size=201)])
    table[-1] = wild, np.nan
    imputer = GaussianImputer().fit(table)
    assert imputer.transform(table)[-1, 1] == pytest.approx(table[:-1, 1].mean())
    tail = stats.cauchy(x[:-1].mean(), x[:-1].std()).logpdf(wild)
    assert imputer.score_samples(table)[-1] == pytest.approx(tail, abs=1e-3)


def test_a_gap_among_few_distinct_values_sets_nothing_apart():
    column = np.repeat([0.0, 1, 2, 7], [50, 30, 5, 1])
    assert GaussianImputer().fit(column[:, None]).mean_[0] == pytest.approx(column.mean())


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
