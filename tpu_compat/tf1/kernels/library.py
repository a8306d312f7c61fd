"""Stands in for contrib's shared libraries, and for the `gen_` modules that wrapped their ops."""

from __future__ import annotations

import types
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.tf1.kernels import crosses, images, search
from tpu_compat.tf1.names import lookup, refused, table, wheel_files
from tpu_compat.types import Tensor, Variable

LOADER = "tensorflow.contrib.util.loader"


def zero_initializer(ref: Variable, name: str | None = None) -> Tensor:
    return tf.compat.v1.assign(ref, tf.zeros(ref.shape, ref.dtype.base_dtype), False, name=name)


def zero_var_initializer(
    var: Tensor, dtype: tf.DType, shape: tf.TensorShape, name: str | None = None
) -> Tensor:
    filled = tf.raw_ops.AssignVariableOp(resource=var, value=tf.zeros(shape, dtype))
    with tf.control_dependencies([filled]):
        return tf.identity(var, name)


KERNELS = {
    function.__name__: function
    for function in (
        crosses.sparse_feature_cross,
        crosses.sparse_feature_cross_v2,
        images.adjust_hsv_in_yiq,
        images.image_connected_components,
        # It has moved into TensorFlow.
        internals.gen_image_ops.image_projective_transform_v2,  # type: ignore[attr-defined]
        images.resampler,
        search.bipartite_match,
        search.gather_tree,
        zero_initializer,
        zero_var_initializer,
    )
}


def fill(module: types.ModuleType, names: Iterable[str]) -> None:
    refused.fill(module, names, f"{table.KERNEL_GONE} {lookup.instead(module.__name__)}", KERNELS)


def load_op_library(path: str) -> types.ModuleType:
    """A project may load a library of its own this way."""
    root = wheel_files.root()
    if root is None or not Path(path).resolve().is_relative_to(root):
        return tf.load_op_library(path)
    inner = Path(path).resolve().relative_to(root).with_suffix("")
    module = types.ModuleType(".".join(["tensorflow", *inner.parts]))
    fill(module, ())
    return module
