"""Puts statements in an order that keeps every dependency of their ops."""

from __future__ import annotations

from collections.abc import Mapping

from tpu_compat.graph import walk
from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.types import Op


def in_order(
    nodes: list[ir.Node],
    ops: list[Op],
    owners: Mapping[Op, ir.Node],
    also: Mapping[ir.Node, set[ir.Node]],
) -> list[ir.Node]:
    """As near to the order of their making as can be. Each of `ops` follows those it needs.

    `also` has further statements that must precede one.
    """
    own = set(nodes)
    before = {node: {r.node for r in dataflow.refs(node.code)} & own for node in nodes}
    for node, earlier in also.items():
        before[node] |= {each for each in earlier if not _is_its_next_call(node, each)}
    nearest: dict[Op, set[ir.Node]] = {}
    for op in ops:
        above = set().union(*(nearest.get(other, ()) for other in walk.needs(op)))
        if owner := owners.get(op):
            before[owner] |= {each for each in above if not _is_its_next_call(owner, each)}
        nearest[op] = {owner} if owner else above
    return dataflow.topological(sorted(nodes, key=lambda node: node.time), before)


def _is_its_next_call(node: ir.Node, other: ir.Node) -> bool:
    """In training, the fused kernel reads batch norm's statistics and makes no use of them."""
    are_norms = all(ir.member_called(each.code, ir.Kind.BATCH_NORM) for each in (node, other))
    is_same = are_norms and node.writes and node.writes == other.writes
    return other is node or bool(is_same and other.time > node.time)


def read_in_place(block: ir.Block) -> None:
    """Use a variable itself, wherever nothing writes it between the read and the use."""
    current: dict[ir.Node, ir.Var] = {}

    def change(expr: ir.Expr) -> ir.Expr:
        return current.get(expr.node, expr) if isinstance(expr, ir.Ref) and not expr.path else expr

    for node in block.nodes:
        assert node.code is not None
        written = dataflow.writes(node)
        stale = [read for read, variable in current.items() if variable.name in written]
        # A statement's own write comes after its arguments, but one in a branch need not.
        for read in stale if dataflow.blocks(node.code) else ():
            del current[read]
        if not dataflow.blocks(node.code):
            node.code = ir.rewrite(node.code, change)
        for read in stale:
            current.pop(read, None)
        if ir.calls(node.code, ir.Primitive.READ) and isinstance(
            variable := node.code.args[0], ir.Var
        ):
            current[node] = variable
