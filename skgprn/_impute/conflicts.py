"""Condition on rows that may break a relation which held almost exactly in the training data.

One example is a patient who is recorded at the wrong hospital. The Gaussian's slopes on such a
break are sampling noise divided by almost no variance, so its fills would be absurd. Instead, a row
is allowed a tiny prior chance that all its cells have further independent noise.
"""

import numpy as np

from skgprn._arrays import Array
from skgprn._impute.conditioning import Conditional, Mixture, condition

_LOG_ODDS = 50.0  # against the further noise; more than a break of ten deviations costs
# The log odds rise by this for each nat that the row costs anyway, as extreme rows are noisy too.
_LOG_ODDS_PER_NAT = 10.0
_FAR = 4.0  # deviations; a row whose fills are all nearer than this is not tested


def condition_robustly(
    mixture: Mixture, rows: Array, with_variances: bool = False, joint: slice = slice(0, 0)
) -> tuple[Conditional, Array]:
    """Return what `condition` does, and whether each row breaks a relation.

    The responsibilities and the moments of such a row are those under `mixture.with_noise`.
    """
    given, broken = condition(mixture, rows, with_variances, joint), np.zeros(len(rows), bool)
    is_far = (np.abs(given.residuals) > _FAR) & np.isnan(rows)
    if len(far := np.flatnonzero(is_far.any(axis=(0, 2)))):
        noisy = condition(mixture.with_noise, rows[far], with_variances, joint)
        needed = _LOG_ODDS + _LOG_ODDS_PER_NAT * np.abs(noisy.log_density)
        broken[far] = better = noisy.log_density > given.log_density[far] + needed
        given.responsibilities[:, broken] = noisy.responsibilities[:, better]
        given.residuals[:, broken] = noisy.residuals[:, better]
        given.covariances[:, broken] = noisy.covariances[:, better]
        if with_variances:
            given.variances[:, broken] = noisy.variances[:, better]
    return given, broken
