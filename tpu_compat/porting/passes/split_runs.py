"""Cuts a Session program's runs into the model's methods, and the Trainer's that call those.

All runs come of one graph, so two statements are the same if they were made at the same time, of
the same values. Those of the forward pass that the same runs need become one method of the model.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterator

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.ir.program import MODEL, Part, Program
from tpu_compat.porting.ir.shared import refusal
from tpu_compat.porting.ir.types import TensorType, is_surely_tensor, one_or_several
from tpu_compat.porting.passes import attributes
from tpu_compat.porting.passes.outline import scope_of
from tpu_compat.porting.passes.split_model import stand_in

CALL = "call"
# With fewer statements and no layer, a part is written out in each run.
_FEWEST = 4
_OF_THE_TRAINER = (ir.Primitive.GRADIENT, ir.Primitive.INNER_GRADIENT, ir.Primitive.PENALTIES)


def split_runs(program: Program) -> None:
    """Leaves a step for each run, program.parts, and MODEL, which has all parts one after another."""
    numbers: dict[Hashable, int] = {}
    runs = [
        _Run(program.functions[name], each.fed, numbers) for name, each in program.methods.items()
    ]
    forward: set[int] = set()
    networks: set[int] = set()
    for run in runs:
        nodes, network = _forward(run.block, program)
        forward.update(map(run.ids.__getitem__, nodes))
        networks.update(map(run.ids.__getitem__, network))
    users = [{*run.ids.values()} for run in runs]
    kinds = {n: (n in networks, *(n in each for each in users)) for n in forward}
    groups: dict[int, _Group] = {}
    for run in runs:
        _add_groups(run, kinds, groups)
    kept = [each for each in dict.fromkeys(groups.values()) if each.is_worth_a_method]
    groups = {number: group for number, group in groups.items() if group in kept}
    for run in runs:
        run.note_results(groups)
    model = ir.Block([])
    scope = (
        scope_of([node for each in kept for node in each.nodes]) if kept else Scope("", "", 0, None)
    )
    results = []
    for group in kept:
        part, block = group.as_part(program.parts, Place(scope, "", 0))
        program.parts.append(part)
        model.nodes += [part.start, *block.nodes]
        model.params += block.params
        results.append(block.result or ir.tupled(()))
    model.result = ir.tupled(results)
    for run in runs:
        run.call_parts(groups)
    program.functions[MODEL], program.steps = model, [*program.methods]
    program.connected = [
        name for name in program.stored if program.shared.variables[name].trainable
    ]


def _has_layer(node: ir.Node) -> bool:
    return any(isinstance(e, ir.MemberRef) and e.member.kind.is_layer for e in ir.walk(node.code))


def _forward(block: ir.Block, program: Program) -> tuple[set[ir.Node], set[ir.Node]]:
    """What applies the weights, with all that leads to it and all that a run makes of it.

    Then the network alone, which ends where labels come in or a single number comes out.
    """
    nodes, facts = block.nodes, program.shared.variables
    firsts = [n for n in nodes if any(each in _OF_THE_TRAINER for each in ir.walk(n.code))]
    later = dataflow.descendants(firsts, nodes)
    if late := next((n for n in nodes if n in later and _has_layer(n)), None):
        raise refusal(late.place, "a layer is applied to a gradient")
    objectives = [ir.arguments(n.code)[0] for n in firsts if ir.arguments(n.code)]
    ends = dataflow.ancestors(r.node for e in [*objectives, block.result] for r in dataflow.refs(e))
    applying = [
        node
        for node in nodes
        if _has_layer(node)
        or node in ends
        and not (node.writes or ir.calls(node.code, ir.Primitive.READ))
        and any(facts[name].trainable for name in dataflow.reads(node.code))
    ]
    applied = dataflow.descendants(applying, nodes) - later
    # Such a write keeps a statistic of the activations.
    roots = (node for node in applied if node in ends or _has_layer(node) or dataflow.writes(node))
    forward = {node for node in dataflow.ancestors(roots).intersection(nodes) if node.time >= 0}
    network = (
        dataflow.ancestors(n for n in applying if _has_layer(n) or not _is_number(n)) & forward
    )
    for node in (each for each in nodes if each in forward and not _is_number(each)):
        sources = {ref.node for ref in dataflow.refs(node.code)}
        network.update([node] * bool(sources and sources <= network))
    return forward, network | dataflow.ancestors(filter(dataflow.writes, forward)) & forward


def _is_number(node: ir.Node) -> bool:
    return isinstance(node.type, TensorType) and node.type.shape == ()


class _Run:
    """One run's block, with a number for each statement that the other runs agree on."""

    def __init__(
        self, block: ir.Block, fed: dict[ir.Ref, Hashable], numbers: dict[Hashable, int]
    ) -> None:
        self.block, self._fed = block, fed
        self.ids: dict[ir.Node, int] = {}
        seen: collections.Counter[Hashable] = collections.Counter()
        for node in block.nodes:
            form = (node.time, self._form(node.code, {})) if node.time >= 0 else node
            seen[form] += 1
            self.ids[node] = numbers.setdefault((form, seen[form]), len(numbers))

    def key(self, ref: ir.Ref) -> Hashable:
        """Equal for the same value in another run."""
        return (
            ("fed", self._fed[ref])
            if ref in self._fed
            else (self.ids.get(ref.node, ref.node), ref.path)
        )

    def _form(self, expr: ir.Expr | None, inner: dict[ir.Node, int]) -> Hashable:
        if isinstance(expr, ir.Ref):
            return ("inner", inner[expr.node], expr.path) if expr.node in inner else self.key(expr)
        if isinstance(expr, ir.Func):
            nodes = [*expr.block.params, *expr.block.nodes]
            inner.update({node: len(inner) + at for at, node in enumerate(nodes)})
            codes = [*(node.code for node in expr.block.nodes), expr.block.result]
            return tuple(self._form(each, inner) for each in codes)
        if expr is None or not ir.children(expr):
            return expr
        return ir.outline_of(expr), *(self._form(each, inner) for each in ir.children(expr))

    def predecessors(self) -> dict[ir.Node, set[ir.Node]]:
        """Draws keep their order, by which a proof pairs them."""
        before = dataflow.predecessors(self.block.nodes)
        for earlier, node in itertools.pairwise(filter(dataflow.is_pinned, self.block.nodes)):
            before[node].add(earlier)
        # A layer has no weights until it is called, and a penalty on them may have come first.
        first_calls: dict[str, ir.Node] = {}
        for node in reversed(self.block.nodes):
            if _has_layer(node):
                first_calls |= dict.fromkeys(
                    getattr(ir.member_called(node.code), "weights", ()), node
                )
        for node in (each for each in self.block.nodes if not dataflow.is_pinned(each)):
            for call in filter(None, map(first_calls.get, dataflow.variables(node.code))):
                if call.time > node.time and node not in dataflow.ancestors([call]):
                    before[node].add(call)
        return before

    def note_results(self, groups: dict[int, _Group]) -> None:
        users = [(groups.get(self.ids[node]), node.code) for node in self.block.nodes]
        for own, expr in [*users, (None, self.block.result)]:
            for ref in dataflow.refs(expr):
                group = groups.get(self.ids.get(ref.node, -1))
                if group and group is not own:
                    group.results.setdefault((self.ids[ref.node], ref.path))

    def call_parts(self, groups: dict[int, _Group]) -> None:
        block, members = self.block, collections.defaultdict(list)
        for node in block.nodes:
            if group := groups.get(self.ids[node]):
                members[group].append(node)
        calls: dict[ir.Node, ir.Node] = {}
        moved: dict[ir.Expr, ir.Expr] = {}
        for group, nodes in members.items():
            given = {self.key(ref): ref for ref in dataflow.free_refs(nodes)}
            call = group.call(nodes, given)
            calls |= dict.fromkeys(nodes, call)
            own = {self.ids[node]: node for node in nodes}
            for (number, path), new in zip(group.results, ir.parts_of(call, len(group.results))):
                moved[ir.Ref(own[number], path)] = new
                call.names += [(new.path, s, name) for p, s, name in own[number].names if p == path]
                call.names.append((new.path, call.scope, own[number].hint or "x"))
        before: dict[ir.Node, set[ir.Node]] = collections.defaultdict(set)
        for node, earlier in self.predecessors().items():
            own_call = calls.get(node, node)
            before[own_call] |= {calls.get(each, each) for each in earlier} - {own_call}
        try:
            block.nodes = dataflow.topological([*before], before)
        except dataflow.Cycle as cycle:
            where = next((node.place for node in cycle.nodes if node.place.file), None)
            raise refusal(where, "an update must run in the middle of the forward pass") from None
        ir.rewrite_block(block, lambda e: moved.get(e, e) if isinstance(e, ir.Ref) else e)
        dataflow.prune(block)


class _Group:
    """Statements that the same runs need, as the first of those has them."""

    def __init__(self, run: _Run, nodes: list[ir.Node]) -> None:
        self._run, self.nodes = run, nodes
        self.results: dict[tuple[int, ir.Path], None] = {}
        self._inputs = sorted(
            dataflow.free_refs(nodes), key=lambda ref: not is_surely_tensor(ref.type)
        )
        self._names: list[str] = []
        self._name = ""

    @property
    def is_worth_a_method(self) -> bool:
        return len(self.nodes) >= _FEWEST or any(map(_has_layer, self.nodes))

    def as_part(self, others: list[Part], place: Place) -> tuple[Part, ir.Block]:
        own = {self._run.ids[node]: node for node in self.nodes}
        results = [ir.Ref(own[number], path) for number, path in self.results]
        params = [_parameter(ref, place) for ref in self._inputs]
        for each in params:
            self._names.append(naming.fresh(each.hint, self._names))
        block = dataflow.copied(ir.Block(self.nodes, ir.one_or_tuple(results)), {})
        given = dict(zip(self._inputs, map(ir.Ref, params)))
        ir.rewrite_block(block, lambda e: given.get(e, e) if isinstance(e, ir.Ref) else e)
        block.params = params
        taken = [each.name for each in others]
        has_weights = any(dataflow.reads(node.code) for node in self.nodes)
        if CALL not in taken and has_weights and params and is_surely_tensor(params[0].type):
            self._name = CALL
        else:
            named = filter(None, (naming.author_name(each, None) for each in reversed(results)))
            wish = f"get_{next(named, 'values')}" if results else "update"
            self._name = naming.fresh(wish, [*taken, *attributes.reserved()])
        start = ir.Node(ir.Const(self._name), place, cases=self.nodes[0].cases, is_effect=True)
        return Part(self._name, start, dict(zip(params, self._names))), block

    def call(self, nodes: list[ir.Node], given: dict[Hashable, ir.Ref]) -> ir.Node:
        node = stand_in(ir.Block(nodes), "x", nodes[-1].place)
        node.cases, node.is_effect = nodes[0].cases, any(map(dataflow.has_effect, nodes))
        arguments = [given[self._run.key(each)] for each in self._inputs]
        count = len(arguments)
        if self._name == CALL:  # Keras takes only tensors by position
            count = sum(is_surely_tensor(each.type) for each in self._inputs)
        callee = ir.Name("model" if self._name == CALL else f"model.{self._name}")
        node.code = ir.invoke(
            callee, *arguments[:count], **dict([*zip(self._names, arguments)][count:])
        )
        own = {self._run.ids[each]: each for each in self.nodes}
        kinds = [ir.Ref(own[number], path).type for number, path in self.results]
        node.type = one_or_several(kinds) if len(kinds) > 1 else node.type
        return node


def _parameter(given: ir.Ref, place: Place) -> ir.Node:
    node = ir.Node(ir.PARAMETER, place, naming.suggested_name(given, None), type=given.type)
    node.names = [((), scope, name) for path, scope, name in given.node.names if path == given.path]
    return node


def _add_groups(run: _Run, kinds: dict[int, tuple[bool, ...]], groups: dict[int, _Group]) -> None:
    def kind(node: ir.Node) -> Hashable:
        return groups.get(run.ids[node]) or kinds.get(run.ids[node])

    for key, nodes in [(k, [*n]) for k, n in itertools.groupby(_alike_together(run, kind), kind)]:
        if isinstance(key, tuple):
            groups.update(dict.fromkeys(map(run.ids.__getitem__, nodes), _Group(run, nodes)))


def _alike_together(run: _Run, kind: Callable[[ir.Node], Hashable]) -> Iterator[ir.Node]:
    """The statements in an order that stays with one kind for as long as it can."""
    nodes, before = run.block.nodes, run.predecessors()
    turns = {node: at for at, node in enumerate(nodes)}
    firsts = {scope: node for node in reversed(nodes) for scope in node.scope.chain()}
    for node in nodes:  # one of the author's functions begins only when it can go on to its end
        for first in map(firsts.__getitem__, node.scope.chain()):
            before[first] |= {each for each in before[node] if turns[each] < turns[first]}
    users = collections.defaultdict(list)
    ready: dict[Hashable, list[int]] = collections.defaultdict(list)
    for node in nodes:
        for earlier in before[node]:
            users[earlier].append(node)
        ready[kind(node)] += [turns[node]] * (not before[node])
    current = None
    while any(ready.values()):
        if not ready[current]:
            current = (
                None if ready[None] else min(filter(ready.get, ready), key=lambda k: ready[k][0])
            )
        yield (node := nodes[heapq.heappop(ready[current])])
        for user in users[node]:
            before[user].remove(node)
            if not before[user]:
                heapq.heappush(ready[kind(user)], turns[user])
