"""The calls that all fitted regressors share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from skgprn._arrays import Array
from skgprn._cell_scores import measured_r2
from skgprn._inputs import (
    check_pairing,
    read_censoring,
)
from skgprn._inputs.settings import integer
from skgprn._model.outputs import check_domain
from skgprn._predictive.left_out import leave_one_out
from skgprn._predictive.slopes import mean_slopes, slope_deviations
from skgprn._regressors.docstrings import call_docstring
from skgprn._regressors.fitting import Fitting
from skgprn._regressors.summary import summarise
from skgprn._seeds import Seed, as_generator
from skgprn._solvers.contract import check_joint_size
from skgprn._streams.stream import Groups
from skgprn._threads import single_threaded_blas


def read_levels(quantiles: ArrayLike) -> Array:
    levels = np.atleast_1d(np.asarray(quantiles, float))
    if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must list levels strictly between 0 and 1; got {levels}.")
    return levels


class Regressor(RegressorMixin, Fitting):
    """A fitted regressor is a list of predictors, each for some of the outputs."""

    # So that they pass through a Pipeline or a search when metadata routing is on.
    __metadata_request__predict = dict.fromkeys(
        ("return_std", "return_cov", "noise", "given"), True
    )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    @property
    def _groups(self) -> Groups:
        return self._stream.groups

    def _groups_for(self, n_rows: int, given: Any = None) -> Groups:
        """Given cells may be training data, so they need the predictors on all the rows."""
        return self._stream.groups_for(n_rows) if given is None else self._groups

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

    def _cell_summaries(
        self, X: Array, given: Array | None, count: int, summary: Callable[..., Array]
    ) -> Array:
        """Return `count` summaries (count, n, p), from each `summary(predictor, given)`."""
        out = np.empty((count, len(X), self.n_outputs_))
        with single_threaded_blas():
            for outputs, predictor in self._groups_for(len(X), given):
                columns = outputs if len(outputs) < self.n_outputs_ else slice(None)
                out[:, :, columns] = summary(
                    predictor, None if given is None else given[:, outputs]
                )
        return out

    def _shaped(self, values: Array, axis: int = 1) -> Array:
        """Drop the axis of the outputs if y had none."""
        return values.squeeze(axis) if self._flat else values

    def _with_std(self, moments: Array, return_std: bool) -> Any:
        """Turn means and deviations (2, n, p, ...) into what the user asked for."""
        mean, std = self._shaped(moments, 2)
        return (mean, std) if return_std else mean

    @call_docstring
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
        $X
        $return_std
        return_cov : bool, default=False
            Also return each output's covariance between the rows.
        noise : bool, default=True
            Describe a new observation. False describes the noise-free function, or for an output
            with a support, its expected value.
        given : array-like of the shape of y, default=None
            For `GPRNRegressor`: outputs already measured at these rows, NaN elsewhere. The others
            are conditioned on them. Cells that were training data are not counted twice.

        Returns
        -------
        mean : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictive mean.
        $std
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
            out = self._cell_summaries(inputs, known, 2, lambda p, g: p.moments(inputs, noise, g))
        else:
            out = self._cell_summaries(inputs, known, 1, lambda p, g: p.mean(inputs, noise, g))
        if known is not None and noise:
            out = np.where(np.isnan(known), out, [known, 0 * known][: len(out)])
        return tuple(self._shaped(out, 2)) if return_std else self._shaped(out[0])

    def _predict_jointly(self, X: Array, noise: bool) -> tuple[Array, Array]:
        gps = [gp for _, predictor in self._groups for gp in predictor.processes()]
        check_joint_size(len(X), max([1, *(len(gp.solver.latents) for gp in gps)]))
        with single_threaded_blas():
            parts = [predictor.covariance(X, noise) for _, predictor in self._groups]
        mean, covariance = parts[0]
        if parts[1:]:
            order = np.argsort(np.concatenate([outputs for outputs, _ in self._groups]))
            mean, covariance = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
        return self._shaped(mean.T), self._shaped(covariance.transpose(1, 2, 0), 2)

    @call_docstring
    def predict_loo(self, return_std: bool = False) -> Any:
        """Predict each training value from all the others, in closed form.

        The hyperparameters stay as they were fitted on all rows.

        Parameters
        ----------
        return_std : bool, default=False
            Also return the standard deviations, which include the noise and `y_err`.

        Returns
        -------
        mean : ndarray of the shape of the training y
            NaN where y was not measured, or was set aside as a code.
        $std
        """
        self._check_fitted()
        n_rows, rows = self._stream.positions() or (0, [])
        out = np.full((2, n_rows, self.n_outputs_), np.nan)
        for outputs, predictor in self._groups:
            with single_threaded_blas():
                moments = leave_one_out(predictor)
            for j, cells in zip(outputs, moments, strict=True):
                if len(rows[j]):  # a network stored by 0.2.0 has none for a constant output
                    out[:, rows[j], j] = cells
        for j, (copies, sources) in enumerate(self._copies):
            out[:, copies, j] = out[:, sources, j]
        return self._with_std(out, return_std)

    @call_docstring
    def predict_gradient(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the slope of the noise-free mean in each column of X.

        Parameters
        ----------
        $X
        return_std : bool, default=False
            Also return the standard deviations of the function's slopes. An Ornstein-Uhlenbeck
            term has no slope at a point. Along its columns they are those of the slope over a
            tenth of the shortest length scale, or over the usual gap between rows if that is more.

        Returns
        -------
        slope : ndarray of shape (n_samples, n_features) or (n_samples, n_outputs, n_features)
            In units of y per unit of the column; per day for a date, and NaN for a label.
        $std
        """
        inputs, kinds = self._encode(X), self._schema.kinds
        columns = np.flatnonzero([kind in ("number", "date") for kind in kinds])
        results = []
        for summary in (mean_slopes, slope_deviations)[: 1 + bool(return_std)]:
            out = np.full((len(inputs), self.n_outputs_, len(kinds)), np.nan)
            with single_threaded_blas():
                for outputs, predictor in self._groups if len(columns) else ():
                    slopes = summary(predictor, inputs, columns)
                    out[:, np.array(outputs)[:, None], columns] = slopes
            results.append(self._shaped(out))
        return tuple(results) if return_std else results[0]

    @call_docstring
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
        $X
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
        out = self._cell_summaries(
            inputs, known, len(levels), lambda p, g: p.quantiles(inputs, levels, noise, g)
        )
        if known is not None and noise:
            out = np.where(np.isnan(known), out, known)
        return self._shaped(out.transpose(1, 2, 0))

    @call_docstring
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
        $X
        $y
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

    @call_docstring
    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: Seed = None, *, noise: bool = True
    ) -> Array:
        """Draw from the predictive distribution, jointly over rows and outputs.

        Parameters
        ----------
        $draws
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

    @call_docstring
    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² over the measured cells, averaged over the outputs that have two or more.

        Parameters
        ----------
        $X
        $y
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
