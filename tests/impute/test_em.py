"""EM against closed forms and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from skgprn import GaussianImputer
from skgprn._impute import em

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


def test_monotone_pattern_has_the_closed_form_estimate(make_table):
    table = make_table(300, 3)[0]
    table[table[:, 0] > 0.3, 2] = np.nan
    whole = table[~np.isnan(table[:, 2])]
    design = np.column_stack([np.ones(len(whole)), whole[:, :2]])
    coefficients, squares = np.linalg.lstsq(design, whole[:, 2])[:2]
    lift = np.vstack([np.eye(2), coefficients[1:]])
    mean = lift @ table[:, :2].mean(axis=0) + [0, 0, coefficients[0]]
    covariance = lift @ np.cov(table[:, :2].T, bias=True) @ lift.T
    covariance[2, 2] += squares[0] / len(whole)

    imputer = GaussianImputer(shrinkage=0, tol=1e-9).fit(table)
    assert_allclose(imputer.mean_, mean, atol=1e-7)
    assert_allclose(imputer.covariance_, covariance, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_likelihood_never_falls(make_table, seed):
    gappy = make_table(80, missing=0.6, seed=seed)[1]
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        fits = [GaussianImputer(shrinkage=0, tol=0, max_iter=n).fit(gappy) for n in range(1, 25)]
    gains = np.diff([fit.score(gappy) for fit in fits])
    assert gains.min() > -1e-9 and gains.sum() > 0.01


def test_mixture_agrees_with_scikit_learn_on_whole_rows(make_table):
    table = np.vstack([make_table(3000, 3)[0] + 2, make_table(2000, 3, seed=1)[0] - 2])
    peer = GaussianMixture(2, tol=1e-6, random_state=0).fit(table)
    imputer = GaussianImputer(2, tol=1e-4, random_state=0).fit(table)
    assert imputer.score(table) == pytest.approx(peer.score(table), abs=0.005)


@pytest.mark.parametrize("n_components", [6, "auto"])
def test_mixtures_follow_a_curve(n_components):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 600)
    table = np.column_stack([x, x**2 + rng.normal(0, 0.1, 600)])
    table[:100, 1] = np.nan
    fills = GaussianImputer(n_components, random_state=0).fit_transform(table)[:100, 1]
    assert np.std(fills - x[:100] ** 2) < 0.2  # a line leaves 1.2
