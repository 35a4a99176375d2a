"""The general model: several latent GPs, a link and a likelihood."""

import warnings
from typing import Any

from numpy.typing import ArrayLike
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags

from skgprn._arrays import Array
from skgprn._inputs.data import Data
from skgprn._inputs.settings import integer, one_of
from skgprn._predictive.components import component_moments, sample_components
from skgprn._predictive.latent import LatentPredictor
from skgprn._regressors.docstrings import call_docstring, estimator_docstring
from skgprn._regressors.fitting import Fits
from skgprn._regressors.per_output import PerOutputRegressor
from skgprn._regressors.specs import as_likelihood, as_link
from skgprn._search.spec import Spec
from skgprn._seeds import Seed, as_generator
from skgprn._threads import single_threaded_blas
from skgprn.kernels import Kernel, White
from skgprn.kernels._base import as_kernels
from skgprn.kernels._library import check_signal
from skgprn.links import Link, LogSumExp, Sum


class ComponentRegressor(PerOutputRegressor):
    """One output, whose latents users can ask for."""

    _rules = PerOutputRegressor._rules | {"inference": one_of("ep", "mcmc")}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _given_kernels(self) -> list[Kernel]:
        return [check_signal(kernel, "Each kernel") for kernel in as_kernels(self.kernels)]

    def _link(self) -> tuple[Link, int]:
        """Return the link and the number of latents."""
        raise NotImplementedError

    def _specs(self, data: Data) -> list[Spec]:
        if len(data.names) > 1:
            raise ValueError(
                f"{type(self).__name__} models one output, but y has {len(data.names)}. Fit one "
                "model to each, as sklearn.multioutput.MultiOutputRegressor does."
            )
        if not self._flat:
            message = "A column-vector y was passed when a 1d array was expected. Use y.ravel()."
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        self._flat = True
        link, count = self._link()
        link._check_count(count)
        if count == 1 and isinstance(link, LogSumExp):
            link = Sum()
        kernels = self._given_kernels()
        kernels *= count // max(len(kernels), 1)
        likelihood = as_likelihood(self.likelihood, kernels)
        wanders = getattr(self, "background", None) == "wandering"
        return [Spec(link, count, kernels, likelihood, has_components=True, wanders=wanders)]

    def _describe(self, fits: Fits) -> None:
        super()._describe(fits)
        self.link_, count = self._link()
        self.kernels_ = [White(0.0) for _ in range(count)]
        if isinstance(gp := fits[0][1].predictor, LatentPredictor):
            self.kernels_ = [kernel.fitted(gp.x) for kernel in gp.model.kernels]
            self.link_ = gp.model.link._fitted(gp.x[gp.model.link_slots])

    @call_docstring
    def predict_components(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the latent functions, without their noise.

        Under the log-sum-exp link the steadiest comes first, and for counts they are expected
        counts that add up to `predict`, negative in a dip. Otherwise they go into the link.

        Parameters
        ----------
        $X
        $return_std

        Returns
        -------
        mean : ndarray of shape (n_samples, n_components)
            The posterior means.
        $std
        """
        inputs, predictor = self._encode(X), self._groups[0][1]
        with single_threaded_blas():
            if isinstance(predictor, LatentPredictor):
                mean, std = component_moments(predictor, inputs)
            else:
                mean, std = predictor.moments(inputs, False).repeat(len(self.kernels_), axis=2)
        return (mean, std) if return_std else mean

    @call_docstring
    def sample_components(
        self, X: ArrayLike, n_samples: int = 1, random_state: Seed = None
    ) -> Array:
        """Draw the components of `predict_components`, jointly over the rows.

        Parameters
        ----------
        $draws

        Returns
        -------
        ndarray of shape (n_rows, n_components, n_samples)
            The draws.
        """
        inputs, rng, predictor = self._encode(X), as_generator(random_state), self._groups[0][1]
        integer(1).check("n_samples", n_samples)
        if not isinstance(predictor, LatentPredictor):
            return self.predict_components(X)[:, :, None].repeat(n_samples, axis=2)
        with single_threaded_blas():
            return sample_components(predictor, inputs, n_samples, rng).transpose(2, 0, 1)


@estimator_docstring
class LatentGPRegressor(ComponentRegressor):
    """Several independent GPs, a link that combines them in each row, and any likelihood.

    The model is ``y ~ likelihood(link(F_1(x), ..., F_K(x)))``. Each latent has a learned constant
    mean.

    Parameters
    ----------
    link : Link, callable or None, default=None
        From :mod:`skgprn.links`, or a NumPy function of up to four arrays, in the units of `y` or
        of the log rate. None is their sum.
    kernels : kernel or list of kernels, default=None
        One for each latent; a function as `link` needs them. None is one default kernel for a sum,
        and two for the other links.
    likelihood : str or Likelihood, default="gaussian"
        From :mod:`skgprn.likelihoods`, its name, or a subclass of your own.
    exposure : str or int, default=None
        The column of `X` whose logarithm is added to the link's value, so that it multiplies an
        expected count. It is no input to the kernels.
    inference : {"ep", "mcmc"}, default="ep"
        Expectation propagation, or sampling from where that ends.
    $solver
    $ep_limits
    $chains
    $running

    Attributes
    ----------
    kernels_ : list of kernels
        The latents' fitted kernels. Under sampling, posterior medians.
    $components
    $fitted

    Examples
    --------
    A burst of waves under an envelope.

    >>> import numpy as np
    >>> from skgprn import LatentGPRegressor
    >>> from skgprn.kernels import RBF
    >>> X = np.linspace(0, 10, 200)[:, None]
    >>> y = np.sin(6 * X[:, 0]) * np.exp(-((X[:, 0] - 5) ** 2) / 2)
    >>> y += np.random.default_rng(0).normal(0, 0.05, 200)
    >>> model = LatentGPRegressor(lambda a, b: a * np.exp(b), kernels=[RBF(0.3), RBF(2.0)])
    >>> envelope = model.fit(X, y).predict_components([[1.0], [5.0]])[:, 1]
    >>> print(envelope[1] > envelope[0] + 2)
    True
    """

    def __init__(
        self,
        link: Any = None,
        *,
        kernels: Any = None,
        likelihood: Any = "gaussian",
        exposure: str | int | None = None,
        inference: str = "ep",
        solver: str = "auto",
        max_iter: int = 500,
        tol: float = 0.03,
        n_chains: int = 2,
        n_warmup: int = 120,
        n_draws: int | str = "auto",
        n_jobs: int | None = None,
        warm_start: bool = False,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.link = link
        self.kernels = kernels
        self.likelihood = likelihood
        self.exposure = exposure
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

    def _link(self) -> tuple[Link, int]:
        link = as_link(self.link)
        count = len(self._given_kernels()) if self.kernels is not None else link._default_latents
        if not count:
            raise ValueError(f"The link {link!r} needs kernels: a list with one for each latent.")
        return link, count
