"""Read an estimator's `link`, `likelihood` and `warp` arguments into the model of each output."""

from dataclasses import replace
from typing import Any

from sklearn.base import clone

from skgprn._inputs.data import Data
from skgprn._inputs.settings import AUTO
from skgprn._model.outputs import resolve_warps
from skgprn._search.spec import Spec
from skgprn.kernels._base import Kernel
from skgprn.likelihoods import Gaussian, Likelihood, NegativeBinomial, Poisson, StudentT
from skgprn.links import Function, Link, Sum

LIKELIHOODS = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
}


def as_likelihood(likelihood: Any, kernels: list[Kernel]) -> Likelihood:
    """Return a private likelihood for an object or a name.

    Without `kernels`, Poisson becomes the negative binomial, whose overdispersion may vanish.
    """
    if isinstance(likelihood, str) and likelihood in LIKELIHOODS:
        likelihood = LIKELIHOODS[likelihood]()
    if not isinstance(likelihood, Likelihood):
        raise ValueError(
            f"likelihood must be one of {', '.join(map(repr, LIKELIHOODS))}, or an instance of "
            f"skgprn.likelihoods.Likelihood; got {likelihood!r}."
        )
    return NegativeBinomial() if type(likelihood) is Poisson and not kernels else clone(likelihood)


def as_link(link: Any) -> Link:
    """Return a private link for an object, a function or None."""
    if isinstance(link, type) or not (link is None or callable(link)):
        raise ValueError(
            f"link must be an instance of skgprn.links.Link or a function of arrays; got {link!r}."
        )
    if link is None:
        return Sum()
    return clone(link) if isinstance(link, Link) else Function(link)


def for_each_output(setting: Any, names: list[Any], role: str) -> list[Any]:
    """Return a setting for each output, from one for all, a list, or a dict by name."""
    if isinstance(setting, dict):
        for name in (name for name in setting if name not in names):
            raise ValueError(f"{role} names {name!r}, which is none of the outputs {names}.")
        return [setting.get(name, "auto") for name in names]
    if isinstance(setting, list | tuple) and len(setting) != len(names):
        raise ValueError(f"{role} lists {len(setting)} {role}s for {len(names)} outputs.")
    return list(setting) if isinstance(setting, list | tuple) else [setting] * len(names)


def single_gp_specs(
    data: Data, kernels: list[Kernel], likelihoods: list[Any], warp: Any, searches: bool
) -> list[Spec]:
    """Return one GP for each output. Unless the fit `searches`, "auto" is Gaussian and unwarped."""
    wanted, specs = for_each_output(warp, data.names, "warp"), []
    warps = resolve_warps([None if AUTO.accepts(w) else w for w in wanted], data.y, data.names)
    automatic = None if searches else Gaussian()
    for j, entry in enumerate(likelihoods):
        likelihood = automatic if AUTO.accepts(entry) else as_likelihood(entry, kernels)
        spec = Spec(Sum(), 1, kernels, likelihood, warps[j])
        open_warp = searches and spec.additive and AUTO.accepts(wanted[j])
        specs.append(replace(spec, open_warp=open_warp))
    return specs
