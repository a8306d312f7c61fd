"""One loop over the weights, made of the statements that each weight had for itself."""

from __future__ import annotations

from tpu_compat.porting.ir import dataflow, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.types import PER_WEIGHT, one_or_several
from tpu_compat.porting.ir.weights import Weights, case_of
from tpu_compat.porting.passes import merging


class WeightLoop:
    """Builds one loop. `run` has each statement with the weight that it belongs to."""

    def __init__(self, weights: Weights, run: dict[ir.Node, str]) -> None:
        self._weights, self._run = weights, run
        self._first = next(iter(run))
        self._modes = self._first.cases
        self._params: dict[ir.Expr, ir.Node] = {weights.code: weights.parameter(self._first.place)}

    def build(self, exits: list[ir.Node], may_skip: bool) -> tuple[ir.Node, dict[ir.Expr, ir.Expr]]:
        """The loop, and where in its lists each of `exits` now is.

        A loop that would only copy a list is that list.

        With `may_skip`, a list need not have an entry for a weight that has no such value.
        """
        merger = merging.Merger()
        body, cases = self._body(merger)
        kept = {node: merger.moved(ir.Ref(node)) for node in exits}
        results = list(dict.fromkeys(kept.values()))
        body.result = ir.one_or_tuple(results)
        merging.pass_through(body)
        merging.name_choices(body)
        is_one_list = may_skip and [each.node.cases for each in results] == [cases]
        skips = cases < self._weights.cases and (is_one_list or not results)
        expr = self._over_lists(body, cases if skips else frozenset())
        loop = ir.Node(expr, self._first.place, "", self._first.time, self._modes)
        loop.type = one_or_several([PER_WEIGHT] * len(results))
        lists = dict(zip(results, ir.parts_of(loop, len(results))))
        for result, part in lists.items() if isinstance(expr, ir.ForLoop) else ():
            name = naming.plural(naming.suggested_name(result, None))
            loop.names.append((part.path, loop.scope, name))
        return loop, {
            ir.Ref(node): lists[kept[node]][ir.WeightIndex(self._run[node])] for node in exits
        }

    def _body(self, merger: merging.Merger) -> tuple[ir.Block, ir.Cases]:
        bodies: dict[str, ir.Block] = {}
        for node, owner in self._run.items():
            node.reads = dataflow.touches(node)
            node.code, node.cases = (
                ir.rewrite(node.code, self._general),
                frozenset([case_of(owner)]),
            )
            bodies.setdefault(owner, ir.Block([])).nodes.append(node)
        body, *others = sorted(bodies.values(), key=lambda each: -len(each.nodes))
        cases = body.nodes[0].cases
        for other in others:
            new = other.nodes[0].cases
            merger.add(body, other, cases, new)
            cases |= new
        return body, cases

    def _over_lists(self, body: ir.Block, only: ir.Cases) -> ir.Expr:
        weights, parts = self._weights.code, (e for node in body.nodes for e in ir.walk(node.code))
        has_tests = any(node.cases != self._weights.cases for node in body.nodes)
        has_tests |= any(isinstance(each, ir.Choice) for each in parts)
        mentioned = {ref.node for ref in dataflow.refs_in(body)}
        lists = [
            each
            for each, param in self._params.items()
            if param in mentioned or (has_tests and each == weights)
        ]
        lists.sort(
            key=lambda each: (each != weights, isinstance(each, ir.SlotList))
        )  # slots come last
        body.params = [self._params[each] for each in lists]
        is_copy = [node.code for node in body.nodes] == [ir.Ref(each) for each in body.params]
        return (
            lists[0]
            if is_copy and not (has_tests or lists[1:])
            else ir.ForLoop(body, tuple(lists), only=only)
        )

    def _item(self, listed: ir.Expr, hint: str) -> ir.Ref:
        node = ir.Node(ir.PARAMETER, self._first.place, hint, cases=self._weights.cases)
        return ir.Ref(self._params.setdefault(listed, node))

    def _general(self, expr: ir.Expr) -> ir.Expr:
        """The expression with the loop's variables in place of one weight's own."""
        if isinstance(expr, ir.Var) and (slot := self._weights.slots.get(expr.name)):
            return self._item(slot.listed, slot.hint)
        if isinstance(expr, ir.Var) and expr.name in self._weights.names:
            return ir.follow(self._item(self._weights.code, ""), (ir.Field("value"),) * expr.raw)
        if not isinstance(expr, ir.Ref):
            return expr
        for at, step in enumerate(expr.path):
            if isinstance(step, ir.WeightIndex):
                listed = ir.Ref(expr.node, expr.path[:at])
                hint = naming.singular(naming.suggested_name(listed, None))
                return ir.follow(self._item(listed, hint), expr.path[at + 1 :])
        return expr
