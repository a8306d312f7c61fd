"""Signatures as plain text, so that two TensorFlow releases can be compared.

This module also runs on Python 3.7 with TF 1.15, for scripts/list_signatures.py.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
from pathlib import Path
from typing import Any

import tensorflow as tf

# One line for each callable: its names, a tab, and its parameters with a tab between two.
LISTING = Path(__file__).with_name("signatures_1_15.txt")


@dataclasses.dataclass(frozen=True)
class Signature:
    """Parameters as they are written: `x`, `axis=-1`, `*args` or `*`, `**kwargs`."""

    parameters: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [each.partition("=")[0] for each in self.parameters if each[0] != "*"]

    @property
    def positional(self) -> list[str]:
        stars = [i for i, each in enumerate(self.parameters) if each[0] == "*"]
        return self.names[: stars[0]] if stars else self.names

    @property
    def defaults(self) -> dict[str, str]:
        pairs = (each.partition("=") for each in self.parameters)
        return {name: default for name, has_one, default in pairs if has_one}

    @property
    def takes_any_keyword(self) -> bool:
        return any(each.startswith("**") for each in self.parameters)

    @property
    def takes_any_number(self) -> bool:
        return "*args" in self.parameters


def of(function: Any) -> Signature | None:
    """A class stands for its constructor. `self` is left out."""
    if inspect.isclass(function):
        function = function.__new__ if function.__init__ is object.__init__ else function.__init__
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    if parameters and parameters[0].name in ("self", "cls", "_cls"):
        del parameters[0]
    written: list[str] = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not {"*", "*args"} & set(written):
            written.append("*")
        if each.name == "_sentinel":  # Python 2's way to allow keywords only
            written.append("*")
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            written.append("*args" if each.kind is each.VAR_POSITIONAL else "**kwargs")
        else:
            has_default = each.default is not each.empty
            written.append(f"{each.name}={spell(each.default)}" if has_default else each.name)
    return Signature(tuple(written))


def spell(value: object) -> str:
    """A literal's repr. Anything else gets a name in <>, which is the same in every process."""
    if isinstance(value, (tf.DType, enum.Enum)):
        return f"<{value.name}>"
    if isinstance(value, (list, tuple)):
        inner = ", ".join(map(spell, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    if value is None or isinstance(value, (bool, int, float, str, bytes, dict)):
        return repr(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


@functools.lru_cache(maxsize=None)  # noqa: UP033
def in_1_15() -> dict[str, Signature]:
    """By the name below `tf.`. A method is listed under the most basic public class that has it."""
    listed = {}
    for line in LISTING.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            names, *parameters = line.split("\t")
            listed.update(dict.fromkeys(names.split(), Signature(tuple(parameters))))
    return listed
