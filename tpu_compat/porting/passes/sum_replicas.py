"""Says where the replicas' gradients are combined, wherever the original does not."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program

_SUMS = ir.Primitive.REPLICA_SUM, ir.Primitive.ALL_REDUCE
# They commute with a sum over replicas.
_LINEAR = ir.Primitive.DENSIFY, ir.Primitive.USED_ROWS, ir.Primitive.ALL_ROWS


def sum_replicas(program: Program) -> None:
    """It also has each GRADIENT give a list with an entry for every one of program.weights."""
    for_jax = program.shared.for_jax
    for name, step in zip(program.steps, program.step_blocks):
        is_alone = name in program.methods and not program.methods[name].on_replicas
        codes = [node.code for node in dataflow.all_nodes(step)]
        own_sums = any(ir.calls(each, *_SUMS) or _takes_shares(each) for each in codes)
        program.sums_by_itself |= own_sums
        gradients = [node for node in step.nodes if ir.calls(node.code, ir.Primitive.GRADIENT)]
        # On TensorFlow, a Keras optimizer adds up what it is given, which saves a sum of our own.
        by_optimizer = not (own_sums or for_jax) and _go_straight_to_keras(step, gradients)
        for node in gradients:
            _take(node, step, program, by_optimizer and not is_alone)
            if not (own_sums or by_optimizer or is_alone):
                node.code = ir.invoke(ir.Primitive.REPLICA_MEAN, node.code)
        for node in step.nodes if by_optimizer or is_alone else ():
            if ir.calls(node.code, ir.Primitive.APPLY):
                node.code = node.code.updated(is_share=ir.Const(True))


def _takes_shares(expr: ir.Expr) -> bool:
    return ir.calls(expr, ir.Primitive.APPLY) and dict(expr.keywords)["is_share"] == ir.Const(True)


def _go_straight_to_keras(step: ir.Block, taken: list[ir.Node]) -> bool:
    gradients = set(taken)
    for node in step.nodes:
        uses_one = any(ref.node in gradients for ref in dataflow.refs(node.code))
        if uses_one and not ir.calls(node.code, ir.Primitive.APPLY):
            if not ir.calls(node.code, *_LINEAR):
                return False
            gradients.add(node)
    return True


def _take(node: ir.Node, step: ir.Block, program: Program, of_share: bool) -> None:
    assert isinstance(node.code, ir.Invoke)
    (objective, variables), weights = node.code.args, program.weights
    if of_share or "of_share" in dict(node.code.keywords):
        share = ir.Node(
            ir.invoke(ir.Primitive.SHARE, objective), node.place, "share", cases=node.cases
        )
        adds = "The replicas' gradients are added up."
        share.comment = (
            adds if program.shared.for_jax else "The optimizer adds up the replicas' gradients."
        )
        # It is differentiated too, so it goes up to the loss.
        turns = [step.nodes.index(ref.node) + 1 for ref in dataflow.refs(objective)]
        step.nodes.insert(max(turns, default=step.nodes.index(node)), share)
        objective = ir.Ref(share)
    names = dataflow.variables(variables)
    chosen = None if {*names} == {*program.connected} else weights.some(names, node.place)
    node.code = ir.invoke(ir.Primitive.GRADIENT, objective, weights.code, chosen=chosen)
    users = [each for each in step.nodes if any(r.node is node for r in dataflow.refs(each.code))]
    own = {ir.Ref(node)[ir.WeightIndex(name)] for name in names}
    if chosen and len(users) == 1 and ir.calls(applied := users[0].code, ir.Primitive.APPLY):
        if own == set(ir.arguments(applied.args[0])):  # so they need no place among all weights
            some = ir.Node(chosen, node.place, "chosen", cases=node.cases)
            step.nodes.insert(step.nodes.index(node), some)
            node.code = ir.invoke(ir.Primitive.GRADIENT, objective, ir.Ref(some))
            users[0].code = applied.updated(ir.Ref(node), ir.Ref(some))
