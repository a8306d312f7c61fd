"""Turns what a step does to each weight into loops over the weights."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping

from tpu_compat.porting.code import dataflow, naming, printing
from tpu_compat.porting.code.expressions import (
    Block,
    Cases,
    Choice,
    Code,
    Each,
    Expr,
    Func,
    Invoke,
    Node,
    Of,
    Ref,
    Var,
    children,
    code,
    follow,
    invoke,
    is_list,
    one_or_tuple,
    parts_of,
    rewrite,
    rewrite_block,
    walk,
)
from tpu_compat.porting.shaping import merging
from tpu_compat.porting.shaping.regions import TAPES
from tpu_compat.porting.tracing.records import Place

# Tags of statements whose first argument is a list with an entry for each weight.
UNORDERED, PARALLEL = "unordered", "parallel"
_ENTRY = "entry"


def case_of(weight: str) -> str:
    return f"weight {weight}"


@dataclasses.dataclass
class Weights:
    """The list that loops go over, and the lists that have a variable for each of its weights."""

    names: list[str]
    code: Expr
    # For a slot's variable: its weight, its list, and a name for one entry.
    slots: Mapping[str, tuple[str, Expr, str]] = dataclasses.field(default_factory=dict)

    @property
    def cases(self) -> Cases:
        return frozenset(map(case_of, self.names))

    def owner_of(self, variable: str) -> str | None:
        return (
            self.slots[variable][0]
            if variable in self.slots
            else variable
            if variable in self.names
            else None
        )

    def some(self, names: list[str], place: Place) -> Expr:
        """A list of these alone."""
        if len(names) == len(self.names):
            return self.code
        weight = self.parameter(place)
        return Each(
            Block([], Ref(weight), [weight]), (self.code,), only=frozenset(map(case_of, names))
        )

    def parameter(self, place: Place) -> Node:
        return Node(None, place, cases=self.cases, tag=printing.WEIGHT)


def roll(block: Block, weights: Weights, weights_alone: bool = False) -> None:
    """With `weights_alone`, only what is computed from a weight and nothing else: its penalty."""
    _Roller(weights, weights_alone).roll(block)
    places = {Of(name): f"[{at}]" for at, name in enumerate(weights.names)}

    def indexed(expr: Expr) -> Expr:
        return (
            Ref(expr.node, tuple(places.get(step, step) for step in expr.path))
            if isinstance(expr, Ref)
            else expr
        )  # type: ignore[call-overload]

    rewrite_block(block, indexed)
    inner = [
        node
        for each in [block, *(b for n in block.nodes for b in dataflow.blocks(n.code))]
        for node in each.nodes
    ]
    for node in (node for node in inner if node.tag == "alias"):
        rewrite_block(block, dataflow.replacing({Ref(node): node.code}))  # type: ignore[dict-item]
    dataflow.prune(block)


def share_repeats(block: Block) -> None:
    """An optimizer builds its scalars anew for each weight. Keep one of each."""
    seen: dict[Expr, Node] = {}
    moved: dict[Expr, Expr] = {}
    for node in block.nodes:
        node.code = rewrite(node.code, dataflow.replacing(moved))  # type: ignore[arg-type]
        for inner in (e.block for e in children_below(node.code) if isinstance(e, Func)):
            share_repeats(inner)
        if written := dataflow.writes(node):
            seen = {known: by for known, by in seen.items() if not dataflow.touches(by) & written}
        elif not dataflow.is_pinned(node) and seen.setdefault(node.code, node) is not node:
            if seen[node.code].cases == node.cases:
                moved[Ref(node)] = Ref(seen[node.code])
    block.result = block.result and rewrite(block.result, dataflow.replacing(moved))
    dataflow.prune(block)


def children_below(expr: Expr) -> list[Expr]:
    """It and what lies below it, outside any block."""
    return [expr, *(each for child in children(expr) for each in children_below(child))]


class _Roller:
    """Goes through a block, and gathers the statements that belong to one weight into runs."""

    def __init__(self, weights: Weights, weights_alone: bool) -> None:
        self._weights, self._alone = weights, weights_alone
        self._owners: dict[Node, str] = {}
        # The owner of each entry, for a statement that takes a list, and of those that it returns.
        self._listing: dict[Node, list[str | None]] = {}
        self._results: dict[Ref, str] = {}

    def roll(self, block: Block) -> None:
        block.nodes = [each for node in block.nodes for each in self._with_entries(node)]
        before = dataflow.predecessors(block.nodes)
        todo, done = collections.deque(block.nodes), []
        run: dict[Node, str] = {}
        while todo:
            node = todo[0]
            owner = self._owner(node, run)
            waits = [run[earlier] for earlier in before[node] if earlier in run]
            is_other_mode = owner and run and next(iter(run)).cases != node.cases
            if any(each != owner for each in waits) or is_other_mode:
                done += self._close(run, todo, block)
                run = {}
            elif owner:
                run[todo.popleft()] = owner
            else:
                done.append(todo.popleft())
                self._finish(node, todo, block)
        block.nodes = done + self._close(run, todo, block)

    def _mentioned(self, expr: Expr | None, run: Mapping[Node, str]) -> set[str | None]:
        """The weights that it has to do with. None stands for anything else that varies."""
        found: set[str | None] = set()
        for each in walk(expr):
            if isinstance(each, Var):
                found.add(self._weights.owner_of(each.name))
            elif isinstance(each, Ref):
                steps = (step.weight for step in each.path if isinstance(step, Of))
                listed = self._results.get(Ref(each.node, each.path[:2]))
                found.add(
                    run.get(each.node) or next(steps, listed if run is self._owners else None)
                )
        return found

    def _owner(self, node: Node, run: Mapping[Node, str]) -> str | None:
        if node.tag == _ENTRY:
            return self._owners[node]
        found = self._mentioned(node.code, run)
        is_plain = not any(isinstance(each, Func | Each | Choice) for each in walk(node.code))
        if (
            not is_plain
            or node.tag in (*TAPES, PARALLEL, printing.CLOSES)
            or (self._alone and None in found)
        ):
            return None
        found.discard(None)
        owner = found.pop() if len(found) == 1 else None
        return owner if all(self._weights.owner_of(name) == owner for name in node.writes) else None

    def _with_entries(self, node: Node) -> list[Node]:
        """Give each entry of a list a statement, so that the loop before it can make that list."""
        call = node.code
        owner = None
        if node.tag in (UNORDERED, PARALLEL) and isinstance(call, Invoke) and is_list(call.args[0]):
            items = list(children(call.args[0]))
            owners = [self._owner_of_item(each) for each in items]
            if node.tag == PARALLEL:
                self._note_results(node, owners)
            counts = collections.Counter(filter(None, owners))
            is_whole = node.tag == UNORDERED or all(
                o or getattr(i, "value", 0) is None for o, i in zip(owners, items)
            )
            if (
                counts
                and max(counts.values()) == 1
                and is_whole
                and (node.tag == PARALLEL or len(counts) > 1)
            ):
                entries = []
                for at, (item, owner) in enumerate(zip(items, owners)):
                    if owner:
                        entry = Node(
                            item,
                            Place(node.scope, "", id(node)),
                            node.hint,
                            node.time,
                            node.cases,
                            tag=_ENTRY,
                        )
                        self._owners[entry], items[at] = owner, Ref(entry)
                        entries.append(entry)
                node.code = Invoke(
                    call.callee,
                    (Code(call.args[0].template, tuple(items)), *call.args[1:]),
                    call.keywords,
                )  # type: ignore[attr-defined]
                node.reads = node.reads.union(*map(dataflow.touches, entries))
                self._listing[node] = owners
                return [*entries, node]
        if owner := self._owner(node, self._owners):
            self._owners[node] = owner
        return [node]

    def _owner_of_item(self, item: Expr) -> str | None:
        found = self._mentioned(item, self._owners)
        return found.pop() if len(found) == 1 else None

    def _note_results(self, node: Node, owners: list[str | None]) -> None:
        self._results.update(
            {Ref(node, ("[0]", f"[{at}]")): owner for at, owner in enumerate(owners) if owner}
        )

    def _finish(self, node: Node, later: collections.deque[Node], block: Block) -> None:
        """A statement that stays outside the loops."""
        for inner in (e.block for e in children_below(node.code) if isinstance(e, Func)):  # type: ignore[arg-type]
            self.roll(inner)
        if (owners := self._listing.get(node)) is None:
            return
        call = node.code
        assert isinstance(call, Invoke)
        items = children(call.args[0])
        entries = [item for item, owner in zip(items, owners) if owner]
        assert isinstance(entries[0], Ref)
        whole: Expr = Ref(entries[0].node, entries[0].path[:-1])
        if node.tag == UNORDERED:
            if len(entries) < len(self._weights.names) and not getattr(
                entries[0].node.code, "only", None
            ):
                whole = invoke("without_none", whole)
            others = [item for item, owner in zip(items, owners) if not owner]
            whole = code("[" + "{}, " * len(others) + "*{}]", *others, whole) if others else whole
        node.code = Invoke(call.callee, (code(node.wraps, whole), *call.args[1:]), call.keywords)
        if node.tag == PARALLEL:
            moved = {
                Ref(node, ("[0]", f"[{at}]")): Ref(node, ("[0]", Of(o)))
                for at, o in enumerate(owners)
                if o
            }
            _replace(later, block, moved)  # type: ignore[arg-type]

    def _close(
        self, run: dict[Node, str], later: collections.deque[Node], block: Block
    ) -> list[Node]:
        if len(set(run.values())) < 2 and not any(node.tag == _ENTRY for node in run):
            return [*run]
        loop = _Loop(self._weights, run)
        used = [r for r in dataflow.free_refs([*later], block.result) if r.node in run]
        is_unordered = all(self._is_unordered(ref.node, later) for ref in used)
        node, moved = loop.build(list(dict.fromkeys(ref.node for ref in used)), is_unordered)
        _replace(later, block, moved)
        return [node]

    def _is_unordered(self, entry: Node, later: collections.deque[Node]) -> bool:
        return entry.tag == _ENTRY and any(
            id(n) == entry.place.line and n.tag == UNORDERED for n in later
        )


def _replace(nodes: collections.deque[Node], block: Block, moved: dict[Expr, Expr]) -> None:
    change = dataflow.replacing(moved)
    for node in nodes:
        node.code = rewrite(node.code, change)  # type: ignore[arg-type]
    block.result = block.result and rewrite(block.result, change)


class _Loop:
    """One run's statements, as the body that all its weights share."""

    def __init__(self, weights: Weights, run: dict[Node, str]) -> None:
        self._weights, self._run = weights, run
        self._first = next(iter(run))
        self._cases = self._first.cases
        self._params = {weights.code: weights.parameter(self._first.place)}

    def _item(self, source: Expr, hint: str) -> Ref:
        node = Node(None, self._first.place, hint, cases=self._weights.cases)
        return Ref(self._params.setdefault(source, node))

    def _general(self, expr: Expr) -> Expr:
        """With the loop's variables in place of one weight's own."""
        if isinstance(expr, Var) and expr.name in self._weights.slots:
            return self._item(*self._weights.slots[expr.name][1:])
        if isinstance(expr, Var) and expr.name in self._weights.names:
            return follow(self._item(self._weights.code, ""), (".value",) * expr.raw)
        for at, step in enumerate(expr.path if isinstance(expr, Ref) else ()):
            if isinstance(step, Of):
                source = Ref(expr.node, expr.path[:at])  # type: ignore[attr-defined]
                hint = naming.singular(printing.suggested_name(source, None))
                return follow(self._item(source, hint), expr.path[at + 1 :])  # type: ignore[attr-defined]
        return expr

    def build(self, exits: list[Node], is_unordered: bool) -> tuple[Node, dict[Expr, Expr]]:
        bodies: dict[str, Block] = {}
        for node, owner in self._run.items():
            node.reads = dataflow.touches(node)
            node.code, node.cases = rewrite(node.code, self._general), frozenset([case_of(owner)])  # type: ignore[arg-type]
            bodies.setdefault(owner, Block([])).nodes.append(node)
        merger, cases = merging.Merger(), frozenset[str]()
        body, *_ = ordered = sorted(bodies.values(), key=lambda each: -len(each.nodes))
        for each in ordered:
            new = each.nodes[0].cases
            if each is not body:
                merger.add(body, each, cases, new)
            cases |= new
        kept = {node: merger.mapped(Ref(node)) for node in exits}
        results = list(dict.fromkeys(kept.values()))
        body.result, body.is_tuple = one_or_tuple(results), len(results) > 1
        merging.pass_through(body)
        merging.name_choices(body)
        filters = cases < self._weights.cases and (
            not results or (is_unordered and len(results) == 1 and results[0].node.cases == cases)
        )  # type: ignore[attr-defined]
        whole = cases if filters else self._weights.cases
        has_tests = filters or any(
            n.cases != whole or any(isinstance(e, Choice) for e in walk(n.code)) for n in body.nodes
        )
        mentioned = {ref.node for node in body.nodes for ref in dataflow.refs(node.code)}
        params = {
            s: p
            for s, p in self._params.items()
            if p in mentioned or (has_tests and s == self._weights.code)
        }
        params = dict(
            sorted(
                params.items(),
                key=lambda item: (item[0] != self._weights.code, isinstance(item[0], Code)),
            )
        )
        body.params = [*params.values()]
        each: Expr = Each(body, tuple(params), only=cases if filters else frozenset())  # type: ignore[no-redef]
        if (
            not has_tests
            and [node.code for node in body.nodes] == [*map(Ref, body.params)]
            and len(params) == 1
        ):
            [each] = params
        loop = Node(
            each,
            self._first.place,
            "",
            self._first.time,
            self._cases,
            width=len(results) * body.is_tuple,
        )  # type: ignore[arg-type]
        lists = dict(zip(results, parts_of(loop, len(results)) if results else ()))
        for result, part in lists.items():
            name = printing.suggested_name(result, None)  # type: ignore[arg-type]
            loop.names.append((part.path, loop.scope, naming.plural(name)))
        if not isinstance(each, Each):
            loop.names, loop.tag = [], "alias"
        return loop, {Ref(node): lists[kept[node]][Of(self._run[node])] for node in exits}
