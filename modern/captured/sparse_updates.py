"""Writes an embedding's Adagrad step as whole-tensor ops, where TensorFlow's kernel goes row by row."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tpu_compat.types import Op, Tensor

# In elements of the table. A smaller one stays in the cache, and its step is short anyway.
_LARGE = 1 << 18


def gains(op: Op) -> bool:
    """The optimizer's Unique sees to it that no row comes twice."""
    if op.type != "ResourceSparseApplyAdagrad" or op.get_attr("T") != tf.float32:
        return False
    table, _, _, _, rows = op.inputs
    return (
        op.get_attr("update_slots")
        and not op.get_attr("use_locking")
        and (rows.op.type, rows.value_index) == ("Unique", 0)
        and table.op.type == "VarHandleOp"
        and (tf.TensorShape(table.op.get_attr("shape")).num_elements() or 0) >= _LARGE
    )


def adagrad(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns a tensor that waits for the writes."""
    table, accumulator, rate, gradient, rows = inputs
    old_total, old = (
        tf.raw_ops.ResourceGather(resource=each, indices=rows, dtype=tf.float32)
        for each in (accumulator, table)
    )
    total = old_total + tf.square(gradient)
    new = old - rate * gradient * tf.math.rsqrt(total)
    # ResourceScatterSub takes a lock for each row.
    writes = [
        tf.raw_ops.ResourceScatterUpdate(resource=each, indices=rows, updates=values)
        for each, values in ((accumulator, total), (table, new))
    ]
    with tf.control_dependencies(writes):
        return [tf.identity(rate)]
