"""Elementwise ops, reductions and products."""

from __future__ import annotations

import operator

import numpy as np
import tensorflow as tf

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.rules.ranges import as_scores
from tpu_compat.porting.tracing.functions import GRADIENTS
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor

_OPERATORS = {
    "Add": "+",
    "AddV2": "+",
    "BiasAdd": "+",
    "Sub": "-",
    "Mul": "*",
    "RealDiv": "/",
    "FloorDiv": "//",
    "FloorMod": "%",
    "Pow": "**",
    "Less": "<",
    "LessEqual": "<=",
    "Greater": ">",
    "GreaterEqual": ">=",
}
_NEUTRAL = {"+": 0, "-": 0, "*": 1, "/": 1, "**": 1}
_COMPUTED = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_HINTS = {"+": "total", "-": "difference", "*": "product", "/": "ratio"}
# For each op, its function in keras.ops and in tf.
_FUNCTIONS = {
    "Abs": ("abs", "abs"),
    "Ceil": ("ceil", "math.ceil"),
    "Cos": ("cos", "cos"),
    "DivNoNan": ("divide_no_nan", "math.divide_no_nan"),
    "Elu": ("elu", "nn.elu"),
    "Equal": ("equal", "equal"),
    "Erf": ("erf", "math.erf"),
    "Exp": ("exp", "exp"),
    "Expm1": ("expm1", "math.expm1"),
    "Floor": ("floor", "floor"),
    "IsFinite": ("isfinite", "math.is_finite"),
    "IsNan": ("isnan", "math.is_nan"),
    "Log": ("log", "math.log"),
    "Log1p": ("log1p", "math.log1p"),
    "LogSoftmax": ("log_softmax", "nn.log_softmax"),
    "LogicalAnd": ("logical_and", "logical_and"),
    "LogicalNot": ("logical_not", "logical_not"),
    "LogicalOr": ("logical_or", "logical_or"),
    "Maximum": ("maximum", "maximum"),
    "Minimum": ("minimum", "minimum"),
    "NotEqual": ("not_equal", "not_equal"),
    "OnesLike": ("ones_like", "ones_like"),
    "Reciprocal": ("reciprocal", "math.reciprocal"),
    "Relu": ("relu", "nn.relu"),
    "Relu6": ("relu6", "nn.relu6"),
    "Round": ("round", "round"),
    "Rsqrt": ("rsqrt", "math.rsqrt"),
    "Selu": ("selu", "nn.selu"),
    "Sigmoid": ("sigmoid", "sigmoid"),
    "Sign": ("sign", "sign"),
    "Sin": ("sin", "sin"),
    "Softmax": ("softmax", "nn.softmax"),
    "Softplus": ("softplus", "nn.softplus"),
    "Softsign": ("softsign", "nn.softsign"),
    "Sqrt": ("sqrt", "sqrt"),
    "Square": ("square", "square"),
    "StopGradient": ("stop_gradient", "stop_gradient"),
    "Tanh": ("tanh", "tanh"),
    "ZerosLike": ("zeros_like", "zeros_like"),
    "L2Loss": ("", "nn.l2_loss"),
    "SquaredDifference": ("", "math.squared_difference"),
    "Div": ("", "truncatediv"),
}
_REDUCTIONS = {"Sum": "sum", "Mean": "mean", "Max": "max", "Min": "min", "Prod": "prod"}
_REDUCTIONS |= {"All": "all", "Any": "any"}


def operands(lift: Lifter, first: Tensor, second: Tensor) -> tuple[ir.Expr, ir.Expr]:
    """One of them stays a tensor, which gives the other its type."""
    if lift.static(first) is None:
        return lift.value(first), lift.scalar(second)
    return lift.scalar(first), lift.value(second)


def _is_the_same_in_python(lift: Lifter, op: Op, sign: str) -> bool:
    """For two constants: Python computes with more digits, which 1 - 0.999 shows."""
    values = [lift.static(each) for each in op.inputs]
    if sign not in _COMPUTED or any(v is None or v.shape or v.dtype != np.float32 for v in values):
        return False
    exact = _COMPUTED[sign](*map(constants.python_value, values))
    return bool(np.float32(exact) == _COMPUTED[sign](*values))


@op_rule(*_OPERATORS)
def _operator(lift: Lifter, op: Op) -> Statement:
    if op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC":
        raise Declined("its channels come first")
    sign, (first, second) = _OPERATORS[op.type], op.inputs
    right = lift.scalar(second)
    if isinstance(right, ir.Lit) and not right.source and right.value == _NEUTRAL.get(sign):
        return Statement(lift.value(first), is_alias=True)
    if _is_the_same_in_python(lift, op, sign):
        return Statement(ir.operation(sign, lift.scalar(first), right), hint="factor")
    return Statement(ir.operation(sign, *operands(lift, *op.inputs)), hint=_HINTS.get(sign, ""))


@op_rule("Neg")
def _negative(lift: Lifter, op: Op) -> ir.Expr:
    return ir.Operator((lift.value(op.inputs[0]),), "-")


@op_rule(*_FUNCTIONS)
def _function(lift: Lifter, op: Op) -> ir.Expr:
    in_keras, in_tf = _FUNCTIONS[op.type]
    first = op.inputs[0]
    portable = in_keras and lift.is_portable(*op.inputs)
    if op.type == "Div" and first.dtype.is_floating:
        return ir.operation("/", *operands(lift, *op.inputs))
    if op.type == "SquaredDifference" and lift.is_portable(first):
        return ir.invoke("ops.square", ir.operation("-", *operands(lift, *op.inputs)))
    if len(op.inputs) == 1:
        given: tuple[ir.Expr, ...] = (
            lift.natural(first) if first.shape.rank == 0 else lift.value(first),
        )
    elif first.dtype.name in constants.NATURAL:
        given = operands(lift, *op.inputs)
    else:
        given = lift.value(first), lift.scalar(op.inputs[1])
    return ir.invoke(f"ops.{in_keras}" if portable else f"tf.{in_tf}", *given)


@op_rule("Cast")
def _cast(lift: Lifter, op: Op) -> ir.Expr:
    source, dtype = op.inputs[0], op.outputs[0].dtype.name
    if op.get_attr("Truncate"):
        raise Declined("it truncates")
    if source.op.type == "ArgMax" and dtype == "int32" and lift.is_portable(source.op.inputs[0]):
        return ir.invoke(
            "ops.argmax",
            as_scores(lift, source.op.inputs[0]),
            axis=lift.plain(source.op.inputs[1], "axis"),
        )
    if lift.is_portable(op.outputs[0]) and source.dtype.name in (*constants.PORTABLE, "int64"):
        return ir.invoke("ops.cast", lift.value(source), ir.Const(dtype))
    return ir.invoke("tf.cast", lift.value(source), constants.tf_dtype(dtype))


@op_rule("AddN")
def _sum_of_many(lift: Lifter, op: Op) -> Statement:
    terms = [lift.value(each) for each in op.inputs]
    if len(terms) <= 3:
        return Statement(ir.operation("+", *terms), hint="total")
    function = ir.Name("sum" if lift.is_portable(*op.inputs) else "tf.add_n", ir.ListUse.UNORDERED)
    return Statement(ir.invoke(function, ir.listed(terms)), hint="total")


@op_rule(*_REDUCTIONS)
def _reduction(lift: Lifter, op: Op) -> Statement:
    source, name = op.inputs[0], _REDUCTIONS[op.type]
    axes, rank = lift.static(op.inputs[1]), source.shape.rank
    keeps = ir.Lit(op.get_attr("keep_dims"), "keepdims", default=False)
    portable = lift.is_portable(source) and (source.dtype.is_floating or op.type != "Mean")
    if axes is None:
        is_all = op.inputs[1].op.type == "Range" and op.inputs[1].op.inputs[1].op.type == "Rank"
        axis, portable = None if is_all else lift.value(op.inputs[1]), portable and is_all
    elif rank is not None and len({*(int(a) % max(rank, 1) for a in axes.flat)}) == rank:
        axis = None
    else:
        axis = ir.Const(axes.item() if axes.size == 1 else tuple(axes.tolist()))
    if source.op.type == "Pack" and axis is None and not keeps.value and len(source.op.inputs) > 3:
        items = ir.listed(lift.value(each) for each in source.op.inputs)
        return Statement(
            ir.invoke(ir.Name(f"tf.reduce_{name}", ir.ListUse.UNORDERED), items), hint=name
        )
    function = f"ops.{name}" if portable else f"tf.reduce_{name}"
    return Statement(ir.invoke(function, lift.value(source), axis=axis, keepdims=keeps), hint=name)


@op_rule("ArgMax", "ArgMin")
def _place_of_extreme(lift: Lifter, op: Op) -> ir.Expr:
    source, name, dtype = op.inputs[0], op.type.lower(), op.outputs[0].dtype.name
    axis = lift.plain(op.inputs[1], "axis")
    if not (lift.is_portable(source) and isinstance(axis, ir.Lit)):
        return ir.invoke(
            f"tf.{name}", lift.value(source), axis, output_type=constants.tf_dtype(dtype)
        )
    place = ir.invoke(f"ops.{name}", as_scores(lift, source), axis=axis)
    return place if dtype == "int32" else ir.invoke("ops.cast", place, ir.Const(dtype))


@op_rule("MatMul", "BatchMatMul", "BatchMatMulV2")
def _product(lift: Lifter, op: Op) -> Statement:
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    flipped = [op.get_attr(name) for name in names]
    factors = [lift.value(each) for each in op.inputs]
    if not (lift.is_portable(*op.inputs) and op.inputs[0].dtype.is_floating):
        words = (
            ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adjoint_a", "adjoint_b")
        )
        flags = {word: ir.Lit(value, default=False) for word, value in zip(words, flipped)}
        return Statement(ir.invoke("tf.matmul", *factors, **flags), hint="product")
    flip, *axes = ["transpose"] if op.type == "MatMul" else ["swapaxes", -1, -2]
    factors = [
        ir.invoke(f"ops.{flip}", each, *map(ir.Const, axes)) if turn else each
        for each, turn in zip(factors, flipped)
    ]
    return Statement(ir.invoke("ops.matmul", *factors), hint="product")


@call_rule("special_math_ops.einsum")
def _einsum(lift: Lifter, call: Call) -> ir.Expr:
    inputs = call.arguments["inputs"]
    factors = [lift.operand(each) for each in inputs]
    function = "ops.einsum" if lift.is_portable(call.result) else "tf.einsum"
    return ir.invoke(function, ir.Const(call.arguments["equation"]), *factors)


@call_rule("math_ops.tensordot")
def _tensordot(lift: Lifter, call: Call) -> ir.Expr:
    given = call.arguments
    if not lift.is_portable(call.result) or [*lift.tensors_in(given["axes"])]:
        raise OtherKind("keras.ops takes no such type or axes")
    axes = lift.argument(given["axes"], "axes")
    return ir.invoke("ops.tensordot", lift.operand(given["a"]), lift.operand(given["b"]), axes)


@call_rule("clip_ops.clip_by_value")
def _clip(lift: Lifter, call: Call) -> ir.Expr:
    value, *limits = (call.arguments[name] for name in ("t", "clip_value_min", "clip_value_max"))
    if not all(type(each) in (int, float) for each in limits) or not tf.is_symbolic_tensor(value):
        raise OtherKind("its limits are no plain numbers")
    if not lift.is_portable(call.result) or lift.trace.call_around(value.op, GRADIENTS):
        raise OtherKind("keras.ops takes no such type, and no sparse gradient")
    return ir.invoke("ops.clip", lift.argument(value), *map(lift.argument, limits))


@op_rule("Select", "SelectV2")
def _where(lift: Lifter, op: Op) -> ir.Expr:
    test, yes, no = op.inputs
    if op.type == "Select" and (test.shape.rank is None or yes.shape.rank is None):
        raise Declined("the rank of its operands is not known")
    condition = lift.value(test)
    if op.type == "Select" and 0 < test.shape.rank < yes.shape.rank:  # TF1 chooses whole rows
        condition = ir.Index((condition, ir.between(), *[ir.Const(None)] * (yes.shape.rank - 1)))
    if lift.is_portable(yes):
        return ir.invoke("ops.where", condition, *operands(lift, yes, no))
    return ir.invoke("tf.where", condition, lift.value(yes), lift.value(no))
