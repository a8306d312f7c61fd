"""Finds out whether the code that is calling into TensorFlow or Keras was written for TF 1.15.

TF1 and TF2 modules share one Keras, so that each can use the other's classes. What differs between
them is chosen when it is called, by the nearest module on the stack that is not a library's.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import TypeVar

from tpu_compat.tf1.dialect import import_hook

_Result = TypeVar("_Result")
# Prefixes of module names. tests/test_architecture.py fails if one of them has moved.
# These only pass a call on.
_RELAYS = (
    "tensorflow.python.autograph.",
    "tensorflow.python.framework.smart_cond",
    "tensorflow.python.util.",
    "tf_keras.src.utils.traceback_utils",
    "tf_slim.layers.utils",
    "tpu_compat.parity.draws.sites",
    "tpu_compat.parity.reference.input_conditions",
    "tpu_compat.parity.sessions.taps",
    "tpu_compat.patching",
    "tpu_compat.porting.sessions.watching",
    "tpu_compat.porting.tracing.",
    "tpu_compat.tf1.behaviour.",
    "tpu_compat.tf1.dialect.",
)
# Ours that serve TF1 code, or watch it as it builds.
_AROUND_TF1 = (
    "tpu_compat.capture.",
    "tpu_compat.graph.",
    "tpu_compat.internals.",
    "tpu_compat.tf1.",
)
# These call a native Task's model, loss, metrics and optimizer.
_NATIVE = (
    "tpu_compat.modern.native.",
    "tpu_compat.parity.candidate.native",
    "tpu_compat.task.in_graph",
    "tpu_compat.task.keras_parts",
    "tpu_compat.task.splice",
)


def call_as_tf1(function: Callable[..., _Result], *args: object) -> _Result:
    """Stand on the stack for a TF1 module that handed `function` to a library earlier."""
    return function(*args)


def on_behalf_of_tf1() -> bool:
    """Whether a TF1 module is behind this call, through however many libraries."""
    through_estimator = False
    for name, frame in _frames():
        if frame.f_code is call_as_tf1.__code__:
            return True
        package = name.partition(".")[0]
        through_estimator |= package == "tensorflow_estimator"
        # A Task or a converted model is TF2 whoever runs it. An Estimator belongs to its caller.
        if package == "tpu_compat" and not name.startswith(_AROUND_TF1):
            if not through_estimator:
                return False
        elif not import_hook.is_exempt(frame.f_globals):
            if (answer := import_hook.follows_1_15(frame.f_globals)) is not None:
                return answer
    return False


def wants_old_keras() -> bool:
    """Like on_behalf_of_tf1(), but a native Task has today's Keras, wherever its parts are written."""
    if not on_behalf_of_tf1():
        return False
    for name, _ in _frames():
        if name.startswith(("tpu_compat.", "tensorflow_estimator.")):
            return not name.startswith(_NATIVE)
    return True


def directly_from_tf1() -> bool:
    """Whether a TF1 module made this very call. Libraries are written for the installed release."""
    for _, frame in _frames():
        if import_hook.is_exempt(frame.f_globals):
            return False
        if (answer := import_hook.follows_1_15(frame.f_globals)) is not None:
            return answer
    return False


def _frames() -> Iterator[tuple[str, types.FrameType]]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        name = str(frame.f_globals.get("__name__", ""))
        if not name.startswith(_RELAYS) or frame.f_code is call_as_tf1.__code__:
            yield name, frame
        frame = frame.f_back
