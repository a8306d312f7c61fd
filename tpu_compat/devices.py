"""This machine's devices: those for `replicas=N`, and what a ConfigProto says about GPUs."""

from __future__ import annotations

import argparse
import contextlib
import logging
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tpu_compat import internals, log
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


def place_softly() -> None:
    """Let what has no GPU kernel, such as an int32 variable, go to the CPU, as a Session does."""
    # It is off in a process that began in graph mode, although TensorFlow's getter then says on.
    tf.config.set_soft_device_placement(True)


def configure(config: tf.compat.v1.ConfigProto) -> None:
    """Act on its gpu_options and device_count. As in TF 1.15, they hold for the whole process."""
    if (cpus := config.device_count.get("CPU", 1)) > 1:
        reserve(cpus)
    gpus, wanted = tf.config.list_physical_devices("GPU"), config.gpu_options
    if not gpus:
        return
    listed = [each.strip() for each in wanted.visible_device_list.split(",") if each.strip()]
    if not all(each.isdecimal() and int(each) < len(gpus) for each in listed):
        raise DeviceError(
            f"visible_device_list is {wanted.visible_device_list!r}, and this machine has GPUs 0 to "
            f"{len(gpus) - 1}. Name some of those."
        )
    visible = [gpus[int(each)] for each in listed] or tf.config.get_visible_devices("GPU")
    visible = visible[: config.device_count.get("GPU")]
    try:
        tf.config.set_visible_devices(visible, "GPU")
        for gpu in visible if wanted.allow_growth else ():
            tf.config.experimental.set_memory_growth(gpu, True)
        if wanted.per_process_gpu_memory_fraction:
            internals.eager.limit_gpu_memory(wanted.per_process_gpu_memory_fraction)
    except RuntimeError:
        log.once(
            "TensorFlow has already taken its GPUs, so session_config's gpu_options and device_count "
            "cannot free any. Make this call before any other, or set CUDA_VISIBLE_DEVICES and "
            "TF_FORCE_GPU_ALLOW_GROWTH.",
            logging.WARNING,
        )


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Recent GPUs multiply float32 with 10 bits (TF32) by default, far outside parity's tolerance."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def local_devices(count: int, most_gpus: int | None = None) -> list[str]:
    """Name `count` devices: the GPUs if there are enough, else logical CPUs."""
    if count > 1:
        reserve(count)
    gpus = tf.config.list_logical_devices("GPU")[:most_gpus]
    if len(gpus) < count and most_gpus != 0 and (there := tf.config.list_physical_devices("GPU")):
        log.once(
            f"this runs on the CPU: it needs {count} GPUs, and {len(gpus)} of this machine's "
            f"{len(there)} are visible. Ask for fewer replicas, or make more GPUs visible.",
            logging.WARNING,
        )
    for available in (gpus, tf.config.list_logical_devices("CPU")):
        if len(available) >= count:
            return [device.name for device in available[:count]]
    raise DeviceError(
        f"replicas={count} needs {count} devices, but TensorFlow has already started with "
        f"{len(available)}. Use `tpu-compat run --replicas {count}`, or construct the estimator or "
        "Trainer before the first TensorFlow operation runs."
    )
