"""Cuts the learning rate out of a step, as a function of the global step."""

from __future__ import annotations

from collections.abc import Collection

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import SCHEDULE, Program
from tpu_compat.porting.ir.types import TensorType
from tpu_compat.porting.ir.weights import STEP

# What APPLY and TensorFlow's own update ops call it.
_RATE_ARGUMENTS = ("rate", "lr", "alpha")


def extract_schedule(program: Program) -> None:
    """Leaves the function SCHEDULE, from the first step that has a rate."""
    for step in program.step_blocks:
        if schedule := _taken_from(step, program.order.trainable):
            program.functions[SCHEDULE] = schedule
            return


def _rate(step: ir.Block, formula: Collection[ir.Node], weights: list[str]) -> ir.Node | None:
    """What an update is given as its rate, or else the one scheduled number that shapes an update."""
    scalars = {n for n in formula if isinstance(n.type, TensorType) and n.type.is_float_scalar}
    for call in (node.code for node in dataflow.all_nodes(step) if node.writes):
        for name, value in call.keywords if isinstance(call, ir.Invoke) else ():
            if name in _RATE_ARGUMENTS and isinstance(value, ir.Ref) and value.node in scalars:
                return value.node
    scheduled = dataflow.descendants((n for n in formula if dataflow.reads(n.code)), step.nodes)
    gradients = [node for node in step.nodes if ir.calls(node.code, ir.Primitive.GRADIENT)]
    updates = dataflow.ancestors(n for n in step.nodes if dataflow.writes(n).intersection(weights))
    updates -= dataflow.ancestors(gradients).union(formula)
    for users in (updates & dataflow.descendants(gradients, step.nodes), updates):
        found = (
            {ref.node for node in users for ref in dataflow.refs(node.code)} & scalars & scheduled
        )
        found -= {node for node in found if _scales(node, found)}
        if len(found) == 1:
            return found.pop()
    return None


def _scales(node: ir.Node, others: Collection[ir.Node]) -> bool:
    """Whether it is a fixed multiple of one of them, as a rate for some weights is."""
    is_product = isinstance(node.code, ir.Operator) and node.code.label == "*"
    factors = [each for each in ir.arguments(node.code) if not isinstance(each, ir.Lit)]
    return is_product and len(factors) == 1 and getattr(factors[0], "node", None) in others


def _taken_from(step: ir.Block, weights: list[str]) -> ir.Block | None:
    formula: dict[ir.Node, None] = {}
    for node in step.nodes:
        is_pure = not dataflow.is_pinned(node) and dataflow.reads(node.code) <= {STEP}
        if is_pure and all(ref.node in formula for ref in dataflow.free_refs([node])):
            formula[node] = None
    rate = _rate(step, formula, weights)
    above = dataflow.ancestors([rate] if rate else [])
    nodes = [node for node in formula if node in above]
    reads = [node for node in nodes if dataflow.reads(node.code)]
    if not rate or not reads:
        return _constant_schedule(step)
    span = step.nodes[step.nodes.index(reads[0]) : step.nodes.index(reads[-1])]
    if any(STEP in dataflow.writes(node) for node in span):
        return None
    param = ir.Node(ir.PARAMETER, rate.place, "step")
    schedule = dataflow.copied(ir.Block(nodes, ir.Ref(rate), [param]), {param: param})
    kept: dict[ir.Expr, ir.Expr] = {
        ir.Ref(node): ir.Ref(param)
        for node in dataflow.all_nodes(schedule)
        if ir.calls(node.code, ir.Primitive.READ)
    }
    ir.rewrite_block(
        schedule, lambda expr: ir.Ref(param) if isinstance(expr, ir.Var) else kept.get(expr, expr)
    )
    dataflow.prune(schedule)
    # It is computed where the original read the step.
    at = step.nodes.index(reads[0])
    step.nodes.remove(rate)
    step.nodes.insert(at, rate)
    rate.code, rate.names = (
        ir.invoke(ir.Primitive.SCHEDULE, ir.Var(STEP, True)),
        [((), rate.scope, "rate")],
    )
    dataflow.prune(step)
    return schedule


def _constant_schedule(step: ir.Block) -> ir.Block | None:
    """The rate is set at each step even so, or a checkpoint would bring an old one back."""
    for node in step.nodes:
        call = node.code
        if ir.calls(call, ir.Primitive.APPLY) and isinstance(
            rate := dict(call.keywords)["rate"], ir.Lit
        ):
            node.code = call.updated(rate=ir.invoke(ir.Primitive.SCHEDULE, ir.Var(STEP, True)))
            return ir.Block([], rate, [ir.Node(ir.PARAMETER, node.place, "step")])
    return None
