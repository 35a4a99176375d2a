"""Draw the gaps of each row from their conditional distribution, by the chain rule.

Labels, and numbers with a skew, a pile, a bound or an exact relation, are drawn one at a time, each
given the valid values before it. What remains is Gaussian, and is drawn at once by Matheron's rule:
with u an unconditional draw,

    x_m = u_m + Σ_mo inv(Σ_oo) (x_o - u_o).
"""

from functools import partial

import numpy as np
from scipy.linalg import solve_triangular
from scipy.stats import truncnorm

from skgprn._impute.candidate import Candidate
from skgprn._impute.conditioning import Mixture
from skgprn._impute.conflicts import condition_robustly
from skgprn._impute.marginals import to_latent
from skgprn._impute.model import Model
from skgprn._impute.piles import ROUNDING
from skgprn._impute.relations import in_order
from skgprn._impute.series import ORDER
from skgprn._parallel import parallel_map
from skgprn._runtime import Array

# In standard deviations. It keeps a point mass on a bound inside it, and an interval from closing.
_SLACK = 1e-6


def draw(model: Model, X: Array, rng: np.random.Generator, n_jobs: int | None) -> Array:
    """Return `X` with conditional draws in its gaps."""
    X, rows = draw_context(model, X, rng)
    return write_draws(model, X, draw_rows(model, X, rows, rng, n_jobs))


def draw_context(model: Model, X: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return `X` with the labels of its random effects, and its latent rows with their context."""
    X = model.with_effect_labels(X, partial(choose, rng=rng))
    return X, np.hstack([model.encode(X), model.context(X, rng)])


def draw_rows(
    model: Model, X: Array, rows: Array, rng: np.random.Generator, n_jobs: int | None
) -> Array:
    """Complete a copy of the latent `rows`."""
    rows, series = rows.copy(), model.series
    # Steps that inform each other take turns, so that each is drawn given the draws before it.
    turns = series.steps(X)[0] % (ORDER + 1) if series else np.zeros(len(X))
    for turn in np.unique(turns):
        if series and turn:
            rows[:, -len(series.columns) :] = series.context(X, rows, rng)
        own = np.flatnonzero(turns == turn)
        chunks = model.chunks(len(own))
        streams = zip(chunks, rng.spawn(len(chunks)), strict=True)
        tasks = [(model, rows[own[chunk]], stream) for chunk, stream in streams]
        rows[own] = np.vstack([*parallel_map(_draw_chunk, tasks, n_jobs, threads=True)])
    return rows


def write_draws(model: Model, X: Array, rows: Array) -> Array:
    """Return `X` with the latent `rows` in its gaps. A draw of a pile is that very number."""
    table = model.complete(X, rows)
    for j, support in model.supports.items():
        gaps = np.isnan(X[:, j])
        values = support.nearest(table[gaps, j])
        for end in support.floor, support.ceiling:
            values[np.abs(values - end) < ROUNDING * model.scaling.scale[j]] = end
        table[gaps, j] = values.clip(*model.bounds[:, j])
    return table


def _draw_chunk(model: Model, rows: Array, rng: np.random.Generator) -> Array:
    rows = rows.copy()
    choices = rng.choice(len(model.candidates), len(rows), p=model.weights)
    for index in np.unique(choices):
        chosen = choices == index
        rows[chosen] = _draw_from(model, model.candidates[index], rows[chosen], rng)
    return rows


def choose(probabilities: Array, rng: np.random.Generator) -> Array:
    """Draw a position from each row of probabilities."""
    return (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))).sum(axis=1)


def _draw_from(model: Model, candidate: Candidate, rows: Array, rng: np.random.Generator) -> Array:
    mixture, scores = candidate.mixture, candidate.scores
    for label in model.labels:
        if (gaps := np.isnan(rows[:, label.start])).any():
            probabilities = candidate.probabilities(rows[gaps], label)
            rows[gaps, label.block] = label.contrasts[choose(probabilities, rng)]

    latent, owner = to_latent(scores, rows), candidate if candidate.piles else model.candidates[0]
    related = in_order(model.relations)
    bounded = np.isfinite(model.scaling.rescale(model.bounds)).any(axis=0)
    others = {*np.flatnonzero(bounded).tolist(), *model.marginals}.difference(related)
    for column in related + sorted(others):
        if not (gaps := np.isnan(rows[:, column])).any():
            continue
        knots, piles = None if scores is None else scores.knots[column], owner.piles.get(column)
        if piles:
            features, variances = owner.pile_features(rows[gaps])
            chances, mean, variance = piles.parts(features, variances[:, column])
        else:
            mean, variance = _draw_component(mixture, latent[gaps], column, rng)
        std = np.sqrt(variance)
        if (piles or knots is None) and (marginal := model.marginals.get(column)):
            mean, std = marginal.match(mean, variance, rng)
            knots = marginal.knots
        interval = model.interval(rows[gaps], column)
        values = _draw_within(interval, mean, std, knots, rng)
        if piles:
            values = np.choose(choose(chances, rng), [*piles.ends, values.clip(*piles.between)])
        rows[gaps, column] = model.round(values.clip(*interval), column, to_support=True)
        if scores is not None:  # else `latent` is `rows`
            latent[gaps, column] = np.interp(rows[gaps, column], *scores.knots[column])

    draws = draw_jointly(mixture, latent, rng)
    return np.where(np.isnan(rows), draws if scores is None else scores.inverse(draws), rows)


def _draw_component(
    mixture: Mixture, latent: Array, column: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the column's conditional mean and variance, in a component drawn for each row."""
    given = condition_robustly(mixture, latent, with_variances=True)
    components = choose(given.responsibilities.T, rng)
    cells = components, np.arange(len(components)), column
    mean = mixture.means[components, column] + given.residuals[cells]
    return mean, given.variances[cells]


def _draw_within(
    interval: Array, mean: Array, std: Array, knots: Array | None, rng: np.random.Generator
) -> Array:
    """Draw truncated Gaussians; with `knots`, as the scores of the values to return."""
    ends = interval + [[-_SLACK], [_SLACK]]
    if knots is not None:
        ends = np.interp(ends, *knots)
    ends = (ends - mean) / std
    noise = rng.standard_normal(len(mean))
    if (again := ((noise < ends[0]) | (noise > ends[1])) & (ends[0] < ends[1])).any():
        noise[again] = truncnorm.ppf(rng.random(again.sum()), *ends[:, again])
    draws = mean + std * np.nan_to_num(noise)
    return draws if knots is None else np.interp(draws, *knots[::-1])


def draw_jointly(mixture: Mixture, latent: Array, rng: np.random.Generator) -> Array:
    """Complete the rows by Matheron's rule, in a component drawn for each."""
    components = choose(condition_robustly(mixture, latent).responsibilities.T, rng)
    noise = rng.standard_normal(latent.shape)
    for k in np.unique(components):
        root = np.linalg.cholesky(mixture.precisions[k], upper=True)
        noise[components == k] = solve_triangular(root, noise[components == k].T).T
    residuals = condition_robustly(mixture, latent - noise).residuals[
        components, np.arange(len(latent))
    ]
    return mixture.means[components] + noise + residuals
