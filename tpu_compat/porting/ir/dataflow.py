"""What statements need of each other."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping

from tpu_compat.porting.ir import nodes as ir


def refs(expr: ir.Expr | None) -> list[ir.Ref]:
    return [each for each in ir.walk(expr) if isinstance(each, ir.Ref)]


def refs_in(block: ir.Block) -> list[ir.Ref]:
    return [each for each in ir.walk_block(block) if isinstance(each, ir.Ref)]


def all_nodes(block: ir.Block) -> list[ir.Node]:
    """Its statements, and those of nested blocks."""
    inner = (each for node in block.nodes for each in blocks(node.code))
    return [*block.nodes, *(node for each in inner for node in each.nodes)]


def blocks(expr: ir.Expr | None) -> list[ir.Block]:
    return [each.block for each in ir.walk(expr) if isinstance(each, ir.Func | ir.ForLoop)]


def functions(expr: ir.Expr) -> list[ir.Block]:
    """The blocks of its nested functions, without those that lie inside another."""
    inner = [block for child in ir.children(expr) for block in functions(child)]
    return [expr.block] if isinstance(expr, ir.Func) else inner


def variables(expr: ir.Expr | None) -> list[str]:
    """The variables that it names, in their order."""
    return [each.name for each in ir.walk(expr) if isinstance(each, ir.Var)]


def members(exprs: Iterable[ir.Expr | None], kind: ir.Kind) -> list[ir.Member]:
    found = (e.member for expr in exprs for e in ir.walk(expr) if isinstance(e, ir.MemberRef))
    return [each for each in dict.fromkeys(found) if each.kind is kind]


def reads(expr: ir.Expr | None) -> set[str]:
    """The variables that it touches."""
    names = set()
    for each in ir.walk(expr):
        if isinstance(each, ir.Var):
            names.add(each.name)
        elif isinstance(each, ir.MemberRef):
            names.update(each.member.weights)
    return names


def touches(node: ir.Node) -> frozenset[str]:
    inner = (each.reads for block in blocks(node.code) for each in block.nodes)
    return node.reads.union(reads(node.code), *inner)


def writes(node: ir.Node) -> frozenset[str]:
    return node.writes.union(*(n.writes for block in blocks(node.code) for n in block.nodes))


def has_effect(node: ir.Node) -> bool:
    inner = (each for block in blocks(node.code) for each in block.nodes)
    return any(each.writes or each.is_effect for each in (node, *inner))


def is_pinned(node: ir.Node) -> bool:
    inner = (each for block in blocks(node.code) for each in block.nodes)
    return any(each.is_pinned or each.writes for each in (node, *inner))


def ancestors(roots: Iterable[ir.Node]) -> set[ir.Node]:
    """The roots, and all statements whose values they need."""
    found: set[ir.Node] = set()
    todo = list(roots)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo.extend(ref.node for ref in refs(node.code))
    return found


def descendants(roots: Iterable[ir.Node], nodes: list[ir.Node]) -> set[ir.Node]:
    """The roots, and those of `nodes` that need their values."""
    found = set(roots)
    for node in nodes:
        if any(ref.node in found for ref in refs(node.code)):
            found.add(node)
    return found


def prune(block: ir.Block) -> None:
    """Drop the statements that neither the result nor an effect needs."""
    nested = [each.block for each in ir.walk_block(block) if isinstance(each, ir.Func | ir.ForLoop)]
    for inner in reversed(nested):
        _prune_one(inner)
    _prune_one(block)


def _prune_one(block: ir.Block) -> None:
    needed = {ref.node for ref in refs(block.result)}
    for node in reversed(block.nodes):
        if node in needed or has_effect(node):
            needed.add(node)
            needed.update(ref.node for ref in refs(node.code))
    block.nodes = [node for node in block.nodes if node in needed]


def predecessors(nodes: list[ir.Node]) -> dict[ir.Node, set[ir.Node]]:
    """For each: those whose values it needs, and those that must touch a variable before it."""
    own = set(nodes)
    before: dict[ir.Node, set[ir.Node]] = {}
    readers: dict[str, list[ir.Node]] = {}
    writer: dict[str, ir.Node] = {}
    for node in nodes:
        before[node] = {ref.node for ref in refs(node.code)} & own
        written = writes(node) | ({"<effects>"} if node.is_effect else set())
        for name in touches(node) | written:
            before[node].update([writer[name]] if name in writer else ())
            if name in written:
                before[node].update(readers.pop(name, ()))
                writer[name] = node
            else:
                readers.setdefault(name, []).append(node)
    return before


def free_refs(nodes: Collection[ir.Node], result: ir.Expr | None = None) -> list[ir.Ref]:
    """What they take from other statements, in the order of first use."""
    exprs = [*(node.code for node in nodes), result]
    inner = {n for expr in exprs for block in blocks(expr) for n in (*block.nodes, *block.params)}
    own = inner.union(nodes)
    return list(dict.fromkeys(ref for e in exprs for ref in refs(e) if ref.node not in own))


def replacing(new: Mapping[ir.Expr, ir.Expr]) -> Callable[[ir.Expr], ir.Expr]:
    """A change for rewrite(). A Ref to a part of a replaced value follows it."""

    def change(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Ref):
            for length in range(len(expr.path), -1, -1):
                if (found := new.get(ir.Ref(expr.node, expr.path[:length]))) is not None:
                    return ir.follow(found, expr.path[length:])
        return new.get(expr, expr) if isinstance(expr, ir.Var | ir.MemberRef) else expr

    return change


def copied(block: ir.Block, copies: dict[ir.Node, ir.Node]) -> ir.Block:
    """`copies` has the statements that stand for others already, and gets the new ones."""

    def changed(expr: ir.Expr) -> ir.Expr:
        if isinstance(expr, ir.Func):
            return ir.Func(copied(expr.block, copies), expr.name, expr.decorator)
        if isinstance(expr, ir.Ref):
            return ir.Ref(copies.get(expr.node, expr.node), expr.path)
        return ir.with_children(expr, [changed(each) for each in ir.children(expr)])

    for node in [*block.params, *block.nodes]:
        twin = copies.setdefault(node, copy.copy(node))
        twin.code = changed(node.code)
    params, nodes = ([copies[node] for node in each] for each in (block.params, block.nodes))
    return ir.Block(nodes, block.result and changed(block.result), params)


class Cycle(Exception):
    """These statements each need another of them to run first."""

    def __init__(self, nodes: list[ir.Node]) -> None:
        super().__init__()
        self.nodes = nodes


def topological(nodes: list[ir.Node], before: Mapping[ir.Node, set[ir.Node]]) -> list[ir.Node]:
    """The statements in the given order, but for those that a statement pulls ahead of itself."""
    rank = {node: at for at, node in enumerate(nodes)}
    done: dict[ir.Node, None] = {}
    path: dict[ir.Node, None] = {}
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
