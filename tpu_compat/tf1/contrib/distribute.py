"""The strategies of tf.contrib.distribute, whose arguments were not those of tf.distribute."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat.errors import UnsupportedError

__all__ = ["MirroredStrategy"]


class MirroredStrategy(tf.distribute.MirroredStrategy):  # type: ignore[name-defined]
    """A MirroredStrategy that also takes a count of GPUs, where 0 means the CPU."""

    def __init__(
        self,
        devices: Sequence[str] | None = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: Any = None,
        auto_shard_dataset: bool = False,
        cross_tower_ops: Any = None,
    ) -> None:
        if sum(each is not None for each in (devices, num_gpus, num_gpus_per_worker)) > 1:
            raise ValueError("Give only one of devices, num_gpus and num_gpus_per_worker.")
        if auto_shard_dataset:
            raise UnsupportedError(
                "auto_shard_dataset is gone. Call Dataset.shard in the input_fn."
            )
        count = num_gpus_per_worker if num_gpus is None else num_gpus
        if count is not None:
            devices = [f"/device:GPU:{index}" for index in range(count)] or ["/device:CPU:0"]
        super().__init__(devices, cross_device_ops or cross_tower_ops)
