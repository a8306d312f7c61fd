"""graph_editor and copy_graph make ops with a constructor that tf.Operation has lost."""

from __future__ import annotations

import types
from typing import Any

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.types import Op

USERS = (
    "tensorflow.contrib.copy_graph.python.util.copy_elements",
    "tensorflow.contrib.graph_editor.transform",
)


class _OldOperation(type):
    """The type of a stand-in for tf.Operation."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Op:
        return tf.Operation.from_node_def(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, tf.Operation)


def give_constructor(module: types.ModuleType) -> None:
    ops = types.ModuleType(internals.ops.__name__)
    vars(ops).update(
        Operation=_OldOperation("Operation", (), {}),
        __getattr__=lambda name: getattr(internals.ops, name),
    )
    vars(module).update({k: ops for k, v in vars(module).items() if v is internals.ops})
