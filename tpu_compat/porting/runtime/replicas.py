"""Sums and means of gradients over a strategy's replicas."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat.porting.runtime.functions import without_none


def replicas() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def sum_over_replicas(value: Any) -> Any:
    """Of a gradient or a list of them. all_reduce does the same, and takes far longer to trace."""

    def totals(strategy: tf.distribute.Strategy, parts: list[Any]) -> Any:
        return strategy.extended.batch_reduce_to("SUM", [(each, each) for each in parts])

    sums = tf.distribute.get_replica_context().merge_call(totals, (tf.nest.flatten(value),))
    return tf.nest.pack_sequence_as(value, sums)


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
    gather = tf.distribute.get_replica_context().all_gather
    return tf.nest.map_structure(
        lambda rows: gather(rows, 0) if tf.is_tensor(rows) and rows.shape.rank else rows, share
    )
