"""Small functions for a port's model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tpu_compat.types import Tensor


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


def no_negatives(ids: Tensor) -> Tensor:
    """Keras counts a negative id from the end. As in TF1, it is out of range after this."""
    return ops.where(ids < 0, ops.full_like(ids, 2**31 - 1), ids)


def unsigned_zeros(x: Tensor) -> Tensor:
    """For Keras's argmax and argmin, -0.0 is less than 0.0. For TF1's they are a tie."""
    return ops.where(ops.equal(x, 0), 0.0, x)


def hard_sigmoid(x: Tensor) -> Tensor:
    """That of TF1's Keras. Keras 3's has a slope of 1/6."""
    return ops.clip(0.2 * x + 0.5, 0, 1)


def trace(method: Any, *specs: Any) -> None:
    """Have the layers that a method calls make their weights. Nothing is computed."""

    def at_once(create: Callable[..., Any], **keywords: Any) -> Any:
        with tf.init_scope():
            return create(**keywords)

    def traced(*given: Any) -> None:
        with tf.variable_creator_scope(at_once):
            method(*given)

    tf.function(traced, autograph=False).get_concrete_function(*specs)
