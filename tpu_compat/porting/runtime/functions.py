"""Small functions for a port's model, loss and input."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tpu_compat.types import Tensor

# In a port, its own folder.
HERE = Path(__file__).parent


def data_file(name: str) -> str:
    """A vocabulary, or a file that the original prepared."""
    return str(HERE / "data" / name)


def data_pattern(pattern: str) -> str:
    """For files that the original prepared."""
    return os.path.join(glob.escape(str(HERE / "data")), pattern)


def load_array(name: str) -> np.ndarray:
    """One of the arrays that the original held in memory."""
    with np.load(HERE / "arrays.npz") as arrays:
        return arrays[name]


def load_data(name: str) -> Any:
    """One of the lists or dicts that the original held in memory."""
    kinds: dict[str, Any] = {each.__name__: each for each in (tuple, dict, set, frozenset, bytes)}
    kinds.update(text="".join, environ=os.environ.__getitem__)

    def value(stored: Any) -> Any:
        """JSON has few types, so any other is stored as {its name: its content}."""
        if isinstance(stored, dict):
            [(kind, content)] = stored.items()
            return kinds[kind](value(content))
        return [value(each) for each in stored] if isinstance(stored, list) else stored

    return value(json.loads((HERE / "data.json").read_text("utf-8"))[name])


def computed(outputs: dict[str, Any]) -> dict[str, Any]:
    """Without those that this mode has not."""
    return {name: value for name, value in outputs.items() if value is not None}


def cond_on_size(test: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """tf.cond, but where the size is known it does not trace the branch for other sizes."""
    known = tf.get_static_value(test)
    if known is None:
        return tf.cond(test, if_true, if_false)
    return if_true() if known else if_false()


def straight_through(x: Tensor, y: Tensor) -> Tensor:
    """The value of y, with the gradient of x."""
    return ops.stop_gradient(y) + (x - ops.stop_gradient(x))


def spec_of(feature: keras.KerasTensor) -> tf.TypeSpec:
    kind = tf.SparseTensorSpec if feature.sparse else tf.TensorSpec
    return kind(feature.shape, feature.dtype)


def normalize(
    x: Tensor, mean: Tensor, variance: Tensor, offset: Tensor, scale: Tensor, epsilon: float
) -> Tensor:
    """tf.nn.batch_normalization."""
    factor = ops.rsqrt(variance + epsilon)
    if scale is not None:
        factor = factor * scale
    shift = -mean * factor if offset is None else offset - mean * factor
    return x * factor + shift


def weighted_loss(losses: Tensor, weights: Tensor) -> Tensor:
    """The reduction of tf.losses: the weighted sum, over the number of weights that are not 0."""
    weights = ops.broadcast_to(ops.cast(weights, losses.dtype), ops.shape(losses))
    count = ops.sum(ops.cast(ops.not_equal(weights, 0), losses.dtype))
    return ops.divide_no_nan(ops.sum(losses * weights), count)


def piecewise_constant(step: Tensor, boundaries: list[int], values: list[Any]) -> Tensor:
    """values[i], up to and including the step boundaries[i]."""
    passed = sum(tf.cast(step > boundary, tf.int32) for boundary in boundaries)
    return tf.gather(values, passed)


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
    if not x.dtype.is_floating:
        return x
    scaled = tf.math.divide_no_nan(x, tf.reduce_max(tf.abs(x), [1, 2, 3], keepdims=True))
    return tf.where(tf.reduce_min(x, [1, 2, 3], keepdims=True) < 0, (scaled + 1) / 2, scaled)


def log(name: str, value: Tensor) -> None:
    """Print it in the steps that write summaries."""
    if tf.get_static_value(tf.summary.should_record_summaries()) in (None, True):
        tf.print(f"{name} =", value)
