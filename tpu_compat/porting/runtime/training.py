"""Small functions for a port's schedule, gradients and summaries."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tpu_compat.types import Tensor


def piecewise_constant(step: Tensor, boundaries: list[int], values: list[Any]) -> Tensor:
    """values[i], up to and including the step boundaries[i]."""
    passed = sum(ops.cast(step > boundary, "int32") for boundary in boundaries)
    return ops.stack([ops.cast(each, "float32") for each in values])[passed]


def is_named(weight: keras.Variable, *words: str) -> bool:
    """Whether the weight's path has one of these in it."""
    return any(word in weight.path for word in words)


def without_none(values: list[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def gradients_of(
    tape: tf.GradientTape,
    objective: Tensor,
    weights: list[keras.Variable],
    chosen: list[keras.Variable],
) -> list[Any]:
    """A gradient for each of `weights`, which is None unless the weight is among the `chosen`."""
    gradients = dict(zip(map(id, chosen), tape.gradient(objective, chosen), strict=True))
    return [gradients.get(id(weight)) for weight in weights]


def rows_of_loop(gradient: Any) -> tf.IndexedSlices:
    """Through a loop, TF1 gave an embedding's gradient for the used rows, and for row 0."""
    whole = tf.convert_to_tensor(gradient)
    count = tf.shape(whole)[0]
    used = tf.reduce_any(tf.not_equal(tf.reshape(whole, [count, -1]), 0), 1)
    rows = tf.where(used | tf.equal(tf.range(count), 0))[:, 0]
    return tf.IndexedSlices(tf.gather(whole, rows), rows, tf.shape(whole))


def all_rows(gradient: Any) -> tf.IndexedSlices:
    """Where both branches of a cond gather from an embedding, TF1's gradient listed every row."""
    whole = tf.convert_to_tensor(gradient)
    return tf.IndexedSlices(whole, tf.range(tf.shape(whole)[0]), tf.shape(whole))


def as_images(x: Tensor) -> Tensor:
    """Scaled as TF1's image summary scales them: 0 is black, or grey where some values are negative."""
    if "float" not in ops.dtype(x):
        return x
    scaled = ops.divide_no_nan(x, ops.max(ops.abs(x), (1, 2, 3), keepdims=True))
    return ops.where(ops.min(x, (1, 2, 3), keepdims=True) < 0, (scaled + 1) / 2, scaled)


def log(name: str, value: Tensor) -> None:
    """Print it in the steps that write summaries."""
    if tf.get_static_value(tf.summary.should_record_summaries()) in (None, True):
        tf.print(f"{name} =", value)
