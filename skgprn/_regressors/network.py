"""Gaussian process regression networks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from skgprn._arrays import Array
from skgprn._inputs.copies import without_copies
from skgprn._inputs.data import Data
from skgprn._inputs.settings import AUTO, integer, one_of
from skgprn._model.network.observers import Observer
from skgprn._model.network.weights import VaryingWeights
from skgprn._predictive.base import Detail
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.covariances import as_correlation
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.network import parts
from skgprn._predictive.network.predictor import NetworkPredictor
from skgprn._regressors.base import Regressor
from skgprn._regressors.docstrings import call_docstring, estimator_docstring
from skgprn._regressors.fitting import Fits
from skgprn._regressors.network_summary import network_lines
from skgprn._regressors.specs import for_each_output, single_gp_specs
from skgprn._search.network.fit import fit_network
from skgprn._search.network.spec import NetworkSpec
from skgprn._search.spec import Options
from skgprn._seeds import Seed
from skgprn._streams.resume import relearned
from skgprn._streams.stream import Groups
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Constant, Kernel, White
from skgprn.kernels._base import as_kernel, as_kernels
from skgprn.kernels._library import check_signal
from skgprn.likelihoods import (
    Gaussian,
    Likelihood,
    StudentT,
)
from skgprn.warps import Warp


@estimator_docstring
class GPRNRegressor(Regressor):
    """Many outputs, whose signal and noise correlations change with the input.

    The model is ``y(x) = μ + W(x) (f(x) + node noise) + g(x) + output noise``, where the shared
    nodes f and the weights W are independent GPs (Wilson, Knowles and Ghahramani 2012), and each
    output may have a private GP g. The fit adds sharing and changing weights only where the data
    show them, so separate GPs are one of its limits.

    Parameters
    ----------
    n_nodes : int or "auto", default="auto"
        The number of nodes. "auto" weighs a node for each output against a few shared ones.
    node_kernel : kernel or list of kernels, default=None
        One kernel, copied for each node, or one per node. With few nodes its overall amplitude is
        held, since the weights carry it. None chooses the terms from the data.
    weight_kernel : kernel, default=None
        The kernel of the weights' deviations from a constant; ``Constant()`` allows none. None is
        a smooth kernel, or a rough one for the size of the noise along one column, and is kept
        only if it raises the bound.
    private_kernel : kernel, "auto" or None, default="auto"
        The kernel of each output's own GP, which is kept only if it raises the bound. "auto" is as
        for :class:`GPRegressor`. None allows none, which is the published model.
    likelihood : str, Likelihood, list or dict, default="auto"
        As for :class:`GPRegressor`: one for all outputs, a list, or a dict by output name. "auto"
        reads each output's support and tails, unless a node or private kernel is given.
        "student_t" for all outputs has one random scale for each row.
    warp : {"auto", "log", "asinh", "boxcox", "tanh"}, Warp, None, list or dict, default="auto"
        Model this transformation of the outputs, or one for each. "auto" is as for
        :class:`GPRegressor`.
    inference : {"vb", "mcmc"}, default="vb"
        EM and variational Bayes, or sampling from the network that they chose.
    $solver
    max_iter : int, default=1000
        The most iterations in one run of the optimiser.
    tol : float, default=0.1
        A run ends when eight iterations gain less than this, in nats per 1,000 values.
    $chains
    $running

    Attributes
    ----------
    n_nodes_ : int
        The number of shared nodes, which may be 0. Where predictions average rival networks, all
        attributes describe the most probable.
    node_relevance_ : ndarray of shape (n_nodes,)
        Each node's share of the signal, largest first; 0 for a node of noise alone.
    node_kernels_ : list of kernels
        The nodes' fitted kernels, each with its noise as a `White` term.
    weight_kernel_ : kernel
        The fitted kernel of the weights; ``Constant()`` if they do not change.
    private_kernels_ : list of kernels or None
        Each output's private kernel, in its units; None if it has no private GP.
    volatility_kernel_ : kernel or None
        The kernel of the logarithm of the noise variance, if that follows a rough GP.
    likelihood_ : list of Likelihood
        Each output's noise, with its learned values.
    mean_, noise_std_ : ndarray of shape (n_outputs,)
        μ and the output noise, on the warped scale where there is a warp. With a node for each
        output, nearly all the noise is that of the nodes.
    warp_ : Warp, None or list
        The fitted warps; None where an output needs none.
    elbo_ : float
        The log evidence or a bound on it, in the units of `y`.
    $fitted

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
    _rules = Regressor._rules | {"n_nodes": AUTO | integer(1), "inference": one_of("vb", "mcmc")}

    def __init__(
        self,
        n_nodes: int | str = "auto",
        *,
        node_kernel: Any = None,
        weight_kernel: Any = None,
        private_kernel: Any = "auto",
        likelihood: Any = "auto",
        warp: Any = "auto",
        inference: str = "vb",
        solver: str = "auto",
        max_iter: int = 1000,
        tol: float = 0.1,
        n_chains: int = 2,
        n_warmup: int = 120,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_nodes = n_nodes
        self.node_kernel = node_kernel
        self.weight_kernel = weight_kernel
        self.private_kernel = private_kernel
        self.likelihood = likelihood
        self.warp = warp
        self.inference = inference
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
        kernels = self.node_kernel, self.weight_kernel, self._private_kernel()
        return [kernel for given in kernels for kernel in as_kernels(given)]

    def _private_kernel(self) -> Kernel | None:
        """Return the private GPs' kernel, if the user gave one."""
        if isinstance(self.private_kernel, str) and self.private_kernel != "auto":
            raise ValueError(
                f'private_kernel must be "auto", None or a kernel; got {self.private_kernel!r}.'
            )
        if self.private_kernel in ("auto", None):
            return None
        return check_signal(as_kernel(self.private_kernel), "private_kernel")

    def _spec(self, data: Data) -> NetworkSpec:
        nodes = [check_signal(kernel, "node_kernel") for kernel in as_kernels(self.node_kernel)]
        n_nodes = None if self.n_nodes == "auto" else int(self.n_nodes)
        if isinstance(self.node_kernel, list | tuple):
            if n_nodes not in (None, len(nodes)):
                raise ValueError(f"node_kernel lists {len(nodes)} kernels, but n_nodes={n_nodes}.")
            n_nodes = len(nodes)
        weights = None if self.weight_kernel is None else as_kernel(self.weight_kernel)
        if weights and weights._has(White):
            raise ValueError("weight_kernel cannot have a White term. Put it in node_kernel.")
        private = self._private_kernel()
        kernels = [private] if private else nodes[:1]
        likelihoods = for_each_output(self.likelihood, data.names, "likelihood")
        outputs = [
            replace(spec, open_warp=False) if isinstance(spec.likelihood, StudentT) else spec
            for spec in single_gp_specs(data, kernels, likelihoods, self.warp, not kernels)
        ]
        for_each = isinstance(self.likelihood, list | tuple | dict)
        return NetworkSpec(
            n_nodes=n_nodes,
            node_kernels=nodes,
            weight_kernel=weights,
            has_private=self.private_kernel is not None,
            all_private=private is not None,
            outputs=outputs,
            scales_rows=isinstance(outputs[0].likelihood, StudentT) and not for_each,
            sampled=self.inference == "mcmc",
        )

    def _fit(self, data: Data, options: Options, previous: Groups | None) -> tuple[Fits, list]:
        spec = self._spec(data)
        self._take_specs(spec.outputs, data)
        look = not spec.node_kernels and all(own.additive for own in spec.outputs)
        data, self._copies = without_copies(data.of_outputs([*range(len(data.names))]), look)
        if previous:
            fits = [(j, relearned(old, data.of_columns(j), options, True)) for j, old in previous]
            codes = np.zeros(data.y.shape, bool)
        else:
            fits, codes = fit_network(spec, data, options, self._generator())
        rows = np.asarray(data.rows)
        self._codes = [rows[column] for column in codes.T]
        return fits, [rows[column] for column in (~np.isnan(data.y) & ~codes).T]

    def _describe(self, fits: Fits) -> None:
        self.elbo_ = sum(fit.evidence for _, fit in fits)
        self.n_nodes_, self.node_relevance_, self.node_kernels_ = 0, np.empty(0), list[Kernel]()
        self.weight_kernel_, self.volatility_kernel_ = Constant(), None
        described: dict[int, _Output] = {}
        for outputs, fit in fits:
            top = fit.predictor.most_probable
            if isinstance(top, NetworkPredictor):
                self._describe_nodes(top)
                described |= zip(outputs, _outputs_of(top), strict=True)
            else:
                described[outputs[0]] = _output_alone(top)
        means, likelihoods, kernels, warps = zip(
            *(described[j] for j in sorted(described)), strict=True
        )
        self.mean_, self.likelihood_ = np.array(means), list(likelihoods)
        self.noise_std_ = np.array(
            [likelihood.values_.get("noise", 0.0) for likelihood in likelihoods]
        )
        self.private_kernels_ = list(kernels)
        self.warp_ = warps[0] if self._flat else list(warps)

    def _describe_nodes(self, network: NetworkPredictor) -> None:
        model, x = network.model, network.x
        signal = model.shares(x)[0].sum(axis=0)
        self.n_nodes_, self.node_relevance_ = len(model.nodes), signal / (signal.sum() or 1.0)
        self.node_kernels_ = [node.fitted(x) for node in model.nodes]
        if isinstance(model.weights, VaryingWeights):
            self.weight_kernel_ = model.weights.kernel.fitted(x)
        if volatility := model.noise.volatility:
            self.volatility_kernel_ = volatility.model.kernel.fitted(volatility.x)

    def _summary_lines(self, outputs: list[int], predictor: Any) -> Iterator[str]:
        return network_lines(self, outputs, predictor)

    def _networks(self, X: Array) -> list[tuple[list[int], NetworkPredictor]]:
        """Return the most probable network with its outputs, unless they share nothing."""
        tops = [
            (outputs, predictor.most_probable) for outputs, predictor in self._groups_for(len(X))
        ]
        return [(outputs, top) for outputs, top in tops if isinstance(top, NetworkPredictor)]

    @call_docstring
    def output_covariance(self, X: ArrayLike, part: str = "predictive") -> Array:
        """Return the covariance of the outputs at each row.

        Parameters
        ----------
        $X
        part : {"predictive", "signal", "noise"}, default="predictive"
            That of a new observation, ``E[W Wᵀ]`` plus the private GPs' variances, or that of the
            node and output noise. The last two describe the most probable network, on the warped
            scale where there is a warp.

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
        with single_threaded_blas():
            for outputs, predictor in self._groups_for(len(inputs)):
                covariance = parts.output_covariance(predictor, inputs, part)
                out[:, np.array(outputs)[:, None], outputs] = covariance
        return out

    @call_docstring
    def output_correlation(self, X: ArrayLike, part: str = "predictive") -> Array:
        """Return the correlation of the outputs at each row.

        Parameters
        ----------
        $X
        part : {"predictive", "signal", "noise"}, default="predictive"
            As in `output_covariance`.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs, n_outputs)
            The correlations; of shape (n_samples,) for a 1-D `y`.
        """
        correlation = as_correlation(self._output_covariance(X, part))
        return correlation[:, 0, 0] if self._flat else correlation

    @call_docstring
    def predict_nodes(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the nodes f, which have no unit, in the order of `node_relevance_`.

        Parameters
        ----------
        $X
        $return_std

        Returns
        -------
        mean : ndarray of shape (n_samples, n_nodes)
            The posterior means, without the node noise.
        $std
        """
        inputs = self._encode(X)
        out = np.zeros((2, len(inputs), self.n_nodes_))
        detail = Detail.MOMENTS if return_std else Detail.MEAN
        with single_threaded_blas():
            for _, network in self._networks(inputs):
                out = parts.node_moments(network, inputs, detail)
        return tuple(out) if return_std else out[0]

    @call_docstring
    def predict_weights(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the weights W, in the units of each (warped) output.

        Parameters
        ----------
        $X
        return_std : bool, default=False
            Also return the standard deviations.

        Returns
        -------
        mean : ndarray of shape (n_samples, n_outputs, n_nodes)
            The posterior means; without the output axis for a 1-D `y`.
        $std
        """
        inputs = self._encode(X)
        out = np.zeros((2, len(inputs), self.n_outputs_, self.n_nodes_))
        with single_threaded_blas():
            for outputs, network in self._networks(inputs):
                out[:, :, outputs] = parts.weight_moments(network, inputs)
        return self._with_std(out, return_std)


class _Output(NamedTuple):
    """One output's entries of the fitted attributes."""

    mean: float
    likelihood: Likelihood
    private_kernel: Kernel | None = None
    warp: Warp | None = None


def _output_alone(gp: LatentPredictor | ConstantPredictor) -> _Output:
    if isinstance(gp, ConstantPredictor):
        return _Output(gp.values[0], Gaussian()._fitted({"noise": 0.0}, 1.0))
    outputs, kernel = gp.model.outputs, gp.model.kernels[0].fitted(gp.x)
    return _Output(outputs.centre[0], gp.fitted_likelihood, kernel, outputs.fitted_warps(gp.x)[0])


def _outputs_of(network: NetworkPredictor) -> Iterator[_Output]:
    model, x = network.model, network.x
    outputs, noise = model.outputs, model.noise
    offsets, _, variances, _ = model.observation(x)
    for j, warp in enumerate(outputs.fitted_warps(x)):
        observer = noise.observers.get(j, Observer(Gaussian(outputs.supports.get(j))))
        likelihood, values = observer.likelihood, dict(observer.values)
        if observer.additive:
            values["noise"] = np.hypot(values["noise"], np.sqrt(variances[j]))
        if noise.dof < np.inf:
            likelihood, values["dof"] = StudentT(None if noise.learns_dof else noise.dof), noise.dof
        mean = outputs.centre[j] + outputs.unit[j] * offsets[j]
        kernel = parts.private_kernel(network, j, x)
        yield _Output(mean, likelihood._fitted(values, outputs.unit[j]), kernel, warp)
