"""The plain and the warped GP."""

import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skgprn._inference.amplitudes import with_wider_amplitudes
from skgprn._inference.chains import Schedule
from skgprn._inference.collapsed import CollapsedTarget
from skgprn._inference.diagnostics import Report, combine_reports
from skgprn._inference.optimise import Effort
from skgprn._inference.sampling import sample
from skgprn._inputs.settings import FLAG, NOT_NEGATIVE, integer, one_of
from skgprn._model.outputs import Outputs, resolve_warps
from skgprn._model.process import ProcessModel
from skgprn._parameters import Parameters
from skgprn._predictive.base import ConstantPredictor, Predictor
from skgprn._predictive.network import NetworkPredictor
from skgprn._predictive.process import ProcessPredictor, leave_one_out, part_moments
from skgprn._regressors.base import Data, Regressor
from skgprn._regressors.reporting import iteration_trouble, progress
from skgprn._runtime import Array, Seed, as_generator, parallel_map
from skgprn._search.process import fit_process
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Kernel, White
from skgprn.kernels._base import as_kernel
from skgprn.kernels._binding import Binder
from skgprn.kernels._defaults import Layout, default_kernel, with_noise


class _Fitted(NamedTuple):
    """What the fit of one output leaves."""

    predictor: Predictor
    kernel: Kernel
    warp: Any = None
    solver: str = "dense"
    evidence: float = 0.0
    n_iter: int = 1
    converged: bool = True
    draws: dict[str, Array] | None = None
    report: Report | None = None


def _sample(
    model: ProcessModel, x: Array, choice: SolverChoice, schedule: Schedule, rng: Any
) -> tuple[Array, dict[str, Array], Report]:
    """Return the states kept for prediction, all draws by name, and their diagnostics."""
    target = CollapsedTarget(model, model.solver(x, choice.within(Budget.PROCESS_STEP)), x)

    def describe(hypers: Array) -> dict[str, Array]:
        xs = target.expand(hypers)
        named = model.kernel.named_draws("kernel", xs, model.table.free)
        return named | model.outputs.named_draws(xs)

    samples = sample(target, target.initial_metric(), schedule, rng, describe)
    return target.expand(samples.hypers[samples.kept]), describe(samples.hypers), samples.report


class GPRegressor(Regressor):
    """Gaussian process regression, plain or warped, with learned noise and hyperparameters.

    Each column of a 2-D `y` gets a GP of its own. The prior mean is the mean of the output.

    Parameters
    ----------
    kernel : kernel, default=None
        From :mod:`skgprn.kernels` or scikit-learn. Noise is added unless it has a `White` term.
        None is a Matérn kernel with one length scale per column and its smoothness chosen by the
        evidence; a date column adds time scales and calendar cycles. Its amplitudes allow for their
        own uncertainty; see :ref:`amplitudes`.
    warp : {"log", "boxcox", "tanh"}, Warp, list or None, default=None
        Model this transformation of the output, or one for each output.
    inference : {"map", "mcmc"}, default="map"
        Maximise the posterior of the kernel's and warp's values, or sample it.
    optimize : bool, default=True
        False holds every kernel value that was given. Those left as None are still learned.
    solver : {"auto", "dense", "markov", "neighbors", "low_rank"}, default="auto"
        The linear algebra; see :ref:`solvers`.
    max_iter : int, default=500
        The most iterations in one run of the optimiser.
    tol : float, default=1e-3
        A run ends when three iterations gain less than this, in nats per 1,000 rows; 300 times as
        much with a learned warp.
    n_chains : int, default=4
        The number of chains under sampling.
    n_warmup : int, default=60
        Each chain's adaptation iterations.
    n_draws : int or "auto", default="auto"
        Each chain's draws. "auto" goes on until the diagnostics pass; see :ref:`sampling`.
    n_jobs : int, default=None
        Parallel jobs, over outputs, chains, or the blocks of the neighbors solver.
    verbose : bool, default=False
        Show a progress bar.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the chains. The "map" fit is deterministic.

    Attributes
    ----------
    kernel_ : kernel or list of kernels
        The fitted kernel with its noise; a list for a 2-D `y`. Under sampling, posterior medians.
    warp_ : Warp, None or list
        The fitted warp.
    solver_ : str
        The solver in use; for several outputs, that of the one with the most rows.
    log_marginal_likelihood_ : float
        The log evidence in the units of `y`, summed over the outputs.
    n_iter_ : int
        The optimiser's iterations, over all runs.
    converged_ : bool
        Whether the optimiser, or under sampling the chains, converged.
    diagnostics_ : dict
        Under sampling: ``max_rhat``, ``min_ess``, ``n_divergent``, ``worst`` and ``n_draws``.
    draws_ : dict of ndarray of shape (chain, draw, ...)
        Under sampling: the draws by name.
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_, output_names_ : ndarray of str
        The column names of `X` and `y`, where they had any.
    n_outputs_ : int
        The number of outputs.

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

    _rules = Regressor._rules | {
        "inference": one_of("map", "mcmc"),
        "optimize": FLAG,
        "max_iter": integer(1),
        "tol": NOT_NEGATIVE,
    }

    def __init__(
        self,
        kernel: Any = None,
        *,
        warp: Any = None,
        inference: str = "map",
        optimize: bool = True,
        solver: str = "auto",
        max_iter: int = 500,
        tol: float = 1e-3,
        n_chains: int = 4,
        n_warmup: int = 60,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.kernel = kernel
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
        self.verbose = verbose
        self.random_state = random_state

    def _given_kernels(self) -> list[Kernel]:
        return [] if self.kernel is None else [as_kernel(self.kernel)]

    def _fit(self, data: Data) -> str | None:
        self._warps, p = resolve_warps(self.warp, data.y, data.names), len(data.names)
        sampled = self.inference == "mcmc"
        streams = as_generator(self.random_state).spawn(p) if sampled else [None] * p
        worker = copy.copy(self)
        worker.n_jobs = self.n_jobs if p == 1 else 1
        tasks = [(data.of_outputs([j]), self._warps[j], streams[j]) for j in range(p)]
        fits: list[_Fitted] = list(parallel_map(worker._fit_output, tasks, self.n_jobs))
        self._groups = [([j], fit.predictor) for j, fit in enumerate(fits)]
        self._rows = len(data.X), [task[0].rows for task in tasks]
        self.kernel_ = fits[0].kernel if self._flat else [fit.kernel for fit in fits]
        self.warp_ = fits[0].warp if self._flat else [fit.warp for fit in fits]
        self.solver_ = fits[int(np.argmax([len(task[0].X) for task in tasks]))].solver
        self.log_marginal_likelihood_ = sum(fit.evidence for fit in fits)
        self.n_iter_ = sum(fit.n_iter for fit in fits)
        self.converged_ = all(fit.converged for fit in fits)
        reports = [fit.report for fit in fits if fit.report]
        if not reports:
            return iteration_trouble(self.converged_, self.max_iter)
        report = combine_reports(reports)
        self.diagnostics_, self.converged_ = report.as_dict(), report.passed
        length = min(own.n_draws for own in reports)
        self.draws_ = {
            ("" if self._flat else f"{name}__") + key: values[:, :length]
            for name, fit in zip(data.names, fits, strict=True)
            for key, values in (fit.draws or {}).items()
        }
        return report.trouble()

    def _fit_output(self, data: Data, warp: Any, rng: Any) -> _Fitted:
        if self.optimize and not data.varies[0]:
            return _Fitted(ConstantPredictor(data.y[0]), White(0.0))
        table = Parameters()
        outputs = Outputs(data.y, data.y_err, [warp], table)
        binder = Binder(
            data.schema, data.X, table, unit=outputs.unit[0], measured=(data.X, data.y),
            hold=not self.optimize and self.kernel is not None, sampled=rng is not None,
        )  # fmt: skip
        kernel = (self._given_kernels() or [default_kernel(Layout(data.schema, data.X))])[0]
        if all(isinstance(leaf, White) for leaf in kernel._leaves()):
            raise ValueError("kernel needs a term other than White; Constant() is the simplest.")
        model = ProcessModel(table, data.X, outputs, binder.bind(with_noise(kernel)))
        choice, draws, report = SolverChoice(self.solver, self.n_jobs), None, None
        with progress(self.verbose, type(self).__name__) as tick:
            effort = Effort(self.max_iter, self.tol, report=tick)
            fit = fit_process(model, table.start.copy(), choice, effort)
            model, whole = model.changed(kernel=fit.model.kernel), len(fit.model.X) == len(data.X)
            x = with_wider_amplitudes(fit) if self.kernel is None and rng is None else fit.x
            solver = model.solver(x, choice)
            predictor = ProcessPredictor(model, solver, x[None])
            known = whole and x is fit.x and solver.name == fit.solver.name
            evidence = fit.value if known else predictor.objective()
            if rng is not None and len(model.free):
                schedule = Schedule(self.n_chains, self.n_warmup, self.n_draws, self.n_jobs, tick)
                states, draws, report = _sample(model, x, choice, schedule, rng)
                predictor, x = ProcessPredictor(model, solver, states), np.median(states, axis=0)
        return _Fitted(
            predictor, model.kernel.fitted(x), outputs.fitted_warps(x)[0],
            solver.name, evidence, max(sum(effort.counts), 1), fit.converged, draws, report,
        )  # fmt: skip

    def _processes(self) -> list[tuple[int, Any]]:
        self._check_fitted()
        return [(outputs[0], predictor) for outputs, predictor in self._groups]

    def log_marginal_likelihood(self, eval_gradient: bool = False) -> Any:
        """Evaluate the log evidence again, at the fitted values.

        Parameters
        ----------
        eval_gradient : bool, default=False
            Also return the gradient in the logarithms of the learned values.

        Returns
        -------
        value : float
            The log evidence, summed over the outputs.
        gradient : ndarray
            Only with `eval_gradient`.
        """
        total, gradients = 0.0, [np.empty(0)]
        for _, predictor in self._processes():
            if isinstance(predictor, NetworkPredictor):
                x = np.median(predictor.states, axis=0)
                grad = np.zeros(len(x))
                with single_threaded_blas():
                    total += predictor.model.objective(
                        x, predictor.solver, grad if eval_gradient else None
                    )
                gradients.append(grad[predictor.model.free])
        return (total, np.concatenate(gradients)) if eval_gradient else total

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
            NaN where y was not measured.
        std : ndarray of the same shape
            Only with `return_std`.
        """
        processes, (n_rows, rows) = self._processes(), self._rows
        out = np.full((2, n_rows, self.n_outputs_), np.nan)
        for j, predictor in processes:
            with single_threaded_blas():
                out[:, rows[j], j] = leave_one_out(predictor)
        mean, std = self._shaped(out, 2)
        return (mean, std) if return_std else mean

    def predict_parts(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the parts of an additive kernel separately.

        There is one part for each term of the sum in `kernel_`, in its order, leaving out the
        noise. The parts and the mean of `y` add up to `predict`. Under a warp they are on the
        warped scale.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        return_std : bool, default=False
            Also return the standard deviations.

        Returns
        -------
        mean : ndarray of shape (n_samples, n_parts) or (n_samples, n_outputs, n_parts)
            The parts' posterior means.
        std : ndarray of the same shape
            Only with `return_std`.
        """
        inputs = self._encode(X)
        with single_threaded_blas():
            parts = {
                j: part_moments(predictor, inputs, return_std)
                for j, predictor in self._processes()
                if isinstance(predictor, NetworkPredictor)
            }
        out = np.zeros(
            (2, len(inputs), self.n_outputs_, max([1, *(a.shape[2] for a in parts.values())]))
        )
        for j, moments in parts.items():
            out[:, :, j, : moments.shape[2]] = moments
        mean, std = self._shaped(out, 2)
        return (mean, std) if return_std else mean
