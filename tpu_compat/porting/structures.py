"""Compares the structures of two calls' features, and turns one into the other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tpu_compat.graph.lineage import named_leaves
from tpu_compat.types import Nest


def form_of(structure: Nest) -> dict[str, object]:
    """What a model could depend on. The batch's size is left out."""
    leaves = named_leaves({"": structure})
    return {
        path: (each.dtype, each.shape.rank and each.shape.as_list()[1:])
        for path, each in leaves.items()
    }


def is_alike(one: Nest, other: Nest) -> bool:
    """Whether code that was written for the one can take the other apart."""
    if isinstance(one, Mapping) or isinstance(other, Mapping):
        return isinstance(one, Mapping) and isinstance(other, Mapping)
    return form_of(one).keys() == form_of(other).keys()


def adapter(given: Nest, wanted: Nest) -> str:
    """An expression that gives `features` the structure of `wanted`, or "" if they have it.

    The parts are paired by their keys, and then by their types and their order. The proof checks it.
    """
    if is_alike(given, wanted):
        return ""
    left, chosen = dict(_parts(given, "features")), []
    for path, leaf in _parts(wanted, "features"):
        fitting = [
            text for text, each in left.items() if each.dtype == getattr(leaf, "dtype", None)
        ]
        key = path.rpartition("[")[2]
        ranks = {
            text: (not text.endswith(key), left[text].shape.rank != leaf.shape.rank)
            for text in fitting
        }
        chosen.append(min(ranks, key=ranks.__getitem__, default="None"))
        left.pop(chosen[-1], None)
    return packed(wanted, iter(chosen))


def packed(structure: Nest, leaves: Iterator[str]) -> str:
    """The text of that structure, with these texts for its leaves."""
    if isinstance(structure, Mapping):
        parts = {key: packed(each, leaves) for key, each in structure.items()}
        return (
            "{"
            + ", ".join(f"{key!r}: {text}" for key, text in parts.items() if text != "None")
            + "}"
        )
    if isinstance(structure, list | tuple):
        return "(" + "".join(f"{packed(each, leaves)}, " for each in structure) + ")"
    return next(leaves)


def leaves_of(structure: Nest) -> list[Any]:
    """In the order in which `packed` takes them."""
    return [leaf for _, leaf in _parts(structure, "")]


def _parts(value: Nest, text: str) -> list[tuple[str, Any]]:
    if not isinstance(value, Mapping | list | tuple):
        return [(text, value)]
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return [part for key, each in items for part in _parts(each, f"{text}[{key!r}]")]
