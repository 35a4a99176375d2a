"""A fitted estimator pickles as a plain, versioned record."""

import copy
import functools
import io
import lzma
import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import skops.io
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import config_context

import skgprn
from skgprn import GaussianImputer, GPRegressor, GPRNRegressor, LatentGPRegressor
from skgprn import LogSumExpGPRegressor as Events
from skgprn import kernels as k
from skgprn.likelihoods import Gaussian
from skgprn.links import Product
from tests.models import short_chains, sine
from tests.stored.cases import BRIEF, PATH, answers, recipes, split, tables

pytestmark = [short_chains, pytest.mark.filterwarnings("ignore:The optimiser did not")]
TABLES = tables()
TABLES["dated labels"] = (
    pd.DataFrame({"x": pd.Categorical(TABLES["zoned"][0].time[np.arange(60) % 4]), "t": range(60)}),
    TABLES["zoned"][1],
)
SHOPS, SALES = TABLES["shops"]
TABLES["shop counts"] = SHOPS[["date", "town"]], SALES.round()
TABLES["mixed holes"] = (
    SHOPS.assign(sales=SALES).mask(np.arange(252).reshape(36, 7) % 11 == 0),
    None,
)
SHOCKS = np.random.RandomState(0).normal(size=(150, 2)) @ [[1, 0.6], [0, 0.8]]
TABLES["returns"] = np.arange(150.0)[:, None], SHOCKS * np.exp(1.5 * np.sin(np.c_[:150] / 8))
DAYS = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=150)})
TABLES["step"] = DAYS, SHOCKS[:, 0] + 20 * (np.arange(150) > 100)
TABLES["flag"] = TABLES["returns"][0], 1.0 * (SHOCKS[:, 0] > np.sin(np.arange(150) / 9))
TABLES["uneven panel"] = (
    DAYS.assign(shop=["a", "b"] * 75),
    np.round(SHOCKS[:, 0] * np.tile([1, 9], 75)),
)


def envelope(a, b):
    return a * np.exp(b)


def triangle(A, B, width):
    return np.maximum(1 - np.abs(A - B.T) / width, 0)


OLD = """gp, gp constant, gp warps, gp markov, gp neighbors, gp low_rank, gp zoned, gp labels,
gp tails, gp sequences, gp mcmc, gprn warps, gprn constant, gprn gap, gprn weights, gprn low_rank,
gprn mcmc weights, imputer auto, imputer frame"""
PAIR, WEEK = [k.RBF(0.2), k.RBF(1.0)], pd.Timedelta(days=7)
RECIPES = {name: recipes()[name] for name in map(str.strip, OLD.split(","))} | {
    "dated labels": (GPRegressor(), "dated labels"),
    "durations": (GPRegressor(k.RBF(k.LogNormal(WEEK)) * k.Periodic(period=[WEEK])), "days"),
    "pandas.NA": (GaussianImputer(missing_values=pd.NA), "holes"),
    "errors": (GPRegressor(), "peak"),
    "shift": (GPRegressor(), "step"),
    "special days": (GPRegressor(k.Calendar(["-1", "Sat"]) + k.Matern()), "step"),
    "flag": (GPRegressor(), "flag"),
    "series noise": (GPRegressor(), "uneven panel"),
    "rotated": (GPRegressor(k.Matern(rotate=True)), "plane"),
    "sphere": (GPRegressor(k.Matern(metric="haversine")), "plane"),
    "student_t": (GPRegressor(k.RBF(), likelihood="student_t"), "peak"),
    "counts": (GPRegressor(likelihood="negative_binomial", exposure="people"), "deaths"),
    "events": (Events(), "dip"),
    "counted events": (Events(likelihood="poisson"), "counts"),
    "sampled events": (Events(inference="mcmc", **BRIEF), "dip"),
    "panel": (GPRegressor(likelihood="poisson"), "shop counts"),
    "robust network": (GPRNRegressor(1, likelihood="student_t"), "pair"),
    "returns": (GPRNRegressor(), "returns"),
    "mixed imputer": (GaussianImputer(), "mixed holes"),
    "product": (LatentGPRegressor(Product(), kernels=PAIR, max_iter=5), "wave"),
    "own link": (LatentGPRegressor(envelope, kernels=PAIR, max_iter=5), "wave"),
    "own kernel": (GPRegressor(k.Custom(triangle, width=0.5)), "wave"),
}


@functools.cache
def fitted(name):
    model, table, *y_err = RECIPES[name]
    training, asked = split(TABLES[table])
    return model.fit(*training, *y_err), asked


def assert_same_answers(loaded, model, asked):
    expected = answers(model, *asked)
    for question, found in answers(loaded, *asked).items():
        assert_allclose(found, expected[question], 1e-7, 1e-8, err_msg=question)


def is_public(path):
    return not any(part.startswith("_") for part in path.split("."))


@pytest.mark.parametrize("name", RECIPES)
def test_a_pickle_names_nothing_private_and_gives_the_same_answers(name):
    (model, asked), names = fitted(name), set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    loaded = Reader(io.BytesIO(pickle.dumps(model))).load()
    assert all(is_public(path) for path in names if path.startswith("skgprn")), names
    assert all(map(is_public, model.__getstate__()["attributes"]))
    assert repr(loaded.get_params(False)) == repr(model.get_params(False))
    assert_same_answers(loaded, model, asked)


@pytest.mark.parametrize("name", [name for name in RECIPES if not name.startswith("own")])
def test_skops_needs_to_trust_only_public_names(name):
    model, asked = fitted(name)
    stored = skops.io.dumps(model)
    names = skops.io.get_untrusted_types(data=stored)
    assert all(map(is_public, names)), names
    assert_same_answers(skops.io.loads(stored, trusted=names), model, asked)


def test_format_2_gives_its_old_answers():
    path = PATH.with_name("format_2.xz")
    for name, (model, expected) in pickle.loads(lzma.decompress(path.read_bytes())).items():
        _, asked = split(TABLES[RECIPES[name][1]])
        for question, found in answers(pickle.loads(model), *asked).items():
            assert_allclose(found, expected[question], 1e-5, 1e-6, err_msg=f"{name}: {question}")


def test_added_rows_are_kept():
    (X, y), model = sine(30), GPRegressor(k.Matern())
    stored = skops.io.dumps(model.fit(X[:20], y[:20]).partial_fit(X[20:25], y[20:25]))
    loaded = skops.io.loads(stored, trusted=skops.io.get_untrusted_types(data=stored))
    assert_same_answers(*(own.partial_fit(X[25:], y[25:]) for own in (loaded, model)), (X, y))


def test_censored_rows_stay_censored():
    X, y = sine(30)
    model = GPRegressor(k.RBF()).fit(X, y.clip(0), censored=-1 * (y < 0))
    loaded = copy.deepcopy(model)
    assert_same_answers(loaded, model, (X, y))
    assert_allclose(loaded.log_marginal_likelihood(), model.log_marginal_likelihood())


def test_the_means_of_a_loaded_model_need_no_factoring(monkeypatch):
    for name in "gp", "gp held kernel", "gp low_rank":
        model, table = recipes()[name]
        training, (X, _) = split(TABLES[table])
        expected = model.fit(*training).predict(X)
        with monkeypatch.context() as patch:
            patch.delattr(skgprn._solvers.contract.FactoringSolver, "posterior")
            assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), expected)


def test_settings_of_scikit_learn_and_a_stream_of_draws_go_on():
    gappy = pd.DataFrame(TABLES["holes"][0])
    imputer = GaussianImputer(sample_posterior=True).set_output(transform="pandas").fit(gappy)
    assert copy.deepcopy(imputer).transform(gappy).equals(imputer.transform(gappy))
    with config_context(enable_metadata_routing=True):
        model = pickle.loads(pickle.dumps(GPRegressor().set_fit_request(y_err="errors")))
        assert model.get_metadata_routing().fit.requests["y_err"] == "errors"


@pytest.mark.parametrize("name", ["gp", "imputer frame"])
def test_a_newer_format_is_refused(name):
    model = fitted(name)[0]
    with pytest.raises(ValueError, match="newer release.*Upgrade"):
        type(model)().__setstate__(model.__getstate__() | {"format": 4})


def places(record):
    """Yield each container in a record with each of its keys."""
    for key in range(len(record)) if isinstance(record, list) else record:
        yield record, key
        if isinstance(record[key], dict | list):
            yield from places(record[key])


@settings(max_examples=40)
@given(st.sampled_from(["gp warps", "gprn weights", "events", "imputer auto"]), st.randoms())
def test_a_damaged_record_is_refused(name, random):
    model = fitted(name)[0]
    record = copy.deepcopy(model.__getstate__())
    owner, key = random.choice([*((record, key) for key in record), *places(record["fit"])])
    if isinstance(owner[key], np.ndarray) and owner[key].size:
        owner[key] = random.choice([owner[key][1:], np.full(owner[key].shape, 0.123)])
    else:
        del owner[key]
    with pytest.raises(ValueError, match="damaged"):
        type(model)().__setstate__(record)


def test_code_that_cannot_be_imported_is_refused_but_reaches_workers():
    class Local(Gaussian):
        pass

    X, y = sine(20)
    models = {
        "link": LatentGPRegressor(lambda a: a, kernels=[k.RBF()], max_iter=3),
        "kernel__k1__function": GPRegressor(k.Custom(lambda A, B: A @ B.T) + k.White()),
        "likelihood": GPRegressor(k.RBF(), likelihood=Local()),
    }
    for name, model in models.items():
        expected = model.fit(X, y).predict(X)
        for dumps in pickle.dumps, skops.io.dumps:
            with pytest.raises(pickle.PicklingError, match=f"its {name} is code.*top level"):
                dumps(model)
        for carried in pickle.loads(cloudpickle.dumps(model)), copy.deepcopy(model):
            assert_allclose(carried.predict(X), expected)
