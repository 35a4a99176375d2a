"""What is read from a class: its cached properties, and the defaults of its arguments."""

import inspect
from functools import cache, cached_property
from typing import Any, cast


class Caching:
    """Leaves its cached properties out of pickles and copies, which make them again on demand."""

    def __getstate__(self) -> dict[str, Any]:
        cached = _cached_names(cast(type, type(self)))
        return {name: value for name, value in vars(self).items() if name not in cached}


@cache
def _cached_names(cls: type) -> set[str]:
    return {name for name in dir(cls) if isinstance(getattr(cls, name, None), cached_property)}


def default_arguments(instance: Any) -> dict[str, Any]:
    return _default_arguments(cast(type, type(instance)))


@cache
def _default_arguments(cls: type) -> dict[str, Any]:
    arguments = inspect.signature(cls).parameters.values()
    return {a.name: a.default for a in arguments if a.default is not inspect.Parameter.empty}
