"""TensorFlow's ops on images. TF1 placed its samples otherwise than Keras and JAX do."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_compat.porting.runtime.on_jax.arrays import sizes_of
from tpu_compat.porting.runtime.on_jax.scopes import like
from tpu_compat.types import Tensor


@like("raw_ops.Conv2D")
def conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Any,
    padding: str,
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Tensor:
    """For other types than float32, and for channels that come first."""
    steps, rates = (
        [each[data_format.index(axis)] for axis in "HW"] for each in (strides, dilations)
    )
    layout, groups = (
        (data_format, "HWIO", data_format),
        input.shape[data_format.index("C")] // filter.shape[2],
    )
    return jax.lax.conv_general_dilated(input, filter, steps, padding, None, rates, layout, groups)


@like("raw_ops.DepthwiseConv2dNative")
def depthwise_conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Any,
    padding: str,
    data_format: str = "NHWC",
    dilations: Any = (1, 1, 1, 1),
) -> Tensor:
    return conv2d(
        input, filter.reshape(*filter.shape[:2], 1, -1), strides, padding, data_format, dilations
    )


@like("raw_ops.BiasAdd")
def bias_add(value: Tensor, bias: Tensor, data_format: str = "NHWC") -> Tensor:
    return value + bias.reshape(-1, *[1] * (value.ndim - 2) * (data_format == "NCHW"))


@like("raw_ops.MaxPool")
def max_pool(
    input: Tensor, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC"
) -> Tensor:
    return jax.lax.reduce_window(input, -np.inf, jax.lax.max, ksize, strides, padding)


@like("raw_ops.AvgPool")
def avg_pool(
    value: Tensor, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC"
) -> Tensor:
    """The padding does not count."""
    wide = value.astype(jnp.promote_types(value.dtype, "float32"))
    total, count = (
        jax.lax.reduce_window(each, 0.0, jax.lax.add, ksize, strides, padding)
        for each in (wide, jnp.ones_like(wide))
    )
    return (total / count).astype(value.dtype)


def sampled_at(old: int, new: int, align_corners: bool, half_pixel_centers: bool) -> np.ndarray:
    """Where each new pixel lies among the old ones, if a pixel reaches from i to i + 1."""
    scale = np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)
    return (np.arange(new, dtype="float32") + np.float32(0.5 * half_pixel_centers)) * scale


@like("raw_ops.ResizeNearestNeighbor")
def resize_nearest(
    images: Tensor, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    for axis, new in enumerate(sizes_of(size), 1):
        places = sampled_at(images.shape[axis], new, align_corners, half_pixel_centers)
        nearest = np.minimum((places + 0.5 * align_corners).astype("int32"), images.shape[axis] - 1)
        images = jnp.take(images, nearest, axis)
    return images


@like("raw_ops.ResizeBilinear")
def resize_bilinear(
    images: Tensor, size: Any, align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    images = images.astype("float32")
    for axis, new in enumerate(sizes_of(size), 1):
        places = sampled_at(images.shape[axis], new, align_corners, half_pixel_centers)
        places = np.clip(places - 0.5 * half_pixel_centers, 0, images.shape[axis] - 1)
        low, high = (jnp.take(images, f(places).astype("int32"), axis) for f in (np.floor, np.ceil))
        images = low + (high - low) * (places % 1).reshape(-1, *[1] * (3 - axis))
    return images


@like("nn.depth_to_space")
def depth_to_space(input: Tensor, block_size: int) -> Tensor:
    count, rows, columns, _ = input.shape
    blocks = input.reshape(count, rows, columns, block_size, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(count, rows * block_size, columns * block_size, -1)


@like("nn.space_to_depth")
def space_to_depth(input: Tensor, block_size: int) -> Tensor:
    count, rows, columns = len(input), *(each // block_size for each in input.shape[1:3])
    blocks = input.reshape(count, rows, block_size, columns, block_size, -1).swapaxes(2, 3)
    return blocks.reshape(count, rows, columns, -1)


@like("nn.local_response_normalization")
def local_response_normalization(
    input: Tensor, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Tensor:
    window, pads = (1, 1, 1, 2 * depth_radius + 1), [(0, 0)] * 3 + [(depth_radius, depth_radius)]
    squares = jax.lax.reduce_window(jnp.square(input), 0.0, jax.lax.add, window, (1,) * 4, pads)
    return input / (bias + alpha * squares) ** beta
