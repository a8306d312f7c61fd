"""Brings batches to the replicas."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tpu_compat import internals, scopes
from tpu_compat.modern.distribute import strategies
from tpu_compat.types import Dataset, Nest, Strategy


class Feed(abc.ABC):
    """Where a step's batches come from."""

    # Whether next() may be called while a function is being traced. If not, Python calls it.
    traceable = True

    @abc.abstractmethod
    def next(self) -> Nest:
        """The next batch, for strategy.run. Raises OutOfRangeError."""

    def close(self) -> None:  # noqa: B027
        """End its iterator, with that one's threads."""


class NoInput(Feed):
    """The feed of a step that never looks at its features, which therefore never end."""

    def next(self) -> Nest:
        return ()


class DatasetFeed(Feed):
    """Iterates over a distributed dataset."""

    def __init__(self, distribute: Callable[[], tf.distribute.DistributedDataset]) -> None:
        self._distribute = distribute

    @classmethod
    def split(
        cls, strategy: Strategy, dataset: Callable[[], Dataset], read_ahead: bool = True
    ) -> DatasetFeed:
        """Each element is a global batch, to be cut into contiguous slices."""
        options = _input_options(strategy, read_ahead)
        return cls(lambda: strategy.experimental_distribute_dataset(dataset(), options))

    @classmethod
    def consecutive(
        cls, strategy: Strategy, for_host: Callable[[int], Dataset], read_ahead: bool
    ) -> DatasetFeed:
        """Each element is one replica's batch. A last, incomplete round of them is dropped."""
        local = strategy.num_replicas_in_sync // strategies.host_count(strategy)

        def dataset(context: tf.distribute.InputContext) -> Dataset:
            batches = for_host(context.input_pipeline_id)
            if local == 1:
                return batches
            rounds = batches.window(local, drop_remainder=True)
            return rounds.flat_map(lambda *parts: tf.data.Dataset.zip(parts))

        options = _input_options(strategy, read_ahead)
        return cls(lambda: strategy.distribute_datasets_from_function(dataset, options))

    @functools.cached_property
    def iterator(self) -> tf.distribute.DistributedIterator:
        internals.eager.note_captures()
        with tf.init_scope(), scopes.eager(), scopes.tf2_behavior():
            return iter(self._distribute())

    def next(self) -> Nest:
        return self.iterator.get_next()

    def close(self) -> None:
        if (iterator := vars(self).pop("iterator", None)) is not None:
            internals.eager.release(tf.nest.flatten(iterator, expand_composites=True))


def _input_options(strategy: Strategy, read_ahead: bool) -> tf.distribute.InputOptions | None:
    """A strategy prefetches for each device. So did TPUEstimator's infeed."""
    if read_ahead or strategies.is_tpu(strategy):
        return None
    return tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)


class PulledFeed(Feed):
    """The feed of an input_fn that returns tensors: `pull` computes one batch for each replica."""

    def __init__(self, strategy: Strategy, pull: Callable[[], Sequence[Nest]]) -> None:
        self._strategy = strategy
        self._pull = pull

    def next(self) -> Nest:
        return strategies.per_replica(self._strategy, self._pull())
