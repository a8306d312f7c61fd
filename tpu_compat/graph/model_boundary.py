"""Finds the parts of a model_fn: where the model ends, its regularisers, its state updates.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.lineage import Lineage
from tpu_compat.types import Op, Tensor

_SUMS = ("Add", "AddV2", "AddN", "Identity", "CheckNumerics")


class SharedTensor(NamedTuple):
    """One point of a model, in the graphs of two modes."""

    in_predict: Tensor
    in_loss: Tensor


def find_boundary(
    outputs: Sequence[Tensor], predict: Lineage, other: Lineage
) -> list[SharedTensor]:
    """Where the model ends and the loss begins.

    Walks back from each prediction to the first tensors that the loss is computed from too.
    """
    twins = collections.defaultdict(list)
    for op in other.order:
        for tensor in op.outputs:
            if (
                tensor.dtype.is_floating
                and other.variables[tensor.name]
                and other.inputs[tensor.name]
            ):
                twins[other.signature(tensor)].append(tensor)

    def twins_of(tensor: Tensor) -> list[Tensor]:
        alike = twins.get(predict.signature(tensor), [])
        # Automatic names shift when one mode builds extra ops. A variable pins an op down anyway.
        if len(alike) == 1 and predict.applies_weights(tensor.op):
            return alike
        return [twin for twin in alike if twin.name == tensor.name]

    shared = predict.last_that(lambda tensor: bool(twins_of(tensor)), outputs)
    return [SharedTensor(tensor, twins_of(tensor)[0]) for tensor in shared]


def unscaled(objective: Tensor) -> Tensor:
    """The loss behind what is differentiated, which CrossShardOptimizer divides by the replicas."""
    replicas = internals.tpu_function.get_tpu_context().number_of_shards or 1
    op = objective.op
    if replicas > 1 and op.type == "Mul" and op.inputs[1].op.type == "Const":
        factor = tf.get_static_value(op.inputs[1])
        if factor.size == 1 and abs(float(factor) * replicas - 1) < 1e-6:
            return op.inputs[0]
    return objective


def find_penalties(loss: Tensor, lineage: Lineage) -> list[Tensor]:
    """The terms added to the loss that depend on the weights and not on the data."""
    penalties, todo = [], [loss]
    while todo:
        term = todo.pop()
        if (
            lineage.is_weight(term)
            and term is not loss
            and term.op.type not in ("AddN", "Identity")
        ):
            if lineage.trainable & lineage.variables[term.name]:
                penalties.append(term)
        elif term.op.type in _SUMS:
            todo.extend(reversed(list(term.op.inputs)))
    return penalties


def find_state_updates(
    step: Lineage, calls: Sequence[gradients.GradientCall], read_by_model: Iterable[str]
) -> list[Op]:
    """The writes of a training step that belong to the model, such as batch statistics.

    They do not wait for a gradient, and they either see the data or change what the model reads.
    """
    after_gradients = {
        part.op for call in calls for g in call.gradients for part in gradients.parts(g)[:1]
    }
    own = set(read_by_model) - {"global_step"}
    updates = []
    for op in step.order:
        if any(other in after_gradients for other in walk.needs(op)):
            after_gradients.add(op)
        elif op not in after_gradients:
            written = {walk.variable_name(v) for v, writes in walk.accesses(op) if writes}
            sees_data = any(step.inputs[tensor.name] for tensor in op.inputs)
            if written & own or (sees_data and written - {"global_step"}):
                updates.append(op)
    return updates


def is_visible(op: Op) -> bool:
    """Whether a Session can fetch its outputs: it cannot reach into a TF1 cond or loop."""
    graphs = internals.graphs
    is_inside = graphs.in_tf1_loop(op) or graphs.is_marked_in_tf1_control_flow(op)
    return op.graph.is_fetchable(op) and not is_inside


def likely_outputs(loss: Tensor, lineage: Lineage) -> list[Tensor]:
    """For an EVAL without predictions: what the last layers give, and what meets the labels."""
    penalties = {term.name for term in find_penalties(loss, lineage)}

    def ends_a_layer(tensor: Tensor) -> bool:
        weights = (t for t in tensor.op.inputs if lineage.is_weight(t))
        return not all(_adds_up(weight, penalties) for weight in weights)

    def has_no_labels(tensor: Tensor) -> bool:
        return not lineage.needs_labels(tensor)

    tests = [ends_a_layer] if has_no_labels(loss) else [ends_a_layer, has_no_labels]
    return [tensor for test in tests for tensor in _last_that(test, loss, lineage)]


def _last_that(fits: Callable[[Tensor], bool], loss: Tensor, lineage: Lineage) -> list[Tensor]:
    def stops(tensor: Tensor) -> bool:
        if not tensor.dtype.is_floating:
            return True  # and is no output, nor is anything behind it
        return is_visible(tensor.op) and not calls_a_function(tensor.op) and fits(tensor)

    return [tensor for tensor in lineage.last_that(stops, [loss]) if tensor.dtype.is_floating]


def _adds_up(tensor: Tensor, penalties: set[str]) -> bool:
    if tensor.op.type in ("AddN", "Identity") and tensor.name not in penalties:
        return any(_adds_up(each, penalties) for each in tensor.op.inputs)
    return tensor.name in penalties


def calls_a_function(op: Op) -> bool:
    return any(True for _ in walk.inner_nodes(op))
