"""A model's floor: its step's matrix products, convolutions and embedding traffic, with nothing else."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import estimators
import numpy as np
import tensorflow.compat.v2 as tf
import turns

from tpu_compat import internals, scopes
from tpu_compat.graph import walk
from tpu_compat.graph.replay import copy_op
from tpu_compat.types import Op, Tensor

data, tf1 = estimators.data, estimators.tf
_HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv2D", "DepthwiseConv2d")


def steps_a_second(model: SimpleNamespace) -> float:
    """With XLA or without, whichever is faster."""
    features, labels = (each[: model.batch] for each in data.table(model))
    turns.wait()
    with scopes.building(tf.Graph()):
        tf1.train.create_global_step()
        given = tf.constant(features), tf.constant(labels)
        spec = estimators.tf1_models.model_fn(*given, "train", {"model": model})
        ops = list(_heavy_ops(model, walk.ancestors([spec.train_op])))
    with scopes.eager():
        inputs = [[_stand_in(op, each, len(labels)) for each in op.inputs] for op in ops]
        traffic = _traffic(model, features) if model.name == "wide" else lambda: None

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


def _heavy_ops(model: SimpleNamespace, ops: list[Op]) -> Iterator[Op]:
    for op in ops:
        if op.type.startswith(_HEAVY):
            yield op
        elif op.type.endswith("While"):
            body = internals.graphs.body_of(op).get_operations()
            yield from [*_heavy_ops(model, body)] * model.length


def _stand_in(op: Op, tensor: Tensor, rows: int) -> Any:
    if tensor.dtype.is_integer:  # a convolution's gradient is told its own shape
        return tuple(op.outputs[0].shape.as_list())
    return tf.random.normal([size or rows for size in tensor.shape.as_list()])


def _traffic(model: SimpleNamespace, ids: np.ndarray) -> Callable[[], None]:
    """The optimizer reads and writes each used row of the table, and of its slot."""
    count = 1 if model.optimizer == "sgd" else 2
    tables = [tf.Variable(tf.zeros([model.vocabulary, model.width])) for _ in range(count)]

    def touch() -> None:
        for table in tables:
            table.scatter_nd_update(ids.reshape(-1, 1), tf.gather(table, ids.ravel()))

    return touch


def _rate(step: Callable[..., Any], inputs: list[list[Any]]) -> float:
    call = internals.eager.flat_caller(step.get_concrete_function(inputs))
    flat = [each for values in inputs for each in values if tf.is_tensor(each)]
    stopwatch, calls = turns.Stopwatch(), itertools.count(1)
    call(flat)
    while not stopwatch.is_done_at(next(calls)):
        call(flat)
    return stopwatch.figures()["rate"]
