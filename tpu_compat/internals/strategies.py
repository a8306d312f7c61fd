"""Private parts of tf.distribute and tf.tpu."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpu_compat import internals, patching
from tpu_compat.types import Strategy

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


@contextlib.contextmanager
def seeming_replicated(replicas: int) -> Iterator[None]:
    """Have the default strategy report `replicas`, and optimizers scale as under an Estimator."""
    default = tf.distribute.get_strategy()
    with (
        patching.scoped(type(default.extended), "_num_replicas_in_sync", replicas),
        patching.scoped(default, "_scale_loss_for_estimator", True),
    ):
        yield


def tpu_device(name: str) -> object:
    """An entry for TPUSystemMetadata's `devices`."""
    return internals.session._DeviceAttributes(name, "TPU", 0, 0)


def repeats_in(condition: Any) -> int | None:
    """The `n` of tpu.repeat, if this is the condition that it makes and `n` is a constant."""
    count = inspect.getclosurevars(condition).nonlocals.get("n")
    is_repeat = condition.__qualname__.startswith("repeat.<locals>") and count is not None
    value = tf.get_static_value(count) if is_repeat else None
    return None if value is None else int(value)


def repeated_by(body: Any) -> object:
    """The function that tpu.repeat was given, from the body that it makes of it."""
    return inspect.getclosurevars(body).nonlocals.get("body")
