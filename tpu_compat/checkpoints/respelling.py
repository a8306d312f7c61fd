"""Opens checkpoints in which Keras weights have the names and types that tf-keras gives them.

A TF1 module's weights are named as in TF 1.15, `lstm/kernel`, and take their input's type. Under
TF 2 and earlier releases of this package they were `lstm/lstm_cell/kernel`, and float32. So
with `cond/beta1_power`, a variable that is made inside a cond or loop.
"""

from __future__ import annotations

import atexit
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.checkpoints import state
from tpu_compat.errors import abbreviate
from tpu_compat.notes import Notes
from tpu_compat.types import Graph, Variable


@dataclasses.dataclass(frozen=True)
class _Spellings(Notes):
    """Kept with a graph."""

    names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # tf-keras's name: ours
    not_float32: Mapping[str, tf.DType] = dataclasses.field(default_factory=dict)
    copies: Mapping[tuple[str, int], str] = dataclasses.field(default_factory=dict)


def note(variable: Variable, other_name: str | None = None) -> None:
    """Remember how a variable of a TF1 graph may be found in a checkpoint."""
    graph, name, dtype = variable.graph, variable.op.name, variable.dtype.base_dtype
    known = _Spellings.of(graph)
    if other_name not in (None, name):
        _Spellings.update(graph, names={**known.names, other_name: name})
    if dtype.is_floating and dtype != tf.float32:
        _Spellings.update(graph, not_float32={**known.not_float32, name: dtype})


def fitted(prefix: str, graph: Graph) -> str:
    """`prefix` itself, or a temporary copy that has the graph's names and types."""
    known = _Spellings.of(graph)
    if not (known.names or known.not_float32) or not state.exists(prefix):
        return prefix
    version = prefix, tf.io.gfile.stat(state.index_of(prefix)).mtime_nsec
    if version not in known.copies:
        _Spellings.update(graph, copies={**known.copies, version: _copy(prefix, known)})
    return _Spellings.of(graph).copies[version]


def _copy(prefix: str, known: _Spellings) -> str:
    stored = state.dtypes(prefix)
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in stored:  # its keys are attributes, and not names
        return prefix
    # Slots and averages hold their weight's name: `lstm/kernel/Adam`, `training/lstm/kernel/m`.
    names = {}
    for key in stored:
        other = next(_held_in(key, known.names), "")
        name = f"/{key}/".replace(f"/{other}/", f"/{known.names[other]}/")[1:-1] if other else key
        names[key] = key if name in stored else name
    casts = {
        key: known.not_float32[weight]
        for key, name in names.items()
        if stored[key] == tf.float32
        for weight in _held_in(name, known.not_float32)
    }
    changed = sorted(key for key in stored if names[key] != key or key in casts)
    if not changed:
        return prefix
    log.once(f"Reading {abbreviate(changed, 2)} of {prefix} under TF 1.15's names and types.")
    folder = tempfile.mkdtemp(prefix="tpu_compat-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    copy = os.path.join(folder, os.path.basename(prefix))
    with scopes.eager():
        read = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=list(stored),
            shape_and_slices=[""] * len(stored),
            dtypes=list(stored.values()),
        )
        values = dict(zip(stored, read))
        values.update({key: tf.cast(values[key], dtype) for key, dtype in casts.items()})
    state.write(copy, {**values, **{names[key]: value for key, value in values.items()}})
    return copy


def _held_in(key: str, names: Mapping[str, object]) -> Iterator[str]:
    return (name for name in names if f"/{name}/" in f"/{key}/")
