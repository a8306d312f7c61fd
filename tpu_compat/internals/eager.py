"""Private parts of eager tensors and traced functions."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.types import (
    ConcreteFunction,
    Nest,
    Tensor,
)


def numpy_view(tensor: Tensor) -> np.ndarray:
    """As tensor.numpy(), without the copy."""
    return tensor._numpy()


def shape_tuple(tensor: Tensor) -> tuple[int, ...]:
    return tensor._shape_tuple()


def call_flat(function: ConcreteFunction, tensors: list[Tensor]) -> Nest:
    """Call it on flattened arguments, without matching them to its signature."""
    return function._call_flat(tensors, function.captured_inputs)


def default_summary_writer() -> tf.summary.SummaryWriter | None:
    return internals.summary_ops_v2._summary_state.writer
