"""For inputs.py: turns sparse tensors and feature columns into dense numbers, on TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_compat.types import Tensor


def padded_ids(ids: Any, weights: Any = None, safe: bool = False, combiner: str = "sum") -> Any:
    """A row of ids for each example, and their weights. Its length is a power of two.

    What fills a row up has the weight 0, and is an id that the batch uses anyway. With `safe`, as
    in safe_embedding_lookup_sparse, negative ids are dropped, and an example without any uses id 0.
    """
    if ids.shape.rank != 2:
        shape = [tf.shape(ids)[0], -1]
        ids, weights = (x if x is None else tf.sparse.reshape(x, shape) for x in (ids, weights))
    given = tf.ones_like(ids.values, tf.float32) if weights is None else weights.values
    kept = (ids.values >= 0) & ((given > 0) | (combiner == "sum")) | (not safe)
    rows, count = tf.boolean_mask(ids.indices[:, 0], kept), ids.dense_shape[0]
    values, given = (
        tf.RaggedTensor.from_value_rowids(tf.boolean_mask(each, kept), rows, count)
        for each in (tf.cast(ids.values, tf.int64), given)
    )
    powers = 2 ** tf.range(32, dtype=tf.int64)
    shape = [count, tf.reduce_min(tf.boolean_mask(powers, powers >= values.bounding_shape(1)))]
    has_empty = tf.reduce_any(values.row_lengths() == 0) & safe
    filler = tf.maximum(tf.reduce_max(values.flat_values), 0) * tf.cast(~has_empty, tf.int64)
    dense = values.to_tensor(filler, shape=shape), given.to_tensor(0, shape=shape)
    return tuple(tf.ensure_shape(each, [None, None]) for each in dense)


def encoded_columns(columns: Sequence[Any], features: Any, combiner: str = "") -> Any:
    """For each column, its numbers or its padded_ids. A linear model has a `combiner`."""

    def encoded(column: Any) -> Tensor:
        if hasattr(column, "initializer"):  # an embedding
            return ids_of(column.source, column.combiner)
        if combiner and hasattr(column, "ids"):
            return ids_of(column, combiner)
        return tf.ensure_shape(column.dense(features), [None, column.size])

    def ids_of(column: Any, how: str) -> Any:
        return padded_ids(column.ids(features), column.id_weights(features), True, how)

    return tuple(map(encoded, columns))
