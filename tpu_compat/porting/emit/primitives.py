"""How each primitive is written for TensorFlow. Gradients are taken by a tape."""

from __future__ import annotations

import dataclasses

from tpu_compat.porting.ir import constants, dataflow
from tpu_compat.porting.ir.nodes import (
    Block,
    Const,
    Expr,
    Invoke,
    List,
    Node,
    Primitive,
    Var,
    calls,
    walk,
)
from tpu_compat.porting.ir.shared import SharedState

# A number stands for that positional argument, and a word for that keyword's.
_TEMPLATES = {
    Primitive.ASSIGN: "{0}.assign({1})",
    Primitive.ASSIGN_ADD: "{0}.assign_add({1})",
    Primitive.ASSIGN_SUB: "{0}.assign_sub({1})",
    Primitive.SCATTER_UPDATE: "{0}.scatter_update(tf.IndexedSlices({1}, {2}))",
    Primitive.SCATTER_ADD: "{0}.scatter_add(tf.IndexedSlices({1}, {2}))",
    Primitive.SCATTER_SUB: "{0}.scatter_sub(tf.IndexedSlices({1}, {2}))",
    Primitive.DENSIFY: "tf.convert_to_tensor({0})",
    Primitive.USED_ROWS: "rows_of_loop({0})",
    Primitive.ALL_ROWS: "all_rows({0})",
    Primitive.REPLICA_SUM: "sum_over_replicas({0})",
    Primitive.ALL_REDUCE: "tf.distribute.get_replica_context().all_reduce('SUM', {0})",
    Primitive.REPLICA_MEAN: "mean_over_replicas({0})",
    Primitive.SET_RATE: "{0}.learning_rate = {1}",
    Primitive.SCHEDULE: "learning_rate({0})",
    Primitive.REPEAT: "[{0} for i in range({1})]",
}


def template(call: Invoke, shared: SharedState) -> str:
    given = dict(call.keywords)
    if call.callee is Primitive.READ:
        return "ops.copy({0})" if _is_portable(call.args[0], shared) else "tf.identity({0})"
    if call.callee is Primitive.GRADIENT:
        some = "gradients_of(tape, {0}, {1}, {chosen})"
        return some if "chosen" in given else "tape.gradient({0}, {1})"
    if call.callee is Primitive.SHARE:
        each = "[each / replicas() for each in {0}]"
        return each if isinstance(call.args[0], List) else "{0} / replicas()"
    if call.callee is Primitive.APPLY:
        gradients = "{0}" if given["is_share"] == Const(True) else "shares({0})"
        return "{optimizer}.apply(" + gradients + ", {1})"
    assert isinstance(call.callee, Primitive)
    return _TEMPLATES[call.callee]


def _is_portable(variable: Expr, shared: SharedState) -> bool:
    if isinstance(variable, Var):
        return shared.uses_keras and shared.variables[variable.name].dtype in constants.PORTABLE
    return shared.uses_keras and not shared.has_other_floats


@dataclasses.dataclass(frozen=True)
class Fence(Expr):
    """Stands where a `with` block begins, or without a `head`, where it ends."""

    head: str = ""


def with_tape(step: Block) -> Block:
    """A copy of the step, with fences around all that is differentiated."""
    codes = (each for node in step.nodes for each in walk(node.code))
    objectives = [each.args[0] for each in codes if calls(each, Primitive.GRADIENT)]
    if not objectives:
        return step
    taped = dataflow.ancestors(ref.node for each in objectives for ref in dataflow.refs(each))
    taped.update(node for node in step.nodes if calls(node.code, Primitive.MODEL, Primitive.LOSS))
    turns = [at for at, node in enumerate(step.nodes) if node in taped]
    head = f"with tf.GradientTape({'persistent=True' * (len(objectives) > 1)}) as tape:"
    nodes = list(step.nodes)
    for at, fence in ((turns[-1] + 1, Fence()), (turns[0], Fence(head))):
        nodes.insert(at, Node(fence, nodes[0].place, is_pinned=True))
    return Block(nodes, step.result, step.params)
