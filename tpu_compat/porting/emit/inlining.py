"""Decides which values need no name of their own."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping

from tpu_compat.porting.emit.primitives import Fence
from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Scope

# An expression with more leaves than this gets a line of its own.
_MOST_LEAVES = 8


def _uses(block: ir.Block) -> dict[ir.Node, list[int]]:
    """The turns at which each value is read. A read in a nested function counts twice."""
    turns: dict[ir.Node, list[int]] = collections.defaultdict(list)
    for at, expr in enumerate([*(node.code for node in block.nodes), block.result]):
        nested = {ref.node for inner in dataflow.blocks(expr) for ref in dataflow.refs_in(inner)}
        for ref in dataflow.refs(expr):
            turns[ref.node] += [at] * (1 + (ref.node in nested))
    return turns


def inlined(block: ir.Block, scope: Scope | None, kept: Collection[ir.Node]) -> set[ir.Node]:
    """The statements that the author did not name, and that go into the one place that uses them."""
    uses, end = _uses(block), len(block.nodes)
    written = [dataflow.writes(node) for node in block.nodes]
    fences = [at for at, node in enumerate(block.nodes) if isinstance(node.code, Fence)]
    names = {
        node: next((name for _, each, name in node.names if scope in (each, None)), "")
        for node in block.nodes
    }
    # One name for several results was a loop's variable, and says nothing about any of them.
    returned = collections.Counter(names[node] for node in block.nodes if uses[node] == [end])
    sizes: dict[ir.Node, int] = {}
    due: dict[ir.Node, int] = {}  # the turn by which it must have been computed
    pinned: set[ir.Node] = set()
    for at, node in enumerate(block.nodes):
        if len(uses[node]) != 1 or node.comment or node.is_effect or node in kept:
            continue
        [user], read = uses[node], dataflow.touches(node)
        inner = [ref.node for ref in dataflow.refs(node.code)]
        is_pinned = dataflow.is_pinned(node) or not pinned.isdisjoint(inner)
        if is_pinned:
            limit = at + 1 if _surely_runs(block, at + 1, node) else at
        else:
            changes = [turn for turn in range(at + 1, end) if written[turn] & read]
            later = [turn for turn in fences if turn > at]
            limit = min([end, *changes, *later, *(due[each] for each in inner if each in due)])
        size = _leaves(node.code, sizes)
        is_named = bool(names[node]) and not (user == end and returned[names[node]] > 1)
        is_result = user == end and isinstance(block.result, ir.Ref)
        fits = is_result or (size <= _MOST_LEAVES and not is_named)
        if user < end and _has_long_list(node.code) and _has_long_list(block.nodes[user].code):
            continue
        if fits and user <= limit and not _needs_lines(node.code, is_result):
            sizes[node], due[node] = size, limit
            pinned.update([node] * is_pinned)
    return set(sizes)


def _leaves(expr: ir.Expr, inlined: Mapping[ir.Node, int]) -> int:
    """A subscript's colons, axes and Nones do not count."""
    parts = [*ir.walk(expr)]
    marks = [
        e
        for p in parts
        if isinstance(p, ir.Index | ir.Slice)
        for e in p.args
        if isinstance(e, ir.Const)
    ]
    counts = (
        inlined.get(e.node, 1) if isinstance(e, ir.Ref) else not ir.children(e) for e in parts
    )
    return sum(counts) - len(marks)


def _surely_runs(block: ir.Block, turn: int, node: ir.Node) -> bool:
    """Whether the statement at that turn evaluates all its parts, whenever `node` runs."""
    user = block.nodes[turn] if turn < len(block.nodes) else None
    parts = ir.walk(user.code if user else block.result)
    if any(isinstance(each, ir.Choice | ir.ForLoop | ir.Func) for each in parts):
        return False
    return not user or user.cases == node.cases or not (user.cases and node.cases)


def _has_long_list(expr: ir.Expr) -> bool:
    """Two calls with a shape or a permutation each are hard to read as one."""
    return isinstance(expr, ir.Invoke) and any(
        isinstance(e, ir.List) and len(ir.children(e)) > 3 for e in expr.args
    )


def _needs_lines(expr: ir.Expr, is_result: bool) -> bool:
    kinds = ir.ForLoop if isinstance(expr, ir.Invoke) and is_result else ir.ForLoop | ir.Func
    return any(isinstance(each, kinds) for each in ir.walk(expr))


def overwritten(block: ir.Block) -> dict[ir.Node, tuple[ir.Ref, ir.Ref]]:
    """`a = f(b) if test else b` reads better as `if test: b = f(b)`. For each such choice, both."""
    uses, turns = _uses(block), {node: at for at, node in enumerate(block.nodes)}
    found = {}
    for node in block.nodes:
        options = node.code.options if isinstance(node.code, ir.Choice) else ()
        for (cases, new), (_, old) in (options, options[::-1]) if len(options) == 2 else ():
            if not (isinstance(new, ir.Ref) and isinstance(old, ir.Ref)):
                continue
            if new.path or new.node.cases != cases or not {new.node, old.node} <= turns.keys():
                continue
            later = [turn for turn in uses[old.node] if turn > turns[new.node]]
            if later == uses[new.node] == [turns[node]] and turns[old.node] < turns[new.node]:
                found[node] = new, old
    return found


def last_uses(block: ir.Block, moved: Collection[ir.Node] = ()) -> dict[ir.Node, int]:
    """The turn at which each value is read for the last time, once `moved` are inlined."""
    lives = {ref.node: len(block.nodes) for ref in dataflow.refs(block.result)}
    for at, node in reversed(list(enumerate(block.nodes))):
        # A nested function may be called for as long as its name lives.
        turn = lives.get(node, at) if node in moved or isinstance(node.code, ir.Func) else at
        if any(isinstance(each, ir.Func) and each.decorator for each in ir.walk(node.code)):
            turn = len(block.nodes) + 1  # a custom gradient runs after this function has returned
        for ref in dataflow.refs(node.code):
            lives[ref.node] = max(lives.get(ref.node, -1), turn)
    return lives
