"""Connects to a real TPU."""

from __future__ import annotations

import dataclasses
import socket

import tensorflow as tf

from tpu_compat import log, scopes
from tpu_compat.errors import NO_TPU_ADVICE, DeviceError, UnsupportedError
from tpu_compat.options import Options
from tpu_compat.types import Strategy

_SECONDS_TO_ANSWER = 10
_connected: dict[str, Strategy] = {}


def connect(
    resolver: tf.distribute.cluster_resolver.ClusterResolver | None, master: str | None
) -> Strategy:
    """A TPUStrategy for a RunConfig's cluster or master, or else for this machine's own TPU."""
    address = (master or "local").removeprefix("grpc://")
    if address not in _connected:
        with scopes.eager():
            _connected[address] = _connect(resolver, address)
    return _connected[address]


def with_tpu(options: Options, name: str | None) -> Options:
    """For Trainer and TrainRunner: `options` with the named TPU's strategy, or this machine's."""
    resolved = options.resolved()
    chosen = resolved.backend == "legacy" or resolved.strategy or resolved.replicas
    if name is None:
        if chosen or not tf.config.list_physical_devices("TPU"):
            return options
        name = "local"
    elif chosen:
        raise UnsupportedError(
            "tpu= needs the modern backend, and takes the place of replicas and strategy. Drop "
            "those, or drop tpu=."
        )
    if name == "local" or name.startswith("grpc://"):
        return dataclasses.replace(options, strategy=connect(None, name))
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
    return dataclasses.replace(options, strategy=connect(resolver, resolver.master()))


def _connect(
    resolver: tf.distribute.cluster_resolver.ClusterResolver | None, address: str
) -> Strategy:
    if address != "local":
        require_answer(address, NO_TPU_ADVICE)
        resolver = resolver or tf.distribute.cluster_resolver.TPUClusterResolver(
            f"grpc://{address}"
        )
        tf.config.experimental_connect_to_cluster(resolver)
    if not tf.config.list_logical_devices("TPU"):
        where = "this machine" if address == "local" else address
        raise DeviceError(f"use_tpu=True, but TensorFlow finds no TPU on {where}. {NO_TPU_ADVICE}")
    resolver = resolver or tf.distribute.cluster_resolver.TPUClusterResolver("local")
    tf.config.set_soft_device_placement(True)  # for summaries and other host-only ops
    tf.tpu.experimental.initialize_tpu_system(resolver)
    strategy = tf.distribute.TPUStrategy(resolver)
    log.logger.info(f"connected to a TPU with {strategy.num_replicas_in_sync} cores")
    return strategy


def require_answer(address: str, advice: str) -> None:
    """TensorFlow would wait for an absent server without end."""
    if problem := silence(address):
        raise DeviceError(f"Nothing answers at {address} ({problem}). {advice}")


def silence(address: str) -> str | None:
    """Why no server answers, if none does."""
    host, _, port = address.removeprefix("grpc://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except (OSError, ValueError) as error:
        return str(error)
    return None
