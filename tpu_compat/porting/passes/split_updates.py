"""Makes statements of their own of what an APPLY does besides: to take a rate, and to count the step."""

from __future__ import annotations

from collections.abc import Iterator

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir.nodes import Const, Expr, Node, Primitive, calls, invoke
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.weights import Weights


def split_updates(program: Program) -> None:
    for step in program.step_blocks:
        step.nodes = [each for node in step.nodes for each in _split(node, program.weights)]


def _split(node: Node, weights: Weights) -> Iterator[Node]:
    if not calls(call := node.code, Primitive.APPLY):
        yield node
        return

    def statement(expr: Expr, written: frozenset[str]) -> Node:
        return Node(expr, node.place, cases=node.cases, writes=written, is_effect=True)

    given, (gradients, variables) = dict(call.keywords), call.args
    counter = frozenset(dataflow.variables(given.get("step")))
    chosen = weights.some(dataflow.variables(variables), node.place)
    node.code = call.updated(gradients, chosen, rate=None, step=None)
    node.hint, node.writes = "gradient", node.writes - counter
    yield statement(invoke(Primitive.SET_RATE, given["optimizer"], given["rate"]), node.writes)
    yield node
    if counter:
        yield statement(invoke(Primitive.ASSIGN_ADD, given["step"], Const(1)), counter)
