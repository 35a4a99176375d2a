"""Draw the model's parameters, so that completed tables carry their uncertainty too."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import solve_triangular

from skgprn._impute._conditioning import Mixture
from skgprn._impute._em import EM
from skgprn._impute._fitting import fit_gaussian, fit_mixture
from skgprn._impute._marginals import Scaling, to_latent
from skgprn._impute._model import Model
from skgprn._runtime import Array


def draw_models(
    model: Model, X: Array, shrinkage: float, em: EM, rng: np.random.Generator
) -> Iterator[Model]:
    """Yield models from the approximate posterior, for completing `X`.

    How much the gaps cost depends on where they are, which only the training table can tell. If
    `X` is that table, each model is fitted to a bootstrap sample of it. The model keeps no rows,
    so for another table the uncertainty comes from each column's number of observed cells.
    """
    rows = model.scaling.training_rows(X) if _is_training_table(model, X) else None
    # EM must stop well within the spread between bootstrap samples.
    precise = replace(em, tol=min(em.tol, 0.1 / np.sqrt(model.n_rows)))
    while True:
        member = model.members[rng.choice(len(model.members), p=model.weights)]
        if rows is None:
            counts = model.scaling.n_observed[model.scaling.varying]
            mixture = _perturb(member.mixture, counts, model.n_rows, shrinkage, rng)
        else:
            resampled = to_latent(member.scores, rows[rng.integers(len(rows), size=len(rows))])
            gaussian = fit_gaussian(resampled, shrinkage, precise)
            fit = fit_mixture(resampled, gaussian, len(member.mixture.weights), em, rng)
            mixture = Mixture.from_covariances(*fit.moments)
        yield replace(model, members=(replace(member, weight=1.0, mixture=mixture),))


def _is_training_table(model: Model, X: Array) -> bool:
    """Compare summaries of the sorted columns, which do not depend on the order of rows."""
    return len(X) == model.n_rows and all(
        map(np.array_equal, vars(Scaling.fit(X)).values(), vars(model.scaling).values())
    )


def _perturb(
    mixture: Mixture, counts: Array, n_rows: int, shrinkage: float, rng: np.random.Generator
) -> Mixture:
    """Draw each column's regression on the better-observed ones (Bartlett's decomposition)."""
    order = np.argsort(-counts, kind="stable")
    undo, n_columns = np.argsort(order), len(counts)
    means, covariances = mixture.means.copy(), mixture.covariances()
    for weight, mean, covariance in zip(mixture.weights, means, covariances, strict=True):
        # The extra rows keep the draws of a nearly empty component finite in variance.
        freedom = weight * counts[order] + shrinkage + 3
        noise = np.tril(rng.standard_normal((n_columns, n_columns)), -1)
        noise += np.diag(np.sqrt(rng.chisquare(freedom + np.arange(n_columns))))
        noise /= np.sqrt(freedom + np.arange(n_columns))[:, None]
        root = np.linalg.cholesky(covariance[np.ix_(order, order)])
        root = solve_triangular(noise, root.T, trans="T", lower=True).T[undo]
        mean += root @ (rng.standard_normal(n_columns) / np.sqrt(freedom))
        covariance[:] = root @ root.T
    return Mixture.from_covariances(rng.dirichlet(n_rows * mixture.weights + 1), means, covariances)
