"""Log-sum-exp models pickled by version 0.2.0 give their old totals and events."""

import lzma
import pickle

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.stored.events import PATH, answers, tables

MODELS = pickle.loads(lzma.decompress(PATH.read_bytes()))


@pytest.mark.parametrize("name", MODELS)
def test_old_answers(name):
    stored, table, expected = MODELS[name]
    found = answers(pickle.loads(stored), *tables()[table])
    assert_array_equal(found["times"], expected["times"])
    for question in "moments", "components":
        assert_allclose(found[question], expected[question], 1e-5, 1e-6, err_msg=question)
    for question in "excess", "totals":  # quantiles of draws
        assert_allclose(found[question], expected[question], 0.02, err_msg=question)
