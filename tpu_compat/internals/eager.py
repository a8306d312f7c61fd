"""Private parts of eager tensors and traced functions."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import (
    ConcreteFunction,
    Nest,
    Tensor,
)


def numpy_view(tensor: Tensor) -> np.ndarray:
    """As tensor.numpy(), without the copy."""
    return tensor._numpy()


def shape_tuple(tensor: Tensor) -> tuple[int, ...]:
    return tensor._shape_tuple()


def call_flat(function: ConcreteFunction, tensors: list[Tensor]) -> Nest:
    """Call it on flattened arguments, without matching them to its signature."""
    return function._call_flat(tensors, function.captured_inputs)


def default_summary_writer() -> tf.summary.SummaryWriter | None:
    return internals.summary_ops_v2._summary_state.writer


def limit_gpu_memory(fraction: float) -> None:
    """tf.config has no such setting. Like those that it has, raises RuntimeError if it is too late."""
    context = internals.context.context()
    config = context._config or tf.compat.v1.ConfigProto()
    if config.gpu_options.per_process_gpu_memory_fraction != fraction:
        if context._initialized:
            raise RuntimeError("TensorFlow has started.")
        config.gpu_options.per_process_gpu_memory_fraction = fraction
        context._config = config


_captures: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def note_captures() -> None:
    """From now on, release() knows each function that is traced."""
    cls = internals.capture_container.FunctionCaptures
    construct = cls.__init__

    def __init__(self: Any) -> None:
        construct(self)
        _captures.add(self)

    patching.permanent(cls, "__init__", __init__)


def release(resources: Iterable[Tensor]) -> None:
    """Have the graphs of traced functions let go of these. Such functions cannot run afterwards.

    A graph lies on cycles, so an iterator's threads and a variable's memory would otherwise last
    until a full garbage collection.
    """
    wanted = set(map(id, resources))
    for captures in list(_captures) if wanted else ():
        if not wanted.isdisjoint(map(id, list(captures.by_val_external.values()))):
            captures.clear()
            captures._cached_by_val_capture_tuples = []


def noisy_starts() -> list[tuple[type, str]]:
    """The methods whose first call writes to the C++ log: the search for GPUs, and an iterator."""
    return [
        (internals.context.Context, "_initialize_physical_devices"),
        (internals.multi_device_iterator.OwnedMultiDeviceIterator, "__init__"),
    ]
