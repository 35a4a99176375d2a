"""The imputer as a scikit-learn transformer: containers, parameters, errors and workers."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from dask.distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.utils import estimator_checks

from skgprn import GaussianImputer


@estimator_checks.parametrize_with_checks(
    [GaussianImputer(), GaussianImputer(marginals="empirical", add_indicator=True)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (does not have valid|has) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_dataframe_column_names_consistency,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
        estimator_checks.check_global_output_transform_pandas,
        estimator_checks.check_global_set_output_transform_polars,
    ],
)
def test_names_and_output_containers(check):
    check("GaussianImputer", GaussianImputer())


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("keep", [False, True])
def test_empty_column_keeps_everything_aligned(gappy, keep):
    later = pd.DataFrame(gappy, columns=list("abcde"))
    train = later.assign(b=np.nan, d=later["d"].fillna(0))
    shared = {"add_indicator": True, "keep_empty_features": keep}
    lowest = np.array([10, 20, 30, 40, 50])
    imputer = GaussianImputer(min_value=lowest, **shared).set_output(transform="pandas").fit(train)
    peer = SimpleImputer(**shared).set_output(transform="pandas").fit(train)

    result, expected = imputer.transform(later), peer.transform(later)
    kept = list("abcde" if keep else "acde")
    expected[kept] = later.fillna(dict(zip("abcde", lowest, strict=True)))[kept]
    pd.testing.assert_frame_equal(result, expected)
    assert_array_equal(imputer.transform_std(later)[:, len(kept) :], 0)
    assert imputer.sample(later, 2).shape == (2, *result.shape)
    restored = later.assign(b=later["b"] if keep else np.nan, d=result["d"])
    assert_array_equal(imputer.inverse_transform(result), restored)


def test_dropping_a_column_is_announced(gappy):
    gappy[:, 1] = np.nan
    with pytest.warns(UserWarning, match="x1.*keep_empty_features"):
        assert GaussianImputer().fit_transform(gappy).shape[1] == 4


COLUMNS = {
    "count": [1, None, 3, 4, 7, 2],
    "flag": [True, False, None, True, True, False],
    "size": [0.1, 0.7, 0.2, None, 0.9, 0.3],
}
PLAIN = np.array(list(COLUMNS.values()), dtype=float).T


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pd.DataFrame(COLUMNS).convert_dtypes().astype(object),
        pd.DataFrame(COLUMNS).convert_dtypes().to_numpy(),
        pd.DataFrame(PLAIN).convert_dtypes(),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).cast({"flag": pl.Int8}),
        list(zip(*COLUMNS.values(), strict=True)),
        np.ma.array(np.nan_to_num(PLAIN), mask=np.isnan(PLAIN)),
    ],
)
@pytest.mark.parametrize("marker", [np.nan, None, pd.NA])
def test_every_kind_of_null_is_a_gap(table, marker):
    fills = GaussianImputer(missing_values=marker).fit_transform(table)
    gaps = np.isnan(PLAIN)
    assert_array_equal(fills[~gaps], PLAIN[~gaps])
    # A frame's count and flag get whole values.
    assert_allclose(fills[:, :2].round(), GaussianImputer().fit_transform(PLAIN)[:, :2].round())
    assert_allclose(fills[:, 2], GaussianImputer().fit_transform(PLAIN)[:, 2])


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_float32_is_kept(gappy, container):
    single, seen = gappy.astype(np.float32), ~np.isnan(gappy)
    fills = GaussianImputer().fit_transform(container(single))
    assert fills[seen].tobytes() == single[seen].tobytes()
    assert_allclose(fills, GaussianImputer().fit_transform(gappy), atol=1e-5)


def test_a_number_can_mark_the_gaps():
    marked = np.nan_to_num(PLAIN, nan=-1)
    imputer = GaussianImputer(missing_values=-1, add_indicator=True)
    fills = imputer.fit_transform(marked)
    assert_array_equal(fills, GaussianImputer(add_indicator=True).fit_transform(PLAIN))
    assert_array_equal(imputer.inverse_transform(fills), marked)
    with pytest.raises(ValueError, match="Column 0 contains NaN"):
        imputer.transform(PLAIN)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("copy", [False, True])
def test_input_is_written_only_on_request(gappy, order, writable, copy):
    table = gappy.copy(order)
    table.flags.writeable = writable
    fills = GaussianImputer(copy=copy).fit_transform(table)
    assert_allclose(fills, GaussianImputer().fit_transform(gappy))
    assert_array_equal(table, fills if writable and not copy else gappy)


@pytest.mark.parametrize("marker", [np.nan, -1])
@pytest.mark.parametrize("labels", ["from_dtype", [0]])
def test_copy_false_fills_in_place_whatever_the_marker(gappy, marker, labels):
    gappy[:, 0] = 5 + np.sign(gappy[:, 0])
    table = np.nan_to_num(gappy, nan=marker)
    imputer = GaussianImputer(missing_values=marker, categorical_features=labels, copy=False)
    assert imputer.fit_transform(table) is table
    assert_array_equal(table, GaussianImputer(categorical_features=labels).fit_transform(gappy))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"a": [1, 2], "b": [1, np.inf]}), "'b' contains infinity"),
        (pd.DataFrame({"rate": ["1.5", "2", "#DIV/0!"]}), "'rate'.*#DIV/0!"),
        (pd.DataFrame({"zip": ["01", "02"]}), "'zip' of X holds numbers.*categorical"),
        (pd.DataFrame({"rate": np.arange(0.5, 40).astype(str)}), "'rate' of X holds numbers"),
        (pl.DataFrame({"tags": [[1], [2]]}), "'tags' of X holds List"),
        (sparse.eye_array(3), "sparse.*toarray"),
        (np.zeros((2, 50_000)), "50000 columns.*limit is 5000"),
        (pd.DataFrame({"a": []}), "needs a row"),
        (pd.DataFrame(index=[0, 1]), "needs a row and a column"),
    ],
)
def test_bad_table_is_named_and_leaves_the_last_fit_whole(gappy, table, message):
    imputer = GaussianImputer().fit(gappy)
    before = imputer.transform(gappy)
    with pytest.raises(ValueError, match=message):
        imputer.fit(table)
    assert_array_equal(imputer.transform(gappy), before)


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_components": 0},
        {"n_components": 201},
        {"marginals": "normal"},
        {"shrinkage": -1},
        {"missing_values": "?"},
        {"categorical_features": "all"},
        {"categorical_features": ["town"]},
        {"categorical_features": [True, False]},
        {"min_value": [0, 1]},
        {"min_value": 1, "max_value": 1},
        {"max_value": "auto"},
        {"copy": "no"},
        {"max_iter": 0},
        {"tol": np.nan},
        {"n_jobs": 0},
    ],
)
def test_bad_parameter_is_named(gappy, parameters):
    imputer = GaussianImputer(**parameters)
    with pytest.raises(ValueError, match=next(iter(parameters))):
        imputer.fit(gappy)
    with pytest.raises(NotFittedError):
        imputer.transform(gappy)


def test_search_needs_no_target(gappy):
    gappy[::2] += 8
    search = GridSearchCV(GaussianImputer(random_state=0), {"n_components": [1, 2]}, cv=2)
    assert search.fit(gappy).best_params_ == {"n_components": 2}


def test_pickle_and_memory_stay_small(make_table):
    gappy = make_table(60_000, 50)[1]
    imputer = GaussianImputer().fit(gappy[:100])  # compiles outside the trace
    tracemalloc.start()
    fills = imputer.fit_transform(gappy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    saved = pickle.dumps(imputer)
    assert peak < 1.5 * gappy.nbytes and len(saved) < 100_000
    assert_array_equal(pickle.loads(saved).transform(gappy), fills)


def _results(table, n_jobs):
    imputer = GaussianImputer(n_jobs=n_jobs).fit(table)
    average = GaussianImputer("auto", n_jobs=n_jobs, random_state=0).fit_transform(table[:60, :4])
    return imputer.transform(table), imputer.score(table), imputer.sample(table, 1, 0), average


@pytest.fixture(scope="module")
def several_chunks(make_table):
    table = make_table(6_000, 25)[1]
    return table, _results(table, None)


def test_threads_change_nothing(several_chunks):
    table, serial = several_chunks
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(_results, [table, table], [1, 2]):
            # One fit's limit on BLAS threads also binds the other, and changes its rounding.
            for ours, expected in zip(results, serial, strict=True):
                np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-9)


def test_dask_changes_nothing(several_chunks):
    table, serial = several_chunks
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster), get_task_stream() as stream:
        with joblib.parallel_config(backend="dask"):
            np.testing.assert_equal(_results(table, 2), serial)
    assert any("_on_one_thread" in str(task["key"]) for task in stream.data)
