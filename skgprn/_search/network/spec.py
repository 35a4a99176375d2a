"""The model of a network, and the settings that every step of its search shares."""

from dataclasses import dataclass, replace

from skgprn._inference.optimise import Limits
from skgprn._search.effort import QUICK_ROWS
from skgprn._search.layout import Layout
from skgprn._search.spec import Spec
from skgprn._solvers.selection import Budget, SolverChoice
from skgprn.kernels import Constant, Kernel
from skgprn.kernels._binding import Binder


@dataclass(frozen=True)
class NetworkSpec:
    """The model of a network. None, or no kernels, leaves the choice to the search.

    `node_kernels` has one for each node, or one for all. `outputs` has each output's model by
    itself. With `all_private`, every output of a network with few nodes gets a private GP. With
    `scales_rows`, the outputs' Student-t noise has one scale for each row.
    """

    n_nodes: int | None
    node_kernels: list[Kernel]
    weight_kernel: Kernel | None
    has_private: bool
    all_private: bool
    outputs: list[Spec]
    scales_rows: bool
    sampled: bool

    @property
    def may_vary(self) -> bool:
        """Whether the weights may change with the input."""
        return self.weight_kernel is None or not self.weight_kernel._is_only(Constant)

    @property
    def must_vary(self) -> bool:
        """Whether the user gave a kernel under which the weights change."""
        return self.weight_kernel is not None and self.may_vary

    @property
    def may_be_volatile(self) -> bool:
        """Whether the size of the noise may follow a GP, which the default weights allow."""
        return self.weight_kernel is None

    @property
    def is_open(self) -> bool:
        """Whether the search chooses the structure, from a node for each output to no network."""
        return self.n_nodes is None and self.has_private and not self.must_vary


@dataclass(frozen=True)
class NetworkSearch:
    """The settings that every step of a network's search shares.

    `binder` has the table of hyperparameters. `most_nodes` is the most nodes to start with, or None
    if their number is fixed.
    """

    spec: NetworkSpec
    layout: Layout
    binder: Binder
    choice: SolverChoice
    limits: Limits
    most_nodes: int | None = None
    budget: Budget = Budget.NETWORK_STEP

    @property
    def quick(self) -> SolverChoice:
        """The solvers for the steps of the search. A long series keeps to the Markov solver."""
        n, d = self.layout.X.shape
        return replace(self.choice, budget=self.budget, states_only=n > QUICK_ROWS and d == 1)
