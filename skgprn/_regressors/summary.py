"""Say in words what a fit chose, how it ended, and how well it predicts rows that are left out."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np

from skgprn._arrays import TINY, Array, thinned
from skgprn._predictive.base import Detail
from skgprn._predictive.constant import ConstantPredictor
from skgprn._predictive.latent import LatentPredictor
from skgprn._predictive.left_out import left_out_mixture
from skgprn.kernels import Custom, Kernel, Linear, White
from skgprn.kernels._base import format_value
from skgprn.kernels._bound import BoundKernel
from skgprn.kernels._calendar import CYCLES
from skgprn.kernels._terms import gram

_ROWS = 300  # on which shares and ignored columns are measured
_LISTED = 8  # items, beyond which a list is cut short
_IDLE = 0.003  # of an output's variance: a column that moves predictions less is ignored
_SCALES = "length_scale", "period", "nu", "angles"
_LEVELS = np.array([0.05, 0.95])  # of a 90% interval


def _listed(items: Any, most: int = _LISTED) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)


def _leaf_name(leaf: Any) -> str:
    name, columns = type(leaf).__name__, getattr(leaf, "columns", None)
    if isinstance(period := getattr(leaf, "period", None), timedelta):
        name = CYCLES.get(round(period / timedelta(1), 4), name)
    return name if columns is None else f"{name}({_listed(np.ravel(np.array(columns, object)), 3)})"


def term_names(kernel: Kernel) -> list[str]:
    """Return a distinct name for each addend of a fitted kernel, apart from its noise."""
    names, seen = [], Counter[str]()
    for addend in kernel._addends():
        if not addend._has(White):
            name = " * ".join(map(_leaf_name, addend._leaves()))
            seen[name] += 1
            names.append(name + f" {seen[name]}" * (seen[name] > 1))
    return names


def _scales(kernel: Kernel) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, timedelta):
            return f"{shown(value / timedelta(1))} days"
        return f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.3g}"

    listed = []
    for leaf in kernel._leaves():
        names = leaf._values() if isinstance(leaf, Custom) else _SCALES * (type(leaf) is not Linear)
        for name in names:
            values = np.ravel(np.array(getattr(leaf, name, None), object))
            if any(values) and (name == "period" or name not in leaf._fixed_names()):
                listed.append(f"{name.replace('_', ' ')} {_listed(map(shown, values), 4)}")
    return "; ".join(listed)


def _terms(kernel: BoundKernel, x: Array, X: Array) -> Iterator[str]:
    """A term's share is of the variance that the kernel expects among the rows."""
    rows, parts = thinned(X, _ROWS), [part for part in kernel.split() if part.terms]
    grams = [gram(part.terms, x, rows, rows)[0] for part in parts]
    variances = np.array(
        [*(K.diagonal().mean() - K.mean() for K in grams), kernel.noise_variance(x)]
    )
    shares, names = variances.clip(0) / (variances.sum() or 1.0), term_names(kernel.fitted(x))
    for part, name, share in zip(parts, names, shares, strict=False):
        yield f"  {share:6.1%}  {name}: {_scales(part.fitted(x))}".rstrip(": ")
    if kernel.noise:
        yield f"  {shares[-1]:6.1%}  noise"


def _warp(model: Any, output: int = 0) -> str:
    return type(model.outputs.warps[output]).__name__ if output in model.outputs.warps else "none"


def _ignored(estimator: Any, predictor: Any, X: Array) -> list[Any]:
    """Return the columns whose values can be shuffled with hardly a change in the predictions."""
    schema, rng = estimator._schema, np.random.default_rng(0)
    rows = X[rng.permutation(len(X))[: min(_ROWS, 30_000 // X.shape[1] + 30)]]
    centre, deviation = predictor.moments(rows, False)
    unit, names = np.abs(centre).max(axis=0) + deviation.max(axis=0) + TINY, []
    limit = _IDLE * ((centre / unit).var(axis=0) + ((deviation / unit) ** 2).mean(axis=0))
    for j, name in enumerate(schema.names):
        shuffled = rows.copy()
        shuffled[:, j] = rng.permutation(rows[:, j])
        change = (predictor.mean(shuffled) - centre) / unit
        if ((change**2).mean(axis=0) <= limit).all() and not schema.is_sequence(j):
            names.append(name)
    return names


def _latent(estimator: Any, output: int, predictor: Any) -> Iterator[str]:
    gp = predictor.most_probable
    model, x, likelihood = gp.model, gp.x, gp.fitted_likelihood
    values = (f"{name}={format_value(value)}" for name, value in likelihood.values_.items())
    yield f"Likelihood: {type(likelihood).__name__}({', '.join(values)})"
    for name, own in ("Noise", model.series_noise), ("Signal", model.kernels[0].signal):
        if own:
            least, most = np.sqrt([own.factors.min(), own.factors.max()])
            yield f"{name} of each series: {least:.2g} to {most:.2g} times the common one"
    yield from (f"Support: {support}" for support in model.outputs.supports.values())
    if gp is predictor:
        yield f"Warp: {_warp(model)}"
    else:
        weights: Any = Counter()
        for member, weight in zip(predictor.members, predictor.weights, strict=True):
            weights[_warp(member.model)] += weight
        yield "Warp: " + ", ".join(f"{name} ({weight:.1%})" for name, weight in weights.items())
        count, top = len(predictor.members), predictor.weights[0]
        yield f"Predictions average {count} rival models; the main one is below ({top:.0%})."
    for k, (kernel, part) in enumerate(zip(model.kernels, gp.components, strict=True)):
        title = f"Terms of component {k}" if model.kernels[1:] else "Terms"
        yield f"{title} (solver: {part.solver.name}):"
        yield from _terms(kernel, x, model.X)
    if np.isnan(model.outputs.y).all():
        yield "Leave-one-out: fit again for it, as version 0.1.0 did not keep y."
        return
    if estimator._copies and (count := estimator._copies[output].shape[1]):
        yield f"Copied rows, which count once: {count:,}"
    if estimator._codes and len(rows := estimator._codes[output]):
        yield f"Rows set aside as codes: {_listed(np.sort(rows), 30)}"
    (low, high), y = left_out_mixture(predictor, Detail.SHAPE).quantiles(_LEVELS), model.outputs.y
    covered = ((low <= y) & (y <= high))[model.outputs.measured]
    yield f"Leave-one-out: 90% intervals cover {covered.mean():.0%}"


def summarise(estimator: Any) -> str:
    """Return the text of `summary()`."""
    names, lines = estimator._output_names, [type(estimator).__name__]
    for outputs, predictor in estimator._groups:
        lines.append(f"Output{'s' * (len(outputs) > 1)}: {_listed(names[j] for j in outputs)}")
        if isinstance(predictor, ConstantPredictor):
            lines.append("  Constant")
            continue
        top = predictor.most_probable
        if isinstance(top, LatentPredictor):
            own = [*_latent(estimator, outputs[0], predictor)]
        else:
            own = [*estimator._summary_lines(outputs, predictor)]
        ignored = _listed(_ignored(estimator, predictor, top.model.X), 30) or "none"
        lines += [
            f"  {line}"
            for line in [f"Rows: {len(top.model.X):,}", *own, f"Ignored columns: {ignored}"]
        ]
    ending = "Converged" if estimator.converged_ else "Did not converge"
    if report := getattr(estimator, "diagnostics_", None):
        rhat, draws = report["max_rhat"], report["min_ess"]
        lines.append(f"{ending}: R-hat at most {rhat:.3f}, effective draws at least {draws:.0f}")
    else:
        lines.append(f"{ending} after {getattr(estimator, 'n_iter_', 0):,} iterations in all")
    return "\n".join(lines)
