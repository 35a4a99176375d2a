"""Reach the methods that scikit-learn's pipelines and searches do not pass on."""

from typing import Any

from sklearn.pipeline import Pipeline


def final_step(estimator: Any, needs: str | None, X: Any = None) -> tuple[Any, Any]:
    """Return the estimator inside any pipelines and searches, and X as it arrives there."""
    if hasattr(estimator, "best_estimator_"):
        return final_step(estimator.best_estimator_, needs, X)
    if isinstance(estimator, Pipeline):
        if X is not None and len(estimator) > 1:
            X = estimator[:-1].transform(X)
        return final_step(estimator[-1], needs, X)
    if needs and not hasattr(estimator, needs):
        raise TypeError(
            f"This needs a fitted estimator with {needs}, or a pipeline or refitted search that "
            f"ends in one; got {type(estimator).__name__}."
        )
    return estimator, X
