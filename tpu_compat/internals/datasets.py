"""Private parts of tf.data.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import Dataset, Graph, Op, Tensor


def variant_of(dataset: Dataset) -> Tensor:
    return dataset._variant_tensor


def from_variant(variant: Tensor, tensors: Sequence[Tensor]) -> Dataset:
    """A Dataset whose elements are flat tuples that can stand in for `tensors`."""
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)
    return internals.dataset_ops._VariantDataset(variant, specs)


def flat_batches(dataset: Dataset) -> Iterator[tuple[Tensor, ...]]:
    """As iter() does for a dataset of flat tuples, at half the cost of a batch. For eager mode."""
    iterator = iter(dataset)
    form = dict(
        output_types=iterator._flat_output_types, output_shapes=iterator._flat_output_shapes
    )
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield tuple(tf.raw_ops.IteratorGetNext(iterator=iterator._iterator_resource, **form))


def options_of(dataset: Dataset) -> tf.data.Options:
    """In a graph, Dataset.options() warns, and a TF1 dataset forgets those of its sources."""
    if not tf.is_symbolic_tensor(dataset._variant_tensor):
        return dataset._options_attr
    ops, todo = {}, [dataset._variant_tensor.op]
    while todo:
        op = todo.pop()
        if op not in ops:
            ops[op] = op._id
            todo += [each.op for each in op.inputs if each.dtype == tf.variant]
    options = tf.data.Options()
    merged = options._to_proto()
    for op in sorted(ops, key=ops.__getitem__):
        if op.type == "OptionsDataset":
            merged.MergeFromString(op.get_attr("serialized_options"))
    options._from_proto(merged)
    return options


def with_options(dataset: Dataset, options: tf.data.Options) -> Dataset:
    """As the method, but of one class for TF1's datasets and TF2's."""
    return internals.dataset_ops._OptionsDataset(dataset, options)


def for_each_device(prepare: Callable[[Dataset], Dataset]) -> None:
    """From now on, `prepare` gets the short pipeline that a strategy adds for each device."""
    module = internals.multi_device_iterator
    create = module._create_device_dataset
    patching.permanent(module, "_create_device_dataset", lambda *args: prepare(create(*args)))


def before_iterating(prepare: Callable[[Dataset], Dataset]) -> None:
    """From now on, each iterator is made of what `prepare` returns for its dataset."""
    cls = internals.dataset_ops.DatasetV2
    finish = cls._apply_debug_options
    patching.permanent(cls, "_apply_debug_options", lambda dataset: finish(prepare(dataset)))
    iterator = tf.compat.v1.data.Iterator
    initialize = iterator.make_initializer

    def make_initializer(self: object, dataset: Dataset, name: str | None = None) -> Op:
        return initialize(self, prepare(dataset), name)

    patching.permanent(iterator, "make_initializer", functools.wraps(initialize)(make_initializer))


def is_opaque(dataset: Dataset) -> bool:
    """Whether it was made from a variant, and so does not know its own parts."""
    return isinstance(dataset, internals.dataset_ops._VariantDataset)


def sources_of(dataset: Dataset) -> list[Dataset]:
    return dataset._inputs()


def function_graphs(dataset: Dataset) -> list[Graph]:
    """Of the functions that its last transformation calls."""
    return [wrapper.function.graph for wrapper in dataset._functions()]


def mapped_function(wrapper: object) -> object:
    """The Python function that a StructuredFunctionWrapper traces."""
    return wrapper._func  # type: ignore[attr-defined]


def without_legacy_functions() -> contextlib.AbstractContextManager[None]:
    """Have `map_with_legacy_function` and its like trace their function as `map` does."""

    def wrap(make: Callable[..., None], *args: Any, **keywords: Any) -> None:
        make(*args, **{**keywords, "use_legacy_function": False})

    wrapper = internals.structured_function.StructuredFunctionWrapper
    return patching.intercepted(wrapper, "__init__", wrap)


@contextlib.contextmanager
def intercept_iterators(handler: Callable[..., Any]) -> Iterator[None]:
    """Hand `handler` each Dataset that a TF1 iterator is made of."""
    with contextlib.ExitStack() as stack:
        for name in ("_make_one_shot_iterator", "_make_initializable_iterator"):
            stack.enter_context(
                patching.intercepted(internals.dataset_ops.DatasetV1, name, handler)
            )
        yield


def feeds(earlier: Dataset, later: Dataset) -> bool:
    """Whether `later` is `earlier`, or is made from it."""
    if earlier._variant_tensor is later._variant_tensor:
        return True
    return any(feeds(earlier, source) for source in later._inputs())


def parallel_calls() -> list[tuple[type, str]]:
    """The methods that make a transformation which may work on many elements at once."""
    module = internals.dataset_ops
    return [
        (module.DatasetV2, "map"),
        (module.DatasetV2, "interleave"),
        (module.DatasetV1, "map"),
        (module.DatasetV1, "map_with_legacy_function"),
        (internals.batching._MapAndBatchDataset, "__init__"),
        (internals.data_readers.ParallelInterleaveDataset, "__init__"),
    ]


def fused_shuffle() -> tuple[object, str]:
    """Where shuffle_and_repeat finds its class."""
    return internals.shuffle_ops, "_ShuffleAndRepeatDataset"


def seeded_with(seed: int) -> contextlib.AbstractContextManager[None]:
    """Datasets that are built meanwhile get this seed, whatever the graph's own."""

    def seeds(*unused: object) -> list[Tensor]:
        return [tf.constant(seed, tf.int64)] * 2

    return patching.intercepted(internals.data_seeds, "get_seed", seeds)


def resource_of(iterator: Any) -> Tensor:
    return iterator._iterator_resource


def queue_calls() -> tuple[tuple[object, str], ...]:
    """What is behind the input producers, tf.train.batch, and tf.train.shuffle_batch."""
    return tuple(
        (internals.queue_inputs, n) for n in ("input_producer", "_batch", "_shuffle_batch")
    )
