"""Turns a row of calls, each on the one before's result, into a list of layers and a loop."""

from __future__ import annotations

import collections
from collections.abc import Hashable

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Unit
from tpu_compat.porting.ir.origins import Place, Source


def _layer_of(node: ir.Node, unit: Unit) -> ir.Member | None:
    member = ir.member_called(node.code)
    is_layer = (
        member and member in unit.holds and (member.kind is ir.Kind.CLASS or member.kind.is_layer)
    )
    return member if is_layer else None


def _kind(node: ir.Node) -> Hashable:
    call = node.code
    assert isinstance(call, ir.Invoke)
    names = tuple(name for name, _ in call.keywords)
    assert isinstance(call.callee, ir.MemberRef)
    where = node.place.file, node.place.line, call.callee.member.hint
    return where, node.cases, node.width, len(call.args), names


def roll(unit: Unit, passes: dict[ir.Member, Source | None]) -> None:
    """`passes` has, for an inner unit that was one pass of a loop, what that loop counted to."""
    block = unit.block
    uses = collections.Counter(r.node for n in block.nodes for r in dataflow.refs(n.code))
    uses.update(ref.node for ref in dataflow.refs(block.result))
    called = collections.Counter(_layer_of(node, unit) for node in block.nodes)
    rows: list[list[ir.Node]] = []
    for node in block.nodes:
        member = _layer_of(node, unit)
        joins = member and rows and _layer_of(rows[-1][-1], unit) and _follows(rows[-1], node, uses)
        if joins and _is_fresh(member, rows[-1], unit, called):
            rows[-1].append(node)
        else:
            rows.append([node])
    block.nodes = []
    moved: dict[ir.Expr, ir.Expr] = {}
    for row in (part for each in rows for part in _worth_a_loop(each, unit)):
        block.nodes.append(_loop(row, unit, passes) if row[1:] else row[0])
        moved[ir.Ref(row[-1])] = ir.Ref(block.nodes[-1])
    ir.rewrite_block(block, dataflow.replacing(moved))


def _worth_a_loop(row: list[ir.Node], unit: Unit) -> list[list[ir.Node]]:
    """Two unlike stock layers read better under a name each."""
    first, last = (_layer_of(node, unit) for node in (row[0], row[-1]))
    if len(row) == 2 and first and last and first.kind.is_layer and first.args != last.args:
        return [[node] for node in row]
    return [row]


def _is_fresh(
    member: ir.Member | None,
    row: list[ir.Node],
    unit: Unit,
    called: collections.Counter[ir.Member | None],
) -> bool:
    """A row has one layer all along, as where weights are shared, or each layer once."""
    members = [*(_layer_of(node, unit) for node in row), member]
    return len(set(members)) == 1 or all(called[each] == 1 for each in members)


def _carried(first: ir.Node, second: ir.Node) -> list[int] | None:
    """Which argument of `second` each of `first`'s results is. All others must be `first`'s own."""
    before, after = (list(ir.children(node.code))[1:] for node in (first, second))
    results = ir.parts_of(first, first.width or 1)
    if any(after.count(each) != 1 for each in results):
        return None
    places = [after.index(each) for each in results]
    return (
        places
        if all(a == b for at, (a, b) in enumerate(zip(before, after)) if at not in places)
        else None
    )


def _follows(row: list[ir.Node], node: ir.Node, uses: collections.Counter[ir.Node]) -> bool:
    last = row[-1]
    if _kind(last) != _kind(node) or uses[last] != (last.width or 1):
        return False
    places = _carried(last, node)
    return places is not None and (len(row) == 1 or places == _carried(row[0], row[1]))


def _loop(row: list[ir.Node], unit: Unit, passes: dict[ir.Member, Source | None]) -> ir.Node:
    first, last = row[0], row[-1]
    members = [member for node in row if (member := _layer_of(node, unit))]
    places, given = _carried(first, row[1]) or [], list(ir.children(first.code))
    counts = [passes.get(members[0]), *(scope.passes for scope in first.scope.chain()[::-1])]
    count = ir.Lit(
        len(row), "num_layers", next((c for c in counts if c and c.value == len(row)), None)
    )
    starts = tuple(given[1 + at] for at in places)
    is_shared = len(set(members)) == 1
    params = [ir.Node(ir.PARAMETER, first.place, "layer") for _ in range(1 + len(places))]
    if is_shared:
        source: ir.Expr = ir.invoke("range", count)
    else:
        holder = ir.Member(
            ir.Kind.LIST, "", [count, *map(ir.MemberRef, members)], hint=members[0].hint
        )
        holder.weights = {name: "" for each in members for name in each.weights}
        unit.holds = [holder if e is members[0] else e for e in unit.holds if e not in members[1:]]
        source, given[0] = ir.MemberRef(holder), ir.Ref(params[0])
    for at, param in zip(places, params[1:]):
        given[1 + at] = ir.Ref(param)
    call = ir.Node(ir.with_children(first.code, given), first.place, "x", type=first.type)
    body = ir.Block([call], ir.one_or_tuple(ir.parts_of(call, len(places))), params)
    loop = ir.Node(
        ir.ForLoop(body, (source,), starts),
        Place(unit.scope, first.place.file, first.place.line),
        "x",
    )
    loop.cases, loop.type, loop.names, loop.is_pinned = last.cases, last.type, last.names, True
    for start, part in zip(starts, ir.parts_of(loop, len(starts))):
        if (
            isinstance(start, ir.Ref)
            and not start.node.is_parameter
            and (name := naming.author_name(start, unit.scope))
        ):
            loop.names = [(part.path, unit.scope, name), *loop.names]
    loop.writes = frozenset().union(*(node.writes for node in row))
    return loop
