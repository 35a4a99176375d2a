"""The steps inside the imputer, each against a slower or a closed-form answer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from skgprn import GaussianImputer
from skgprn._impute import chained, em, multiple, relations, stacking
from skgprn._impute.conditioning import Mixture
from skgprn._impute.labels import Calibration, Label
from skgprn._impute.marginals import NormalScores

PLAIN = em.EM(max_iter=200, tol=0.01, n_jobs=None)


def test_one_step_from_anywhere_gives_the_posterior_mode_of_whole_rows(make_table):
    rows = make_table(30, 3)[0]
    start = em.Moments(np.ones(1), np.full((1, 3), 5.0), np.eye(3)[None])
    _, mean, covariance = PLAIN.take_steps(rows, start, em.Prior(2 * np.eye(3), 4), 1)
    assert_allclose(mean[0], rows.mean(axis=0))
    assert_allclose(covariance[0], (29 * np.cov(rows.T) + 8 * np.eye(3)) / 34, atol=1e-8)


def test_a_table_of_mostly_gaps_converges_in_few_steps(make_table):
    gappy = make_table(1000, 6, missing=0.75)[1]
    quick, exact = (GaussianImputer(tol=tol).fit(gappy) for tol in (0.01, 1e-6))
    assert_allclose(quick.covariance_, exact.covariance_, atol=0.015)
    assert quick.n_iter_ < 30


def test_a_component_cannot_collapse_onto_repeated_rows(make_table):
    table = make_table(60, 2)[0]
    table[:10] = 4
    imputer = GaussianImputer(2, random_state=0).fit(table)
    assert imputer.score_samples(table[:1]) < 0  # a spike would give about 18


def test_normal_scores_are_those_of_the_midranks():
    column = np.array([3.0, 1, 1, 9, 4, 4, 4, 20])
    expected = stats.norm.ppf((stats.rankdata(column) - 0.5) / len(column))
    assert_allclose(NormalScores.fit(column[:, None]).forward(column[:, None])[:, 0], expected)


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


def test_stacking_weights_of_independent_errors_go_by_their_precisions():
    errors = np.random.default_rng(0).normal(size=(3, 20_000)) * [[1], [2], [2]]
    assert_allclose(stacking._stacking_weights(errors), [4 / 6, 1 / 6, 1 / 6], atol=0.01)


def test_a_trial_never_sees_its_hidden_cells(make_table):
    rows, gappy = make_table(40, 3)
    hidden = np.isnan(gappy)
    first, second = (
        stacking._run_trial(table, (), hidden, None, None, PLAIN, np.random.default_rng(0))[0]
        for table in (rows, rows + hidden)
    )
    assert_allclose(first[-1].means, second[-1].means)


def test_drawn_parameters_have_their_standard_errors():
    rng = np.random.default_rng(0)
    covariance = np.array([[4, 1.2], [1.2, 1]])
    mixture = Mixture.from_covariances(
        np.full(2, 0.5), np.zeros((2, 2)), np.array([covariance] * 2)
    )
    drawn = [multiple._perturb(mixture, np.full(2, 400), 400, 0, rng) for _ in range(600)]
    assert_allclose(np.cov([m.means[0] for m in drawn], rowvar=False), covariance / 200, rtol=0.2)
    assert np.var([m.weights[0] for m in drawn]) == pytest.approx(0.25 / 400, rel=0.2)
    assert np.var([m.covariances[0, 0, 0] for m in drawn]) == pytest.approx(32 / 200, rel=0.25)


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


def test_columns_that_are_constant_wherever_they_meet_have_no_relation():
    rows = np.vstack([np.full((50, 2), -0.1), [7, np.nan], [np.nan, 7]])
    tight = np.array([[[1, 0.999], [0.999, 1]]])
    gaussian = Mixture.from_covariances(np.ones(1), np.zeros((1, 2)), tight)
    assert not len(relations.find_relations(rows, gaussian, 0))
