"""Choose the scale on which a linear term reads each skewed column: as it is, or compressed."""

import numpy as np

from skgprn._runtime import Array, thinned
from skgprn._search.priors import RAW_COLUMN_ODDS
from skgprn.kernels._tails import Tails, long_tails

_LOGARITHM = 4.0  # a compression this much narrower is a logarithm for all but the lowest values
_ROWS = 2000


def linear_tails(X: Array, values: Array) -> Tails | None:
    """Return the compressions under which a ridge regression of `values` fits best.

    All columns start on the scale that suits them best together. Each then changes by itself.
    """
    if (usual := long_tails(X)) is None:
        return None
    narrow = Tails.of(X, usual.places, usual.centres, usual.widths / _LOGARITHM)
    X, values = thinned(X, _ROWS), thinned(values, _ROWS)
    forms = np.array([usual.applied(X), narrow.applied(X), X])
    forms -= forms.mean(axis=1, keepdims=True)
    forms /= np.linalg.norm(forms, axis=1, keepdims=True) + 1e-300
    values, odds = values - values.mean(), np.array([0, 0, RAW_COLUMN_ODDS])

    def costs(misfits: Array) -> Array:
        return len(X) / 2 * np.log(misfits + 1e-300) + odds

    ridge = np.eye(X.shape[1]) * X.shape[1] / len(X) / 10
    slopes = np.linalg.solve(forms.mT @ forms + ridge, forms.mT @ values[:, None])[:, :, 0]
    residuals = values - np.einsum("fnd,fd->fn", forms, slopes)
    first = costs(residuals @ values).argmin()
    residual, chosen = residuals[first], []
    for j in usual.places:
        partial = residual + slopes[first, j] * forms[first, :, j]
        own = forms[:, :, j] @ partial
        chosen.append(form := costs(partial @ partial - own**2).argmin())
        residual = partial - own[form] * forms[form, :, j]
    kept = np.array(chosen) < 2
    picked = Tails(*(np.where(chosen, b, a)[kept] for a, b in zip(usual, narrow, strict=True)))
    return picked if kept.any() else None
