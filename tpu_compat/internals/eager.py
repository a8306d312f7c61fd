"""Private parts of eager tensors and traced functions."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import ConcreteFunction, Nest, Tensor


def numpy_view(tensor: Tensor) -> np.ndarray:
    """As tensor.numpy(), without the copy."""
    return tensor._numpy()


def shape_tuple(tensor: Tensor) -> tuple[int, ...]:
    return tensor._shape_tuple()


def flat_caller(
    function: ConcreteFunction, executor: str = "", optimized: bool = True
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """Calls it eagerly on flat tensors, with no tape. The usual call takes longer than a small step.

    Unless `optimized`, Grappler passes it over.
    """
    call = _caller(atomic(function), len(function.outputs), executor, optimized)
    return lambda tensors: call([*tensors, *function.captured_inputs])


def definition_caller(
    definition: Any, optimized: bool
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """As flat_caller, for a FunctionDef."""
    return _caller(registered(definition), len(definition.signature.output_arg), "", optimized)


def registered(definition: Any) -> Any:
    """Eager TensorFlow knows the FunctionDef for as long as the result lives."""
    context = internals.context.context()
    context.add_function_def(definition)  # counted, and the result's end takes one off
    return internals.atomic_function.AtomicFunction(
        definition.signature.name, context, function_type=None
    )


def _caller(
    function: Any, count: int, executor: str, optimized: bool
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    context = internals.context.context()
    config = tf.compat.v1.ConfigProto.FromString(
        context.function_call_options.config_proto_serialized
    )
    config.graph_options.rewrite_options.disable_meta_optimizer |= not optimized
    attributes = ("executor_type", executor, "config_proto", config.SerializeToString())

    def call(inputs: Sequence[Tensor]) -> list[Tensor]:
        return internals.execute.execute(function.name, count, inputs, attributes, context) or []

    return call


def atomic(function: ConcreteFunction) -> Any:
    """As a graph's library holds it, with a `definition`."""
    return function._inference_function


def take_captures(function: ConcreteFunction) -> list[Tensor]:
    """The function lets go of them. From then on, flat_caller must be given them as arguments."""
    captured = list(function.captured_inputs)
    function.set_external_captures([])
    _let_go(function.graph.function_captures)
    return captured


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
            _let_go(captures)


def _let_go(captures: Any) -> None:
    captures.clear()
    captures._cached_by_val_capture_tuples = []


def noisy_starts() -> list[tuple[type, str]]:
    """The methods whose first call writes to the C++ log: the search for GPUs, and an iterator."""
    return [
        (internals.context.Context, "_initialize_physical_devices"),
        (internals.multi_device_iterator.OwnedMultiDeviceIterator, "__init__"),
    ]


@contextlib.contextmanager
def replacing_results(replace: Callable[[str, Any], Any]) -> Iterator[None]:
    """For a while, each eager op of this thread gives `replace(its type, its result)`."""

    def quickly(run: Callable[..., Any], context: object, op_type: str, *args: Any) -> Any:
        return replace(op_type, run(context, op_type, *args))

    def slowly(run: Callable[..., Any], op_type: bytes, *args: Any, **kwargs: Any) -> Any:
        results = run(op_type, *args, **kwargs)
        return results and [replace(tf.compat.as_str(op_type), each) for each in results]

    with patching.intercepted(internals.pywrap_tfe, "TFE_Py_FastPathExecute", quickly):
        with patching.intercepted(internals.execute, "execute", slowly):
            yield


def retracing_function(function: Callable[..., Nest], reduce: bool = False) -> Callable[..., Nest]:
    """A tf.function that is traced often on purpose, so TensorFlow's advice would help nobody."""
    traced: Callable[..., Nest] = tf.function(function, autograph=False, reduce_retracing=reduce)
    vars(traced)["_omit_frequent_tracing_warning"] = True
    return traced
