"""tf.metrics. Those without a rule are written as the variables and sums that they are made of."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tpu_compat.graph import walk
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import Declined, Statement, call_rule, watch
from tpu_compat.porting.tracing.records import Call, key_of

_SPREAD = "weights_broadcast_ops.broadcast_weights"
watch(_SPREAD)


def _weights(lift: Lifter, call: Call) -> Any:
    """None for those that are all 1, as a canned head gives them."""
    weights = call.arguments["weights"]
    spread = tf.is_symbolic_tensor(weights) and lift.trace.call_around(weights.op, _SPREAD)
    given = spread.arguments["weights"] if spread else weights
    fixed = lift.static(given) if tf.is_tensor(given) else given
    if fixed is not None and np.ndim(fixed) == 0 and fixed == 1:
        lift.touched.update([key_of(weights)] if spread else ())
        return None
    return weights


def _counted(lift: Lifter, call: Call, member: ir.Member, *names: str) -> Statement:
    """The update of a Keras metric, with the call's arguments of these names, and its weights."""
    tensors, weights = [call.arguments[name] for name in names], _weights(lift, call)
    if not lift.portable or lift.outer or lift.mode != "eval":
        raise Declined("it is not among the evaluation's own metrics")
    ranked = [*tensors, *[weights] * tf.is_tensor(weights)]
    is_ranked = all(tf.is_tensor(each) and each.shape.rank is not None for each in ranked)
    if not all(map(tf.is_symbolic_tensor, tensors)) or not (is_ranked or weights is None):
        raise Declined("the rank of its values is not known")
    written = [each.name for each in walk.written_by(lift.ops_of(call))]
    member.weights = dict.fromkeys(written, "")
    given = [*map(lift.value, tensors), *([] if weights is None else [lift.argument(weights)])]

    def accept() -> None:
        lift.shared.hold(tuple(written), member)
        result = ir.method(ir.MemberRef(member), "result")
        lift.shared.metric_results[key_of(call.result[0])] = result

    # Estimator runs the update for its effect, so what that returns needs no value.
    update = ir.method(ir.MemberRef(member), "update_state", *given)
    return Statement(update, None, writes=written, on_accept=accept)


@call_rule("metrics_impl.mean")
def _mean(lift: Lifter, call: Call) -> Statement:
    """tf.metrics.accuracy and the mean errors end here too."""
    values = call.arguments["values"]
    is_row = tf.is_tensor(values) and values.shape.rank in (0, 1)
    name = "keras.metrics.Mean" if is_row and _weights(lift, call) is None else "ElementMean"
    return _counted(lift, call, ir.Member(ir.Kind.METRIC, name, hint="mean"), "values")


@call_rule("metrics_impl.precision", "metrics_impl.recall")
def _precision_or_recall(lift: Lifter, call: Call) -> Statement:
    name = call.name.partition(".")[2]
    member = ir.Member(ir.Kind.METRIC, name.capitalize(), hint=name)
    return _counted(lift, call, member, "labels", "predictions")


@call_rule("metrics_impl.auc")
def _auc(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    methods = ["trapezoidal", *["careful_interpolation"] * (given["curve"] == "ROC")]
    if given["summation_method"] not in methods or given["thresholds"] is not None:
        raise Declined("it has thresholds of its own, or adds up no trapezoids")
    options: dict[str, ir.Expr] = {
        "num_thresholds": ir.Lit(int(given["num_thresholds"]), default=200),
        "curve": ir.Lit(given["curve"], default="ROC"),
    }
    member = ir.Member(ir.Kind.METRIC, "AUC", [], options, hint="auc")
    return _counted(lift, call, member, "labels", "predictions")
