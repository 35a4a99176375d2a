"""Imputers that version 0.2.0 stored give their old answers."""

import lzma
import pickle
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

PATH = Path(__file__).parents[1] / "stored" / "imputers_0.2.0.xz"
STORED = pickle.loads(lzma.decompress(PATH.read_bytes()))


@pytest.mark.parametrize("name", STORED)
def test_old_answers_also_when_stored_again(name):
    pickled, cells, old = STORED[name]
    imputer = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    asked = pd.DataFrame(cells).astype({"stars": "Int64", "flag": "boolean", "day": "M8[us]"})
    filled = imputer.transform(asked).astype(str).to_numpy()
    assert_allclose(filled[:, :4].astype(float), old["transform"][:, :4].astype(float), atol=1e-8)
    assert_array_equal(filled[:, 4:], old["transform"][:, 4:])
    assert_allclose(imputer.transform_std(asked), old["transform_std"], atol=1e-8)
    assert_allclose(imputer.score_samples(asked), old["score_samples"], atol=1e-6)
    assert_allclose(imputer.transform_proba(asked, "grade"), old["transform_proba"], atol=1e-8)
    assert imputer.sample(asked, random_state=0)[0].notna().all(axis=None)
