"""The plain and the warped GP."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn._inference.ep import ExpectationPropagation
from skgprn._inference.optimise import Limits
from skgprn._inference.sites import settle
from skgprn._inputs.data import Data
from skgprn._inputs.settings import FLAG, one_of
from skgprn._model.process import ProcessModel
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.parts import part_moments
from skgprn._regressors.docstrings import call_docstring, estimator_docstring
from skgprn._regressors.fitting import Fits
from skgprn._regressors.per_output import PerOutputRegressor
from skgprn._regressors.specs import single_gp_specs
from skgprn._regressors.summary import term_names
from skgprn._search.spec import Spec
from skgprn._seeds import Seed
from skgprn._solvers.selection import SolverChoice
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Kernel, White
from skgprn.kernels._base import as_kernel
from skgprn.kernels._library import check_signal


@estimator_docstring
class GPRegressor(PerOutputRegressor):
    """Gaussian process regression, plain or warped, with learned noise and hyperparameters.

    Each column of a 2-D `y` gets a GP of its own. For Gaussian measurements the prior mean is the
    mean of the output. All else is fitted by expectation propagation, and learns its mean.

    Parameters
    ----------
    kernel : kernel, default=None
        From :mod:`skgprn.kernels` or scikit-learn. Noise is added unless it has a `White` term.
        None chooses terms from one nested kernel, and averages over rival sums and over their
        amplitudes; see :ref:`defaults`. Rows that are copies of others then count once.
    likelihood : str or Likelihood, default="auto"
        "gaussian", "student_t", "poisson", "negative_binomial", or an object from
        :mod:`skgprn.likelihoods`. "auto" is Gaussian noise. With the default kernel it also reads
        which values the output can take, allows for a tail, and sets codes aside; see
        :ref:`outputs`.
    exposure : str or int, default=None
        The column of `X` that multiplies an expected count. It is no input to the kernel.
    warp : {"auto", "log", "asinh", "boxcox", "tanh"}, Warp, list, dict or None, default="auto"
        Model this transformation of the output, or one for each output. With the default kernel,
        "auto" weighs the output against a shifted logarithm of it; otherwise it is None.
    inference : {"map", "mcmc"}, default="map"
        Maximise the posterior of the kernel's and warp's values, or sample it.
    optimize : bool, default=True
        False holds every kernel value that was given. Those left as None are still learned.
    $solver
    max_iter : int, default=500
        The most iterations in one run of the optimiser.
    tol : float, default=1e-3
        A run ends when three iterations gain less than this, in nats per 1,000 rows; 200 times as
        much with a learned warp or the default kernel.
    n_chains : int, default=4
        The number of chains under sampling.
    n_warmup : int, default=60
        Each chain's adaptation iterations.
    $running

    Attributes
    ----------
    kernel_ : kernel or list of kernels
        The fitted kernel with its noise; a list for a 2-D `y`. Under sampling, posterior medians.
        Where predictions average several models, it describes the main one on its own scale, as do
        `warp_`, `log_marginal_likelihood_` and `predict_parts`.
    part_names_ : list of str, or a list of such lists
        The names of the terms of `kernel_`, in the order of `predict_parts`.
    likelihood_ : Likelihood or list
        The fitted likelihood, with its learned `values_`.
    warp_ : Warp, None or list
        The fitted warp.
    log_marginal_likelihood_ : float
        The log evidence in the units of `y`, summed over the outputs.
    $fitted

    Examples
    --------
    >>> import numpy as np
    >>> from skgprn import GPRegressor
    >>> X = np.linspace(0, 10, 200)[:, None]
    >>> y = np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.1, 200)
    >>> mean, std = GPRegressor().fit(X, y).predict([[np.pi / 2]], return_std=True)
    >>> mean.round(1), std.round(1)
    (array([1.]), array([0.1]))
    """

    _rules = PerOutputRegressor._rules | {"inference": one_of("map", "mcmc"), "optimize": FLAG}

    def __init__(
        self,
        kernel: Any = None,
        *,
        likelihood: Any = "auto",
        exposure: str | int | None = None,
        warp: Any = "auto",
        inference: str = "map",
        optimize: bool = True,
        solver: str = "auto",
        max_iter: int = 500,
        tol: float = 1e-3,
        n_chains: int = 4,
        n_warmup: int = 60,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.kernel = kernel
        self.likelihood = likelihood
        self.exposure = exposure
        self.warp = warp
        self.inference = inference
        self.optimize = optimize
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.n_chains = n_chains
        self.n_warmup = n_warmup
        self.n_draws = n_draws
        self.n_jobs = n_jobs
        self.warm_start = warm_start
        self.verbose = verbose
        self.random_state = random_state

    def _given_kernels(self) -> list[Kernel]:
        return [] if self.kernel is None else [check_signal(as_kernel(self.kernel), "kernel")]

    def _specs(self, data: Data) -> list[Spec]:
        kernels, likelihoods = self._given_kernels(), [self.likelihood] * len(data.names)
        searches, hold = self.optimize and not kernels, bool(kernels) and not self.optimize
        specs = single_gp_specs(data, kernels, likelihoods, self.warp, searches)
        return [replace(spec, hold=hold, series_noise=True) for spec in specs]

    def _describe(self, fits: Fits) -> None:
        super()._describe(fits)
        self.kernel_ = self._each(fits, lambda gp: gp.model.kernels[0].fitted(gp.x), White(0.0))
        self.warp_ = self._each(fits, lambda gp: gp.model.outputs.fitted_warps(gp.x)[0], None)
        names = term_names(self.kernel_) if self._flat else [*map(term_names, self.kernel_)]
        self.part_names_ = names

    def _main_predictors(self) -> dict[int, LatentPredictor]:
        """Return, for each output that varies, the predictor of its draws or of its optimum."""
        self._check_fitted()
        gps = {}
        for (j,), predictor in self._groups:
            if isinstance(gp := predictor.most_probable, LatentPredictor):
                if len(gp.states) > 1 and not hasattr(self, "draws_"):
                    gp = LatentPredictor.of(gp.model, [gp.components[0].solver], gp.x[None])
                gps[j] = gp
        return gps

    def log_marginal_likelihood(self, theta: None = None, eval_gradient: bool = False) -> Any:
        """Evaluate the log evidence again, at the fitted values.

        Parameters
        ----------
        theta : None
            Refused if given, as the values have another order and meaning than in scikit-learn.
            For the evidence at other values, fit with them and ``optimize=False``.
        eval_gradient : bool, default=False
            Also return the gradient in the logarithms of the learned values.

        Returns
        -------
        value : float
            The log evidence, summed over the outputs.
        gradient : ndarray
            Only with `eval_gradient`.
        """
        if theta is not None:
            raise ValueError(
                "log_marginal_likelihood takes no theta. For the evidence at other values, use "
                "GPRegressor(kernel.clone_with_theta(theta), optimize=False).fit(X, y)"
                ".log_marginal_likelihood_, where kernel is your scikit-learn kernel."
            )
        total, gradients = 0.0, [np.empty(0)]
        with single_threaded_blas():
            for gp in self._main_predictors().values():
                value, grad = _evidence(gp, eval_gradient)
                total += value
                gradients.append(grad[gp.model.free])
        return (total, np.concatenate(gradients)) if eval_gradient else total

    @call_docstring
    def predict_parts(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the parts of an additive kernel separately.

        There is one part for each term of the sum in `kernel_`, named in `part_names_`. Under a
        warp they are on the warped scale. With a given kernel, the parts and the mean of `y` add up
        to `predict`. With the default one they are those of the main model alone.

        Parameters
        ----------
        $X
        $return_std

        Returns
        -------
        mean : ndarray of shape (n_samples, n_parts) or (n_samples, n_outputs, n_parts)
            The parts' posterior means.
        $std
        """
        inputs = self._encode(X)
        with single_threaded_blas():
            gps = self._main_predictors().items()
            parts = {j: part_moments(gp, inputs, return_std) for j, gp in gps}
        most = max([1, *(moments.shape[2] for moments in parts.values())])
        out = np.zeros((2, len(inputs), self.n_outputs_, most))
        for j, moments in parts.items():
            out[:, :, j, : moments.shape[2]] = moments
        return self._with_std(out, return_std)


def _evidence(gp: LatentPredictor, eval_gradient: bool) -> tuple[float, Array]:
    model, x, solver = gp.model, gp.x, gp.components[0].solver
    grad = np.zeros(len(x))
    if isinstance(model, ProcessModel):
        model = settle(model, x, solver)
        return model.objective(x, solver, grad if eval_gradient else None), grad
    run = ExpectationPropagation(model, x, SolverChoice(solver.name), step_size=0.0).run(
        Limits(500, 0.0)
    )
    last = run.sweep(x)
    model.prior(x, grad)
    return last.evidence, last.grad - grad
