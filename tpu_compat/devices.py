"""Local devices for `replicas=N`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import tensorflow as tf

from tpu_compat.errors import DeviceError

# A logical CPU costs nothing until it is used, and none can be added once TensorFlow has started.
_SPARE_CPUS = 8


def reserve(count: int) -> None:
    """Split the CPU into logical devices, if TensorFlow has not started yet."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or []) >= count:
        return
    parts = [tf.config.LogicalDeviceConfiguration()] * max(count, _SPARE_CPUS)
    try:
        tf.config.set_logical_device_configuration(cpu, parts)
    except RuntimeError:
        pass  # local_devices() reports this, should the devices turn out to be needed


def reserve_from_command_line(words: Sequence[str]) -> None:
    """Act on --replicas before absl parses it, because the program may start TensorFlow first."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--replicas", "-replicas", nargs="?", default="")
    count = parser.parse_known_args(words)[0].replicas or ""
    if count.isdigit():
        reserve(int(count))


def local_devices(count: int) -> list[str]:
    """Name `count` devices: the GPUs if there are enough, else logical CPUs."""
    if count > 1:
        reserve(count)
    for kind in ("GPU", "CPU"):
        available = tf.config.list_logical_devices(kind)
        if len(available) >= count:
            return [device.name for device in available[:count]]
    raise DeviceError(
        f"replicas={count} needs {count} devices, but TensorFlow has already started with "
        f"{len(available)}. Use `tpu-compat run --replicas {count}`, or construct the estimator or "
        "Trainer before the first TensorFlow operation runs."
    )
