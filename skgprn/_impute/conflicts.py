"""Condition on rows that may break a relation which held almost exactly in the training data.

One example is a patient who is recorded at the wrong hospital. The Gaussian's slopes on such a
break are sampling noise divided by almost no variance, so its fills would be absurd. Instead, a row
is allowed a tiny prior chance that all its cells have further independent noise.
"""

import numpy as np

from skgprn._impute.conditioning import Conditional, Mixture, condition
from skgprn._runtime import Array

_ODDS = 50.0  # nats against that: more than a break of ten deviations
_GIANT = 10.0  # further odds for each nat that a row costs anyway: a giant's noise is large too
_FAR = 4.0  # deviations within which a row's fills are harmless, and it needs no second look


def condition_robustly(mixture: Mixture, rows: Array, with_variances: bool = False) -> Conditional:
    """As `condition`, but with the further noise for the rows that it explains better."""
    given = condition(mixture, rows, with_variances)
    is_far = (np.abs(given.residuals) > _FAR) & np.isnan(rows)
    if len(far := np.flatnonzero(is_far.any(axis=(0, 2)))):
        other = condition(mixture.with_noise, rows[far], with_variances)
        needed = _ODDS + _GIANT * np.abs(other.log_density)
        better = other.log_density > given.log_density[far] + needed
        for own, new in zip(given[1 : 3 + with_variances], other[1:], strict=False):
            own[:, far[better]] = new[:, better]
    return given
