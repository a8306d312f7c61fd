"""Ops that make, cut, join and rearrange tensors."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tpu_compat.porting.code.expressions import Code, Expr, Lit, code, invoke, key_literal, listed
from tpu_compat.porting.lifting import constants
from tpu_compat.porting.lifting.lifter import OVERRIDDEN, Lifter
from tpu_compat.porting.lifting.table import Statement, call_rule, op_rule
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor


def _function(lift: Lifter, source: Tensor, in_keras: str, in_tf: str = "") -> str:
    """For ops that only move elements, and so leave an int64 what the backend made of it."""
    movable = lift.is_portable(source) or (lift.portable and source.dtype == tf.int64)
    return f"ops.{in_keras}" if movable else f"tf.{in_tf or in_keras}"


@op_rule("Identity", "Snapshot", "PlaceholderWithDefault", "PreventGradient")
def _same(lift: Lifter, op: Op) -> Statement | None:
    if op.type == "PlaceholderWithDefault" and lift.static(op.inputs[0]) is not None:
        lift.holdings.leave(lift.place, f"the placeholder {op.name} always has its default value")
    if op.type == "PreventGradient" or OVERRIDDEN in op.node_def.attr:
        return None
    return Statement(lift.value(op.inputs[0]), tag="alias")


@op_rule("IdentityN")
def _all_the_same(lift: Lifter, op: Op) -> Statement | None:
    if OVERRIDDEN in op.node_def.attr:
        return None
    return Statement(listed(map(lift.value, op.inputs)), list(op.outputs))


@op_rule("Reshape")
def _reshape(lift: Lifter, op: Op) -> Statement:
    source, shape = op.inputs[0], lift.shape(op.inputs[1])
    function = (
        _function(lift, source, "reshape")
        if isinstance(shape, Code) or _is_call(shape)
        else "tf.reshape"
    )
    return Statement(invoke(function, lift.value(source), shape), hint="reshaped")


def _is_call(shape: Expr) -> bool:
    return getattr(shape, "callee", None) == Code("ops.shape")


@op_rule("Transpose")
def _transpose(lift: Lifter, op: Op) -> Statement:
    source, order = op.inputs
    function = (
        "tf.transpose" if lift.static(order) is None else _function(lift, source, "transpose")
    )
    return Statement(
        invoke(function, lift.value(source), lift.plain(order, "perm")), hint="transposed"
    )


@op_rule("ExpandDims")
def _expand(lift: Lifter, op: Op) -> Statement | None:
    source, axis = op.inputs[0], lift.static(op.inputs[1])
    if axis is None:
        return None
    function = _function(lift, source, "expand_dims")
    return Statement(
        invoke(function, lift.value(source), key_literal(axis.item())), hint="expanded"
    )


@op_rule("Squeeze")
def _squeeze(lift: Lifter, op: Op) -> Statement:
    source, axes = op.inputs[0], op.get_attr("squeeze_dims")
    axis = key_literal(axes[0] if len(axes) == 1 else tuple(axes)) if axes else None
    function = _function(lift, source, "squeeze")
    return Statement(invoke(function, lift.value(source), axis=axis), hint="squeezed")


@op_rule("ConcatV2")
def _concatenate(lift: Lifter, op: Op) -> Statement:
    *parts, axis = op.inputs
    is_shape = parts[0].dtype.is_integer and parts[0].shape.rank == 1
    portable = lift.is_portable(*parts) and not is_shape and lift.static(axis) is not None
    items = listed(map(lift.value if portable else lift.natural, parts))
    function = "ops.concatenate" if portable else "tf.concat"
    return Statement(invoke(function, items, axis=lift.plain(axis, "axis")), hint="joined")


@op_rule("Pack")
def _stack(lift: Lifter, op: Op) -> Statement:
    portable = lift.is_portable(*op.inputs) and op.inputs[0].shape.rank != 0
    items = listed(map(lift.value if portable else lift.natural, op.inputs))
    axis = Lit(op.get_attr("axis"), "axis", default=0)
    return Statement(
        invoke("ops.stack" if portable else "tf.stack", items, axis=axis), hint="stacked"
    )


@op_rule("Unpack")
def _unstack(lift: Lifter, op: Op) -> Statement:
    function = _function(lift, op.inputs[0], "unstack")
    given = {"num": key_literal(op.get_attr("num")), "axis": key_literal(op.get_attr("axis"))}
    return Statement(
        invoke(function, lift.value(op.inputs[0]), **given), list(op.outputs), hint="part"
    )


@op_rule("Split")
def _split(lift: Lifter, op: Op) -> Statement:
    axis, source = op.inputs
    function = "tf.split" if lift.static(axis) is None else _function(lift, source, "split")
    count = key_literal(op.get_attr("num_split"))
    parts = invoke(function, lift.value(source), count, axis=lift.plain(axis, "axis"))
    return Statement(parts, list(op.outputs), hint="part")


@op_rule("Tile")
def _tile(lift: Lifter, op: Op) -> Statement:
    source, counts = op.inputs[0], lift.shape(op.inputs[1])
    function = _function(lift, source, "tile") if isinstance(counts, Code) else "tf.tile"
    return Statement(invoke(function, lift.value(source), counts), hint="tiled")


@op_rule("Pad")
def _pad(lift: Lifter, op: Op) -> Statement:
    source, widths = op.inputs
    portable = lift.is_portable(source) and lift.static(widths) is not None
    padded = invoke(
        "ops.pad" if portable else "tf.pad", lift.value(source), lift.plain(widths, "padding")
    )
    return Statement(padded, hint="padded")


@op_rule("Fill")
def _fill(lift: Lifter, op: Op) -> Statement:
    shape, fill, dtype = lift.shape(op.inputs[0]), lift.static(op.inputs[1]), op.outputs[0].dtype
    portable = lift.is_portable(op.outputs[0]) and (isinstance(shape, Code) or _is_call(shape))
    if fill is None or dtype == tf.string or fill not in (0, 1):
        return Statement(
            invoke("ops.full" if portable else "tf.fill", shape, lift.natural(op.inputs[1]))
        )
    named = key_literal(dtype.name) if portable else constants.tf_dtype(dtype.name)
    kind = "ones" if fill else "zeros"
    function = f"{'ops' if portable else 'tf'}.{kind}"
    return Statement(
        invoke(function, shape, dtype=None if dtype == tf.float32 else named), hint=kind
    )


@op_rule("Range")
def _range(lift: Lifter, op: Op) -> Expr:
    start, _, step = map(lift.static, op.inputs)
    given = [lift.natural(each, "size") for each in op.inputs]
    given = given if step != 1 else given[1:2] if start == 0 else given[:2]
    portable = lift.portable and op.outputs[0].dtype == tf.int32
    return invoke("ops.arange" if portable else "tf.range", *given)


@op_rule("Shape")
def _shape(lift: Lifter, op: Op) -> Expr:
    dtype = op.outputs[0].dtype.name
    named = None if dtype == "int32" else constants.tf_dtype(dtype)
    return invoke("tf.shape", lift.value(op.inputs[0]), out_type=named)


@op_rule("OneHot")
def _one_hot(lift: Lifter, op: Op) -> Expr | None:
    indices, depth, on, off = op.inputs
    if not (lift.static(on) == 1 and lift.static(off) == 0 and op.get_attr("axis") == -1):
        return None
    dtype = op.outputs[0].dtype
    if lift.portable and dtype == tf.float32 and lift.static(depth) is not None:
        return invoke("ops.one_hot", lift.value(indices), lift.plain(depth, "depth"))
    named = constants.tf_dtype(dtype.name)
    return invoke("tf.one_hot", lift.value(indices), lift.plain(depth, "depth"), dtype=named)


@op_rule("GatherV2")
def _gather(lift: Lifter, op: Op) -> Statement | None:
    source, indices, axis = op.inputs
    if op.get_attr("batch_dims") or lift.static(axis) is None:
        return None
    function = "ops.take" if lift.is_portable(source) else "tf.gather"
    taken = invoke(
        function, lift.value(source), lift.natural(indices), axis=lift.plain(axis, "axis")
    )
    return Statement(taken, hint="gathered")


@call_rule("array_ops.sequence_mask")
def _sequence_mask(lift: Lifter, call: Call) -> Expr | None:
    lengths, longest = call.arguments["lengths"], call.arguments["maxlen"]
    if not (lift.is_portable(call.result) and type(longest) is int and tf.is_tensor(lengths)):
        return None
    limit = lift.argument(longest, "maxlen")
    if lengths.dtype != tf.int32:
        return None
    mask = code("ops.arange({}) < {}[..., None]", limit, lift.argument(lengths))
    dtype = call.result.dtype.name
    return mask if dtype == "bool" else invoke("ops.cast", mask, key_literal(dtype))


@op_rule("Slice")
def _slice(lift: Lifter, op: Op) -> Statement | None:
    begins, sizes = lift.static(op.inputs[1]), lift.shape(op.inputs[2])
    if begins is None or not isinstance(sizes, Code) or len(sizes.args) != len(begins):
        return None
    pieces, args = [], []
    for begin, size in zip(begins.tolist(), sizes.args):
        if not isinstance(size, Lit) and not lift.is_size(size):
            return None  # it might be -1
        is_whole = size == Lit(-1)
        pieces.append(
            f"{begin or ''}:" + ("" if is_whole else f"{begin} + {{}}" if begin else "{}")
        )
        args += [size] * (not is_whole)
    while pieces[1:] and pieces[-1] == ":":
        pieces.pop()
    return Statement(
        code(f"{{}}[{', '.join(pieces)}]", lift.value(op.inputs[0]), *args), hint="part"
    )


@op_rule("StridedSlice")
def _subscript(lift: Lifter, op: Op) -> Statement | None:
    source, *bounds = op.inputs
    columns = [_entries(lift, each) for each in bounds]
    if None in columns:
        return None
    masks = {
        k: op.get_attr(f"{k}_mask") for k in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    }
    pieces, args = [], []
    for at, (begin, end, stride) in enumerate(zip(*columns)):
        has = {name for name, mask in masks.items() if mask >> at & 1}
        if has & {"ellipsis", "new_axis"}:
            pieces.append("..." if "ellipsis" in has else "None")
            continue
        shown = (
            [begin]
            if "shrink_axis" in has
            else [None if "begin" in has else begin, None if "end" in has else end]
        )
        shown += [stride] * (stride != Lit(1) and "shrink_axis" not in has)
        pieces.append(":".join("" if each is None else "{}" for each in shown))
        args += [each for each in shown if each is not None]
    inner = source.op.inputs[0] if source.op.type == "Shape" else None
    if (
        inner is not None
        and pieces == ["{}"]
        and isinstance(args[0], Lit)
        and source.dtype == tf.int32
    ):
        function = _function(lift, inner, "shape")
        size = code(f"{function}({{}})[{{}}]", lift.value(inner), key_literal(args[0].value))
        return Statement(size, hint="size", tag="size")
    return Statement(
        code(f"{{}}[{', '.join(pieces) or '...'}]", lift.value(source), *args), hint="part"
    )


def _entries(lift: Lifter, vector: Tensor) -> list[Expr] | None:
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
