"""Names the attributes of a generated class after TF1's variable scopes."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Collection

import keras

from tpu_compat.porting.ir import naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Held, items_of

# Scopes that a library adds, and that say only what kind of layer it is.
_KINDS = {
    "dense": "dense",
    "fully_connected": "dense",
    "conv": "conv",
    "conv1d": "conv",
    "conv2d": "conv",
    "batch_norm": "batch_norm",
    "batch_normalization": "batch_norm",
    "layer_norm": "layer_norm",
    "layer_normalization": "layer_norm",
}
_MOST_SCOPES = 3
# Their scopes are the library's own, and say less than their kind does.
_BY_KIND = (ir.Kind.RNN, ir.Kind.CELL, ir.Kind.COLUMNS)


@functools.cache
def reserved() -> frozenset[str]:
    """What a Keras model has already."""
    return frozenset([*dir(keras.Model(name="model")), "config", "optimizer", "loss", "history"])


def _scopes(held: Held, own: Collection[str]) -> list[str]:
    """The scopes that all its variables lie in. `own` leaves out the ones that it only reads."""
    names = [held] if isinstance(held, str) else [name for name in held.weights if name in own]
    return list(os.path.commonprefix([name.split("/")[:-1] for name in names]))


def names_for(holds: list[Held], own: Collection[str], taken: Collection[str]) -> list[str]:
    weighted = [_scopes(each, own) for each in holds if isinstance(each, str) or each.weights]
    depth = len(os.path.commonprefix(weighted))
    names: list[str] = []
    wishes = [_wish(held, _scopes(held, own)[depth:], own, depth) for held in holds]
    stems = [re.sub(r"\d+$", "", getattr(held, "callee", "")) for held in holds]
    for held, wish, stem in zip(holds, wishes, stems):
        # One function that builds several networks says less of each than its scopes do.
        if getattr(held, "kind", None) is ir.Kind.CLASS and stems.count(stem) > 1:
            scopes = _scopes(held, own)[depth:]
            wish = naming.snake("_".join(scopes)) if len(scopes) == 2 else wish
        if isinstance(held, ir.Member) and held.kind == ir.Kind.CLASS and wishes.count(wish) > 1:
            wish = naming.snake(held.callee)
        wish = "kernel" if wish == "weights" else wish
        is_free = wish not in reserved() and wish not in naming.RESERVED and wish not in taken
        wish = (
            wish
            if is_free
            else "blocks"
            if wish == "layers"
            else f"{wish}_{'weight' if isinstance(held, str) else 'layer'}"
        )
        names.append(naming.fresh(wish, [*taken, *names]))
    return names


def _wish(held: Held, scopes: list[str], own: Collection[str], depth: int) -> str:
    words = [naming.snake(each) for each in scopes if each != "self"][-_MOST_SCOPES:]
    if words:
        words[-1] = _KINDS.get(re.sub(r"_\d+$", "", words[-1]), words[-1])
    if isinstance(held, str):
        return naming.snake(
            "_".join([*words[-1:], re.sub(r"^Variable_\d+$", "variable", held.rpartition("/")[2])])
        )
    if held.kind is ir.Kind.LIST:
        first = _scopes(items_of(held)[0], own)[depth:]
        stem = re.sub(r"_?\d+$", "", naming.snake(first[-1])) if first else naming.snake(held.hint)
        return (
            "blocks"
            if items_of(held)[0].kind == ir.Kind.CLASS
            else f"{_KINDS.get(stem, stem).removesuffix('layer')}_layers".replace("__", "_").lstrip(
                "_"
            )
        )
    if held.kind is ir.Kind.EMBEDDING:
        [last] = (naming.snake(name.rpartition("/")[2]) for name in held.weights)
        return last if last not in ("embeddings", "weights", "w") or not words else words[-1]
    if len(held.weights) == 1 and held.callee == "keras.layers.Dense":
        [last] = (naming.snake(name.rpartition("/")[2]) for name in held.weights)
        if "_" in last.rstrip("_0123456789"):  # such as token_type_embeddings, and not kernel
            return last
    if held.kind == ir.Kind.CLASS:
        return re.sub(r"_\d+$", "", words[-1]) if len(words) == 1 else naming.snake(held.callee)
    return "_".join(words) if words and held.kind not in _BY_KIND else held.hint
