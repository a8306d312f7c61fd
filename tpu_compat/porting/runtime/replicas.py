"""Sums and means of gradients over a strategy's replicas."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat.porting.runtime.training import without_none


def replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def sum_over_replicas(value: Any) -> Any:
    """Of a gradient or a list of them. all_reduce does the same, and takes far longer to trace."""

    def totals(strategy: tf.distribute.Strategy, parts: list[Any]) -> Any:
        return strategy.extended.batch_reduce_to("SUM", [(each, each) for each in parts])

    def rows(part: tf.IndexedSlices) -> tf.IndexedSlices:
        """A TPU's sum would make it dense, and an optimizer would then move every row."""
        values, indices = (context.all_gather(each, 0) for each in (part.values, part.indices))
        return tf.IndexedSlices(values, indices, part.dense_shape)

    context, parts = tf.distribute.get_replica_context(), tf.nest.flatten(value)
    dense = [each for each in parts if not isinstance(each, tf.IndexedSlices)]
    sums = iter(context.merge_call(totals, (dense,)) if dense else ())
    return tf.nest.pack_sequence_as(
        value, [rows(each) if isinstance(each, tf.IndexedSlices) else next(sums) for each in parts]
    )


def shares(gradients: list[Any]) -> list[Any]:
    """Each replica's part of gradients that they all have, for a Keras optimizer to add up."""
    if replicas() == 1:
        return gradients
    return [each if each is None else tf.scalar_mul(1 / replicas(), each) for each in gradients]


def mean_over_replicas(gradients: list[Any]) -> list[Any]:
    """The gradients of the whole batch."""
    if replicas() == 1:
        return gradients
    sums = iter(sum_over_replicas(without_none(gradients)))
    return shares([each if each is None else next(sums) for each in gradients])


def whole_batch(share: Any) -> Any:
    """All replicas' rows. A loss that is a sum, or has weights, is then that of one device."""
    if replicas() == 1:
        return share
    context = tf.distribute.get_replica_context()

    def joined(strategy: tf.distribute.Strategy, parts: Any) -> Any:
        return tf.concat(strategy.experimental_local_results(parts), 0)

    def whole(rows: Any) -> Any:
        if rows is None or not rows.shape.rank:
            return rows
        if rows.dtype == tf.string:
            return context.merge_call(joined, (rows,))
        wide = rows.dtype if rows.dtype.is_floating or rows.dtype == tf.int64 else tf.int32
        return tf.cast(context.all_gather(tf.cast(rows, wide), 0), rows.dtype)

    return tf.nest.map_structure(whole, share)
