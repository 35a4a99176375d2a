"""The regressors whose outputs each have a latent model. A subclass only says which."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import Tags

from skgprn._arrays import Array
from skgprn._inputs.copies import without_copies
from skgprn._inputs.data import Data
from skgprn._parallel import parallel_map
from skgprn._predictive.latent import LatentPredictor
from skgprn._regressors.base import Regressor
from skgprn._regressors.fitting import Fits
from skgprn._regressors.specs import LIKELIHOODS
from skgprn._search.fit import fit_outputs
from skgprn._search.spec import Options, Spec
from skgprn._streams.resume import relearned
from skgprn._streams.stream import Groups
from skgprn.likelihoods import _Counts


class PerOutputRegressor(Regressor):
    _exposure: int | None

    def __sklearn_tags__(self) -> Tags:
        tags, named = super().__sklearn_tags__(), isinstance(self.likelihood, str)
        kind = LIKELIHOODS.get(self.likelihood, object) if named else type(self.likelihood)
        tags.target_tags.positive_only = issubclass(kind, _Counts)
        return tags

    def _specs(self, data: Data) -> list[Spec]:
        """Return the model of each output."""
        raise NotImplementedError

    def _fit(self, data: Data, options: Options, previous: Groups | None) -> tuple[Fits, list]:
        specs, sampled = self._specs(data), self.inference == "mcmc"
        self._exposure = self._locate_exposure(specs[0], data)
        self._check_exposure(data.X)
        self._take_specs(specs, data)
        columns, self._copies = [data.of_outputs([j]) for j in range(len(specs))], []
        for j, spec in enumerate(specs):
            columns[j], copies = without_copies(columns[j], spec.additive and not spec.kernels)
            self._copies += copies
        if previous:
            each = replace(options, n_jobs=1) if specs[1:] else options
            tasks = [(old, columns[j], each, False) for (j,), old in previous]
            fits = list(parallel_map(relearned, tasks, self.n_jobs))
        else:
            specs = [replace(spec, exposure=self._exposure, sampled=sampled) for spec in specs]
            fits = fit_outputs(specs, columns, options, self._generator())
        self._codes, rows = [fit.codes for fit in fits], [np.asarray(own.rows) for own in columns]
        rows = [own[~np.isin(own, codes)] for own, codes in zip(rows, self._codes, strict=True)]
        return [([j], fit) for j, fit in enumerate(fits)], rows

    def _describe(self, fits: Fits) -> None:
        self.log_marginal_likelihood_ = sum(fit.evidence for _, fit in fits)
        self.likelihood_ = self._each(fits, lambda gp: gp.fitted_likelihood, self._likelihoods[0])

    def _each(self, fits: Fits, read: Callable[[LatentPredictor], Any], constant: Any) -> Any:
        """Read something from each output's most probable model; a constant output has none."""
        gps = [fit.predictor.most_probable for _, fit in fits]
        values = [read(gp) if isinstance(gp, LatentPredictor) else constant for gp in gps]
        return values[0] if self._flat else values

    def _locate_exposure(self, spec: Spec, data: Data) -> int | None:
        if self.exposure is None:
            return None
        if spec.additive:
            raise ValueError('exposure applies to counts. Use likelihood="poisson" with it.')
        if len(data.schema.names) == 1:
            raise ValueError("X needs an input column beside the exposure.")
        return data.schema.select(self.exposure, ("number",), "exposure")[0]

    def _check_exposure(self, X: Array) -> None:
        if self._exposure is not None and (X[:, self._exposure] <= 0).any():
            raise ValueError(
                f"The exposure column {self._schema.names[self._exposure]!r} must be positive. "
                "Pass it through unscaled, and drop rows with no exposure."
            )

    def _encode(self, X: Any) -> Array:
        inputs = super()._encode(X)
        self._check_exposure(inputs)
        return inputs
