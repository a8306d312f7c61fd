"""tf.losses and regularisers."""

from __future__ import annotations

import tensorflow as tf

from tpu_compat.porting.ir import constants
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, OtherKind, Statement, call_rule, op_rule
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op, Tensor

# For each kind of penalty: the ops between the weight and its factor, and what they multiply by.
_NORMS = {("Sum", "Square"): ("l2", 1.0), ("L2Loss",): ("l2", 0.5), ("Sum", "Abs"): ("l1", 1.0)}


def _is_one(lift: Lifter, weights: object) -> bool:
    fixed = lift.static(weights) if tf.is_tensor(weights) else weights
    return fixed is not None and getattr(fixed, "shape", ()) == () and bool(fixed == 1)


@call_rule("losses_impl.compute_weighted_loss")
def _weighted_loss(lift: Lifter, call: Call) -> Statement:
    losses, weights, reduction = (call.arguments[n] for n in ("losses", "weights", "reduction"))
    if not lift.is_portable(call.result) or not tf.is_symbolic_tensor(losses):
        raise Declined("keras.ops cannot take its losses here")
    kinds, values = tf.compat.v1.losses.Reduction, lift.value(losses)
    if reduction == kinds.NONE or losses.dtype != tf.float32:
        raise OtherKind("it reduces nothing, or casts its losses")
    if _is_one(lift, weights):
        total = ir.invoke("ops.sum" if reduction == kinds.SUM else "mean_loss", values)
    elif reduction == kinds.SUM:
        factors = lift.argument(weights)
        if tf.is_tensor(weights) and weights.dtype != tf.float32:
            factors = ir.invoke("ops.cast", factors, ir.Const("float32"))
        total = ir.invoke("ops.sum", ir.operation("*", values, factors))
    else:
        over = {kinds.MEAN: "sum", kinds.SUM_OVER_BATCH_SIZE: "size"}.get(reduction, "nonzero")
        divisor = ir.Lit(over, default="nonzero")
        total = ir.invoke("weighted_loss", values, lift.argument(weights), over=divisor)
    return Statement(total, hint="loss")


@call_rule("losses_utils.compute_weighted_loss")
def _keras_loss(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    is_mean = (
        given["reduction"] in ("auto", "sum_over_batch_size") and given["sample_weight"] is None
    )
    if not (is_mean and tf.is_symbolic_tensor(given["losses"]) and lift.is_portable(call.result)):
        raise Declined("it is no plain mean in float32")
    return Statement(ir.invoke("mean_loss", lift.value(given["losses"])), hint="loss")


def _penalty(lift: Lifter, term: Tensor) -> tuple[str, dict[str, float]] | None:
    """The weight that a term is an L1 or L2 penalty on, and its factors."""
    op = term.op
    if op.type == "Identity":
        return _penalty(lift, op.inputs[0])
    if op.type in ("Add", "AddV2"):
        fixed = [lift.static(each) for each in op.inputs]
        parts = [_penalty(lift, t) for t, value in zip(op.inputs, fixed) if value is None or value]
        names = {part[0] for part in parts if part}
        factors = {k: v for part in parts if part for k, v in part[1].items()}
        return (
            (names.pop(), factors)
            if None not in parts and len(names) == 1 and len(factors) == len(parts)
            else None
        )
    if op.type != "Mul" or term.shape.rank != 0:
        return None
    for factor, norm in (op.inputs, op.inputs[::-1]):
        for types, (kind, scale) in _NORMS.items():
            tensor = norm
            for expected in types:
                tensor = (
                    tensor.op.inputs[0]
                    if tensor is not None and tensor.op.type == expected
                    else None
                )
            name = None if tensor is None else lift.variable_read(tensor)
            if name and (rate := lift.static(factor)) is not None and rate > 0:
                return name, {kind: constants.python_value(rate * rate.dtype.type(scale))}
    return None


def _regularizer(factors: dict[str, float]) -> ir.Expr:
    name = "".join(sorted(factors)).upper()
    return ir.invoke(
        f"keras.regularizers.{name}", *(ir.Lit(v, k) for k, v in sorted(factors.items()))
    )


@op_rule("AddN", first=True)
def _regularized(lift: Lifter, op: Op) -> Statement:
    """Penalties that are all added up in one place become the layers' own regularisers."""
    found = [(term, _penalty(lift, term)) for term in op.inputs]
    wanted = {each[0]: _regularizer(each[1]) for _, each in found if each}
    variables = lift.shared.variables
    if not lift.portable or lift.outer or not wanted or lift.mode == "infer":
        raise OtherKind("it adds up no penalties of the loss")
    if len(wanted) != sum(bool(each) for _, each in found):
        raise Declined("a weight has two penalties")
    if not all(variables[name].trainable and variables[name].dtype == "float32" for name in wanted):
        raise Declined("a penalised variable is not a trained float32")
    present = {name: facts.regularizer for name, facts in variables.items() if facts.regularizer}
    if (present or lift.mode != "train") and present != wanted:
        raise Declined("its penalties are not those of the first such sum")
    holders = filter(None, map(lift.shared.holders.get, wanted))
    if any(each.kind in (ir.Kind.RNN, ir.Kind.CELL, ir.Kind.COLUMNS) for each in holders):
        raise Declined("an RNN's or a column's weight has a penalty")
    for name, regularizer in wanted.items():
        variables[name].regularizer = regularizer
    terms = [
        *(lift.value(term) for term, each in found if not each),
        ir.invoke("sum", ir.Primitive.PENALTIES),
    ]
    return Statement(ir.operation("+", *terms), hint="total", reads=wanted)
