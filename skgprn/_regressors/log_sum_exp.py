"""Neal's log-sum-exp of latent GPs."""

from typing import Any

from skgprn._inputs.settings import AUTO, NOT_ZERO, integer
from skgprn._regressors.latent import ComponentRegressor
from skgprn._regressors.shared_fit import Fitted
from skgprn._runtime import Seed
from skgprn._search.spec import Spec
from skgprn.links import Link, LogSumExp


class LogSumExpGPRegressor(ComponentRegressor):
    """Sudden events on a smooth background, for measurements and counts.

    The function is ``η log Σ exp(F_k(x) / η)``, a soft maximum of independent GPs (Neal 2005). For
    counts it is the log rate, so with η = 1 the expected count is a sum of causes. This is
    :class:`LatentGPRegressor` with that link.

    Parameters
    ----------
    n_components : int, default=2
        The number of GPs. One gives a plain latent GP. A list of `kernels` sets it.
    kernels : kernel or list of kernels, default=None
        One kernel, copied for each component, or one per component. Amplitudes are in the units
        of `y`, or of the log rate. None is a smooth background and events of a learned length. With
        a date column the background is a trend and calendar cycles, and labels make a panel.
    likelihood : str or Likelihood, default="gaussian"
        The distribution of an observation: "gaussian", "student_t", "poisson",
        "negative_binomial", or an object from :mod:`skgprn.likelihoods`.
    scale : float or "auto", default="auto"
        η, in the units of `y`; a negative one makes the events dips. "auto" learns it with its
        sign for measurements, and is 1 for counts.
    exposure : str or int, default=None
        The column of `X` that multiplies the expected count. It is no input to the kernels.
    inference : {"ep", "mcmc"}, default="ep"
        Expectation propagation, or sampling from where that ends.
    solver : {"auto", "dense", "markov", "neighbors", "low_rank"}, default="auto"
        The linear algebra; see :ref:`solvers`.
    max_iter : int, default=500
        The most sweeps of expectation propagation.
    tol : float, default=0.03
        The fit ends when its sites have settled, and a step gains less than this in nats per
        1,000 rows.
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
        Seeds the chains. The "ep" fit is deterministic.

    Attributes
    ----------
    kernels_ : list of kernels
        The components' fitted kernels, the background first. Under sampling, posterior medians.
    scale_ : float
        η.
    link_ : Link
        The fitted link.
    likelihood_ : Likelihood
        The fitted likelihood, with its learned `values_`.
    solver_ : str
        The solver in use.
    log_marginal_likelihood_ : float
        The log evidence, in the units of `y`, as expectation propagation gives it.
    n_iter_ : int
        The sweeps, over all starts.
    converged_ : bool
        Whether the sweeps settled, or under sampling the diagnostics passed.
    diagnostics_ : dict
        Under sampling: ``max_rhat``, ``min_ess``, ``n_divergent``, ``worst`` and ``n_draws``.
    draws_ : dict of ndarray of shape (chain, draw, ...)
        Under sampling: the hyperparameters' draws by name.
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
    >>> model = LogSumExpGPRegressor().fit(X, y)
    >>> background, events = model.predict_components([[0.0], [-2.0]]).T
    >>> events > background
    array([False,  True])
    """

    _rules = ComponentRegressor._rules | {"n_components": integer(1), "scale": AUTO | NOT_ZERO}

    def __init__(
        self,
        n_components: int = 2,
        *,
        kernels: Any = None,
        likelihood: Any = "gaussian",
        scale: float | str = "auto",
        exposure: str | int | None = None,
        inference: str = "ep",
        solver: str = "auto",
        max_iter: int = 500,
        tol: float = 0.03,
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

    def _link(self) -> tuple[Link, int]:
        if not isinstance(self.kernels, list | tuple):
            return LogSumExp(self.scale), self.n_components
        if not self.kernels or self.n_components not in (2, len(self.kernels)):
            raise ValueError(
                f"kernels lists {len(self.kernels)} kernels, but n_components={self.n_components}."
            )
        return LogSumExp(self.scale), len(self.kernels)

    def _describe(self, specs: list[Spec], fits: list[Fitted]) -> None:
        super()._describe(specs, fits)
        scale = getattr(self.link_, "scale", self.scale)
        self.scale_ = 1.0 if scale == "auto" else float(scale)
