"""scikit-learn estimators for what an ordinary Gaussian process cannot model."""

from skgprn._impute import GaussianImputer
from skgprn._impute.pooling import pool
from skgprn._regressors.latent import LatentGPRegressor
from skgprn._regressors.log_sum_exp import LogSumExpGPRegressor
from skgprn._regressors.network import GPRNRegressor
from skgprn._regressors.process import GPRegressor
from skgprn._store.names import publish as _publish

__version__ = "0.3.0"
__all__ = [
    "GPRNRegressor",
    "GPRegressor",
    "GaussianImputer",
    "LatentGPRegressor",
    "LogSumExpGPRegressor",
    "pool",
]

_publish(__name__, f"{__name__}.kernels")
