"""Batch and layer normalisation."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tpu_compat.graph import walk
from tpu_compat.porting.code.expressions import Expr, Lit, Member, invoke
from tpu_compat.porting.lifting import constants
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.ordering import NORMALIZATION
from tpu_compat.porting.lifting.table import Declined, Statement, call_rule
from tpu_compat.porting.rules.layers import layer
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor, Variable

_PARTS = ("gamma", "beta", "moving_mean", "moving_variance")
# The fused kernel takes no smaller one.
_LEAST_EPSILON = 1.001e-5


def _affine(variables: dict[str, Variable | None]) -> tuple[dict[str, str], dict[str, Expr]]:
    held = {v.op.name: part for part, v in variables.items() if isinstance(v, tf.Variable)}
    flags = {"center": "beta", "scale": "gamma"}
    return held, {
        flag: Lit(part in held.values(), flag, default=True) for flag, part in flags.items()
    }


def _number(lift: Lifter, value: Any, hint: str) -> Lit:
    fixed = lift.static(value) if tf.is_tensor(value) else value
    if fixed is None:
        raise Declined
    return constants.number(fixed, lift.place, hint)


@call_rule("batch_normalization.call")
def _batch_norm_layer(lift: Lifter, call: Call) -> Statement | None:
    old = call.arguments["self"]
    if old.renorm or old.virtual_batch_size or old.adjustment or len(old.axis) != 1:
        return None
    if call.arguments.get("mask") is not None:
        return None
    variables = {part: getattr(old, part) for part in _PARTS}
    return _batch_norm(lift, call, variables, old.axis[0], old.momentum, old.epsilon, call.result)


@call_rule("layers._fused_batch_norm")
def _slim_batch_norm(lift: Lifter, call: Call) -> Statement | None:
    given = call.arguments
    fused = [op for op in lift.ops_of(call) if op.type.startswith("FusedBatchNorm")]
    if len(fused) != 1 or given["zero_debias_moving_mean"] or given["inputs"].shape.rank != 4:
        return None
    variables = {part: call.final.get(part) for part in _PARTS}
    axis = 3 if given["data_format"] == "NHWC" else 1
    return _batch_norm(
        lift, call, variables, axis, given["decay"], given["epsilon"], fused[0].outputs[0]
    )


def _batch_norm(
    lift: Lifter,
    call: Call,
    variables: dict[str, Variable | None],
    axis: int,
    momentum: Any,
    epsilon: float,
    output: Tensor,
) -> Statement | None:
    source, (held, flags) = call.arguments["inputs"], _affine(variables)
    ops, statistics = lift.ops_of(call), [n for n, part in held.items() if "moving" in part]
    writes = [op for op in ops if walk.written_by([op])]
    own = set(walk.data_ancestors([output, *(t for op in writes for t in op.inputs)]))
    covers = [op for op in ops if op in own or op in writes]
    if any(op.type.endswith("If") for op in covers) or source.dtype != tf.float32:
        return None
    fused = next((op for op in covers if op.type.startswith("FusedBatchNorm")), None)
    training = fused.get_attr("is_training") if fused else _uses_the_batch(covers, output)
    written = {lift.variable_name(op.inputs[0]) for op in writes}
    frozen = {lift.holdings.variables[name].trainable for name in held if name not in statistics}
    if written not in (set(), set(statistics)) or (training and frozen == {False}):
        return None
    options: dict[str, Expr] = {
        "axis": Lit(-1 if axis in (-1, source.shape.rank - 1) else axis, "axis", default=-1),
        "momentum": _number(lift, momentum, "momentum")
        if written or not training
        else Lit(1.0, "momentum"),
        "epsilon": _number(lift, max(epsilon, _LEAST_EPSILON) if fused else epsilon, "epsilon"),
        **flags,
    }
    name = "FusedBatchNormalization" if fused else "keras.layers.BatchNormalization"
    member = Member("layer", name, [], options, held, "batch_norm")
    earlier = lift.holdings.members.get(tuple(held))
    if training and earlier and earlier.options["momentum"] != options["momentum"]:
        return None
    made = layer(
        lift, member, [lift.value(source)], output, covers, training=Lit(training, "training")
    )
    made.writes, made.tag = statistics if written else (), NORMALIZATION
    if training and not written:
        lift.holdings.leave(
            call.place,
            "the train_op never runs batch norm's UPDATE_OPS, so its moving statistics stand still. "
            "The port keeps that, with momentum=1.0",
        )
    return made


def _uses_the_batch(covers: list[Op], output: Tensor) -> bool:
    above = walk.data_ancestors([output])
    return any(op.type == "Mean" and op in above for op in covers)


@call_rule("layer_normalization.call")
def _layer_norm_layer(lift: Lifter, call: Call) -> Statement | None:
    old, source = call.arguments["self"], call.arguments["inputs"]
    if list(old.axis) not in ([-1], [source.shape.rank - 1]):
        return None
    return _layer_norm(lift, source, old.gamma, old.beta, old.epsilon, call.result)


@call_rule("nn_impl.batch_normalization")
def _layer_norm_by_moments(lift: Lifter, call: Call) -> Statement | None:
    given = call.arguments
    source, mean = given["x"], given["mean"]
    moments = tf.is_symbolic_tensor(mean) and lift.trace.call_around(mean.op, "nn_impl.moments")
    if not moments or moments.arguments["x"] is not source or moments.result[0] is not mean:
        return None
    axes = [*moments.arguments["axes"]] if not tf.is_tensor(moments.arguments["axes"]) else []
    if moments.result[1] is not given["variance"] or axes not in ([-1], [source.shape.rank - 1]):
        return None
    affine = given["scale"], given["offset"]
    if mean.shape.rank != source.shape.rank or not all(isinstance(v, tf.Variable) for v in affine):
        return None
    made = _layer_norm(lift, source, *affine, given["variance_epsilon"], call.result)
    made.checks_inputs = False
    return made


def _layer_norm(
    lift: Lifter, source: Tensor, gamma: Variable, beta: Variable, epsilon: float, output: Tensor
) -> Statement:
    held, flags = _affine({"gamma": gamma, "beta": beta})
    shapes = [lift.holdings.variables[name].shape for name in held]
    if not held or any(shape != source.shape.as_list()[-1:] for shape in shapes):
        raise Declined
    small: Any = _number(lift, epsilon, "").value
    options = {"epsilon": Lit(float(small), "epsilon"), **flags}
    member = Member("layer", "keras.layers.LayerNormalization", [], options, held, "layer_norm")
    return layer(lift, member, [lift.value(source)], output)


@call_rule("nn_impl.batch_normalization")
def _normalize(lift: Lifter, call: Call) -> Expr | None:
    names = ("x", "mean", "variance", "offset", "scale", "variance_epsilon")
    if not lift.is_portable(call.result):
        return None
    return invoke("normalize", *(lift.operand(call.arguments[name], name) for name in names))
