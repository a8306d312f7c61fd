"""Updates the used rows of a large embedding all at once, where TensorFlow's kernels go row by row."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tpu_compat.types import Op, Tensor

# In elements of the table. A smaller one stays in the cache, and its step is short anyway.
_LARGE = 1 << 18
_ADAGRAD, _MOMENTUM = "ResourceSparseApplyAdagrad", "ResourceSparseApplyMomentum"


def faster(op: Op, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """In place of such an update, a tensor that waits for other ops to do its work."""
    if op.type not in (_ADAGRAD, _MOMENTUM) or not _is_plain(op):
        return None
    table, accumulator, rate, gradient, rows, *momentum = inputs
    old_total, old = (
        tf.raw_ops.ResourceGather(resource=each, indices=rows, dtype=tf.float32)
        for each in (accumulator, table)
    )
    if op.type == _ADAGRAD:
        total = old_total + tf.square(gradient)
        change = rate * gradient * tf.math.rsqrt(total)
    else:
        total = old_total * momentum[0] + gradient
        is_nesterov = op.get_attr("use_nesterov")
        change = rate * gradient + total * momentum[0] * rate if is_nesterov else rate * total
    # ResourceScatterSub takes a lock for each row.
    writes = [
        tf.raw_ops.ResourceScatterUpdate(resource=each, indices=rows, updates=values)
        for each, values in ((accumulator, total), (table, old - change))
    ]
    with tf.control_dependencies(writes):
        return [tf.identity(rate)]


def _is_plain(op: Op) -> bool:
    """The optimizer's Unique sees to it that no row comes twice."""
    table, rows = op.inputs[0].op, op.inputs[4]
    return (
        op.get_attr("T") == tf.float32
        and (op.type != _ADAGRAD or op.get_attr("update_slots"))
        and not op.get_attr("use_locking")
        and (rows.op.type, rows.value_index) == ("Unique", 0)
        and table.type == "VarHandleOp"
        and (tf.TensorShape(table.get_attr("shape")).num_elements() or 0) >= _LARGE
    )
