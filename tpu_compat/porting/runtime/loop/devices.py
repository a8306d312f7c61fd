"""The strategy, and how a batch is shared among its replicas."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu_compat.types import Dataset, Nest, Strategy, Tensor


def connect(tpu: str | None, cpu_replicas: int) -> Strategy:
    """The strategy to train under."""
    if tpu is not None:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        tf.config.set_soft_device_placement(True)  # so that summaries go to the host
        return tf.distribute.TPUStrategy(resolver)
    if cpu_replicas > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * cpu_replicas
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(cpu_replicas)])
    return tf.distribute.get_strategy()


def set_seed(seed: int) -> None:
    """Under TensorFlow's global seed, all functions and replicas would draw the same numbers."""
    keras.utils.set_random_seed(seed)
    tf.random.set_seed(None)


def seeds_of(model: keras.Model) -> list[keras.Variable]:
    weights = {id(each) for each in model.weights}
    return [each for each in model.variables if id(each) not in weights]


def settle_replicas(strategy: Strategy, model: keras.Model, variables: Iterable[Any]) -> None:
    """Give all replicas what a checkpoint would hold. Each has its own batch norm statistics."""
    seeds = {id(seed.value) for seed in seeds_of(model)}
    for each in variables if strategy.num_replicas_in_sync > 1 else ():
        if id(each) not in seeds:
            each.assign(each.numpy())


def draw_apart(strategy: Strategy, model: keras.Model) -> None:
    """Give each replica its own dropout masks."""
    for seed in seeds_of(model):
        for i, own in enumerate(strategy.experimental_local_results(seed.value)):
            own.assign_add(tf.constant([i, 0], own.dtype))


def features_and_labels(batch: Nest) -> tuple[Nest, Nest]:
    return tuple(batch) if isinstance(batch, tuple | list) and len(batch) == 2 else (batch, None)


def rows_in(batch: Nest) -> Any:
    """Its size: a number where that is static, and otherwise a tensor."""
    first = next(each for each in tf.nest.flatten(batch) if each is not None and each.shape.rank)
    if isinstance(first, tf.RaggedTensor):
        return tf.cast(first.nrows(), tf.int32)
    return first.shape[0] or tf.shape(first)[0]


def rows_of(batch: Nest, start: Any, count: Any) -> Nest:
    def part(leaf: Any) -> Any:
        if leaf is None or leaf.shape.rank == 0:
            return leaf
        if isinstance(leaf, tf.SparseTensor):
            corner, size = [start] + [0] * (leaf.shape.rank - 1), tf.shape(leaf)[1:]
            return tf.sparse.slice(
                leaf, tf.cast(corner, tf.int64), tf.cast(tf.concat([[count], size], 0), tf.int64)
            )
        rows = leaf[start : start + count]
        is_static = isinstance(count, int) and isinstance(leaf, tf.Tensor)
        return tf.ensure_shape(rows, [count, *leaf.shape[1:]]) if is_static else rows

    return tf.nest.map_structure(part, batch)


def distributed(strategy: Strategy, input_fn: Callable[[], Dataset], uneven: str) -> Any:
    """The batches of `input_fn`, each cut into a share for every replica.

    `uneven` is for a batch that they cannot share evenly: "cut" it all the same, give each replica
    a "copy" of all of it, or "refuse".
    """
    replicas = strategy.num_replicas_in_sync

    def share(batch: Nest, replica: Tensor) -> Nest:
        rows, replica = rows_in(batch), tf.cast(replica, tf.int32)
        if uneven == "refuse":
            message = f"As on the original's TPU, {replicas} replicas must share each batch evenly"
            tf.debugging.assert_equal(rows % replicas, 0, message)
        if uneven == "refuse" or isinstance(rows, int) and not rows % replicas:
            return rows_of(batch, replica * (rows // replicas), rows // replicas)
        start, stop = rows * replica // replicas, rows * (replica + 1) // replicas
        if uneven == "copy":
            start, stop = tf.unstack(tf.where(rows % replicas == 0, [start, stop], [0, rows]))
        return rows_of(batch, start, stop - start)

    def on_host(host: tf.distribute.InputContext) -> Dataset:
        count = replicas // host.num_input_pipelines
        own = tf.data.Dataset.range(
            count * host.input_pipeline_id, count * (host.input_pipeline_id + 1)
        )
        return input_fn().flat_map(
            lambda *batch: own.map(lambda replica: share(batch if batch[1:] else batch[0], replica))
        )

    if replicas == 1:
        return strategy.distribute_datasets_from_function(lambda host: input_fn())
    return strategy.distribute_datasets_from_function(on_host)


class Forward:
    """Runs `function(features, labels)` on whole batches, of which each replica takes a share."""

    def __init__(self, strategy: Strategy, function: Callable[..., Nest], spec: Nest) -> None:
        self.strategy, self.function = strategy, function
        self.replicas = strategy.num_replicas_in_sync
        self.whole, self.shared = (
            tf.function(functools.partial(self.run, shares), input_signature=[spec])
            for shares in (1, self.replicas)
        )
        self.can_share = self.replicas > 1

    def __call__(self, batch: Nest) -> Nest:
        is_shared = self.can_share and not rows_in(batch) % self.replicas
        return self.shared(batch) if is_shared else self.whole(batch)

    def run(self, shares: int, batch: Nest) -> Nest:
        def given(replica: Any) -> Nest:
            if shares == 1:
                return batch
            count = rows_in(batch) // shares
            return rows_of(batch, replica.replica_id_in_sync_group * count, count)

        def joined(*parts: Any) -> Any:
            return parts[0] if len(parts) == 1 or not parts[0].shape.rank else tf.concat(parts, 0)

        values = self.strategy.experimental_distribute_values_from_function(given)
        results = self.strategy.run(
            lambda each: self.function(*features_and_labels(each)), (values,)
        )
        return tf.nest.map_structure(
            joined, *self.strategy.experimental_local_results(results)[:shares]
        )

    def check(self, batch: Nest) -> bool:
        """Whether shares give what the whole gives. If not, it no longer shares batches."""

        def agree(one: Tensor, other: Tensor) -> object:
            if one.shape != other.shape or not one.dtype.is_floating:
                return one.shape == other.shape and (one.shape.rank or one == other)
            return np.allclose(one, other, 1e-2, 1e-3 * np.abs(one).max(initial=0), equal_nan=True)

        batch = rows_of(batch, 0, int(rows_in(batch)) // self.replicas * self.replicas)
        if self.can_share and rows_in(batch) > 0:
            results = [tf.nest.flatten(each(batch)) for each in (self.whole, self.shared)]
            self.can_share = all(map(agree, *results))
        return self.can_share
