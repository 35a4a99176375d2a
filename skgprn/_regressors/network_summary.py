"""The lines of `summary()` that describe a regression network."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from skgprn._regressors.summary import _listed, _terms, _warp, term_names

_SCORE = 1.645  # of a 90% interval


def network_lines(estimator: Any, outputs: list[int], predictor: Any) -> Iterator[str]:
    network, names = predictor.most_probable, estimator._output_names
    model, x = network.model, network.x
    likelihoods = getattr(estimator, "likelihood_", [])
    kinds = Counter(type(likelihoods[j]).__name__ if likelihoods else "Gaussian" for j in outputs)
    yield f"Likelihood: {_listed(kinds)}"
    yield f"Warp: {_listed(dict.fromkeys(_warp(model, i) for i in range(len(outputs))))}"
    yield f"Solver: {estimator.solver_}"
    yield f"Weights: {_listed(term_names(estimator.weight_kernel_))}"
    for k, (node, relevance) in enumerate(zip(model.nodes, estimator.node_relevance_, strict=True)):
        yield f"Node {k} ({relevance:.0%} of the shared signal):"
        yield from _terms(node, x, model.X)
    private = zip(names, getattr(estimator, "private_kernels_", []), strict=False)
    yield f"Private GPs: {_listed(name for name, kernel in private if kernel) or 'none'}"
    for i, support in model.outputs.supports.items():
        yield f"Values of output {names[outputs[i]]!r}: {support}"
    error, variance, _ = model.residuals(network.states[0], network.solver)
    exact = model.outputs.measured & (model.cells.site_variance < variance / 2)
    if len(covered := (error**2 <= _SCORE**2 * variance)[exact]):
        yield f"Leave-one-out: 90% intervals cover {covered.mean():.0%}, given the other outputs"
