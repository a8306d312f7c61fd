"""Private parts of tf.distribute and tf.tpu."""

from __future__ import annotations

from tpu_compat import internals, patching
from tpu_compat.types import (
    Strategy,
)

# The function of `internals.tpu` that names the device on which a TPU is started.
TPU_SYSTEM_DEVICE = "_tpu_system_device_name"


def is_multi_worker(strategy: Strategy) -> bool:
    return strategy.extended._in_multi_worker_mode()


def task_index(strategy: Strategy) -> int:
    return strategy.extended._id_in_cluster


def check_health_every(seconds: int) -> None:
    """For each MultiWorkerMirroredStrategy that is made from now on."""
    extended = internals.collective_strategy.CollectiveAllReduceExtended
    patching.permanent(extended, "_enable_check_health", True)
    patching.permanent(extended, "_check_health_interval", seconds)


def tpu_device(name: str) -> object:
    """An entry for TPUSystemMetadata's `devices`."""
    return internals.session._DeviceAttributes(name, "TPU", 0, 0)
