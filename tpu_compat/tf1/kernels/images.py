"""The kernels of tf.contrib.image and tf.contrib.resampler."""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat.types import Tensor

# The NTSC matrix, to the three digits that the kernel had.
_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def adjust_hsv_in_yiq(
    images: Tensor, delta_h: Tensor, scale_s: Tensor, scale_v: Tensor, name: str | None = None
) -> Tensor:
    """Scale all three channels of YIQ by `scale_v`, and turn and scale the last two."""
    with tf.name_scope(name or "AdjustHsvInYiq"):
        images = tf.convert_to_tensor(images)
        angle, saturation, value = (tf.cast(x, images.dtype) for x in (delta_h, scale_s, scale_v))
        cos, sin = (value * saturation * part(angle) for part in (tf.cos, tf.sin))
        change = tf.convert_to_tensor([[value, 0, 0], [0, cos, -sin], [0, sin, cos]])
        there, back = (tf.constant(m, images.dtype) for m in (_TO_YIQ, np.linalg.inv(_TO_YIQ)))
        pixels = tf.matmul(tf.reshape(images, [-1, 3]), back @ change @ there, transpose_b=True)
        return tf.ensure_shape(tf.reshape(pixels, tf.shape(images)), images.shape)


def image_connected_components(image: Tensor, name: str | None = None) -> Tensor:
    """One label for each region of equal pixels that share edges, and 0 for the background."""
    with tf.name_scope(name or "ImageConnectedComponents"):
        image = tf.convert_to_tensor(image)
        own = tf.reshape(tf.range(tf.size(image, tf.int64)), tf.shape(image))

        def spread(labels: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
            least = labels
            for axis, shift in ((1, 1), (1, -1), (2, 1), (2, -1)):
                wrapped = (tf.roll(own, shift, axis) - own) * shift >= 0
                joined = tf.equal(tf.roll(image, shift, axis), image) & ~wrapped
                least = tf.where(joined, tf.minimum(least, tf.roll(labels, shift, axis)), least)
            # A label is a pixel's index, so taking that pixel's label skips a long way.
            least = tf.reshape(tf.gather(tf.reshape(least, [-1]), least), tf.shape(image))
            return least, tf.reduce_any(tf.not_equal(least, labels))

        shapes = (tf.TensorShape(None),) * 2
        labels, _ = tf.while_loop(lambda _, more: more, spread, (own, True), shapes)
        background = tf.equal(image, tf.zeros_like(image))
        return tf.ensure_shape(tf.where(background, tf.zeros_like(own), labels + 1), image.shape)


def resampler(data: Tensor, warp: Tensor, name: str | None = None) -> Tensor:
    """Bilinear samples of [batch, height, width, channels] at (x, y). Outside, the data is 0."""
    with tf.name_scope(name or "Resampler"):
        size = tf.cast(tf.shape(data)[2:0:-1], warp.dtype)
        corner = tf.stop_gradient(tf.floor(warp))
        within = tf.reduce_all((warp > -1) & (warp < size), -1, keepdims=True)
        shares = []
        for offset in ((0, 0), (0, 1), (1, 0), (1, 1)):
            far = tf.constant(offset, warp.dtype)
            point = corner + far
            near = far * (warp - corner) + (1 - far) * (corner + 1 - warp)
            inside = within & tf.reduce_all((point >= 0) & (point < size), -1, keepdims=True)
            index = tf.cast(tf.where(inside, point, tf.zeros_like(point)), tf.int32)
            share = tf.gather_nd(data, index[..., ::-1], batch_dims=1) * near[..., :1]
            shares.append(tf.where(inside, share * near[..., 1:], tf.zeros_like(share)))
        return tf.add_n(shares)
