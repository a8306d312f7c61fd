"""The kernels behind tf.contrib.layers.crossed_column."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow.compat.v2 as tf

from tpu_compat.types import Tensor

_FIRST_HASH = 0xDECAFCAFFE
_SPREAD = 0x9E3779B97F4A7800 - 2**64
_JOINT = "_X_"


def sparse_feature_cross_v2(
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_type: tf.DType,
    internal_type: tf.DType,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    return tf.raw_ops.SparseCross(
        indices=indices,
        values=values,
        shapes=shapes,
        dense_inputs=dense,
        hashed_output=hashed_output,
        num_buckets=num_buckets,
        hash_key=hash_key,
        out_type=out_type,
        internal_type=internal_type,
        name=name,
    )


def sparse_feature_cross(
    indices: Sequence[Tensor],
    values: Sequence[Tensor],
    shapes: Sequence[Tensor],
    dense: Sequence[Tensor],
    hashed_output: bool,
    num_buckets: int,
    out_type: tf.DType,
    internal_type: tf.DType,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The first version mixed its hashes in a way that TensorFlow's own op does not."""
    cross = functools.partial(
        sparse_feature_cross_v2, hashed_output=False, num_buckets=0, hash_key=0, out_type=tf.string
    )
    if not hashed_output:
        return cross(indices, values, shapes, dense, internal_type=internal_type, name=name)
    with tf.name_scope(name or "SparseFeatureCross"):
        # Crossing the features' own hashes as text gives every combination, in order.
        where, texts, shape = cross(
            indices,
            [*map(_hash_as_text, values)],
            shapes,
            [*map(_hash_as_text, dense)],
            internal_type=tf.string,
        )
        parts = tf.strings.to_number(tf.strings.split(texts, _JOINT).values, tf.int64)
        mixed = tf.constant(_FIRST_HASH, tf.int64)
        for column in tf.unstack(tf.reshape(parts, [-1, len(values) + len(dense)]), axis=1):
            shifted = tf.bitwise.left_shift(mixed, 10) + tf.bitwise.right_shift(mixed, 4)
            mixed = tf.bitwise.bitwise_xor(mixed, column + _SPREAD + shifted)
        buckets = tf.bitcast(mixed, tf.uint64) % (num_buckets or tf.int64.max)
        return where, tf.bitcast(buckets, tf.int64), shape


def _hash_as_text(feature: Tensor) -> Tensor:
    if feature.dtype != tf.string:
        return tf.strings.as_string(feature)
    prints = tf.fingerprint(tf.reshape(feature, [-1]))
    return tf.strings.as_string(tf.reshape(tf.bitcast(prints, tf.int64), tf.shape(feature)))
