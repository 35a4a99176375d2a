"""The model of labels, against discriminant analysis and known probabilities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from scipy.stats import norm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from skgprn import GaussianImputer
from skgprn._impute.labels import Calibration, Label

SHARES = np.array([0.5, 0.15, 0.3, 0.05])
CENTRES = np.array([[0, 0], [2, 0], [1, 2], [-1, 1.5]])


def groups(n_rows, seed=0):
    """Two Gaussian columns around the centre of each row's label, and that label."""
    rng = np.random.default_rng(seed)
    label = rng.choice(4, n_rows, p=SHARES)
    return np.column_stack([CENTRES[label] + rng.normal(size=(n_rows, 2)), label])


def hide(table, columns):
    table = table.copy()
    table[:, columns] = np.nan
    return table


def bands(n_rows, seed=0):
    """Three labels and a number that all measure one thing, with gaps."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=n_rows)
    cuts = [-0.4, 0.6], [-0.9, 0.1], [0.3]
    table = np.column_stack([z + rng.normal(0, 0.25, n_rows), *(np.digitize(z, c) for c in cuts)])
    return table, np.where(rng.random(table.shape) < 0.2, np.nan, table)


def test_the_gaussian_alone_is_discriminant_analysis():
    table, asked = groups(300), hide(groups(20, 1), 2)
    imputer = GaussianImputer(shrinkage=0, categorical_features=[2]).fit(table)
    imputer._model.candidates[0].calibrations.clear()
    for seen in [0, 1], [1]:
        asked[:, : seen[0]] = np.nan  # a gap before the label's own
        peer = LinearDiscriminantAnalysis("lsqr").fit(table[:, seen], table[:, 2])
        expected = peer.predict_proba(asked[:, seen])
        assert_allclose(imputer.transform_proba(asked, 2), expected, atol=1e-6)
        assert_array_equal(imputer.transform(asked)[:, 2], expected.argmax(axis=1))


def test_labels_and_numbers_inform_each_other(options):
    table, asked = groups(3000), groups(200, 1)
    table[np.random.default_rng(2).random(table.shape) < 0.1] = np.nan
    imputer = GaussianImputer(categorical_features=[2], **options).fit(table)
    logs = np.log(SHARES) + norm.logpdf(asked[:, None, :2], CENTRES).sum(axis=2)
    errors = imputer.transform_proba(hide(asked, 2), 2) - softmax(logs, axis=1)
    assert np.abs(errors).mean() < 0.02
    fills = imputer.transform(hide(asked, [0, 1]))[:, :2]
    assert_allclose(fills, CENTRES[asked[:, 2].astype(int)], atol=0.25)
    assert_array_equal(imputer.transform_proba(asked, 2).argmax(axis=1), asked[:, 2])
    assert imputer.score(asked) == pytest.approx(
        logs[range(200), asked[:, 2].astype(int)].mean(), abs=0.05
    )


def test_probabilities_are_calibrated_among_related_labels():
    table, gappy = bands(3000)
    gaps = np.isnan(gappy[:, 1])
    chances = (
        GaussianImputer(categorical_features=[1, 2, 3]).fit(gappy).transform_proba(gappy, 1)[gaps]
    )
    right = np.mean(chances.argmax(axis=1) == table[gaps, 1])
    assert right > 0.82 and chances.max(axis=1).mean() == pytest.approx(right, abs=0.04)


def test_the_density_sums_to_one_over_all_labels(options):
    imputer = GaussianImputer(categorical_features=[1, 2, 3], **options).fit(bands(200)[1])
    rows = np.array([[np.nan, *labels] for labels in np.ndindex(3, 3, 2)])
    chances = np.exp(imputer.score_samples(rows))
    assert chances.sum() == pytest.approx(1)
    occurs = (rows[:, None, 1:] == bands(2000)[0][:, 1:]).all(axis=2).any(axis=1)
    assert chances[occurs].sum() > 0.8  # independent labels give 0.4


def test_names_of_labels_and_order_of_rows_change_nothing():
    gappy = bands(300)[1]
    renamed = (gappy * [1, -1, -1, -1])[::-1]
    first, second = (
        GaussianImputer(categorical_features=[1, 2, 3]).fit(t) for t in (gappy, renamed)
    )
    expected = first.transform_proba(gappy, 1)
    assert_allclose(second.transform_proba(renamed, 1)[::-1, ::-1], expected, atol=2e-3)


def test_an_order_helps_with_many_labels():
    rng = np.random.default_rng(0)
    grade = rng.integers(30, size=600)
    x = grade + rng.normal(0, 6, 600)
    errors = {}
    for ordered in False, True:
        grades = pd.Categorical(grade * 7 % 30, np.arange(30) * 7 % 30, ordered=ordered)
        frame = pd.DataFrame({"grade": grades, "x": np.where(np.arange(600) < 90, x, np.nan)})
        errors[ordered] = np.std(GaussianImputer().fit_transform(frame)["x"][90:] - grade[90:])
    assert errors[True] < min(1.5, errors[False] / 2)


def test_draws_of_labels_have_their_probabilities_and_carry_the_numbers(options):
    imputer = GaussianImputer(categorical_features=[2], sample_posterior=True, **options).fit(
        groups(800)
    )
    rows = np.tile([1, np.nan, np.nan], (4000, 1))
    drawn = imputer.transform(rows)
    labels = drawn[:, 2].astype(int)
    assert_allclose(np.bincount(labels) / 4000, imputer.transform_proba(rows[:1], 2)[0], atol=0.025)
    assert drawn[labels == 2, 1].mean() - drawn[labels == 0, 1].mean() == pytest.approx(2, abs=0.3)


def test_a_column_without_labels_has_no_probabilities():
    table = np.column_stack([groups(50), np.ones(50)])
    imputer = GaussianImputer(categorical_features=[2, 3]).fit(table)
    assert_array_equal(imputer.transform_proba(hide(table, 3), 3), np.ones((50, 1)))
    with pytest.raises(ValueError, match=r"Column 0 has no labels.*\[2, 3\]"):
        imputer.transform_proba(table, 0)


def test_a_calibration_discounts_overstated_evidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (4000, 1)) * [0, 1]
    truth = (rng.random(4000) < softmax(logits, axis=1)[:, 1]).astype(int)
    label, rows = Label.fit(truth[:, None], 0, 0, False), np.zeros((4000, 1))
    calibration = Calibration.fit(label, softmax(3 * logits, axis=1), rows, truth)
    corrected = calibration.apply(label, softmax(3 * logits, axis=1), rows)
    assert_allclose(corrected, softmax(logits, axis=1), atol=0.04)


def test_each_component_has_its_own_shares():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=2000)
    label = rng.random(2000) < np.array([0.2, 0.7])[group]
    table = np.column_stack([12 * group + rng.normal(size=2000), label])
    imputer = GaussianImputer(2, categorical_features=[1], random_state=0).fit(table)
    imputer._model.candidates[0].calibrations.clear()
    chances = imputer.transform_proba([[0, np.nan], [12, np.nan]], 1)[:, 1]
    assert_allclose(chances, [label[group == 0].mean(), label[group == 1].mean()], atol=0.025)


def test_auto_finds_a_label_that_no_line_separates():
    x = np.random.default_rng(0).normal(size=1500)
    imputer = GaussianImputer("auto", categorical_features=[1], random_state=0)
    imputer.fit(np.column_stack([x, np.abs(x) > 0.7]))
    chances = imputer.transform_proba([[-1.5, np.nan], [0, np.nan], [1.5, np.nan]], 1)[:, 1]
    assert_allclose(chances, [1, 0, 1], atol=0.08)


def test_calibration_finds_the_posterior_mode():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    truth = (x.sum(axis=1) + rng.logistic(size=60) > 0).astype(int)
    label = Label.fit(truth[:, None], 0, 2, False)
    evidence = np.log(softmax(4 * x[:, :1] * [0, 1], axis=1) / label.shares)

    def logits(p):
        return np.log(label.shares) + (1 - p[0]) * evidence + p[1:3] + x @ p[3:].reshape(2, 2)

    def loss(p):
        penalty = p**2 @ [6, 0.3, 0.3, 6, 6, 6, 6] / 2
        return penalty - log_softmax(logits(p), axis=1)[range(60), truth].sum()

    given = np.exp(evidence) * label.shares, np.column_stack([x, np.zeros(60)])
    found = Calibration.fit(label, *given, truth).apply(label, *given)
    assert_allclose(found, softmax(logits(minimize(loss, np.zeros(7)).x), axis=1), atol=0.003)


def test_left_out_probabilities_are_near_those_of_refits():
    rng = np.random.default_rng(0)
    truth = rng.random(100) < 0.4
    table = np.column_stack([rng.normal(size=(100, 3)) + 0.5 * truth[:, None], truth])

    def fitted(rows):
        model = GaussianImputer(shrinkage=0, categorical_features=[3]).fit(rows)._model
        latent = model.encode(table)
        return model.candidates[0]._discriminate(latent, model.labels[0], len(rows))[0][..., 1]

    inside, left_out = fitted(table)[:, :15]
    refitted = np.array([fitted(np.delete(table, i, axis=0))[0, i] for i in range(15)])
    assert np.abs(left_out - refitted).mean() < 0.3 * np.abs(inside - refitted).mean()


def test_a_label_that_nothing_predicts_keeps_its_mode():
    rng, moved = np.random.default_rng(0), []
    for _ in range(15):
        table = np.column_stack([rng.normal(size=(80, 8)), rng.random(80) < 0.25])
        asked = np.column_stack([rng.normal(size=(200, 8)), np.full(200, np.nan)])
        moved.append(GaussianImputer(categorical_features=[8]).fit(table).transform(asked)[:, 8])
    assert np.mean(moved) < 0.03
