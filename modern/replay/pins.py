"""Honours a graph's tf.device scopes where one replica runs on this machine, and warns elsewhere."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence

import tensorflow as tf

from tpu_compat import log
from tpu_compat.errors import abbreviate
from tpu_compat.modern.distribute import connection, strategies
from tpu_compat.types import Op, Strategy


class Pins:
    """An op is pinned if it names a device that is there, other than the strategy's own."""

    def __init__(self, strategy: Strategy, wanted: bool) -> None:
        self._strategy = strategy
        self._home = _short(strategy.extended.worker_devices[0])
        self._others: set[str] = set()
        alone = strategy.num_replicas_in_sync == 1 and not strategies.is_tpu(strategy)
        if wanted and alone and not connection.remote_tasks(strategy):
            # A run that was put on the CPU leaves the GPUs alone.
            kinds = {"CPU", self._home.partition(":")[0]}
            there = tf.config.list_logical_devices()
            self._others = {_short(d.name) for d in there if d.device_type in kinds} - {self._home}

    def __bool__(self) -> bool:
        return bool(self._others)

    def of(self, op: Op) -> str | None:
        device = _short(op.device) if self._others and op.device else None
        return f"/device:{device}" if device in self._others else None

    def review(self, step: Sequence[Op]) -> bool:
        """Warn of the devices that `step` names in vain. Returns whether any of it is pinned."""
        named = {_short(device) for device in {op.device for op in step}} - {""}
        on_cpus = self._home.startswith("CPU")
        unused = named - self._others - {self._home, *["CPU:0"] * on_cpus}
        if unused and not strategies.is_tpu(self._strategy):
            log.once(
                f"tf.device names {abbreviate(sorted(unused))}, but those ops and variables are on "
                f"{strategies.describe(self._strategy)}. It holds only for a device that this "
                "machine has, on one replica, and without jit=True.",
                logging.WARNING,
            )
        return bool(named & self._others)


@functools.cache
def _short(device: str) -> str:
    """A device's short name, such as "GPU:1", or "" if it names no CPU or GPU."""
    spec = tf.DeviceSpec.from_string(device)
    return (
        f"{spec.device_type}:{spec.device_index or 0}" if spec.device_type in ("CPU", "GPU") else ""
    )
