"""Models pickled by earlier releases give their old answers."""

import gzip
import io
import lzma
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.stored.cases import PATH, answers, split, tables

MODELS, OTHERS = pickle.loads(lzma.decompress(PATH.read_bytes()))
TABLES = tables()


def assert_old_answers(model, name):
    _, table, expected = MODELS[name]
    _, asked = split(TABLES[table])
    for question, found in answers(model, *asked).items():
        assert_allclose(np.array(found), expected[question], 1e-6, 1e-6, err_msg=question)


@pytest.mark.parametrize("name", MODELS)
def test_format_1_gives_its_old_answers(name):
    assert_old_answers(pickle.loads(MODELS[name][0]), name)


@pytest.mark.parametrize("path", sorted(PATH.parent.glob("*.gz")), ids=lambda path: path.name)
def test_the_earliest_pickles_predict_the_same(path):
    X, pairs = pickle.loads(gzip.decompress(path.read_bytes()))
    for model, expected in pairs:
        if hasattr(model, "predict"):
            assert_allclose(model.predict(X, return_std=True), expected, 1e-4, 1e-5)
        else:
            gappy = np.where(np.eye(*X.shape), np.nan, X)
            assert_allclose(model.transform(gappy), expected, 1e-4, 1e-5)


def test_format_1_opens_with_joblib():
    assert_old_answers(joblib.load(io.BytesIO(OTHERS["joblib"])), "gp warps")


def test_format_1_kernels_and_warps():
    stored, X, expected = OTHERS["kernel"]
    assert_allclose(pickle.loads(stored)(X), expected)
    stored, values, expected = OTHERS["warps"]
    assert_allclose([warp.transform(values) for warp in pickle.loads(stored)], expected)
