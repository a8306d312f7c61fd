"""The ways in which a call that was written for one signature goes wrong under another."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from tpu_compat.tf1.api.signatures import Signature

# Where one release's default is None, and the other spells out what None stands for.
_NONE_MEANS = {
    "block_length": ["1"],
    "cycle_length": ["-1"],
    "data_format": ["'NHWC'", "'NWC'"],
    "dilations": ["[1, 1, 1, 1]", "[1, 1, 1, 1, 1]"],
    "out_type": ["<int32>"],
    "output_dtype": ["<int64>"],
    "reader": ["<TFRecordDatasetV1>"],
    "reshuffle_each_iteration": ["True"],
    "seed": ["0"],
    "threshold": ["0"],
}


class Change(NamedTuple):
    """What became of one parameter."""

    kind: str  # "moved", "renamed", "removed", "default" or "required"
    parameter: str
    now: str = ""  # its new name or default, or the parameter that took its place


def changes(old: Signature, new: Signature) -> Iterator[Change]:
    renamed = renames(old, new)
    yield from (Change("renamed", was, now) for was, now in renamed.items())
    for index, name in enumerate(old.positional):
        now = new.positional[index] if index < len(new.positional) else ""
        if now != renamed.get(name, name) and (now or not new.takes_any_number):
            yield Change("moved", name, now)
    for name in old.names:
        now = renamed.get(name, name)
        if now not in new.names:
            if not new.takes_any_keyword:
                yield Change("removed", name)
        elif name in old.defaults and now not in new.defaults:
            yield Change("default", name)
        elif name in old.defaults and not same_default(name, old, new.defaults[now]):
            yield Change("default", name, new.defaults[now])
    known = {*old.names, *renamed.values(), *new.defaults}
    if not old.takes_any_keyword:
        yield from (Change("required", name) for name in new.names if name not in known)


def renames(old: Signature, new: Signature) -> dict[str, str]:
    """Parameters that kept their place under a new name."""
    return {
        was: now
        for was, now in zip(old.positional, new.positional)
        if was not in new.names and now not in old.names
        if now not in new.defaults or not new.takes_any_keyword
    }


def same_default(parameter: str, old: Signature, second: str) -> bool:
    first = old.defaults[parameter]
    if any(
        {first, second} == {"None", each} for each in ("False", *_NONE_MEANS.get(parameter, ()))
    ):
        return True
    try:
        return first == second or ast.literal_eval(first) == ast.literal_eval(second)
    except (SyntaxError, ValueError):
        return False
