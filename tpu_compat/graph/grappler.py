"""Keeps Grappler, TensorFlow's optimiser of graphs, from rewrites that it did not make in 1.15.

It leaves an op alone if that carries an attribute, which also goes into functions and exports.

This module also runs on Python 3.7 with TF 1.15, for the parity recorder.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tpu_compat import internals
from tpu_compat.types import Graph, Op, Tensor

_SUMS = ("Add", "AddV2", "Sub")
# Given the right shapes and constants, each of these passes on its one varying input. Grappler then
# removes it, and sees the sum behind.
_MAY_VANISH = {
    *"Identity Snapshot StopGradient PreventGradient PlaceholderWithDefault EnsureShape".split(),
    *"Reshape Squeeze ExpandDims Transpose ReverseV2 BroadcastTo Tile Pad PadV2".split(),
    *"Slice StridedSlice Split SplitV ConcatV2 Unpack Sum Mean Prod Max Min".split(),
    *"Cast Neg Reciprocal Mul Div RealDiv Pow AddN BiasAdd".split(),
}
# A function is inlined, as is a cond on a constant. A sum may then meet its epsilon.
_CALLS = ("PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf")
_FROM_SHAPES = ("OnesLike", "ZerosLike", "Fill", "Shape", "Size")
_DEEPEST = 6
_LARGEST_CONSTANT, _LARGEST_INITIAL = 1 << 31, 1 << 24  # bytes


def attach() -> None:
    internals.graphs.watch_new_ops(_SUMS, _keep_grouping)
    internals.graphs.watch_new_ops(_CALLS, lambda call: keep_sums_behind(call.inputs))
    internals.graphs.watch_new_ops(("Tanh", "Sigmoid"), _keep_from_batch_norm)
    internals.graphs.replace_new_ops(("Fill", "ZerosLike"), _as_opaque_fill)


def _as_opaque_fill(graph: Graph, inputs: Sequence[Tensor]) -> Op | None:
    """Zeros would become a constant without values, which TensorFlow cannot read beyond 2 GB.

    An initial value that became a constant would also stay in memory, beside its variable.
    """
    like, *value = inputs
    if not all(map(tf.is_symbolic_tensor, inputs)) or (value and value[0].op.type == "Snapshot"):
        return None
    shape = internals.tensor_util.constant_value_as_shape(like) if value else like.shape
    dtype = inputs[-1].dtype.base_dtype
    limit = _LARGEST_INITIAL if "Initializer" in graph.get_name_scope() else _LARGEST_CONSTANT
    if not dtype.is_numeric or (shape.num_elements() or 0) * dtype.size < limit:
        return None
    with graph.as_default():
        hidden = tf.raw_ops.Snapshot(input=value[0] if value else tf.zeros([], dtype))
        internals.graphs.hide_from_grappler(hidden.op)
        return tf.fill(like if value else tf.shape(like, tf.int64), hidden).op


def _keep_from_batch_norm(activation: Op) -> None:
    """After a convolution, the three would be fused into an op that has no kernel."""
    source = activation.inputs[0].op
    while source.type == "Identity":
        source = source.inputs[0].op
    if source.type.startswith("FusedBatchNorm"):
        internals.graphs.hide_from_grappler(source)


def _keep_grouping(op: Op) -> None:
    """`1 - p + 1e-8` would become `(1 + 1e-8) - p`, and lose its epsilon. So would `a - b + 1e-8`."""
    if not op.outputs[0].dtype.is_floating:
        return
    left, right = op.inputs
    for term, other in ((left, right), (right, left)):
        # A loop's or a function's scalar argument can turn out to be a constant.
        if other.shape.rank == 0 or _is_constant(other):
            keep_sums_behind([term])


def keep_sums_behind(tensors: Iterable[Tensor]) -> None:
    """Let no sum that gives one of `tensors` be regrouped with a later one."""
    todo, seen = list(tensors), set()
    while todo:
        tensor = todo.pop()
        if tensor.ref() in seen or not tensor.dtype.is_floating:
            continue
        seen.add(tensor.ref())
        if tensor.op.type not in _SUMS:
            todo += _passed_on_as(tensor)
        elif not _is_constant(tensor):
            internals.graphs.hide_from_grappler(tensor.op)


def _passed_on_as(tensor: Tensor) -> list[Tensor]:
    """The tensors that Grappler might put in this one's place."""
    op = tensor.op
    if op.type == "IdentityN":
        return [op.inputs[tensor.value_index]]
    if op.type == "Pack":  # a slice of it is one of them
        return list(op.inputs)
    if op.type in ("Select", "SelectV2"):
        return list(op.inputs)[1:] if _is_constant(op.inputs[0]) else []
    if op.type not in _MAY_VANISH:
        return []
    floats = [each for each in op.inputs if each.dtype.is_floating]
    varying = floats if len(floats) == 1 else [each for each in floats if not _is_constant(each)]
    return varying if len(varying) == 1 else []


def _is_constant(tensor: Tensor, depth: int = _DEEPEST) -> bool:
    op = tensor.op
    if op.type == "Const" or op.type in _FROM_SHAPES:
        return True
    return bool(depth and op.inputs) and all(_is_constant(each, depth - 1) for each in op.inputs)
