"""Calls an input_fn in the current graph, and finds where its batches come from."""

from __future__ import annotations

import dataclasses

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.graph.captured import Inputs
from tpu_compat.internals import estimator_lib
from tpu_compat.types import Dataset, Estimator, Graph, Hook, InputFn, Nest


@dataclasses.dataclass(frozen=True)
class CalledInput:
    """Stands for an input_fn that was called already. A second call might give other data."""

    graph: Graph
    first_op: int
    result: Dataset | Nest


def call_input_fn(
    estimator: Estimator,
    input_fn: InputFn,
    mode: str,
    input_context: tf.distribute.InputContext | None = None,
) -> CalledInput:
    graph, first_op = tf.get_default_graph(), internals.graphs.position(tf.no_op("input_fn"))
    return CalledInput(graph, first_op, estimator._call_input_fn(input_fn, mode, input_context))


def build_input(
    estimator: Estimator,
    input_fn: InputFn | CalledInput,
    mode: str,
    input_context: tf.distribute.InputContext | None = None,
) -> tuple[Inputs, Nest, Nest]:
    """Call input_fn in the current graph. Returns where batches come from, features and labels."""
    if isinstance(input_fn, CalledInput):
        called = input_fn
    else:
        called = call_input_fn(estimator, input_fn, mode, input_context)
    features, labels, input_hooks = estimator_lib.util.parse_input_fn_result(called.result)
    if mode == "infer":
        labels = None
        estimator._validate_features_in_predict_input(features)
    inputs = _inputs(input_hooks, [features, labels])
    inputs.first_op = called.first_op
    return inputs, features, labels


def _inputs(input_hooks: list[Hook], values: Nest) -> Inputs:
    if input_hooks:
        iterator, variant = reversed(input_hooks[0]._iterator.initializer.inputs)
        [pull] = [op for op in iterator.consumers() if op.type.startswith("IteratorGetNext")]
        return Inputs(list(pull.outputs), datasets=[variant])
    order = walk.ancestors(walk.elements(values))
    pulls = [op for op in order if op.type.startswith(walk.INPUT_OPS)]
    # A batching queue has a reader or another queue behind it. Only the last one is the step's.
    behind = set(walk.ancestors(tensor for op in pulls for tensor in op.inputs))
    tensors = [tensor for op in pulls if op not in behind for tensor in op.outputs]
    return Inputs(tensors, pulled=[tensors])
