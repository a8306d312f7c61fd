"""Small private functions of TF 1.15 that left no successor, and that libraries still call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from tpu_compat import internals


def scalar() -> tf.TensorShape:
    return tf.TensorShape([])


def vector(length: int | None) -> tf.TensorShape:
    return tf.TensorShape([length])


def matrix(rows: int | None, cols: int | None) -> tf.TensorShape:
    return tf.TensorShape([rows, cols])


def register_shape(op_type: str) -> Callable[[Any], Any]:
    """In 1.15 an op's shape function in C++ already came first, and every op has one."""
    return lambda function: function


def list_devices() -> list[str]:
    return internals.context.context().devices()


def get_registered_ops() -> Mapping[str, Any]:
    found = {name: internals.op_def_registry.get(name) for name in dir(tf.raw_ops)}
    return {name: definition for name, definition in found.items() if definition}
