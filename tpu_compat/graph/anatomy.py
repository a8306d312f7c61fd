"""Finds the parts of a model_fn: where the model ends, its regularisers, its state updates.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import collections.abc
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import gradients, walk
from tpu_compat.graph.walk import Op, Tensor

_SUMS = ("Add", "AddV2", "AddN", "Identity", "CheckNumerics")


def leaves(structure: Any, path: str = "") -> dict[str, Any]:
    """Flatten a nest into {"features/ids": value}. A sparse or ragged tensor gives several."""
    if isinstance(structure, collections.abc.Mapping):
        children = sorted(structure.items(), key=lambda item: str(item[0]))
    elif isinstance(structure, (list, tuple)):
        children = list(enumerate(structure))
    elif structure is None:
        return {}
    else:
        parts = tf.nest.flatten(structure, expand_composites=True)
        if parts[0] is structure:
            return {path: structure}
        children = [(f"part{index}", part) for index, part in enumerate(parts)]
    found = {}
    for key, child in children:
        found.update(leaves(child, f"{path}/{key}" if path else str(key)))
    return found


def input_leaves(features: Any, labels: Any) -> dict[str, Tensor]:
    found = leaves({"features": features, "labels": labels})
    return {path: leaf for path, leaf in found.items() if isinstance(leaf, tf.Tensor)}


@dataclasses.dataclass
class Lineage:
    """For each tensor above `roots`, the variables and inputs that its value depends on."""

    order: list[Op]
    variables: dict[str, frozenset[str]]
    inputs: dict[str, frozenset[str]]
    trainable: frozenset[str]

    @classmethod
    def trace(cls, roots: Iterable[Any], inputs: Mapping[str, Tensor]) -> Lineage:
        nothing: frozenset[str] = frozenset()
        from_inputs = {tensor.name: frozenset([path]) for path, tensor in inputs.items()}
        from_variables = dict.fromkeys(from_inputs, nothing)
        order = walk.ancestors(roots, from_inputs)
        for op in order:
            variables = _union(from_variables[tensor.name] for tensor in op.inputs)
            sources = _union(from_inputs[tensor.name] for tensor in op.inputs)
            name = walk.variable_name(op)
            if name:
                variables = frozenset([name])
            for output in op.outputs:
                from_variables.setdefault(output.name, variables)
                from_inputs.setdefault(output.name, sources)
        listed = order[0].graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES) if order else []
        return cls(order, from_variables, from_inputs, frozenset(v.op.name for v in listed))

    def signature(self, tensor: Tensor) -> Any:
        """What two graphs' tensors must share to be the same point of the model."""
        constants = [
            each.op.get_attr("value").SerializeToString()
            for each in tensor.op.inputs
            if each.op.type == "Const" and each.dtype.is_floating
        ]
        return (
            tensor.op.type,
            tensor.value_index,
            # Trainable ones only: batch norm reads its moving statistics in one mode alone.
            self.variables[tensor.name] & self.trainable,
            self.inputs[tensor.name],
            tuple(constants),
        )

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor` comes from variables alone."""
        return bool(self.variables[tensor.name]) and not self.inputs[tensor.name]

    def applies_weights(self, op: Op) -> bool:
        return bool(op.outputs and self.inputs[op.outputs[0].name]) and any(
            map(self.is_weight, op.inputs)
        )


def find_boundary(
    outputs: Sequence[Tensor], predict: Lineage, other: Lineage
) -> list[tuple[Tensor, Tensor]]:
    """Where the model ends and the loss begins: pairs of (PREDICT tensor, the other graph's).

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
    found, seen = [], set()
    todo = list(reversed(outputs))
    while todo:
        tensor = todo.pop()
        if tensor.name in seen or not (
            predict.variables[tensor.name] and predict.inputs[tensor.name]
        ):
            continue
        seen.add(tensor.name)
        alike = twins.get(predict.signature(tensor), [])
        same = [twin for twin in alike if twin.name == tensor.name]
        # Automatic names shift when one mode builds extra ops. A variable pins an op down anyway.
        if not same and len(alike) == 1 and predict.applies_weights(tensor.op):
            same = alike
        if same:
            found.append((tensor, same[0]))
        else:
            todo.extend(reversed(list(tensor.op.inputs)))
    return found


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
    found, todo = [], [loss]
    while todo:
        term = todo.pop()
        if (
            lineage.is_weight(term)
            and term is not loss
            and term.op.type not in ("AddN", "Identity")
        ):
            if lineage.trainable & lineage.variables[term.name]:
                found.append(term)
        elif term.op.type in _SUMS:
            todo.extend(reversed(list(term.op.inputs)))
    return found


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
    found = []
    for op in step.order:
        if any(other in after_gradients for other in walk.needs(op)):
            after_gradients.add(op)
        elif op not in after_gradients:
            written = {walk.variable_name(v) for v, writes in walk.accesses(op) if writes}
            sees_data = any(step.inputs[tensor.name] for tensor in op.inputs)
            if written & own or (sees_data and written - {"global_step"}):
                found.append(op)
    return found


def _union(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    """Reuses the largest set where it can: a deep model would otherwise copy one for each op."""
    result: frozenset[str] = frozenset()
    for each in sets:
        if each is not result and not each <= result:
            result = each if result <= each else result | each
    return result
