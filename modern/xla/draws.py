"""A faster generator for large uniform draws that have no seed, such as dropout's.

Such a draw differs in every run, under TF 1.15 too, so only its distribution has to be kept.
"""

from __future__ import annotations

import functools

import tensorflow as tf

from tpu_compat.graph import random_ops
from tpu_compat.types import ConcreteFunction, Op, Tensor

# In elements. Below it, the call takes as long as TensorFlow's kernel.
_LARGE = 1 << 16
_MANTISSA = 23
# SplitMix64, by Steele, Lea and Flood (2014): its increment, then each round's shift and factor.
_INCREMENT = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def faster(op: Op, inputs: list[Tensor]) -> list[Tensor] | None:
    """The outputs of `op`, if it is such a draw. TensorFlow draws a new start for each."""
    if op.type != "RandomUniform" or random_ops.is_seeded(op.node_def):
        return None
    [drawn] = op.outputs
    if drawn.dtype != tf.float32 or (drawn.shape.num_elements() or 0) < _LARGE:
        return None
    # tf.random.uniform would take on the process's seed, and the stream would be the same each run.
    start = tf.raw_ops.RandomUniformInt(
        shape=tf.constant([], tf.int32), minval=tf.constant(0, tf.int64), maxval=tf.int64.max
    )
    return [tf.reshape(uniform(drawn.shape.num_elements())(start), drawn.shape)]


@functools.lru_cache(maxsize=32)
def uniform(count: int) -> ConcreteFunction:
    """From a start to multiples of 2 ** -23 in [0, 1), which is what RandomUniform gives."""

    def draw(start: Tensor) -> Tensor:
        unsigned = functools.partial(tf.constant, dtype=tf.uint64)
        places = tf.cast(tf.range(1, count + 1, dtype=tf.int64), tf.uint64)
        bits = tf.bitcast(start, tf.uint64) + places * unsigned(_INCREMENT)
        for shift, factor in _ROUNDS:
            shifted = tf.bitwise.right_shift(bits, unsigned(shift))
            bits = tf.bitwise.bitwise_xor(bits, shifted) * unsigned(factor)
        # The generator's last step changes only lower bits than these.
        top = tf.cast(tf.bitwise.right_shift(bits, unsigned(64 - _MANTISSA)), tf.int32)
        return tf.cast(top, tf.float32) * 2.0**-_MANTISSA

    with tf.init_scope():
        compiled = tf.function(draw, jit_compile=True, autograph=False)
        return compiled.get_concrete_function(tf.TensorSpec([], tf.int64))
