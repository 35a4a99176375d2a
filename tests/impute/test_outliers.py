"""Recording errors, codes and real extremes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from skgprn import GaussianImputer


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


def doses(far, effect):
    rng = np.random.default_rng(0)
    high = np.arange(800) % 8 == 0
    table = np.column_stack(
        [np.where(high, far, rng.uniform(1, 4, 800)), rng.normal(effect * high)]
    )
    table[1::3, 0] = np.nan
    return table


@pytest.mark.parametrize(("effect", "settings"), [(1.5, {}), (0, {"max_value": [250, np.inf]})])
def test_a_far_pile_is_real_if_its_rows_differ_or_the_user_says_so(effect, settings):
    table = doses(250, effect)
    imputer = GaussianImputer(**settings).fit(table)
    drawn = imputer.sample(table, 4, 0)[:, 1::3, 0]
    assert imputer.outliers_ == {0: [], 1: []}
    assert np.mean(drawn == 250) == pytest.approx(1 / 8, abs=0.04)
    assert drawn[drawn != 250].max() <= 4


@pytest.mark.parametrize(
    ("far", "effect"), [(250, 0), (999, 1.5), (-100, 1.5), (9_999_998, 1.5), (999_999_999, 1.5)]
)
def test_a_code_is_listed_and_announced(far, effect):
    with pytest.warns(UserWarning, match=rf"{far}.0 \(67 times\) in column 0.*max_value"):
        imputer = GaussianImputer().fit(doses(far, effect))
    assert imputer.outliers_ == {0: [far], 1: []}
    assert np.abs(imputer.sample(doses(far, effect), 1, 0)[0, 1::3, 0]).max() < 7


@pytest.mark.filterwarnings("error")
def test_a_lone_error_is_listed_in_silence(gappy):
    gappy[0, 1] = 1e6
    outliers = GaussianImputer().fit(pd.DataFrame(gappy, columns=list("abcde"))).outliers_
    assert outliers == {"a": [], "b": [1e6], "c": [], "d": [], "e": []}


def test_a_row_that_contradicts_its_label_still_gets_a_usual_fill():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(60), 6)
    table = pd.DataFrame(
        {"site": [f"s{i}" for i in site], "coast": np.where(site % 5, "no", "yes")}
    )
    table[["year", "depth"]] = rng.normal([2000, 50], [8, 5], (360, 2))
    wrong = table[:30].assign(coast=np.where(site[:30] % 5, "yes", "no"), year=np.nan)
    imputer = GaussianImputer().fit(table)
    assert_allclose(imputer.transform(wrong)["year"], 2000, atol=4 * 8)
    assert_allclose(imputer.sample(wrong, random_state=0)[0]["year"], 2000, atol=7 * 8)


@pytest.mark.parametrize("share", [0.5, 0.03])
def test_a_row_that_breaks_a_relation_says_little_of_its_label(share):
    """The label depends on x alone, and the slope on the tiny difference is sampling noise."""
    rng = np.random.default_rng(0)
    x, difference, noise = rng.normal(size=(3, 1000))
    threshold = np.sqrt(2) * stats.norm.isf(share)
    table = np.column_stack([x, x + 0.001 * difference, x + noise > threshold])
    imputer = GaussianImputer(categorical_features=[2]).fit(table)
    chances = imputer.transform_proba([[0.5, -0.5, np.nan], [-0.5, 0.5, np.nan]], 2)[:, 1]
    assert_allclose(chances, stats.norm.sf(threshold), atol=0.06)
