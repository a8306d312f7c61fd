"""Which inputs and variables each tensor of a graph depends on.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

import collections.abc
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

import tensorflow.compat.v1 as tf

from tpu_compat.graph import walk
from tpu_compat.types import Element, Nest, Op, Tensor


def named_leaves(structure: Nest, path: str = "") -> dict[str, Tensor]:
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
    by_path = {}
    for key, child in children:
        by_path.update(named_leaves(child, f"{path}/{key}" if path else str(key)))
    return by_path


def input_leaves(features: Nest, labels: Nest) -> dict[str, Tensor]:
    by_path = named_leaves({"features": features, "labels": labels})
    return {path: leaf for path, leaf in by_path.items() if isinstance(leaf, tf.Tensor)}


@dataclasses.dataclass
class Lineage:
    """For each tensor above `roots`, the variables and inputs that its value depends on."""

    order: list[Op]
    variables: dict[str, frozenset[str]]
    inputs: dict[str, frozenset[str]]
    trainable: frozenset[str]

    @classmethod
    def trace(cls, roots: Iterable[Element], inputs: Mapping[str, Tensor]) -> Lineage:
        nothing: frozenset[str] = frozenset()
        from_inputs = {tensor.name: frozenset([path]) for path, tensor in inputs.items()}
        from_variables = dict.fromkeys(from_inputs, nothing)
        order = walk.ancestors(roots, from_inputs)
        given = set(from_inputs)
        # A TF1 while loop is a cycle, so go round until nothing is added.
        cyclic, growing = any(op.type.endswith("NextIteration") for op in order), True
        while growing:
            growing = False
            for op in order:
                variables = _union(from_variables.get(t.name, nothing) for t in op.inputs)
                sources = _union(from_inputs.get(t.name, nothing) for t in op.inputs)
                name = walk.variable_name(op)
                if name:
                    variables = frozenset([name])
                for key in (output.name for output in op.outputs if output.name not in given):
                    known = from_variables.get(key), from_inputs.get(key)
                    growing |= cyclic and known != (variables, sources)
                    from_variables[key], from_inputs[key] = variables, sources
        listed = order[0].graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES) if order else []
        return cls(order, from_variables, from_inputs, frozenset(v.op.name for v in listed))

    def signature(self, tensor: Tensor) -> tuple[object, ...]:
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

    def applied_before(self, among: Set[str]) -> dict[str, frozenset[str]]:
        """For each variable: those of `among` that the input has met before it meets this one."""
        found: dict[str, frozenset[str]] = {}
        for op in filter(self.applies_weights, self.order):
            data = (self.variables[t.name] for t in op.inputs if self.inputs[t.name])
            before = _union(data) & among
            for name in _union(self.variables[t.name] for t in op.inputs if self.is_weight(t)):
                found[name] = found.get(name, before) & before - {name}
        return found

    def last_that(self, fits: Callable[[Tensor], bool], ends: Sequence[Tensor]) -> list[Tensor]:
        """Going back from `ends` through what both inputs and variables make: the first that fit."""
        found, seen, todo = [], set(), list(reversed(ends))
        while todo:
            tensor = todo.pop()
            if tensor.name in seen or not (
                self.inputs[tensor.name] and self.variables[tensor.name]
            ):
                continue
            seen.add(tensor.name)
            if fits(tensor):
                found.append(tensor)
            else:
                todo.extend(reversed(list(tensor.op.inputs)))
        return found

    def needs_labels(self, tensor: Tensor) -> bool:
        return any(path.startswith("labels") for path in self.inputs[tensor.name])

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether `tensor` comes from variables alone."""
        return bool(self.variables[tensor.name]) and not self.inputs[tensor.name]

    def applies_weights(self, op: Op) -> bool:
        return bool(op.outputs and self.inputs[op.outputs[0].name]) and any(
            map(self.is_weight, op.inputs)
        )


def _union(sets: Iterable[frozenset[str]]) -> frozenset[str]:
    """Reuses the largest set where it can: a deep model would otherwise copy one for each op."""
    result: frozenset[str] = frozenset()
    for each in sets:
        if each is not result and not each <= result:
            result = each if result <= each else result | each
    return result
