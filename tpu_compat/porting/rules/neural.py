"""Functions of tf.nn that hold no variables."""

from __future__ import annotations

import tensorflow as tf

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.rules.windows import CHANNELS_LAST, padding, sourced, window
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op

# TF1's functions that TensorFlow 2 has under the same name, with these arguments.
_RENAMED = {
    "nn_ops.sparse_softmax_cross_entropy_with_logits": ("labels", "logits"),
    "nn_impl.sigmoid_cross_entropy_with_logits": ("labels", "logits"),
    "nn_ops.softmax_cross_entropy_with_logits_v2_helper": ("labels", "logits", "axis"),
}


@op_rule("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D")
def _pool(lift: Lifter, op: Op) -> Statement:
    size, strides, pads = window(op, "ksize"), window(op, "strides"), padding(op)
    if not (size and strides and pads and lift.is_portable(op.inputs[0])):
        raise Declined("keras.ops needs float32, channels last, and no explicit padding")
    function = "ops.max_pool" if op.type.startswith("Max") else "ops.average_pool"
    size, strides = sourced(lift, size, "pool_size"), sourced(lift, strides, "strides")
    pooled = ir.invoke(
        function, lift.value(op.inputs[0]), size, strides=strides, padding=pads, **CHANNELS_LAST
    )
    return Statement(pooled, hint="pooled")


@op_rule("Conv2D", "DepthwiseConv2dNative")
def _convolution(lift: Lifter, op: Op) -> Statement:
    strides, rate, pads = window(op, "strides", 1), window(op, "dilations", 1), padding(op)
    if not (strides and rate and pads and lift.is_portable(*op.inputs)):
        raise Declined("keras.ops needs float32, channels last, and no explicit padding")
    function = "ops.conv" if op.type == "Conv2D" else "ops.depthwise_conv"
    given = {"strides": sourced(lift, strides, "strides"), "padding": pads, "dilation_rate": rate}
    return Statement(
        ir.invoke(function, *map(lift.value, op.inputs), **given, **CHANNELS_LAST), hint="convolved"
    )


@op_rule("LeakyRelu")
def _leaky_relu(lift: Lifter, op: Op) -> ir.Expr:
    slope = constants.number(tf.float32.as_numpy_dtype(op.get_attr("alpha")), lift.place, "alpha")
    function = "ops.leaky_relu" if lift.is_portable(op.inputs[0]) else "tf.nn.leaky_relu"
    return ir.invoke(function, lift.value(op.inputs[0]), slope)


@call_rule("nn_impl.swish")
def _swish(lift: Lifter, call: Call) -> ir.Expr:
    is_plain = type(call.arguments["beta"]) is float and call.arguments["beta"] == 1
    if not (is_plain and lift.is_portable(call.result)):
        raise Declined("it has a beta, or is not float32")
    return ir.invoke("ops.silu", lift.argument(call.arguments["features"]))


@call_rule("nn_ops._wrap_2d_function")
def _softmax(lift: Lifter, call: Call) -> Statement:
    name, axis = call.arguments["compute_op"].__name__, call.arguments["dim"]
    if name not in ("softmax", "log_softmax") or type(axis) is not int:
        raise OtherKind("it is no softmax along a fixed axis")
    function = f"ops.{name}" if lift.is_portable(call.result) else f"tf.nn.{name}"
    source = lift.argument(call.arguments["inputs"])
    return Statement(ir.invoke(function, source, axis=ir.Lit(axis, "axis", default=-1)), hint=name)


@call_rule("nn_impl.moments")
def _moments(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    axes = tf.nest.flatten(
        list(given["axes"]) if isinstance(given["axes"], range) else given["axes"]
    )
    if not all(type(axis) is int for axis in axes):
        raise Declined("its axes are computed")
    keeps = ir.Lit(bool(given.get("keep_dims") or given.get("keepdims")), "keepdims", default=False)
    function = "ops.moments" if lift.is_portable(call.result[0]) else "tf.nn.moments"
    return Statement(ir.invoke(function, lift.argument(given["x"]), ir.Const(axes), keepdims=keeps))


@call_rule(*_RENAMED)
def _renamed(lift: Lifter, call: Call) -> Statement:
    name = call.name.partition(".")[2].removesuffix("_v2_helper")
    given = {
        key: call.arguments[key] for key in _RENAMED[call.name] if call.arguments[key] is not None
    }
    written = {key: lift.argument(value, key) for key, value in given.items()}
    return Statement(ir.invoke(f"tf.nn.{name}", **written), hint="losses")


@call_rule("embedding_ops.safe_embedding_lookup_sparse", "embedding_ops.embedding_lookup_sparse")
def _sparse_embedding(lift: Lifter, call: Call) -> Statement:
    given = dict(call.arguments)
    tables = tf.nest.flatten(next(iter(given.values())))
    if len(tables) != 1 or not isinstance(tables[0], tf.Variable):
        raise Declined("its table is not one variable")
    ids, weights = list(given.values())[1:3]
    options = {
        k: lift.argument(given[k], k)
        for k in ("combiner", "default_id", "max_norm")
        if given.get(k) is not None
    }
    if given["combiner"] is None:
        options["combiner"] = ir.Lit("mean")
    function = f"tf.nn.{call.name.partition('.')[2]}"
    looked_up = ir.invoke(function, *map(lift.argument, (tables[0], ids, weights)), **options)
    return Statement(looked_up, hint="embedded")
