"""Keeps XLA to the arithmetic that the source spells out.

Left alone, it regroups sums, and fuses a product into the next sum without rounding it. Either can
turn a zero or an epsilon into a NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph.replay import Replay, copy_op
from tpu_compat.modern.xla import while_loops
from tpu_compat.types import Op, Tensor

# XLA merges these with the op that uses them.
_MERGED = {*"Mul Square SquaredDifference RealDiv Reciprocal Exp Pow Sqrt Rsqrt Cast".split()}


def copy(op: Op, inputs: list[Tensor], constants: Collection[Op]) -> Sequence[Tensor]:
    """The outputs of a copy of `op` in an XLA function. `constants` are ops that never change."""
    if op.type in while_loops.LOOPS:
        return _loop(op, inputs)
    if op in constants or not op.outputs or op.outputs[0].dtype != tf.float32:
        return copy_op(op, inputs).outputs
    if op.type == "Mean":
        total = tf.reduce_sum(inputs[0], inputs[1], op.get_attr("keep_dims"))
        return [_quotient(total, tf.size(inputs[0]) // tf.maximum(tf.size(total), 1))]
    # TensorFlow multiplies by the reciprocal too, but for a constant divisor only.
    if op.type == "RealDiv" and op.inputs[1].op not in constants:
        if not (inputs[1].shape.is_fully_defined() and inputs[1].shape == op.outputs[0].shape):
            return [_quotient(*inputs)]
    outputs = copy_op(op, inputs).outputs
    if op.type in _MERGED or internals.graphs.is_hidden_from_grappler(op):
        return [_opaque(outputs[0])]
    return outputs


def _opaque(value: Tensor) -> Tensor:
    """The same value, which no rewrite sees through. XLA's own barrier would also stop fusion."""
    # Built directly: there is one for most ops, and the usual call takes three times as long.
    create = functools.partial(internals.graphs.create_op, value.graph)
    [same] = create("Equal", [value, value], [tf.bool]).outputs
    return create("SelectV2", [same, value, tf.constant(math.nan)], [tf.float32]).outputs[0]


def _quotient(dividend: Tensor, divisor: Tensor) -> Tensor:
    """XLA multiplies by the reciprocal, and in single precision floor(82 / 41) is then 1."""
    return tf.cast(tf.cast(dividend, tf.float64) / tf.cast(divisor, tf.float64), tf.float32)


def _loop(op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
    body = internals.graphs.body_of(op)
    constants = {each for each in body.get_operations() if each.type == "Const"}

    def exact_body(*arguments: Tensor) -> list[Tensor]:
        given = {tensor.name: value for tensor, value in zip(body.inputs, arguments)}
        return Replay(given, lambda inner, values: copy(inner, values, constants))(body.outputs)

    return copy_op(op, inputs, body=internals.graphs.as_attribute(exact_body, body.inputs)).outputs
