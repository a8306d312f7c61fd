"""Makes statements of their own of what an APPLY does besides: to take a rate, and to count the step."""

from __future__ import annotations

from collections.abc import Iterator

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.weights import Weights


def split_updates(program: Program) -> None:
    for step in program.step_blocks:
        step.nodes = [each for node in step.nodes for each in _split(node, program.weights)]


def _split(node: ir.Node, weights: Weights) -> Iterator[ir.Node]:
    if not ir.calls(call := node.code, ir.Primitive.APPLY):
        yield node
        return

    def statement(expr: ir.Expr, written: frozenset[str]) -> ir.Node:
        return ir.Node(expr, node.place, cases=node.cases, writes=written, is_effect=True)

    given, (gradients, variables) = dict(call.keywords), call.args
    counter = frozenset(dataflow.variables(given.get("step")))
    is_named = isinstance(variables, ir.Ref)
    chosen = variables if is_named else weights.some(dataflow.variables(variables), node.place)
    node.code = call.updated(gradients, chosen, rate=None, step=None, decay=None, decayed=None)
    node.hint, node.writes = "gradient", node.writes - counter
    yield statement(
        ir.invoke(ir.Primitive.SET_RATE, given["optimizer"], given["rate"]), node.writes
    )
    if "decay" in given:
        decayed = weights.some(dataflow.variables(given["decayed"]), node.place)
        decay = ir.invoke(ir.Primitive.SET_DECAY, given["optimizer"], given["decay"], decayed)
        yield statement(decay, node.writes)
    yield node
    if counter:
        yield statement(ir.invoke(ir.Primitive.ASSIGN_ADD, given["step"], ir.Const(1)), counter)
