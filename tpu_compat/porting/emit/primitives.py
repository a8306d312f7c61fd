"""How each primitive is written for TensorFlow. Gradients are taken by a tape."""

from __future__ import annotations

import dataclasses

from tpu_compat.porting.ir import constants, dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.shared import SharedState

# A number stands for that positional argument, and a word for that keyword's.
_TEMPLATES = {
    ir.Primitive.ASSIGN: "{0}.assign({1})",
    ir.Primitive.ASSIGN_ADD: "{0}.assign_add({1})",
    ir.Primitive.ASSIGN_SUB: "{0}.assign_sub({1})",
    ir.Primitive.SCATTER_UPDATE: "{0}.scatter_update(tf.IndexedSlices({1}, {2}))",
    ir.Primitive.SCATTER_ADD: "{0}.scatter_add(tf.IndexedSlices({1}, {2}))",
    ir.Primitive.SCATTER_SUB: "{0}.scatter_sub(tf.IndexedSlices({1}, {2}))",
    ir.Primitive.INNER_GRADIENT: "tf.gradients({0}, {1})",
    ir.Primitive.DENSIFY: "tf.convert_to_tensor({0})",
    ir.Primitive.USED_ROWS: "rows_of_loop({0})",
    ir.Primitive.ALL_ROWS: "all_rows({0})",
    ir.Primitive.REPLICA_SUM: "sum_over_replicas({0})",
    ir.Primitive.ALL_REDUCE: "tf.distribute.get_replica_context().all_reduce('SUM', {0})",
    ir.Primitive.REPLICA_MEAN: "mean_over_replicas({0})",
    ir.Primitive.WHOLE_BATCH: "whole_batch({0})",
    ir.Primitive.SET_RATE: "{0}.learning_rate = {1}",
    ir.Primitive.SET_DECAY: "{0}.set_decay({1}, {2})",
    ir.Primitive.SCHEDULE: "learning_rate({0})",
    ir.Primitive.REPEAT: "[{0} for i in range({1})]",
}


def template(call: ir.Invoke, shared: SharedState) -> str:
    given = dict(call.keywords)
    if call.callee is ir.Primitive.READ:
        return "ops.copy({0})" if _is_portable(call.args[0], shared) else "tf.identity({0})"
    if call.callee is ir.Primitive.GRADIENT:
        some = "gradients_of(tape, {0}, {1}, {chosen})"
        return some if "chosen" in given else "tape.gradient({0}, {1})"
    if call.callee is ir.Primitive.SHARE:
        each = "[each / replicas() for each in {0}]"
        return each if isinstance(call.args[0], ir.List) else "{0} / replicas()"
    if call.callee is ir.Primitive.APPLY:
        gradients = "{0}" if given["is_share"] == ir.Const(True) else "shares({0})"
        return "{optimizer}.apply(" + gradients + ", {1})"
    assert isinstance(call.callee, ir.Primitive)
    return _TEMPLATES[call.callee]


def _is_portable(variable: ir.Expr, shared: SharedState) -> bool:
    if isinstance(variable, ir.Var):
        return shared.uses_keras and shared.variables[variable.name].dtype in constants.PORTABLE
    return shared.uses_keras and not shared.has_other_floats


@dataclasses.dataclass(frozen=True)
class Fence(ir.Expr):
    """Stands where a `with` block begins, or without a `head`, where it ends."""

    head: str = ""


def with_tape(step: ir.Block) -> ir.Block:
    """A copy of the step, with fences around all that is differentiated."""
    codes = (each for node in step.nodes for each in ir.walk(node.code))
    objectives = [each.args[0] for each in codes if ir.calls(each, ir.Primitive.GRADIENT)]
    if not objectives:
        return step
    taped = dataflow.ancestors(ref.node for each in objectives for ref in dataflow.refs(each))
    taped.update(
        node for node in step.nodes if ir.calls(node.code, ir.Primitive.MODEL, ir.Primitive.LOSS)
    )
    turns = [at for at, node in enumerate(step.nodes) if node in taped]
    head = f"with tf.GradientTape({'persistent=True' * (len(objectives) > 1)}) as tape:"
    nodes = list(step.nodes)
    for at, fence in ((turns[-1] + 1, Fence()), (turns[0], Fence(head))):
        nodes.insert(at, ir.Node(fence, nodes[0].place, is_pinned=True))
    return ir.Block(nodes, step.result, step.params)
