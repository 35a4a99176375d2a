"""Tables that break other imputers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from skgprn import GaussianImputer


def test_fills_do_not_depend_on_units(gappy, options):
    plain = GaussianImputer(**options).fit(gappy)
    fills, std = plain.transform(gappy), plain.transform_std(gappy)
    for scale, shift in ([1e-9, 1e12, 1, 1e3, 1e-3], 0), (1e200, 0), (1e-200, 0), (1, -1e9):
        table = gappy * scale + shift
        moved = GaussianImputer(**options).fit(table)
        assert_allclose((moved.transform(table) - shift) / scale, fills, atol=1e-4)
        assert_allclose(moved.transform_std(table) / scale, std, atol=1e-4)


def _awkward_table(kind, make_table):
    shape = {"wide": (25, 60), "mostly gaps": (600, 12, 0.9)}.get(kind, (200, 6))
    table, gappy = make_table(*shape)
    gaps = np.isnan(gappy)
    if kind == "duplicate":
        table[:, 1] = table[:, 0]
    elif kind == "one-hot":
        table[:, :3] = np.eye(3)[table[:, :3].argmax(axis=1)]
    elif kind == "seen once":
        gaps[:, 0] = np.arange(len(table)) > 0
    elif kind == "never together":
        gaps[:100, 0] = gaps[100:, 1] = True
    return table, np.where(gaps, np.nan, table)


@pytest.mark.parametrize(
    "kind", ["duplicate", "one-hot", "seen once", "never together", "wide", "mostly gaps"]
)
@pytest.mark.parametrize("n_components", [1, "auto"])
def test_awkward_tables_beat_the_column_mean(make_table, kind, n_components):
    table, gappy = _awkward_table(kind, make_table)
    fills = GaussianImputer(n_components, random_state=0).fit_transform(gappy)
    by_mean = np.where(np.isnan(gappy), np.nanmean(gappy, axis=0), gappy)
    assert np.linalg.norm(fills - table) < np.linalg.norm(by_mean - table)


def test_duplicate_columns_need_no_shrinkage(make_table):
    table, gappy = _awkward_table("duplicate", make_table)
    fills = GaussianImputer(shrinkage=0).fit_transform(gappy)
    has_twin = ~np.isnan(gappy[:, 1])
    assert_allclose(fills[has_twin, 0], table[has_twin, 0], atol=1e-3)


def test_constant_column_changes_nothing_else(gappy, options):
    constant = np.where(np.arange(len(gappy)) % 3, 0.1, np.nan)
    fills = GaussianImputer(**options).fit_transform(np.column_stack([constant, gappy]))
    assert_array_equal(fills[:, 0], 0.1)
    assert_allclose(fills[:, 1:], GaussianImputer(**options).fit_transform(gappy), atol=1e-9)


def test_empty_rows_change_nothing(gappy, options):
    padded = np.vstack([np.full((30, 5), np.nan), gappy])
    fills = GaussianImputer(**options).fit_transform(padded)[30:]
    assert_allclose(fills, GaussianImputer(**options).fit_transform(gappy), atol=1e-9)


def test_positive_columns_get_no_negative_fill_or_draw(gappy, options):
    skewed = np.exp(1.5 * gappy)
    imputer = GaussianImputer(**options).fit(skewed)
    assert imputer.transform(skewed).min() >= 0
    assert imputer.sample(skewed, 3, random_state=0).min() >= 0


def test_the_floor_can_be_lifted(gappy):
    assert GaussianImputer(min_value=-np.inf).fit_transform(np.exp(1.5 * gappy)).min() < 0


@pytest.mark.parametrize("wild", [1e6, -1e6, 1e300, 100])
def test_one_wild_cell_barely_moves_the_other_rows(gappy, wild):
    gappy[0] = [0, 0.2, np.nan, np.nan, np.nan]
    before = GaussianImputer().fit_transform(gappy)
    gappy[0, 0] = wild
    after = GaussianImputer().fit_transform(gappy)
    assert_allclose(after[1:], before[1:], atol=0.03)
    assert after[0, 0] == wild and np.abs(after[0, 1:]).max() < 6


def test_a_rare_group_is_not_wild(make_table):
    table = make_table(2000, 2)[0]
    table[:, 0] = np.arange(2000) < 6
    table[:, 1] += 10 * table[:, 0]
    assert GaussianImputer().fit(table).transform([[1, np.nan]])[0, 1] == pytest.approx(10, abs=1.5)


@pytest.mark.parametrize("flexible", [{"n_components": "auto"}, {"marginals": "empirical"}])
def test_a_row_that_breaks_a_tight_relation_is_filled_within_the_data(make_table, flexible):
    table = make_table(300, 3)[0]
    table[:, 1] = table[:, 0] + 0.01 * table[:, 2]
    fill = GaussianImputer(random_state=0, **flexible).fit(table).transform([[-1, 1, np.nan]])
    assert fill[0, 2] == table[:, 2].max()  # the relation alone says 200


def test_a_far_row_changes_no_other(gappy, options):
    imputer = GaussianImputer(**options).fit(gappy)
    together = imputer.transform(np.vstack([gappy[:9], [1e300, np.nan, 0, np.nan, -1e300]]))
    assert np.isfinite(together).all()
    assert_allclose(together[:9], [imputer.transform(row)[0] for row in gappy[:9, None]])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    table=arrays(
        float,
        array_shapes(min_dims=2, max_dims=2, max_side=14),
        elements=st.sampled_from([np.nan, 0, -0.0, 1]) | st.floats(-1e30, 1e30),
    ),
    n_components=st.sampled_from([1, 2, "auto"]),
    marginals=st.sampled_from(["gaussian", "empirical"]),
)
def test_any_small_table_is_filled_and_keeps_its_bits(table, n_components, marginals):
    imputer = GaussianImputer(
        n_components if len(table) > 1 else 1,
        marginals=marginals,
        keep_empty_features=True,
        random_state=0,
    ).fit(table)
    seen = ~np.isnan(table)
    for result in imputer.transform(table), imputer.sample(table, random_state=0)[0]:
        assert np.isfinite(result).all()
        assert result[seen].tobytes() == table[seen].tobytes()
    assert np.isfinite(imputer.transform_std(table)).all()
    assert np.isfinite(imputer.score(table))


def test_a_long_tail_is_not_wild():
    table = np.exp(stats.norm.ppf(np.linspace(0.0005, 0.9995, 1000)) * 1.5)[:, None]
    assert GaussianImputer().fit(table).mean_[0] == pytest.approx(table.mean())
