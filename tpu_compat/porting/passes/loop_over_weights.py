"""Finds what a step does to each weight, so that it can be done in loops over the weights."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir.nodes import (
    Block,
    Choice,
    Expr,
    ForLoop,
    Func,
    Invoke,
    List,
    ListUse,
    Lit,
    Node,
    Operator,
    Primitive,
    Ref,
    Var,
    WeightIndex,
    calls,
    children,
    invoke,
    listed,
    rewrite,
    rewrite_block,
    walk,
)
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.program import LOSS, Program
from tpu_compat.porting.ir.types import PER_WEIGHT, UNKNOWN, TupleType
from tpu_compat.porting.ir.weights import STEP, Weights
from tpu_compat.porting.passes.weight_loop import WeightLoop

# For a list with something of each weight's: the weight that each entry belongs to.
_Owners = list[str | None]


def loop_over_weights(program: Program) -> None:
    """In the loss, it takes only what is computed from a weight and nothing else: its penalty."""
    loss = program.functions[LOSS]
    read = {name for node in loss.nodes for name in dataflow.reads(node.code)}
    _roll(loss, program.order.covering(read.intersection(program.order.paths) - {STEP}), True)
    for step in program.step_blocks:
        _roll(step, program.weights, False)


def _roll(block: Block, weights: Weights, weights_alone: bool) -> None:
    roller = _Roller(weights, weights_alone)
    roller.roll(block)
    places: dict[Hashable, int] = {WeightIndex(name): at for at, name in enumerate(weights.names)}

    def indexed(expr: Expr) -> Expr:
        if not isinstance(expr, Ref):
            return expr
        return Ref(expr.node, tuple(places.get(step, step) for step in expr.path))

    rewrite_block(block, indexed)
    for node in roller.copies:
        rewrite_block(block, dataflow.replacing({Ref(node): node.code}))
    dataflow.prune(block)


def _list_use(node: Node) -> ListUse | None:
    callee = node.code.callee if isinstance(node.code, Invoke) else None
    return ListUse.PARALLEL if callee is Primitive.APPLY else getattr(callee, "list_use", None)


def _replace(nodes: Iterable[Node], block: Block, moved: Mapping[Expr, Expr]) -> None:
    change = dataflow.replacing(moved)
    for node in nodes:
        node.code = rewrite(node.code, change)
    block.result = block.result and rewrite(block.result, change)


class _Roller:
    """Goes through a block, and gathers the statements that belong to one weight into runs."""

    def __init__(self, weights: Weights, weights_alone: bool) -> None:
        self._weights, self._alone = weights, weights_alone
        # The weight that a value belongs to, as far as can be said before any loop is made.
        self._foreseen: dict[Ref, str] = {}
        self._lists: dict[Node, _Owners] = {}
        # For each entry of those lists: the call that takes it.
        self._takers: dict[Node, Node] = {}
        self.copies: list[Node] = []  # of lists, which need no statement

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
                owners = [step.weight for step in each.path if isinstance(step, WeightIndex)]
                wholes = Ref(each.node), Ref(each.node, each.path[:2])
                known = map(self._foreseen.get, wholes) if run is None else [run.get(each.node)]
                found.add(next(filter(None, [*known, *owners]), None))
        return found

    def _owner(self, node: Node, run: Mapping[Node, str] | None) -> str | None:
        found = self._mentioned(node.code, run)
        if any(isinstance(each, Func | ForLoop | Choice) for each in walk(node.code)):
            return None
        if _list_use(node) is ListUse.PARALLEL or Primitive.GRADIENT in walk(node.code):
            return None
        if self._alone and None in found:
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
                self._foreseen[Ref(entry)] = self._foreseen[Ref(node, (0, at))] = owner
        node.code, self._lists[node] = call.updated(listed(items)), owners
        node.reads = node.reads.union(*map(dataflow.touches, entries))
        return [*entries, node]

    def _listed_owners(self, node: Node, call: Invoke) -> _Owners | None:
        if not _list_use(node) or not isinstance(call.args[0], List):
            return None
        items = children(call.args[0])
        owners = [next(iter(each)) if len(each) == 1 else None for each in self._sources(items)]
        named = [each for each in owners if each]
        if len(set(named)) < max(len(named), 2 if _list_use(node) is ListUse.UNORDERED else 1):
            return None
        is_whole = all(owner or item == Lit(None) for owner, item in zip(owners, items))
        return owners if is_whole or _list_use(node) is ListUse.UNORDERED else None

    def _sources(self, items: Iterable[Expr]) -> list[set[str | None]]:
        return [self._mentioned(each, None) for each in items]

    def _finish(self, node: Node, later: Iterable[Node], block: Block) -> None:
        """Have a statement that stays outside the loops take their list, in place of its entries."""
        for inner in dataflow.functions(node.code):
            self.roll(inner)
        if (owners := self._lists.get(node)) is None or not isinstance(call := node.code, Invoke):
            return
        items = children(call.args[0])
        entries = [item for item, owner in zip(items, owners) if owner and isinstance(item, Ref)]
        loop = entries[0].node
        whole: Expr = Ref(loop, entries[0].path[:-1])
        if any(Ref(each.node, each.path[:-1]) != whole for each in entries):
            if _list_use(node) is ListUse.UNORDERED:
                return
            by_owner = dict(zip(owners, items))  # unlike entries went into several lists
            whole = listed(by_owner.get(name, Lit(None)) for name in self._weights.names)
        if calls(call, Primitive.APPLY):
            is_whole = call.args[1] == self._weights.code
            whole = whole if is_whole else invoke("without_none", whole)
        elif _list_use(node) is ListUse.PARALLEL:
            node.type = TupleType((PER_WEIGHT, *[UNKNOWN] * (node.width - 1)))
            results = {
                at: Ref(node, (0, WeightIndex(each))) for at, each in enumerate(owners) if each
            }
            _replace(later, block, {Ref(node, (0, at)): new for at, new in results.items()})
        else:
            has_gaps = len(entries) < len(self._weights.names) and not getattr(
                loop.code, "only", None
            )
            whole = invoke("without_none", whole) if has_gaps else whole
            if others := [item for item, owner in zip(items, owners) if not owner]:
                whole = listed([*others, Operator((whole,), "*")])
        node.code = call.updated(whole)

    def _close(self, run: dict[Node, str], later: Iterable[Node], block: Block) -> list[Node]:
        if len(set(run.values())) < 2 and self._takers.keys().isdisjoint(run):
            return [*run]
        used = (ref.node for ref in dataflow.free_refs([*later], block.result))
        exits = [node for node in dict.fromkeys(used) if node in run]
        may_skip = all(
            node in self._takers and _list_use(self._takers[node]) is ListUse.UNORDERED
            for node in exits
        )
        loop, moved = WeightLoop(self._weights, run).build(exits, may_skip)
        _replace(later, block, moved)
        self.copies += [loop] * (not isinstance(loop.code, ForLoop))
        return [loop]
