"""Gives each seeded random op one stream, the one that it would have under a Session.

A stateful kernel starts afresh in every function that it is traced into, so a step that is traced
twice (with and without summaries, say) would draw the same dropout masks twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tpu_compat.graph import random_ops
from tpu_compat.types import Op, Tensor

_PHILOX = 1


def hidden_streams(order: Iterable[Op]) -> list[Op]:
    """Seeded ops whose state we cannot hold in a variable: samplers, and draws inside loops."""
    return [
        op
        for op in order
        if not random_ops.stateless_twin(op.type)
        and not op.type.endswith("Dataset")
        and random_ops.holds_seeded_stream(op)
    ]


class Streams:
    """The state of each seeded draw, in a variable. Construct it under the strategy's scope."""

    def __init__(self, order: Sequence[Op]) -> None:
        # A Philox state as the stateful kernels set it up: counter (low, high), then key.
        self.states = {
            op: tf.Variable([0, op.get_attr("seed2"), op.get_attr("seed")], False, dtype=tf.int64)
            for op in order
            if random_ops.stateless_twin(op.type) and random_ops.is_seeded(op.node_def)
        }

    def draw(
        self, op: Op, inputs: list[Tensor], state: Tensor, replica: int | Tensor
    ) -> list[Tensor]:
        shape = inputs[0]
        size = tf.cast(tf.reduce_prod(shape), tf.uint64)
        words = tf.raw_ops.RngReadAndSkip(resource=state, alg=_PHILOX, delta=size)
        arguments = dict(
            shape=shape,
            counter=tf.bitcast(words[:2], tf.uint64),
            key=tf.bitcast(words[2:3] + tf.cast(replica, tf.int64) * (1 << 32), tf.uint64),
            alg=_PHILOX,
        )
        if op.type == "RandomUniformInt":
            arguments.update(minval=inputs[1], maxval=inputs[2])
        else:
            arguments.update(dtype=op.outputs[0].dtype)
        return [getattr(tf.raw_ops, str(random_ops.stateless_twin(op.type)))(**arguments)]
