"""The IR as text, for people. Nothing reads it back."""

from __future__ import annotations

from tpu_compat.porting.ir.nodes import (
    Block,
    Choice,
    Compound,
    Const,
    Dict,
    Expr,
    ForLoop,
    Func,
    Invoke,
    List,
    Lit,
    MemberRef,
    Node,
    Operator,
    Primitive,
    Ref,
    Tuple,
    Var,
    children,
    path_text,
)
from tpu_compat.porting.ir.program import Program
from tpu_compat.porting.ir.shared import located

_BRACKETS = {List: ("[", "]"), Tuple: ("(", ")"), Dict: ("{", "}")}


def dump(program: Program) -> str:
    return "\n".join(dump_block(block, name) for name, block in program.blocks())


def dump_block(block: Block, name: str = "") -> str:
    return _Dumper().block(block, name, "") + "\n"


class _Dumper:
    """Numbers the values of one function."""

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def _name(self, node: Node) -> str:
        return f"%{self._numbers.setdefault(node, len(self._numbers))}"

    def block(self, block: Block, name: str, margin: str) -> str:
        params = ", ".join(f"{self._name(each)}: {each.type}" for each in block.params)
        lines, margin = [f"{name}({params}):"], margin + "  "
        for node in block.nodes:
            notes = [located(node.place), *sorted(node.cases)]
            notes += [f"writes {each}" for each in sorted(node.writes)]
            text = f"{self._name(node)}: {node.type} = {self._text(node.code, margin)}"
            lines.append(f"{margin}{text}  # {', '.join(filter(None, notes))}".removesuffix("  # "))
        result = [f"{margin}return {self._text(block.result, margin)}"] if block.result else []
        return "\n".join(lines + result)

    def _text(self, expr: Expr, margin: str) -> str:
        parts = [self._text(each, margin) for each in children(expr)]
        if isinstance(expr, Invoke):
            names = [""] * len(expr.args) + [f"{name}=" for name, _ in expr.keywords]
            return f"{parts[0]}({', '.join(map(str.__add__, names, parts[1:]))})"
        if isinstance(expr, Choice):
            cases = ("|".join(sorted(cases)) for cases, _ in expr.options)
            return f"choice({', '.join(map('{}: {}'.format, cases, parts))})"
        if isinstance(expr, Func | ForLoop):
            head = f"for [{', '.join(parts)}]" if isinstance(expr, ForLoop) else "function"
            return self.block(expr.block, head, margin) + f"\n{margin}end"
        if isinstance(expr, Operator):
            return f"({f' {expr.label} '.join(parts)})" if parts[1:] else expr.label + parts[0]
        if isinstance(expr, Compound):
            head = f"{type(expr).__name__.lower()}{f'.{expr.label}' * bool(expr.label)}("
            opening, closing = _BRACKETS.get(type(expr), (head, ")"))
            if isinstance(expr, Dict):
                parts = [*map("{}: {}".format, parts[::2], parts[1::2])]
            return opening + ", ".join(parts) + closing
        return self._leaf(expr)

    def _leaf(self, expr: Expr) -> str:
        if isinstance(expr, Ref):
            return self._name(expr.node) + path_text(expr.path)
        if isinstance(expr, MemberRef):
            member = expr.member
            given = ", ".join(self._text(each, "") for each in member.args)
            return f"<{member.callee or member.hint}({given})>"
        if isinstance(expr, Lit | Const):
            return repr(expr.value)
        if isinstance(expr, Var):
            return f"@{expr.name}"
        return expr.name if isinstance(expr, Primitive) else getattr(expr, "text", str(expr))
