"""Compares every signature of TF 1.15.5 with the one that a TF1 module gets."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.tf1.api import differences, signatures
from tpu_compat.tf1.api.signatures import Signature
from tpu_compat.tf1.names import lookup


class Mismatch(NamedTuple):
    """A callable that is gone, or that takes its arguments differently."""

    name: str
    old: Signature
    new: Signature | None  # None: it is gone
    value: Any = None


def mismatches(listed: Mapping[str, Signature]) -> Iterator[Mismatch]:
    gone: set[str] = set()
    for name, old in sorted(listed.items()):
        owner, _, last = name.rpartition(".")
        paths = [f"tensorflow.compat.v1.{name}"]
        if owner == "Tensor" and not hasattr(tf.Tensor, last):
            paths = [f"tensorflow.compat.v2.__internal__.SymbolicTensor.{last}"]
        if in_graph := internals.old_keras.IN_GRAPH_MODE.get(owner):
            paths.append(f"{in_graph}.{last}")
        for path in paths:
            try:
                value = lookup.load(path)
            except AttributeError:
                if not gone & {owner, name}:
                    yield Mismatch(name, old, None)
                gone.add(name)
                continue
            new = signatures.of(value)
            if new is not None and any(differences.changes(old, new)):
                yield Mismatch(name if path is paths[0] else path, old, new, value)


def can_rebind(old: Signature, new: Signature) -> bool:
    return not any(
        kind == "required" or (kind == "default" and "<" in old.defaults[parameter])
        for kind, parameter, _ in differences.changes(old, new)
    )
