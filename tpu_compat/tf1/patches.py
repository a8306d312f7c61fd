"""The lasting changes that install() makes to TensorFlow's own modules."""

from __future__ import annotations

import importlib
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tpu_compat import internals, patching
from tpu_compat.checkpoints import state
from tpu_compat.tf1 import resolver
from tpu_compat.tf1.behaviour import all_mends
from tpu_compat.tf1.dialect import datasets
from tpu_compat.tf1.names import lookup, private, removed_modules
from tpu_compat.types import StrPath


def apply() -> None:
    internals.exports.restore_estimator_exports()
    _drop_estimator_deprecations()
    removed_modules.register()
    internals.exports.alias_legacy_layers()
    all_mends.apply()
    private.restore_loaded(lookup.load)
    _import_estimator_on_access(tf, "tensorflow")
    _import_estimator_on_access(tf.compat.v2, "tensorflow.compat.v2")
    _import_estimator_on_access(internals.exports.unwrapped(tf.compat.v1), "tensorflow.compat.v1")
    _join_compat_modules()
    _mend_write_graph()
    _mend_int64_list()
    _mend_disable_eager_execution()
    resolver.attach()
    datasets.attach()
    # Every reader of a model_dir then copes with one that was moved.
    for module in (internals.checkpoint_management, tf.train, tf.compat.v1.train):
        patching.permanent(module, "get_checkpoint_state", _get_checkpoint_state)


def _get_checkpoint_state(checkpoint_dir: StrPath, latest_filename: str | None = None) -> Any:
    return state.poll_state(checkpoint_dir, latest_filename)


def _drop_estimator_deprecations() -> None:
    """Estimator 2.15 marks each of its classes "Use tf.keras instead", dozens of lines a run."""
    deprecated = internals.deprecation.deprecated

    def unless_estimator(date: Any, instructions: str, *args: Any, **kwargs: Any) -> Any:
        if instructions == "Use tf.keras instead.":
            return lambda symbol: symbol
        return deprecated(date, instructions, *args, **kwargs)

    patching.permanent(internals.deprecation, "deprecated", unless_estimator)


def _import_estimator_on_access(module: types.ModuleType, path: str) -> None:
    def import_member(name: str) -> types.ModuleType:
        if name != "estimator":
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return importlib.import_module(f"{path}.{name}")

    patching.permanent(module, "__getattr__", import_member)


def _join_compat_modules() -> None:
    """tf.compat.v2.compat.v1 and its like are copies, which would lack all that we put back."""
    for outer in (tf.compat.v1, tf.compat.v2):
        for version in ("v1", "v2"):
            patching.permanent(outer.compat, version, getattr(tf.compat, version))


def _mend_disable_eager_execution() -> None:
    """Once TensorFlow's context exists, code inside a loop or cond would still escape to eager."""
    disable = internals.ops.disable_eager_execution

    def disable_eager_execution() -> None:
        disable()
        switches = internals.context.context().context_switches.stack
        if switches and switches[0].enter_context_fn is internals.context.eager_mode:
            del switches[0]

    for module in (internals.ops, tf.compat.v1):
        patching.permanent(module, "disable_eager_execution", disable_eager_execution)


def _mend_write_graph() -> None:
    """TF 2.20 passes `float_format` when it writes graph.pbtxt; protobuf 7 dropped that."""
    if "float_format" not in inspect.signature(text_format.MessageToString).parameters:
        plain = types.SimpleNamespace(
            MessageToString=lambda message, float_format=None: text_format.MessageToString(message)
        )
        patching.permanent(internals.graph_io, "text_format", plain)


def _mend_int64_list() -> None:
    """A mask or a flag goes into an Example as integers. Protobuf no longer converts booleans."""
    fill = tf.train.Int64List.__init__

    def __init__(self: Any, *, value: Any = None, **others: Any) -> None:
        if value is None:  # in pure-Python protobuf, any keyword would hide it from its parent
            return fill(self, **others)
        if isinstance(value, Iterator):
            value = list(value)
        try:
            fill(self, value=value, **others)
        except TypeError:
            if not isinstance(value, Iterable):
                raise
            self.Clear()
            numbers = [int(each) if isinstance(each, bool | np.bool_) else each for each in value]
            fill(self, value=numbers, **others)

    patching.permanent(tf.train.Int64List, "__init__", __init__)
