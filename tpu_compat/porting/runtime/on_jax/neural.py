"""TensorFlow's arithmetic and losses, where keras.ops has none just so.

At a tie, as in maximum(0.0, 0.0), JAX takes another gradient than TensorFlow. These take TensorFlow's.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.experimental import checkify
from keras import ops

from tpu_compat.porting.runtime.on_jax.arrays import checked_ids, sizes_of
from tpu_compat.porting.runtime.on_jax.scopes import like
from tpu_compat.types import Tensor


def axes_of(axis: Any) -> tuple[int, ...] | None:
    return None if axis is None else sizes_of(axis)


@like("maximum")
def maximum(x: Tensor, y: Tensor) -> Tensor:
    return jnp.where((x >= y) | (x != x), x, y)


@like("minimum")
def minimum(x: Tensor, y: Tensor) -> Tensor:
    return jnp.where((x <= y) | (x != x), x, y)


@like("abs")
def absolute(x: Tensor) -> Tensor:
    return x * jax.lax.stop_gradient(jnp.sign(x)) + 0


@like("nn.leaky_relu")
def leaky_relu(features: Tensor, alpha: float = 0.2) -> Tensor:
    return jnp.where(features > 0, features, alpha * features)


@keras.saving.register_keras_serializable("port")
class L1L2(keras.regularizers.L1L2):
    """Under JAX, Keras's own pushes a weight away from 0."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.l1 * ops.sum(absolute(x)) + self.l2 * ops.sum(ops.square(x))


@like("add_n")
def add_n(inputs: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, inputs)


@like("math.squared_difference")
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return jnp.square(x - y)


@like("truncatediv")
def truncatediv(x: Tensor, y: Tensor) -> Tensor:
    return jax.lax.div(*jnp.broadcast_arrays(x, jnp.asarray(y, jnp.asarray(x).dtype)))


@like("matmul")
def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Tensor:
    return (a.mT if transpose_a or adjoint_a else a) @ (b.mT if transpose_b or adjoint_b else b)


@like("reduce_mean")
def reduce_mean(input_tensor: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """Of integers it is an integer."""
    x = jnp.asarray(input_tensor)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.mean(x, axes_of(axis), keepdims=keepdims)
    total = jnp.sum(x, axes_of(axis), keepdims=keepdims)
    return truncatediv(total, x.size // max(total.size, 1))


@like("reduce_logsumexp")
def reduce_logsumexp(input_tensor: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return jax.nn.logsumexp(input_tensor, axes_of(axis), keepdims=keepdims)


@like("math.count_nonzero")
def count_nonzero(
    input: Tensor, axis: Any = None, keepdims: bool = False, dtype: str = "int64"
) -> Any:
    return jnp.sum(input != 0, axes_of(axis), dtype, keepdims=keepdims)


@like("argmax")
def argmax(input: Tensor, axis: Any = None, output_type: str = "int64") -> Tensor:
    return jnp.argmax(input, int(axis or 0)).astype(output_type)


@like("argmin")
def argmin(input: Tensor, axis: Any = None, output_type: str = "int64") -> Tensor:
    return jnp.argmin(input, int(axis or 0)).astype(output_type)


def running(total: Any, first: int, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    rows = jnp.moveaxis(x, int(axis), 0)[:: -1 if reverse else 1]
    rows = jnp.concatenate([jnp.full_like(rows[:1], first), rows[:-1]]) if exclusive else rows
    return jnp.moveaxis(total(rows, 0)[:: -1 if reverse else 1], 0, int(axis))


@like("cumsum")
def cumsum(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running(jnp.cumsum, 0, x, axis, exclusive, reverse)


@like("math.cumprod")
def cumprod(x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return running(jnp.cumprod, 1, x, axis, exclusive, reverse)


@like("math.top_k")
def top_k(input: Tensor, k: int = 1, sorted: bool = True) -> tuple[Tensor, Tensor]:
    values, indices = jax.lax.top_k(input, int(k))
    return values, indices


@like("math.in_top_k")
def in_top_k(targets: Tensor, predictions: Tensor, k: int) -> Tensor:
    chosen = jnp.arange(predictions.shape[1]) == jnp.asarray(targets)[:, None]
    own = jnp.sum(jnp.where(chosen, predictions, 0), 1, keepdims=True)
    return (jnp.sum(predictions > own, 1) < k) & chosen.any(1) & jnp.isfinite(predictions).all(1)


@like("nn.zero_fraction")
def zero_fraction(value: Tensor) -> Tensor:
    return jnp.mean(value == 0, dtype="float32")


@like("debugging.check_numerics")
def check_numerics(tensor: Tensor, message: str) -> Tensor:
    text = f"{message}: a tensor has NaN or infinite values".replace("{", "(").replace("}", ")")
    checkify.debug_check(jnp.isfinite(tensor).all(), text)
    return tensor


@like("nn.l2_loss")
def l2_loss(t: Tensor) -> Tensor:
    return jnp.sum(jnp.square(t)) / 2


@like("nn.l2_normalize")
def l2_normalize(x: Tensor, axis: Any = None, epsilon: float = 1e-12) -> Tensor:
    return x * jax.lax.rsqrt(maximum(jnp.sum(jnp.square(x), axes_of(axis), keepdims=True), epsilon))


@like("norm")
def norm(tensor: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return jnp.sqrt(jnp.sum(jnp.square(tensor), axes_of(axis), keepdims=bool(keepdims)))


@like("nn.moments")
def moments(x: Tensor, axes: Any, keepdims: bool = False) -> tuple[Tensor, Tensor]:
    wide = x.astype("float32") if x.dtype == "float16" else x
    mean = jnp.mean(wide, sizes_of(axes), keepdims=True)
    squares = jnp.square(wide - jax.lax.stop_gradient(mean))
    variance = jnp.mean(squares, sizes_of(axes), keepdims=keepdims)
    return mean.reshape(variance.shape).astype(x.dtype), variance.astype(x.dtype)


@like("nn.batch_normalization")
def batch_normalization(
    x: Tensor, mean: Tensor, variance: Tensor, offset: Any, scale: Any, variance_epsilon: float
) -> Tensor:
    factor = jax.lax.rsqrt(variance + variance_epsilon) * (1 if scale is None else scale)
    return x * factor.astype(x.dtype) + ((0 if offset is None else offset) - mean * factor).astype(
        x.dtype
    )


@like("nn.sigmoid_cross_entropy_with_logits")
def sigmoid_cross_entropy_with_logits(labels: Tensor, logits: Tensor) -> Tensor:
    return jax.nn.softplus(-logits) + logits * (1 - labels)


@like("nn.weighted_cross_entropy_with_logits")
def weighted_cross_entropy_with_logits(labels: Tensor, logits: Tensor, pos_weight: Any) -> Tensor:
    return (1 + (pos_weight - 1) * labels) * jax.nn.softplus(-logits) + logits * (1 - labels)


@like("nn.softmax_cross_entropy_with_logits")
def softmax_cross_entropy_with_logits(labels: Tensor, logits: Tensor, axis: int = -1) -> Tensor:
    """TensorFlow's gradient is softmax - labels, also for labels whose sum is not 1."""
    wide = logits.astype(jnp.promote_types(logits.dtype, "float32"))
    total = jax.nn.logsumexp(wide, axis)
    lacking = jax.lax.stop_gradient(1 - jnp.sum(labels, axis))
    losses = -jnp.sum(labels * jax.nn.log_softmax(wide, axis), axis)
    return (losses + lacking * (total - jax.lax.stop_gradient(total))).astype(logits.dtype)


@like("nn.sparse_softmax_cross_entropy_with_logits")
def sparse_softmax_cross_entropy_with_logits(labels: Tensor, logits: Tensor) -> Tensor:
    ids = checked_ids(labels, logits.shape[-1])
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), ids[..., None], -1)[..., 0]


@like("nn.conv2d_transpose")
def conv2d_transpose(
    input: Tensor, filters: Tensor, output_shape: Any, strides: Any, padding: str = "SAME"
) -> Tensor:
    steps = np.ravel(strides)[1:3] if np.size(strides) == 4 else np.broadcast_to(strides, 2)

    def convolved(images: Tensor) -> Tensor:
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(images, filters, steps, padding, None, None, layout)

    images = jax.ShapeDtypeStruct(sizes_of(output_shape), input.dtype)
    return jax.linear_transpose(convolved, images)(input)[0]


@like("raw_ops.FusedBatchNormV3")
def fused_batch_norm(
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-4,
    data_format: str = "NHWC",
    is_training: bool = True,
) -> tuple[Any, ...]:
    """The variance that it gives is the unbiased one."""
    axis = 1 if data_format.startswith("NC") else -1
    rows, count = jnp.moveaxis(x, axis, -1).astype("float32"), math.prod(x.shape) // x.shape[axis]
    if is_training:
        mean, variance = moments(rows, range(x.ndim - 1))
    rows = (rows - mean) * (scale * jax.lax.rsqrt(variance + epsilon)) + offset
    variance = variance * (count / max(count - 1, 1)) if is_training else variance
    statistics = jax.lax.stop_gradient((mean, variance))
    return jnp.moveaxis(rows, -1, axis).astype(x.dtype), *statistics, None, None, None


class Draws(keras.layers.Layer):
    """The functions of tf.random, with a seed that is part of the model's state."""

    def __init__(self, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.seeds, self.built = keras.random.SeedGenerator(seed), True

    def uniform(
        self, shape: Any, minval: Any = 0, maxval: Any = None, dtype: str = "float32"
    ) -> Any:
        if "int" in dtype:
            return ops.cast(keras.random.randint(shape, minval, maxval, seed=self.seeds), dtype)
        span = (1 if maxval is None else maxval) - minval
        return keras.random.uniform(shape, dtype=dtype, seed=self.seeds) * span + minval

    def normal(self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: str = "float32") -> Any:
        return keras.random.normal(shape, dtype=dtype, seed=self.seeds) * stddev + mean

    def truncated_normal(
        self, shape: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: str = "float32"
    ) -> Tensor:
        return keras.random.truncated_normal(shape, dtype=dtype, seed=self.seeds) * stddev + mean

    def categorical(self, logits: Tensor, num_samples: int, dtype: str = "int64") -> Tensor:
        logits = ops.stop_gradient(logits)
        return ops.cast(keras.random.categorical(logits, num_samples, seed=self.seeds), dtype)

    def shuffle(self, value: Tensor) -> Tensor:
        order = keras.random.shuffle(ops.arange(ops.shape(value)[0]), seed=self.seeds)
        return ops.take(value, order, axis=0)

    def dropout(self, x: Tensor, rate: Any, noise_shape: Any = None) -> Tensor:
        shape = ops.shape(x) if noise_shape is None else noise_shape
        return ops.where(self.uniform(shape, dtype=ops.dtype(x)) >= rate, x / (1 - rate), 0)
