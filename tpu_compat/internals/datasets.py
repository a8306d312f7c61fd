"""Private parts of tf.data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import (
    Dataset,
    Graph,
    Tensor,
)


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
    """Those that Python knows of. Dataset.options() warns in a graph."""
    return dataset._options_attr


def with_options(dataset: Dataset, options: tf.data.Options) -> Dataset:
    """As the method, but of one class for TF1's datasets and TF2's."""
    return internals.dataset_ops._OptionsDataset(dataset, options)


def before_iterating(prepare: Callable[[Dataset], Dataset]) -> None:
    """From now on, each iterator is made of what `prepare` returns for its dataset."""
    cls = internals.dataset_ops.DatasetV2
    finish = cls._apply_debug_options
    patching.permanent(cls, "_apply_debug_options", lambda dataset: finish(prepare(dataset)))


def is_opaque(dataset: Dataset) -> bool:
    """Whether it was made from a variant, and so does not know its own parts."""
    return isinstance(dataset, internals.dataset_ops._VariantDataset)


def sources_of(dataset: Dataset) -> list[Dataset]:
    return dataset._inputs()


def function_graphs(dataset: Dataset) -> list[Graph]:
    """Of the functions that its last transformation calls."""
    return [wrapper.function.graph for wrapper in dataset._functions()]
