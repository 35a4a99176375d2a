"""Every kind of network that version 0.2.0 stored gives its old answers."""

import lzma
import pickle

import pytest
from numpy.testing import assert_allclose

from tests.stored.cases import answers, split
from tests.stored.networks import PATH, tables

MODELS, TABLES = pickle.loads(lzma.decompress(PATH.read_bytes())), tables()


@pytest.mark.parametrize("name", MODELS)
def test_old_answers_also_when_stored_again(name):
    stored, table, expected = MODELS[name]
    model, (_, asked) = pickle.loads(pickle.dumps(pickle.loads(stored))), split(TABLES[table])
    for question, found in answers(model, *asked).items():
        # Codes no longer count in quantiles and densities.
        changed = name == "errors" and question in ("quantiles", "density", "given")
        assert_allclose(
            found, expected[question], 1e-5, 0.02 if changed else 1e-6, err_msg=question
        )
