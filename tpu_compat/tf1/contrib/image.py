"""Projective transforms of tf.contrib.image."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.types import Tensor

__all__ = ["rotate", "transform", "translate"]


def transform(
    images: Tensor,
    transforms: Tensor,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> Tensor:
    """Each transform is eight numbers that map an output point to the input point that it shows."""
    batch = _as_batch(images := tf.convert_to_tensor(images))
    moved = tf.raw_ops.ImageProjectiveTransformV2(
        images=batch,
        transforms=tf.reshape(tf.cast(transforms, tf.float32), [-1, 8]),
        output_shape=tf.shape(batch)[1:3] if output_shape is None else output_shape,
        interpolation=interpolation.upper(),
        name=name,
    )
    if output_shape is None:
        moved.set_shape(batch.shape)
    return {2: moved[0, :, :, 0], 3: moved[0], 4: moved}[images.shape.rank]


def translate(
    images: Tensor, translations: Tensor, interpolation: str = "NEAREST", name: str | None = None
) -> Tensor:
    right, down = tf.unstack(tf.reshape(tf.cast(translations, tf.float32), [-1, 2]), axis=1)
    zero = tf.zeros_like(right)
    rows = [zero + 1, zero, -right, zero, zero + 1, -down, zero, zero]
    return transform(images, tf.stack(rows, 1), interpolation, name=name)


def rotate(
    images: Tensor, angles: Tensor, interpolation: str = "NEAREST", name: str | None = None
) -> Tensor:
    """Anticlockwise about the centre, in radians."""
    angles = tf.reshape(tf.cast(angles, tf.float32), [-1])
    last_y, last_x = tf.unstack(
        tf.cast(tf.shape(_as_batch(tf.convert_to_tensor(images)))[1:3] - 1, tf.float32)
    )
    cos, sin, zero = tf.cos(angles), tf.sin(angles), tf.zeros_like(angles)
    shift_x = (last_x - (cos * last_x - sin * last_y)) / 2
    shift_y = (last_y - (sin * last_x + cos * last_y)) / 2
    return transform(
        images,
        tf.stack([cos, -sin, shift_x, sin, cos, shift_y, zero, zero], 1),
        interpolation,
        name=name,
    )


def _as_batch(images: Tensor) -> Tensor:
    if images.shape.rank not in (2, 3, 4):
        raise TypeError(f"Images must have a known rank of 2, 3 or 4, got shape {images.shape}.")
    return (
        images[None, :, :, None]
        if images.shape.rank == 2
        else images[None]
        if images.shape.rank == 3
        else images
    )
