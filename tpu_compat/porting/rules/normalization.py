"""Batch and layer normalisation."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat.graph import walk
from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule
from tpu_compat.porting.rules.layers import layer
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor, Variable

_PARTS = ("gamma", "beta", "moving_mean", "moving_variance")
# The fused kernel takes no smaller one.
_LEAST_EPSILON = 1.001e-5


def _affine(variables: dict[str, Variable | None]) -> tuple[dict[str, str], dict[str, ir.Expr]]:
    held = {v.op.name: part for part, v in variables.items() if isinstance(v, tf.Variable)}
    flags = {"center": "beta", "scale": "gamma"}
    return held, {
        flag: ir.Lit(part in held.values(), flag, default=True) for flag, part in flags.items()
    }


def _number(lift: Lifter, value: Any, hint: str) -> ir.Lit:
    fixed = lift.static(value) if tf.is_tensor(value) else value
    if fixed is None:
        raise Declined(f"its {hint or 'epsilon'} is computed")
    return constants.number(fixed, lift.place, hint)


@call_rule("batch_normalization.call")
def _batch_norm_layer(lift: Lifter, call: Call) -> Statement:
    old = call.arguments["self"]
    if old.renorm or old.virtual_batch_size or old.adjustment or len(old.axis) != 1:
        raise Declined("it has renorm, virtual batches, an adjustment or several axes")
    if call.arguments.get("mask") is not None:
        raise Declined("it has a mask")
    variables = {part: getattr(old, part) for part in _PARTS}
    return _batch_norm(lift, call, variables, old.axis[0], old.momentum, old.epsilon, call.result)


@call_rule("layers._fused_batch_norm")
def _slim_batch_norm(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    fused = [op for op in lift.ops_of(call) if op.type.startswith("FusedBatchNorm")]
    if len(fused) != 1 or given["zero_debias_moving_mean"]:
        raise Declined("it debiases its mean, or a tensor says whether it trains")
    output, axis = fused[0].outputs[0], 3 if given["data_format"] == "NHWC" else 1
    if given["inputs"].shape.rank == 2:  # which it makes an image of one pixel, and back
        output, axis = [op for op in lift.ops_of(call) if op.type == "Reshape"][-1].outputs[0], 1
    variables = {part: call.final.get(part) for part in _PARTS}
    return _batch_norm(lift, call, variables, axis, given["decay"], given["epsilon"], output)


def _batch_norm(
    lift: Lifter,
    call: Call,
    variables: dict[str, Variable | None],
    axis: int,
    momentum: Any,
    epsilon: float,
    output: Tensor,
) -> Statement:
    source, (held, flags) = call.arguments["inputs"], _affine(variables)
    ops, statistics = lift.ops_of(call), [n for n, part in held.items() if "moving" in part]
    writes = [op for op in ops if walk.written_by([op])]
    own = set(walk.data_ancestors([output, *(t for op in writes for t in op.inputs)]))
    covers = [op for op in ops if op in own or op in writes]
    switch = lift.switch(call.arguments.get("training"))
    if not switch and any(op.type.endswith("If") for op in covers) or source.dtype != tf.float32:
        raise Declined("a tensor says whether it trains, or it is not float32")
    nodes = (node for op in covers for node in walk.nodes_of(op))
    fused = next((node for node in nodes if node.op.startswith("FusedBatchNorm")), None)
    if switch:
        training = switch[1]
    else:
        training = fused.attr["is_training"].b if fused else _uses_the_batch(covers, output)
    written = {each.name for each in walk.written_by(writes)} if training or not switch else set()
    frozen = {lift.shared.variables[name].trainable for name in held if name not in statistics}
    if written not in (set(), set(statistics)) or (training and frozen == {False}):
        raise Declined("it updates only one statistic, or trains frozen weights")
    options: dict[str, ir.Expr] = {
        "axis": ir.Lit(-1 if axis in (-1, source.shape.rank - 1) else axis, "axis", default=-1),
        "momentum": _number(lift, momentum, "momentum")
        if written or not training
        else ir.Lit(1.0, "momentum"),
        "epsilon": _number(lift, max(epsilon, _LEAST_EPSILON) if fused else epsilon, "epsilon"),
        **flags,
    }
    name = "FusedBatchNormalization" if fused else "keras.layers.BatchNormalization"
    earlier = lift.shared.members.get(tuple(held))
    name = earlier.callee if earlier and not training else name  # then both compute the same
    member = ir.Member(ir.Kind.BATCH_NORM, name, [], options, held, "batch_norm")
    if training and earlier and earlier.options["momentum"] != options["momentum"]:
        raise Declined("it is called again with another momentum")
    flag = switch[0] if switch else ir.Lit(training, "training")
    made = layer(lift, member, [lift.value(source)], output, covers, training=flag)
    made.checks_inputs = not switch
    made.writes = statistics if written else ()
    if training and not written:
        lift.shared.leave(
            call.place,
            "the train_op never runs batch norm's UPDATE_OPS, so its moving statistics stand still. "
            "The port keeps that, with momentum=1.0",
        )
    return made


def _uses_the_batch(covers: list[Op], output: Tensor) -> bool:
    above = walk.data_ancestors([output])
    return any(op.type == "Mean" and op in above for op in covers)


@call_rule("layer_normalization.call")
def _layer_norm_layer(lift: Lifter, call: Call) -> Statement:
    old, source = call.arguments["self"], call.arguments["inputs"]
    if list(old.axis) not in ([-1], [source.shape.rank - 1]):
        raise Declined("it normalises other axes than the last")
    return _layer_norm(lift, source, old.gamma, old.beta, old.epsilon, call.result)


@call_rule("nn_impl.batch_normalization", first=True)
def _layer_norm_by_moments(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    source, mean = given["x"], given["mean"]
    moments = tf.is_symbolic_tensor(mean) and lift.trace.call_around(mean.op, "nn_impl.moments")
    if not moments or moments.arguments["x"] is not source or moments.result[0] is not mean:
        raise OtherKind("its mean is not its input's own")
    axes = [*moments.arguments["axes"]] if not tf.is_tensor(moments.arguments["axes"]) else []
    if moments.result[1] is not given["variance"] or axes not in ([-1], [source.shape.rank - 1]):
        raise OtherKind("its moments are not those of the last axis")
    affine = given["scale"], given["offset"]
    if mean.shape.rank != source.shape.rank or not all(isinstance(v, tf.Variable) for v in affine):
        raise OtherKind("it has no scale and offset of its own")
    made = _layer_norm(lift, source, *affine, given["variance_epsilon"], call.result)
    made.checks_inputs = False
    return made


def _layer_norm(
    lift: Lifter, source: Tensor, gamma: Variable, beta: Variable, epsilon: float, output: Tensor
) -> Statement:
    held, flags = _affine({"gamma": gamma, "beta": beta})
    shapes = [lift.shared.variables[name].shape for name in held]
    if not held or any(shape != source.shape.as_list()[-1:] for shape in shapes):
        raise Declined("its weights do not go along the last axis")
    small: Any = _number(lift, epsilon, "").value
    options = {"epsilon": ir.Lit(float(small), "epsilon"), **flags}
    member = ir.Member(
        ir.Kind.LAYER, "keras.layers.LayerNormalization", [], options, held, "layer_norm"
    )
    return layer(lift, member, [lift.value(source)], output)


@call_rule("nn_impl.batch_normalization")
def _normalize(lift: Lifter, call: Call) -> ir.Expr:
    names = ("x", "mean", "variance", "offset", "scale", "variance_epsilon")
    if not lift.is_portable(call.result):
        raise Declined("keras.ops takes no such type")
    return ir.invoke("normalize", *(lift.operand(call.arguments[name], name) for name in names))
