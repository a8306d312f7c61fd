"""Gradients, sums over replicas and schedules."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from tpu_compat import internals
from tpu_compat.graph import gradients, walk
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.types import PER_WEIGHT
from tpu_compat.porting.lifting.lifter import Lifter
from tpu_compat.porting.lifting.table import (
    Declined,
    Done,
    OtherKind,
    Statement,
    call_rule,
    op_rule,
    watch,
)
from tpu_compat.porting.tracing.functions import COND, GRADIENTS
from tpu_compat.porting.tracing.records import Call
from tpu_compat.types import Op

_SHARDED, _SHARDED_APPLY = "tpu_optimizer.compute_gradients", "tpu_optimizer.apply_gradients"
DENSIFYING = "indexed_slices._indexed_slices_to_tensor"
watch(_SHARDED, _SHARDED_APPLY)


@call_rule(GRADIENTS)
def _gradients(lift: Lifter, call: Call) -> Done:
    objectives = [lift.value(each) for each in call.arguments["objectives"]]
    if not call.arguments["are_weights"] or _is_differentiated(lift, call):
        return _inner_gradients(lift, call, objectives)
    variables = [each.op.name for each in call.arguments["sources"]]
    pairs = [(name, g) for name, g in zip(variables, call.result) if g is not None]
    used = {name: g for name, g in pairs if any(map(lift.is_needed, gradients.parts(g)))}
    sharded = next((each for each in call.chain() if each.name == _SHARDED), None)
    reduction = sharded and internals.optimizers.tf1_argument(
        sharded.arguments["self"], "reduction"
    )
    objective = objectives[0] if len(objectives) == 1 else ir.listed(objectives)
    # Built for several shards, as a Session program's is, the graph itself divides the loss.
    is_mean = sharded and reduction == tf.losses.Reduction.MEAN and sharded.final["num_shards"] < 2
    of_share = ir.Const(True) if is_mean else None
    taken = ir.invoke(
        ir.Primitive.GRADIENT, objective, ir.listed(map(ir.Var, used)), of_share=of_share
    )
    node = lift.add(taken, "gradients", call.first)
    node.type, node.is_pinned = PER_WEIGHT, True
    for name, gradient in used.items():
        ref = ir.Ref(node, (ir.WeightIndex(name),))
        if isinstance(gradient, tf.IndexedSlices) and (sparse := _rows_of(lift, name)):
            ref = ir.Ref(lift.add(ir.invoke(sparse, ref), "gradient", call.end))
        lift.bind(gradient, ref)
    lift.stand_for(node, call)
    return Done()


def _is_differentiated(lift: Lifter, call: Call) -> bool:
    """Whether its results enter the loss, or the objective of another gradient."""
    later = {lift.trace.call_around(op, GRADIENTS) for op in lift.trace.ops[call.end :]}
    ends = [end for each in later if each for end in each.arguments["objectives"]]
    above = walk.data_ancestors([*ends, *lift.losses])
    return any(tensor.op in above for tensor in lift.tensors_in(call.result))


def _inner_gradients(lift: Lifter, call: Call, objectives: list[ir.Expr]) -> Done:
    """A tape would have to open in the middle of the model. tf.gradients works in any tf.function."""
    sources = [*map(lift.argument, call.arguments["sources"])]
    given = (each[0] if len(each) == 1 else ir.listed(each) for each in (objectives, sources))
    taken = ir.invoke(ir.Primitive.INNER_GRADIENT, *given)
    node = lift.add(taken, "gradients", call.first)
    lift.bind([*call.result], ir.Ref(node))
    lift.stand_for(node, call)
    return Done()


def _rows_of(lift: Lifter, name: str) -> ir.Primitive | None:
    """Which rows a sparse gradient lists decides which an optimizer moves, and TF2 lists others."""
    for op in sorted(lift.needed, key=lift.time_of):
        if not any(lift.variable_name(tensor) == name for tensor in op.inputs):
            continue
        if op.type.endswith("While"):
            what = f"a loop gathers from {name}, and a row whose gradient is exactly 0 counts as unused"
            lift.shared.leave(lift.trace.place_of(op), what)
            return ir.Primitive.USED_ROWS
        call = lift.trace.call_around(op, COND)
        branches = [call.arguments[at].graph.get_operations() for at in (0, 1)] if call else [[]]
        if all(
            any(o.type == "ResourceGather" and lift.variable_name(o.inputs[0]) == name for o in ops)
            for ops in branches
        ):
            return ir.Primitive.ALL_ROWS
    return None


@call_rule(DENSIFYING)
def _densified(lift: Lifter, call: Call) -> Statement:
    dense = ir.invoke(ir.Primitive.DENSIFY, lift.argument(call.arguments["value"]))
    return Statement(dense, hint="gradient")


@op_rule("CrossReplicaSum")
def _summed(lift: Lifter, op: Op) -> Statement:
    groups = lift.static(op.inputs[1])
    if groups is None or len(groups) != 1:
        raise Declined("it sums over groups of replicas")
    kind = ir.Primitive.REPLICA_SUM if lift.is_backward(op) else ir.Primitive.ALL_REDUCE
    return Statement(ir.invoke(kind, lift.value(op.inputs[0])), hint="total")


@call_rule("clip_ops.clip_by_global_norm")
def _clipped(lift: Lifter, call: Call) -> Statement:
    given = call.arguments
    items = ir.listed(lift.argument(each) for each in call.final["t_list"])
    norm = None if given["use_norm"] is None else lift.argument(given["use_norm"])
    clipped = ir.invoke(
        ir.Name("tf.clip_by_global_norm", ir.ListUse.PARALLEL),
        items,
        lift.argument(given["clip_norm"], "clip_norm"),
        use_norm=norm,
    )
    return Statement(clipped, hint="gradients")


@call_rule("clip_ops.global_norm")
def _norm(lift: Lifter, call: Call) -> Statement:
    items = ir.listed(lift.argument(each) for each in call.final["t_list"] if each is not None)
    return Statement(
        ir.invoke(ir.Name("tf.linalg.global_norm", ir.ListUse.UNORDERED), items), hint="norm"
    )


@call_rule("learning_rate_schedule.__call__")
def _piecewise(lift: Lifter, call: Call) -> Statement:
    schedule = call.arguments["self"]
    if type(schedule).__name__ != "PiecewiseConstantDecay" or call.result.dtype != tf.float32:
        raise OtherKind("it is no PiecewiseConstantDecay in float32")
    given = [
        ir.listed(
            lift.plain(e, "rate") if tf.is_tensor(e) else lift.argument(e, "rate") for e in each
        )
        for each in (schedule.boundaries, schedule.values)
    ]
    step = lift.argument(call.arguments["step"])
    return Statement(ir.invoke("piecewise_constant", step, *given), hint="rate")
