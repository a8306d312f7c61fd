"""What a stored graph may hold, so that opening or calling it can neither read nor write a file."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping
from importlib import resources
from typing import Any

from tpu_compat.types import NodeDef

# For the ops of the list that have one: the attribute that can name a file, and its safe beginnings.
_MAY_NAME_A_FILE = {
    "FixedUnigramCandidateSampler": ("vocab_file", ()),
    "DecodeProtoV2": ("descriptor_source", (b"local://", b"bytes://")),
    "EncodeProto": ("descriptor_source", (b"local://", b"bytes://")),
    "PrintV2": ("output_stream", (b"stderr", b"stdout", b"log(")),
}


@functools.cache
def pure_ops() -> frozenset[str]:
    lines = resources.files(__package__).joinpath("pure_ops.txt").read_text("utf-8").splitlines()
    return frozenset(name for line in lines if not line.startswith("#") for name in line.split())


def objection(node: NodeDef, functions: Collection[str]) -> str | None:
    """Why a node may not be stored, such as "a ReadFile op". `functions` are stored along with it."""
    # Any other name would be looked up among the functions of this process.
    if foreign := [each.name for each in calls_of(node.attr) if each.name not in functions]:
        return f"a call of the unknown function {foreign[0]!r}"
    if node.op not in functions and node.op not in pure_ops():
        return f"a {node.op} op"
    return f"a {node.op} op that names a file" if names_a_file(node) else None


def names_a_file(node: NodeDef) -> bool:
    attribute, safe = _MAY_NAME_A_FILE.get(node.op, ("", ()))
    value = node.attr[attribute].s if attribute in node.attr else b""
    return bool(value) and not value.startswith(safe)


def calls_of(attributes: Mapping[str, Any]) -> Iterator[Any]:
    """The functions among a node's attributes, and among theirs in turn."""
    for value in attributes.values():
        for function in [value.func] if value.HasField("func") else value.list.func:
            yield function
            yield from calls_of(function.attr)
