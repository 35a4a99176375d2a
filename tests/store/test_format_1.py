"""Models pickled by earlier releases give their old answers."""

import gzip
import io
import lzma
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from skgprn._inputs.labels import as_label
from skgprn._store.format_1 import _labels_spelt
from tests.stored.cases import PATH, answers, split, tables

MODELS, OTHERS = pickle.loads(lzma.decompress(PATH.read_bytes()))
TABLES = tables()


def assert_old_answers(model, name):
    _, table, expected = MODELS[name]
    _, asked = split(TABLES[table])
    for question, found in answers(model, *asked).items():
        found, old = np.array(found), expected[question]
        if name.startswith("events") and name != "events constant":
            assert_within_the_error_of_draws(found, old, question, model.likelihood != "gaussian")
        elif (name, question) == ("gp neighbors", "left out"):
            assert_allclose(found, old, atol=0.07)  # the solver's own error: half the noise
        else:
            assert_allclose(found, old, 1e-6, 1e-6, err_msg=question)


def assert_within_the_error_of_draws(found, old, question, counts):
    """Version 0.1.0 averaged over 2,048 points, which miss part of a log-normal's variance."""
    if counts and question.endswith(("moments", "components")):
        assert ((0.85 * old[1] < found[1]) & (found[1] < 1.6 * old[1])).all(), question
        found, old = found[0], old[0]
    if question == "covariance":
        found, old = (c / np.sqrt(np.outer(c.diagonal(), c.diagonal())) for c in (found, old))
        assert counts or np.abs(found - old).max() < 0.05  # it overstated those of counts
    else:
        step = counts and question == "quantiles"
        assert_allclose(found, old, atol=step + 5e-3 * np.abs(old).max(), err_msg=question)


@pytest.mark.parametrize("name", MODELS)
def test_format_1_gives_its_old_answers_also_when_stored_again(name):
    model = pickle.loads(MODELS[name][0])
    assert_old_answers(pickle.loads(pickle.dumps(model)), name)


@pytest.mark.parametrize("path", sorted(PATH.parent.glob("format_1*")), ids=lambda path: path.name)
def test_the_earliest_pickles_predict_the_same(path):
    X, pairs = pickle.loads(gzip.decompress(path.read_bytes()))
    for model, expected in pairs:
        if hasattr(model, "predict"):
            tolerance = 0.02 if hasattr(model, "scale_") else 1e-5
            assert_allclose(model.predict(X), expected[0], tolerance, tolerance)
        else:
            gappy = np.where(np.eye(*X.shape), np.nan, X)
            assert_allclose(model.transform(gappy), expected, 1e-5, 1e-5)


def test_format_1_opens_with_joblib():
    assert_old_answers(joblib.load(io.BytesIO(OTHERS["joblib"])), "gp warps")


def test_format_1_kernels_and_warps():
    stored, X, expected = OTHERS["kernel"]
    assert_allclose(pickle.loads(stored)(X), expected)
    stored, values, expected = OTHERS["warps"]
    assert_allclose([warp.transform(values) for warp in pickle.loads(stored)], expected)


def test_format_1_estimators_keep_their_behaviour_when_fitted_again():
    unfitted = dict(zip(MODELS, map(clone, pickle.loads(OTHERS["unfitted"])), strict=True))
    assert unfitted["gprn"].private_kernel is None
    assert unfitted["events"].inference == "mcmc"
    assert (unfitted["gp"].warp, unfitted["gp"].likelihood) == (None, "gaussian")
    training, (X, _) = split(TABLES["plane"])
    for model in unfitted["gp held kernel"], pickle.loads(MODELS["gp held kernel"][0]):
        assert_allclose(model.fit(*training).predict(X), MODELS["gp held kernel"][2]["mean"])


def test_format_1_takes_times_with_or_without_a_zone():
    model, (_, (X, _)) = pickle.loads(MODELS["gp zoned"][0]), split(TABLES["zoned"])
    plain = X.assign(time=X.time.dt.tz_convert(None))
    assert_allclose(model.predict(plain), MODELS["gp zoned"][2]["mean"], atol=1e-6)


@pytest.mark.parametrize(
    "value",
    [-3, 2.0, 1e-7, np.True_, b"x", np.datetime64("2020-01-02", "ns"), np.timedelta64(90, "s")],
    ids=repr,
)
def test_format_1_labels_are_found_by_value(value):
    assert as_label(value) in _labels_spelt(str(value))


NOISES = pickle.loads(lzma.decompress(PATH.with_name("format_2_noise.xz").read_bytes()))


@pytest.mark.parametrize("name", NOISES)
def test_format_2_keeps_each_kind_of_noise(name):
    """A tail now counts in full in deviations, and a code no longer in quantiles and densities."""
    stored, X, y, expected = NOISES[name]
    model = pickle.loads(pickle.dumps(pickle.loads(stored)))
    for question, found in answers(model, X, y).items():
        if name == "spikes" and question in ("moments", "covariance", "left out"):
            continue
        tolerance = 0.01 if name == "code" else 1e-6
        assert_allclose(found, expected[question], tolerance, tolerance, err_msg=question)
    drawn = model.sample_y(X[:1], 20_000, random_state=0).std()
    assert_allclose(drawn, model.predict(X[:1], return_std=True)[1][0], rtol=0.1)
