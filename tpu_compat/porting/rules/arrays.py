"""Ops that make, cut, join and rearrange tensors."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import OVERRIDDEN, Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.lifting.values import is_size, size_along
from tpu_compat.porting.rules.ranges import as_ids
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor


def _function(lift: Lifter, source: Tensor, in_keras: str, in_tf: str = "") -> str:
    """For ops that only move elements, and so leave an int64 what the backend made of it."""
    movable = lift.is_portable(source) or (lift.portable and source.dtype == tf.int64)
    return f"ops.{in_keras}" if movable else f"tf.{in_tf or in_keras}"


@op_rule("Identity", "Snapshot", "PlaceholderWithDefault", "PreventGradient")
def _same(lift: Lifter, op: Op) -> Statement:
    if op.type == "PreventGradient" or OVERRIDDEN in op.node_def.attr:
        raise Declined("it changes the gradient")
    return Statement(lift.value(op.inputs[0]), is_alias=True)


@op_rule("IdentityN")
def _all_the_same(lift: Lifter, op: Op) -> Statement:
    if OVERRIDDEN in op.node_def.attr:
        raise Declined("it changes the gradient")
    return Statement(ir.listed(map(lift.value, op.inputs)), list(op.outputs))


@op_rule("Reshape")
def _reshape(lift: Lifter, op: Op) -> Statement:
    source, shape = op.inputs[0], lift.shape(op.inputs[1])
    function = _function(lift, source, "reshape") if _is_sizes(shape) else "tf.reshape"
    return Statement(ir.invoke(function, lift.value(source), shape), hint="reshaped")


def _is_sizes(shape: ir.Expr) -> bool:
    """Whether it is a list or a tuple, which keras.ops needs, and no tensor."""
    return isinstance(shape, ir.List) or ir.calls(shape, ir.Name("ops.shape"))


@op_rule("Transpose")
def _transpose(lift: Lifter, op: Op) -> Statement:
    source, order = op.inputs
    function = (
        "tf.transpose" if lift.static(order) is None else _function(lift, source, "transpose")
    )
    return Statement(
        ir.invoke(function, lift.value(source), lift.plain(order, "perm")), hint="transposed"
    )


@op_rule("ExpandDims")
def _expand(lift: Lifter, op: Op) -> Statement:
    source, axis = op.inputs[0], lift.static(op.inputs[1])
    if axis is None:
        raise Declined("its axis is computed")
    function = _function(lift, source, "expand_dims")
    return Statement(
        ir.invoke(function, lift.value(source), ir.Const(axis.item())), hint="expanded"
    )


@op_rule("Squeeze")
def _squeeze(lift: Lifter, op: Op) -> Statement:
    source, axes = op.inputs[0], op.get_attr("squeeze_dims")
    axis = ir.Const(axes[0] if len(axes) == 1 else tuple(axes)) if axes else None
    function = _function(lift, source, "squeeze")
    return Statement(ir.invoke(function, lift.value(source), axis=axis), hint="squeezed")


@op_rule("ConcatV2")
def _concatenate(lift: Lifter, op: Op) -> Statement:
    *parts, axis = op.inputs
    is_shape = parts[0].dtype.is_integer and parts[0].shape.rank == 1
    portable = lift.is_portable(*parts) and not is_shape and lift.static(axis) is not None
    items = ir.listed(map(lift.value if portable else lift.natural, parts))
    function = "ops.concatenate" if portable else "tf.concat"
    return Statement(ir.invoke(function, items, axis=lift.plain(axis, "axis")), hint="joined")


@op_rule("Pack")
def _stack(lift: Lifter, op: Op) -> Statement:
    portable = lift.is_portable(*op.inputs) and op.inputs[0].shape.rank != 0
    items = ir.listed(map(lift.value if portable else lift.natural, op.inputs))
    axis = ir.Lit(op.get_attr("axis"), "axis", default=0)
    return Statement(
        ir.invoke("ops.stack" if portable else "tf.stack", items, axis=axis), hint="stacked"
    )


@op_rule("Unpack")
def _unstack(lift: Lifter, op: Op) -> Statement:
    function = _function(lift, op.inputs[0], "unstack")
    given = {"num": ir.Const(op.get_attr("num")), "axis": ir.Const(op.get_attr("axis"))}
    return Statement(
        ir.invoke(function, lift.value(op.inputs[0]), **given), list(op.outputs), hint="part"
    )


@op_rule("Split")
def _split(lift: Lifter, op: Op) -> Statement:
    axis, source = op.inputs
    function = "tf.split" if lift.static(axis) is None else _function(lift, source, "split")
    count = ir.Const(op.get_attr("num_split"))
    parts = ir.invoke(function, lift.value(source), count, axis=lift.plain(axis, "axis"))
    return Statement(parts, list(op.outputs), hint="part")


@op_rule("Tile")
def _tile(lift: Lifter, op: Op) -> Statement:
    source, counts = op.inputs[0], lift.shape(op.inputs[1])
    function = _function(lift, source, "tile") if isinstance(counts, ir.List) else "tf.tile"
    return Statement(ir.invoke(function, lift.value(source), counts), hint="tiled")


@op_rule("Pad")
def _pad(lift: Lifter, op: Op) -> Statement:
    source, widths = op.inputs
    portable = lift.is_portable(source) and lift.static(widths) is not None
    padded = ir.invoke(
        "ops.pad" if portable else "tf.pad", lift.value(source), lift.plain(widths, "padding")
    )
    return Statement(padded, hint="padded")


@op_rule("Fill")
def _fill(lift: Lifter, op: Op) -> Statement:
    shape, fill, dtype = lift.shape(op.inputs[0]), lift.static(op.inputs[1]), op.outputs[0].dtype
    portable = lift.is_portable(op.outputs[0]) and (_is_sizes(shape))
    if fill is None or dtype == tf.string or fill not in (0, 1):
        filled = ir.invoke("ops.full" if portable else "tf.fill", shape, lift.natural(op.inputs[1]))
        is_typed = portable and dtype != tf.float32
        return Statement(filled.updated(dtype=ir.Const(dtype.name) if is_typed else None))
    named = ir.Const(dtype.name) if portable else constants.tf_dtype(dtype.name)
    kind = "ones" if fill else "zeros"
    function = f"{'ops' if portable else 'tf'}.{kind}"
    return Statement(
        ir.invoke(function, shape, dtype=None if dtype == tf.float32 else named), hint=kind
    )


@op_rule("Range")
def _range(lift: Lifter, op: Op) -> ir.Expr:
    start, _, step = map(lift.static, op.inputs)
    given = [lift.natural(each, "size") for each in op.inputs]
    given = given if step != 1 else given[1:2] if start == 0 else given[:2]
    portable = lift.portable and op.outputs[0].dtype == tf.int32
    return ir.invoke("ops.arange" if portable else "tf.range", *given)


@op_rule("Shape")
def _shape(lift: Lifter, op: Op) -> ir.Expr:
    dtype = op.outputs[0].dtype.name
    named = None if dtype == "int32" else constants.tf_dtype(dtype)
    return ir.invoke("tf.shape", lift.value(op.inputs[0]), out_type=named)


@op_rule("OneHot")
def _one_hot(lift: Lifter, op: Op) -> ir.Expr:
    indices, depth, on, off = op.inputs
    dtype, axis = op.outputs[0].dtype, op.get_attr("axis")
    if dtype == tf.bool or not (lift.static(on) == 1 and lift.static(off) == 0 and axis == -1):
        given = lift.value(indices), lift.plain(depth, "depth"), lift.natural(on), lift.natural(off)
        return ir.invoke("tf.one_hot", *given, axis=ir.Lit(axis, "axis", default=-1))
    if lift.portable and dtype == tf.float32 and lift.static(depth) is not None:
        return ir.invoke("ops.one_hot", lift.value(indices), lift.plain(depth, "depth"))
    named = constants.tf_dtype(dtype.name)
    return ir.invoke("tf.one_hot", lift.value(indices), lift.plain(depth, "depth"), dtype=named)


@op_rule("GatherV2")
def _gather(lift: Lifter, op: Op) -> Statement:
    source, indices, axis = op.inputs
    depth = ir.Lit(op.get_attr("batch_dims"), "axis", default=0)
    is_plain = not depth.value and lift.static(axis) is not None
    function = "ops.take" if is_plain and lift.is_portable(source) else "tf.gather"
    ids = as_ids(lift, indices) if function == "ops.take" else lift.natural(indices)
    taken = ir.invoke(function, lift.value(source), ids, axis=lift.plain(axis, "axis"))
    taken = taken.updated(batch_dims=depth if depth.value else None)
    return Statement(taken, hint="gathered")


@call_rule("array_ops.sequence_mask")
def _sequence_mask(lift: Lifter, call: Call) -> ir.Expr:
    lengths, longest = call.arguments["lengths"], call.arguments["maxlen"]
    if not (lift.is_portable(call.result) and type(longest) is int and tf.is_tensor(lengths)):
        raise OtherKind("its length is no plain number, or keras.ops takes no such type")
    limit = lift.argument(longest, "maxlen")
    if lengths.dtype != tf.int32:
        raise OtherKind("its lengths are not int32")
    ends = ir.Index((lift.argument(lengths), ir.Const(...), ir.Const(None)))
    mask = ir.operation("<", ir.invoke("ops.arange", limit), ends)
    dtype = call.result.dtype.name
    return mask if dtype == "bool" else ir.invoke("ops.cast", mask, ir.Const(dtype))


@op_rule("Slice", first=True)
def _slice(lift: Lifter, op: Op) -> Statement:
    begins, sizes = lift.static(op.inputs[1]), lift.shape(op.inputs[2])
    if begins is None or not isinstance(sizes, ir.List) or len(sizes.args) != len(begins):
        raise OtherKind("its start or its list of sizes is computed")
    pieces = []
    for begin, size in zip(begins.tolist(), sizes.args):
        if not isinstance(size, ir.Lit) and not is_size(size):
            raise OtherKind("a computed size might be -1")
        start = ir.Const(begin) if begin else None
        stop = None if size == ir.Lit(-1) else ir.operation("+", start, size) if start else size
        pieces.append(ir.between(start, stop))
    while pieces[1:] and pieces[-1] == ir.between():
        pieces.pop()
    return Statement(ir.Index((lift.value(op.inputs[0]), *pieces)), hint="part")


@op_rule("StridedSlice")
def _subscript(lift: Lifter, op: Op) -> Statement:
    source, *bounds = op.inputs
    columns = [_entries(lift, each) for each in bounds]
    if None in columns:
        raise Declined("its bounds are computed as whole vectors")
    masks = {
        k: op.get_attr(f"{k}_mask") for k in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    pieces: list[ir.Expr] = []
    for at, (begin, end, stride) in enumerate(zip(*columns)):
        has = {name for name, mask in masks.items() if mask >> at & 1}
        if has & {"ellipsis", "new_axis"}:
            pieces.append(ir.Const(... if "ellipsis" in has else None))
        elif "shrink_axis" in has:
            pieces.append(begin)
        else:
            start, stop = None if "begin" in has else begin, None if "end" in has else end
            pieces.append(ir.between(start, stop, None if stride == ir.Lit(1) else stride))
    is_shape = source.op.type == "Shape" and source.dtype == tf.int32
    if is_shape and len(pieces) == 1 and isinstance(axis := pieces[0], ir.Lit):
        function = _function(lift, inner := source.op.inputs[0], "shape")
        return Statement(size_along(function, lift.value(inner), axis.value), hint="size")
    return Statement(ir.Index((lift.value(source), *(pieces or [ir.Const(...)]))), hint="part")


def _entries(lift: Lifter, vector: Tensor) -> list[ir.Expr] | None:
    constant = lift.static(vector)
    if constant is not None:
        return [
            constants.number(np.asarray(each), lift.origin(vector), "size") for each in constant
        ]
    return (
        [lift.plain(each, "size") for each in vector.op.inputs]
        if vector.op.type == "Pack"
        else None
    )
