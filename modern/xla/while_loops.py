"""Which while loops XLA may take over: those of small recurrent layers, where calls cost the most."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.graph import walk
from tpu_compat.modern.xla import cpu_policy
from tpu_compat.types import NodeDef, Op

LOOPS = {"While", "StatelessWhile"}
# The ops on a loop's lists, with the inputs that must be constant.
_LIST_OPS = {
    "EmptyTensorList": (0, 1),
    "TensorListReserve": (0, 1),
    "TensorListFromTensor": (1,),
    "TensorListStack": (1,),
    "Identity": (),
    "ZerosLike": (),
}
_INSIDE = {
    *cpu_policy.OPS,
    *cpu_policy.SHAPES,
    *cpu_policy.ON_CONSTANTS_ONLY,
    *_LIST_OPS,
    *(f"TensorList{op}" for op in "ElementShape GetItem Length PopBack PushBack SetItem".split()),
}
# Inside a loop these are slow, or would need a rewrite or a check that only top-level ops get.
_INSIDE -= {
    *"GatherV2 Floor Ceil Einsum".split(),
    *(op for op in cpu_policy.OPS if op.startswith(("Assign", "ResourceApply"))),
    cpu_policy.CHECKED,
}
_TYPES = {each.as_datatype_enum for each in (*cpu_policy.TYPES, tf.variant, tf.resource)}
_FLOAT = tf.float32.as_datatype_enum
# In elements. XLA's gradient goes over the whole input sequence at each iteration.
_LONGEST_LIST = 1 << 18
# XLA fills a list for the loop's bound, which may be a safety limit that no run comes near.
_MOST_RESERVED = 1 << 22


def is_eligible(op: Op, constants: Collection[Op]) -> bool:
    if op.type not in LOOPS and not is_on_lists(op):
        return False
    tensors = (*op.inputs, *op.outputs)
    values = [tensor for tensor in tensors if tensor.dtype not in (tf.variant, tf.resource)]
    if any(tensor.dtype not in cpu_policy.TYPES for tensor in values):
        return False
    if op.type in LOOPS:
        functions = walk.functions_below(op.graph, op.node_def).values()
        return op_count(op) > 0 and all(_is_plain(f.definition.node_def) for f in functions)
    return (
        all(op.inputs[at].op in constants for at in _LIST_OPS[op.type])
        and all((tensor.shape.num_elements() or 0) <= _LONGEST_LIST for tensor in values)
        and _reserved(op) <= _MOST_RESERVED
    )


def is_on_lists(op: Op) -> bool:
    return op.type in _LIST_OPS and any(t.dtype == tf.variant for t in (*op.inputs, *op.outputs))


def op_count(loop: Op) -> int:
    """How many ops all iterations run, at most. 0 if the loop has no known bound."""
    bound = loop.inputs[1]
    while bound.op.type in LOOPS:  # a gradient's loop takes the bound of the forward one
        bound = bound.op.inputs[bound.value_index]
    iterations = internals.tensor_util.try_evaluate_constant(bound)
    computing = sum(node.op not in cpu_policy.PLUMBING for node in walk.inner_nodes(loop))
    return 0 if iterations is None or iterations.size != 1 else max(0, int(iterations) * computing)


def _reserved(op: Op) -> float:
    """The elements that a new list has room for, as far as its shape is known."""
    if op.type not in ("EmptyTensorList", "TensorListReserve"):
        return 0
    sizes = map(internals.tensor_util.try_evaluate_constant, op.inputs)
    return math.prod(math.inf if each is None else abs(each.prod(dtype=float)) for each in sizes)


def _is_plain(body: Iterable[NodeDef]) -> bool:
    """Whether XLA means the same by a function's NodeDefs. It would clamp a slice that moves."""
    nodes = {node.name: node for node in body}

    @functools.cache
    def is_constant(tensor: str) -> bool:
        node = nodes.get(tensor.split(":")[0]) if ":" in tensor else None  # else an argument
        return node is not None and (
            node.op in cpu_policy.SHAPES or all(map(is_constant, _data_inputs(node)))
        )

    return all(
        _may_be_inside(node)
        and all(
            is_constant(_data_inputs(node)[at])
            for at in cpu_policy.CONSTANT_INPUTS.get(node.op, ())
        )
        for node in nodes.values()
    )


def _data_inputs(node: NodeDef) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def _may_be_inside(node: NodeDef) -> bool:
    attributes = dict(node.attr)
    types = {value.type for value in attributes.values() if value.WhichOneof("value") == "type"}
    if node.op not in _INSIDE or not types <= _TYPES:
        return False
    if node.op in ("FloorDiv", "FloorMod"):
        return _FLOAT not in types
    if node.op in (*cpu_policy.FLOATS_ONLY, "Mean"):
        return _FLOAT in types
    if node.op == "Cast":
        return attributes["SrcT"].type != _FLOAT or attributes["DstT"].type == _FLOAT
    growing = attributes.get("resize_if_index_out_of_bounds")
    return not (growing and growing.b)
