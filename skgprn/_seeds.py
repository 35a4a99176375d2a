"""Read a `random_state`."""

from typing import TypeAlias

import numpy as np
from sklearn.utils import check_random_state

Seed: TypeAlias = int | np.random.RandomState | np.random.Generator | None


def as_generator(random_state: Seed) -> np.random.Generator:
    """Return a generator that can `spawn`. None draws its seed from NumPy's global stream."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(check_random_state(random_state).randint(2**31, size=4))
    return np.random.default_rng(random_state)
