"""The kernels of beam search and of greedy matching."""

from __future__ import annotations

import tensorflow.compat.v2 as tf

from tpu_compat.types import Tensor


def gather_tree(
    step_ids: Tensor,
    parent_ids: Tensor,
    max_sequence_lengths: Tensor,
    end_token: Tensor,
    name: str | None = None,
) -> Tensor:
    """Follow each beam back from its last step. Shapes are [time, batch, beam]."""
    with tf.name_scope(name or "GatherTree"):
        step_ids, parent_ids = tf.convert_to_tensor(step_ids), tf.convert_to_tensor(parent_ids)
        steps, batch, width = tf.unstack(tf.shape(step_ids), 3)
        lengths = tf.cast(max_sequence_lengths, tf.int32)
        used = tf.range(steps)[:, None, None] < lengths[None, :, None]
        own = tf.ensure_shape(tf.broadcast_to(tf.range(width), [batch, width]), step_ids.shape[1:])
        parents = tf.where(used, tf.cast(parent_ids, tf.int32), own)
        # Entry t is the beam to be at in step t - 1. The extra step gives the last one its own.
        beams = tf.scan(
            lambda beam, parent: tf.ensure_shape(tf.gather(parent, beam, batch_dims=1), own.shape),
            tf.concat([parents, own[None]], 0),
            own,
            reverse=True,
        )[1:]
        ids = tf.gather(step_ids, beams, batch_dims=2)
        end = tf.cast(end_token, ids.dtype)
        ended = tf.cumsum(tf.cast(tf.equal(ids, end), tf.int32), exclusive=True) > 0
        return tf.ensure_shape(tf.where(used & ~ended, ids, end), step_ids.shape)


def bipartite_match(
    distance_mat: Tensor, num_valid_rows: Tensor, top_k: int = -1, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """Pair the nearest free row and column, again and again. -1 marks those left over."""
    with tf.name_scope(name or "BipartiteMatch"):
        distances = tf.stop_gradient(tf.convert_to_tensor(distance_mat, tf.float32))
        height, width = tf.unstack(tf.shape(distances), 2)
        valid = tf.cast(tf.reshape(num_valid_rows, []), tf.int32)
        valid = tf.where(valid < 0, height, tf.minimum(valid, height))
        count = tf.minimum(valid, width)
        rows, columns = tf.range(height), tf.range(width)

        def pair(done: Tensor, by_row: Tensor, by_column: Tensor) -> tuple[Tensor, ...]:
            free = tf.where(((by_row < 0) & (rows < valid))[:, None] & (by_column < 0))
            nearest = free[tf.argmin(tf.gather_nd(distances, free))]
            row, column = tf.unstack(tf.cast(nearest, tf.int32), 2)
            return (
                done + 1,
                tf.where(tf.equal(rows, row), column, by_row),
                tf.where(tf.equal(columns, column), row, by_column),
            )

        return tf.while_loop(
            lambda done, *_: done < (tf.minimum(count, top_k) if top_k > 0 else count),
            pair,
            (0, -tf.ones_like(rows), -tf.ones_like(columns)),
        )[1:]
