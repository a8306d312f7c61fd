"""The calls of a port's Run as plain data, in which two can be compared."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def of_call(
    method: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Each argument by its name, with the defaults. `args` are without `self`."""
    bound = inspect.signature(method).bind(None, *args, **keywords)
    bound.apply_defaults()
    return {name: of_value(value) for name, value in [*bound.arguments.items()][1:]}


def of_value(value: Any) -> Any:
    """What a function gives is compared by running it."""
    if isinstance(value, list | tuple):
        return [*map(of_value, value)]
    if value is None or isinstance(value, int | float | str):
        return value
    if callable(value):
        return "a function"
    names = inspect.signature(type(value)).parameters
    return {
        "class": type(value).__name__,
        **{name: of_value(getattr(value, name, None)) for name in names},
    }
