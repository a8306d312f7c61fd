"""Puts statements in an order that keeps every dependency of their ops."""

from __future__ import annotations

from collections.abc import Mapping

from tpu_compat.graph import walk
from tpu_compat.porting.code import dataflow
from tpu_compat.porting.code.expressions import Block, Expr, Node, Ref, Var, rewrite
from tpu_compat.types import Op

# The tag of a statement that keeps a variable's present value.
READ = "read"
NORMALIZATION = "normalization"


class Cycle(Exception):
    """These statements each stand for several ops, between which another's must run."""

    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.nodes = nodes


def in_order(
    nodes: list[Node], ops: list[Op], owners: Mapping[Op, Node], also: Mapping[Node, set[Node]]
) -> list[Node]:
    """As near to the order of their making as can be. Each of `ops` follows those it needs.

    `also` has further statements that must precede one.
    """
    own = set(nodes)
    before = {node: {r.node for r in dataflow.refs(node.code)} & own for node in nodes}
    for node, earlier in also.items():
        before[node] |= {each for each in earlier if not _is_its_next_call(node, each)}
    nearest: dict[Op, set[Node]] = {}
    for op in ops:
        above = set().union(*(nearest.get(other, ()) for other in walk.needs(op)))
        if owner := owners.get(op):
            before[owner] |= {each for each in above if not _is_its_next_call(owner, each)}
        nearest[op] = {owner} if owner else above
    return topological(sorted(nodes, key=lambda node: node.time), before)


def _is_its_next_call(node: Node, other: Node) -> bool:
    """In training, the fused kernel reads batch norm's statistics and makes no use of them."""
    is_same = node.tag == other.tag == NORMALIZATION and node.writes and node.writes == other.writes
    return other is node or bool(is_same and other.time > node.time)


def topological(nodes: list[Node], before: Mapping[Node, set[Node]]) -> list[Node]:
    """In the given order, but for those that a statement pulls ahead of itself."""
    rank = {node: at for at, node in enumerate(nodes)}
    done: dict[Node, None] = {}
    path: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(nodes)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = path.pop(node)
        elif node in path:
            raise Cycle([*path][[*path].index(node) :])
        elif node not in done:
            path[node] = None
            stack.append((node, True))
            stack += [(n, False) for n in sorted(before[node], key=rank.__getitem__, reverse=True)]
    return list(done)


def read_in_place(block: Block) -> None:
    """Use a variable itself, wherever nothing writes it between the read and the use."""
    current: dict[Node, Var] = {}

    def change(expr: Expr) -> Expr:
        return current.get(expr.node, expr) if isinstance(expr, Ref) and not expr.path else expr

    for node in block.nodes:
        assert node.code is not None
        written = dataflow.writes(node)
        stale = [read for read, variable in current.items() if variable.name in written]
        # A statement's own write comes after its arguments, but one in a branch need not.
        for read in stale if dataflow.blocks(node.code) else ():
            del current[read]
        if not dataflow.blocks(node.code):
            node.code = rewrite(node.code, change)
        for read in stale:
            current.pop(read, None)
        if node.tag == READ:
            [current[node]] = [e for e in dataflow.walk(node.code) if isinstance(e, Var)]
