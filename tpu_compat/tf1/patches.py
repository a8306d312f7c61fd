"""The lasting changes that install() makes to TensorFlow's own modules."""

from __future__ import annotations

import importlib
import inspect
import sys
import types
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from tpu_compat import internals
from tpu_compat.checkpoints import state
from tpu_compat.legacy import stand_in
from tpu_compat.tf1 import names, removed_modules, resolver
from tpu_compat.tf1.table import RESTORED


def apply() -> None:
    _restore_estimator_exports()
    _drop_estimator_deprecations()
    removed_modules.register()
    for path, source in RESTORED.items():
        owner, _, name = path.rpartition(".")
        module = importlib.import_module(owner)
        if not hasattr(module, name):
            setattr(module, name, names.load(source))
    # TensorFlow asks tf-keras for these under a path that tf-keras has only below `src`.
    for suffix in ("", ".normalization"):
        layers = importlib.import_module(f"tf_keras.src.legacy_tf_layers{suffix}")
        sys.modules[f"tf_keras.legacy_tf_layers{suffix}"] = layers
    _import_on_access(tf, "tensorflow", "estimator")
    _import_on_access(tf.compat.v2, "tensorflow.compat.v2", "estimator")
    _import_on_access(tf.compat.v1._tfmw_wrapped_module, "tensorflow.compat.v1", "estimator")
    _mend_write_graph()
    _mend_disable_eager_execution()
    resolver.attach()
    stand_in.attach()
    # Every reader of a model_dir then copes with one that was moved.
    for module in (internals.checkpoint_management, tf.train, tf.compat.v1.train):
        module.get_checkpoint_state = _get_checkpoint_state


def _get_checkpoint_state(checkpoint_dir: Any, latest_filename: str | None = None) -> Any:
    return state.read_state(checkpoint_dir, latest_filename)


def _restore_estimator_exports() -> None:
    export = internals.tf_export
    export.ESTIMATOR_API_NAME = "estimator"
    for table, suffix in ((export.API_ATTRS, ""), (export.API_ATTRS_V1, "_v1")):
        table["estimator"] = export._Attributes(
            f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}"
        )


def _drop_estimator_deprecations() -> None:
    """Estimator 2.15 marks each of its classes "Use tf.keras instead", dozens of lines a run."""
    deprecated = internals.deprecation.deprecated

    def unless_estimator(date: Any, instructions: str, *args: Any, **kwargs: Any) -> Any:
        if instructions == "Use tf.keras instead.":
            return lambda symbol: symbol
        return deprecated(date, instructions, *args, **kwargs)

    internals.deprecation.deprecated = unless_estimator


def _import_on_access(module: Any, path: str, member: str) -> None:
    def lookup(name: str) -> Any:
        if name != member:
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return importlib.import_module(f"{path}.{name}")

    module.__getattr__ = lookup


def _mend_disable_eager_execution() -> None:
    """Once TensorFlow's context exists, code inside a loop or cond would still escape to eager."""
    disable = internals.ops.disable_eager_execution

    def disable_eager_execution() -> None:
        disable()
        switches = internals.context.context().context_switches.stack
        if switches and switches[0].enter_context_fn is internals.context.eager_mode:
            del switches[0]

    internals.ops.disable_eager_execution = disable_eager_execution
    tf.compat.v1.disable_eager_execution = disable_eager_execution


def _mend_write_graph() -> None:
    """TF 2.20 passes `float_format` when it writes graph.pbtxt; protobuf 7 dropped that."""
    if "float_format" not in inspect.signature(text_format.MessageToString).parameters:
        internals.graph_io.text_format = types.SimpleNamespace(
            MessageToString=lambda message, float_format=None: text_format.MessageToString(message)
        )
