"""Reads a TF1 module's call by the signature of 1.15, where the installed one would misread it."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tpu_compat import internals
from tpu_compat.errors import UnsupportedError
from tpu_compat.tf1.api import differences, signatures
from tpu_compat.tf1.api.signatures import Signature
from tpu_compat.tf1.behaviour import mending
from tpu_compat.tf1.dialect.callers import directly_from_tf1

# Comparing all signatures would take seconds at every start, so a script lists those that differ.
LISTING = Path(__file__).with_name("rebound.txt")
# Lost arguments that said only what Keras now works out.
_NEEDLESS = {("keras.layers.Layer.add_update", "inputs")}


def listed() -> list[list[str]]:
    """For each callable, all its names."""
    return [line.split() for line in LISTING.read_text().splitlines() if not line.startswith("#")]


def mends() -> Iterator[mending.Mend]:
    for names in listed():
        owner, last = mending.place(names[0])
        if not hasattr(owner, last):
            continue  # in another supported release
        is_class = inspect.isclass(getattr(owner, last))
        handler = functools.partial(_call, _public(names[0]), is_class or inspect.isclass(owner))
        places = f"{names[0]}.__init__" if is_class else " ".join(names)
        yield mending.Mend(places, handler, directly_from_tf1, public_only=True)


def _public(name: str) -> str:
    owner, _, last = name.rpartition(".")
    public = {v: k for k, v in internals.old_keras.IN_GRAPH_MODE.items()}
    return f"{public[owner]}.{last}" if owner in public else name


def _call(
    name: str, is_method: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    own, args = args[:is_method], args[is_method:]
    old, new = signatures.in_1_15()[name], signatures.of(function)
    assert new is not None
    args, kwargs = rebind(name, old, new, args, kwargs)
    return function(*own, *args, **kwargs)


def rebind(
    name: str, old: Signature, new: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that mean under `new` what the given ones meant under `old`."""
    by_position = dict(zip(old.positional, args))
    if len(by_position) < len(args) or by_position.keys() & kwargs.keys():
        return args, kwargs  # not a call that 1.15 took
    given = {**by_position, **kwargs}
    renamed = differences.renames(old, new)
    for kind, parameter, _ in differences.changes(old, new):
        if kind == "default" and not given.keys() & {parameter, renamed.get(parameter)}:
            given[parameter] = ast.literal_eval(old.defaults[parameter])
        elif kind == "removed" and parameter in given:
            is_default = signatures.spell(given.pop(parameter)) == old.defaults.get(parameter)
            if not is_default and (name, parameter) not in _NEEDLESS:
                raise UnsupportedError(
                    f"tf.{name} has lost its argument `{parameter}` since TF 1.15. Leave it out."
                )
    given = {renamed.get(key, key): value for key, value in given.items()}
    # Decorators may look for the leading arguments by position.
    kept = []
    for parameter in new.positional[: len(args)]:
        if parameter not in given:
            break
        kept.append(given.pop(parameter))
    return tuple(kept), given
