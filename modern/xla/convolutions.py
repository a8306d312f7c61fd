"""Writes a convolution over very few channels, as in a network's first layer, as a matrix product.

XLA's own kernels run along the channels, and waste most of their width there.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tpu_compat.types import Op, Tensor

_FEW_CHANNELS = 3


def as_product(op: Op, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The outputs of `op`, if it is such a convolution, or the gradient of its kernel.

    cpu_policy has seen to it that it is NHWC, with known shapes and no stride or dilation.
    """
    if op.type not in ("Conv2D", "Conv2DBackpropFilter") or op.get_attr("padding") == b"EXPLICIT":
        return None
    is_forward = op.type == "Conv2D"
    height, width, channels, filters = (
        op.inputs[1] if is_forward else op.outputs[0]
    ).shape.as_list()
    if channels > _FEW_CHANNELS:
        return None
    windows = _windows(inputs[0], op.inputs[0].shape, height, width, op.get_attr("padding"))
    other = tf.reshape(inputs[-1], [-1, filters])
    product = tf.matmul(windows, other, transpose_a=not is_forward)
    return [tf.reshape(product, op.outputs[0].shape.as_list())]


def _windows(
    image: Tensor, shape: tf.TensorShape, height: int, width: int, padding: bytes
) -> Tensor:
    """One row for each place of the kernel, in the order of the kernel's own elements."""
    _, rows, columns, channels = shape.as_list()
    if padding == b"SAME":
        image = tf.pad(image, [((size - 1) // 2, size // 2) for size in (1, height, width, 1)])
    else:
        rows, columns = rows - height + 1, columns - width + 1
    shifted = [image[:, y : y + rows, x : x + columns] for y in range(height) for x in range(width)]
    return tf.reshape(tf.concat(shifted, 3), [-1, height * width * channels])
