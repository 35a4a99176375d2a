"""What an estimator asks the search for: which model, and how to compute it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from skgprn._inference.mcmc.chains import Schedule
from skgprn._inference.optimise import Limits
from skgprn._solvers.selection import SolverChoice
from skgprn.kernels import Kernel
from skgprn.likelihoods import (
    Likelihood,
    Support,
    _Counts,
    _ScaleMixture,
)
from skgprn.links import Link
from skgprn.warps import Warp


@dataclass(frozen=True)
class Spec:
    """The model of one output.

    `kernels` is empty for the defaults, and `likelihood` None to choose the noise from y. `hold`
    fixes the hyperparameters that were given, and `sampled` asks for proper priors. `open_warp`
    adds rivals under a learned warp. A model that `has_components` reports its latents to the user,
    and so is not averaged with rivals.
    """

    link: Link
    n_latents: int
    kernels: list[Kernel]
    likelihood: Likelihood | None
    warp: Warp | None = None
    exposure: int | None = None
    hold: bool = False
    sampled: bool = False
    has_components: bool = False
    open_warp: bool = False
    is_start: bool = False  # whether the fit only starts a network, and so needs no rivals
    is_brief: bool = False  # whether to try one start only, as a network has very many outputs
    wanders: bool = False  # whether the default background of events has a moving level
    series_noise: bool = False  # whether each series of a panel may have its own noise scale
    found_support: Support | None = None  # read from y, if `likelihood` is None

    @property
    def additive(self) -> bool:
        """Whether y is the link's value plus noise, unlike a count."""
        return self.likelihood is None or isinstance(self.likelihood, _ScaleMixture)

    @property
    def support(self) -> Support | None:
        return self.found_support or getattr(self.likelihood, "support", None)

    @property
    def holds_signal(self) -> bool:
        """Whether the user set an amplitude, so that even equal readings may hide a signal."""
        addends = (addend for kernel in self.kernels for addend in kernel._addends())
        return self.hold or not all(addend._learns_amplitude() for addend in addends)

    @property
    def counts(self) -> bool:
        return isinstance(self.likelihood, _Counts)


@dataclass(frozen=True)
class Options:
    """An estimator's arguments of these names. `title` is that of the progress bar, if any."""

    solver: str
    max_iter: int
    tol: float
    n_chains: int
    n_warmup: int
    n_draws: int | str
    n_jobs: int | None
    title: str | None

    @property
    def choice(self) -> SolverChoice:
        """The user's choice of solver."""
        return SolverChoice(self.solver, self.n_jobs)

    @contextmanager
    def limits(self, network: bool = False) -> Iterator[Limits]:
        """Yield the optimiser's limits, which count its iterations on the bar."""
        limits = Limits(self.max_iter, self.tol)
        if network:  # its many parameters make progress uneven, and change scale on the way
            limits = replace(limits, patience=8, restart=100)
        if self.title is None:
            yield limits
            return
        from tqdm.auto import tqdm  # slow to import

        with tqdm(desc=self.title, unit=" iterations", disable=sys.stderr is None) as bar:
            yield replace(limits, report=bar.update)

    def schedule(self, limits: Limits) -> Schedule:
        """Return the sampler's settings, which report to the same progress bar as `limits`."""
        return Schedule(self.n_chains, self.n_warmup, self.n_draws, self.n_jobs, limits.report)
