"""The calls that all regressors share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from narwhals.stable.v2.dependencies import is_pyarrow_table
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from skgprn._inputs import (
    Schema,
    check_pairing,
    read_censoring,
    read_errors,
    read_like,
    read_targets,
)
from skgprn._inputs.columns import is_frame
from skgprn._inputs.data import Data
from skgprn._inputs.settings import AUTO, FLAG, JOBS, Rule, check_settings, integer, one_of
from skgprn._measured import measured_r2
from skgprn._model.outputs import check_domain
from skgprn._predictive.base import Detail
from skgprn._predictive.mixtures import Mixture
from skgprn._predictive.slopes import mean_slopes, slope_deviations
from skgprn._regressors.streaming import Streaming
from skgprn._regressors.summary import summarise
from skgprn._runtime import Array, Seed, as_generator
from skgprn._search.stream import Groups
from skgprn._solvers.contract import check_joint_size
from skgprn._solvers.selection import SOLVERS
from skgprn._store import regressors as recorder
from skgprn._store.record import Stored
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Kernel


def read_levels(quantiles: ArrayLike) -> Array:
    levels = np.atleast_1d(np.asarray(quantiles, float))
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must list levels strictly between 0 and 1; got {levels}.")
    return levels


class Regressor(Stored, Streaming, RegressorMixin, BaseEstimator):
    """A fitted regressor is a list of predictors, each for some of the outputs."""

    # So that they pass through a Pipeline or a search when metadata routing is on.
    __metadata_request__fit = {"y_err": True, "censored": True}
    __metadata_request__predict = dict.fromkeys(
        ("return_std", "return_cov", "noise", "given"), True
    )

    _warps: list[Any]
    _flat: bool  # y was 1-D
    _joint_outputs = False
    _recorder = recorder
    _rules: ClassVar[dict[str, Rule]] = {
        "solver": one_of(*SOLVERS),
        "n_chains": integer(1),
        "n_warmup": integer(0),
        "n_draws": AUTO | integer(4),
        "n_jobs": JOBS,
        "warm_start": FLAG,
    }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _given_kernels(self) -> list[Kernel]:
        """Return the user's kernels, which may ask for text to be read as sequences."""
        raise NotImplementedError

    def _fit(self, data: Data, previous: Groups | None) -> str | None:
        """Set `_groups` and the fitted attributes; return what did not converge, if anything.

        `previous` has the predictors to start from, under `warm_start`.
        """
        raise NotImplementedError

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        y_err: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs in any units: numbers, booleans, dates, categories or text labels.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Outputs, with NaN where one was not measured.
        y_err : float or array-like of the shape of y, default=None
            Each value's known standard error. Learned noise comes on top.
        censored : array-like of the shape of y, default=None
            -1 where the true value lies at or below y, as under a detection limit; 1 where it lies
            at or above y; and 0 where it was measured.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_settings(self, self._rules)
        check_pairing(X, y=y, y_err=y_err, censored=censored)
        fresh = self._unfitted()
        schema = Schema(X, [part for k in self._given_kernels() for part in k._sequences()])
        validate_data(
            fresh, X if is_frame(X) else np.empty((0, len(schema.names))), skip_check_array=True
        )
        inputs = schema.encode(X)
        values, names, fresh._flat = read_targets(y, len(inputs))
        for position in np.flatnonzero(np.isnan(values).all(axis=0)):
            raise ValueError(f"Output {names[position]!r} of y is NaN in every row. Drop it.")
        fresh._output_names = names
        if all(isinstance(name, str) for name in names):
            fresh.output_names_ = np.array(names, dtype=object)
        fresh.n_outputs_ = len(names)
        errors, sides = read_errors(y_err, values, names), read_censoring(censored, values, names)
        if sides is not None:
            for position in np.flatnonzero(
                abs(sides.sum(axis=0)) == (~np.isnan(values)).sum(axis=0)
            ):
                raise ValueError(
                    f"Every value of output {names[position]!r} is censored on one side, so "
                    "nothing fixes its level. Drop it."
                )
        data = Data(schema, inputs, values, errors, names, censored=sides)
        self._learn(fresh, *self._warmed(X, data))
        return self

    def summary(self) -> str:
        """Describe the fit: what was chosen, how it converged, and how well it is calibrated.

        Returns
        -------
        str
            The likelihood, warp and solver; each term with its share of the variance and its
            scales; the columns that predictions ignore; and the share of the training values that
            lie within their 90% intervals when each is left out. Rows are counted from 0.
        """
        self._check_fitted()
        with single_threaded_blas():
            return summarise(self)

    def _check_fitted(self) -> None:
        if not hasattr(self, "_schema"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _encode(self, X: Any) -> Array:
        self._check_fitted()
        expected = getattr(self, "feature_names_in_", None)
        if is_frame(X):
            names = list(X.column_names if is_pyarrow_table(X) else X.columns)
            if names != self._schema.names:
                if expected is not None and sorted(map(str, names)) == sorted(expected):
                    raise ValueError(
                        "The feature names should match those that were passed during fit.\n"
                        "Feature names must be in the same order as they were in fit.\n"
                        f"Got {names}; select X[{list(expected)}]."
                    )
                validate_data(self, X, reset=False, skip_check_array=True)
        elif expected is not None:
            validate_data(self, np.empty((0, len(expected))), reset=False, skip_check_array=True)
        return self._schema.encode(X, type(self).__name__)

    def _like_y(self, y: Any, n_rows: int | None, role: str) -> Array:
        return read_like(y, self._output_names, n_rows, role)

    def _read_given(self, X: Any, given: Any, n_rows: int) -> Array | None:
        if given is None:
            return None
        if not self._joint_outputs:
            raise ValueError(
                f"{type(self).__name__} has no correlations between outputs to condition on. "
                "Leave out `given`, or use GPRNRegressor."
            )
        check_pairing(X, given=given)
        values = self._like_y(given, n_rows, "given")
        check_domain(self._warps, values, self._output_names, "given")
        return values

    def _summarise(
        self,
        X: Array,
        summary: Callable[[Mixture], Any],
        count: int,
        noise: bool,
        given: Array | None,
        detail: Detail,
    ) -> Array:
        """Return `count` summaries (count, n, p) of each cell's distribution."""
        out, groups = np.empty((count, len(X), self.n_outputs_)), self._groups_for(len(X), given)
        with single_threaded_blas():
            for outputs, predictor in groups:
                start, own = 0, None if given is None else given[:, outputs]
                for mixture in predictor.mixtures(X, noise, own, detail):
                    rows = slice(start, start := start + mixture.n_rows)
                    out[:, rows, outputs if groups[1:] else slice(None)] = summary(mixture)
        return out

    def _shaped(self, values: Array, axis: int = 1) -> Array:
        return values.squeeze(axis) if self._flat else values

    def predict(
        self,
        X: ArrayLike,
        return_std: bool = False,
        return_cov: bool = False,
        *,
        noise: bool = True,
        given: ArrayLike | None = None,
    ) -> Any:
        """Predict the mean, in the units of y also under a warp.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        return_std : bool, default=False
            Also return the standard deviations.
        return_cov : bool, default=False
            Also return each output's covariance between the rows.
        noise : bool, default=True
            Describe a new observation. False describes the noise-free function.
        given : array-like of the shape of y, default=None
            For `GPRNRegressor`: outputs already measured at these rows, NaN elsewhere. The others
            are conditioned on them. Cells that were training data are not counted twice.

        Returns
        -------
        mean : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictive mean.
        std : ndarray of the same shape
            Only with `return_std`.
        cov : ndarray of shape (n_samples, n_samples) or (n_samples, n_samples, n_outputs)
            Only with `return_cov`.
        """
        inputs = self._encode(X)
        known = self._read_given(X, given, len(inputs))
        if return_cov and (return_std or known is not None):
            raise ValueError("return_cov cannot be combined with return_std or given.")
        if return_cov:
            return self._predict_jointly(inputs, noise)
        if return_std:
            out = self._summarise(inputs, lambda m: m.moments(), 2, noise, known, Detail.MOMENTS)
        else:
            out = self._summarise(inputs, lambda m: m.expectation(), 1, noise, known, Detail.MEAN)
        if known is not None and noise:
            out = np.where(np.isnan(known), out, [known, 0 * known][: len(out)])
        return tuple(self._shaped(out, 2)) if return_std else self._shaped(out[0])

    def _predict_jointly(self, X: Array, noise: bool) -> tuple[Array, Array]:
        check_joint_size(len(X), max(predictor.n_latents for _, predictor in self._groups))
        with single_threaded_blas():
            parts = [predictor.covariance(X, noise) for _, predictor in self._groups]
        mean, covariance = parts[0]
        if parts[1:]:
            order = np.argsort(np.concatenate([outputs for outputs, _ in self._groups]))
            mean = np.hstack([own for own, _ in parts])[:, order]
            covariance = np.vstack([own.transpose(2, 0, 1) for _, own in parts])[order].transpose(
                1, 2, 0
            )
        return self._shaped(mean), self._shaped(covariance, 2)

    def predict_gradient(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the slope of the noise-free mean in each column of X.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        return_std : bool, default=False
            Also return the standard deviations of the function's slopes. An Ornstein-Uhlenbeck
            term has no slope at a point. Along its columns they are those of the slope over a
            tenth of the shortest length scale, or over the usual gap between rows if that is more.

        Returns
        -------
        slope : ndarray of shape (n_samples, n_features) or (n_samples, n_outputs, n_features)
            In units of y per unit of the column; per day for a date, and NaN for a label.
        std : ndarray of the same shape
            Only with `return_std`.
        """
        inputs, kinds = self._encode(X), self._schema.kinds
        columns = np.flatnonzero([kind in ("number", "date") for kind in kinds])
        results = []
        for summary in (mean_slopes, slope_deviations)[: 1 + bool(return_std)]:
            out = np.full((len(inputs), self.n_outputs_, len(kinds)), np.nan)
            with single_threaded_blas():
                for outputs, predictor in self._groups if len(columns) else ():
                    out[:, np.array(outputs)[:, None], columns] = summary(
                        predictor, inputs, columns
                    )
            results.append(self._shaped(out))
        return tuple(results) if return_std else results[0]

    def predict_quantiles(
        self,
        X: ArrayLike,
        quantiles: ArrayLike,
        *,
        noise: bool = True,
        given: ArrayLike | None = None,
    ) -> Array:
        """Predict quantiles of the predictive distribution itself.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        quantiles : array-like of shape (n_quantiles,)
            Levels strictly between 0 and 1.
        noise : bool, default=True
            As in `predict`.
        given : array-like of the shape of y, default=None
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles) or (n_samples, n_outputs, n_quantiles)
            The quantiles.
        """
        inputs, levels = self._encode(X), read_levels(quantiles)
        known = self._read_given(X, given, len(inputs))
        out = self._summarise(
            inputs, lambda m: m.quantiles(levels), len(levels), noise, known, Detail.SHAPE
        )
        if known is not None and noise:
            out = np.where(np.isnan(known), out, known)
        return self._shaped(out.transpose(1, 2, 0))

    def log_density(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        given: ArrayLike | None = None,
        censored: ArrayLike | None = None,
    ) -> Array:
        """Return the joint log density, or log mass, of each row's measured outputs.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Outputs, with NaN where one was not measured.
        given : array-like of the shape of y, default=None
            As in `predict`. These cells are not scored.
        censored : array-like of the shape of y, default=None
            As in `fit`. These cells are scored by the probability of lying beyond y.

        Returns
        -------
        ndarray of shape (n_samples,)
            The log densities; 0 for a row with nothing to score.
        """
        inputs = self._encode(X)
        check_pairing(X, y=y, censored=censored)
        values, known = self._like_y(y, len(inputs), "y"), self._read_given(X, given, len(inputs))
        self._check_outputs(values)
        if known is not None:
            values[~np.isnan(known)] = np.nan
        total, sides = np.zeros(len(inputs)), read_censoring(censored, values, self._output_names)
        with single_threaded_blas():
            for outputs, predictor in self._groups_for(len(inputs), known):
                own = (None if table is None else table[:, outputs] for table in (known, sides))
                total += predictor.log_density(inputs, values[:, outputs], *own)
        return total

    def _check_outputs(self, y: Array) -> None:
        """Refuse values that the likelihood cannot have produced."""

    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: Seed = None, *, noise: bool = True
    ) -> Array:
        """Draw from the predictive distribution, jointly over rows and outputs.

        Parameters
        ----------
        X : array-like or data frame of shape (n_rows, n_features)
            Inputs.
        n_samples : int, default=1
            The number of draws.
        random_state : int, RandomState, Generator or None, default=None
            None gives fresh draws at each call.
        noise : bool, default=True
            As in `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_samples) or (n_rows, n_outputs, n_samples)
            The draws.
        """
        inputs, rng = self._encode(X), as_generator(random_state)
        integer(1).check("n_samples", n_samples)
        out = np.empty((n_samples, len(inputs), self.n_outputs_))
        with single_threaded_blas():
            for outputs, predictor in self._groups_for(len(inputs)):
                out[:, :, outputs] = predictor.sample(inputs, n_samples, rng, noise)
        return self._shaped(out.transpose(1, 2, 0))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² over the measured cells, averaged over the outputs that have two or more.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Outputs, with NaN where one was not measured.
        sample_weight : array-like of shape (n_samples,), default=None
            Weights of the rows.

        Returns
        -------
        float
            The coefficient of determination.
        """
        check_pairing(X, y=y, sample_weight=sample_weight)
        predicted = self.predict(X).reshape(-1, self.n_outputs_)
        return measured_r2(self._like_y(y, len(predicted), "y"), predicted, sample_weight)
