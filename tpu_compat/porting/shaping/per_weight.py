"""Finds what a step does to each weight, so that it can be done in loops over the weights."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

from tpu_compat.porting.code import dataflow
from tpu_compat.porting.code.expressions import (
    Block,
    Choice,
    Each,
    Expr,
    Func,
    Invoke,
    Lit,
    Node,
    Of,
    Ref,
    Var,
    children,
    code,
    invoke,
    is_list,
    listed,
    rewrite,
    rewrite_block,
    walk,
)
from tpu_compat.porting.shaping.regions import TAPES
from tpu_compat.porting.shaping.weight_loop import COPY, WeightLoop, Weights
from tpu_compat.porting.tracing.records import Place

# Tags of calls whose first argument lists something for each weight. To an unordered one, such as a
# sum, the order means nothing. A parallel one returns such a list, or pairs it with the weights.
UNORDERED, PARALLEL = "unordered", "parallel"
# The weight that each entry of such a list belongs to.
_Owners = list[str | None]


def roll(block: Block, weights: Weights, weights_alone: bool = False) -> None:
    """With `weights_alone`, only what is computed from a weight and nothing else: its penalty."""
    _Roller(weights, weights_alone).roll(block)
    places: dict[str | Of, str] = {Of(name): f"[{at}]" for at, name in enumerate(weights.names)}

    def indexed(expr: Expr) -> Expr:
        if not isinstance(expr, Ref):
            return expr
        return Ref(expr.node, tuple(places.get(step, step) for step in expr.path))

    rewrite_block(block, indexed)
    for node in dataflow.all_nodes(block):
        if node.tag == COPY:
            rewrite_block(block, dataflow.replacing({Ref(node): node.code}))
    dataflow.prune(block)


def share_repeats(block: Block) -> None:
    """An optimizer builds its scalars anew for each weight. Keep one of each."""
    seen: dict[Expr, Node] = {}
    moved: dict[Expr, Expr] = {}
    for node in block.nodes:
        node.code = rewrite(node.code, dataflow.replacing(moved))
        for inner in _functions(node.code):
            share_repeats(inner)
        if written := dataflow.writes(node):
            seen = {known: by for known, by in seen.items() if not dataflow.touches(by) & written}
        elif not dataflow.is_pinned(node) and seen.setdefault(node.code, node) is not node:
            if seen[node.code].cases == node.cases:
                moved[Ref(node)] = Ref(seen[node.code])
    block.result = block.result and rewrite(block.result, dataflow.replacing(moved))
    dataflow.prune(block)


def _functions(expr: Expr) -> list[Block]:
    """Without those that lie inside another."""
    inner = [block for child in children(expr) for block in _functions(child)]
    return [expr.block] if isinstance(expr, Func) else inner


def _replace(nodes: Iterable[Node], block: Block, moved: Mapping[Expr, Expr]) -> None:
    change = dataflow.replacing(moved)
    for node in nodes:
        node.code = rewrite(node.code, change)
    block.result = block.result and rewrite(block.result, change)


def _with_first(call: Invoke, first: Expr) -> Invoke:
    return Invoke(call.callee, (first, *call.args[1:]), call.keywords)


class _Roller:
    """Goes through a block, and gathers the statements that belong to one weight into runs."""

    def __init__(self, weights: Weights, weights_alone: bool) -> None:
        self._weights, self._alone = weights, weights_alone
        # The weight that a value belongs to, as far as can be said before any loop is made.
        self._foreseen: dict[Ref, str] = {}
        self._lists: dict[Node, _Owners] = {}
        # For each entry of those lists: the call that takes it.
        self._takers: dict[Node, Node] = {}

    def roll(self, block: Block) -> None:
        block.nodes = [each for node in block.nodes for each in self._with_entries(node)]
        before = dataflow.predecessors(block.nodes)
        todo, done = collections.deque(block.nodes), []
        run: dict[Node, str] = {}
        while todo:
            node = todo[0]
            owner = self._foreseen[Ref(node)] if node in self._takers else self._owner(node, run)
            waits = {run[earlier] for earlier in before[node] if earlier in run}
            is_other_mode = owner and run and next(iter(run)).cases != node.cases
            if waits - {owner} or is_other_mode:
                done += self._close(run, todo, block)
                run = {}
            elif owner:
                run[todo.popleft()] = owner
            else:  # it needs nothing of the run, and so goes before the loop
                done.append(todo.popleft())
                self._finish(node, todo, block)
        block.nodes = done + self._close(run, todo, block)

    def _mentioned(self, expr: Expr, run: Mapping[Node, str] | None) -> set[str | None]:
        """The weights that it has to do with. None stands for anything else that varies."""
        found: set[str | None] = set()
        for each in walk(expr):
            if isinstance(each, Var):
                found.add(self._weights.owner_of(each.name))
            elif isinstance(each, Ref):
                owners = [step.weight for step in each.path if isinstance(step, Of)]
                wholes = Ref(each.node), Ref(each.node, each.path[:2])
                known = map(self._foreseen.get, wholes) if run is None else [run.get(each.node)]
                found.add(next(filter(None, [*known, *owners]), None))
        return found

    def _owner(self, node: Node, run: Mapping[Node, str] | None) -> str | None:
        found = self._mentioned(node.code, run)
        if any(isinstance(each, Func | Each | Choice) for each in walk(node.code)):
            return None
        if node.tag in (*TAPES, PARALLEL) or (self._alone and None in found):
            return None
        found.discard(None)
        owner = found.pop() if len(found) == 1 else None
        return owner if all(self._weights.owner_of(name) == owner for name in node.writes) else None

    def _with_entries(self, node: Node) -> list[Node]:
        """Give each entry of a list a statement, so that the loop before it can make that list."""
        call = node.code
        if not (isinstance(call, Invoke) and (owners := self._listed_owners(node, call))):
            if owner := self._owner(node, None):
                self._foreseen[Ref(node)] = owner
            return [node]
        items, entries = list(children(call.args[0])), []
        place = Place(
            node.scope, "", -len(self._lists) - 1
        )  # of its own, so that only these pair up
        for at, owner in enumerate(owners):
            if owner:
                entries.append(entry := Node(items[at], place, node.hint, node.time, node.cases))
                self._takers[entry], items[at] = node, Ref(entry)
                self._foreseen[Ref(entry)] = self._foreseen[Ref(node, ("[0]", f"[{at}]"))] = owner
        node.code, self._lists[node] = _with_first(call, listed(items)), owners
        node.reads = node.reads.union(*map(dataflow.touches, entries))
        return [*entries, node]

    def _listed_owners(self, node: Node, call: Invoke) -> _Owners | None:
        if node.tag not in (UNORDERED, PARALLEL) or not is_list(call.args[0]):
            return None
        items = children(call.args[0])
        owners = [next(iter(each)) if len(each) == 1 else None for each in self._sources(items)]
        named = [each for each in owners if each]
        if len(set(named)) < max(len(named), 2 if node.tag == UNORDERED else 1):
            return None
        is_whole = all(owner or item == Lit(None) for owner, item in zip(owners, items))
        return owners if is_whole or node.tag == UNORDERED else None

    def _sources(self, items: Iterable[Expr]) -> list[set[str | None]]:
        return [self._mentioned(each, None) for each in items]

    def _finish(self, node: Node, later: Iterable[Node], block: Block) -> None:
        """A statement that stays outside the loops."""
        for inner in _functions(node.code):
            self.roll(inner)
        if (owners := self._lists.get(node)) is None or not isinstance(call := node.code, Invoke):
            return
        items = children(call.args[0])
        entries = [item for item, owner in zip(items, owners) if owner and isinstance(item, Ref)]
        loop = entries[0].node
        whole: Expr = Ref(loop, entries[0].path[:-1])
        if any(Ref(each.node, each.path[:-1]) != whole for each in entries):
            if node.tag == UNORDERED:
                return
            by_owner = dict(zip(owners, items))  # unlike entries went into several lists
            whole = listed(by_owner.get(name, Lit(None)) for name in self._weights.names)
        if node.tag == PARALLEL:
            results = {at: Ref(node, ("[0]", Of(each))) for at, each in enumerate(owners) if each}
            _replace(
                later, block, {Ref(node, ("[0]", f"[{at}]")): new for at, new in results.items()}
            )
        else:
            has_gaps = len(entries) < len(self._weights.names) and not getattr(
                loop.code, "only", None
            )
            whole = invoke("without_none", whole) if has_gaps else whole
            if others := [item for item, owner in zip(items, owners) if not owner]:
                whole = code("[" + "{}, " * len(others) + "*{}]", *others, whole)
        node.code = _with_first(call, code(node.wraps, whole))

    def _close(self, run: dict[Node, str], later: Iterable[Node], block: Block) -> list[Node]:
        if len(set(run.values())) < 2 and self._takers.keys().isdisjoint(run):
            return [*run]
        used = (ref.node for ref in dataflow.free_refs([*later], block.result))
        exits = [node for node in dict.fromkeys(used) if node in run]
        may_skip = all(
            node in self._takers and self._takers[node].tag == UNORDERED for node in exits
        )
        loop, moved = WeightLoop(self._weights, run).build(exits, may_skip)
        _replace(later, block, moved)
        return [loop]
