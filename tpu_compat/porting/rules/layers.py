"""Stock Keras layers, found by their ops, so that it does not matter which library built them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Formula, Source
from tpu_compat.porting.lifting.lifter import OVERRIDDEN, Lifter
from tpu_compat.porting.lifting.table import (
    Declined,
    OtherKind,
    Statement,
    call_rule,
    op_rule,
    watch,
)
from tpu_compat.porting.rules import windows
from tpu_compat.porting.rules.ranges import as_ids
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor

watch("conv2d_transpose.call")
_ACTIVATIONS = ("Relu", "Relu6", "Tanh", "Sigmoid", "Elu", "Selu", "Softplus", "Softsign")
_PENALTIES = ("Square", "Abs", "L2Loss")
_CHEAP_TO_COPY = 2**17  # elements of an embedding
_CONVOLUTIONS = {"Conv2D": "Conv2D", "Conv3D": "Conv3D", "DepthwiseConv2dNative": "DepthwiseConv2D"}


def layer(
    lift: Lifter,
    member: ir.Member,
    inputs: Sequence[ir.Expr],
    output: object,
    covers: Sequence[Op] | None = None,
    **keywords: ir.Expr | None,
) -> Statement:
    """A call of a layer, or of the one that holds these weights already."""
    shared = lift.shared
    key = tuple(member.weights) or (ir.invoke(member.callee, *member.args, **member.options),)
    facts = [shared.variables[name] for name in member.weights]
    trained = {each.trainable for each in facts if "moving" not in member.weights[each.name]}
    if not lift.portable:
        raise Declined("the plain version has no stock layers, nor has an input")
    if len(trained) > 1 or any(each.dtype != "float32" for each in facts):
        raise Declined("its weights are not float32, or only some are trained")
    if trained == {False}:
        member.options["trainable"] = ir.Lit(False)
    earlier = shared.members.get(key)
    if earlier is None and any(name in shared.holders for name in member.weights):
        raise Declined("another layer holds one of its weights")
    if earlier is None and lift.mode != "train" and any(each.is_used for each in facts):
        raise Declined("training uses its weights without a layer")
    if earlier is None and covers and any(_is_used_before(lift, e.name, covers) for e in facts):
        raise Declined("its weights are used before it is called")
    if earlier and _computes(earlier) != _computes(member):
        raise Declined("its weights serve a layer with other settings")
    called = ir.invoke(ir.MemberRef(earlier or member), *inputs, **keywords)
    return Statement(
        called, output, covers, "x", on_accept=lambda: shared.hold(key, member) and None
    )


def _is_used_before(lift: Lifter, name: str, covers: Sequence[Op]) -> bool:
    """A Keras layer has no weights until it is called. A penalty on them is only computed later."""
    handle = next((t for op in covers for t in op.inputs if lift.variable_name(t) == name), None)
    first = min(map(lift.time_of, covers))
    for read in lift.outside(handle).consumers() if handle is not None else ():
        users = [read] if read.type != "ReadVariableOp" else read.outputs[0].consumers()
        if any(
            lift.runs(op) and lift.time_of(op) < first and op.type not in _PENALTIES for op in users
        ):
            return True
    return False


def _computes(member: ir.Member) -> tuple[object, ...]:
    """Only training knows whether statistics are kept."""
    options = {name: value for name, value in member.options.items() if name != "momentum"}
    return member.callee, member.args, options


def direct_read(lift: Lifter, tensor: Tensor) -> tuple[str, list[Op]] | None:
    """The variable that `tensor` reads for this one use, and the ops that read it."""
    inner, tensor = tensor, lift.outside(tensor)  # a loop may have read it beforehand
    name, ops = lift.variable_read(tensor), [tensor.op]
    if name and inner is not tensor:
        return (name, []) if len(lift.users(inner)) == 1 else None
    while name and ops[-1].type == "Identity":
        ops.append(ops[-1].inputs[0].op)
    if name is None or any(len(lift.users(op.outputs[0])) > 1 for op in ops):
        return None
    return name, ops


@dataclasses.dataclass
class _Linear:
    """A kernel's product, with the bias and the activation that follow it."""

    member: ir.Member
    output: Tensor
    covers: list[Op]

    def extend(self, lift: Lifter, width: int) -> None:
        self.member.options["use_bias"] = ir.Lit(False, default=True)
        if (op := self._next(lift)) and op.type in ("BiasAdd", "Add", "AddV2"):
            is_last_axis = op.type != "BiasAdd" or op.get_attr("data_format") == b"NHWC"
            bias = direct_read(lift, op.inputs[1]) if op.inputs[0] is self.output else None
            if bias and is_last_axis and op.inputs[1].shape.as_list() == [width]:
                self.member.weights[bias[0]] = "bias"
                self.member.options["use_bias"] = ir.Lit(True, default=True)
                self._take(op, *bias[1])
        name, place = None, lift.trace.place_of(self.output.op)
        if (
            (op := self._next(lift))
            and op.type in _ACTIVATIONS
            and (lift.trace.place_of(op) is place or not place.file)
        ):
            name = op.type.lower()
            self._take(op)
        self.member.options = {
            "activation": ir.Lit(name, "activation", default=None),
            **self.member.options,
        }

    def _next(self, lift: Lifter) -> Op | None:
        users = lift.users(self.output)
        is_hidden = len(users) == 1 and not lift.is_result(self.output)
        return users[0] if is_hidden and OVERRIDDEN not in users[0].node_def.attr else None

    def _take(self, op: Op, *more: Op) -> None:
        self.output = op.outputs[0]
        self.covers += [op, *more]


def _linear(
    lift: Lifter, member: ir.Member, source: Tensor, output: Tensor, covers: list[Op]
) -> Statement:
    found = _Linear(member, output, covers)
    found.extend(lift, output.shape.as_list()[-1] if output.shape.rank else -1)
    return layer(lift, member, [lift.value(source)], found.output, found.covers)


def _size(lift: Lifter, name: str, axis: int, hint: str) -> ir.Lit:
    facts = lift.shared.variables[name]
    size = facts.sizes[axis]
    source = getattr(size, "source", None) or facts.place.source_of(facts.shape[axis], hint)
    return ir.Lit(facts.shape[axis], hint, source)


def _dense(lift: Lifter, kernel: str) -> ir.Member:
    units = _size(lift, kernel, 1, "units")
    return ir.Member(ir.Kind.LAYER, "keras.layers.Dense", [units], {}, {kernel: "kernel"}, "dense")


def _has_channels(source: Tensor) -> bool:
    return bool(source.shape.rank and source.shape.as_list()[-1])


@op_rule("MatMul", first=True)
def _dense_on_rows(lift: Lifter, op: Op) -> Statement:
    kernel, source = direct_read(lift, op.inputs[1]), op.inputs[0]
    if not kernel or op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        raise OtherKind("its second factor is no kernel of its own")
    if not _has_channels(source) or lift.variable_read(source) or lift.is_backward(op):
        raise OtherKind("it is not applied to features of a known width")
    return _linear(lift, _dense(lift, kernel[0]), source, op.outputs[0], [op, *kernel[1]])


@call_rule("math_ops.tensordot", first=True)
def _dense_on_last_axis(lift: Lifter, call: Call) -> Statement:
    source, kernel, axes = (call.arguments[name] for name in ("a", "b", "axes"))
    if not (isinstance(kernel, tf.Variable) and kernel.shape.rank == 2 and _has_channels(source)):
        raise OtherKind("its second factor is no kernel")
    if [*lift.tensors_in(axes)]:
        raise OtherKind("its axes are computed")
    if tf.nest.flatten(axes) not in ([1], [source.shape.rank - 1, 0], [-1, 0]):
        raise OtherKind("it does not go over the last axis")
    return _linear(lift, _dense(lift, kernel.op.name), source, call.result, lift.ops_of(call))


@op_rule(*_CONVOLUTIONS, first=True)
def _convolution(lift: Lifter, op: Op) -> Statement:
    kernel, source = direct_read(lift, op.inputs[1]), op.inputs[0]
    strides, rate = windows.window(op, "strides", 1), windows.window(op, "dilations", 1)
    pads = windows.padding(op)
    if not (kernel and strides and rate and pads and _has_channels(source)):
        raise Declined("Keras's layer needs its own kernel, channels last, and no explicit padding")
    name, kind = kernel[0], _CONVOLUTIONS[op.type]
    *sizes, channels, filters = lift.shared.variables[name].shape
    if channels != source.shape.as_list()[-1]:
        raise Declined("its channels are in groups")
    size = constants.number(
        sizes[0] if len({*sizes}) == 1 else tuple(sizes), lift.place, "kernel_size"
    )
    options = {
        "strides": windows.sourced(lift, strides, "strides"),
        "padding": pads,
        "dilation_rate": rate,
        **windows.CHANNELS_LAST,
    }
    member = ir.Member(
        ir.Kind.LAYER, f"keras.layers.{kind}", [size], {**options}, {name: "kernel"}, "conv"
    )
    if kind == "DepthwiseConv2D":
        member.options["depth_multiplier"] = ir.Lit(filters, "depth_multiplier", default=1)
    else:
        member.args.insert(0, _size(lift, name, -1, "filters"))
    return _linear(lift, member, source, op.outputs[0], [op, *kernel[1]])


@call_rule("nn_ops.convolution_v2", "nn_ops.convolution_internal")
def _dilated_convolution(lift: Lifter, call: Call) -> Statement:
    """TensorFlow builds it as a plain one between two rearrangements."""
    given, ops = call.arguments, lift.ops_of(call)
    source, kernel = given["input"], given["filters"]
    spread = [lift.static(op.inputs[1]) for op in ops if op.type == "SpaceToBatchND"]
    inner = [op for op in ops if op.type == "Conv2D" and op.get_attr("data_format") == b"NHWC"]
    if not (spread and inner and isinstance(kernel, tf.Variable) and source.shape.rank == 4):
        raise OtherKind("it is no dilated 2-D convolution with a kernel of its own")
    *sizes, channels, _ = kernel.shape.as_list()
    if (
        spread[0] is None
        or channels != source.shape.as_list()[-1]
        or not isinstance(given["padding"], str)
    ):
        raise Declined(
            "its rate is computed, its channels are in groups, or its padding is explicit"
        )
    options: dict[str, ir.Expr] = {
        "padding": ir.Lit(given["padding"].lower(), "padding", default="valid"),
        "dilation_rate": ir.Lit(tuple(spread[0].tolist()), "dilation_rate"),
        **windows.CHANNELS_LAST,
    }
    name = kernel.op.name
    sized = [_size(lift, name, -1, "filters"), ir.Lit(tuple(sizes), "kernel_size")]
    member = ir.Member(
        ir.Kind.LAYER, "keras.layers.Conv2D", [*sized], options, {name: "kernel"}, "conv"
    )
    return _linear(lift, member, source, call.result, ops)


@call_rule("backend.conv2d_transpose")
def _transposed_convolution(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    source, kernel, strides = given["x"], given["kernel"], tuple(given["strides"])
    old = call.parent and call.parent.arguments.get("self")
    is_plain = tuple(given["dilation_rate"]) == (1, 1) and given["data_format"] == "channels_last"
    if not (is_plain and old and old.output_padding is None and isinstance(kernel, tf.Variable)):
        raise Declined(
            "it is dilated, has channels first or an output_padding, or no kernel of its own"
        )
    name, pads = kernel.op.name, ir.Lit(given["padding"], "padding", default="valid")
    sized = [
        _size(lift, name, 2, "filters"),
        ir.Lit(tuple(kernel.shape.as_list()[:2]), "kernel_size"),
    ]
    options: dict[str, ir.Expr] = {
        "strides": ir.Lit(strides, "strides", default=(1, 1)),
        "padding": pads,
        **windows.CHANNELS_LAST,
    }
    member = ir.Member(
        ir.Kind.LAYER, "keras.layers.Conv2DTranspose", [*sized], options, {name: "kernel"}, "deconv"
    )
    made = _linear(lift, member, source, call.result, lift.ops_of(call))
    made.checks_inputs = False  # it is also handed the shape of its result
    return made


@call_rule("nn_ops.conv1d")
def _convolution_1d(lift: Lifter, call: Call) -> Statement:
    kernel = call.arguments["filters"]
    source = call.arguments["value"] if call.arguments["input"] is None else call.arguments["input"]
    covers = lift.ops_of(call)
    if isinstance(kernel, tf.Variable):
        name = kernel.op.name
    elif tf.is_symbolic_tensor(kernel) and (read := direct_read(lift, kernel)):
        name = read[0]
    else:
        raise Declined("its filters are no kernel of its own")
    inner = [op for op in covers if op.type == "Conv2D"]
    if len(inner) != 1 or source.shape.rank != 3 or not _has_channels(source):
        raise Declined("its input's rank or width is not that of a sequence")
    [op] = inner
    size, channels, _ = lift.shared.variables[name].shape
    pads = windows.padding(op)
    if op.get_attr("data_format") != b"NHWC" or not pads or channels != source.shape.as_list()[-1]:
        raise Declined("it has channels first or in groups, or explicit padding")
    options = {
        "strides": constants.number(op.get_attr("strides")[2], lift.place, "strides", default=1),
        "padding": pads,
        "dilation_rate": ir.Lit(op.get_attr("dilations")[2], "dilation_rate", default=1),
        **windows.CHANNELS_LAST,
    }
    sizes = [_size(lift, name, -1, "filters"), constants.number(size, lift.place, "kernel_size")]
    member = ir.Member(
        ir.Kind.LAYER, "keras.layers.Conv1D", [*sizes], {**options}, {name: "kernel"}, "conv"
    )
    return _linear(lift, member, source, call.result, covers)


@op_rule("ResourceGather", first=True)
def _embedding(lift: Lifter, op: Op) -> Statement:
    name = lift.variable_name(op.inputs[0])
    facts = lift.shared.variables[name] if name else None
    if not facts or len(facts.shape) != 2 or op.get_attr("batch_dims") or not facts.trainable:
        raise OtherKind("it gathers from no trainable matrix")
    if lift.outer or lift.is_backward(op) or lift.static(op.inputs[1]) is not None:
        raise OtherKind("it gathers in a cond, a loop or the update, or fixed rows")
    sizes = [_size(lift, facts.name, 0, "input_dim"), _size(lift, facts.name, 1, "output_dim")]
    users = lift.outside(op.inputs[0]).consumers()
    by_rows = any(
        each.type.startswith(("ResourceSparseApply", "ResourceScatter")) for each in users
    )
    is_large = math.prod(facts.shape) > _CHEAP_TO_COPY
    callee = "SparseEmbedding" if by_rows and is_large else "keras.layers.Embedding"
    if (earlier := lift.shared.holders.get(facts.name)) and earlier.kind is ir.Kind.EMBEDDING:
        callee = earlier.callee  # only training has an optimizer
    member = ir.Member(
        ir.Kind.EMBEDDING, callee, [*sizes], {}, {facts.name: "embeddings"}, "embedding"
    )
    ids = lift.value(op.inputs[1]) if callee == "SparseEmbedding" else as_ids(lift, op.inputs[1])
    return layer(lift, member, [ids], op.outputs[0], [op])


@call_rule("nn_ops.dropout_v2")
def _dropout(lift: Lifter, call: Call) -> Statement:
    names = ("x", "rate", "noise_shape", "seed")
    source, rate, noise, seed = (call.arguments[name] for name in names)
    fixed = lift.static(rate) if tf.is_tensor(rate) else rate
    if fixed is None or noise is not None or not lift.is_portable(call.result):
        raise Declined("its rate is computed, it has a noise_shape, or it is not float32")
    share = constants.python_value(tf.float32.as_numpy_dtype(fixed))
    if np.float32(1 - round(share, 6)) == np.float32(1) - np.float32(share):
        share = round(share, 6)  # it was computed from a keep_prob
    origin = lift.place.source_of(share, "rate")
    if origin is None and (kept := lift.place.source_of(1 - share, "keep_prob")):
        origin = Formula(share, "-", (Source(1.0), kept))
    key = (
        ir.Kind.DROPOUT,
        next(op.name for op in lift.ops_of(call) if op.type == "RandomUniform"),
        share,
    )
    # Two dropouts with one seed drop the same units, in Keras as in TF1.
    seeded: dict[str, ir.Expr] = {} if seed is None else {"seed": ir.Lit(int(seed), "seed")}
    given: list[ir.Expr] = [ir.Lit(share, "dropout_rate", origin)]
    member = ir.Member(ir.Kind.DROPOUT, "keras.layers.Dropout", given, seeded, hint="dropout")
    member = lift.shared.members.setdefault(key, member)
    dropped = ir.invoke(ir.MemberRef(member), lift.argument(source), training=ir.Lit(True))
    return Statement(dropped, hint="x", is_pinned=True)
