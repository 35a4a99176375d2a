"""The names by which pickles find classes: public ones now, and private ones in format 1.

`pickle.load` looks up the old names before we see any state. Each only has to hold attributes until
the estimator around it hands them to `format_1`. A name that is still in use does that as well as
any, whatever its class does today.
"""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any, Self

_NAMES = {
    "_impute._conditioning": "Mixture",
    "_impute._imputer": "GaussianImputer",
    "_impute._marginals": "NormalScores Scaling",
    "_impute._model": "Member Model",
    "_inference.model": "Observation",
    "_inference.network": "NetworkModel",
    "_inference.process": "ProcessModel",
    "_inference.weights": "SampledWeights VariationalWeights Weights",
    "_inputs.schema": "Schema",
    "_likelihoods.scaling": "Outputs Scale",
    "_parameters": "Parameters",
    "_predictive.base": "ConstantPredictor",
    "_predictive.drift": "Drift",
    "_predictive.log_sum_exp": "Component LogSumExpPredictor",
    "_predictive.network": "NetworkPredictor",
    "_predictive.process": "ProcessPredictor",
    "_regressors.log_sum_exp": "LogSumExpGPRegressor",
    "_regressors.network": "GPRNRegressor",
    "_regressors.process": "GPRegressor",
    "_solvers.dense": "DenseMeans DenseSolver",
    "_solvers.inducing": "InducingBasis",
    "_solvers.low_rank": "LowRankSolver _FeatureMeans",
    "_solvers.markov": "MarkovSolver",
    "_solvers.neighbors": "NeighborSolver",
    "_solvers.state_space": "StateSpace _Process",
    "kernels._base": "Product Sum",
    "kernels._binding": "LogNormal",
    "kernels._bound": "BoundKernel Slot",
    "kernels._factors": "CategoryFactor LinearFactor MaternFactor PeriodicFactor RationalFactor",
    "kernels._library": "Categorical Constant Linear Matern OrnsteinUhlenbeck Periodic RBF "
    "RationalQuadratic Spectrum White",
    "kernels._tails": "Tails",
    "kernels._terms": "Term",
}

_TUPLES = "Observation", "Slot", "Tails"


class Retired:
    """Stands in for a class that is gone."""


class RetiredTuple(tuple):
    """Stands in for a named tuple that is gone."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


def publish(*packages: str) -> None:
    """Give these packages' classes their public paths, and make each old name resolve."""
    public = {}
    for package in packages:
        for name in sys.modules[package].__all__:
            public[name] = getattr(sys.modules[package], name)
            public[name].__module__ = package
    for path, names in _NAMES.items():
        module = _module(f"skgprn.{path}")
        for name in names.split():
            vars(module).setdefault(
                name, public.get(name, RetiredTuple if name in _TUPLES else Retired)
            )


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        parent = _module(name.rpartition(".")[0])
        if hasattr(parent, "__path__") and importlib.util.find_spec(name):
            return importlib.import_module(name)
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]
