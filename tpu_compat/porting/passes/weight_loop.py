"""One loop over the weights, made of the statements that each weight had for itself."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir.nodes import (
    PARAMETER,
    Block,
    Cases,
    Choice,
    Expr,
    Field,
    ForLoop,
    Node,
    Ref,
    SlotList,
    Var,
    WeightIndex,
    follow,
    one_or_tuple,
    parts_of,
    rewrite,
    walk,
)
from tpu_compat.porting.ir.types import PER_WEIGHT, one_or_several
from tpu_compat.porting.ir.weights import Weights, case_of
from tpu_compat.porting.passes import merging


class WeightLoop:
    """Builds one loop. `run` has each statement with the weight that it belongs to."""

    def __init__(self, weights: Weights, run: dict[Node, str]) -> None:
        self._weights, self._run = weights, run
        self._first = next(iter(run))
        self._modes = self._first.cases
        self._params: dict[Expr, Node] = {weights.code: weights.parameter(self._first.place)}

    def build(self, exits: list[Node], may_skip: bool) -> tuple[Node, dict[Expr, Expr]]:
        """The loop, and where in its lists each of `exits` now is.

        A loop that would only copy a list is that list.

        With `may_skip`, a list need not have an entry for a weight that has no such value.
        """
        merger = merging.Merger()
        body, cases = self._body(merger)
        kept = {node: merger.moved(Ref(node)) for node in exits}
        results = list(dict.fromkeys(kept.values()))
        body.result = one_or_tuple(results)
        merging.pass_through(body)
        merging.name_choices(body)
        is_one_list = may_skip and [each.node.cases for each in results] == [cases]
        skips = cases < self._weights.cases and (is_one_list or not results)
        expr = self._over_lists(body, cases if skips else frozenset())
        loop = Node(expr, self._first.place, "", self._first.time, self._modes)
        loop.type = one_or_several([PER_WEIGHT] * len(results))
        lists = dict(zip(results, parts_of(loop, len(results))))
        for result, part in lists.items() if isinstance(expr, ForLoop) else ():
            name = naming.plural(naming.suggested_name(result, None))
            loop.names.append((part.path, loop.scope, name))
        return loop, {Ref(node): lists[kept[node]][WeightIndex(self._run[node])] for node in exits}

    def _body(self, merger: merging.Merger) -> tuple[Block, Cases]:
        bodies: dict[str, Block] = {}
        for node, owner in self._run.items():
            node.reads = dataflow.touches(node)
            node.code, node.cases = rewrite(node.code, self._general), frozenset([case_of(owner)])
            bodies.setdefault(owner, Block([])).nodes.append(node)
        body, *others = sorted(bodies.values(), key=lambda each: -len(each.nodes))
        cases = body.nodes[0].cases
        for other in others:
            new = other.nodes[0].cases
            merger.add(body, other, cases, new)
            cases |= new
        return body, cases

    def _over_lists(self, body: Block, only: Cases) -> Expr:
        weights, parts = self._weights.code, (e for node in body.nodes for e in walk(node.code))
        has_tests = any(node.cases != self._weights.cases for node in body.nodes)
        has_tests |= any(isinstance(each, Choice) for each in parts)
        mentioned = {ref.node for ref in dataflow.refs_in(body)}
        lists = [
            each
            for each, param in self._params.items()
            if param in mentioned or (has_tests and each == weights)
        ]
        lists.sort(
            key=lambda each: (each != weights, isinstance(each, SlotList))
        )  # slots come last
        body.params = [self._params[each] for each in lists]
        is_copy = [node.code for node in body.nodes] == [Ref(each) for each in body.params]
        return (
            lists[0]
            if is_copy and not (has_tests or lists[1:])
            else ForLoop(body, tuple(lists), only=only)
        )

    def _item(self, listed: Expr, hint: str) -> Ref:
        node = Node(PARAMETER, self._first.place, hint, cases=self._weights.cases)
        return Ref(self._params.setdefault(listed, node))

    def _general(self, expr: Expr) -> Expr:
        """The expression with the loop's variables in place of one weight's own."""
        if isinstance(expr, Var) and (slot := self._weights.slots.get(expr.name)):
            return self._item(slot.listed, slot.hint)
        if isinstance(expr, Var) and expr.name in self._weights.names:
            return follow(self._item(self._weights.code, ""), (Field("value"),) * expr.raw)
        if not isinstance(expr, Ref):
            return expr
        for at, step in enumerate(expr.path):
            if isinstance(step, WeightIndex):
                listed = Ref(expr.node, expr.path[:at])
                hint = naming.singular(naming.suggested_name(listed, None))
                return follow(self._item(listed, hint), expr.path[at + 1 :])
        return expr
