"""Labels with many values."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from skgprn import GaussianImputer
from skgprn._impute.effects import _posteriors


def visits(n_people=150, n_visits=4, seed=0):
    """Return a table of visits, and the same with gaps. Within a person, y is x + noise of 0.5."""
    rng = np.random.default_rng(seed)
    person = np.repeat(np.arange(n_people), n_visits)
    own = rng.normal(size=(3, n_people))[:, person]
    x, noise = rng.normal(size=(2, len(person)))
    table = pd.DataFrame({
        "person": pd.Categorical(person),
        "x": own[0] + x,
        "y": 2 * own[1] + x + 0.5 * noise,
        "height": 170 + 10 * own[2],
    })  # fmt: skip
    return table, table.mask(rng.random(table.shape) < [0, 0.1, 0.3, 0.2])


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(n_rows=st.integers(1, 6), width=st.integers(1, 4), seed=st.integers(0, 1000))
def test_a_posterior_is_that_of_the_joint_gaussian(n_rows, width, seed):
    rng = np.random.default_rng(seed)
    between, within = (root @ root.T for root in rng.normal(size=(2, width, width + 2)))
    rows = np.where(rng.random((n_rows, width)) < 0.3, np.nan, rng.normal(size=(n_rows, width)))
    seen = ~np.isnan(rows.ravel())
    joint = np.kron(np.ones((n_rows, n_rows)), between) + np.kron(np.eye(n_rows), within)
    cross = np.tile(between, n_rows)[:, seen]
    gain = cross @ np.linalg.inv(joint[np.ix_(seen, seen)])
    (mean,), (covariance,) = _posteriors(rows, np.zeros(n_rows, int), between, within)
    assert_allclose(mean, gain @ rows.ravel()[seen], atol=1e-9)
    assert_allclose(covariance, between - gain @ cross.T, atol=1e-9)


def test_fills_and_draws_keep_to_the_person(options):
    table, gappy = visits()
    imputer = GaussianImputer(**options).fit(gappy)
    errors = (imputer.transform(gappy).iloc[:, 1:] - table.iloc[:, 1:])[gappy.isna()]
    assert errors.y.std() < 1.1 and errors.height.abs().median() < 0.5  # without the label: 2, 7
    within = pd.concat(
        drawn.groupby("person", observed=True).transform(lambda c: c - c.mean())
        for drawn in imputer.sample(gappy, 3, 0)
    )
    slope = np.polyfit(within.x, within.y, 1)[0]
    assert slope == pytest.approx(1, abs=0.08)
    assert (within.y - slope * within.x).var() * 4 / 3 == pytest.approx(0.25, rel=0.3)


def test_deviations_count_what_is_unknown_of_a_person():
    table, gappy = visits()
    gappy.loc[gappy.person.cat.codes < 40, "y"] = np.nan
    imputer = GaussianImputer().fit(gappy)
    scores = (imputer.transform(gappy).y - table.y) / imputer.transform_std(gappy)[:, 2]
    scores = scores[gappy.y.isna()]
    assert_allclose([scores.loc[:159].std(), scores.loc[160:].std()], 1, atol=0.25)


def test_a_fill_depends_on_its_row_alone_and_a_new_person_is_anyone():
    gappy = visits()[1]
    imputer = pickle.loads(pickle.dumps(GaussianImputer().fit(gappy)))
    pd.testing.assert_frame_equal(imputer.transform(gappy[5:9]), imputer.transform(gappy)[5:9])
    new = pd.DataFrame({"person": [999], "x": np.nan, "y": np.nan, "height": np.nan})
    assert imputer.transform(new).height[0] == pytest.approx(gappy.height.mean(), abs=0.5)
    assert imputer.transform_std(new)[0, 3] == pytest.approx(gappy.height.std(), rel=0.1)


def test_a_missing_person_is_recognised():
    table, gappy = visits(60)
    lost = (table.index % 4 == 0) & gappy.height.notna()
    gappy.loc[lost, "person"] = np.nan
    imputer = GaussianImputer().fit(gappy)
    for filled in imputer.transform(gappy), *imputer.sample(gappy, 1, 0):
        assert (filled.person == table.person)[lost].mean() > 0.9
    chances = imputer.transform_proba(gappy, "person")
    assert chances[table.index, table.person.cat.codes].mean() > 0.97


def test_crossed_labels_both_count():
    rng = np.random.default_rng(0)
    labels = rng.integers(40, size=(2, 1200))
    mean = rng.normal(size=40)[labels[0]] + rng.normal(size=40)[labels[1]]
    table = np.column_stack([*labels, mean + rng.normal(0, 0.3, 1200)])
    table[:300, 2] = np.nan
    fills = GaussianImputer(categorical_features=[0, 1]).fit_transform(table)[:300, 2]
    assert np.std(fills - mean[:300]) < 0.2


def test_a_missing_label_is_told_by_what_the_other_leaves():
    rng = np.random.default_rng(0)
    labels = rng.integers(25, size=(2, 600))
    numbers = rng.normal(size=(2, 25, 6))[[[0], [1]], labels].sum(axis=0)
    table = np.column_stack([*labels, numbers + rng.normal(0, 0.3, numbers.shape)])
    table[:60, 0] = np.nan
    fills = GaussianImputer(categorical_features=[0, 1]).fit_transform(table)
    assert np.mean(fills[:60, 0] == labels[0, :60]) > 0.8


def test_memory_is_linear_in_the_labels():
    table = visits(10_000, 2)[1].astype(float).to_numpy(copy=True)
    table[::50, 0] = np.nan
    tracemalloc.start()
    GaussianImputer(categorical_features=[0]).fit_transform(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # a matrix of rows by labels would take 1.6 GB
