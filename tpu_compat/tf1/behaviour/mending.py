"""Sends a function's calls to a handler when they come from TF1 code, and leaves all others alone."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from tpu_compat import internals, patching
from tpu_compat.tf1.dialect import callers
from tpu_compat.tf1.names import lookup

# Private modules that repeat other modules' functions. slim and tf.contrib call them there.
_GATHERING = ("tensorflow.python.ops.nn", "tensorflow.python.ops.standard_ops")


@dataclasses.dataclass(frozen=True)
class Mend:
    """`handler(function, *args, **kwargs)` takes the calls for which `when()` holds."""

    names: str  # one function's names below tf.compat.v1, or its private name in full
    handler: Callable[..., Any]
    when: Callable[[], bool] = callers.wants_old_keras
    public_only: bool = False  # leave the function as it is under all its other names


def apply(mends: Iterable[Mend]) -> None:
    replaced: dict[int, Callable[..., Any]] = {}
    for mend in mends:
        places = [place(name) for name in mend.names.split()]
        function = getattr(*places[0])
        dispatch = _dispatcher(function, mend)
        if isinstance(places[0][0], types.ModuleType) and not mend.public_only:
            replaced[id(function)] = dispatch
            home, own_name = sys.modules[function.__module__], function.__name__
            if getattr(home, own_name, None) is function:
                places.append((home, own_name))
        for owner, name in places:
            patching.permanent(owner, name, dispatch)
    # Keras finds a function by its name in any of several modules, and compares them by identity.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("tf_keras.") or module_name in _GATHERING:
            for name, value in list(vars(module).items()):
                if id(value) in replaced:
                    patching.permanent(module, name, replaced[id(value)])


def place(name: str) -> tuple[Any, str]:
    private = name.startswith(("tensorflow.", "tf_keras."))
    path = name if private else f"tensorflow.compat.v1.{name}"
    owner, _, last = path.rpartition(".")
    return lookup.load(owner), last


def arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, defaults included."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _dispatcher(function: Callable[..., Any], mend: Mend) -> Callable[..., Any]:
    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if mend.when():
            return mend.handler(function, *args, **kwargs)
        return function(*args, **kwargs)

    # inspect.getfullargspec, which Keras and slim use, does not look through functools.wraps.
    dispatch.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return internals.autograph.autograph_artifact(dispatch)
