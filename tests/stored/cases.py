"""Small models of every kind that version 0.1.0 could store, and the questions put to them.

To remake the file, install that version and run this script.
"""

import datetime
import io
import lzma
import pickle
import warnings
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.gaussian_process import kernels as theirs
from sklearn.pipeline import make_pipeline

from skgprn import GaussianImputer, GPRegressor, GPRNRegressor, LogSumExpGPRegressor
from skgprn import kernels as k
from skgprn.warps import BoxCox, Tanh

PATH = Path(__file__).parent / "version_0.1.0.xz"
BRIEF = {"n_chains": 1, "n_warmup": 25, "n_draws": 12, "random_state": 0}
N_ASKED = 6  # the last rows of each table, which are left out of the fit


def tables():
    """Return each table as X and y. RandomState's stream is frozen, and a Generator's is not."""
    rng = np.random.RandomState(0)

    def plane(n):
        X = rng.uniform(size=(n, 2))
        nodes = np.column_stack([np.sin(5 * X[:, 0]), np.cos(4 * X.sum(axis=1))])
        nodes += rng.normal(0, 0.1, nodes.shape)
        return X, nodes @ [[1.0, 0.7, -0.3], [0.2, -0.6, 1.0]] + rng.normal(0, 0.08, (n, 3))

    (X, Y), (X_map, Y_map) = plane(30), plane(110)
    t = rng.permutation(np.linspace(0, 1, 60))
    wave, noise = np.sin(12 * t), rng.normal(0, 0.05, (60, 2))
    peak = np.exp(-(((t - 0.6) / 0.03) ** 2))
    pair = np.column_stack([wave, -3 * wave]) + noise
    gap = np.where((np.abs(t - 0.5) < 0.25)[:, None] * [0, 1], np.nan, pair)
    days = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=50)})
    weekly = np.sin(np.arange(50) * 2 * np.pi / 7)
    hours = pd.date_range("2023-03-24", periods=60, freq="2h", tz="Europe/Berlin")
    shops = pd.DataFrame({
        "date": days.date[:12].repeat(3).to_numpy(),
        "town": ["Ayr", "Bath", "Cork"] * 11 + ["Ayr", "Derby", "Cork"],
        "shop": pd.Categorical(rng.randint(1, 4, 36)),
        "size": pd.cut(rng.uniform(0, 2, 36), [0.0, 1.0, 2.0]),
        "open": pd.Categorical(rng.uniform(size=36) < 0.5),
        "price": rng.uniform(size=36),
    })  # fmt: skip
    sales = 3 * shops.shop.astype(int) + 2 * (shops.town == "Ayr") + np.sin(4 * shops.price)
    sales += 2 * shops["size"].cat.codes + 2 * shops.open.astype(int) + rng.normal(0, 0.1, 36)
    wide = np.exp(1.5 * rng.normal(size=(50, 5)))
    genes = pd.DataFrame({"dna": ["".join(rng.choice(list("ACGT"), 12)) for _ in range(24)]})
    people = days.assign(people=rng.uniform(1, 2, 50))
    rate = 20 * np.exp(0.2 * weekly) + 60 * (np.abs(np.arange(50) - 30) < 2)
    holes = np.where(rng.uniform(size=Y_map.shape) < 0.2, np.nan, Y_map)
    return {
        "plane": (X, Y[:, 0]),
        "outputs": (X, pd.DataFrame(Y, columns=["a", "b", "c"])),
        "positive": (X, np.exp(Y)),
        "constant": (X, np.where(X[:, :1] * [1, 0, 0] > 0.6, np.nan, Y * [1, 1, 0] + 2)),
        "flat": (X, np.full(30, 4.0)),
        "map": (X_map, Y_map[:, 0]),
        "maps": (X_map, Y_map),
        "wave": (t[:, None], pair[:, 0]),
        "pair": (t[:, None], pair),
        "gap": (t[:, None], gap),
        "turning": (t[:, None], np.column_stack([wave, wave * np.cos(4 * t)]) + noise),
        "peak": (t[:, None], t + 2 * peak + noise[:, 0]),
        "dip": (t[:, None], t - 2 * peak + noise[:, 0]),
        "counts": (t[:, None], rng.poisson(5 + 40 * peak)),
        "days": (days, weekly + np.arange(50) / 20 + noise[:50, 0]),
        "zoned": (pd.DataFrame({"time": hours}), np.sin(hours.hour * np.pi / 12) + noise[:, 0]),
        "shops": (shops, sales),
        "shop pairs": (shops, pd.DataFrame({"sales": sales, "costs": shops.price - sales})),
        "wide": (wide, np.log(wide[:, :2]).sum(axis=1) + noise[:50, 0]),
        "genes": (genes, genes.dna.str.count("AC") + noise[:24, 0]),
        "deaths": (people, rng.poisson(rate * people.people)),
        "holes": (holes, Y_map[:, 0]),
        "named holes": (pd.DataFrame(np.exp(holes), columns=list("abc")).assign(d=np.nan), None),
    }


def recipes():
    """Return each model with the name of its table, and any y_err."""
    gp, net, imputer = GPRegressor, GPRNRegressor, GaussianImputer

    def events(*arguments, **options):
        return LogSumExpGPRegressor(*arguments, **BRIEF | options)

    cycle = k.Matern() * k.Periodic(period=0.5) + k.Linear()
    daily = k.Matern() * k.Periodic(2.0, period=datetime.timedelta(days=1), fixed="period")
    nested = (k.RBF(k.LogNormal(0.3), columns=0) + k.Constant()) * k.RationalQuadratic(columns=1)
    held = theirs.ConstantKernel(2.0) * theirs.RBF(0.4) + theirs.WhiteKernel(0.02)
    given = [k.RBF(), k.Matern(0.05)]
    return {
        "gp": (gp(), "plane"),
        "gp y_err": (gp(), "plane", np.linspace(0.01, 0.3, 24)),
        "gp outputs": (gp(), "outputs"),
        "gp constant": (gp(), "constant"),
        "gp nested kernel": (gp(nested), "plane"),
        "gp held kernel": (gp(held, optimize=False), "plane"),
        "gp warps": (gp(warp=["log", "boxcox", "tanh"]), "positive", 0.02),
        "gp held warps": (gp(k.RBF(), warp=[BoxCox(0.5), Tanh(1), None]), "positive"),
        "gp markov": (gp(cycle, solver="markov"), "wave"),
        "gp neighbors": (gp(solver="neighbors"), "map"),
        "gp low_rank": (gp(k.RBF(), solver="low_rank"), "map"),
        "gp dates": (gp(), "days"),
        "gp zoned": (gp(), "zoned"),
        "gp zoned markov": (gp(daily, solver="markov"), "zoned"),
        "gp labels": (gp(), "shops"),
        "gp tails": (gp(), "wide"),
        "gp sequences": (gp(k.Spectrum(2)), "genes"),
        "gp mcmc": (gp(inference="mcmc", **BRIEF), "plane"),
        "gp mcmc warps": (
            gp(warp=["log", "boxcox", "tanh"], inference="mcmc", **BRIEF),
            "positive",
        ),
        "gprn": (net(), "outputs"),
        "gprn one output": (net(), "plane"),
        "gprn constant": (net(2), "constant", 0.05),
        "gprn warps": (net(2, warp=["log", "boxcox", "tanh"]), "positive"),
        "gprn gap": (net(), "gap"),
        "gprn weights": (net(1, weight_kernel=k.RBF()), "turning"),
        "gprn default weights": (net(), "turning"),
        "gprn labels": (net(), "shop pairs"),
        "gprn markov": (net(1, solver="markov"), "pair"),
        "gprn neighbors": (net(2, solver="neighbors"), "maps"),
        "gprn low_rank": (net(2, node_kernel=k.RBF(), solver="low_rank"), "maps"),
        "gprn mcmc": (net(2, inference="mcmc", **BRIEF), "outputs"),
        "gprn mcmc weights": (net(1, weight_kernel=k.RBF(), inference="mcmc", **BRIEF), "turning"),
        "events": (events(), "peak"),
        "events dips": (events(scale=-0.2), "dip", 0.02),
        "events constant": (events(), "flat"),
        "events one": (events(1), "plane"),
        "events three": (events(3), "peak"),
        "events low_rank": (events(kernels=given, solver="low_rank"), "peak"),
        "events poisson": (events(likelihood="poisson", exposure="people"), "deaths"),
        "events negative binomial": (events(likelihood="negative_binomial"), "counts"),
        "events markov": (events(likelihood="poisson", solver="markov"), "counts"),
        "imputer": (imputer(), "holes"),
        "imputer mixture": (imputer(2, marginals="empirical", random_state=0), "holes"),
        "imputer auto": (imputer("auto", random_state=0), "holes"),
        "imputer frame": (
            imputer(add_indicator=True, keep_empty_features=True, max_value=2.0),
            "named holes",
        ),
        "pipeline": (make_pipeline(imputer(), gp()), "holes"),
    }


def as_numbers(table):
    """Return an array as it is, and a frame of mixed columns with one flag for each label."""
    if isinstance(table, np.ndarray):
        return table
    return pd.get_dummies(table.select_dtypes(exclude=["datetime", "timedelta"])).to_numpy(float)


def answers(model, X, y):
    """Return what a fitted model says about these rows, by name."""
    if isinstance(model, GaussianImputer):
        calls = "transform", "transform_std", "score_samples"
        found = {name: getattr(model, name)(X) for name in calls}
        return {name: as_numbers(table) for name, table in found.items()}
    found = {"moments": model.predict(X, return_std=True), "mean": model.predict(X)}
    if not hasattr(model, "log_density"):
        return found
    found["noise-free moments"] = model.predict(X, return_std=True, noise=False)
    found["quantiles"] = model.predict_quantiles(X, [0.05, 0.5, 0.95])
    found["density"] = model.log_density(X, y)
    found["covariance"] = model.predict(X, return_cov=True)[1]
    if isinstance(model, GPRegressor):
        found["parts"] = model.predict_parts(X, return_std=True)
        found["left out"] = model.predict_loo(return_std=True)
        found["evidence"] = model.log_marginal_likelihood_
    elif isinstance(model, GPRNRegressor):
        found["nodes"] = model.predict_nodes(X, return_std=True)
        found["weights"] = model.predict_weights(X, return_std=True)
        found["signal"] = model.output_covariance(X, "signal")
        if np.ndim(y) == 2:
            found["given"] = model.predict(X, given=np.where(np.eye(*y.shape), y, np.nan))
    else:
        found["components"] = model.predict_components(X, return_std=True)
    return found


def split(table):
    """Return the training rows and the rows asked about, each as X and y."""
    return (
        [None if part is None else part[rows] for part in table]
        for rows in (slice(-N_ASKED), slice(-N_ASKED, None))
    )


def store():
    stored, data, fitted = {}, tables(), {}
    for name, (model, table, *y_err) in recipes().items():
        training, asked = split(data[table])
        fitted[name] = model.fit(*training, *y_err)
        pickled = pickle.dumps(model)
        for _, predictor in getattr(model, "_groups", ()):
            vars(predictor).pop("drift", None)  # the variance that was added in long gaps is gone
        found = {key: np.array(value) for key, value in answers(model, *asked).items()}
        stored[name] = pickled, table, found
    with_joblib, warped = io.BytesIO(), fitted["gp warps"]
    joblib.dump(warped, with_joblib)
    X, values = data["plane"][0][:4], np.array([0.5, 1.0, 3.0])
    kernel = fitted["gp nested kernel"].kernel_
    others = {
        "joblib": with_joblib.getvalue(),
        "kernel": (pickle.dumps(kernel), X, kernel(X)),
        "warps": (pickle.dumps(warped.warp_), values, [w.transform(values) for w in warped.warp_]),
        "unfitted": pickle.dumps([model for model, *_ in recipes().values()]),
    }
    PATH.write_bytes(lzma.compress(pickle.dumps((stored, others))))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    store()
