"""What statements need of each other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from tpu_compat.porting.code.expressions import (
    Block,
    Each,
    Expr,
    Func,
    Node,
    Part,
    Ref,
    Var,
    follow,
    walk,
    walk_block,
)

# Tags of the statements that begin and end the `with` block of a tape.
FENCES = OPENS, CLOSES = "opens", "closes"
# Tags of statements that stay although nothing uses their values.
EFFECTS = ("effect", *FENCES)


def refs(expr: Expr | None) -> list[Ref]:
    return [each for each in walk(expr) if isinstance(each, Ref)]


def refs_in(block: Block) -> list[Ref]:
    return [each for each in walk_block(block) if isinstance(each, Ref)]


def all_nodes(block: Block) -> list[Node]:
    """Those of nested blocks too."""
    inner = (each for node in block.nodes for each in blocks(node.code))
    return [*block.nodes, *(node for each in inner for node in each.nodes)]


def blocks(expr: Expr | None) -> list[Block]:
    return [each.block for each in walk(expr) if isinstance(each, Func | Each)]


def reads(expr: Expr | None) -> set[str]:
    """The variables that it touches."""
    names = set()
    for each in walk(expr):
        if isinstance(each, Var):
            names.add(each.name)
        elif isinstance(each, Part):
            names.update(each.member.weights)
    return names


def touches(node: Node) -> frozenset[str]:
    inner = (each.reads for block in blocks(node.code) for each in block.nodes)
    return node.reads.union(reads(node.code), *inner)


def writes(node: Node) -> frozenset[str]:
    return node.writes.union(*(n.writes for block in blocks(node.code) for n in block.nodes))


def has_effect(node: Node) -> bool:
    inner = (each for block in blocks(node.code) for each in block.nodes)
    return any(each.writes or each.tag in EFFECTS for each in (node, *inner))


def is_pinned(node: Node) -> bool:
    inner = (each for block in blocks(node.code) for each in block.nodes)
    return any(each.is_pinned or each.writes for each in (node, *inner))


def ancestors(roots: Iterable[Node]) -> set[Node]:
    """The roots too."""
    found: set[Node] = set()
    todo = list(roots)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo.extend(ref.node for ref in refs(node.code))
    return found


def prune(block: Block) -> None:
    """Drop the statements that neither the result nor an effect needs."""
    nested = [each.block for each in walk_block(block) if isinstance(each, Func | Each)]
    for inner in reversed(nested):
        _prune_one(inner)
    _prune_one(block)


def _prune_one(block: Block) -> None:
    needed = {ref.node for ref in refs(block.result)}
    for node in reversed(block.nodes):
        if node in needed or has_effect(node):
            needed.add(node)
            needed.update(ref.node for ref in refs(node.code))
    block.nodes = [node for node in block.nodes if node in needed]


def predecessors(nodes: list[Node]) -> dict[Node, set[Node]]:
    """For each: those whose values it needs, and those that must touch a variable before it."""
    own = set(nodes)
    before: dict[Node, set[Node]] = {}
    readers: dict[str, list[Node]] = {}
    writer: dict[str, Node] = {}
    for node in nodes:
        before[node] = {ref.node for ref in refs(node.code)} & own
        written = writes(node) | ({"<effects>"} if node.tag == "effect" else set())
        for name in touches(node) | written:
            before[node].update([writer[name]] if name in writer else ())
            if name in written:
                before[node].update(readers.pop(name, ()))
                writer[name] = node
            else:
                readers.setdefault(name, []).append(node)
    return before


def free_refs(nodes: Collection[Node], result: Expr | None = None) -> list[Ref]:
    """What they take from other statements, in the order of first use."""
    exprs = [*(node.code for node in nodes), result]
    inner = {n for expr in exprs for block in blocks(expr) for n in (*block.nodes, *block.params)}
    own = inner.union(nodes)
    return list(dict.fromkeys(ref for e in exprs for ref in refs(e) if ref.node not in own))


def replacing(new: Mapping[Expr, Expr]) -> Callable[[Expr], Expr]:
    """For rewrite(). A Ref to a part of a replaced value follows it."""

    def change(expr: Expr) -> Expr:
        if isinstance(expr, Ref):
            for length in range(len(expr.path), -1, -1):
                if (found := new.get(Ref(expr.node, expr.path[:length]))) is not None:
                    return follow(found, expr.path[length:])
        return new.get(expr, expr) if isinstance(expr, Var | Part) else expr

    return change
