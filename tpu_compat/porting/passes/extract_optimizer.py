"""Makes a Keras optimizer class of one that the project wrote, where that treats each weight by itself."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Scope
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.types import TensorType
from tpu_compat.porting.ir.weights import OwnOptimizer, case_of

_METHODS = ("apply_gradients", "_apply_dense", "_resource_apply_dense")


def extract_optimizer(program: Program) -> None:
    """It takes a loop over the weights that needs only their gradients, their slots and the rate."""
    for step in program.step_blocks:
        for node in [*step.nodes]:
            if isinstance(node.code, ir.ForLoop) and (scope := _method_of(node.code)):
                if statements := _extracted(program, node, node.code, scope):
                    at = step.nodes.index(node)
                    step.nodes[at : at + 1] = statements


def _method_of(loop: ir.ForLoop) -> Scope | None:
    scopes = (scope for node in loop.block.nodes if node.writes for scope in node.scope.chain())
    return next((each for each in scopes if each.name in _METHODS and each.owner), None)


def _extracted(program: Program, node: ir.Node, loop: ir.ForLoop, scope: Scope) -> list[ir.Node]:
    weights, trainer, body = program.weights, program.trainer, loop.block
    names = [name for name in weights.names if case_of(name) in (loop.only or weights.cases)]
    free = dataflow.free_refs([*body.nodes, *body.params])
    patterns = [each.pattern for each in loop.lists[2:] if isinstance(each, ir.SlotList)]
    slots = [trainer.lists[each] for each in patterns]
    is_whole = len(patterns) == len(loop.lists) - 2 and loop.lists[0] == weights.code
    if not is_whole or body.result or len(free) != 1 or not isinstance(loop.lists[1], ir.Ref):
        return []
    [rate], exprs = free, [*ir.walk_block(body)]
    is_rate = ir.calls(rate.node.code, ir.Primitive.SCHEDULE) and isinstance(rate.type, TensorType)
    are_plain = all(
        {*e.by_weight} == {*names} and e.fill is not None and not e.without for e in slots
    )
    is_alone = not any(isinstance(each, ir.Var | ir.MemberRef) for each in exprs)
    if not (is_rate and are_plain and is_alone) or _used_elsewhere(program, node, patterns):
        return []
    sums = [each for each in exprs if each in (ir.Primitive.REPLICA_SUM, ir.Primitive.ALL_REDUCE)]
    if sums and not _leave_sum_to_keras(body):
        return []

    learning_rate = ir.Node(ir.PARAMETER, node.place, "learning_rate")
    ir.rewrite_block(body, dataflow.replacing({rate: ir.Ref(learning_rate)}))
    body.params.insert(2, learning_rate)
    attributes = [trainer.attributes.pop(each) for each in patterns]
    kind = naming.fresh(naming.camel(scope.owner), program.shared.reserved, "")
    member = ir.Member(ir.Kind.OPTIMIZER, kind, hint="optimizer")
    for pattern, attribute in zip(patterns, attributes):
        member.weights |= dict.fromkeys(trainer.lists.pop(pattern).by_weight.values(), attribute)
    trainer.members.append(member)
    trainer.attributes[member] = naming.fresh("optimizer", trainer.attributes.values())
    program.optimized[member] = names
    fills = {attribute: each.fill for attribute, each in zip(attributes, slots)}
    program.own_optimizers[kind] = OwnOptimizer(scope, body, fills, loop.only or weights.cases)

    optimizer = ir.MemberRef(member)
    gradients: ir.Expr = loop.lists[1]
    if loop.only and {*names} == {*program.connected}:
        gradients = ir.invoke("without_none", gradients)
    elif loop.only:
        each = ir.Node(ir.PARAMETER, node.place, "gradient", cases=weights.cases)
        picks = ir.Block([], ir.Ref(each), [weights.parameter(node.place), each])
        gradients = ir.ForLoop(picks, loop.lists[:2], only=loop.only)
    given = gradients, weights.some(names, node.place)
    calls = (
        ir.invoke(ir.Primitive.SET_RATE, optimizer, rate),
        ir.invoke(ir.Primitive.APPLY, *given, optimizer=optimizer, is_share=ir.Const(bool(sums))),
    )
    writes = dataflow.writes(node)
    return [ir.Node(e, node.place, cases=node.cases, writes=writes, is_effect=True) for e in calls]


def _used_elsewhere(program: Program, loop: ir.Node, patterns: list[str]) -> bool:
    names = {name for each in patterns for name in program.trainer.lists[each].by_weight.values()}
    others = [node for step in program.step_blocks for node in step.nodes if node is not loop]
    listed = {getattr(each, "pattern", "") for node in others for each in ir.walk(node.code)}
    used = set().union(*(dataflow.reads(node.code) for node in others), program.served.values())
    return not (listed.isdisjoint(patterns) and used.isdisjoint(names))


def _leave_sum_to_keras(body: ir.Block) -> bool:
    """A Keras optimizer adds up the replicas' gradients. So may the loop, if that is its first use of them."""
    given: set[ir.Expr] = {ir.Ref(body.params[1])}
    sums = []
    for node in body.nodes:
        is_first_use = not given.isdisjoint(dataflow.refs(node.code))
        if is_first_use and ir.calls(node.code, ir.Primitive.REPLICA_SUM):
            sums.append(node)
        elif is_first_use and (
            ir.calls(node.code, ir.Primitive.DENSIFY) or isinstance(node.code, ir.Choice)
        ):
            given.add(ir.Ref(node))
        elif is_first_use or {ir.Primitive.REPLICA_SUM, ir.Primitive.ALL_REDUCE} & {
            *ir.walk(node.code)
        }:
            return False
    ir.rewrite_block(body, dataflow.replacing({ir.Ref(e): ir.arguments(e.code)[0] for e in sums}))
    body.nodes = [node for node in body.nodes if node not in sums]
    return True
