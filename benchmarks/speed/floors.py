"""A model's floor: its step's matrix products, convolutions and embedding traffic, with nothing else."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import estimators
import numpy as np
import tensorflow.compat.v2 as tf

from tpu_compat import internals, scopes
from tpu_compat.graph import walk
from tpu_compat.graph.replay import copy_op
from tpu_compat.types import Op, Tensor

data, tf1 = estimators.data, estimators.tf
_HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv2D", "DepthwiseConv2d")


def steps_a_second(workload: str) -> float:
    """With XLA or without, whichever is faster."""
    features, labels = (each[: data.BATCH_SIZES[workload]] for each in data.table(workload))
    with scopes.building(tf.Graph()):
        tf1.train.create_global_step()
        given = tf.constant(features), tf.constant(labels)
        spec = estimators.tf1_models.model_fn(*given, "train", {"workload": workload})
        ops = list(_heavy_ops(walk.ancestors([spec.train_op])))
    with scopes.eager():
        inputs = [[_stand_in(op, each, len(labels)) for each in op.inputs] for op in ops]
        traffic = _traffic(features) if workload == "wide" else lambda: None

        def step(inputs: list[list[Any]]) -> list[Tensor]:
            traffic()
            return [
                copy_op(op, [tf.convert_to_tensor(each) for each in values]).outputs[0]
                for op, values in zip(ops, inputs)
            ]

        return max(
            _rate(tf.function(step, autograph=False, jit_compile=jit), inputs)
            for jit in (False, True)
        )


def _heavy_ops(ops: list[Op]) -> Iterator[Op]:
    for op in ops:
        if op.type.startswith(_HEAVY):
            yield op
        elif op.type.endswith("While"):
            body = internals.graphs.body_of(op).get_operations()
            yield from [*_heavy_ops(body)] * data.LSTM["length"]


def _stand_in(op: Op, tensor: Tensor, rows: int) -> Any:
    if tensor.dtype.is_integer:  # a convolution's gradient is told its own shape
        return tuple(op.outputs[0].shape.as_list())
    return tf.random.normal([size or rows for size in tensor.shape.as_list()])


def _traffic(ids: np.ndarray) -> Callable[[], None]:
    """Adagrad reads and writes each used row of the table, and of its accumulator."""
    tables = [tf.Variable(tf.zeros([data.WIDE["rows"], data.WIDE["width"]])) for _ in range(2)]

    def touch() -> None:
        for table in tables:
            table.scatter_nd_update(ids.reshape(-1, 1), tf.gather(table, ids.ravel()))

    return touch


def _rate(step: Callable[..., Any], inputs: list[list[Any]]) -> float:
    call = internals.eager.flat_caller(step.get_concrete_function(inputs))
    flat = [each for values in inputs for each in values if tf.is_tensor(each)]
    call(flat)
    began, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < 1:
        call(flat)
        calls += 1
    return calls / spent
