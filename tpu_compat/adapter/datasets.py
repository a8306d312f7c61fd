"""An input_fn as a distributed dataset."""

from __future__ import annotations

import tensorflow as tf

from tpu_compat.task.definition import Task
from tpu_compat.task.keras_parts import load_dataset
from tpu_compat.types import InputFn, Params, Strategy


def to_distributed_dataset(
    input_fn: InputFn,
    strategy: Strategy,
    batch_size: int,
    *,
    params: Params = None,
    mode: str = "train",
) -> tf.distribute.DistributedDataset:
    """Call `input_fn` with the global `batch_size`, and give each replica a slice of each batch."""
    if batch_size % strategy.num_replicas_in_sync:
        raise ValueError(
            f"batch_size {batch_size} is not divisible by the {strategy.num_replicas_in_sync} "
            "replicas, so some would get short or empty batches. Choose a multiple."
        )
    task = Task(model=object, input_fn=input_fn, batch_size=batch_size, params=params)
    return strategy.experimental_distribute_dataset(load_dataset(task, mode))
