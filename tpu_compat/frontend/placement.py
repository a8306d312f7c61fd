"""Decides on which devices an estimator's call runs under the modern backend."""

from __future__ import annotations

import logging

import tensorflow as tf

from tpu_compat import devices, log
from tpu_compat.capture import tpu_system
from tpu_compat.capture.tpu_use import runs_on_tpu, uses_tpu
from tpu_compat.errors import DeviceError, UnsupportedError
from tpu_compat.internals import estimator_lib
from tpu_compat.modern import cluster, connection, strategies, tpu
from tpu_compat.options import Options
from tpu_compat.types import Estimator, RunConfig, Strategy

# The fields of a session_config that are honoured, or make no difference here.
_SERVED = (
    "allow_soft_placement",
    "cluster_def",
    "device_count",
    "device_filters",
    "gpu_options",
    "isolate_session_state",
)


def strategy_for(estimator: Estimator, mode: str, options: Options) -> Strategy:
    _review(estimator._config)
    devices.configure(estimator._config.session_config)
    devices.place_softly()
    return connection.ensure(_choose(estimator, mode, options))


def _choose(estimator: Estimator, mode: str, options: Options) -> Strategy:
    config = estimator._config
    workers = cluster.from_environment(options) if options.strategy is None else None
    if runs_on_tpu(estimator, mode):
        if config.tpu_config.experimental_feed_hook:
            raise UnsupportedError(
                "experimental_feed_hook needs a Session. Use the legacy backend."
            )
        if options.strategy or options.replicas or workers:
            strategy = (
                options.strategy
                or (mode == "train" and workers)
                or _local(options.replicas or 1, config)
            )
        else:
            strategy = tpu.connect(
                config.cluster, config.master if mode != "eval" else config.evaluation_master
            )
        tpu_system.describe(
            estimator, strategy.num_replicas_in_sync, strategies.host_count(strategy)
        )
        return strategy
    if not uses_tpu(estimator) and not workers:
        tpu_system.warn_if_replicas_unused(options)
    named = options.strategy or (
        config.train_distribute if mode == "train" else config.eval_distribute
    )
    if mode == "train" and (workers or named):
        return workers or _as_tf2(named, config)
    if named and named.num_replicas_in_sync > 1:
        log.once("evaluate and predict use one device; the strategy applies to training.")
    alone = named and named.num_replicas_in_sync == 1
    return _as_tf2(named, config) if alone else _local(1, config)


def _local(replicas: int, config: RunConfig) -> Strategy:
    return strategies.local(replicas, config.session_config.device_count.get("GPU"))


def _as_tf2(strategy: Strategy, config: RunConfig) -> Strategy:
    kind = type(strategy).__name__
    if "ParameterServer" in kind or "CentralStorage" in kind:
        raise UnsupportedError(
            f"{kind} is not supported. Use MirroredStrategy, or TF_CONFIG with workers."
        )
    if absent := strategies.absent_devices(strategy):
        if not config.session_config.allow_soft_placement:
            raise DeviceError(
                f"Cannot assign a device: the strategy names {absent[0]}, which this machine lacks. "
                "Name another, or set allow_soft_placement in the RunConfig's session_config."
            )
        instead = _local(strategy.num_replicas_in_sync, config)
        log.once(
            f"there is no {absent[0]}, so soft placement uses {strategies.describe(instead)}.",
            logging.WARNING,
        )
        return instead
    if not isinstance(strategy, tf.compat.v1.distribute.Strategy):
        return strategy
    return strategies.on_devices(tuple(strategy.extended.worker_devices))


def _review(config: RunConfig) -> None:
    """RunConfig options that only a Session understands."""
    if config.device_fn:
        raise UnsupportedError("RunConfig's device_fn has no meaning under a strategy. Drop it.")
    session = tf.compat.v1.ConfigProto()
    session.CopyFrom(config.session_config)
    stock = estimator_lib.run_config.get_default_session_config()
    if session.graph_options == stock.graph_options:
        session.ClearField("graph_options")
    for name in ("allow_growth", "per_process_gpu_memory_fraction", "visible_device_list"):
        session.gpu_options.ClearField(name)
    names = [field.name for field, _ in session.ListFields() if field.name not in _SERVED]
    names += [f"gpu_options.{field.name}" for field, _ in session.gpu_options.ListFields()]
    if names:
        log.once(
            f"session_config sets {', '.join(names)}, which only a Session reads. On the modern "
            "backend, use tf.config for that.",
            logging.WARNING,
        )
