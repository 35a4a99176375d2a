"""Neal's log-sum-exp of latent GPs."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags

from skgprn._inference.chains import Schedule
from skgprn._inference.diagnostics import Report
from skgprn._inference.log_sum_exp_fit import (
    LogSumExpFit,
    LogSumExpSpec,
    Response,
    counted_response,
    fit_log_sum_exp,
    measured_response,
)
from skgprn._inference.sampling import Samples
from skgprn._inputs.settings import AUTO, NOT_ZERO, integer, one_of
from skgprn._model.outputs import moments
from skgprn._parameters import Parameters
from skgprn._predictive.base import ConstantPredictor
from skgprn._predictive.log_sum_exp import Component, LogSumExpPredictor
from skgprn._regressors.base import Data, Regressor
from skgprn._regressors.reporting import progress
from skgprn._runtime import Array, Seed, as_generator
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Kernel
from skgprn.kernels._base import as_kernel, as_kernels
from skgprn.kernels._binding import Binder
from skgprn.kernels._defaults import Layout, default_components


class LogSumExpGPRegressor(Regressor):
    """Sudden events on a smooth background, for measurements and counts.

    The function is ``η log Σ exp(F_k(x) / η)``, a soft maximum of independent GPs (Neal 2005). For
    counts it is the log rate, so with η = 1 the expected count is a sum of causes. It is fitted by
    Hamiltonian Monte Carlo.

    Parameters
    ----------
    n_components : int, default=2
        The number of GPs. One gives a plain latent GP. A list of `kernels` sets it.
    kernels : kernel or list of kernels, default=None
        One kernel, copied for each component, or one per component. Amplitudes are in the units
        of `y`, or of the log rate. None is a smooth background and short events; a date column
        adds a trend and calendar cycles to the background.
    likelihood : {"gaussian", "poisson", "negative_binomial"}, default="gaussian"
        The distribution of an observation.
    scale : float or "auto", default="auto"
        η, in the units of `y`; a negative one makes the events dips. "auto" learns it with its
        sign for measurements, and is 1 for counts.
    exposure : str or int, default=None
        The column of `X` that multiplies the expected count. It is no input to the kernels.
    solver : {"auto", "dense", "markov", "low_rank"}, default="auto"
        The linear algebra; see :ref:`solvers`.
    n_chains : int, default=2
        The number of chains.
    n_warmup : int, default=120
        Each chain's adaptation iterations.
    n_draws : int or "auto", default="auto"
        Each chain's draws. "auto" goes on until the diagnostics pass; see :ref:`sampling`.
    n_jobs : int, default=None
        Parallel jobs over the chains.
    verbose : bool, default=False
        Show a progress bar.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the chains.

    Attributes
    ----------
    kernels_ : list of kernels
        The components' kernels at their posterior medians, the steadiest first.
    scale_ : float
        The posterior median of η.
    solver_ : str
        The solver in use.
    converged_ : bool
        Whether the diagnostics passed.
    diagnostics_ : dict
        ``max_rhat``, ``min_ess``, ``n_divergent``, ``worst`` and ``n_draws``.
    draws_ : dict of ndarray of shape (chain, draw, ...)
        The hyperparameters' draws by name.
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_, output_names_ : ndarray of str
        The column names of `X` and `y`, where they had any.
    n_outputs_ : int
        Always 1.

    Examples
    --------
    >>> from skgprn import LogSumExpGPRegressor
    >>> from skgprn.datasets import make_peaks
    >>> X, y = make_peaks(random_state=0)
    >>> model = LogSumExpGPRegressor(random_state=0).fit(X, y)
    >>> background, events = model.predict_components([[0.0], [-2.0]]).T
    >>> events > background
    array([False,  True])
    """

    _rules = Regressor._rules | {
        "n_components": integer(1),
        "likelihood": one_of("gaussian", "poisson", "negative_binomial"),
        "scale": AUTO | NOT_ZERO,
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        kernels: Any = None,
        likelihood: str = "gaussian",
        scale: float | str = "auto",
        exposure: str | int | None = None,
        solver: str = "auto",
        n_chains: int = 2,
        n_warmup: int = 120,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.kernels = kernels
        self.likelihood = likelihood
        self.scale = scale
        self.exposure = exposure
        self.solver = solver
        self.n_chains = n_chains
        self.n_warmup = n_warmup
        self.n_draws = n_draws
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        tags.target_tags.positive_only = self.likelihood != "gaussian"
        return tags

    def _given_kernels(self) -> list[Kernel]:
        return as_kernels(self.kernels)

    def _encode(self, X: Any) -> Array:
        inputs = super()._encode(X)
        self._exposures(inputs)
        return inputs

    def _exposures(self, X: Array) -> Array:
        if self._exposure is None:
            return np.ones(len(X))
        if (X[:, self._exposure] <= 0).any():
            raise ValueError(
                f"The exposure column {self._schema.names[self._exposure]!r} must be positive. "
                "Pass it through unscaled, and drop rows with no exposure."
            )
        return X[:, self._exposure]

    def _check_outputs(self, y: Array) -> None:
        seen = y[~np.isnan(y)]
        if self._counts and ((seen < 0) | (seen != np.round(seen))).any():
            flaw = "negative" if (seen < 0).any() else "fractional"
            raise ValueError(
                f"Output {self._output_names[0]!r} has {flaw} values, but counts are whole numbers "
                'of at least 0. Use likelihood="gaussian", or for rates give the counts and an '
                "exposure."
            )

    def _response(self, data: Data) -> Response:
        y, y_err = data.y[:, 0], data.y_err[:, 0]
        if not self._counts:
            return measured_response(y, y_err, *(float(value[0]) for value in moments(data.y)))
        if y_err.any():
            raise ValueError('y_err does not apply to counts. Use likelihood="gaussian" with it.')
        self._check_outputs(y)
        return counted_response(y, self._exposures(data.X))

    def _check_model(self, data: Data) -> None:
        if len(data.names) > 1:
            raise ValueError(
                f"LogSumExpGPRegressor models one output, but y has {len(data.names)}. Fit one "
                "model to each, as sklearn.multioutput.MultiOutputRegressor does."
            )
        if not self._flat:
            warnings.warn(
                "A column-vector y was passed when a 1d array was expected. Use y.ravel().",
                DataConversionWarning,
                stacklevel=4,
            )
        self._flat, self._counts, self._exposure = True, self.likelihood != "gaussian", None
        if self._counts and self.scale != "auto" and float(self.scale) < 0:
            raise ValueError(f"scale must be positive for counts; got {self.scale!r}.")
        if self.exposure is not None:
            if not self._counts:
                raise ValueError('exposure applies to counts. Use likelihood="poisson" with it.')
            self._exposure = data.schema.select(self.exposure, ("number",), "exposure")[0]
            if len(data.schema.names) == 1:
                raise ValueError("X needs an input column beside the exposure.")

    def _kernels(self, data: Data, response: Response) -> list[Kernel]:
        if self.kernels is None:
            layout = Layout(data.schema, data.X, self._exposure)
            return default_components(layout, self.n_components, response.spread, self._counts)
        if not isinstance(self.kernels, list | tuple):
            return [as_kernel(self.kernels) for _ in range(self.n_components)]
        if not self.kernels or self.n_components not in (2, len(self.kernels)):
            raise ValueError(
                f"kernels lists {len(self.kernels)} kernels, but n_components={self.n_components}."
            )
        return as_kernels(self.kernels)

    def _fit(self, data: Data) -> str | None:
        self._check_model(data)
        data, self._warps = data.of_outputs([0]), [None]
        response = self._response(data)
        kernels = self._kernels(data, response)
        if not self._counts and not data.varies[0]:
            self._groups = [([0], ConstantPredictor(data.y[0]))]
            self.kernels_, self.scale_, self.solver_, self.converged_ = kernels, 0.0, "dense", True
            self.draws_: dict[str, Array] = {}
            self.diagnostics_ = Report(1.0, np.inf, 0, "", 0).as_dict()
            return None
        binder = Binder(
            data.schema,
            data.X,
            Parameters(),
            unit=response.unit,
            measured=(data.X, response.z[:, None]),
            sampled=True,
            reserved=self._exposure,
        )
        choice = SolverChoice(self.solver, budget=Budget.LATENT_STEP, latent_draws=True)
        spec = LogSumExpSpec(
            kernels,
            self.scale,
            overdispersed=self.likelihood == "negative_binomial",
            allow_outliers=self.kernels is None and not self._counts,
        )
        rng = as_generator(self.random_state)
        with progress(self.verbose, type(self).__name__) as tick:
            schedule = Schedule(self.n_chains, self.n_warmup, self.n_draws, self.n_jobs, tick)
            fit, samples = fit_log_sum_exp(spec, binder, response, choice, schedule, rng)
        self._store(fit, samples)
        return samples.report.trouble()

    def _store(self, fit: LogSumExpFit, samples: Samples) -> None:
        model, (states, means, sources) = fit.model, fit.relabel(samples.hypers[samples.kept])
        values = np.take_along_axis(samples.latents, sources[:, None], 2) - means[:, None]
        eta = np.exp(states[:, model.log_eta])
        components = [
            Component(model.components[k].terms, model.X, states, values[:, :, k].copy())
            for k in fit.order
        ]
        predictor = LogSumExpPredictor(
            components, means.T[fit.order], eta, fit.centre, fit.unit, self._counts,
            model.likelihood.dispersion(states), self._exposure,
        )  # fmt: skip
        self._groups = [([0], predictor)]
        self.kernels_ = [model.components[k].fitted(np.median(states, axis=0)) for k in fit.order]
        self.scale_, self.solver_ = float(fit.unit * np.median(eta)), fit.target.solver_name
        self.draws_, self.diagnostics_ = fit.describe(samples.hypers), samples.report.as_dict()
        self.converged_ = samples.report.passed

    def predict_components(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the components, the steadiest first.

        For counts they are expected counts that add up to `predict`. For measurements they are
        the latent functions in the units of `y`, of which the prediction is a soft maximum (a
        soft minimum if `scale_` is negative).

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        return_std : bool, default=False
            Also return the standard deviations.

        Returns
        -------
        mean : ndarray of shape (n_samples, n_components)
            The posterior means.
        std : ndarray of the same shape
            Only with `return_std`.
        """
        inputs, predictor = self._encode(X), self._groups[0][1]
        if isinstance(predictor, LogSumExpPredictor):
            with single_threaded_blas():
                mean, std = predictor.component_moments(inputs)
        else:
            mean = np.repeat(self.predict(X)[:, None], len(self.kernels_), axis=1)
            std = np.zeros_like(mean)
        return (mean, std) if return_std else mean
