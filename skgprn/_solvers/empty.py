"""The solver for no latents at all, as in a network whose nodes are noise alone."""

from functools import partial

from skgprn._solvers.nodewise import NodewiseSolver

EmptySolver = partial(NodewiseSolver, solvers=[])
