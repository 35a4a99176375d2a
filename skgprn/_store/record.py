"""What an estimator pickles as: a dict of public objects, lists, arrays and numbers.

    format      3
    settings    the constructor's arguments
    pandas.NA   the names of those that are this
    attributes  the fitted attributes, and whatever scikit-learn or the user has set
    fit         what predicts, as `regressors` or `imputer` describes it; None before a fit
    checksum    of `fit`

`doc/architecture.rst` says how to change it.
"""

import importlib
import zlib
from types import ModuleType, NoneType
from typing import Any, Self, TypeAlias

import numpy as np

from skgprn._introspection import default_arguments
from skgprn._store import format_1, format_2
from skgprn._store.user_code import check_importable

FORMAT = 3
Record: TypeAlias = dict[str, Any]
_SCALARS, _SEQUENCES = (str, int, float, np.integer, np.bool_, NoneType), (list, tuple)


class Stored:
    """Pickles an estimator as its record."""

    # A module with `describe`, which takes the private state out of a copy of the attributes and
    # returns its record, and with `restore`, which turns that into those attributes again.
    _recorder: ModuleType

    def __getstate__(self) -> Record:
        attributes = dict(vars(self))
        names = default_arguments(self)
        settings = {name: attributes.pop(name) for name in names if name in attributes}
        for name, value in settings.items():
            check_importable(name, value)
        # skops cannot load pandas' NA, so such settings are listed by name.
        nulls = [name for name, value in settings.items() if type(value).__name__ == "NAType"]
        fit = self._recorder.describe(attributes)
        return {
            "format": FORMAT,
            "settings": settings | dict.fromkeys(nulls),
            "pandas.NA": nulls,
            "attributes": attributes,
            "fit": fit,
            "checksum": checksum(fit),
        }

    def __setstate__(self, state: Any) -> None:
        name = type(self).__name__
        if (
            isinstance(state, dict)
            and isinstance(number := state.get("format"), int)
            and number > FORMAT
        ):
            raise ValueError(
                f"This {name} was stored in format {number} by a newer release of skgprn. This "
                f"one reads formats up to {FORMAT}. Upgrade skgprn."
            )
        try:
            if "random_state" in state:  # format 1 was the attributes themselves
                state = format_1.read(state)
            elif state["format"] not in (2, FORMAT) or state["checksum"] != checksum(state["fit"]):
                raise ValueError("Its format or its checksum is wrong.")
            elif state["format"] == 2:
                format_2.upgrade(state["fit"])
            defaults = default_arguments(self)
            attributes = defaults | state["settings"] | state["attributes"]
            for setting in state["pandas.NA"]:
                attributes[setting] = importlib.import_module("pandas").NA
            if state["fit"] is not None:
                attributes |= self._recorder.restore(state["fit"])
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"This stored {name} is damaged ({error!r}). Load another copy, or fit it again."
            ) from error
        vars(self).update(attributes)

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other


def checksum(fit: Record | None) -> int:
    """Return the CRC-32 of a record's keys, numbers, text and arrays; objects do not count.

    Jitted code does not check bounds, so a damaged array must not reach it.
    """
    pending: list[Any] = [fit]
    plain: list[Any] = []
    sums = {}
    for value in pending:
        if isinstance(value, _SCALARS):
            plain.append(value)
        elif isinstance(value, _SEQUENCES):
            plain.append(len(value))
            pending += value
        elif isinstance(value, dict):
            plain += value
            pending += value.values()
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            if id(value) not in sums:  # the rows stand in a record several times
                little = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
                sums[id(value)] = zlib.crc32(little.data), *value.shape
            plain += sums[id(value)]
    return zlib.crc32(" ".join(map(str, plain)).encode(errors="backslashreplace"))
