"""Lays blocks over each other: those of the three modes, or those of a loop's weights."""

from __future__ import annotations

import bisect
import collections
import difflib
import functools
from collections.abc import Callable, Hashable, Iterator

from tpu_compat.porting.ir import dataflow
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.origins import Place, Scope
from tpu_compat.porting.ir.types import UNKNOWN, joined


def _skeleton(expr: ir.Expr | None) -> Hashable:
    """What two expressions share if they differ in their values only."""
    if isinstance(expr, ir.Lit | ir.Ref | ir.Choice) or expr is None:
        return None
    if isinstance(expr, ir.Func | ir.ForLoop):
        return len(expr.block.params), getattr(expr, "decorator", None)
    return (ir.outline_of(expr), *map(_skeleton, ir.children(expr))) if ir.children(expr) else expr


# Whether they are pairs, some statements of one block, and some of the other.
_Piece = tuple[bool, list[ir.Node], list[ir.Node]]


def _aligned(
    own: list[ir.Node], others: list[ir.Node], key: Callable[[ir.Node], Hashable]
) -> Iterator[_Piece]:
    matcher = difflib.SequenceMatcher(None, [*map(key, own)], [*map(key, others)], autojunk=False)
    for kind, a, b, c, d in matcher.get_opcodes():
        yield kind == "equal", own[a:b], others[c:d]


def _as_any_value(expr: ir.Expr) -> ir.Expr:
    """One mode may use a weight where another uses what it made of it, as under dropout."""
    return ir.Lit(None) if isinstance(expr, ir.Var) else expr


def _share_weights(own: list[ir.Node], others: list[ir.Node]) -> bool:
    used = [set().union(*(dataflow.reads(node.code) for node in each)) for each in (own, others)]
    return bool(used[0] & used[1])


def _without_dropout(expr: ir.Expr) -> ir.Expr:
    def undropped(each: ir.Expr) -> ir.Expr:
        if isinstance(each, ir.Ref) and ir.member_called(each.node.code, ir.Kind.DROPOUT):
            return undropped(ir.arguments(each.node.code)[0])
        is_one = isinstance(each, ir.Choice) and len({value for _, value in each.options}) == 1
        return ir.children(each)[0] if is_one else each

    return ir.rewrite(expr, undropped)


class Merger:
    """Adds one block after another to the first. What they share is then there once."""

    def __init__(self, of_modes: bool = False) -> None:
        self._of_modes = of_modes
        self._same: dict[ir.Node, ir.Node] = {}
        self._scopes: dict[Scope, Scope] = {}

    def mapped(self, expr: ir.Expr) -> ir.Expr:
        """An expression of an added block, in terms of the merged one."""
        return ir.rewrite(expr, lambda each: self.moved(each) if isinstance(each, ir.Ref) else each)

    def _key(self, node: ir.Node) -> Hashable:
        """A library that no line of the project's calls has only its name scopes to go by."""
        scope, is_update = node.origin if self._of_modes else ("", False)
        place = node.place.file, node.place.line or scope
        is_forward = self._of_modes and not (node.writes or dataflow.blocks(node.code))
        code = ir.rewrite(node.code, _as_any_value) if is_forward else node.code
        return place, is_update, node.width, _skeleton(code)

    def moved(self, ref: ir.Ref) -> ir.Ref:
        return ir.Ref(self._same.get(ref.node, ref.node), ref.path)

    def add(self, base: ir.Block, other: ir.Block, cases: ir.Cases, new: ir.Cases) -> None:
        """`cases` are those of `base` so far, and `new` those of `other`."""
        pairs = list(zip(base.params, other.params))
        self._same.update((added, kept) for kept, added in pairs)
        order: list[ir.Node] = []
        for are_paired, own, others in _aligned(base.nodes, other.nodes, self._key):
            pieces = [(are_paired, own, others)]
            if self._of_modes and not are_paired and _share_weights(own, others):
                pieces = [*self._across_lines(own, others)]
            for are_paired, own, others in pieces:
                order += own if are_paired else [*own, *others]
                pairs += zip(own, others) if are_paired else ()
                self._same.update(zip(others, own) if are_paired else ())
        for kept, added in pairs:
            self._pair_scopes(kept.scope, added.scope)
        for kept, added in pairs:
            if not kept.is_parameter:
                kept.code = self.either(kept.code, added.code, kept.cases, new)
                kept.cases, kept.writes = kept.cases | new, kept.writes | added.writes
                kept.reads |= added.reads
            if added.type != UNKNOWN or not kept.is_parameter:  # PREDICT has no labels
                kept.type = joined(kept.type, added.type)
            kept.names += [(path, self._scopes.get(s, s), name) for path, s, name in added.names]
        for node in other.nodes:
            if node not in self._same:
                node.code, node.scope = self.mapped(node.code), self._adopted(node.scope)
                node.names = [(path, self._adopted(s), name) for path, s, name in node.names]
        base.nodes = order
        if base.result and other.result:
            base.result = self.either(base.result, other.result, cases, new)

    def _across_lines(self, own: list[ir.Node], others: list[ir.Node]) -> Iterator[_Piece]:
        """Many a model_fn calls its network on another line for each mode."""
        places: dict[Hashable, list[int]] = collections.defaultdict(list)
        for place, node in enumerate(own):
            places[node.origin[1], node.width, _skeleton(node.code)].append(place)
        done = 0
        waiting: list[ir.Node] = []
        for node in others:
            alike = places[node.origin[1], node.width, _skeleton(node.code)]
            later = alike[bisect.bisect_left(alike, done) :]
            at = next((at for at in later if self._does_the_same(own[at].code, node.code)), None)
            if at is None:
                waiting.append(node)
                continue
            self._same[node] = own[at]
            yield from ((False, own[done:at], waiting), (True, [own[at]], [node]))
            done, waiting = at + 1, []
        yield False, own[done:], waiting

    def _does_the_same(self, kept: ir.Expr, added: ir.Expr) -> bool:
        """Whether both use the same weights, or else the same values but for dropout."""
        if weights := dataflow.reads(kept):
            return weights == dataflow.reads(added)
        if dataflow.blocks(kept):
            return False
        return _without_dropout(kept) == _without_dropout(self.mapped(added))

    def either(self, kept: ir.Expr, added: ir.Expr, cases: ir.Cases, new: ir.Cases) -> ir.Expr:
        """An expression that is `kept` in `cases`, and `added` in `new`."""
        if isinstance(kept, ir.Func) and isinstance(added, ir.Func):
            self.add(kept.block, added.block, cases, new)
            return kept
        if _are_alike(kept, added):
            pairs = zip(ir.children(kept), ir.children(added))
            return ir.with_children(kept, [self.either(a, b, cases, new) for a, b in pairs])
        added = self.mapped(added)
        options = kept.options if isinstance(kept, ir.Choice) else ((cases, kept),)
        return _choice([*options, (new, added)])

    def _pair_scopes(self, kept: Scope | None, added: Scope | None) -> None:
        while kept and added and kept.key == added.key and added not in self._scopes:
            self._scopes[added] = kept
            kept, added = kept.parent, added.parent

    def _adopted(self, scope: Scope) -> Scope:
        if scope not in self._scopes and scope.parent:
            scope.parent = self._adopted(scope.parent)
        return self._scopes.get(scope, scope)

    def share_root(self, kept: Scope, added: Scope) -> None:
        self._scopes[added] = kept


def _are_alike(one: ir.Expr, other: ir.Expr) -> bool:
    """Whether two calls, or two pieces of syntax, differ only below the top."""
    if not isinstance(one, ir.Compound | ir.Invoke) or ir.outline_of(one) != ir.outline_of(other):
        return False
    return not isinstance(one, ir.Invoke) or _skeleton(one.callee) == _skeleton(
        ir.children(other)[0]
    )


def _choice(options: list[tuple[ir.Cases, ir.Expr]]) -> ir.Expr:
    by_value: dict[ir.Expr, ir.Cases] = {}
    for cases, value in options:
        by_value[value] = by_value.get(value, frozenset()) | cases
    return (
        ir.Choice(tuple((cases, value) for value, cases in by_value.items()))
        if len(by_value) > 1
        else [*by_value][0]
    )


def pass_through(block: ir.Block) -> None:
    """`dropout(x) if training else x` is `dropout(x, training)`. Densifying a dense gradient is like it."""
    active: dict[ir.Node, ir.Cases] = {}

    def leads_to(value: ir.Expr, other: ir.Expr, cases: ir.Cases) -> list[ir.Node] | None:
        """The statements that would hand `other` on as `value`, if they ran in `cases` too."""
        if value == other:
            return []
        node = value.node if isinstance(value, ir.Ref) and not value.path else None
        if not node or active.get(node, node.cases) & cases:
            return None
        if not (
            ir.member_called(node.code, ir.Kind.DROPOUT)
            or ir.calls(node.code, ir.Primitive.DENSIFY)
        ):
            return None
        rest = leads_to(ir.arguments(node.code)[0], other, cases)
        return None if rest is None else [*rest, node]

    def simplified(expr: ir.Expr) -> ir.Expr:
        options = list(expr.options) if isinstance(expr, ir.Choice) else []
        for at, (cases, other) in enumerate(options):
            for _, value in options:
                if nodes := leads_to(value, other, cases):
                    for node in nodes:
                        active.setdefault(node, node.cases)
                        node.cases |= cases
                    options[at] = cases, value
                    return simplified(_choice(options))
        return expr

    ir.rewrite_block(block, simplified)
    for node, cases in active.items():
        if ir.member_called(node.code, ir.Kind.DROPOUT) and isinstance(node.code, ir.Invoke):
            flag = ir.Choice(((cases, ir.Lit(True)), (node.cases - cases, ir.Lit(False))))
            node.code = ir.Invoke(node.code.callee, node.code.args, (("training", flag),))


def name_choices(block: ir.Block) -> None:
    """Choose between two statements' values where the later is made, and not where it is used."""
    turns = {node: at for at, node in enumerate(block.nodes)}
    made: dict[frozenset[ir.Expr], ir.Node] = {}

    def named(expr: ir.Expr) -> ir.Expr:
        values = [value for _, value in expr.options] if isinstance(expr, ir.Choice) else []
        refs = [value for value in values if isinstance(value, ir.Ref)]
        inner = [ref.node for ref in refs if ref.node in turns]
        if (
            not inner
            or len(refs) < len(values)
            or any(not r.node.is_parameter and r.node not in turns for r in refs)
        ):
            return expr
        assert isinstance(expr, ir.Choice)
        if (key := frozenset([expr])) not in made:
            last = max(inner, key=turns.__getitem__)
            cases = frozenset().union(*(cases for cases, _ in expr.options))
            node = made[key] = ir.Node(
                expr,
                Place(last.scope, last.place.file, last.place.line),
                last.hint,
                last.time,
                cases,
                functools.reduce(joined, (ref.type for ref in refs)),
            )
            node.names = [
                ((), s, name) for r in refs for path, s, name in r.node.names if path == r.path
            ]
            after.setdefault(last, []).append(node)
        return ir.Ref(made[key])

    after: dict[ir.Node, list[ir.Node]] = {}
    for node in block.nodes:
        if not dataflow.blocks(node.code):
            node.code = ir.rewrite(node.code, named)
    block.result = block.result and ir.rewrite(block.result, named)
    block.nodes = [each for node in block.nodes for each in (node, *after.get(node, ()))]
