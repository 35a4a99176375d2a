"""A user's own functions and classes, which are stored as their import paths."""

import pickle
import traceback
from typing import Any

# These carry a lambda along whole, as joblib's workers and `copy.deepcopy` need.
_BY_VALUE = {"cloudpickle", "dill", "copy"}


def check_importable(name: str, value: Any) -> None:
    """Refuse an argument that could not be loaded again, unless the caller can carry it."""
    if isinstance(value, list | tuple):
        for entry in value:
            check_importable(name, entry)
    elif type(value).__module__.startswith("skgprn"):
        for key, entry in vars(value).items():
            check_importable(f"{name}__{key}", entry)
    elif callable(value) or hasattr(value, "__dict__"):
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            callers = (
                frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None)
            )
            if not any(_BY_VALUE.intersection(module.split(".")) for module in callers):
                raise pickle.PicklingError(
                    f"This model cannot be stored, as its {name} is code that cannot be imported: "
                    f"{value!r}. Define that with def or class at the top level of a module, "
                    "and not as a lambda or inside a function."
                ) from error
