"""The decoders and the attention of tf.contrib.seq2seq."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_compat.types import Tensor


def masked_memory(memory: Tensor, lengths: Tensor) -> Tensor:
    """With zeros past each sequence's end."""
    return memory * tf.sequence_mask(lengths, tf.shape(memory)[1], memory.dtype)[:, :, None]


def masked_scores(scores: Tensor, lengths: Tensor, fill: float = float("-inf")) -> Tensor:
    """After a softmax, what lies past a sequence's end has no weight."""
    return tf.where(tf.sequence_mask(lengths, tf.shape(scores)[1]), scores, fill)


def luong_scores(query: Tensor, keys: Tensor) -> Tensor:
    return tf.matmul(query[:, None], keys, transpose_b=True)[:, 0]


def bahdanau_scores(query: Tensor, keys: Tensor, v: Any, g: Any = None, b: Any = None) -> Tensor:
    """With `g` and `b`, `v` is scaled to the length `g`, and the sum has a bias."""
    if g is None:
        return tf.reduce_sum(v * tf.tanh(keys + query[:, None]), 2)
    scaled = g * v * tf.math.rsqrt(tf.reduce_sum(tf.square(v)))
    return tf.reduce_sum(scaled * tf.tanh(keys + query[:, None] + b), 2)


def tile_batch(x: Tensor, times: int) -> Tensor:
    """Each example so many times in a row, once for each beam."""
    return tf.repeat(x, times, axis=0)


class TrainingHelper:
    """Feeds a decoder the true sequence.

    Every helper has the `first` inputs and which sequences are `finished` from the start. Its `follow`
    takes a step's logits, and gives the chosen ids, which sequences end there, and the next inputs.
    """

    def __init__(self, inputs: Tensor, lengths: Tensor, time_major: bool = False) -> None:
        rows = inputs if time_major else tf.transpose(inputs, [1, 0, 2])
        self.rows = tf.pad(rows, [[0, 1], [0, 0], [0, 0]])  # for after the last step
        self.lengths = tf.cast(lengths, tf.int32)
        self.first, self.finished = self.rows[0], tf.equal(self.lengths, 0)

    def follow(self, time: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return tf.argmax(logits, -1, tf.int32), time + 1 >= self.lengths, self.rows[time + 1]


class ScheduledEmbeddingTrainingHelper(TrainingHelper):
    """With this probability, an input is sampled from the last logits. The other steps give the id -1."""

    def __init__(
        self,
        inputs: Tensor,
        lengths: Tensor,
        embed: Callable[[Tensor], Tensor],
        probability: Any,
        time_major: bool = False,
    ) -> None:
        super().__init__(inputs, lengths, time_major)
        self.embed, self.probability = embed, probability

    def follow(self, time: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, finished, true = super().follow(time, logits)
        is_sampled = tf.random.uniform(tf.shape(self.lengths)) < self.probability
        ids = tf.where(is_sampled, tf.random.categorical(logits, 1, tf.int32)[:, 0], -1)
        places = tf.where(is_sampled & ~tf.reduce_all(finished))
        sampled = self.embed(tf.gather_nd(ids, places))
        return ids, finished, tf.tensor_scatter_nd_update(true, places, sampled)


class GreedyEmbeddingHelper:
    """Feeds a decoder its own best guess, until that is the end token."""

    def __init__(
        self, embed: Callable[[Tensor], Tensor], start_tokens: Any, end_token: Any
    ) -> None:
        self.embed, self.end_token = embed, end_token
        self.first = embed(tf.convert_to_tensor(start_tokens))
        self.finished = tf.zeros_like(start_tokens, tf.bool)

    def follow(self, time: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ids = tf.argmax(logits, -1, tf.int32)
        return ids, tf.equal(ids, self.end_token), self.embed(ids)


def with_shapes_of(values: Any, models: Any) -> Any:
    """A loop's variables must keep their static shapes."""
    return tf.nest.map_structure(
        lambda x, model: tf.ensure_shape(x, model.shape) if tf.is_tensor(x) else x, values, models
    )


def by_time_or_batch(time_major: bool, *steps: Tensor) -> list[Tensor]:
    """Each has the time first, and keeps that only with `time_major`."""
    return [x if time_major else tf.transpose(x, [1, 0, *range(2, x.shape.rank)]) for x in steps]


def dynamic_decode(
    step: Callable[..., Any],
    helper: Any,
    state: list[Any],
    maximum_iterations: Any = None,
    time_major: bool = False,
    impute_finished: bool = False,
) -> tuple[Tensor, Tensor, list[Any], Tensor]:
    """Calls `step(inputs, *state)`, which gives logits and the next state, until all sequences end.

    Returns the logits and ids of all steps, the last state, and the lengths. With `impute_finished`,
    a sequence that has ended gives zeros and keeps its state.
    """

    def unless_finished(finished: Tensor, new: Any, old: Any) -> Any:
        if not (impute_finished and tf.is_tensor(new) and new.shape.rank):
            return new
        return tf.where(tf.reshape(finished, [-1] + [1] * (new.shape.rank - 1)), old, new)

    def body(time: Tensor, written: Any, *carried: Any) -> Any:
        inputs, state, finished, lengths = carried
        logits, *new = step(inputs, *state)
        ids, ends, inputs = helper.follow(time, logits)
        given = (unless_finished(finished, each, tf.zeros_like(each)) for each in (logits, ids))
        written = [steps.write(time, each) for steps, each in zip(written, given, strict=True)]
        state = [unless_finished(finished, *pair) for pair in zip(new, state, strict=True)]
        lengths = tf.where(finished, lengths, time + 1)
        return (
            time + 1,
            written,
            *with_shapes_of((inputs, state, finished | ends, lengths), carried),
        )

    empty = [tf.TensorArray(kind, 0, dynamic_size=True) for kind in (tf.float32, tf.int32)]
    start = helper.first, state, helper.finished, tf.zeros_like(helper.finished, tf.int32)
    _, written, _, state, _, lengths = tf.while_loop(
        lambda time, written, inputs, state, finished, lengths: ~tf.reduce_all(finished),
        body,
        (0, empty, *start),
        maximum_iterations=maximum_iterations,
    )
    logits, ids = by_time_or_batch(time_major, *(each.stack() for each in written))
    return logits, ids, state, lengths


def beam_search(
    step: Callable[..., Any],
    helper: GreedyEmbeddingHelper,
    state: list[Tensor],
    beam_width: int,
    length_penalty_weight: float = 0.0,
    maximum_iterations: Any = None,
    time_major: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps the best `beam_width` sequences of each example. `step` and `state` have a row for each.

    Returns their ids and each step's scores, both [batch, time, beam], and their lengths.
    """
    end, batch = helper.end_token, tf.shape(helper.finished)[0]

    def of(parents: Tensor, values: Tensor) -> Tensor:
        return tf.gather(values, parents, batch_dims=1)

    def body(time: Tensor, written: Any, *carried: Any) -> Any:
        inputs, state, log_probs, finished, lengths = carried
        logits, *state = step(inputs, *state)
        words = logits.shape[-1]
        is_end = tf.equal(tf.range(words), end)
        more = tf.nn.log_softmax(tf.reshape(logits, [batch, beam_width, words]))
        more = tf.where(finished[:, :, None], tf.where(is_end, 0.0, tf.float32.min), more)
        totals = log_probs[:, :, None] + more
        longer = lengths[:, :, None] + tf.cast(~finished[:, :, None] & ~is_end, tf.int64)
        penalty = (5.0 + tf.cast(longer, tf.float32)) ** length_penalty_weight
        scores = totals / (penalty / 6.0**length_penalty_weight)
        scores, chosen = tf.math.top_k(tf.reshape(scores, [batch, -1]), beam_width)
        parents, ids = chosen // words, chosen % words
        rows = tf.reshape(parents + beam_width * tf.range(batch)[:, None], [-1])
        written = [a.write(time, x) for a, x in zip(written, (scores, ids, parents), strict=True)]
        new = (
            helper.embed(tf.reshape(ids, [-1])),
            [tf.gather(each, rows) if each.shape.rank else each for each in state],
            of(chosen, tf.reshape(totals, [batch, -1])),
            of(parents, finished) | tf.equal(ids, end),
            of(parents, lengths) + tf.cast(~of(parents, finished), tf.int64),
        )
        return time + 1, written, *with_shapes_of(new, carried)

    def step_back(beams: Tensor, parents: Tensor) -> Tensor:
        return with_shapes_of(of(beams, parents), beams)

    beams = tf.zeros([batch, beam_width], tf.int32) + tf.range(beam_width)
    empty = [
        tf.TensorArray(kind, 0, dynamic_size=True) for kind in (tf.float32, tf.int32, tf.int32)
    ]
    # At first there is only one sequence to extend.
    start = tf.where(beams > 0, float("-inf"), 0.0), beams > 0, tf.zeros_like(beams, tf.int64)
    _, written, _, _, _, _, lengths = tf.while_loop(
        lambda time, written, inputs, state, log_probs, finished, lengths: ~tf.reduce_all(finished),
        body,
        (0, empty, tile_batch(helper.first, beam_width), state, *start),
        maximum_iterations=maximum_iterations,
    )
    ids, parents = written[1].stack(), written[2].stack()
    # Each example's way back begins at its longest sequence's end.
    is_over = tf.range(tf.shape(ids)[0])[:, None] >= tf.cast(tf.reduce_max(lengths, 1), tf.int32)
    parents = tf.where(is_over[:, :, None], beams, parents)
    paths = tf.concat([tf.scan(step_back, parents, beams, reverse=True)[1:], beams[None]], 0)
    ids = tf.where(is_over[:, :, None], end, tf.gather(ids, paths, batch_dims=2))
    has_ended = tf.cumsum(tf.cast(tf.equal(ids, end), tf.int32), exclusive=True) > 0
    ids, scores = by_time_or_batch(time_major, tf.where(has_ended, end, ids), written[0].stack())
    return ids, scores, lengths
