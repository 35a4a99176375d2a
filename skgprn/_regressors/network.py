"""Gaussian process regression networks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from skgprn._inference.amplitudes import with_wider_amplitudes
from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.mcmc.collapsed import (
    CollapsedTarget,
    align_nodes,
    anchored,
    with_sampled_weights,
)
from skgprn._inference.mcmc.sampling import sample
from skgprn._inference.network import NetworkModel
from skgprn._inference.optimise import Effort
from skgprn._inference.variational import NetworkSpec, fit_network
from skgprn._inputs.data import Data
from skgprn._inputs.settings import AUTO, NOT_NEGATIVE, integer, one_of
from skgprn._model.outputs import Outputs, resolve_warps
from skgprn._model.weights import VaryingWeights
from skgprn._parameters import Parameters
from skgprn._predictive.base import ConstantPredictor, Detail, as_correlation
from skgprn._predictive.drift import Drift
from skgprn._predictive.network import NetworkPredictor
from skgprn._regressors.base import Regressor
from skgprn._regressors.reporting import iteration_trouble, progress
from skgprn._runtime import Array, Seed, as_generator
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Constant, Kernel, White
from skgprn.kernels._base import as_kernel, as_kernels
from skgprn.kernels._binding import Binder
from skgprn.kernels._defaults import (
    Layout,
    default_kernel,
    default_weight_kernel,
    drift_kernel,
    with_noise,
)


class GPRNRegressor(Regressor):
    """Many outputs, whose signal and noise correlations change with the input.

    The model is ``y(x) = μ + W(x) (f(x) + node noise) + output noise``, where the nodes f and the
    weights W are independent GPs (Wilson, Knowles and Ghahramani 2012). Where the data show no
    change in W it stays constant, which is the linear model of coregionalisation.

    Parameters
    ----------
    n_nodes : int or "auto", default="auto"
        The number of nodes. "auto" starts from up to 8, drops those that do not raise the bound,
        and may add one of noise alone.
    node_kernel : kernel or list of kernels, default=None
        One kernel, copied for each node, or one per node. Its overall amplitude is held, since
        the weights carry it. None is as for :class:`GPRegressor`, with its :ref:`allowance
        <amplitudes>`.
    weight_kernel : kernel, default=None
        The kernel of the weights' deviations from a constant; ``Constant()`` allows none. None is
        a smooth kernel that is kept only if it raises the bound.
    warp : {"log", "boxcox", "tanh"}, Warp, list or None, default=None
        Model this transformation of the outputs, or one for each.
    inference : {"vb", "mcmc"}, default="vb"
        Variational Bayes, or sampling from the network that it chose.
    solver : {"auto", "dense", "markov", "neighbors", "low_rank"}, default="auto"
        The linear algebra for the nodes; see :ref:`solvers`.
    max_iter : int, default=1000
        The most iterations in one run of the optimiser.
    tol : float, default=0.1
        A run ends when eight iterations gain less than this, in nats per 1,000 values.
    n_chains : int, default=2
        The number of chains under sampling.
    n_warmup : int, default=120
        Each chain's adaptation iterations.
    n_draws : int or "auto", default="auto"
        Each chain's draws. "auto" goes on until the diagnostics pass; see :ref:`sampling`.
    n_jobs : int, default=None
        Parallel jobs, over chains or the blocks of the neighbors solver.
    verbose : bool, default=False
        Show a progress bar.
    random_state : int, RandomState, Generator or None, default=None
        Seeds the chains. The variational fit is deterministic.

    Attributes
    ----------
    n_nodes_ : int
        The number of nodes kept.
    node_relevance_ : ndarray of shape (n_nodes,)
        Each node's share of the signal, largest first; 0 for a node of noise alone.
    node_kernels_ : list of kernels
        The nodes' fitted kernels, each with its noise as a `White` term.
    weight_kernel_ : kernel
        The fitted kernel of the weights; ``Constant()`` if they do not change.
    mean_, noise_std_ : ndarray of shape (n_outputs,)
        μ and the output noise, on the warped scale where there is a warp.
    warp_ : Warp, None or list
        The fitted warps.
    solver_ : str
        The solver in use.
    elbo_ : float
        The bound on the log evidence, in the units of `y`. It is exact for constant weights.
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
    Fill a long gap in one output from another that was measured there.

    >>> import numpy as np
    >>> from skgprn import GPRNRegressor
    >>> X = np.linspace(0, 10, 100)[:, None]
    >>> truth = np.sin(2 * X) * [1.0, -3.0]
    >>> Y = truth + np.random.default_rng(0).normal(0, 0.05, truth.shape)
    >>> Y[30:70, 1] = np.nan
    >>> filled = GPRNRegressor().fit(X, Y).predict(X, given=Y)
    >>> bool(np.abs(filled - truth).max() < 0.3)
    True
    """

    _joint_outputs = True
    _rules = Regressor._rules | {
        "n_nodes": AUTO | integer(1),
        "inference": one_of("vb", "mcmc"),
        "max_iter": integer(1),
        "tol": NOT_NEGATIVE,
    }
    node_kernels_: list[Kernel]

    def __init__(
        self,
        n_nodes: int | str = "auto",
        *,
        node_kernel: Any = None,
        weight_kernel: Any = None,
        warp: Any = None,
        inference: str = "vb",
        solver: str = "auto",
        max_iter: int = 1000,
        tol: float = 0.1,
        n_chains: int = 2,
        n_warmup: int = 120,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_nodes = n_nodes
        self.node_kernel = node_kernel
        self.weight_kernel = weight_kernel
        self.warp = warp
        self.inference = inference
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
        return as_kernels(self.node_kernel) + as_kernels(self.weight_kernel)

    def _spec(self, data: Data) -> NetworkSpec:
        automatic, listed = self.n_nodes == "auto", isinstance(self.node_kernel, list | tuple)
        layout = Layout(data.schema, data.X)
        nodes = [with_noise(k) for k in as_kernels(self.node_kernel) or [default_kernel(layout)]]
        if any(all(isinstance(leaf, White) for leaf in node._leaves()) for node in nodes):
            raise ValueError("node_kernel needs a term other than White.")
        if listed and not automatic and len(nodes) != self.n_nodes:
            raise ValueError(f"node_kernel lists {len(nodes)} kernels, but n_nodes={self.n_nodes}.")
        if not listed and not automatic:
            nodes *= int(self.n_nodes)
        given = self.weight_kernel is not None
        weights = as_kernel(self.weight_kernel) if given else default_weight_kernel(layout)
        constant = all(isinstance(leaf, Constant) for leaf in weights._leaves())
        if any(isinstance(leaf, White) for leaf in weights._leaves()):
            raise ValueError("weight_kernel cannot have a White term. Put it in node_kernel.")
        return NetworkSpec(nodes, automatic and not listed, None if constant else weights, given)

    def _fit(self, data: Data) -> str | None:
        if data.censored is not None:
            raise ValueError("GPRNRegressor does not take censored values.")
        self._warps = resolve_warps(self.warp, data.y, data.names)
        varying, constant = (np.flatnonzero(data.varies == v).tolist() for v in (True, False))
        self.mean_, self.noise_std_ = np.nanmax(data.y, axis=0), np.zeros(len(data.names))
        self._groups = [(constant, ConstantPredictor(self.mean_[constant]))] if constant else []
        self.n_nodes_, self.node_relevance_, self.node_kernels_ = 0, np.empty(0), []
        self.weight_kernel_, self.solver_, self.elbo_ = Constant(), "dense", 0.0
        self.n_iter_, self.converged_, warps = 1, True, [None] * len(data.names)
        trouble = None
        if varying:
            with progress(self.verbose, type(self).__name__) as tick:
                trouble = self._fit_network(data.of_outputs(varying), varying, warps, tick)
        self.warp_ = warps[0] if self._flat else warps
        return trouble

    def _fit_network(
        self, data: Data, varying: list[int], warps: list[Any], tick: Any
    ) -> str | None:
        table, choice = Parameters(), SolverChoice(self.solver, self.n_jobs)
        outputs = Outputs(data.y, data.y_err, [self._warps[j] for j in varying], table)
        binder = Binder(data.schema, data.X, table, sampled=self.inference == "mcmc")
        effort = Effort(self.max_iter, self.tol, patience=8, restart=100, report=tick)
        fit = fit_network(self._spec(data), binder, outputs, choice, effort)
        model, x = fit.model.changed(X=data.X, outputs=outputs), fit.x
        if self.node_kernel is None and self.inference == "vb":
            x = model.normalised(with_wider_amplitudes(fit))
        relevance = model.shares(x)[0].sum(axis=0)
        order = np.argsort(-relevance, kind="stable")
        model = model.on_nodes(order.tolist())
        solver = model.solver(x, choice)
        predictor = NetworkPredictor(model, solver, x[None])
        self.elbo_ = predictor.objective()
        drift = self._drift(data, model, x, predictor)
        self.n_iter_, self.converged_ = sum(effort.counts), fit.converged
        trouble = iteration_trouble(self.converged_, self.max_iter)
        if self.inference == "mcmc":
            model, states, trouble = self._sample(*with_sampled_weights(model, x), choice, tick)
            predictor, x = NetworkPredictor(model, solver, states), np.median(states, axis=0)
        predictor.drift = drift
        self._groups.insert(0, (varying, predictor))
        self.n_nodes_, self.solver_ = len(model.nodes), solver.name
        self.node_relevance_ = relevance[order] / (relevance.sum() or 1.0)
        self.node_kernels_ = [node.fitted(x) for node in model.nodes]
        if isinstance(model.weights, VaryingWeights):
            self.weight_kernel_ = model.weights.kernel.fitted(x)
        offsets, _, noise, _ = model.observation(x)
        self.mean_[varying] = outputs.centre + outputs.unit * offsets
        self.noise_std_[varying] = outputs.unit * np.sqrt(noise)
        for j, warp in zip(varying, outputs.fitted_warps(x), strict=True):
            warps[j] = warp
        return trouble

    def _drift(
        self, data: Data, model: NetworkModel, x: Array, predictor: NetworkPredictor
    ) -> Drift | None:
        """A weight kernel that the user gave is trusted across gaps too."""
        if self.weight_kernel is not None or not np.isnan(data.y).any():
            return None
        binder = Binder(data.schema, data.X, Parameters())
        kernel = binder.bind(drift_kernel(Layout(data.schema, data.X)), normalised=True)
        drift = Drift(model, x, predictor.posterior(0), kernel.terms, binder.table.start)
        return drift if drift.gaps else None

    def _sample(
        self, model: NetworkModel, x: Array, choice: SolverChoice, tick: Any
    ) -> tuple[NetworkModel, Array, str | None]:
        model = anchored(model, x, self.weight_kernel is not None)
        solver = model.solver(x, choice.within(Budget.NETWORK_STEP))
        target, outputs, free = CollapsedTarget(model, solver, x), model.outputs, model.table.free

        def describe(hypers: Array) -> dict[str, Array]:
            xs = align_nodes(model, target.expand(hypers), x)
            named = {
                "mean": outputs.centre + outputs.unit * xs[..., model.offsets],
                "noise_std": outputs.unit * np.exp(xs[..., model.log_noise]),
                "weights": outputs.unit[:, None] * xs[..., model.weights.constant],
            }
            for k, node in enumerate(model.nodes):
                named |= node.named_draws(f"node_{k}", xs, free)
            if isinstance(model.weights, VaryingWeights):
                named |= model.weights.kernel.named_draws("weight_kernel", xs, free)
                named["weight_scales"] = outputs.unit[:, None] * np.exp(
                    xs[..., model.weights.log_scales]
                )
            return named | outputs.named_draws(xs)

        schedule = Schedule(self.n_chains, self.n_warmup, self.n_draws, self.n_jobs, tick)
        samples = sample(
            target, target.initial_metric(), schedule, as_generator(self.random_state), describe
        )
        self.draws_, self.diagnostics_ = describe(samples.hypers), samples.report.as_dict()
        self.converged_ = samples.report.passed
        states = align_nodes(model, target.expand(samples.hypers[samples.kept]), x)
        return model, states, samples.report.trouble()

    def _networks(self) -> list[tuple[Array, NetworkPredictor]]:
        return [
            (np.array(j), group) for j, group in self._groups if isinstance(group, NetworkPredictor)
        ]

    def output_covariance(self, X: ArrayLike, part: str = "predictive") -> Array:
        """Return the covariance of the outputs at each row.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        part : {"predictive", "signal", "noise"}, default="predictive"
            That of a new observation, ``E[W Wᵀ]``, or that of the node and output noise. The last
            two are on the warped scale where there is a warp.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs, n_outputs)
            The covariances; of shape (n_samples,) for a 1-D `y`.
        """
        covariance = self._output_covariance(X, part)
        return covariance[:, 0, 0] if self._flat else covariance

    def _output_covariance(self, X: ArrayLike, part: str) -> Array:
        one_of("predictive", "signal", "noise").check("part", part)
        inputs = self._encode(X)
        out = np.zeros((len(inputs), self.n_outputs_, self.n_outputs_))
        for outputs, network in self._networks():
            with single_threaded_blas():
                out[:, outputs[:, None], outputs] = network.output_covariance(inputs, part)
        return out

    def output_correlation(self, X: ArrayLike, part: str = "predictive") -> Array:
        """Return the correlation of the outputs at each row.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        part : {"predictive", "signal", "noise"}, default="predictive"
            As in `output_covariance`.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs, n_outputs)
            The correlations; of shape (n_samples,) for a 1-D `y`.
        """
        correlation = as_correlation(self._output_covariance(X, part))
        return correlation[:, 0, 0] if self._flat else correlation

    def predict_nodes(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the nodes f, which have no unit, in the order of `node_relevance_`.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        return_std : bool, default=False
            Also return the standard deviations.

        Returns
        -------
        mean : ndarray of shape (n_samples, n_nodes)
            The posterior means, without the node noise.
        std : ndarray of the same shape
            Only with `return_std`.
        """
        inputs = self._encode(X)
        out = np.zeros((2, len(inputs), self.n_nodes_))
        detail = Detail.MOMENTS if return_std else Detail.MEAN
        with single_threaded_blas():
            for _, network in self._networks():
                for rows, means, covariances in network.node_batches(inputs, detail):
                    out[:, rows] = _pooled(means, np.einsum("kk...->k...", covariances).clip(0))
        return tuple(out) if return_std else out[0]

    def predict_weights(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the weights W, in the units of each (warped) output.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            Inputs.
        return_std : bool, default=False
            Also return the standard deviations. Under "vb" the constant part counts as known.

        Returns
        -------
        mean : ndarray of shape (n_samples, n_outputs, n_nodes)
            The posterior means; without the output axis for a 1-D `y`.
        std : ndarray of the same shape
            Only with `return_std`.
        """
        inputs = self._encode(X)
        out = np.zeros((2, len(inputs), self.n_outputs_, self.n_nodes_))
        for outputs, network in self._networks():
            for rows in network.weight_batches(len(inputs)):
                with single_threaded_blas():
                    moments = _pooled(*network.weight_moments(inputs[rows]))
                out[:, rows, outputs] = moments * network.model.outputs.unit[:, None]
        mean, std = self._shaped(out, 2)
        return (mean, std) if return_std else mean


def _pooled(means: Array, variances: Array) -> Array:
    """Turn moments (..., states, n) into the mixture's mean and deviation (2, n, ...)."""
    moments = [means.mean(axis=-2), np.sqrt(means.var(axis=-2) + variances.mean(axis=-2))]
    return np.moveaxis(np.array(moments), -1, 1)
