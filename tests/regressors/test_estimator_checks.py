from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from skgprn import GPRegressor, GPRNRegressor, LatentGPRegressor, LogSumExpGPRegressor
from tests.models import short_chains

pytestmark = short_chains
BRIEF = {"n_chains": 1, "n_warmup": 4, "n_draws": 4}
ESTIMATORS = [
    GPRegressor(),
    GPRNRegressor(),
    GPRNRegressor(inference="mcmc", tol=5.0, **BRIEF),
    LogSumExpGPRegressor(),
    LatentGPRegressor(),
]


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_column_names():
    check_dataframe_column_names_consistency("GPRegressor", GPRegressor())
