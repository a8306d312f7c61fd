"""Reads a dataset that only batches some arrays straight from its graph.

Starting a tf.data pipeline takes several times as long as predicting one example.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat import internals
from tpu_compat.types import Dataset, Nest, Op, Tensor


def is_arrays(result: Dataset | Nest) -> bool:
    """Whether an input_fn's result is a dataset of constants, batched once or not at all."""
    if not isinstance(result, tf.compat.v2.data.Dataset):
        return False
    source, batching = _parts(result)
    return (
        source.type in ("TensorDataset", "TensorSliceDataset")
        and all(tensor.op.type == "Const" for tensor in (*source.inputs, *batching))
        and (not batching or int(_value(batching[0])) > 0)
    )


def batches_of(dataset: Dataset) -> Iterator[tuple[Tensor, ...]]:
    """The flattened elements of a dataset that is_arrays. Read them in eager mode."""
    source, batching = _parts(dataset)
    arrays = [_value(tensor) for tensor in source.inputs]
    if source.type == "TensorDataset":
        arrays = [array[np.newaxis] for array in arrays]
    picks: Iterable[Any] = range(rows := len(arrays[0]))
    if batching:
        size, drop_remainder = (int(_value(tensor)) for tensor in batching)
        end = rows - rows % size if drop_remainder else rows
        picks = (slice(start, start + size) for start in range(0, end, size))
    for pick in picks:
        yield tuple(tf.constant(a[pick], t.dtype) for a, t in zip(arrays, source.inputs))


def _parts(dataset: Dataset) -> tuple[Op, Sequence[Tensor]]:
    """The op at the start, and the batch size and drop_remainder, if it is batched."""
    op = _before_prefetch(internals.datasets.variant_of(dataset))
    return (
        (_before_prefetch(op.inputs[0]), op.inputs[1:]) if op.type == "BatchDatasetV2" else (op, ())
    )


def _before_prefetch(variant: Tensor) -> Op:
    return (
        _before_prefetch(variant.op.inputs[0])
        if variant.op.type == "PrefetchDataset"
        else variant.op
    )


def _value(constant: Tensor) -> np.ndarray:
    return tf.make_ndarray(constant.op.get_attr("value"))
