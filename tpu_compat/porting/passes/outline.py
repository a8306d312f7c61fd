"""Cuts the model along the author's own functions. Each run of one that is worth keeping is a Unit."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.classes import Held, Unit
from tpu_compat.porting.ir.modes import PREDICT
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.ir.program import EVALUATION, LOSS, METRICS, MODEL, Program
from tpu_compat.porting.ir.shared import SharedState
from tpu_compat.porting.ir.types import (
    SIZE,
    SWITCH,
    UNKNOWN,
    TupleType,
    one_or_several,
    stays_in_layer,
)

# With fewer statements, a function is written out where it is called.
_FEWEST = 3


def outline(program: Program) -> None:
    """Leaves program.classes.units. MODEL is then the block of the last."""
    outliner = _Outliner(program.functions[MODEL], program.modes, program.shared)
    outliner.root([outliner.held(each) for each in _held_besides(program)])
    program.classes.units = outliner.units


def _held_besides(program: Program) -> Iterator[ir.Expr]:
    """What the model keeps although it does not use it: for the loss, or because a checkpoint has it."""
    functions = program.functions
    of_loss = ir.walk_block(functions[LOSS]) if LOSS in functions else ()
    yield from (each for each in of_loss if isinstance(each, ir.Var | ir.MemberRef))
    evaluated = [
        e for k in (EVALUATION, METRICS) if k in functions for e in ir.walk_block(functions[k])
    ]
    stepped = [each for step in program.step_blocks for each in ir.walk_block(step)]
    kind = ir.Kind.DRAWS if program.shared.for_jax else ir.Kind.TABLE
    yield from map(ir.MemberRef, dataflow.members([*stepped, *evaluated], kind))
    yield from (
        each for each in evaluated if isinstance(each, ir.Var) and each.name in program.stored
    )
    yield from (ir.Var(name) for name in program.stored if program.shared.variables[name].trainable)


def scope_of(nodes: list[ir.Node]) -> Scope:
    """The innermost scope that they all lie in."""
    chains = zip(*(node.scope.chain() for node in nodes))
    shared = [each[0] for each in itertools.takewhile(lambda s: len(set(s)) == 1, chains)]
    return next(scope for scope in reversed(shared) if not scope.is_pass)


class _Outliner:
    """Makes the units. It works from the innermost functions outward, and from the first statement to the last."""

    def __init__(self, model: ir.Block, modes: ir.Cases, shared: SharedState) -> None:
        self._model, self._modes, self._shared = model, modes, shared
        self.units: dict[ir.Member, Unit] = {}
        self._moved: dict[ir.Expr, ir.Expr] = {}
        self._owned: set[Held] = set()
        self._users: dict[ir.Node, list[tuple[ir.Node | None, ir.Ref]]] = collections.defaultdict(
            list
        )
        self._first: dict[Held, ir.Node] = {}
        for node in model.nodes:
            for ref in dataflow.refs(node.code):
                self._users[ref.node].append((node, ref))
        for ref in dataflow.refs(model.result):
            self._users[ref.node].append((None, ref))
        for kind in (
            ir.MemberRef,
            ir.Var,
        ):  # a layer belongs where it is called, wherever its weights are read
            for node in model.nodes:
                for expr in ir.walk(node.code):
                    if isinstance(expr, kind):
                        self._first.setdefault(self.held(expr), node)
        # For each input: its place among the run's free values, or the variable that it is.
        self._inputs: dict[ir.Member, list[int | ir.Expr]] = {}

    def held(self, expr: ir.Expr) -> Held:
        if isinstance(expr, ir.MemberRef):
            return expr.member
        assert isinstance(expr, ir.Var)
        return self._shared.holders.get(expr.name, expr.name)

    def root(self, others: list[Held]) -> None:
        """Make the model's own unit. It also holds those of `others` that no inner unit does."""
        model = self._model
        scope = scope_of(model.nodes) if model.nodes else Scope("model_fn", "", 0, None)
        self._find_twins(scope, model.nodes)
        model.nodes = self._outline(scope, model.nodes)
        model.result = model.result and ir.rewrite(model.result, dataflow.replacing(self._moved))
        holds = [
            *self._unowned(model.nodes, model.result),
            *(e for e in others if e not in self._owned),
        ]
        member = ir.Member(ir.Kind.CLASS, "Model")
        self.units[member] = Unit(scope, model, self._modes, [*dict.fromkeys(holds)], member)

    def _groups(
        self, scope: Scope, nodes: list[ir.Node]
    ) -> Iterator[tuple[Scope | None, list[ir.Node]]]:
        depth = len(scope.chain())

        def child(node: ir.Node) -> Scope | None:
            return next(iter(node.scope.chain()[depth:]), None)

        return ((inner, list(run)) for inner, run in itertools.groupby(nodes, child))

    def _find_twins(self, scope: Scope, nodes: list[ir.Node]) -> None:
        """A function that runs again on the same variables is the same layer, called again."""
        self._copies: dict[tuple[Scope, ir.Node], list[list[ir.Node]]] = collections.defaultdict(
            list
        )
        self._original: dict[tuple[Scope, ir.Node], tuple[Scope, ir.Node]] = {}
        self._made: dict[tuple[Scope, ir.Node], tuple[ir.Member, list[ir.Ref]]] = {}
        self._free: dict[tuple[Scope, ir.Node], list[ir.Ref]] = {}
        self._members: dict[tuple[Scope, ir.Node], list[ir.Node]] = {}
        seen: dict[Hashable, tuple[Scope, ir.Node]] = {}

        def visit(outer: Scope, run: list[ir.Node]) -> None:
            for inner, group in self._groups(outer, run):
                if inner is None:
                    continue
                key = inner, group[0]
                self._free[key], self._members[key] = dataflow.free_refs(group), group
                has_weights = any(dataflow.reads(node.code) for node in group)
                first = seen.setdefault(_exact_form(inner, group), key) if has_weights else key
                if first != key:
                    self._original[key] = first
                    self._copies[first].append(group)
                visit(inner, group)

        visit(scope, nodes)

    def _outline(self, scope: Scope, nodes: list[ir.Node]) -> list[ir.Node]:
        kept = []
        for inner, group in self._groups(scope, nodes):
            if inner is None:
                for node in group:
                    node.code = ir.rewrite(node.code, dataflow.replacing(self._moved))
                kept += group
            elif self._original.get((inner, group[0])) in self._made:
                kept.append(self._call_again(inner, group))
            else:
                kept += self._close(inner, group, self._outline(inner, group))
        return kept

    def _exits(self, group: list[ir.Node]) -> list[ir.Ref]:
        inside = set(group)
        found = (ref for node in group for user, ref in self._users[node] if user not in inside)
        return list(dict.fromkeys(found))

    def _unowned(self, nodes: list[ir.Node], result: ir.Expr | None = None) -> list[Held]:
        exprs = (e for code in [*(n.code for n in nodes), result] for e in ir.walk(code))
        found = (self.held(each) for each in exprs if isinstance(each, ir.MemberRef | ir.Var))
        wanted = (each for each in found if isinstance(each, str) or each.kind != ir.Kind.FUNCTION)
        return [each for each in dict.fromkeys(wanted) if each not in self._owned]

    def _close(self, scope: Scope, group: list[ir.Node], nodes: list[ir.Node]) -> list[ir.Node]:
        """One call in place of `nodes`, or they themselves."""
        inside, key = {*group, *nodes}, (scope, group[0])
        holds = [each for each in self._unowned(nodes) if self._first[each] in inside]
        foreign = [
            expr
            for node in nodes
            for expr in ir.walk(node.code)
            if isinstance(expr, ir.MemberRef | ir.Var)
            and self._first.get(self.held(expr), node) not in inside
        ]
        written = frozenset().union(*map(dataflow.writes, nodes))
        is_stuck = any(isinstance(e, ir.MemberRef) or e.raw or e.name in written for e in foreign)
        size = sum(1 + 2 * bool(dataflow.blocks(node.code)) for node in nodes if node.type != SIZE)
        size += sum(isinstance(each, str) for each in holds) + bool(holds) * scope.is_pass
        exits = self._exits(group)
        for copy in self._copies[key]:
            turn = dict(zip(copy, group))
            exits += [
                r for e in self._exits(copy) if (r := ir.Ref(turn[e.node], e.path)) not in exits
            ]
        if is_stuck or size < _FEWEST or not exits or (scope.is_pass and not holds):
            return nodes
        inputs: list[ir.Expr] = [*dataflow.free_refs(nodes), *dict.fromkeys(foreign)]
        inputs.sort(key=lambda each: (_is_optional(each, group), _turn(each, scope)))
        if not inputs or (holds and _is_optional(inputs[0], group)):
            return nodes
        passed = [each for each in (*inputs, *exits) if isinstance(each, ir.Ref)]
        if holds and any(stays_in_layer(each.type) for each in passed):
            return nodes
        member = ir.Member(ir.Kind.CLASS if holds else ir.Kind.FUNCTION, "", hint=scope.name)
        member.weights = dict.fromkeys(
            sorted(set().union(*(dataflow.reads(n.code) for n in nodes))), ""
        )
        block = ir.Block(
            nodes, ir.one_or_tuple([ir.rewrite(e, dataflow.replacing(self._moved)) for e in exits])
        )
        block.params = [_parameter(each, scope, group) for each in inputs]
        exact = dict(zip(inputs, map(ir.Ref, block.params)))
        ir.rewrite_block(
            block, lambda expr: exact.get(expr, expr) if isinstance(expr, ir.Ref | ir.Var) else expr
        )
        cases = frozenset().union(*(node.cases for node in nodes))
        self.units[member] = Unit(scope, block, cases, holds, member)
        self._owned.update(holds)
        known = [ir.rewrite(ref, dataflow.replacing(self._moved)) for ref in self._free[key]]
        self._made[key] = member, exits
        self._inputs[member] = [known.index(e) if e in known else e for e in inputs]
        call = self._call(member, inputs, exits, group)
        self._first[member] = group[0]
        return [call]

    def _call_again(self, scope: Scope, group: list[ir.Node]) -> ir.Node:
        key = scope, group[0]
        member, exits = self._made[self._original[key]]
        turn = dict(zip(self._members[self._original[key]], group))
        known = [ir.rewrite(ref, dataflow.replacing(self._moved)) for ref in self._free[key]]
        inputs = [known[each] if isinstance(each, int) else each for each in self._inputs[member]]
        return self._call(
            member, inputs, [ir.Ref(turn[each.node], each.path) for each in exits], group
        )

    def _if_given(self, given: ir.Expr) -> ir.Expr:
        """PREDICT has no labels to take a part of."""
        if isinstance(given, ir.Ref) and given.path and _is_label(given) and PREDICT in self._modes:
            return ir.operation("and", ir.Ref(given.node), given)
        return given

    def _call(
        self, member: ir.Member, inputs: list[ir.Expr], exits: list[ir.Ref], group: list[ir.Node]
    ) -> ir.Node:
        first = self.units[member].scope
        own = next((scope for scope in group[0].scope.chain() if scope.key == first.key), first)
        call = ir.Node(
            ir.Invoke(ir.MemberRef(member), tuple(map(self._if_given, inputs))),
            Place(own.parent or own, own.file, own.called_at or own.line),
            "x",
        )
        call.cases = frozenset().union(*(node.cases for node in group))
        call.writes = frozenset().union(*map(dataflow.writes, group))
        call.is_pinned = member.kind == ir.Kind.CLASS or any(map(dataflow.is_pinned, group))
        kinds = [each.type if each.node.cases == call.cases else UNKNOWN for each in exits]
        is_nest = len(kinds) == 1 and isinstance(kinds[0], TupleType)  # which is not unpacked
        call.type = UNKNOWN if is_nest else one_or_several(kinds)
        for old, new in zip(exits, ir.parts_of(call, len(exits))):
            self._moved[old] = new
            call.names += [
                (new.path, s, name) for path, s, name in old.node.names if path == old.path
            ]
            call.hint = old.node.hint
        return call


def _is_label(given: ir.Ref) -> bool:
    return given.node.is_parameter and given.node.hint == "labels"


def _is_optional(given: ir.Expr, group: list[ir.Node]) -> bool:
    """Keras takes only a tensor by position: not a size, and not None."""
    if not isinstance(given, ir.Ref):
        return True
    cases = frozenset().union(*(node.cases for node in group))
    return given.type in (SIZE, SWITCH) or bool(given.node.cases and given.node.cases < cases)


def _turn(given: ir.Expr, scope: Scope) -> int:
    """Its place among the author's own parameters."""
    names = (
        [name for path, s, name in given.node.names if s is scope and path == given.path]
        if isinstance(given, ir.Ref)
        else []
    )
    return min(
        (scope.parameters.index(n) for n in names if n in scope.parameters),
        default=len(scope.parameters),
    )


def _parameter(given: ir.Expr, scope: Scope, group: list[ir.Node]) -> ir.Node:
    node = ir.Node(ir.PARAMETER, Place(scope, "", 0))
    if isinstance(given, ir.Ref):
        node.hint = naming.suggested_name(given, scope)
        may_be_none = _is_optional(given, group) and given.type not in (SIZE, SWITCH)
        node.type = UNKNOWN if may_be_none else given.type
        node.names = [((), s, name) for path, s, name in given.node.names if path == given.path]
    elif isinstance(given, ir.Var):
        node.hint = given.name.rpartition("/")[2]
    return node


def _exact_form(scope: Scope, group: list[ir.Node]) -> Hashable:
    """Equal for two runs that differ only in the tensors that they are given."""
    numbers: dict[object, int] = {ref: -at - 1 for at, ref in enumerate(dataflow.free_refs(group))}

    def form(expr: ir.Expr | None) -> Hashable:
        if isinstance(expr, ir.Ref):
            return numbers[expr] if expr in numbers else (numbers[expr.node], expr.path)
        if isinstance(expr, ir.MemberRef) and not expr.member.weights:
            return expr.member.callee, tuple(expr.member.args)
        if isinstance(expr, ir.Func):
            return of_nodes([*expr.block.params, *expr.block.nodes]), form(expr.block.result)
        if expr is None or not ir.children(expr):
            return expr
        return ir.outline_of(expr), *map(form, ir.children(expr))

    def of_nodes(nodes: list[ir.Node]) -> Hashable:
        numbers.update({node: len(numbers) + at for at, node in enumerate(nodes)})
        return tuple((node.cases, form(node.code)) for node in nodes)

    return scope.key, of_nodes(group)
