"""Private parts of the way in which TensorFlow assembles its public modules."""

from __future__ import annotations

import importlib
import os
import sys
import types

import tensorflow as tf

from tpu_compat import internals, patching


def restore_estimator_exports() -> None:
    """Estimator's modules register their public names in tables that TensorFlow has dropped."""
    export = internals.tf_export
    patching.permanent(export, "ESTIMATOR_API_NAME", "estimator")
    for table, suffix in ((export.API_ATTRS, ""), (export.API_ATTRS_V1, "_v1")):
        names = (f"_estimator_api_{kind}{suffix}" for kind in ("names", "constants"))
        patching.permanent_item(table, "estimator", export._Attributes(*names))


def alias_legacy_layers() -> None:
    """TensorFlow asks tf-keras for these under a path that tf-keras has only below `src`."""
    for suffix in ("", ".normalization"):
        layers = importlib.import_module(f"tf_keras.src.legacy_tf_layers{suffix}")
        patching.permanent_item(sys.modules, f"tf_keras.legacy_tf_layers{suffix}", layers)


def unwrapped(module: types.ModuleType) -> types.ModuleType:
    """The plain module behind one of tf.compat.v1's."""
    return module._tfmw_wrapped_module


def search_tf_keras_first() -> None:
    """`import tensorflow.keras` is served from a search path that was set for Keras 3."""
    api = os.path.join(importlib.import_module("tf_keras").__path__[0], "api")
    for module, version in ((tf, "_v2"), (tf.compat.v2, "_v2"), (tf.compat.v1, "_v1")):
        patching.prepend(module.__path__, os.path.join(api, version))


def is_bound_to_keras_3() -> bool:
    for module in (tf, tf.compat.v1, tf.compat.v2):
        state = vars(vars(module)["keras"])
        if state.get("_tfll_keras_version") == "keras_3" or "_tf_keras" in state.get(
            "__file__", ""
        ):
            return True
    return vars(vars(tf.compat.v1)["layers"]).get("_tfll_keras_version") == "keras_3"
