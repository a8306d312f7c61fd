"""Prints a block as Python, under the author's names."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from tpu_compat.porting.emit import inlining
from tpu_compat.porting.emit.primitives import Fence
from tpu_compat.porting.emit.tidying import tidy, unpacked
from tpu_compat.porting.ir import constants, dataflow, modes, naming
from tpu_compat.porting.ir import nodes as ir
from tpu_compat.porting.ir.modes import FLAGS
from tpu_compat.porting.ir.origins import Scope
from tpu_compat.porting.ir.shared import located
from tpu_compat.porting.ir.types import WEIGHT


@dataclasses.dataclass
class Context:
    """What a block's text depends on."""

    scope: Scope | None  # whose names are used
    # The text of a variable, a member, a list of weights, or a Lit that is not simply written out.
    leaf: Callable[[ir.Expr], str | None]
    # A test that holds in the first cases, and fails in the rest of the second.
    condition: Callable[[ir.Cases, ir.Cases], str]
    template: Callable[[ir.Invoke], str]  # for the call of a primitive
    taken: Collection[str] = ()


def condition_on(flags: Collection[str] = FLAGS) -> Callable[[ir.Cases, ir.Cases], str]:
    """A Context's `condition`, for a function that has these flags."""
    return lambda cases, among: modes.test_for(cases, among, flags).text


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


class Printer:
    """Prints one function, with those that are nested in it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._texts: dict[ir.Ref, str] = {}
        self._inlined: set[ir.Node] = set()
        self._overwritten: dict[ir.Ref, ir.Ref] = {}
        self._lines: list[str] = []
        self._cases: ir.Cases = frozenset()
        # Who holds each name, until which turn.
        self._holders: dict[str, float] = dict.fromkeys(context.taken, math.inf)
        self._turn = 0

    def function(self, block: ir.Block, names: Mapping[ir.Node, str], cases: ir.Cases) -> list[str]:
        """The body. `names` are the parameters'."""
        self._cases = cases
        lives = inlining.last_uses(block)
        for node, name in names.items():
            self._texts[ir.Ref(node)] = name
            self._holders.setdefault(name, lives.get(node, -1))
        lines, results = self._block(block, [block.result])
        return [*lines, *(tidy(f"return {each}") for each in results)] or ["pass"]

    def expression(self, expr: ir.Expr) -> str:
        return tidy(self._text(expr))

    def _block(
        self, block: ir.Block, results: Sequence[ir.Expr | None]
    ) -> tuple[list[str], list[str]]:
        outer, self._lines = (self._lines, self._turn, self._cases), []
        self._plan(block)
        lives, used = inlining.last_uses(block, self._inlined), _paths_used(block)
        whole, depth = self._cases, 0
        guard: ir.Cases = whole  # the cases of the `if` that is open
        in_else: object = False
        lines: list[str] = []
        for self._turn, node in enumerate(block.nodes):
            if node in self._inlined:
                continue
            self._cases, self._lines = node.cases & whole or whole, []
            test = "" if self._cases == whole else self.context.condition(self._cases, whole)
            if isinstance(node.code, Fence):
                lines += [node.code.head] * bool(node.code.head)
                depth, guard = int(bool(node.code.head)), whole
                continue
            self._statement(node, used.get(node, []), lives.get(node, -1))
            if self._lines and test:
                is_else = self._cases == whole - guard and lines[-1:] and not in_else
                head = [] if self._cases == guard else ["else:" if is_else else f"if {tidy(test)}:"]
                self._lines, in_else = head + indented(self._lines), is_else if head else in_else
            guard = self._cases if self._lines else guard
            lines += indented(self._lines) if depth else self._lines
        self._turn, self._cases, self._lines = len(block.nodes), whole, lines
        texts = [self._text(each) for each in results if each is not None]
        self._lines, self._turn, self._cases = outer
        return unpacked(lines), texts

    def _plan(self, block: ir.Block) -> None:
        choices = inlining.overwritten(block)
        self._overwritten.update(choices.values())
        kept = {*choices, *(ref.node for pair in choices.values() for ref in pair)}
        self._inlined |= inlining.inlined(block, self.context.scope, kept)

    def _statement(self, node: ir.Node, paths: list[ir.Path], life: int) -> None:
        if node.comment:
            self._lines.append(f"# {naming.as_prose(node.comment)}")
        if isinstance(node.code, ir.ForLoop) and not self._is_comprehension(node.code):
            return self._loop(node, node.code, life)
        if isinstance(node.code, ir.Func):
            self._texts[ir.Ref(node)] = self._nested(node.code, True)
            return None
        if isinstance(node.code, ir.Choice) and self._overwrites(node, node.code, life):
            return None
        text = self._text(node.code)
        targets = self._targets(node, paths, life)
        self._lines.append(tidy(f"{targets} = {text}" if targets else text))
        return None

    def _overwrites(self, node: ir.Node, choice: ir.Choice, life: int) -> bool:
        """`a if test else b` needs no line where both have one name by now."""
        values = (value for _, value in choice.options)
        names = {self._texts.get(each) if isinstance(each, ir.Ref) else None for each in values}
        if len(names) != 1 or not (name := names.pop()) or self._holders[name] > self._turn:
            return False
        self._texts[ir.Ref(node)], self._holders[name] = name, life
        return True

    def _targets(self, node: ir.Node, paths: list[ir.Path], life: int) -> str:
        if not paths:
            return ""
        if node.width < 2 or not all(paths):
            return self._name(ir.Ref(node), life, paths)
        wanted, parts = {path[:1] for path in paths}, ir.parts_of(node, node.width)
        return ", ".join(self._name(r, life, paths) if r.path in wanted else "_" for r in parts)

    def _name(self, ref: ir.Ref, life: float, paths: Collection[ir.Path] = ()) -> str:
        scope = self.context.scope
        parts = (
            ir.Ref(ref.node, p)
            for p in paths
            if p and p[:-1] == ref.path and isinstance(p[-1], ir.Field)
        )
        names = (naming.author_name(each, scope, True) for each in (ref, *parts))
        wish = next(filter(None, names), None) or naming.suggested_name(ref, scope)
        name = self._texts.get(self._overwritten[ref]) if ref in self._overwritten else None
        if name is None:
            busy = [name for name, until in self._holders.items() if until > self._turn]
            name = naming.fresh(wish, busy)
            self._holders[name] = -1
        self._texts[ref] = name
        self._holders[name] = max(life, self._holders[name], self._turn + 0.5)
        return name

    def _is_comprehension(self, loop: ir.ForLoop) -> bool:
        self._plan(loop.block)
        is_one = (
            loop.block.result and not isinstance(loop.block.result, ir.Tuple) and not loop.carried
        )
        return bool(is_one) and all(node in self._inlined for node in loop.block.nodes)

    def _header(self, loop: ir.ForLoop) -> tuple[str, str]:
        """Names the loop's variables, which must hide nothing that is read from here on."""
        lists = [self._text(each) for each in loop.lists]
        self._holders = {name: math.inf for name, end in self._holders.items() if end >= self._turn}
        params = loop.block.params[: len(lists)]
        used = {ref.node for ref in dataflow.refs_in(loop.block)}
        # The tests that pick some weights mention this name.
        items = [
            "weight" if p.type == WEIGHT else self._name(ir.Ref(p), math.inf) if p in used else "_"
            for p in params
        ]
        self._texts.update(zip(map(ir.Ref, params), items))
        whole = params[0].cases or self._cases
        self._cases = loop.only or whole
        source = f"zip({', '.join(lists)}, strict=True)" if lists[1:] else lists[0]
        test = self.context.condition(loop.only, whole) if loop.only else ""
        return f"for {', '.join(items)} in {tidy(source)}", test

    def _comprehension(self, loop: ir.ForLoop) -> str:
        outer = self._holders, self._cases
        header, test = self._header(loop)
        header += f" if {test}" * bool(test)
        text = f"[({self._text(loop.block.result or ir.Lit(None))}) {header}]"
        self._holders, self._cases = outer
        return text

    def _loop(self, node: ir.Node, loop: ir.ForLoop, life: int) -> None:
        block, turn = loop.block, self._turn
        starts = [self._text(each) for each in loop.carried]
        results = (
            [*ir.arguments(block.result)] if isinstance(block.result, ir.Tuple) else [block.result]
        )
        read = dataflow.refs_in(block) + [r for each in loop.lists for r in dataflow.refs(each)]
        read += [r for each in loop.carried[1:] for r in dataflow.refs(each)]
        for name in {self._base_name(ref) for ref in read} - {None}:
            self._holders[name] = max(self._holders.get(name, -1), turn + 0.5)
        wholes = ir.parts_of(node, len(results)) if block.result else []
        targets = [self._name(ref, life) for ref in wholes]
        self._texts.update(zip(map(ir.Ref, block.params[len(loop.lists) :]), targets))
        outer = self._holders, self._cases
        header, test = self._header(loop)
        lines, values = self._block(block, results)
        self._holders, self._cases = outer
        if loop.carried:
            self._lines += [tidy(f"{a} = {b}") for a, b in zip(targets, starts) if a != b]
            lines.append(tidy(f"{', '.join(targets)} = {', '.join(values)}"))
        else:
            self._lines += [f"{target} = []" for target in targets]
            lines += [tidy(f"{a}.append({b})") for a, b in zip(targets, values)]
        lines = [f"if {tidy(test)}:", *indented(lines)] if test else lines
        self._lines += [f"{header}:", *indented(lines)]

    def _base_name(self, ref: ir.Ref) -> Any:
        prefixes = (ir.Ref(ref.node, ref.path[:length]) for length in range(len(ref.path) + 1))
        return next((self._texts[each] for each in prefixes if each in self._texts), None)

    def _nested(self, function: ir.Func, named: bool = False) -> str:
        block, outer, turn = function.block, dict(self._holders), self._turn
        # Its own names must hide none that it, or a later statement, reads.
        self._holders = {name: math.inf for name, until in outer.items() if until >= turn}
        self._turn, lives = -1, inlining.last_uses(block)
        names = [self._name(ir.Ref(param), max(lives.get(param, 0), 0)) for param in block.params]
        lines, results = self._block(block, [block.result])
        self._holders, self._turn = outer, turn
        if not (lines or named or function.decorator):
            return f"lambda {', '.join(names)}: ({results[0]})"
        wish = naming.snake(function.name, "function")
        name = naming.fresh(wish, [*outer])
        self._holders[name] = math.inf
        self._lines += ["", *([f"@{function.decorator}"] if function.decorator else [])]
        body = [*lines, *(tidy(f"return {each}") for each in results)]
        self._lines += [f"def {name}({', '.join(names)}):", *indented(body), ""]
        return name

    def _text(self, expr: ir.Expr) -> str:
        if isinstance(expr, ir.Ref):
            return self._reference(expr)
        if isinstance(expr, ir.Compound):
            return self._compound(expr)
        if isinstance(expr, ir.Invoke) and isinstance(expr.callee, ir.Primitive):
            args = [f"({self._text(each)})" for each in expr.args]
            keywords = {name: f"({self._text(value)})" for name, value in expr.keywords}
            return self.context.template(expr).format(*args, **keywords)
        if isinstance(expr, ir.Invoke):
            words = [f"({self._text(each)})" for each in expr.args]
            for name, value in expr.keywords:
                text = self._text(value)
                if not (isinstance(value, ir.Lit) and text == constants.literal(value.default)):
                    words.append(f"{name}=({text})")
            return f"({self._text(expr.callee)})({', '.join(words)})"
        if isinstance(expr, ir.Func):
            return self._nested(expr)
        if isinstance(expr, ir.ForLoop):
            return self._comprehension(expr)
        return self._choice(expr) if isinstance(expr, ir.Choice) else self._leaf(expr)

    def _leaf(self, expr: ir.Expr) -> str:
        if isinstance(expr, ir.Const):
            return (
                "..."
                if expr.value is ...
                else repr([*expr.value] if expr.kind is list else expr.value)
            )
        if isinstance(expr, ir.Name | ir.Flag):
            return expr.text if isinstance(expr, ir.Name) else expr.name
        if isinstance(expr, ir.Argument):
            return "self." * expr.in_method + "config." * expr.in_config + expr.name
        text = self.context.leaf(expr)
        if text is None and isinstance(expr, ir.Lit):
            return constants.literal(expr.value)
        assert text is not None, expr
        return text

    def _compound(self, expr: ir.Compound) -> str:
        if isinstance(expr, ir.Slice):
            texts = ["" if e == ir.Const(None) else f"({self._text(e)})" for e in expr.args]
            return ":".join(texts).removesuffix(":" * (not texts[2]))
        parts = [self._text(e) if _stands_bare(e) else f"({self._text(e)})" for e in expr.args]
        if isinstance(expr, ir.Operator):
            return f" {expr.label} ".join(parts) if parts[1:] else expr.label + parts[0]
        if isinstance(expr, ir.Attribute):
            return f"{parts[0]}.{expr.label}"
        if isinstance(expr, ir.Index):
            return f"{parts[0]}[{', '.join(parts[1:])}]"
        if isinstance(expr, ir.Dict):
            return "{" + ", ".join(map("{}: {}".format, parts[::2], parts[1::2])) + "}"
        items = "".join(f"{each}, " for each in parts)
        return f"[{items}]" if isinstance(expr, ir.List) else f"({items})"

    def _choice(self, choice: ir.Choice) -> str:
        whole = left = self._cases
        options = [(cases & whole, value) for cases, value in choice.options if cases & whole]
        pieces = []
        for cases, value in options:
            self._cases = cases
            is_last = cases == options[-1][0]
            pieces.append(
                (self._text(value), "" if is_last else self.context.condition(cases, left))
            )
            left -= cases
        self._cases = whole
        if [text for text, _ in pieces] == ["True", "False"]:
            return pieces[0][1]
        return (
            " ".join(f"({text}) if ({test}) else" if test else f"({text})" for text, test in pieces)
            or "None"
        )

    def _reference(self, ref: ir.Ref) -> str:
        node, whole = ref.node, self._cases
        if node.cases and whole and node.cases < whole and not node.is_parameter:
            return self._choice(ir.Choice(((node.cases, ref), (whole - node.cases, ir.Lit(None)))))
        if node in self._inlined:
            return f"({self._text(node.code)})" + ir.path_text(ref.path)
        for length in range(len(ref.path) + 1):
            if (text := self._texts.get(ir.Ref(node, ref.path[:length]))) is not None:
                return text + ir.path_text(ref.path[length:])
        raise KeyError(f"{node.hint} of {located(node.place)} has no name")


def _stands_bare(expr: ir.Expr) -> bool:
    """Whether Python allows no parentheses around it."""
    is_starred = isinstance(expr, ir.Operator) and expr.label == "*" and len(expr.args) == 1
    return is_starred or isinstance(expr, ir.Slice)


def _paths_used(block: ir.Block) -> dict[ir.Node, list[ir.Path]]:
    used = collections.defaultdict(list)
    for ref in dataflow.refs_in(block):
        used[ref.node].append(ref.path)
    return used
