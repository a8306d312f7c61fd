"""A linear-chain conditional random field, as tf.contrib.crf had it."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat.types import Tensor


def crf_log_likelihood(logits: Tensor, tags: Tensor, lengths: Tensor, transitions: Any) -> Tensor:
    """Of each sequence's tags. `transitions[i, j]` is the score of tag j after tag i."""
    transitions = tf.convert_to_tensor(transitions)
    counts = tf.sequence_mask(lengths, tf.shape(logits)[1])
    tags = tf.where(counts, tags, 0)
    of_tags = tf.gather(logits, tags, batch_dims=2)
    of_pairs = tf.gather_nd(transitions, tf.stack([tags[:, :-1], tags[:, 1:]], -1))
    score = tf.reduce_sum(tf.where(counts, of_tags, 0.0), 1)
    score += tf.reduce_sum(tf.where(counts[:, 1:], of_pairs, 0.0), 1)

    def extend(at: Tensor, paths: Tensor) -> tuple[Tensor, Tensor]:
        """`paths` sums up all that end in each tag."""
        longer = logits[:, at] + tf.reduce_logsumexp(paths[:, :, None] + transitions, 1)
        return at + 1, tf.ensure_shape(tf.where(counts[:, at, None], longer, paths), paths.shape)

    _, paths = tf.while_loop(lambda at, _: at < tf.shape(logits)[1], extend, (1, logits[:, 0]))
    return score - tf.where(counts[:, 0], tf.reduce_logsumexp(paths, 1), 0.0)


def crf_decode(logits: Tensor, transitions: Any, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's best tags, by Viterbi's method, and their score. Past its end, tags are 0."""
    transitions, first = tf.convert_to_tensor(transitions), logits[:, 0]
    counts = tf.sequence_mask(tf.maximum(lengths, 1), tf.shape(logits)[1])
    unmoved = tf.zeros_like(first, tf.int32) + tf.range(logits.shape[2])

    def extend(state: Any, at: Tensor) -> tuple[Tensor, Tensor]:
        """The best score of a path that ends in each tag, and the tag before it."""
        scores, moves = state[0][:, :, None] + transitions, counts[:, at, None] & (at > 0)
        best = tf.where(moves, logits[:, at] + tf.reduce_max(scores, 1), state[0])
        before = tf.where(moves, tf.argmax(scores, 1, tf.int32), unmoved)
        return tf.ensure_shape(best, first.shape), tf.ensure_shape(before, unmoved.shape)

    def step_back(tag: Tensor, before: Tensor) -> Tensor:
        return tf.ensure_shape(tf.gather(before, tag, batch_dims=1), tag.shape)

    best, before = tf.scan(extend, tf.range(tf.shape(logits)[1]), (first, unmoved))
    last = tf.argmax(best[-1], 1, tf.int32)
    tags = tf.concat([tf.scan(step_back, before, last, reverse=True)[1:], last[None]], 0)
    return tf.where(counts, tf.transpose(tags), 0), tf.reduce_max(best[-1], 1)
