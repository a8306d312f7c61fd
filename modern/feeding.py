"""Brings batches to the replicas."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.graph.walk import Tensor
from tpu_compat.modern import strategies


class Feed(Protocol):
    def next(self) -> Any:
        """The next batch, for strategy.run. Works while tracing. Raises OutOfRangeError."""


class NoInput:
    """For a step that never looks at its features, which therefore never end."""

    def next(self) -> Any:
        return ()


class DatasetFeed:
    """Iterates over a distributed dataset."""

    def __init__(self, distribute: Callable[[], Any]) -> None:
        self._distribute = distribute

    @classmethod
    def split(cls, strategy: Any, dataset: Callable[[], Any]) -> DatasetFeed:
        """Each element is a global batch, to be cut into contiguous slices."""
        return cls(lambda: strategy.experimental_distribute_dataset(dataset()))

    @classmethod
    def consecutive(cls, strategy: Any, for_host: Callable[[int], Any]) -> DatasetFeed:
        """Each element is one replica's batch. A last, incomplete round of them is dropped."""
        local = strategy.num_replicas_in_sync // strategies.host_count(strategy)

        def dataset(context: Any) -> Any:
            batches = for_host(context.input_pipeline_id)
            if local == 1:
                return batches
            rounds = batches.window(local, drop_remainder=True)
            return rounds.flat_map(lambda *parts: tf.data.Dataset.zip(parts))

        return cls(lambda: strategy.distribute_datasets_from_function(dataset))

    @functools.cached_property
    def iterator(self) -> Any:
        with tf.init_scope(), scopes.eager(), scopes.tf2_behavior():
            return iter(self._distribute())

    def next(self) -> Any:
        return self.iterator.get_next()


class PulledFeed:
    """For an input_fn that returns tensors: `pull` computes one batch for each replica."""

    def __init__(self, strategy: Any, pull: Callable[[], Sequence[tuple[Any, ...]]]) -> None:
        self._strategy = strategy
        self._pull = pull

    def next(self) -> Any:
        batches = self._pull()
        if self._strategy.num_replicas_in_sync == 1:
            return batches[0]
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: batches[context.replica_id_in_sync_group % len(batches)]
        )


def dataset_from_variant(variant: Any, tensors: Sequence[Any]) -> Any:
    """A Dataset whose elements are flat tuples that can stand in for `tensors`."""
    specs = tuple(tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors)
    return internals.dataset_ops._VariantDataset(variant, specs)


def flat_batches(dataset: Any) -> Iterator[tuple[Tensor, ...]]:
    """As iter() does for a dataset of flat tuples, at half the cost of a batch. For eager mode."""
    iterator = iter(dataset)
    form = dict(
        output_types=iterator._flat_output_types, output_shapes=iterator._flat_output_shapes
    )
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield tuple(tf.raw_ops.IteratorGetNext(iterator=iterator._iterator_resource, **form))
