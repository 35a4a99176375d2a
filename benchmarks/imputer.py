"""GaussianImputer against scikit-learn's imputers: accuracy, speed, memory and size."""

import pickle
import warnings

import numpy as np
from scipy.special import expit
from scipy.stats import gmean, rankdata
from sklearn import datasets
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

from benchmarks.harness import main, report, rmse, timed, traced_bytes
from skgprn import GaussianImputer

MISSING_SHARE = 0.2
TABLE_FILES = "ames bfi boston college concrete diamonds flights genes spam7".split()
IMPUTERS = {
    "default": GaussianImputer(),
    "auto": GaussianImputer("auto", random_state=0),
    "IterativeImputer": IterativeImputer(),
    "forest": IterativeImputer(ExtraTreesRegressor(50, random_state=0), max_iter=4),
}

# IterativeImputer uses up its rounds on nearly every table.
warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")


def _real_tables(bench):
    for name in TABLE_FILES:
        yield name, bench.read(f"tables/{name}").to_numpy(float)
    for name in ["iris", "wine", "diabetes", "breast_cancer", "digits"]:
        yield name, getattr(datasets, f"load_{name}")().data[:900]


def _hide_anywhere(table, rng):
    return np.where(rng.random(table.shape) < MISSING_SHARE, np.nan, table)


def _hide_by_other_columns(table, rng):
    """Keep a third of the columns whole, and hide more of each other where one of them is high."""
    n_rows, n_columns = table.shape
    whole = rng.permutation(n_columns)[: n_columns // 3]
    ranks = rankdata(table[:, rng.choice(whole, n_columns)], axis=0) / n_rows
    odds = expit(6 * (ranks - 0.75))
    odds[:, whole] = 0
    return np.where(rng.random(table.shape) < odds * MISSING_SHARE / odds.mean(), np.nan, table)


def _factor_table(n_rows, n_columns):
    rng = np.random.default_rng(0)
    n_factors = n_columns // 5
    loadings = rng.normal(size=(n_factors, n_columns)) / np.sqrt(n_factors)
    signal = rng.normal(size=(n_rows, n_factors)) @ loadings
    return _hide_anywhere(signal + rng.normal(scale=0.5, size=signal.shape), rng)


def _fill_figures(imputer, table, gappy):
    filled, seconds = timed(lambda: imputer.fit_transform(gappy), repeat_for=1e-9)
    std = table.std(axis=0)
    scored = np.isnan(gappy) & (std > 0)
    std[std == 0] = 1
    return rmse((filled / std)[scored], (table / std)[scored]), seconds


def _accuracy(bench, hide, ours, peer, targets):
    """Print each table's RMSE, and the geometric mean of the ratios to each peer's."""
    ours = ours if bench.ours else []
    peers = list(dict.fromkeys(["IterativeImputer", peer])) if bench.peers else []
    figures, names = {name: [] for name in ours + peers}, []
    for seed, (table_name, table) in enumerate(_real_tables(bench)):
        gappy = hide(table, np.random.default_rng(seed))
        names.append(table_name)
        for name, rows in figures.items():
            rows.append(_fill_figures(IMPUTERS[name], table, gappy))
    errors = {name: np.array(rows)[:, 0] for name, rows in figures.items()}
    sides = {
        name: dict(zip(names, errors[name], strict=True))
        | {"geometric mean": gmean(errors[name]), "CPU seconds": np.array(rows)[:, 1].sum()}
        for name, rows in figures.items()
    }
    for name in ours or ["peers"]:
        side = sides.get(name, {})
        for rival in peers if ours else []:
            side[f"over {rival}"] = gmean(errors[name] / errors[rival])
            side[f"wins, {rival}"] = (errors[name] < errors[rival]).sum()
        title = f"RMSE of the fills in standard deviations, {name}"
        report(title, side, {rival: sides[rival] for rival in peers}, targets)


def accuracy(bench):
    targets = {"over IterativeImputer": "<= 0.95"}
    _accuracy(bench, _hide_anywhere, ["default"], "IterativeImputer", targets)


def mixtures(bench):
    targets = {
        "over IterativeImputer": "<= 0.86",
        "wins, forest": ">= 11",
        "CPU seconds": "5x the forest",
    }
    _accuracy(bench, _hide_anywhere, ["auto"], "forest", targets)


def missing_at_random(bench):
    _accuracy(bench, _hide_by_other_columns, ["default", "auto"], "IterativeImputer", {})


def _seconds(imputer, X, factor=1):
    return {"CPU seconds": factor * timed(lambda: imputer.fit_transform(X))[1]}


def speed(bench):
    for shape, n_rounds in [
        ((1000, 20), 10),
        ((10_000, 50), 1),
        ((100_000, 50), 1),
        ((5000, 300), 1),
    ]:
        X, peer = _factor_table(*shape), IterativeImputer(max_iter=n_rounds)
        bench.compare(
            f"fit_transform, {shape}; {n_rounds} of the peer's 10 rounds timed",
            lambda X=X: _seconds(GaussianImputer(), X),
            {"IterativeImputer": lambda X=X, peer=peer: _seconds(peer, X, 10 / peer.max_iter)},
            {"CPU seconds": "50x"},
        )


def one_row(bench):
    X = _factor_table(1000, 50)

    def figures(imputer):
        imputer.fit(X)
        seconds = timed(lambda: [imputer.transform(row) for row in X[:20, None]])[1]
        return {
            "CPU ms per row": 1000 * seconds / 20,
            "pickle, kB": len(pickle.dumps(imputer)) / 1e3,
        }

    bench.compare(
        "transform of one row of 50 columns",
        lambda: figures(GaussianImputer()),
        {"IterativeImputer": lambda: figures(IterativeImputer())},
        {"CPU ms per row": "50x", "pickle, kB": "<= 100"},
    )


def scale(bench):
    def figures(X):
        imputer = GaussianImputer()
        return {
            "CPU µs per row": _seconds(imputer, X, 1e6 / len(X))["CPU seconds"],
            "extra memory / input": traced_bytes(lambda: imputer.fit_transform(X)) / X.nbytes,
            "pickle, kB": len(pickle.dumps(imputer)) / 1e3,
        }

    X = _factor_table(1_000_000, 50)
    for n_rows in [100_000, 1_000_000]:
        bench.compare(
            f"fit_transform, {n_rows:,} x 50",
            lambda n_rows=n_rows: figures(X[:n_rows]),
            targets={"extra memory / input": "<= 1.5", "pickle, kB": "<= 100"},
        )


if __name__ == "__main__":
    main(__doc__, accuracy, mixtures, missing_at_random, speed, one_row, scale)
