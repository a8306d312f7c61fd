"""Chooses the tf.distribute strategy, and answers questions about one."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tpu_compat import devices, scopes
from tpu_compat.options import Options


@functools.cache
def local(replicas: int = 1) -> Any:
    """One device, or `replicas` mirrored ones, on this machine."""
    names = devices.local_devices(replicas)
    with scopes.eager():
        if replicas == 1:
            return tf.distribute.OneDeviceStrategy(names[0])
        on_cpu = "CPU" in names[0]
        return tf.distribute.MirroredStrategy(
            names, tf.distribute.ReductionToOneDevice() if on_cpu else None
        )


def choose(options: Options) -> Any:
    return options.strategy or local(options.replicas or 1)


def is_tpu(strategy: Any) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def is_multi_worker(strategy: Any) -> bool:
    return strategy.extended._in_multi_worker_mode()


def is_chief(strategy: Any) -> bool:
    return not is_multi_worker(strategy) or strategy.extended.should_checkpoint


def host_count(strategy: Any) -> int:
    if is_tpu(strategy):
        return strategy.extended.num_hosts
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def replica_id() -> Any:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)


def copies(variable: Any) -> tuple[Any, ...]:
    """A variable's copies on this machine. The first belongs to the first local replica."""
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


def sum_over_replicas(value: Any) -> Any:
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, value)


def keep_first_replica(strategy: Any, variables: list[Any]) -> None:
    """Overwrite every copy of `variables` with replica 0's, as a TPU does between loops."""
    if not is_multi_worker(strategy):
        for variable in variables:
            first, *others = copies(variable)
            for other in others:
                other.assign(first.read_value())
        return

    def share() -> None:
        for variable in variables:
            mine = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
            first = sum_over_replicas(tf.where(replica_id() == 0, mine, tf.zeros_like(mine)))
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=first)

    strategy.run(share)
