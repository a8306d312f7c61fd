"""Chooses the tf.distribute strategy, and answers questions about one."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from tpu_compat import devices, internals, scopes
from tpu_compat.internals.strategies import is_multi_worker
from tpu_compat.modern.distribute import cluster
from tpu_compat.options import Options
from tpu_compat.types import Gradient, Nest, Strategy, Tensor, Variable


def choose(options: Options) -> Strategy:
    """For a native Task: the caller's strategy, TF_CONFIG's workers, or local devices."""
    devices.place_softly()
    return options.strategy or cluster.from_environment(options) or local(options.replicas or 1)


def local(replicas: int = 1, most_gpus: int | None = None) -> Strategy:
    return on_devices(tuple(devices.local_devices(replicas, most_gpus)))


def describe(strategy: Strategy) -> str:
    """A strategy's devices, for a message."""
    count = strategy.num_replicas_in_sync
    if is_tpu(strategy):
        return f"{count} TPU cores"
    first = tf.DeviceSpec.from_string(strategy.extended.worker_devices[0])
    if is_multi_worker(strategy):
        return f"{count} {first.device_type} devices of {host_count(strategy)} tasks"
    name = f"{first.device_type}:{first.device_index or 0}"
    where = "" if first.job in (None, "localhost") else f" of the job {first.job}"
    return (name if count == 1 else f"{count} {first.device_type} devices") + where


@functools.cache
def on_devices(names: tuple[str, ...]) -> Strategy:
    with scopes.detached():
        if len(names) == 1:
            return tf.distribute.OneDeviceStrategy(names[0])
        on_cpu = "CPU" in names[0]
        return tf.distribute.MirroredStrategy(
            list(names), tf.distribute.ReductionToOneDevice() if on_cpu else None
        )


def absent_devices(strategy: Strategy) -> list[str]:
    """The devices of a local strategy that this machine does not have."""
    if is_tpu(strategy) or is_multi_worker(strategy):
        return []
    present = {device.name.partition("device:")[2] for device in tf.config.list_logical_devices()}
    named = (name.partition("device:")[2] for name in strategy.extended.worker_devices)
    return [name for name in named if name not in present]


def is_tpu(strategy: Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def is_one_cpu(strategy: Strategy) -> bool:
    return (
        strategy.num_replicas_in_sync == 1
        and ":CPU:" in strategy.extended.worker_devices[0]
        and not is_tpu(strategy)
    )


def is_chief(strategy: Strategy) -> bool:
    return not is_multi_worker(strategy) or strategy.extended.should_checkpoint


def host_count(strategy: Strategy) -> int:
    if is_tpu(strategy):
        return strategy.extended.num_hosts
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def input_context(strategy: Strategy) -> tf.distribute.InputContext | None:
    """Which share of the input is this task's. None on a lone device."""
    if strategy.num_replicas_in_sync == 1:
        return None
    index = internals.strategies.task_index(strategy) if is_multi_worker(strategy) else 0
    return tf.distribute.InputContext(host_count(strategy), index, strategy.num_replicas_in_sync)


def replica_id() -> Tensor:
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.int32)


def per_replica(strategy: Strategy, values: Sequence[Nest]) -> Nest:
    """One value for all replicas, or one for each local one, in the form that strategy.run takes."""
    if strategy.num_replicas_in_sync == 1:
        return values[0]
    return strategy.experimental_distribute_values_from_function(
        lambda context: values[context.replica_id_in_sync_group % len(values)]
    )


def copies(variable: Variable) -> tuple[Variable, ...]:
    """A variable's copies on this machine. The first belongs to the first local replica."""
    distributed = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if distributed else (variable,)


def sum_over_replicas(value: Gradient) -> Gradient:
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, value)


def keep_first_replica(strategy: Strategy, variables: list[Variable]) -> None:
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


def aggregate(
    strategy: Strategy,
    variables: Sequence[tuple[Variable, tf.VariableAggregation]],
    just_loaded: bool = False,
) -> None:
    """Give replica 0 the mean or the sum of each variable's copies, and keep their total as it is.

    Args:
      just_loaded: every copy holds the aggregate itself.
    """

    def share() -> None:
        for variable, aggregation in variables:
            value = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
            if aggregation == tf.VariableAggregation.SUM:
                total = value if just_loaded else sum_over_replicas(value)
                value = tf.where(replica_id() == 0, total, tf.zeros_like(total))
            elif aggregation == tf.VariableAggregation.MEAN and not just_loaded:
                value = tf.cast(
                    sum_over_replicas(value) / strategy.num_replicas_in_sync, value.dtype
                )
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)

    if variables:
        strategy.run(share)
