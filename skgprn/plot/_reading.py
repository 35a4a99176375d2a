"""Read estimators, inputs and outputs for the displays."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skgprn import _pipelines
from skgprn._arrays import Array
from skgprn._inputs.columns import (
    Column,
    as_columns,
    as_dates,
    as_list,
    is_frame,
    locate_all,
    read_table,
)
from skgprn._inputs.labels import sort_of
from skgprn._inputs.targets import read_for


def final_step(estimator: Any, needs: str, X: Any = None) -> tuple[Any, Any]:
    """Return the fitted estimator with the method `needs`, and X as it arrives there."""
    check_is_fitted(estimator)
    return _pipelines.final_step(estimator, needs, X)


def input_columns(X: Any, features: Any, most: int = 1) -> tuple[list[Array], list[str]]:
    """Return the values and names of the columns that go on the axes; None means all."""
    columns = as_columns(read_table(X, "X"))
    if is_frame(X):
        names = [str(column.name) for column in columns]
    else:
        names = ["x"] if len(columns) == 1 else [f"x{j}" for j in range(len(columns))]
    chosen = locate_all(names if features is None else features, names, "column")
    if not 0 < len(chosen) <= most:
        wanted = "one column of X as `feature`" if most == 1 else "one or two columns as `features`"
        raise ValueError(f"Name {wanted}, from {names}.")
    return [_axis_values(columns[j], names[j]) for j in chosen], [names[j] for j in chosen]


def horizontal_axis(X: Any, feature: Any) -> dict[str, Any]:
    """Return the fields `x` and `feature_name` of a display along one column."""
    (x,), (name,) = input_columns(X, feature)
    return {"x": x, "feature_name": name}


def _axis_values(column: Column, name: str) -> Array:
    if column.kind == "date":
        return as_dates(column.values)
    if column.kind != "number" and set(map(sort_of, column.values)) != {"numbers"}:
        raise ValueError(f"Column {name!r} holds labels. An axis needs numbers or dates.")
    return column.values.astype(float)


def output_names(model: Any) -> list[str]:
    numbered = ["y"] if model.n_outputs_ == 1 else [f"y{j}" for j in range(model.n_outputs_)]
    return list(getattr(model, "output_names_", numbered))


def select_outputs(model: Any, outputs: Any) -> tuple[list[int], list[str]]:
    """Return the positions and names of these outputs; None means all."""
    names = output_names(model)
    chosen = locate_all(names if outputs is None else outputs, names, "output")
    return chosen, [names[j] for j in chosen]


def observed_points(model: Any, X: Any, y: Any, feature: Any, outputs: Any) -> Any:
    """Return the positions of the rows along `feature` and their `outputs`, or None without y."""
    if y is None:
        return None
    return horizontal_axis(X, feature)["x"], read_for(model, X, y)[:, outputs]


def central_intervals(model: Any, X: Any, levels: Any, outputs: Any, **options: Any) -> dict:
    """Return the `levels`, and the `lower` and `upper` ends (n, outputs, levels) of intervals."""
    levels = np.array(as_list(levels), float)
    if not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"levels must lie between 0 and 1, such as 0.9; got {levels.tolist()}.")
    ends = model.predict_quantiles(X, np.append(1 - levels, 1 + levels) / 2, **options)
    ends = ends.reshape(-1, model.n_outputs_, 2, len(levels))
    return {"levels": levels, "lower": ends[:, outputs, 0], "upper": ends[:, outputs, 1]}
