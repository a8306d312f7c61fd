"""What takes the place of TensorFlow's definitions of these names, in a port's layers.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from tpu_compat.porting.runtime.on_jax.arrays import gather, gather_nd, sequence_mask
from tpu_compat.porting.runtime.on_jax.flow import tensor_array, while_loop
from tpu_compat.porting.runtime.on_jax.neural import maximum, reduce_logsumexp
from tpu_compat.types import Tensor


def combined_rows(
    table: Any, listed: Sequence[Tensor], combiner: str = "mean", max_norm: float | None = None
) -> Tensor:
    """For each example, the table's rows for its ids as one. `listed` is what padded_ids gives."""
    ids, weights = listed
    # Each row is taken once, as in TF1, where clipping sees the sum of its gradients.
    ordered = ops.sort(ops.reshape(ids, [-1]))
    rows = gather(table, ordered)
    if max_norm is not None:
        squares = ops.sum(ops.square(rows), -1, keepdims=True)
        rows = rows * max_norm / ops.sqrt(maximum(squares, max_norm**2))
    places = ops.reshape(ops.searchsorted(ordered, ops.reshape(ids, [-1])), ops.shape(ids))
    total = ops.sum(gather(rows, places) * weights[..., None], 1)
    counts = {"mean": ops.sum(weights, 1), "sqrtn": ops.sqrt(ops.sum(ops.square(weights), 1))}
    return total if combiner == "sum" else ops.divide_no_nan(total, counts[combiner][:, None])


class DenseFeatures(keras.layers.Layer):
    """The columns' numbers, side by side. It takes what encoded_columns gives.

    `columns` has None for one that is numbers already, and else the arguments of its embedding.
    """

    def __init__(self, columns: list[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.columns = columns
        self.embedded = {each["name"]: each for each in columns if each}

    def build(self) -> None:
        self.tables = [
            self.add_weight(each["shape"], each["initializer"], name=name)
            for name, each in self.embedded.items()
        ]

    def call(self, encoded: Sequence[Any]) -> Tensor:
        tables, parts = dict(zip(self.embedded, self.tables, strict=True)), list(encoded)
        for at, each in enumerate(self.columns):
            if each:
                options = each.get("combiner", "mean"), each.get("max_norm")
                parts[at] = combined_rows(tables[each["name"]], parts[at], *options)
        return ops.concatenate(parts, 1)


class LinearModel(keras.layers.Layer):
    """A weighted sum of the columns. `sizes` says how many numbers or ids each has, by its name."""

    def __init__(
        self, sizes: list[tuple[str, int]], units: int = 1, combiner: str = "sum", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.sizes, self.units, self.combiner = sizes, units, combiner

    def build(self) -> None:
        self.tables = [self.add_weight((n, self.units), "zeros", name=key) for key, n in self.sizes]
        self.bias = self.add_weight((self.units,), "zeros", name="bias")

    def call(self, encoded: Sequence[Any]) -> Tensor:
        parts = [
            combined_rows(table, each, self.combiner)
            if isinstance(each, list | tuple)
            else ops.matmul(each, table)
            for each, table in zip(encoded, self.tables, strict=True)
        ]
        return sum(parts) + self.bias


def crf_log_likelihood(logits: Tensor, tags: Tensor, lengths: Tensor, transitions: Any) -> Tensor:
    """Of each sequence's tags. `transitions[i, j]` is the score of tag j after tag i."""
    length = ops.shape(logits)[1]
    counts = sequence_mask(lengths, length)
    tags = ops.where(counts, tags, ops.zeros_like(tags))
    of_pairs = gather_nd(transitions, ops.stack([tags[:, :-1], tags[:, 1:]], -1))
    score = ops.sum(ops.where(counts, gather(logits, tags, batch_dims=2), 0.0), 1)
    score += ops.sum(ops.where(counts[:, 1:], of_pairs, 0.0), 1)

    def extend(at: Tensor, paths: Tensor) -> tuple[Tensor, Tensor]:
        """`paths` sums up all that end in each tag."""
        longer = logits[:, at] + reduce_logsumexp(paths[:, :, None] + transitions, 1)
        return at + 1, ops.where(counts[:, at][:, None], longer, paths)

    _, paths = while_loop(lambda at, _: at < length, extend, (1, logits[:, 0]))
    return score - ops.where(counts[:, 0], reduce_logsumexp(paths, 1), 0.0)


def crf_decode(logits: Tensor, transitions: Any, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's best tags, by Viterbi's method, and their score. Past its end, tags are 0."""
    logits, length = ops.stop_gradient(logits), ops.shape(logits)[1]
    counts = sequence_mask(ops.maximum(lengths, 1), length)

    def extend(at: Tensor, best: Tensor, before: Any) -> tuple[Any, ...]:
        """The best score of a path that ends in each tag, and the tag before it."""
        scores, moves = best[:, :, None] + transitions, counts[:, at][:, None] & (at > 0)
        tags = ops.where(moves, ops.argmax(scores, 1), ops.arange(logits.shape[2]))
        best = ops.where(moves, logits[:, at] + ops.max(scores, 1), best)
        return at + 1, best, before.write(at, tags)

    def step_back(at: Tensor, tag: Tensor, tags: Any) -> tuple[Any, ...]:
        return at - 1, gather(before.read(at), tag, batch_dims=1), tags.write(at, tag)

    start = 0, logits[:, 0], tensor_array("int32", length)
    _, best, before = while_loop(lambda at, *_: at < length, extend, start)
    end = length - 1, ops.argmax(best, 1), tensor_array("int32", length)
    _, _, tags = while_loop(lambda at, *_: at >= 0, step_back, end)
    return ops.where(counts, ops.transpose(tags.stack()), 0), ops.max(best, 1)
