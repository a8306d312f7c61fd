"""Faster ways to read and update the rows of a large embedding."""

from __future__ import annotations

import re
from collections.abc import Sequence

import tensorflow as tf

from tpu_compat.types import Op, Tensor

# In elements of the table. A smaller one stays in the cache, and its step is short anyway.
_LARGE = 1 << 18
_WHOLE_TABLE = re.compile(
    "ReadVariableOp|Assign|ResourceApply|VarIsInit|VariableShape|ResourceGather$"
)


def faster(op: Op, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The outputs of other ops that do the work of `op`, if there are such."""
    if op.type == "ResourceGather" and _is_only_written_whole(op):
        # After one ResourceGather, TensorFlow copies the table at each read and each assignment.
        table = tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=op.get_attr("dtype"))
        return [tf.raw_ops.GatherV2(params=table, indices=inputs[1], axis=0, name=op.name)]
    return _adagrad(inputs) if _is_plain_adagrad(op) else None


def _is_large(table: Tensor) -> bool:
    if table.op.type != "VarHandleOp":
        return False
    return (tf.TensorShape(table.op.get_attr("shape")).num_elements() or 0) >= _LARGE


def _is_only_written_whole(gather: Op) -> bool:
    table = gather.inputs[0]
    return (
        _is_large(table)
        and not gather.get_attr("batch_dims")
        and all(_WHOLE_TABLE.match(user.type) for user in table.consumers())
    )


def _is_plain_adagrad(op: Op) -> bool:
    """The optimizer's Unique sees to it that no row comes twice."""
    if op.type != "ResourceSparseApplyAdagrad" or op.get_attr("T") != tf.float32:
        return False
    table, _, _, _, rows = op.inputs
    return (
        op.get_attr("update_slots")
        and not op.get_attr("use_locking")
        and (rows.op.type, rows.value_index) == ("Unique", 0)
        and _is_large(table)
    )


def _adagrad(inputs: Sequence[Tensor]) -> list[Tensor]:
    """All rows at once, where TensorFlow's kernel goes row by row. The result waits for the writes."""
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
