"""Finds what a step does to each weight, so that it can be done in loops over the weights."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place
from tpu_compat.porting.ir.program import LOSS, Program
from tpu_compat.porting.ir.types import PER_WEIGHT, UNKNOWN, TupleType
from tpu_compat.porting.ir.weights import STEP, Weights
from tpu_compat.porting.passes.weight_loop import WeightLoop

# For a list with something of each weight's: the weight that each entry belongs to.
_Owners = list[str | None]


def loop_over_weights(program: Program) -> None:
    """In the loss, it takes only what is computed from a weight and nothing else: its penalty."""
    if loss := program.functions.get(LOSS):
        read = {name for node in loss.nodes for name in dataflow.reads(node.code)}
        _roll(loss, program.order.covering(read.intersection(program.order.paths) - {STEP}), True)
    for step in program.step_blocks:
        _roll(step, program.weights, False)


def _roll(block: ir.Block, weights: Weights, weights_alone: bool) -> None:
    roller = _Roller(weights, weights_alone)
    roller.roll(block)
    places: dict[Hashable, int] = {
        ir.WeightIndex(name): at for at, name in enumerate(weights.names)
    }

    def indexed(expr: ir.Expr) -> ir.Expr:
        if not isinstance(expr, ir.Ref):
            return expr
        return ir.Ref(expr.node, tuple(places.get(step, step) for step in expr.path))

    ir.rewrite_block(block, indexed)
    for node in roller.copies:
        ir.rewrite_block(block, dataflow.replacing({ir.Ref(node): node.code}))
    dataflow.prune(block)


def _list_use(node: ir.Node) -> ir.ListUse | None:
    callee = node.code.callee if isinstance(node.code, ir.Invoke) else None
    return (
        ir.ListUse.PARALLEL if callee is ir.Primitive.APPLY else getattr(callee, "list_use", None)
    )


def _replace(nodes: Iterable[ir.Node], block: ir.Block, moved: Mapping[ir.Expr, ir.Expr]) -> None:
    change = dataflow.replacing(moved)
    for node in nodes:
        node.code = ir.rewrite(node.code, change)
    block.result = block.result and ir.rewrite(block.result, change)


class _Roller:
    """Goes through a block, and gathers the statements that belong to one weight into runs."""

    def __init__(self, weights: Weights, weights_alone: bool) -> None:
        self._weights, self._alone = weights, weights_alone
        # The weight that a value belongs to, as far as can be said before any loop is made.
        self._foreseen: dict[ir.Ref, str] = {}
        self._lists: dict[ir.Node, _Owners] = {}
        # For each entry of those lists: the call that takes it.
        self._takers: dict[ir.Node, ir.Node] = {}
        self.copies: list[ir.Node] = []  # of lists, which need no statement

    def roll(self, block: ir.Block) -> None:
        block.nodes = [each for node in block.nodes for each in self._with_entries(node)]
        before = dataflow.predecessors(block.nodes)
        todo, done = collections.deque(block.nodes), []
        run: dict[ir.Node, str] = {}
        while todo:
            node = todo[0]
            owner = self._foreseen[ir.Ref(node)] if node in self._takers else self._owner(node, run)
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

    def _mentioned(self, expr: ir.Expr, run: Mapping[ir.Node, str] | None) -> set[str | None]:
        """The weights that it has to do with. None stands for anything else that varies."""
        found: set[str | None] = set()
        for each in ir.walk(expr):
            if isinstance(each, ir.Var):
                found.add(self._weights.owner_of(each.name))
            elif isinstance(each, ir.Ref):
                owners = [step.weight for step in each.path if isinstance(step, ir.WeightIndex)]
                wholes = ir.Ref(each.node), ir.Ref(each.node, each.path[:2])
                known = map(self._foreseen.get, wholes) if run is None else [run.get(each.node)]
                found.add(next(filter(None, [*known, *owners]), None))
        return found

    def _owner(self, node: ir.Node, run: Mapping[ir.Node, str] | None) -> str | None:
        found = self._mentioned(node.code, run)
        if any(isinstance(each, ir.Func | ir.ForLoop | ir.Choice) for each in ir.walk(node.code)):
            return None
        if _list_use(node) is ir.ListUse.PARALLEL or ir.Primitive.GRADIENT in ir.walk(node.code):
            return None
        if self._alone and None in found:
            return None
        found.discard(None)
        owner = found.pop() if len(found) == 1 else None
        return owner if all(self._weights.owner_of(name) == owner for name in node.writes) else None

    def _with_entries(self, node: ir.Node) -> list[ir.Node]:
        """Give each entry of a list a statement, so that the loop before it can make that list."""
        call = node.code
        if not (isinstance(call, ir.Invoke) and (owners := self._listed_owners(node, call))):
            if owner := self._owner(node, None):
                self._foreseen[ir.Ref(node)] = owner
            return [node]
        items, entries = list(ir.children(call.args[0])), []
        place = Place(
            node.scope, "", -len(self._lists) - 1
        )  # of its own, so that only these pair up
        for at, owner in enumerate(owners):
            if owner:
                entries.append(entry := ir.Node(items[at], place, node.hint, node.time, node.cases))
                self._takers[entry], items[at] = node, ir.Ref(entry)
                self._foreseen[ir.Ref(entry)] = self._foreseen[ir.Ref(node, (0, at))] = owner
        node.code, self._lists[node] = call.updated(ir.listed(items)), owners
        node.reads = node.reads.union(*map(dataflow.touches, entries))
        return [*entries, node]

    def _listed_owners(self, node: ir.Node, call: ir.Invoke) -> _Owners | None:
        if not _list_use(node) or not isinstance(call.args[0], ir.List):
            return None
        items = ir.children(call.args[0])
        owners = [next(iter(each)) if len(each) == 1 else None for each in self._sources(items)]
        named = [each for each in owners if each]
        if len(set(named)) < max(len(named), 2 if _list_use(node) is ir.ListUse.UNORDERED else 1):
            return None
        is_whole = all(owner or item == ir.Lit(None) for owner, item in zip(owners, items))
        return owners if is_whole or _list_use(node) is ir.ListUse.UNORDERED else None

    def _sources(self, items: Iterable[ir.Expr]) -> list[set[str | None]]:
        return [self._mentioned(each, None) for each in items]

    def _finish(self, node: ir.Node, later: Iterable[ir.Node], block: ir.Block) -> None:
        """Have a statement that stays outside the loops take their list, in place of its entries."""
        for inner in dataflow.functions(node.code):
            self.roll(inner)
        if (owners := self._lists.get(node)) is None or not isinstance(
            call := node.code, ir.Invoke
        ):
            return
        items = ir.children(call.args[0])
        entries = [item for item, owner in zip(items, owners) if owner and isinstance(item, ir.Ref)]
        loop = entries[0].node
        whole: ir.Expr = ir.Ref(loop, entries[0].path[:-1])
        if any(ir.Ref(each.node, each.path[:-1]) != whole for each in entries):
            if _list_use(node) is ir.ListUse.UNORDERED:
                return
            by_owner = dict(zip(owners, items))  # unlike entries went into several lists
            whole = ir.listed(by_owner.get(name, ir.Lit(None)) for name in self._weights.names)
        if ir.calls(call, ir.Primitive.APPLY):
            is_whole = call.args[1] == self._weights.code
            whole = whole if is_whole else ir.invoke("without_none", whole)
        elif _list_use(node) is ir.ListUse.PARALLEL:
            node.type = TupleType((PER_WEIGHT, *[UNKNOWN] * (node.width - 1)))
            results = {
                at: ir.Ref(node, (0, ir.WeightIndex(each)))
                for at, each in enumerate(owners)
                if each
            }
            _replace(later, block, {ir.Ref(node, (0, at)): new for at, new in results.items()})
        else:
            has_gaps = len(entries) < len(self._weights.names) and not getattr(
                loop.code, "only", None
            )
            whole = ir.invoke("without_none", whole) if has_gaps else whole
            if others := [item for item, owner in zip(items, owners) if not owner]:
                whole = ir.listed([*others, ir.Operator((whole,), "*")])
        node.code = call.updated(whole)

    def _close(
        self, run: dict[ir.Node, str], later: Iterable[ir.Node], block: ir.Block
    ) -> list[ir.Node]:
        if len(set(run.values())) < 2 and self._takers.keys().isdisjoint(run):
            return [*run]
        used = (ref.node for ref in dataflow.free_refs([*later], block.result))
        exits = [node for node in dict.fromkeys(used) if node in run]
        may_skip = all(
            node in self._takers and _list_use(self._takers[node]) is ir.ListUse.UNORDERED
            for node in exits
        )
        loop, moved = WeightLoop(self._weights, run).build(exits, may_skip)
        _replace(later, block, moved)
        self.copies += [loop] * (not isinstance(loop.code, ir.ForLoop))
        return [loop]
