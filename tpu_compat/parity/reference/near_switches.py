"""How the reference's ReLUs, absolute values and max pools fell, for a candidate that rounds otherwise.

This module also runs on Python 3.7 with TF 1.15, for the recorder.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from tpu_compat.types import Nest, Op, Tensor

NEAR_A_SWITCH = 1e-5  # of a tensor's largest element, as the tolerance for float32 has it
SWITCH_AT_ZERO = ("Relu", "Relu6", "LeakyRelu", "Abs")
_NEAREST = 64


def fetches(ops: Sequence[Op]) -> dict[str, Nest]:
    ops = [op for op in ops if op.inputs and op.inputs[0].dtype == tf.float32]
    return {
        "relus": [nearest_to_zero(op.inputs[0]) for op in ops if op.type in SWITCH_AT_ZERO],
        "pools": [wins(op.inputs[0], op) for op in ops if op.type == "MaxPool" and is_plain(op)],
    }


def nearest_to_zero(tensor: Tensor) -> list[Tensor]:
    """Its size, and the places and values of those elements that round-off could take across 0."""
    flat = tf.pad(tf.reshape(tensor, [-1]), [[0, _NEAREST]])
    distances = tf.where(tf.equal(flat, 0), tf.fill(tf.shape(flat), float("inf")), tf.abs(flat))
    places = tf.minimum(
        tf.nn.top_k(-distances, _NEAREST).indices, tf.maximum(tf.size(tensor) - 1, 0)
    )
    return [tf.size(tensor), places, tf.gather(flat, places)]


def is_plain(pool: Op) -> bool:
    """Whether every CPU build has its gradient: over rows and columns, with the channels last."""
    is_last = pool.get_attr("data_format") == b"NHWC" and pool.get_attr("ksize")[3] == 1
    return bool(is_last and pool.get_attr("padding") != b"EXPLICIT")


def wins(tensor: Tensor, pool: Op) -> Tensor:
    """In how many of the pool's windows each element is the one that gets the gradient."""
    windows = {name: pool.get_attr(name) for name in ("ksize", "strides", "padding")}
    largest = tf.raw_ops.MaxPool(input=tensor, **windows)
    counts = tf.raw_ops.MaxPoolGrad(
        orig_input=tensor, orig_output=largest, grad=tf.ones_like(largest), **windows
    )
    return tf.cast(counts, tf.int8)
